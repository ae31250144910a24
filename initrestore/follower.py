"""Bringing a copy up to the head, with no lease and no write to the store."""

import logging
from dataclasses import replace
from functools import lru_cache, partial

from backends.errors import DiskFull, RidealongError
from initrestore.decision import Decision, DiskState, StoreState, decide
from initrestore.findings import inspect_disk, is_ahead, newest_commit
from initrestore.local_copy import Check, LocalCopy
from snapshots.config import Config
from snapshots.errors import HistoryLost
from snapshots.history.catalog import ArchivedJournal, Catalog, Commit
from snapshots.history.head import Head
from snapshots.history.history import History
from snapshots.history.journal import Journal
from snapshots.history.lease import as_reported
from snapshots.history.remote import Remote
from volumes.differences import Differences
from volumes.errors import UnknownData, shown
from volumes.state import StateFolder

log = logging.getLogger(__name__)

_REMEDY = "Run `ridealong restore` on it, which loses nothing, or follow into an empty folder."


class Follower:
    """One step at a time. It refuses a disk that holds anything which only a rescue could save."""

    def __init__(self, config: Config, remote: Remote, state: StateFolder, copy: LocalCopy) -> None:
        self._config = replace(config, on_unknown_data="snapshot")  # refused here, in our words
        self._state = state
        self._copy = copy
        self._where = remote.url(remote.layout.name)
        self.clock = remote.clock
        # Or each poll would read a whole journal again.
        self._find_archived = lru_cache(2)(_in_the_archive)

    def step(
        self, history: History, seen: Head, check: Check, *, following: bool
    ) -> tuple[Commit, Differences]:
        """Make the volumes equal the commit that a restore would take now."""

        def attempt(head: Head) -> tuple[Commit, Differences]:
            disk = inspect_disk(self._config, as_reported(self._state.record, head))
            saved = StoreState(history.id, newest_commit(history, head), head.rollback)
            decision = decide(saved, disk, self._config, self._where)
            self._refuse_unsaved(decision, history, head, saved.newest, disk, check)
            chain = self._chain_to(history, head, head.rollback, head.fallback)
            if _names(chain.last_good, disk) != _names(saved.newest, disk):
                chain = self._chain_to(
                    history, head
                )  # the decision covers only the newest's volumes
            self._copy.notice_wiped(disk)
            commit, at = chain.last_good, self._copy.commit
            if decision is Decision.RESTORE:
                # An empty folder may be the owner's own, so it is not claimed before there is data.
                if not any(volume.entries for volume in commit.volumes):
                    return commit, Differences()
            elif at and at.id == commit.id:
                return commit, Differences()
            # A disk that held data may be the last copy of it, as a follower's may.
            held_data = decision not in (Decision.RESTORE, Decision.RESTORE_AGAIN)
            mark = partial(self._mark, history, commit, disk, following or held_data)
            return commit, self._copy.update(history, head, chain, disk, check, mark)

        history.forget_entries_before(seen)
        return history.reading(seen, attempt)

    def _refuse_unsaved(
        self,
        decision: Decision,
        history: History,
        head: Head,
        newest: Commit,
        disk: DiskState,
        check: Check,
    ) -> None:
        if decision is Decision.TAKE_OVER and is_ahead(disk.record, history, head):
            raise HistoryLost(
                f"{self._where} has gone back to before this copy's commit {disk.record.commit}, "
                f"so the copy may be the last of it. {_REMEDY}"
            )
        if decision in (Decision.RESTORE, Decision.RESTORE_AGAIN, Decision.TAKE_OVER):
            return
        record = disk.record
        at_risk = [v for v in self._config.volumes if v.name in _names(newest, disk) - disk.empty]
        unknown = (v for v in at_risk if record.volumes.get(v.name) != disk.identities[v.name])
        filled = next(unknown, at_risk[0])
        if record.following and record.history != history.id:
            raise HistoryLost(
                f"{self._where} has begun a new history, and {shown(filled.path)} may be the last "
                "copy of the old one. Keep what you need from it, and then empty it."
            )
        if decision is Decision.REPLACE_UNKNOWN:
            raise UnknownData(
                f"{shown(filled.path)} holds data of unknown origin, which a follower cannot "
                "rescue. Follow into an empty folder."
            )
        if record.ready and not record.clean and record.epoch == head.epoch:
            raise UnknownData(
                f"{shown(filled.path)} belongs to the owner of {self._where}, and may hold "
                f"unsaved work. {_REMEDY}"
            )
        own = self._chain_to(history, head, record.pending, record.commit)
        never_saved = (v.path for v in at_risk if v.name not in _names(own.last_good, disk))
        path = next(never_saved, None) or self._copy.first_unsaved(history, head, own, disk, check)
        if path:
            raise UnknownData(
                f"{shown(path)} may be unsaved work, which a follower cannot rescue. {_REMEDY}"
            )

    def _chain_to(self, history: History, head: Head, *commit_ids: str | None) -> Journal:
        """The way to the first of these commits that the history has, or else to its newest."""
        chain, catalog = history.journal(head), history.catalog(head)
        for commit_id in filter(None, commit_ids):
            if found := catalog.find(commit_id):
                return Journal(found)
            if commit_id in head.journal:
                return chain.through(commit_id)
            if archived := self._find_archived(
                history, catalog.commits, catalog.archived, commit_id
            ):
                return archived
        return chain if head.rollback else chain.whole()

    def _mark(self, history: History, commit: Commit, disk: DiskState, following: bool) -> None:
        record = self._state.record
        # A volume that stays empty may be the owner's own, and one that the commit lacks may hold
        # anything. Neither is ours to change later, unless it is a follower's copy already.
        ours = _names(commit, disk) - (disk.empty - {v.name for v in commit.volumes if v.entries})
        if record.following and record.history == history.id:
            ours |= {name for name, _ in record.volumes.items() & disk.identities.items()}
        mark = {
            "history": history.id,
            "partial": True,
            "following": following or (record.following and record.history == history.id),
            "ready": False,
            "clean": False,
            "boot_id": disk.boot_id,
            "volumes": {name: found for name, found in disk.identities.items() if name in ours},
        }
        if any(getattr(record, name) != value for name, value in mark.items()):
            order = commit.epoch, commit.time
            self._state.update(**mark, commit=commit.id, commit_order=order, pending=None)
        else:
            self._state.jot(commit=commit.id, commit_order=(commit.epoch, commit.time))


