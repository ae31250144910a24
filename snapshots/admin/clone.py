"""Copying one commit into another history, under that history's own key."""

from msgspec.structs import replace

from snapshots import keys
from snapshots.archive import Archive
from snapshots.catalog import Commit
from snapshots.errors import LeaseHeld, NameTaken
from snapshots.head import Head
from snapshots.history import History
from snapshots.layout import new_id
from snapshots.lease import Claim, Lease, wait_left_s
from snapshots.remote import Remote, Source
from snapshots.restic.process import Restic
from snapshots.restic.transaction import Transaction


def copy_in(
    archive: Archive, commit: Commit, history: History, lease: Lease, restic: Restic
) -> tuple[Transaction, str]:
    """Returns the transaction to publish, and the copy's restic id."""
    transaction = history.begin(history.catalog(lease.head))
    with restic.session(transaction, lease.check) as session:

        def copy(source: Transaction) -> None:
            with session.reading_from(source) as both:
                both.require("copy", commit.restic_id)

        archive.read(commit, copy)
    # restic makes no second copy of a snapshot that it copied before.
    earlier = (c.restic_id for c in transaction.base.commits if c.reverts_to == commit.id)
    return transaction, next(iter(transaction.new_snapshots()), None) or next(earlier)


def begin_history(
    remote: Remote, lease: Lease, archive: Archive, commit: Commit, restic: Restic
) -> History:
    """Make `commit` the first of a new history."""
    # The same chunk boundaries, or the first save would upload each changed file whole.
    chunking = keys.polynomial(archive.keyring)
    history = History.create(remote, lease.head.history, chunking)
    transaction, restic_id = copy_in(archive, commit, history, lease, restic)
    first = Commit(
        id=new_id(),
        time=commit.time,
        kind="checkpoint",
        consistency=commit.consistency,
        restic_id=restic_id,
        owner=lease.head.owner,
        epoch=lease.head.epoch,
        volumes=commit.volumes,
    )

    def describe(head: Head) -> Head:
        return replace(head, safe_as_of=commit.time)

    history.publish(lease, transaction, first, describe)
    return history


def clone(source: Source, target: Remote, restic: Restic, ttl_s: float) -> Commit:
    archive = Archive(source.remote)
    commit = archive.choose(source.at)
    target.probe()
    claim, where = Claim("clone", new_id(), ttl_s, 0), target.url(target.layout.name)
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
        history = begin_history(target, lease, archive, commit, restic)
    lease.release(target.patience_s)
    return history.current(lease).commits[-1]
