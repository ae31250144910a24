"""Logs and progress on standard error: for people on a terminal, and as JSON lines elsewhere."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from backends.common import without_credentials
from ridealong.terminal import printable
from snapshots.progress import Advance, Amount, duration, size
from volumes.host import log_context

log = logging.getLogger(__name__)

_OURS = (
    "ridealong",
    "csi",
    "sidecar",
    "initrestore",
    "cluster",
    "snapshots",
    "volumes",
    "backends",
)
_FIELDS = (
    *("condition", "commit", "exit_code", "listen"),
    *("outcome", "commit_time", "bytes", "restore_s", "duration_s"),  # of a drill
)
_PROGRESS_EVERY_S = 5.0


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message, level = record.getMessage(), record.levelname.lower()
        when = datetime.fromtimestamp(record.created, UTC)
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        trace = without_credentials(trace)  # it quotes the SDKs' own errors
        if hasattr(record, "plain"):
            line = f"{level}: {printable(message)}"
        elif sys.stderr.isatty():
            label = "" if record.levelno == logging.INFO else f"{level}: "
            line = f"{when.astimezone():%H:%M:%S} {label}{printable(message)}\n{trace}".rstrip()
        else:
            fields = {"time": when.isoformat(timespec="milliseconds"), "level": level}
            fields["message"] = message
            if volume := log_context.volume.get():
                fields["volume"] = volume
            fields |= {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
            line = json.dumps(fields | ({"trace": trace} if trace else {}))
        try:
            sys.stderr.write(line + "\n")
            sys.stderr.flush()
        except OSError:
            pass  # a closed terminal or a full log must not stop a save


def set_up(level: str) -> None:
    # Only our own loggers are heard: at debug level the SDKs print credentials.
    logging.getLogger().handlers = [logging.NullHandler()]
    logging.captureWarnings(True)  # or a library's warning would break the JSON lines
    for name in _OURS:
        logger = logging.getLogger(name)
        logger.handlers = [_StderrHandler()]
        logger.setLevel(level.upper())


def warn_plainly(message: str) -> None:
    """For advice that a person reads, even in a pipe or a CI log."""
    log.warning("%s", message, extra={"plain": True})


def _files(done: int, total: int) -> str:
    if not isinstance(total, Amount):
        return ""
    return f", {done.files if isinstance(done, Amount) else 0:,} of {total.files:,} files"


@contextmanager
def progress_lines(label: str, total: int) -> Iterator[Advance]:
    began = said_at = time.monotonic()

    def advance(done: int) -> None:
        nonlocal said_at
        if time.monotonic() - said_at >= _PROGRESS_EVERY_S:
            said_at = time.monotonic()
            left_s = (said_at - began) * (total - done) / done if done else 0
            left = f", about {duration(left_s)} left" if left_s > 0 else ""
            # A file may have grown since it was counted.
            amount = f"{size(done)} of {size(max(done, total))}"
            log.info("%s: %s%s%s.", label, amount, _files(done, total), left)

    yield advance


@contextmanager
def progress(label: str, total: int) -> Iterator[Advance]:
    if not sys.stderr.isatty():
        with progress_lines(label, total) as advance:
            yield advance
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TextColumn("{task.fields[files]}"),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task(label, total=total, files=_files(0, total)[2:])
        yield lambda done: display.update(
            task, completed=done, total=max(done, total), files=_files(done, total)[2:]
        )
