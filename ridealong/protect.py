"""`restore`, `sidecar` and `run`: the commands that work on the volumes."""

import logging
import os
import shutil
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from backends.errors import BadSettings, RidealongError
from initrestore.restore import restore as restore_volumes
from ridealong import logs, options, pod_files, signals, values
from ridealong.settings import Settings
from sidecar import keeper
from sidecar.app import App
from sidecar.calendar import Calendar
from sidecar.control import serve_control
from sidecar.endpoints import serve_http
from sidecar.maintenance import Schedule
from sidecar.protector import Protector
from snapshots.config import Config
from snapshots.disk.state import StateFolder
from snapshots.remote import Remote
from snapshots.restic.process import Restic

log = logging.getLogger(__name__)

Node = tuple[Config, Remote, StateFolder, Restic]


class CommandNotFound(RidealongError):
    exit_code = 127


@contextmanager
def _node(settings: Settings) -> Iterator[Node]:
    config, remote = settings.config(), settings.remote()
    with StateFolder(config.state_dir, remote.clock) as state:
        yield config, remote, state, Restic.find(state.scratch, state.cache)


@contextmanager
def _endpoints(settings: Settings, protector: Protector) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(serve_control(protector, settings.state_dir()))
        if address := settings.listen():
            try:
                port = stack.enter_context(serve_http(protector, *address))
                listen = f"{address[0]}:{port}"
                log.info("Serving /status on %s.", listen, extra={"listen": listen})
            except OSError as error:
                message = (
                    f"Cannot listen on {address[0]}:{address[1]}: {error.strerror}. "
                    "Set RIDEALONG_LISTEN to another address, or to off."
                )
                # Two sidecars on one machine share the default, and saving matters more.
                if settings.given("listen"):
                    raise BadSettings(message) from None
                log.warning("%s", message)
        yield


def schedule(settings: Settings) -> Schedule:
    return Schedule(
        gc=settings.get("gc_schedule", Calendar.parse),
        verify=settings.get("verify_schedule", Calendar.parse),
        parts=settings.get("verify_share", values.parts),
        trial=settings.get("verify_restore", values.boolean),
    )


def _restore(settings: Settings, node: Node) -> None:
    report = settings.report_file()
    schedule(settings)  # a mistake in it should stop the pod here, before the lease is taken
    arrival = restore_volumes(*node, logs.progress, settings.seed())
    if report:
        pod_files.write_report(report, arrival)


def restore(settings: Settings) -> None:
    with _node(settings) as node:
        _restore(settings, node)


def sidecar(settings: Settings) -> None:
    with _node(settings) as node:
        protector = Protector(*node, logs.progress_lines, schedule(settings))
        signals.listen((*signals.STOPPING, signal.SIGHUP), lambda *_: protector.stop())
        with _endpoints(settings, protector):
            protector.run()


def run(settings: Settings, command: Sequence[str]) -> int:
    with _node(settings) as node:
        config, _, state, _ = node
        # One inside a volume is not there yet.
        if os.sep not in command[0] and not shutil.which(command[0]):
            raise CommandNotFound(f"{command[0]} was not found on PATH.")
        _restore(settings, node)

        env = {k: v for k, v in settings.environ.items() if k not in options.SECRETS}
        app = App(command, env | {"RIDEALONG_STATE_DIR": str(config.state_dir)}, state.lock_fd)
        protector = Protector(*node, logs.progress_lines, schedule(settings), stop_app=app.stop)

        def pass_on(number: int, app_got_it_too: bool) -> None:
            if not (app_got_it_too and app.started):
                app.send(number)

        def attend() -> None:
            try:
                while not protector.started.wait(0.1) and app.cancelled_by is None:
                    pass
                app.start()
                app.wait()
            finally:
                protector.stop()

        signals.listen(keeper.PASSED_ON, pass_on)
        with _endpoints(settings, protector):
            threading.Thread(target=attend, name="app", daemon=True).start()
            try:
                protector.run()
            finally:
                app.stop()
        return app.wait()
