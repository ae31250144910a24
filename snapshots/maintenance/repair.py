"""Repair: salvage what is sound, drop what is not, and let a full save fill the gaps.

A blob is named by its content, so uploading the live volume again also repairs older commits. A
pack outside the index is never adopted, since a former owner's delete of it may still land. Its
blobs are copied instead.
"""

import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from snapshots.errors import Damaged
from snapshots.history.catalog import ArchivedJournal, Catalog, merge
from snapshots.history.head import in_new_gc_cycle
from snapshots.history.lease import Lease
from snapshots.history.nodes import SnapshotFile, decode_tree
from snapshots.history.transaction import Transaction
from snapshots.maintenance.context import MaintenanceContext
from snapshots.maintenance.journal_check import read_archived
from snapshots.repository import blobs, keys
from snapshots.repository.packs import Blob, Pack, PackWriter, read_header, read_index

log = logging.getLogger(__name__)


def repair(
    context: MaintenanceContext, lease: Lease, save_everything: Callable[[], None]
) -> Catalog:
    """`save_everything` commits the volumes, reading every file. Returns the resulting catalog."""
    history = context.history
    keys.repair_repository(history.remote, history.root, history.keyring)
    _salvage(context, lease)
    save_everything()
    catalog = history.current(lease)
    completeness = _Completeness(context, history.begin(catalog))
    verdicts = {name: completeness.snapshot(name) for name in catalog.snapshots}
    judged = {each.name: _judged(context, catalog, each) for each in catalog.archived}
    now = history.remote.clock.now()
    with history.lock:
        context.check()
        latest = history.catalog(head := lease.head)
        commits = tuple(
            replace(
                c, damaged_at=None if verdicts.get(c.restic_id or "", True) else c.damaged_at or now
            )
            for c in latest.commits
        )
        archived = tuple(
            replace(verdict, count=each.count)
            for each in latest.archived
            if (verdict := judged.get(each.name, each))
        )
        history.rewrite(lease, head, replace(latest, commits=commits, archived=archived))
        return history.current(lease)


def _judged(
    context: MaintenanceContext, catalog: Catalog, archived: ArchivedJournal
) -> ArchivedJournal | None:
    """With its damage marked, since no save can mend that. None if its listing is lost."""
    try:
        chain = read_archived(context, catalog, archived)
    except Damaged as error:
        log.warning("The %d commits after %s are lost. %s", archived.count, archived.base, error)
        return None
    if not chain.damage:
        return replace(archived, damaged_at=None, sound=0)
    log.warning("The commits after %s are damaged, up to the next checkpoint.", chain.last_good.id)
    since = archived.damaged_at or context.history.remote.clock.now()
    return replace(archived, damaged_at=since, sound=len(chain.entries))


def _salvage(context: MaintenanceContext, lease: Lease) -> None:
    history = context.history
    transaction = history.begin(history.current(lease))
    indexes: dict[str, list[Pack]] = {}
    for name in transaction.base.index:
        with suppress(Damaged):
            indexes[name] = read_index(transaction, name)
    indexed = {pack.id: pack for packs in indexes.values() for pack in packs}
    present = transaction.files("data")

    def content(name: str) -> bytes:
        context.check()
        with suppress(Damaged):
            return transaction.get("data", name).read()
        return b""

    sound, done = set(), 0
    with context.progress("Reading every pack", sum(present.values())) as advance:
        for name in indexed.keys() & present.keys():
            if blobs.name_of(content(name)) == name:
                sound.add(name)
            advance(done := done + present[name])

    writer = PackWriter(transaction)
    have = {(blob.type, blob.id) for name in sound for blob in indexed[name].blobs}
    for name in present.keys() - sound:
        pack, listed = content(name), indexed[name].blobs if name in indexed else []
        with suppress(ValueError):
            listed = listed or read_header(transaction.master, pack)
        for blob in (blob for blob in listed if (blob.type, blob.id) not in have):
            sealed = pack[blob.offset : blob.offset + blob.length]
            with suppress(ValueError):
                blobs.open_blob(transaction.master, sealed, blob.id, blob.uncompressed_length)
                writer.add(blob.type, blob.id, sealed, blob.uncompressed_length)
                have.add((blob.type, blob.id))

    good = {name for name, packs in indexes.items() if all(pack.id in sound for pack in packs)}
    still_listed = {pack.id for name in good for pack in indexes[name]}
    for name in sound - still_listed:
        writer.index(indexed[name])
    writer.close()
    dropped, added = transaction.base.index.keys() - good, transaction.finish(None)
    log.info(
        "Found %d damaged packs and %d damaged index files.",
        len(indexed.keys() - sound),
        len(transaction.base.index) - len(indexes),
    )
    with history.lock:
        context.check()
        merged = merge([history.catalog(head := lease.head), added])
        index = {name: size for name, size in merged.index.items() if name not in dropped}
        # This also repairs the catalog's segments. An unfinished save's packs may be damaged too.
        history.rewrite(lease, head, merged.with_index(index), in_new_gc_cycle)
    history.discard(transaction.key("index", name) for name in dropped)


class _Completeness:
    """Whether the index has every blob that a snapshot needs."""

    def __init__(self, context: MaintenanceContext, transaction: Transaction) -> None:
        self._check = context.check
        self._transaction = transaction
        self._data: set[str] = set()
        self._trees: dict[str, tuple[str, Blob]] = {}
        self._verdicts: dict[str, bool] = {}
        for name in transaction.base.index:
            for pack in read_index(transaction, name):
                self._data.update(blob.id for blob in pack.blobs if blob.type == "data")
                self._trees |= {b.id: (pack.id, b) for b in pack.blobs if b.type == "tree"}

    def snapshot(self, name: str) -> bool:
        try:
            root = self._transaction.read("snapshots", name, SnapshotFile).tree
        except Damaged:
            return False
        pending: list[tuple[str, list[str] | None]] = [(root, None)]
        while pending:  # depth first, without recursion: folders can nest very deep
            tree, below = pending.pop()
            if below is not None:
                self._verdicts[tree] = all(self._verdicts[subtree] for subtree in below)
            elif tree not in self._verdicts:
                if (below := self._subtrees(tree)) is None:
                    self._verdicts[tree] = False
                else:
                    pending += [(tree, below), *((subtree, None) for subtree in below)]
        return self._verdicts[root]

    def _subtrees(self, tree: str) -> list[str] | None:
        """A tree's subtrees. None if the tree, or the content of one of its files, is missing."""
        self._check()
        if tree not in self._trees:
            return None
        pack, blob = self._trees[tree]
        try:
            sealed = self._transaction.get("data", pack, blob.offset, blob.length).read()
            plain = blobs.open_blob(
                self._transaction.master, sealed, tree, blob.uncompressed_length
            )
            nodes = decode_tree(plain)
        except (Damaged, ValueError):
            return None
        if not all(self._data.issuperset(node.content or ()) for node in nodes):
            return None
        return [node.subtree for node in nodes if node.subtree]
