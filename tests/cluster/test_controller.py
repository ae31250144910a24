"""Policies, the webhook and reactions. The tests share one install, which the last one removes."""

import base64
import json
import time
from contextlib import contextmanager

import pytest

from tests.cluster import chart, kube, workloads
from tests.cluster.chart import HOME, NAME, adopt, plain, policy
from tests.cluster.claims import on_a_local_claim
from tests.cluster.harness.layout import NODES
from tests.cluster.kube import Pod, call, kubectl, until
from tests.cluster.workloads import WRITE_UNTIL_STOPPED, lines_of, stateful_set

LOW = "condition.ridealong.dev/volume_low_space"
HELD = "controller.ridealong.dev/held"
SMALL = {"emptyDir": {"medium": "Memory", "sizeLimit": "8Mi"}}


@pytest.fixture(scope="module", autouse=True)
def first_certificates():
    """They are so short-lived that every test runs across a renewal."""
    chart.install(maxFailing=2, pollInterval="1s", certificateLife="90s")
    yield certificates()
    chart.uninstall()


@pytest.fixture(autouse=True)
def controller(request):
    chart.await_replicas()
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed > failures:
        logs = ("logs", "-l", f"app.kubernetes.io/name={NAME}", "--tail=30", "--prefix")
        print(kubectl("-n", HOME, *logs, check=False))


def certificates():
    path = "-ojsonpath={.webhooks[0].clientConfig.caBundle}"
    bundle = base64.b64decode(kubectl("get", "mutatingwebhookconfiguration", NAME, path))
    return set(filter(None, bundle.split(b"-----END CERTIFICATE-----\n")))


def note(space, pod, key):
    return space.get("pod", pod.name)["metadata"]["annotations"].get(key)


def events(space, reason):
    found = space.kubectl("get", "events", f"--field-selector=reason={reason}", "-ojson")
    return [event["message"] for event in json.loads(found)["items"]]


def status(space, name):
    return space.get("snapshotpolicy", name).get("status", {})


def columns(space, name):
    return space.kubectl("get", "snapshotpolicy", name, "--no-headers").split()[1:6]


def is_untouched(space, pod):
    metadata = space.get("pod", pod.name)["metadata"]
    return metadata["uid"] == pod.uid and "deletionTimestamp" not in metadata


def refusal(space, *objects):
    text = "\n".join(map(json.dumps, objects))
    command = ("kubectl", "-n", space.name, "create", "--dry-run=server", "-f", "-")
    return call(*command, input=text, check=False).stderr


def reaction(condition, action, after):
    return {"condition": condition, "action": action, "after": after}


def on_small_disks(space, count, *reactions):
    adopt(space, policy("app", reactions=reactions, settings={"exclude": "filler"}))
    app = plain(stateful_set("app", volume=SMALL))
    app["spec"] |= {"replicas": count, "podManagementPolicy": "Parallel"}
    space.apply(app)
    return [space.ready(f"app-{n}") for n in range(count)]


def fill(pod):
    pod.run("head -c 8000k /dev/zero > /data/filler")


@contextmanager
def only_on(node):
    kubectl("cordon", kube.other(node))
    yield
    kubectl("uncordon", kube.other(node))


def test_a_policy_protects_an_unmodified_stateful_set(space):
    space.enforce("restricted")
    rule, app = workloads.parsed(workloads.shipped("policy.yaml"))
    adopt(space, rule)
    space.apply(app)
    old = space.ready("diary-0")
    assert (old.status()["name"], old.status()["window_s"]) == (f"{space.name}/diary-0", 10)
    until(lambda: columns(space, "standard") == ["1", "1", "0", "True", "False"], "its columns")

    override = {"metadata": {"annotations": {"ridealong.dev/window": "3s"}}}
    space.kubectl("patch", "sts", "diary", "-p", json.dumps({"spec": {"template": override}}))
    new = space.ready("diary-0", after=old)

    assert (new.run("grep -c started /data/notes"), new.status()["window_s"]) == ("2\n", 3)
    assert sorted(chart.metrics(pod)["acting"] for pod in chart.replicas()) == [0, 1]


