"""The interface of a block device that holds the volumes and nothing else."""

from dataclasses import dataclass, field
from typing import Protocol

from volumes.spans import Span


@dataclass(frozen=True)
class Written:
    """What has reached a device. Dirty pages have not."""

    spans: list[Span] = field(default_factory=list)  # merged; discards are among them
    shifted: frozenset[int] = frozenset()  # inodes in which a range was inserted
    lost: str | None = None  # why this is not known to be all


class Device(Protocol):
    """With one, the core needs no look into the app's processes, and sends them no signal."""

    @property
    def has_cache(self) -> bool:
        """Whether the app writes to a cache above the files, as with a raw block device."""

    def write_back(self) -> None:
        """Bring what that cache holds into the files. Never call this during a freeze."""

    def writes(self) -> int | None:
        """Write back all dirty pages. Then a number that any write moves, or None if unknown."""

    def written(self) -> Written:
        """The writes that have completed since the last call."""

    def require_sound(self) -> None:
        """Write back all dirty pages. Raises VolumeIoError if a write has ever failed."""

    def make_durable(self) -> None:
        """Have everything that was written survive a power cut."""

    def freeze(self, patience_s: float) -> None:
        """Hold every writer until `thaw`, or for `patience_s` at most. Raises CannotPause."""

    def is_guarded(self) -> bool:
        """Whether something would still thaw it if this process died."""

    def stayed_frozen(self) -> bool: ...

    def doubt(self) -> str | None:
        """At the end of a freeze: why the files may not be what the app saw at one instant."""

    def thaw(self) -> None: ...
