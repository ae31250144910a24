"""Which files of the volumes are mapped for writing. Such writes raise no event."""

from snapshots.disk import content
from snapshots.disk.scan import Key
from snapshots.native import records
from snapshots.native.tree import Draft, join


class Mappings:
    def __init__(self) -> None:
        self._keys: dict[tuple[int, bytes], Key | None] = {}

    def find(self, draft: Draft) -> set[Key]:
        def is_it(key: Key, inode: int) -> bool:
            record = draft.get(key)
            return record is not None and records.stat_of(record).inode == inode

        keys = {}
        for inode, name in content.mappings():
            key = self._keys.get((inode, name))
            if (inode, name) not in self._keys or (key and not is_it(key, inode)):
                named = (join(folder, name) for folder, names in draft.folders() if name in names)
                key = next((key for key in named if is_it(key, inode)), None)
            keys[inode, name] = key
        self._keys = keys
        return set(filter(None, keys.values()))

    def note(self, key: Key, record: records.Record) -> None:
        """A mapping that matched no file may be of this one, which is new."""
        if self._keys:
            self._keys.pop((records.stat_of(record).inode, key.rpartition(b"/")[2]), None)
