"""This disk's newest commit, and making the next: as a journal object, or as a checkpoint."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace as changed

from msgspec.structs import replace

from snapshots.errors import Damaged
from snapshots.history import delta, journal, local_list, reader
from snapshots.history.catalog import Commit, tally_after
from snapshots.history.file_list import FileList
from snapshots.history.history import History
from snapshots.history.lease import Lease
from snapshots.history.local_list import LastCommit
from snapshots.history.resume import spanning
from snapshots.history.transaction import Transaction
from snapshots.repository.packs import PackTable, PackWriter
from snapshots.repository.upload_log import CHECKPOINT_LOG, SAVE_LOG, UploadLog
from snapshots.save import checkpoint
from snapshots.save.checkpoint import SnapshotWriter
from snapshots.save.engine import EngineSetup, HeadEdit
from snapshots.save.guard import warn_of
from snapshots.save.limits import MOST_PACKED_CHUNKS, Limits, limits_for
from snapshots.save.losses import Loss
from snapshots.save.native.cut import Cut
from snapshots.save.native.sink import Sink
from snapshots.save.reason import Reason
from volumes.host import linux

log = logging.getLogger(__name__)

_CACHE_EVERY_S = 60.0


class Committer:
    """Holds this disk's last commit and its file list, and checkpoints them when due."""

    def __init__(self, setup: EngineSetup) -> None:
        self._setup = setup
        self._clock = setup.remote.clock
        self._lock = threading.Lock()  # guards `last_commit`, which the checkpoint thread copies
        self._cache_lock = threading.Lock()
        self._cached_at: float | None = None
        self._journal_began: float | None = None
        self.checkpoint_is_wanted = False
        self.last_commit = local_list.load(setup.state)
        self.resend = False
        self.uploads = UploadLog(setup.state.path / SAVE_LOG)
        self.checkpoint_uploads = UploadLog(setup.state.path / CHECKPOINT_LOG)

    @property
    def stored(self) -> FileList | None:
        """The file list whose chunks the next commit may reuse."""
        return self.last_commit.file_list if self.last_commit and not self.resend else None

    @property
    def limits(self) -> Limits:
        last_commit = self.last_commit
        return limits_for(last_commit.commit.volumes if last_commit else ())

    def catch_up(self, history: History, lease: Lease) -> bool:
        """Bring the file list to the head's commit. True if it was at another commit."""
        ref, last_commit = lease.head.commit, self.last_commit
        if (ref and ref.id) == (last_commit and last_commit.commit.id):
            return False
        with history.lock:
            self.last_commit = None
            try:
                self.last_commit = self._follow(history, lease, last_commit) if ref else None
            except Damaged as error:
                log.warning("The volumes will be saved afresh. %s", error)
                self.resend = True
        return True

    def _follow(self, history: History, lease: Lease, last_commit: LastCommit | None) -> LastCommit:
        chain = history.journal(lease.head).whole()
        transaction = history.begin(history.current(lease))
        if last_commit and last_commit.commit.id in (chain.base.id, *lease.head.journal):
            later = chain.entries[len(chain.through(last_commit.commit.id).entries) :]
            # The last sidecar's doubted files are unknown, so doubt all that it committed.
            keys = reader.replay(transaction, last_commit.file_list, later)
            _drop_superseded(last_commit)
            return changed(last_commit, commit=chain.last_good, doubted=last_commit.doubted | keys)
        found = reader.open_commit(transaction, chain, lease.check)
        keys = {change.key for entry in chain.entries for change in entry.changes()}
        keys |= last_commit.doubted if last_commit else set()
        last_commit = LastCommit(found.commit, found.file_list, found.snapshot_trees, keys)
        _drop_superseded(last_commit)
        return last_commit

    def adopt(
        self, cut: Cut, commit: Commit | None, snapshot_trees: reader.SnapshotTrees | None = None
    ) -> None:
        """Take the cut's file list as `commit`. With no commit, take only its doubted files."""
        with self._lock:
            if commit:
                cut.draft.adopt()
                snapshot_trees = snapshot_trees or (
                    self.last_commit.snapshot_trees if self.last_commit else None
                )
                if snapshot_trees:
                    keys = cut.draft.changed
                    folders = {key.rpartition(b"/")[0] for key in keys}
                    snapshot_trees.drop_superseded(cut.draft.base, (*keys, *folders))
                self.last_commit = LastCommit(commit, cut.draft.base, snapshot_trees, cut.doubted)
            elif self.last_commit:
                self.last_commit.doubted = cut.doubted

    def store_cache(self, *, always: bool) -> None:
        with self._cache_lock:
            now = self._clock.monotonic()
            due = always or self._cached_at is None or now - self._cached_at > _CACHE_EVERY_S
            if due and (last_commit := self._frozen()):
                local_list.store(self._setup.state, last_commit)
                self._cached_at = now
        linux.return_free_memory()  # this follows each checkpoint, which used much

    def _frozen(self) -> LastCommit | None:
        with self._lock:
            if (last_commit := self.last_commit) is None:
                return None
            trees = last_commit.snapshot_trees
            return changed(
                last_commit,
                file_list=last_commit.file_list.frozen(),
                snapshot_trees=trees and changed(trees, folders=dict(trees.folders)),
            )

    def checkpoint_if_due(
        self, history: History, lease: Lease, check: Callable[[], None], *, last: bool
    ) -> None:
        now, wanted = self._clock.monotonic(), self.checkpoint_is_wanted
        self.checkpoint_is_wanted = False
        if not lease.head.journal:
            self._journal_began = None
            return
        self._journal_began = self._journal_began or now
        overdue = now - self._journal_began >= self._setup.settings.checkpoint_interval_s
        with history.lock:
            large = self.limits.is_due(history.journal(lease.head).whole().entries)
            if (last or wanted or overdue or large) and not self.resend:
                self._checkpoint_last_commit(history, lease, check)
                self._journal_began = now
                self.store_cache(always=False)

    def _checkpoint_last_commit(
        self, history: History, lease: Lease, check: Callable[[], None]
    ) -> None:
        last_commit = self._frozen()
        if last_commit is None or last_commit.commit.id not in lease.head.journal:
            return
        earlier = history.journal(lease.head).through(last_commit.commit.id).commits[:-1]
        for commit_id in checkpoint.must_stay(lease.head, earlier, last_commit.commit):
            checkpoint.checkpoint_commit(history, lease, commit_id, check)
        snapshot_trees = checkpoint.checkpoint_file_list(
            history,
            lease,
            last_commit.file_list,
            last_commit.commit,
            last_commit.snapshot_trees,
            check,
            self.checkpoint_uploads,
        )
        with self._lock:
            if self.last_commit:
                self.last_commit.snapshot_trees = snapshot_trees
                _drop_superseded(self.last_commit)


