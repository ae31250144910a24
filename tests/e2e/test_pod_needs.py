"""What a pod relies on, as far as it can be shown without a cluster."""

import itertools
import json
import re
from pathlib import Path

import pytest

from backends.errors import AccessDenied, BadSettings
from cluster.errors import ClusterUnavailable
from tests.e2e.conftest import on
from tests.support import servers
from tests.support.waiting import until

DOCS = Path(__file__).parents[2] / "docs"


@on("file")
def test_the_app_can_read_how_much_may_be_lost(site):
    old, new = site.pod("old", lease_ttl="1s", window="7m"), site.pod("new")
    old.up().kill()
    report = new.home / "report.json"

    said = json.loads(new.run("run", "cat", report, report_file=report).stdout)

    assert (said["outcome"], said["lost_window_s"]) == ("restored", 420)
    assert said["commit_time"] <= said["lost_after"] < said["at"]
    new.start("restore", report_file=new.data / "report").fails(BadSettings, "inside volume")


@on("minio")
def test_the_documented_policy_is_enough_and_keeps_teams_apart(site):
    policy = re.search(r"```json(.*?)```", (DOCS / "buckets.md").read_text(), re.DOTALL)[1]
    policy = policy.replace("BUCKET", site.bucket).replace("PREFIX/NAMESPACE", "pre/team")
    site.env |= site.server.limited_keys(policy)

    site.seed({"file": "x"})
    assert site.pod("new").run("run", "cat", site.folder / "new/data/file").stdout == "x"
    site.pod("other", name="rivals/app-0").start("restore").fails(AccessDenied)


@on("file")
@pytest.mark.parametrize("command", [("status", "-A"), ("evacuate", "n1")])
def test_a_cluster_that_cannot_be_reached_is_one_clear_line(site, command):
    pod = site.pod("pod")
    file = pod.env["KUBECONFIG"] = str(pod.home / "config")
    pod.start(*command).fails(BadSettings, file)
    with servers.reserved_port() as port:
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
            "users": [{"name": "a", "user": {"token": "dummy"}}],
        }
        Path(file).write_text(json.dumps(config))
        pod.start(*command).fails(ClusterUnavailable, f"127.0.0.1:{port}")
        pod.start(*command, "--context", "b").fails(BadSettings, "'b' not found")


@on("minio")
def test_a_request_in_the_flush_file_is_answered_and_tried_again_after_an_outage(site, faulty):
    pod = site.pod("pod", flush_file=site.folder / "request", store_timeout=1)
    proxy, sidecar = faulty(pod), pod.up()

    def answer(request, failed):
        found = sidecar.status()["requested_flush"] or {}
        return found.get("request") == request and bool(found["error"]) == failed and found

    pod.write({"file": "1"})
    proxy.down()
    (site.folder / "request").write_text("cordon 1")
    assert "unavailable" in until(lambda: answer("cordon 1", True))["error"]
    proxy.up()
    assert until(lambda: answer("cordon 1", False))["commit"] == pod.snapshots()[0]["id"]
    assert (pod.export() / "file").read_text() == "1"
    assert sidecar.status()["reported_by"] == "pod"


@on("minio")
def test_a_witness_tells_a_live_owner_from_a_dead_one_with_no_password(site):
    def told(*flags):
        return json.loads(
            site.pod(f"witness-{next(count)}", password=None).run("witness", *flags).stdout
        )

    count = itertools.count()
    assert told() == {"lease": None, "commit": None, "age_s": None}
    pod = site.seed({"file": "x"})
    assert told() == {"lease": "released", "commit": pod.snapshots()[0]["id"], "age_s": 0}
    pod.run("restore")
    assert told()["lease"] == "held"
    pod.run("restore", lease_ttl=1)
    assert until(lambda: (found := told())["lease"] == "expired" and found)["age_s"] >= 1
    pod.run("restore", lease_ttl=3)
    assert told("--watch=0")["lease"] == "expired"
