"""`ridealong gc`: the owner does the work if there is one, and otherwise this process does."""

import logging
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from backends.errors import BadSettings, RidealongError
from snapshots.errors import Fenced, Overtaken, TimedOut
from snapshots.history.archive import in_order
from snapshots.history.catalog import Commit
from snapshots.history.head import GcRequest, Head, Keep, Run
from snapshots.history.head_edits import edit_head, existing_head, is_owned
from snapshots.history.history import History
from snapshots.history.lease import Lease
from snapshots.history.remote import Remote
from snapshots.maintenance import retention
from snapshots.maintenance.collect import collect
from snapshots.maintenance.context import MaintenanceContext
from snapshots.progress import Progress
from snapshots.repository.layout import new_id

log = logging.getLogger(__name__)

_POLL_S = 0.5


def run_gc(worker: MaintenanceContext, lease: Lease, keep: Keep, asked: GcRequest | None) -> Run:
    """Collect, and record in the head how it went."""
    clock = worker.history.remote.clock

    def record(run: Run) -> None:
        def change(head: Head) -> Head:
            waiting = None if head.upkeep.asked == asked else head.upkeep.asked
            return replace(head, upkeep=replace(head.upkeep, gc=run, asked=waiting))

        worker.check()
        lease.update(change)

    answers = asked.id if asked else None
    try:
        done = collect(worker, lease, keep)
    except RidealongError as error:
        if error.lasting:
            record(Run(clock.now(), error.exit_code, answers))
        raise
    run = Run(clock.now(), 0, answers, done.forgotten, done.deleted_bytes)
    record(run)
    return run


def preview(
    remote: Remote, adjust: Callable[[Keep], Keep]
) -> tuple[Sequence[Commit], Mapping[str, str]]:
    """Return every commit, and by id the reason for keeping those that gc would keep."""
    head = existing_head(remote).head
    history, keep = History.open(remote, head.history), adjust(head.upkeep.keep or Keep())
    catalog, now = history.current_catalog(head), remote.clock.now()
    listings = history.archive.listings(catalog.archived)
    thinned = replace(catalog, archived=tuple(retention.kept_journals(catalog, keep, now)))
    kept = retention.reasons_with(head, thinned, keep, now)
    checkpoints = {commit.id for commit in catalog.commits}
    for archived in thinned.archived:
        commits = listings[archived.name].commits if archived.name in listings else ()
        kept |= {commit.id: "recent" for commit in commits if commit.id not in checkpoints}
    commits = tuple(in_order(catalog, listings))
    kept = dict.fromkeys(head.lasting, retention.AWAITED) | kept
    kept |= {pin.commit: f"pinned as {label}" for label, pin in head.pins.items() if pin.commit}
    return commits, {commit.id: kept[commit.id] for commit in commits if commit.id in kept}


def gc_now(
    remote: Remote,
    adjust: Callable[[Keep], Keep],
    timeout_s: float,
    progress: Progress,
    wake_owner: Callable[[], None],
) -> Run:
    """Run `gc` with the owner's retention policy, as `adjust` changes it."""
    head = existing_head(remote).head
    worker = MaintenanceContext(History.open(remote, head.history), None, progress)
    return gc(worker, adjust(head.upkeep.keep or Keep()), timeout_s, wake_owner)


def gc(
    worker: MaintenanceContext, keep: Keep, timeout_s: float, wake_owner: Callable[[], None]
) -> Run:
    remote = worker.history.remote
    deadline, asked = remote.clock.monotonic() + timeout_s, None
    while True:
        seen = existing_head(remote)
        upkeep = seen.head.upkeep
        if seen.head.history != worker.history.id:
            raise Overtaken(f"{remote.layout.name} was destroyed and made anew. Run gc again.")
        if seen.head.mirror:
            raise BadSettings(
                f"{remote.layout.name} is a mirror's copy, whose past gc would delete. "
                "`ridealong mirror --keep-for` says how long that is kept."
            )
        if asked and upkeep.gc and upkeep.gc.answers == asked.id:
            return _require_success(upkeep.gc, seen.head.owner)
        if not is_owned(remote, seen):
            worker.restic()  # before an owner is fenced for nothing
            if lease := Lease.borrow(remote, seen):
                return _run_without_owner(worker, lease, keep)
        elif remote.clock.monotonic() >= deadline:
            raise TimedOut(
                f"{seen.head.owner} did not finish gc in {timeout_s:g} s. It is still asked to; "
                "see `ridealong status`."
            )
        elif upkeep.asked is None or (asked is None and upkeep.asked.keep != keep):
            asked = request = GcRequest(new_id(), keep)
            edit_head(remote, _adding_request(request))
            log.info("Asked %s, which owns the name, to do it.", seen.head.owner)
            wake_owner()
        else:
            asked = upkeep.asked if upkeep.asked.keep == keep else asked
        remote.clock.sleep(_POLL_S)


def _adding_request(request: GcRequest) -> Callable[[Head], Head]:
    return lambda head: replace(head, upkeep=replace(head.upkeep, asked=request))


def _require_success(run: Run, owner: str) -> Run:
    if run.exit_code:
        error = RidealongError(f"gc failed in {owner}. Its log and `ridealong status` say why.")
        error.exit_code = run.exit_code
        raise error
    return run


def _run_without_owner(worker: MaintenanceContext, lease: Lease, keep: Keep) -> Run:
    try:
        return run_gc(worker, lease, keep, lease.head.upkeep.asked)
    except Fenced:
        raise Overtaken(
            "A pod or another gc took the name meanwhile, so this one gave way. Run it again."
        ) from None
