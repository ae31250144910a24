"""`mirror`: the copy's credentials, what is printed, and running on a schedule."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from backends.clock import Clock
from backends.credentials import Credentials
from backends.errors import BadSettings, RidealongError
from cluster.claims.ledger import mirror_entries
from cluster.claims.secrets import OF_THE_STORE, as_if_mounted_at
from cluster.claims.stores import environment
from ridealong import logs, render, values
from ridealong.settings import Settings
from ridealong.signals import Interrupted
from snapshots.maintenance.mirror.copy import Outcome
from snapshots.maintenance.mirror.run import Mirror
from snapshots.progress import size
from volumes.errors import shown
from volumes.host import status_server

log = logging.getLogger(__name__)

Work = Callable[[], list[Outcome]]

_TO = "TO_"
_NAP_S = 5.0


def target_credentials(settings: Settings, secret_dir: str | None) -> Credentials | None:
    """None if none are given. Otherwise no key or endpoint of the source's is among them."""
    given = {
        name.removeprefix(_TO): v for name, v in settings.environ.items() if name.startswith(_TO)
    }
    folder = Path(values.path(secret_dir)) if secret_dir else None
    if folder:
        if not folder.is_dir():
            raise BadSettings(f"--to-secret-dir ({shown(folder)}) is not a folder.")
        for file in (file for file in folder.iterdir() if file.name.startswith(OF_THE_STORE)):
            text = os.fsdecode(file.read_bytes())
            given[file.name] = as_if_mounted_at(str(folder), file.name, text)
    given = {name: value for name, value in given.items() if name.startswith(OF_THE_STORE)}
    return Credentials(environment(settings.environ, given), folder) if given or folder else None


def prepared(
    settings: Settings,
    under: str | None,
    to_store: str,
    to_secret_dir: str | None,
    keep_for: str,
    as_of: str | None,
) -> Work:
    if under is not None and settings.is_flag("name"):
        raise BadSettings("Give a prefix or --name, not both.")
    only_it = under is None and bool(settings.given("name"))
    keep_s, password = _keep_s(keep_for), settings.password_if_any()
    if not to_store.strip():
        raise BadSettings("--to-store is empty. Give it the store of the copy.")
    source = replace(settings.other_remote("any", None, b"unused"), password=password)
    credentials = target_credentials(settings, to_secret_dir)
    prefix = _TO if credentials and not to_secret_dir else ""
    with _about_the_copy(prefix):
        target = settings.other_remote("any", to_store, b"unused", credentials)
    target = replace(target, password=password)
    mirror = Mirror(source, target, keep_s, logs.progress, settings.moment(as_of), mirror_entries)
    chosen = settings.name() if only_it else (under or "").strip().strip("/")
    if only_it and not settings.is_flag("name"):  # it may be left over from another command
        log.warning("Only %s is mirrored, since RIDEALONG_NAME is set. Unset it for all.", chosen)

    def work() -> list[Outcome]:
        with _about_the_copy(prefix):  # later on, a failure could be either store's
            next(iter(target.patient.list(target.layout.head)), None)
        return mirror.run(chosen, only_it=only_it)

    return work


def _keep_s(text: str) -> float:
    """Whoever means 30 days or 3 months by 30 or 3m would lose the copy's past at once."""
    text = text.strip()
    if re.fullmatch(r"[\d.]+\s*m?", text):
        raise BadSettings(
            f"--keep-for: {text!r} could be taken for days or months. Write it in days, hours "
            "or seconds, such as 30d, 12h or 90s."
        )
    try:
        return values.duration(text, 1)
    except BadSettings:
        raise BadSettings(
            f"--keep-for: {text!r} is not a duration from 1s to 365d. Write it as 30d, 4w or 12h."
        ) from None


@contextmanager
def _about_the_copy(variable_prefix: str) -> Iterator[None]:
    """A store's errors name the usual settings, which here are the source's."""
    try:
        yield
    except RidealongError as error:
        text = str(error).replace("RIDEALONG_STORE", "--to-store")
        text = re.sub(rf"\b(?={'|'.join(OF_THE_STORE)})", variable_prefix, text)
        error.args = (f"For the copy: {text}",)
        raise


def once(work: Work, *, as_json: bool) -> None:
    outcomes = work()
    titles = ("NAME", "RESULT", "NEWEST", "SENT", "NOTE")
    print(
        render.as_json({"names": outcomes})
        if as_json
        else render.table([titles, *map(_row, outcomes)])
    )
    _require_success(outcomes)


def _row(each: Outcome) -> tuple[str, ...]:
    newest = render.time(each.commit.time) if each.commit else "-"
    return each.name, each.result, newest, size(each.sent_bytes), each.error or each.warning or ""


def _require_success(outcomes: list[Outcome]) -> None:
    if failed := [each for each in outcomes if each.error]:
        error = RidealongError(
            f"{len(failed)} of {len(outcomes)} names were not mirrored. {failed[0].error}"
        )
        error.exit_code = failed[0].exit_code
        raise error


def on_a_schedule(settings: Settings, work: Work, to_store: str, schedule: str) -> None:
    """Run now, and then when it is due, until a signal. A run can be cut short at any point."""
    from ridealong.mirror_endpoints import Report, serve_http
    from sidecar.calendar import Calendar

    if not (calendar := Calendar.parse(schedule.strip())):
        raise BadSettings("For one run, leave out --schedule.")
    report = Report(to_store.strip(), (clock := Clock()).now())
    with ExitStack() as stack, suppress(Interrupted):
        if listen := settings.listen():
            server = serve_http(report, clock, *listen)
            status_server.start(stack, server, listen[0], must=bool(settings.given("listen")))
        while True:
            began = clock.now()
            try:
                report.add(outcomes := work())
                _require_success(outcomes)
                report.succeeded_at, report.error = began, None
                sent = size(sum(each.sent_bytes for each in outcomes))
                log.info("Mirrored %d names, and sent %s.", len(outcomes), sent)
            except RidealongError as error:
                report.error = str(error)
                log.error("%s", error, extra={"exit_code": error.exit_code})
            due_at = calendar.due_at(began, "")
            while (left_s := (due_at - clock.now()).total_seconds()) > 0:
                clock.sleep(min(left_s, _NAP_S))
