"""What Kubernetes does for a NotReady node, done as soon as it falls silent. No I/O."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from cluster.controller import names, times
from cluster.controller.tasks import Patch, Task, TaskKey
from cluster.controller.watched import WatchedNode, WatchedReplica
from cluster.objects import Object

_PERIOD = timedelta(seconds=11)


def _set_taints(node: WatchedNode, taints: list[Object]) -> Patch:
    """The version is named, since a patch replaces the whole list."""
    changes = {"metadata": {"resourceVersion": node.version}, "spec": {"taints": taints}}
    return Patch(f"/api/v1/nodes/{node.name}", changes)


def taint(node: WatchedNode) -> Patch | None:
    """None once the scheduler avoids the node."""
    if node.not_ready_since or node.is_tainted_as_lost:
        return None
    return _set_taints(node, [*node.taints, {"key": names.LOST_TAINT, "effect": "NoSchedule"}])


def more_may_follow(node: WatchedNode, nodes: Iterable[WatchedNode], now: datetime) -> bool:
    """Nodes that are cut off together fall silent one by one, over a heartbeat's period.

    Moving the first ones' pods at once would slip past the limit on mass failures.
    """
    if not node.silent_since or now - node.silent_since >= _PERIOD:
        return False
    others = [other for other in nodes if other is not node]
    silent = (other.silent_since for other in others if other.silent_since)
    together = [since for since in silent if abs(since - node.silent_since) < _PERIOD]
    is_alone = not (together or any(n.is_overdue and not n.silent_since for n in others))
    return not is_alone and now - min([node.silent_since, *together]) < _PERIOD


def upkeep(
    nodes: Mapping[str, WatchedNode], replicas: Iterable[WatchedReplica], now: datetime
) -> dict[TaskKey, Task]:
    tasks: dict[TaskKey, Task] = {
        ("untaint", name): _set_taints(n, [t for t in n.taints if t["key"] != names.LOST_TAINT])
        for name, n in nodes.items()
        if n.is_tainted_as_lost and n.is_beating
    }
    for replica in replicas:
        if (node := nodes.get(replica.node)) and node.silent_since:
            tasks["unready", replica.path] = _mark_unready(replica, now)
    return tasks


def _mark_unready(replica: WatchedReplica, now: datetime) -> Patch:
    """Or the API server would send it half the reviews. Its kubelet undoes this, if it returns."""
    unready = {"status": "False", "reason": "NodeLost", "lastTransitionTime": times.stamp(now)}
    conditions = [c | unready if c["type"] == "Ready" else c for c in replica.conditions]
    version = {"resourceVersion": replica.version}
    return Patch(
        f"{replica.path}/status", {"metadata": version, "status": {"conditions": conditions}}
    )
