"""A drill: restoring a commit, having the user's command check it, and verifying the history."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from backends.errors import DiskFull, RidealongError
from snapshots.errors import CheckFailed, Damaged
from snapshots.history.catalog import Commit
from snapshots.history.head import CommitRef, DrillRun, Head, Time
from snapshots.history.head_edits import edit_head, existing_head
from snapshots.history.kept_states import PastRemote
from snapshots.history.remote import Remote
from snapshots.load.commits import SavedCommits
from snapshots.load.picking import pick
from snapshots.maintenance.trial import restore_for_trial, trial_folder
from snapshots.maintenance.verify import examine, record_result
from snapshots.progress import Progress
from volumes.errors import from_os_error

Outcome = Literal["passed", "damaged", "command_failed", "timed_out", "failed", "interrupted"]


class CommandResult(Struct, frozen=True):
    exit_code: int | None  # None if its time ran out
    duration_s: float
    output: str  # the end of it


class DrillReport(Struct, kw_only=True):
    """docs/drills.md describes each field. They are filled in as the drill goes."""

    name: str
    store: str
    started: Time
    outcome: Outcome = "interrupted"
    exit_code: int = 0
    error: str | None = None
    commit: CommitRef | None = None
    bytes: int | None = None
    entries: int | None = None
    left_out: int | None = None
    restore_s: float | None = None
    duration_s: float = 0.0
    command: CommandResult | None = None
    recorded: bool = False
    why_not_recorded: str | None = None

    @property
    def run(self) -> DrillRun:
        return DrillRun(self.started, self.exit_code, self.commit, self.bytes, self.restore_s)


Check = Callable[[Path, Path, Commit], CommandResult]
"""Takes the restored folder, an empty one for its own files, and the commit."""


@dataclass(eq=False)
class Drill:
    """It takes no lease. Its one write is an edit of the head, which an owner builds on."""

    remote: Remote
    report: DrillReport
    progress: Progress
    commits: int | None = None  # how many were verified
    asked_for_repair: bool = False
    _verified: Callable[[Head], Head] | None = field(default=None, init=False)
    _history: str | None = field(default=None, init=False)

    def run(
        self,
        at: str | datetime | None,
        parent: Path,
        check: Check | None,
        parts: int,
        *,
        consistent: bool,
    ) -> None:
        """The restore comes first, since a busy owner may thin the commit out during a verify."""
        seen = self.remote.read_head(may_be_missing=True)
        self._history = seen.head.history if seen else None
        failure: RidealongError | None = None
        commit = None
        try:
            began = self.remote.clock.monotonic()
            commit = pick(saved := SavedCommits(self.remote), at, consistent=consistent)
            self._restore(saved, commit, parent, check, began)
        except (Damaged, DiskFull, CheckFailed) as error:
            failure = error
        except OSError as error:
            failure = from_os_error(error)
        self.commits, damage = examine(
            self.remote, existing_head(self.remote).head, parts, self.progress
        )
        # No repair can help a rescued copy, or a commit that the last one gave up on.
        if isinstance(failure, Damaged) and not (commit and (commit.rescue or commit.damaged_at)):
            damage = damage or failure
        self._verified = record_result(self.remote.clock.now(), damage)
        if failure := damage or failure:
            raise failure

    def _restore(
        self, saved: SavedCommits, commit: Commit, parent: Path, check: Check | None, began: float
    ) -> None:
        report = self.report
        report.commit = commit.ref
        report.bytes = sum(volume.bytes for volume in commit.volumes)
        report.entries = sum(volume.entries for volume in commit.volumes)
        with trial_folder(parent) as top:
            # A level down, since a volume's own mode may let other users in.
            (folder := top / "restored").mkdir()
            report.left_out = saved.read(
                commit, lambda source: restore_for_trial(source, folder, self.progress)
            )
            report.restore_s = round(self.remote.clock.monotonic() - began, 3)
            if check is None:
                return
            (scratch := top / "tmp").mkdir()
            report.command = result = check(folder, scratch, commit)
        if result.exit_code is None:
            raise CheckFailed(
                f"Commit {commit.id} was restored, but the command was still running after "
                f"{result.duration_s:.0f} s. See its output, or raise --run-timeout."
            )
        if result.exit_code:
            remedy = (
                "check that its programs are installed here and can be run"
                if result.exit_code in (126, 127)  # the shell's own codes
                else "try an earlier commit with --at"
            )
            raise CheckFailed(
                f"Commit {commit.id} was restored, but the command exited with "
                f"{result.exit_code}. See its output, and {remedy}."
            )

    def record(self) -> str | None:
        """Put the finished report into the head. Returns why it will not be there, if so."""
        run, refusal = self.report.run, None

        def change(head: Head) -> Head:
            nonlocal refusal
            if refusal := _refusal(head, self._history):
                return head
            head = self._verified(head) if self._verified else head
            passed = head.upkeep.passed_drill if run.exit_code else run
            return replace(head, upkeep=replace(head.upkeep, drill=run, passed_drill=passed))

        if isinstance(self.remote, PastRemote):
            return _ONLY_READ
        try:
            head = edit_head(self.remote, change)
        except RidealongError as error:
            return str(error)
        self.asked_for_repair = bool(self._verified) and head.upkeep.mend and not refusal
        if not (refusal or head.lease.released or head.upkeep.keeps_drills):
            return f"{head.owner} runs an earlier ridealong, which drops the record. Upgrade it."
        return refusal


_ONLY_READ = "This is a mirror's copy, which a drill only reads."


def _refusal(head: Head, history: str | None) -> str | None:
    if head.mirror:  # the mirror's next run would overwrite it, and one under way would fail
        return _ONLY_READ
    return "The name has begun a new history." if history not in (None, head.history) else None


def outcome_of(failure: RidealongError | None, command: CommandResult | None) -> Outcome:
    if isinstance(failure, CheckFailed):
        return "timed_out" if command and command.exit_code is None else "command_failed"
    return "damaged" if isinstance(failure, Damaged) else "failed" if failure else "passed"
