"""Converting records to the nodes of restic's trees, and back."""

import hashlib
import re
import stat
import struct
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import msgspec
from msgspec import Struct

from snapshots.history import records
from snapshots.history.file_list import Folder, is_name
from snapshots.history.records import CHUNK, NO_FAST_HASH, SIGNATURE, Extras, Stat

# Each kind, with its bits in Go's FileMode.
_KINDS = {
    stat.S_IFREG: ("file", 0),
    stat.S_IFDIR: ("dir", 1 << 31),
    stat.S_IFLNK: ("symlink", 1 << 27),
    stat.S_IFIFO: ("fifo", 1 << 25),
    stat.S_IFBLK: ("dev", 1 << 26),
    stat.S_IFCHR: ("chardev", 1 << 26 | 1 << 21),
}
_FORMATS = {name: form for form, (name, _) in _KINDS.items()}
_SPECIAL_BITS = ((stat.S_ISUID, 1 << 23), (stat.S_ISGID, 1 << 22), (stat.S_ISVTX, 1 << 20))
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECONDS = (-62_135_596_800, 253_402_300_799)  # the years 1 to 9999, all that restic can write
_TO_QUOTE = re.compile('[\x00-\x1f"\\\\\x7f\udc80-\udcff]')
_ESCAPE = re.compile(rb"\\(?:x(..)|u(....)|U(.{8})|([0-7]{3})|(.))", re.DOTALL)
_LETTERS = dict(zip(b'abfnrtv\\"', b'\a\b\f\n\r\t\v\\"', strict=True))
_PLAIN_FILE = struct.Struct("<IIIIQQqI12x32sI16x")  # with no ctime, extras or fast hash
_TIME = re.compile(r"(.{19})(?:\.(\d{1,9}))?(.*)")


class _Xattr(Struct, omit_defaults=True, gc=False):
    name: str
    value: bytes | None
    name_raw: bytes | None = None  # ours, for a name that is not UTF-8; restic ignores it


class TreeNode(Struct, omit_defaults=True, gc=False, kw_only=True):
    name: str
    type: str
    mode: int = 0
    mtime: str = "0001-01-01T00:00:00Z"
    atime: str = ""
    ctime: str = ""
    uid: int = 0
    gid: int = 0
    inode: int = 0
    device_id: int = 0
    size: int = 0
    links: int = 0
    linktarget: str = ""
    linktarget_raw: bytes | None = None
    extended_attributes: list[_Xattr] | None = None
    device: int = 0
    content: list[str] | None = None
    subtree: str | None = None
    mtime_seconds: int | None = None  # ours, for a time that `mtime` cannot hold


class _Tree(Struct):
    nodes: list[TreeNode] | None = None


class SnapshotFile(Struct):
    tree: str


_decoder = msgspec.json.Decoder(_Tree)


def encode_tree(nodes: list[TreeNode]) -> bytes:
    return msgspec.json.encode(_Tree(nodes)) + b"\n"


def decode_tree(blob: bytes) -> list[TreeNode]:
    return _decoder.decode(blob).nodes or []


def quote(name: bytes) -> str:
    """Quote a name for Go's strconv.Unquote, as restic does to keep names that are not UTF-8."""
    text = name.decode(errors="surrogateescape")
    return _TO_QUOTE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)


def unquote(text: str) -> bytes:
    def meaning(match: re.Match[bytes]) -> bytes:
        if match[1] or match[4]:
            return bytes([int(match[1], 16) if match[1] else int(match[4], 8)])
        if match[5] and match[5][0] not in _LETTERS:
            raise ValueError(f"{text!r} is not a quoted name")
        if match[5]:
            return bytes([_LETTERS[match[5][0]]])
        return chr(min(int(match[2] or match[3], 16), 0x110000)).encode()

    name = _ESCAPE.sub(meaning, text.encode()) if "\\" in text else text.encode()
    if not is_name(name):
        raise ValueError(f"{text!r} is not a name that a folder can hold")
    return name


@lru_cache(maxsize=4096)
def _second_text(seconds: int) -> str:
    clamped = min(max(seconds, _SECONDS[0]), _SECONDS[1])
    return (_EPOCH + timedelta(seconds=clamped)).isoformat()[:19]


@lru_cache(maxsize=4096)
def _second(text: str) -> int:
    if text.startswith("0000"):
        return _SECONDS[0]
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        raise ValueError(f"{text} has no zone")
    return (moment - _EPOCH) // timedelta(seconds=1)


def time_text(seconds: int, nanoseconds: int) -> str:
    return f"{_second_text(seconds)}.{nanoseconds:09}Z"


def kind_of(mode: int) -> str:
    return _KINDS[stat.S_IFMT(mode)][0]


def id_runs(record: bytes) -> Iterator[list[bytes]]:
    """The record's chunk ids, a few hundred at a time."""
    return ([entry[0] for entry in CHUNK.iter_unpack(run)] for run in records.runs(record) if run)


def to_node(name: bytes, record: bytes, subtree: str | None) -> TreeNode:
    node = without_content(name, record, subtree)
    if node.type == "file":
        node.content = [blob_id.hex() for blob_id in records.chunk_ids(record)]
    return node


