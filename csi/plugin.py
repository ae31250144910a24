"""The plugin as a whole, from its start to its last saves."""

import gc
import logging
import os
import resource
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from backends.clock import Clock
from backends.errors import BadSettings
from cluster.api import Api
from cluster.claims.names import DRIVER
from cluster.claims.stores import Stores
from csi.destroyer import Destroyer
from csi.kubernetes import Kubernetes
from csi.node.copy import Host
from csi.node.guard_client import GuardClient
from csi.node.metrics import NodeMetrics
from csi.node.node import Node
from csi.node.pool import Pool
from csi.node.trace import Trace, instance_name
from csi.services.controller import ControllerService
from csi.services.directory import Directory
from csi.services.identity import Identity, Registration
from csi.services.node import NodeService
from csi.services.server import serving
from sidecar.groups import Groups
from volumes.host import linux, status_server

log = logging.getLogger(__name__)

_TICK_S = 1.0
_HUNG_S = 120.0
_CAP_SYS_ADMIN = 21


@dataclass(frozen=True)
class PluginConfig:
    endpoint: Path
    node_name: str
    pool_dir: Path
    keep_free: float
    trace_buffer_kib: int
    registry_dir: Path | None
    guard_socket: Path | None  # None if the plugin is to start a guard of its own
    taints: frozenset[str]
    listen: tuple[str, int] | None
    must_listen: bool
    shared_variables: Mapping[str, str]  # settings that every volume gets


def _controller_services(
    stores: Stores, api: Api | None, wake: Callable[[str], None]
) -> dict[str, object]:
    destroyer = Destroyer(stores)
    if not api:
        destroyer.start()
    service = ControllerService(stores, Directory(stores, api), wake, destroyer.wake)
    return {"csi.v1.Identity": Identity(), "csi.v1.Controller": service}


class ControllerPlugin:
    """Only the calls that need no node, for a stock sidecar such as csi-snapshotter."""

    def __init__(self, endpoint: Path, stores: Stores, api: Api | None) -> None:
        self._endpoint = endpoint
        self._stores = stores
        self._api = api
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        services = _controller_services(self._stores, self._api, lambda name: None)
        with closing(self._stores.secrets), serving(self._endpoint, services):
            log.info("Serving %s on %s.", DRIVER, self._endpoint)
            self._stopping.wait()


class Plugin:
    def __init__(self, config: PluginConfig, stores: Stores, api: Api | None) -> None:
        self._config = config
        self._stores = stores
        self._api = api
        self._cluster = api and Kubernetes(api, config.node_name, config.taints, stores.secrets)
        self._registration = Registration(config.endpoint)
        self._stopping = threading.Event()
        self._ticked_at = time.monotonic()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        config, cluster = self._config, self._cluster
        if not (linux.has_capability(_CAP_SYS_ADMIN) and os.path.exists("/dev/loop-control")):
            raise BadSettings("The plugin must be privileged, and have the node's /dev.")
        with suppress(ValueError, OSError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        gc.freeze()  # what is loaded by now stays, and would only lengthen each collection
        pool = Pool(config.pool_dir, config.keep_free)
        own_socket = pool.path / "guard.sock"
        guard = GuardClient(config.guard_socket or own_socket, own=not config.guard_socket)
        guard.start()
        with ExitStack() as stack:
            trace = Trace(instance_name(config.node_name, pool.path), config.trace_buffer_kib)
            stack.callback(trace.close)
            parts = pool, self._stores, guard, trace, Groups(Clock())
            host = Host(config.node_name, *parts, config.shared_variables)
            node = Node(host, cluster.warn if cluster else lambda *_: None)
            node.load()
            if cluster:
                cluster.start()
            stack.callback(self._stores.secrets.close)
            self._serve_http(stack, node)
            stack.callback(node.stop)
            self._serve_grpc(stack, node)
            log.info("Serving %s on %s.", DRIVER, config.endpoint)
            while not self._stopping.wait(_TICK_S):
                self._ticked_at = time.monotonic()
                node.tick(*((cluster.flush_request, cluster.standbys) if cluster else (None, {})))

    def _serve_grpc(self, stack: ExitStack, node: Node) -> None:
        config = self._config
        services = _controller_services(self._stores, self._api, node.wake)
        services["csi.v1.Node"] = NodeService(config.node_name, node, self._stores.parsers)
        stack.enter_context(serving(config.endpoint, services))
        if config.registry_dir:
            registration = {"pluginregistration.Registration": self._registration}
            stack.enter_context(serving(config.registry_dir / f"{DRIVER}-reg.sock", registration))

    def _serve_http(self, stack: ExitStack, node: Node) -> None:
        """One volume's trouble fails neither probe, since a restart would touch them all."""
        config = self._config
        if not config.listen:
            return

        def unhealthy() -> str | None:
            hung = time.monotonic() - self._ticked_at > _HUNG_S and not self._stopping.is_set()
            return "The plugin hangs." if hung else None

        server = status_server.serve_status(
            config.listen,
            unhealthy=unhealthy,
            unready=lambda: self._registration.problem if config.registry_dir else None,
            status=lambda: msgspec.json.encode(node.report()),
            metrics=NodeMetrics(node).text,
        )
        status_server.start(stack, server, config.listen[0], must=config.must_listen)
