"""Keeping the archive within the retention policy, oldest first, and with no pin lost."""

import logging
from collections.abc import Callable, Set

from snapshots.errors import Damaged, Overtaken
from snapshots.history.catalog import ArchivedJournal
from snapshots.history.head import Head, Keep
from snapshots.history.history import History
from snapshots.history.lease import Lease
from snapshots.maintenance import retention
from snapshots.save.checkpoint import checkpoint_archived

log = logging.getLogger(__name__)

_READERS_S = 60.0  # short, since the bytes cost until they are deleted


def thin(
    history: History, lease: Lease, keep: Keep, check: Callable[[], None]
) -> list[ArchivedJournal]:
    """Make a checkpoint of each pinned commit, then let go what is too old or too much."""
    with history.lock:
        held = _checkpoint_all(history, lease, lasting := lease.head.lasting, check)
        head, catalog = lease.head, history.current(lease)
        kept = retention.kept_journals(catalog, keep, history.remote.clock.now())
        gone = [each for each in catalog.archived if each not in kept and each.name not in held]
        if not gone:
            return []
        listings = history.archive.listings(gone)
        dropped = {commit.id for listing in listings.values() for commit in listing.commits}

        def unless_pinned(now: Head) -> Head:
            if (now.lasting - lasting) & dropped:
                raise Overtaken("A rollback or a pin needs what was being dropped. Try again.")
            return now

        check()
        history.rewrite(lease, head, catalog.without_journals(gone), unless_pinned)
    for name, listing in listings.items():
        was_just_the_journal = name == catalog.archived[-1].name
        after_s = None if was_just_the_journal else _READERS_S
        history.delete_later(history.archive.objects_of(name, listing), after_s)
    return gone


def _checkpoint_all(
    history: History, lease: Lease, wanted: Set[str], check: Callable[[], None]
) -> set[str]:
    """Returns the journals that must stay, since damage keeps a wanted commit in them."""
    head, catalog = lease.head, history.current(lease)
    wanted = wanted - {*head.journal, *(commit.id for commit in catalog.commits)}
    if not wanted:
        return set()
    listings = history.archive.listings(catalog.archived)
    held = {each.name for each in catalog.archived} - listings.keys()
    for name, listing in listings.items():
        for commit_id in (commit.id for commit in listing.commits if commit.id in wanted):
            try:
                checkpoint_archived(history, lease, commit_id, check)
            except Damaged as error:
                log.warning("Commit %s is to be kept, but cannot be read. %s", commit_id, error)
                held.add(name)
    return held
