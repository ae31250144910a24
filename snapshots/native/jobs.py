"""What helper processes do: python -m snapshots.native.jobs. It imports little, to start fast.

Each job does one step for many chunks before the next step, which keeps the CPU's caches warm.
"""

import gc
import hashlib
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from xxhash import xxh3_128_digest

from snapshots.crypto import Buffer, Key
from snapshots.errors import FileError
from snapshots.native import placing
from snapshots.native.chunker import Chunker
from snapshots.native.metadata import Made
from snapshots.native.reading import read_file
from snapshots.repository import blobs, zeros
from snapshots.repository.blobs import Sealed

_BATCH_BYTES = 512 << 10

Wanted = tuple[bytes, int, int, int, Sequence[tuple[bytes, int, bytes | None]]]
"""A blob's id, offset, length and plain length, and its places: path, offset, and for a file that
is this blob alone, its record."""

Placed = tuple[bytes, int, list[Made]]
"""Its fast hash and length, and how each whole file came out."""

Read = tuple[list[bytes | None], list[Sealed]]
"""What `read_file` gave for each file, or None if the caller should try; and their chunks."""


class BadBlob(Exception):
    pass


class _Grew(Exception):
    pass


def seal(master: Key, data: Buffer, lengths: Sequence[int]) -> list[Sealed]:
    view, ends = memoryview(data), accumulate(lengths)
    return _seal_all(master, [view[end - n : end] for n, end in zip(lengths, ends, strict=True)])


def _seal_all(master: Key, chunks: Sequence[Buffer]) -> list[Sealed]:
    ids = [hashlib.sha256(chunk).digest() for chunk in chunks]
    packed = [min(chunk, blobs.compress(chunk), key=len) for chunk in chunks]
    return [
        (blob_id, master.seal(body), 0 if body is chunk else len(chunk))
        for blob_id, body, chunk in zip(ids, packed, chunks, strict=True)
    ]


def read_new(master: Key, seed: int, paths: Sequence[bytes], most_bytes: int) -> Read:
    slots: list[tuple[bytearray, int]] = []
    chunks: list[Buffer] = []

    def send(record: bytearray, at: int, chunk: Buffer) -> None:
        slots.append((record, at))
        chunks.append(chunk)

    def count(size: int) -> None:
        nonlocal most_bytes
        if (most_bytes := most_bytes - size) < 0:
            raise _Grew

    chunker, found = Chunker(seed, send, count), []
    with suppress(FileError, _Grew):
        for path in paths:
            found.append(read_file(path, chunker, None))
    sealed = _seal_all(master, chunks)
    for (record, at), (blob_id, _, _) in zip(slots, sealed, strict=True):
        record[at : at + len(blob_id)] = blob_id
    found += [None] * (len(paths) - len(found))
    sealed += seal_zeros(master, chunker.holes)
    return [None if record is None else bytes(record) for record in found], sealed


def seal_zeros(master: Key, sizes: Iterable[int]) -> list[Sealed]:
    return [(zeros.blob_id(size), master.seal(zeros.compressed(size)), size) for size in sizes]


def open_checked(
    master: Key, data: bytes, blob_id: bytes, at: int, length: int, plain: int
) -> bytes:
    try:
        return blobs.open_blob(master, memoryview(data)[at : at + length], blob_id.hex(), plain)
    except ValueError as error:
        raise BadBlob(str(error)) from None


def place(
    master: Key, seed: int, source: int, data: bytes, wanted: Sequence[Wanted], *, inherits: bool
) -> list[Placed]:
    """Authenticate each blob, then write it wherever it belongs."""
    results, parts = [], placing.Appender()
    for batch in _batches(wanted):
        try:
            chunks = [open_checked(master, data, *blob[:4]) for blob in batch]
        except BadBlob as error:
            raise BadBlob(error.args[0], source) from None
        for chunk, blob in zip(chunks, batch, strict=True):
            whole = []
            for path, offset, record in blob[4]:
                if record is None:
                    parts.write(path, offset, chunk)
                else:
                    whole.append(placing.create_file(path, record, chunk, inherits=inherits))
            results.append((xxh3_128_digest(chunk, seed), len(chunk), whole))
    parts.flush()
    return results


def _batches(wanted: Sequence[Wanted]) -> Iterator[Sequence[Wanted]]:
    start = size = 0
    for end, (_, _, length, plain, _) in enumerate(wanted, 1):
        if (size := size + (plain or length)) >= _BATCH_BYTES or end == len(wanted):
            yield wanted[start:end]
            start, size = end, 0


def serve() -> None:
    gc.set_threshold(50_000)
    while True:
        try:
            job = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = None, job()
        except Exception as error:
            reply = error, None  # type: ignore[assignment]
        pickle.dump(reply, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