def _names(commit: Commit, disk: DiskState) -> set[str]:
    return {volume.name for volume in commit.volumes} & disk.identities.keys()


def _in_the_archive(
    history: History,
    checkpoints: tuple[Commit, ...],
    journals: tuple[ArchivedJournal, ...],
    commit_id: str,
) -> Journal | None:
    found = history.archive.find(Catalog(checkpoints, archived=journals), commit_id)
    return found[1] if found else None


class _WaitOver(Exception):
    pass


class Prefetch:
    """Following while a restore waits for the lease. Whatever fails is left to that restore."""

    def __init__(self, follower: Follower, until: float) -> None:
        self._follower = follower
        self._until = until
        self._given_up = False

    def step(self, history: History, head: Head, saved: StoreState, disk: DiskState) -> None:
        record = disk.record
        # Such a disk may be kept, or may be the only other copy of the newest commit.
        made_newest = saved.newest.id in (record.commit, record.pending) and not record.partial
        if self._given_up or (made_newest and disk.empty != disk.identities.keys()):
            return
        try:
            self._follower.step(history, head, self._check, following=False)
        except DiskFull:
            raise
        except _WaitOver:
            self._given_up = True
        except RidealongError as error:
            self._given_up = True
            log.info("Nothing more is fetched before the lease is taken.")
            log.debug("That is because: %s", error)

    def _check(self) -> None:
        if self._follower.clock.monotonic() > self._until:
            raise _WaitOver
