"""Finding a commit among the states that a mirror's copy keeps."""

import logging
from bisect import bisect_right
from contextlib import suppress
from datetime import datetime

from backends.errors import BadSettings
from snapshots.errors import Damaged, NoHistory, NoSuchSnapshot, WrongPassword
from snapshots.history import kept_states
from snapshots.history.catalog import Commit
from snapshots.history.kept_states import KeptState, PastRemote
from snapshots.history.remote import Remote
from snapshots.load.commits import SavedCommits

log = logging.getLogger(__name__)


def holding(remote: Remote, at: str | datetime | None) -> Remote:
    """`remote`, or the earlier state of it that has the commit which `at` names."""
    if at is None or not (states := [s for s in kept_states.listed(remote) if s.commit]):
        return remote
    best, best_state = _find(remote, at), None
    if isinstance(at, datetime):  # the next state has the commits between the two, if it is honest
        after = bisect_right(states, at, key=lambda state: state.time)
        candidates = states[max(after - 1, 0) : after + 1]
    else:
        candidates = sorted(states, key=lambda s: ((s.commit or "").startswith(at), s.time))[::-1]
    for state in candidates:
        if best and isinstance(at, str):
            break
        found = _find(PastRemote.of(remote, state), at)
        if found and not (best and best.time >= found.time):
            best, best_state = found, state
    return _announced(remote, best_state) if best_state else remote


def _announced(remote: Remote, state: KeptState) -> PastRemote:
    log.info("Reading the state that was mirrored at %s.", state.time.isoformat(timespec="seconds"))
    return PastRemote.of(remote, state)


def _find(remote: Remote, at: str | datetime) -> Commit | None:
    with suppress(NoSuchSnapshot, NoHistory, Damaged, WrongPassword, BadSettings):
        return SavedCommits(remote).choose(at)
    return None
