"""Where a commit's new chunks go: into memory while they would fit a journal object, else packs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from snapshots.crypto import Key
from snapshots.native import jobs
from snapshots.native.workers import Workers
from snapshots.repository.blobs import Sealed
from snapshots.repository.packs import PackWriter

T = TypeVar("T")

SMALL_FILE = 256 << 10
JOURNAL_BYTES = 8 << 20
STAGING_BYTES = 64 << 20
_BATCH_BYTES = 1 << 20
_FILE_COST = 1 << 10
_INLINE_BYTES = 24 << 20
_REMEMBERED = 50_000  # ids, against sending a chunk twice

_Slots = list[tuple[bytearray, int]]


class StagingFull(Exception):
    pass


class Sink:
    def __init__(self, master: Key, open_packs: Callable[[], PackWriter]) -> None:
        self._master = master
        self._open_packs = open_packs
        self._workers = Workers(_INLINE_BYTES)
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

    def add_files(
        self,
        seed: int,
        files: Iterable[tuple[T, bytes, int]],
        take: Callable[[T, tuple[bytes, bool] | None], None],
    ) -> None:
        """Have small files read whole, by helpers if they are many. Each is a label, a path and
        a size. `take` gets the label with what `read_file` gave, or None if that needs a look.
        """

        def hand_over(labels: list[T], done: jobs.Read) -> None:
            self._keep(done[1])
            for label, read in zip(labels, done[0], strict=True):
                take(label, read)

        pending = iter(files)
        while True:
            labels, paths, weight = [], [], 0
            for label, path, size in pending:
                labels.append(label)
                paths.append(path)
                if (weight := weight + size + _FILE_COST) >= _BATCH_BYTES:
                    break
            if not paths:
                break
            job = partial(jobs.read_new, self._master, seed, paths, 2 * _BATCH_BYTES)
            self._workers.submit(job, weight, partial(hand_over, labels))
        self._workers.drain()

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
        self._workers.drain()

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
        job = partial(jobs.seal, self._master, data, lengths)
        self._workers.submit(job, len(data), partial(self._fill_in, slots))

    def _fill_in(self, slots: _Slots, results: list[Sealed]) -> None:
        for (record, at), (blob_id, _, _) in zip(slots, results, strict=True):
            record[at : at + len(blob_id)] = blob_id
        self._keep(results)

    def _keep(self, results: list[Sealed]) -> None:
        if len(self._seen) > _REMEMBERED:
            self._seen.clear()
        for result in results:
            blob_id, sealed, plain = result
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
