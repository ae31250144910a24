"""docs/second-copy.md, followed with real processes between real stores."""

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import closing
from datetime import UTC, datetime

import pytest
import yaml

from backends.errors import AccessDenied, BadSettings, MissingBucket
from snapshots.errors import Damaged, NameTaken, NoHistory
from tests.e2e.conftest import on
from tests.e2e.test_health import MONITORING, ROOT, metrics, promtool
from tests.e2e.test_pod_needs import DOCS
from tests.support import trees
from tests.support.pods import NAME, Site
from tests.support.waiting import until

PAGE = (DOCS / "second-copy.md").read_text()


def elsewhere(request, server, scheme):
    """Another site, with the same password."""
    (folder := request.getfixturevalue("tmp_path") / server).mkdir()
    other = Site(folder, request.getfixturevalue(server), scheme)
    other.program = request.getfixturevalue("site").program
    return closing(other)


@pytest.fixture
def copy(request):
    with elsewhere(request, "moto", "s3") as other:
        yield other


def reading_only(site):
    reads = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"]}
    resources = {"Resource": [f"arn:aws:s3:::{site.bucket}", f"arn:aws:s3:::{site.bucket}/*"]}
    policy = {"Version": "2012-10-17", "Statement": [reads | resources]}
    return site.server.limited_keys(json.dumps(policy))


def mirrorer(site, to, label="mirror"):
    pod = site.pod(label, name=None)
    pod.env |= {f"TO_{name}": value for name, value in to.env.items()}
    return pod, ("mirror", "--to-store", to.settings["store"])


