"""The archive: journals that checkpoints have replaced, kept so that their commits can be read.

The catalog has a few fields for each. Its commits are in a listing, which few readers need.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from snapshots.history import records
from snapshots.history.catalog import ArchivedJournal, Catalog, Commit
from snapshots.history.head import Digest
from snapshots.history.journal import JournalEntry
from snapshots.repository import blobs
from snapshots.repository.crypto import CipherKey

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
