"""Everything saved under a name, for readers that hold no lease."""

import heapq
import logging
from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

from snapshots.catalog import Catalog, Commit
from snapshots.errors import Damaged, HeadMissing, NoHistory, NoSuchSnapshot, WrongPassword
from snapshots.head import Head
from snapshots.history import History
from snapshots.keys import Keyring
from snapshots.remote import Remote
from snapshots.rescue import list_rescued
from snapshots.restic.transaction import Transaction
from snapshots.upkeep import retention

log = logging.getLogger(__name__)

T = TypeVar("T")


class Archive:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._history: History | None = None
        self._head: Head | None = None
        self._catalog = Catalog()
        self._fallback: str | None = None
        self._rescued: list[tuple[Commit, Transaction]] | None = None
        self.head_missing: HeadMissing | None = None
        try:
            seen = remote.read_head()
        except HeadMissing as error:
            # Rescued copies need no head, and may be all that is left.
            self.head_missing = error
            return
        if seen and seen.head.has_history:
            self._head = seen.head
            self._history = History.open(remote, seen.head.history)
            self._catalog = self._history.current_catalog(seen.head)
            if seen.head.commit == self._catalog.commits[-1].ref:
                self._fallback = seen.head.fallback

    def _rescues(self) -> list[tuple[Commit, Transaction]]:
        if self._rescued is None:
            known = self._history.keyring if self._history else None
            try:
                self._rescued = list_rescued(self._remote, known)
            except (Damaged, WrongPassword) as error:
                if known is None:
                    raise
                log.warning("Rescued copies are left out: %s", error)
                self._rescued = []
        return self._rescued

    def commits(self) -> list[Commit]:
        """Newest first. The history keeps its own order, whatever the nodes' clocks said."""
        rescued = sorted((c for c, _ in self._rescues()), key=lambda c: c.time, reverse=True)
        if self.head_missing and not rescued:
            raise self.head_missing
        history = reversed(self._catalog.commits)
        return list(heapq.merge(history, rescued, key=lambda c: c.time, reverse=True))

    def pins(self, now: datetime) -> dict[str, datetime]:
        """Until when each pinned commit stays."""
        pairs = retention.pins(self._catalog.commits, now)
        return {pinned.id: pinning.time + retention.PIN for pinned, pinning in pairs}

    def choose(self, at: str | datetime | None) -> Commit:
        """By id, the newest at a time, or with None the one that restore would take."""
        if isinstance(at, str):
            return self._by_id(at)
        if self.head_missing:
            raise self.head_missing
        commits = self._catalog.commits
        if not commits:
            raise NoHistory(
                f"Nothing is saved as {self._remote.url(self._remote.layout.name)}. "
                "Check RIDEALONG_STORE and RIDEALONG_NAME."
            )
        if at is None:
            return self._catalog.find(self._fallback or "") or commits[-1]
        for commit in reversed(commits):
            if commit.time <= at:
                return commit
        raise NoSuchSnapshot(
            f"Nothing was saved by {at.isoformat()}; the oldest commit is from "
            f"{commits[0].time.isoformat()}. Pick a later time."
        )

    def _by_id(self, prefix: str) -> Commit:
        commits = self.commits()
        matches = [c for c in commits if c.id.startswith(prefix)] or list(
            {c.restic_id: c for c in commits if c.restic_id.startswith(prefix)}.values()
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

    def read(self, commit: Commit, work: Callable[[Transaction], T]) -> T:
        """`work` runs again if gc moved the data under it."""
        history = self._history
        if history is None or self._head is None or commit.rescue:
            return work(next(t for c, t in self._rescues() if c.id == commit.id))

        def attempt(catalog: Catalog) -> T:
            if not catalog.find(commit.id):
                raise NoSuchSnapshot(f"gc forgot commit {commit.id} meanwhile. Pick another.")
            return work(history.begin(catalog))

        return history.reading(self._head, attempt)
