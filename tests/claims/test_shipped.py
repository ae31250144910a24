"""The chart and the alert rules, as far as they concern the volume type."""

import json
import re
import subprocess
from types import SimpleNamespace

import yaml

from cluster.claims.report import NodeReport, PoolReport, StandbyReport, VolumeReport
from cluster.pods import Pod
from csi.node.metrics import NodeMetrics
from ridealong import options
from sidecar.conditions import Condition
from sidecar.status import Status
from tests.controller.samples import START
from tests.e2e.test_health import MONITORING, ROOT, promtool

FOLLOWING = StandbyReport("team/c", "following", 0.5, True)


def rendered(*values):
    flags = [f"--set={value}" for value in ("image=any", *values)]
    text = subprocess.check_output(
        ["helm", "template", ROOT / "manifests/chart", *flags], text=True
    )
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def test_a_release_that_did_not_ask_for_the_driver_gets_none_of_it():
    for values in ((), ("csi=null",)):  # the second is an upgrade with --reuse-values
        text = json.dumps(list(rendered(*values).values()))
        assert not re.search(
            "privileged|DaemonSet|StorageClass|persistentvolumes|VOLUME_TYPE", text
        )


def test_a_secret_is_enough_for_a_class_and_its_plugin():
    made = rendered("csi.secret=store", "csi.parameters.window=5", "csi.parameters.reserve=true")
    wanted = {"secret": "store", "window": "5", "reserve": "true"}
    assert made["StorageClass", "ridealong"]["parameters"] == wanted
    plugin = Pod(made["DaemonSet", "ridealong-node"]["spec"]["template"])
    assert (plugin.plugin_port, plugin.sidecar) == (9477, None)
    assert {
        each["name"] for each in plugin.whole["spec"]["containers"][0]["env"]
    } < options.VARIABLES


def test_an_identity_on_aks_labels_each_pod_that_reaches_the_store():
    def labelled(*values):
        made = rendered("csi.secret=store", "csi.snapshotterImage=any", *values).values()
        pods = [o["spec"]["template"] for o in made if o["kind"] in ("Deployment", "DaemonSet")]
        return [pod["metadata"]["labels"].get("azure.workload.identity/use") for pod in pods]

    identity = r"csi.serviceAccountAnnotations.azure\.workload\.identity/client-id=a"
    assert (labelled(identity), labelled()) == (["true"] * 3, [None] * 3)


def served(kinds=(), pool=(1, 0, 0, 0, False), standby=FOLLOWING):
    conditions = tuple(Condition(kind, START, "") for kind in kinds)
    status = Status(name="n", store="", state="failing", conditions=conditions)
    volumes = [VolumeReport(f"team/volume/{n}", f"team/{n}", status) for n in "ab"]
    report = NodeReport("n1", PoolReport(*pool), volumes, {"team/volume/c": standby})
    return NodeMetrics(SimpleNamespace(report=lambda: report, find=lambda _: None)).text().decode()


def test_each_alert_fires_on_the_metrics_as_they_are_served(tmp_path):
    def case(text, **firing):
        series = re.findall(r"^(ridealong\S+) (\S+)", text, re.MULTILINE)
        alerts = [
            {"labels": f'{{alertname="Ridealong{k}"}}', "value": n} for k, n in firing.items()
        ]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": f"{n}+0x20"} for name, n in series],
            "promql_expr_test": [{"expr": query, "eval_time": "15m", "exp_samples": alerts}],
        }

    tests = [
        case(served()),
        case(served(["not_protected", "pool_full"]), ClaimNotProtected=2, ClaimDoesNotFit=2),
        case(served(["untraced", "missed_write"]), ClaimUntraced=2, MissedWrite=2),
        case(served(standby=StandbyReport("team/c", "no_room")), StandbyBehind=1),
        case(served(["volume_io_error"]), VolumeFailing=2),
        case(served(pool=(0, 0, 1, 1, True)), PoolLow=1, UnsavedWorkOnNode=1, ImageSetAside=1),
    ]
    rules = [str(MONITORING / name) for name in ("alerts.yaml", "volume-type-alerts.yaml")]
    (tmp_path / "tests").write_text(json.dumps({"rule_files": rules, "tests": tests}))
    promtool("test", "rules", tmp_path / "tests")
    promtool("check", "metrics", input=served())
    documented = re.findall(r"ridealong_pool_\w+", (ROOT / "docs/volume-type.md").read_text())
    assert set(documented) == set(re.findall(r"ridealong_pool_\w+", served()))


def test_the_snapshotter_comes_only_when_its_image_is_named():
    assert not [name for _, name in rendered("csi.secret=store") if "snapshotter" in name]
    made = rendered("csi.secret=store", "csi.snapshotterImage=stock")
    assert made["VolumeSnapshotClass", "ridealong"]["driver"] == "csi.ridealong.dev"
    ours, stock = made["Deployment", "ridealong-snapshotter"]["spec"]["template"]["spec"][
        "containers"
    ]
    assert stock["image"] == "stock"
    assert {each["name"] for each in ours["env"]} < options.VARIABLES
