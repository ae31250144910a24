"""Reading back journals, which restic cannot see."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

from snapshots.errors import Damaged
from snapshots.history.catalog import ArchivedJournal, Catalog
from snapshots.history.journal import Journal, JournalEntry
from snapshots.history.locator import Locator
from snapshots.maintenance.context import MaintenanceContext
from volumes.host.pools import thread_pool

_AT_ONCE = 4
_AHEAD_BYTES = 5 << 20


def sound_part(worker: MaintenanceContext, catalog: Catalog, chain: Journal) -> Journal:
    """The journal up to the first commit with a chunk that cannot be read."""
    transaction = worker.history.begin(catalog)

    def damage_of(entry: JournalEntry) -> Damaged | None:
        locator = Locator(transaction, worker.check)
        locator.add_journal([entry])
        try:
            deque(locator.opened(entry.blob_ids(), _AHEAD_BYTES), maxlen=0)
        except Damaged as error:
            return error
        return None

    with thread_pool(_AT_ONCE) as pool:
        for count, damage in enumerate(pool.map(damage_of, chain.entries)):
            if damage:
                return Journal(chain.base, chain.entries[:count], damage)
    return chain


def read_archived(
    worker: MaintenanceContext, catalog: Catalog, archived: ArchivedJournal
) -> Journal:
    """Its sound part. Raises Damaged if the listing is lost."""
    commits = worker.history.archive.listing(archived).commits
    return sound_part(worker, catalog, worker.history.archive.journal(catalog, archived, commits))


def damage_in_archive(
    worker: MaintenanceContext, catalog: Catalog, read: Sequence[ArchivedJournal]
) -> Iterator[tuple[ArchivedJournal, Damaged]]:
    """Whatever is not yet known. Every object is looked for, and those of `read` are read back."""
    history = worker.history
    if not (unmarked := [each for each in catalog.archived if not each.damaged_at]):
        return
    journal_key = partial(history.remote.layout.journal, history.id)
    objects = {entry.key for entry in history.remote.patient.list(journal_key(""))}
    packs = history.listed("data").keys()
    for archived in unmarked:
        try:
            listing = history.archive.listing(archived)
            has_objects = all(journal_key(commit.id) in objects for commit in listing.commits)
            if archived in read or not (has_objects and packs >= set(listing.packs)):
                read_archived(worker, catalog, archived).whole()
        except Damaged as error:
            yield archived, error
