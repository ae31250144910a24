"""The answer of `/status` and `ridealong status`. docs/commands.md describes each field."""

import shlex
from datetime import datetime
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from backends.errors import RidealongError
from backends.store import Store, restic_variables
from sidecar.conditions import Condition, type_of
from snapshots.history.head import CommitRef, DrillRun, Head, Run, Time, VersionedHead
from snapshots.repository.layout import Layout
from volumes.state import RestoreReport

if TYPE_CHECKING:
    from snapshots.maintenance.names import StoredName

State = Literal[
    "starting", "saved", "pending", "behind", "failing", "fenced",  # from a sidecar
    "owned", "released", "abandoned", "mirrored", "no_history",  # from the head alone
]  # fmt: skip


class RequestedFlush(Struct, frozen=True):
    request: str
    commit: str | None
    error: str | None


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
    restore: RestoreReport | None = None
    missed_changes: int | None = None
    lease_age_s: float | None = None
    lease_ttl_s: float | None = None
    history_commits: int | None = None
    history_bytes: int | None = None
    restic_command: str | None = None
    rollback: str | None = None
    cannot_pause: str | None = None
    cannot_see_mappings: str | None = None
    last_gc: Run | None = None
    last_verify: Run | None = None
    last_drill: DrillRun | None = None
    last_passed_drill: DrillRun | None = None
    reported_by: str | None = None
    requested_flush: RequestedFlush | None = None
    mirrored_at: Time | None = None
    version: str | None = None  # of the sidecar or the plugin that answers
    upload_limit_bytes_s: int | None = None


class NameStatus(Struct, frozen=True):
    """One row of `ridealong names`."""

    name: str
    state: str
    owner: str | None
    commit: CommitRef | None
    bytes: int
    error: str | None = None
    last_active: Time | None = None
    use: Literal["used", "unused", "unknown"] = "unknown"
    used_by: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()


def from_head(name: str, store: Store, seen: VersionedHead | None) -> Status:
    """Build a status from what the owner last wrote. Only a sidecar knows what is at risk."""
    status = Status(name=name, store=store.url, state="no_history")
    if seen is None or seen.head.destroyed:
        return status
    head = seen.head
    expired = (seen.age_s or 0.0) >= head.lease.ttl_s
    lease = "released" if head.lease.released else "expired" if expired else "held"
    finished = head.lease.released and head.clean
    state = "owned" if lease == "held" else "released" if finished else "abandoned"
    return replace(
        status,
        state="mirrored" if head.mirror else state if head.has_history else "no_history",
        mirrored_at=head.mirror.at if head.mirror else None,
        owner=head.owner,
        epoch=head.epoch,
        history=head.history,
        lease=lease,
        commit=head.commit,
        safe_as_of=head.safe_as_of,
        at_risk_s=0.0 if finished else None,
        window_s=head.window_s,
        lease_age_s=seen.age_s,
        lease_ttl_s=head.lease.ttl_s,
        history_commits=head.totals.commits + len(head.journal) if head.totals else None,
        history_bytes=head.totals.bytes if head.totals else None,
        restic_command=_restic_command(name, store, head),
        rollback=head.rollback,
        last_gc=head.upkeep.gc,
        last_verify=head.upkeep.verify,
        last_drill=head.upkeep.drill,
        last_passed_drill=head.upkeep.passed_drill,
        conditions=tuple(
            Condition(kind, since, "Reported by the owner; its log has the details.")
            for kind, since in head.conditions.items()
        ),
    )


def name_status(found: "StoredName", store: Store) -> NameStatus:
    status = from_head(found.name, store, found.seen)
    destroyed = found.seen and found.seen.head.destroyed
    state = "unreadable" if found.error else "destroyed" if destroyed else status.state
    alive_at = found.seen.head.alive_at if found.seen else None
    active = (
        max(filter(None, (alive_at, status.commit.time)), default=None) if status.commit else None
    )
    return NameStatus(
        found.name, state, status.owner, status.commit, found.bytes, found.error, active
    )


def merge(local: Status, stored: Status) -> Status:
    """Update a sidecar's status from the head, which an idle sidecar reads only when it renews."""
    if local.epoch is not None and (stored.history, stored.epoch) != (local.history, local.epoch):
        local = replace(local, state="fenced")
    if local.state == "fenced":
        return replace(
            local, owner=stored.owner, epoch=stored.epoch, lease=stored.lease, commit=stored.commit
        )
    return replace(local, rollback=stored.rollback)


def with_store_failure(local: Status, error: RidealongError, now: datetime) -> Status:
    """Add a condition for an outage that the sidecar has not noticed yet."""
    if any(condition.type == type_of(error) for condition in local.conditions):
        return local
    condition = Condition(type_of(error), now, str(error))
    return replace(local, conditions=(*local.conditions, condition))


def stored_age_s(stored: Status, now: datetime) -> float | None:
    """Return how long ago the store last had every write, or None if it has no commit."""
    if stored.commit is None:
        return None
    if stored.state == "released":
        return 0.0
    safe_as_of = stored.safe_as_of or stored.commit.time
    # The lease's age is by the store's clock, which helps if the owner's clock ran ahead of ours.
    return max((now - safe_as_of).total_seconds(), stored.lease_age_s or 0.0)


def _restic_command(name: str, store: Store, head: Head) -> str | None:
    if head.totals is None:
        return None
    repository = store.restic_url(Layout(name).repository(head.history).rstrip("/"))
    restore = ("restore", head.totals.restic_id, "--sparse", "--target", "restored")
    variables = [f"{name}={value}" for name, value in restic_variables(store).items()]
    env = ["env", *variables] if variables else []
    return shlex.join([*env, "restic", "--repo", repository, "--no-lock", *restore])
