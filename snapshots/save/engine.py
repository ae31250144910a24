"""What the two engines have in common: saving one node's volumes."""

import logging
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from typing import Protocol

from snapshots.errors import NotConsistent
from snapshots.history.catalog import Commit
from snapshots.history.head import Head
from snapshots.history.history import History
from snapshots.history.lease import Lease
from snapshots.history.remote import Remote
from snapshots.history.rescue import Rescue
from snapshots.progress import Progress
from snapshots.repository.keys import Keyring
from snapshots.save.guard import VolumeGuard
from snapshots.save.lockstep import Agree, alone
from snapshots.save.reason import Reason
from snapshots.save.settings import SaveSettings
from volumes.changes import ChangeSource, Polling
from volumes.device import Device
from volumes.pausing.pauser import Pauser
from volumes.state import StateFolder
from volumes.volume import PathKey

log = logging.getLogger(__name__)

HeadEdit = Callable[[Head, Commit], Head]
"""Fills in the rest of the head, in the same swap as the commit."""


@dataclass(frozen=True)
class EngineSetup:
    """Everything that an engine is built from."""

    settings: SaveSettings
    remote: Remote
    state: StateFolder
    progress: Progress
    changes: ChangeSource = field(default_factory=Polling)
    on_change: Callable[[], None] = lambda: None  # for the restic engine's own watcher
    pauser: Pauser | None = None
    device: Device | None = None  # only for the native engine


@dataclass(frozen=True)
class SaveResult:
    commit: Commit
    changed: int
    complete: bool  # no file can be missing because it was renamed during the save
    # The commit's instant on the monotonic clock, if later than the start of `find_changes`.
    instant: float | None = None


@dataclass(frozen=True)
class TraceState:
    """How well the device's trace serves."""

    lost: bool = False  # when it was last taken
    cause: str = ""  # why a large file would be read whole
    whole_reads: int = 0
    read_bytes: int = 0


class Engine(Protocol):
    """Finds changes and commits them. One thread saves; another may call `checkpoint`."""

    guard: VolumeGuard
    incremental: bool  # `find_changes` looks only at what events name; `sweep` checks the rest

    @property
    def watch_problem(self) -> str | None: ...

    @property
    def watching(self) -> bool:
        """Whether every folder is watched, so that only a held file can change with no event."""

    @property
    def sees_writers(self) -> bool:
        """Whether the checks of held and mapped files would find any write that raised no event."""

    @property
    def has_mappings(self) -> bool: ...

    @property
    def trace_state(self) -> TraceState: ...

    def watch(self) -> None: ...

    def distrust_events(self) -> None: ...

    def distrust_history(self) -> None:
        """The next commit reads every file, and uploads whatever the store may lack."""

    def held_files_changed(self) -> bool:
        """Whether a file that is open for writing may have changed with no event. Cheap."""

    def mapped_files_changed(self) -> bool:
        """Whether a mapped file may have changed with no event. This reads the files."""

    def holders(self) -> list[int]:
        """The processes that /proc shows to have a file of the volumes open for writing."""

    def sweep(self, reason: Reason) -> Iterator[int]:
        """Compare every file by stat, in small steps. Each yields its count of missed changes."""

    def scrub(self) -> Iterator[PathKey | None]:
        """On a device, compare every file by content, in small steps.

        A step yields any file that has changed unseen. The next commit then saves that file, and
        pins the commit before.
        """

    def find_changes(self, history: History, lease: Lease, reason: Reason) -> bool:
        """Whether anything is unsaved."""

    def commit(
        self, history: History, lease: Lease, edit: HeadEdit, reason: Reason, agree: Agree = alone
    ) -> SaveResult:
        """Commit what the last `find_changes` found, at one instant with those who `agree`."""

    def checkpoint(
        self, history: History, lease: Lease, check: Callable[[], None], *, last: bool
    ) -> None:
        """Make a checkpoint if one is due, or in any case if it is the `last` chance."""

    def checkpoint_soon(self) -> None:
        """Have the next checkpoint be due now. Any thread may call this."""

    def rescue(self, keyring: Keyring, saved: Set[str]) -> None:
        """Save a rescued copy, unless a commit in `saved` or an earlier rescue holds it all."""

    def close(self) -> None: ...


def rescue_for(setup: EngineSetup, keyring: Keyring, earlier: Rescue | None) -> Rescue:
    """The repository for a rescue. A process reuses its earlier one until gc removes that."""
    if earlier and not earlier.expired:
        return earlier
    return Rescue(setup.remote, keyring, setup.state.record.history)


def refuse_if_strict(settings: SaveSettings, *, consistent: bool) -> None:
    if not consistent and settings.consistency == "strict":
        raise NotConsistent(
            "The volumes changed during the snapshot, and RIDEALONG_CONSISTENCY=strict "
            "allows no fuzzy one. Let the app rest or be paused, or use auto."
        )


def announce_rescue(commit: Commit) -> None:
    log.warning(
        "Saved this disk's unsaved work as rescued copy %s. "
        "Get it with `ridealong export DIR --at %s`.",
        *(commit.id, commit.id),
    )