def test_a_workload_keeps_its_history_from_inject_to_a_policy(space):
    space.protect(workloads.deployment("web"))
    old = space.ready("web")
    old.run("echo kept > /data/note")
    adopt(space, policy("web", ["web", "nightly"]))

    space.kubectl("replace", "-f", "-", input=json.dumps(plain(workloads.deployment("web"))))
    assert space.ready("web", after=old).run("cat /data/note") == "kept\n"

    space.apply(plain(workloads.cron_job("nightly", "echo ran >> /data/log; cat /data/log")))
    for run in ("first", "second"):
        space.kubectl("create", "job", run, "--from=cronjob/nightly")
        space.kubectl("wait", "--for=condition=Complete", f"job/{run}", "--timeout=120s")
    assert space.kubectl("logs", "job/second", "-c", "app") == "ran\nran\n"


def test_a_claim_gets_a_state_claim_that_lasts_as_long(space):
    adopt(space, policy("app"))
    space.apply(plain(on_a_local_claim(space)))
    old = space.ready("app-0")
    old.run("echo kept > /data/note")
    old.delete()
    assert space.ready("app-0", after=old).status()["restore"]["outcome"] == "kept"
    [owner] = space.get("pvc", "ridealong-state-app-0")["metadata"]["ownerReferences"]
    assert owner["uid"] == space.get("pvc", "data-app-0")["metadata"]["uid"]


def test_mistakes_are_refused_or_shown(space):
    for spec, said in (
        ({"window": "soon"}, "spec.window"),
        ({"volumes": []}, "spec.volumes"),
        ({"reactions": [reaction("node_lots", "Notify", "1m")]}, "Unsupported value"),
        ({"reactions": [reaction("behind", "Reschedule", "1m")]}, "can be cured by Reschedule"),
        ({"reactions": [reaction("node_lost", "Reschedule", "1h")]}, "could never happen"),
    ):
        assert said in refusal(space, policy("bad", **spec))

    space.apply(plain(stateful_set("early")))
    early = space.ready("early-0")
    space.apply(policy("typo", settings={"lease-tll": "5s"}))
    space.apply(policy("unfit", selector={"matchLabels": {"no key!": "x"}}))
    space.apply(policy("early", ["early", "other"], volumes=["dat"]))
    space.apply(policy("later", ["early"]))

    until(lambda: columns(space, "early") == ["1", "0", "1", "True", "False"], "its columns")
    until(lambda: status(space, "later").get("overridden") == 1, "the overlap")
    until(lambda: len(events(space, "Invalid")) == 2, "both faults")
    until(lambda: note(space, early, "condition.ridealong.dev/unprotected"), "a warning")
    assert "mean ridealong.dev/lease-ttl?" in refusal(space, plain(workloads.bare_pod("typo")))
    assert "Did you mean data?" in refusal(space, plain(workloads.bare_pod("other")))


def test_it_can_neither_exec_nor_read_secrets(space):
    def may(*request):
        account = f"--as=system:serviceaccount:{HOME}:{NAME}"
        return kubectl("auth", "can-i", *request, account, check=False).strip() == "yes"

    assert may("patch", f"secret/{NAME}", "-n", HOME)
    for where in (space.name, HOME):
        assert not any(may(verb, "secrets", "-n", where) for verb in ("get", "list", "watch"))
        assert not may("delete", "pvc", "-n", where)
        for part in ("exec", "attach", "proxy", "log"):
            asked = ("pods", f"--subresource={part}", "-n", where)
            assert not may("get", *asked) and not may("create", *asked)


