"""docs/bad-day.md, from a machine that has only a kubeconfig and cannot reach the store."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone

import pytest

from cluster.errors import ClusterDenied
from snapshots.errors import NoSidecar
from tests.cluster import chart, kube, volume_type, workloads
from tests.cluster.chart import HOME
from tests.cluster.harness.layout import ADDRESS, RIDEALONG_IMAGE, ROOT
from tests.cluster.kube import Pod, call, kubectl, until
from tests.cluster.volume_type import claim_spec, on_a_claim
from tests.support import trees

ZONE = timezone(timedelta(hours=5, minutes=30))
POSTGRES = (
    "[ -d $PGDATA ] || initdb -U postgres -A trust; chmod 700 $PGDATA;"
    "rm -f $PGDATA/postmaster.pid; exec postgres"
)
PG_PATH = "/usr/lib/postgresql/15/bin:/usr/local/bin:/usr/bin:/bin"


@pytest.fixture(scope="module", autouse=True)
def store():
    with volume_type.installed(**{"lease-ttl": "10s", "window": "1s"}) as settings:
        yield settings


@contextmanager
def store_out_of_reach():
    call("ip", "route", "add", "blackhole", ADDRESS["store"])
    try:
        yield
    finally:
        call("ip", "route", "del", "blackhole", ADDRESS["store"])


class Laptop:
    """An account with the role `edit` in the namespace, and in the driver's if it is `trusted`."""

    def __init__(self, space, folder, trusted):
        self.folder, self._space = folder, space
        space.kubectl("create", "serviceaccount", "operator")
        self.grant(space.name)
        if trusted:
            self.grant(HOME)
        config = kube.kubeconfig_for(space.name, "operator", folder)
        self.env = {"KUBECONFIG": str(config), "TZ": "LAPTOP-05:30"}
        kubectl("config", "set-context", "--current", f"--namespace={space.name}", env=self.env)

    def grant(self, namespace):
        account = f"--serviceaccount={self._space.name}:operator"
        flags = "--clusterrole=edit", account
        kubectl("-n", namespace, "create", "rolebinding", self._space.name, *flags)

    def run(self, *words, env=None, **options):
        with store_out_of_reach():
            return call("kubectl", "ridealong", *words, env=self.env | (env or {}), **options)

    def json(self, *words):
        return json.loads(self.run(*words, "--json").stdout)

    def shell(self, script):
        with store_out_of_reach():
            return call("sh", "-ec", f"cd {self.folder}; {script}", env=self.env)


def documented(heading):
    """The shell blocks under it."""
    section = (ROOT / "docs/bad-day.md").read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def postgresql(space, way):
    app = workloads.parsed(workloads.shipped("examples/postgresql.yaml"))[1]
    spec = app["spec"]["template"]["spec"]
    # The test image has PostgreSQL, but neither the official entry point nor its user.
    spec["securityContext"] |= {"runAsUser": 1000, "runAsGroup": 1000}
    variables = {"PATH": PG_PATH, "PGHOST": "127.0.0.1", "PGDATA": "/var/lib/postgresql/data/main"}
    spec["containers"][0]["env"] = [{"name": k, "value": v} for k, v in variables.items()]
    spec["containers"][0]["command"] = ["sh", "-ec", POSTGRES]
    spec["containers"][0]["volumeMounts"].append({"name": "run", "mountPath": "/run/postgresql"})
    spec["volumes"].append({"name": "run", "emptyDir": {}})
    if way == "sidecar":
        space.protect(app, "--window=1s", "--checkpoint-interval=5s")
    else:
        del spec["volumes"][0]
        app["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": claim_spec()}]
        space.apply(chart.plain(app))
    return space.ready("postgresql-0")


def sql(pod, statement):
    return pod.run(f'psql -U postgres -Atc "{statement}"', "postgresql").strip()


def relays(space):
    label = "-lapp.kubernetes.io/name=ridealong-relay"
    return [
        name
        for ns in (space.name, HOME)
        for name in kubectl("-n", ns, "get", "pods", label, "-oname").split()
    ]


