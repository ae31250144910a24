"""The native engine: it stays resident, and a commit costs what changed."""

import gc
import logging
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack
from datetime import timedelta
from functools import partial

import xxhash

from snapshots.errors import Damaged
from snapshots.history import records
from snapshots.history.catalog import Commit
from snapshots.history.file_list import Draft, FileList
from snapshots.history.history import History
from snapshots.history.lease import Lease
from snapshots.history.local_list import LastCommit
from snapshots.history.rescue import Rescue
from snapshots.repository import keys
from snapshots.repository.blob_ids import BlobIds
from snapshots.repository.keys import Keyring
from snapshots.repository.layout import new_id
from snapshots.repository.packs import PackWriter
from snapshots.save.checkpoint import SnapshotWriter
from snapshots.save.consistency import is_consistent
from snapshots.save.engine import (
    EngineSetup,
    HeadEdit,
    SaveResult,
    TraceState,
    announce_rescue,
    refuse_if_strict,
    rescue_for,
)
from snapshots.save.guard import VolumeGuard
from snapshots.save.lockstep import Agree, alone
from snapshots.save.losses import Loss
from snapshots.save.native import walk
from snapshots.save.native.committer import Committer, PendingCommit
from snapshots.save.native.copies import Originals, chunk_ids
from snapshots.save.native.cut import Cut, Sources
from snapshots.save.native.held import HeldFiles
from snapshots.save.native.scrub import Scrub
from snapshots.save.native.sink import Sink
from snapshots.save.native.special_files import SpecialFiles
from snapshots.save.native.written_ranges import WrittenRanges
from snapshots.save.reason import Reason
from volumes import changes
from volumes.changes import ChangeList
from volumes.errors import shown
from volumes.host import linux
from volumes.volume import PathKey, SavedVolume, Volume

log = logging.getLogger(__name__)

_REMOVAL = changes.DELETED | changes.MOVED
_COLLECT_AFTER_BYTES = 8 << 20
_FULL_COLLECTION_EVERY = 64


