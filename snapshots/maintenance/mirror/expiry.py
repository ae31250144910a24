"""Letting a copy's old states go."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise, takewhile

from snapshots.history import kept_states
from snapshots.history.kept_states import KeptState
from snapshots.history.remote import Remote
from snapshots.maintenance.inventory import Inventory, delete_all
from snapshots.repository.layout import KEPT_STATES_ID

_SLACK = 1 / 30  # a sweep reads every state, so it waits until it is worth it


def _has_lasted(state: KeptState, now: datetime | None, seconds: float) -> bool:
    return bool(now and state.stored and (now - state.stored).total_seconds() >= seconds)


def outlived(states: Sequence[KeptState], now: datetime | None, keep_s: float) -> list[KeptState]:
    """A state's time runs from when the next one replaced it."""
    pairs = takewhile(lambda pair: _has_lasted(pair[1], now, keep_s), pairwise(states))
    return [state for state, _ in pairs]


def to_sweep(states: Sequence[KeptState], now: datetime | None, keep_s: float) -> list[KeptState]:
    """The last state that is known to be good stays, however old."""
    good = [state for state in states if state.is_checked][-1:]
    if all(state in good for state in outlived(states, now, keep_s * (1 + _SLACK))):
        return []
    return [state for state in outlived(states, now, keep_s) if state not in good]


def store_time(copy: Remote, key: str) -> datetime | None:
    """Just after `key` was written. The mirror's own clock is not trusted."""
    return next((entry.modified for entry in copy.patient.list(key) if entry.key == key), None)


def sweep(copy: Remote, states: Sequence[KeptState], old: Sequence[KeptState]) -> int:
    """Delete the `old` states, and what no other has. Returns the bytes deleted."""
    inventory = Inventory.take(copy)
    left = [state for state in kept_states.listed(copy) if state not in old]
    kept = kept_states.keys_of(copy, left)
    # Unless the newest state was checked, an earlier key file may be the only one that opens it.
    roots = {key.removesuffix("config") for key in kept if key.endswith("/config")}
    key_files = () if states[-1].is_checked else tuple(f"{root}keys/" for root in roots)
    inventory.histories.pop(KEPT_STATES_ID, None)
    began = states[states.index(old[-1]) + 1].stored  # what is newer may be a running mirror's
    garbage = [
        entry
        for entries in (*inventory.histories.values(), *inventory.rescues.values())
        for entry in entries
        if entry.key not in kept and not entry.key.startswith(key_files)
        if began and entry.modified and entry.modified <= began
    ]
    delete_all(copy, (state.key for state in old))
    delete_all(copy, (entry.key for entry in garbage))
    return sum(entry.size for entry in garbage)
