"""Which nodes have stopped renewing their Lease, by this process's own clock."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from backends.clock import Clock
from backends.errors import RidealongError
from cluster.api import Api
from cluster.controller.informer import Informer
from cluster.controller.watched import WatchedNode
from cluster.objects import Object, mapping

_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_SILENCE_S = 15.0
_SHARE_OF_A_TERM = 0.375  # a kubelet renews after a quarter of it, which is 10 s by default
_OVERDUE = 0.75  # of the silence
_EVERY_S = 0.25
_PROMPT_S = 3.0
_NEWS_S = 60.0


@dataclass(frozen=True, slots=True)
class _Heartbeat:
    node: str
    renewed: str  # by the node's clock, so it is only compared with its earlier value
    patience_s: float


@dataclass(frozen=True, slots=True)
class _Pulse:
    renewed: str
    counted_from: float
    was_heard: bool  # the Lease has changed while this process watched
    is_overdue: bool = False
    silent_since: datetime | None = None


def _read(found: Object) -> _Heartbeat:
    spec = mapping(found, "spec")
    patience_s = max(_SILENCE_S, _SHARE_OF_A_TERM * spec.get("leaseDurationSeconds", 0))
    return _Heartbeat(found["metadata"]["name"], spec.get("renewTime", ""), patience_s)


class Heartbeats:
    """Silence counts only while the API server answers, since no kubelet can renew without it."""

    def __init__(self, api: Api, clock: Clock) -> None:
        self._api = api
        self._clock = clock
        self._pulses: dict[str, _Pulse] = {}
        self._news_until = 0.0
        self.informer = Informer(api, clock, _LEASES, _read)

    @property
    def has_news(self) -> bool:
        """Whether a node has just fallen silent."""
        return self._clock.monotonic() < self._news_until

    def applied_to(self, nodes: Iterable[WatchedNode]) -> list[WatchedNode]:
        return [_with_pulse(node, self._pulses.get(node.name)) for node in nodes]

    def run(self) -> None:
        while True:
            self.check()
            self._clock.sleep(_EVERY_S)

    def check(self) -> None:
        pulses, in_doubt = {}, not self.informer.fresh
        for beat in self.informer.all():
            now, pulse = self._clock.monotonic(), self._pulses.get(beat.node)
            if pulse is None or pulse.renewed != beat.renewed:
                pulse = _Pulse(beat.renewed, now, was_heard=pulse is not None)
            elif now - pulse.counted_from >= beat.patience_s and not pulse.silent_since:
                in_doubt = in_doubt or not self._is_the_latest(beat)
                if not in_doubt:
                    pulse = replace(pulse, silent_since=self._clock.now())
                    self._news_until = now + _NEWS_S
            if not pulse.is_overdue and now - pulse.counted_from >= _OVERDUE * beat.patience_s:
                pulse = replace(pulse, is_overdue=True)
            pulses[beat.node] = pulse
        if in_doubt:
            now = self._clock.monotonic()
            pulses = {node: replace(pulse, counted_from=now) for node, pulse in pulses.items()}
        self._pulses = pulses

    def _is_the_latest(self, beat: _Heartbeat) -> bool:
        """A watch can die without a sign, so ask."""
        began = self._clock.monotonic()
        try:
            latest = _read(self._api.get(f"{_LEASES}/{beat.node}"))
        except RidealongError:
            return False
        return latest == beat and self._clock.monotonic() - began < _PROMPT_S


def _with_pulse(node: WatchedNode, pulse: _Pulse | None) -> WatchedNode:
    if pulse is None:
        return node
    is_beating = pulse.was_heard and not pulse.silent_since
    return replace(
        node, silent_since=pulse.silent_since, is_beating=is_beating, is_overdue=pulse.is_overdue
    )
