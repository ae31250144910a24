"""The catalog: the commits of a history, and the restic files that count.

It is kept as a few sealed segments that the head lists, so that a commit writes one small
object however long the history is.
"""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct, field

from snapshots.head import CommitRef, Consistency, Digest, Id, Kind, Time

VOLUME_NAME = "[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"


class SavedVolume(Struct, frozen=True):
    name: Annotated[str, Meta(pattern=f"^{VOLUME_NAME}$")]
    path: str  # where it is in the restic snapshot
    entries: int
    bytes: int


class Commit(Struct, frozen=True, omit_defaults=True):
    id: Id
    time: Time
    kind: Kind
    consistency: Consistency
    restic_id: Digest
    owner: str
    epoch: int
    volumes: tuple[SavedVolume, ...]
    reverts_to: Id | None = None
    rescue: Id | None = None  # the rescued-<id> folder that holds it

    @property
    def ref(self) -> CommitRef:
        return CommitRef(self.id, self.time, self.kind, self.consistency)


class Catalog(Struct, frozen=True):
    """Also the form of one segment. Commits are oldest first; files map names to sizes."""

    commits: tuple[Commit, ...] = ()
    snapshots: dict[Digest, int] = field(default_factory=dict)
    index: dict[Digest, int] = field(default_factory=dict)

    def find(self, commit_id: str) -> Commit | None:
        return next((c for c in reversed(self.commits) if c.id == commit_id), None)

    def without(self, snapshots: set[str], index: set[str]) -> "Catalog":
        return Catalog(
            tuple(c for c in self.commits if c.restic_id not in snapshots),
            {name: size for name, size in self.snapshots.items() if name not in snapshots},
            {name: size for name, size in self.index.items() if name not in index},
        )


def merge(segments: Iterable[Catalog]) -> Catalog:
    commits: list[Commit] = []
    snapshots: dict[str, int] = {}
    index: dict[str, int] = {}
    for segment in segments:
        commits += segment.commits
        snapshots |= segment.snapshots
        index |= segment.index
    return Catalog(tuple(commits), snapshots, index)
