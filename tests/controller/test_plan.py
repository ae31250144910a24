"""Plans carried out on a cluster in memory. tests/cluster has the same on a real one."""

import json
from dataclasses import replace

import pytest

from cluster.controller import names, times, watched, witness
from cluster.controller import policy as policies
from cluster.controller.health import Fault
from cluster.controller.plan import ClusterState, Plan
from cluster.controller.polling import (
    PollResult,
    ReportedCondition,
    ReportedFlush,
    ReportedRestore,
    SidecarReport,
)
from cluster.controller.reschedule import SimilarFailures
from cluster.errors import ApiError
from cluster.objects import FLUSH
from tests.controller.samples import DEFAULTS, at, metadata, owned_by, policy_object
from tests.inject.samples import inject, pod_of, workload

SPEC = pod_of(inject(workload()))
GOOD = {"lease": "expired", "commit": "c", "age_s": 100}
LOST, BROKEN = "node_lost", "volume_io_error"


class Killed(Exception):
    pass


def merge(old, changes):
    for key, value in changes.items():
        if isinstance(value, dict):
            merge(old.setdefault(key, {}), value)
        elif value is None:
            old.pop(key, None)
        else:
            old[key] = value


class Cluster:
    def __init__(self, count=1, condition=LOST, action="Reschedule", **spec):
        reactions = [{"condition": condition, "action": action, "after": "1m"}]
        self.policy = policy_object(reactions=reactions)
        self.node = {"metadata": {"name": "n1"}, "spec": {}, "status": {}}
        self.pods = {
            f"web-{n}": {
                "metadata": metadata(f"web-{n}", **owned_by("StatefulSet")),
                "spec": SPEC | {"nodeName": "n1"} | spec,
                "status": {"phase": "Running"},
            }
            for n in range(count)
        }
        self.now, self.lease_report, self.answer = (
            0,
            GOOD,
            PollResult(at(0), SidecarReport("saved")),
        )
        self.pulse = {}  # what the node's heartbeats show
        self.polled = 10**6  # the last poll, once that time has come
        self.events, self.removed, self.writes_left = {}, [], None

    def spread(self):
        """Each pod gets a node of its own, and they all fare alike."""
        for name, pod in self.pods.items():
            pod["spec"] = pod["spec"] | {"nodeName": f"node-of-{name}"}
        return self

    def fail(self, condition, since=0):
        if condition == LOST:
            ready = {"type": "Ready", "status": "Unknown"}
            self.node["status"] = {"conditions": [ready | {"lastTransitionTime": str(at(since))}]}
        else:
            conditions = (ReportedCondition(condition, str(at(since)), "It fails."),)
            self.answer = PollResult(at(0), SidecarReport("saved", conditions))
        return self

    def run(self, until):
        """A tick every 5 s, each by a controller that remembers nothing."""
        for self.now in range(self.now, until, 5):  # noqa: B020
            found = [witness.read(pod) or watched.read_pod(pod) for pod in self.pods.values()]
            node = watched.read_node(self.node, watched.DRAIN_TAINTS)
            places = (pod.node for pod in found if isinstance(pod, watched.WatchedPod))
            cluster_state = ClusterState(
                at(self.now),
                members := [pod for pod in found if isinstance(pod, watched.WatchedPod)],
                [pod for pod in found if isinstance(pod, witness.Witness)],
                [replace(node, name=name, **self.pulse) for name in {"n1", *places}],
                [policies.read(json.loads(json.dumps(self.policy)), DEFAULTS)],
                {"uid-rule"},
                {
                    pod.uid: replace(self.answer, at=at(min(self.now, self.polled)))
                    for pod in members
                },
                {},
            )
            try:
                for task in Plan(cluster_state, "image:1", 3).tasks.values():
                    task.run(self)
            except Killed:
                self.writes_left = None
        return self

    def _write(self):
        if self.writes_left == 0:
            raise Killed
        self.writes_left = self.writes_left and self.writes_left - 1

    def get(self, path):
        return self.pods[path.rpartition("/")[2]]

    def patch(self, path, changes):
        self._write()
        if "/nodes/" in path:
            merge(self.node, changes)
        else:
            merge(self.policy if path.endswith("/status") else self.get(path), changes)

    def post(self, path, body):
        self._write()
        name, place = body["metadata"]["name"], self.events if "events" in path else self.pods
        if name in place:
            raise ApiError(409, "it exists")
        place[name] = body
        if place is self.pods:
            ended = {"exitCode": 0, "message": json.dumps(self.lease_report)}
            ended = (
                ended if self.lease_report else {"exitCode": 10, "message": "The store is down."}
            )
            state = {"terminated": ended | {"finishedAt": times.stamp(at(self.now))}}
            body["metadata"] |= metadata(name, self.now)
            body["status"] = {"containerStatuses": [{"name": "ridealong", "state": state}]}

    def delete(self, path, options, how="forced"):
        self._write()
        name = self.pods.pop(path.rpartition("/")[2])["metadata"]["name"]
        self.removed += [] if "witness" in name else [(name, how)]

    def evict(self, namespace, pod, uid):
        self.delete(pod, {}, "evicted")

    @property
    def reasons(self):
        return [event["reason"] for event in self.events.values()]

    def annotations(self, name="web-0"):
        return self.pods[name]["metadata"].get("annotations", {})


