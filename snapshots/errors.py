"""Failures of histories and saves. docs/exit-codes.md lists them all."""

from backends.errors import RidealongError
from volumes.errors import FileError as FileError
from volumes.errors import NewerFormat as NewerFormat
from volumes.errors import StateBusy as StateBusy
from volumes.errors import UnknownData as UnknownData
from volumes.errors import VolumeChanged as VolumeChanged
from volumes.errors import VolumeIoError as VolumeIoError


class WrongPassword(RidealongError):
    exit_code = 14


class HeadMissing(RidealongError):
    exit_code = 15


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


class VolumeOmitted(RidealongError):
    exit_code = 24


class NotRestored(RidealongError):
    exit_code = 25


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


class CheckFailed(RidealongError):
    """A drill restored its commit, and the user's command found fault with it or did not end."""

    exit_code = 42


class MayBeInUse(RidealongError):
    """`destroy --if-unused` could not be sure that nothing needs the name."""

    exit_code = 43
