"""The thread that turns the journal into checkpoints, so that no commit waits for one."""

import logging
import threading
from dataclasses import dataclass

from backends.errors import RidealongError
from sidecar.audit import Audit
from sidecar.conditions import Conditions
from sidecar.flushes import Flushes
from sidecar.ownership import Ownership
from snapshots.errors import Damaged, Overtaken
from snapshots.history.head import Keep
from snapshots.history.history import History
from snapshots.history.lease import Lease
from snapshots.maintenance.thinning import thin
from snapshots.save.engine import Engine
from snapshots.save.reason import Reason

log = logging.getLogger(__name__)

_POLL_S = 0.5
_RETRY_S = 5.0


@dataclass(eq=False)
class Checkpoints:
    """Makes checkpoints, thins the archive and runs the audit, beside the save loop."""

    keep: Keep
    ownership: Ownership
    engine: Engine
    conditions: Conditions
    audit: Audit
    flushes: Flushes

    def __post_init__(self) -> None:
        self._stopped = threading.Event()
        self._thinned_for: object = None

    def stop(self) -> None:
        self._stopped.set()

    def _check(self) -> None:
        if self._stopped.is_set():
            raise Overtaken("The sidecar is stopping.")

    def run(self, poll_s: float | None = None) -> None:
        while not self._stopped.wait(poll_s or _POLL_S):
            history, lease = self.ownership.history, self.ownership.lease
            if not history or not lease or lease.fenced:
                continue
            try:
                history.check_still_there()
                self.audit.run_if_due(history, lease)
                if self.audit.finding.is_set():
                    continue
                self.engine.checkpoint(history, lease, self._check, last=False)
                self._thin(history, lease)
                history.delete_replaced_entries()
                self.conditions.clear("checkpoint")
            except Exception as error:  # a bug here must not end all checkpoints unnoticed
                log.debug("A checkpoint failed", exc_info=True)
                if self._stopped.is_set() or lease.fenced or isinstance(error, Overtaken):
                    continue
                self.conditions.set(
                    "checkpoint", "checkpoint_failed", f"A checkpoint failed: {error}"
                )
                if isinstance(error, Damaged):
                    self.flushes.ask(Reason.REPAIR)
                self._stopped.wait(_RETRY_S)

    def _thin(self, history: History, lease: Lease) -> None:
        """Only a new checkpoint, pin or rollback can call for it."""
        head = lease.head
        occasion = head.catalog, head.rollback, head.pins
        if occasion != self._thinned_for and history.current(lease).archived:
            thin(history, lease, self.keep, self._check)
        self._thinned_for = occasion

    def finish(self) -> None:
        """Make a last checkpoint after the lease is released. A successor may fence it."""
        history, lease = self.ownership.history, self.ownership.lease
        if history and lease and not lease.fenced:
            try:
                self.engine.checkpoint(history, lease, lease.check, last=True)
            except (RidealongError, OSError) as error:
                cause = "a successor has the name" if lease.fenced else error
                log.info("The last commits stay in the journal: %s", cause)