def follow(section, pod, between=lambda: None, **variables):
    """Run that section's commands in a shell. `between` stands for the line that is a comment."""
    text = PAGE.partition(f"## {section}\n")[2].partition("\n## ")[0]
    script = "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    program = f'set -e; ridealong() {{ {shlex.join(pod._site.program)} "$@"; }}\n'
    said = ""
    for number, part in enumerate(re.split(r"(?m)^# .*$", script)):
        if number:
            between()
        env = pod.environment() | variables
        done = subprocess.run(["sh", "-c", program + part], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        said += done.stdout
    return said


def now():
    return datetime.now(UTC).isoformat()


@on("minio")
def test_the_past_survives_a_source_that_is_rolled_back_destroyed_junked_and_emptied(site, copy):
    pod = site.seed({"file": "first"})
    early = site.read(site.head_key)
    pod.write({"file": "good"}).cycle()
    good = pod.snapshots()[0]
    mirror, command = mirrorer(site, copy)
    mirror.env |= reading_only(site)
    assert mirror.json(*command)["names"][0]["result"] == "updated"
    before, history, reader = now(), site.head()["history"], copy.pod("reader")

    site.put(site.head_key, early)
    mirror.start(*command).popen.wait()
    pod.run("destroy", "--yes")
    assert mirror.run(*command).said("has been destroyed")
    site.pod("restarted").write({"file": "empty start"}).cycle()
    assert mirror.run(*command).said("has begun a new history")
    for key in site.objects():
        site.put(key, os.urandom(200))
    mirror.start(*command).fails(Damaged, "1 of 1 names")
    for key in site.objects():
        site.delete(key)
    mirror.start(*command).fails(Damaged, "has vanished")

    assert reader.run("cat", "file").stdout == "empty start"
    assert good["id"] in reader.run("snapshots").stdout
    assert trees.texts(reader.export("--at", good["id"][:8])) == {"file": "good"}
    assert reader.run("cat", "file", "--at", before).stdout == "good"
    copy.restic(history, "check", "--read-data")
    assert copy.restic(history, "dump", good["restic_id"], f"{pod.data}/file") == "good"

    new = f"s3://{site.bucket}/new"
    admin = mirrorer(copy, site, "admin")[0]
    said = follow(
        "Surviving stolen keys", admin, COPY=copy.settings["store"], NEW=new, BEFORE=before
    )
    assert good["id"] in said
    (revived := site.pod("revived", store=new, on_empty="fail")).cycle()
    assert revived.texts() == {"file": "good"}
    revived.run("verify")


@on("minio")
def test_a_region_is_lost_while_the_owner_commits_and_prunes_and_mirrors_are_killed(site, copy):
    settings = {"window": "1s", "checkpoint_interval": "1s", "keep": "recent=0,hourly=0,daily=0"}
    pod = site.pod("pod", **settings)
    writing = "i=0; while i=$((i+1)); do seq $i $((i+30000)) > $0/t; mv $0/t $0/n; sleep 0.1; done"
    running = pod.start("run", "sh", "-c", writing, pod.data).until_ready()
    mirror, command = mirrorer(site, copy)
    for _ in range(2):
        pruning, sent = pod.start("gc"), len(copy.objects())
        killed = mirror.start(*command)
        until(lambda killed=killed, sent=sent: len(copy.objects()) > sent or killed.popen.poll())
        killed.kill()
        mirror.run(*command)
        pruning.wait()
    running.kill()

    assert "mirror's copy" in follow(
        "Losing a region", copy.pod("admin"), COPY=copy.settings["store"]
    )
    (successor := copy.pod("successor", on_empty="fail")).run("verify", "--trial-restore")
    copy.restic(copy.head()["history"], "check")
    assert successor.cycle().said("may be gone")
    lines = successor.texts()["n"].split()
    assert int(lines[-1]) - int(lines[0]) == 30000
    mirror.start(*command).fails(NameTaken, "a pod has started from this copy")


@on("minio")
@pytest.mark.parametrize(("server", "scheme"), [("azurite", "az"), ("gcs", "gs")])
def test_a_move_to_another_provider_loses_nothing(site, request, server, scheme):
    pod = site.pod("pod").write({"file": "early"})
    sidecar, first = pod.up(), pod.snapshots()[0]["id"]
    site.pod("neighbour", name="other/app", password="its own").write({"file": "theirs"}).cycle()

    def stop():
        pod.write({"file": "last"})
        sidecar.terminate().wait()

    with elsewhere(request, server, scheme) as new:
        admin = mirrorer(site, new)[0]
        said = follow("Moving to another provider", admin, stop, NEW=new.settings["store"])
        assert said.count("released") == 2

        (moved := new.pod("moved", window="5s")).run("restore", report_file=moved.home / "report")
        assert moved.texts() == {"file": "last"}
        assert json.loads((moved.home / "report").read_text())["lost_after"] is None
        assert moved.run("cat", "file", "--at", first).stdout == "early"
        assert moved.run("cat", "file", name="other/app", password="its own").stdout == "theirs"


@on("minio")
@pytest.mark.parametrize("locked", [False, True])
def test_a_destroyed_name_comes_back_from_a_buckets_old_versions(site, locked):
    client, site.bucket = site.server.client, f"{site.bucket}-v"
    client.create_bucket(Bucket=site.bucket, ObjectLockEnabledForBucket=locked)
    client.put_bucket_versioning(Bucket=site.bucket, VersioningConfiguration={"Status": "Enabled"})
    if locked:
        rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 7}}
        lock = {"ObjectLockEnabled": "Enabled", "Rule": rule}
        client.put_object_lock_configuration(Bucket=site.bucket, ObjectLockConfiguration=lock)
    site.settings["store"] = f"s3://{site.bucket}/pre"
    pod, before = site.seed({"file": "good"}), now()
    pod.run("destroy", "--yes")

    remote = {
        "TYPE": "s3",
        "PROVIDER": "Minio",
        "ENV_AUTH": "true",
        "ENDPOINT": site.server.endpoint,
    }
    rclone = {f"RCLONE_CONFIG_S3_{name}": value for name, value in remote.items()}
    place = {"BUCKET": site.bucket, "PREFIX": "pre", "NEW_PREFIX": "back", "NAME": NAME}
    follow("A versioned or locked bucket", pod, BEFORE=before, RCLONE_CONFIG="", **rclone, **place)

    (revived := site.pod("revived", store=f"s3://{site.bucket}/back", on_empty="fail")).cycle()
    assert revived.texts() == {"file": "good"}


