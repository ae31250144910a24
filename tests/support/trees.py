"""Folders with everything that a copy can get wrong, and a way to compare two."""

import hashlib
import os
import random
import stat

ODD_NAMES = [
    b"not-utf8-\xff\xfe",
    b"new\nline",
    b"quote\"and'quote",
    b"glob*?[a-z]",
    b"back\\slash",
    b"$HOME ",
    b"-dash",
    "naïve ☃".encode(),
]
HOLE = 32 << 20


def fill_awkwardly(top):
    (top / "empty").mkdir()
    (top / "a/b").mkdir(parents=True)
    (top / "a/b/random").write_bytes(random.Random(1).randbytes(3 << 20))
    (top / "zero").touch()
    for name in ODD_NAMES:
        (top / os.fsdecode(name)).mkdir()
        (top / os.fsdecode(name) / os.fsdecode(name)).write_bytes(name)
    (top / "link").symlink_to("a/b/random")
    (top / "dangling").symlink_to(os.fsdecode(b"/nowhere/\xff"))
    (top / "hard1").write_text("shared")
    os.link(top / "hard1", top / "a/hard2")
    os.mkfifo(top / "fifo", 0o640)
    with (top / "sparse").open("wb") as file:
        file.write(b"start")
        file.seek(HOLE)
        file.write(b"end")
    (top / "locked").mkdir()
    (top / "locked/read-only").write_text("r")
    (top / "tool").write_text("#!/bin/sh\n")
    for path in (top, top / "a", top / "locked/read-only"):
        os.setxattr(path, "user.note", b"\x00\xffvalue")
    if os.geteuid() == 0:
        for path in (top, top / "a", top / "tool", top / "link"):
            os.lchown(path, 1234, 5678)
    for name, mode in {
        "tool": 0o4751,
        "locked/read-only": 0o400,
        "locked": 0o555,
        "": 0o2750,
    }.items():
        (top / name).chmod(mode)
    for name in ("a/b/random", "link", "empty", ""):
        os.utime(top / name, ns=(0, 1_234_567_890_123_456_789), follow_symlinks=False)


def describe(top):
    """Everything that "exact" means, by relative path."""
    top = os.fsencode(top)
    paths = [top]
    for folder, folders, files in os.walk(top):
        paths += [os.path.join(folder, name) for name in folders + files]
    found, first_name = {}, {}
    for path in sorted(paths):
        info, relative = os.lstat(path), path[len(top) :]
        entry = {"mode": info.st_mode, "owner": (info.st_uid, info.st_gid), "at": info.st_mtime_ns}
        if stat.S_ISLNK(info.st_mode):
            entry["target"] = os.readlink(path)
        else:
            names = [name for name in os.listxattr(path) if name.startswith("user.")]
            entry["xattrs"] = {name: os.getxattr(path, name) for name in names}
        if stat.S_ISREG(info.st_mode):
            with open(path, "rb") as file:
                entry["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
            entry["same_file_as"] = first_name.setdefault(info.st_ino, relative)
            entry["sparse"] = info.st_blocks * 512 < info.st_size / 4
        found[relative] = entry
    return found


def write(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def texts(top):
    return {str(p.relative_to(top)): p.read_text() for p in top.rglob("*") if p.is_file()}
