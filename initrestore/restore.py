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
from snapshots import keys
from snapshots.admin.clone import begin_history
from snapshots.catalog import Commit
from snapshots.config import Config
from snapshots.disk.state import Arrival, StateFolder
from snapshots.engine import Engine, Setup, open_engine
from snapshots.head import Head
from snapshots.history import History
from snapshots.native.stored import load
from snapshots.native.unpack import unpack
from snapshots.progress import Progress
from snapshots.remote import Remote, Source

log = logging.getLogger(__name__)


def restore(
    config: Config,
    remote: Remote,
    state: StateFolder,
    progress: Progress,
    seed: Source | None = None,
) -> Arrival:
    state.update()  # its id must outlive a crash just after the lease is taken
    engine = open_engine(Setup(config, remote, state, progress))
    remote.probe()
    acquired = acquire(config, remote, state, seed)
    with acquired.lease.released_on_failure(), acquired.lease.kept():
        return _Restore(config, remote, state, progress, acquired, engine).run()


class _Restore:
    def __init__(
        self,
        config: Config,
        remote: Remote,
        state: StateFolder,
        progress: Progress,
        acquired: Acquired,
        engine: Engine,
    ) -> None:
        self.engine = engine
        self.config = config
        self.clock = remote.clock
        self.state = state
        self.progress = progress
        self.lease = acquired.lease
        self.plan = acquired.plan
        self.disk = acquired.disk
        self.previous = acquired.previous
        self.rollback = acquired.rollback
        if acquired.seed:
            log.info("Seeding this name from commit %s.", acquired.seed[1].id)
            self.history = begin_history(remote, self.lease, *acquired.seed)
        else:
            self.history = acquired.history or History.create(remote, self.lease.head.history)

    def run(self) -> Arrival:
        outcome: Literal["restored", "kept", "new"]
        if self.plan in (Plan.START, Plan.ADOPT_UNKNOWN):
            outcome = "new" if self.plan is Plan.START else "kept"
            log.info("Saving the disk as it is: %s.", self.plan.value)
            self._enter_epoch(commit=None)
            self.engine.distrust_history()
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
        return self.history.journal(self.lease.head).whole().last_good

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
        self.engine.survey(self.history, self.lease, thorough=True, folder_times=True)
        return self.engine.commit(
            self.history, self.lease, lambda head, _: replace(head, fallback=None), promised=True
        ).commit

    def _restore(self) -> Commit:
        commit = choose(self.config, self.history, self.lease, self.rollback)
        # After the choice, which may have had to drop a damaged journal.
        if self.plan in (Plan.REPLACE, Plan.REPLACE_UNKNOWN, Plan.ROLL_BACK):
            self._rescue()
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
        head, seed = self.lease.head, keys.polynomial(self.history.keyring)
        transaction = self.history.begin(self.history.catalog(head))
        source = load(transaction, self.history.journal(head).whole(), self.lease.check)
        unpack(source, {volume.name: volume.real for volume in volumes}, seed, self.progress)
        self.engine.restored(source)
        self.engine.guard.sync_disks()
        self.state.update(partial=False)
        return commit

    def _rescue(self) -> None:
        head, record = self.lease.head, self.disk.record
        saved = {*(commit.id for commit in self.history.catalog(head).commits), *head.journal}
        power_cut = not record.clean and record.boot_id != self.disk.boot_id
        # Such a disk is the only other copy of the newest commit, which may prove damaged.
        newest = self.previous.commit if self.previous else None
        irreplaceable = power_cut and newest and record.commit == newest.id
        if irreplaceable or self.plan is Plan.REPLACE_UNKNOWN:
            saved = set()
        self.engine.rescue(self.history.keyring, saved)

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
