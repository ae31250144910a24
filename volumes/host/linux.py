"""The few Linux calls that the standard library lacks."""

import ctypes
import os
import re
import signal
import stat
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_libc_statx = getattr(_libc, "statx", None)

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36
_AT_FDCWD, _STATX_BTIME, _STATX_BTIME_OFFSET = -100, 0x800, 80
_AT_STATX_DONT_SYNC, _STATX_INO = 0x4000, 0x100
_STATX_IDENTITY = struct.Struct("=16xI8xH2xQ96xII")
_ESCAPE = re.compile(rb"\\([0-7]{3})")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE
CAP_CHOWN = 0


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def has_capability(bit: int) -> bool:
    status = Path("/proc/self/status").read_text()
    return bool(int(status.split("CapEff:")[1].split()[0], 16) >> bit & 1)


def memory_limit(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int | None:
    """The lowest memory limit, in bytes, of this process's cgroup and those above it."""
    files = [cgroups / "memory.max", cgroups / "memory/memory.limit_in_bytes"]
    with suppress(OSError):
        for row in membership.read_text().splitlines():
            _, controllers, path = row.split(":", 2)
            if controllers in ("", "memory"):  # version 2, or version 1
                top, own = files[bool(controllers)], Path(path.lstrip("/"))
                files += [top.parent / group / top.name for group in (own, *own.parents)]
    limits = []
    for file in files:
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min((limit for limit in limits if limit < 1 << 60), default=None)


class Mount(NamedTuple):
    point: bytes
    device: int
    kind: str
    root: bytes  # the mounted folder, within its file system
    writable: bool


def mounts() -> list[Mount]:
    return parse_mounts(Path("/proc/self/mountinfo").read_bytes())


def parse_mounts(mountinfo: bytes) -> list[Mount]:
    found = []
    for line in mountinfo.splitlines():
        fields = line.split(b" ")
        root, point = (_ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), f) for f in fields[3:5])
        device = os.makedev(*map(int, fields[2].split(b":")))
        kind = os.fsdecode(fields[fields.index(b"-", 6) + 1])
        found.append(Mount(point, device, kind, root, fields[5].startswith(b"rw")))
    return found


def is_within(path: bytes, folder: bytes) -> bool:
    return (path + b"/").startswith(folder.rstrip(b"/") + b"/")


def mount_of(path: bytes, table: list[Mount]) -> Mount | None:
    """Return the mount that holds a resolved path. A chroot may show none."""
    above = [mount for mount in reversed(table) if is_within(path, mount.point)]
    return max(above, key=lambda mount: len(mount.point), default=None)


def mount_points() -> set[bytes]:
    """os.path.ismount misses a bind mount from the same file system."""
    return {mount.point for mount in mounts()}


def _statx(folder: int, path: bytes, flags: int, wanted: int) -> bytes | None:
    buffer = ctypes.create_string_buffer(256)
    if not _libc_statx or _libc_statx(folder, path, flags, wanted, buffer) != 0:
        return None
    return buffer.raw if struct.unpack_from("I", buffer)[0] & wanted == wanted else None


def birth_time_ns(path: str) -> int | None:
    if not (found := _statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME)):
        return None
    seconds, nanoseconds = struct.unpack_from("qI", found, _STATX_BTIME_OFFSET)
    return int(seconds * 10**9 + nanoseconds)


def linked_file(name: bytes, folder: int) -> tuple[int, int] | None:
    """The device and inode of a plain file that has a name somewhere.

    Unlike stat, this asks no server, so another process's dead NFS mount cannot hang it.
    """
    if not (found := _statx(folder, name, _AT_STATX_DONT_SYNC, _STATX_INO)):
        return None
    links, mode, inode, major, minor = _STATX_IDENTITY.unpack_from(found)
    return (os.makedev(major, minor), inode) if links and stat.S_ISREG(mode) else None


def syncfs(path: str) -> None:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:
        # Any folder on the same file system will do.
        real = os.path.realpath(path)
        above = os.path.dirname(real)
        if above != real and os.stat(above).st_dev == os.stat(real).st_dev:
            return syncfs(above)
        return os.sync()
    try:
        sync_filesystem(fd, path)
    finally:
        os.close(fd)


def sync_filesystem(fd: int, path: str | None = None) -> None:
    if _libc.syncfs(fd) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), path)


def write_back(fd: int) -> None:
    """Write a file's dirty pages and wait for them. Unlike fsync, this flushes no disk's cache."""
    wait_write_wait, whole = 7, ctypes.c_int64(0)
    if _libc.sync_file_range(fd, whole, whole, wait_write_wait) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def punch_hole(fd: int, offset: int, length: int) -> bool:
    """Make a range of a file a hole. False if the file system cannot."""
    return not _libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(length))


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def keep_heap_small() -> None:
    """glibc gives each thread a heap of its own, and each keeps what it once held."""
    getattr(_libc, "mallopt", lambda *_: 0)(_M_ARENA_MAX, 2)


def reuse_large_blocks() -> None:
    """glibc would give a megabyte back to the kernel after each job, and fault it in again."""
    for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        getattr(_libc, "mallopt", lambda *_: 0)(setting, 8 << 20)


def return_free_memory() -> None:
    getattr(_libc, "malloc_trim", lambda _: 0)(0)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def hide_from_neighbours() -> None:
    """In a shared process namespace, the app's user could otherwise read our password in /proc."""
    _libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def adopt_orphans() -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
