"""A cut: reading what changed, pass after pass, until it is all of one instant.

A pass first finds the files that processes hold for writing, then drains the events, then looks at
all of those. If nothing differs from what has been read, the draft is the volumes as they stood
when the pass began. So is the draft of a pass made while the app is paused.
"""

import os
import stat
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from backends.clock import Clock
from snapshots import linux
from snapshots.disk import inotify
from snapshots.disk.inotify import Events, Inotify
from snapshots.disk.scan import Key
from snapshots.disk.writers import ASYNC_DIRECT, MAPPED, PROTECTED
from snapshots.errors import FileError
from snapshots.native import records
from snapshots.native.chunker import Chunker
from snapshots.native.held import HeldFiles
from snapshots.native.reading import Differs, comparer, describe, read_file
from snapshots.native.records import Record
from snapshots.native.renames import keep_renamed
from snapshots.native.sink import SMALL_FILE, Sink, SpoolFull
from snapshots.native.tree import MOST_ENTRIES, Draft, Tree
from snapshots.native.walk import Disk, Look, sweep
from snapshots.pausing import CannotPause, Pause, Pauser
from snapshots.progress import Advance, Progress

_PASSES_BEFORE_A_PAUSE = 3
_PASSES_WITHOUT_ONE = 5
_DIRECT_WRITES_S = 0.1
_WRITTEN_BACK_SINGLY = 64  # more files than this cost less with one syncfs
_TRIES_AT_A_FILE = 3


@dataclass(frozen=True)
class Sources:
    """Where a cut learns what may have changed. They are kept from one cut to the next."""

    disk: Disk
    watcher: Inotify
    held: HeldFiles
    clock: Clock
    linked_outside: Sequence[Key] = ()


