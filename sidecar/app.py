"""The app under `ridealong run`, driven through its keeper."""

import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sidecar import keeper
from sidecar.thaw import Process, fields


class App:
    """Threads may share it."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], lock_fd: int) -> None:
        self._command = command
        self._env = env
        self._lock_fd = lock_fd
        self._mutex = threading.Lock()
        self._keeper: subprocess.Popen[bytes] | None = None
        self._orders = -1
        self.cancelled_by: int | None = None  # a signal that came before it started

    @property
    def started(self) -> bool:
        return self._keeper is not None

    @property
    def keeper(self) -> Process | None:
        told = fields(self._keeper.pid) if self._keeper else []
        return Process(self._keeper.pid, int(told[19])) if self._keeper and told else None

    def start(self) -> None:
        with self._mutex:
            if self.cancelled_by is not None:
                return
            reader, self._orders = os.pipe()
            fds = (reader, self._lock_fd)
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", keeper.__name__, *map(str, fds), *self._command],
                env=self._env,
                pass_fds=fds,
            )
            os.close(reader)

    def send(self, order: int) -> None:
        with self._mutex:
            if self._keeper:
                with suppress(BrokenPipeError):
                    os.write(self._orders, bytes([order]))
            elif order in (keeper.STOP, *keeper.ENDING):
                self.cancelled_by = order

    def wait(self) -> int:
        """The exit code as a shell gives it."""
        if self._keeper is None:
            return 128 + (self.cancelled_by or 0)
        code = self._keeper.wait()
        return code if code >= 0 else 128 - code

    def stop(self) -> None:
        self.send(keeper.STOP)
        self.wait()
