"""The pool: the node's folder of images, and the room on its disk."""

import fcntl
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from backends.errors import DiskFull
from csi.node.image import Image
from snapshots.progress import size
from volumes.errors import StateBusy, shown

_VOLUMES = "volumes"
_LOCK_WAIT_S = 10.0
_EARLY = 0.05  # of the disk: caches go, and a warning comes, this far before the limit
_SPARE = _EARLY + 0.01  # a standby is begun only this far before it, so that it does not go at once


class PoolFull(DiskFull):
    pass


def folder_of(pool: Path, volume_id: str) -> Path:
    return pool / _VOLUMES / volume_id.replace("/", "~")  # which no id holds


class Pool:
    """`keep_free` is the share of the disk that no restore may use."""

    def __init__(self, path: Path, keep_free: float) -> None:
        self.path = path
        self._keep_free = keep_free
        self._volumes, self._aside, self._trash = (path / n for n in (_VOLUMES, "aside", "trash"))
        self._lock = threading.Lock()
        self._promised: dict[Image, int] = {}  # the size to which each running restore will grow
        # Frees the bytes that its argument says are lacking, if it can free them all.
        self.free_up: Callable[[Callable[[], int]], None] = lambda lacking: None
        self.evict_caches = self.free_up  # the same, but it spares standbys
        path.mkdir(parents=True, exist_ok=True)
        for folder in (self._volumes, self._aside, self._trash):
            folder.mkdir(mode=0o700, exist_ok=True)
        self._take_lock()

    def _take_lock(self) -> None:
        fd = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        for _ in range(round(_LOCK_WAIT_S / 0.05)):
            try:
                return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
        raise StateBusy(f"Another plugin is using the pool {shown(self.path)}. Stop it first.")

    def folder(self, volume_id: str) -> Path:
        return folder_of(self.path, volume_id)

    def folders(self) -> list[Path]:
        return sorted(folder for folder in self._volumes.iterdir() if folder.is_dir())

    @property
    def set_aside_count(self) -> int:
        return len(os.listdir(self._aside))

    def set_aside(self, folder: Path) -> Path:
        return folder.rename(self._aside / f"{folder.name}~{time.time_ns()}")

    def discard(self, folder: Path) -> None:
        """Only for a folder whose image is not attached. The rename makes it all or nothing."""
        shutil.rmtree(folder.rename(self._trash / str(time.time_ns())), ignore_errors=True)

    def empty_trash(self) -> None:
        for folder in self._trash.iterdir():
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def free(self) -> int:
        disk = os.statvfs(self.path)
        return disk.f_bavail * disk.f_frsize

    @property
    def _disk_size(self) -> int:
        disk = os.statvfs(self.path)
        return disk.f_blocks * disk.f_frsize

    @property
    def room(self) -> int:
        owed = sum(map(self._owed, list(self._promised)))
        return self.free - int(self._keep_free * self._disk_size) - owed

    @property
    def spare_room(self) -> int:
        return self.room - int(_SPARE * self._disk_size)

    def _owed(self, image: Image) -> int:
        return max(0, self._promised.get(image, 0) - image.allocated)

    def taken_by(self, image: Image) -> int:
        return image.allocated + self._owed(image)

    @property
    def lacking(self) -> int:
        """How many bytes must be freed for the pool not to be low."""
        return int(_EARLY * self._disk_size) - self.room

    @property
    def is_low(self) -> bool:
        return self.lacking > 0

    @contextmanager
    def promising(self, image: Image, wanted: int, *, spare: bool = False) -> Iterator[None]:
        """Hold room for `image` to grow to `wanted` bytes. Other images are evicted to make it.

        A `spare` copy evicts only caches, and must leave the pool far from low.
        """

        def room() -> int:
            return self.spare_room if spare else self.room

        if (more := wanted - image.allocated) > 0:
            (self.evict_caches if spare else self.free_up)(lambda: more - room())
        with self._lock:
            if more > 0 and (found := room()) < more:
                kept_free = self._keep_free + _SPARE * spare
                raise PoolFull(
                    f"The volume needs {size(more)} on this node, and its pool has room for "
                    f"{size(max(0, found))}, beside the {kept_free:.0%} of the disk that is "
                    f"kept free. Free some space{'' if spare else ', or move the pod'}."
                )
            self._promised[image] = wanted
        try:
            yield
        finally:
            del self._promised[image]
