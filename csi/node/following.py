"""`ridealong follow` in a child process."""

import logging
import subprocess
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextvars import copy_context

import msgspec
from msgspec.structs import replace

from cluster.log_lines import parse_log
from csi.node import children
from initrestore.follow import FollowStatus

log = logging.getLogger(__name__)

_STOP_S = 30.0  # it cuts its pass short by itself, but then syncs


class Follower:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self._child: Future[subprocess.Popen[bytes]] = Future()
        self._heard: tuple[FollowStatus, float] | None = None
        self.last_words = "It said nothing."
        arguments = self._run, variables
        self._thread = threading.Thread(
            target=copy_context().run, args=arguments, name="follow", daemon=True
        )
        self._thread.start()
        self._child.result()

    def _run(self, variables: Mapping[str, str]) -> None:
        try:
            child = children.start(["follow", "--json", "--listen=off"], variables)
        except OSError as error:
            self._child.set_exception(error)
            return
        self._child.set_result(child)
        with child:
            for line in child.stdout or ():
                try:
                    self._heard = msgspec.json.decode(line, type=FollowStatus), time.monotonic()
                except ValueError:
                    level, self.last_words, _ = parse_log(line)
                    log.log(level, "Standby: %s", self.last_words)
        if child.returncode < 0:
            self.last_words = (
                f"It was killed by signal {-child.returncode}. Check the memory limit."
            )

    @property
    def runs(self) -> bool:
        return self._thread.is_alive()

    @property
    def status(self) -> FollowStatus | None:
        """Its lag grows while the child says nothing."""
        if not self._heard:
            return None
        status, at = self._heard
        if status.lag_s is None:
            return status
        return replace(status, lag_s=round(status.lag_s + time.monotonic() - at, 3))

    def stop(self) -> None:
        child = self._child.result()
        child.terminate()
        self._thread.join(_STOP_S)
        child.kill()
        self._thread.join()
