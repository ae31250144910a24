"""The controller's /metrics. docs/controller.md lists them."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import CONTENT_TYPE_LATEST, generate_latest

from volumes.host.build_info import register_build_info
from volumes.host.http_server import Reply

_PREFIX = "ridealong_controller_"
_COUNTED = {
    "pods": ("state", "Pods that are protected, and those at risk."),
    "conditions": ("type", "Pods with each condition."),
    "notified": ("type", "Pods whose condition has outlasted a Notify reaction's threshold."),
    "held": ("reason", "Pods that are due to be rescheduled, and are not."),
    "standbys": ("state", "Standby copies that are ready, behind, or missing for lack of a node."),
}
_BUCKETS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.25, 1, 5)


class ControllerMetrics:
    def __init__(self) -> None:
        self._registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        register_build_info(own, "controller")
        self.leading = Gauge(f"{_PREFIX}acting", "1 for the replica that acts.", registry=own)
        self.expiry = Gauge(
            f"{_PREFIX}certificate_expiry_seconds", "When the served one ends.", registry=own
        )
        self.tasks = Counter(
            f"{_PREFIX}tasks", "Changes that it tried.", ["kind", "result"], registry=own
        )
        self.admissions = Histogram(
            f"{_PREFIX}admission_seconds", "Reviews.", ["result"], registry=own, buckets=_BUCKETS
        )
        self._counted = {
            name: Gauge(_PREFIX + name, text, [label], registry=own)
            for name, (label, text) in _COUNTED.items()
        }
        self._shown: set[tuple[str, str]] = set()

    def show(self, counts: Mapping[tuple[str, str], int]) -> None:
        for name, label in self._shown - counts.keys():
            self._counted[name].remove(label)
        for (name, label), count in counts.items():
            self._counted[name].labels(label).set(count)
        self._shown = set(counts)

    def reply(self, _: bytes) -> Reply:
        return 200, CONTENT_TYPE_LATEST, generate_latest(self._registry)
