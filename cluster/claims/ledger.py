"""What CSI's calls must know beyond a name's head. It is in the store, which outlives a cluster.

docs/format.md lists the objects.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from backends.errors import NotFound
from snapshots.errors import Damaged
from snapshots.history.head import Deleted, Head, Id, Time
from snapshots.history.remote import Remote

T = TypeVar("T")

# No name starts with a dot.
_VOLUMES, _SNAPSHOTS, _DELETED = ".csi/volumes/", ".csi/snapshots/", ".csi/deleted/"


class VolumeEntry(Struct, frozen=True):
    context: dict[str, str]
    size: int  # the context keeps the size that it was made with
    origin: str = ""  # what a copy was asked to start from


class SnapshotEntry(Struct, frozen=True):
    volume: str
    name: str  # where the commit is pinned
    commit: Id
    time: Time
    size: int


def deletion_key(name: str, mark: Deleted) -> str:
    """It says when and what, so that a listing finds the names that are due."""
    return f"{_DELETED}{int(mark.until.timestamp()) + 1}/{name}"


class Ledger:
    """Of the store that `remote` is in."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._store = remote.patient

    def _read(self, key: str, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode(self._store.get(key).read(), type=kind)
        except NotFound:
            return None
        except ValueError as error:
            where = self._remote.url(key)
            raise Damaged(f"{where} is damaged ({error}). Put back a good copy of it.") from None

    def volume(self, id_: str) -> VolumeEntry | None:
        return self._read(_VOLUMES + id_, VolumeEntry)

    def put_volume(self, id_: str, entry: VolumeEntry) -> None:
        self._remote.put(_VOLUMES + id_, msgspec.json.encode(entry))

    def drop_volume(self, id_: str) -> None:
        self._store.delete(_VOLUMES + id_)

    def snapshot(self, label: str) -> SnapshotEntry | None:
        return self._read(_SNAPSHOTS + label, SnapshotEntry)

    def snapshot_labels(self) -> list[str]:
        return [entry.key.removeprefix(_SNAPSHOTS) for entry in self._store.list(_SNAPSHOTS)]

    def put_snapshot(self, label: str, entry: SnapshotEntry) -> None:
        self._remote.put(_SNAPSHOTS + label, msgspec.json.encode(entry))

    def drop_snapshot(self, label: str) -> None:
        self._store.delete(_SNAPSHOTS + label)

    def note_deleted(self, name: str, mark: Deleted) -> None:
        key = deletion_key(name, mark)
        if not any(entry.key == key for entry in self._store.list(key)):  # its age must go on
            self._remote.put(key, msgspec.json.encode(mark))

    def deleted(self) -> Iterator[tuple[str, datetime, str]]:
        """Each note's key, the end of its grace period, and its name."""
        for entry in self._store.list(_DELETED):
            due, _, name = entry.key.removeprefix(_DELETED).partition("/")
            if due.isdecimal() and name:
                yield entry.key, datetime.fromtimestamp(int(due), UTC), name


def mirror_entries(source: Remote, target: Remote, head: Head) -> None:
    """Copy what the ledger says of a name's volume and snapshots.

    An entry has no past, so the source may neither delete nor change one, but for a growth.
    """
    theirs, ours = Ledger(source), Ledger(target)
    if head.user and (volume := theirs.volume(head.user)):
        known = ours.volume(head.user)
        if not known or volume.size > known.size:
            ours.put_volume(head.user, replace(known or volume, size=volume.size))
    for label in (label for label in head.pins if label.startswith("snapshot-")):
        if not ours.snapshot(label) and (snapshot := theirs.snapshot(label)):
            ours.put_snapshot(label, snapshot)
