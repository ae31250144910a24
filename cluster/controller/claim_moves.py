"""Rescheduling a pod for its claims' sake. Only the tasks do I/O."""

from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

import msgspec

from backends.errors import RidealongError
from cluster.api import Api
from cluster.claims import names as claim_names
from cluster.claims.objects import VOLUMES, ClaimedVolume
from cluster.claims.parameters import is_on
from cluster.claims.stores import Stores
from cluster.controller import reschedule
from cluster.controller.health import NODE_LOST, POOL_FULL, Fault
from cluster.controller.policy import Move
from cluster.controller.reschedule import RescheduleHold
from cluster.controller.tasks import CONFLICT, GONE, Delete, Event, Evict, unless
from cluster.controller.watched import WatchedPod
from cluster.controller.witness import STUMBLE_S, LeaseReport, read_lease
from snapshots.history.lease import OWNERS_TURN_S

# A volume that is low on space would be as low on another node.
_CAUSES = ("volume_io_error", "volume_read_only", POOL_FULL)
_AFTER = timedelta(seconds=5)
_FRESH = timedelta(seconds=30)
_OWNERS_TURN = timedelta(seconds=OWNERS_TURN_S)
MOST_AGE_S = 15 * 60


@dataclass(frozen=True)
class LeaseAnswer:
    asked_at: datetime
    report: LeaseReport | None
    trouble: str = ""
    back_at: datetime | None = None  # when the store first answered again, if it was down


def cause(pod: WatchedPod, found: Mapping[str, Fault]) -> str | None:
    """A pod with a sidecar is moved only by its policy, since a class speaks only for claims."""
    if pod.protected or not all(is_on(volume.context, "reschedule") for volume in pod.volumes):
        return None
    # A pod that is leaving a lost node still keeps its successor from a ReadWriteOncePod claim.
    if NODE_LOST in found:
        return NODE_LOST
    faults = ((kind, found[kind]) for kind in _CAUSES if kind in found and not pod.leaving)
    return next((kind for kind, f in faults if f.seen and f.seen - f.since >= _AFTER), None)


def last_move(volume: ClaimedVolume) -> Move | None:
    try:
        return msgspec.json.decode(volume.moved, type=Move) if volume.moved else None
    except ValueError:
        return None


def hold(
    volumes: Iterable[ClaimedVolume],
    kind: str,
    most_age_s: float,
    answers: Mapping[str, LeaseAnswer],
    now: datetime,
) -> RescheduleHold | bool:
    """False if the store allows the move, and True if it has not answered yet."""
    for volume in volumes:
        answer = answers.get(volume.uid)
        if answer and not answer.report:
            return RescheduleHold("no_witness", f"the store could not be asked: {answer.trouble}")
        if not (answer and answer.report) or now - answer.asked_at > _FRESH:
            return True
        # A pod that could not start has written nothing, however old the data is.
        allowed_s = float("inf") if kind == POOL_FULL else most_age_s
        if found := reschedule.judge(answer.report, kind, allowed_s):
            return found
        in_doubt = answer.back_at and answer.asked_at - answer.back_at < _OWNERS_TURN
        if kind == NODE_LOST and answer.report.lease == "expired" and in_doubt:
            return RescheduleHold("lease_held", "the store was down, so it may yet renew its lease")
    return False


@dataclass(frozen=True)
class AskStore:
    """The controller has the class's Secret, so a claim needs no witness."""

    volume: ClaimedVolume
    turn: int  # each new one asks again
    at: datetime = field(compare=False)
    stores: Stores = field(compare=False)
    answers: MutableMapping[str, LeaseAnswer] = field(compare=False)

    def run(self, api: Api) -> None:
        last = self.answers.get(self.volume.uid)
        try:
            remote = replace(self.stores.open(self.volume.context)[0], patience_s=0)
            began, report = remote.clock.monotonic(), read_lease(remote)
            taken = timedelta(seconds=remote.clock.monotonic() - began)
            was_down = taken.total_seconds() > STUMBLE_S or (last and not last.report)
            back_at = self.at + taken if was_down else last.back_at if last else None
            self.answers[self.volume.uid] = LeaseAnswer(self.at, report, back_at=back_at)
        except RidealongError as error:
            self.answers[self.volume.uid] = LeaseAnswer(self.at, None, str(error).rstrip("."))
            raise  # so that the runner backs off


@dataclass(frozen=True)
class MovePod:
    """The move is first written on the volumes, so that the next pod prefers another node."""

    pod: WatchedPod
    cause: str
    move: Move = field(compare=False)
    at: datetime = field(compare=False)

    def run(self, api: Api) -> None:
        pod = self.pod
        note = {"annotations": {claim_names.MOVED: msgspec.json.encode(self.move).decode()}}
        for volume in pod.volumes:
            with unless(CONFLICT, GONE):
                api.patch(f"{VOLUMES}/{volume.name}", {"metadata": note})
        (Delete(pod) if self.cause == NODE_LOST else Evict(pod)).run(api)
        message = f"Replaced {pod.name}, which had {self.cause} on {pod.node}."
        for volume in pod.volumes:
            Event(volume.claim_reference, "Rescheduled", message, pod.uid, self.at).run(api)
