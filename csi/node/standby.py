"""Keeping this node's copy of a volume close to the head, while the controller asks for that."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from backends.errors import RidealongError
from cluster.claims import parameters
from cluster.claims.parameters import Context
from cluster.claims.report import StandbyReport, StandbyState
from csi.node import history_check
from csi.node.capacity import room_for
from csi.node.copy import Host
from csi.node.pool import PoolFull
from csi.node.volume import NodeVolume
from volumes.errors import from_os_error

log = logging.getLogger(__name__)

_CHECK_EVERY_S = 30.0
_FIRST_RETRY_S, _LAST_RETRY_S = 2.0, 60.0
_TRIM_EVERY_S = 3600.0
_WINDOW_S = 10  # at most, so that even a volume with a long one is warmed promptly
_READY_S = _WINDOW_S + 5


@dataclass(frozen=True)
class Assignment:
    context: Context
    capacity: str  # a change makes the copy grow before it is needed


class Standby:
    """`tend` and `give_way` run as the volume's `operations`. Any CSI call ends the following."""

    def __init__(self, host: Host, volume: NodeVolume) -> None:
        self._host = host
        self._volume = volume
        self._copy = volume.copy
        self.assignment: Assignment | None = None
        self._tended: Assignment | None = None  # the one that was last acted on
        self._variables: Mapping[str, str] = {}
        self._failure: RidealongError | None = None
        self._needed = self._least = 0
        self._due_at = self._retry_s = self._trimmed_at = 0.0

    @property
    def _is_free(self) -> bool:
        """Whether no pod has the copy or is about to, and the store has all that it holds."""
        volume, record = self._volume, self._volume.record
        return not (
            record.targets or record.unsaved or volume.is_starting or self._copy.is_protected
        )

    @property
    def is_kept(self) -> bool:
        return bool(self._copy.follower) and self._is_free

    def needs_tending(self) -> bool:
        follower = self._copy.follower
        if not (self._is_free and self.assignment):
            self._tended = self._failure = None
            return self.is_kept
        has_news = self.assignment != self._tended or (follower and not follower.runs)
        return bool(has_news or not (follower or self._failure)) or time.monotonic() > self._due_at

    def tend(self) -> None:
        if not self._is_free:
            return
        assignment, earlier = self.assignment, self._tended
        self._tended, self._due_at = assignment, time.monotonic() + _CHECK_EVERY_S
        try:
            with self._volume.staying_staged():
                if not assignment:
                    self._copy.put_away()
                elif not (assignment == earlier and self._goes_on()):
                    self._begin(assignment)
            self._failure = None
        except (RidealongError, OSError) as caught:
            self._fail(from_os_error(caught) if isinstance(caught, OSError) else caught)

    def _fail(self, error: RidealongError) -> None:
        if type(error) is not type(self._failure):
            log.warning("No standby is kept for now. %s", error)
        self._failure = error
        self._retry_s = min(_LAST_RETRY_S, max(_FIRST_RETRY_S, 2 * self._retry_s))
        self._due_at = time.monotonic() + self._retry_s

    def _goes_on(self) -> bool:
        """False if the follower must be started, as after its Secret has changed."""
        copy = self._copy
        if not (follower := copy.follower):
            return False
        if not follower.runs:
            copy.put_away()
            raise RidealongError(f"The follower has ended. {follower.last_words}")
        if not copy.is_sound():
            return False
        if follower.status and follower.status.state == "following":
            self._retry_s = 0.0
        if time.monotonic() > self._trimmed_at + _TRIM_EVERY_S:
            self._trimmed_at = time.monotonic()
            copy.trim()
        return copy.open(self._volume.record.context)[1] == self._variables

    def _begin(self, assignment: Assignment) -> None:
        copy, stores, id_ = self._copy, self._host.stores, self._volume.record.id
        copy.put_away()
        context = parameters.of_volume(id_, assignment.context, stores.parsers)
        self._volume.context, self._variables = context, copy.open(context)[1]
        found = history_check.look_up(stores.briefly(context), id_, context)
        self._needed = max(self._least, room_for(context, found))
        window_s = min(_WINDOW_S, stores.parsers.settings(self._variables).config().window_s)
        with ExitStack() as promise:
            promise.enter_context(self._host.pool.promising(copy.image, self._needed, spare=True))
            variables = {**self._variables, "RIDEALONG_WINDOW": f"{window_s:g}"}
            copy.follow(context, found.size, variables, promise)
        self._least, self._trimmed_at = 0, time.monotonic()

    def give_way(self) -> None:
        if self.is_kept:
            # Or it might be begun again at once, by an estimate that has proved too low.
            self._needed = self._least = max(self._needed, self._copy.image.allocated)
            with self._volume.staying_staged():
                self._copy.discard()
            self._fail(PoolFull("It gave way to the volumes in use, since the pool is short."))

    def report(self) -> StandbyReport | None:
        if not (assignment := self.assignment):
            return None
        claim, follower = assignment.context.get("claim"), self._copy.follower
        if self._volume.is_starting or self._copy.is_protected:
            return StandbyReport(claim, "in_use")
        if not self._is_free:
            cause = "An earlier pod's work on this node is not yet saved or rescued."
            return StandbyReport(claim, "waiting", error=cause)
        if follower and (status := follower.status):
            ready = status.lag_s is not None and status.lag_s <= _READY_S
            state: StandbyState = "failing" if status.state == "no_history" else status.state
            return StandbyReport(claim, state, status.lag_s, ready, self._needed, status.error)
        if not (failure := self._failure):
            return StandbyReport(claim, "starting", needed_bytes=self._needed)
        state = "no_room" if isinstance(failure, PoolFull) else "failing"
        return StandbyReport(claim, state, None, False, self._needed, str(failure))
