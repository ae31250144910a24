"""A commit's changes to the file list. A file's chunk list is given as edits to its last one."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from snapshots.history import records
from snapshots.history.chunk_list import ChunkList, Run
from snapshots.history.file_list import LONGEST_PATH, Draft, is_name
from snapshots.history.journal import Change, Splice
from snapshots.history.records import CHUNK, SIGNATURE, LargeRecord

_WIDTH = CHUNK.size
_NEARBY = 256 * _WIDTH


def changes(draft: Draft) -> Iterator[Change]:
    """The draft's changes, with each folder before its contents."""
    for key in sorted(draft.changed):
        new, old = draft.get(key), draft.base.get(key)
        if new is None:
            if old is not None and draft.children(key.rpartition(b"/")[0]) is not None:
                yield Change(key, None)
        else:
            if isinstance(old, LargeRecord) and isinstance(new, LargeRecord):
                splices = _run_splices(old.chunk_list, new.chunk_list)
            else:
                earlier = bytes(records.entries(old)) if old else b""
                splices = _splices(earlier, bytes(records.entries(new)))
            yield Change(key, bytes(new[: records.chunks_at(new)]), splices)


def _run_splices(old: ChunkList, new: ChunkList) -> list[Splice]:
    """Only the runs that the two do not share are compared."""
    numbers = {run: number for number, run in enumerate(old.runs)}
    firsts = list(accumulate((len(run.entries) // _WIDTH for run in old.runs), initial=0))
    found: list[Splice] = []

    def add(fresh: bytes, first: int, count: int) -> None:
        if found and not fresh and (last := found[-1]).first + last.count == first:
            found[-1] = Splice(last.fresh, last.first, last.count + count)
        elif fresh or count:
            found.append(Splice(fresh, first, count))

    def compare(start: int, end: int, runs: list[Run]) -> None:
        before, after = (b"".join([r.entries for r in rs]) for rs in (old.runs[start:end], runs))
        for splice in _splices(before, after):
            add(splice.fresh, splice.first + firsts[start], splice.count)

    unshared: list[Run] = []
    shared_from = expected = 0  # the old runs between these are still to be added
    for run in new.runs:
        number = numbers.get(run)
        if number == expected and not unshared:
            expected += 1
        elif number is None:
            unshared.append(run)
        else:
            add(b"", firsts[shared_from], firsts[expected] - firsts[shared_from])
            compare(expected, number, unshared)
            shared_from, expected, unshared = number, number + 1, []
    add(b"", firsts[shared_from], firsts[expected] - firsts[shared_from])
    if unshared:
        compare(expected, len(old.runs), unshared)
    return found


def _splices(old: bytes, new: bytes) -> list[Splice]:
    found: list[Splice] = []
    source = at = fresh_from = 0
    while at < len(new) and old:
        where = old.find(new[at : at + _WIDTH], max(0, source - _NEARBY), source + _NEARBY)
        if old[source : source + _WIDTH] == new[at : at + _WIDTH]:
            where = source
        if where < 0 or where % _WIDTH:
            at, source = at + _WIDTH, source + _WIDTH
            continue
        length = _common(old, where, new, at)
        found.append(Splice(new[fresh_from:at], where // _WIDTH, length // _WIDTH))
        source, at = where + length, at + length
        fresh_from = at
    if fresh_from < len(new):
        found.append(Splice(new[fresh_from:], 0, 0))
    return found


def _common(old: bytes, source: int, new: bytes, at: int) -> int:
    """How many bytes of whole chunk entries match at these offsets, by doubling and halving."""
    length, step = 0, _WIDTH
    while step >= _WIDTH:
        piece = new[at + length : at + length + step]
        if len(piece) == step and old.startswith(piece, source + length):
            length, step = length + step, step * 2
        else:
            step //= 2
    return length


def replay(draft: Draft, listed: Sequence[Change]) -> None:
    """Apply changes to the draft. Raises ValueError for one that no volume could produce."""
    for change in listed:
        require_path(change.key)
        if change.record is None:
            draft.remove(change.key)
            continue
        try:
            draft.put(change.key, edited(change.record, change.chunks, draft.get(change.key)))
        except KeyError:
            raise ValueError(f"{change.key!r} is not in a folder") from None


def require_path(key: bytes) -> None:
    if len(key) > LONGEST_PATH or not all(map(is_name, key.split(b"/"))):
        raise ValueError(f"{key!r} is not a path inside a volume")


def require_start(start: bytes) -> None:
    if len(start) < SIGNATURE.size or records.chunks_at(start) != len(start):
        raise ValueError("a record is cut short")
    records.extras(start)


def edited(start: bytes, splices: Sequence[Splice], old: records.Record | None) -> bytes:
    """The record that a change makes of `old`."""
    require_start(start)
    earlier = memoryview(records.entries(old) if old else b"")
    if sum(splice.count for splice in splices) > records.MOST_CHUNKS:
        raise ValueError("a file has too many chunks")
    pieces: list[bytes | memoryview] = [start]
    for splice in splices:
        kept = earlier[splice.first * _WIDTH : (splice.first + splice.count) * _WIDTH]
        if len(splice.fresh) % _WIDTH or len(kept) != splice.count * _WIDTH:
            raise ValueError("a file's chunks do not follow from the commit before")
        pieces += [splice.fresh, kept]
    return b"".join(pieces)
