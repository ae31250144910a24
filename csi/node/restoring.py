"""`ridealong restore` in a child process."""

import logging
import signal
import subprocess
import threading
from collections.abc import Mapping

from backends.errors import RidealongError
from cluster.claims.errors import StillWorking
from cluster.log_lines import parse_log
from csi.node import children

log = logging.getLogger(__name__)


class Restorer:
    """Runs one volume's restores. `cancel` may come from any thread, at any time."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self.cancelled = threading.Event()
        self.doing: str | None = None  # its last line, while it runs

    def cancel(self) -> None:
        self.cancelled.set()
        if child := self._child:
            child.terminate()

    def run(self, variables: Mapping[str, str]) -> None:
        with children.start(["restore"], variables) as child:
            self._child, last = child, "It said nothing."
            try:
                if self.cancelled.is_set():
                    child.terminate()
                for line in child.stdout or ():
                    level, last, _ = parse_log(line)
                    log.log(level, "%s", last)
                    self.doing = last
            finally:
                self._child = self.doing = None
        if child.returncode and self.cancelled.is_set():
            raise StillWorking("The restore was cancelled.")
        if child.returncode < 0:
            name = signal.Signals(-child.returncode).name
            raise RidealongError(f"The restore was killed by {name}. Check the memory limit.")
        if child.returncode:
            raise _failure(child.returncode)(last)


def _failure(exit_code: int) -> type[RidealongError]:
    kinds = RidealongError.__subclasses__()
    return next((kind for kind in kinds if kind.exit_code == exit_code), RidealongError)
