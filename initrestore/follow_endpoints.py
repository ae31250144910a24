"""A follower's read-only HTTP endpoints. docs/monitoring.md describes the metrics."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import msgspec
from prometheus_client import CollectorRegistry, ProcessCollector, exposition
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from backends.metered import MeteredStore
from initrestore.follow import Following
from volumes.host import status_server
from volumes.host.build_info import register_build_info
from volumes.host.store_metrics import store_metrics


class _Metrics(Collector):
    def __init__(self, following: Following, store: MeteredStore) -> None:
        self._following = following
        self._store = store

    def collect(self) -> Iterator[Metric]:
        following, status = self._following, self._following.status()
        info = GaugeMetricFamily("ridealong_follow_info", "The name followed.", labels=["name"])
        info.add_metric([status.name], 1)
        yield info
        taken = status.commit.time.timestamp() if status.commit else None
        for name, meaning, value in (
            ("lag_seconds", "How long ago the head was what the copy is.", status.lag_s),
            ("commit_timestamp_seconds", "When the copy's commit was taken.", taken),
            ("ready", "1 while the lag is within the window.", status.state == "following"),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"ridealong_follow_{name}", meaning, value)
        yield CounterMetricFamily(
            "ridealong_follow_updates", "Changes of commit.", following.updates
        )
        yield CounterMetricFamily("ridealong_follow_failures", "Failed tries.", following.failures)
        yield from store_metrics(self._store)


def serve_http(
    following: Following, store: MeteredStore, host: str, port: int
) -> AbstractContextManager[int]:
    registry = CollectorRegistry()
    registry.register(_Metrics(following, store))
    ProcessCollector(registry=registry)
    register_build_info(registry, "follower")

    def unready() -> str | None:
        state = following.status().state
        return None if state == "following" else state

    return status_server.serve_status(
        (host, port),
        unhealthy=lambda: None,
        unready=unready,
        status=lambda: msgspec.json.encode(following.status()),
        metrics=lambda: exposition.generate_latest(registry),
    )
