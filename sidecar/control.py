"""The sidecar's socket in the state folder: whoever can open that folder may ask for a flush.

A request is one JSON line. The replies are progress lines, twice a second, then a result.
"""

import os
import socket
import socketserver
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Protocol

import msgspec
from msgspec import Struct

from backends.clock import Clock
from backends.errors import RidealongError
from sidecar.status import Status
from snapshots.errors import NoSidecar, TimedOut
from snapshots.history.head import CommitRef
from volumes.errors import shown
from volumes.host.serving import serving

_SOCKET = "sidecar.sock"
_START_WAIT_S = 3.0
_FLUSH_SILENCE_S = 30.0
_STATUS_SILENCE_S = 3.0


class Controlled(Protocol):
    @property
    def saving(self) -> tuple[int, int] | None: ...

    def flush(self, force: bool, *, unlimited: bool) -> Future[CommitRef | None]: ...

    def status(self) -> Status: ...


class _Request(Struct):
    do: Literal["flush", "status"]
    force: bool = False
    unlimited: bool = False


class _Reply(Struct):
    final: bool = True
    saving: tuple[int, int] | None = None
    commit: CommitRef | None = None
    status: Status | None = None
    error: tuple[int, str] | None = None


@contextmanager
def _address(state_dir: Path) -> Iterator[str]:
    """Yield a short path to the socket, since such a path is limited to 107 bytes."""
    folder = os.open(state_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{_SOCKET}"
    finally:
        os.close(folder)


class _ControlServer(socketserver.ThreadingUnixStreamServer):
    request_queue_size = 64
    controlled: Controlled


class _ControlHandler(socketserver.StreamRequestHandler):
    server: _ControlServer
    timeout = 2

    def handle(self) -> None:
        with suppress(OSError, ValueError):
            request = msgspec.json.decode(self.rfile.readline(4096), type=_Request)
            for reply in self._replies(request):
                self.wfile.write(msgspec.json.encode(reply) + b"\n")

    def _replies(self, request: _Request) -> Iterator[_Reply]:
        controlled = self.server.controlled
        if request.do == "status":
            yield _Reply(status=controlled.status())
            return
        flush = controlled.flush(request.force, unlimited=request.unlimited)
        while not wait([flush], 0.5).done:
            yield _Reply(final=False, saving=controlled.saving)
        try:
            yield _Reply(commit=flush.result())
        except RidealongError as error:
            yield _Reply(error=(error.exit_code, str(error)))


@contextmanager
def serve_control(controlled: Controlled, state_dir: Path) -> Iterator[None]:
    path = state_dir / _SOCKET
    path.unlink(missing_ok=True)  # a killed sidecar's: we hold the folder's lock
    with _address(state_dir) as address, _ControlServer(address, _ControlHandler, False) as server:
        server.controlled = controlled
        server.server_bind()
        path.chmod(0o600)
        server.server_activate()
        try:
            with serving(server):
                yield
        finally:
            path.unlink(missing_ok=True)


def _ask(state_dir: Path, request: _Request, silence_s: float) -> Iterator[_Reply]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(silence_s)
        with _address(state_dir) as address:
            connection.connect(address)
        connection.sendall(msgspec.json.encode(request) + b"\n")
        with connection.makefile("rb") as lines:
            for line in lines:
                yield msgspec.json.decode(line, type=_Reply)


def ask_status(state_dir: Path) -> Status | None:
    """Return the sidecar's status, or None if no sidecar answers."""
    with suppress(OSError, ValueError):
        for reply in _ask(state_dir, _Request("status"), _STATUS_SILENCE_S):
            return reply.status
    return None


def ask_flush(
    state_dir: Path,
    clock: Clock,
    *,
    force: bool,
    timeout_s: float | None,
    unlimited: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> CommitRef | None:
    started = clock.monotonic()
    silence_s = min(_FLUSH_SILENCE_S, max(1.0, timeout_s or _FLUSH_SILENCE_S))
    while True:
        try:
            for reply in _ask(state_dir, _Request("flush", force, unlimited), silence_s):
                if reply.error:
                    error = RidealongError(reply.error[1])
                    error.exit_code = reply.error[0]
                    raise error
                if reply.final:
                    return reply.commit
                if timeout_s is not None and clock.monotonic() - started > timeout_s:
                    raise TimeoutError
                if reply.saving:
                    on_progress(*reply.saving)
            cause = "it ended during the flush"
        except TimeoutError:
            raise TimedOut(
                f"The flush did not finish in {clock.monotonic() - started:.0f} s, so recent "
                "writes may be unsaved. See `ridealong status`."
            ) from None
        except (FileNotFoundError, ConnectionRefusedError):
            if clock.monotonic() - started < _START_WAIT_S:
                clock.sleep(0.05)
                continue
            cause = "none is running"
        except OSError as failure:
            cause = failure.strerror or str(failure)
        raise NoSidecar(
            f"No sidecar answers in {shown(state_dir)} ({cause}), so recent writes may be unsaved. "
            "Run flush beside one, as its user and with its RIDEALONG_STATE_DIR."
        )


def wake(state_dir: Path, name: str) -> None:
    """Have the name's sidecar, if it runs here, read the head now and not at its next renewal."""
    local = ask_status(state_dir)
    if local and local.name == name:
        ask_flush(state_dir, Clock(), force=False, timeout_s=5)
