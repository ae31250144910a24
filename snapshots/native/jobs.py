"""What helper processes do: python -m snapshots.native.jobs. It imports little, to start fast."""

import gc
import hashlib
import pickle
import sys
from collections.abc import Sequence

from xxhash import xxh3_128_digest

from snapshots.crypto import Key
from snapshots.native import placing
from snapshots.repository import blobs

Wanted = tuple[bytes, int, int, int, Sequence[tuple[bytes, int, bytes | None]]]
"""A blob's id, offset, length and plain length, and its places: path, offset, and for a file that
is this blob alone, its record."""

Placed = tuple[bytes, int, list[tuple[bytes, bool]]]
"""Its fast hash and length, and each whole file's signature and whether its owner is right."""


class BadBlob(Exception):
    pass


def seal(master: Key, data: bytes, lengths: Sequence[int]) -> list[tuple[bytes, bytes, int]]:
    """Each chunk's id, its sealed bytes, and its length if they are compressed."""
    view, at, sealed = memoryview(data), 0, []
    for length in lengths:
        chunk, at = view[at : at + length], at + length
        packed = blobs.compress(chunk)
        smaller = len(packed) < length
        blob_id = hashlib.sha256(chunk).digest()
        sealed.append((blob_id, master.seal(packed if smaller else chunk), length * smaller))
    return sealed


def open_checked(
    master: Key, data: bytes, blob_id: bytes, at: int, length: int, plain: int
) -> bytes:
    try:
        return blobs.open_blob(master, memoryview(data)[at : at + length], blob_id.hex(), plain)
    except ValueError as error:
        raise BadBlob(str(error)) from None


def place(
    master: Key, seed: int, source: int, data: bytes, wanted: Sequence[Wanted]
) -> list[Placed]:
    """Authenticate each blob, then write it wherever it belongs."""
    results, parts = [], placing.Appender()
    for blob_id, at, length, plain, places in wanted:
        try:
            chunk, whole = open_checked(master, data, blob_id, at, length, plain), []
        except BadBlob as error:
            raise BadBlob(error.args[0], source) from None
        for path, offset, record in places:
            if record is None:
                parts.write(path, offset, chunk)
            else:
                whole.append(placing.create_file(path, record, chunk))
        results.append((xxh3_128_digest(chunk, seed), len(chunk), whole))
    parts.flush()
    return results


def serve() -> None:
    gc.disable()  # nothing here makes a cycle
    while True:
        try:
            job, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = None, job(*arguments)
        except Exception as error:
            reply = error, None  # type: ignore[assignment]
        pickle.dump(reply, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
