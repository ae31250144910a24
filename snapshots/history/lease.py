"""Taking, keeping and losing a name.

The lease only decides when a successor may try. Safety comes from the swap: a successor
raises the epoch, after which no swap of a former owner can land.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from backends.errors import RidealongError, StoreUnavailable
from snapshots.errors import Fenced
from snapshots.history.head import FIRST_FORMAT, FORMAT, Head, LeaseTerms, Round, VersionedHead
from snapshots.history.remote import Remote
from snapshots.repository.layout import new_id
from volumes.errors import NewerFormat
from volumes.state import UNWRITABLE, StateRecord

RENEWALS_PER_TTL = 4
# After an outage, a live owner's lease has expired too. It tries again within this time.
OWNERS_TURN_S = 15.0
_RELEASE_WAIT_S = 2.0
_POLL_S = 0.05


@dataclass(frozen=True)
class LeaseRequest:
    owner: str
    holder: str
    ttl_s: float
    window_s: float
    user: str | None = None  # the CSI volume that the name is taken for


def wait_left_s(seen: VersionedHead | None, claim: LeaseRequest, watched_s: float) -> float:
    """How long until `claim` may take over, having seen this version stand for `watched_s`."""
    if seen is None or seen.head.lease.released:
        return 0.0
    if (seen.head.owner, seen.head.lease.holder) == (claim.owner, claim.holder):
        return 0.0
    return max(0.0, seen.head.lease.ttl_s - max(seen.age_s or 0.0, watched_s))


def taken_over(old: Head | None, claim: LeaseRequest, *, continuing: bool = False) -> Head:
    terms = LeaseTerms(claim.holder, claim.ttl_s, released=False)
    epoch = old.epoch + 1 if old else 1
    if old and (old.has_history or continuing):
        taken = replace(old, owner=claim.owner, epoch=epoch, lease=terms, nonce=new_id())
        return replace(taken, user=claim.user, deleted=None, mirror=None, owner_reads=FORMAT)
    # The history gets a new id. Otherwise a late write from an earlier first start, which never
    # committed, could land in our history.
    return Head(
        format=FIRST_FORMAT,
        history=new_id(),
        destroyed=False,
        owner=claim.owner,
        epoch=epoch,
        lease=terms,
        nonce=new_id(),
        commit=None,
        fallback=None,
        catalog=(),
        journal=(),
        clean=True,
        safe_as_of=None,
        window_s=claim.window_s,
        conditions={},
        gc_cycle=new_id(),
        user=claim.user,
        owner_reads=FORMAT,
    )


@dataclass(eq=False)
class _Update:
    change: Callable[[Head], Head]
    hurried: bool
    landed: threading.Event = field(default_factory=threading.Event)


class Lease:
    """The right to swap the head during one epoch. Threads may share it.

    Where the store takes only one swap a second, a renewal or a checkpoint must not use up a
    commit's turn. On such a store one swap carries all waiting updates, and every thread except
    `committer` first waits briefly to share a commit's swap.
    """

    def __init__(self, remote: Remote, seen: VersionedHead, history: str, epoch: int) -> None:
        self._remote = remote
        self._term = (history, epoch)
        self._lock = threading.Lock()
        self._waiting: list[_Update] = []
        self.committer: threading.Thread | None = None
        # True if the committer is waiting for the history's lock.
        self.commit_is_blocked: Callable[[], bool] = lambda: False
        self.committer_waited_s = 0.0  # the committer's total wait for turns to swap
        # A round that every member has recorded. The next swap, for whatever reason, says so.
        self.complete_round: Round | None = None
        self.seen = seen
        self.renewed_at = remote.clock.monotonic()
        self.fenced: Fenced | None = None
        self._observe(seen)

    @classmethod
    def take(
        cls,
        remote: Remote,
        old: VersionedHead | None,
        claim: LeaseRequest,
        *,
        continuing: bool = False,
    ) -> "Lease | None":
        """Take the lease in a new epoch. None if someone else changed the head first.

        Pass `continuing` only if `History.unfinished` has opened the history that `old` names.
        """
        new = taken_over(old.head if old else None, claim, continuing=continuing)
        return cls._swap_in(remote, old, new)

    @classmethod
    def borrow(cls, remote: Remote, old: VersionedHead) -> "Lease | None":
        """Start a new epoch but leave the lease released, so that a pod never waits for us."""
        terms = replace(old.head.lease, released=True)
        new = replace(old.head, epoch=old.head.epoch + 1, lease=terms, nonce=new_id(), mirror=None)
        return cls._swap_in(remote, old, new)

    @classmethod
    def _swap_in(cls, remote: Remote, old: VersionedHead | None, new: Head) -> "Lease | None":
        seen = remote.swap_head(old, new, remote.patience_s)
        if seen is None or seen.head.nonce != new.nonce:
            return None
        return cls(remote, seen, new.history, new.epoch)

    @property
    def head(self) -> Head:
        head = self.seen.head
        if head.round and head.round == self.complete_round:
            return replace(head, round=replace(head.round, complete=head.round.number, before=None))
        return head

    def _observe(self, seen: VersionedHead) -> None:
        self.seen = seen
        if (seen.head.history, seen.head.epoch) != self._term or seen.head.destroyed:
            # A command that borrows the name leaves it released, under its last owner's id.
            doubt = ", or a command such as gc did" if seen.head.lease.released else ""
            self.give_up(f"{seen.head.owner} took it over in epoch {seen.head.epoch}{doubt}")

    def give_up(self, reason: str) -> None:
        self.fenced = self.fenced or Fenced(
            f"This owner of {self._remote.layout.name} is fenced: {reason}. "
            "Replace this pod; `ridealong snapshots` lists unsaved work as rescued."
        )

    def check(self) -> None:
        if self.fenced:
            raise Fenced(*self.fenced.args)

    def update(
        self,
        change: Callable[[Head], Head],
        patience_s: float | None = None,
        *,
        hurried: bool = False,
        urgent: bool = False,
    ) -> None:
        """Swap in `change(head)`, which also renews the lease.

        An `urgent` update does not wait to share a commit's swap.

        If an earlier undecided swap turns out to have landed, `change` runs again on its result.
        """
        patience_s = self._remote.patience_s if patience_s is None else patience_s
        own, clock = _Update(change, hurried), self._remote.clock
        began, is_committer = clock.monotonic(), self.committer is threading.current_thread()
        if not (spacing_s := self._remote.swap_spacing_s):
            with self._lock:
                return self._swap(own, patience_s)
        self._waiting.append(own)
        try:
            if self.committer and not (is_committer or urgent):
                self._await_a_commit(own, spacing_s)
            with self._lock:
                if not own.landed.is_set():
                    clock.sleep(self._remote.swap_wait_s())
                if is_committer:
                    self.committer_waited_s += clock.monotonic() - began
                self._waiting.remove(own)  # or a later swap could carry it after it has failed
                self._swap(own, patience_s)
        finally:
            with suppress(ValueError):
                self._waiting.remove(own)

    def _await_a_commit(self, own: _Update, spacing_s: float) -> None:
        wait_s = min(2 * spacing_s, self.head.lease.ttl_s / RENEWALS_PER_TTL)
        for _ in range(round(wait_s / _POLL_S)):
            if self.commit_is_blocked() or own.landed.wait(_POLL_S):
                return

    def _swap(self, own: _Update, patience_s: float) -> None:
        while not own.landed.is_set():
            self.check()
            new, carried = own.change(self.head), [own]
            for other in list(self._waiting):
                if not other.landed.is_set():
                    with suppress(RidealongError):  # its own thread will meet that error
                        new = other.change(new)
                        carried.append(other)
            self.check()  # a change may have found that we are fenced
            new, hurried = replace(new, nonce=new_id()), all(u.hurried for u in carried)
            try:
                seen = self._remote.swap_head(self.seen, new, patience_s, hurried=hurried)
            except NewerFormat:
                self.give_up("a later version of ridealong took it over")
                continue
            if seen is None:
                raise self._remote.head_missing()
            self._observe(seen)
            if seen.head.nonce == new.nonce:
                self.renewed_at = self._remote.clock.monotonic()
                for update in carried:
                    update.landed.set()

    def release(self, patience_s: float, change: Callable[[Head], Head] = lambda h: h) -> None:
        self.update(lambda h: replace(change(h), lease=replace(h.lease, released=True)), patience_s)

    @contextmanager
    def released_on_failure(self) -> Iterator[None]:
        def release() -> None:
            with suppress(RidealongError):
                self.release(patience_s=0)

        try:
            yield
        except StoreUnavailable:
            raise
        except BaseException as error:
            # After a signal, a silent store gets only a moment. The lease then expires instead.
            (thread := threading.Thread(target=release, name="release", daemon=True)).start()
            thread.join(None if isinstance(error, Exception) else _RELEASE_WAIT_S)
            raise

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Renew the lease in the background. The holder's next swap reports any failure."""
        done = threading.Event()

        def renew() -> None:
            while not done.wait(self.head.lease.ttl_s / RENEWALS_PER_TTL):
                with suppress(RidealongError):
                    self.update(lambda head: head, patience_s=0)

        threading.Thread(target=renew, name="renew", daemon=True).start()
        try:
            yield
        finally:
            done.set()


def as_reported(record: StateRecord, head: Head) -> StateRecord:
    """The record, corrected from the head if the last sidecar could not write its state folder."""
    term = head.history, head.epoch, head.lease.holder
    ours = term == (record.history, record.epoch, record.id)
    if ours and head.commit and UNWRITABLE in head.conditions:
        return replace(record, pending=head.commit.id, clean=False)
    return record
