"""What `status`, `names` and `gc` print."""

from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec

from ridealong.terminal import printable
from sidecar.status import NameStatus, Status
from snapshots.history.catalog import Commit
from snapshots.history.head import CommitRef, DrillRun, Run
from snapshots.progress import size
from volumes.state import RestoreReport

_MEANING = {
    "starting": "the sidecar is starting",
    "saved": "everything is saved",
    "pending": "recent writes will be saved within the window",
    "behind": "some writes are unsaved and older than the window",
    "failing": "the last attempt to save failed",
    "fenced": "another owner has the name, so this disk is no longer saved",
    "owned": "an owner holds the lease; ask beside its sidecar for what is at risk",
    "released": "the last owner saved everything and left",
    "abandoned": "the last owner is gone, and its last writes may be too",
    "mirrored": "this is a mirror's copy, and nobody owns it",
    "no_history": "nothing is saved under this name",
}


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def time(moment: datetime) -> str:
    return moment.astimezone().isoformat(timespec="seconds")


def table(rows: Sequence[Sequence[str]]) -> str:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def status_text(status: Status) -> str:
    rows = [("Name", f"{status.name} in {status.store}")]
    state = f"{status.state}: {_MEANING[status.state]}"
    if status.commit and status.commit.consistency == "fuzzy":
        state = f"fuzzy: a database restored from the newest commit may be corrupt. Also {state}"
    rows.append(("State", state))
    if status.owner:
        rows.append(("Owner", f"{status.owner} (epoch {status.epoch}, lease {status.lease})"))
    if status.version:
        rows.append(("Version", status.version))
    if commit := status.commit:
        rows.append(("Newest commit", commit_text(commit)))
    if status.mirrored_at:
        rows.append(("Mirrored at", time(status.mirrored_at)))
    if status.safe_as_of:
        rows.append(("Safe as of", time(status.safe_as_of)))
    if status.at_risk_s is not None and status.window_s:
        risk = f"{status.at_risk_s:.1f} s of writes" if status.at_risk_s else "nothing"
        rows.append(("At risk", f"{risk} (window {status.window_s:g} s)"))
    if status.upload_limit_bytes_s:
        rows.append(("Upload limit", f"{size(status.upload_limit_bytes_s)}/s"))
    if report := status.restore:
        rows.append(("Start", _start_text(report)))
    if status.cannot_pause:
        rows.append(("No pauses", f"{status.cannot_pause}. A busy app's snapshots may be fuzzy."))
    if status.cannot_see_mappings not in (None, status.cannot_pause):
        rows.append(("No mappings", f"{status.cannot_see_mappings}."))
    if status.rollback:
        rows.append(("Rollback", f"to {status.rollback}, at the next start"))
    if status.history_bytes is not None:
        commits = f"{status.history_commits} commit{'s' * (status.history_commits != 1)}"
        rows.append(("History", f"{commits}, {size(status.history_bytes)}"))
    runs: dict[str, Run | DrillRun | None] = {
        "Last gc": status.last_gc,
        "Last verify": status.last_verify,
        "Last drill": status.last_drill,
    }
    for title, run in runs.items():
        if run:
            ending = f"failed with exit code {run.exit_code}" if run.exit_code else "ok"
            rows.append((title, f"{time(run.at)}, {ending}"))
    if (drill := status.last_passed_drill) and drill.commit:
        took = f"{size(drill.bytes or 0)} restored in {drill.restore_s or 0:.1f} s"
        rows.append(("Drill passed", f"{time(drill.at)}, commit {drill.commit.id}, {took}"))
    if status.restic_command:
        rows.append(("With restic", status.restic_command))
    rows += [
        ("Condition", f"{c.type} since {time(c.since)}: {c.message}") for c in status.conditions
    ]
    return table(rows)


def _start_text(report: RestoreReport) -> str:
    parts = [f"{'rolled back' if report.rolled_back else report.outcome} at {time(report.at)}"]
    if report.outcome == "new":
        parts.append("the name had no history, so nothing was restored")
    if report.lost_after and report.lost_until:
        parts.append(
            f"writes from {time(report.lost_after)} to the last owner's last sign at "
            f"{time(report.lost_until)} may be gone (up to {report.lost_window_s:g} s, or more "
            "if it ran on, cut off from the store)"
        )
    elif report.lost_after:
        parts.append(f"writes after {time(report.lost_after)} may be gone")
    if report.differences:
        first = report.differences[0]
        parts.append(f"{report.difference_count} not as saved: {first.path} {first.cause}")
    return "; ".join(parts)


def commit_text(commit: CommitRef) -> str:
    return f"{commit.id}, {time(commit.time)}, {commit.consistency}"


def unclean_stop(name: str, owner: str) -> str:
    return (
        f"{name} did not stop cleanly. Its owner {owner} may still be running, cut off from the "
        "store, and may have writes that are not saved."
    )


def names_text(names: Sequence[NameStatus]) -> str:
    rows = [
        (
            n.name,
            n.state,
            time(n.commit.time) if n.commit else "-",
            size(n.bytes),
            n.error or n.owner or "-",
            n.commit.id if n.commit else "-",
            _use_text(n),
        )
        for n in names
    ]
    heading = ("NAME", "STATE", "NEWEST", "SIZE", "OWNER", "COMMIT", "USE")
    return table([heading, *rows])


def _use_text(name: NameStatus) -> str:
    first, *rest = name.used_by or name.doubts or ("",)
    return ": ".join(filter(None, (name.use, first))) + f" (and {len(rest)} more)" * bool(rest)


def verify_json(commits: int | None, parts: int, drill: object = None) -> str:
    share = 1 / parts if parts else 0
    result = {"commits": commits, "read_share": share, "trial_restore": drill is not None}
    return as_json(result | ({"drill": drill} if drill else {}))


def verify_text(commits: int | None, parts: int) -> str:
    share = 1 / parts if parts else 0
    return f"No damage: {commits} commits checked, {share:.0%} of the data read."


def gc_preview_json(commits: Sequence[Commit], kept: Mapping[str, str]) -> str:
    listed = [{"id": c.id, "time": c.time, "kept_as": kept.get(c.id)} for c in reversed(commits)]
    return as_json({"forgotten": len(commits) - len(kept), "commits": listed})


def gc_preview_text(commits: Sequence[Commit], kept: Mapping[str, str]) -> str:
    rows = [(c.id, time(c.time), kept.get(c.id, "(would be forgotten)")) for c in commits]
    return table([("ID", "TIME", "KEPT AS"), *reversed(rows)])
