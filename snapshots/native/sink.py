"""Where a commit's new chunks go: into memory while they would fit a journal object, else packs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from snapshots.crypto import Key
from snapshots.journal import Sealed
from snapshots.native import jobs
from snapshots.native.workers import Workers
from snapshots.repository.packs import PackWriter

JOURNAL_BYTES = 8 << 20
STAGING_BYTES = 64 << 20
_BATCH_BYTES = 1 << 20
_INLINE_BYTES = 24 << 20
_REMEMBERED = 50_000  # ids, against sending a chunk twice

_Slots = list[tuple[bytearray, int]]


class StagingFull(Exception):
    pass


class Sink:
    def __init__(self, master: Key, open_packs: Callable[[], PackWriter]) -> None:
        self._master = master
        self._open_packs = open_packs
        self._workers: Workers[_Slots, list[Sealed]] = Workers(jobs.seal, _INLINE_BYTES)
        self._data = bytearray()
        self._lengths: list[int] = []
        self._slots: _Slots = []
        self._held = False
        self._seen: set[bytes] = set()
        self._size = 0
        self._packs: PackWriter | None = None
        self.buffered: list[Sealed] = []

    @property
    def spilled(self) -> bool:
        return self._packs is not None

    def add(self, record: bytearray, at: int, chunk: memoryview | bytes) -> None:
        """The chunk's id is written into the record, there, by the time that `drain` returns."""
        self._data += chunk
        self._lengths.append(len(chunk))
        self._slots.append((record, at))
        if len(self._data) >= _BATCH_BYTES:
            if not self._held:
                self._send()
            elif len(self._data) > STAGING_BYTES:
                raise StagingFull

    @contextmanager
    def staging(self) -> Iterator[None]:
        """Chunks are only copied meanwhile: no hashing, and no call to the store."""
        self._held = True
        try:
            yield
        finally:
            self._held = False

    def drain(self) -> None:
        if self._slots:
            self._send()
        for slots, sealed in self._workers.drain():
            self._take(slots, sealed)

    def packs(self) -> PackWriter:
        """From now on this commit is a checkpoint."""
        if self._packs is None:
            self._packs = self._open_packs()
            for blob_id, sealed, plain in self.buffered:
                self._packs.add("data", blob_id.hex(), sealed, plain)
            self.buffered = []
        return self._packs

    def close(self) -> None:
        self._workers.close()

    def _send(self) -> None:
        data, lengths, slots = self._data, self._lengths, self._slots
        self._data, self._lengths, self._slots = bytearray(), [], []
        for done in self._workers.submit(slots, len(data), self._master, data, lengths):
            self._take(*done)

    def _take(self, slots: _Slots, results: list[Sealed]) -> None:
        if len(self._seen) > _REMEMBERED:
            self._seen.clear()
        for (record, at), result in zip(slots, results, strict=True):
            blob_id, sealed, plain = result
            record[at : at + len(blob_id)] = blob_id
            if blob_id in self._seen:
                continue
            self._seen.add(blob_id)
            if self._packs:
                self._packs.add("data", blob_id.hex(), sealed, plain)
                continue
            self.buffered.append(result)
            self._size += len(sealed)
            if self._size > JOURNAL_BYTES:
                self.packs()
