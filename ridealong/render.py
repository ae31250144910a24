"""What `status` and `snapshots` print."""

from collections.abc import Sequence
from datetime import datetime

import msgspec

from ridealong.logs import size
from sidecar.status import Status
from snapshots.catalog import Commit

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
    "no_history": "nothing is saved under this name",
}


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def _time(time: datetime) -> str:
    return time.astimezone().isoformat(timespec="seconds")


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def status_text(status: Status) -> str:
    rows = [("Name", f"{status.name} in {status.store}")]
    rows.append(("State", f"{status.state}: {_MEANING[status.state]}"))
    if status.owner:
        rows.append(("Owner", f"{status.owner} (epoch {status.epoch}, lease {status.lease})"))
    if commit := status.commit:
        rows.append(("Newest commit", f"{commit.id}, {_time(commit.time)}, {commit.consistency}"))
    if status.safe_as_of:
        rows.append(("Safe as of", _time(status.safe_as_of)))
    if status.at_risk_s is not None and status.window_s:
        risk = f"{status.at_risk_s:.1f} s of writes" if status.at_risk_s else "nothing"
        rows.append(("At risk", f"{risk} (window {status.window_s:g} s)"))
    if arrival := status.restore:
        lost = arrival.lost_after and f"; writes after {_time(arrival.lost_after)} may be gone"
        rows.append(("Start", f"{arrival.outcome} at {_time(arrival.at)}{lost or ''}"))
    rows += [
        ("Condition", f"{c.type} since {_time(c.since)}: {c.message}") for c in status.conditions
    ]
    return table(rows)


def commit_json(commit: Commit) -> dict[str, object]:
    return {
        "id": commit.id,
        "time": commit.time,
        "kind": commit.kind,
        "consistency": commit.consistency,
        "restic_id": commit.restic_id,
        "owner": commit.owner,
        "epoch": commit.epoch,
        "volumes": commit.volumes,
        "reverts_to": commit.reverts_to,
        "rescue": commit.rescue,
    }


def commits_text(commits: Sequence[Commit]) -> str:
    rows = [("ID", "TIME", "KIND", "CONSISTENCY", "ENTRIES", "SIZE", "RESTIC ID", "OWNER")]
    for c in commits:
        entries, total = sum(v.entries for v in c.volumes), sum(v.bytes for v in c.volumes)
        contents = (str(entries), size(total), c.restic_id[:8])
        rows.append((c.id, _time(c.time), c.kind, c.consistency, *contents, c.owner))
    return table(rows)