class Cut:
    def __init__(
        self, sources: Sources, tree: Tree, doubted: set[Key], events: Events, *, thorough: bool
    ) -> None:
        """`events` gains all that this cut must look at, so that none is lost if it fails.

        `doubted` files may differ from their records with the same stat. A `thorough` cut trusts
        no silence of an app that /proc hides, even in its first pass.
        """
        self._sources = sources
        self._held = sources.held
        self.events = events
        self.draft = Draft(tree)
        self.doubted = set(doubted)
        self.files_slipped = False  # one that was renamed during the last pass may be missing
        self._again: dict[Key, int] = {}
        self._late = Events()
        self._removed: dict[Key, Record] = {}
        self._resent: set[Key] | None = None
        self._holes: set[int] = set()
        self._paused = self._complete = False
        self._reading: tuple[Key, int] | None = None
        self._largest: tuple[int, Key] = 0, b""
        self._began = self.at = self._moment()  # every write before `at` is in the draft
        self._look = self._next_look(first=True, proving=thorough)

    def _moment(self) -> float:
        return self._sources.clock.monotonic()

    @property
    def volumes_in_use(self) -> set[str]:
        keys = {key.partition(b"/")[0] for key in self._look.differing}
        keys |= {name for name, (entries, _) in self.draft.totals.items() if entries}
        return {key.decode() for key in keys}

    def adds_anything(self, seed: int) -> bool:
        """Deletions alone leave nothing to rescue."""
        if self._look.differing or self._content_differs(seed):
            return True
        return any(
            b"/" in key and self.draft.get(key) not in (None, self.draft.base.get(key))
            for key in self.draft.changed
        )

    @property
    def read_everything(self) -> bool:
        return not self._again

    @property
    def leftover(self) -> Events:
        """What a later cut must still look at. A held file may be closed under another name."""
        self._late.add(Events(dict.fromkeys(self._held.keys, 0) | self._again))
        return self._late

    @property
    def differing(self) -> list[Key]:
        return list(self._look.differing)

    def _next_look(self, *, first: bool = False, proving: bool = False) -> Look:
        """Where /proc hides the app, a pass proves something only if it checks every file. It does
        so if asked, or if no event says that it will find a change anyway.
        """
        sources, held, self._began = self._sources, self._held, self._moment()
        was_held, was_blind = held.keys, held.blind
        held.scan(sources.disk, self.draft)
        if any(how & ASYNC_DIRECT for how in held.keys.values()):
            held.filesystems.await_direct_writes(sources.clock, _DIRECT_WRITES_S)
        news, self._late = self._late, Events()
        news.add(sources.watcher.take())
        news.lost |= was_blind and not held.blind
        proving |= not (first or news.keys)
        for key, flags in news.keys.items():
            if flags & inotify.CLOSED:
                held.note_closed(self.draft.get(key))
        silent = dict.fromkeys([*was_held, *sources.linked_outside, *held.keys], 0)
        for key, how in held.keys.items():
            if how & MAPPED or not held.filesystems.stamps_stores(key):
                self.doubted.add(key)
        news.add(Events(silent | dict.fromkeys(self.doubted, inotify.REREAD)))
        news.add(Events(self._again))
        self.events.add(news)
        events, self._again = self.events if first else news, {}
        if events.lost:
            sources.watcher.begin_scan()
        everything = events.lost or (held.blind and proving)
        self._complete = everything or not held.blind
        keys = self._unstamped() | events.keys if everything else events.keys
        written = {key for key, flags in keys.items() if flags & inotify.WRITTEN}
        look = Look(sources.disk, self.draft, written | silent.keys())
        look.at(keys, everything=everything)
        sources.watcher.forget(key for key in look.gone_folders if self.draft.children(key) is None)
        self.doubted = {key for key in self.doubted if self._is_file(key, look)}
        self._removed |= look.removed
        return look

    def _unstamped(self) -> dict[Key, int]:
        """The files that a scan by stat does not clear."""
        filesystems = self._held.filesystems
        return {
            folder + b"/" + name: inotify.REREAD
            for folder, children in (self.draft.folders() if filesystems.unstamped else ())
            if folder and not filesystems.stamps_stores(folder)
            for name, record in children.items()
            if records.is_file(record)
        }

    def _is_file(self, key: Key, look: Look) -> bool:
        record = self.draft.get(key)
        return key in look.differing or (record is not None and records.is_file(record))

    def is_unsaved(self, seed: int, *, folder_times: bool) -> bool:
        """Reads no more than it takes to tell, and sends nothing."""
        if not self._look.only_folder_times or (folder_times and self.draft.edits):
            return True
        edits = self.draft.edits
        return self._content_differs(seed) or self.draft.edits != edits

    def _content_differs(self, seed: int) -> bool:
        chunker = comparer(seed)
        chunker.holes = self._holes  # a record may be taken that has new holes and no new data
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
        budget_s: float,
        folder_times: bool,
    ) -> bool:
        """True if the draft is consistent. `budget_s` limits the passes after the second."""
        self._resent = set() if resend else None
        chunker = Chunker(seed, sink.add, lambda _: None)
        chunker.holes = self._holes
        with progress("Saving", self._bytes_to_read()) as advance:
            self._first_pass(seed, sink, chunker, check, advance)
            sink.defer, chunker.on_read = True, lambda _: check()
            consistent = self._settle(seed, sink, chunker, pauser, budget_s, folder_times)
        if not consistent:
            self._keep_renamed()
        changed = (self.draft.get(key) for key in sorted(self.draft.changed))
        unsealed = [record for record in changed if isinstance(record, bytearray)]
        sink.finish(unsealed, self._holes, check, progress)
        self.draft.seal()
        return consistent

    def _bytes_to_read(self) -> int:
        look = self._look
        suspects = filter(None, map(self._sources.disk.stat, look.suspects - look.differing.keys()))
        return sum(look.differing.values()) + sum(min(s[6], s.st_blocks * 512) for s in suspects)

    def _first_pass(
        self, seed: int, sink: Sink, chunker: Chunker, check: Callable[[], None], advance: Advance
    ) -> None:
        """Files at rest stream to the store. One that changes as it is read goes to the spool."""
        done, watched = 0, None

        def on_read(size: int) -> None:
            nonlocal done, watched
            check()
            if watched != self._reading:
                watched, sink.defer = self._reading, False
            if (done + size) >> 20 != done >> 20:
                advance(max(0, done - sink.spool.size))
                if watched and not sink.defer and (found := self._sources.disk.stat(watched[0])):
                    sink.defer = found.st_ctime_ns != watched[1]
            done += size

        chunker.on_read = on_read
        self._read_new(seed, sink, on_read)
        self._read(chunker)
        sink.drain()

    def _settle(
        self,
        seed: int,
        sink: Sink,
        chunker: Chunker,
        pauser: Pauser | None,
        budget_s: float,
        folder_times: bool,
    ) -> bool:
        give_up_at, proving = self._moment() + budget_s, False
        for count in range(2, _PASSES_WITHOUT_ONE + 1):
            overdue = count > 2 and self._moment() > give_up_at and not proving
            if pauser and (count > _PASSES_BEFORE_A_PAUSE or overdue):
                pauser.expect(self._sources.disk.path(self._largest[1]), self._moment() - self.at)
                if self._while_paused(seed, pauser, sink, chunker):
                    return True
                pauser = None
            elif overdue and not self._renames_go_on():
                break
            edits = self.draft.edits
            self._look = self._next_look(proving=proving)
            settled = self._look.only_folder_times and not (
                folder_times and self.draft.edits != edits
            )
            edits = self.draft.edits
            self._read(chunker)
            sink.drain()
            proving = settled and self.draft.edits == edits and not self._again
            if proving and self._complete:
                return True
        return False

    def _drain_events(self) -> None:
        self._late.add(self._sources.watcher.take())
        self.events.add(self._late)

    def _renames_go_on(self) -> bool:
        """Then another pass may find a file that the last one missed."""
        self._drain_events()
        missed = self._look.removed or self._again
        return bool(missed) and any(flags & inotify.MOVED for flags in self._late.keys.values())

    def _keep_renamed(self) -> None:
        self._drain_events()
        unread = {key for key, flags in self._again.items() if flags & inotify.TOUCHED}
        kept = keep_renamed(self.draft, self._removed, self.events.keys, self._late.keys, unread)
        self.files_slipped = kept.elusive
        flags = inotify.REREAD | inotify.DELETED | (inotify.MOVED_OUT if kept.elusive else 0)
        self._late.add(Events(dict.fromkeys(kept.keys, flags)))

    def _while_paused(self, seed: int, pauser: Pauser, sink: Sink, chunker: Chunker) -> bool:
        on_read, done = chunker.on_read, False
        with suppress(CannotPause), sink.paused(), pauser.paused() as pause:
            self._paused, chunker.on_read = True, lambda _: pause.check()
            self._look = self._next_look(proving=True)
            try:
                self._read(chunker)
            except SpoolFull:
                pause.give_up(
                    "more changed than the state folder has room to copy. Give it more free space"
                )
            pause.confirm()
            self._require_no_outsider(seed, pause)
            done = not self._again
        self._paused, chunker.on_read = False, on_read
        return done

    def _require_no_outsider(self, seed: int, pause: Pause) -> None:
        self._drain_events()
        held, disk, draft = self._held, self._sources.disk, self.draft
        if (
            self._late.keys
            or (self._late.lost and self._differs_by_stat())
            or held.any_changed(disk, draft, seed, self.doubted, late=False)
            or held.any_mapped_changed(disk, draft, seed)
        ):
            pause.give_up("something outside the app writes to the volumes. Stop that")

    def _differs_by_stat(self) -> bool:
        tree = self.draft.onto(self.draft.base.frozen())
        return any(sweep(self._sources.disk, tree, folder_times=False))

    def _check_room(self, keys: Collection[Key]) -> None:
        count = sum(entries for entries, _ in self.draft.totals.values())
        if count + len(keys) > MOST_ENTRIES < count + sum(not self.draft.get(key) for key in keys):
            raise FileError(f"The volumes hold over {MOST_ENTRIES:,} entries. Exclude some.")

    def _write_back(self, keys: Collection[Key]) -> bool:
        """So that timestamps show a hidden app's next stores. True if each is left to its read."""
        if not self._held.blind or self._paused:
            return False
        if len(keys) > _WRITTEN_BACK_SINGLY:
            for path in self._sources.disk.tops.values():
                linux.syncfs(os.fsdecode(path))
        return len(keys) <= _WRITTEN_BACK_SINGLY

    def _read_new(self, seed: int, sink: Sink, on_read: Callable[[int], None]) -> None:
        """Small files with nothing to be compared to, which helpers can read by themselves."""
        look, draft, path = self._look, self.draft, self._sources.disk.path
        if look.donors or self._write_back(look.differing):
            return
        self._check_room(look.differing)
        held = self._held.keys

        def is_new(key: Key) -> bool:
            folder, _, name = key.rpartition(b"/")
            return (siblings := draft.children(folder)) is not None and name not in siblings

        def take(key: Key, record: bytes | None) -> None:
            if record:
                on_read(look.differing.pop(key))
                self._note_file(key, None, record)
                draft.put(key, record)

        new = [
            key
            for key, size in look.differing.items()
            if size <= SMALL_FILE and key not in look.kinds and key not in held and is_new(key)
        ]
        sink.add_files(seed, ((key, path(key), look.differing[key]) for key in new), take)
        self._held.forget_strangers(new, draft)

    def _read(self, chunker: Chunker) -> None:
        """What it has done is struck off the look, so after a failure the rest is still to do."""
        look, self._largest = self._look, (0, self._largest[1])
        todo = [*look.differing, *(look.suspects - look.differing.keys())]
        self._check_room(todo)
        write_back = self._write_back(todo)
        for index, key in enumerate(todo):
            try:
                self._read_one(key, look, chunker, write_back)
            except (CannotPause, SpoolFull):
                self._again |= dict.fromkeys(todo[index:], inotify.REREAD)
                raise
            look.suspects.discard(key)
        self._held.forget_strangers(look.differing, self.draft)
        look.differing = {}
        self.at = self._began

    def _read_one(self, key: Key, look: Look, chunker: Chunker, write_back: bool) -> None:
        disk, draft = self._sources.disk, self.draft
        if draft.children(key.rpartition(b"/")[0]) is None:
            return
        old, path = draft.get(key), disk.path(key)
        write_back |= self._needs_write_back(key) and not (self._paused or self._held.blind)
        chunker.resend = self._resent is not None and key not in self._resent
        for _ in range(_TRIES_AT_A_FILE):  # it may be replaced by an entry of another type
            if (found := disk.stat(key)) is None or stat.S_ISDIR(found.st_mode):
                break
            record: Record | None = None
            if stat.S_ISREG(found.st_mode):
                signed, self._reading = records.signature(found), (key, found.st_ctime_ns)
                donor = _donor(look, old, records.inode(signed))
                if donor and self._is_only_moved(key, look, donor, signed) and not chunker.resend:
                    draft.put(key, donor)
                    return
                if record := read_file(path, chunker, donor, write_back=write_back):
                    self._note_file(key, old, record)
            else:
                with suppress(FileNotFoundError):
                    record = describe(path, found)
            if record is not None:
                if record != old:
                    draft.put(key, record)
                return
        self._again[key] = inotify.TOUCHED

    def _needs_write_back(self, key: Key) -> bool:
        """Databases often map their file read-only. This costs less than always comparing it."""
        return self._held.blind or self._held.keys.get(key, 0) & (PROTECTED | MAPPED) == PROTECTED

    def _is_only_moved(self, key: Key, look: Look, donor: Record, signed: bytes) -> bool:
        """Its folder was renamed, and nothing else can have happened to it."""
        sure = records.inode(signed) in look.sure_donors and key not in self._held.keys
        return sure and donor.startswith(signed) and self._held.filesystems.stamps_stores(key)

    def _note_file(self, key: Key, old: Record | None, record: Record) -> None:
        flags, held = self.events.keys.get(key, 0), self._held
        in_place = old is not None and records.inode(old) == records.inode(record)
        grew = in_place and records.looks(old or b"") != records.looks(record)
        written = flags & (inotify.MODIFIED | inotify.CREATED) or grew
        unclosed = bool(written) and not flags & inotify.CLOSED and record != old
        doubted = held.note_read(key, record, unclosed=unclosed)
        doubted |= self._paused and self._needs_write_back(key)  # a pause has no time for one
        (self.doubted.add if doubted else self.doubted.discard)(key)
        self._largest = max(self._largest, (len(record), key))
        if self._resent is not None:
            self._resent.add(key)


def _donor(look: Look, old: Record | None, inode: bytes) -> Record | None:
    """The record that its content most likely follows from."""
    if old is not None and records.is_file(old):
        return old if records.inode(old) == inode else look.donors.get(inode, old)
    return look.donors.get(inode)
