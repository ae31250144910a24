"""The one place where store calls are repeated."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, TypeVar

from backends import common
from backends.clock import Clock
from backends.errors import StoreUnavailable
from backends.pacing import pacer_of
from backends.store import Download, Entry, Store, Versioned, copy_within, restic_variables
from backends.throttle import throttle_of

T = TypeVar("T")

_FIRST_DELAY_S = 0.05
_MAX_DELAY_S = 1.0
_THROTTLED_TRIES = 3
_ENDING = re.compile(rf"(; gave up after [\d.]+ s)?; {re.escape(common.OUTAGE_REMEDY)}$")


def retry(call: Callable[[], T], patience_s: float, clock: Clock) -> T:
    """Repeat `call` while the store is unavailable.

    The last attempt starts when `patience_s` has passed, so this takes at most that plus one
    attempt. With no patience there is one attempt, and a few more if the store only asks us to
    wait for our turn.
    """
    started = clock.monotonic()
    delay_s = _FIRST_DELAY_S
    while True:
        try:
            return in_turn(call, clock)
        except StoreUnavailable as error:
            elapsed_s = clock.monotonic() - started
            if elapsed_s >= patience_s:
                cause = _ENDING.sub("", str(error))
                raise StoreUnavailable(
                    f"{cause}; gave up after {elapsed_s:.1f} s; {common.OUTAGE_REMEDY}"
                ) from error
        # At least a millisecond, as a remainder too small to move the clock would never pass.
        clock.sleep(max(0.001, min(delay_s, patience_s - elapsed_s)))
        delay_s = min(delay_s * 2, _MAX_DELAY_S)


def in_turn(call: Callable[[], T], clock: Clock) -> T:
    """Repeat `call` a few times if it is throttled. A throttled request has changed nothing."""
    for _ in range(_THROTTLED_TRIES - 1):
        try:
            return call()
        except StoreUnavailable as error:
            if error.retry_after_s is None:
                raise
            clock.sleep(error.retry_after_s)
    return call()


class PatientStore:
    """A Store that rides out an outage of up to `patience_s`, which may be changed at any time."""

    def __init__(self, store: Store, patience_s: float, clock: Clock) -> None:
        self.patience_s = patience_s
        self._store = store
        self.pacer = pacer_of(store)
        self._clock = clock

    @property
    def url(self) -> str:
        return self._store.url

    def restic_url(self, folder: str) -> str:
        return self._store.restic_url(folder)

    def restic_variables(self) -> dict[str, str]:
        return restic_variables(self._store)

    def get(self, key: str, offset: int = 0, length: int | None = None) -> Download:
        """A broken download resumes where it stopped, so use this only for write-once keys."""
        current = self._retry(lambda: self._store.get(key, offset, length))
        size, done, broken, large = current.size, 0, False, False

        def next_piece() -> bytes:
            nonlocal current, done, broken
            if broken:
                current.chunks.close()
                rest = None if length is None else length - done
                current = self._store.get(key, offset + done, rest)
                if current.size != size - done:
                    raise common.unavailable(self.url, f"{key} changed while it was read")
            broken = True
            piece = next((piece for piece in current.chunks if piece), b"")
            if not piece:
                raise common.unavailable(self.url, f"the download of {key} ended early")
            broken = False
            done += len(piece)
            return piece

        def allow_large_pieces() -> None:
            nonlocal large
            if large := size > common.CHUNK_BYTES and self.patience_s > 0:
                current.allow_large_pieces()

        def read() -> bytes:
            nonlocal large
            if large:
                # On a slow link a large piece may outlast the patience, so it uses none. If it
                # breaks, the download goes on in small pieces.
                with suppress(StoreUnavailable):
                    return next_piece()
                large = False
            # Each piece is retried by itself, so progress renews the patience.
            return self._retry(next_piece)

        return common.download(
            self.url, size, read, lambda: current.chunks.close(), allow_large_pieces
        )

    def put(self, key: str, body: IO[bytes]) -> None:
        throttle = throttle_of(self._store)
        if throttle.bytes_s and self.patience_s and not throttle.is_lifted:
            with suppress(StoreUnavailable):  # this attempt's waits must not use up the patience
                return self._store.put(key, body)
        return self._retry(lambda: self._store.put(key, body))

    def copy(self, source: str, target: str) -> None:
        self._retry(lambda: copy_within(self._store, source, target))

    def get_versioned(self, key: str) -> Versioned:
        return self._retry(lambda: self._store.get_versioned(key))

    def swap(self, key: str, data: bytes, version: str | None, *, hurried: bool = False) -> str:
        """A swap is never repeated: after a lost reply, it would conflict with itself."""
        return self._store.swap(key, data, version, hurried=hurried)

    def list(self, prefix: str) -> Iterator[Entry]:
        seen: set[str] = set()
        entries: Iterator[Entry] | None = None

        def next_entry() -> Entry | None:
            nonlocal entries
            try:
                if entries is None:
                    entries = self._store.list(prefix)
                return next((entry for entry in entries if entry.key not in seen), None)
            except StoreUnavailable:
                entries = None  # A listing has no set order, so it can only start again.
                raise

        while (entry := self._retry(next_entry)) is not None:
            seen.add(entry.key)
            yield entry

    def delete(self, key: str) -> None:
        self._retry(lambda: self._store.delete(key))

    def _retry(self, call: Callable[[], T]) -> T:
        return retry(call, self.patience_s, self._clock)
