"""`follow` as a process: its signals and its endpoints."""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import msgspec

from backends.metered import MeteredStore
from initrestore.follow import Following
from ridealong import logs
from ridealong.settings import Settings
from volumes.host import linux, status_server
from volumes.host.signals import STOPPING
from volumes.state import StateFolder

_GRACE_S = 2  # a pass that is cut short leaves files that must be read again
_REPORT_EVERY_S = 0.5


class _Overdue(BaseException):
    pass


def follow(settings: Settings, *, once: bool, as_json: bool) -> None:
    linux.keep_heap_small()
    config, remote = settings.config(), settings.remote()
    store = MeteredStore(remote.store)
    with StateFolder(config.state_dir, remote.clock) as state, ExitStack() as stack:
        following = Following(config, replace(remote, store=store), state, logs.progress)
        if once:
            following.once()
            if as_json:
                _print_status(following)
            return
        if as_json:
            threading.Thread(target=_report, args=[following], daemon=True).start()
        if listen := settings.listen():
            from initrestore.follow_endpoints import serve_http

            server = serve_http(following, store, *listen)
            status_server.start(stack, server, listen[0], must=bool(settings.given("listen")))
        with suppress(_Overdue):
            try:
                following.run(_stop_on_signals())
            finally:
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
        following.settle()


def _print_status(following: Following) -> None:
    """In one write, since the log may share the pipe."""
    os.write(sys.stdout.fileno(), msgspec.json.encode(following.status()) + b"\n")


def _report(following: Following) -> None:
    with suppress(BrokenPipeError):
        while True:
            _print_status(following)
            time.sleep(_REPORT_EVERY_S)


def _stop_on_signals() -> threading.Event:
    stopping = threading.Event()

    def stop(*_: object) -> None:
        # Not on this thread, which may be holding the event's lock.
        threading.Thread(target=stopping.set, daemon=True).start()
        signal.alarm(_GRACE_S)

    def cut_short(*_: object) -> None:
        raise _Overdue

    signal.signal(signal.SIGALRM, cut_short)
    for number in STOPPING:
        signal.signal(number, stop)
    return stopping
