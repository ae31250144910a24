"""`evacuate` and `status -A`: the commands that talk to a cluster, and what they print."""

import logging
import re

from backends.clock import Clock
from backends.errors import BadSettings
from cluster.api import Api, connect
from cluster.controller.health import UNPROTECTED
from cluster.coverage import PodCoverage, PodShortage
from cluster.coverage_report import read_coverage
from cluster.evacuate import Evacuation, PodOutcome
from ridealong import injection, logs, render
from ridealong.settings import Settings

log = logging.getLogger(__name__)

_TITLES = ("NAMESPACE", "POD", "NODE", "STATE", "AT RISK", "WINDOW", "VERSION", "STANDBY", "NOTE")


def api(settings: Settings, kubeconfig: str | None, context: str | None) -> Api:
    return connect(kubeconfig, context, settings.environ)


def checked_name(name: str, kind: str) -> str:
    """It may start with its kind, as kubectl prints it."""
    name = re.sub(
        f"^({kind}s?|persistentvolumeclaim)/" if kind == "pvc" else f"^{kind}s?/", "", name.strip()
    )
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name):
        raise BadSettings(f"{name!r} is not the name of a {kind}. See `kubectl get {kind}s`.")
    return name


def evacuate(
    cluster: Api,
    node: str,
    timeout_s: float,
    warm_s: float | None,
    *,
    drain: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    node = checked_name(node, "node")
    report = Evacuation(cluster, Clock(), node, timeout_s, warm_s).run(drain=drain, dry_run=dry_run)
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


def status(cluster: Api, namespace: str | None, *, as_json: bool, check: bool) -> None:
    place = namespace and checked_name(namespace, "namespace")
    found = read_coverage(cluster, place, injection.defaults(None))
    if as_json:
        print(render.as_json(found))
    elif found.pods or found.workloads:
        rows = [_TITLES, *map(_listed, found.pods), *map(_short, found.workloads)]
        if not any(pod.standbys for pod in found.pods):
            rows = [(*row[:-2], row[-1]) for row in rows]
        print(render.table(rows))
    else:
        print("There are no protected pods.")
    if found.unchecked:
        logs.warn_plainly(found.unchecked_warning)
    if check and (failure := found.failure()):
        raise failure


def _risk(seconds: float | None) -> str:
    return "unknown" if seconds is None else f"{seconds:.1f} s" if seconds else "nothing"


def _outcome(pod: PodOutcome) -> tuple[str, ...]:
    place = pod.replacement and f"Now {pod.replacement} on {pod.new_node}."
    warmed = pod.warmed_node and f"A copy was warmed on {pod.warmed_node}."
    note = " ".join(filter(None, (place, warmed, pod.message)))
    return f"{pod.namespace}/{pod.pod}", pod.result, _risk(pod.at_risk_s), note


def _listed(pod: PodCoverage) -> tuple[str, ...]:
    found = pod.status or {}
    window = f"{found['window_s']:g} s" if found.get("window_s") else "-"
    state = found.get("state") or pod.risk or "unknown"
    risk = "everything" if pod.risk == UNPROTECTED else _risk(found.get("at_risk_s"))
    note = " ".join(filter(None, (pod.note, *dict.fromkeys(each.error for each in pod.standbys))))
    place = pod.namespace, pod.pod, pod.node or "-"
    return *place, state, risk, window, _version(pod), _standbys(pod), note


def _version(pod: PodCoverage) -> str:
    sidecar, plugin = pod.sidecar_version, pod.plugin_version
    if sidecar and plugin and sidecar != plugin:
        return f"{sidecar} (plugin {plugin})"
    return sidecar or plugin or "-"


def _standbys(pod: PodCoverage) -> str:
    """Each node, with the claim that lags most there."""
    worst_last = sorted(pod.standbys, key=lambda each: (each.lag_s is None, each.lag_s or 0))
    shown = [
        f"{node} ({each.state if each.lag_s is None else f'{each.lag_s:.1f} s'})"
        if node
        else "missing"
        for node, each in {each.node: each for each in worst_last}.items()
    ]
    return ", ".join(shown) or "-"


def _short(workload: PodShortage) -> tuple[str, ...]:
    name = f"{workload.kind.lower()}/{workload.name}"
    return workload.namespace, name, "-", "missing_pods", "unknown", "-", "-", "-", workload.note
