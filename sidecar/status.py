"""The answer of `/status` and `ridealong status`. docs/commands.md describes each field."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sidecar.conditions import Condition
from snapshots.disk.state import Arrival
from snapshots.head import CommitRef, Seen, Time

State = Literal[
    "starting", "saved", "pending", "behind", "failing", "fenced",  # from a sidecar
    "owned", "released", "abandoned", "no_history",  # from the head alone
]  # fmt: skip


class Status(Struct, frozen=True, kw_only=True):
    name: str
    store: str
    state: State
    source: Literal["sidecar", "store"] = "store"
    owner: str | None = None
    epoch: int | None = None
    history: str | None = None
    lease: Literal["held", "released", "expired"] | None = None
    commit: CommitRef | None = None
    safe_as_of: Time | None = None
    at_risk_s: float | None = None
    window_s: float | None = None
    conditions: tuple[Condition, ...] = ()
    restore: Arrival | None = None
    missed_changes: int | None = None


def from_head(name: str, store: str, seen: Seen | None) -> Status:
    """Only a sidecar knows what is at risk; the head has what it last reported."""
    status = Status(name=name, store=store, state="no_history")
    if seen is None or seen.head.destroyed:
        return status
    head = seen.head
    expired = (seen.age_s or 0.0) >= head.lease.ttl_s
    lease = "released" if head.lease.released else "expired" if expired else "held"
    finished = head.lease.released and head.clean
    state = "owned" if lease == "held" else "released" if finished else "abandoned"
    return replace(
        status,
        state=state if head.has_history else "no_history",
        owner=head.owner,
        epoch=head.epoch,
        history=head.history,
        lease=lease,
        commit=head.commit,
        safe_as_of=head.safe_as_of,
        at_risk_s=0.0 if finished else None,
        window_s=head.window_s,
        conditions=tuple(
            Condition(kind, since, "Reported by the owner; its log has the details.")
            for kind, since in head.conditions.items()
        ),
    )
