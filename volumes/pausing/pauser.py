"""The interface through which a save pauses the app."""

from contextlib import AbstractContextManager
from typing import NoReturn, Protocol


class CannotPause(Exception):
    """The app runs again, and whatever was read meanwhile proves nothing."""


class Pause(Protocol):
    @property
    def holds_everyone(self) -> bool:
        """Whether even a writer that is not part of the app is held."""

    @property
    def doubt(self) -> str | None:
        """If it `holds_everyone`, after `confirm`: why the files may still not be one instant."""

    def check(self) -> None:
        """Raises CannotPause once the pause has lasted too long."""

    def confirm(self) -> None:
        """Raises CannotPause unless the app has been still throughout."""

    def give_up(self, reason: str) -> NoReturn: ...


class Pauser(Protocol):
    @property
    def sees_app(self) -> bool:
        """Whether /proc shows what the app has open and mapped."""

    def expect(self, path: bytes, seconds: float) -> None:
        """Name the largest file that the next pause will read, and how long that last took."""

    def paused(self) -> AbstractContextManager[Pause]: ...
