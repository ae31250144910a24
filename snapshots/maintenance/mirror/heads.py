"""The source's heads, and what they become in the copy."""

from collections.abc import Collection

from msgspec.structs import replace

from snapshots.history import rounds
from snapshots.history.head import Head
from snapshots.history.remote import Remote
from volumes.host.pools import thread_pool


def at_one_instant(sources: Collection[Remote]) -> dict[str, Head | None] | None:
    """By name, with None for one that has no history. None if a group moved on while it was read.

    Each group's round is closed, since the other members' copies may be updated at other times.
    """

    def read(remote: Remote) -> tuple[str, Head | None]:
        seen = remote.read_head()
        return remote.layout.name, seen.head if seen and seen.head.has_history else None

    with thread_pool(8) as pool:
        own = dict(pool.map(read, sources))
        open_rounds = (h.round for h in own.values() if h and h.round and not h.round.closed)
        others = {name for record in open_rounds for name in record.members} - own.keys()
        heads = own | dict(pool.map(read, map(next(iter(sources)).named, others)))
    for name, head in own.items():
        if head and (record := head.round):
            complete = rounds.last_complete(record, heads)
            if complete not in (record.number, record.complete):
                return None
            own[name] = replace(head, round=rounds.closed_at(record, complete))
    return own


def keeps_all_of(earlier: Head, later: Head | None) -> bool:
    """Whether the owner can have deleted nothing that `earlier` reaches, but for its journal."""
    if not later or (later.history, later.gc_cycle) != (earlier.history, earlier.gc_cycle):
        return False
    return later.catalog[: len(earlier.catalog)] == earlier.catalog


def essence(head: Head) -> tuple[object, ...]:
    """What makes a new state. A renewal of the lease does not."""
    kept = head.lasting, head.rollback, head.fallback, set(head.pins)
    return head.history, head.commit, head.catalog, head.journal, head.clean, *kept


def for_the_copy(head: Head, replaced: Head | None) -> Head:
    """Nobody owns a copy, and none of its objects is there for a save to resume from."""
    epoch = max(head.epoch, replaced.epoch if replaced and replaced.destroyed else 0)
    return replace(
        head,
        epoch=epoch,
        lease=replace(head.lease, released=True),
        gc_cycle=None,
        # A drill of the source says nothing of the copy.
        upkeep=replace(head.upkeep, asked=None, pruned_bytes=None, drill=None, passed_drill=None),
    )


def setback(earlier: Head, later: Head) -> str | None:
    """What a healthy source does not do."""
    if later.history != earlier.history:
        return "has begun a new history"
    if later.commit and earlier.commit and later.commit.time < earlier.commit.time:
        return "has gone back in time"
    return None