@pytest.mark.parametrize(("condition", "how"), [(LOST, "forced"), (BROKEN, "evicted")])
@pytest.mark.parametrize("writes", [None, *range(9)])
def test_a_reaction_happens_once_wherever_the_controller_is_killed(condition, how, writes):
    cluster = Cluster(condition=condition).fail(condition)
    cluster.writes_left = writes
    assert cluster.run(60).removed == []
    assert cluster.run(200).removed == [("web-0", how)]
    assert cluster.reasons == [condition.title().replace("_", ""), "Rescheduled"]
    assert [move["done"] for move in cluster.policy["status"]["rescheduled"]] == [True]
    assert (cluster.pods, cluster.writes_left) == ({}, None)


@pytest.mark.parametrize(
    ("lease_report", "code"),
    [
        (GOOD | {"lease": "held"}, "lease_held"),
        (GOOD | {"age_s": 901}, "snapshot_too_old"),
        ({"lease": None, "commit": None, "age_s": None}, "no_snapshot"),
        (None, "no_witness"),
        ({"lease": "gone"}, "no_witness"),
    ],
)
def test_it_holds_until_the_store_says_that_it_is_safe(lease_report, code):
    cluster = Cluster().fail(LOST)
    cluster.lease_report = lease_report
    cluster.run(300)
    assert (cluster.removed, cluster.annotations()[names.HELD]) == ([], code)
    assert cluster.reasons == ["NodeLost", "RescheduleHeld"]
    cluster.lease_report = GOOD
    assert cluster.run(400).removed == [("web-0", "forced")]


def test_a_live_owner_goes_only_for_a_volume_fault_that_it_still_reports():
    cluster = Cluster(condition=BROKEN).fail(BROKEN).run(30)
    cluster.lease_report, cluster.answer = (
        GOOD | {"lease": "held"},
        PollResult(at(30), None, "refused", 9),
    )
    assert cluster.run(200).removed == []
    assert cluster.annotations().keys() == {
        names.CONDITION + k for k in (BROKEN, "sidecar_unreachable")
    }
    assert cluster.fail(BROKEN).run(300).removed == [("web-0", "evicted")]


def test_a_fault_counts_only_for_as_long_as_it_was_seen():
    cluster = Cluster(condition=BROKEN).fail(BROKEN)
    cluster.polled = 55
    assert cluster.run(300).removed == []


def test_old_faults_of_others_do_not_trip_the_limit():
    def mass_failure(*starts):
        found = {str(n): {LOST: Fault(at(start), "", None)} for n, start in enumerate(starts)}
        return SimilarFailures(found, []).size(LOST, at(0))

    assert (mass_failure(0, -599, 599), mass_failure(0, -601, -9999, 601)) == (3, 1)


def test_a_pod_is_warned_when_its_next_would_not_find_its_history():
    cluster, changed = Cluster(), names.CONDITION + "policy_changed"
    cluster.pods["web-0"]["metadata"]["annotations"] = {names.ORIGIN: '{"secret": "store"}'}
    for spec, warned in (
        ({"window": "5s", "settings": {"store": "s3://overridden"}}, False),
        ({"secret": "another"}, True),
        ({"secret": "store"}, False),
        ({"selector": {"matchLabels": {"not": "it"}}}, True),
    ):
        cluster.policy["spec"] |= spec
        assert (changed in cluster.run(cluster.now + 10).annotations()) == warned


def test_a_namesake_container_does_not_pass_for_protection():
    cluster = Cluster(initContainers=[], containers=[{"name": "ridealong"}, {"name": "app"}])
    assert (cluster.run(10).reasons, cluster.policy["status"]["atRisk"]) == (["Unprotected"], 1)


def test_nothing_is_deleted_without_the_opt_in_for_that_condition():
    assert Cluster(condition=BROKEN).fail(BROKEN).fail(LOST).run(300).removed == []
    noticed = Cluster(action="Notify").fail(LOST).run(300)
    assert (noticed.removed, noticed.reasons) == ([], ["NodeLost", *["FaultPersists"] * 2])


