"""A commit's file list, from the store: its checkpoint's trees, then the journal replayed."""

import struct
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain as joined
from itertools import repeat

from snapshots.history import delta, journal, nodes, records
from snapshots.history.catalog import Commit
from snapshots.history.file_list import TOP, Draft, FileList, Folder
from snapshots.history.journal import Journal
from snapshots.history.locator import Locator, batches
from snapshots.history.pack_index import PackIndex
from snapshots.history.records import CHUNK
from snapshots.history.transaction import Transaction
from snapshots.history.trees import SnapshotTrees as SnapshotTrees
from snapshots.history.trees import TreeReader
from volumes.host.helper_pool import HelperPool, is_memory_tight
from volumes.volume import PathKey

MALFORMED = (ValueError, OverflowError, RecursionError, struct.error)
_HELP_FROM, _NODE_BYTES = 6 << 20, 300  # of trees


@dataclass(frozen=True)
class CommitReader:
    """An opened commit: its file list, and the means to fetch its chunks."""

    commit: Commit
    file_list: FileList
    snapshot_trees: SnapshotTrees
    locator: Locator
    transaction: Transaction


@dataclass(frozen=True)
class Earlier:
    """A file list of the same history that is at hand, so that only the difference is read."""

    file_list: FileList
    snapshot_trees: SnapshotTrees
    commit: str | None = None  # if the journal leads on from this commit, no tree is read


def open_commit(
    transaction: Transaction,
    chain: Journal,
    check: Callable[[], None],
    index: PackIndex | None = None,
    earlier: Earlier | None = None,
) -> CommitReader:
    """Open the last commit of `chain`. With no `index`, every index file is read and checked."""
    if index is None:
        (index := PackIndex(transaction)).read_all()
    if earlier is None:
        index.expect_all()
        earlier = Earlier(FileList(), SnapshotTrees("", {}))
    locator, entries = Locator(transaction, check, index), chain.entries
    locator.add_journal(entries)
    if earlier.commit and earlier.commit in (chain.base.id, *(e.commit.id for e in entries)):
        file_list = earlier.file_list.frozen()
        trees = replace(earlier.snapshot_trees, folders=dict(earlier.snapshot_trees.folders))
        replay(transaction, file_list, entries[len(chain.through(earlier.commit).entries) :])
    else:
        tree_locator = Locator(transaction, check, index, "tree")
        file_list, trees = _read_snapshot(transaction, tree_locator, chain.base, earlier)
        replay(transaction, file_list, entries)
        _fill_lengths(file_list, earlier.file_list, locator)
    return CommitReader(chain.last_good, file_list, trees, locator, transaction)


def _read_snapshot(
    transaction: Transaction, locator: Locator, commit: Commit, earlier: Earlier
) -> tuple[FileList, SnapshotTrees]:
    snapshot = commit.restic_id or ""
    # Under a tight limit, a helper's memory is better spent on the file list.
    most = int(not is_memory_tight())
    helpers = HelperPool(_HELP_FROM, transaction.remote.budget.helpers, most, works_too=True)
    trees = TreeReader(locator, earlier.file_list, earlier.snapshot_trees.folders, helpers)
    try:
        with closing(helpers):
            if not earlier.file_list.folders.get(TOP):
                helpers.expect(_NODE_BYTES * sum(volume.entries for volume in commit.volumes))
            trees.read(transaction.read("snapshots", snapshot, nodes.SnapshotFile).tree, commit)
    except MALFORMED as error:
        key = transaction.key("snapshots", snapshot)
        raise transaction.remote.damaged(key, f"cannot be restored ({error})") from None
    return FileList(trees.folders), SnapshotTrees(snapshot, trees.ids)


def replay(
    transaction: Transaction, file_list: FileList, entries: tuple[journal.JournalEntry, ...]
) -> set[PathKey]:
    """Apply journal entries to the file list. Returns the keys that changed."""
    draft = Draft(file_list)
    for entry in entries:
        try:
            delta.replay(draft, entry.changes())
            counted = {v.name.encode(): (v.entries, v.bytes) for v in entry.commit.volumes}
            tops = (draft.children(TOP) or {}).values()
            if counted != draft.totals or not all(map(records.is_folder, tops)):
                raise ValueError("it does not follow from the commit before")
        except MALFORMED as error:
            raise journal.refusal(transaction.remote, entry.key, error, entry.previous) from None
    draft.adopt()
    return draft.changed


def _fill_lengths(file_list: FileList, earlier: FileList, locator: Locator) -> None:
    """A tree does not give its chunks' lengths. The file's earlier record or the index does."""
    filled: list[tuple[Folder, bytes, bytearray]] = []

    def unknown() -> Iterator[tuple[bytearray, int, bytes]]:
        for key, folder in file_list.folders.items():
            olds = earlier.folders.get(key, {})
            for name, record in folder.items() if folder is not olds else ():
                if len(record) > records.ONE_CHUNK and record is not (old := olds.get(name)):
                    own = bytearray(record)
                    yield from _lacking_lengths(own, record, old)
                    filled.append((folder, name, own))

    def put_back() -> None:
        while filled:
            folder, name, own = filled.pop()
            folder[name] = bytes(own)

    for batch in batches(unknown()):
        lengths = locator.plain_lengths({blob_id for _, _, blob_id in batch})
        for own, at, blob_id in batch:
            records.CHUNK_LENGTH.pack_into(own, at + 32, lengths.get(blob_id, 0))
        put_back()
    put_back()


def _lacking_lengths(
    own: bytearray, record: bytes, old: bytes | None
) -> Iterator[tuple[bytearray, int, bytes]]:
    at, olds = records.chunks_at(record), joined(records.chunks(old) if old else (), repeat(None))
    for (blob_id, length, _), before in zip(records.chunks(record), olds, strict=False):
        if not length and before and before[0] == blob_id and before[1]:
            CHUNK.pack_into(own, at, *before)
        elif not length:
            yield own, at, blob_id
        at += CHUNK.size
