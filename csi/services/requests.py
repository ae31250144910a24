"""Checking the fields of a request."""

import os
from dataclasses import dataclass
from typing import Any

from backends.errors import BadSettings
from cluster.claims import access_modes
from snapshots.repository.layout import check_name

_MODES = {
    1: "ReadWriteOnce",  # SINGLE_NODE_WRITER
    2: "SINGLE_NODE_READER_ONLY",
    3: "ReadOnlyMany",
    4: "MULTI_NODE_SINGLE_WRITER",
    5: "ReadWriteMany",
    6: "ReadWriteOncePod",
    7: "ReadWriteOnce",  # SINGLE_NODE_MULTI_WRITER
}
_SHARED_ON_A_NODE = 7
_LONGEST_ID = 128


@dataclass(frozen=True)
class Capability:
    options: frozenset[str]
    exclusive: bool
    group: int | None
    block: bool = False


def required(request: Any, field: str) -> Any:
    value = getattr(request, field)
    if not (request.HasField(field) if hasattr(value, "ByteSize") else value):
        raise BadSettings(f"The request lacks {field}.")
    return value


def path(request: Any, field: str) -> str:
    text: str = required(request, field)
    if not text.startswith("/") or "\0" in text:
        raise BadSettings(f"{field} is not an absolute path.")
    return os.path.normpath(text)


def could_be_ours(volume_id: str) -> bool:
    """An id is a name, and so is safe as a folder's."""
    try:
        return len(check_name(volume_id)) <= _LONGEST_ID
    except BadSettings:
        return False


def capability(given: Any) -> Capability:
    mode, mount = required(given, "access_mode").mode, given.mount
    access_modes.require_access_mode(_MODES.get(mode, f"number {mode}"))
    if given.HasField("block"):
        return Capability(frozenset(), mode != _SHARED_ON_A_NODE, None, block=True)
    access_modes.require_filesystem(mount.fs_type)
    group = required(given, "mount").volume_mount_group
    if group and not (group.isascii() and group.isdecimal() and int(group[:11]) < (1 << 32) - 1):
        raise BadSettings(f"The fsGroup {group[:20]!r} is not the number of a group.")
    options = access_modes.mount_options(mount.mount_flags)
    return Capability(options, mode != _SHARED_ON_A_NODE, int(group) if group else None)
