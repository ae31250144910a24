"""Where standbys are kept, and where the next pod is steered, on a cluster in memory."""

import json
from dataclasses import replace

import pytest

from cluster.claims import names, standbys
from cluster.claims.objects import read_volume
from cluster.claims.report import NodeReport, PoolReport, StandbyReport
from cluster.controller import placement, provisioning, registration, times, watched
from cluster.controller.plan import ClaimState, ClusterState, Plan
from cluster.controller.policy import Move
from cluster.controller.polling import PollResult
from cluster.scheduling import PREFERRED, REQUIRED
from tests.claims import test_plan
from tests.controller.samples import at, metadata, owned_by
from tests.controller.test_plan import merge

NOW, GB = at(1000), 10**9
ZONE, HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
READY = StandbyReport(None, "following", 0.5, True)


class Cluster:
    """The pod web-0 runs on n1, with the claim `data`, of 1 GB."""

    def __init__(self, zones="aaa", standby="1", **spec):
        self.nodes = {
            f"n{n}": {"metadata": {"name": f"n{n}", "labels": {ZONE: z, HOST: f"n{n}"}}, "spec": {}}
            for n, z in enumerate(zones, 1)
        }
        self.volumes, self.pods, self.events, self.silent = {}, {}, {}, set()
        self.room, self.reports = dict.fromkeys(self.nodes, 10 * GB), {n: {} for n in self.nodes}
        self.images = {n: {} for n in self.nodes} | {"n1": {"data": GB}}
        self.failing_since = {}
        self.add_volume("data", standby)
        self.add_pod("web-0", "n1", ["data"], **spec)

    def add_volume(self, name, standby):
        csi = {
            "driver": names.DRIVER,
            "volumeHandle": name,
            "volumeAttributes": {"ridealong.dev/standby": standby},
        }
        spec = {"csi": csi, "claimRef": {"namespace": "team", "name": name}}
        self.volumes[name] = {"metadata": metadata(name), "spec": spec}

    def add_pod(self, name, node, claims=(), phase="Running", labels=None, **spec):
        mounted = [{"name": c, "persistentVolumeClaim": {"claimName": c}} for c in claims]
        own = metadata(name, labels=labels or {"app": "web"}, **owned_by("StatefulSet", name[:3]))
        spec |= {"nodeName": node, "containers": [{"name": "app"}], "volumes": mounted}
        self.pods[name] = {"metadata": own, "spec": spec, "status": {"phase": phase}}

    def _answer(self, node):
        if node in self.failing_since:
            return PollResult(self.failing_since[node], None, "refused", 3)
        pool = PoolReport(0, 0, 0, 0, False, self.room[node])
        report = NodeReport(node, pool, [], self.reports[node], self.images[node])
        return PollResult(NOW, volumes={}, plugin=report)

    def _read(self):
        nodes = [watched.read_node(node, watched.DRAIN_TAINTS) for node in self.nodes.values()]
        nodes = [replace(n, silent_since=NOW) if n.name in self.silent else n for n in nodes]
        volumes = {v.claim: v for v in map(read_volume, self.volumes.values())}
        return nodes, volumes, list(map(watched.read_pod, self.pods.values()))

    def plan(self, *, polled=True):
        nodes, volumes, pods = self._read()
        answers = {node: self._answer(node) for node in self.nodes if polled}
        wanted = provisioning.standbys_wanted([], volumes.values())
        claims = ClaimState(volumes, answers, {}, wanted, polled)
        return Plan(ClusterState(NOW, pods, [], nodes, [], set(), {}, {}, claims), "image", 10)

    def settle(self, claim="data", **options):
        """Returns the claim's standbys. A second plan must find nothing left to do."""
        for (kind, _), task in self.plan(**options).tasks.items():
            if kind == "standby":
                task.run(self)
        assert "standby" not in dict(self.plan(**options).tasks.keys())
        volume = read_volume(self.volumes[claim])
        assert volume.standby_labels == set(map(standbys.label, volume.standbys.nodes))
        return list(volume.standbys.nodes)

    def patch(self, path, changes):
        merge(self.volumes[path.rpartition("/")[2]], changes)

    def post(self, path, event):
        self.events[event["reason"]] = event["message"]

    def cordon(self, node, **annotations):
        self.nodes[node]["spec"]["unschedulable"] = True
        self.nodes[node]["metadata"]["annotations"] = annotations

    def steered(self, *moves, **spec):
        """What each node scores for the next pod of `data`."""
        nodes, volumes, pods = self._read()
        placement.steer(
            spec, [volumes["team", "data"]], pods, {n.name: n for n in nodes}, moves, NOW
        )
        self.spec, scores = spec, dict.fromkeys(self.nodes, 0)
        for term in spec.get("affinity", {}).get("nodeAffinity", {}).get(PREFERRED, ()):
            for node in scores:
                tests = term["preference"]["matchFields"]
                if all((node in t["values"]) == (t["operator"] == "In") for t in tests):
                    scores[node] += term["weight"]
        return list(scores.values())


