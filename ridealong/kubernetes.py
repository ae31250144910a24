"""`evacuate` and `status -A`: the commands that talk to a cluster, and what they print."""

import logging
import re

from backends.clock import Clock
from backends.errors import BadSettings
from cluster.api import Api, connect
from cluster.evacuate import Evacuation, Outcome
from cluster.sidecars import Listed, Sidecars
from ridealong import render
from ridealong.settings import Settings

log = logging.getLogger(__name__)


def api(settings: Settings, kubeconfig: str | None, context: str | None) -> Api:
    return connect(kubeconfig, context, settings.environ)


def _checked(name: str, kind: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name):
        raise BadSettings(f"{name!r} is not the name of a {kind}. See `kubectl get {kind}s`.")
    return name


def evacuate(
    cluster: Api, node: str, timeout_s: float, *, drain: bool, dry_run: bool, as_json: bool
) -> None:
    node = _checked(node.removeprefix("node/"), "node")
    report = Evacuation(cluster, Clock(), node, timeout_s).run(drain=drain, dry_run=dry_run)
    if as_json:
        print(render.as_json(report))
    elif report.pods:
        print(render.table([("POD", "RESULT", "AT RISK", "NOTE"), *map(_outcome, report.pods)]))
    else:
        print(f"No protected pod runs on {node}.")
    if failure := report.failure():
        raise failure
    if drain and report.unprotected:
        log.info("%d other pods were left on %s, for `kubectl drain`.", report.unprotected, node)


def status(cluster: Api, namespace: str | None, as_json: bool) -> None:
    pods = Sidecars(cluster).list_all(namespace and _checked(namespace, "namespace"))
    if as_json:
        print(render.as_json({"pods": pods}))
    elif pods:
        titles = ("NAMESPACE", "POD", "NODE", "STATE", "AT RISK", "WINDOW", "NOTE")
        print(render.table([titles, *map(_listed, pods)]))
    else:
        print("There are no protected pods.")


def _risk(seconds: float | None) -> str:
    return "unknown" if seconds is None else f"{seconds:.1f} s" if seconds else "nothing"


def _outcome(pod: Outcome) -> tuple[str, ...]:
    place = pod.replacement and f"Now {pod.replacement} on {pod.new_node}."
    note = " ".join(filter(None, (place, pod.message)))
    return f"{pod.namespace}/{pod.pod}", pod.result, _risk(pod.at_risk_s), note


def _listed(pod: Listed) -> tuple[str, ...]:
    found = pod.status or {}
    window = f"{found['window_s']:g} s" if found.get("window_s") else "-"
    note = pod.error or ", ".join(condition["type"] for condition in found.get("conditions", ()))
    facts = (found.get("state", "unknown"), _risk(found.get("at_risk_s")), window)
    return pod.namespace, pod.pod, pod.node or "-", *facts, note
