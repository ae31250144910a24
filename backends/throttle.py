"""Slowing a store's uploads. Swaps, and so heads and leases, never pass through here."""

import io
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import IO, TypeVar, cast

from backends import common
from backends.clock import Clock
from backends.pacing import pacer_of
from backends.rate_limit import RateLimit
from backends.store import Download, Entry, Store, Versioned, copy_within, restic_variables

T = TypeVar("T")

_NAP_S = 0.05  # how soon a waiting upload notices that the limit was lifted


class Throttle:
    """Keeps one owner's uploads within all of its limits, unless it is lifted."""

    def __init__(self, clock: Clock, limits: Sequence[RateLimit] = ()) -> None:
        self._clock = clock
        self._limits = limits
        self._lock = threading.Lock()
        self._lifts: set[object] = set()
        self._waited_until = float("-inf")
        self.bytes_s = min((limit.bytes_s for limit in limits), default=None)
        self.waited_s = 0.0  # the total time during which at least one upload waited

    @property
    def is_lifted(self) -> bool:
        return bool(self._lifts)

    def lift(self) -> None:
        """For good, and also for the uploads under way. A signal handler may call this."""
        self._lifts.add(None)

    def lift_until(self, done: Future[T]) -> Future[T]:
        self._lifts.add(done)
        done.add_done_callback(self._lifts.discard)
        return done

    def paced(self, pieces: Iterable[bytes]) -> Iterable[bytes]:
        for limit in self._limits:
            pieces = self._within(limit, pieces)
        return pieces

    def _within(self, limit: RateLimit, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            at = 0
            while at < len(piece) and not self.is_lifted:
                turn = limit.reserve(len(piece) - at, self._clock.monotonic())
                self._wait_until(turn.start)
                yield piece[at : (at := at + turn.size)]
            if at < len(piece):
                yield piece[at:]

    def _wait_until(self, moment: float) -> None:
        while not self.is_lifted and (now := self._clock.monotonic()) < moment:
            # At least a millisecond, as a remainder too small to move the clock would never pass.
            self._clock.sleep(max(0.001, min(_NAP_S, moment - now)))
            with self._lock:
                woke_at = self._clock.monotonic()
                self.waited_s += woke_at - max(now, self._waited_until)
                self._waited_until = woke_at


class _ThrottledBody:
    """Reads at full speed, for checksums and signatures. Only `common.outgoing` is paced."""

    def __init__(self, body: IO[bytes], throttle: Throttle) -> None:
        self.read, self.seek, self.tell = body.read, body.seek, body.tell
        self.outgoing = lambda: iter(throttle.paced(common.pieces(body)))


class ThrottledStore:
    def __init__(self, store: Store, throttle: Throttle) -> None:
        self._store = store
        self.throttle = throttle
        self.pacer = pacer_of(store)
        if lifecycle := getattr(store, "lifecycle", None):
            self.lifecycle = lifecycle

    @property
    def url(self) -> str:
        return self._store.url

    def restic_url(self, folder: str) -> str:
        return self._store.restic_url(folder)

    def restic_variables(self) -> dict[str, str]:
        return restic_variables(self._store)

    def get(self, key: str, offset: int = 0, length: int | None = None) -> Download:
        return self._store.get(key, offset, length)

    def put(self, key: str, body: IO[bytes]) -> None:
        self._store.put(key, cast(IO[bytes], _ThrottledBody(body, self.throttle)))

    def copy(self, source: str, target: str) -> None:
        if self.url.startswith("file:"):  # a folder has no server that could do it
            self.put(target, io.BytesIO(self.get(source).read()))
        else:
            copy_within(self._store, source, target)

    def get_versioned(self, key: str) -> Versioned:
        return self._store.get_versioned(key)

    def swap(self, key: str, data: bytes, version: str | None, *, hurried: bool = False) -> str:
        return self._store.swap(key, data, version, hurried=hurried)

    def list(self, prefix: str) -> Iterator[Entry]:
        return self._store.list(prefix)

    def delete(self, key: str) -> None:
        self._store.delete(key)


def throttled(store: Store, throttle: Throttle) -> Store:
    return ThrottledStore(store, throttle) if throttle.bytes_s else store


def throttle_of(store: object) -> Throttle:
    """The store's throttle, or one with no limit if the store has none."""
    return getattr(store, "throttle", None) or Throttle(Clock())
