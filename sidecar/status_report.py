"""A running sidecar's status: its state, its readiness, and whether it keeps to the window."""

from dataclasses import dataclass

from msgspec.structs import replace

from backends.throttle import throttle_of
from sidecar.app_control import AppControl
from sidecar.attempts import Attempts
from sidecar.checks import ChangeChecks
from sidecar.commit_report import CommitReport
from sidecar.conditions import Conditions
from sidecar.flush_file import FlushFile
from sidecar.head_report import HeadReport
from sidecar.ownership import Ownership
from sidecar.save_progress import SaveProgress
from sidecar.status import State, Status, from_head
from sidecar.unsaved import UnsavedWrites
from volumes.host.version import version
from volumes.pausing.freezer import why_mappings_are_hidden
from volumes.pausing.processes import ProcessFinder
from volumes.state import StateFolder


@dataclass(frozen=True, kw_only=True)
class StatusReport:
    """Reads the other parts, from any thread. It changes only the `behind` condition."""

    window_s: float
    unready_when_behind: bool
    state: StateFolder
    ownership: Ownership
    unsaved: UnsavedWrites
    attempts: Attempts
    app: AppControl
    finder: ProcessFinder
    checks: ChangeChecks
    progress: SaveProgress
    conditions: Conditions
    head_report: HeadReport
    commit_report: CommitReport
    flush_file: FlushFile | None

    def check_window(self) -> float:
        """Returns the age of the oldest write at risk, and keeps `behind` up to date."""
        at_risk_s, window_s = self.unsaved.at_risk_s(), self.window_s
        if at_risk_s <= window_s:
            self.conditions.clear("window")
            return at_risk_s
        message = f"Some writes have been unsaved for longer than the {window_s:g} s window."
        if self._state(at_risk_s) == "behind":
            paced = window_s < 2 * self.ownership.remote.swap_spacing_s  # the limit was learnt late
            limit = "the store's one write a second to a key" if paced else self.progress.limit()
            message += f" The limit is {limit}."
        self.conditions.set("window", "behind", message)
        return at_risk_s

    def _state(self, at_risk_s: float) -> State:
        if self.ownership.fenced:
            return "fenced"
        if self.attempts.failures:
            return "failing"
        if not self.app.may_start.is_set():
            return "starting"
        if at_risk_s > self.window_s:
            return "behind"
        return "saved" if self.unsaved.at_risk_since is None else "pending"

    def is_ready(self) -> bool:
        if self.check_window() > self.window_s and self.unready_when_behind:
            return False
        return self.app.may_start.is_set() and not self.ownership.fenced

    def status(self) -> Status:
        remote, lease, at_risk_s = self.ownership.remote, self.ownership.lease, self.check_window()
        state = self._state(at_risk_s)  # before the head, so that `saved` comes with its commit
        return replace(
            from_head(remote.layout.name, remote.store, lease.seen if lease else None),
            state=state,
            source="sidecar",
            safe_as_of=self.head_report.safe_as_of(),
            at_risk_s=round(at_risk_s, 3),
            window_s=self.window_s,
            conditions=tuple(self.conditions.all()),
            restore=self.state.record.arrival,
            lease_age_s=round(remote.clock.monotonic() - lease.renewed_at, 3) if lease else None,
            cannot_pause=self.commit_report.why_not_paused(),
            cannot_see_mappings=why_mappings_are_hidden(self.finder),
            missed_changes=self.checks.missed_changes,
            reported_by=self.state.record.owner,
            requested_flush=self.flush_file.last if self.flush_file else None,
            version=version(),
            upload_limit_bytes_s=throttle_of(remote.store).bytes_s,
        )
