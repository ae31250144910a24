"""Choosing a commit for a person, who is told how well it fits what was asked for."""

import logging
from datetime import datetime

from snapshots.errors import NoSuchSnapshot
from snapshots.history.catalog import Commit
from snapshots.load.commits import SavedCommits
from snapshots.progress import duration

log = logging.getLogger(__name__)


def pick(saved: SavedCommits, at: str | datetime | None, *, consistent: bool = False) -> Commit:
    """With `consistent`, a fuzzy commit gives way to the last consistent one."""
    commit = saved.choose(at)
    is_fuzzy = commit.consistency == "fuzzy"
    earlier = _consistent_before(saved, commit) if is_fuzzy else None
    if is_fuzzy and consistent:
        if not earlier:
            raise NoSuchSnapshot(
                f"Commit {commit.id} is fuzzy, and no consistent one comes before it. Leave "
                "out --consistent, and run the app's own integrity check."
            )
        commit, is_fuzzy = earlier, False
    if isinstance(at, datetime):
        log.info("Commit %s is from %s before the time asked for.", commit.id, _gap(commit, at))
    if is_fuzzy:
        log.warning(
            "Commit %s is fuzzy: files changed while it was taken, so a database in it may be "
            "corrupt. %s",
            commit.id,
            f"The last consistent one is {earlier.id}, from {_gap(earlier, commit.time)} "
            "earlier, which --consistent takes."
            if earlier
            else "No consistent one comes before it.",
        )
    return commit


def _consistent_before(saved: SavedCommits, commit: Commit) -> Commit | None:
    commits = saved.in_order(saved.archived(None, commit.time))
    earlier = () if commit.rescue else commits[: commits.index(commit)]
    sound = (c for c in reversed(earlier) if c.consistency == "consistent" and not c.damaged_at)
    return next(sound, None)


def _gap(commit: Commit, later: datetime) -> str:
    seconds = (later - commit.time).total_seconds()
    return f"{seconds:.1f} s" if seconds < 60 else duration(seconds)
