"""Loop devices. One is known by its file's device and inode."""

import errno
import fcntl
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_GET_STATUS, _SET_CAPACITY, _CONFIGURE, _GET_FREE = 0x4C05, 0x4C07, 0x4C0A, 0x4C82
_DETACH, _DROP_CACHE = 0x4C01, 0x1261
_READ_ONLY, _AUTOCLEAR, _DIRECT_IO = 1, 4, 16
_STATUS = struct.Struct("=QQQ28xI176x")  # of the file, as BackingFile has them, and flags
_CONFIG = struct.Struct("=II52xI176x64x")  # descriptor, block size and flags
_WRITTEN, _DISCARDED = 6, 13  # columns of a device's stat
# The ratio is changed first and last, so it shows a change that was cut short.
_THROTTLED = ("max_ratio", "0"), ("strict_limit", "1")
_UNTHROTTLED = ("strict_limit", "0"), ("max_ratio", "100")
MAJOR = 7
_SECTOR = 512  # apps that use O_DIRECT may assume it


@dataclass(frozen=True)
class Loop:
    name: str
    number: int  # as st_dev gives it

    @property
    def path(self) -> str:
        return f"/dev/{self.name}"

    def keeps_counts(self) -> bool:
        return self._attribute("queue/iostats").strip() == b"1"

    def is_direct(self) -> bool:
        return self._attribute("loop/dio").strip() == b"1"

    def sectors(self) -> tuple[int, int]:
        """How many have been written or zeroed, and how many discarded."""
        columns = self._attribute("stat").split()
        return int(columns[_WRITTEN]), int(columns[_DISCARDED])

    def _attribute(self, name: str) -> bytes:
        with _opened(f"/sys/block/{self.name}/{name}", os.O_RDONLY) as fd:
            return os.read(fd, 4096)

    def follow_file(self) -> None:
        """Take on the file's new size."""
        with _opened(self.path, os.O_RDWR) as fd:
            fcntl.ioctl(fd, _SET_CAPACITY)

    def throttle(self, *, on: bool) -> None:
        """Have buffered writers wait for the write-back, if the kernel can (Linux 6.2)."""
        with suppress(OSError):
            self._attribute("bdi/strict_limit")  # without which the ratio is best left alone
            if on or self._attribute("bdi/max_ratio").strip() == b"0":
                for name, value in _THROTTLED if on else _UNTHROTTLED:
                    Path("/sys/block", self.name, "bdi", name).write_text(value)


@dataclass(frozen=True)
class BackingFile:
    device: int
    inode: int
    node_of: int  # the device that the file is a node of, if any
    read_only: bool


@dataclass(frozen=True)
class Opened:
    """A device that cannot go, or pass to another file, while `fd` is open."""

    loop: Loop
    file: BackingFile
    fd: int

    def drop_cache(self) -> None:
        fcntl.ioctl(self.fd, _DROP_CACHE)

    def detach(self) -> None:
        """It goes once nothing has it open."""
        self.loop.throttle(on=False)  # which would outlast it
        with suppress(OSError):  # as after a fence
            os.fsync(self.fd)
        fcntl.ioctl(self.fd, _DETACH)


@contextmanager
def _opened(path: str | Path, flags: int) -> Iterator[int]:
    fd = os.open(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def found(image: Path) -> Iterator[Loop | None]:
    """The image's device, if it has one. It cannot go, or pass to another file, meanwhile."""
    wanted, ending = image.stat(), f"/{image.parent.name}/{image.name}"
    with matching(ending, lambda f: (f.device, f.inode) == (wanted.st_dev, wanted.st_ino)) as same:
        yield same[0].loop if same else None


@contextmanager
def matching(ending: str, is_wanted: Callable[[BackingFile], bool]) -> Iterator[list[Opened]]:
    """The wanted devices, among those whose file's path ends so. No other is even opened."""
    with ExitStack() as kept:
        devices = []
        for name in (name for name in os.listdir("/sys/block") if name.startswith("loop")):
            with ExitStack() as stack:
                try:
                    path = Path("/sys/block", name, "loop/backing_file").read_bytes()
                except OSError as error:
                    if error.errno in (errno.ENOENT, errno.ENODEV):
                        continue
                    raise
                if not path.endswith(os.fsencode(f"{ending}\n")):
                    continue
                try:
                    fd = stack.enter_context(_opened(f"/dev/{name}", os.O_RDONLY))
                    status = fcntl.ioctl(fd, _GET_STATUS, bytes(_STATUS.size))
                except OSError as error:  # to take any other for "detached" would attach it twice
                    if error.errno == errno.ENXIO:
                        continue
                    raise
                device, inode, node_of, flags = _STATUS.unpack(status)
                if is_wanted(file := BackingFile(device, inode, node_of, bool(flags & _READ_ONLY))):
                    devices.append(Opened(Loop(name, os.fstat(fd).st_rdev), file, fd))
                    kept.push(stack.pop_all())
        yield devices


@contextmanager
def attached(
    image: Path, *, direct: bool = False, lasting: bool = False, read_only: bool = False
) -> Iterator[Loop]:
    """A new device. Unless it is `lasting`, it outlives this block only if it is mounted."""
    flags = _AUTOCLEAR * (not lasting) | _DIRECT_IO * direct | _READ_ONLY * read_only
    access = os.O_RDONLY if read_only else os.O_RDWR
    with _opened(image, access) as file, _opened("/dev/loop-control", os.O_RDWR) as control:
        while True:
            name = f"loop{fcntl.ioctl(control, _GET_FREE)}"
            with _opened(f"/dev/{name}", os.O_RDWR) as fd:
                try:
                    fcntl.ioctl(fd, _CONFIGURE, _CONFIG.pack(file, _SECTOR, flags))
                except OSError as error:
                    if error.errno == errno.EBUSY:
                        continue  # someone else took it first
                    raise
                yield Loop(name, os.fstat(fd).st_rdev)
                return
