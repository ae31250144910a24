"""The archive: journals that checkpoints have replaced, kept so that their commits can be read.

The catalog has a few fields for each. Its commits are in a listing, which few readers need.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from snapshots.errors import Damaged
from snapshots.history import records
from snapshots.history.catalog import ArchivedJournal, Catalog, Commit
from snapshots.history.head import Digest
from snapshots.history.journal import Journal, JournalEntry
from snapshots.history.journal_objects import AT_ONCE, JournalObjects
from snapshots.repository import blobs
from snapshots.repository.crypto import CipherKey
from volumes.host.pools import thread_pool

_MOST_TOUCHES = 100_000  # beyond this, whoever wants the paths reads the manifests

Left = Literal["nothing", "folder", "other"]
Touches = list[tuple[bytes, Left]]
"""The paths that a commit changed, each with what it left there."""


class Listing(Struct, frozen=True):
    commits: tuple[Commit, ...]
    packs: tuple[Digest, ...]  # all that those commits have
    unindexed: tuple[Digest, ...]  # those that nothing else reaches
    packed_touches: bytes

    def touches(self) -> dict[str, Touches]:
        """By commit, and also for one that became the next checkpoint. Empty if they were many."""
        plain = blobs.decompress(self.packed_touches)
        return msgspec.msgpack.decode(plain, type=dict[str, Touches])


def in_order(catalog: Catalog, listings: Mapping[str, Listing]) -> Iterator[Commit]:
    """The checkpoints and the commits of those listings, oldest first, with any damage marked."""
    checkpoints = {commit.id: commit for commit in catalog.commits}
    following = {each.base: each for each in catalog.archived if each.name in listings}
    for base in catalog.commits:
        if checkpoints.pop(base.id, None):
            yield base
        if archived := following.get(base.id):
            for number, commit in enumerate(listings[archived.name].commits):
                damaged_at = base.damaged_at or (number >= archived.sound and archived.damaged_at)
                marked = replace(commit, damaged_at=damaged_at) if damaged_at else commit
                yield checkpoints.pop(commit.id, marked)


def touches_of(entry: JournalEntry) -> Touches:
    def left(record: bytes | None) -> Left:
        return "nothing" if not record else "folder" if records.is_folder(record) else "other"

    return [(change.key, left(change.record)) for change in entry.changes()]


def encode(
    master: CipherKey, replaced: Sequence[JournalEntry], checkpoint: str, spent_packs: Set[str]
) -> tuple[ArchivedJournal, Listing, bytes]:
    """The record, the listing and its object, for the `replaced` entries before `checkpoint`."""
    entries = [entry for entry in replaced if entry.commit.id != checkpoint]
    packs = tuple(pack.name for entry in entries for pack in entry.packs)
    listing = Listing(
        tuple(entry.commit for entry in entries),
        packs,
        tuple(filter(spent_packs.__contains__, packs)),
        blobs.compress(msgspec.msgpack.encode(_touches(replaced))),
    )
    sealed = blobs.seal_file(master, msgspec.msgpack.encode(listing))
    times = [commit.time for commit in listing.commits]
    size = sum(entry.size + entry.pack_bytes for entry in entries)
    record = ArchivedJournal(
        blobs.name_of(sealed), entries[0].previous, len(entries), min(times), max(times), size
    )
    return record, listing, sealed


def _touches(entries: Sequence[JournalEntry]) -> dict[str, Touches]:
    found, count = {}, 0
    for entry in entries:
        found[entry.commit.id] = touches = touches_of(entry)
        if (count := count + len(touches)) > _MOST_TOUCHES:
            return {}
    return found


def decode(master: CipherKey, name: str, sealed: bytes) -> Listing:
    """Raises ValueError."""
    if blobs.name_of(sealed) != name:
        raise ValueError("its hash is not its name")
    return msgspec.msgpack.decode(blobs.open_file(master, sealed), type=Listing)


class Archive:
    """Reads one history's listings, and the journals that they list."""

    def __init__(self, objects: JournalObjects) -> None:
        self._objects, self._remote, self._history = objects, objects.remote, objects.history

    def listing(self, archived: ArchivedJournal) -> Listing:
        key = self._remote.layout.listing(self._history, archived.name)
        try:
            return decode(self._objects.master, archived.name, self._remote.fetch(key))
        except (ValueError, RecursionError) as error:
            raise self._remote.damaged(key, f"is damaged ({error})") from None

    def listings(self, journals: Sequence[ArchivedJournal]) -> dict[str, Listing]:
        """By name, in the same order, and without those that are missing or damaged."""

        def read(archived: ArchivedJournal) -> Listing | None:
            with suppress(Damaged):
                return self.listing(archived)
            return None

        with thread_pool(AT_ONCE) as pool:
            found = zip(journals, pool.map(read, journals), strict=True)
            return {archived.name: listing for archived, listing in found if listing}

    def journal(
        self, catalog: Catalog, archived: ArchivedJournal, commits: Sequence[Commit]
    ) -> Journal:
        """`commits` is its listing's, or the start of those."""
        if not (base := catalog.find(archived.base)):
            raise self._remote.damaged(self._remote.layout.head, f"lacks commit {archived.base}")
        commit_ids = [commit.id for commit in commits]
        entries: dict[str, JournalEntry] = {}
        return self._objects.linked(
            base, commit_ids, entries, self._objects.read(commit_ids, entries)
        )

    def find(self, catalog: Catalog, commit_id: str) -> tuple[ArchivedJournal, Journal] | None:
        """The journal that has this commit, and the way to it."""
        listings = self.listings(catalog.archived)
        for archived in catalog.archived:
            commits = listings[archived.name].commits if archived.name in listings else ()
            for count, commit in enumerate(commits, 1):
                if commit.id == commit_id:
                    chain = self.journal(catalog, archived, commits[:count])
                    return archived, chain.whole()
        return None

    def objects_of(self, name: str, listing: Listing) -> list[str]:
        """The keys that only this archived journal reaches."""
        root = self._remote.layout.repository(self._history)
        packs = (f"{root}data/{pack[:2]}/{pack}" for pack in listing.unindexed)
        entries = (self._objects.key(commit.id) for commit in listing.commits)
        return [self._remote.layout.listing(self._history, name), *entries, *packs]
