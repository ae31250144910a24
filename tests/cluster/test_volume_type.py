"""Claims of the class ridealong, on real kubelets."""

import json
import re
import subprocess
import threading
import time
from itertools import pairwise

import pytest

from tests.cluster import chart, kube, volume_type, workloads
from tests.cluster.harness import hosts, network
from tests.cluster.harness.layout import NODES
from tests.cluster.kube import kubectl, other, ridealong, until
from tests.cluster.test_drain import POSTGRESQL
from tests.cluster.volume_type import (
    WINDOW_S,
    claim,
    claim_spec,
    events,
    listed,
    on_a_claim,
    plugin_on,
)
from tests.cluster.workloads import WRITE, lines_of

MARIADB = """
test -e /data/mysql || mariadb-install-db --no-defaults --datadir=/data --skip-test-db
exec mariadbd --no-defaults --datadir=/data --socket=/tmp/db --skip-networking --skip-grant-tables \
  --innodb-log-file-size=16M
"""
DATABASES = {
    "postgresql": (
        f"export PGDATA=/data/main\n{POSTGRESQL}",
        "psql -h /tmp -U postgres -qAt -v ON_ERROR_STOP=1",
        "create extension if not exists amcheck;"
        "select bt_index_check('numbers_pkey', true); select 'OK';",
    ),
    "mariadb": (
        MARIADB,
        "mariadb --no-defaults -S /tmp/db -u root -Nn mysql",
        "check table numbers extended;",
    ),
}
# Each number is printed once its transaction is acknowledged.
INSERTS = """while n=$((n + 1)); do
  echo "insert into numbers values ($n, $(date +%s.%N)); select $n;"; sleep 0.01; done"""


@pytest.fixture(scope="module", autouse=True)
def store():
    parameters = {"window": f"{WINDOW_S}s", "lease-ttl": "10s", "reschedule": "true"}
    with volume_type.installed(**parameters) as settings:
        yield settings


@pytest.fixture(autouse=True)
def driver(request):
    for node in NODES:
        plugin_on(node)
    chart.spread()
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed > failures:
        print(volume_type.logs())


def history_of(space, claim_name):
    volume = space.get("pvc", claim_name)["spec"]["volumeName"]
    return json.loads(kubectl("get", "pv", volume, "-ojson"))["spec"]["csi"]["volumeHandle"]


