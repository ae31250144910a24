"""Steering a new pod to the node that has its claims' data. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from cluster.claims.objects import ClaimedVolume
from cluster.controller import reschedule
from cluster.controller.claim_moves import last_move
from cluster.controller.health import NODE_LOST
from cluster.controller.policy import Move
from cluster.controller.tasks import Event, Task, TaskKey
from cluster.controller.watched import WatchedNode, WatchedPod
from cluster.objects import Object, ensure, entries, mapping
from cluster.scheduling import PREFERRED
from cluster.stand_in import away_from, on_node

_HOSTNAME = "kubernetes.io/hostname"


def steer(
    spec: Object,
    volumes: Sequence[ClaimedVolume],
    pods: Iterable[WatchedPod],
    nodes: Mapping[str, WatchedNode],
    by_policy: Iterable[Move],
    now: datetime,
) -> bool:
    """Add preferences to the `spec` of a pod with those volumes. False if there are none."""

    def is_open(name: str | None) -> bool:
        return name in nodes and nodes[name or ""].is_open

    moves = reschedule.recent([*filter(None, map(last_move, volumes)), *by_policy], now)
    faulty = {move.node for move in moves if move.condition != NODE_LOST}
    claims = {volume.claim for volume in volumes}
    users = [
        pod
        for pod in pods
        if any((pod.namespace, name) in claims for name in pod.all_claims)
        and is_open(pod.node)
        and not (pod.node in faulty and (pod.leaving or pod.uid in {move.uid for move in moves}))
    ]
    if users:  # on any other node it would wait for the lease
        user = min(users, key=lambda pod: (not pod.started, pod.leaving, pod.created))
        _prefer(spec, on_node(user.node or ""), 100)
        _outweigh_anti_affinity(spec, user)
        return True
    records = [volume.standbys for volume in volumes]
    copies = dict.fromkeys(node for r in records if r.owner for node in (r.owner, *r.nodes))
    copies |= dict.fromkeys(volume.copied_on for volume in volumes if volume.copied_on)
    liked = [node for node in copies if is_open(node) and node not in faulty]
    shunned = sorted({*copies, *(move.node for move in moves)} - {*liked})
    for rank, node in enumerate(liked):
        _prefer(spec, on_node(node), max(30, 100 - 30 * rank))
    if shunned:
        # The scheduler scales these by the best node's sum, so a large one would dilute the rest.
        prefer_other_nodes(spec, shunned, 10 if liked else 100)
    return bool(liked or shunned)


def prefer_other_nodes(spec: Object, nodes: list[str], weight: int = 100) -> None:
    """Set only a preference, so that a cluster with no other node can still run the pod."""
    _prefer(spec, away_from(nodes), weight)


def _preferences(spec: Object, kind: str) -> list[Object]:
    found: list[Object] = ensure(ensure(ensure(spec, "affinity", {}), kind, {}), PREFERRED, [])
    return found


def _prefer(spec: Object, term: Object, weight: int) -> None:
    _preferences(spec, "nodeAffinity").append({"weight": weight, "preference": term})


def _outweigh_anti_affinity(spec: Object, user: WatchedPod) -> None:
    """Many charts spread their pods softly, which scores as much as a preferred node does.

    Each such term counts twice, since the old pod has it too.
    """
    against = entries(mapping(spec, "affinity", "podAntiAffinity"), PREFERRED)
    if against and user.labels:
        term = {"labelSelector": {"matchLabels": dict(user.labels)}, "topologyKey": _HOSTNAME}
        count = 2 * sum(each.get("weight", 0) for each in against) // 100 + 1
        near = {"weight": 100, "podAffinityTerm": term}
        _preferences(spec, "podAffinity").extend([near] * min(count, 10))


def stranded(
    pods: Iterable[WatchedPod], nodes: Mapping[str, WatchedNode], now: datetime
) -> Iterator[tuple[TaskKey, Task]]:
    """Tell each pod that waits for a claim which a pod on another node is not giving up."""
    users: defaultdict[str, list[WatchedPod]] = defaultdict(list)
    staying = [p for p in pods if p.volumes and p.node in nodes and not p.leaving]
    for pod in staying:
        if pod.started and not nodes[pod.node or ""].lost_since:
            for volume in pod.volumes:
                users[volume.id].append(pod)
    for pod in (each for each in staying if not each.started):
        found = ((v, user) for v in pod.volumes for user in users[v.id] if user.node != pod.node)
        for volume, user in found:
            message = (
                f"It waits on {pod.node} for the claim {volume.claim[1]}, which {user.name} has on "
                f"{user.node}. A claim is on one node at a time. In a rolling update, delete "
                f"{user.name} to go on, and give the Deployment `strategy: {{type: Recreate}}`."
            )
            yield (
                ("stranded", pod.uid),
                Event(pod.reference, "ClaimInUse", message, f"{now:%F %H}", now),
            )
