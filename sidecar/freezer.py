"""Holding the app still with SIGSTOP: briefly for a cut, or until its data is safe."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from backends.clock import Clock
from sidecar import thaw
from sidecar.processes import Finder
from sidecar.thaw import Process
from snapshots.pausing import CannotPause

log = logging.getLogger(__name__)

_AT_REST = (b"T", b"t", b"Z", b"X")
_GUARD_MARGIN_S = 1.0
_REST_AFTER_FAILURE = 10  # times as long as the wasted pause


def is_still(process: Process) -> bool:
    """Every thread: one may be in the middle of a write long after another has stopped."""
    try:
        threads = os.listdir(f"/proc/{process.pid}/task")
    except OSError:
        return True
    states = (thaw.fields(f"{process.pid}/task/{thread}")[:1] for thread in threads)
    return all(not state or state[0] in _AT_REST for state in states)


def hindrance(finder: Finder) -> str | None:
    """Why the app could not be paused, found without pausing it."""
    for process in finder.find():
        try:
            thaw.send(process, 0)
        except PermissionError:
            return (
                f"process {process.pid} may not be signalled. Run the sidecar as the app's user, "
                "or as root with CAP_KILL"
            )
        except OSError as error:
            return f"this kernel cannot signal safely ({error.strerror}). It needs Linux 5.3"
    return finder.obstacle()


def blindness(finder: Finder) -> str | None:
    """Why /proc does not show what the app has mapped."""
    for process in finder.find():
        try:
            os.close(os.open(f"/proc/{process.pid}/maps", os.O_RDONLY))
        except PermissionError:
            return (
                f"the memory map of process {process.pid} is hidden. Run the sidecar as the app's "
                "user and group, or as root with CAP_SYS_PTRACE"
            )
        except OSError:
            continue
    return finder.obstacle()


class Freezer:
    """Threads may share it."""

    def __init__(
        self,
        finder: Finder,
        state_dir: Path,
        clock: Clock,
        max_pause_s: float,
        on_pause: Callable[[float], None],
    ) -> None:
        self._finder = finder
        self._record = state_dir / thaw.RECORD
        self._clock = clock
        self._max_pause_s = max_pause_s
        self._on_pause = on_pause
        self._lock = threading.RLock()
        self._guard: subprocess.Popen[bytes] | None = None
        self._stopped: list[Process] = []  # by us: one that someone else stopped is theirs
        self._not_before = 0.0
        self._deadline = 0.0
        self._still: list[Process] = []
        self.held = False
        self.failure: str | None = None  # why the last pause failed

    @property
    def sees_app(self) -> bool:
        return blindness(self._finder) is None

    def obstacle(self) -> str | None:
        return hindrance(self._finder) or self.failure

    @contextmanager
    def paused(self) -> Iterator["Freezer"]:
        with self._lock:
            if self._clock.monotonic() < self._not_before and not self.held:
                raise CannotPause
            self._prepare(0 if self.held else self._max_pause_s + _GUARD_MARGIN_S)
            began = self._clock.monotonic()
            self._deadline = began + (float("inf") if self.held else self._max_pause_s)
            try:
                self._stop_all(began + self._max_pause_s)
                yield self
                self.failure = None
            except CannotPause:
                now = self._clock.monotonic()
                self._not_before = now + _REST_AFTER_FAILURE * (now - began)
                raise
            finally:
                if not self.held:
                    self._resume()
                    self._on_pause(self._clock.monotonic() - began)

    def check(self) -> None:
        if self._clock.monotonic() > self._deadline:
            self.give_up(
                f"copying what still moved took over {self._max_pause_s:g} s. Raise "
                "RIDEALONG_MAX_PAUSE, or give the sidecar more CPU"
            )

    def confirm(self) -> None:
        self.check()
        now = self._finder.find()
        if now != self._still or not all(map(is_still, now)):
            self.give_up("a process started or was resumed during the pause")

    def give_up(self, reason: str) -> NoReturn:
        self.failure = reason
        raise CannotPause(reason)

    def hold(self) -> None:
        """Until `release`. Called again, it also stops what has started since."""
        with self._lock:
            self._prepare(0)
            self.held = True
            self._stop_all(self._clock.monotonic() + self._max_pause_s)

    def release(self) -> None:
        with self._lock:
            self.held = False
            self._resume()

    def close(self) -> None:
        self.release()
        if self._guard:
            self._guard.communicate()

    def _prepare(self, patience_s: float) -> None:
        if reason := hindrance(self._finder):
            self.give_up(reason)
        try:
            if self._guard is None or self._guard.poll() is not None:
                self._guard = _start_guard(self._record)
            self._tell_guard(patience_s)
        except OSError as error:
            self.give_up(f"its guard process does not run ({error})")

    def _tell_guard(self, patience_s: float) -> None:
        if self._guard and self._guard.stdin:
            os.write(self._guard.stdin.fileno(), b"%f\n" % patience_s)

    def _stop_all(self, deadline: float) -> None:
        """Done when a search that began with all of them still finds no other."""
        still: list[Process] | None = None
        while (found := self._finder.find()) != still:
            if moving := [process for process in found if not is_still(process)]:
                self._stop(moving)
                while not all(map(is_still, moving)) and self._clock.monotonic() < deadline:
                    self._clock.sleep(0.0002)
            still = found if all(map(is_still, found)) else None
            if self._clock.monotonic() >= deadline:
                self.give_up("a process would not stop in time. Raise RIDEALONG_MAX_PAUSE")
        self._still = found

    def _stop(self, processes: list[Process]) -> None:
        self._stopped += [process for process in processes if process not in self._stopped]
        try:
            thaw.write_down(self._record, self._stopped)
            for process in processes:
                thaw.send(process, signal.SIGSTOP)
        except OSError as error:
            self.give_up(f"its processes could not be recorded and stopped ({error})")

    def _resume(self) -> None:
        for process in reversed(self._stopped):
            with suppress(OSError):
                thaw.send(process, signal.SIGCONT)
        with suppress(OSError):
            if self._stopped:
                self._stopped = []
                thaw.write_down(self._record, [])
            self._tell_guard(0)


def _start_guard(record: Path) -> "subprocess.Popen[bytes]":
    guard = subprocess.Popen(
        [sys.executable, "-I", "-S", thaw.__file__, record],
        env={},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # so that a kill of our process group spares it
    )
    if not (guard.stdout and guard.stdout.readline()):
        raise OSError(f"it exited with {guard.wait()}")
    return guard
