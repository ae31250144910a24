"""Finding damage in a history. The checks only read, so they need no lease."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from backends.errors import RidealongError
from snapshots.errors import Damaged
from snapshots.history.catalog import Catalog
from snapshots.history.head import Head, Run
from snapshots.history.head_edits import edit_head, existing_head
from snapshots.history.history import History
from snapshots.history.reader import CommitReader, open_commit
from snapshots.history.remote import Remote
from snapshots.maintenance.context import MaintenanceContext
from snapshots.maintenance.journal_check import damage_in_archive, sound_part
from snapshots.maintenance.trial import restore_for_trial, trial_folder
from snapshots.progress import Progress
from snapshots.repository import keys

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Depth:
    parts: int  # read one of this many parts of the data, or none if 0
    turn: int = 0  # which, so that successive runs cover it all
    trial: Path | None = None  # a folder in which to restore the newest commit


def examine(
    remote: Remote, head: Head, parts: int, progress: Progress
) -> tuple[int | None, Damaged | None]:
    """Return the number of commits, if the checks got that far, and any damage."""
    try:
        worker = MaintenanceContext(History.open(remote, head.history), None, progress)
        catalog = verify(worker, head, Depth(parts, head.upkeep.verify_turn))
    except Damaged as error:
        return None, error
    return len(catalog.commits), known_damage(catalog)


def verify_now(
    remote: Remote, parts: int, progress: Progress, wake_owner: Callable[[], None]
) -> int:
    """Verify, record the result in the head, and return the number of commits or raise Damaged."""
    head = existing_head(remote).head
    count, damage = examine(remote, head, parts, progress)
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
    return count or 0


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
    with trial_folder(parent) as top:
        (folder := top / "restored").mkdir()
        restore_for_trial(source, folder, worker.progress)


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
