"""Every query of the dashboards, on a Prometheus that scrapes real sidecars and plugins."""

import sys
import time
from contextlib import ExitStack, suppress
from unittest.mock import ANY

import pytest

from tests.root.csi.test_saving import running
from tests.root.csi.test_standby import Keeper, Volumes
from tests.support.apiserver import serving
from tests.support.dashboards import dashboard, run_prometheus
from tests.support.proxy import FaultProxy
from tests.support.waiting import until

SAVING, NODES = dashboard("dashboard.json"), dashboard("volume-type-dashboard.json")
SIDECAR, CLAIMS = {"team/app-0"}, {"claim default/data", "claim default/logs"}
CONDITIONS = "Conditions, by age"
COUNTS = "Sidecars and claims", "Behind their window", "With a condition", "Not answering"
# An app is paused only if it writes during a commit.
BUSY = """
import os, sys, time
note = os.open(sys.argv[1] + "/note", os.O_WRONLY | os.O_CREAT)
while not os.path.exists(sys.argv[2]):
    os.pwrite(note, os.urandom(4096), 0)
    time.sleep(0.0005)
time.sleep(3600)
"""


def discovered(process, namespace, pod, port="ridealong", phase="Running"):
    """What Prometheus learns from Kubernetes about one port of a pod."""
    facts = {"namespace": namespace, "pod_name": pod, "pod_phase": phase}
    facts |= {"pod_container_name": "ridealong", "pod_container_port_name": port}
    return {
        "targets": [next(line["listen"] for line in process.log if "listen" in line)],
        "labels": {f"__meta_kubernetes_{key}": value for key, value in facts.items()},
    }


def shown(prometheus, board, **chosen):
    """For each panel, the lines of each of its queries."""
    variables = {each["name"]: each.get("allValue") for each in board["templating"]["list"]}
    return {
        panel["title"]: [prometheus.lines(t, **variables | chosen) for t in panel["targets"]]
        for panel in board["panels"]
    }


def gaps(prometheus, board, owners, **chosen):
    """The queries that give nothing, or that have a line per owner and not for just these."""
    panels = shown(prometheus, board, **chosen)
    return [
        (panel["title"], lines)
        for panel in board["panels"]
        for target, lines in zip(panel["targets"], panels[panel["title"]], strict=True)
        if not lines
        or ("{{who}}" in target["legendFormat"] and {k.split(":")[0] for k in lines} != owners)
    ]


def counts(prometheus, **chosen):
    panels = shown(prometheus, SAVING, **chosen)
    return [panels[title][0].get(title) for title in COUNTS]


def settles(look, expected):
    """As `until`, but a failure shows what was seen. One slow scrape hides a pod for a moment."""
    with suppress(AssertionError):
        until(lambda: look() == expected or time.sleep(0.2), timeout_s=60)
        return
    assert look() == expected


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_each_panel_shows_sidecars_and_claims_through_an_outage(site, nodes, stack, tmp_path):
    api = stack.enter_context(serving(Volumes))
    api.kept = {}
    node, spare = nodes().start(), Keeper(nodes(), api)
    pod = site.seed({"note": "first"}, window="1s", engine="native")
    volumes = [node.create(name, claim=name, window="1s") for name in ("data", "logs")]
    for job in ("gc", "verify"):
        for process in [each.start(job) for each in (pod, *map(node.outside, volumes))]:
            process.wait()
    folders = [node.up(volume) for volume in volumes]
    spare.keep(volumes[0])
    link = stack.enter_context(FaultProxy(site.server.endpoint))
    pod.env["AWS_ENDPOINT_URL"] = link.endpoint
    rest = tmp_path / "rest"
    sidecar = pod.start("run", "--", sys.executable, "-c", BUSY, pod.data, rest).until_ready()
    for folder in folders:
        stack.enter_context(running("-c", BUSY, folder, rest))
    pods = [
        discovered(sidecar, "team", "app-0"),
        discovered(sidecar, "team", "finished", phase="Succeeded"),
        discovered(sidecar, "team", "other-port", port="http"),
        discovered(node.plugin, "system", "plugin-a"),
        discovered(spare.node.plugin, "system", "plugin-b"),
    ]
    prometheus = stack.enter_context(
        run_prometheus(tmp_path / "prometheus", "1s", static_configs=pods)
    )

    def gaps_while_well():
        return [gap for gap in gaps(prometheus, SAVING, SIDECAR | CLAIMS) if gap[0] != CONDITIONS]

    settles(gaps_while_well, [])
    rest.touch()
    settles(lambda: gaps(prometheus, NODES, {"default/data on n1"}), [])
    settles(lambda: counts(prometheus), [3, 0, ANY, 0])  # a busy machine may leave `slow_pause`
    variables = [each for board in (SAVING, NODES) for each in board["templating"]["list"]]
    assert {v["name"]: prometheus.choices(v) for v in variables if v["type"] == "query"} == {
        "namespace": {"team", "default"},  # a claim's own, and not its plugin's
        "node": {"n0", "n1"},
    }
    settles(lambda: list(shown(prometheus, NODES, node="n1")["Room in each pool"][0]), ["n1"])

    link.down()
    node.link.down()
    for folder in (pod.data, *folders):
        (folder / "unsaved").touch()
    settles(lambda: counts(prometheus), [3, 3, 3, 0])
    settles(lambda: gaps(prometheus, SAVING, SIDECAR, namespace="team"), [])
    settles(lambda: gaps(prometheus, SAVING, CLAIMS, namespace="default"), [])
    settles(lambda: gaps(prometheus, SAVING, SIDECAR | CLAIMS, namespace="(team|default)"), [])
    assert counts(prometheus, namespace="system") == [None] * 4

    node.plugin.kill()
    settles(lambda: counts(prometheus), [1, 1, 1, 1])
    settles(lambda: counts(prometheus, namespace="default"), [None, None, None, 1])
