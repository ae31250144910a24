"""The protection of one set of volumes, from the sidecar's start to its last save."""

import logging
import threading
from collections.abc import Callable, Hashable, Set
from concurrent.futures import Future
from typing import Any

from backends.throttle import throttle_of
from sidecar.assembly import assemble
from sidecar.groups import Groups, Member
from sidecar.hooks import HookSettings
from sidecar.maintenance import Schedule
from sidecar.ownership import require_restored
from sidecar.rounds import Rounds
from sidecar.status import Status
from snapshots.config import Config
from snapshots.history.head import CommitRef
from snapshots.history.remote import Remote
from snapshots.progress import Progress
from snapshots.save.reason import Reason
from volumes.device import Device
from volumes.host import linux
from volumes.pausing.processes import ProcessFinder
from volumes.state import StateFolder

log = logging.getLogger(__name__)


class Protector:
    """Protects one set of volumes. `run` does the work; other threads call the other methods."""

    def __init__(
        self,
        config: Config,
        remote: Remote,
        state: StateFolder,
        progress: Progress,
        upkeep: Schedule,
        hooks: HookSettings,
        app: ProcessFinder,
        stop_app: Callable[[], None] | None = None,
        *,
        device: Device | None = None,
    ) -> None:
        require_restored(state, config.volumes, config.owner)
        remote.require_window(config.window_s)
        self._state = state
        self._config = config
        self._rounds: Rounds | None = None
        self._throttle = throttle_of(remote.store)
        self._finished: Future[None] = Future()
        self._parts = assemble(
            config, remote, state, progress, upkeep, hooks, app, stop_app, device
        )
        self.started = self._parts.app.may_start
        self.metrics = self._parts.metrics
        self.liveness = self._parts.liveness

    def join(self, groups: Groups, links: Callable[[], Set[Hashable]]) -> None:
        """Before `run`: be saved at one instant with those in `groups` that share a link."""
        saver = self._parts.saver
        member = Member(saver.ownership.remote.layout.name, saver, links, self._parts.loop.wake.set)
        saver.company = self._rounds = Rounds(
            groups, member, saver.clock, self._config.stop_timeout_s
        )
        groups.add(member)

    def record_group(self) -> None:
        """After a link was added, and before the app may write."""
        if self._rounds and not self._rounds.is_recorded:
            self.flush().result()

    def run(self) -> None:
        """Save until stopped. Raises if the last writes could not be saved."""
        parts = self._parts
        try:
            self._state.note(clean=False, boot_id=linux.boot_id())
            parts.checks.watch()
            self.liveness.enter("save")
            for name, work in parts.threads.items():
                self.liveness.start(name, work)
            parts.hooks.settle()
            parts.loop.run()
            parts.shutdown.run()
            parts.checkpoints.finish()
        finally:
            parts.saver.retire(lingers=False)
            self._finished.set_result(None)
            parts.flushes.close()
            parts.ended.set()
            self.let_the_app_go()
            parts.freezer.close()
            parts.maintenance.stop()
            parts.checkpoints.stop()
            parts.engine.close()

    def flush(
        self, force: bool = False, afresh: bool = False, *, unlimited: bool = False
    ) -> Future[CommitRef | None]:
        """Ask for a save.

        `force` saves even an emptied or replaced volume. `afresh` sends every file again.
        `unlimited` lifts the upload limit until the answer.
        """
        reason = Reason.FORCE if force else Reason.FLUSH
        done = self._parts.flushes.ask(reason | Reason.REPAIR if afresh else reason)
        if unlimited:
            self._lift_limits_until(done)
        return done

    def _lift_limits_until(self, done: Future[Any]) -> None:
        """The whole group's, since our save waits for the uploads of each member."""
        self._throttle.lift_until(done)
        for member in self._rounds.groups.of(self._rounds.own).members if self._rounds else ():
            throttle_of(member.saver.ownership.remote.store).lift_until(done)

    def expect_stop(self) -> None:
        """Make a checkpoint now, so that the last one is small."""
        self._parts.engine.checkpoint_soon()

    def stop(self) -> None:
        self._throttle.lift()
        self._lift_limits_until(self._finished)
        self._log_backlog()
        self.let_the_app_go()
        self._parts.maintenance.stop()
        self._parts.loop.stop()

    def hand_over(self) -> None:
        """Like `stop`, but keep the lease: the app runs on, and another process will protect it."""
        self._parts.shutdown.keeps_lease = True
        if self._rounds:
            self._rounds.stays = True
        self.stop()

    def announce_stop(self) -> None:
        """The app was told to stop. It may only reload, so the upload limit comes back."""
        over = self._throttle.lift_until(Future[None]())
        timer = threading.Timer(self._config.stop_timeout_s, over.set_result, [None])
        timer.daemon = True
        timer.start()
        self._log_backlog()

    def _log_backlog(self) -> None:
        """Log what is left to send, since whoever asked for the stop may not wait for it."""
        if backlog := self._parts.progress.backlog():
            log.info("Asked to stop. %s What was written since follows in a last save.", backlog)

    def let_the_app_go(self) -> None:
        """End any hold under ON_BREACH=pause, since a held app could not exit when asked to."""
        self._parts.app.let_go.set()

    def status(self) -> Status:
        return self._parts.report.status()

    @property
    def ready(self) -> bool:
        return self._parts.report.is_ready()

    @property
    def saving(self) -> tuple[int, int] | None:
        """The bytes done and the total bytes of the save under way."""
        return self._parts.progress.step
