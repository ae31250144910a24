"""A named folder, and how to tell that it is still the same one."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from snapshots import linux
from snapshots.disk.excludes import LOST_AND_FOUND, Excludes


@dataclass(frozen=True)
class Volume:
    name: str
    path: str

    @property
    def real(self) -> str:
        """restic would save a symlink to the volume as a symlink."""
        return os.path.realpath(self.path)

    def identity(self) -> str | None:
        """None if there is no such folder."""
        try:
            found = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not stat.S_ISDIR(found.st_mode):
            return None
        # Inode numbers are reused at once, and device numbers change at a reboot.
        born = linux.birth_time_ns(self.path)
        return f"{found.st_ino}@{born}" if born else f"{found.st_ino}:{found.st_dev}"

    def is_empty(self, excludes: Excludes) -> bool:
        """True if it holds nothing that a snapshot would."""
        with os.scandir(os.fsencode(self.path)) as children:
            return all(
                excludes.matches(child.name, child.is_dir(follow_symlinks=False))
                or stat.S_ISSOCK(child.stat(follow_symlinks=False).st_mode)
                for child in children
            )

    def wipe(self, excludes: Excludes) -> None:
        """Remove all but lost+found and excluded mounts, which are not this volume's data."""
        top = os.fsencode(self.real)
        mounts = linux.mount_points()
        folders, pending = [], [top]
        while pending:
            folder = pending.pop()
            folders.append(folder)
            for path, is_dir in _children(folder):
                relative = path[len(top) + 1 :]
                if (relative == LOST_AND_FOUND and is_dir) or (
                    path in mounts and excludes.covers(relative, is_dir)
                ):
                    continue
                if is_dir:
                    pending.append(path)
                else:
                    os.unlink(path)
        for folder in reversed(folders[1:]):
            if folder not in mounts and not os.listdir(folder):
                os.rmdir(folder)


def _children(folder: bytes) -> Iterator[tuple[bytes, bool]]:
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK, effective_ids=True):
        os.chmod(folder, stat.S_IMODE(os.lstat(folder).st_mode) | stat.S_IRWXU)
    with os.scandir(folder) as children:
        return iter([(child.path, child.is_dir(follow_symlinks=False)) for child in children])
