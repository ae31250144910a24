"""A cut: reading what changed, pass after pass, until it is all of one instant.

A pass starts by draining the events. If it then finds nothing that differs from what has been read,
the draft is the volumes as they stood at that drain. So is the draft of a pass made while the app
is paused.
"""

import stat
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from backends.clock import Clock
from snapshots.disk import inotify
from snapshots.disk.inotify import Events, Inotify
from snapshots.disk.scan import Key
from snapshots.errors import FileError
from snapshots.native import records
from snapshots.native.chunker import Chunker
from snapshots.native.mappings import Mappings
from snapshots.native.reading import describe, read_file
from snapshots.native.records import Record
from snapshots.native.sink import SMALL_FILE, Sink, StagingFull
from snapshots.native.tree import MOST_ENTRIES, Draft, Tree
from snapshots.native.walk import Disk, Look, sweep
from snapshots.pausing import CannotPause, Pauser

_PASSES_BEFORE_A_PAUSE = 3
_PASSES_WITHOUT_ONE = 5


@dataclass(frozen=True)
class Eyes:
    """What outlives a cut."""

    disk: Disk
    watcher: Inotify
    mappings: Mappings
    clock: Clock


class _Differs(Exception):
    pass


class Cut:
    def __init__(
        self,
        eyes: Eyes,
        tree: Tree,
        doubted: set[Key],
        held_open: set[Key],
        events: Events,
        *,
        thorough: bool,
    ) -> None:
        """`events` gains all that this cut takes, so that none is lost if it fails.

        A `thorough` one also reads files that may be mapped where /proc does not show it.
        """
        self._eyes = eyes
        self._events = events
        self._thorough = thorough
        self._on_read: Callable[[int], None] = lambda _: None
        self._again: dict[Key, int] = {}
        self.draft = Draft(tree)
        self.doubted = set(doubted)
        self.held_open = set(held_open)
        self.mapped: set[Key] = set()
        self._late = Events()
        self._open_inodes: set[bytes] = set()
        self.files_slipped = False  # one that was renamed during the last pass may be missing
        self.at = eyes.clock.now()  # every write before this is in the draft
        self._look = self._next_look(first=True)

    @property
    def volumes_in_use(self) -> set[str]:
        keys = {key.partition(b"/")[0] for key in self._look.differing}
        keys |= {name for name, (entries, _) in self.draft.totals.items() if entries}
        return {key.decode() for key in keys}

    @property
    def bytes_to_read(self) -> int:
        return sum(self._look.differing.values())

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
        """What a later cut must still look at."""
        self._late.add(Events(self._again))
        return self._late

    @property
    def differing(self) -> list[Key]:
        return list(self._look.differing)

    def _next_look(self, *, first: bool = False) -> Look:
        eyes, moment = self._eyes, self._eyes.clock.now()
        news, self._late = self._late, Events()
        news.add(eyes.watcher.take())
        self._events.add(news)
        events = self._events if first else news
        if events.lost:
            eyes.watcher.begin_scan()
        for key, flags in events.keys.items():
            if flags & inotify.CLOSED:
                self.held_open.discard(key)
            elif flags & inotify.MODIFIED:
                self.held_open.add(key)
        was_mapped, self.mapped = self.mapped, eyes.mappings.find(self.draft)
        silent = self.mapped | was_mapped | (self.held_open if self._thorough else set())
        # An event would have told of a write in the same tick as our read.
        if events.lost or self._thorough or not first:
            silent |= self.doubted
        keys = self._again | dict.fromkeys(silent, inotify.REREAD)
        for key, flags in events.keys.items():
            keys[key] = keys.get(key, 0) | flags
        self._again, self._looked_at = {}, moment
        # A file may be renamed while it is open, or after a write that moved no timestamp.
        opened = filter(None, map(self.draft.get, self.held_open))
        self._open_inodes = {records.inode(record) for record in opened}
        written = {key for key, flags in keys.items() if flags & inotify.WRITTEN}
        look = Look(eyes.disk, self.draft, self.doubted | self.held_open | written).at(
            keys, everything=events.lost
        )
        eyes.watcher.forget(key for key in look.gone_folders if self.draft.children(key) is None)
        self.held_open = {key for key in self.held_open if self._is_file(key, look)}
        self.doubted = {key for key in self.doubted if self._is_file(key, look)}
        return look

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
        def stop(*_: object) -> None:
            raise _Differs

        try:
            self._read(Chunker(seed, stop, lambda _: None))
        except _Differs:
            return True
        return False

    def run(
        self,
        seed: int,
        sink: Sink,
        pauser: Pauser | None,
        on_read: Callable[[int], None],
        *,
        resend: bool,
        budget_s: float,
        folder_times: bool,
    ) -> bool:
        """True if the draft is consistent. `budget_s` limits the passes after the second."""
        clock = self._eyes.clock
        chunker = Chunker(seed, sink.add, lambda size: self._on_read(size))
        self._on_read, chunker.resend = on_read, resend
        self._read_new(seed, sink)
        self._read(chunker)
        sink.drain()
        give_up_at = clock.monotonic() + budget_s
        for count in range(2, _PASSES_WITHOUT_ONE + 1):
            if pauser and (
                count > _PASSES_BEFORE_A_PAUSE or (count > 2 and clock.monotonic() > give_up_at)
            ):
                if self._while_paused(pauser, sink, chunker):
                    return True
                pauser = None
            elif count > 2 and clock.monotonic() > give_up_at and not self._slipped():
                break
            edits = self.draft.edits
            self._look = self._next_look()
            settled = self._look.only_folder_times and not (
                folder_times and self.draft.edits != edits
            )
            edits = self.draft.edits
            self._read(chunker)
            sink.drain()
            if settled and self.draft.edits == edits and not self._again:
                return True
        self.files_slipped = self._slipped()
        return False

    def _slipped(self) -> bool:
        """Whether a file that the last look found gone has turned up under another name."""
        self._late.add(self._eyes.watcher.take())
        self._events.add(self._late)
        look = self._look
        for key, flags in (
            self._late.keys.items() if look.donors or look.gone_folders or self._again else ()
        ):
            if flags & inotify.MOVED and (found := self._eyes.disk.stat(key)):
                inode = records.inode(records.signature(found))
                unread = self._again and self.draft.get(key) is None
                if (
                    unread
                    or inode in look.donors
                    or (flags & inotify.NEW_FOLDER and look.gone_folders)
                ):
                    return True
        return False

    def _while_paused(self, pauser: Pauser, sink: Sink, chunker: Chunker) -> bool:
        on_read, done = self._on_read, False
        with suppress(CannotPause), sink.staging(), pauser.paused() as pause:
            self._on_read = lambda _: pause.check()
            self._look = self._next_look()
            try:
                self._read(chunker)
            except StagingFull:
                pause.give_up("more changed than can be held in memory")
            pause.confirm()
            self._late.add(self._eyes.watcher.take())
            self._events.add(self._late)
            if self._late.keys or (self._late.lost and self._differs_by_stat()):
                pause.give_up("something outside the app writes to the volumes. Stop that")
            done = not self._again
        self._on_read = on_read
        sink.drain()
        return done

    def _differs_by_stat(self) -> bool:
        tree = self.draft.onto(self.draft.base.frozen())
        return any(sweep(self._eyes.disk, tree, folder_times=False))

    def _check_room(self, keys: Collection[Key]) -> None:
        count = sum(entries for entries, _ in self.draft.totals.values())
        if count + len(keys) > MOST_ENTRIES < count + sum(not self.draft.get(key) for key in keys):
            raise FileError(f"The volumes hold over {MOST_ENTRIES:,} entries. Exclude some.")

    def _read_new(self, seed: int, sink: Sink) -> None:
        """Small files with nothing to be compared to, which helpers can read by themselves."""
        look, draft, path = self._look, self.draft, self._eyes.disk.path
        if look.donors:
            return
        self._check_room(look.differing)

        def is_new(key: Key) -> bool:
            folder, _, name = key.rpartition(b"/")
            return (siblings := draft.children(folder)) is not None and name not in siblings

        def take(key: Key, read: tuple[bytes, bool] | None) -> None:
            if read:
                self._on_read(look.differing.pop(key))
                self._note_file(key, None, *read)
                draft.put(key, read[0])

        files = (
            (key, path(key), size)
            for key in list(look.differing)
            if (size := look.differing[key]) <= SMALL_FILE and key not in look.kinds and is_new(key)
        )
        sink.add_files(seed, files, take)

    def _read(self, chunker: Chunker) -> None:
        """What it has done is struck off the look, so after a failure the rest is still to do."""
        look = self._look
        todo = [*look.differing, *(look.suspects - look.differing.keys())]
        self._check_room(todo)
        for index, key in enumerate(todo):
            try:
                self._read_one(key, look, chunker)
            except (CannotPause, StagingFull):
                self._again |= dict.fromkeys(todo[index:], inotify.REREAD)
                raise
            look.suspects.discard(key)
        look.differing = {}
        self.at = self._looked_at

    def _read_one(self, key: Key, look: Look, chunker: Chunker) -> None:
        disk, draft = self._eyes.disk, self.draft
        if draft.children(key.rpartition(b"/")[0]) is None:
            return
        old, path = draft.get(key), disk.path(key)
        donor = old if old is not None and records.is_file(old) else None
        if look.donors and (found := disk.stat(key)):
            signed = records.signature(found)
            moved = look.donors.get(inode := records.inode(signed))
            if (
                moved
                and inode in look.sure_donors
                and moved.startswith(signed)
                and not chunker.resend
            ):
                draft.put(key, moved)  # its folder was renamed
                return
            donor = moved if moved and (not donor or records.inode(donor) != inode) else donor
        record: Record | None = None
        if look.kinds.get(key, stat.S_IFREG) != stat.S_IFREG:
            with suppress(FileNotFoundError):
                if (found := disk.stat(key)) and stat.S_IFMT(found.st_mode) == look.kinds[key]:
                    record = describe(path, found)
        elif read := read_file(path, chunker, donor):
            record = read[0]
            self._note_file(key, old, *read)
        if record is None:
            self._again[key] = inotify.TOUCHED
        elif record != old:
            draft.put(key, record)

    def _note_file(self, key: Key, old: Record | None, record: Record, racy: bool) -> None:
        (self.doubted.add if racy else self.doubted.discard)(key)
        self._eyes.mappings.note(key, record)
        flags = self._events.keys.get(key, 0)
        if records.inode(record) in self._open_inodes and not flags & inotify.CLOSED:
            self.held_open.add(key)
        silent = not flags & (inotify.MODIFIED | inotify.CLOSED)
        in_place = old is not None and records.inode(old) == records.inode(record)
        if silent and in_place and records.looks(old or b"") != records.looks(record):
            self.held_open.add(key)