def _drop_superseded(last_commit: LastCommit) -> None:
    if trees := last_commit.snapshot_trees:
        trees.drop_superseded(last_commit.file_list, list(trees.folders))


class PendingCommit:
    """One commit on its way to the store."""

    def __init__(
        self,
        committer: Committer,
        setup: EngineSetup,
        history: History,
        lease: Lease,
        stack: ExitStack,
    ):
        self._committer = committer
        self._state = setup.state
        self._history = history
        self._lease = lease
        self._stack = stack
        self._transaction: Transaction | None = None
        self._limits = limits = committer.limits
        stored = committer.stored
        # The commit whose chunks this one reuses. With none, it can only be a checkpoint.
        self._previous = (
            committer.last_commit.commit.id if committer.last_commit and stored else None
        )
        master, budget = history.keyring.master, setup.remote.budget
        self.sink = Sink(
            master, self._open_packs, setup.state.path, budget, stored, limits.spill_bytes
        )
        stack.callback(self.sink.close)

    def _open_packs(self) -> PackWriter:
        begun = spanning(self._history, self._lease, self._committer.uploads)
        self._transaction, spare = self._stack.enter_context(begun)
        hold = MOST_PACKED_CHUNKS if self._previous else 0
        return self._stack.enter_context(PackWriter(self._transaction, spare, hold=hold))

    def publish(
        self,
        cut: Cut,
        commit: Commit,
        edit: HeadEdit,
        find_loss: Callable[[], Loss | None],
        reason: Reason,
    ) -> Commit:
        committer, history, lease = self._committer, self._history, self._lease
        previous = committer.last_commit.commit if committer.last_commit else None
        tally = tally_after(previous, len(cut.draft.changed), self.sink.sealed_bytes)
        commit = replace(commit, tally=tally)
        if self._fits_journal(cut) and not find_loss() and self._append(cut, commit, edit, reason):
            committer.adopt(cut, commit)
            return commit
        self.sink.packs().flush()
        assert self._transaction
        self._stack.enter_context(history.lock)  # so the commit to pin cannot vanish
        history.rebase(lease, self._transaction, self._previous or lease.head.commit_id)
        loss = None if committer.resend else find_loss()
        commit = self._checkpoint(cut, replace(commit, pins=loss and loss.pinned.id), edit)
        if loss:
            warn_of(loss)
        return commit

    def _fits_journal(self, cut: Cut) -> bool:
        limits = self._limits
        return (
            not (self._previous is None or self._committer.resend)
            and len(cut.draft.changed) <= limits.most_changes
            and len(self._lease.head.journal) < limits.most_entries
            and self.sink.packed_bytes <= limits.most_packed_bytes
        )

    def _append(self, cut: Cut, commit: Commit, edit: HeadEdit, reason: Reason) -> bool:
        """Add the commit to the journal. False if its manifest would be too large."""
        changes = journal.pack_changes(list(delta.changes(cut.draft)))
        if not changes or len(changes) > self._limits.most_change_bytes:
            return False
        packs: list[PackTable] | None = self.sink.packs().held_packs() if self.sink.spilled else []
        if packs is None:
            return False
        assert self._previous
        self._state.jot(pending=commit.id)
        self._history.append(
            self._lease,
            commit,
            self._previous,
            changes,
            self.sink.buffered,
            lambda h: edit(h, commit),
            hurried=not reason.is_promise,
            transaction=self._transaction,
            packs=packs,
        )
        return True

    def _checkpoint(self, cut: Cut, commit: Commit, edit: HeadEdit) -> Commit:
        committer, history, lease = self._committer, self._history, self._lease
        writer, transaction = self.sink.packs(), self._transaction
        assert transaction
        entries: tuple[journal.JournalEntry, ...] = ()
        if committer.resend:
            with suppress(Damaged):  # the journal's undamaged commits stay in the history
                checkpoint.checkpoint_journal(history, lease, trust_packs=False)
            transaction.base = history.current(lease)
        elif lease.head.journal:
            chain = history.journal(lease.head).whole()
            planned = edit(replace(lease.head, commit=commit.ref), commit)
            wanted = {*checkpoint.must_stay(planned, chain.commits, commit), commit.pins}
            wanted.add(lease.head.fallback)
            for earlier in (c for c in chain.commits if c.id in wanted):
                if earlier is chain.last_good and (last_commit := committer.last_commit):
                    last_commit.snapshot_trees = checkpoint.checkpoint_file_list(
                        history,
                        lease,
                        last_commit.file_list,
                        earlier,
                        last_commit.snapshot_trees,
                        lease.check,
                        committer.checkpoint_uploads,
                    )
                else:
                    checkpoint.checkpoint_commit(history, lease, earlier.id, lease.check)
            transaction.base = history.current(lease)
            entries = history.journal(lease.head).whole().entries
        last_commit = committer.last_commit
        snapshot_trees = (
            last_commit.snapshot_trees if last_commit and not committer.resend else None
        )
        file_list = cut.draft.onto(cut.draft.base.frozen())
        commit, snapshot_trees = SnapshotWriter(transaction, writer, lease.check).write(
            file_list, commit, snapshot_trees, entries, trust_packs=checkpoint.is_sound(lease)
        )
        self._state.note(pending=commit.id)
        history.publish(
            lease, transaction, commit, lambda h: edit(h, commit), salvaging=committer.resend
        )
        committer.adopt(cut, commit, snapshot_trees)
        committer.resend &= not cut.read_everything
        return commit
