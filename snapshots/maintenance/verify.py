"""Finding damage in a history. The checks only read, so they need no lease."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from backends.errors import DiskFull, RidealongError
from snapshots.errors import Damaged
from snapshots.history.catalog import Catalog
from snapshots.history.head import Head, Run
from snapshots.history.head_edits import edit_head, existing_head
from snapshots.history.history import History
from snapshots.history.reader import CommitReader, open_commit
from snapshots.history.remote import Remote
from snapshots.load.unpack import unpack
from snapshots.maintenance.context import MaintenanceContext
from snapshots.maintenance.journal_check import damage_in_archive, sound_part
from snapshots.progress import Progress
from snapshots.repository import keys
from volumes.errors import shown
from volumes.excludes import Excludes
from volumes.volume import Volume

log = logging.getLogger(__name__)

_SPARE_BYTES = 256 << 20  # a trial must not fill a disk that the app shares


@dataclass(frozen=True)
class Depth:
    parts: int  # read one of this many parts of the data, or none if 0
    turn: int = 0  # which, so that successive runs cover it all
    trial: Path | None = None  # a folder in which to restore the newest commit


def verify_now(
    remote: Remote,
    parts: int,
    trial: Path | None,
    progress: Progress,
    wake_owner: Callable[[], None],
) -> int:
    """Verify, record the result in the head, and return the number of commits or raise Damaged."""
    head, count = existing_head(remote).head, 0
    try:
        worker = MaintenanceContext(History.open(remote, head.history), None, progress)
        catalog = verify(worker, head, Depth(parts, head.upkeep.verify_turn, trial))
        damage, count = known_damage(catalog), len(catalog.commits)
    except Damaged as error:
        damage = error
    record = record_result(remote.clock.now(), damage)
    try:
        edit_head(remote, lambda now: record(now) if now.history == head.history else now)
    except RidealongError as error:
        log.warning("The result is not recorded, so the owner does not know it: %s", error)
    else:
        if damage:
            log.warning("The owner is asked to mend what it can. Verify again once it has.")
            wake_owner()
    if damage:
        raise damage
    return count


def verify(worker: MaintenanceContext, head: Head, depth: Depth) -> Catalog:
    """Raises Damaged for anything new. Commits already marked as damaged are passed over."""
    remote = worker.history.remote
    # A new History reads from the store. The caller's has the key and the catalog cached.
    history = History(remote, worker.history.id, worker.history.keyring)
    keys.check_repository(remote, history.root, history.keyring.master)

    def attempt(head: Head) -> Catalog:
        catalog, chain = history.catalog(head), history.journal(head).whole()
        sound_part(worker, catalog, chain).whole()
        _check_archive(worker, catalog, depth)
        known = {commit.id for commit in catalog.commits if commit.damaged_at}
        subset = (
            [f"--read-data-subset={depth.turn % depth.parts + 1}/{depth.parts}"]
            if depth.parts
            else []
        )
        with worker.session(history.begin(catalog.forgetting(known))) as session:
            session.require("check", "--with-cache", *subset)
        if depth.trial:
            _try_restoring(
                worker, open_commit(history.begin(catalog), chain, worker.check), depth.trial
            )
        return catalog

    return history.reading(head, attempt)


def _check_archive(worker: MaintenanceContext, catalog: Catalog, depth: Depth) -> None:
    history = History(worker.history.remote, worker.history.id, worker.history.keyring)
    share = catalog.archived[depth.turn % depth.parts :: depth.parts] if depth.parts else ()
    for archived, damage in damage_in_archive(worker, catalog, share):
        # A busy owner thins more often than a whole verify could start over.
        if archived in history.current_catalog(existing_head(history.remote).head).archived:
            raise Damaged(
                f"Some commits from {archived.first.isoformat(timespec='seconds')} to "
                f"{archived.last.isoformat(timespec='seconds')} cannot be read, though the "
                f"checkpoints do not need them. {str(damage).partition('. ')[0]}."
            )


def _try_restoring(worker: MaintenanceContext, source: CommitReader, parent: Path) -> None:
    commit = source.commit
    needed = sum(volume.data_bytes for volume in commit.volumes) + _SPARE_BYTES
    if shutil.disk_usage(parent).free < needed:
        raise DiskFull(
            f"A trial restore needs {needed >> 20} MiB free in {shown(parent)}. Make room, or "
            "verify without one."
        )
    folder = tempfile.mkdtemp(prefix="ridealong-trial-", dir=parent)
    try:
        targets = {volume.name: f"{folder}/{volume.name}" for volume in commit.volumes}
        for path in targets.values():
            os.mkdir(path)
        # What this process may not make or set says nothing about the history.
        for found in unpack(source, targets, 0, worker.progress, trial=True).listed:
            if found.kind == "missing":
                log.info("In the trial restore, %s %s.", found.path, found.cause)
    finally:
        with suppress(OSError):
            Volume("trial", folder).wipe(Excludes())
            os.rmdir(folder)


def known_damage(catalog: Catalog) -> Damaged | None:
    damaged = [commit.id for commit in catalog.commits if commit.damaged_at]
    if not damaged:
        return None
    return Damaged(
        f"{len(damaged)} commits, such as {damaged[-1]}, lack data that could not be mended. "
        "`ridealong snapshots` marks them, and retention drops them in time."
    )


def record_result(
    now: datetime, error: RidealongError | None, *, mended: bool = False
) -> Callable[[Head], Head]:
    """Return a change that records the result. Damage asks for a repair, unless `mended`."""

    def change(head: Head) -> Head:
        upkeep = replace(
            head.upkeep,
            verify=Run(now, error.exit_code if error else 0),
            verify_turn=head.upkeep.verify_turn + 1,
            mend=not mended and (head.upkeep.mend or isinstance(error, Damaged)),
        )
        return replace(head, upkeep=upkeep)

    return change
