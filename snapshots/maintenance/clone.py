"""Copying one commit into another history, under that history's own key."""

from msgspec.structs import replace

from backends.errors import BadSettings
from snapshots.errors import LeaseHeld, NameTaken
from snapshots.history.catalog import Commit
from snapshots.history.head import Head
from snapshots.history.history import History
from snapshots.history.lease import Lease, LeaseRequest, wait_left_s
from snapshots.history.remote import Remote, Source
from snapshots.history.transaction import Transaction
from snapshots.load.commits import SavedCommits
from snapshots.load.picking import pick
from snapshots.repository import keys
from snapshots.repository.layout import new_id
from snapshots.save.checkpoint import copy


def copy_in(
    saved: SavedCommits, commit: Commit, transaction: Transaction, new: Commit, lease: Lease
) -> Commit:
    """Returns `new` with the copy's snapshot, for the caller to publish."""
    return saved.read(commit, lambda source: copy(source, transaction, new, lease.check))


def begin_history(remote: Remote, lease: Lease, saved: SavedCommits, commit: Commit) -> History:
    """Make `commit` the first of a new history."""
    # Keep the chunk boundaries, or the first save would upload each changed file whole.
    chunking = keys.polynomial(saved.keyring)
    history = History.create(remote, lease.head.history, chunking)
    transaction = history.begin(history.current(lease))
    first = Commit(
        id=new_id(),
        time=commit.time,
        kind="checkpoint",
        consistency=commit.consistency,
        restic_id=None,
        owner=lease.head.owner,
        epoch=lease.head.epoch,
        volumes=commit.volumes,
    )

    def describe(head: Head) -> Head:
        return replace(head, safe_as_of=commit.time)

    history.publish(lease, transaction, copy_in(saved, commit, transaction, first, lease), describe)
    return history


def clone(
    source: Source,
    target: Remote,
    ttl_s: float,
    volume: str | None = None,
    *,
    consistent: bool = False,
) -> Commit:
    saved = SavedCommits(source.remote)
    commit = pick(saved, source.at, consistent=consistent)
    if volume is not None:
        if not (only := tuple(each for each in commit.volumes if each.name == volume)):
            names = ", ".join(each.name for each in commit.volumes)
            raise BadSettings(f"Commit {commit.id} has no volume {volume!r}. It has {names}.")
        commit = replace(commit, volumes=only)
    target.probe()
    claim, where = LeaseRequest("clone", new_id(), ttl_s, 0), target.url(target.layout.name)
    lease = None
    while lease is None:
        seen = target.read_head()
        if seen and seen.head.has_history:
            raise NameTaken(f"{where} already has a history. Pick a new name, or destroy that one.")
        if seen and (left_s := wait_left_s(seen, claim, 0)):
            raise LeaseHeld(
                f"{seen.head.owner} is starting {where}. If it is gone, try in {left_s:.0f} s."
            )
        lease = Lease.take(target, seen, claim)
    with lease.kept(), lease.released_on_failure():
        history = begin_history(target, lease, saved, commit)
    lease.release(target.patience_s)
    return history.current(lease).commits[-1]
