"""The catalog: the commits of a history, and the restic files that count.

The catalog is kept as a few sealed segments that the head lists, so that a commit writes one small
object however long the history is.
"""

from collections.abc import Collection, Iterable, Set

from msgspec import Struct, field
from msgspec.structs import replace

from snapshots.history.head import CommitRef, Consistency, Digest, Id, Kind, Time
from volumes.volume import SavedVolume


class Tally(Struct, frozen=True, array_like=True):
    """Changed entries and new bytes. A running total survives the loss of commits in between."""

    entries: int
    bytes: int


def tally_after(previous: "Commit | None", entries: int, new_bytes: int) -> Tally:
    before = (previous and previous.tally) or Tally(0, 0)
    return Tally(before.entries + entries, before.bytes + new_bytes)


def changed_between(previous: "Commit | None", commit: "Commit") -> Tally | None:
    """None if that is not known, as for a step back or a commit of an earlier release."""
    if not (previous and (after := commit.tally)) or commit.reverts_to:
        return None
    before = previous.tally or Tally(0, 0)
    changed = Tally(after.entries - before.entries, after.bytes - before.bytes)
    return changed if min(changed.entries, changed.bytes) >= 0 else None


class Commit(Struct, frozen=True, omit_defaults=True):
    """One saved state of the volumes, as the catalog and the journal describe it."""

    id: Id
    time: Time
    kind: Kind
    consistency: Consistency
    restic_id: Digest | None  # None in the journal
    owner: str
    epoch: int
    volumes: tuple[SavedVolume, ...]
    reverts_to: Id | None = None
    rescue: Id | None = None  # the rescued-<id> folder that holds it
    pins: Id | None = None  # an earlier commit, which this one pins for a week
    damaged_at: Time | None = None
    tally: Tally | None = None

    @property
    def ref(self) -> CommitRef:
        return CommitRef(self.id, self.time, self.kind, self.consistency)


class ArchivedJournal(Struct, frozen=True, omit_defaults=True):
    """The commits between two checkpoints."""

    name: Digest  # of its listing
    base: Id  # the checkpoint that they follow
    count: int  # without those that have become checkpoints since
    first: Time
    last: Time
    bytes: int
    damaged_at: Time | None = None
    sound: int = 0  # how many of them come before the damage


class Catalog(Struct, frozen=True):
    """A catalog or one of its segments. Commits are oldest first; files map names to sizes."""

    commits: tuple[Commit, ...] = ()
    snapshots: dict[Digest, int] = field(default_factory=dict)
    index: dict[Digest, int] = field(default_factory=dict)
    archived: tuple[ArchivedJournal, ...] = ()  # only under a head of format 2

    @property
    def count(self) -> int:
        return len(self.commits) + sum(each.count for each in self.archived)

    def find(self, commit_id: str) -> Commit | None:
        return next((c for c in reversed(self.commits) if c.id == commit_id), None)

    def forgetting(self, commit_ids: Set[str]) -> "Catalog":
        """The catalog without those commits. A snapshot stays if a remaining commit shares it."""
        commits = tuple(commit for commit in self.commits if commit.id not in commit_ids)
        used = {commit.restic_id for commit in commits}
        snapshots = {name: size for name, size in self.snapshots.items() if name in used}
        return replace(self, commits=commits, snapshots=snapshots)

    def without_journals(self, gone: Collection[ArchivedJournal]) -> "Catalog":
        return replace(self, archived=tuple(each for each in self.archived if each not in gone))

    def with_journal(self, changed: ArchivedJournal) -> "Catalog":
        archived = (changed if each.name == changed.name else each for each in self.archived)
        return replace(self, archived=tuple(archived))

    def includes(self, other: "Catalog") -> bool:
        return (
            self.index.keys() >= other.index.keys()
            and self.snapshots.keys() >= other.snapshots.keys()
            and set(self.archived) >= set(other.archived)
        )

    def with_index(self, index: dict[str, int]) -> "Catalog":
        return replace(self, index=index)


def merge(segments: Iterable[Catalog]) -> Catalog:
    commits: list[Commit] = []
    snapshots: dict[str, int] = {}
    index: dict[str, int] = {}
    archived: list[ArchivedJournal] = []
    for segment in segments:
        commits += segment.commits
        snapshots |= segment.snapshots
        index |= segment.index
        archived += segment.archived
    return Catalog(tuple(commits), snapshots, index, tuple(archived))
