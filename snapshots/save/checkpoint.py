"""Writing a file list as a restic snapshot, and turning journal commits into checkpoints."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from snapshots.history import nodes, reader, records
from snapshots.history.catalog import Commit, merge
from snapshots.history.file_list import TOP, FileList, Folder, join
from snapshots.history.head import Head
from snapshots.history.history import History
from snapshots.history.journal import JournalEntry
from snapshots.history.lease import Lease
from snapshots.history.reader import CommitReader, SnapshotTrees
from snapshots.history.resume import resuming
from snapshots.history.transaction import Transaction
from snapshots.repository import blobs
from snapshots.repository.packs import PackWriter
from snapshots.repository.upload_log import UploadLog
from snapshots.save import losses, tree_text
from snapshots.save.journal_chunks import JournalChunks
from volumes.volume import PathKey

_ABOVE_A_VOLUME = records.begin(records.SIGNATURE.pack(0o40755, 0, 0, 0, 0, 0, 0, 0, 0))


class SnapshotWriter:
    """Writes one restic snapshot. `writer` may already hold new chunks."""

    def __init__(self, transaction: Transaction, writer: PackWriter, check: Callable[[], None]):
        self._transaction = transaction
        self._writer = writer
        self._check = check
        self._written: set[str] = set()

    def write(
        self,
        file_list: FileList,
        commit: Commit,
        snapshot_trees: SnapshotTrees | None,
        entries: Iterable[JournalEntry] = (),
        *,
        trust_packs: bool = True,
    ) -> tuple[Commit, SnapshotTrees]:
        """Write the snapshot, and bring the chunks that exist only in `entries` into the index.

        Unless `trust_packs`, the entries' packs are read and copied however much of them is live.
        """
        self._writer.start_indexing()
        in_journal = JournalChunks(self._transaction, tuple(entries), self._check)
        reusable = (
            snapshot_trees.folders
            if snapshot_trees and snapshot_trees.snapshot in self._transaction.base.snapshots
            else {}
        )
        ids: dict[PathKey, tuple[Folder, str]] = {}
        stale: set[PathKey] = set()

        def subtree(key: PathKey, name: bytes) -> str:
            return ids[join(key, name)][1]

        # Each folder comes before its parent.
        for key in tree_text.in_order(filter(None, file_list.folders), self._check, reverse=True):
            self._check()
            folder, earlier = file_list.folders[key], reusable.get(key)
            if earlier and earlier[0] is folder and key not in stale:
                ids[key] = earlier
                continue
            stale.add(key.rpartition(b"/")[0])
            names = tree_text.in_order(folder, self._check)
            text = tree_text.pieces(folder, names, partial(subtree, key), in_journal.mark_live)
            ids[key] = folder, self._write_tree(text)
        in_journal.copy(self._writer, trust_packs=trust_packs)
        root = self._write_ancestors(file_list, commit, ids)
        self._writer.flush()
        in_journal.index(self._writer)
        self._writer.close()
        restic_id = self._transaction.write("snapshots", self._document(commit, root))
        kind = "rescued" if commit.rescue else "checkpoint"
        return replace(commit, kind=kind, restic_id=restic_id), SnapshotTrees(restic_id, ids)

    def _write_tree(self, text: Iterable[bytes]) -> str:
        def checked() -> Iterator[bytes]:
            for piece in text:
                self._check()
                yield piece

        tree_id, sealed, size = blobs.seal_pieces(self._transaction.master, checked())
        if tree_id not in self._written:
            self._written.add(tree_id)
            self._writer.add_file("tree", tree_id, sealed, size)
        return tree_id

    def _write_ancestors(
        self, file_list: FileList, commit: Commit, ids: dict[PathKey, tuple[Folder, str]]
    ) -> str:
        """Write the folders that lead from / to each volume. Returns the root tree's id."""
        top: dict[bytes, Any] = {}
        for volume in commit.volumes:
            *parts, last = volume.path.encode().split(b"/")[1:]
            level = top
            for part in parts:
                level = level.setdefault(part, {})
            level[last] = volume.name.encode()

        def save(level: dict[bytes, Any]) -> str:
            listed = [
                nodes.to_node(name, _ABOVE_A_VOLUME, save(below))
                if isinstance(below, dict)
                else nodes.to_node(name, file_list.folders[TOP][below], ids[below][1])
                for name, below in sorted(level.items())
            ]
            return self._write_tree([nodes.encode_tree(listed)])

        return save(top)

    def _document(self, commit: Commit, root: str) -> bytes:
        document = {
            "time": commit.time,
            "tree": root,
            "paths": sorted(volume.path for volume in commit.volumes),
            "hostname": self._transaction.remote.layout.name,
            "tags": [f"volume:{v.name}={quote(v.path)}" for v in commit.volumes],
            "program_version": "ridealong",
        }
        return blobs.seal_file(self._transaction.master, msgspec.json.encode(document))


