"""How far the save under way has come, and what holds it back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from backends.clock import Clock
from backends.metered import MeteredStore
from backends.throttle import throttle_of
from snapshots.progress import Advance, Progress, duration, size

_LINK_SHARE = 0.6  # the link is the limit if uploads take this share of a save's time
_THROTTLED_SHARE = 0.3  # and the setting is, if they wait for it during this share


class SaveProgress:
    """The saving thread reports its progress here, and any other thread may read it."""

    def __init__(
        self, clock: Clock, store: MeteredStore, progress: Progress, resting: Callable[[], bool]
    ) -> None:
        self._clock = clock
        self._store = store
        self._throttle = throttle_of(store)
        self._progress = progress
        self._resting = resting
        self._save: tuple[float, float] | None = None  # when it began, and the store's `sending_s`
        self._failures = 0  # the store's failure count when that save began
        self._waited_s = 0.0  # and its throttle's total wait
        self._step_began = 0.0
        self._link_share = 0.0
        self._was_throttled = False
        self.step: tuple[int, int] | None = None  # bytes done, and in all

    @contextmanager
    def saving(self) -> Iterator[None]:
        self._failures = self._store.failures.total()
        self._waited_s = self._throttle.waited_s
        self._save = self._clock.monotonic(), self._store.sending_s
        try:
            yield
        finally:
            self._was_throttled = self._is_throttled()
            self._link_share, self._save = self._share(), None

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Advance]:
        with self._progress(label, total) as advance:

            def share(done: int) -> None:
                self.step = done, max(done, total)  # a file may have grown since it was counted
                advance(done)

            self._step_began, self.step = self._clock.monotonic(), (0, total)
            try:
                yield share
            finally:
                self.step = None

    def _share(self) -> float:
        if (save := self._save) is None:
            return self._link_share
        took_s = self._clock.monotonic() - save[0]
        share = (self._store.sending_s - save[1]) / took_s if took_s > 0 else 0.0
        return share if took_s > 1 else max(share, self._link_share)

    def _is_throttled(self) -> bool:
        if (save := self._save) is None:
            return self._was_throttled
        took_s = self._clock.monotonic() - save[0]
        waits = self._throttle.waited_s - self._waited_s > _THROTTLED_SHARE * took_s
        return waits or (took_s <= 1 and self._was_throttled)

    def limit(self) -> str:
        if self._save and self._store.failures.total() > self._failures:
            return "the store, whose requests fail"
        if self._save is None and self._resting():
            return "the pause, which is long and so must be rare"
        throttle = self._throttle
        if throttle.bytes_s and not throttle.is_lifted and self._is_throttled():
            return f"the upload limit of {size(throttle.bytes_s)}/s"
        if self._share() >= _LINK_SHARE:
            rate = self._link_rate()
            return f"the link to the store{f', at {size(rate)}/s' if rate else ''}"
        return "the CPU and disk that read and pack the changes"

    def _link_rate(self) -> float:
        """The upload rate, or 0 while so little was sent that latency would dominate it."""
        sent = self._store.bytes["up"]
        return sent / self._store.sending_s if sent > 1 << 20 else 0.0

    def backlog(self) -> str | None:
        """A sentence that describes the save under way, if there is one."""
        if self._save is None:
            return None
        done, total = self.step or (0, 0)
        if not (left := total - done + self._store.bytes_in_flight):
            return "A save is under way, with little left to send."
        if self._throttle.waited_s > self._waited_s:  # so the rate so far says nothing
            return f"A save is under way, with up to {size(left)} left to send, now at full speed."
        rates = [self._link_rate(), done / max(1e-3, self._clock.monotonic() - self._step_began)]
        rate = min(filter(None, rates), default=0)
        time = f"about {duration(left / rate)}" if rate else "a time that is not yet known"
        return (
            f"A save is under way, with up to {size(left)} left to send, which will take {time}. "
            f"The limit is {self.limit()}."
        )
