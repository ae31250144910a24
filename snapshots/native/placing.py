"""Making one entry on the disk. Nothing here follows a link, or writes into what was there."""

import errno
import os
import stat
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from snapshots.native import records
from snapshots.native.records import Record

T = TypeVar("T")

_BLOCK = 4096
_RUN_BYTES = 1 << 20
_ZEROS = bytes(_BLOCK)
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_US = os.geteuid(), os.getegid()
_FOR_ANY_USER = (b"user.", b"system.posix_acl_")


def anew(path: bytes, make: Callable[[], T]) -> T:
    """What is in the way was excluded, so it was no part of the volume."""
    try:
        return make()
    except FileExistsError:
        os.unlink(path)
        return make()


def make_folder(path: bytes) -> None:
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        if not stat.S_ISDIR(os.lstat(path).st_mode):  # a folder that is there may be a mount
            os.unlink(path)
            os.mkdir(path, 0o700)


def open_new(path: bytes, mode: int = 0o600) -> int:
    try:
        return os.open(path, _NEW_FILE, mode)
    except FileExistsError:
        return anew(path, partial(os.open, path, _NEW_FILE, mode))


def write_sparsely(path: bytes, fd: int, data: bytes, offset: int) -> bool:
    """Blocks of zeros are left as holes. True if there may be any."""
    runs, first = [(0, len(data))], -offset % _BLOCK
    if sparse := data[0] == 0 or 0 in data[first::_BLOCK]:
        runs = []
        for block in range(first - _BLOCK if first else 0, len(data), _BLOCK):
            start, end = max(block, 0), min(block + _BLOCK, len(data))
            if data[start] or not data.startswith(_ZEROS[: end - start], start):
                runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, end))
    try:
        for start, end in runs:
            while start < end:
                start += os.pwrite(fd, memoryview(data)[start:end], offset + start)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    return sparse


class Appender:
    """Joins chunks that follow each other in a file, since few large writes cost less."""

    def __init__(self) -> None:
        self._path = b""
        self._start = self._end = 0
        self._chunks: list[bytes] = []

    def write(self, path: bytes, offset: int, chunk: bytes) -> None:
        if (path, offset) != (self._path, self._end) or self._end - self._start >= _RUN_BYTES:
            self.flush()
            self._path, self._start = path, offset
        self._chunks.append(chunk)
        self._end = offset + len(chunk)

    def flush(self) -> None:
        if data := b"".join(self._chunks):
            fd = os.open(self._path, os.O_WRONLY | os.O_NOFOLLOW)
            try:
                write_sparsely(self._path, fd, data, self._start)
            finally:
                os.close(fd)
        self._chunks = []


def create_file(path: bytes, record: Record, content: bytes) -> tuple[bytes, bool]:
    """Most files come out right as they are made, which halves the calls."""
    mode, uid, gid, _, _, _, mtime_s, mtime_ns, _, extras = records.START.unpack_from(record)
    plain = not (extras or mode & 0o7000) and (uid, gid) == _US
    fd = open_new(path, mode & 0o777 if plain else 0o600)
    try:
        written = os.write(fd, content) if len(content) < _BLOCK else 0
        if written < len(content) and write_sparsely(path, fd, content, 0):
            os.ftruncate(fd, len(content))
        if plain:
            mtime = mtime_s * 1_000_000_000 + mtime_ns
            os.utime(fd, ns=(mtime, mtime))
            if (found := os.fstat(fd))[0] == mode and found[4:6] == _US:
                return records.signature(found), True
        return dress(path, record, fd)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)


def dress(
    path: bytes, record: Record, fd: int | None = None, *, ours: bool = True
) -> tuple[bytes, bool]:
    """Give it its owner, attributes, mode and time. Returns its signature, and whether the owner
    is right. A volume's top is not `ours`: it may be a mount that this user cannot change.
    """
    mode, uid, gid, _, _, _, mtime_s, mtime_ns, _ = records.SIGNATURE.unpack_from(record)
    what, is_link = path if fd is None else fd, stat.S_ISLNK(mode)
    follow, mtime = not is_link, mtime_s * 10**9 + mtime_ns
    try:
        found = os.stat(what, follow_symlinks=follow)
        # First, since it clears setuid bits and capabilities.
        owned = (found[4] == uid and found[5] == gid) or _chown(what, uid, gid, follow)
        for name, value in records.extras(record).xattrs:
            _set_xattr(what, name, value, follow, strict=ours)
        try:
            if not is_link:
                os.chmod(what, mode & 0o7777)
            os.utime(what, ns=(mtime, mtime), follow_symlinks=follow)
        except PermissionError:
            if ours:
                raise
        return records.signature(os.stat(what, follow_symlinks=follow)), owned
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _chown(what: bytes | int, uid: int, gid: int, follow: bool) -> bool:
    for attempt in ((uid, gid), (-1, gid)):
        try:
            os.chown(what, *attempt, follow_symlinks=follow)
            return attempt[0] == uid
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EINVAL):
                raise
    return False


def _set_xattr(what: bytes | int, name: bytes, value: bytes, follow: bool, *, strict: bool) -> None:
    if name != b"security.selinux":  # labels are the pod's
        try:
            os.setxattr(what, name, value, follow_symlinks=follow)
        except OSError as error:
            refused = error.errno in (errno.EPERM, errno.EACCES, errno.ENOTSUP)
            if not refused or (strict and name.startswith(_FOR_ANY_USER)):
                raise
