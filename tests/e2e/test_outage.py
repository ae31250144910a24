"""The store goes away, and comes back."""

import random

from backends.errors import StoreUnavailable
from snapshots.errors import TimedOut
from tests.e2e.conftest import on
from tests.support import trees
from tests.support.waiting import until


def test_an_outage_shows_in_status_fills_no_disk_and_is_caught_up_with(site, faulty):
    pod = site.pod("pod", window=1, store_timeout=1)
    proxy = faulty(pod)
    sidecar = pod.up()
    before = sidecar.until_state("saved")
    cut = proxy.fault(503, "PUT", "/data/", times=None)
    pod.write({"big": random.Random(3).randbytes(8 << 20)})
    until(lambda: cut.hits)
    proxy.down()

    sidecar.until_condition("behind")
    pod.write({"later": "x"}).start("flush").fails(StoreUnavailable)
    status = pod.json("status")
    assert status["state"] == "failing"
    assert status["at_risk_s"] > 1
    assert "store_unavailable" in [condition["type"] for condition in status["conditions"]]
    assert sidecar.get("/healthz")[0] == sidecar.get("/readyz")[0] == 200
    assert sum(file.stat().st_size for file in pod.state.rglob("*")) < 1 << 20

    cut.clear()
    proxy.up()
    sidecar.until_commit_after(before)
    until(lambda: sidecar.status()["conditions"] == [])
    assert trees.describe(pod.export()) == trees.describe(pod.data)


@on("minio")
def test_an_idle_sidecars_status_shows_an_outage_at_once(site, faulty):
    pod = site.pod("pod")
    proxy = faulty(pod)
    pod.up().until_state("saved")
    proxy.down()
    status = pod.json("status")
    assert (status["state"], status["conditions"][0]["type"]) == ("saved", "store_unavailable")


@on("minio")
def test_a_sidecar_starts_in_an_outage_and_its_last_save_waits_for_the_store(site, faulty):
    pod = site.pod("pod", stop_timeout="10m")
    proxy = faulty(pod)
    pod.run("restore")
    proxy.down()
    sidecar = pod.sidecar()
    pod.write({"file": "x"}).start("flush", "--timeout", "1s").fails(TimedOut)
    sidecar.terminate()
    until(lambda: sidecar.said("Stopping"))
    proxy.up()
    sidecar.wait()
    assert trees.texts(pod.export()) == {"file": "x"}


@on("minio")
def test_a_last_save_that_fails_says_so_and_leaves_the_disk_to_be_kept(site, faulty):
    pod = site.pod("pod", stop_timeout=0)
    proxy = faulty(pod)
    sidecar = pod.up()
    proxy.down()
    pod.write({"file": "x"})
    sidecar.terminate().fails(StoreUnavailable)
    proxy.up()
    pod.cycle(wait=0)
    assert trees.texts(pod.export()) == {"file": "x"}


@on("minio")
def test_passing_faults_do_not_fail_a_save_or_a_restore(site, faulty):
    old = site.pod("old").write({"big": random.Random(4).randbytes(3 << 20)})
    new = site.pod("new")
    up, down = faulty(old), faulty(new)
    rules = [up.fault(action, "PUT", "/data/") for action in (503, "lose_reply", "cut_upload")]
    rules += [down.fault(action, "GET", "/data/", times=2) for action in (429, "cut_body")]
    old.cycle()
    new.run("restore")
    assert all(rule.hits for rule in rules)
    assert trees.describe(new.data) == trees.describe(old.data)