def test_while_it_is_down_only_pods_that_need_it_wait(space):
    adopt(space, policy("app"))
    with chart.stopped():
        space.apply(policy("late"))
        assert "failed calling webhook" in refusal(space, plain(workloads.bare_pod("app")))
        assert "failed calling webhook" in refusal(space, workloads.bare_pod("annotated"))
        late = plain(workloads.bare_pod("late"))
        until(lambda: "late selects this pod" in refusal(space, late), "the guard")
        assert refusal(space, plain(workloads.bare_pod("bystander"))) == ""
        space.protect(workloads.bare_pod("app"))
        space.apply(plain(stateful_set("late")))
        until(lambda: events(space, "FailedCreate"), "a refusal")
    space.apply(workloads.bare_pod("annotated"))
    for name in ("late-0", "annotated"):
        assert space.ready(name).status()["name"] == f"{space.name}/{name}"


def test_a_cordon_and_a_spot_taint_each_cause_a_flush(space, tmp_path):
    adopt(space, policy("app", window="1h"))
    space.apply(plain(stateful_set("app")))
    pod = space.ready("app-0")
    taint = "aws-node-termination-handler/spot-itn:NoSchedule"
    try:
        for count, act in enumerate((["cordon", pod.node], ["taint", "node", pod.node, taint]), 1):
            pod.run(f"echo {count} > /data/note")
            assert until(lambda: pod.status()["state"] == "pending", "an unsaved write")
            began = time.monotonic()
            kubectl(*act)
            until(lambda count=count: len(events(space, "Flushed")) == count, "a flush", 30)
            print(f"flushed and confirmed {time.monotonic() - began:.1f} s after the {act[0]}")
            space.ask_store("app-0", "export", tmp_path / act[0])
            assert (tmp_path / act[0] / "note").read_text() == f"{count}\n"
    finally:
        kubectl("taint", "node", pod.node, f"{taint}-", check=False)


def test_a_short_fault_is_shown_and_causes_no_reaction(space):
    reactions = [reaction("volume_low_space", action, "15s") for action in ("Notify", "Reschedule")]
    [pod] = on_small_disks(space, 1, *reactions)
    fill(pod)
    since = until(lambda: note(space, pod, LOW), "the condition")
    pod.run("rm /data/filler")
    until(lambda: not note(space, pod, LOW), "its end")

    # Another pod's reaction to a later fault shows that the threshold has passed.
    adopt(space, policy("clock", reactions=reactions[:1], settings={"exclude": "filler"}))
    space.apply(plain(stateful_set("clock", volume=SMALL)))
    fill(clock := space.ready("clock-0"))
    until(lambda: events(space, "FaultPersists"), "a notice")

    assert {message.split()[0] for message in events(space, "FaultPersists")} == {"clock-0"}
    assert is_untouched(space, pod) and is_untouched(space, clock)
    assert [since in message for message in events(space, "Recovered")] == [True]
    assert any(since in message for message in events(space, "VolumeLowSpace"))


def test_a_mass_failure_trips_the_limit(space):
    pods = on_small_disks(space, 3, reaction("volume_low_space", "Reschedule", "10s"))
    for pod in pods:
        fill(pod)

    until(lambda: all(note(space, pod, HELD) == "mass_failure" for pod in pods), "three holds")
    until(lambda: columns(space, "app") == ["3", "3", "3", "True", "True"], "the halt")
    assert "3 pods have had volume_low_space" in events(space, "MassFailure")[0]
    assert chart.metrics(chart.leader())["held mass_failure"] == 3
    assert all(is_untouched(space, pod) for pod in pods)

    pods[1].run("rm /data/filler")
    for pod in pods[::2]:
        space.ready(pod.name, after=pod)
    assert is_untouched(space, pods[1])


