"""Asking the next restore to go back. The request waits in the head, where gc sees it too."""

from collections.abc import Callable
from datetime import datetime

from msgspec.structs import replace

from snapshots.errors import Damaged, NoSuchSnapshot, VolumeOmitted
from snapshots.history.catalog import Commit
from snapshots.history.head import Head
from snapshots.history.head_edits import edit_head
from snapshots.history.remote import Remote
from snapshots.load.commits import SavedCommits
from snapshots.load.picking import pick


def ask(remote: Remote, at: str | datetime, *, consistent: bool = False) -> Commit:
    return _ask(remote, lambda saved: pick(saved, at, consistent=consistent))


def undo(remote: Remote) -> Commit:
    """Go back to what the last rollback replaced."""

    def replaced(saved: SavedCommits) -> Commit:
        for commit in reversed(saved.in_order()):
            if commit.reverts_to and commit.pins:
                return saved.choose(commit.pins)
        raise NoSuchSnapshot("The history has no rollback to undo. See `ridealong snapshots`.")

    return _ask(remote, replaced)


def cancel(remote: Remote) -> str | None:
    """Withdraw the waiting rollback, and return its commit's id if there was one."""
    found = []

    def change(head: Head) -> Head:
        found.append(head.rollback)
        return replace(head, rollback=None)

    edit_head(remote, change)
    return next(filter(None, found), None)


def _ask(remote: Remote, choose: Callable[[SavedCommits], Commit]) -> Commit:
    first = SavedCommits(remote)
    target, known = choose(first), {commit.id for commit in first.in_order()}

    def change(head: Head) -> Head:
        # Read after this head, so the swap fails if the commit has been forgotten since.
        saved = SavedCommits(remote)
        if any(c.reverts_to == target.id and c.id not in known for c in saved.in_order()):
            return head  # an earlier try landed unseen, and has already taken effect
        _require_fit(saved.choose(target.id), saved.in_order()[-1])
        return replace(head, rollback=target.id)

    edit_head(remote, change)
    return target


def _require_fit(target: Commit, newest: Commit) -> None:
    if target.damaged_at:
        raise Damaged(f"Commit {target.id} is damaged. Pick another from `ridealong snapshots`.")
    if lacking := {v.name for v in newest.volumes} - {v.name for v in target.volumes}:
        raise VolumeOmitted(
            f"Commit {target.id} lacks the volume {min(lacking)}, which a rollback would empty. "
            "Pick a later one, or take files from it with `ridealong export`."
        )
