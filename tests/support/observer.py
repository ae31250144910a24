"""Pickles all about a folder: observer.py FOLDER FILE. It runs inside a test's namespaces."""

import os
import pickle
import stat
import sys
from pathlib import Path


def observe(top):
    found, pending = {}, [top]
    for path in pending:
        info, content, target = os.lstat(path), b"", b""
        if stat.S_ISDIR(info.st_mode):
            pending += [os.path.join(path, name) for name in os.listdir(path)]
        elif stat.S_ISREG(info.st_mode):
            content = Path(os.fsdecode(path)).read_bytes()
        elif stat.S_ISLNK(info.st_mode):
            target = os.readlink(path)
        names = set(map(os.fsencode, os.listxattr(path, follow_symlinks=False)))
        xattrs = {
            name: os.getxattr(path, name, follow_symlinks=False)
            for name in names - {b"security.selinux"}
        }
        found[path[len(top) + 1 :]] = info, content, target, xattrs
    return found


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(observe(os.fsencode(sys.argv[1]))))
