"""`csi`, and the parsers that the volume type takes from the command line."""

import os
import re
import sys
from pathlib import Path

from backends.clock import Clock
from backends.errors import BadSettings
from cluster.api import Api, connect
from cluster.claims.parameters import Parsers
from cluster.claims.secrets import Secrets
from cluster.claims.stores import Stores
from cluster.controller.watched import DRAIN_TAINTS
from ridealong import injection, times, values
from ridealong.settings import Settings
from volumes.host import linux, signals

PARSERS = Parsers(
    lambda variables: Settings({}, variables),
    injection.check_variables,
    values.boolean,
    values.duration,
    lambda text: times.id_or_time(text, Clock().now()),
)


def stores(settings: Settings, api: Api | None, namespace: str) -> Stores:
    memory_dir = Path(settings.get("memory_dir", values.path))
    return Stores(Secrets(api, namespace, memory_dir, settings.environ), PARSERS)


def taints(settings: Settings) -> frozenset[str]:
    return frozenset([*DRAIN_TAINTS, *(settings.optional("drain_taints", values.items) or ())])


def _socket(text: str) -> Path:
    path = text.removeprefix("unix:").removeprefix("//")
    if not path.startswith("/"):
        raise BadSettings(f"{text!r} is not a socket; write unix:///PATH")
    return Path(values.path(path))


def _folder(text: str) -> Path:
    return Path(values.path(text)).resolve()


def _pool_dir(text: str) -> Path:
    if re.search("[,=]", str(folder := _folder(text))):
        raise BadSettings(f"{text!r} holds a comma or an equals sign; pick another path")
    return folder


def _share(text: str) -> float:
    if not (match := re.fullmatch(r"(\d\d?(?:\.\d+)?)\s*%|0", text, re.ASCII)):
        raise BadSettings(f"{text!r} is not a share; write 0% to 99%")
    return float(match[1] or 0) / 100


def _buffer_kib(text: str) -> int:
    if text.lower() in ("off", "0"):
        return 0
    match = re.fullmatch(r"(\d{1,6})\s*([KM])i?B?", text, re.ASCII | re.IGNORECASE)
    kib = int(match[1]) << (10 if match[2] in "Mm" else 0) if match else 0
    if not 4 <= kib <= 256 << 10:
        raise BadSettings(f"{text!r} is not a buffer's size; write 4Ki to 256Mi, or off")
    return kib


def _shared_variables(settings: Settings) -> dict[str, str]:
    if not (bytes_s := settings.get("node_upload_limit", values.rate)):
        return {}
    folder = settings.get("memory_dir", values.path)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise BadSettings(
            f"RIDEALONG_NODE_UPLOAD_LIMIT needs to write in RIDEALONG_MEMORY_DIR ({folder}). "
            "Mount a tmpfs there."
        )
    return {"RIDEALONG_NODE_UPLOAD_LIMIT": f"{bytes_s}B", "RIDEALONG_MEMORY_DIR": folder}


def run(settings: Settings, kubeconfig: str | None, context: str | None) -> None:
    linux.keep_heap_small()
    # Children are only ever exec'd, and gRPC's own lines would break the JSON log.
    os.environ.update(GRPC_ENABLE_FORK_SUPPORT="0", GRPC_VERBOSITY="NONE")
    from csi.plugin import ControllerPlugin, Plugin, PluginConfig

    endpoint, namespace = settings.get("csi_endpoint", _socket), settings.given("driver_namespace")
    api = connect(kubeconfig, context, settings.environ, rights="") if namespace else None
    opened = stores(settings, api, namespace or "")
    if settings.get("controller_only", values.boolean):
        alone = ControllerPlugin(endpoint, opened, api)
        signals.listen(signals.STOPPING, lambda *_: alone.stop())
        return alone.run()
    config = PluginConfig(
        endpoint=endpoint,
        node_name=settings.get("node_name", str),
        pool_dir=settings.get("pool_dir", _pool_dir),
        keep_free=settings.get("pool_keep_free", _share),
        trace_buffer_kib=settings.get("trace_buffer", _buffer_kib),
        registry_dir=settings.optional("registry_dir", _folder),
        guard_socket=settings.optional("guard_socket", _socket),
        taints=taints(settings),
        listen=settings.listen(),
        must_listen=bool(settings.given("listen")),
        shared_variables=_shared_variables(settings),
    )
    plugin = Plugin(config, opened, api)
    sys.setswitchinterval(0.001)  # a frozen app must not wait long for another volume's thread
    signals.listen(signals.STOPPING, lambda *_: plugin.stop())
    return plugin.run()