@pytest.mark.parametrize("way", ["sidecar", "claim"])
def test_a_dropped_table_comes_back_alone_and_with_its_volume(space, tmp_path, way):
    pod, laptop = postgresql(space, way), Laptop(space, tmp_path, trusted=way == "claim")
    sql(
        pod, "create table orders as select generate_series(1, 1000) id; create table notes (n int)"
    )
    saved = laptop.json("flush", "--pod", pod.name)["commit"]
    saved_at = datetime.fromisoformat(saved["time"])
    dropped_at = (saved_at + timedelta(seconds=1)).replace(microsecond=0)
    until(lambda: datetime.now(ZONE) > dropped_at, "the next second")
    sql(pod, "drop table orders; insert into notes values (1)")
    pod.delete()  # whose last checkpoint replaces the commits before it
    pod = space.ready("postgresql-0", after=pod)

    def typed(script):
        for shown, seconds in (("14:03:27", 0), ("14:03:00", -27), ("14:04:00", 1)):
            moment = (dropped_at + timedelta(seconds=seconds)).astimezone(ZONE)
            script = script.replace(shown, f"{moment:%T}")
        return laptop.shell(script)

    found = typed(*documented("A table was dropped"))
    assert re.search(rf"{saved['id']} .*\+05:30", found.stdout)
    assert "before the time asked for" in found.stderr

    typed(*documented("One table back"))
    counts = "select (select count(*) from orders), count(*) from notes"
    assert sql(pod, counts) == "1000|1"

    back, unpin = documented("The whole volume back")
    assert "Rolled back to" in typed(back).stdout
    assert sql(pod, counts) == "1000|0"
    laptop.run("rollback", "--undo", "--restart", "--pod", pod.name)
    assert sql(pod, counts) == "1000|1"
    typed(unpin)


def app_on(space, way, **spec):
    """Returns the pod, and the flags that name its history."""
    if way == "sidecar":
        space.protect(workloads.stateful_set("app", **spec))
        return space.ready("app-0"), ("--pod", "pod/app-0")
    space.apply(on_a_claim("app", **spec))
    return space.ready("app-0"), ("--claim", "data-app-0")


@pytest.mark.parametrize("way", ["sidecar", "claim"])
def test_every_command_works_and_gets_a_pod_past_a_damaged_commit(space, tmp_path, store, way):
    space.enforce("restricted")
    (pod, it), laptop = app_on(space, way), Laptop(space, tmp_path, trusted=way == "claim")
    pod.run("cd /data; mkdir a; head -c 30M /dev/urandom > a/bulk; echo good > note; ln -s a link")
    digest = pod.run("sha256sum < /data/a/bulk")
    good = laptop.json("flush", *it)["commit"]["id"]
    status = laptop.json("status", *it)
    assert (status["state"], status["source"]) == ("saved", "sidecar")
    assert laptop.shell(f"kubectl ridealong cat a/bulk {' '.join(it)} | sha256sum").stdout == digest
    assert "commits checked" in laptop.run("verify", *it).stdout
    drill = laptop.json("verify", "--trial-restore", "--at", good, "--run", "cat note", *it)[
        "drill"
    ]
    assert (drill["commit"]["id"], drill["command"]["output"]) == (good, "good\n")
    assert (drill["outcome"], drill["recorded"]) == ("passed", True)
    laptop.run("gc", *it)
    laptop.run("clone", f"{space.name}/copy", *it)
    assert f"{space.name}/copy" in laptop.run("names", *it).stdout
    assert "Confirm with --yes" in laptop.run("destroy", *it, check=False).stderr
    if way == "sidecar":  # a class's password is every claim's
        laptop.run("rotate-password", "--keep-old", *it, env={"RIDEALONG_NEW_PASSWORD": "new one"})
        settings = space.settings | {
            "RIDEALONG_PASSWORD": "new one",
            "RIDEALONG_NAME": status["name"],
        }
        assert kube.ridealong("cat", "note", env=settings).stdout == "good\n"

    pod.run("echo bad > /data/note")
    bad = laptop.json("flush", *it)["commit"]["id"]
    bucket = (space.settings if way == "sidecar" else store)["RIDEALONG_STORE"].removeprefix(
        "s3://"
    )
    key = f"{status['name']}/history-{status['history']}/journal/{bad}"
    kubectl("cordon", pod.node)
    kube.kill_node(pod.node)  # so that no last checkpoint makes up for the damage
    kube.store().delete_object(Bucket=bucket, Key=key)
    assert laptop.run("cat", "note", "--at", good, *it).stdout == "good\n"
    pod.delete("--force", "--grace-period=0")

    def is_stuck():
        found = laptop.run("status", *it, check=False)
        events = space.kubectl("get", "events")
        return "only what the store knows" in found.stderr and "is refused" in found.stderr + events

    until(is_stuck, "a restore that fails")
    assert laptop.run("flush", *it, check=False).returncode == NoSidecar.exit_code
    assert good in laptop.run("snapshots", "--path", "note", *it).stdout
    assert "link -> a" in laptop.run("ls", "--at", good, *it).stdout
    laptop.run("export", tmp_path / "out", "--at", good, *it)
    assert f"{trees.describe(tmp_path / 'out')[b'/a/bulk']['sha256']}  -\n" == digest
    assert laptop.json("rollback", "--to", good, "--restart", *it)["pods"] == ["app-0"]
    assert Pod(space.get("pod", "app-0")).run("cat /data/note") == "good\n"
    until(lambda: not relays(space), "the relays to be gone")


