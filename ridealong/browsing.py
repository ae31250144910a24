"""What `snapshots`, `ls`, `cat` and `diff` print. No saved name reaches a terminal as it is."""

import json
import logging
import stat
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import islice, pairwise

from backends.errors import BadSettings
from ridealong import render
from snapshots.errors import NoSuchSnapshot
from snapshots.history import kept_states, nodes, records
from snapshots.history.catalog import Commit, Tally, changed_between
from snapshots.history.remote import Remote
from snapshots.load import browse
from snapshots.load.browse import Paths
from snapshots.load.commits import Locate, SavedCommits
from snapshots.load.path_history import PathChange, path_history
from snapshots.load.picking import pick
from snapshots.maintenance import retention
from snapshots.progress import size
from volumes.errors import shown

log = logging.getLogger(__name__)

When = str | datetime | None


def snapshots(
    remote: Remote,
    since: datetime | None,
    until: datetime | None,
    path: str | None,
    *,
    as_json: bool,
) -> None:
    if since and until and since > until:
        raise BadSettings("--since is later than --until. Swap them.")
    saved = SavedCommits(remote)
    commits, history = saved.commits(since, until), saved.in_order()
    if saved.head_missing:
        log.warning("Only rescued copies are listed: %s", saved.head_missing)
    if saved.broken:
        log.warning("Later commits are left out: %s", saved.broken)
    touching: Mapping[str, PathChange] = {}
    if path is not None and commits:
        key = Paths(*commits).key(path)
        touching = saved.reading(lambda locate: path_history(saved, locate, key, since, until))
        commits = [commit for commit in commits if commit.id in touching]
    pins, labels = retention.pinned_until(history, remote.clock.now()), saved.labels
    changed = {new.id: changed_between(old, new) for old, new in pairwise([None, *history]) if new}
    rows = [
        (c, changed.get(c.id), pins.get(c.id), labels.get(c.id, []), touching.get(c.id))
        for c in commits
    ]
    states = kept_states.listed(remote)
    if as_json:
        listed = {"name": remote.layout.name, "snapshots": [_commit_json(*row) for row in rows]}
        kept = [{"time": state.time, "commit": state.commit} for state in reversed(states)]
        print(render.as_json(listed | ({"kept_states": kept} if kept else {})))
        return
    if rows:
        titles = "ID", "TIME", "KIND", "CONSISTENCY", "ENTRIES", "SIZE", "RESTIC ID", "OWNER"
        print(render.table([(*titles, "CHANGED", "NOTE"), *(_commit_row(*row) for row in rows)]))
    elif not history:
        print("Nothing is saved under this name.")
    else:
        which = "is of that time" if path is None else f"changed {shown(path)}"
        print(f"No commit {which}{' then' * bool(path is not None and (since or until))}.")
    known = {commit.id for commit in history}
    if gone := [state for state in reversed(states) if state.commit not in known]:
        print("\nThe mirror also keeps these states, for --as-of and --at:")
        cells = (
            (state.time.astimezone().isoformat(), state.commit or "destroyed") for state in gone
        )
        print(render.table([("AS OF", "NEWEST COMMIT"), *cells]))


def _commit_json(
    commit: Commit,
    changed: Tally | None,
    pinned_until: datetime | None,
    labels: list[str],
    path: PathChange | None,
) -> dict[str, object]:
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
        "pinned_until": pinned_until,
        "labels": labels,
        "damaged_at": commit.damaged_at,
        "changed": changed and {"entries": changed.entries, "bytes": changed.bytes},
    } | ({"change": path.kind, "previous": path.previous} if path else {})


def _commit_row(
    c: Commit,
    changed: Tally | None,
    pinned_until: datetime | None,
    labels: list[str],
    path: PathChange | None,
) -> tuple[str, ...]:
    notes = (
        path and (path.kind or "has it"),
        path and path.kind == "removed" and f"last in {path.previous}",
        c.damaged_at and "damaged",
        pinned_until and "pinned",
        *(f"pinned as {label}" for label in labels),
        c.reverts_to and f"back to {c.reverts_to}",
    )
    return (
        *(c.id, render.time(c.time), c.kind, c.consistency),
        *(str(sum(v.entries for v in c.volumes)), size(sum(v.bytes for v in c.volumes))),
        *((c.restic_id or "-")[:8], c.owner),
        f"{changed.entries} ({size(changed.bytes)})" if changed else "-",
        ", ".join(note for note in notes if isinstance(note, str)),
    )


