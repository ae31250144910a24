"""Conditions, metrics, alerts and the doctor."""

import errno
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from backends.errors import UnfitStore
from sidecar import health
from snapshots.errors import WrongPassword
from tests.e2e.conftest import on
from tests.support.pods import as_user, in_own_mounts
from tests.support.waiting import until
from volumes.errors import unreadable
from volumes.host.version import version
from volumes.volume import Volume

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "manifests" / "monitoring"


def metrics(sidecar):
    families = text_string_to_metric_families(sidecar.get("/metrics")[1].decode())
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


FAULTS = {
    "volume_low_space": ("head -c 3990k /dev/zero > $V/big", "rm $V/big"),
    "volume_low_inodes": ("touch $(seq -f $V/%g.x 97)", "rm $V/*.x"),
    "volume_read_only": ("mount -o remount,bind,ro $V", "mount -o remount,bind,rw $V"),
    "volume_replaced": ("mount -t tmpfs other $V", "umount $V"),
    "volume_missing": ("mount -t tmpfs other $V/..", "umount $(dirname $V)"),
}


@on("file")
def test_each_fault_of_a_volume_is_a_condition_until_it_passes(site):
    pod = site.pod("pod")
    volume = pod.data / "inner"
    volume.mkdir()
    pod.wrapper = in_own_mounts(f"mount -t tmpfs -o size=4m,nr_inodes=100 small {volume}")
    orders = pod.home / "orders"
    os.mkfifo(orders)
    # Opened for writing too, so that the loop never meets the pipe's end.
    app = f'V={volume}; touch $V/file; while read -r line; do eval "$line"; done <> {orders}'
    running = pod.start("run", "sh", "-c", app, volumes=volume).until_ready()

    def kinds():
        return {condition["type"] for condition in running.status()["conditions"]}

    for kind, (cause, cure) in FAULTS.items():
        orders.write_text(f"{cause}\n")
        condition = running.until_condition(kind)
        assert str(volume) in condition["message"]
        assert f"{kind} since" in pod.run("status", volumes=volume).stdout
        assert running.until_condition(kind)["since"] == condition["since"]
        assert metrics(running)[f"ridealong_condition_since_seconds {kind}"] > 0
        orders.write_text(f"{cure}\n")
        until(lambda kind=kind: kind not in kinds(), f"{kind} to pass")


def test_a_disk_error_is_named_as_one():
    class Failing(Volume):
        def identity(self):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    assert list(health.judge(health.read(Failing("data", "/")), "", 0, set())) == [
        "volume_io_error"
    ]
    assert "disk fails" in str(unreadable("/file", "input/output error"))


@on("minio")
def test_the_age_of_unsaved_writes_is_zero_at_rest_and_grows_in_an_outage(site, faulty):
    pod = site.seed({"file": "x"})
    pod.run("gc")
    pod.run("verify", "--trial-restore")
    proxy = faulty(pod)
    pod.settings |= {"window": "2s", "on_breach": "unready", "store_timeout": "1s"}
    sidecar = pod.up()
    sidecar.until_state("saved")
    at_rest = metrics(sidecar)
    assert at_rest["ridealong_unsaved_age_seconds"] == 0
    assert at_rest["ridealong_last_verify_success"] == 1
    assert at_rest[f"ridealong_build_info sidecar {version()}"] == 1
    assert sidecar.status()["version"] == version()

    proxy.down()
    assert sidecar.get("/readyz")[0] == 200
    pod.write({"file": os.urandom(100_000)})
    until(lambda: metrics(sidecar)["ridealong_unsaved_age_seconds"] > 2, "a breach")
    assert (sidecar.get("/readyz")[0], sidecar.get("/healthz")[0]) == (503, 200)
    in_trouble = sidecar.get("/metrics")[1].decode()
    proxy.up()
    sidecar.until_state("saved")

    after = metrics(sidecar)
    assert (sidecar.get("/readyz")[0], after["ridealong_unsaved_age_seconds"]) == (200, 0)
    assert after["ridealong_commits_total consistent"] == 1
    assert after["ridealong_store_bytes_total up"] > 100_000
    assert sum(count for name, count in after.items() if "store_failures_total" in name) > 0
    promtool("check", "metrics", input=in_trouble)
    served = set(re.findall(r"^ridealong_\w+", in_trouble, re.MULTILINE))
    for file in (
        MONITORING / "alerts.yaml",
        MONITORING / "drill-alerts.yaml",
        MONITORING / "dashboard.json",
        ROOT / "docs/monitoring.md",
    ):
        assert set(re.findall(r"ridealong_\w+", file.read_text())) - served <= HISTOGRAMS, file


