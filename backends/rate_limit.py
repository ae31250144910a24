"""Handing out a link's time to the uploads that share it, a short turn each."""

import fcntl
import os
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_TURN_S = 0.05
# With many uploads the turns shrink, since a store hangs up on a request that stays silent.
_CROWDED_S, _CROWDED_TURN_S = 0.5, 0.002
_CATCH_UP_S = 0.05  # makes up for a thread that woke late. A longer rest earns nothing more
_IMPOSSIBLE_S = 600.0  # no queue is this long, so the time is from another boot
_TIME = struct.Struct("d")


class Turn(NamedTuple):
    size: int
    start: float
    end: float


def next_turn(bytes_s: int, free_at: float, now: float, wanted: int) -> Turn:
    """The turn that follows those which end at `free_at`. It is for at most `wanted` bytes."""
    start = free_at if now - _CATCH_UP_S < free_at < now + _IMPOSSIBLE_S else now - _CATCH_UP_S
    length_s = _CROWDED_TURN_S if start - now > _CROWDED_S else _TURN_S
    size = min(wanted, max(1, int(bytes_s * length_s)))
    return Turn(size, start, start + size / bytes_s)


class RateLimit:
    """Threads may share it, and so may processes that name the same `file`."""

    def __init__(self, bytes_s: int, file: Path | None = None) -> None:
        self.bytes_s = bytes_s
        self._file = file
        self._lock = threading.Lock()
        self._free_at = float("-inf")

    def reserve(self, wanted: int, now: float) -> Turn:
        """This never waits for the link, so nobody holds the lock for long."""

        def after(free_at: float) -> Turn:
            return next_turn(self.bytes_s, free_at, now, wanted)

        with self._lock:
            turn = self._through_file(after) or after(self._free_at)
            self._free_at = turn.end
            return turn

    def _through_file(self, after: Callable[[float], Turn]) -> Turn | None:
        """None if there is no file to use. The limit then holds for this object alone."""
        if not self._file:
            return None
        with suppress(OSError):
            fd = os.open(self._file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX)
                turn = after(*_TIME.unpack(os.pread(fd, _TIME.size, 0).ljust(_TIME.size, b"\0")))
                os.pwrite(fd, _TIME.pack(turn.end), 0)
                return turn
            finally:
                os.close(fd)
        return None
