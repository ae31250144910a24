"""Which commits changed a path, read from the journals' lists of paths wherever they have one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from snapshots.history.archive import Touches
from snapshots.history.catalog import Commit
from snapshots.load.browse import Kind, differences, view_of
from snapshots.load.commits import Locate, SavedCommits
from snapshots.load.view import View, is_within
from volumes.host.pools import thread_pool
from volumes.volume import PathKey

_AT_ONCE = 4


@dataclass(frozen=True)
class PathChange:
    kind: Kind | None  # None for a rescued copy, which has the path and follows no commit
    previous: str | None  # the commit before


def path_history(
    saved: SavedCommits,
    locate: Locate,
    key: PathKey,
    since: datetime | None,
    until: datetime | None,
) -> dict[str, PathChange]:
    """By the id of each commit of that time that changed the path, or anything below it."""
    listed = saved.commits(since, until)
    found = {
        commit.id: PathChange(None, None)
        for commit in listed
        if commit.rescue and (not key or view_of(locate, commit, key).find(key))
    }
    commits = [commit for commit in saved.around(since, until) if not commit.damaged_at]
    wanted = {commit.id for commit in listed}
    if places := [number for number, commit in enumerate(commits) if commit.id in wanted]:
        steps = [None, *commits][places[0] : places[-1] + 2]
        found |= _changes(saved, locate, key, steps)
    return found


def _changes(
    saved: SavedCommits, locate: Locate, key: PathKey, steps: Sequence[Commit | None]
) -> Iterator[tuple[str, PathChange]]:
    def has_it(view: View | None) -> bool:
        return bool(view and (not key or view.find(key)))

    known = {
        (previous, commit_id): [t for t in touches if is_within(t[0], key) or is_within(key, t[0])]
        for previous, commit_id, touches in saved.touches()
    }
    compared = {
        commit.id: commit
        for previous, later in pairwise(steps)
        if later and not (previous and (previous.id, later.id) in known)
        for commit in (previous, later)
        if commit and commit.kind == "checkpoint"
    }

    def opened(commit: Commit) -> View:
        has_it(view := view_of(locate, commit, key))
        return view

    with thread_pool(_AT_ONCE) as pool:  # each takes a request for every folder on the way
        ready = dict(zip(compared, pool.map(opened, compared.values()), strict=True))

    def take(commit: Commit | None) -> View | None:
        return (ready.pop(commit.id, None) or opened(commit)) if commit else None

    exists = has_it(view := take(steps[0]))
    for previous, commit in pairwise(steps):
        assert commit
        existed = exists
        if previous and (touches := known.get((previous.id, commit.id))) is not None:
            changed, exists, view = *_effect(touches, key, existed=existed), None
        else:
            before, view = view or take(previous), take(commit)
            assert view
            changed, exists = any(differences(before, view, key)), has_it(view)
        if changed:
            kind: Kind = "modified" if existed == exists else "added" if exists else "removed"
            yield commit.id, PathChange(kind, previous.id if previous else None)


def _effect(touches: Touches, key: PathKey, *, existed: bool) -> tuple[bool, bool]:
    """Whether the commit changed the path, and whether the path exists afterwards."""
    changed, exists = False, existed
    for touched, left in touches:
        if touched == key:
            changed, exists = True, left != "nothing"
        elif is_within(touched, key):
            changed = True
        elif left != "folder":  # of a folder above it
            changed, exists = existed, False
    return changed, exists