class NativeEngine:
    incremental = True

    def __init__(self, setup: EngineSetup) -> None:
        self._setup = setup
        self._settings = setup.settings
        self._state = setup.state
        self._source = setup.changes
        self._committer = Committer(setup)
        self._events = ChangeList(incomplete=True)  # changes that no commit covers yet
        self._cut: Cut | None = None
        self._rescue: Rescue | None = None
        self._special_files = SpecialFiles(FileList())
        self._seed = 0
        self._uncollected = self._collections = 0
        self._device = setup.device
        self._ranges = WrittenRanges(setup.device) if setup.device else None
        self._missed: PathKey | None = None  # a file that only a scrub found to have changed
        self._read_bytes = 0
        self._busy = False  # the last cut needed a pause
        self._writes_saved: int | None = None  # the device's count when a scan last found nothing
        self.guard = VolumeGuard(setup.settings, setup.state, setup.device)
        self._held = HeldFiles(
            self.guard.filesystems, setup.pauser, setup.remote.clock, reads_proc=not setup.device
        )

    @property
    def watch_problem(self) -> str | None:
        return self._source.problem

    @property
    def watching(self) -> bool:
        return self._source.watches_all

    @property
    def sees_writers(self) -> bool:
        hidden = self._held.app_hidden or self._special_files.linked_outside
        return bool(self._device) or not hidden

    @property
    def has_mappings(self) -> bool:
        return bool(self._held.mapped)

    @property
    def trace_state(self) -> TraceState:
        if not (ranges := self._ranges):
            return TraceState()
        return TraceState(bool(ranges.lost), ranges.cause, ranges.whole_reads, self._read_bytes)

    def watch(self) -> None:
        """Nothing to do: this engine watches each folder as it lists it."""

    def distrust_events(self) -> None:
        self._events.incomplete = True

    def distrust_history(self) -> None:
        self._committer.resend = True

    def held_files_changed(self) -> bool:
        if self._device:
            return (writes := self._device.writes()) is None or writes != self._writes_saved
        if (last_commit := self._committer.last_commit) is None:
            return False
        checks = self._held.any_changed, self._held.any_landed_late
        return any(
            c(self._disk(), Draft(last_commit.file_list), self._seed, last_commit.doubted)
            for c in checks
        )

    def mapped_files_changed(self) -> bool:
        if (last_commit := self._committer.last_commit) is None:
            return False
        return self._held.any_mapped_changed(self._disk(), Draft(last_commit.file_list), self._seed)

    def holders(self) -> list[int]:
        last_commit = self._committer.last_commit
        return self._held.holders(self._disk(), Draft(last_commit.file_list)) if last_commit else []

    def close(self) -> None:
        self._source.close()

    def _disk(self, volumes: list[Volume] | None = None) -> walk.LiveVolumes:
        present = self._settings.volumes if volumes is None else volumes
        return walk.LiveVolumes(present, self._settings.excludes, self._source.watch)

    def sweep(self, reason: Reason) -> Iterator[int]:
        last_commit = None if self._device else self._committer.last_commit  # each cut sees all
        if last_commit and not self._events.incomplete and self._source.watches_all:
            folder_times = reason.counts_folder_times(self._settings.excludes)
            for differing in walk.sweep(
                self._disk(), last_commit.file_list, folder_times=folder_times
            ):
                fresh = [key for key in differing if not self._events.keys.get(key)]
                yield len(self._source.unannounced(fresh)) if fresh else 0

    def scrub(self) -> Iterator[PathKey | None]:
        if not (ranges := self._ranges) or not self._seed:  # which the first search learns
            return
        scrub = Scrub(lambda: self._committer.last_commit, self._disk().path, ranges, self._seed)
        for key in scrub.steps():
            if key and (last_commit := self._committer.last_commit):
                ranges.forget(last_commit.file_list.get(key) or b"", "the trace missed a write")
                last_commit.doubted = last_commit.doubted | {key}
                self._missed = key
            yield key

    def _begin(
        self,
        last_commit: LastCommit | None,
        events: ChangeList,
        disk: walk.LiveVolumes,
        reason: Reason,
    ) -> Cut:
        file_list = last_commit.file_list if last_commit else FileList()
        doubted = last_commit.doubted if last_commit else set()
        if self._special_files.file_list is not file_list:
            self._special_files = SpecialFiles(file_list)
        self._held.filesystems, clock = self.guard.filesystems, self._setup.remote.clock
        ranges = None if Reason.RESCUE in reason else self._ranges
        if ranges:
            ranges.map_unchanged(file_list, disk.path, doubted)
        linked_outside = self._special_files.linked_outside
        sources = Sources(
            disk, self._source, self._held, clock, linked_outside, ranges, self._device
        )
        return Cut(sources, file_list, doubted, events, reason)

    def find_changes(self, history: History, lease: Lease, reason: Reason) -> bool:
        committer, self._cut, self._seed = self._committer, None, keys.polynomial(history.keyring)
        writes = self._device.writes() if self._device and reason.is_thorough else None
        self.guard.check_identities()
        if committer.catch_up(history, lease):
            self._special_files, self._events.incomplete = SpecialFiles(FileList()), True
            if self._ranges:
                self._ranges.map_again()
        self._events.incomplete |= (
            committer.resend or not committer.last_commit or bool(self.guard.new_mounts)
        )
        last_commit = committer.last_commit
        if last_commit and committer.resend:
            files = (key for key, record in last_commit.file_list.walk() if records.is_file(record))
            self._events.keys = dict.fromkeys(files, changes.REREAD) | self._events.keys
        self._cut = cut = self._begin(last_commit, self._events, self._disk(), reason)
        self._check_filled(cut, history, lease)
        if last_commit is None or committer.resend or last_commit.commit.consistency == "fuzzy":
            return True
        if Reason.ROUND in reason or cut.is_unsaved(self._seed):
            return True
        self._require_sound()
        self._finish_cut(cut)
        committer.adopt(cut, None)
        self._writes_saved = writes
        return False

    def _require_sound(self) -> None:
        """After a failed write, the files may not be what the app wrote."""
        if self._device:
            self._device.require_sound()

    def _finish_cut(self, cut: Cut) -> None:
        self._events, self._cut, self._missed = cut.leftover, None, None
        self.guard.mark_saved()

    def _check_filled(self, cut: Cut, history: History, lease: Lease) -> None:
        def mostly_back(volume: str) -> bool:
            """Whether the volume has its own files again, and not those of an app's fresh start."""
            disk, prefix, back = self._disk(), volume.encode() + b"/", []
            for key, record in cut.draft.base.walk():
                if key.startswith(prefix) and records.is_file(record):
                    found = disk.stat(key)
                    now = found and records.size_and_mtime(records.signature(found))
                    back.append(now == records.size_and_mtime(record))
            return sum(back) * 2 > len(back)

        newest: Commit | None
        if last_commit := self._committer.last_commit:
            newest = last_commit.commit
        else:
            newest = None if self._committer.resend else history.newest(lease)
        self.guard.check_filled(newest, cut.volumes_in_use, mostly_back)

    def _read(
        self,
        cut: Cut,
        keyring: Keyring,
        sink: Sink,
        check: Callable[[], None],
        originals: Originals | None,
        agree: Agree = alone,
    ) -> bool:
        """Read and send what changed. True if the result is consistent.

        Unless there are stored `originals`, the unchanged chunks of those files are sent too.
        """
        settings = self._settings
        try:
            evidence = cut.run(
                keys.polynomial(keyring),
                sink,
                None if settings.consistency == "off" else self._setup.pauser,
                check,
                self._setup.progress,
                resend=not (originals and originals.stored),
                originals=originals,
                budget_s=0 if settings.consistency == "off" else settings.window_s / 8,
                agree=agree,
                busy=self._busy,
            )
            return is_consistent(evidence)
        finally:
            self._busy = bool(self._device) and cut.was_paused  # only a freeze is that cheap
            self._read_bytes += cut.read_bytes
            self._uncollected += sink.spool.size + sink.sealed_bytes

    def _collect_garbage(self) -> None:
        """Collect cycles after large uploads.

        Python's collector counts objects and not bytes, so an SDK's cycles could keep uploads in
        memory. Nearly all of those are young, and a full collection takes a tenth of a second.
        """
        if self._uncollected > _COLLECT_AFTER_BYTES:
            before = self._collections // _FULL_COLLECTION_EVERY
            self._collections += self._uncollected // _COLLECT_AFTER_BYTES
            self._uncollected = 0
            gc.collect(1 if self._collections // _FULL_COLLECTION_EVERY == before else 2)
            linux.return_free_memory()

    def _describe(
        self, cut: Cut, volumes: list[Volume], consistent: bool, rescue: str | None = None
    ) -> Commit:
        record, draft, clock = self._state.record, cut.draft, self._setup.remote.clock
        saved = (
            SavedVolume(
                v.name,
                v.real,
                *draft.totals[v.name.encode()],
                self._special_files.holes(v.name, draft),
            )
            for v in volumes
        )
        return Commit(
            id=new_id(),
            time=clock.now() - timedelta(seconds=clock.monotonic() - cut.at),
            kind="journal",
            consistency="consistent" if consistent else "fuzzy",
            restic_id=None,
            owner=record.owner,
            epoch=record.epoch,
            volumes=tuple(saved),
            rescue=rescue,
        )

    def commit(
        self, history: History, lease: Lease, edit: HeadEdit, reason: Reason, agree: Agree = alone
    ) -> SaveResult:
        cut, committer, self._cut = self._cut, self._committer, None
        assert cut
        self._collect_garbage()
        with ExitStack() as stack:
            pending = PendingCommit(committer, self._setup, history, lease, stack)
            originals = None if committer.resend else Originals(cut.draft.base, stored=True)
            with self._setup.remote.budget.cuts.held():
                consistent = self._read(
                    cut, history.keyring, pending.sink, lease.check, originals, agree
                )
            self._require_sound()
            self._check_filled(cut, history, lease)
            refuse_if_strict(self._settings, consistent=consistent)
            if Reason.ROUND in reason and not cut.draft.changed:
                return self._keep_last_commit(cut, lease, edit, consistent=consistent)
            commit = self._describe(cut, list(self._settings.volumes), consistent)
            try:
                loss = partial(self._loss, history, lease, cut, commit)
                commit = pending.publish(cut, commit, edit, loss, reason)
            except Damaged:
                committer.resend = True  # the journal is damaged, and a full save does not need it
                raise
        self._state.jot(commit=commit.id, pending=None)
        self._special_files.follow(cut.draft)
        self._finish_cut(cut)
        if commit.kind == "checkpoint":
            committer.store_cache(always=False)
        complete, instant = consistent or not cut.files_slipped, cut.at if consistent else None
        return SaveResult(commit, len(cut.draft.changed), complete, instant)

    def _keep_last_commit(
        self, cut: Cut, lease: Lease, edit: HeadEdit, *, consistent: bool
    ) -> SaveResult:
        """An idle volume's part in a round is one swap."""
        last_commit = self._committer.last_commit
        assert last_commit
        lease.update(lambda head: edit(head, last_commit.commit))
        self._finish_cut(cut)
        self._committer.adopt(cut, None)
        return SaveResult(last_commit.commit, 0, True, cut.at if consistent else None)

    def _loss(self, history: History, lease: Lease, cut: Cut, commit: Commit) -> Loss | None:
        draft, events = cut.draft, cut.events
        if self._missed in draft.changed and (previous := history.newest(lease)):
            name = shown(self._missed or b"")
            return Loss(previous, f"{name} differs from its saved chunks with no write to show why")

        def announced(key: PathKey) -> bool:
            while key and not (events.incomplete or events.keys.get(key, 0) & _REMOVAL):
                key = key.rpartition(b"/")[0]
            return bool(key)

        removed = [key for key in draft.changed if not draft.get(key) and draft.base.get(key)]
        return self.guard.loss(history.commits(lease), commit, removed, announced)

    def checkpoint(
        self, history: History, lease: Lease, check: Callable[[], None], *, last: bool
    ) -> None:
        if last:
            self._committer.store_cache(always=True)
        in_journal = bool(lease.head.journal)
        check = check if last else self._setup.remote.budget.cuts.giving_way(check)
        self._committer.checkpoint_if_due(history, lease, check, last=last)
        if last and in_journal:
            self._committer.store_cache(always=True)

    def checkpoint_soon(self) -> None:
        self._committer.checkpoint_is_wanted = True

    def rescue(self, keyring: Keyring, saved: Set[str]) -> None:
        self._require_sound()
        volumes = [volume for volume in self._settings.volumes if volume.identity()]
        disk, last_commit = self._disk(volumes), self._committer.last_commit
        self._events.incomplete = True
        if last_commit and last_commit.commit.id in saved:
            cut = self._begin(last_commit, self._events, disk, Reason.RESCUE)
            if not cut.adds_anything(keys.polynomial(keyring)):
                return
        cut = self._begin(None, ChangeList(incomplete=True), disk, Reason.RESCUE)
        fingerprint = f"{keyring.key_id[:16]}:{_fingerprint(cut, disk)}"
        already_rescued = fingerprint == self._state.record.rescued and not self._held.mapped
        if already_rescued or not cut.volumes_in_use:
            return
        # With nothing `saved`, the rescue is there in case the history proves damaged.
        shared = self._committer.stored if saved else None
        try:
            commit = self._write_rescue(cut, keyring, volumes, shared or FileList())
        except Damaged as error:
            log.info("The rescued copy must be uploaded whole. %s", error)
            cut = self._begin(None, ChangeList(incomplete=True), disk, Reason.RESCUE)
            commit = self._write_rescue(cut, keyring, volumes, None)
        whole = commit.consistency == "consistent" and not self._held.keys
        self._state.note(rescued=fingerprint if whole else None)
        announce_rescue(commit)

    def _write_rescue(
        self, cut: Cut, keyring: Keyring, volumes: list[Volume], shared: FileList | None
    ) -> Commit:
        """Every file is read, but chunks of `shared` are copied from the history if it has them.

        With None, even the packs of an earlier rescue are not reused.
        """
        self._rescue = rescue = rescue_for(self._setup, keyring, self._rescue)
        with ExitStack() as stack:
            transaction = stack.enter_context(rescue.begin().undone_on_failure())
            spare, originals = None, None
            if shared:
                spare = rescue.spare_packs(transaction, BlobIds.of(chunk_ids(shared)))
                originals = Originals(shared, stored=False)
            writer = stack.enter_context(PackWriter(transaction, spare))
            sink = Sink(keyring.master, lambda: writer, self._state.path, self._setup.remote.budget)
            stack.callback(sink.close)
            sink.packs()
            consistent = self._read(cut, keyring, sink, lambda: None, originals)
            commit = self._describe(cut, volumes, consistent, rescue.id)
            file_list = cut.draft.onto(FileList())
            commit, _ = SnapshotWriter(transaction, writer, lambda: None).write(
                file_list, commit, None
            )
            rescue.publish(transaction, commit)
        return commit


def _fingerprint(cut: Cut, disk: walk.LiveVolumes) -> str:
    hasher = xxhash.xxh3_128()
    for key in sorted({*cut.differing, *cut.draft.changed}):
        found = disk.stat(key)
        hasher.update(key + (records.signature(found) if found else b""))
    return hasher.hexdigest()