def test_pods_that_could_not_move_are_left():
    claim = {"name": "other", "persistentVolumeClaim": {"claimName": "disk"}}
    claimed, bare = Cluster(volumes=[*SPEC["volumes"], claim]), Cluster()
    del bare.pods["web-0"]["metadata"]["ownerReferences"]
    changed = Cluster()
    changed.pods["web-0"]["metadata"]["annotations"] = {names.ORIGIN: '{"secret": "former"}'}
    for cluster, code in ((claimed, "has_claim"), (bare, "no_owner"), (changed, "policy_changed")):
        assert cluster.fail(LOST).run(200).annotations()[names.HELD] == code


def test_faults_that_clear_in_time_cause_nothing_and_do_not_add_up():
    cluster = Cluster()
    for since in (0, 60, 120):
        cluster.fail(LOST, since).run(since + 55)
        assert cluster.annotations() == {names.CONDITION + LOST: times.stamp(at(since))}
        cluster.node["status"] = {}
        assert cluster.run(since + 60).annotations() == {}
    assert (cluster.removed, cluster.reasons) == ([], ["NodeLost", "Recovered"] * 3)


def test_a_move_is_withdrawn_if_the_fault_clears_first():
    cluster = Cluster().fail(LOST).run(70)
    assert [move["done"] for move in cluster.policy["status"]["rescheduled"]] == [False]
    cluster.node["status"] = {}
    assert (cluster.run(200).removed, cluster.policy["status"]["rescheduled"]) == ([], [])
    assert list(cluster.pods) == ["web-0"]


def test_the_limit_counts_those_that_were_just_moved():
    assert Cluster(4).spread().fail(LOST).run(300).reasons.count("MassFailure") == 1
    cluster = Cluster(3).spread().fail(LOST).run(100)
    cluster.pods["web-3"] = Cluster(4).pods["web-3"]
    assert (len(cluster.run(600).removed), cluster.annotations("web-3")[names.HELD]) == (
        3,
        "mass_failure",
    )
    assert len(cluster.run(800).removed) == 4


def test_a_replacement_with_the_same_fault_is_not_moved_again_at_once():
    cluster = Cluster(condition=BROKEN).fail(BROKEN).run(100)
    cluster.pods = Cluster().pods
    cluster.pods["web-0"]["metadata"]["uid"] = "second"
    assert cluster.run(300).annotations()[names.HELD] == "moved_in_vain"


def test_a_flush_is_reported_only_once_the_sidecar_confirms_that_request():
    cluster = Cluster()
    cluster.node["spec"]["unschedulable"] = True
    cluster.answer = PollResult(
        at(0), SidecarReport("saved", requested_flush=ReportedFlush("an earlier one"))
    )
    asked = cluster.run(20).annotations()[FLUSH]
    assert cluster.reasons == []
    for error in ("The store is down.", None):
        cluster.answer = PollResult(
            at(0), SidecarReport("saved", requested_flush=ReportedFlush(asked, error))
        )
        cluster.run(cluster.now + 20)
    assert cluster.reasons == ["FlushFailed", "Flushed"]
    cluster.node["spec"]["unschedulable"] = False
    assert cluster.run(100).annotations() == {}


def test_a_witness_has_the_pods_name_and_none_of_its_disks_or_labels():
    pod = Cluster().pods["web-0"]
    pod["metadata"]["labels"] = {"app": "web"}
    made = witness.make(pod, "image:2")
    env = {each["name"]: each.get("value") for each in made["spec"]["containers"][0]["env"]}
    assert (env["POD_NAME"], env["RIDEALONG_NAME"]) == ("web-0", "$(POD_NAMESPACE)/$(POD_NAME)")
    assert [volume["name"] for volume in made["spec"]["volumes"]] == ["ridealong-secret"]
    assert made["metadata"]["labels"] == {names.WITNESS: "uid-web-0"}


@pytest.mark.parametrize(("outcome", "count"), [("new", 1), ("restored", 0), ("kept", 0)])
def test_starting_empty_is_one_warning_event(outcome, count):
    cluster = Cluster()
    report = SidecarReport("saved", name="team/web-0", restore=ReportedRestore(outcome, str(at(0))))
    cluster.answer = PollResult(at(0), report)
    events = list(cluster.run(20).events.values())
    assert [(e["reason"], e["type"]) for e in events] == [("StartedEmpty", "Warning")] * count
    assert all("team/web-0 had no history" in event["message"] for event in events)

    cluster.events.clear()  # as they expire
    for cluster.answer in (PollResult(at(0)), PollResult(at(0), report)):
        assert cluster.run(cluster.now + 20).reasons == []
