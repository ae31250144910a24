"""`verify --trial-restore` as a drill: its report, its command, its record and its alerts."""

import json
import os
import re
import shutil
import signal
import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import yaml

from backends.errors import BadSettings
from cluster.claims.report import NodeReport, PoolReport, VolumeReport
from csi.node.metrics import NodeMetrics
from sidecar.status import Status
from snapshots.errors import CheckFailed, Damaged, NoSuchSnapshot, WrongPassword
from tests.e2e.conftest import on
from tests.e2e.test_health import MONITORING, ROOT, metrics, promtool
from tests.support.pods import NAME, PASSWORD
from tests.support.waiting import until

DRILL = ("verify", "--trial-restore", "--json")


def cron_job():
    text = (ROOT / "docs/drills.md").read_text()
    return yaml.safe_load(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])


def driller(site, **settings):
    """With only the store's settings, and a TMPDIR of its own in `data`."""
    pod = site.pod("drill", **settings)
    pod.settings |= {"volumes": None, "state_dir": None}
    pod.env["TMPDIR"] = str(pod.data)
    return pod


def report_of(process):
    """The JSON, once the log's one line has been found to say the same."""
    report = json.loads(process.stdout)["drill"]
    (line,) = (line for line in process.log if "outcome" in line)
    same = ("outcome", "bytes", "restore_s", "duration_s")
    assert [line[key] for key in same] == [report[key] for key in same]
    if commit := report["commit"]:
        times = map(datetime.fromisoformat, (line["commit_time"], commit["time"]))
        assert (line["commit"], len(set(times))) == (commit["id"], 1)
    assert report["exit_code"] == process.popen.returncode
    return report


def firing(folder, served, after):
    """Fails unless each text of metrics makes just the alerts fire that are paired with it."""

    def case(text, *names):
        found = re.findall(r"^(ridealong_last_drill\S+) (\S+)", text, re.MULTILINE)
        # promtool's clock starts at 0.
        series = [(name, 0 if "timestamp" in name else value) for name, value in found]
        alerts = [{"labels": f'{{alertname="RidealongDrill{n}"}}', "value": 1} for n in names]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "5m",
            "input_series": [{"series": name, "values": f"{n}+0x2600"} for name, n in series],
            "promql_expr_test": [{"expr": query, "eval_time": after, "exp_samples": alerts}],
        }

    rules = {"rule_files": [str(MONITORING / "drill-alerts.yaml")], "evaluation_interval": "30m"}
    (folder / "tests").write_text(json.dumps(rules | {"tests": [case(*each) for each in served]}))
    promtool("test", "rules", folder / "tests")