def nodes_with(*tests, kind="matchExpressions"):
    written = [{"key": key, "operator": how, "values": list(values)} for key, how, *values in tests]
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{kind: written}]}}}}


def pods_with(kind, app, topology=HOST, **more):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": topology} | more
    return {"affinity": {kind: {REQUIRED: [term]}}}


FITS = {
    "anywhere": ({}, "24"),
    "a selector": ({"nodeSelector": {"disk": "2"}}, "2"),
    "In": (nodes_with(("disk", "In", "3", "4")), "4"),
    "NotIn and Exists": (nodes_with(("disk", "NotIn", "4"), ("disk", "Exists")), "2"),
    "Gt": (nodes_with(("disk", "Gt", "2")), "4"),
    "Lt on a word": (nodes_with((ZONE, "Lt", "2")), ""),
    "a name": (nodes_with(("metadata.name", "In", "n2"), kind="matchFields"), "2"),
    "a toleration": ({"tolerations": [{"key": "gpu", "value": "yes"}]}, "234"),
    "of everything": ({"tolerations": [{"operator": "Exists"}]}, "234"),
    "of another value": ({"tolerations": [{"key": "gpu", "value": "no"}]}, "24"),
    "of another effect": ({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}, "24"),
    "away from a pod": (pods_with("podAntiAffinity", "cache"), "2"),
    "away from its zone": (pods_with("podAntiAffinity", "cache", ZONE), ""),
    "of another namespace": (pods_with("podAntiAffinity", "cache", namespaces=["x"]), "24"),
    "away from its own kind": (pods_with("podAntiAffinity", "web", ZONE), "24"),
    "beside a pod": (pods_with("podAffinity", "cache"), "4"),
    "beside a missing pod": (pods_with("podAffinity", "none"), ""),
    "beside its own kind": (pods_with("podAffinity", "web"), "24"),
    "shunned by a pod": ({"labels": {"app": "noisy"}}, "2"),
}


@pytest.mark.parametrize("case", FITS)
def test_a_standby_is_only_where_the_pod_could_run(case):
    spec, expected = FITS[case]
    cluster = Cluster("aaaa", "3", **spec)
    for name, node in cluster.nodes.items():
        node["metadata"]["labels"]["disk"] = name[1]
    cluster.nodes["n2"]["spec"]["taints"] = [{"key": "spot", "effect": "PreferNoSchedule"}]
    cluster.nodes["n3"]["spec"]["taints"] = [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]
    cluster.add_pod("cache", "n4", labels={"app": "cache"}, **pods_with("podAntiAffinity", "noisy"))
    assert sorted(cluster.settle()) == [f"n{n}" for n in expected]
    assert cluster.plan().counts["standbys", "missing"] == 3 - len(expected)
    assert ("does not suit" in cluster.events.get("NoStandby", "")) == (len(expected) < 3)


def test_each_copy_takes_a_zone_of_its_own_unless_another_drivers_disk_ties_the_pod():
    assert sorted(Cluster("abbca", "2").settle())[1] == "n4"
    assert Cluster("abaa").settle() == ["n2"]
    (tied := Cluster("aabb")).add_pod("web-0", "n1", ["data", "zonal-disk"])
    assert tied.settle() == ["n2"]


def test_all_the_claims_of_pods_that_share_one_go_together_where_they_all_fit():
    cluster = Cluster("abaa")
    for name in ("log", "more"):
        cluster.add_volume(name, "0")
        cluster.images["n1"][name] = GB
    cluster.add_pod("web-0", "n1", ["data", "log"])
    cluster.add_pod("job-0", "n1", ["log", "more"])
    cluster.room |= {"n2": 2.9 * GB, "n4": 2.9 * GB}
    assert [cluster.settle(name) for name in ("data", "log", "more")] == [["n3"]] * 3


