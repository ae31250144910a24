"""The native engine: it stays resident, and a commit costs what changed."""

import logging
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack

import xxhash

from snapshots import keys
from snapshots.catalog import Commit, SavedVolume
from snapshots.disk import inotify
from snapshots.disk.inotify import Events, Inotify
from snapshots.disk.volume import Volume
from snapshots.engine import Describe, Saved, Setup, announce_rescue, refuse_if_strict, rescue_for
from snapshots.errors import Damaged
from snapshots.guard import Guard
from snapshots.history import History
from snapshots.keys import Keyring
from snapshots.layout import new_id
from snapshots.lease import Lease
from snapshots.native import records, walk
from snapshots.native.cache import Tip
from snapshots.native.checkpoint import Snapshot
from snapshots.native.cut import Cut, Eyes
from snapshots.native.ledger import Ledger, Posting
from snapshots.native.mappings import Mappings
from snapshots.native.sink import Sink
from snapshots.native.stored import Stored
from snapshots.native.tree import Draft, Tree
from snapshots.repository.packs import PackWriter
from snapshots.rescue import Rescue

log = logging.getLogger(__name__)


class NativeEngine:
    incremental = True

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._config = setup.config
        self._state = setup.state
        self._watcher = Inotify(setup.config.excludes, setup.on_change)
        self._mappings = Mappings()
        self._ledger = Ledger(setup)
        self._events = Events(lost=True)  # those that no commit covers yet
        self._cut: Cut | None = None
        self._blind = False
        self._mapped: Set[bytes] = set()
        self._rescue: Rescue | None = None
        self.guard = Guard(setup.config, setup.state)

    @property
    def watch_problem(self) -> str | None:
        return self._watcher.problem

    @property
    def watching(self) -> bool:
        return self._watcher.whole

    @property
    def has_mappings(self) -> bool:
        tip = self._ledger.tip
        return bool(self._mapped or (self._blind and tip and tip.held_open))

    def watch(self) -> None:
        """Each folder is watched as it is listed."""

    def distrust_events(self) -> None:
        self._events.lost = True

    def distrust_history(self) -> None:
        self._ledger.resend = True

    def is_newly_mapped(self) -> bool:
        tip = self._ledger.tip
        return bool(tip and self._mappings.find(Draft(tip.tree)) - self._mapped)

    def close(self) -> None:
        self._watcher.close()

    def _disk(self, volumes: list[Volume] | None = None) -> walk.Disk:
        present = self._config.volumes if volumes is None else volumes
        return walk.Disk(present, self._config.excludes, self._watcher.watch)

    def sweep(self, *, folder_times: bool) -> Iterator[int]:
        tip = self._ledger.tip
        if tip and not self._events.lost and self._watcher.whole:
            for differing in walk.sweep(self._disk(), tip.tree, folder_times=folder_times):
                fresh = [key for key in differing if key not in self._events.keys]
                yield len(self._watcher.unannounced(fresh)) if fresh else 0

    def _begin(self, tip: Tip | None, events: Events, disk: walk.Disk, *, thorough: bool) -> Cut:
        eyes = Eyes(disk, self._watcher, self._mappings, self._setup.remote.clock)
        if tip is None:
            return Cut(eyes, Tree(), set(), set(), events, thorough=False)
        return Cut(eyes, tip.tree, tip.doubted, tip.held_open, events, thorough=thorough)

    def survey(self, history: History, lease: Lease, *, thorough: bool, folder_times: bool) -> bool:
        ledger, pauser, self._cut = self._ledger, self._setup.pauser, None
        self.guard.check_identities()
        self._events.lost |= ledger.catch_up(history, lease) or ledger.resend or not ledger.tip
        tip = ledger.tip
        if tip and ledger.resend:
            files = (key for key, record in tip.tree.walk() if records.is_file(record))
            self._events.keys = dict.fromkeys(files, inotify.REREAD) | self._events.keys
        # Where /proc does not show the app, any file that it has open may be mapped.
        self._blind = blind = pauser is not None and not pauser.sees_app
        cut = self._begin(tip, self._events, self._disk(), thorough=thorough or blind)
        self._cut, self._mapped = cut, cut.mapped
        self._check_filled(cut, history, lease)
        if tip is None or ledger.resend or tip.commit.consistency == "fuzzy":
            return True
        if cut.is_unsaved(keys.polynomial(history.keyring), folder_times=folder_times):
            return True
        self._settle(cut)
        ledger.adopt(cut, None)
        return False

    def _settle(self, cut: Cut) -> None:
        self._events, self._mapped, self._cut = cut.leftover, cut.mapped, None
        self.guard.may_be_empty = False

    def _check_filled(self, cut: Cut, history: History, lease: Lease) -> None:
        def mostly_back(volume: str) -> bool:
            """Its own files again, as opposed to an app's fresh start."""
            disk, prefix, back = self._disk(), volume.encode() + b"/", []
            for key, record in cut.draft.base.walk():
                if key.startswith(prefix) and records.is_file(record):
                    found = disk.stat(key)
                    looks = found and records.looks(records.signature(found))
                    back.append(looks == records.looks(record))
            return sum(back) * 2 > len(back)

        tip = self._ledger.tip
        newest = tip.commit if tip else None if self._ledger.resend else history.newest(lease)
        self.guard.check_filled(newest, cut.volumes_in_use, mostly_back)

    def _read(
        self, cut: Cut, keyring: Keyring, sink: Sink, check: Callable[[], None], *, resend: bool
    ) -> bool:
        config, done = self._config, 0
        with self._setup.progress("Saving", cut.bytes_to_read) as advance:

            def on_read(size: int) -> None:
                nonlocal done
                check()
                if (done + size) >> 20 != done >> 20:
                    advance(done)
                done += size

            consistent = cut.run(
                keys.polynomial(keyring),
                sink,
                None if config.consistency == "off" else self._setup.pauser,
                on_read,
                resend=resend,
                budget_s=0 if config.consistency == "off" else config.window_s / 8,
                folder_times=not config.excludes.custom,
            )
        cut.draft.seal()
        return consistent

    def _describe(
        self, cut: Cut, volumes: list[Volume], consistent: bool, rescue: str | None = None
    ) -> Commit:
        record, totals = self._state.record, cut.draft.totals
        return Commit(
            id=new_id(),
            time=cut.at,
            kind="journal",
            consistency="consistent" if consistent else "fuzzy",
            restic_id=None,
            owner=record.owner,
            epoch=record.epoch,
            volumes=tuple(SavedVolume(v.name, v.real, *totals[v.name.encode()]) for v in volumes),
            rescue=rescue,
        )

    def commit(
        self, history: History, lease: Lease, describe: Describe, *, promised: bool
    ) -> Saved:
        cut, ledger, self._cut = self._cut, self._ledger, None
        assert cut
        with ExitStack() as stack:
            posting = Posting(ledger, self._setup, history, lease, stack)
            consistent = self._read(
                cut, history.keyring, posting.sink, lease.check, resend=ledger.resend
            )
            self._check_filled(cut, history, lease)
            refuse_if_strict(self._config, consistent=consistent)
            commit = self._describe(cut, list(self._config.volumes), consistent)
            try:
                commit = posting.post(cut, commit, describe, hurried=not promised)
            except Damaged:
                ledger.resend = True  # the journal is harmed, and the volumes can do without it
                raise
        self._state.jot(commit=commit.id, pending=None)
        self._settle(cut)
        if commit.kind == "checkpoint":
            ledger.store_cache(always=False)
        return Saved(commit, len(cut.draft.changed), consistent or not cut.files_slipped)

    def tend(
        self, history: History, lease: Lease, check: Callable[[], None], *, last: bool
    ) -> None:
        if last:
            self._ledger.store_cache(always=True)
        pending = bool(lease.head.journal)
        self._ledger.tend(history, lease, check, last=last)
        if last and pending:
            self._ledger.store_cache(always=True)

    def restored(self, source: Stored) -> None:
        self._ledger.tip = Tip(source.commit, source.tree, source.known, set(), set())
        self._ledger.store_cache(always=True)

    def rescue(self, keyring: Keyring, saved: Set[str]) -> None:
        volumes = [volume for volume in self._config.volumes if volume.identity()]
        disk, tip = self._disk(volumes), self._ledger.tip
        self._events.lost = True
        if tip and tip.commit.id in saved:
            cut = self._begin(tip, self._events, disk, thorough=True)
            if not cut.adds_anything(keys.polynomial(keyring)):
                return
        cut = self._begin(None, Events(lost=True), disk, thorough=True)
        fingerprint = f"{keyring.key_id[:16]}:{_fingerprint(cut, disk)}"
        if not cut.volumes_in_use or (fingerprint == self._state.record.rescued and not cut.mapped):
            return
        self._rescue = rescue_for(self._setup, keyring, self._rescue)
        with ExitStack() as stack:
            transaction = stack.enter_context(self._rescue.begin().undone_on_failure())
            writer = stack.enter_context(PackWriter(transaction))
            stack.callback((sink := Sink(keyring.master, lambda: writer)).close)
            sink.packs()
            consistent = self._read(cut, keyring, sink, lambda: None, resend=False)
            commit = self._describe(cut, volumes, consistent, self._rescue.id)
            tree = cut.draft.onto(Tree())
            commit, _ = Snapshot(transaction, writer, lambda: None).write(tree, commit, None)
            self._rescue.publish(transaction, commit)
        self._state.note(
            rescued=fingerprint if consistent and not self._may_be_mapped(cut) else None
        )
        announce_rescue(commit)

    def _may_be_mapped(self, cut: Cut) -> bool:
        tip = self._ledger.tip
        return bool(cut.mapped or (tip and tip.held_open & cut.held_open))


def _fingerprint(cut: Cut, disk: walk.Disk) -> str:
    hasher = xxhash.xxh3_128()
    for key in sorted({*cut.differing, *cut.draft.changed}):
        found = disk.stat(key)
        hasher.update(key + (records.signature(found) if found else b""))
    return hasher.hexdigest()
