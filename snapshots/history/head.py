"""The head: the one object that says who owns a name and which commit counts.

The fields that say so have no defaults, so a damaged head cannot decode as one with no history.
"""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from snapshots.errors import Damaged
from snapshots.repository.layout import ID, new_id
from volumes.errors import NewerFormat

FIRST_FORMAT, FORMAT = 1, 2
REPORT_WHEN_BEHIND_S = 1.0  # how often an owner that is behind renews `alive_at`
LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")  # of a pin

Id = Annotated[str, Meta(pattern=f"^{ID}$")]
Digest = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
Time = Annotated[datetime, Meta(tz=True)]
Consistency = Literal["consistent", "fuzzy"]
Kind = Literal["checkpoint", "journal", "rescued"]


class CommitRef(Struct, frozen=True):
    id: Id
    time: Time
    kind: Kind
    consistency: Consistency


class LeaseTerms(Struct, frozen=True):
    holder: Id  # the state folder's id, since two pods may be given one owner name by mistake
    ttl_s: float
    released: bool


class Keep(Struct, frozen=True):
    """A retention policy. docs/history.md explains it."""

    recent_s: float = 2 * 3600
    hourly: int = 48
    daily: int = 14
    weekly: int = 8
    monthly: int = 0
    rescued_s: float = 30 * 86400
    damaged_s: float = 7 * 86400
    # The archive may hold the larger of these: a multiple of the volumes' size, and so many bytes.
    recent_multiple: float = 5
    recent_bytes: int = 256 << 20

    @property
    def archives(self) -> bool:
        return bool(self.recent_s and (self.recent_multiple or self.recent_bytes))


class Run(Struct, frozen=True, omit_defaults=True):
    """The result of one gc or verify."""

    at: Time
    exit_code: int
    answers: Id | None = None
    forgotten: int = 0
    deleted_bytes: int = 0


class DrillRun(Struct, frozen=True):
    """The result of one `verify --trial-restore`. A failed one has only what it got to."""

    at: Time  # when it began
    exit_code: int
    commit: CommitRef | None = None
    bytes: int | None = None
    restore_s: float | None = None


class GcRequest(Struct, frozen=True):
    id: Id
    keep: Keep


class MaintenanceState(Struct, frozen=True, omit_defaults=True):
    """The head's record of gc, verify and repair: what is asked for, and how each last ended."""

    keep: Keep | None = None  # the owner's policy, so that a gc elsewhere forgets no more
    asked: GcRequest | None = None  # a gc that the owner is to run
    gc: Run | None = None
    # The packs' size after that gc; while equal, nothing needs pruning.
    pruned_bytes: int | None = None
    verify: Run | None = None
    verify_turn: int = 0
    mend: bool = False  # damage was found, and no owner has repaired it yet
    drill: DrillRun | None = None
    passed_drill: DrillRun | None = None
    keeps_drills: bool = False  # set by the owner; an earlier release drops it with those two


class Totals(Struct, frozen=True):
    commits: int
    bytes: int
    restic_id: Digest  # of the newest checkpoint


class Revert(Struct, frozen=True):
    """A restore's step back to an earlier commit."""

    rollback: bool  # False for a fallback from a fuzzy commit
    lost_after: Time


class Pin(Struct, frozen=True):
    """A commit that is kept under a label, until the label is removed."""

    commit: Id | None  # None while the owner is asked to save, and then to name the commit
    time: Time


class Deleted(Struct, frozen=True):
    """The mark of a name whose CSI volume was deleted. Any later use of the name clears it."""

    volume: str
    until: Time
    grace_s: float


class Term(Struct, frozen=True):
    history: Id
    epoch: int


class Round(Struct, frozen=True):
    """A name's part in a group whose names are saved together. rounds.py has the rules."""

    group: Id
    members: dict[str, Term]  # by name, this one included
    number: int  # the last round that this member recorded
    complete: int  # the last round that all are known to have recorded
    before: Id | None  # this member's commit in round `complete`, unless that is its newest
    closed: bool = False  # `complete` is final


