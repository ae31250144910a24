"""Nodes that die, and nodes that only seem to."""

import json
import time
from datetime import datetime

from tests.cluster import kube
from tests.cluster.harness import network
from tests.cluster.kube import until
from tests.cluster.workloads import WRITE_UNTIL_STOPPED, lines_of, stateful_set

WINDOW_S = 10


def start_writing(space):
    settings = {"window": f"{WINDOW_S}s", "report": "true"}
    space.protect(stateful_set("app", WRITE_UNTIL_STOPPED, settings=settings))
    pod = space.ready("app-0")
    # For longer than the window, or losing everything would pass.
    until(lambda: time.time() - float(lines_of(pod, pod)[0]) > 2 * WINDOW_S, "writes")
    return pod


def test_a_killed_node_loses_no_more_than_the_window(space):
    old = start_writing(space)

    killed_at = time.time()
    kube.kill_node(old.node)
    kube.give_up_on(old.node)
    new = space.ready("app-0", after=old)

    last_kept = float(lines_of(new, old)[-1])
    print(f"lost {killed_at - last_kept:.1f} s of a {WINDOW_S} s window")
    assert killed_at - last_kept <= WINDOW_S
    report = json.loads(new.run("cat /ridealong/report/restore.json"))
    assert (report["outcome"], report["lost_window_s"]) == ("restored", WINDOW_S)
    lost_after = datetime.fromisoformat(report["lost_after"]).timestamp()
    assert killed_at - WINDOW_S <= lost_after <= last_kept + 1  # the next line was not yet due


def test_a_partitioned_pod_is_fenced_when_the_link_heals(space, tmp_path):
    old = start_writing(space)

    network.cut(old.node)
    kube.give_up_on(old.node)
    new = space.ready("app-0", after=old)
    inherited, both_ran_at = lines_of(new, old), time.time()
    network.heal(old.node)

    def rescued():
        listed = json.loads(space.ask_store("app-0", "snapshots", "--json"))["snapshots"]
        return [snapshot for snapshot in listed if snapshot["kind"] == "rescued"]

    def old_pod_is_gone():
        running = kube.hosts.run_on(old.node, "ctr", "--namespace=k8s.io", "tasks", "list")
        return old.container("ridealong")["containerID"].partition("://")[2] not in running

    until(old_pod_is_gone, "the old sidecar to end")
    new.flush()
    space.ask_store("app-0", "export", tmp_path / "history")
    history = [line.split() for line in (tmp_path / "history/lines").read_text().splitlines()]
    assert [when for uid, when in history if uid == old.uid] == inherited
    assert history[-1][0] == new.status()["owner"] == new.uid

    assert rescued(), "what the old pod wrote alone was not kept"
    space.ask_store("app-0", "export", tmp_path / "rescued", "--at", rescued()[0]["id"])
    last = (tmp_path / "rescued/lines").read_text().splitlines()[-2].split()
    assert last[0] == old.uid
    assert float(last[1]) > both_ran_at
