"""A commit read one folder at a time, where a restore would load its whole file list."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from snapshots.history import delta, nodes, records
from snapshots.history.file_list import TOP
from snapshots.history.journal import Change
from snapshots.history.locator import Locator
from snapshots.history.reader import MALFORMED
from snapshots.history.trees import top_node
from snapshots.load.commits import StoredCommit
from volumes.volume import PathKey


@dataclass(slots=True)
class Node:
    """An entry as the checkpoint has it, and what the journal has done to it since."""

    saved: bytes | None
    tree: str | None = None
    born: int = 0  # the number of the change that made it, before which none applies below it
    edits: list[Change] = field(default_factory=list)

    @property
    def record(self) -> bytes:
        """For its stat and extras. Only `whole` has the right chunks."""
        return (self.edits[-1].record if self.edits else self.saved) or b""

    @property
    def is_folder(self) -> bool:
        return records.is_folder(self.record)

    def whole(self) -> bytes:
        record = self.saved
        for edit in self.edits:
            record = delta.edited(edit.record or b"", edit.chunks, record)
        return record or b""


def is_within(key: PathKey, folder: PathKey) -> bool:
    return not folder or key == folder or key.startswith(folder + b"/")


class View:
    """Only what is `wanted`, and the way to it, may be asked for."""

    def __init__(self, stored: StoredCommit, wanted: Callable[[PathKey], bool]) -> None:
        self._stored = stored
        self._trees = Locator(stored.transaction, lambda: None, stored.index, "tree")
        self._fetched: dict[bytes, bytes] = {}
        self._found: dict[PathKey, Node | None] = {}
        self._changes: defaultdict[PathKey, list[tuple[int, bytes, Change]]] = defaultdict(list)
        self._last_below: dict[PathKey, str] = {}  # the last commit that changed anything there
        number = 0
        with self._well_formed():
            for entry in stored.chain.entries:
                for change in filter(lambda change: wanted(change.key), entry.changes()):
                    delta.require_path(change.key)
                    folder, _, name = change.key.rpartition(b"/")
                    self._changes[folder].append((number := number + 1, name, change))
                    while self._last_below.get(folder) != entry.commit.id:
                        self._last_below[folder] = entry.commit.id
                        folder = folder.rpartition(b"/")[0]

    @contextmanager
    def _well_formed(self) -> Iterator[None]:
        try:
            yield
        except MALFORMED as error:
            transaction, commit = self._stored.transaction, self._stored.chain.last_good
            how = f"cannot give commit {commit.id} ({error})"
            raise transaction.remote.damaged(transaction.root, how) from None

    def version(self, key: PathKey, folder: Node) -> object:
        """Equal in two views only if all that the folder holds is."""
        return folder.tree, folder.born, self._last_below.get(key)

    def prefetch(self, folders: Iterable[Node]) -> None:
        with self._well_formed():
            ids = {bytes.fromhex(node.tree) for node in folders if node.tree}
        self._fetched |= {i: blob for i, blob, _, _ in self._trees.opened(ids - {*self._fetched})}

    def has_at_hand(self, folder: Node) -> bool:
        return not folder.tree or bytes.fromhex(folder.tree) in self._fetched

    def volumes(self) -> dict[bytes, Node]:
        base, transaction = self._stored.chain.base, self._stored.transaction
        with self._well_formed():
            root = transaction.read("snapshots", base.restic_id or "", nodes.SnapshotFile).tree
            tops = {v.name.encode(): top_node(self._trees, root, v.path) for v in base.volumes}
            saved = {name: Node(nodes.to_record(top), top.subtree) for name, top in tops.items()}
            return self._changed(TOP, saved, 0)

    def children(self, key: PathKey, folder: Node) -> dict[bytes, Node]:
        self.prefetch([folder])
        with self._well_formed():
            found: dict[bytes, Node] = {}
            if folder.tree:
                saved, below, _ = nodes.decode_folder(self._fetched.pop(bytes.fromhex(folder.tree)))
                trees = dict(below)
                found = {name: Node(record, trees.get(name)) for name, record in saved.items()}
            return self._changed(key, found, folder.born)

    def _changed(self, key: PathKey, found: dict[bytes, Node], born: int) -> dict[bytes, Node]:
        for number, name, change in self._changes.get(key, ()):
            if number < born:
                continue
            node = found.pop(name, None)
            if change.record is not None:
                delta.require_start(change.record)
                if not node or node.is_folder != records.is_folder(change.record):
                    node = Node(None, born=number)
                node.edits.append(change)
                found[name] = node
        return found

    def find(self, key: PathKey) -> Node | None:
        if key not in self._found:
            self._found[key] = self._descend(key)
        return self._found[key]

    def _descend(self, key: PathKey) -> Node | None:
        volume, *names = key.split(b"/")
        node, above = self.volumes().get(volume), volume
        for name in names:
            node = self.children(above, node).get(name) if node and node.is_folder else None
            above += b"/" + name
        return node

    def whole(self, node: Node) -> bytes:
        with self._well_formed():
            return node.whole()

    def content(self, file: Node) -> Iterator[bytes]:
        stored, record, size = self._stored, self.whole(file), 0
        locator = Locator(stored.transaction, lambda: None, stored.index)
        locator.add_journal(stored.chain.entries)
        for piece in locator.in_order(blob_id for blob_id, _, _ in records.chunks(record)):
            size += len(piece)
            yield piece
        with self._well_formed():
            if size != records.size(record) and stored.chain.last_good.consistency != "fuzzy":
                raise ValueError("a file's chunks do not add up to its size")
