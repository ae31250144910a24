"""The end of `--pod` and `--claim` that runs in the cluster. cluster/relay has the protocol."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from backends.errors import BadSettings
from cluster.relay.session import BEAT_S, Request
from ridealong.settings import Settings

_IDLE_S = 60.0


def serve(settings: Settings, invoke: Callable[[list[str]], int]) -> int:
    threading.Thread(target=_beat, daemon=True).start()
    try:
        request = Request(**json.loads(sys.stdin.buffer.readline()))
    except (ValueError, TypeError):
        raise BadSettings("This command is for --pod and --claim of the same version.") from None
    with ExitStack() as stack:
        if request.claim:
            _become(request.claim, settings, stack)
        os.environ.update(request.variables)
        time.tzset()
        if request.arguments is None:
            from cluster.relay import store

            store.serve(Settings({}, os.environ).remote(), sys.stdin.buffer, sys.stdout.buffer)
            return 0
        threading.Thread(target=_stop_when_abandoned, daemon=True).start()
        return invoke(request.arguments)


def _beat() -> None:
    with suppress(OSError):
        while os.write(2, b"\n"):
            time.sleep(BEAT_S)


def _stop_when_abandoned() -> None:
    """An exec outlives its caller, whose Ctrl-C shows only as the end of the input."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _become(claim_uid: str, settings: Settings, stack: ExitStack) -> None:
    """Take on the variables that the claim's sidecar would have, if it had one."""
    from cluster.api import connect
    from cluster.claims.objects import VOLUMES, read_volume
    from cluster.claims.stores import environment
    from csi.node.pool import folder_of
    from ridealong import volume_type

    api = connect(None, None, os.environ, rights="")
    volumes = filter(None, map(read_volume, api.items(VOLUMES)))
    volume = next((v for v in volumes if v.claim_uid == claim_uid), None)
    if not volume:
        raise BadSettings("That claim has no ridealong volume. See `kubectl describe pvc`.")
    home = settings.given("driver_namespace") or settings.get("controller_namespace", str)
    stores = volume_type.stores(settings, api, home)
    stack.enter_context(closing(stores.secrets))
    variables = environment(os.environ, stores.open(volume.context)[1])
    if pool := settings.given("pool_dir"):
        variables["RIDEALONG_STATE_DIR"] = str(folder_of(Path(pool), volume.id) / "state")
    os.environ.clear()
    os.environ.update(variables)


def await_relays() -> None:
    """As the first process of a container, end once it has had no other for a while."""
    needed_at = time.monotonic()
    while time.monotonic() < needed_at + _IDLE_S:
        time.sleep(1)
        if sum(map(str.isdecimal, os.listdir("/proc"))) > 1:
            needed_at = time.monotonic()
