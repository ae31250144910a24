"""For files whose stat cannot be trusted: writes through mmap may move no timestamp."""

import os
import re
import stat
from collections.abc import Mapping

import xxhash

from snapshots.disk.scan import Entry, Key
from snapshots.errors import unreadable

_SHARED_WRITABLE = re.compile(rb" .w.s [0-9a-f]+ \S+ (\d+) +(/.*)")


def mappings() -> set[tuple[int, bytes]]:
    """The inode and name of each file that a process which we may inspect has mapped to write."""
    mapped = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/maps", "rb") as maps:
                text = maps.read()
            found = _SHARED_WRITABLE.findall(text) if b"w-s " in text or b"wxs " in text else []
        except OSError:
            continue
        # Not by path or device: another container may mount the volume elsewhere.
        mapped |= {(int(inode), os.path.basename(path)) for inode, path in found}
    return mapped


def mapped_files(entries: Mapping[Key, Entry]) -> set[Key]:
    mapped = mappings()
    inodes = {inode for inode, _ in mapped}
    return {
        key
        for key, entry in (entries.items() if inodes else ())
        if entry.inode in inodes and (entry.inode, os.path.basename(key)) in mapped
    }


def digest(path: bytes) -> bytes:
    """Empty if it is no longer a file."""
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return b""
        hasher = xxhash.xxh3_128()
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            while block := file.read(1 << 20):
                hasher.update(block)
        return hasher.digest()
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise unreadable(path, error.strerror) from None
