"""`ridealong restore`: make the volumes ready for the app, or fail.

The state folder says `ready` only after the last step, so an interruption anywhere leaves a disk
that no sidecar will save.
"""

import logging
from datetime import datetime
from typing import Any, Literal

from msgspec.structs import replace

from initrestore.acquire import Acquired, acquire
from initrestore.choice import choose
from initrestore.plan import Plan
from snapshots.admin.clone import begin_history
from snapshots.catalog import Catalog, Commit
from snapshots.config import Config
from snapshots.disk.changes import Baseline, Hints
from snapshots.disk.scan import scan
from snapshots.disk.state import Arrival, StateFolder
from snapshots.head import Head
from snapshots.history import History
from snapshots.progress import Progress
from snapshots.remote import Remote, Source
from snapshots.restic.extract import extract
from snapshots.restic.process import Restic
from snapshots.saver import Saver

log = logging.getLogger(__name__)


def restore(
    config: Config,
    remote: Remote,
    state: StateFolder,
    restic: Restic,
    progress: Progress,
    seed: Source | None = None,
) -> Arrival:
    state.update()  # its id must outlive a crash just after the lease is taken
    remote.probe()
    acquired = acquire(config, remote, state, seed)
    with acquired.lease.released_on_failure(), acquired.lease.kept():
        return _Restore(config, remote, state, restic, progress, acquired).run()


class _Restore:
    def __init__(
        self,
        config: Config,
        remote: Remote,
        state: StateFolder,
        restic: Restic,
        progress: Progress,
        acquired: Acquired,
    ) -> None:
        self.config = config
        self.clock = remote.clock
        self.state = state
        self.restic = restic
        self.progress = progress
        self.lease = acquired.lease
        self.plan = acquired.plan
        self.disk = acquired.disk
        self.previous = acquired.previous
        self.rollback = acquired.rollback
        if acquired.seed:
            log.info("Seeding this name from commit %s.", acquired.seed[1].id)
            self.history = begin_history(remote, self.lease, *acquired.seed, restic)
        else:
            self.history = acquired.history or History.create(remote, self.lease.head.history)
        self.saver = Saver(config, remote, state, restic, progress)

    def run(self) -> Arrival:
        outcome: Literal["restored", "kept", "new"]
        if self.plan in (Plan.START, Plan.ADOPT_UNKNOWN):
            outcome = "new" if self.plan is Plan.START else "kept"
            log.info("Saving the disk as it is: %s.", self.plan.value)
            self._enter_epoch(commit=None)
            self.saver.baseline = None
            commit = self._commit()
        else:
            if self.plan is Plan.KEEP:
                outcome, commit = "kept", self._newest()
                log.info("Keeping the disk: %s.", self.plan.value)
                self._enter_epoch(commit=commit.id)
            else:
                outcome, commit = "restored", self._restore()
            if {v.name for v in commit.volumes} != self.disk.identities.keys():
                self._commit()

        arrival = self._arrival(outcome, commit)
        self.lease.update(lambda head: self._hand_over(head, arrival))
        self.state.update(ready=True, arrival=arrival)
        if arrival.lost_after and arrival.at != self._earlier_arrival_time():
            log.warning(
                "The last stop was unclean: writes made after %s may be gone. That is at most %g s "
                "of them if the last owner was keeping up.",
                arrival.lost_after.isoformat(timespec="seconds"),
                arrival.lost_window_s,
            )
        log.info("Ready in epoch %d, at commit %s.", self.lease.head.epoch, commit.id)
        return arrival

    def _newest(self) -> Commit:
        return self.history.catalog(self.lease.head).commits[-1]

    def _enter_epoch(self, **changes: Any) -> None:
        head = self.lease.head
        fresh = {
            "owner": head.owner,
            "history": head.history,
            "epoch": head.epoch,
            "partial": False,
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

    def _commit(self) -> Commit:
        newest = self._newest() if self.lease.head.commit else None
        commit, _ = self.saver.commit(
            self.history,
            self.lease,
            self.saver.survey(Hints(), newest, thorough=True, folder_times=True),
            describe=lambda head, _: replace(head, fallback=None),
        )
        return commit

    def _restore(self) -> Commit:
        if self.plan in (Plan.REPLACE, Plan.REPLACE_UNKNOWN, Plan.ROLL_BACK):
            self._rescue()
        commit = choose(self.config, self.history, self.lease, self.restic, self.rollback)
        log.info(
            "Restoring commit %s of %s: %s.",
            commit.id,
            commit.time.isoformat(timespec="seconds"),
            self.plan.value,
        )
        saved = {volume.name for volume in commit.volumes}
        volumes = [volume for volume in self.config.volumes if volume.name in saved]
        self._enter_epoch(commit=commit.id, partial=True)
        if self.plan is not Plan.RESTORE:
            for volume in volumes:
                volume.wipe(self.config.excludes)
        transaction = self.history.begin(self.history.catalog(self.lease.head))
        with self.restic.session(transaction, self.lease.check) as session:
            extract(session, commit, {v.name: v.real for v in volumes}, self.progress)
        entries = scan(volumes, self.config.excludes).entries
        self.saver.adopt(Baseline(commit.id, entries, restored=True))
        self.saver.sync_disks()
        self.state.update(partial=False)
        return commit

    def _rescue(self) -> None:
        catalog, record = self.history.catalog(self.lease.head), self.disk.record
        power_cut = not record.clean and record.boot_id != self.disk.boot_id
        # Such a disk is the only other copy of the newest commit, which may prove damaged.
        irreplaceable = power_cut and record.commit == catalog.commits[-1].id
        if irreplaceable or self.plan is Plan.REPLACE_UNKNOWN:
            catalog = Catalog()
        self.saver.rescue(self.history.keyring, catalog, Hints())

    def _earlier_arrival_time(self) -> datetime | None:
        return self.disk.record.arrival.at if self.disk.record.arrival else None

    def _arrival(self, outcome: Literal["restored", "kept", "new"], commit: Commit) -> Arrival:
        record, previous = self.disk.record, self.previous
        uninterrupted = self.plan is Plan.KEEP and previous and previous.epoch == record.epoch
        if uninterrupted and record.arrival and record.arrival.commit == commit.id:
            return record.arrival  # a second run must not hide what the first one found
        lost_after, window_s = None, None
        if previous and previous.has_history and not previous.clean and not uninterrupted:
            lost_after, window_s = previous.safe_as_of or commit.time, previous.window_s
        source = self.history.catalog(self.lease.head).find(commit.reverts_to or "") or commit
        now = self.clock.now()
        return Arrival(
            outcome, now, commit.id, source.time, commit.consistency, lost_after, window_s
        )

    def _hand_over(self, head: Head, arrival: Arrival) -> Head:
        """The app may write from here on, so the stop is unclean until a sidecar says otherwise."""
        return replace(
            head,
            clean=False,
            fallback=None,
            conditions={},
            window_s=self.config.window_s,
            upkeep=replace(head.upkeep, keep=self.config.keep),
            # A disk that was kept may hold writes that its last sidecar never saved.
            safe_as_of=head.safe_as_of if self.plan is Plan.KEEP else arrival.at,
        )
