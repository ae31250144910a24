"""The plugin's /metrics: a sidecar's for each volume, with labels, and the pool's."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, exposition
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cluster.claims.report import NodeReport
from csi.node.node import Node
from sidecar.metrics import of_status
from sidecar.status import Status
from volumes.host.build_info import register_build_info


class NodeMetrics(Collector):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        register_build_info(self._registry, "plugin")

    def text(self) -> bytes:
        return exposition.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        report, merged = self._node.report(), dict[str, Metric]()
        for each in report.volumes:
            volume = self._node.find(each.volume)
            protection = volume.copy.protection if volume else None
            counted = protection.protector.metrics.counted() if protection else ()
            labels = {"claim": each.claim or "", "volume_id": each.volume}
            for family in (*of_status(each.status), *counted):
                empty = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, empty).samples.extend(
                    sample._replace(labels=sample.labels | labels) for sample in family.samples
                )
        yield from merged.values()
        yield from _of_standbys(report)
        info = GaugeMetricFamily("ridealong_node_info", "This plugin's node.", labels=["node"])
        info.add_metric([report.node], 1)
        yield info
        pool = report.pool
        for name, meaning, value in (
            ("room_bytes", "Free on the disk, beyond what is kept free.", pool.room_bytes),
            ("cache_bytes", "Taken by images that can be evicted.", pool.cache_bytes),
            ("low", "1 while the disk is nearly at its limit.", pool.low),
            (
                "unsaved_images",
                "Unused images with work that the store lacks.",
                pool.unsaved_images,
            ),
            ("set_aside_images", "Images that could not be read.", pool.set_aside_images),
        ):
            yield GaugeMetricFamily(f"ridealong_pool_{name}", meaning, value)


def _of_standbys(report: NodeReport[Status]) -> Iterator[Metric]:
    labels = "claim", "volume_id", "node"
    meaning = "How long ago the head was what the copy is."
    lag = GaugeMetricFamily("ridealong_standby_lag_seconds", meaning, labels=labels)
    meaning = "1 while a pod that started here would have little to fetch."
    ready = GaugeMetricFamily("ridealong_standby_ready", meaning, labels=labels)
    for volume_id, each in report.standbys.items():
        values = each.claim or "", volume_id, report.node
        ready.add_metric(values, each.ready)
        if each.lag_s is not None:
            lag.add_metric(values, each.lag_s)
    yield from (lag, ready)
