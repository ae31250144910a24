"""Letting a copy's old states go."""

from collections.abc import Sequence
from datetime import datetime

from snapshots.history import kept_states
from snapshots.history.kept_states import KeptState
from snapshots.history.remote import Remote
from snapshots.maintenance.inventory import Inventory, delete_all

_SLACK = 1 / 30  # a sweep reads every state, so it waits until it is worth it


def _has_lasted(state: KeptState, now: datetime | None, seconds: float) -> bool:
    return bool(now and state.stored and (now - state.stored).total_seconds() >= seconds)


def expired(states: Sequence[KeptState], now: datetime | None, keep_s: float) -> int:
    """How many of the oldest may go. A state's time runs from when the next one replaced it."""
    count = 0
    while count + 1 < len(states) and _has_lasted(states[count + 1], now, keep_s):
        count += 1
    return count if count and _has_lasted(states[1], now, keep_s * (1 + _SLACK)) else 0


def store_time(copy: Remote) -> datetime | None:
    """Just after the head was written. The mirror's own clock is not trusted with deleting."""
    heads = (e.modified for e in copy.patient.list(copy.layout.head) if e.key == copy.layout.head)
    return next(heads, None)


def sweep(copy: Remote, states: Sequence[KeptState], count: int) -> int:
    """Delete the oldest `count` states, and what no other has. Returns the bytes deleted."""
    inventory, top = Inventory.take(copy), f"{copy.layout.name}/"
    kept: set[str] = set()
    for state in kept_states.listed(copy):
        if state not in states[:count]:
            kept.update(top + key for key in state.read(copy).keys)
    inventory.histories.pop(kept_states.FOLDER_ID, None)
    began = states[count].stored  # what is newer may belong to a run that is under way
    garbage = [
        entry
        for entries in (*inventory.histories.values(), *inventory.rescues.values())
        for entry in entries
        if entry.key not in kept and began and entry.modified and entry.modified <= began
    ]
    delete_all(copy, (entry.key for entry in garbage))
    delete_all(copy, (state.key for state in states[:count]))
    return sum(entry.size for entry in garbage)
