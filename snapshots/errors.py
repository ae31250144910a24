"""Failures above the store. docs/exit-codes.md lists them all."""

import errno
import os

from backends.errors import DiskFull, RidealongError

DISK_FAULTS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EUCLEAN, errno.ENXIO)


class WrongPassword(RidealongError):
    exit_code = 14


class HeadMissing(RidealongError):
    exit_code = 15


class NewerFormat(RidealongError):
    exit_code = 16


class Damaged(RidealongError):
    exit_code = 17


class LeaseHeld(RidealongError):
    exit_code = 19


class Fenced(RidealongError):
    exit_code = 20
    lasting = False


class NoHistory(RidealongError):
    exit_code = 21


class HistoryLost(RidealongError):
    exit_code = 22


class UnknownData(RidealongError):
    exit_code = 23


class VolumeOmitted(RidealongError):
    exit_code = 24


class NotRestored(RidealongError):
    exit_code = 25


class VolumeChanged(RidealongError):
    exit_code = 26


class FileError(RidealongError):
    exit_code = 27


class VolumeIoError(FileError):
    """The disk itself fails."""


class StateBusy(RidealongError):
    exit_code = 28


class NoSidecar(RidealongError):
    exit_code = 29


class ResticFailed(RidealongError):
    exit_code = 30


class NotConsistent(RidealongError):
    exit_code = 31


class NoSuchSnapshot(RidealongError):
    exit_code = 32


class TimedOut(RidealongError):
    exit_code = 33


class NameTaken(RidealongError):
    exit_code = 39


class Overtaken(RidealongError):
    """Something else changed the history first. Nothing was harmed."""

    exit_code = 40
    lasting = False


def shown(path: str | bytes | os.PathLike[str]) -> str:
    """A path for a one-line message, whatever bytes it holds."""
    text = os.fsencode(path).decode(errors="backslashreplace")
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
