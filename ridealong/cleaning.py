"""`names` and `destroy`: what the store holds, and whether anything still needs it."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from backends.errors import BadSettings, RidealongError
from cluster.errors import ClusterUnavailable
from cluster.usage.references import Usage, Use
from ridealong import render, terminal
from ridealong.settings import Settings
from sidecar.status import NameStatus, from_head, name_status
from snapshots.errors import MayBeInUse
from snapshots.history.head import Head
from snapshots.maintenance import destroy as destroying
from snapshots.maintenance.names import list_names
from snapshots.progress import size

log = logging.getLogger(__name__)

# For a cluster that nobody asked for by a flag: to answer at all, and to answer everything.
_FIRST_ANSWER_S, _WHOLE_S = 3.0, 20.0
_ADVICE = "With --context, it is given longer"
_MOST_SHOWN = 5


@dataclass(frozen=True)
class ClusterChoice:
    kubeconfig: str | None
    context: str | None
    no_cluster: bool
    is_needed: bool = False

    def __post_init__(self) -> None:
        if self.no_cluster and (self.is_named or self.is_needed):
            raise BadSettings("--no-cluster cannot go with --if-unused, --kubeconfig or --context.")

    @property
    def is_named(self) -> bool:
        return bool(self.kubeconfig or self.context)


@dataclass(frozen=True)
class _Answer:
    usage: Usage
    server: str | None = None
    is_asked: bool = True


def _ask_cluster(settings: Settings, choice: ClusterChoice) -> _Answer:
    if choice.no_cluster:
        return _Answer(Usage((), ["the cluster was not asked"]), is_asked=False)
    environ = settings.environ
    files = (environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    has_file = any(os.path.exists(os.path.expanduser(file)) for file in files)
    if not (choice.is_named or settings.in_pod or has_file):  # and its client is slow to load
        return _Answer(Usage((), ["no cluster is configured"]), is_asked=False)

    from cluster.api import connect
    from cluster.usage.survey import Survey

    is_patient, server = choice.is_named or choice.is_needed, None
    try:
        login_s = None if is_patient else _FIRST_ANSWER_S - 0.5
        api = connect(choice.kubeconfig, choice.context, environ, rights="", login_s=login_s)
        server, survey = api.server, Survey(api).run
        usage = survey() if is_patient else _in_a_hurry(survey, server)
    except RidealongError as error:
        if choice.is_named and isinstance(error, BadSettings):
            raise
        return _Answer(Usage((), [f"the cluster was not read ({str(error).rstrip('.')})"]), server)
    if not (usage.unchecked or usage.knows(settings.store_url())):
        log.warning("Nothing at %s refers to this store. Is that the right cluster?", server)
    return _Answer(usage, server)


def _in_a_hurry(survey: Callable[[Callable[[], None]], Usage], server: str) -> Usage:
    """In a thread that is left behind, since no timeout of a request covers a search of DNS."""
    result, answered = Future[Usage](), threading.Event()

    def work() -> None:
        try:
            result.set_result(survey(answered.set))
        except Exception as error:  # a stranger's answer must not end a command that needs none
            is_ours = isinstance(error, RidealongError)
            result.set_exception(error if is_ours else ClusterUnavailable(repr(error)))
        answered.set()

    threading.Thread(target=work, name="survey", daemon=True).start()
    with suppress(TimeoutError):
        if answered.wait(_FIRST_ANSWER_S):
            return result.result(_WHOLE_S)
    raise ClusterUnavailable(f"{server} did not answer in time. {_ADVICE}")


def _stopped_uncleanly(head: Head) -> bool:
    """Of a name with no live owner. A copy is as its source was while that ran."""
    return not (head.destroyed or head.mirror or (head.lease.released and head.clean))


def names(settings: Settings, under: str, choice: ClusterChoice, *, as_json: bool) -> None:
    remote, store = settings.other_remote("any", None, b"unused"), settings.store_url()
    stored = list_names(remote, under)
    # After the listing, or a workload that was made in between would be missed.
    answer, now, rows = _ask_cluster(settings, choice), remote.clock.now(), []
    for found in stored:
        row = name_status(found, remote.store)
        use = answer.usage.of(store, found.name, found.seen.head if found.seen else None, now)
        if from_head(found.name, remote.store, found.seen).lease == "held":
            use = Use((*use.users, f"its owner {row.owner}"), use.doubts)
        elif found.seen and _stopped_uncleanly(found.seen.head):
            use = Use(use.users, ("its owner did not stop cleanly, and may still run", *use.doubts))
        rows.append(replace(row, use=use.verdict, used_by=use.users, doubts=use.doubts))
    unchecked = answer.usage.unchecked
    if as_json:
        if unchecked and answer.is_asked:  # or a clean-up script would do nothing, in silence
            log.warning("No name counts as unused, since %s.", _listed(unchecked))
        cluster = {"server": answer.server, "unchecked": unchecked}
        print(render.as_json({"names": rows, "totals": _totals(rows), "cluster": cluster}))
        return
    if not rows:
        print(terminal.printable(f"There are no names under {remote.url(under)}."))
        return
    own = [replace(row, doubts=tuple(d for d in row.doubts if d not in unchecked)) for row in rows]
    print(render.names_text(own))
    print(f"\n{terminal.printable(_footer(rows, answer))}")


def _totals(rows: Sequence[NameStatus]) -> dict[str, object]:
    def total(among: Sequence[NameStatus]) -> dict[str, int]:
        return {"names": len(among), "bytes": sum(row.bytes for row in among)}

    return {**total(rows), **{group: total(among) for group, among in _groups(rows).items()}}


def _groups(rows: Sequence[NameStatus]) -> dict[str, list[NameStatus]]:
    """A tombstone is apart, since there is nothing left to clean up."""
    groups: dict[str, list[NameStatus]] = {"used": [], "unused": [], "unknown": [], "destroyed": []}
    for row in rows:
        groups["destroyed" if row.state == "destroyed" else row.use].append(row)
    return groups


def _footer(rows: Sequence[NameStatus], answer: _Answer) -> str:
    def amount(among: Sequence[NameStatus], what: str) -> str:
        return f"{len(among)} {what} ({size(sum(row.bytes for row in among))})"

    parts = ", ".join(amount(among, group) for group, among in _groups(rows).items() if among)
    said = f"In all, {amount(rows, 'name' + 's' * (len(rows) != 1))}: {parts}."
    if answer.usage.unchecked:
        return f"{said} None counts as unused, since {_listed(answer.usage.unchecked)}."
    return f"{said} Only the cluster at {answer.server} was asked."


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_SHOWN
    return "; ".join(items[:_MOST_SHOWN]) + f"; and {more} more" * (more > 0)


def destroy(
    settings: Settings, choice: ClusterChoice, *, yes: bool, if_unused: bool, as_json: bool
) -> None:
    """The head is read first, so a pod that starts while the cluster is asked stops the swap."""
    remote, name = settings.remote(head_only=True), settings.name()
    seen = destroying.unowned(remote)
    head, answer, warnings = seen.head, _ask_cluster(settings, choice), []
    use = answer.usage.of(settings.store_url(), name, head, remote.clock.now())
    if _stopped_uncleanly(head):
        warnings.append(render.unclean_stop(name, head.owner))
    if use.users:
        warnings.append(f"{name} is still used by {_listed(use.users)}.")
    elif use.doubts and (if_unused or answer.is_asked or use.doubts != answer.usage.unchecked):
        warnings.append(f"Whether {name} is in use is unknown: {_listed(use.doubts)}.")
    if if_unused and warnings:
        raise MayBeInUse(f"{' '.join(warnings)} Nothing was deleted.")
    for warning in warnings:
        log.warning("%s", warning)
    if not yes:
        terminal.confirm(f"all of {remote.url(name)}", name)
    deleted = destroying.destroy(remote, seen)
    result = {"name": name, "deleted_bytes": deleted, "warnings": warnings}
    print(render.as_json(result) if as_json else f"Destroyed {name}, and deleted {size(deleted)}.")
