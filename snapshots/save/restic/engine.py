"""The restic engine: each commit is a `restic backup` between two scans."""

import os
from collections.abc import Callable, Iterator, Set
from contextlib import suppress

from msgspec.structs import replace

from snapshots.history.catalog import Commit, tally_after
from snapshots.history.history import History
from snapshots.history.lease import Lease
from snapshots.history.rescue import Rescue
from snapshots.history.resume import resuming
from snapshots.repository.keys import Keyring
from snapshots.repository.layout import new_id
from snapshots.repository.packs import PackWriter
from snapshots.repository.restic_process import Restic
from snapshots.repository.upload_log import SAVE_LOG, UploadLog
from snapshots.save.checkpoint import checkpoint_journal
from snapshots.save.engine import (
    EngineSetup,
    HeadEdit,
    SaveResult,
    TraceState,
    announce_rescue,
    refuse_if_strict,
    rescue_for,
)
from snapshots.save.guard import VolumeGuard, warn_of
from snapshots.save.lockstep import Agree, alone
from snapshots.save.reason import Reason
from snapshots.save.restic import comparison, content
from snapshots.save.restic.capture import Captured, Capturer
from snapshots.save.restic.comparison import Comparison, Hints
from snapshots.save.restic.watcher import Watcher
from volumes.errors import FileError
from volumes.scan import Baseline, Listing, scan
from volumes.writers import MAPPED, Writers


