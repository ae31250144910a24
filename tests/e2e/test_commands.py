"""The command line as a newcomer meets it."""

import os
import pty
import random
import subprocess
from contextlib import suppress

from backends.errors import BadSettings
from ridealong.cli import app
from snapshots.errors import NoHistory, NoSidecar, NoSuchSnapshot
from tests.e2e.conftest import on
from tests.support import trees
from tests.support.pods import PASSWORD, RIDEALONG

COMMANDS = [command.name for command in app.registered_commands if not command.hidden]


def ridealong(*arguments):
    return subprocess.run([*RIDEALONG, *arguments], capture_output=True, text=True, timeout=170)


@on("file")
def test_every_command_has_help(site):
    overview, pod = ridealong("--help").stdout, site.pod("pod")
    for command in COMMANDS:
        assert command in overview
        shown = pod.run(command, "--help", **dict.fromkeys(pod.settings)).stdout
        assert "Usage:" in shown
        assert "--password " not in shown


def test_a_mistyped_command_line_gets_one_line():
    for arguments in (["restor"], ["restore", "--windw", "1"], ["export"], ["restore"]):
        done = ridealong(*arguments)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_the_demo_needs_no_settings():
    done = ridealong("demo")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("ok: ") == 7


def test_settings_work_as_people_type_them_beside_a_services_variables(site):
    old, new = site.pod("old"), site.pod("new")
    (old.home / "password").write_text(f"{PASSWORD}\n")
    old.env |= {"RIDEALONG_SERVICE_HOST": "10.0.0.1", "RIDEALONG_PORT": "tcp://10.0.0.1:9477"}
    old.settings |= {"password": None, "store": f"{site.settings['store']}/", "lease_ttl": "1m30s"}
    old.write({"file": "x"})
    flags = ["--password-file", old.home / "password", "--volumes", f" {old.data}/ ", "--window=30"]
    old.run("run", *flags, "--", "true")
    assert (site.head()["lease"]["ttl_s"], site.head()["window_s"]) == (90, 30)

    new.start("restore", widnow="5s").fails(BadSettings, "RIDEALONG_WIDNOW", "RIDEALONG_WINDOW")
    new.run("restore")
    assert new.texts() == {"file": "x"}


@on("minio")
def test_status_follows_a_name_through_its_life(site):
    pod, far = site.pod("pod"), site.pod("far", volumes=None, state_dir=None, password=None)
    assert far.json("status")["state"] == "no_history"
    sidecar = pod.up()
    pod.write({"file": "x"})
    sidecar.until_state("pending")

    near, remote = pod.json("status"), far.json("status")
    assert (near["source"], near["owner"], near["at_risk_s"] > 0) == ("sidecar", "pod", True)
    assert (remote["state"], remote["owner"], remote["at_risk_s"]) == ("owned", "pod", None)
    assert "pending" in pod.run("status").stdout
    assert sidecar.get("/flush")[0] == 404

    sidecar.terminate().wait()
    assert far.json("status")["state"] == "released"
    pod.start("flush").fails(NoSidecar)


@on("minio")
def test_snapshots_and_export_leave_the_owner_alone(site):
    site.settings["engine"] = "restic"  # so that each commit has a restic id
    pod = site.pod("pod")
    assert pod.snapshots() == []
    pod.start("export", pod.home / "none").fails(NoHistory)
    pod.write({"file": "1"}).up()
    pod.write({"file": "2"}).run("flush")
    head = site.head()

    second, first = pod.snapshots()
    assert first["time"] < second["time"]
    assert (second["kind"], second["consistency"]) == ("checkpoint", "consistent")
    assert second["id"] in pod.run("snapshots").stdout
    for at in (first["id"], first["restic_id"][:8], first["time"]):
        assert trees.texts(pod.export("--at", at)) == {"file": "1"}
    pod.start("export", pod.home / "x", "--at", "2001-01-01").fails(NoSuchSnapshot)
    pod.start("export", pod.data).fails(BadSettings, "not an empty folder")
    assert site.head() == head


@on("minio")
def test_nested_names_stay_apart_and_the_bucket_shows_no_file(site):
    names = ["a/history-0", "a/b", "a", "ab"]
    for number, name in enumerate(names):
        pod = site.pod(f"pod-{number}", name=name).write({"secret-name": f"secret-text {name}"})
        pod.run("restore")
        assert trees.texts(pod.export()) == pod.texts()
    assert not any(b"secret-" in site.read(key) for key in site.objects())


@on("file")
def test_a_terminal_gets_a_progress_bar(site):
    site.seed({"big": random.Random(5).randbytes(1 << 20)})
    ours, theirs = pty.openpty()
    env = site.pod("pod").environment() | {"TERM": "xterm"}
    with subprocess.Popen([*RIDEALONG, "restore"], env=env, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while block := os.read(ours, 4096):
                shown += block
    assert process.returncode == 0
    assert "━" in shown.decode()
    assert "of 1 files" in shown.decode()


@on("file")
def test_an_address_in_use_is_named(site):
    first, second = site.pod("first"), site.pod("second", name="other")
    address = next(line["listen"] for line in first.up().log if "listen" in line)
    second.run("restore")
    second.start("sidecar", listen=address).fails(BadSettings, "RIDEALONG_LISTEN")
