"""Standbys and failover on three nodes, with Kubernetes' default node timers.

The app's nodes are n1 and n2, unless a test says otherwise. The controller is on the third.
"""

import json
import re
import time

import pytest

from backends.errors import RidealongError
from cluster.api import connect
from tests.cluster import chart, kube, volume_type, workloads
from tests.cluster.harness import network
from tests.cluster.harness.layout import NODES, SPARE
from tests.cluster.kube import kubectl, ridealong, until
from tests.cluster.test_volume_type import history_of
from tests.cluster.volume_type import await_standby, claim, claim_spec, events, listed, plugin_on
from tests.cluster.workloads import WRITE_UNTIL_STOPPED, lines_of

WINDOW_S = 2
ZONE = "topology.kubernetes.io/zone"
HELD = "controller.ridealong.dev/held"
BULK = "test -e /data/bulk || head -c 20M /dev/urandom > /data/bulk"


@pytest.fixture(scope="module", autouse=True)
def store():
    parameters = {"window": f"{WINDOW_S}s", "lease-ttl": "10s", "reschedule": "true"}
    with kube.third_node():
        kubectl("label", "node", SPARE, "controller=here")
        kubectl("label", "nodes", *NODES, "apps=here", "--overwrite")
        # The first test has four pods on the node that it kills, which are one failure.
        with volume_type.installed(chart.CONFINED | {"maxFailing": 3}, **parameters) as settings:
            yield settings


@pytest.fixture(autouse=True)
def driver(request):
    for node in (*NODES, SPARE):
        plugin_on(node)
    failures = request.session.testsfailed
    yield
    kubectl("label", "nodes", "--all", f"{ZONE}-")
    if request.session.testsfailed > failures:
        print(volume_type.logs())


def writer(name="app", standby="1", *, anywhere=False):
    script, where = f"{BULK}; {WRITE_UNTIL_STOPPED}", {} if anywhere else {"apps": "here"}
    app = volume_type.on_a_claim(name, script, nodeSelector=where)
    asked = {"ridealong.dev/standby": standby}
    app["spec"]["volumeClaimTemplates"][0]["metadata"]["annotations"] = asked
    return app


def start_on_n1(space, *apps):
    kubectl("cordon", "n2", SPARE)
    space.apply(*apps)
    pods = [space.ready(app["metadata"]["name"]) for app in apps]
    kubectl("uncordon", "n2", SPARE)
    # For longer than the window, or losing everything would pass.
    until(lambda: all(pod.run("cat /data/lines; true").count("\n") > 100 for pod in pods), "writes")
    return pods


def bulk_on(node, space):
    """The inode and ctime of a file that is written once, in that node's copy."""
    folder = history_of(space, "data-app-0").replace("/", "~")
    command = ("stat", "-c", "%i %z", f"/pool/volumes/{folder}/mount/data/bulk")
    return kubectl(
        "-n", chart.HOME, "exec", plugin_on(node).name, "-c", "ridealong", "--", *command
    )


def note(space, pod, key):
    return space.get("pod", pod.name)["metadata"].get("annotations", {}).get(key)


def kill_and_await(space, old, *others):
    killed_at = time.time()
    for node in (old.node, *others):
        kube.kill_node(node)
    new = space.ready(old.name, after=old)
    print(f"Ready on {new.node} after {time.time() - killed_at:.0f} s")
    assert killed_at - float(lines_of(new, old)[-1]) <= WINDOW_S
    return new


