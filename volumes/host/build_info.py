"""The running release, as a metric."""

from prometheus_client import CollectorRegistry, Gauge

from volumes.host.version import version


def register_build_info(registry: CollectorRegistry, component: str) -> None:
    labels = ["component", "version"]
    gauge = Gauge("ridealong_build_info", "The release that runs.", labels, registry=registry)
    gauge.labels(component, version()).set(1)
