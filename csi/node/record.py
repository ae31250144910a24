"""What the plugin remembers of a volume. Unstage, unpublish and a restart bring nothing else."""

import os
import threading
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from cluster.claims.modes import is_block
from csi.node import mounts
from volumes.errors import NewerFormat, shown

FIRST_FORMAT, FORMAT = 1, 2
NAME = "volume.json"
_ROOM = 32 << 10

Fault = Literal["fenced", "failed"]


class PodRef(Struct, frozen=True):
    namespace: str
    name: str
    uid: str


class Target(Struct, frozen=True):
    options: frozenset[str]
    exclusive: bool
    pod: str = ""  # its UID, if the kubelet gave it

    @property
    def read_only(self) -> bool:
        return "ro" in self.options


class Record(Struct, frozen=True):
    """It holds no credential: the context only names a Secret."""

    id: str
    format: int = FIRST_FORMAT
    context: dict[str, str] = field(default_factory=dict)
    staged: tuple[str, str] | None = None  # the staging path, and the boot in which it was
    targets: dict[str, Target] = field(default_factory=dict)
    pod: PodRef | None = None  # the last to have it
    unsaved: bool = False  # it was published, and has been neither saved at a stop nor rescued
    fault: Fault | None = None  # why its file system was shut down
    used_at: float = 0
    size: int = 0  # of the volume
    formatted: int = 0  # of its file system, if known; the image is larger in an unfinished growth

    @property
    def kinds(self) -> set[bool]:
        """Whether each target is read-only."""
        return {target.read_only for target in self.targets.values()}

    @property
    def pods(self) -> set[str]:
        return {target.pod for target in self.targets.values() if target.pod}


def in_needed_format(record: Record) -> Record:
    """A plugin that knows no raw block devices must not take over one that is in use."""
    is_live_device = is_block(record.context) and (record.targets or record.unsaved)
    return replace(record, format=FORMAT if is_live_device else FIRST_FORMAT)


class RecordFile:
    """Threads may share it. Two files take turns, so that a full disk can still be written to."""

    def __init__(self, folder: Path, record: Record) -> None:
        self._file, self._spare = folder / NAME, folder / "volume.spare"
        self._lock = threading.Lock()
        self.record = record

    @classmethod
    def load(cls, folder: Path) -> "RecordFile":
        """Raises ValueError or OSError if it is damaged or missing."""
        record = msgspec.json.decode((folder / NAME).read_bytes(), type=Record)
        if record.format > FORMAT:
            raise NewerFormat(f"{shown(folder)} was written by a later version. Upgrade ridealong.")
        return cls(folder, record)

    def update(self, **changes: Any) -> None:
        with self._lock:
            record = in_needed_format(replace(self.record, **changes))
            if record == self.record and self._file.exists():
                return
            if record.fault:
                self.record = record  # this process must know, whatever the disk does
            self._write_spare(record)
            if self._file.exists():
                mounts.exchange(self._spare, self._file)
            else:
                self._spare.replace(self._file)
                self._write_spare(record)
            for path in (self._file.parent, self._file.parent.parent):
                folder = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)
            self.record = record

    def forget(self) -> None:
        """Call this once the folder is gone."""
        self.record = Record(self.record.id)

    def _write_spare(self, record: Record) -> None:
        with open(os.open(self._spare, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(msgspec.json.encode(record).ljust(_ROOM))
            file.truncate()
            os.fsync(file.fileno())
