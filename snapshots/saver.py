"""Saving one node's volumes: as a commit while it is the owner, else as a rescued copy."""

import logging
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from backends.errors import RidealongError, StoreUnavailable
from snapshots import linux
from snapshots.capture import Camera, Captured
from snapshots.catalog import Catalog, Commit
from snapshots.config import Config
from snapshots.disk import changes
from snapshots.disk.changes import Hints, Survey
from snapshots.disk.scan import Listing, scan
from snapshots.disk.state import StateFolder
from snapshots.errors import NotConsistent, VolumeChanged, shown
from snapshots.head import Head
from snapshots.history import History
from snapshots.keys import Keyring
from snapshots.layout import new_id
from snapshots.lease import Lease
from snapshots.progress import Progress
from snapshots.remote import Remote
from snapshots.rescue import Rescue
from snapshots.restic.process import Restic
from snapshots.restic.transaction import Transaction
from snapshots.upkeep import retention

log = logging.getLogger(__name__)

_IF_MEANT = "If this is meant, run `ridealong flush --force`"


class Saver:
    def __init__(
        self, config: Config, remote: Remote, state: StateFolder, restic: Restic, progress: Progress
    ) -> None:
        self._config = config
        self._remote = remote
        self._state = state
        self._restic = restic
        self._progress = progress
        self._rescue: Rescue | None = None
        self.baseline = state.load_baseline()
        self._may_be_empty = False

    def _camera(self, look: Callable[[], Listing]) -> Camera:
        return Camera(self._config, self._remote.clock, self._progress, look, self.baseline)

    def check_identities(self) -> None:
        for volume in self._config.volumes:
            identity, what = volume.identity(), f"Volume {volume.name} ({shown(volume.path)})"
            if identity is None:
                raise VolumeChanged(f"{what} is gone, so nothing is saved. Mount it again.")
            if identity != self._state.record.volumes.get(volume.name):
                raise VolumeChanged(
                    f"{what} was replaced by another folder, so nothing is saved. {_IF_MEANT}."
                )

    def _guarded_look(self, filled: Set[str]) -> Listing:
        self.check_identities()
        listing = scan(self._config.volumes, self._config.excludes)
        self.check_identities()
        # It stays refused when files reappear: an app that finds no data makes fresh ones.
        emptied = {name for name in filled if not listing.volumes[name].entries} | {
            name
            for name in self._state.record.emptied
            if not (self.baseline and changes.mostly_back(self.baseline, listing, name))
        }
        if self._config.allow_empty or self._may_be_empty:
            emptied = set()
        if emptied != set(self._state.record.emptied):
            self._state.note(emptied=tuple(sorted(emptied)))
        if emptied:
            raise VolumeChanged(
                f"Volume {min(emptied)} became empty, so it is not saved over its history. "
                f"Run `ridealong restore` to get the data back. {_IF_MEANT}, "
                "or set RIDEALONG_ALLOW_EMPTY=true."
            )
        return listing

    def _guarded(self, filled: Set[str]) -> Camera:
        return self._camera(lambda: self._guarded_look(filled))

    def accept_volumes(self) -> None:
        """Take the volumes as they are now, emptied or replaced, for the next commit."""
        found = {v.name: identity for v in self._config.volumes if (identity := v.identity())}
        if len(found) < len(self._config.volumes):
            self.check_identities()
        self._state.note(volumes=found)
        self._may_be_empty = True

    def survey(
        self, hints: Hints, newest: Commit | None, *, thorough: bool, folder_times: bool
    ) -> Survey:
        """What is unsaved, given the history's newest commit."""
        filled = self._filled(newest)
        survey = self._guarded(filled).survey(hints, thorough=thorough, folder_times=folder_times)
        if not survey.unsaved and self.baseline and newest and self.baseline.commit == newest.id:
            self._may_be_empty = False
            return survey
        return changes.as_unsaved(survey)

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

    def commit(
        self,
        history: History,
        lease: Lease,
        survey: Survey,
        *,
        describe: Callable[[Head, Commit], Head],
        disturbed: Callable[[], bool] = lambda: False,
        promised: bool = True,
    ) -> tuple[Commit, bool]:
        """Returns the commit, and whether it is sure to lack no file that was renamed.

        `describe` fills in what the head says about the commit, in the same swap.
        """
        with history.lock:
            catalog = history.catalog(lease.head)
            parent = catalog.find(self.baseline.commit) if self.baseline else None
            newest = catalog.commits[-1] if catalog.commits else None
            camera = self._guarded(self._filled(newest))
            with _undone_on_failure(history.begin(catalog)) as transaction:
                with self._restic.session(transaction, lease.check) as session:
                    captured = camera.capture(
                        session,
                        survey,
                        parent.restic_id if parent else None,
                        new_id(),
                        disturbed=disturbed,
                        promised=promised,
                    )
                if captured.baseline.fuzzy and self._config.consistency == "strict":
                    raise NotConsistent(
                        "The volumes changed during the snapshot, and RIDEALONG_CONSISTENCY=strict "
                        "allows no fuzzy one. Let the app rest, or use auto."
                    )
                commit = self._describe(captured, None)
                if shrunk := newest and retention.shrunk(newest, commit.volumes):
                    commit = replace(commit, pins=catalog.commits[-1].id)
                self._state.note(pending=commit.id)
                history.publish(lease, transaction, commit, lambda head: describe(head, commit))
        if shrunk:
            log.warning(
                "Volume %s has lost most of its %d entries. Commit %s still has them, and is "
                "pinned for a week: `ridealong rollback --to %s` goes back to it.",
                *(shrunk.name, shrunk.entries, commit.pins, commit.pins),
            )
        self._state.note(commit=commit.id, pending=None)
        self._may_be_empty = False
        self.adopt(captured.baseline)
        return commit, captured.complete

    def forget_what_is_saved(self) -> None:
        if self.baseline:
            self.baseline = replace(self.baseline, commit="")

    def note_handles(self, survey: Survey) -> None:
        """Files may be opened, mapped and closed with nothing to save."""
        old = self.baseline
        if old and (old.mapped, old.held_open) != (survey.mapped, survey.held_open):
            self.adopt(replace(old, mapped=survey.mapped, held_open=survey.held_open))

    def adopt(self, baseline: changes.Baseline) -> None:
        self.baseline = baseline
        self._state.store_baseline(baseline)

    def rescue(self, keyring: Keyring, saved: Catalog, hints: Hints) -> Commit | None:
        """Save the volumes apart from the history, unless `saved` or a rescue has it all."""
        volumes = [volume for volume in self._config.volumes if volume.identity()]
        camera = self._camera(lambda: scan(volumes, self._config.excludes))
        survey = camera.survey(hints, thorough=True, folder_times=False)
        in_history = self.baseline and saved.find(self.baseline.commit)
        if (in_history and not survey.adds_anything) or survey.listing.is_empty:
            return None
        fingerprint = f"{keyring.key_id[:16]}:{survey.fingerprint()}"
        if fingerprint == self._state.record.rescued:
            return None
        if self._rescue is None or self._rescue.expired:
            self._rescue = Rescue(self._remote, keyring, self._state.record.history)
        with _undone_on_failure(self._rescue.begin()) as transaction:
            with self._restic.session(transaction) as session:
                captured = camera.capture(session, survey, None, new_id())
            commit = self._describe(captured, self._rescue.id)
            self._rescue.publish(transaction, commit)
        self._state.note(rescued=None if captured.baseline.fuzzy else fingerprint)
        log.warning(
            "Saved this disk's unsaved work as rescued copy %s. "
            "Get it with `ridealong export DIR --at %s`.",
            commit.id,
            commit.id,
        )
        return commit

    def _describe(self, captured: Captured, rescue: str | None) -> Commit:
        return Commit(
            id=captured.baseline.commit,
            time=captured.time,
            kind="rescued" if rescue else "checkpoint",
            consistency="fuzzy" if captured.baseline.fuzzy else "consistent",
            restic_id=captured.restic_id,
            owner=self._state.record.owner,
            epoch=self._state.record.epoch,
            volumes=tuple(captured.listing.volumes.values()),
            rescue=rescue,
        )

    def sync_disks(self) -> None:
        for volume in self._config.volumes:
            linux.syncfs(volume.path)


@contextmanager
def _undone_on_failure(transaction: Transaction) -> Iterator[Transaction]:
    try:
        yield transaction
    except StoreUnavailable:
        raise
    except (RidealongError, OSError):
        transaction.abandon()
        raise
