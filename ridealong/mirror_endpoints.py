"""What a mirror that runs on a schedule serves. docs/second-copy.md describes the metrics."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime

import msgspec
from msgspec import Struct
from prometheus_client import CollectorRegistry, exposition
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from backends.clock import Clock
from snapshots.maintenance.mirror.copy import Outcome
from volumes.host import status_server
from volumes.host.build_info import register_build_info


class Report(Struct):
    copy: str  # its store
    started_at: datetime
    names: list[Outcome] = []  # of the last run that got that far
    succeeded_at: datetime | None = None  # the start of the last run in which no name failed
    error: str | None = None
    sent_bytes: int = 0

    def add(self, outcomes: list[Outcome]) -> None:
        """A name that fails keeps what was known of it, so that its age goes on growing."""
        earlier = {each.name: each for each in self.names}
        for each in outcomes:
            if each.error and (known := earlier.get(each.name)):
                each.mirrored_at = each.mirrored_at or known.mirrored_at
                each.setback_at = each.setback_at or known.setback_at
        self.names = outcomes
        self.sent_bytes += sum(each.sent_bytes for each in outcomes)


@dataclass(eq=False)
class _Metrics(Collector):
    report: Report
    clock: Clock

    def collect(self) -> Iterator[Metric]:
        report, now = self.report, self.clock.now()
        ages = GaugeMetricFamily(
            "ridealong_mirror_copy_age_seconds", "Since it equalled its source.", labels=["name"]
        )
        setbacks = GaugeMetricFamily(
            "ridealong_mirror_setback_timestamp_seconds",
            "When it was found destroyed, begun anew or put back, or 0.",
            labels=["name"],
        )
        for each in report.names:
            if each.result in ("updated", "unchanged", "failed"):
                age = now - (each.mirrored_at or report.started_at)
                ages.add_metric([each.name], age.total_seconds())
            setbacks.add_metric([each.name], each.setback_at.timestamp() if each.setback_at else 0)
        success = GaugeMetricFamily(
            "ridealong_mirror_last_success_timestamp_seconds",
            "When the last run began in which no name failed, or 0.",
            labels=["copy"],
        )
        success.add_metric(
            [report.copy], report.succeeded_at.timestamp() if report.succeeded_at else 0
        )
        yield from (ages, setbacks, success)
        yield CounterMetricFamily("ridealong_mirror_sent_bytes", "Copied.", report.sent_bytes)


def serve_http(report: Report, clock: Clock, host: str, port: int) -> AbstractContextManager[int]:
    registry = CollectorRegistry()
    registry.register(_Metrics(report, clock))
    register_build_info(registry, "mirror")
    return status_server.serve_status(
        (host, port),
        unhealthy=lambda: None,
        unready=lambda: None,
        status=lambda: msgspec.json.encode(report),
        metrics=lambda: exposition.generate_latest(registry),
    )
