"""Running a plan's tasks a few at a time, never one twice at once, with backoff on failure."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from backends.clock import Clock
from backends.errors import RidealongError
from cluster.api import Api
from cluster.controller.tasks import Task, TaskKey

log = logging.getLogger(__name__)

AT_ONCE = 8
_QUEUED = 25 * AT_ONCE
_SETTLE_S = 2.0  # for a watch to show what a task did
_LONGEST_S = 60.0
_FIRST = ("webhooks", "certificates", "unready", "taint", "replace", "status", "ask", "claim")


@dataclass
class _Attempt:
    task: Task
    future: Future[None] | None
    count: int = 0
    again_at: float = 0.0
    error: str | None = None


class TaskRunner:
    """Only one thread may call the runner."""

    def __init__(
        self,
        api: Api,
        clock: Clock,
        may_act: Callable[[], bool],
        on_done: Callable[[str, bool], None],
        at_once: int = AT_ONCE,
    ) -> None:
        self._api = api
        self._clock = clock
        self._may_act = may_act
        self._on_done = on_done
        self._pool = ThreadPoolExecutor(at_once, "task")
        self._attempts: dict[TaskKey, _Attempt] = {}

    @property
    def failures(self) -> dict[TaskKey, str]:
        return {key: attempt.error for key, attempt in self._attempts.items() if attempt.error}

    def work_on(self, tasks: Mapping[TaskKey, Task]) -> None:
        """Queue these tasks. Tasks still queued from an earlier plan are dropped."""
        now = self._clock.monotonic()
        for key, attempt in list(self._attempts.items()):
            if attempt.future and attempt.future.cancel():
                attempt.future = None
            elif attempt.future and attempt.future.done():
                self._close(key, attempt, attempt.future.exception(), now)
            if attempt.future is None and key not in tasks:
                del self._attempts[key]
        ready = [key for key in tasks if self._is_ready(key, tasks[key], now)]
        ready.sort(key=lambda key: _FIRST.index(key[0]) if key[0] in _FIRST else len(_FIRST))
        for key in ready[:_QUEUED]:
            attempt = self._attempts.setdefault(key, _Attempt(tasks[key], None))
            if attempt.task != tasks[key] and not attempt.error:
                attempt.count = 0
            attempt.task, attempt.future = tasks[key], self._pool.submit(self._run, tasks[key])

    def _is_ready(self, key: TaskKey, task: Task, now: float) -> bool:
        if (attempt := self._attempts.get(key)) is None:
            return True
        news = task != attempt.task and not attempt.error
        return attempt.future is None and (news or now >= attempt.again_at)

    def _run(self, task: Task) -> None:
        if not self._may_act():
            raise RidealongError("This replica no longer leads.")
        task.run(self._api)

    def _close(
        self, key: TaskKey, attempt: _Attempt, error: BaseException | None, now: float
    ) -> None:
        if error and str(error) != attempt.error:
            log.warning("Could not do %s for %s. %s", *key, error)
        self._on_done(key[0], error is None)
        attempt.future, attempt.error = None, str(error) if error else None
        attempt.again_at = now + min(_LONGEST_S, _SETTLE_S * 2 ** min(attempt.count, 10))
        attempt.count += 1

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
