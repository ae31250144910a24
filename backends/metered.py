"""A Store that counts what passes through it."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from backends.errors import RidealongError
from backends.pacing import pacer_of
from backends.store import Download, Entry, Store, Versioned, copy_within, restic_variables
from backends.throttle import throttle_of

KINDS = ("get", "put", "swap", "list", "delete")


class MeteredStore:
    """Every attempt is counted. A download counts as the size that the store announced."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.pacer = pacer_of(store)
        self.throttle = throttle_of(store)
        self._lock = threading.Lock()
        self.requests = Counter(dict.fromkeys(KINDS, 0))
        self.failures = Counter(dict.fromkeys(KINDS, 0))
        self.bytes = Counter(up=0, down=0)
        self.bytes_in_flight = 0
        self._uploads = 0
        self._sent_s = self._sending_since = 0.0

    @property
    def sending_s(self) -> float:
        """The total time during which at least one upload was under way."""
        with self._lock:
            return self._sent_s + (time.monotonic() - self._sending_since if self._uploads else 0)

    @property
    def url(self) -> str:
        return self._store.url

    def restic_url(self, folder: str) -> str:
        return self._store.restic_url(folder)

    def restic_variables(self) -> dict[str, str]:
        return restic_variables(self._store)

    def _add(self, counter: Counter[str], name: str, amount: int = 1) -> None:
        with self._lock:
            counter[name] += amount

    @contextmanager
    def _request(self, kind: str) -> Iterator[None]:
        self._add(self.requests, kind)
        try:
            yield
        except RidealongError:
            self._add(self.failures, kind)
            raise

    def get(self, key: str, offset: int = 0, length: int | None = None) -> Download:
        with self._request("get"):
            download = self._store.get(key, offset, length)
        self._add(self.bytes, "down", download.size)
        return download

    def put(self, key: str, body: IO[bytes]) -> None:
        start, size = body.tell(), body.seek(0, os.SEEK_END)
        body.seek(start)
        with self._request("put"), self._sending(size):
            self._store.put(key, body)
        self._add(self.bytes, "up", size)

    @contextmanager
    def _sending(self, size: int) -> Iterator[None]:
        self._count_upload(1, size)
        try:
            yield
        finally:
            self._count_upload(-1, size)

    def _count_upload(self, sign: int, size: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._sent_s += now - self._sending_since if self._uploads else 0
            self._sending_since, self._uploads = now, self._uploads + sign
            self.bytes_in_flight += sign * size

    def copy(self, source: str, target: str) -> None:
        with self._request("put"):
            copy_within(self._store, source, target)

    def get_versioned(self, key: str) -> Versioned:
        with self._request("get"):
            found = self._store.get_versioned(key)
        self._add(self.bytes, "down", len(found.data))
        return found

    def swap(self, key: str, data: bytes, version: str | None, *, hurried: bool = False) -> str:
        with self._request("swap"):
            version = self._store.swap(key, data, version, hurried=hurried)
        self._add(self.bytes, "up", len(data))
        return version

    def list(self, prefix: str) -> Iterator[Entry]:
        with self._request("list"):
            yield from self._store.list(prefix)

    def delete(self, key: str) -> None:
        with self._request("delete"):
            self._store.delete(key)
