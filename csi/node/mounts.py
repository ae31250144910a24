"""The kernel's mount calls."""

import ctypes
import errno
import os
import struct
from collections.abc import Set
from pathlib import Path

from volumes.host import linux

_libc = ctypes.CDLL(None, use_errno=True)

_NOSUID, _NODEV, _NOEXEC, _NOSYMFOLLOW, _NOATIME, _PRIVATE = 2, 4, 8, 256, 1024, 1 << 18
_ST_NOSYMFOLLOW = 0x2000
_LAZY, _DO_NOT_FOLLOW = 2, 8
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # the same on every architecture
_FSOPEN, _FSCONFIG, _FSMOUNT, _CREATE, _CLOSE_ON_EXEC = 430, 431, 432, 6, 1
_HERE, _CLONE, _EMPTY_PATH, _FROM_EMPTY_PATH = -100, 1, 0x1000, 4
_ATTRIBUTES = {"ro": 1, "nosuid": 2, "nodev": 4, "noexec": 8, "noatime": 0x10, "nodiratime": 0x80}
_ANY_ATIME, _ATTRIBUTE_NOSYMFOLLOW = 0x70, 0x200000
_EXCHANGE = 2


def _checked(result: int, path: Path) -> int:
    if result < 0:
        code = ctypes.get_errno()
        cause = "the volume type needs Linux 5.12" if code == errno.ENOSYS else os.strerror(code)
        raise OSError(code, cause, path)
    return result


def mount_privately(device: str, point: Path, options: str) -> None:
    """The plugin's own mount of a stranger's files: it follows no link and opens no device."""
    flags = ctypes.c_ulong(_NOSUID | _NODEV | _NOEXEC | _NOSYMFOLLOW | _NOATIME)
    _checked(_libc.mount(device.encode(), bytes(point), b"ext4", flags, options.encode()), point)
    try:
        _checked(_libc.mount(None, bytes(point), None, ctypes.c_ulong(_PRIVATE), None), point)
        if not os.statvfs(point).f_flag & _ST_NOSYMFOLLOW:
            raise OSError(errno.ENOSYS, "the volume type needs Linux 5.12", point)
    except OSError:
        unmount(point)
        raise


def mount_unattached(kind: str) -> int:
    """A descriptor of a new mount that no namespace shows, and that goes when it is closed."""
    context = _checked(_libc.syscall(_FSOPEN, kind.encode(), _CLOSE_ON_EXEC), Path(kind))
    try:
        _checked(_libc.syscall(_FSCONFIG, context, _CREATE, None, None, 0), Path(kind))
        return _checked(_libc.syscall(_FSMOUNT, context, _CLOSE_ON_EXEC, 0), Path(kind))
    finally:
        os.close(context)


def bind(source: Path, target: Path, options: Set[str]) -> None:
    """Set the options first. A later remount would not reach the kubelet's namespace."""
    tree = _checked(_libc.syscall(_OPEN_TREE, _HERE, bytes(source), _CLONE | os.O_CLOEXEC), source)
    try:
        wanted = sum(_ATTRIBUTES.get(option, 0) for option in options)
        private_only = _ATTRIBUTES["nosuid"] | _ATTRIBUTES["noexec"] | _ATTRIBUTE_NOSYMFOLLOW
        attributes = struct.pack("QQQQ", wanted, private_only & ~wanted | _ANY_ATIME, 0, 0)
        size = ctypes.c_size_t(len(attributes))
        _checked(_libc.syscall(_MOUNT_SETATTR, tree, b"", _EMPTY_PATH, attributes, size), target)
        moved = _libc.syscall(_MOVE_MOUNT, tree, b"", _HERE, bytes(target), _FROM_EMPTY_PATH)
        _checked(moved, target)
    finally:
        os.close(tree)


def unmount(point: Path, *, lazily: bool = False) -> None:
    """Does nothing if nothing is mounted there."""
    while (result := _libc.umount2(bytes(point), _DO_NOT_FOLLOW | _LAZY * lazily)) == 0:
        pass
    if ctypes.get_errno() not in (errno.EINVAL, errno.ENOENT):
        _checked(result, point)


def device_at(point: Path) -> int | None:
    """The device that is mounted just there. This works on a file system that was shut down."""
    path = bytes(point.parent.resolve() / point.name)
    return next((m.device for m in reversed(linux.mounts()) if m.point == path), None)


def exchange(one: Path, other: Path) -> None:
    _checked(_libc.renameat2(_HERE, bytes(one), _HERE, bytes(other), _EXCHANGE), one)
