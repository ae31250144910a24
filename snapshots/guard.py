"""A volume that vanished, was replaced or became empty is not saved over its history."""

import logging
from collections.abc import Callable, Set
from contextlib import suppress

from snapshots import linux
from snapshots.catalog import Commit, SavedVolume
from snapshots.config import Config
from snapshots.disk.state import StateFolder
from snapshots.errors import VolumeChanged, shown

log = logging.getLogger(__name__)

_IF_MEANT = "If this is meant, run `ridealong flush --force`"


class Guard:
    def __init__(self, config: Config, state: StateFolder) -> None:
        self._config = config
        self._state = state
        self.may_be_empty = False  # until the next commit

    def check_identities(self) -> None:
        for volume in self._config.volumes:
            identity, what = volume.identity(), f"Volume {volume.name} ({shown(volume.path)})"
            if identity is None:
                raise VolumeChanged(f"{what} is gone, so nothing is saved. Mount it again.")
            if identity != self._state.record.volumes.get(volume.name):
                raise VolumeChanged(
                    f"{what} was replaced by another folder, so nothing is saved. {_IF_MEANT}."
                )

    def check_filled(
        self, newest: Commit | None, in_use: Set[str], mostly_back: Callable[[str], bool]
    ) -> None:
        self.check_identities()
        # It stays refused when files reappear: an app that finds no data makes fresh ones.
        emptied = self._filled(newest) - in_use
        emptied |= {name for name in self._state.record.emptied if not mostly_back(name)}
        if self._config.allow_empty or self.may_be_empty:
            emptied = set()
        if emptied != set(self._state.record.emptied):
            self._state.note(emptied=tuple(sorted(emptied)))
        if emptied:
            raise VolumeChanged(
                f"Volume {min(emptied)} became empty, so it is not saved over its history. "
                f"Run `ridealong restore` to get the data back. {_IF_MEANT}, "
                "or set RIDEALONG_ALLOW_EMPTY=true."
            )

    def accept_volumes(self) -> None:
        """Take the volumes as they are now, emptied or replaced, for the next commit."""
        found = {v.name: identity for v in self._config.volumes if (identity := v.identity())}
        if len(found) < len(self._config.volumes):
            self.check_identities()
        self._state.note(volumes=found)
        self.may_be_empty = True

    def looks_emptied(self, newest: Commit | None) -> bool:
        """Cheap enough to ask between saves, before an app can refill the volume."""
        filled = () if self._config.allow_empty else self._filled(newest)
        with suppress(OSError):
            excludes = self._config.excludes
            return any(v.name in filled and v.is_empty(excludes) for v in self._config.volumes)
        return False

    def _filled(self, newest: Commit | None) -> set[str]:
        names = {volume.name for volume in self._config.volumes}
        return {v.name for v in (newest.volumes if newest else ()) if v.entries} & names

    def sync_disks(self) -> None:
        for volume in self._config.volumes:
            linux.syncfs(volume.path)


def warn_of_shrinking(volume: SavedVolume, pinned: str) -> None:
    log.warning(
        "Volume %s has lost most of its %d entries. Commit %s still has them, and is "
        "pinned for a week: `ridealong rollback --to %s` goes back to it.",
        *(volume.name, volume.entries, pinned, pinned),
    )
