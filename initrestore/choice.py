"""Which commit a restore takes. Any but the newest becomes a commit of its own first, so that the
disk that made the newest cannot come back and undo the choice.
"""

import logging

from msgspec.structs import replace

from snapshots.admin.clone import copy_in
from snapshots.archive import Archive
from snapshots.catalog import Commit
from snapshots.config import Config
from snapshots.errors import NoSuchSnapshot
from snapshots.head import Head
from snapshots.history import History
from snapshots.layout import new_id
from snapshots.lease import Lease
from snapshots.restic.process import Restic

log = logging.getLogger(__name__)


def choose(
    config: Config, history: History, lease: Lease, restic: Restic, asked: str | None
) -> Commit:
    """`asked` is the rollback that was waiting when the lease was taken."""
    catalog = history.current(lease)
    newest = catalog.commits[-1]
    if asked:
        return _roll_back(history, lease, restic, asked)
    if fallback := catalog.find(lease.head.fallback or ""):
        log.warning("Commit %s is fuzzy, so consistent %s is used.", newest.id, fallback.id)
        choice = _again(fallback, history, lease)
        history.publish(lease, history.begin(catalog), choice, lambda h: replace(h, fallback=None))
        return choice
    if newest.consistency == "fuzzy" and config.consistency != "off":
        log.warning(
            "Commit %s is fuzzy: files changed while it was taken, so they may not be "
            "from one instant. Run the app's own integrity check.",
            newest.id,
        )
    return newest


def _again(commit: Commit, history: History, lease: Lease) -> Commit:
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
    )


def _roll_back(history: History, lease: Lease, restic: Restic, asked: str) -> Commit:
    catalog = history.current(lease)
    newest = catalog.commits[-1]
    if target := catalog.find(asked):
        transaction, restic_id = history.begin(catalog), target.restic_id
    else:
        archive = Archive(history.remote)
        try:
            target = archive.choose(asked)
        except NoSuchSnapshot:
            raise NoSuchSnapshot(
                f"A rollback to {asked} is waiting, but that copy is gone. "
                "Run `ridealong rollback --cancel`, or ask for another."
            ) from None
        transaction, restic_id = copy_in(archive, target, history, lease, restic)
    names = {volume.name for volume in newest.volumes}
    choice = replace(
        _again(target, history, lease),
        restic_id=restic_id,
        volumes=tuple(volume for volume in target.volumes if volume.name in names),
        pins=newest.id,
    )

    def done(head: Head) -> Head:
        return replace(
            head, fallback=None, rollback=None if head.rollback == asked else head.rollback
        )

    history.publish(lease, transaction, choice, done)
    log.warning(
        "Rolled back to commit %s of %s. `ridealong rollback --undo` returns to %s.",
        *(target.id, target.time.isoformat(timespec="seconds"), newest.id),
    )
    return choice