def test_room_that_was_promised_is_not_promised_again():
    cluster = Cluster("aa")
    cluster.add_volume("other", "1")
    cluster.add_pod("two-0", "n1", ["other"])
    cluster.images["n1"]["other"], cluster.room["n2"] = GB, 1.5 * GB
    assert (cluster.settle(), cluster.settle("other")) == (["n2"], [])
    assert (
        cluster.events["NoStandby"]
        == "A standby has no place: each other node has too little room."
    )


UPSETS = {
    "gone": lambda c: c.nodes.pop("n2"),
    "cordoned": lambda c: c.cordon("n2"),
    "silent": lambda c: c.silent.add("n2"),
    "about to go": lambda c: c.nodes["n2"]["spec"].update(
        taints=[{"key": "karpenter.sh/disrupted", "effect": "PreferNoSchedule"}]
    ),
    "full": lambda c: c.reports["n2"].update(data=StandbyReport(None, "no_room")),
    "long without a plugin": lambda c: c.failing_since.update(n2=at(800)),
}
NO_REASON = {
    "an upgrade": lambda c: c.failing_since.update(n2=at(950)),
    "an outage": lambda c: c.reports["n2"].update(data=StandbyReport(None, "failing")),
    "a roomier node": lambda c: c.room.update(n2=0, n3=99 * GB),
    "a lost owner": lambda c: c.silent.add("n1"),
    "no pod": lambda c: c.pods.clear(),
    "a pod that is starting there": lambda c: c.add_pod("web-0", "n2", ["data"], "Pending"),
}


@pytest.mark.parametrize("case", UPSETS | NO_REASON)
def test_a_standby_moves_only_for_a_reason(case):
    cluster = Cluster()
    cluster.room["n3"] = 9 * GB
    assert cluster.settle() == ["n2"]
    (UPSETS | NO_REASON)[case](cluster)
    cluster.room["n2"] = 0
    assert cluster.settle() == ["n3" if case in UPSETS else "n2"]


def test_a_node_that_refused_a_copy_is_not_picked_again_until_it_has_room_for_it():
    cluster = Cluster("aba")
    cluster.room["n2"] = 1.1 * GB
    assert cluster.settle() == ["n2"]
    cluster.reports["n2"]["data"] = StandbyReport(None, "no_room", needed_bytes=2 * GB)
    assert cluster.settle() == ["n3"]
    cluster.reports["n2"].clear()
    assert cluster.settle() == ["n3"]
    cluster.room["n2"] = 3 * GB
    assert cluster.settle() == ["n2"]


def test_a_new_leader_changes_nothing_and_blames_nobody_before_it_has_polled():
    cluster = Cluster(standby="2")
    assert (cluster.settle(polled=False), cluster.events) == ([], {})
    assert cluster.settle() == cluster.settle(polled=False) == ["n3", "n2"]


def test_the_old_owners_copy_is_reused():
    cluster = Cluster("aaaa")
    [standby] = cluster.settle()
    cluster.add_pod("web-0", standby, ["data"])
    cluster.room["n1"] = 2 * GB
    assert cluster.settle() == ["n1"]


def test_a_ready_copy_stays_until_a_better_placed_one_has_caught_up():
    cluster = Cluster("aab")
    cluster.failing_since["n3"] = NOW
    assert cluster.settle() == ["n2"]
    cluster.reports["n2"]["data"], cluster.failing_since = READY, {}
    assert cluster.settle() == ["n2", "n3"]
    cluster.reports["n3"]["data"] = READY
    assert (cluster.settle(), cluster.plan().counts["standbys", "ready"]) == (["n3"], 1)


def test_a_copy_that_evacuate_asks_for_lasts_until_the_pod_has_moved():
    cluster = Cluster("aa", "0")
    cluster.cordon("n1")
    assert cluster.settle() == []
    cluster.cordon("n1", **{names.WARM: "true"})
    assert cluster.settle() == ["n2"]
    cluster.pods.clear()
    assert (cluster.settle(), cluster.steered()) == (["n2"], [0, 110])
    cluster.add_pod("web-0", "n2", ["data"])
    assert (cluster.settle(), cluster.volumes["data"]["metadata"]["annotations"]) == ([], {})


