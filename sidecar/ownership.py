"""A sidecar's ownership of its name. A sidecar only continues the epoch that `restore` began."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from backends.errors import RidealongError
from sidecar.conditions import Conditions
from sidecar.head_report import HeadReport
from snapshots.errors import Damaged, Fenced, HeadMissing, NotRestored
from snapshots.history.catalog import Commit
from snapshots.history.head import CommitRef, Head, Keep, Term
from snapshots.history.history import History
from snapshots.history.lease import Lease, as_reported
from snapshots.history.remote import Remote
from snapshots.repository import keys
from volumes.errors import NewerFormat, shown
from volumes.host import linux
from volumes.state import StateFolder
from volumes.volume import Volume

log = logging.getLogger(__name__)


def require_restored(state: StateFolder, volumes: Sequence[Volume], owner: str | None) -> None:
    record, names = state.record, {volume.name for volume in volumes}
    if record.following:
        cause = "they are a follower's copy, which no restore has finished"
    elif not record.ready:
        cause = f"no restore has finished in {shown(state.path)}"
    elif names != record.volumes.keys():
        cause = f"they were restored as {', '.join(sorted(record.volumes))}"
    elif owner not in (None, record.owner):
        cause = f"they were restored for owner {record.owner}, not {owner}"
    elif not record.clean and record.boot_id != linux.boot_id():
        cause = "the machine went down while they were in use"
    else:
        return
    raise NotRestored(
        f"Refusing to save the volumes: {cause}. Run `ridealong restore` with the same settings."
    )


class Ownership:
    """Holds the lease and the open history. Both are None until `confirm` reaches the store."""

    def __init__(
        self,
        lease_ttl_s: float,
        keep: Keep,
        remote: Remote,
        state: StateFolder,
        report: HeadReport,
        conditions: Conditions,
    ) -> None:
        self._lease_ttl_s = lease_ttl_s
        self._keep = keep
        self.remote = remote
        self._state = state
        self._report = report.write_into
        self._conditions = conditions
        self._awaited_s = 0.0
        self.lease: Lease | None = None
        self.history: History | None = None

    @property
    def fenced(self) -> bool:
        return bool(self.lease and self.lease.fenced)

    @property
    def commit(self) -> CommitRef | None:
        return self.lease.head.commit if self.lease else None

    def confirm(self) -> tuple[History, Lease]:
        """Swap the head once, which proves ownership and decides any swap still in doubt."""
        record, remote = self._state.record, self.remote
        history_id = record.history
        assert history_id
        if self.lease is None:
            seen = remote.peek_head()
            if seen is None:
                raise remote.head_missing()
            self.lease = Lease(remote, seen, history_id, record.epoch)
            if (reported := as_reported(record, seen.head)) != record:
                self._state.note(pending=reported.pending)
                record = self._state.record
        lease = self.lease
        lease.check()
        self.history = self.history or History.open(remote, history_id)
        self.commit_on_this_thread()

        def hold(head: Head) -> Head:
            if not head.commit or head.commit.id not in (record.commit, record.pending):
                lease.give_up(
                    "the newest commit is not this disk's, so the store went back in time or "
                    "the state folder was copied"
                )
                lease.check()
            terms = replace(head.lease, released=False, ttl_s=self._lease_ttl_s)
            maintenance = replace(head.upkeep, keep=self._keep, keeps_drills=True)
            return self._report(replace(head, lease=terms, clean=False, upkeep=maintenance))

        lease.update(hold, patience_s=0)
        self.history.check_still_there(now=True)
        if lease.head.commit and lease.head.commit.id != record.commit:
            self._state.note(commit=lease.head.commit.id, pending=None)
        self._conditions.clear("lease")
        return self.history, lease

    def commit_on_this_thread(self) -> None:
        """A round saves each member on a thread of the round's own."""
        if (lease := self.lease) and self.history:
            lease.committer = threading.current_thread()
            lease.commit_is_blocked = partial(self.history.lock.is_awaited_by, lease.committer)

    @property
    def term(self) -> Term:
        return Term(self._state.record.history or "", self._state.record.epoch)

    def renew(self, *, urgent: bool) -> None:
        assert self.lease
        self.lease.update(self._report, patience_s=0, urgent=urgent)
        self._conditions.clear("lease")

    def release(self, patience_s: float, *, clean: bool) -> None:
        if self.lease:
            try:
                self.lease.release(patience_s, lambda h: replace(self._report(h), clean=clean))
            except RidealongError as error:
                log.warning("The lease was not released, and will expire instead: %s", error)

    def record_fence(self) -> Fenced:
        """Report that another owner has the name, and tell the next restore on this disk."""
        assert self.lease and self.lease.fenced
        self._conditions.fail("fence", self.lease.fenced)
        self._state.note(fenced=True)
        return self.lease.fenced

    def await_turn(self, save_s: float) -> None:
        """If the store spaces swaps, wait before reading files, so that the commit is fresh."""
        if (wait_s := self.remote.swap_wait_s() - save_s) > 0:
            self.remote.clock.sleep(wait_s)
            self._awaited_s += wait_s

    def working_time(self) -> float:
        """A clock that stands still while the saving thread waits for its turn to swap."""
        in_swaps_s = self.lease.committer_waited_s if self.lease else 0.0
        return self.remote.clock.monotonic() - self._awaited_s - in_swaps_s

    def newest(self) -> Commit | None:
        if self.history and self.lease:
            return self.history.newest(self.lease)
        return None

    def saved(self) -> set[str]:
        """The commits of this disk's history that the store can be shown to hold."""
        with suppress(HeadMissing, Damaged, NewerFormat):
            seen = self.remote.read_head()
            if seen and seen.head.has_history and seen.head.history == self._state.record.history:
                self.history = self.history or History.open(self.remote, seen.head.history)
                return self.history.reading(seen.head, self.history.commit_ids)
        return set()

    def keyring(self) -> keys.Keyring:
        """The keys for a rescue. They are new if the history is gone, so a rescue still works."""
        if self.history:
            return self.history.keyring
        try:
            return History.open(self.remote, self._state.record.history or "").keyring
        except Damaged:
            return keys.new_keyring(self.remote.password, self.remote.clock.now())
