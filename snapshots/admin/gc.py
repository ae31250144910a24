"""`ridealong gc`: by the owner if there is one, and otherwise here."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from backends.errors import RidealongError
from snapshots.admin.visit import existing, is_owned, leave_note
from snapshots.errors import Fenced, Overtaken, TimedOut
from snapshots.head import Asked, Head, Keep, Run
from snapshots.layout import new_id
from snapshots.lease import Lease
from snapshots.upkeep.collect import collect
from snapshots.upkeep.worker import Worker

log = logging.getLogger(__name__)

_POLL_S = 0.5


def run_gc(worker: Worker, lease: Lease, keep: Keep, asked: Asked | None) -> Run:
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


def gc(worker: Worker, keep: Keep, timeout_s: float, nudge: Callable[[], None]) -> Run:
    remote = worker.history.remote
    deadline, asked = remote.clock.monotonic() + timeout_s, None
    while True:
        seen = existing(remote)
        upkeep = seen.head.upkeep
        if seen.head.history != worker.history.id:
            raise Overtaken(f"{remote.layout.name} was destroyed and made anew. Run gc again.")
        if asked and upkeep.gc and upkeep.gc.answers == asked.id:
            return _answer(upkeep.gc, seen.head.owner)
        if not is_owned(remote, seen):
            worker.restic()  # before an owner is fenced for nothing
            if lease := Lease.borrow(remote, seen):
                return _alone(worker, lease, keep)
        elif remote.clock.monotonic() >= deadline:
            raise TimedOut(
                f"{seen.head.owner} did not finish gc in {timeout_s:g} s. It is still asked to; "
                "see `ridealong status`."
            )
        elif upkeep.asked is None or (asked is None and upkeep.asked.keep != keep):
            asked = request = Asked(new_id(), keep)
            leave_note(remote, _asking(request))
            log.info("Asked %s, which owns the name, to do it.", seen.head.owner)
            nudge()
        else:
            asked = upkeep.asked if upkeep.asked.keep == keep else asked
        remote.clock.sleep(_POLL_S)


def _asking(request: Asked) -> Callable[[Head], Head]:
    return lambda head: replace(head, upkeep=replace(head.upkeep, asked=request))


def _answer(run: Run, owner: str) -> Run:
    if run.exit_code:
        error = RidealongError(f"gc failed in {owner}. Its log and `ridealong status` say why.")
        error.exit_code = run.exit_code
        raise error
    return run


def _alone(worker: Worker, lease: Lease, keep: Keep) -> Run:
    try:
        return run_gc(worker, lease, keep, lease.head.upkeep.asked)
    except Fenced:
        raise Overtaken(
            "A pod or another gc took the name meanwhile, so this one gave way. Run it again."
        ) from None