def without_content(name: bytes, record: bytes, subtree: str | None) -> TreeNode:
    mode, uid, gid, links, inode, size, mtime_s, mtime_ns, ctime_ns = SIGNATURE.unpack_from(record)
    kind, go_mode = _KINDS[mode & 0o170000]
    if mode & 0o7000:
        go_mode |= sum(theirs for ours, theirs in _SPECIAL_BITS if mode & ours)
    mtime = time_text(mtime_s, mtime_ns)
    node = TreeNode(
        name=quote(name),
        type=kind,
        mode=go_mode | mode & 0o777,
        mtime=mtime,
        atime=mtime,
        ctime=time_text(ctime_ns // 10**9, ctime_ns % 10**9),
        uid=uid,
        gid=gid,
        inode=inode,
        subtree=subtree,
    )
    if not _SECONDS[0] <= mtime_s <= _SECONDS[1]:
        node.mtime_seconds = mtime_s
    if kind == "file":
        node.size, node.content = size, []
    if kind != "dir":
        node.links = links
        if links > 1:
            node.inode = int.from_bytes(link_group(record), "little")
    if (more := records.extras(record)) is not records.NONE:
        node.device = more.device
        node.linktarget = more.target.decode(errors="replace")
        node.linktarget_raw = None if node.linktarget.encode() == more.target else more.target
        node.extended_attributes = [_to_xattr(*pair) for pair in more.xattrs] or None
    return node


def _to_xattr(name: bytes, value: bytes) -> _Xattr:
    text = name.decode(errors="replace")
    return _Xattr(text, value, None if text.encode() == name else name)


def link_group(record: bytes) -> bytes:
    """An id that all hard links to one file share.

    A file list can hold inode numbers from several disks, so the number alone could join unrelated
    files.
    """
    if records.is_file(record):
        hasher = hashlib.blake2b(record[16:44], digest_size=8)
        for ids in id_runs(record):
            hasher.update(b"".join(ids))
        return hasher.digest()
    found, more = records.stat_of(record), records.extras(record)
    times = found.mtime_s, found.mtime_ns
    return _digest(repr((found.mode, found.inode, *times, more.target, more.device)).encode())


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def to_record(node: TreeNode) -> bytes:
    """The node's record. It has no ctime, so it matches no disk's stat. Raises ValueError."""
    time = _TIME.fullmatch(node.mtime)
    if node.type not in _FORMATS or not time:
        raise ValueError(f"{node.name!r} is of no known type or time")
    mode = _FORMATS[node.type] | node.mode & 0o777
    if node.mode & 0xD00000:
        mode |= sum(ours for ours, theirs in _SPECIAL_BITS if node.mode & theirs)
    mtime = node.mtime_seconds or _second(time[1] + time[3]), int((time[2] or "").ljust(9, "0"))
    more = records.NONE
    if node.linktarget or node.linktarget_raw or node.extended_attributes or node.device:
        xattrs = tuple(
            (x.name_raw or x.name.encode(), x.value or b"") for x in node.extended_attributes or ()
        )
        more = Extras(node.linktarget_raw or node.linktarget.encode(), xattrs, node.device)
    links, inode = node.links, node.inode
    if node.type == "fifo" and not links:
        # restic does not count a FIFO's names. Those with one inode and ctime are one FIFO.
        links, inode = 2, int.from_bytes(_digest(f"{inode} {node.ctime}".encode()), "little")
    fields = Stat(mode, node.uid, node.gid, links, inode, node.size, *mtime, 0)
    content = (node.content or ()) if node.type == "file" else ()
    # If a file has several chunks, only the index knows their lengths.
    length = node.size if len(content) == 1 else 0
    record = bytearray(records.begin(SIGNATURE.pack(*fields), more))
    for blob in content:
        record += CHUNK.pack(bytes.fromhex(blob), length, NO_FAST_HASH)
    return bytes(record)


Decoded = tuple[Folder, list[tuple[bytes, str]], bool]
"""A tree's records, its subfolders' tree ids, and whether it has hard links."""


def decode_folders(blobs: list[bytes]) -> list[Decoded]:
    return list(map(decode_folder, blobs))


def decode_folder(blob: bytes) -> Decoded:
    folder, subtrees, linked = {}, [], False
    listed = [node for node in decode_tree(blob) if node.type != "socket"]
    for node in listed:
        name = unquote(node.name)
        if record := _plain_file(node):
            folder[name] = record
            continue
        folder[name] = record = to_record(node)
        linked |= records.has_other_names(record)
        if node.type == "dir":
            subtrees.append((name, node.subtree or ""))
    if len(folder) != len(listed):
        raise ValueError("a folder holds one name twice")
    return folder, subtrees, linked


def _plain_file(node: TreeNode) -> bytes | None:
    """What `to_record` gives, but three times as fast, for the usual kind of small file."""
    content, mtime = node.content, node.mtime
    if not (
        node.type == "file"
        and content
        and len(content) == node.links == 1
        and 0 <= node.mode <= 0o777
        and mtime[19::10] == ".Z"
        and len(mtime) == 30
        and mtime[20:29].isdigit()
        and not (node.extended_attributes or node.mtime_seconds)
    ):
        return None
    return _PLAIN_FILE.pack(
        stat.S_IFREG | node.mode, node.uid, node.gid, 1, node.inode, node.size,
        _second(mtime[:19] + "Z"), int(mtime[20:29]), bytes.fromhex(content[0]), node.size,
    )  # fmt: skip