class Setback(Struct, frozen=True):
    """What a mirror saw happen to its source, which a healthy one does not do."""

    at: Time
    what: str
    good_at: Time  # the last time before it at which the copy equalled the source


class Mirrored(Struct, frozen=True):
    """The mark of a mirror's copy. A takeover clears it, and so does an earlier release."""

    source: str
    at: Time  # when the copy was last known to equal the source
    asked: set[str]  # the source's pins and rollback, so that one on the copy shows
    setback: Setback | None = None  # the last


class Head(Struct, frozen=True):
    format: int
    history: Id
    destroyed: bool
    owner: str
    epoch: int
    lease: LeaseTerms
    nonce: Id
    commit: CommitRef | None
    fallback: Id | None  # a consistent commit that restore prefers to a fuzzy newest one
    catalog: tuple[Digest, ...]
    journal: tuple[Id, ...]  # the commits since the catalog's last, oldest first
    clean: bool  # nothing was written after the newest commit
    safe_as_of: Time | None
    window_s: float
    conditions: dict[str, Time]  # each type's start time; no messages, which may name files
    rollback: Id | None = None  # the commit that the next restore goes back to
    totals: Totals | None = None
    upkeep: MaintenanceState = MaintenanceState()
    alive_at: Time | None = None  # the owner's last report, by the clock that dates its commits
    revert: Revert | None = None  # a step back that no finished restore has reported yet
    # Changes before anyone deletes an uncommitted pack that was uploaded under it. A release that
    # does not know the field drops it, which is as safe.
    gc_cycle: Id | None = None
    user: str | None = None  # the id of the CSI volume that has the name
    owner_reads: int = FIRST_FORMAT  # the highest format; an earlier release drops this too
    pins: dict[str, Pin] = field(default_factory=dict)
    deleted: Deleted | None = None
    round: Round | None = None
    mirror: Mirrored | None = None

    @property
    def has_history(self) -> bool:
        return self.commit is not None and not self.destroyed

    @property
    def commit_id(self) -> str | None:
        return self.commit.id if self.commit else None

    @property
    def term(self) -> Term:
        return Term(self.history, self.epoch)

    @property
    def lasting(self) -> set[str]:
        """The commits that neither a checkpoint nor gc may drop."""
        ids = self.rollback, self.round.before if self.round else None
        return set(filter(None, (*ids, *(pin.commit for pin in self.pins.values()))))


def in_needed_format(head: Head) -> Head:
    """The format rises only when the head first holds what an earlier release must not ignore."""
    return replace(head, format=FORMAT) if head.pins or head.deleted or head.round else head


def in_new_gc_cycle(head: Head) -> Head:
    """The head, changed so that no save reuses the packs that it has uploaded and not committed."""
    return replace(head, gc_cycle=new_id())


@dataclass(frozen=True)
class VersionedHead:
    """A head as it was read, with the version that a swap needs and its age in the store."""

    head: Head
    version: str
    age_s: float | None


class _Stamp(Struct):
    format: int


def encode(head: Head) -> bytes:
    return msgspec.json.format(msgspec.json.encode(head)) + b"\n"


def decode(data: bytes, where: str) -> Head:
    try:
        stamp = msgspec.json.decode(data, type=_Stamp).format
        if stamp > FORMAT:
            raise NewerFormat(
                f"{where} has format {stamp}, and this version reads up to {FORMAT}. "
                "Upgrade ridealong."
            )
        head = msgspec.json.decode(data, type=Head)
        if (
            stamp < 1
            or (head.commit is None) != (not head.catalog)
            or (head.journal and not head.commit)
        ):
            raise ValueError("its fields contradict each other")
    except (ValueError, RecursionError) as error:
        raise Damaged(
            f"{where} is damaged ({error}). Put back an earlier version of it, "
            "or recover the data with stock restic."
        ) from None
    return head
