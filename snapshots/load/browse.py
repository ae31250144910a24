"""`ls`, `cat` and `diff`: looking into commits with no restore."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

from backends.errors import BadSettings
from snapshots.errors import NoSuchSnapshot
from snapshots.history import records
from snapshots.history.catalog import Commit
from snapshots.history.file_list import TOP, join
from snapshots.load.commits import Locate
from snapshots.load.view import Node, View, is_within
from volumes.errors import shown
from volumes.volume import PathKey

Kind = Literal["added", "removed", "modified"]
_Pair = tuple[PathKey, Node | None, Node | None]

_FOLDERS_AT_ONCE = 32


class Paths:
    """Paths as `export` lays them out: from the top of a lone volume, or else VOLUME/PATH."""

    def __init__(self, *commits: Commit) -> None:
        self._tops = {v.name.encode(): os.fsencode(v.path) for c in commits for v in c.volumes}
        self._only = next(iter(self._tops)) if len(self._tops) == 1 else TOP

    def key(self, typed: str) -> PathKey:
        """An absolute path may also be the one that the volume was saved from."""
        path, start = os.path.normpath(os.fsencode(typed)), self._only
        for name, top in self._tops.items():
            if is_within(path, top):
                path, start = path.removeprefix(top), name
                break
        parts = [part for part in (start, *path.split(b"/")) if part not in (b"", b".")]
        if b".." in parts:
            raise BadSettings(f"{shown(typed)} leads out of the volume. Leave out the `..`.")
        return b"/".join(parts)

    def path(self, key: PathKey) -> bytes:
        return (key.partition(b"/")[2] or b".") if self._only else key

    def missing(self, key: PathKey, commit: Commit) -> NoSuchSnapshot:
        start = "the top of the volume" if self._only else "a volume's name"
        return NoSuchSnapshot(
            f"Commit {commit.id} has no {shown(self.path(key))}. A path starts with {start}, and "
            "`ridealong snapshots --path` shows when it came and went."
        )


def list_folder(locate: Locate, commit: Commit, key: PathKey) -> list[tuple[PathKey, bytes]]:
    """Each entry's key and record. For what is not a folder, that one entry."""
    view = View(locate(commit), lambda k: is_within(key, k) or k.rpartition(b"/")[0] == key)
    if not key:
        children = view.volumes()
    elif (node := _existing(view, commit, key)).is_folder:
        children = view.children(key, node)
    else:
        return [(key, node.record)]
    return [(join(key, name), children[name].record) for name in sorted(children)]


def read_file(locate: Locate, commit: Commit, key: PathKey) -> Iterator[bytes]:
    view = View(locate(commit), partial(is_within, key))
    node = _existing(view, commit, key) if key else None
    if node and records.is_file(node.record):
        return view.content(node)
    path = shown(Paths(commit).path(key) or b".")
    if node and (target := records.extras(node.record).target):
        raise BadSettings(f"{path} is a link to {shown(target)}, which is not followed.")
    raise BadSettings(f"{path} is not a regular file. See `ridealong ls`.")


def _existing(view: View, commit: Commit, key: PathKey) -> Node:
    if not (node := view.find(key)):
        raise Paths(commit).missing(key, commit)
    return node


def view_of(locate: Locate, commit: Commit, key: PathKey) -> View:
    """For `differences` at and below `key`."""
    return View(locate(commit), lambda k: is_within(k, key) or is_within(key, k))


def differences(old: View | None, new: View, key: PathKey) -> Iterator[tuple[PathKey, Kind]]:
    """In the order of the paths' parts. A folder that is equal in both is not fetched."""
    if key:
        pending: list[_Pair] = [(key, old.find(key) if old else None, new.find(key))]
    else:
        pending = _paired(TOP, old.volumes() if old else {}, new.volumes())
    old = old or new

    def differs_below(key: PathKey, before: Node | None, after: Node | None) -> bool:
        versions = (
            view.version(key, node) if node and node.is_folder else None
            for view, node in ((old, before), (new, after))
        )
        return len(set(versions)) > 1

    def children(side: Literal[1, 2], view: View, pair: _Pair) -> dict[bytes, Node]:
        if not ((node := pair[side]) and node.is_folder):
            return {}
        if not view.has_at_hand(node):
            soon = (each[side] for each in pending[-_FOLDERS_AT_ONCE:] if differs_below(*each))
            view.prefetch([node, *filter(None, soon)])
        return view.children(pair[0], node)

    while pending:
        key, before, after = pair = pending.pop()
        if before and after and _is_modified(before, after, old.whole):
            yield key, "modified"
        elif bool(before) != bool(after):
            yield key, "added" if after else "removed"
        if differs_below(*pair):
            pending += _paired(key, children(1, old, pair), children(2, new, pair))


def _paired(folder: PathKey, old: dict[bytes, Node], new: dict[bytes, Node]) -> list[_Pair]:
    names = sorted(old.keys() | new.keys(), reverse=True)
    return [(join(folder, name), old.get(name), new.get(name)) for name in names]


def _is_modified(before: Node, after: Node, whole: Callable[[Node], bytes]) -> bool:
    if before.is_folder and after.is_folder:  # its time only repeats what its entries show
        one, other = (
            (records.stat_of(record)[:3], records.extras(record))
            for record in (before.record, after.record)
        )
        return one != other
    if not records.same_metadata(before.record, after.record):
        return True
    return before != after and not records.same_content(whole(before), whole(after))
