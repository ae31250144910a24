"""Where blobs are, in packs and journal objects, and fetching many of them in few requests."""

import struct
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from backends.common import CHUNK_BYTES
from backends.errors import NotFound
from snapshots.errors import Damaged
from snapshots.history import journal
from snapshots.history.pack_index import FIRST_PACK, PLACE, PackIndex
from snapshots.history.ranges import Located, Range, ranges, without_gaps
from snapshots.history.transaction import Transaction
from snapshots.repository.blobs import BadBlob, Kind, open_checked
from snapshots.repository.packs import BLOB, PackTable

T = TypeVar("T")

AHEAD_BYTES = 20 << 20  # how much may be on its way at once
_AT_ONCE = 24
_RANGES_AHEAD = 5
_NUMBER = struct.Struct(">I")
_SMALLEST_BATCH = 25_000


@dataclass(frozen=True)
class Piece:
    """Some of one object's bytes, and the wanted blobs in them."""

    source: int
    data: bytes | memoryview
    blobs: list[Located]

    def split(self, most_bytes: int, most_blobs: int) -> Iterator["Piece"]:
        """Smaller pieces, which share this one's bytes."""
        view, blobs, first = memoryview(self.data), self.blobs, 0
        for count, (at, length, _, _) in enumerate(blobs, 1):
            start, end = blobs[first][0], at + length
            if end - start >= most_bytes or count - first >= most_blobs or count == len(blobs):
                moved = [(b[0] - start, b[1], b[2], b[3]) for b in blobs[first:count]]
                yield Piece(self.source, view[start:end], moved)
                first = count


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Split lookups into batches, since each takes memory but costs a pass over the index."""
    pending, count = iter(items), 0
    while batch := list(islice(pending, max(_SMALLEST_BATCH, count // 24))):
        count += len(batch)
        yield batch


def _plain_lengths(found: dict[bytes, bytes]) -> dict[bytes, int]:
    places = zip(found, map(PLACE.unpack, found.values()), strict=True)
    return {blob_id: plain or max(0, length - 32) for blob_id, (_, _, length, plain) in places}


class Locator:
    """Finds blobs of one kind in the journal entries that it is given, and then in `index`."""

    def __init__(
        self,
        transaction: Transaction,
        check: Callable[[], None],
        index: PackIndex | None = None,
        kind: Kind = "data",
    ) -> None:
        self._transaction = transaction
        self._check = check
        self._index = index
        self._kind: Kind = kind
        self._objects: list[tuple[str, str]] = []  # each key, and the last commit without it
        self._in_journal: dict[bytes, bytes] = {}
        self._at_hand: dict[bytes, bytes] = {}  # places that need no pass over the index

    def add_journal(self, entries: Iterable[journal.JournalEntry]) -> None:
        for entry in entries:
            for pack in (None, *entry.packs):
                self.add_object(entry, pack)

    def add_object(self, entry: journal.JournalEntry, pack: PackTable | None) -> None:
        """Add one of the entry's packs, or with None its journal object."""
        key, offset, table = entry.key, entry.blobs_at, entry.blobs
        if pack:
            key, offset, table = self._transaction.key("data", pack.name), 0, pack.blobs
        source = len(self._objects)
        self._objects.append((key, entry.previous))
        for blob_id, length, plain in BLOB.iter_unpack(table):
            self._in_journal.setdefault(blob_id, PLACE.pack(source, offset, length, plain))
            offset += length

    def _find(self, ids: Set[bytes]) -> dict[bytes, bytes]:
        self._check()
        if self._at_hand and ids <= self._at_hand.keys():
            return {blob_id: self._at_hand[blob_id] for blob_id in ids}
        near = {blob_id: self._in_journal[blob_id] for blob_id in ids & self._in_journal.keys()}
        if not self._index:
            return near
        found = self._index.find(self._kind, ids - near.keys() if near else ids)
        found.update(near)
        return found

    def plain_lengths(self, ids: Set[bytes]) -> dict[bytes, int]:
        """The uncompressed length of each blob that can be found."""
        return _plain_lengths(self._find(ids))

    def in_order(self, ids: Iterable[bytes]) -> Iterator[bytes]:
        """Each blob's authenticated content, with only a window of them in memory."""
        for batch in batches(ids):
            self._at_hand = self._find(set(batch))
            lengths, size, start = _plain_lengths(self._at_hand), 0, 0
            for end, blob_id in enumerate(batch, 1):
                if (size := size + lengths.get(blob_id, 0)) >= AHEAD_BYTES or end == len(batch):
                    contents = {i: content for i, content, _, _ in self.opened({*batch[start:end]})}
                    yield from map(contents.__getitem__, batch[start:end])
                    contents.clear()
                    size, start = 0, end

    def _key(self, source: int) -> str:
        if self._index and source >= FIRST_PACK:
            return self._transaction.key("data", self._index.packs[source - FIRST_PACK])
        return self._objects[source][0]

    def damage(self, source: int, cause: object) -> Damaged:
        remote, key = self._transaction.remote, self._key(source)
        if source < FIRST_PACK:
            return journal.refusal(remote, key, cause, self._objects[source][1])
        return remote.damaged(key, f"is damaged ({cause})")

    def opened(
        self, ids: Iterable[bytes], ahead_bytes: int = AHEAD_BYTES
    ) -> Iterator[tuple[bytes, bytes, bytes, int]]:
        """Each blob's id, its authenticated content, its sealed bytes and its plain length."""
        master, listed = self._transaction.master, list(ids)
        for piece in self.fetch(enumerate(listed), ahead_bytes):
            for at, length, plain, number in piece.blobs:
                try:
                    content = open_checked(master, piece.data, listed[number], at, length, plain)
                except BadBlob as error:
                    raise self.damage(piece.source, error) from None
                yield listed[number], content, bytes(piece.data[at : at + length]), plain

    def fetch(
        self, wanted: Iterable[tuple[int, bytes]], ahead_bytes: int = AHEAD_BYTES
    ) -> Iterator[Piece]:
        """Download the blobs with these numbers and ids, in the order in which they are stored."""
        waiting: deque[tuple[int, Future[Piece]]] = deque()
        pool, ahead = ThreadPoolExecutor(_AT_ONCE), 0
        try:
            for part in ranges(self._locate(wanted), ahead_bytes // _RANGES_AHEAD):
                size = min(part.size, part.wanted + CHUNK_BYTES) if part.is_sparse else part.size
                waiting.append((size, pool.submit(self._download, part)))
                ahead += size
                while ahead >= ahead_bytes or len(waiting) >= _AT_ONCE:
                    self._check()
                    ahead -= waiting[0][0]
                    yield waiting.popleft()[1].result()
            while waiting:
                self._check()
                yield waiting.popleft()[1].result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _locate(self, wanted: Iterable[tuple[int, bytes]]) -> dict[int, bytearray]:
        """Packed rows for each object, since millions of tuples would take too much memory."""
        rows: defaultdict[bytes, bytearray] = defaultdict(bytearray)
        for batch in batches(wanted):
            places = self._find({blob_id for _, blob_id in batch})
            for number, blob_id in batch:
                if (place := places.get(blob_id)) is None:
                    remote, root = self._transaction.remote, self._transaction.root
                    damage = self._index.damage if self._index else None
                    raise damage or remote.damaged(root, f"lacks the blob {blob_id.hex()}")
                rows[place[:4]] += place[4:] + _NUMBER.pack(number)
        return {int.from_bytes(source): packed for source, packed in rows.items()}

    def _download(self, part: Range) -> Piece:
        remote, source, start = self._transaction.remote, part.source, part.blobs[0][0]
        try:
            with remote.budget.connections:
                download = remote.patient.get(self._key(source), start, part.size)
                with closing(download.chunks):
                    if download.size < part.size:
                        raise self.damage(source, "it is cut short")
                    if part.is_sparse:
                        return Piece(source, *without_gaps(download.chunks, part.blobs))
                    data = download.read()
        except NotFound:
            raise self.damage(source, "it is missing") from None
        return Piece(source, data, [(at - start, length, p, n) for at, length, p, n in part.blobs])