@on("minio")
def test_the_charts_command_runs_on_its_schedule_and_the_alerts_read_its_metrics(
    site, copy, tmp_path
):
    values = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1].replace("@hourly", "* * * * *")
    helm = ["helm", "template", ROOT / "manifests/chart", "--set=image=any", "--values=-"]
    made = subprocess.run(
        [*helm, "--show-only=templates/mirrors.yaml"], input=values, capture_output=True, text=True
    )
    [container] = yaml.safe_load(made.stdout)["spec"]["template"]["spec"]["containers"]
    trees.write(secret := tmp_path / "to-secret", {k: f"{v}\n" for k, v in copy.env.items()})
    here = {"$(TO_STORE)": copy.settings["store"], "/ridealong/to-secret": str(secret)}
    here[":9479"] = "127.0.0.1:0"
    words = [
        re.sub("|".join(map(re.escape, here)), lambda m: here[m[0]], w) for w in container["args"]
    ]
    site.seed({"file": "x"})

    running = site.pod("mirror").start(*container["command"][1:], *words)
    until(lambda: running.said("Mirrored 1 names"))
    assert 0 < metrics(running)[f"ridealong_mirror_copy_age_seconds {NAME}"] < 100
    served = running.get("/metrics")[1].decode()
    running.terminate().wait()

    promtool("check", "metrics", input=served)
    rules = (MONITORING / "mirror-alerts.yaml").read_text()
    assert set(re.findall(r"ridealong_\w+", rules + PAGE)) <= set(
        re.findall(r"ridealong_\w+", served)
    )
    healthy = {"copy_age_seconds": "900+0x400", "last_success_timestamp_seconds": "0+60x400"}
    healthy["setback_timestamp_seconds"] = "0+0x400"
    second = 'last_success_timestamp_seconds{copy="second"}'
    cases = [
        ("", healthy),
        ("CopyOld", healthy | {"copy_age_seconds": "0+60x400"}),
        ("MirrorFailing", healthy | {"last_success_timestamp_seconds": "0+0x400"}),
        ("MirrorDown", {}),
        ("MirrorDown", healthy | {second: "0+60x200"}),
        ("SourceSetBack", healthy | {"setback_timestamp_seconds": "6000+0x400"}),
    ]
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": f"ridealong_mirror_{k}", "values": v} for k, v in case.items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "4h",
                    "exp_samples": [{"labels": f'{{alertname="Ridealong{name}"}}', "value": 1}]
                    * bool(name),
                }
            ],
        }
        for name, case in cases
    ]
    shutil.copy(MONITORING / "mirror-alerts.yaml", tmp_path)
    (tmp_path / "tests").write_text(
        json.dumps({"rule_files": ["mirror-alerts.yaml"], "tests": tests})
    )
    promtool("test", "rules", tmp_path / "tests")


@on("file")
def test_a_keep_for_that_may_mean_days_or_months_deletes_no_state(site):
    pod = site.seed({"file": "x"})
    (folder := site.folder / "copy").mkdir()
    command = ("mirror", "--to-store", f"file://{folder}", "--keep-for")
    for typed in ("30", "3m", "30 days"):
        pod.start(*command, typed).fails(BadSettings, "--keep-for", "30d")
    assert not list(folder.iterdir())
    assert pod.run(*command, " 30d\r\n").said("since RIDEALONG_NAME is set")
    as_of = pod.start(*command, "30d", "--as-of", "1h ago")
    as_of.fails(NoHistory, "--as-of reads a mirror's copy")


@on("minio")
def test_an_error_of_the_copys_store_names_the_copys_settings(site):
    mirror, (*command, store) = mirrorer(site, site)
    mirror.start(*command, "").fails(BadSettings, "--to-store is empty")
    mirror.start(*command, "copy/prod").fails(BadSettings, "--to-store 'copy/prod' has no scheme")
    mirror.start(*command, "s3://no-such-bucket").fails(MissingBucket, "correct --to-store")
    mirror.env["TO_AWS_SECRET_ACCESS_KEY"] = "wrong"
    denied = mirror.start(*command, f"{store}-copy")
    denied.fails(AccessDenied, "For the copy", "correct TO_AWS_SECRET_ACCESS_KEY")
