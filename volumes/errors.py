"""Failures on this node: its volumes and its state folder. docs/exit-codes.md lists them all."""

import errno
import os

from backends.errors import DiskFull, RidealongError

DISK_FAULTS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EUCLEAN, errno.ENXIO)


class NewerFormat(RidealongError):
    exit_code = 16


class UnknownData(RidealongError):
    exit_code = 23


class VolumeChanged(RidealongError):
    exit_code = 26


class FileError(RidealongError):
    exit_code = 27


class VolumeIoError(FileError):
    """The disk itself fails."""


class StateBusy(RidealongError):
    exit_code = 28


def shown(path: str | bytes | os.PathLike[str]) -> str:
    """A path for a one-line message, whatever bytes it holds."""
    text = os.fsencode(path).decode(errors="backslashreplace")
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def from_os_error(error: OSError) -> RidealongError:
    named = isinstance(error.filename, str | bytes | os.PathLike)
    where = shown(error.filename) if named else "a local file"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull(f"The disk is full at {where}. Free some space or enlarge the volume.")
    if error.errno in DISK_FAULTS:
        return _failing(where, error.strerror)
    return FileError(f"Cannot use {where}: {error.strerror or error}. Check its path and access.")


def _failing(where: str, cause: object) -> FileError:
    return VolumeIoError(f"The disk fails at {where} ({cause}). Move the pod to another node.")


def unreadable(path: str | bytes, cause: object) -> FileError:
    if str(cause).lower() in (os.strerror(code).lower() for code in DISK_FAULTS):
        return _failing(shown(path), cause)
    return FileError(
        f"Cannot read {shown(path)} ({cause}), so no snapshot was taken. "
        "Make it readable, or list it in RIDEALONG_EXCLUDE."
    )
