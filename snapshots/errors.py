"""Failures above the store. docs/exit-codes.md lists them all."""

import errno
import os

from backends.errors import DiskFull, RidealongError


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


def shown(path: str | bytes | os.PathLike[str]) -> str:
    """A path for a one-line message, whatever bytes it holds."""
    text = os.fsencode(path).decode(errors="backslashreplace")
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def from_os_error(error: OSError) -> RidealongError:
    named = isinstance(error.filename, str | bytes | os.PathLike)
    where = shown(error.filename) if named else "a local file"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull(f"The disk is full at {where}. Free some space or enlarge the volume.")
    return FileError(f"Cannot use {where}: {error.strerror or error}. Check its path and access.")


def unreadable(path: str | bytes, cause: object) -> FileError:
    return FileError(
        f"Cannot read {shown(path)} ({cause}), so no snapshot was taken. "
        "Make it readable, or list it in RIDEALONG_EXCLUDE."
    )
