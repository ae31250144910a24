"""Which commit a restore takes.

An older commit is first committed again as the newest. Otherwise the disk that made the previous
newest commit could come back and undo the choice.
"""

import logging
from datetime import datetime

from msgspec.structs import replace

from snapshots.errors import Damaged, NoSuchSnapshot
from snapshots.history.catalog import Catalog, Commit
from snapshots.history.head import Head, Revert
from snapshots.history.history import History
from snapshots.history.lease import Lease
from snapshots.load.commits import SavedCommits
from snapshots.maintenance.clone import copy_in
from snapshots.repository.layout import new_id
from snapshots.save.checkpoint import checkpoint_archived, checkpoint_commit, checkpoint_journal

log = logging.getLogger(__name__)


def choose(history: History, lease: Lease, asked: str | None, *, expects_fuzzy: bool) -> Commit:
    """The commit to restore. `asked` is the rollback that was waiting at the takeover."""
    if asked:
        return _roll_back(history, lease, asked)
    newest = history.journal(lease.head).whole().last_good
    if (record := lease.head.round) and record.before:
        if choice := _go_back(history, lease, record.before, "is of an unfinished round"):
            return choice
        raise Damaged(
            f"Commit {record.before} is lost, and later ones do not fit the volumes that this one "
            "was saved with. Choose a commit with `ridealong rollback`."
        )
    if (fallback := lease.head.fallback) and (
        choice := _go_back(history, lease, fallback, "is fuzzy")
    ):
        return choice
    if newest.consistency == "fuzzy" and not expects_fuzzy:
        log.warning(
            "Commit %s is fuzzy: files changed while it was taken, so they may not be "
            "from one instant. Run the app's own integrity check.",
            newest.id,
        )
    return newest


def _go_back(history: History, lease: Lease, commit_id: str, flaw: str) -> Commit | None:
    """Pass over the newest commit, which has that `flaw`. None if the earlier one is gone."""
    checkpoint_journal(history, lease)
    catalog = history.current(lease)
    if not (earlier := catalog.find(commit_id)):
        return None
    log.warning("Commit %s %s, so %s is used.", catalog.commits[-1].id, flaw, earlier.id)
    choice = _recommit(earlier, history, lease)
    if lease.head.round:  # rounds may have failed for long, so keep what is passed over
        choice = replace(choice, pins=catalog.commits[-1].id)
    # In a group, `safe_as_of` is of a complete round, in which this volume may have been idle.
    safe_as_of = lease.head.safe_as_of if lease.head.round else None
    revert = Revert(rollback=False, lost_after=max(earlier.time, safe_as_of or earlier.time))

    def done(head: Head) -> Head:
        return replace(head, fallback=None, round=None, revert=revert)

    history.publish(lease, history.begin(catalog), choice, done)
    return choice


def _recommit(commit: Commit, history: History, lease: Lease) -> Commit:
    """A new checkpoint with the same content as `commit`."""
    return replace(
        commit,
        id=new_id(),
        time=history.remote.clock.now(),
        kind="checkpoint",
        owner=lease.head.owner,
        epoch=lease.head.epoch,
        reverts_to=commit.id,
        rescue=None,
        pins=None,
        tally=history.current(lease).commits[-1].tally,
    )


def _diverged_at(target: Commit, catalog: Catalog) -> datetime:
    """The time after which `target` lacks writes.

    A rescued copy lacks what later owners wrote, even if they wrote it before the copy was made.
    """
    if not target.rescue:
        return target.time
    shared = [commit for commit in catalog.commits if commit.epoch <= target.epoch]
    return min(target.time, (shared[-1] if shared else catalog.commits[0]).time)


def _roll_back(history: History, lease: Lease, asked: str) -> Commit:
    if asked in lease.head.journal:
        checkpoint_commit(history, lease, asked, lease.check)
    checkpoint_archived(history, lease, asked, lease.check)
    try:
        checkpoint_journal(history, lease)
    except Damaged as error:
        log.warning("The rest of the journal is dropped, so this cannot be undone. %s", error)
    catalog = history.current(lease)
    newest, transaction = catalog.commits[-1], history.begin(catalog)
    if target := catalog.find(asked):
        choice = _recommit(target, history, lease)
    else:
        saved_commits = SavedCommits(history.remote)
        try:
            target = saved_commits.choose(asked)
        except NoSuchSnapshot:
            raise NoSuchSnapshot(
                f"A rollback to {asked} is waiting, but that copy is gone. "
                "Run `ridealong rollback --cancel`, or ask for another."
            ) from None
        choice = copy_in(
            saved_commits, target, transaction, _recommit(target, history, lease), lease
        )
    names = {volume.name for volume in newest.volumes}
    volumes = tuple(volume for volume in target.volumes if volume.name in names)
    choice = replace(choice, volumes=volumes, pins=newest.id)
    revert = Revert(rollback=True, lost_after=_diverged_at(target, catalog))

    def done(head: Head) -> Head:
        waiting = None if head.rollback == asked else head.rollback
        return replace(head, fallback=None, round=None, rollback=waiting, revert=revert)

    history.publish(lease, transaction, choice, done, salvaging=True)
    log.warning(
        "Rolled back to commit %s of %s. `ridealong rollback --undo` returns to %s.",
        *(target.id, target.time.isoformat(timespec="seconds"), newest.id),
    )
    return choice
