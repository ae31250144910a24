"""A cut: reading what changed, pass after pass, until the result is of one instant.

A pass first finds the files that processes hold for writing, then takes the change list, and then
compares all of those files with the draft. consistency.py says when a pass proves the result.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from backends.clock import Clock
from snapshots.history import records
from snapshots.history.file_list import Draft, FileList
from snapshots.history.records import Record
from snapshots.progress import Advance, Progress
from snapshots.save.consistency import NO_EVIDENCE, Evidence, is_consistent
from snapshots.save.lockstep import Agree, paused_together
from snapshots.save.native.chunker import Chunker
from snapshots.save.native.copies import Originals
from snapshots.save.native.file_reader import FileReader
from snapshots.save.native.held import HeldFiles
from snapshots.save.native.reading import Differs, comparer
from snapshots.save.native.renames import keep_renamed
from snapshots.save.native.sink import Sink, SpoolFull
from snapshots.save.native.walk import LiveVolumes, StatDiff, sweep
from snapshots.save.native.written_ranges import ReadPutOff, WrittenRanges
from snapshots.save.reason import Reason
from volumes import changes
from volumes.changes import ChangeList, ChangeSource
from volumes.device import Device
from volumes.pausing.pauser import CannotPause, Pause, Pauser
from volumes.volume import PathKey
from volumes.writers import ASYNC_DIRECT, MAPPED

ALWAYS_SCANNED = 2000  # entries, which take about 10 ms
_PASSES_BEFORE_A_PAUSE = 3
_PASSES_WITHOUT_A_PAUSE = 5
_DOUBTED_PAUSES = 6
_DIRECT_WRITES_S = 0.1
_TRACED_SPOOL_BYTES = 2 << 20


@dataclass(frozen=True)
class Sources:
    """Where a cut learns what may have changed. These are kept from one cut to the next."""

    disk: LiveVolumes
    source: ChangeSource
    held: HeldFiles
    clock: Clock
    linked_outside: Sequence[PathKey] = ()
    ranges: WrittenRanges | None = None
    device: Device | None = None


class Cut:
    """One attempt to capture the volumes. It collects their changes in a draft of the file list."""

    def __init__(
        self,
        sources: Sources,
        file_list: FileList,
        doubted: set[PathKey],
        events: ChangeList,
        reason: Reason,
    ) -> None:
        """Makes the first pass's comparison. `events` gains all that this cut must look at, so
        that nothing is forgotten if the cut fails. `doubted` files may differ from their records
        although their stat is the same.
        """
        self._reason = reason
        self._sources = sources
        self._held = sources.held
        self.events = events
        self.draft = Draft(file_list)
        self._reader = FileReader(
            sources.disk, sources.held, self.draft, events, set(doubted), sources.ranges
        )
        self.was_paused = False
        self.read_bytes = 0
        self.files_slipped = False  # one that was renamed during the last pass may be missing
        self._late = ChangeList()
        self._removed: dict[PathKey, Record] = {}
        self._holes: set[int] = set()
        self._complete = False  # the last pass looked at everything that could have changed
        self._began = self.at = self._moment()  # every write before `at` is in the draft
        self._diff = self._next_diff(first=True, proving=reason.is_thorough)

    def _moment(self) -> float:
        return self._sources.clock.monotonic()

    @property
    def doubted(self) -> set[PathKey]:
        return self._reader.doubted

    @property
    def volumes_in_use(self) -> set[str]:
        keys = {key.partition(b"/")[0] for key in self._diff.differing}
        keys |= {name for name, (entries, _) in self.draft.totals.items() if entries}
        return {key.decode() for key in keys}

    def adds_anything(self, seed: int) -> bool:
        """Whether anything was added or changed. Deletions alone leave nothing to rescue."""
        if self._diff.differing or self._content_differs(seed):
            return True
        return any(
            b"/" in key and self.draft.get(key) not in (None, self.draft.base.get(key))
            for key in self.draft.changed
        )

    @property
    def read_everything(self) -> bool:
        return not self._reader.unread

    @property
    def leftover(self) -> ChangeList:
        """The keys that a later cut must check.

        Held files are among them, since a file may be closed under another name.
        """
        self._late.add(ChangeList(dict.fromkeys(self._held.keys, 0) | self._reader.unread))
        return self._late

    @property
    def differing(self) -> list[PathKey]:
        return list(self._diff.differing)

    def _next_diff(self, *, first: bool = False, proving: bool = False) -> StatDiff:
        """Compare by stat whatever may have changed.

        Where /proc hides the app, a pass is complete only if it checks every file. The pass does so
        when `proving`, and also when no event says that the pass will find a change anyway.
        """
        sources, held, self._began = self._sources, self._held, self._moment()
        if sources.device and not self._reader.paused:
            sources.device.write_back()
        was_held, was_hidden = held.keys, held.app_hidden
        held.scan(sources.disk, self.draft)
        if any(how & ASYNC_DIRECT for how in held.keys.values()):
            held.filesystems.await_direct_writes(sources.clock, _DIRECT_WRITES_S)
        self._drain_events()
        new_events, self._late = self._late, ChangeList()
        new_events.incomplete |= was_hidden and not held.app_hidden
        proving |= not (first or new_events.keys)
        for key, flags in new_events.keys.items():
            if flags & changes.CLOSED:
                held.note_closed(self.draft.get(key))
        silent = dict.fromkeys([*was_held, *sources.linked_outside, *held.keys], 0)
        for key, how in held.keys.items():
            if how & MAPPED or not held.filesystems.stamps_stores(key):
                self.doubted.add(key)
        suspects = [*self.doubted, *(sources.ranges.settle(self.draft) if sources.ranges else ())]
        for more in (silent | dict.fromkeys(suspects, changes.REREAD), self._reader.unread):
            new_events.add(ChangeList(more))
            self.events.add(ChangeList(more, new_events.incomplete))
        events, self._reader.unread = self.events if first else new_events, {}
        if events.incomplete:
            sources.source.begin_scan()
        # A write through a hard link that came and went is shown by no event and no holder.
        small = sum(entries for entries, _ in self.draft.totals.values()) <= ALWAYS_SCANNED
        unannounced = events.incomplete or (held.app_hidden and proving)
        everything = unannounced or (small and proving)
        self._complete = everything or not (held.app_hidden or small)
        keys = self._unstamped() | events.keys if unannounced else events.keys
        written = {key for key, flags in keys.items() if flags & changes.WRITTEN}
        diff = StatDiff(sources.disk, self.draft, written | silent.keys())
        diff.run(keys, everything=everything)
        sources.source.forget(key for key in diff.gone_folders if self.draft.children(key) is None)
        self._reader.doubted = {key for key in self.doubted if self._is_file(key, diff)}
        self._removed |= diff.removed
        return diff

    def _unstamped(self) -> dict[PathKey, int]:
        """The files on file systems where an unchanged stat does not prove unchanged content."""
        filesystems = self._held.filesystems
        return {
            folder + b"/" + name: changes.REREAD
            for folder, children in (self.draft.folders() if filesystems.unstamped else ())
            if folder and not filesystems.stamps_stores(folder)
            for name, record in children.items()
            if records.is_file(record)
        }

    def _is_file(self, key: PathKey, diff: StatDiff) -> bool:
        record = self.draft.get(key)
        return key in diff.differing or (record is not None and records.is_file(record))

    def is_unsaved(self, seed: int) -> bool:
        """Whether anything is unsaved. Reads only as much as it takes to tell; sends nothing."""
        folder_times = self._reason.counts_folder_times(self._sources.disk.excludes)
        if not self._diff.only_folder_times or (folder_times and self.draft.edits):
            return True
        edits = self.draft.edits
        return self._content_differs(seed) or self.draft.edits != edits

    def _content_differs(self, seed: int) -> bool:
        chunker = comparer(seed)
        chunker.holes = self._holes  # a record with new holes but no new data may enter the draft
        try:
            self._read(chunker)
        except Differs:
            return True
        return False

    def run(
        self,
        seed: int,
        sink: Sink,
        pauser: Pauser | None,
        check: Callable[[], None],
        progress: Progress,
        *,
        resend: bool,
        originals: Originals | None,
        budget_s: float,
        agree: Agree,
        busy: bool = False,
    ) -> Evidence:
        """Read and send the changes, and return what the last pass showed.

        `budget_s` limits the time for passes after the second. `busy` says that the last cut needed
        a pause, so that more passes before this one's are likely to be wasted.
        """
        self._reader.resent = set() if resend else None
        self._reader.originals = originals
        if self._sources.ranges:  # what a pass reads is mostly final, so it may as well be sent
            sink.spool.most_memory = _TRACED_SPOOL_BYTES
        chunker = Chunker(seed, sink.add, lambda _: None)
        chunker.holes, chunker.on_edit = self._holes, partial(_note_edit, sink)
        with progress("Saving", self._bytes_to_read()) as advance:
            self._first_pass(seed, sink, chunker, check, advance)
            sink.defer, chunker.on_read = True, lambda _: check()
            was_quick = self._moment() - self._began <= budget_s
            hurry = bool(busy and pauser) and was_quick and self._writes_go_on()
            evidence = self._later_passes(seed, sink, chunker, pauser, budget_s, agree, hurry)
        if not is_consistent(evidence):
            self._drain_events()
            self.files_slipped = keep_renamed(self.draft, self._removed, self.events, self._late)
        self.read_bytes += chunker.read_bytes
        sink.finish(self.draft.unsealed(), self._holes, check, progress)
        self.draft.seal()
        return evidence

    def _bytes_to_read(self) -> int:
        diff = self._diff
        suspects = filter(None, map(self._sources.disk.stat, diff.suspects - diff.differing.keys()))
        return sum(diff.differing.values()) + sum(min(s[6], s.st_blocks * 512) for s in suspects)

    def _first_pass(
        self, seed: int, sink: Sink, chunker: Chunker, check: Callable[[], None], advance: Advance
    ) -> None:
        """Stream files to the store. A file that changes while it is read goes to the spool."""
        done, watched = 0, None

        def on_read(size: int) -> None:
            nonlocal done, watched
            check()
            if watched != self._reader.reading:
                watched, sink.defer = self._reader.reading, False
            if (done + size) >> 20 != done >> 20:
                advance(max(0, done - sink.spool.size))
                if watched and not sink.defer and (found := self._sources.disk.stat(watched[0])):
                    sink.defer = found.st_ctime_ns != watched[1]
            done += size

        chunker.on_read = on_read
        self._reader.read_new(self._diff, seed, sink, on_read)
        self._read(chunker)
        sink.drain()

    def _later_passes(
        self,
        seed: int,
        sink: Sink,
        chunker: Chunker,
        pauser: Pauser | None,
        budget_s: float,
        agree: Agree,
        hurry: bool,
    ) -> Evidence:
        """Make passes until the draft is consistent. If the app keeps writing, pause it once.

        No cut of a round begins a pass before all have ended the last. So passes that all find
        nothing prove the instant between.
        """
        evidence = NO_EVIDENCE
        pauser = pauser if agree(pauser is not None) else None  # all must take the same steps
        give_up_at = self._moment() + budget_s
        for count in range(2, _PASSES_WITHOUT_A_PAUSE + 1):
            quiet = agree(evidence.found_nothing and evidence.all_read)
            overdue = not agree(not hurry if count == 2 else self._moment() <= give_up_at or quiet)
            if pauser and (count > _PASSES_BEFORE_A_PAUSE or overdue):
                may_put_off = self._reader.may_put_off
                for _ in range(_DOUBTED_PAUSES):
                    paused = self._paused_pass(seed, pauser, sink, chunker, agree)
                    if agree(not paused.doubted):
                        break
                # A doubted pass is still what a power cut could leave. No later one would be.
                if agree(is_consistent(replace(paused, doubted=False))):
                    return paused
                if agree(may_put_off == self._reader.may_put_off):  # no read was put off
                    pauser = None
                self._reader.may_put_off = False
            elif overdue and agree(not self._renames_go_on()):
                break
            if agree(is_consistent(evidence := self._pass(sink, chunker, proving=quiet))):
                return evidence
        return NO_EVIDENCE

    def _pass(self, sink: Sink, chunker: Chunker, *, proving: bool) -> Evidence:
        before = self.draft.edits
        self._diff = self._next_diff(proving=proving)
        compared = self.draft.edits
        # Excluded files may come and go in a folder without the commit being torn.
        folders_same = compared == before or self._sources.disk.excludes.custom
        stat_same = self._diff.only_folder_times and folders_same
        self._read(chunker)
        sink.drain()
        return Evidence(
            change_list_complete=self._complete,
            all_read=not self._reader.unread,
            found_nothing=bool(stat_same) and self.draft.edits == compared,
        )

    def _drain_events(self) -> None:
        self._late.add(new_events := self._sources.source.take())
        self.events.add(new_events)

    def _writes_go_on(self) -> bool:
        self._drain_events()
        return bool(self._late.keys)

    def _renames_go_on(self) -> bool:
        """Whether renames go on, in which case another pass may find a file that was missed."""
        self._drain_events()
        missed = self._diff.removed or self._reader.unread
        return bool(missed) and any(flags & changes.MOVED for flags in self._late.keys.values())

    def _paused_pass(
        self, seed: int, pauser: Pauser, sink: Sink, chunker: Chunker, agree: Agree
    ) -> Evidence:
        pauser.expect(self._sources.disk.path(self._reader.largest[1]), self._moment() - self.at)
        on_read, held, self.was_paused = chunker.on_read, False, True
        stops, doubted, began = suppress(CannotPause, ReadPutOff), False, self._moment()
        has_cache = bool(self._sources.device and self._sources.device.has_cache)
        with stops, sink.paused(), paused_together(pauser, agree, last=has_cache) as pause:
            self._reader.paused, chunker.on_read = True, lambda _: pause.check()
            self._diff = self._next_diff(proving=True)
            try:
                self._read(chunker)
            except ReadPutOff:
                self._reader.may_put_off = False
                raise
            except SpoolFull:
                pause.give_up(
                    "more changed than the state folder has room to copy. Give it more free space"
                )
            pause.confirm()
            if pause.holds_everyone:
                doubted = bool(pause.doubt)
            else:
                self._require_no_outsider(seed, pause)
            held = True
        self._reader.paused, chunker.on_read = False, on_read
        if has_cache:  # whose instant may come before the freeze
            self.at = min(self.at, began)
        return Evidence(
            change_list_complete=self._complete,
            all_read=not self._reader.unread,
            writers_held=held,
            doubted=doubted,
        )

    def _require_no_outsider(self, seed: int, pause: Pause) -> None:
        self._drain_events()
        held, disk, draft = self._held, self._sources.disk, self.draft
        if (
            self._late.keys
            or (self._late.incomplete and self._differs_by_stat())
            or held.any_changed(disk, draft, seed, self.doubted)
            or held.any_mapped_changed(disk, draft, seed)
        ):
            pause.give_up("something outside the app writes to the volumes. Stop that")

    def _differs_by_stat(self) -> bool:
        file_list = self.draft.onto(self.draft.base.frozen())
        return any(sweep(self._sources.disk, file_list, folder_times=False))

    def _read(self, chunker: Chunker) -> None:
        self._reader.read(self._diff, chunker)
        self.at = self._began


def _note_edit(sink: Sink, size: int) -> None:
    sink.edited_bytes += size