class Database(threading.Thread):
    def __init__(self, space, name, rows=0):
        super().__init__(daemon=True)
        self.space, self.name, self.acknowledged, self.rows = space, name, 0, rows
        self.pod = space.ready(f"{name}-0")
        if not rows:
            self.ask(self.pod, "create table numbers (n int primary key, at decimal(20, 9));")
        self.start()

    def _exec(self, pod, script):
        return ["kubectl", "exec", "-i", "-n", pod.namespace, pod.name, "--", "sh", "-c", script]

    def ask(self, pod, sql):
        client = DATABASES[self.name][1]
        probe = self._exec(pod, f"echo 'select 1;' | {client}")
        until(lambda: not kube.call(*probe, input="", check=False).returncode, "the database")
        return kube.call(*self._exec(pod, client), input=sql).stdout

    def run(self):
        command = self._exec(self.pod, f"(n={self.rows}; {INSERTS}) | {DATABASES[self.name][1]}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, **pipes) as self.client:
            for line in self.client.stdout:
                self.acknowledged = int(line)

    def moved(self):
        """The last row of its next pod, which must be whole and have no gap."""
        new = self.space.ready(self.pod.name, after=self.pod)
        self.client.kill()
        self.join()
        assert new.node == other(self.pod.node)
        assert self.ask(new, DATABASES[self.name][2]).split()[-1] == "OK"
        summary = self.ask(new, "select count(*), max(n), max(at) from numbers;")
        count, last, at = summary.replace("|", " ").split()
        assert count == last
        return int(last), float(at)


def busy_databases(space):
    """Both on one node, having written for longer than the window."""
    kubectl("cordon", "n2")
    space.enforce("restricted")
    space.apply(*(on_a_claim(name, script) for name, (script, _, _) in DATABASES.items()))
    both = [Database(space, name) for name in DATABASES]
    kubectl("uncordon", "n2")
    began = time.time()
    until(
        lambda: time.time() > began + 2 * WINDOW_S and all(d.acknowledged for d in both), "writes"
    )
    return both


def test_databases_lose_nothing_in_a_drain(space):
    both = busy_databases(space)
    plugin = f"/api/v1/namespaces/{chart.HOME}/pods/{plugin_on('n1').name}:9477"
    metrics = kubectl("get", "--raw", f"{plugin}/proxy/metrics")
    assert re.findall(r"^ridealong_trace_complete\S* (\S+)", metrics, re.MULTILINE) == ["1.0"] * 2
    kubectl("drain", "n1", "--ignore-daemonsets", "--grace-period=1")
    for database in both:
        assert database.moved()[0] >= database.acknowledged > 100


def test_databases_leave_a_killed_node_within_the_window(space):
    both = busy_databases(space)
    killed_at = time.time()
    kube.kill_node("n1")
    for database in both:
        lost_s = killed_at - database.moved()[1]
        print(f"{database.name} lost {lost_s:.1f} s; checked after {time.time() - killed_at:.0f} s")
        assert lost_s <= WINDOW_S
    assert set(events(space, "Rescheduled")) == {f"data-{name}-0" for name in DATABASES}


@pytest.mark.timeout(1500)
def test_postgresql_with_its_log_on_a_second_claim_survives_ten_killed_nodes(space):
    """Checkpoints never stop, so that a table ahead of its log, or far behind it, would show."""
    script = DATABASES["postgresql"][0].replace("initdb", "initdb --data-checksums -X /wal/log")
    script = script.replace("postgres -c", "postgres -c wal_consistency_checking=all -c")
    app = on_a_claim("postgresql", script)
    app["spec"]["volumeClaimTemplates"].append({"metadata": {"name": "wal"}, "spec": claim_spec()})
    mounts = app["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    mounts.append({"name": "wal", "mountPath": "/wal"})
    space.apply(app)
    rows, client = 0, DATABASES["postgresql"][1]
    for number in range(10):
        database = Database(space, "postgresql", rows)
        checkpoints = f"while {client} -c checkpoint; do sleep 0.2; done"
        database.pod.run(f"({checkpoints}) > /dev/null 2>&1 &")
        busy_until = time.time() + WINDOW_S * (1.5 + number / 10)
        until(lambda d=database, t=busy_until: time.time() > t and d.acknowledged, "writes")
        killed_at = time.time()
        kube.kill_node(database.pod.node)
        last, at = database.moved()
        print(f"Kill {number}: {last - rows} new rows, and {killed_at - at:.1f} s lost")
        assert (last > rows, killed_at - at <= WINDOW_S) == (True, True)
        kube.mend_nodes()
        plugin_on(database.pod.node)
        rows = last
    assert not events(space, "NotSavedTogether")


def test_databases_leave_a_partitioned_node_whose_work_is_rescued(space, store):
    both = busy_databases(space)
    cut_at = time.time()
    network.cut("n1")
    kept = [database.moved() for database in both]
    network.heal("n1")
    for database, (last, at) in zip(both, kept, strict=True):
        assert cut_at - at <= WINDOW_S
        env = store | {"RIDEALONG_NAME": history_of(space, f"data-{database.pod.name}")}
        until(
            lambda env=env: '"rescued"' in ridealong("snapshots", "--json", env=env).stdout,
            "a rescue",
        )
        new = space.ready(database.pod.name)
        assert int(database.ask(new, "select max(n) from numbers;")) == last


def test_the_shipped_example_and_other_ways_to_mount(space):
    space.kubectl("apply", "-f", "-", input=workloads.shipped("claim.yaml"))
    app = on_a_claim("app", claim=claim_spec("64Mi", "ReadWriteOncePod"))
    pod = app["spec"]["template"]["spec"]
    pod["volumes"] = [
        {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim_spec()}}}
    ]
    pod["containers"][0]["volumeMounts"] += [
        {"name": "data", "mountPath": "/part", "subPath": "a/b"},
        {"name": "data", "mountPath": "/reading", "readOnly": True},
        {"name": "scratch", "mountPath": "/scratch"},
    ]
    space.apply(app)
    old = space.ready("app-0")
    old.run(
        "echo hello > /part/note; ln -s a/b/note /data/link; touch /scratch/x; ! touch /reading/x"
    )
    assert old.run("cat /reading/link; stat -c %g /part/note").split() == ["hello", "1000"]
    assert 48 < int(old.run("df -m --output=size /data").split()[1]) < 64
    sizes = f'kubelet_volume_stats_capacity_bytes{{namespace="{space.name}"'
    metrics = f"/api/v1/nodes/{old.node}/proxy/metrics"
    until(lambda: sizes in kubectl("get", "--raw", metrics), "the kubelet's metrics")
    assert set(listed(space)["app-0"]["status"]["claims"]) == {"data-app-0", "app-0-scratch"}
    ephemeral = space.get("pvc", "app-0-scratch")["spec"]["volumeName"]

    notes = space.ready("notes-0")
    for each in (old, notes):
        each.delete()
    assert space.ready("app-0", after=old).run("cat /part/note; ls /scratch") == "hello\n"
    assert len(space.ready("notes-0", after=notes).run("cat /data/starts").splitlines()) == 2
    until(lambda: not kubectl("get", "pv", ephemeral, "--ignore-not-found"), "the volume to go")
    everything = kubectl("get", "pv,pvc,events", "-A", "-ojson")
    assert kube.PASSWORD not in everything
    on_disk = hosts.run_on(old.node, "grep", "-rlF", kube.PASSWORD, "/var/lib/ridealong",
                           "--exclude=image", check=False)  # fmt: skip
    assert on_disk == ""


