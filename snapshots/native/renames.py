"""Keeping a file in a fuzzy commit although renames hid it from every pass.

A pass can see that a file has left its name and then miss it under the next. An older version
under its old name is then better than none.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from snapshots.disk.inotify import CREATED, MOVED_IN, MOVED_OUT
from snapshots.disk.scan import Key
from snapshots.native import records
from snapshots.native.records import Record
from snapshots.native.tree import Draft


@dataclass(frozen=True)
class Kept:
    keys: list[Key]
    elusive: bool  # some were still being renamed, so their newest content may be missing


def keep_renamed(
    draft: Draft,
    removed: Mapping[Key, Record],
    events: Mapping[Key, int],
    unseen: Mapping[Key, int],
    unread: Set[Key],
) -> Kept:
    """Put back what the passes `removed`, parents first, if it has probably not been deleted.

    `events` are those of the whole cut, `unseen` those after its last pass, and `unread` the files
    that were gone when that pass came to read them.
    """
    elusive = any(flags & MOVED_IN and draft.get(key) is None for key, flags in events.items())
    present = filter(None, map(draft.get, draft.changed))
    found = {records.inode(record) for record in present}
    back: dict[Key, bool] = {}  # whether its name is in use again
    for key in sorted(removed):
        folder, record = key.rpartition(b"/")[0], removed[key]
        if draft.get(key) is not None or draft.children(folder) is None:
            continue
        reused = back.get(folder) or bool(unseen.get(key, 0) & (MOVED_IN | CREATED))
        moved = folder in back or events.get(key, 0) & MOVED_OUT
        lost = elusive and moved and records.inode(record) not in found
        if reused or (lost and draft.base.get(key) is not None):
            draft.put(key, record)
            back[key] = reused
    return Kept(list(back), elusive and (not all(back.values()) or bool(unread)))
