"""Reading a snapshot's trees into folders, except those that an earlier file list already has."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from snapshots.history import nodes, records
from snapshots.history.catalog import Commit
from snapshots.history.file_list import LONGEST_PATH, MOST_ENTRIES, TOP, FileList, Folder, join
from snapshots.history.locator import Locator
from snapshots.history.nodes import TreeNode
from volumes.host.helper_pool import HelperPool
from volumes.volume import PathKey

_JOB_BYTES = 256 << 10

TreeIds = dict[PathKey, tuple[Folder, str]]
_Subtrees = list[tuple[bytes, str]]  # each subfolder's name and tree id


@dataclass(frozen=True)
class SnapshotTrees:
    """The restic tree id of each folder of a snapshot, so that a checkpoint can reuse it.

    An id is valid only while the file list still holds the very same dict for that folder.
    """

    snapshot: str
    folders: TreeIds

    def drop_superseded(self, file_list: FileList, keys: Iterable[PathKey]) -> None:
        """Let go of those folders that have changed, since they keep their old records alive."""
        for key in keys:
            if (known := self.folders.get(key)) and known[0] is not file_list.folders.get(key):
                del self.folders[key]


class TreeReader:
    """Reads one snapshot. Whatever equals `earlier` is shared with it, and not downloaded."""

    def __init__(
        self, locator: Locator, earlier: FileList, earlier_ids: TreeIds, helpers: HelperPool
    ) -> None:
        self._helpers = helpers
        self._locator = locator
        self._earlier = earlier.folders
        self._earlier_ids = earlier_ids
        self._count = 0
        self.folders: dict[PathKey, Folder] = {TOP: {}}
        self.ids: TreeIds = {}

    def read(self, root: str, commit: Commit) -> None:
        """Raises ValueError for a snapshot that no volume could produce."""
        level = []
        for volume in commit.volumes:
            node, key = top_node(self._locator, root, volume.path), volume.name.encode()
            self.folders[TOP][key] = nodes.to_record(node)
            level.append((key, node.subtree or ""))
        while level:
            unknown: dict[bytes, list[PathKey]] = {}
            for key, tree_id in level:  # the level grows by the subfolders of what is reused
                if (subtrees := self._reuse(key, tree_id)) is None:
                    unknown.setdefault(bytes.fromhex(tree_id), []).append(key)
                else:
                    level += [(join(key, name), below) for name, below in subtrees]
            level = self._download(unknown)

    def _reuse(self, key: PathKey, tree_id: str) -> _Subtrees | None:
        folder, earlier_id = self._earlier_ids.get(key, (None, ""))
        if earlier_id != tree_id or folder is None or folder is not self._earlier.get(key):
            return None
        subtrees = []
        for name, record in folder.items():
            if records.is_folder(record):
                if (below := self._earlier_ids.get(join(key, name))) is None:
                    return None
                subtrees.append((name, below[1]))
            elif records.has_other_names(record):
                return None
        self._add(key, folder, tree_id)
        return subtrees

    def _download(self, unknown: dict[bytes, list[PathKey]]) -> list[tuple[PathKey, str]]:
        """Read these trees. Returns the next level."""
        level: list[tuple[PathKey, str]] = []

        def take(ids: list[bytes], decoded: list[nodes.Decoded]) -> None:
            for tree_id, (folder, subtrees, linked) in zip(ids, decoded, strict=True):
                for number, key in enumerate(reversed(unknown[tree_id]), 1):
                    own = folder if number == len(unknown[tree_id]) else dict(folder)
                    if earlier := self._earlier.get(key):
                        _share_records(own, earlier)
                    # Inode numbers join hard links, and mean nothing on another disk.
                    self._add(key, own, None if linked else tree_id.hex())
                    level.extend((join(key, name), below) for name, below in subtrees)

        for ids, blobs, size in _jobs(self._locator.opened(unknown)):
            self._helpers.submit(partial(nodes.decode_folders, blobs), size, partial(take, ids))
        self._helpers.drain()
        return level

    def _add(self, key: PathKey, folder: Folder, tree_id: str | None) -> None:
        self._count += len(folder)
        if self._count > MOST_ENTRIES:
            raise ValueError(f"it holds more than {MOST_ENTRIES:,} entries")
        if len(key) > LONGEST_PATH:
            raise ValueError(f"it holds a path of more than {LONGEST_PATH} bytes")
        self.folders[key] = folder
        if tree_id:
            self.ids[key] = folder, tree_id


def top_node(locator: Locator, root: str, path: str) -> TreeNode:
    """A volume's own folder. Raises ValueError."""
    node = TreeNode(name="", type="dir", subtree=root)
    for part in path.encode().split(b"/")[1:]:
        ((_, blob, _, _),) = locator.opened([bytes.fromhex(node.subtree or "")])
        found = [n for n in nodes.decode_tree(blob) if nodes.unquote(n.name) == part]
        if not found or found[0].type != "dir":
            raise ValueError(f"it lacks the folder {path}")
        node = found[0]
    return node


def _jobs(
    opened: Iterator[tuple[bytes, bytes, bytes, int]],
) -> Iterator[tuple[list[bytes], list[bytes], int]]:
    """Some trees' ids, their blobs, and the blobs' size."""
    while True:
        ids, blobs, size = [], [], 0
        for tree_id, blob, _, _ in opened:
            ids.append(tree_id)
            blobs.append(blob)
            if (size := size + len(blob)) >= _JOB_BYTES:
                break
        if not ids:
            return
        yield ids, blobs, size


def _share_records(folder: Folder, earlier: Folder) -> None:
    for name, record in folder.items():
        old = earlier.get(name)
        alone = old and not (records.has_other_names(old) or records.has_other_names(record))
        if old and alone and records.is_same(record, old):
            folder[name] = old
