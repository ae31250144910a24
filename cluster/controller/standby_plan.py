"""Keeping each PersistentVolume's list of standbys right. No I/O, and no memory."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

import msgspec
from msgspec.structs import replace

from cluster.claims import names, standbys
from cluster.claims.objects import VOLUMES, ClaimedVolume
from cluster.claims.standbys import Standbys
from cluster.controller.standby_choice import Choice, Group, Layout, Pools
from cluster.controller.tasks import Event, Patch, Task, TaskKey
from cluster.controller.watched import WatchedNode


class StandbyPlan:
    """`wanted` has the setting of each volume that outlives its pod, by id."""

    def __init__(
        self,
        layout: Layout,
        pools: Pools,
        volumes: Sequence[ClaimedVolume],
        wanted: Mapping[str, int],
        now: datetime,
        *,
        all_polled: bool,
    ) -> None:
        self._layout = layout
        self._pools = pools
        self._wanted = wanted
        self._now = now
        self._all_polled = all_polled
        self.tasks: dict[TaskKey, Task] = {}
        self.counts: Counter[tuple[str, str]] = Counter()

        idle = {volume.id: volume for volume in volumes}
        for group in self._groups():
            record = self._choose(group)
            for volume in group.volumes.values():
                if record.wanted > len(record.nodes):
                    self.counts["standbys", "missing"] += record.wanted - len(record.nodes)
                self._write(volume, record)
                idle.pop(volume.id, None)
        for volume in idle.values():
            self._write(volume, self._kept(volume.standbys))

    def _groups(self) -> list[Group]:
        """A pod on a lost node may have been replaced already, so the others come first."""
        running = [(pod, node) for pod, node in self._layout.placed if pod.started and pod.volumes]
        running.sort(key=lambda pair: (bool(pair[1].lost_since), pair[0].leaving, pair[0].created))
        of_volume: dict[str, Group] = {}
        for pod, node in running:
            group = Group(node, [pod], {v.id: v for v in pod.volumes if v.id in self._wanted})
            touched = {id(g): g for key in group.volumes if (g := of_volume.get(key))}.values()
            if all(other.owner is node for other in touched):
                for other in touched:
                    group.pods += other.pods
                    group.volumes |= other.volumes
                of_volume |= dict.fromkeys(group.volumes, group)
        return list({id(group): group for group in of_volume.values()}.values())

    def _kept(self, record: Standbys) -> Standbys:
        """With no pod, nothing says where the next could run, so no node is added."""
        owner = self._layout.nodes.get(record.owner)
        if not (record.wanted or (owner and owner.wants_warming)):
            return Standbys()
        found = filter(None, map(self._layout.nodes.get, record.nodes))
        return replace(record, nodes=tuple(node.name for node in found if node.is_open))

    def _choose(self, group: Group) -> Standbys:
        wanted = max(self._wanted[key] for key in group.volumes)
        is_moving = group.owner.wants_warming and any(pod.role for pod in group.pods)
        if not (count := max(wanted, int(is_moving))):
            return Standbys()

        def staleness(node: WatchedNode) -> int:
            return self._pools.staleness(node.name, group.volumes.values())

        choice, chosen = Choice(group, self._layout, self._pools), list[WatchedNode]()
        while len(chosen) < count and (node := choice.next(chosen)):
            chosen.append(node)
        new = [node for node in chosen if node not in choice.current]
        for node in new:
            self._pools.add(node.name, choice.size)
        # A copy that is being replaced serves until its successor has caught up.
        lacking = count - sum(not staleness(node) for node in chosen)
        outgoing = [n for n in choice.current if n not in chosen and not staleness(n)][:lacking]
        nodes = sorted([n for n in choice.current if n in chosen + outgoing] + new, key=staleness)
        problem = choice.explain(chosen) if len(chosen) < count and self._all_polled else ""
        listed = tuple(node.name for node in nodes)
        return Standbys(group.owner.name, listed, wanted, problem, choice.least_bytes)

    def _write(self, volume: ClaimedVolume, record: Standbys) -> None:
        for node in record.nodes[: record.wanted]:
            report = self._pools.standby(node, volume)
            self.counts["standbys", "ready" if report and report.ready else "behind"] += 1
        labels = frozenset(map(standbys.label, record.nodes))
        if (record, labels) == (volume.standbys, volume.standby_labels):
            return
        text = msgspec.json.encode(record).decode() if record.owner else None
        metadata = {
            "uid": volume.uid,
            "annotations": {names.STANDBYS: text},
            "labels": dict.fromkeys(volume.standby_labels) | dict.fromkeys(labels, "true"),
        }
        events = tuple(self._events(volume, record))
        patch = Patch(f"{VOLUMES}/{volume.name}", {"metadata": metadata}, events)
        self.tasks["standby", volume.uid] = patch

    def _events(self, volume: ClaimedVolume, record: Standbys) -> Iterator[Event]:
        about, now = volume.claim_reference, self._now
        for node in record.nodes:
            if node not in volume.standbys.nodes:
                message, occasion = f"{node} keeps a standby copy.", f"{node} {now:%F %R}"
                yield Event(about, "StandbyPlaced", message, occasion, now, warning=False)
        if record.wanted and record.problem not in ("", volume.standbys.problem):
            yield Event(about, "NoStandby", record.problem, f"{record.problem} {now:%F %H}", now)
