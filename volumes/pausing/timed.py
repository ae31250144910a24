"""How long a pause may last and how soon the next may come, whatever holds the app."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, Self

from backends.clock import Clock
from volumes.errors import shown
from volumes.pausing.pauser import CannotPause

_REST = 10  # times as long as a pause that was wasted, or was long
_HOPELESS = 3  # times the longest pause allowed, since a pass is slower beside a running app


class TimedPauser(ABC):
    """A Pauser, and its Pause. Threads may share an instance."""

    holds_everyone = False
    doubt: str | None = None

    def __init__(
        self,
        clock: Clock,
        max_pause_s: float,
        on_pause: Callable[[float], None],
        long_pause_s: float = 0,
    ) -> None:
        self._clock = clock
        self._max_pause_s = max_pause_s
        self._long_pause_s = max(max_pause_s, long_pause_s)
        self._on_pause = on_pause
        self._expected = b"", 0.0
        self._limit_s = max_pause_s
        self._lock = threading.RLock()
        self._not_before = 0.0
        self._deadline = 0.0
        self.held = False  # the app stays paused between pauses
        self.failure: str | None = None  # why the last pause failed
        self.overrun: str | None = None  # if it needed more than MAX_PAUSE, what to say of that
        self.rested_at = 0.0  # after a long pause, until when only a flush should take another

    @property
    @abstractmethod
    def sees_app(self) -> bool: ...

    @abstractmethod
    def confirm(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _prepare(self, patience_s: float) -> float:
        """Returns a moment just before the guard began to count."""

    @abstractmethod
    def _stop_all(self, deadline: float) -> None: ...

    @abstractmethod
    def _resume(self) -> None: ...

    def obstacle(self) -> str | None:
        return self.failure or self.doubt

    def forget_overrun(self) -> None:
        """Clear `overrun` before a commit, unless the overrun is why that commit may not pause."""
        if self._clock.monotonic() >= self._not_before:
            self.overrun = None

    def expect(self, path: bytes, seconds: float) -> None:
        self._expected = path, seconds

    @contextmanager
    def paused(self) -> Iterator[Self]:
        with self._lock:
            if self._clock.monotonic() < self._not_before and not self.held:
                raise CannotPause
            hopeless = self._expected[1] > _HOPELESS * self._long_pause_s
            self._limit_s = self._max_pause_s if hopeless else self._long_pause_s
            # The guard keeps the limit even if we are in a call that cannot be interrupted.
            began = self._prepare(0 if self.held else self._limit_s)
            self._deadline = began + (float("inf") if self.held else self._limit_s)
            try:
                self._stop_all(began + self._limit_s)
                yield self
                self._note_success(0 if self.held else self._clock.monotonic() - began)
            except CannotPause:
                now = self._clock.monotonic()
                self._not_before = now + _REST * (now - began)
                raise
            finally:
                if not self.held:
                    self._resume()
                    self._on_pause(self._clock.monotonic() - began)

    def _note_success(self, took_s: float) -> None:
        self.failure = self.overrun = None
        if took_s > self._max_pause_s:
            self.rested_at = self._clock.monotonic() + _REST * took_s
            self.overrun = (
                f"A pause took {took_s:.1f} s, and the largest file to read was "
                f"{shown(self._expected[0])}. So a busy app is saved at most every "
                f"{_REST * took_s:.0f} s. {_remedy(took_s)} would allow that at each commit."
            )

    def _run_out_of_time(self, doing: str) -> NoReturn:
        path, expected_s = self._expected
        remedy = _remedy(max(expected_s, self._limit_s))
        self.overrun = (
            f"Pauses run out of time after {self._limit_s:g} s, so a busy app is not saved at one "
            f"instant. The largest file to read is {shown(path)}. {remedy} would do."
        )
        self.give_up(f"{doing} took over {self._limit_s:g} s. Set {remedy}")

    def check(self) -> None:
        if self._clock.monotonic() > self._deadline:
            self._run_out_of_time(f"reading {shown(self._expected[0])} and what else changed")

    def give_up(self, reason: str) -> NoReturn:
        self.failure = reason
        raise CannotPause(reason)


def _remedy(needed_s: float) -> str:
    return f"RIDEALONG_MAX_PAUSE={math.ceil(2 * needed_s)}s"
