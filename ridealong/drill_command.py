"""Running the user's command on a drill's restored folder."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from snapshots.history.catalog import Commit
from snapshots.maintenance.drill import CommandResult
from volumes.host import linux

log = logging.getLogger(__name__)

# A list of what may pass, since `envFrom` makes a variable of every entry of the Secret.
_PASSED = ("PATH", "LD_LIBRARY_PATH", "LANG", "TZ", "USER", "LOGNAME")
_PASSED_PREFIXES = ("LC_", "DRILL_")
_LINE_BYTES, _LOGGED_LINES, _KEPT_CHARACTERS = 2000, 1000, 4000
_LAST_OUTPUT_S = 5.0
# It imports only from where we did, and nothing from the restored folder, which it runs in.
_SUPERVISE = (
    "import sys; sys.path.insert(0, sys.argv[1]); from sidecar.supervisor import main; "
    "sys.exit(main(int(sys.argv[2]), int(sys.argv[2]), sys.argv[3:]))"
)


@dataclass(frozen=True)
class DrillCommand:
    script: str
    timeout_s: float
    name: str
    environ: Mapping[str, str]

    def __call__(self, folder: Path, scratch: Path, commit: Commit) -> CommandResult:
        """Returns once all that the command started has ended, even a daemon."""
        linux.hide_from_neighbours()
        began, tail = time.monotonic(), deque[str](maxlen=100)
        theirs, ours = os.pipe()
        # The supervisor kills the command when this pipe closes, as it does if we are killed.
        with open(ours, "wb") as orders, open(theirs, "rb"):
            packages = str(Path(__file__).parents[1])
            supervisor = [sys.executable, "-I", "-c", _SUPERVISE, packages, str(theirs)]
            process = subprocess.Popen(
                [*supervisor, "/bin/sh", "-c", self.script],
                cwd=folder,
                env=self._environment(folder, scratch, commit),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs],
                start_new_session=True,
            )
            reader = threading.Thread(target=_read, args=(process.stdout, tail), daemon=True)
            code = None
            try:
                reader.start()
                with suppress(subprocess.TimeoutExpired):
                    code = process.wait(self.timeout_s)
            finally:
                orders.close()
                process.wait()
        reader.join(_LAST_OUTPUT_S)
        output = "".join(tail.copy())[-_KEPT_CHARACTERS:]
        return CommandResult(code, round(time.monotonic() - began, 3), output)

    def _environment(self, folder: Path, scratch: Path, commit: Commit) -> dict[str, str]:
        passed = {
            name: value
            for name, value in self.environ.items()
            if name in _PASSED or name.startswith(_PASSED_PREFIXES)
        }
        return passed | {
            "HOME": str(scratch),
            "TMPDIR": str(scratch),
            "DRILL_FOLDER": str(folder),
            "DRILL_NAME": self.name,
            "DRILL_COMMIT": commit.id,
            "DRILL_COMMIT_TIME": commit.time.isoformat(),
        }


def _read(output: IO[bytes], tail: deque[str]) -> None:
    """The output goes into our log, so that it breaks neither the JSON nor the log's lines."""
    with output:
        for count, line in enumerate(iter(lambda: output.readline(_LINE_BYTES), b"")):
            tail.append(text := line.decode(errors="replace"))
            if count < _LOGGED_LINES:
                log.info("Command: %s", text.rstrip("\r\n"))
            elif count == _LOGGED_LINES:
                log.info("The rest of the command's output is not logged. --json has its end.")