@pytest.mark.parametrize(
    ("of_class", "of_claim", "count"),
    [("1", None, 1), ("1", "0", 0), ("0", " 2\n", 2), ("1", "", 1), ("1", "yes", 1), ("1", "6", 1)],
)
def test_a_claims_annotation_is_read_afresh_and_a_bad_one_is_told(of_class, of_claim, count):
    volume = replace(
        test_plan.volume("made", **{"ridealong.dev/standby": of_class}), claim_uid="uid-made"
    )
    claim = test_plan.claim(
        "made", **{} if of_claim is None else {"ridealong.dev/standby": of_claim}
    )
    assert provisioning.standbys_wanted([claim], [volume]) == {volume.id: count}
    assert provisioning.standbys_wanted([replace(claim, is_ephemeral=True)], [volume]) == {}
    event = provisioning.plan([claim], [volume], [], None, NOW).get(("ignored", "uid-made"))
    assert (
        bool(event and "write 0 to 5" in event.message) == (of_claim in ("yes", "6")) == bool(event)
    )


def test_the_next_pod_prefers_the_node_in_use_and_then_the_freshest_copy():
    cluster = Cluster("aaaa", "2")
    cluster.room["n4"] = 0
    cluster.reports["n2"]["data"] = READY
    assert (cluster.settle(), cluster.steered()) == (["n2", "n3"], [100, 0, 0, 0])
    for lose in (lambda: cluster.cordon("n1"), lambda: cluster.silent.add("n1")):
        lose()
        assert cluster.steered() == [0, 110, 80, 10]
        cluster.nodes["n1"]["spec"].clear()
    cluster.silent = {"n1", "n2"}
    assert cluster.steered() == [0, 0, 110, 10]
    cluster.silent, cluster.pods = set(), {}
    assert cluster.steered() == [100, 70, 40, 0]


@pytest.mark.parametrize(("cause", "scores"), [("node_lost", [100, 70]), ("pool_full", [0, 110])])
def test_a_node_that_was_left_is_shunned_for_its_disk_but_not_once_it_is_back(cause, scores):
    cluster = Cluster("aa")
    cluster.settle()
    move = dict.fromkeys(("pod", "uid", "role"), "") | {"node": "n1", "condition": cause}
    moved = json.dumps(move | {"at": times.stamp(NOW), "done": True})
    cluster.volumes["data"]["metadata"]["annotations"][names.MOVED] = moved
    cluster.pods["web-0"]["metadata"]["deletionTimestamp"] = "now"
    assert cluster.steered()[0] == scores[0]
    cluster.pods.clear()
    assert cluster.steered() == scores


def test_a_pod_that_a_policy_is_evicting_does_not_draw_its_successor_to_the_bad_disk():
    move = Move("web-0", "uid-web-0", "", "n1", "volume_io_error", times.stamp(NOW), done=False)
    assert Cluster("aa", "0").steered(move) == [0, 100]


def test_with_nothing_known_the_pod_is_left_alone_and_soft_anti_affinity_is_outweighed():
    cluster = Cluster("aa", "0")
    cluster.steered(affinity={"podAntiAffinity": {PREFERRED: [{"weight": 100}]}})
    assert sum(term["weight"] for term in cluster.spec["affinity"]["podAffinity"][PREFERRED]) > 200
    cluster.pods.clear()
    assert (cluster.steered(), cluster.spec) == ([0, 0], {})


@pytest.mark.parametrize("case", ["elsewhere", "beside it", "it is leaving", "it is lost"])
def test_a_pod_is_told_when_another_nodes_pod_keeps_its_claim(case):
    cluster = Cluster("aa", "0")
    cluster.add_pod("web-1", "n1" if case == "beside it" else "n2", ["data"], "Pending")
    cluster.pods["web-0"]["metadata"] |= {"deletionTimestamp": "now"} if "leaving" in case else {}
    cluster.silent = {"n1"} if "lost" in case else set()
    event = cluster.plan().tasks.get(("stranded", "uid-web-1"))
    assert bool(event and "which web-0 has on n1" in event.message) == (case == "elsewhere")


def test_the_preference_has_a_webhook_entry_that_neither_refuses_nor_long_delays_a_pod():
    entries = registration.entries([], "system", "bundle", placing=True)
    (own,) = [e for e in entries if e["clientConfig"]["service"]["path"] == "/place"]
    assert (own["failurePolicy"], own["timeoutSeconds"]) == ("Ignore", 2)