HISTOGRAMS = {"ridealong_save_duration_seconds", "ridealong_pause_duration_seconds"}
HEALTHY = {
    "up": "1+0x400",
    "ridealong_unsaved_age_seconds": "0+0x400",
    "ridealong_window_seconds": "30+0x400",
    "ridealong_lease_age_seconds": "10+0x400",
    "ridealong_lease_ttl_seconds": "60+0x400",
    "ridealong_fenced": "0+0x400",
    "ridealong_last_gc_success": "1+0x400",
    "ridealong_last_verify_success": "1+0x400",
    "ridealong_last_gc_timestamp_seconds": "0+60x400",
    "ridealong_last_verify_timestamp_seconds": "0+60x400",
}
TROUBLES = [
    ({}, []),
    ({"ridealong_unsaved_age_seconds": "27+0x400"}, ["FallingBehind"]),
    ({"ridealong_unsaved_age_seconds": "0+60x400"}, ["FallingBehind", "DataAtRisk"]),
    ({"ridealong_lease_age_seconds": "0+60x400"}, ["LeaseNotRenewed"]),
    ({"ridealong_fenced": "1+0x400", "ridealong_lease_age_seconds": "0+60x400"}, ["Fenced"]),
    ({"ridealong_condition_since_seconds volume_read_only": "1+0x400"}, ["VolumeFailing"]),
    ({"ridealong_condition_since_seconds volume_low_inodes": "1+0x400"}, ["VolumeNearlyFull"]),
    ({"ridealong_condition_since_seconds slow_pause": "1+0x400"}, ["SidecarImpaired"]),
    ({"ridealong_condition_since_seconds fuzzy": "1+0x400"}, []),
    ({"ridealong_last_verify_success": "0+0x400"}, ["HistoryDamaged"]),
    ({"ridealong_last_gc_timestamp_seconds": "-99999+0x400"}, ["GcFailing"]),
    ({"ridealong_last_verify_timestamp_seconds": "-999999+0x400"}, ["NotVerified"]),
    ({"up": "1 0+0x400", "ridealong_window_seconds": "30 stale"}, ["SidecarDown"]),
]


def test_each_alert_fires_for_its_trouble_alone(tmp_path):
    def series(name, values):
        metric, _, kind = name.partition(" ")
        return {"series": f'{metric}{{job="j",instance="i",type="{kind}"}}', "values": values}

    tests = [
        {
            "interval": "1m",
            "input_series": [series(*pair) for pair in (HEALTHY | changed).items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "4h",
                    "exp_samples": [
                        {"labels": f'{{alertname="Ridealong{name}"}}', "value": 1}
                        for name in firing
                    ],
                }
            ],
        }
        for changed, firing in TROUBLES
    ]
    shutil.copy(MONITORING / "alerts.yaml", tmp_path)
    (tmp_path / "tests").write_text(json.dumps({"rule_files": ["alerts.yaml"], "tests": tests}))
    promtool("test", "rules", tmp_path / "tests")
    shipped = set(re.findall(r"alert: Ridealong(\w+)", (tmp_path / "alerts.yaml").read_text()))
    assert shipped == {name for _, firing in TROUBLES for name in firing}


def test_the_dashboards_queries_parse(tmp_path):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules")


def findings(pod, code=0, **settings):
    checks = json.loads(pod.start("doctor", "--json", **settings).wait(code).stdout)["checks"]
    return {c["check"]: (c["result"], c["message"]) for c in checks if c["result"] != "ok"}


@on("minio")
def test_the_doctor_finds_every_fault_at_once_and_disturbs_nothing(site):
    pod = site.seed({"folder/file": "x"}, engine="native")
    assert findings(pod) == {}
    pod.up()
    head = site.head()

    (pod.data / "folder/file").chmod(0)
    pod.wrapper, pod.env["PATH"] = [shutil.which("unshare"), *as_user(1000)[1:]], "/nonexistent"
    found = findings(pod, WrongPassword.exit_code, password="wrong")

    assert {check: result for check, (result, _) in found.items()} == {
        "password": "failed",
        "restic": "warning",
        "pausing": "warning",
        "volumes": "failed",
        "owners": "skipped",
        "inotify": "skipped",
    }
    assert "folder/file" in found["volumes"][1]
    assert (site.head()["epoch"], site.objects("probe-")) == (head["epoch"], [])


@on("bare_gcs")
def test_the_doctor_names_an_unfit_store_and_a_low_watch_limit(site):
    pod = site.pod("pod", engine="native").write({f"{n}/file": "x" for n in range(9)})
    pod.wrapper = in_own_mounts("echo 3 > /proc/sys/user/max_inotify_watches")  # this namespace's
    found = findings(pod, UnfitStore.exit_code)
    assert found.keys() == {"conditional writes", "inotify"}
    assert "max_user_watches" in found["inotify"][1]


@pytest.mark.parametrize("setting", ["keep", "gc_schedule", "verify_share", "on_breach", "seed_at"])
@on("file")
def test_a_bad_setting_stops_the_restore_before_the_lease(site, setting):
    failed = site.pod("pod").start("restore", **{setting: "nonsense"}).wait(2)
    assert setting.upper() in failed.stderr
    assert not list(site.bucket.rglob("head.json"))
