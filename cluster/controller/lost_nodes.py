"""What Kubernetes does for a NotReady node, done as soon as it falls silent. No I/O."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from cluster.controller import names, times
from cluster.controller.tasks import Patch, Task, TaskKey
from cluster.controller.watched import WatchedNode, WatchedReplica
from cluster.objects import Object


def _set_taints(node: WatchedNode, taints: list[Object]) -> Patch:
    """The version is named, since a patch replaces the whole list."""
    changes = {"metadata": {"resourceVersion": node.version}, "spec": {"taints": taints}}
    return Patch(f"/api/v1/nodes/{node.name}", changes)


def taint(node: WatchedNode) -> Patch | None:
    """None once the scheduler avoids the node."""
    if node.not_ready_since or node.is_tainted_as_lost:
        return None
    return _set_taints(node, [*node.taints, {"key": names.LOST_TAINT, "effect": "NoSchedule"}])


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
