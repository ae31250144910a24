"""`ridealong restore`: make the volumes ready for the app, or fail.

The state folder says `ready` only after the last step, so an interruption anywhere leaves a disk
that no sidecar will save.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from msgspec.structs import replace

from initrestore import loss
from initrestore.acquire import Acquired, acquire
from initrestore.choice import choose
from initrestore.decision import Decision
from initrestore.findings import is_ahead
from initrestore.local_copy import LocalCopy
from initrestore.rescue import is_irreplaceable
from snapshots.config import Config
from snapshots.history import local_list, rounds
from snapshots.history.catalog import Commit
from snapshots.history.head import Head
from snapshots.history.history import History
from snapshots.history.remote import Remote, Source
from snapshots.maintenance.clone import begin_history
from snapshots.progress import Progress
from snapshots.save.engine import EngineSetup
from snapshots.save.factory import note_restored, open_engine, require_engine
from snapshots.save.reason import Reason
from volumes.errors import FileError
from volumes.host.pools import thread_pool
from volumes.state import RestoreReport, StateFolder
from volumes.volume import Volume

log = logging.getLogger(__name__)

_RESCUING = Decision.REPLACE, Decision.REJOIN, Decision.REPLACE_UNKNOWN, Decision.ROLL_BACK


def restore(
    config: Config,
    remote: Remote,
    state: StateFolder,
    progress: Progress,
    seed: Source | None = None,
) -> RestoreReport:
    state.update()  # the state folder's id must survive a crash just after the lease is taken
    setup = EngineSetup(config.saving, remote, state, progress)
    require_engine(setup)
    remote.require_window(config.window_s)
    copy = LocalCopy(config, state, progress)
    with _probing(remote, config.window_s) as probed:
        acquired = acquire(config, remote, state, seed, copy, probed)
    with acquired.lease.released_on_failure(), acquired.lease.kept():
        return _Restore(config, setup, acquired, copy).run()


@contextmanager
def _probing(remote: Remote, window_s: float) -> Iterator[Callable[[], None]]:
    """Probe the store meanwhile. The probe's failure comes first, since it explains any other."""

    def probe() -> None:
        remote.probe()
        remote.require_window(window_s)  # the probe may have found a limit

    with thread_pool(1) as pool:
        probed = pool.submit(probe).result
        try:
            yield probed
        except Exception:
            probed()
            raise


