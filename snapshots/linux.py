"""The few Linux calls that the standard library lacks."""

import ctypes
import os
import re
import signal
import struct
from contextlib import suppress
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl  # resolved now: a forked child must not run the dynamic loader

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36
_AT_FDCWD, _STATX_BTIME, _STATX_BTIME_OFFSET = -100, 0x800, 80
_M_ARENA_MAX = -8
CAP_CHOWN, CAP_SYS_ADMIN, CAP_SETFCAP = 0, 21, 31


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def has_capability(bit: int) -> bool:
    status = Path("/proc/self/status").read_text()
    return bool(int(status.split("CapEff:")[1].split()[0], 16) >> bit & 1)


def memory_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """A container's, in bytes, under either version of cgroups."""
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limit = int((cgroup / file).read_text())
            return limit if limit < 1 << 60 else None
    return None


def mount_points() -> set[bytes]:
    """os.path.ismount misses a bind mount from the same file system."""
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escape = re.compile(rb"\\([0-7]{3})")
    return {escape.sub(lambda m: bytes([int(m[1], 8)]), line.split(b" ")[4]) for line in lines}


def birth_time_ns(path: str) -> int | None:
    buffer = ctypes.create_string_buffer(256)
    statx = getattr(_libc, "statx", None)
    if not statx or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, buffer) != 0:
        return None
    if not struct.unpack_from("I", buffer)[0] & _STATX_BTIME:
        return None
    seconds, nanoseconds = struct.unpack_from("qI", buffer, _STATX_BTIME_OFFSET)
    return int(seconds * 10**9 + nanoseconds)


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
        if _libc.syncfs(fd) != 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code), path)
    finally:
        os.close(fd)


def keep_heap_small() -> None:
    """glibc gives each thread a heap of its own, and each keeps what it once held."""
    getattr(_libc, "mallopt", lambda *_: 0)(_M_ARENA_MAX, 2)


def return_free_memory() -> None:
    getattr(_libc, "malloc_trim", lambda _: 0)(0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def hide_from_neighbours() -> None:
    """In a shared process namespace, the app's user could otherwise read our password in /proc."""
    _prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
