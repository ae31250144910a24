"""Looking blobs up in restic's index files, newest first and only as far as is needed.

The index covers the whole history, so it can be many times the size of one commit's file list. Each
file is parsed once into packed rows, which go to a temporary file once they are many.
"""

import struct
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Set
from pathlib import Path

from snapshots.errors import Damaged
from snapshots.history.transaction import Transaction
from snapshots.repository.blobs import Kind
from snapshots.repository.packs import open_index
from volumes.host.pools import thread_pool

PLACE = struct.Struct(">IIII")  # object, offset, length, and plain length if it is compressed
FIRST_PACK = 1 << 31  # lower object numbers are left for the journal
_ROW = struct.Struct(f">32s{PLACE.size}s")
_NEW_ROW = struct.Struct(">32sIIII")
_IN_MEMORY_BYTES = 6 << 20
_AT_ONCE = 8

MoreFiles = Callable[[], dict[str, int]]
"""Lists the index files in the bucket, with their sizes."""


class PackIndex:
    """Threads may share `find`. Without a `scratch` folder, the rows stay in memory.

    With `more_files`, an index file that cannot be read is passed over, and those that the catalog
    lacks are tried last. That finds the blobs after a stock prune has replaced the index.
    """

    def __init__(
        self,
        transaction: Transaction,
        scratch: Path | None = None,
        more_files: MoreFiles | None = None,
    ) -> None:
        self._transaction = transaction
        self._more_files = more_files
        self._lenient = more_files is not None
        self._unread = deque(reversed(transaction.base.index))
        self._rows = tempfile.SpooledTemporaryFile(  # noqa: SIM115
            _IN_MEMORY_BYTES if scratch else 0, dir=str(scratch) if scratch else None
        )
        self._parts: dict[Kind, list[tuple[int, int]]] = {"data": [], "tree": []}
        self._step = 1
        self._lock = threading.Lock()
        self.packs: list[str] = []
        self.damage: Damaged | None = None  # of the first file that was passed over

    def __del__(self) -> None:
        self._rows.close()

    def expect_all(self) -> None:
        """Say that most of the index will be needed, so that it is read in fewer round trips."""
        self._step = _AT_ONCE

    def read_all(self) -> None:
        self.expect_all()
        while self._read_more():
            pass

    def find(self, kind: Kind, wanted: Set[bytes]) -> dict[bytes, bytes]:
        """The PLACE of each blob that the index has. A newer file takes precedence."""
        found: dict[bytes, bytes] = {}
        with self._lock:
            for rows in self._each_part(kind) if wanted else ():
                for blob_id, place in _ROW.iter_unpack(rows):
                    if blob_id in wanted and blob_id not in found:
                        found[blob_id] = place
                if len(found) == len(wanted):
                    break
        return found

    def _each_part(self, kind: Kind) -> Iterator[bytes]:
        parts, number = self._parts[kind], 0
        while number < len(parts) or self._read_more():
            if number < len(parts):
                self._rows.seek(parts[number][0])
                yield self._rows.read(parts[number][1])
                number += 1

    def _read_more(self) -> bool:
        if not self._unread and self._more_files:
            listed, self._more_files = self._more_files(), None
            self._unread += sorted(listed.keys() - self._transaction.base.index.keys())
        names = [self._unread.popleft() for _ in range(min(self._step, len(self._unread)))]
        self._step = min(2 * self._step, _AT_ONCE)
        remote, key = self._transaction.remote, self._transaction.key
        with thread_pool(_AT_ONCE) as pool:
            downloads = deque(pool.submit(remote.fetch, key("index", name)) for name in names)
            for name in names:
                try:
                    self._add(name, downloads.popleft().result())
                except Damaged as error:
                    if not self._lenient:
                        raise
                    self.damage = self.damage or error
        return bool(names)

    def _add(self, name: str, sealed: bytes) -> None:
        packs, row = open_index(self._transaction, name, sealed), _NEW_ROW.pack
        first = FIRST_PACK + len(self.packs)
        self.packs += [pack.id for pack in packs]
        for kind, parts in self._parts.items():
            try:
                rows = b"".join(
                    [
                        row(bytes.fromhex(b.id), number, b.offset, b.length, b.uncompressed_length)
                        for number, pack in enumerate(packs, first)
                        for b in pack.blobs
                        if b.type == kind
                    ]
                )
            except (ValueError, struct.error) as error:
                key = self._transaction.key("index", name)
                raise self._transaction.remote.damaged(key, f"is damaged ({error})") from None
            if rows:
                parts.append((self._rows.seek(0, 2), self._rows.write(rows)))
