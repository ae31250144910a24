"""Whether a failing pod may be replaced. No I/O."""

from bisect import bisect, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from cluster.controller import times
from cluster.controller.health import NODE_LOST, VOLUME_FAULTS, Fault
from cluster.controller.policy import Move, Policy
from cluster.controller.watched import WatchedPod
from cluster.controller.witness import LeaseReport, Witness

CAUSES = (NODE_LOST, *VOLUME_FAULTS)
RECENT = timedelta(minutes=10)
_FRESH = timedelta(seconds=30)  # for a witness's answer
_SLOW = timedelta(seconds=60)
_STUCK = timedelta(minutes=5)


@dataclass(frozen=True)
class RescheduleHold:
    code: str
    reason: str


@dataclass(frozen=True)
class RescheduleStep:
    do: Literal["nothing", "ask", "wait", "replace"]  # a witness is kept only for the last two
    hold: RescheduleHold | None = None


def due(policy: Policy, action: str, found: dict[str, Fault]) -> list[str]:
    """Return the conditions that have lasted longer than their threshold."""
    return [
        reaction.condition
        for reaction in policy.reactions
        if reaction.action == action
        and (fault := found.get(reaction.condition))
        and fault.seen
        and (fault.seen - fault.since).total_seconds() >= reaction.after_s
    ]


def cause(pod: WatchedPod, policy: Policy, found: dict[str, Fault]) -> str | None:
    # Only a StatefulSet waits for a pod that is being deleted before it makes the next.
    if not pod.protected or policy.problem or (pod.leaving and not pod.keeps_name):
        return None
    overdue = due(policy, "Reschedule", found)
    if NODE_LOST in found:  # only a forced deletion replaces the pod, which needs an opt-in
        return NODE_LOST if NODE_LOST in overdue else None
    return None if pod.leaving else next((kind for kind in CAUSES if kind in overdue), None)


def recent(moves: Iterable[Move], now: datetime) -> list[Move]:
    return [move for move in moves if not move.done or now - (times.parse(move.at) or now) < RECENT]


class SimilarFailures:
    """Counts the pods whose fault is of the same kind and began at about the same time.

    With `nodes`, which has each pod's, it counts their nodes instead.
    """

    def __init__(
        self,
        found: Mapping[str, dict[str, Fault]],
        moved: Iterable[Move],
        nodes: Mapping[str, str] | None = None,
    ) -> None:
        present = {
            (kind, uid if nodes is None else nodes[uid]): fault.since
            for uid, faults in found.items()
            for kind, fault in faults.items()
        }
        self._starts: defaultdict[str, list[datetime]] = defaultdict(list)
        for (kind, _), since in present.items():
            insort(self._starts[kind], since)
        past = {(move.condition, move.uid if nodes is None else move.node) for move in moved}
        self._gone = Counter(kind for kind, _ in past - present.keys())

    def size(self, kind: str, since: datetime) -> int:
        starts, key = self._starts[kind], lambda start: start - since
        near = bisect(starts, RECENT, key=key) - bisect(starts, -RECENT, key=key)
        return near + self._gone[kind]


def step(
    pod: WatchedPod,
    policy: Policy,
    kind: str,
    mass_failure: int | None,
    witness: Witness | None,
    now: datetime,
) -> RescheduleStep:
    """`mass_failure` counts the pods or nodes with the condition, if they are over the limit."""
    if hold := obstacle(pod, policy, policy.moves, kind, mass_failure, now):
        return RescheduleStep("nothing", hold)
    if witness is None:
        return RescheduleStep("ask")
    silent = RescheduleHold(
        "no_witness", f"the store could not be asked: {witness.name}: {witness.trouble}"
    )
    if witness.finished is None:
        waited = now - witness.created
        return RescheduleStep(
            "ask" if waited > _STUCK else "wait", silent if waited > _SLOW else None
        )
    # The witness's creation time bounds its finish time, since its node's clock may be wrong.
    if now - min(max(witness.finished, witness.created), witness.created + _STUCK) > _FRESH:
        return RescheduleStep("ask")
    if (report := witness.lease_report) is None:
        return RescheduleStep("wait", silent)
    hold = judge(report, kind, policy.most_age_s)
    return RescheduleStep("wait" if hold else "replace", hold)


def judge(report: LeaseReport, kind: str, most_age_s: float) -> RescheduleHold | None:
    if report.commit is None or report.age_s is None:
        return RescheduleHold("no_snapshot", "the store has no snapshot of it")
    if kind == NODE_LOST and report.lease == "held":
        return RescheduleHold("lease_held", "its lease has not expired, so it may be running")
    if report.age_s > most_age_s:
        reason = f"what the store has is {report.age_s:.0f} s old, which is over maxSnapshotAge"
        return RescheduleHold("snapshot_too_old", reason)
    return None


def obstacle(
    pod: WatchedPod,
    policy: Policy | None,
    moves: Iterable[Move],
    kind: str,
    mass_failure: int | None,
    now: datetime,
) -> RescheduleHold | None:
    if mass_failure:
        what = "nodes have been lost" if kind == NODE_LOST else f"pods have had {kind}"
        return RescheduleHold("mass_failure", f"{mass_failure} {what}, so the cause may be shared")
    if pod.role is None:
        return RescheduleHold("no_owner", "nothing would start it on another node")
    if pod.origin is not None and not (policy and policy.leads_to(pod.origin)):
        return RescheduleHold("policy_changed", "its next pod might not find its history")
    if pod.claims:
        return RescheduleHold(
            "has_claim", f"its next pod would get the claim {pod.claims[0]} as it is"
        )
    earlier = (move for move in recent(moves, now) if move.uid != pod.uid)
    if kind != NODE_LOST and any((m.role, m.condition) == (pod.role, kind) for m in earlier):
        return RescheduleHold("moved_in_vain", "it was just rescheduled for the same fault")
    return None
