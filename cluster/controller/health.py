"""What is wrong with a pod, from its node and its sidecar. No I/O."""

from dataclasses import dataclass
from datetime import datetime

from cluster.controller import names, times
from cluster.controller.fleet import Member, Node
from cluster.controller.polling import Answer

NODE_LOST = "node_lost"
UNREACHABLE = "sidecar_unreachable"
UNPROTECTED = "unprotected"
_OURS = (NODE_LOST, UNREACHABLE, UNPROTECTED)
VOLUME_FAULTS = tuple(
    f"volume_{kind}"
    for kind in ("missing", "replaced", "read_only", "io_error", "low_space", "low_inodes")
)
_MISSES = 3  # of polls in a row


@dataclass(frozen=True)
class Fault:
    since: datetime
    message: str
    confirmed: bool = True  # False if it is only the last that was known


def faults(pod: Member, node: Node | None, answer: Answer | None) -> dict[str, Fault]:
    if not pod.protected:
        message = (
            "It started without ridealong, so its data is not saved. Its next pod will be "
            "protected; copy out what is on an emptyDir before you replace it."
        )
        return {UNPROTECTED: Fault(pod.created, message)}
    known = {
        key.removeprefix(names.CONDITION): since
        for key, value in pod.notes.items()
        if key.startswith(names.CONDITION) and (since := times.parse(value))
    }
    if answer and answer.report:
        found = {
            each.type: Fault(times.parse(each.since) or pod.created, each.message)
            for each in answer.report.conditions
            if each.type not in _OURS
        }
    else:
        # Silence is not recovery.
        found = {k: Fault(v, "", False) for k, v in known.items() if k not in _OURS}
    if node and node.lost_since:
        found[NODE_LOST] = Fault(node.lost_since, f"Its node, {node.name}, is not ready.")
    elif answer and answer.failures >= _MISSES and not pod.leaving:
        message = (
            f"Its sidecar does not answer ({answer.error}). See its log, and let the controller "
            "through any NetworkPolicy."
        )
        found[UNREACHABLE] = Fault(known.get(UNREACHABLE, answer.at), message)
    elif UNREACHABLE in known and not (answer and answer.report):
        found[UNREACHABLE] = Fault(known[UNREACHABLE], "", False)
    return found


def is_at_risk(found: dict[str, Fault], answer: Answer | None) -> bool:
    """A crash now might lose more than the window."""
    state = answer.report.state if answer and answer.report else None
    return state in ("behind", "failing", "fenced") or any(
        kind in found for kind in (*_OURS, *VOLUME_FAULTS)
    )
