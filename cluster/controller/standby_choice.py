"""Which node is best for the next standby of a pod's claims. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import chain

from cluster.claims.objects import ClaimedVolume
from cluster.claims.report import StandbyReport
from cluster.controller.polling import PluginReport, PollResult
from cluster.controller.watched import WatchedNode, WatchedPod
from cluster.scheduling import Neighbours, PodTerm

_UPGRADE = timedelta(minutes=2)  # for which a plugin may fail to answer, and keep its standbys
_Placed = tuple[WatchedPod, WatchedNode]


@dataclass
class Group:
    """The pods of one node that share claims, with all their claims."""

    owner: WatchedNode
    pods: list[WatchedPod]
    volumes: dict[str, ClaimedVolume]  # by id


class Pools:
    """What the plugins last said, and what has been asked of them since."""

    def __init__(
        self, answers: Mapping[str, PollResult], volumes: Iterable[ClaimedVolume], now: datetime
    ) -> None:
        self._answers = answers
        self._now = now
        self._promised: Counter[str] = Counter()
        self.load: Counter[str] = Counter()
        for volume in volumes:
            for node in volume.standbys.nodes:
                self.add(node, 0 if self.standby(node, volume) else self.size(volume))

    def add(self, node: str, size: int) -> None:
        self.load[node] += 1
        self._promised[node] += size

    def report(self, node: str) -> PluginReport | None:
        return self._answers[node].plugin if node in self._answers else None

    def standby(self, node: str, volume: ClaimedVolume) -> StandbyReport | None:
        return report.standbys.get(volume.id) if (report := self.report(node)) else None

    def room(self, node: str) -> int:
        report = self.report(node)
        return report.pool.standby_room_bytes - self._promised[node] if report else 0

    def held(self, node: str, volume: ClaimedVolume) -> int:
        """The bytes that the volume's image takes there."""
        return report.images.get(volume.id, 0) if (report := self.report(node)) else 0

    def size(self, volume: ClaimedVolume, owner: str | None = None) -> int:
        """0 until a plugin has said. If the copy then does not fit, its own plugin says so."""
        reports = filter(None, (self.standby(node, volume) for node in volume.standbys.nodes))
        own = self.held(owner or volume.standbys.owner, volume)
        return max([own, *(report.needed_bytes for report in reports)])

    def staleness(self, node: str, volumes: Iterable[ClaimedVolume]) -> int:
        """0 if the node's copies are ready, as far as is known, and 1 if they once were."""
        if node not in self._answers:
            return 0
        reports = (self.standby(node, volume) for volume in volumes)
        return max(2 if not r or r.lag_s is None else int(not r.ready) for r in reports)

    def has_let_down(self, node: str, volumes: Iterable[ClaimedVolume]) -> bool:
        """A copy that merely fails stays, since the cause is most likely the store."""
        if (answer := self._answers.get(node)) and answer.failures:
            return self._now - answer.at > _UPGRADE
        return self.lacks_room(node, volumes)

    def lacks_room(self, node: str, volumes: Iterable[ClaimedVolume]) -> bool:
        reports = filter(None, (self.standby(node, volume) for volume in volumes))
        return any(report.state == "no_room" for report in reports)


class Layout:
    """The nodes, and the pods that are on them."""

    def __init__(self, nodes: Mapping[str, WatchedNode], pods: Iterable[WatchedPod]) -> None:
        self.nodes = nodes
        self.placed = [(pod, nodes[pod.node]) for pod in pods if pod.node and pod.node in nodes]
        self._within: defaultdict[str, list[_Placed]] = defaultdict(list)
        self._shunning: defaultdict[str | None, list[_Placed]] = defaultdict(list)  # None for all
        for pod, node in self.placed:
            self._within[pod.namespace].append((pod, node))
            for namespace in _scope(pod.constraints.apart):
                self._shunning[namespace].append((pod, node))
        self.zones: defaultdict[str | None, list[WatchedNode]] = defaultdict(list)
        for node in nodes.values():
            self.zones[node.zone].append(node)

    def neighbours(self, pod: WatchedPod, moving: Sequence[WatchedPod]) -> Neighbours:
        lists = [self._shunning[None], self._shunning[pod.namespace]]
        for namespace in _scope((*pod.constraints.near, *pod.constraints.apart)):
            lists.append(self._within[namespace] if namespace else self.placed)
        gone = {each.uid for each in moving}
        relevant = {p.uid: (p, n) for p, n in chain(*lists) if p.uid not in gone and not p.leaving}
        return Neighbours(pod, relevant.values())


