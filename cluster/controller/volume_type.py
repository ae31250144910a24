"""The controller's part in the volume type: what it watches, polls and runs for it."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any

from backends.clock import Clock
from cluster.api import Api
from cluster.claims.objects import VOLUMES, ClaimedVolume, read_volume
from cluster.claims.stores import Stores
from cluster.controller import placement, provisioning, watched
from cluster.controller.claim_moves import AskStore, LeaseAnswer
from cluster.controller.informer import Informer
from cluster.controller.plan import ClaimState
from cluster.controller.policy import Policy
from cluster.controller.polling import PluginPoller, PluginTarget
from cluster.controller.task_runner import TaskRunner
from cluster.controller.tasks import Task, TaskKey
from cluster.controller.watched import WatchedNode, WatchedPlugin, WatchedPod
from cluster.controller.watched_claims import CLAIMS, CLASSES, read_claim, read_class
from cluster.objects import Object
from cluster.pods import Pod

_AT_ONCE = 4  # each may stretch a password, which takes 32 MiB
_ASK_EVERY_S = 1


class VolumeType:
    """Its tasks have runners of their own, so that a slow store holds up no other."""

    def __init__(
        self,
        api: Api,
        clock: Clock,
        stores: Stores,
        poll_s: float,
        pods: Callable[[], Sequence[object]],
        runner: Callable[[int], TaskRunner],
    ) -> None:
        self._clock = clock
        self._stores = stores
        self._pods = pods
        self._claims = Informer(api, clock, CLAIMS, read_claim)
        self._volumes = Informer(api, clock, VOLUMES, read_volume)
        self._classes = Informer(api, clock, CLASSES, read_class)
        self._leases: dict[str, LeaseAnswer] = {}
        self.informers: list[Informer[Any]] = [self._claims, self._volumes, self._classes]
        self.poller = PluginPoller(clock, poll_s, self._plugins_to_poll)
        self._asking, self._provisioning = runner(2 * _AT_ONCE), runner(_AT_ONCE)
        self.runners = self._asking, self._provisioning

    def _bound(self) -> dict[tuple[str, str], ClaimedVolume]:
        return {volume.claim: volume for volume in self._volumes.all() if not volume.is_released}

    def _plugins_to_poll(self) -> list[PluginTarget]:
        """Every plugin, and every node that has one of our claims but no plugin."""
        pods, bound = self._pods(), self._bound()
        addresses = {p.node: p.address for p in pods if isinstance(p, WatchedPlugin)}
        expected: dict[str, set[str]] = {node: set() for node in addresses}
        for pod in pods:
            if isinstance(pod, WatchedPod) and pod.node:
                for volume in filter(None, (bound.get((pod.namespace, c)) for c in pod.all_claims)):
                    in_use = [volume.id] if pod.started and not pod.leaving else []
                    expected.setdefault(pod.node, set()).update(in_use)
        return [PluginTarget(n, addresses.get(n), frozenset(ids)) for n, ids in expected.items()]

    def state(self) -> ClaimState:
        bound, answers = self._bound(), dict(self.poller.answers)
        wanted = provisioning.standbys_wanted(self._claims.all(), bound.values())
        all_polled = all(p.node in answers for p in self._pods() if isinstance(p, WatchedPlugin))
        return ClaimState(bound, answers, dict(self._leases), wanted, all_polled)

    def work(self, to_ask: Sequence[ClaimedVolume], now: datetime) -> None:
        for uid in self._leases.keys() - {volume.uid for volume in to_ask}:
            del self._leases[uid]
        turn = int(now.timestamp()) // _ASK_EVERY_S
        tasks: dict[TaskKey, Task] = {
            ("ask", volume.uid): AskStore(volume, turn, now, self._stores, self._leases)
            for volume in to_ask
        }
        watched = self._claims.all(), self._volumes.all(), self._classes.all()
        self._asking.work_on(tasks)
        self._provisioning.work_on(provisioning.plan(*watched, self._stores, now))

    def place(
        self,
        pod: Object,
        namespace: str,
        others: Iterable[WatchedPod],
        nodes: Iterable[WatchedNode],
        policies: Iterable[Policy],
    ) -> Object | None:
        """The pod's spec with preferences for where its data is, if anything is known of that."""
        claims = {(namespace, name) for name in Pod(pod).claims(lasting_only=True)}
        volumes = [v for v in self._volumes.all() if v.claim in claims and not v.is_released]
        spec, by_name = dict(pod["spec"]), {node.name: node for node in nodes}
        role, now = watched.role(pod), self._clock.now()
        moves = (m for p in policies if p.namespace == namespace for m in p.moves if m.role == role)
        steered = volumes and placement.steer(spec, volumes, others, by_name, moves, now)
        return spec if steered else None
