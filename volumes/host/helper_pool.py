"""Helper processes for work that holds the GIL. They exist only during a large save or restore."""

import fcntl
import math
import mmap
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from backends.errors import RidealongError
from volumes.host import linux
from volumes.host.budget import Allowance

T = TypeVar("T")

_MOST = 4
_ROOMY = 256 << 20
_PIPE_BYTES = 1 << 20
_SHARED_BYTES = 2 << 20
_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def cores() -> int:
    """The cores that the container may use, up to as many as one process can keep busy."""
    count = min(_MOST, len(os.sched_getaffinity(0)))
    for files in _QUOTAS:
        with suppress(OSError, ValueError):
            words = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split()
            if int(words[0]) > 0:
                return min(count, math.ceil(int(words[0]) / int(words[1])))
    return count


def is_memory_tight() -> bool:
    """Whether the container's limit is too low to spend any of it on helpers."""
    return (linux.memory_limit() or _ROOMY) < _ROOMY


class HelperPool:
    """Runs jobs here until `inline_bytes` have passed, and in helpers from then on.

    Results are handed over in order, on the caller's thread, and only a few are ever outstanding.
    With `works_too`, this process takes one helper's place whenever the others are busy, which
    saves that helper's memory and the copying to it. Without `most`, the memory limit decides.
    """

    def __init__(
        self,
        inline_bytes: int,
        helpers: Allowance,
        most: int | None = None,
        *,
        works_too: bool = False,
    ) -> None:
        self._works_too = works_too
        self._helpers = helpers
        self._most = most
        self._inline_left = inline_bytes
        self._count: int | None = None  # the number of helpers, once it has been decided
        self._threads: ThreadPoolExecutor | None = None
        self._idle: list[_Helper] = []
        self._children: list[_Helper] = []
        self._waiting: deque[tuple[Callable[[Any], None], Future[Any]]] = deque()

    def expect(self, weight: int) -> None:
        """Start the helpers now if that much work would need them, so that they are ready."""
        if weight > self._inline_left:
            self._inline_left = -1
            self._hire()
            for _ in range(self._count or 0):
                self._children.append(child := _Helper())
                self._idle.append(child)

    def _hire(self) -> None:
        if self._count is None:
            most = _MOST * (not is_memory_tight()) if self._most is None else self._most
            # Unless we work too, a single helper would only take our own place.
            least, wanted = 2 - self._works_too, min(most, cores() - self._works_too)
            self._count = self._helpers.take(wanted, least) if wanted >= least else 0
            self._threads = ThreadPoolExecutor(self._count) if self._count else None

    def submit(self, job: Callable[[], T], weight: int, take: Callable[[T], None]) -> None:
        """Run `job`, which must be picklable, and pass its result to `take`."""
        self._inline_left -= weight
        if self._inline_left < 0:
            self._hire()
        if not (self._threads and self._count):
            take(job())
            return
        most = (2 + self._works_too) * self._count
        if self._works_too and sum(not future.done() for _, future in self._waiting) >= most:
            done: Future[T] = Future()
            done.set_result(job())
            self._waiting.append((take, done))
        else:
            self._waiting.append((take, self._threads.submit(self._remotely, job)))
        self.drain(leaving=4 * most if self._works_too else most)

    def drain(self, leaving: int = 0) -> None:
        while self._waiting and (len(self._waiting) > leaving or self._waiting[0][1].done()):
            take, future = self._waiting.popleft()
            take(future.result())

    def close(self) -> None:
        for _, future in self._waiting:
            future.cancel()
        self._waiting.clear()
        for child in self._children:
            child.process.kill()
        if self._threads:
            self._threads.shutdown()
        for child in self._children:
            with suppress(OSError), child.process:
                child.process.kill()
        self._helpers.give_back(self._count or 0)
        self._count = 0

    def _remotely(self, job: Callable[[], T]) -> T:
        try:
            child = self._idle.pop()
        except IndexError:
            self._children.append(child := _Helper())
        result: T
        failure, result = child.run(job)
        self._idle.append(child)
        if failure:
            raise failure
        return result


class _Helper:
    """One helper process. A job's PickleBuffers reach it through memory that the two share."""

    def __init__(self) -> None:
        with open(os.memfd_create("ridealong-jobs"), "rb") as shared:
            os.ftruncate(fd := shared.fileno(), _SHARED_BYTES)
            self._shared = mmap.mmap(fd, _SHARED_BYTES)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "volumes.host.helper", str(os.getpid()), str(fd)],
                env={k: v for k, v in os.environ.items() if k.startswith(("PYTHON", "LD_"))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[fd],
                start_new_session=True,  # a terminal's Ctrl-C must not end the last save
            )
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def run(self, job: Callable[[], Any]) -> Any:
        """Returns the job's exception and its result."""
        jobs, replies, ends = self.process.stdin, self.process.stdout, [0]
        assert jobs and replies

        def needs_the_pipe(buffer: pickle.PickleBuffer) -> bool:
            if (end := ends[-1] + len(raw := buffer.raw())) > _SHARED_BYTES:
                return True
            self._shared[ends[-1] : end] = raw
            ends.append(end)
            return False

        pickled = pickle.dumps(job, pickle.HIGHEST_PROTOCOL, buffer_callback=needs_the_pipe)
        try:
            jobs.write(pickle.dumps(ends) + pickled)
            jobs.flush()
            return pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise RidealongError("A helper process was killed. Check the memory limit.") from None