def _scope(terms: Iterable[PodTerm]) -> set[str | None]:
    return {namespace for term in terms for namespace in term.namespaces or [None]}


class Choice:
    def __init__(self, group: Group, layout: Layout, pools: Pools) -> None:
        self._group = group
        self._layout = layout
        self._pools = pools
        self._volumes = list(group.volumes.values())
        self._neighbours = [layout.neighbours(pod, group.pods) for pod in group.pods]
        listed = dict.fromkeys(node for volume in self._volumes for node in volume.standbys.nodes)
        found = filter(None, map(layout.nodes.get, listed))
        self.current = [node for node in found if not self._why_unfit(node)]

    @cached_property
    def size(self) -> int:
        return max(self._reported_size, self.least_bytes)

    @property
    def _reported_size(self) -> int:
        return sum(self._pools.size(volume, self._group.owner.name) for volume in self._volumes)

    @cached_property
    def least_bytes(self) -> int:
        """Remembered, or a node that refused would be picked again as soon as it was dropped."""
        records = (volume.standbys for volume in self._volumes)
        known = max(r.least_bytes if r.owner == self._group.owner.name else 0 for r in records)
        is_refused = any(self._pools.lacks_room(node.name, self._volumes) for node in self.current)
        return max(known, self._reported_size) if is_refused else known

    def next(self, chosen: Sequence[WatchedNode]) -> WatchedNode | None:
        """The best zone comes first, and within it a node that has a standby already."""
        current = [node for node in self.current if node not in chosen]
        sound = [n for n in current if not self._pools.has_let_down(n.name, self._volumes)]
        for zones in self._zones_by_merit(chosen):
            if kept := next((node for node in sound if node.zone in zones), None):
                return kept
            found = (node for zone in zones for node in self._layout.zones[zone])
            new = [n for n in found if n not in (*chosen, *current) and not self._why_not(n)]
            if new:
                return max(new, key=self._merit)
        return next(iter(current), None)

    def _zones_by_merit(self, chosen: Sequence[WatchedNode]) -> list[set[str | None]]:
        home, every = self._group.owner.zone, set(self._layout.zones)
        if any(pod.claims for pod in self._group.pods):  # another driver's disk may be zonal
            return [{home}, every - {home}]
        unused = every - {None, home, *(node.zone for node in chosen)}
        return [unused, every - unused]

    def _merit(self, node: WatchedNode) -> tuple[int | str, ...]:
        return (
            any(self._pools.held(node.name, volume) for volume in self._volumes),
            sum(pod.constraints.liking(node) for pod in self._group.pods),
            node.name not in self._siblings,  # which the scheduler would spread it away from
            -self._pools.load[node.name],
            self._pools.room(node.name),
            node.name,
        )

    @cached_property
    def _siblings(self) -> set[str]:
        def workload(pod: WatchedPod) -> str:
            return (pod.role or "").partition("/")[0]

        own = set(map(workload, self._group.pods)) - {""}
        return {node.name for pod, node in self._layout.placed if workload(pod) in own}

    def _why_unfit(self, node: WatchedNode) -> str | None:
        if node is self._group.owner:
            return "has the pod"
        if not node.is_open:
            return "is lost or cordoned"
        allowed = all(pod.constraints.allow(node) for pod in self._group.pods)
        if not (allowed and all(each.allow(node) for each in self._neighbours)):
            return "does not suit the pod's selector, affinity or tolerations"
        return None

    def _why_not(self, node: WatchedNode) -> str | None:
        if cause := self._why_unfit(node):
            return cause
        if not self._pools.report(node.name):
            return "has no plugin that answers"
        is_full = self._pools.lacks_room(node.name, self._volumes)
        return (
            "has too little room" if is_full or self._pools.room(node.name) <= self.size else None
        )

    def explain(self, chosen: Sequence[WatchedNode]) -> str:
        """Why there is no `next`."""
        nodes = self._layout.nodes.values()
        causes = {"has one" if node in chosen else self._why_not(node) for node in nodes}
        listed = ", or ".join(sorted(filter(None, causes - {"has the pod"})))
        found = f"each other node {listed}" if listed else "there is no other node"
        return f"A standby has no place: {found}."
