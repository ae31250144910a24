"""When `evacuate --drain` evicts a pod that has a claim, on a cluster in memory."""

import json

import pytest

from cluster.claims import names
from cluster.evacuate import Evacuation
from ridealong import kubernetes
from tests.kubernetes import test_evacuate
from tests.support.memory import FakeClock

PLUGIN = {
    "name": "ridealong",
    "command": ["ridealong", "csi"],
    "securityContext": {"privileged": True},
    "ports": [{"name": "ridealong", "containerPort": 1}],
}
PICKED = {"owner": "n1", "nodes": ["n2"]}


def pod(uid, node):
    found = test_evacuate.pod(uid, node, sidecar=None)
    found["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    found["status"]["containerStatuses"] = [{"name": "app", "state": {"running": {}}}]
    return found


class Cluster(test_evacuate.Cluster):
    """`copy` gives the standby's report, by the seconds since the start."""

    def __init__(self, copy, record=PICKED, taint="other"):
        super().__init__([pod("old", "n1")], [pod("new", "n2")])
        self.copy, self.record, self.taint, self.clock = copy, record, taint, FakeClock()
        self.annotations, self.evicted_at = {}, None

    @property
    def seconds(self):
        return self.clock.monotonic() - FakeClock().monotonic()

    def patch(self, path, changes):
        self.annotations |= changes.get("metadata", {}).get("annotations", {})
        return {"spec": {"taints": [{"key": self.taint}]}}

    def items(self, path, fieldSelector="", labelSelector=""):
        if path.endswith("/persistentvolumes"):
            asked = self.annotations.get(names.WARM) or self.record.get("wanted")
            notes = {names.STANDBYS: json.dumps(self.record if asked else {})}
            spec = {"csi": {"driver": names.DRIVER, "volumeHandle": "id"}}
            spec["claimRef"] = {"namespace": "team", "name": "data"}
            return [{"metadata": {"name": "pv", "uid": "pv", "annotations": notes}, "spec": spec}]
        if names.PLUGIN in labelSelector:
            return [{"metadata": {"name": "p", "namespace": "x"}, "spec": {"containers": [PLUGIN]}}]
        return super().items(path, fieldSelector) if path.endswith("/pods") else []

    def get(self, path):
        request = f"cordon {self.annotations.get(names.FLUSH)}"
        flushed = {"requested_flush": {"request": request, "commit": "c", "error": None}}
        status = test_evacuate.CLEAN | {"state": "saved"} | flushed
        standbys = {"id": {"claim": None} | copy} if (copy := self.copy(self.seconds)) else {}
        return {"volumes": [{"volume": "id", "status": status}], "standbys": standbys}

    def evict(self, namespace, pod, uid, *, dry_run):
        self.evicted_at = self.seconds
        super().evict(namespace, pod, uid, dry_run=dry_run)


def filled_after(seconds):
    def copy(now):
        if now < seconds:
            return {"state": "starting"}
        return {"state": "following", "lag_s": 2, "ready": True}

    return copy


FULL = {"state": "no_room", "error": "It does not fit."}
CASES = {
    "it fills": (Cluster(filled_after(100)), None, 100, "n2"),
    "it is there, but lacks the flush": (Cluster(filled_after(0)), None, 2, "n2"),
    "it takes half the timeout": (Cluster(filled_after(999)), None, 300.5, None),
    "it takes too long": (Cluster(filled_after(999)), 10, 10.5, None),
    "it is turned off": (Cluster(filled_after(5)), 0, 0, None),
    "a spot notice": (
        Cluster(filled_after(5), taint="aws-node-termination-handler/spot-itn"),
        None,
        0,
        None,
    ),
    "no controller": (Cluster(filled_after(0), {}), None, 25.5, None),
    "no node": (Cluster(filled_after(0), {"owner": "n1", "problem": "None fits."}), None, 0, None),
    "no room": (Cluster(lambda _: FULL), None, 25.5, None),
    "an earlier plugin": (Cluster(lambda _: None), None, 25.5, None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_pod_goes_once_its_copy_is_warm_or_will_not_be(case):
    cluster, warm_s, evicted_at, warmed = CASES[case]
    report = Evacuation(cluster, cluster.clock, "n1", 600, warm_s).run(drain=True, dry_run=False)
    assert [(pod.result, pod.warmed_node) for pod in report.pods] == [("moved", warmed)]
    assert (cluster.evicted_at, cluster.annotations.get(names.WARM)) == (evicted_at, None)


@pytest.mark.parametrize(
    ("copy", "record", "shown"),
    [
        (filled_after(0), PICKED, "n2 (2.0 s)"),
        (lambda _: FULL, PICKED, "n2 (no_room) It does not fit."),
        (lambda _: None, {"owner": "n1", "problem": "None fits."}, "missing None fits."),
    ],
)
def test_status_shows_each_standbys_node_and_lag(capsys, copy, record, shown):
    cluster = Cluster(copy, record | {"wanted": 1})
    kubernetes.status(cluster, "team", as_json=False, check=True)
    titles, line = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert (titles.endswith("STANDBY NOTE"), line.endswith(shown)) == (True, True)


def test_a_short_timeout_is_a_spot_handlers_and_warms_nothing():
    cluster = Cluster(filled_after(5))
    Evacuation(cluster, cluster.clock, "n1", 90).run(drain=True, dry_run=False)
    assert (cluster.evicted_at, cluster.pods[0]["metadata"]["name"]) == (0, "new")
