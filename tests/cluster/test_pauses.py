"""Cuts in a pod: who is paused, and what resumes them when the sidecar's container dies."""

import pytest

from tests.cluster import kube
from tests.cluster.harness import hosts
from tests.cluster.kube import Pod, until
from tests.cluster.workloads import container, stateful_set

BUSY = """exec python3 -c '
import os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
files = [os.open("/data/" + name, os.O_WRONLY | os.O_CREAT) for name in "ab"]
for n in range(10**10):
    for fd in files:
        os.pwrite(fd, b"%12d" % n, 0)
' counter"""
BYSTANDER = "trap 'echo resumed' CONT; trap exit TERM; while true; do sleep 1000 & wait; done"
STATE = (
    "for p in /proc/[0-9]*; do grep -qa 'counter.$' $p/cmdline && cut -d' ' -f3 $p/stat; done; true"
)


def start(space, user="", grace_s=30, **settings):
    reader = [{"name": "data", "mountPath": "/data", "readOnly": True}]
    apps = [container(BUSY), container(BYSTANDER, "reader", volumeMounts=reader)]
    more = {"securityContext": {}} if user == "root" else {}
    more["terminationGracePeriodSeconds"] = grace_s
    space.protect(stateful_set("app", settings=settings, containers=apps, **more))
    return space.ready("app-0")


@pytest.mark.parametrize("user", ["its own user", "root"])
def test_only_the_containers_that_write_are_paused(space, user, tmp_path):
    pod = start(space, user, window="1h", **{"max-pause": "10s"})
    pod.flush()

    status = pod.status()
    assert (status["cannot_pause"], status["cannot_see_mappings"]) == (None, None)
    assert status["commit"]["consistency"] == "consistent"
    space.ask_store("app-0", "export", tmp_path)
    assert int((tmp_path / "a").read_text()) - int((tmp_path / "b").read_text()) in (0, 1)
    assert space.kubectl("logs", "app-0", "-c", "reader") == ""
    assert pod.run("cat /proc/[0-9]*/environ 2>&- | grep -ac RIDEALONG_PASSWORD; true") == "0\n"


def test_a_pod_that_opts_out_says_why_it_is_fuzzy(space):
    pod = start(space, **{"share-processes": "false"})
    assert "shareProcessNamespace" in pod.status()["cannot_pause"]
    assert "shareProcessNamespace" in pod.run("ridealong doctor", "ridealong")


def test_a_restarted_container_resumes_the_app_that_its_forerunner_held(space):
    pod = start(space, window="2s", **{"on-breach": "pause"})
    task = pod.container("ridealong")["containerID"].partition("://")[2]
    with kube.store_down():
        until(lambda: pod.status()["at_risk_s"] > 4, "a breach")
        assert pod.run(STATE, "reader") == "T\n"
        held_at = pod.run("cat /data/a", "reader")
        hosts.run_on(
            pod.node, "ctr", "--namespace=k8s.io", "tasks", "kill", "-a", "-s", "KILL", task
        )
        until(
            lambda: Pod(space.get("pod", "app-0")).container("ridealong")["restartCount"],
            "a restart",
        )
        until(lambda: pod.run("cat /data/a", "reader") != held_at, "the app to be resumed")


@pytest.mark.parametrize("user", ["its own user", "root"])
def test_the_app_is_resumed_even_if_no_container_is_restarted(space, user):
    """In a pod that is being deleted, it could otherwise not act on its SIGTERM."""
    pod = start(space, user, grace_s=3000, window="2s", **{"on-breach": "pause"})
    task = pod.container("ridealong")["containerID"].partition("://")[2]

    def runs(name):
        """The kubelet reports no container's end until all have ended."""
        found = hosts.run_on(pod.node, "ctr", "--namespace=k8s.io", "tasks", "list", "--quiet")
        return pod.container(name)["containerID"].partition("://")[2] in found

    with kube.store_down():
        until(lambda: pod.status()["at_risk_s"] > 4, "a breach")
        assert pod.run(STATE, "reader") == "T\n"
        pod.delete()
        until(lambda: not runs("reader"), "the deletion to begin")
        assert runs("app")
        hosts.run_on(
            pod.node, "ctr", "--namespace=k8s.io", "tasks", "kill", "-a", "-s", "KILL", task
        )
        until(lambda: not runs("app"), "the app to end")


def test_a_sidecar_that_is_stopped_before_its_app_waits_for_it(space):
    pod = start(space, window="1h", **{"stop-timeout": "10s"})
    task = pod.container("ridealong")["containerID"].partition("://")[2]
    hosts.run_on(pod.node, "ctr", "--namespace=k8s.io", "tasks", "kill", "-s", "TERM", task)
    until(lambda: Pod(space.get("pod", "app-0")).container("ridealong")["restartCount"], "its end")
    log = space.kubectl("logs", "app-0", "-c", "ridealong", "--previous")
    assert ("The app still runs" in log, "Stopped uncleanly" in log) == (True, True)