class _Restore:
    """The steps of one restore, once the lease is held."""

    def __init__(
        self, config: Config, setup: EngineSetup, acquired: Acquired, copy: LocalCopy
    ) -> None:
        remote = setup.remote
        self.config = config
        self.setup = setup
        self.copy = copy
        self.clock = remote.clock
        self.state = setup.state
        self.left_empty = False  # every entry of some volume was left out
        self.lease = acquired.lease
        self.decision = acquired.decision
        self.reason = acquired.reason
        self.disk = acquired.disk
        self.previous = acquired.previous
        self.previous_written = acquired.previous_written
        self.rollback = acquired.rollback
        if acquired.seed:
            log.info("Seeding this name from commit %s.", acquired.seed[1].id)
            self.history = begin_history(remote, self.lease, *acquired.seed)
        elif acquired.history:
            self.history = acquired.history
        else:
            assert acquired.new_keyring
            keyring = acquired.new_keyring.result()
            self.history = History.create_with(remote, self.lease.head.history, keyring)

    def run(self) -> RestoreReport:
        if mark := self.previous and self.previous.mirror:
            log.warning(
                "This is a mirror's copy of %s as of %s, and from now on a history of its own.",
                *(mark.source, mark.at.isoformat(timespec="seconds")),
            )
        rounds.close(self.setup.remote, self.lease)
        if self.decision in (Decision.START, Decision.ADOPT_UNKNOWN):
            level = logging.WARNING if self.decision is Decision.START else logging.INFO
            log.log(level, "Saving the disk as it is: %s.", self.decision.value)
            local_list.remove(self.state)
            self._enter_epoch(commit=None, mounts=(), arrival=None, exact=True)
            report = self._report(
                "new" if self.decision is Decision.START else "kept", self._commit(afresh=True)
            )
        else:
            report = self._keep() if self.decision is Decision.KEEP else self._restore()
            saved = {volume.name for volume in self._newest().volumes}
            if saved != self.disk.identities.keys() or self.left_empty:
                self._commit(afresh=False)

        fell_back = bool((revert := self.lease.head.revert) and not revert.rollback)
        self.lease.update(self._hand_over)
        self.state.update(ready=True, arrival=report)
        already_told = self.disk.record.ready and report == self.disk.record.arrival
        if report.lost_after and not already_told:
            log.warning("%s", loss.describe(report, fell_back=fell_back))
        log.info("Ready in epoch %d, at commit %s.", self.lease.head.epoch, report.commit)
        return report

    def _newest(self) -> Commit:
        return self.history.journal(self.lease.head).whole().last_good

    def _enter_epoch(self, **changes: Any) -> None:
        head = self.lease.head
        fresh = {
            "owner": head.owner,
            "history": head.history,
            "epoch": head.epoch,
            "partial": False,
            "following": False,
            "ready": False,
            "clean": False,
            "boot_id": self.disk.boot_id,
            "volumes": dict(self.disk.identities),
            "pending": None,
            "emptied": (),
            "fenced": False,
            "rescued": None,
        }
        self.state.update(**fresh | changes)

    def _commit(self, *, afresh: bool) -> Commit:
        engine = open_engine(self.setup)
        engine.guard.may_be_empty = self.left_empty  # or it would be taken for wiped
        if afresh:
            engine.distrust_history()
        engine.find_changes(self.history, self.lease, Reason.RESTORE)

        def supersede(head: Head, _: Commit) -> Head:
            return replace(head, fallback=None, round=None)

        return engine.commit(self.history, self.lease, supersede, Reason.RESTORE).commit

    def _keep(self) -> RestoreReport:
        log.info("Keeping the disk: %s.", self.decision.value)
        commit, record = self._newest(), self.disk.record
        # A repeated restore must not hide the loss that the first one reported.
        if record.arrival and (
            self._resumes() or (self._uninterrupted() and record.arrival.commit == commit.id)
        ):
            report = record.arrival
        else:
            report = self._report("kept", commit)
        self._enter_epoch(commit=commit.id, arrival=report)
        return report

    def _resumes(self) -> bool:
        """Whether this disk's last restore was interrupted, with no other owner since."""
        record, previous = self.disk.record, self.previous
        return bool(previous and previous.lease.holder == record.id and not record.ready)

    def _uninterrupted(self) -> bool:
        epoch = self.previous and self.previous.epoch
        return self.decision is Decision.KEEP and epoch == self.disk.record.epoch

    def _restore(self) -> RestoreReport:
        ahead = is_ahead(self.disk.record, self.history, self.lease.head)
        commit = choose(
            self.history, self.lease, self.rollback, expects_fuzzy=self.config.consistency == "off"
        )
        saved = {volume.name for volume in commit.volumes}
        volumes = [volume for volume in self.config.volumes if volume.name in saved]
        # The rescue comes after the choice, which may have had to drop a damaged journal.
        if ahead or self.decision in _RESCUING:
            self._rescue(volumes)
        log.info(
            "Restoring commit %s of %s: %s.",
            commit.id,
            commit.time.isoformat(timespec="seconds"),
            self.reason.value,
        )
        differences = self.copy.finish(
            self.history,
            self.lease.head,
            self.disk,
            self.lease.check,
            partial(self._enter_epoch, commit=commit.id, partial=True, mounts=()),
        )
        differences.warn()
        if differences.counts["missing"] or differences.counts["excluded"]:
            filled = {volume.name for volume in commit.volumes if volume.entries}
            self.left_empty = any(
                v.name in filled and v.is_empty_even_if_locked(self.config.excludes)
                for v in volumes
            )
        note_restored(self.setup, commit)
        report = replace(
            self._report("restored", commit),
            differences=tuple(differences.listed),
            difference_count=differences.counts.total(),
        )
        self.state.update(partial=False, arrival=report)
        return report

    def _rescue(self, replaced: list[Volume]) -> None:
        head, record = self.lease.head, self.disk.record
        saved = self.history.commit_ids(head)
        newest = self.previous.commit if self.previous else None
        irreplaceable = is_irreplaceable(record, self.disk.boot_id, newest)
        if irreplaceable or self.decision is Decision.REPLACE_UNKNOWN:
            saved = set()
        engine = open_engine(self.setup)
        try:
            engine.rescue(self.history.keyring, saved)
        except FileError:
            # The files are about to be replaced, so their modes may be changed to rescue them.
            opened = sum(v.make_readable(self.config.excludes) for v in replaced)
            if not opened:
                raise
            log.warning(
                "To rescue this disk, %d entries were made readable by their owner.", opened
            )
            engine.rescue(self.history.keyring, saved)

    def _report(self, outcome: Literal["restored", "kept", "new"], commit: Commit) -> RestoreReport:
        previous, head = self.previous, self.lease.head
        source = self.history.catalog(head).find(commit.reverts_to or "") or commit
        now = self.clock.now()
        report = RestoreReport(outcome, now, commit.id, source.time, commit.consistency, None)
        if not (previous and previous.has_history) or self._uninterrupted():
            return report
        revert = None if self.decision is Decision.ADOPT_UNKNOWN else head.revert
        return loss.with_lost_writes(report, previous, self.previous_written, revert)

    def _hand_over(self, head: Head) -> Head:
        """Mark the head unclean, since the app may now write. A sidecar's clean stop resets it."""
        now = self.clock.now()
        return replace(
            head,
            clean=False,
            fallback=None,
            revert=None,
            round=None,
            alive_at=now,
            conditions={},
            window_s=self.config.window_s,
            upkeep=replace(head.upkeep, keep=self.config.keep, keeps_drills=True),
            # A disk that was kept may hold writes that its last sidecar never saved.
            safe_as_of=head.safe_as_of if self.decision is Decision.KEEP else now,
        )
