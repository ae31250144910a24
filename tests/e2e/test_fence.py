"""One writer, whatever the former one does."""

import os
import shutil
import signal

import pytest

from snapshots.errors import Fenced, LeaseHeld
from tests.e2e.conftest import on
from tests.support import trees
from tests.support.waiting import PATIENCE_S, until

LAST_UPLOAD = {"native": "/journal/", "restic": "/catalog/"}


@on("minio")
@pytest.mark.parametrize("history", [False, True], ids=["first start", "with a history"])
def test_of_sixteen_racing_restores_one_wins(site, faulty, history):
    if history:
        site.seed({"file": "x"})
    pods = [site.pod(f"pod-{n}", store_timeout="10m", wait=0) for n in range(16)]
    # Hold every swap back until all have read the same head, so that they really race.
    stalls = [faulty(pod).fault("stall", "PUT", "head.json") for pod in pods]
    restores = [pod.start("restore") for pod in pods]
    until(lambda: all(stall.hits for stall in stalls))
    for stall in stalls:
        stall.clear()

    codes = [restore.popen.wait(PATIENCE_S) for restore in restores]

    assert sorted(codes) == [0] + [LeaseHeld.exit_code] * 15
    assert site.head()["owner"] == f"pod-{codes.index(0)}"
    assert sum(bool(pod.texts()) for pod in pods) == history
    assert len(site.objects("/config")) == 1


def test_a_live_owner_is_waited_for_until_it_releases(site):
    old, new = site.pod("old"), site.pod("new")
    sidecar = old.up()
    new.start("restore", wait=0, owner="old").fails(LeaseHeld, "old still owns")
    restore = new.start("restore")
    until(lambda: restore.said("Waiting for old"))
    old.write({"last": "words"})
    sidecar.terminate().wait()
    restore.wait()
    assert new.texts() == {"last": "words"}


@on("minio")
def test_an_idle_owner_and_a_slow_restore_both_keep_renewing(site, faulty):
    site.seed({"file": "x"})
    pod = site.pod("pod", lease_ttl=1)
    stall = faulty(pod).fault("stall", "GET", "/data/", times=None)
    restore = pod.start("restore")
    until(lambda: stall.hits)
    nonces = set()
    until(lambda: nonces.add(site.head()["nonce"]) or len(nonces) >= 3)
    stall.clear()
    restore.wait()
    pod.sidecar()
    nonces.clear()
    until(lambda: nonces.add(site.head()["nonce"]) or len(nonces) >= 3)
    assert site.head()["epoch"] == 2


@pytest.mark.parametrize("stopped_at", ["rest", "/data/", "/snapshots/", "/catalog/", "/journal/"])
def test_a_stopped_owner_changes_nothing_and_its_work_is_rescued(site, faulty, stopped_at):
    old, new = site.pod("old", lease_ttl=1).write({"file": "saved"}), site.pod("new")
    if stopped_at == "/journal/":
        old.settings["engine"] = "native"
    proxy = faulty(old)
    sidecar = old.up()
    old.write({"file": "unsaved"})
    if stopped_at not in ("rest", "/journal/"):
        old.write({"large": os.urandom(9 << 20).hex()})  # too much for a journal
    stall = proxy.fault("stall", "PUT", stopped_at)
    if stopped_at != "rest":
        flush = old.start("flush")
        until(lambda: stall.hits)
    sidecar.signal(signal.SIGSTOP)
    new.run("run", "sh", "-c", f"printf +successor >> {new.data}/file")
    head = site.read(site.head_key)
    stall.clear()

    sidecar.signal(signal.SIGCONT)
    if stopped_at != "rest":
        flush.fails(Fenced)
        sidecar.until_state("fenced")
        assert (sidecar.get("/healthz")[0], sidecar.get("/readyz")[0]) == (200, 503)
    sidecar.terminate().fails(Fenced, "new took it over")

    assert site.read(site.head_key) == head
    assert trees.texts(new.export()) == {"file": "saved+successor"}
    [rescued] = new.snapshots("rescued")
    assert rescued["owner"] == "old"
    assert trees.texts(new.export("--at", rescued["id"])) == old.texts()
    assert len(site.objects(f"history-{site.head()['history']}/restic/snapshots/")) == 2
    site.restic(site.head()["history"], "check")


@on("minio")
def test_a_fenced_disk_is_not_brought_back_or_rescued_twice(site):
    old, new = site.pod("old", lease_ttl=1).write({"file": "saved"}), site.pod("new")
    old.run("restore")
    old.write({"file": "unsaved"})
    new.cycle()
    sidecar = old.start("sidecar")
    until(lambda: sidecar.said("rescued copy"))
    assert sidecar.get("/readyz")[0] == 503
    sidecar.terminate().fails(Fenced)

    old.run("restore")

    assert old.texts() == {"file": "saved"}
    assert len(old.snapshots("rescued")) == 1


@on("minio")
def test_a_copied_state_folder_does_not_make_a_second_writer(site):
    pod = site.pod("pod").write({"file": "1"})
    pod.run("restore")
    shutil.copytree(pod.state, pod.home / "copy")
    sidecar = pod.sidecar()
    pod.write({"file": "2"}).run("flush")

    pod.start("sidecar", state_dir=pod.home / "copy").until_state("fenced")

    sidecar.terminate().wait()


def test_a_lost_reply_to_a_swap_is_neither_a_false_fence_nor_a_lost_commit(site, faulty):
    old, new = site.pod("old"), site.pod("new")
    proxy = faulty(old)
    lost = proxy.fault("lose_reply", "PUT", "head.json", times=None)
    sidecar = old.up()
    old.write({"file": "flushed"})
    commit = old.json("flush")["commit"]
    assert site.head()["commit"] == commit
    old.write({"file": "final"})
    sidecar.terminate().wait()
    assert lost.hits >= 5

    lost = faulty(new).fault("lose_reply", "PUT", "head.json", times=None)
    new.run("restore", wait=0)

    assert lost.hits
    assert new.texts() == {"file": "final"}
    flushed = "journal" if old.settings["engine"] == "native" else "checkpoint"
    kinds = "checkpoint", flushed, "checkpoint"
    assert [(s["kind"], s["epoch"]) for s in new.snapshots()] == [(kind, 1) for kind in kinds]


@on("minio")
def test_a_commit_that_lands_after_its_sidecar_died_still_counts_as_this_disks(site, faulty):
    pod = site.pod("pod")
    proxy = faulty(pod)
    sidecar = pod.up()
    pod.write({"file": "1"})
    before_swap = proxy.fault("stall", "PUT", LAST_UPLOAD[pod.settings["engine"]])
    pod.start("flush")
    until(lambda: before_swap.hits)
    swap = proxy.fault("stall", "PUT", "head.json")
    before_swap.clear()
    until(lambda: swap.hits)
    sidecar.kill()
    earlier = site.head()["commit"]
    swap.clear()
    until(lambda: site.head()["commit"] != earlier)
    pod.write({"file": "2"})

    pod.cycle(wait=0)

    assert trees.texts(pod.export()) == {"file": "2"}
    assert site.objects("rescued") == []
