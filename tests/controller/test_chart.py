"""What is shipped agrees with the code. tests/cluster installs it."""

import json
import re
import tomllib

import yaml

from cluster.controller import health
from cluster.controller.metrics import ControllerMetrics
from sidecar.health import KINDS
from tests.e2e.test_health import MONITORING, ROOT, promtool

CHART = ROOT / "manifests/chart"


def test_a_policy_can_name_every_documented_condition():
    schema = (CHART / "crds/snapshotpolicy.yaml").read_text()
    allowed = set(re.findall(r"\w+", re.search(r"enum: \[(\s+node_lost.*?)\]", schema, re.S)[1]))
    for page, section in (("monitoring", "## Conditions"), ("controller", "## Health")):
        text = (ROOT / f"docs/{page}.md").read_text().partition(section)[2].partition("\n## ")[0]
        cells = " ".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE))
        assert set(re.findall(r"\w+", cells)) <= allowed
    assert {*health.VOLUME_FAULTS} == {*KINDS} < allowed


def test_the_chart_has_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_the_alerts_fire_on_the_metrics_as_they_are_served(tmp_path):
    def case(acting, counts, *firing):
        (metrics := ControllerMetrics()).leading.set(acting)
        metrics.show({("held", "over"): 1})
        metrics.show(counts)
        served = re.findall(r"^(ridealong\S+) (\S+)", metrics.reply(b"")[2].decode(), re.MULTILINE)
        alerts = [{"labels": f'{{alertname="Ridealong{name}"}}', "value": 1} for name in firing]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": f"{n}+0x20"} for name, n in served],
            "promql_expr_test": [{"expr": query, "eval_time": "15m", "exp_samples": alerts}],
        }

    tests = [
        case(1, {("pods", "protected"): 5}),
        case(0, {}, "ControllerDown"),
        case(1, {("notified", "behind"): 1}, "FaultPersists"),
        case(1, {("held", "mass_failure"): 11}, "RescheduleHeld"),
        case(1, {("standbys", "missing"): 1, ("standbys", "ready"): 2}, "StandbyMissing"),
    ]
    rules = [str(MONITORING / "controller-alerts.yaml")]
    (tmp_path / "tests").write_text(json.dumps({"rule_files": rules, "tests": tests}))
    promtool("test", "rules", tmp_path / "tests")