@on("minio")
def test_the_docs_cron_job_passes_and_then_fails_beside_a_live_owner(site):
    (container,) = cron_job()["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    job = [*container["command"][1:], *container["args"]]
    pod, drills = site.pod("pod", name="team/notes-0", lease_ttl="2s"), driller(site, name=None)
    with closing(sqlite3.connect(database := pod.data / "app.db")) as db, db:
        db.execute("create table notes (text unique)")
        db.executemany("insert into notes values (?)", [(f"note {n}",) for n in range(500)])
    sidecar = pod.up()
    good, epoch = pod.json("flush")["commit"], sidecar.status()["epoch"]

    passed = report_of(done := drills.run(*job))
    assert json.loads(done.stdout).keys() == {"commits", "read_share", "trial_restore", "drill"}
    assert (passed["outcome"], passed["commit"]["id"]) == ("passed", good["id"])
    assert (passed["bytes"], passed["recorded"]) == (database.stat().st_size, True)
    assert passed["command"]["output"] == "ok\n"
    until(lambda: metrics(sidecar).get("ridealong_last_drill_success") == 1, "the metric")
    healthy = sidecar.get("/metrics")[1].decode()

    database.write_bytes(database.read_bytes().replace(b"note 77", b"note 00", 1))
    bad = pod.json("flush")["commit"]
    failed = report_of(drills.start(*job).fails(CheckFailed, bad["id"], "exited with 1"))
    assert (failed["outcome"], failed["commit"]["id"]) == ("command_failed", bad["id"])
    until(lambda: metrics(sidecar)["ridealong_last_drill_success"] == 0, "the metric")
    now, began = metrics(sidecar), datetime.fromisoformat(passed["started"]).timestamp()
    assert now["ridealong_last_drill_success_timestamp_seconds"] == began
    assert now["ridealong_last_drill_restore_seconds"] == passed["restore_s"] > 0
    assert now["ridealong_last_verify_success"] == 1
    assert re.search(r"Last drill .* exit code 42\nDrill passed .*", pod.run("status").stdout)

    # A claim's plugin serves the status of the same Protector.
    status = msgspec.convert(sidecar.status(), Status)
    report = NodeReport("n", PoolReport(1, 0, 0, 0, False), [VolumeReport("v", "t/c", status)], {})
    plugin = NodeMetrics(SimpleNamespace(report=lambda: report, find=lambda _: None)).text()
    failing = [(text.decode(), "Failed") for text in (sidecar.get("/metrics")[1], plugin)]
    firing(site.folder, [(healthy,), *failing], "7d")
    firing(site.folder, [(healthy, "Overdue")], "8d2h")

    assert report_of(drills.run(*job, "--at", good["time"]))["commit"]["id"] == good["id"]
    pod.write({"more": "x"}).run("flush")
    assert (sidecar.status()["epoch"], sidecar.status()["conditions"]) == (epoch, [])
    assert not list(drills.data.iterdir())


@on("minio")
def test_the_command_gets_the_files_but_no_secret_and_cannot_break_the_output(site):
    pod = site.pod("pod")
    pod.settings["volumes"] = f"db={pod.data}/db,files={pod.data}/files"
    pod.write({"db/a": "1", "files/b": "2"}).cycle()
    drills = driller(site)
    drills.env |= {"key.json": "a key", "DRILL_MINE": "mine"}
    script = (
        'seq 2000; printf "\\377\\033[2J{\\n" >&2; mkdir db/shut; touch db/shut/x ~/x; '
        'chmod 0 db/shut; cat db/a files/b; echo; test "$PWD" = "$DRILL_FOLDER" && env'
    )
    done = drills.run(*DRILL, "--run", script)

    output = report_of(done)["command"]["output"]
    assert "\n12\n" in output
    given = set(re.findall(r"^(\S+?)=", output, re.MULTILINE))
    assert {"DRILL_MINE", "DRILL_COMMIT", "PATH"} <= given
    assert not [name for name in given if name.startswith(("AWS_", "RIDEALONG_", "key"))]
    assert PASSWORD not in output
    assert len(done.log) < 1010
    assert not list(drills.data.iterdir())


def with_a_daemon(file):
    return f"setsid sh -c 'echo $$ > {file}.new; mv {file}.new {file}; exec sleep 999' & sleep 999"


def is_gone(file):
    return not Path("/proc", file.read_text().strip()).exists()


@on("file")
def test_a_timeout_or_a_signal_ends_all_that_the_command_started(site):
    pod, drills = site.seed({"select.py": "raise SystemExit(0)"}), driller(site)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
        running = drills.start(*DRILL, "--run", with_a_daemon(pid := site.folder / number.name))
        until(pid.exists, "the command")
        running.signal(number)
        if number == signal.SIGKILL:
            until(lambda pid=pid: is_gone(pid), "the daemon to go")
            shutil.rmtree(*drills.data.iterdir())
        else:
            report = report_of(running.wait(128 + number))
            assert (report["outcome"], report["recorded"]) == ("interrupted", False)
            assert is_gone(pid)
            assert not list(drills.data.iterdir())
    assert pod.json("status")["last_drill"] is None

    slow = drills.start(*DRILL, "--run", "sleep 999", "--run-timeout", "0.1")
    report = report_of(slow.fails(CheckFailed, "--run-timeout"))
    assert (report["outcome"], report["command"]["exit_code"]) == ("timed_out", None)
    status = pod.json("status")
    assert (status["last_drill"]["exit_code"], status["last_passed_drill"]) == (42, None)


@on("minio")
def test_each_failure_is_reported_and_recorded(site):
    pod, drills = site.seed({"file": os.urandom(200_000)}), driller(site)
    for flags in (["--run", " "], ["--run-timeout=1m"], ["--run=true", "--run-timeout=soon"]):
        assert drills.start(*DRILL, *flags).fails(BadSettings, "--run").stdout == ""
    drills.start("verify", "--run=true").fails(BadSettings, "--trial-restore")
    drills.start(*DRILL, "--metrics-file=/nonexistent/x").fails(BadSettings, "--metrics-file")
    drills.start(*DRILL, "--at=teatime").fails(BadSettings, "teatime")
    assert "drill" not in site.head()["upkeep"]

    for error, process in (
        (WrongPassword, lambda: drills.start(*DRILL, password="wrong")),
        (NoSuchSnapshot, lambda: drills.start(*DRILL, "--at", "9d ago")),
    ):
        report = report_of(process().fails(error))
        assert (report["outcome"], report["commit"]) == ("failed", None)
        assert site.head()["upkeep"]["drill"]["exit_code"] == error.exit_code

    pack = max(site.objects("/data/"), key=lambda key: len(site.read(key)))
    data = bytearray(site.read(pack))
    data[1000] ^= 1
    site.put(pack, bytes(data))
    report = report_of(drills.start(*DRILL, "--read-data=0", "--run=true").fails(Damaged))
    assert (report["outcome"], report["bytes"], report["command"]) == ("damaged", 200_000, None)
    assert report["commit"] == pod.json("status")["commit"]
    upkeep = site.head()["upkeep"]
    assert (upkeep["drill"]["exit_code"], upkeep["verify"]["exit_code"]) == (17, 17)
    assert upkeep["mend"]
    assert not list(drills.data.iterdir())


@on("minio")
@pytest.mark.parametrize("cause", ["read-only keys", "an earlier owner"])
def test_a_drill_that_cannot_be_recorded_passes_and_says_so(site, cause):
    site.seed({"file": "x"})
    drills, head = driller(site), site.head()
    if cause == "read-only keys":  # nobody's, which the bucket lets read
        read = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
        read["Resource"] = [f"arn:aws:s3:::{site.bucket}{end}" for end in ("", "/*")]
        policy = json.dumps({"Version": "2012-10-17", "Statement": [read]})
        site.server.client.put_bucket_policy(Bucket=site.bucket, Policy=policy)
        site.patch("import botocore.signers as s; s.RequestSigner.sign = lambda *_, **__: None")
    else:
        del head["upkeep"]["keeps_drills"]
        head["lease"]["released"] = False
        site.put(site.head_key, json.dumps(head).encode())

    report = report_of(done := drills.run(*DRILL))
    assert (report["outcome"], report["recorded"]) == ("passed", False)
    assert done.said("The drill is not recorded")
    assert ("denied" if cause == "read-only keys" else "earlier") in report["why_not_recorded"]


@on("file")
def test_a_drill_only_reads_a_mirrors_copy_and_keeps_its_metrics_in_a_file(site):
    pod = site.seed({"file": "old"})
    old = report_of(pod.run(*DRILL))["commit"]["id"]
    (copy := site.folder / "copy").mkdir()
    pod.run("mirror", "--to-store", f"file://{copy}")
    pod.run("destroy", "--yes")
    site.pod("anew").write({"file": "new"}).cycle()
    pod.run(*DRILL)
    pod.run("mirror", "--to-store", f"file://{copy}")
    drills, file = driller(site, store=f"file://{copy}"), site.folder / "drill.prom"
    before = (copy / NAME / "head.json").read_bytes()
    drill = (*DRILL, "--run", "grep old file", "--metrics-file", file)

    passed = report_of(drills.run(*drill, "--at", old))
    healthy = file.read_text()
    failed = report_of(drills.start(*drill).fails(CheckFailed))

    assert (passed["outcome"], passed["commit"]["id"]) == ("passed", old)
    assert all("mirror's copy" in each["why_not_recorded"] for each in (passed, failed))
    assert (copy / NAME / "head.json").read_bytes() == before
    assert drills.json("status")["last_drill"] is None
    (kept,) = re.findall(r"^ridealong_last_drill_success_timestamp.*", healthy, re.MULTILINE)
    assert kept in file.read_text()
    promtool("check", "metrics", input=file.read_text())
    firing(site.folder, [(healthy,), (file.read_text(), "Failed")], "1h")


@on("file")
def test_a_drill_that_is_set_up_wrongly_does_not_blame_the_commit(site):
    site.seed({"file": "x"})
    drills = driller(site)
    drills.run(*DRILL, "--run", "test -s file &&\r\ntest -s file\r")
    drills.start(*DRILL, "--run", "no-such-program").fails(CheckFailed, "programs are installed")
    drills.env["TMPDIR"] = str(site.folder / "not-mounted")
    drills.start(*DRILL).fails(BadSettings, "TMPDIR", "not-mounted")
