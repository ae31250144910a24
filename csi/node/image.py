"""A volume's image: a sparse file that holds ext4, and the plugin's private mount of it."""

import errno
import os
import struct
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from backends.errors import RidealongError
from cluster.claims.names import VOLUME
from csi.node import loop, mounts
from csi.node.loop import Loop
from volumes.errors import FileError, VolumeIoError, shown

# Without data_err=abort, ext4 goes on after a failed write, and the app may never learn of it.
_OPTIONS = "errors=remount-ro,data_err=abort,noinit_itable"
BLOCK = 4096
_LAZILY = "-Enodiscard,lazy_itable_init=1,lazy_journal_init=1"
_MKFS = ("-q", "-F", "-m0", f"-b{BLOCK}", "-I256", _LAZILY)
_FOR_ONE_FILE = ("-N64", "-Jsize=16")
_SUPERBLOCK = struct.Struct("<1024x58xH36xI")  # the state, and the incompatible features
_HAS_ERRORS, _NEEDS_RECOVERY = 2, 4
_BAD_IMAGE = (errno.EINVAL, errno.EUCLEAN, errno.EBADMSG, errno.EIO)
DETACH_S = 5.0


class Unmountable(VolumeIoError):
    pass


class Image:
    def __init__(self, folder: Path) -> None:
        self.file = folder / "image"
        self.point = folder / "mount"
        self.data = self.point / VOLUME  # a subfolder, so that the pod meets no lost+found

    @property
    def allocated(self) -> int:
        try:
            return self.file.stat().st_blocks * 512
        except FileNotFoundError:
            return 0

    @property
    def is_attached(self) -> bool:
        if not self.file.exists():
            return False
        with loop.found(self.file) as device:
            return device is not None

    @property
    def crashed(self) -> bool:
        """Whether it was last detached with no clean unmount, or has had errors."""
        if not self.file.exists() or self.is_attached:
            return False
        with self.file.open("rb") as file:
            start = file.read(_SUPERBLOCK.size).ljust(_SUPERBLOCK.size, b"\xff")
        state, features = _SUPERBLOCK.unpack(start)
        return bool(state & _HAS_ERRORS or features & _NEEDS_RECOVERY)

    def create(self, size: int, *, for_one_file: bool = False) -> None:
        draft, options = self.file.with_suffix(".new"), _MKFS + _FOR_ONE_FILE * for_one_file
        try:
            with draft.open("wb") as file:
                file.truncate(size)
                if (done := _run("mkfs.ext4", *options, draft)).returncode:
                    raise FileError(f"Cannot make {shown(self.file)}: {_said(done)}.")
                os.fsync(file.fileno())
            draft.replace(self.file)
        finally:
            draft.unlink(missing_ok=True)

    def extend(self, size: int) -> None:
        with self.file.open("r+b") as file:
            if size > self.file.stat().st_size:
                file.truncate(size)
            os.fsync(file.fileno())  # before the file system says that it has the blocks

    def grow(self, size: int) -> None:
        """Only while it is detached. If this fails or is interrupted, the image is unsound."""
        self._check(whole=True)
        self.extend(size)
        if (done := _run("resize2fs", self.file, f"{size >> 10}K")).returncode:
            raise self._unmountable(_said(done))

    def reserve(self) -> None:
        with self.file.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, self.file.stat().st_size)

    def mount(self, *, local_sync: bool) -> Loop:
        """If a pod still has the file system, this is one more mount of the same."""
        mounts.unmount(self.point, lazily=True)  # a plugin that was killed may have left it
        self.point.mkdir(mode=0o700, exist_ok=True)
        if self.crashed:
            self._check(whole=not local_sync)
        with ExitStack() as stack:
            device = stack.enter_context(loop.found(self.file))
            is_new = device is None
            device = device or stack.enter_context(loop.attached(self.file, direct=local_sync))
            try:
                options = _OPTIONS + ("" if local_sync else ",nobarrier")
                mounts.mount_privately(device.path, self.point, options)
            except OSError as error:
                if is_new and error.errno in _BAD_IMAGE:
                    raise self._unmountable(error.strerror) from None
                raise
        return device

    def unmount(self) -> None:
        # Lazily, since a helper that is just being killed may still have a file open.
        mounts.unmount(self.point, lazily=True)

    def await_detached(self) -> None:
        deadline = time.monotonic() + DETACH_S
        while self.is_attached:
            if time.monotonic() > deadline:
                raise FileError(
                    f"{shown(self.file)} is still mounted somewhere on this node, so its unsaved "
                    "work cannot be read yet. Stop whatever holds that mount."
                )
            time.sleep(0.02)

    def _check(self, *, whole: bool) -> None:
        """Without barriers, the journal does not prove that the rest is sound."""
        if (done := _run("e2fsck", "-p", *["-f"] * whole, self.file)).returncode not in range(4):
            raise self._unmountable(_said(done))

    def _unmountable(self, cause: object) -> Unmountable:
        return Unmountable(f"{shown(self.file)} cannot be mounted ({cause}).")


def _run(program: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [program, *arguments],
            env={"PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except FileNotFoundError:
        raise RidealongError(f"{program} is missing. Install e2fsprogs.") from None


def _said(done: subprocess.CompletedProcess[str]) -> str:
    return " ".join(done.stdout.split())[-300:].rstrip(".")
