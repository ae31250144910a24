"""What surrounds every command: settings and logs first, and one line and a code if it fails."""

import logging
import os
from collections.abc import Callable, Mapping

from backends.errors import RidealongError
from ridealong import logs, pod_files, signals
from ridealong.settings import Settings
from volumes.errors import from_os_error

log = logging.getLogger(__name__)


def prepare(flags: Mapping[str, str | None], *, handles_signals: bool = False) -> Settings:
    settings = Settings(flags, os.environ)
    logs.set_up(settings.log_level())
    if not handles_signals:
        signals.raise_on_stop()
    return settings


def as_failure(error: BaseException) -> RidealongError | signals.Interrupted:
    if isinstance(error, RidealongError | signals.Interrupted):
        return error
    if isinstance(error, OSError):
        return from_os_error(error)
    log.debug("Unexpected failure", exc_info=error)
    return RidealongError(
        f"Unexpected {error!r}. This is a bug; RIDEALONG_LOG_LEVEL=debug shows where."
    )


def exit_code_of(work: Callable[[], int | None], *, container_main: bool) -> int:
    """With `container_main`, a failure in a pod also becomes the termination message."""
    logs.set_up("info")
    try:
        return int(work() or 0)
    except (Exception, signals.Interrupted) as error:
        failure = as_failure(error)
    line = " ".join(str(failure).splitlines())
    log.error("%s", line, extra={"exit_code": failure.exit_code})
    if container_main and "KUBERNETES_SERVICE_HOST" in os.environ:
        pod_files.write_termination_message(line)
    return failure.exit_code