def test_a_claim_needs_rights_in_the_drivers_namespace_and_a_deployment_rolls_back(space, tmp_path):
    volume = {"persistentVolumeClaim": {"claimName": "data"}}
    script = "trap 'sleep 5; exit' TERM; sleep 10000 & wait"  # so that its successor overlaps it
    app = chart.plain(workloads.deployment("app", script, volume=volume))
    app["spec"]["template"]["spec"]["securityContext"]["fsGroup"] = 1000
    space.apply(volume_type.claim("data"), app)
    pod, laptop = space.ready("app-"), Laptop(space, tmp_path, trusted=False)
    for command in ("status", "flush", "snapshots", "verify"):
        denied = laptop.run(command, "--claim", "data", check=False)
        assert (denied.returncode, denied.stdout) == (ClusterDenied.exit_code, "")

    laptop.grant(HOME)
    pod.run("echo before > /data/note")
    before = laptop.json("flush", "--claim", "data")["commit"]["id"]
    pod.run("echo after > /data/note")
    [name] = laptop.json("rollback", "--to", before, "--restart", "--pod", pod.name)["pods"]
    assert Pod(space.get("pod", name)).run("cat /data/note") == "before\n"

    space.kubectl("delete", "deployment", "app", "--cascade=foreground")
    assert laptop.run("cat", "note", "--claim", "data").stdout == "before\n"
    refused = laptop.run("rollback", "--undo", "--restart", "--claim", "data", check=False)
    assert "No pod has the claim data" in refused.stderr


def test_completion_a_bare_pod_and_an_interrupted_command(space, tmp_path):
    space.protect(workloads.bare_pod("bare"))
    pod, laptop = space.ready("bare"), Laptop(space, tmp_path, trusted=False)

    def completed(*words):
        return kubectl("__complete", "ridealong", *words, env=laptop.env).splitlines()[:-1]

    assert completed("roll") == ["rollback"]
    assert completed("ls", "--pod", "b") == ["bare"]
    refused = laptop.run("rollback", "--to", "now", "--restart", "--pod", "bare", check=False)
    assert "Nothing would start bare again" in refused.stderr
    assert laptop.json("status", "--pod", "bare")["rollback"] is None
    assert "no pod gone" in laptop.run("ls", "--pod", "gone", check=False).stderr

    pod.run("head -c 100M /dev/urandom > /data/bulk")
    laptop.run("flush", "--pod", "bare")
    for flags in ([], ["--image", RIDEALONG_IMAGE]):
        command = ["ridealong", "cat", "bulk", "--pod", "bare", *flags]
        with subprocess.Popen(command, env=os.environ | laptop.env, stdout=subprocess.PIPE) as cat:
            assert cat.stdout.read(1)
            cat.send_signal(signal.SIGTERM)
            cat.stdout.read()
        assert cat.returncode == 128 + signal.SIGTERM
    commands = "cat /proc/[0-9]*/cmdline | tr '\\0' ' '"
    until(lambda: "ridealong relay" not in pod.run(commands), "the relay to end")
    until(lambda: not relays(space), "its pod to be gone")
