"""Everything saved under a name, for readers that hold no lease."""

import heapq
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from backends.errors import BadSettings
from snapshots.errors import Damaged, HeadMissing, NoSuchSnapshot
from snapshots.history import rounds
from snapshots.history.archive import Listing, Touches, in_order, touches_of
from snapshots.history.catalog import ArchivedJournal, Catalog, Commit
from snapshots.history.head import Head
from snapshots.history.history import History
from snapshots.history.journal import Journal, JournalEntry
from snapshots.history.pack_index import PackIndex
from snapshots.history.reader import CommitReader, Earlier, open_commit
from snapshots.history.remote import Remote
from snapshots.history.rescue import list_rescued
from snapshots.history.transaction import Transaction
from snapshots.repository.keys import Keyring

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class StoredCommit:
    """Where a commit is to be read from."""

    transaction: Transaction
    index: PackIndex
    chain: Journal


Locate = Callable[[Commit], StoredCommit]


class SavedCommits:
    """Lists, chooses and opens a name's commits, including its rescued copies."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._history: History | None = None
        self._head: Head | None = None
        self._catalog = Catalog()
        self._journal: tuple[JournalEntry, ...] = ()
        self._listings: dict[str, Listing] = {}
        self._tried: set[str] = set()
        self._last_read: tuple[Head, Journal] | None = None  # of the archive
        self._fallback: str | None = None
        self._rescued: list[tuple[Commit, Transaction]] | None = None
        self.head_missing: HeadMissing | None = None
        self.broken: Damaged | None = None  # damage in the journal; earlier commits are listed
        try:
            seen = remote.read_head()
        except HeadMissing as error:
            # Rescued copies need no head, and may be all that is left.
            self.head_missing = error
            return
        if seen and seen.head.has_history:
            self._history = History.open(remote, seen.head.history)
            try:
                self._history.reading(seen.head, self._read_commits)
            except Damaged as error:
                if not self._catalog.commits:
                    raise
                self.broken = error

    def _read_commits(self, head: Head) -> None:
        assert self._history
        self._head = head
        self._fallback = head.fallback or rounds.passed_over_for(self._remote, head)
        catalog, chain = self._history.catalog(head), self._history.journal(head)
        self._catalog, self._journal = catalog, chain.entries
        chain.whole()

    def listings(self, journals: Sequence[ArchivedJournal]) -> dict[str, Listing]:
        """Those that have been read, which now include these unless they are damaged."""
        unread = [each for each in journals if each.name not in self._tried]
        if unread and self._history:
            self._tried.update(each.name for each in unread)
            self._listings |= self._history.archive.listings(unread)
            for lost in (each for each in unread if each.name not in self._listings):
                log.warning(
                    "The %d commits after %s are left out, since their listing is gone or damaged.",
                    *(lost.count, lost.base),
                )
        return self._listings

    def archived(self, since: datetime | None, until: datetime | None) -> list[ArchivedJournal]:
        return [
            each
            for each in self._catalog.archived
            if (not since or each.last >= since) and (not until or each.first <= until)
        ]

    def in_order(self, journals: Sequence[ArchivedJournal] = ()) -> list[Commit]:
        """Oldest first, with no rescued copies. Of the archive, it has at least `journals`."""
        latest = (entry.commit for entry in self._journal)
        return [*in_order(self._catalog, self.listings(journals)), *latest]

    def around(self, since: datetime | None, until: datetime | None) -> list[Commit]:
        """Like `in_order`, and complete in that span and for the commit before it."""
        earlier = [each for each in self._catalog.archived if since and each.last < since]
        return self.in_order([*earlier[-1:], *self.archived(since, until)])

    def touches(self) -> Iterator[tuple[str, str, Touches]]:
        """The journal's commits and those of the listings read: each predecessor, id and paths."""
        for archived in (each for each in self._catalog.archived if each.name in self._listings):
            assert self._history
            if listed := (listing := self._listings[archived.name]).touches():
                yield from zip((archived.base, *listed), listed, listed.values(), strict=False)
            else:
                chain = self._history.archive.journal(self._catalog, archived, listing.commits)
                yield from ((e.previous, e.commit.id, touches_of(e)) for e in chain.entries)
        yield from ((e.previous, e.commit.id, touches_of(e)) for e in self._journal)

    def _rescues(self) -> list[tuple[Commit, Transaction]]:
        if self._rescued is None:
            keyring = self._history.keyring if self._history else None
            self._rescued = list_rescued(self._remote, keyring)
        return self._rescued

    def commits(self, since: datetime | None = None, until: datetime | None = None) -> list[Commit]:
        """Newest first. The history keeps its order, whatever the clocks said."""
        rescued = sorted((c for c, _ in self._rescues()), key=lambda c: c.time, reverse=True)
        if self.head_missing and not rescued:
            raise self.head_missing
        history = reversed(self.around(since, until))
        merged = heapq.merge(history, rescued, key=lambda c: c.time, reverse=True)
        return [c for c in merged if (since or c.time) <= c.time <= (until or c.time)]

    @property
    def labels(self) -> dict[str, list[str]]:
        """Those of each pinned commit."""
        found: dict[str, list[str]] = {}
        for label, pin in sorted(self._head.pins.items() if self._head else ()):
            found.setdefault(pin.commit or "", []).append(label)
        return found

    def choose(self, at: str | datetime | None) -> Commit:
        """Choose by id, label or time. With None, choose the commit that restore would take."""
        if isinstance(at, str):
            return self._by_id(at)
        if self.head_missing:
            raise self.head_missing
        commits = self.around(at, at) if at else self.in_order()
        if not commits:
            raise self._remote.no_history()
        if self.broken and (at is None or at >= commits[-1].time):
            raise self.broken
        if at is None:
            return next((c for c in commits if c.id == self._fallback), commits[-1])
        for commit in reversed(commits):
            if commit.time <= at:
                return commit
        raise NoSuchSnapshot(
            f"Nothing was saved by {at.isoformat()}; the oldest commit is from "
            f"{commits[0].time.isoformat()}. Pick a later time."
        )

    def _by_id(self, text: str) -> Commit:
        """A whole id comes before a label, and a label before the start of an id."""
        if found := next((c for c in self.in_order() if c.id == text), None):
            return found
        pin = self._head.pins.get(text) if self._head else None
        if not (pin or re.fullmatch("[0-9a-fA-F]{4,64}", text)):
            raise BadSettings(
                f"{text!r} is neither a commit's id, nor a label that `ridealong snapshots` shows, "
                "nor a time such as '2h ago', 'yesterday 14:00' or 2030-01-31T12:00:00Z."
            )
        commits, prefix = self.commits(), text.lower()
        if pin and not any(c.id == text for c in commits):
            if found := next((c for c in commits if c.id == pin.commit), None):
                return found
            state = f"is of commit {pin.commit}, which is lost" if pin.commit else "awaits a save"
            raise NoSuchSnapshot(f"The pin {text} {state}. See `ridealong snapshots`.")
        matches = [c for c in commits if c.id.startswith(prefix)] or list(
            {c.restic_id: c for c in commits if (c.restic_id or "").startswith(prefix)}.values()
        )
        if len(matches) != 1:
            raise NoSuchSnapshot(
                f"{len(matches) or 'No'} commits have an id that starts with {prefix}. "
                "Take a whole one from `ridealong snapshots`."
            )
        return matches[0]

    @property
    def keyring(self) -> Keyring:
        if self._history is None:
            raise self._remote.head_missing()
        return self._history.keyring

    def read(self, commit: Commit, work: Callable[[CommitReader], T]) -> T:
        """Open the commit and run `work`, again if the owner moved the data meanwhile."""

        def attempt(locate: Locate) -> T:
            found = locate(commit)
            return work(open_commit(found.transaction, found.chain, lambda: None, found.index))

        return self.reading(attempt)

    def reading(self, work: Callable[[Locate], T]) -> T:
        """Run `work`, again if the owner moved the data meanwhile."""

        def rescued(commit: Commit) -> StoredCommit:
            transaction = next(t for c, t in self._rescues() if c.id == commit.id)
            return StoredCommit(transaction, PackIndex(transaction), Journal(commit))

        if (history := self._history) is None or self._head is None:
            return work(rescued)

        def attempt(head: Head) -> T:
            catalog = history.catalog(head)
            transaction, index = _with_lenient_index(history, catalog, None)

            def locate(commit: Commit) -> StoredCommit:
                if commit.rescue:
                    return rescued(commit)
                return StoredCommit(transaction, index, self._chain_to(history, head, commit))

            return work(locate)

        return history.reading(self._head, attempt)

    def _chain_to(self, history: History, head: Head, commit: Commit) -> Journal:
        catalog = history.catalog(head)
        if found := catalog.find(commit.id):
            return Journal(found)
        if commit.id in head.journal:
            return history.journal(head).through(commit.id)
        if self._last_read and commit in self._last_read[1].commits and self._last_read[0] == head:
            return self._last_read[1].through(commit.id)
        near = [each for each in catalog.archived if each.first <= commit.time <= each.last]
        if archived := history.archive.find(replace(catalog, archived=tuple(near)), commit.id):
            self._last_read = head, archived[1]
            return archived[1]
        raise NoSuchSnapshot(f"Commit {commit.id} was forgotten meanwhile. Pick another.")


def _with_lenient_index(
    history: History, catalog: Catalog, scratch: Path | None
) -> tuple[Transaction, PackIndex]:
    transaction = history.begin(catalog)
    return transaction, PackIndex(transaction, scratch, partial(history.listed, "index"))


def open_for_reading(
    history: History,
    catalog: Catalog,
    chain: Journal,
    check: Callable[[], None],
    scratch: Path | None = None,
    earlier: Earlier | None = None,
) -> CommitReader:
    """Like `open_commit`, but reads restic's index files if a stock prune replaced the catalog's.

    Every blob is still authenticated and checked against its id.
    """
    transaction, index = _with_lenient_index(history, catalog, scratch)
    return open_commit(transaction, chain, check, index, earlier)