def test_a_killed_nodes_pods_go_to_their_standbys_and_the_old_copy_is_reused(space):
    app = writer()
    app["spec"]["volumeClaimTemplates"].append({"metadata": {"name": "log"}, "spec": claim_spec()})
    mounts = app["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    mounts.append({"name": "log", "mountPath": "/log"})
    old, *rest = start_on_n1(space, app, *(writer(f"more{n}", "0") for n in range(3)))
    assert await_standby(space, old) == "n2"
    assert {c["claim"] for c in listed(space)["app-0"]["standbys"]} == {"data-app-0", "log-app-0"}
    assert re.search(r"app-0 .* n2 \(\d+\.\d s\)", ridealong("status", "-A").stdout)
    plugin = f"/api/v1/namespaces/{chart.HOME}/pods/{plugin_on('n2').name}:9477/proxy/metrics"
    lag = rf'ridealong_standby_lag_seconds{{claim="{space.name}/data-app-0",node="n2"'
    assert lag in kubectl("get", "--raw", plugin)
    until(lambda: chart.metrics(chart.leader()).get("standbys ready") == 2, "the metric")
    copies = {node: bulk_on(node, space) for node in NODES}

    new = kill_and_await(space, old)
    assert (new.node, bulk_on("n2", space)) == ("n2", copies["n2"])
    assert kube.LOST in kube.taints("n1")  # which only a node that is still Ready gets
    for pod in rest:
        space.ready(pod.name, after=pod)
    assert "is lost" in until(lambda: events(space, "NoStandby").get("data-app-0"), "an Event")

    kube.revive("n1")
    until(lambda: kube.LOST not in kube.taints("n1"), "the taint to be lifted")
    assert (await_standby(space, new), bulk_on("n1", space)) == ("n1", copies["n1"])


def test_a_node_that_loses_only_the_control_plane_or_only_the_store_keeps_its_pod(space, store):
    [pod] = start_on_n1(space, writer())
    await_standby(space, pod)
    with kube.unable_to_reach("control", "n1"):
        until(lambda: note(space, pod, HELD) == "lease_held", "the hold")
        assert kube.LOST not in kube.taints("n1")
        until(lambda: not kube.node_is_ready("n1"), "Kubernetes to miss the node too")
    until(lambda: kube.node_is_ready("n1") and not note(space, pod, HELD), "recovery")

    env = store | {"RIDEALONG_NAME": history_of(space, "data-app-0")}

    def lease_age_s():
        return json.loads(ridealong("status", "--json", env=env, check=False).stdout)["lease_age_s"]

    with kube.unable_to_reach("store", "n1"):
        until(lambda: lease_age_s() > 30, "the lease to be long expired")
        assert not note(space, pod, "condition.ridealong.dev/node_lost")
    until(lambda: not listed(space)["app-0"]["risk"], "saving to go on")
    assert space.ready("app-0").uid == pod.uid
    assert not events(space, "Rescheduled")


def test_a_store_outage_holds_a_failover(space):
    [old] = start_on_n1(space, writer())
    await_standby(space, old)
    with kube.store_down():
        kube.kill_node("n1")
        until(lambda: note(space, old, HELD) == "no_witness", "the hold")
        assert kube.LOST not in kube.taints("n1")
    assert space.ready("app-0", after=old).node == "n2"


def test_a_partitioned_owner_that_returns_is_fenced_and_becomes_a_standby(space, store, tmp_path):
    [old] = start_on_n1(space, writer())
    await_standby(space, old)
    copy = bulk_on("n1", space)
    network.cut("n1")
    new = space.ready("app-0", after=old)
    inherited, both_ran_at = lines_of(new, old), time.time()
    network.heal("n1")

    assert (await_standby(space, new), bulk_on("n1", space)) == ("n1", copy)
    env = store | {"RIDEALONG_NAME": history_of(space, "data-app-0")}
    commits = json.loads(ridealong("snapshots", "--json", env=env).stdout)["snapshots"]
    rescued = [commit["id"] for commit in commits if commit["kind"] == "rescued"]
    ridealong("export", tmp_path, "--at", rescued[-1], env=env)
    assert float((tmp_path / "lines").read_text().splitlines()[-3].split()[1]) > both_ran_at

    kubectl("drain", "n2", "--ignore-daemonsets")
    last = space.ready("app-0", after=new)
    assert (last.node, lines_of(last, old), lines_of(last, new)[-1]) == ("n1", inherited, "stopped")


def test_a_standby_is_in_another_zone_and_is_replaced_when_its_node_dies(space):
    for node, zone in (("n1", "a"), ("n2", "b"), (SPARE, "a")):
        kubectl("label", "node", node, f"{ZONE}={zone}")
    [old] = start_on_n1(space, writer(anywhere=True))
    await_standby(space, old, "n2")
    kubectl("cordon", "n2")
    await_standby(space, old, SPARE)
    kubectl("uncordon", "n2")
    await_standby(space, old, "n2")

    kube.kill_node("n2")
    await_standby(space, old, SPARE)
    assert space.ready("app-0").uid == old.uid
    copy = bulk_on(SPARE, space)
    assert (kill_and_await(space, old).node, bulk_on(SPARE, space)) == (SPARE, copy)


def test_if_both_die_the_pod_restores_in_full_on_another_node(space):
    for node, zone in (("n1", "a"), ("n2", "b"), (SPARE, "a")):
        kubectl("label", "node", node, f"{ZONE}={zone}")
    [old] = start_on_n1(space, writer(anywhere=True))
    await_standby(space, old, "n2")
    digest = old.run("sha256sum /data/bulk")
    new = kill_and_await(space, old, "n2")
    assert (new.node, new.run("sha256sum /data/bulk")) == (SPARE, digest)


def test_evacuate_warms_a_copy_and_goes_on_without_the_controller(space, tmp_path):
    [old] = start_on_n1(space, writer(standby="0", anywhere=True))
    kubectl("apply", "-f", workloads.MANIFESTS / "rbac.yaml")
    config = kube.kubeconfig_for("kube-system", "ridealong-evacuate", tmp_path)

    def evacuate(pod, *flags):
        done = ridealong("evacuate", pod.node, "--drain", "--json", "--kubeconfig", config, *flags)
        new, (outcome,) = space.ready("app-0", after=pod), json.loads(done.stdout)["pods"]
        assert (outcome["result"], lines_of(new, pod)[-1]) == ("moved", "stopped")
        return new, outcome["warmed_node"]

    new, warmed = evacuate(old)
    assert new.node == warmed
    log = kubectl("-n", chart.HOME, "logs", plugin_on(warmed).name, "-c", "ridealong")
    assert (
        "follower's copy" in [line for line in log.splitlines() if "Restoring commit" in line][-1]
    )
    until(lambda: not listed(space)["app-0"]["standbys"], "the standby to end")

    kubectl("uncordon", "n1")
    kubectl("-n", chart.HOME, "scale", "deployment", chart.NAME, "--replicas=0")
    try:
        until(lambda: not chart.replicas(f"-lapp.kubernetes.io/name={chart.NAME}"), "its end")
        last, warmed = evacuate(new, "--warm=3s")
        assert (warmed, "affinity" in last.whole["spec"]) == (None, False)
    finally:
        kubectl("-n", chart.HOME, "scale", "deployment", chart.NAME, "--replicas=2")
        kube.mend_nodes()
        chart.keep_on(SPARE)


def test_a_rolling_update_stays_on_its_node_or_is_told_why_it_is_stuck(space):
    app = chart.plain(
        workloads.deployment("app", volume={"persistentVolumeClaim": {"claimName": "data"}})
    )
    del app["spec"]["strategy"]
    # As many charts have it.
    term = {
        "labelSelector": {"matchLabels": {"app": "app"}},
        "topologyKey": "kubernetes.io/hostname",
    }
    softly = {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "podAffinityTerm": term}
        ]
    }
    app["spec"]["template"]["spec"]["affinity"] = {"podAntiAffinity": softly}
    space.apply(claim("data"), app)
    first = space.ready("app-")
    first.run("echo kept > /data/note")

    def update(number):
        space.kubectl("set", "env", "deployment/app", f"VERSION={number}")

    for number in range(3):
        update(number)
        space.kubectl("rollout", "status", "deployment/app", "--timeout=90s")
        until(lambda: len(space.pods()) == 1, "the old pod to go")
        old = space.ready("app-")
        assert old.node == first.node

    kubectl("cordon", old.node)
    update("last")
    (said,) = until(lambda: events(space, "ClaimInUse"), "an Event").values()
    assert f"{old.name} has on {old.node}" in said
    assert "Recreate" in said
    old.delete()
    space.kubectl("rollout", "status", "deployment/app", "--timeout=3m")
    until(lambda: len(space.pods()) == 1, "the old pods to go")
    assert space.ready("app-", after=old).run("cat /data/note") == "kept\n"


def test_the_controller_can_change_nothing_of_a_node_but_its_taint(tmp_path):
    api = connect(str(kube.kubeconfig_for(chart.HOME, chart.NAME, tmp_path)), None, {})

    def refusal(changes):
        try:
            api.patch("/api/v1/nodes/n1?dryRun=All", changes)
        except RidealongError as error:
            return str(error)
        return ""

    until(lambda: "its own taint" in refusal({"spec": {"unschedulable": True}}), "the policy")
    assert "its own taint" in refusal({"metadata": {"labels": {"apps": None}}})
    for key, effect in ((kube.LOST, "NoExecute"), ("other", "NoSchedule")):
        assert "its own taint" in refusal({"spec": {"taints": [{"key": key, "effect": effect}]}})
    assert refusal({"spec": {"taints": [{"key": kube.LOST, "effect": "NoSchedule"}]}}) == ""