def test_what_cannot_be_served_is_refused_in_an_event(space):
    bad = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass"}
    bad |= {"provisioner": "csi.ridealong.dev"}
    classes = {"typo": {"secret": "store", "windw": "1s"}, "lost": {"secret": "none"}}
    space.apply(
        *(
            bad | {"metadata": {"name": f"{space.name}-{n}"}, "parameters": p}
            for n, p in classes.items()
        ),
        claim("many", mode="ReadWriteMany"),
        claim("block", size="15500Gi", volumeMode="Block"),
        claim("window", {"ridealong.dev/window": "soon"}),
        claim("secret", {"ridealong.dev/secret": "other"}),
        *(claim(name, storageClassName=f"{space.name}-{name}") for name in classes),
        claim("good", {"ridealong.dev/window": "2s"}),
    )
    until(lambda: len(events(space, "ProvisioningFailed")) == 6, "six refusals")
    said = events(space, "ProvisioningFailed")
    for name, mention in {
        "many": "ReadWriteMany is not supported",
        "block": "at most 15 TiB",
        "window": "ridealong.dev/window: 'soon' is not a duration",
        "secret": "Only a StorageClass",
        "typo": "Did you mean window",
        "lost": "no Secret none",
    }.items():
        assert mention in said[name]
    space.kubectl("wait", "--for=jsonpath={.status.phase}=Bound", "pvc/good")
    space.kubectl("annotate", "--overwrite", "pvc/good", "ridealong.dev/window=9s")
    until(lambda: "good" in events(space, "AnnotationIgnored"), "a warning")


def test_a_pod_stays_terminating_until_the_store_is_back(space):
    space.apply(on_a_claim("app", "trap '' TERM; sleep 10000"))
    old = space.ready("app-0")
    with kube.store_down():
        old.run("echo last words > /data/note")
        kubectl("cordon", old.node)
        old.delete("--grace-period=1")
        said = until(lambda: events(space, "SaveFailed").get("app-0"), "an Event")
        assert "--force" in said
        assert space.get("pod", "app-0")["metadata"]["uid"] == old.uid
        assert listed(space)["app-0"]["risk"]
    new = space.ready("app-0", after=old)
    assert (new.node, new.run("cat /data/note")) == (other(old.node), "last words\n")