def ls(remote: Remote, path: str, at: When, *, consistent: bool, as_json: bool) -> None:
    saved = SavedCommits(remote)
    commit = pick(saved, at, consistent=consistent)
    key = (paths := Paths(commit)).key(path)
    found = saved.reading(lambda locate: browse.list_folder(locate, commit, key))
    if as_json:
        entries = (_entry_json(paths.path(key), record) for key, record in found)
        _print_json({"commit": commit.id}, "entries", entries)
    elif found:
        print(render.table([_entry_row(paths.path(key), record) for key, record in found]))


def _entry_json(path: bytes, record: bytes) -> dict[str, object]:
    found, target = records.stat_of(record), records.extras(record).target
    return {
        "path": _text(path),
        "type": nodes.kind_of(found.mode),
        "size": records.size(record),
        "mode": stat.S_IMODE(found.mode),
        "mtime": nodes.time_text(found.mtime_s, found.mtime_ns),
        "uid": found.uid,
        "gid": found.gid,
        "target": _text(target) or None,
    }


def _entry_row(path: bytes, record: bytes) -> tuple[str, ...]:
    found, target = records.stat_of(record), records.extras(record).target
    mtime = nodes.time_text(found.mtime_s, 0)
    if "1970" <= mtime < "9999":  # beyond, another zone may have no such year
        mtime = render.time(datetime.fromisoformat(mtime))
    name = shown(path) + (f" -> {shown(target)}" if target else "/" * records.is_folder(record))
    owner = f"{found.uid}:{found.gid}"
    return stat.filemode(found.mode), owner, str(records.size(record)), mtime, name


def cat(remote: Remote, path: str, at: When, *, consistent: bool) -> None:
    saved, written = SavedCommits(remote), 0
    commit = pick(saved, at, consistent=consistent)
    key = Paths(commit).key(path)

    def write(locate: Locate) -> None:
        nonlocal written
        position = 0  # a second attempt must not write anything twice
        for piece in browse.read_file(locate, commit, key):
            written += sys.stdout.buffer.write(piece[written - position :])
            position += len(piece)

    saved.reading(write)
    sys.stdout.flush()


def diff(remote: Remote, old: When, new: When, path: str, *, as_json: bool) -> None:
    saved = SavedCommits(remote)
    before, after = old and saved.choose(old), saved.choose(new)
    if not before:
        history = saved.around(after.time, after.time)
        before = [None, *history][history.index(after)]
    key = (paths := Paths(*filter(None, (before, after)))).key(path)
    found: list[tuple[bytes, str]] = []
    log.info("From %s to %s.", before.id if before else "nothing", after.id)

    def compare(locate: Locate) -> None:
        newer, older = browse.view_of(locate, after, key), None
        if isinstance(before, Commit):
            older = browse.view_of(locate, before, key)
        found.extend(islice(browse.differences(older, newer, key), len(found), None))
        if key and not (found or newer.find(key)):
            raise NoSuchSnapshot(f"Neither commit has {shown(path)}. See `ridealong ls`.")

    saved.reading(compare)
    if as_json:
        changes = ({"path": _text(paths.path(key)), "change": kind} for key, kind in found)
        _print_json({"from": before.id if before else None, "to": after.id}, "changes", changes)
    else:
        sys.stdout.writelines(f"{kind:8}  {shown(paths.path(key))}\n" for key, kind in found)


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _print_json(fields: dict[str, object], title: str, items: Iterable[object]) -> None:
    """One item a line, in ASCII, so that any name is harmless and can be turned back."""
    sys.stdout.write(f'{json.dumps(fields)[:-1]}, "{title}": [')
    sys.stdout.writelines(f"{',' * bool(n)}\n  {json.dumps(item)}" for n, item in enumerate(items))
    print("\n]}")