def test_a_restart_in_the_middle_of_a_reaction_neither_repeats_nor_forgets_it(space):
    [old] = on_small_disks(space, 1, reaction("volume_low_space", "Reschedule", "2s"))
    space.kubectl("create", "pdb", "brake", "--selector=app=app", "--min-available=1")
    old.run("echo kept > /data/note")
    fill(old)
    until(lambda: note(space, old, HELD) == "refused", "the eviction to meet the budget")
    [move] = status(space, "app")["rescheduled"]
    assert (move["uid"], move["done"]) == (old.uid, False)

    def restart():
        former = chart.leader()
        for pod in chart.replicas():
            pod.delete("--grace-period=1")
        until(lambda: chart.leader().uid != former.uid, "a new leader")
        until(lambda: chart.leader().ready and chart.metrics(chart.leader())["acting"], "its start")

    restart()
    space.kubectl("delete", "pdb", "brake")
    until(lambda: not is_untouched(space, old), "the eviction")
    restart()
    new = space.ready("app-0", after=old)
    until(lambda: columns(space, "app")[:3] == ["1", "1", "0"], "calm")

    assert (new.node, new.run("cat /data/note")) == (kube.other(old.node), "kept\n")
    [made] = status(space, "app")["rescheduled"]
    assert (made["uid"], made["done"]) == (old.uid, True)
    assert len(events(space, "Rescheduled")) == len(events(space, "VolumeLowSpace")) == 1
    assert [Pod(pod).uid for pod in space.pods()] == [new.uid]


def test_a_pod_that_still_renews_its_lease_stays_on_its_lost_node(space):
    adopt(space, policy("app", reactions=[reaction("node_lost", "Reschedule", "1s")]))
    with only_on(kube.other(chart.leader().node)):
        space.apply(plain(stateful_set("app")))
        pod = space.ready("app-0")
    with kube.unable_to_reach("control", pod.node):
        until(lambda: note(space, pod, HELD) == "lease_held", "the hold")
        assert note(space, pod, "condition.ridealong.dev/node_lost")
        assert kube.LOST not in kube.taints(pod.node)

    until(lambda: not note(space, pod, HELD) and columns(space, "app")[2] == "0", "recovery")
    assert is_untouched(space, pod)


def test_a_killed_nodes_pod_moves_by_itself_only_if_it_opted_in(space):
    """The leader dies with the node."""
    assert {pod.node for pod in chart.replicas()} == set(NODES)
    moving = policy("app", window="2s", reactions=[reaction("node_lost", "Reschedule", "0s")])
    adopt(space, moving, policy("other", reactions=[reaction("node_lost", "Notify", "5s")]))
    with only_on(node := chart.leader().node):
        space.apply(plain(stateful_set("app", WRITE_UNTIL_STOPPED)), plain(stateful_set("other")))
        old, other = space.ready("app-0"), space.ready("other-0")
    until(lambda: len(lines_of(old, old)) > 100, "writes")

    killed_at = time.time()
    kube.kill_node(node)
    new = space.ready("app-0", after=old)
    took_s, lost_s = time.time() - killed_at, killed_at - float(lines_of(new, old)[-1])

    print(f"serving again {took_s:.0f} s after the kill, with {lost_s:.1f} s of writes lost")
    assert (new.node, lost_s <= 2) == (kube.other(node), True)
    assert kube.LOST in kube.taints(node)  # which only a node that is still Ready gets
    until(lambda: events(space, "Rescheduled") and events(space, "FaultPersists"), "the Events")
    assert note(space, other, "condition.ridealong.dev/node_lost")
    assert is_untouched(space, other)


def test_uninstalling_leaves_a_pod_running_and_saving(space, first_certificates, tmp_path):
    until(lambda: not certificates() & first_certificates, "the first certificate to be retired")
    adopt(space, policy("app", window="1s"))
    space.apply(plain(stateful_set("app")))
    pod = space.ready("app-0")

    chart.uninstall()
    before = pod.status()["commit"]
    pod.run("printf later > /data/note")
    until(lambda: (now := pod.status())["commit"] != before and now["state"] == "saved", "a save")

    space.ask_store("app-0", "export", tmp_path / "copy")
    assert (tmp_path / "copy/note").read_text() == "later"
    assert is_untouched(space, pod)
    assert refusal(space, plain(workloads.bare_pod("bystander"))) == ""
    assert NAME not in kubectl("get", "mutatingwebhookconfigurations,validatingadmissionpolicies")

    chart.install(replicas=0)
    annotated = workloads.bare_pod("annotated")
    until(lambda: "not ready to add it" in refusal(space, annotated), "the other guard")
