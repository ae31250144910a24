"""What is wrong with a pod, from its node and its sidecar. No I/O."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from cluster.controller import names, times
from cluster.controller.policy import Policy
from cluster.controller.polling import PollResult
from cluster.controller.watched import WatchedNode, WatchedPod
from cluster.objects import PREFIX

NODE_LOST = "node_lost"
UNREACHABLE = "sidecar_unreachable"
UNPROTECTED = "unprotected"
POLICY_CHANGED = "policy_changed"
POOL_FULL = "pool_full"
_OURS = (NODE_LOST, UNREACHABLE, UNPROTECTED, POLICY_CHANGED)
VOLUME_FAULTS = tuple(
    f"volume_{kind}"
    for kind in ("missing", "replaced", "read_only", "io_error", "low_space", "low_inodes")
)
_MISSES = 3  # failed polls in a row
_SAME_LOSS = timedelta(minutes=1)


@dataclass(frozen=True)
class Fault:
    since: datetime
    message: str
    seen: datetime | None  # when the fault was last confirmed, or None if it never was


def faults(
    pod: WatchedPod,
    policy: Policy | None,
    node: WatchedNode | None,
    answer: PollResult | None,
    now: datetime,
) -> dict[str, Fault]:
    if not pod.protected and (policy or pod.asks or not pod.volumes):
        message = (
            "It started without ridealong, so its data is not saved. Replace it, after copying "
            "out what is on an emptyDir, and renaming any container of its own named ridealong."
        )
        return {UNPROTECTED: Fault(pod.created, message, now)}
    known = {
        key.removeprefix(names.CONDITION): since
        for key, value in pod.annotations.items()
        if key.startswith(names.CONDITION) and (since := times.parse(value))
    }
    if answer and answer.report:
        found = {
            each.type: Fault(times.parse(each.since) or pod.created, each.message, answer.at)
            for each in answer.report.conditions
            if each.type not in _OURS
        }
    else:
        # A sidecar that does not answer has not been shown to have recovered.
        found = {k: Fault(v, "", None) for k, v in known.items() if k not in _OURS}
    if node and node.lost_since:
        # Replicas, and the two signs, each date one loss a little differently.
        since = known.get(NODE_LOST, node.lost_since)
        since = since if abs(node.lost_since - since) < _SAME_LOSS else node.lost_since
        sign = "is not ready" if node.not_ready_since else "sends no heartbeat"
        found[NODE_LOST] = Fault(since, f"Its node, {node.name}, {sign}.", now)
    elif answer and answer.failures >= _MISSES and not pod.leaving:
        whose = "Its sidecar or its node's plugin" if pod.protected else "Its node's plugin"
        message = (
            f"{whose if pod.volumes else 'Its sidecar'} does not answer ({answer.error}). See its "
            "log, and let the controller through any NetworkPolicy."
        )
        found[UNREACHABLE] = Fault(known.get(UNREACHABLE, answer.at), message, now)
    elif UNREACHABLE in known and not (answer and answer.report):
        found[UNREACHABLE] = Fault(known[UNREACHABLE], "", None)
    if pod.origin is not None and not (policy and policy.leads_to(pod.origin)):
        change = "gives another secret, store or name" if policy else "no longer selects it"
        message = f"Its next pod may start empty, since the policy {change}."
        found[POLICY_CHANGED] = Fault(known.get(POLICY_CHANGED, now), message, now)
    return found


def started_empty(name: str, at: object) -> str:
    when = f" at {times.stamp(moment)}" if (moment := times.parse(at)) else ""
    return (
        f"Started empty{when}, or with only what its disk held: {name} had no history. If it was "
        f"renamed or moved, set {PREFIX}name to the old name, which `ridealong names` lists."
    )


def is_at_risk(found: dict[str, Fault], answer: PollResult | None) -> bool:
    """Whether losing the pod now could lose more than one window of writes."""
    state = answer.report.state if answer and answer.report else None
    return state in ("behind", "failing", "fenced") or any(
        kind in found for kind in (*_OURS, *VOLUME_FAULTS)
    )