class ResticEngine:
    incremental = False
    trace_state = TraceState()

    def __init__(self, setup: EngineSetup) -> None:
        settings, state = setup.settings, setup.state
        self._setup = setup
        self._settings = settings
        self._state = state
        self._restic = Restic.find(state.scratch, state.cache)
        self._watcher = Watcher(settings.volumes, settings.excludes, setup.on_change)
        self._writers = Writers()
        self.sees_writers = True
        self._written: Hints = {}
        self._rescue: Rescue | None = None
        self._uploads = UploadLog(state.path / SAVE_LOG)
        self._found: Comparison | None = None
        self._baseline = state.load_baseline()
        self.guard = VolumeGuard(settings, state)

    @property
    def watch_problem(self) -> str | None:
        return self._watcher.problem

    @property
    def watching(self) -> bool:
        return self._watcher.watches_all

    @property
    def has_mappings(self) -> bool:
        return bool(self._baseline and self._baseline.mapped)

    def watch(self) -> None:
        self._watcher.refresh()

    def distrust_events(self) -> None:
        self._watcher.distrust()

    def distrust_history(self) -> None:
        if self._baseline:
            self._baseline = replace(self._baseline, commit="")

    def held_files_changed(self) -> bool:
        old, active_handles = self._baseline, self._writers.rescan()
        if not (old and active_handles):
            return False
        filesystems, tops = self.guard.filesystems, {v.name: v.real for v in self._settings.volumes}
        for key, _, how in content.held_files(self._writers, old.entries, filesystems):
            volume, _, relative = os.fsdecode(key).partition("/")
            if key not in old.mapped and (how & MAPPED or not filesystems.stamps_stores(key)):
                return True
            with suppress(OSError, KeyError):
                if os.lstat(f"{tops[volume]}/{relative}").st_ctime_ns != old.entries[key].ctime_ns:
                    return True
        return False

    def mapped_files_changed(self) -> bool:
        return self.has_mappings  # only `find_changes` compares them

    def holders(self) -> list[int]:
        (writers := Writers()).scan()
        entries = self._baseline.entries if self._baseline else {}
        held = content.held_files(writers, entries, self.guard.filesystems)
        return writers.holders({handle for _, handle, _ in held})

    def sweep(self, reason: Reason) -> Iterator[int]:
        return iter(())

    def scrub(self) -> Iterator[None]:
        return iter(())

    def close(self) -> None:
        self._watcher.close()

    def _capturer(self, scan_volumes: Callable[[], Listing]) -> Capturer:
        setup = self._setup
        self.sees_writers = sees = setup.pauser is None or setup.pauser.sees_app
        return Capturer(
            self._settings, setup.remote.clock, setup.progress, scan_volumes, self._baseline, sees
        )

    def _guarded(self, newest: Commit | None) -> Capturer:
        def scan_volumes() -> Listing:
            self.guard.check_identities()
            listing, old = scan(self._settings.volumes, self._settings.excludes), self._baseline
            self.guard.check_filled(
                newest,
                {name for name, volume in listing.volumes.items() if volume.entries},
                lambda name: bool(old and comparison.mostly_back(old, listing, name)),
            )
            return listing

        return self._capturer(scan_volumes)

    def find_changes(self, history: History, lease: Lease, reason: Reason) -> bool:
        newest, old = history.newest(lease), self._baseline
        self._written |= self._watcher.take()
        capturer = self._guarded(newest)
        self._found = found = capturer.compare(self._written, reason)
        self._written = {k: v for k, v in self._written.items() if k in found.listing.entries}
        if found.unsaved or not (old and newest and old.commit == newest.id):
            return True
        self.guard.mark_saved()
        self._written.clear()
        # Files may be opened, mapped and closed with nothing to save.
        if (old.mapped, old.held_open) != (found.mapped, found.held_open):
            self._adopt(replace(old, mapped=found.mapped, held_open=found.held_open))
        return False

    def commit(
        self, history: History, lease: Lease, edit: HeadEdit, reason: Reason, agree: Agree = alone
    ) -> SaveResult:
        assert agree is alone, "only the native engine takes part in rounds"
        found, self._found = self._found, None
        assert found
        with history.lock:
            checkpoint_journal(history, lease)
            catalog, newest = history.current(lease), history.newest(lease)
            parent = catalog.find(self._baseline.commit) if self._baseline else None
            with resuming(history, lease, self._uploads, undo=True) as (transaction, spare):
                spare.use_all()  # restic reuses only what an index lists
                with PackWriter(transaction, spare) as writer:
                    writer.close()
                with self._restic.session(transaction, lease.check) as session:
                    captured = self._guarded(newest).capture(
                        session,
                        found,
                        parent.restic_id if parent else None,
                        new_id(),
                        reason,
                        disturbed=lambda: self._watcher.modified,
                    )
                refuse_if_strict(self._settings, consistent=not captured.baseline.fuzzy)
                tally = tally_after(newest, len(found.changed), transaction.uploaded_bytes)
                commit = replace(self._describe(captured, None), tally=tally)
                saved = self._baseline.entries.keys() if self._baseline else set()
                removed = saved - captured.listing.entries.keys()
                if loss := self.guard.loss(catalog.commits, commit, removed, lambda _: True):
                    commit = replace(commit, pins=loss.pinned.id)
                self._state.note(pending=commit.id)
                history.publish(lease, transaction, commit, lambda head: edit(head, commit))
        if loss:
            warn_of(loss)
        self._state.note(commit=commit.id, pending=None)
        self.guard.mark_saved()
        self._written.clear()
        self._adopt(captured.baseline)
        return SaveResult(commit, len(found.changed), captured.complete)

    def checkpoint(
        self, history: History, lease: Lease, check: Callable[[], None], *, last: bool
    ) -> None:
        if lease.head.journal:  # left by the native engine
            checkpoint_journal(history, lease)

    def _adopt(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._state.store_baseline(baseline)

    def restored(self, commit: Commit) -> None:
        saved = {volume.name for volume in commit.volumes}
        volumes = [volume for volume in self._settings.volumes if volume.name in saved]
        try:
            entries = scan(volumes, self._settings.excludes).entries
            self._adopt(Baseline(commit.id, entries, restored=True))
        except FileError:  # a saved mode shuts us out, which the first save will report
            self._adopt(Baseline("", {}))

    def checkpoint_soon(self) -> None:
        """Every commit is one."""

    def rescue(self, keyring: Keyring, saved: Set[str]) -> None:
        volumes = [volume for volume in self._settings.volumes if volume.identity()]
        capturer = self._capturer(lambda: scan(volumes, self._settings.excludes))
        self._written |= self._watcher.take()
        found = capturer.compare(self._written, Reason.RESCUE)
        in_history = self._baseline and self._baseline.commit in saved
        fingerprint = f"{keyring.key_id[:16]}:{found.fingerprint()}"
        needless = (in_history and not found.adds_anything) or found.listing.is_empty
        if needless or fingerprint == self._state.record.rescued:
            return
        self._rescue = rescue_for(self._setup, keyring, self._rescue)
        with self._rescue.begin().undone_on_failure() as transaction:
            with self._restic.session(transaction) as session:
                captured = capturer.capture(session, found, None, new_id(), Reason.RESCUE)
            commit = self._describe(captured, self._rescue.id)
            self._rescue.publish(transaction, commit)
        self._state.note(rescued=None if captured.baseline.fuzzy else fingerprint)
        announce_rescue(commit)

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
