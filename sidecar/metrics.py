"""The metrics at /metrics. docs/monitoring.md describes each one."""

import logging
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, exposition
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from backends.metered import MeteredStore
from sidecar.health import Reading
from sidecar.status import Status
from snapshots.history.head import DrillRun
from volumes.host.build_info import register_build_info
from volumes.host.store_metrics import store_metrics

log = logging.getLogger(__name__)

_SAVE_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Counters:
    """The metrics that the saving thread adds to."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._commits = Counter(
            "ridealong_commits", "Commits made.", ["consistency"], registry=registry
        )
        self.failures = Counter("ridealong_save_failures", "Failed attempts.", registry=registry)
        self._durations = Histogram(
            "ridealong_save_duration_seconds",
            "Time that a commit took.",
            buckets=_SAVE_BUCKETS_S,
            registry=registry,
        )
        self._pauses = Histogram(
            "ridealong_pause_duration_seconds",
            "Time that a cut held the app still.",
            buckets=(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30),
            registry=registry,
        )
        for label in ("consistent", "fuzzy"):
            self._commits.labels(label)

    def committed(self, consistency: str, seconds: float) -> None:
        self._commits.labels(consistency).inc()
        self._durations.observe(seconds)

    def paused(self, seconds: float) -> None:
        self._pauses.observe(seconds)
        log.debug("Paused the app for %.4f s.", seconds)


class Metrics(Collector):
    """The counters, and the metrics that are read from the status at each scrape."""

    def __init__(
        self,
        counters: Counters,
        status: Callable[[], Status],
        store: MeteredStore,
        disks: Mapping[str, Reading],
    ) -> None:
        self._status = status
        self._store = store
        self._disks = disks
        self._counters = counters
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        register_build_info(self._registry, "sidecar")
        self._registry.register(self)

    def text(self) -> bytes:
        return exposition.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from of_status(self._status())
        yield from self.counted()

    def counted(self) -> Iterator[Metric]:
        """The metrics that the status does not give."""
        yield from self._counters.registry.collect()
        disks = {name: r.disk for name, r in dict(self._disks).items() if r.disk}
        free = {name: disk.f_bavail * disk.f_frsize for name, disk in disks.items()}
        yield _labelled("volume_free_bytes", "Room left on its disk.", "volume", free)
        yield from store_metrics(self._store)
        waited_s = self._store.throttle.waited_s
        yield CounterMetricFamily(
            "ridealong_upload_throttled_seconds",
            "Waits for the upload limit.",
            waited_s,
        )


def of_status(status: Status) -> Iterator[Metric]:
    for name, meaning, value in _gauges(status):
        if value is not None:
            number = value.timestamp() if isinstance(value, datetime) else value
            yield GaugeMetricFamily(f"ridealong_{name}", meaning, number)
    yield _labelled("info", "The name that this sidecar saves.", "name", {status.name: 1})
    since = {condition.type: condition.since.timestamp() for condition in status.conditions}
    yield _labelled("condition_since_seconds", "When it began.", "type", since)
    yield CounterMetricFamily(
        "ridealong_missed_changes", "Changes that only a scan found.", status.missed_changes or 0
    )


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"ridealong_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _gauges(status: Status) -> Iterator[tuple[str, str, float | datetime | None]]:
    yield "unsaved_age_seconds", "Age of the oldest unsaved write; 0 if none.", status.at_risk_s
    yield "window_seconds", "The loss window.", status.window_s
    yield "upload_limit_bytes_per_second", "The upload limit.", status.upload_limit_bytes_s
    newest = status.commit.time if status.commit else None
    yield "last_commit_timestamp_seconds", "When the newest commit was taken.", newest
    yield "history_commits", "Commits in the history.", status.history_commits
    yield "history_bytes", "Size of the history in the store.", status.history_bytes
    yield "fenced", "1 once another owner has the name.", status.state == "fenced"
    yield "lease_epoch", "The number of takeovers.", status.epoch
    yield "lease_age_seconds", "Time since the lease was renewed.", status.lease_age_s
    yield "lease_ttl_seconds", "The age at which a successor may take it.", status.lease_ttl_s
    for job, run in (("gc", status.last_gc), ("verify", status.last_verify)):
        if run:
            yield f"last_{job}_timestamp_seconds", f"When {job} last ended, on any node.", run.at
            yield f"last_{job}_success", "1 if it ended well.", run.exit_code == 0
    yield from drill_gauges(status.last_drill, status.last_passed_drill)


def drill_gauges(
    last: DrillRun | None, passed: DrillRun | None
) -> Iterator[tuple[str, str, float | None]]:
    at, is_good = (last.at.timestamp(), last.exit_code == 0) if last else (None, None)
    good_at = passed.at.timestamp() if passed else None
    took_s, amount = (passed.restore_s, passed.bytes) if passed else (None, None)
    for name, meaning, value in (
        ("timestamp_seconds", "When the last drill began.", at),
        ("success", "1 if it passed.", is_good),
        ("success_timestamp_seconds", "When the last drill that passed began.", good_at),
        ("restore_seconds", "How long that drill's restore took.", took_s),
        ("restored_bytes", "How much that drill restored.", amount),
    ):
        yield f"last_drill_{name}", meaning, value
