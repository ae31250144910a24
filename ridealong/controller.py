"""`controller`, and the `witness` that it sends to the store."""

import gc
import secrets
import socket
import sys
from datetime import timedelta

import msgspec

from backends.clock import Clock
from backends.errors import BadSettings
from cluster.api import connect
from cluster.controller.controller import Controller, ControllerConfig
from cluster.controller.witness import read_lease, watch_lease
from ridealong import injection, pod_files, values, volume_type
from ridealong.settings import Settings
from volumes.host import signals


def _address(text: str) -> tuple[str, int]:
    if (address := values.address(text)) is None:
        raise BadSettings("the controller needs this port")
    return address


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise BadSettings(f"{text!r} is not a whole number")
    return int(text)


def config(settings: Settings) -> ControllerConfig:
    if not (image := settings.environ.get("RIDEALONG_IMAGE", "").strip()):
        raise BadSettings("RIDEALONG_IMAGE is not set. Set it to the image that pods are to get.")
    life_s = settings.get("certificate_life", lambda text: values.duration(text, 30))
    return ControllerConfig(
        namespace=settings.get("controller_namespace", str),
        identity=f"{socket.gethostname()}_{secrets.token_hex(4)}",
        image=image,
        defaults=injection.defaults(image),
        listen=settings.get("controller_listen", _address),
        webhook=settings.get("webhook_listen", _address),
        most_failing=settings.get("max_failing", _count),
        poll_s=settings.get("poll_interval", lambda text: values.duration(text, 1)),
        taints=volume_type.taints(settings),
        certificate_life=timedelta(seconds=life_s),
    )


def run(settings: Settings, kubeconfig: str | None, context: str | None) -> None:
    chosen = config(settings)
    api = connect(kubeconfig, context, settings.environ, rights="")
    has_volumes = settings.get("volume_type", values.boolean)
    stores = volume_type.stores(settings, api, chosen.namespace) if has_volumes else None
    controller = Controller(api, Clock(), chosen, stores)
    chosen.defaults.check({})  # loads modules that the first admission would wait for
    # An admission must not wait long for a plan to give up the interpreter, or for the collector.
    sys.setswitchinterval(0.001)
    gc.freeze()
    signals.listen(signals.STOPPING, lambda *_: controller.stop())
    controller.run()


def witness(settings: Settings, watch_s: float | None) -> None:
    remote = settings.remote(head_only=True)
    report = read_lease(remote) if watch_s is None else watch_lease(remote, watch_s)
    print(line := msgspec.json.encode(report).decode())
    if settings.in_pod:
        pod_files.write_termination_message(line)