def test_an_app_runs_on_while_its_plugin_is_killed_or_upgraded(space):
    space.apply(on_a_claim("app", WRITE))
    pod = space.ready("app-0")
    epoch = until(lambda: listed(space)["app-0"]["status"], "a status")["epoch"]
    for flags in (["--force", "--grace-period=0"], []):
        plugin = plugin_on(pod.node)
        plugin.delete(*flags)
        plugin_on(pod.node, after=plugin)
        since = time.strftime("%FT%T", time.gmtime())

        def saved_again(since=since):
            commit = (listed(space)["app-0"]["status"] or {}).get("commit") or {}
            return commit.get("time", "") > since and commit["consistency"] == "consistent"

        until(saved_again, "a new commit")
    assert listed(space)["app-0"]["status"]["epoch"] == epoch
    assert space.ready("app-0").container("app")["restartCount"] == 0
    times = list(map(float, lines_of(pod, pod)))
    assert max(later - earlier for earlier, later in pairwise(times)) < 5


def test_a_cordon_flushes_and_evacuate_moves(space, store, tmp_path):
    app = on_a_claim("app")
    app["spec"]["volumeClaimTemplates"][0]["metadata"]["annotations"] = {
        "ridealong.dev/window": "1h",
        "ridealong.dev/upload-limit": "10kB",
    }
    space.apply(app)
    old = space.ready("app-0")
    old.run("echo one > /data/note")
    until(lambda: listed(space)["app-0"]["status"]["state"] == "pending", "an unsaved write")
    kubectl("cordon", old.node)
    until(lambda: "app-0" in events(space, "Flushed"), "the flush")
    assert listed(space)["app-0"]["status"]["state"] == "saved"
    ridealong("status", "-n", space.name, "--check")
    env = store | {"RIDEALONG_NAME": history_of(space, "data-app-0")}

    def newest():
        return json.loads(ridealong("snapshots", "--json", env=env).stdout)["snapshots"][0]

    until(lambda: newest()["kind"] == "checkpoint", "a checkpoint", 60)

    # At the limit, this would take 20 minutes.
    old.run("echo two >> /data/note; head -c 12M /dev/urandom > /data/bulk")
    kubectl("apply", "-f", workloads.MANIFESTS / "rbac.yaml")
    config = kube.kubeconfig_for("kube-system", "ridealong-evacuate", tmp_path)
    done = ridealong("evacuate", old.node, "--drain", "--json", "--kubeconfig", config)
    (outcome,) = json.loads(done.stdout)["pods"]
    assert (outcome["result"], outcome["new_node"]) == ("moved", other(old.node))
    assert space.ready("app-0", after=old).run("cat /data/note") == "one\ntwo\n"


def test_a_pod_whose_volume_will_not_fit_is_told_and_moved(space):
    name = f"{space.name}-reserved"
    kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass"}
    parameters = {"secret": "store", "reserve": "true", "reschedule": "true"}
    space.apply(
        kind
        | {
            "metadata": {"name": name},
            "provisioner": "csi.ridealong.dev",
            "parameters": parameters,
        },
        on_a_claim("app", claim=claim_spec("15Ti", storageClassName=name)),
    )
    assert "has room for" in until(lambda: events(space, "PoolFull").get("app-0"), "an Event")
    left = until(lambda: events(space, "Rescheduled").get("data-app-0"), "a move").split()[-1][:-1]
    held = until(lambda: events(space, "RescheduleHeld").get("app-0"), "a hold")
    assert "just rescheduled" in held  # both nodes have the same disk
    spec = space.get("pod", "app-0")["spec"]
    assert spec["nodeName"] == other(left)
    assert left in json.dumps(spec["affinity"])
