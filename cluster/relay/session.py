"""Talking to `ridealong relay` through an exec.

The relay writes an empty line to standard error at once, and then every few seconds. It is sent one
request, as a line of JSON, and ends when its standard input does.
"""

import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from backends.errors import RidealongError
from cluster.api import STDOUT, Exec
from cluster.errors import ClusterUnavailable
from cluster.log_lines import parse_log

log = logging.getLogger(__name__)

COMMAND = ("ridealong", "relay")
BEAT_S = 5.0
_SILENCE_S = 60.0


@dataclass(frozen=True)
class Request:
    arguments: list[str] | None  # None asks for the store itself, to read from
    claim: str | None = None  # its UID
    variables: dict[str, str] = field(default_factory=dict)


class NoRelay(ClusterUnavailable):
    """The container's ridealong is from before the relay."""


class Session:
    """Nothing has run if making one fails."""

    def __init__(self, stream: Exec, where: str) -> None:
        self._stream = stream
        self._where = where
        self._unread = b""
        self.send = stream.send
        said = b""
        while (received := stream.receive(_SILENCE_S)) and not received[1].startswith(b"\n"):
            said += received[1]
        if b"No such command" in said:
            raise NoRelay(f"{where} runs an earlier ridealong, which cannot be asked from here.")
        if not received:
            raise ClusterUnavailable(f"ridealong did not start in {where}: {parse_log(said)[1]}")

    def run(self, request: Request) -> Iterator[bytes]:
        """Its output. Reading that repeats its log here, and raises its failure."""
        self.send(json.dumps(asdict(request)).encode() + b"\n")
        return self._output()

    def complete(self, request: Request) -> None:
        """Run it for its effect."""
        for _ in self.run(request):
            pass

    def _output(self) -> Iterator[bytes]:
        failure = None
        while received := self._stream.receive(_SILENCE_S):
            if received[0] == STDOUT:
                yield received[1]
                continue
            *lines, self._unread = (self._unread + received[1]).split(b"\n")
            for level, message, is_failure in map(parse_log, filter(None, lines)):
                if is_failure:
                    failure = message
                else:
                    log.log(level, "%s", message)
        if not (code := self._stream.exit_code):
            return
        if not failure:
            hint = " Check its memory limit." * (code == 137)
            raise ClusterUnavailable(f"The command ended in {self._where} with {code}.{hint}")
        error = RidealongError(failure)
        error.exit_code = code
        raise error
