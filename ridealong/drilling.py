"""`verify --trial-restore`: running a drill, and reporting it however it ends."""

import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile
from prometheus_client.parser import text_string_to_metric_families

from backends.errors import BadSettings, RidealongError, StoreUnavailable
from ridealong import logs, render, signals, values
from ridealong.drill_command import DrillCommand
from ridealong.invocation import as_failure
from ridealong.settings import Settings
from ridealong.signals import Interrupted
from sidecar.metrics import drill_gauges
from snapshots.errors import Damaged
from snapshots.maintenance.drill import Drill, DrillReport, outcome_of
from snapshots.progress import size
from volumes.errors import shown

log = logging.getLogger(__name__)

_USUAL_TIMEOUT = "1h"


def command_of(settings: Settings, script: str | None, timeout: str | None) -> DrillCommand | None:
    if script is None:
        if timeout is not None:
            raise BadSettings("--run-timeout goes with --run.")
        return None
    if not script.strip():  # as from an unset variable; the drill would pass with no check
        raise BadSettings("--run is empty. Give it a command, or leave it out.")
    try:
        timeout_s = values.duration(_USUAL_TIMEOUT if timeout is None else timeout.strip(), 0.001)
    except BadSettings as error:
        raise BadSettings(f"--run-timeout: {error}.") from None
    script = re.sub(r"\r$", "", script, flags=re.MULTILINE)  # sh would take it for part of a word
    return DrillCommand(script, timeout_s, settings.name(), settings.environ)


def metrics_file_of(text: str | None) -> Path | None:
    if text is None:
        return None
    file = Path(text).expanduser().absolute()
    is_special = file.exists() and not file.is_file()  # the file is replaced, and not written into
    if is_special or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise BadSettings(
            f"--metrics-file: cannot write {shown(file)}. Name a file in a writable folder."
        )
    return file


def _trial_parent(settings: Settings) -> Path:
    """Python passes over a TMPDIR that it cannot use, and the data would land on another disk."""
    parent, asked = Path(tempfile.gettempdir()), settings.environ.get("TMPDIR")
    if asked and Path(asked).resolve() != parent.resolve():
        raise BadSettings(f"TMPDIR ({shown(Path(asked))}) is not a folder that can be written.")
    return parent


def drill(
    settings: Settings,
    at: str | None,
    command: DrillCommand | None,
    parts: int,
    metrics_file: Path | None,
    wake_owner: Callable[[], None],
    *,
    consistent: bool,
    as_json: bool,
) -> None:
    settings.when(at)  # a bad setting is no failed drill
    parent, remote = _trial_parent(settings), settings.remote()
    clock, began = remote.clock, remote.clock.monotonic()
    report = DrillReport(name=remote.layout.name, store=remote.store.url, started=clock.now())
    signals.also_on_hangup()  # or a closed terminal would leave the restored data behind
    work = Drill(remote, report, logs.progress)
    failure: RidealongError | Interrupted | None = None
    try:
        work.remote, when = settings.with_remote(remote).remote_at(at)
        work.run(when, parent, command, parts, consistent=consistent)
    except (Exception, Interrupted) as error:
        failure = as_failure(error)
    report.duration_s = round(clock.monotonic() - began, 3)
    if failure:
        report.exit_code, report.error = failure.exit_code, str(failure)
    if not isinstance(failure, Interrupted):
        report.outcome = outcome_of(failure, report.command)
    try:
        _record(work, failure, wake_owner)
    finally:
        _log(report)
        if as_json:
            print(render.verify_json(work.commits, parts, report))
        elif not failure:
            print(render.verify_text(work.commits, parts))
            if not (sys.stdout.isatty() and sys.stderr.isatty()):  # where the log has just said it
                print(_sentence(report))
        if metrics_file:
            _write_metrics(metrics_file, report)
    if failure:
        raise failure


def _record(work: Drill, failure: BaseException | None, wake_owner: Callable[[], None]) -> None:
    why_not: str | None
    if isinstance(failure, Interrupted):
        why_not = "It was interrupted."
    elif isinstance(failure, BadSettings):  # as for an --at that is neither a time nor a label
        why_not = "It could not begin."
    elif isinstance(failure, StoreUnavailable):
        why_not = "The store does not answer."
    else:
        why_not = work.record()
    work.report.recorded, work.report.why_not_recorded = why_not is None, why_not
    if why_not:
        log.warning("The drill is not recorded, so no status or pod's metric shows it. %s", why_not)
    if work.asked_for_repair and isinstance(failure, Damaged):
        log.warning("The owner is asked to mend what it can. Verify again once it has.")
        wake_owner()


def _sentence(report: DrillReport) -> str:
    def facts() -> Iterator[str]:
        if report.commit and report.bytes is not None:
            yield f"commit {render.commit_text(report.commit)}, {size(report.bytes)}"
        if report.restore_s is not None:
            yield f"restored in {report.restore_s:.1f} s"
        if report.left_out:
            yield f"{report.left_out} entries left out"
        if command := report.command:
            code = command.exit_code
            ending = "timed out" if code is None else f"exited with {code}"
            yield f"the command {ending} after {command.duration_s:.1f} s"
        yield f"{report.duration_s:.1f} s in all"

    return f"Drill of {report.name}: {report.outcome}; {'; '.join(facts())}."


def _log(report: DrillReport) -> None:
    commit = report.commit
    fields = {
        "outcome": report.outcome,
        "commit": commit and commit.id,
        "commit_time": commit and commit.time.isoformat(),
        "bytes": report.bytes,
        "restore_s": report.restore_s,
        "duration_s": report.duration_s,
    }
    level = logging.WARNING if report.exit_code else logging.INFO
    log.log(level, "%s", _sentence(report), extra=fields)


def _write_metrics(file: Path, report: DrillReport) -> None:
    """After a failure, the file keeps what it said of the last success."""
    run, registry = report.run, CollectorRegistry()
    labels, earlier = {"name": report.name, "store": report.store}, {}
    with suppress(OSError, ValueError):
        families = text_string_to_metric_families(file.read_text())
        earlier = {s.name: s.value for f in families for s in f.samples if s.labels == labels}
    for name, meaning, value in drill_gauges(run, None if run.exit_code else run):
        name = f"ridealong_{name}"
        if (value := earlier.get(name) if value is None else value) is not None:
            Gauge(name, meaning, labels, registry=registry).labels(**labels).set(value)
    try:
        write_to_textfile(str(file), registry)
    except OSError as error:
        if not report.exit_code:
            raise
        log.warning("Cannot write %s: %s.", shown(file), error.strerror)
