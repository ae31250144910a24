"""Saving a disk's unsaved work as a rescued copy, which needs no lease."""

from snapshots.errors import HistoryLost
from snapshots.history.head import CommitRef
from snapshots.history.history import History
from snapshots.save.engine import EngineSetup
from snapshots.save.factory import open_engine
from volumes.host import linux
from volumes.state import StateRecord


def is_irreplaceable(record: StateRecord, boot_id: str, newest: CommitRef | None) -> bool:
    """After a power cut, a disk with the newest commit is always rescued.

    It is that commit's only other copy, and the store's may prove damaged.
    """
    power_cut = not record.clean and record.boot_id != boot_id
    return bool(power_cut and newest and record.commit == newest.id)


def rescue(setup: EngineSetup) -> None:
    """Afterwards the store has all that the disk holds, and no restore will keep the disk."""
    remote, seen = setup.remote, setup.remote.read_head()
    if not (seen and seen.head.has_history):
        raise HistoryLost(
            f"{remote.url(remote.layout.name)} has no history, so this disk may be the only copy. "
            "Put the history back, or correct the store's settings."
        )
    history = History.open(remote, seen.head.history)
    saved = history.reading(seen.head, history.commit_ids)
    if is_irreplaceable(setup.state.record, linux.boot_id(), seen.head.commit):
        saved = set()
    setup.state.note(fenced=True)
    open_engine(setup).rescue(history.keyring, saved)


def give_to_follower(setup: EngineSetup) -> None:
    """Let a follower change a former owner's disk, which by itself it would not dare.

    Even a cleanly stopped disk may be the last copy of its commit, if the store has gone back.
    """
    if setup.state.record.commit and not setup.state.record.partial:
        rescue(setup)
        # Its excluded files are stale, so none is spared.
        mark = {"partial": True, "following": True, "ready": False, "pending": None, "spared": ()}
        setup.state.update(**mark, commit_order=None)
