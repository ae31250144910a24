"""From an entry on the disk to its record."""

import errno
import os
import stat
import time
from contextlib import suppress

from snapshots.errors import unreadable
from snapshots.native import records
from snapshots.native.chunker import USUAL, Chunker
from snapshots.native.records import SIGNATURE, Extras, Record

GONE = (FileNotFoundError, NotADirectoryError)
_TICK_NS = 20_000_000  # timestamps move by the kernel's tick, or on some disks by seconds
_COARSE_TICK_NS = 2_000_000_000
_FOR_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def _xattrs(what: bytes | int) -> tuple[tuple[bytes, bytes], ...]:
    follow, found = isinstance(what, int), []
    try:
        for name in sorted(os.listxattr(what, follow_symlinks=follow)):
            found.append((os.fsencode(name), os.getxattr(what, name, follow_symlinks=follow)))
    except OSError as error:
        # One that has just gone raises an event, and so another look.
        if error.errno not in (errno.ENOTSUP, errno.ENODATA, errno.ENOENT, errno.ENOTDIR):
            raise
    return tuple(found)


def describe(path: bytes, found: os.stat_result) -> bytes:
    """For what has no content."""
    try:
        target = os.readlink(path) if stat.S_ISLNK(found.st_mode) else b""
        return records.begin(records.signature(found), Extras(target, _xattrs(path), found.st_rdev))
    except OSError as error:
        if isinstance(error, GONE) or error.errno == errno.EINVAL:
            raise FileNotFoundError from None
        raise unreadable(path, error.strerror) from None


def read_file(path: bytes, chunker: Chunker, donor: Record | None) -> tuple[Record, bool] | None:
    """None if it is no longer a file. The flag says that a write could follow and leave its stat
    as it is, by falling in the same tick.
    """
    try:
        fd = os.open(path, _FOR_READING)
    except OSError as error:
        if isinstance(error, GONE) or error.errno in (errno.ELOOP, errno.ENXIO):
            return None
        raise unreadable(path, error.strerror) from None
    try:
        now_ns = time.time_ns()  # the clock that stamps files, so not one that is passed in
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode):
            return None
        if found.st_blocks * 512 > records.MOST_CHUNKS * USUAL:
            raise unreadable(path, "it is larger than the 1.5 TB that one file may be")
        if donor:
            with suppress(OSError):
                os.lseek(fd, 0, os.SEEK_DATA)  # takes the inode's lock, so a write under way ends
        xattrs = _xattrs(fd)
        start = records.begin(
            records.signature(found), Extras(xattrs=xattrs) if xattrs else records.NONE
        )
        record = bytearray(start)
        old = memoryview(donor)[records.chunks_at(donor) :] if donor else b""
        size = chunker.read(fd, found.st_size, old, record)
    except OSError as error:
        raise unreadable(path, error.strerror) from None
    finally:
        os.close(fd)
    if size != found.st_size:  # cut short meanwhile, so its stat differs and it is read again
        SIGNATURE.pack_into(record, 0, *records.stat_of(record)._replace(size=size))
    tick_ns = _TICK_NS if found.st_ctime_ns % 10**9 else _COARSE_TICK_NS
    return record, now_ns - found.st_ctime_ns < tick_ns