def is_sound(lease: Lease) -> bool:
    """Whether no damage is known. A repair would not find it in a pack that is indexed later."""
    return not lease.head.upkeep.mend


def checkpoint_file_list(
    history: History,
    lease: Lease,
    file_list: FileList,
    commit: Commit,
    snapshot_trees: SnapshotTrees | None,
    check: Callable[[], None],
    uploads: UploadLog | None = None,
    *,
    trust_packs: bool = True,
) -> SnapshotTrees:
    """Make a journal commit a checkpoint. Earlier ones leave the journal; later ones stay."""
    with (
        resuming(history, lease, uploads or UploadLog(), undo=False) as (transaction, spare),
        PackWriter(transaction, spare, at_once=1) as writer,  # commits need the link and memory
    ):
        entries = history.journal(lease.head).through(commit.id).entries
        checkpoint, snapshot_trees = SnapshotWriter(transaction, writer, check).write(
            file_list, commit, snapshot_trees, entries, trust_packs=trust_packs and is_sound(lease)
        )
        check()
        history.publish(lease, transaction, checkpoint, from_journal=True)
        return snapshot_trees


def checkpoint_commit(
    history: History,
    lease: Lease,
    commit_id: str,
    check: Callable[[], None],
    *,
    trust_packs: bool = True,
) -> None:
    """Make a journal commit a checkpoint, reading its file list from the store."""
    with history.lock:
        for earlier in history.journal(lease.head).through(commit_id).commits[:-1]:
            if earlier.id in lease.head.lasting:
                checkpoint_commit(history, lease, earlier.id, check, trust_packs=trust_packs)
        chain = history.journal(lease.head).through(commit_id)
        found = reader.open_commit(history.begin(history.current(lease)), chain, check)
        files, trees = found.file_list, found.snapshot_trees
        checkpoint_file_list(
            history, lease, files, found.commit, trees, check, trust_packs=trust_packs
        )


def checkpoint_archived(
    history: History, lease: Lease, commit_id: str, check: Callable[[], None]
) -> None:
    """Make a commit a checkpoint in its place in the history, if it is only in the archive."""
    with history.lock:
        head, catalog = lease.head, history.current(lease)
        if catalog.find(commit_id) or not (found := history.archive.find(catalog, commit_id)):
            return
        (archived, chain), transaction = found, history.begin(catalog)
        source = reader.open_commit(transaction, chain, check)
        with PackWriter(transaction, at_once=1) as writer:
            # Every chunk is copied, since the journal's packs are indexed already or go with it.
            checkpoint, _ = SnapshotWriter(transaction, writer, check).write(
                source.file_list,
                source.commit,
                source.snapshot_trees,
                chain.entries,
                trust_packs=False,
            )
        check()
        earlier = {archived.base, *(commit.id for commit in chain.commits)}
        at = max(n for n, commit in enumerate(catalog.commits, 1) if commit.id in earlier)
        commits = (*catalog.commits[:at], checkpoint, *catalog.commits[at:])
        new = replace(merge([catalog, transaction.finish(None)]), commits=commits)
        history.rewrite(lease, head, new.with_journal(replace(archived, count=archived.count - 1)))


def must_stay(head: Head, earlier: list[Commit], successor: Commit | None) -> list[str]:
    """Journal commits that must become checkpoints before a later checkpoint replaces them."""
    wanted = {*head.lasting, head.fallback}
    if successor is None or successor.consistency != "consistent":
        wanted.update([c.id for c in earlier if c.consistency == "consistent"][-1:])
    wanted.update(losses.peaks(earlier, successor) if successor else ())
    return [commit.id for commit in earlier if commit.id in wanted]


def checkpoint_journal(history: History, lease: Lease, *, trust_packs: bool = True) -> None:
    keep = partial(checkpoint_commit, history, lease, check=lease.check, trust_packs=trust_packs)
    with history.lock:
        if lease.head.journal:
            chain = history.journal(lease.head)
            for commit in chain.commits if chain.damage else ():  # the caller may drop the journal
                if commit.id in lease.head.lasting:
                    keep(commit.id)
            commits = chain.whole().commits
            for commit_id in (*must_stay(lease.head, commits[:-1], commits[-1]), commits[-1].id):
                keep(commit_id)


def copy(
    source: CommitReader, transaction: Transaction, commit: Commit, check: Callable[[], None]
) -> Commit:
    """Copy the volumes of `commit` from `source` to another repository, resealing each chunk."""
    files = source.file_list.of_volumes({volume.name.encode() for volume in commit.volumes})
    ids = {blob_id for _, record in files.walk() for blob_id in records.chunk_ids(record)}
    with PackWriter(transaction) as writer:
        for blob_id, _, sealed, plain in source.locator.opened(ids):
            resealed = transaction.master.seal(source.transaction.master.open(sealed))
            writer.add("data", blob_id.hex(), resealed, plain)
        return SnapshotWriter(transaction, writer, check).write(files, commit, None)[0]
