"""The two signs that an owner is gone, and the taint. tests/cluster has the same on real nodes."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
from msgspec.structs import replace as edited

from backends.errors import StoreUnavailable
from cluster.controller import claim_moves, lost_nodes, names, watched
from cluster.controller.heartbeats import Heartbeats
from cluster.controller.plan import ClaimState, ClusterState, Plan
from cluster.controller.witness import watch_lease
from cluster.errors import ClusterUnavailable
from snapshots.history.head import CommitRef
from snapshots.history.lease import Lease
from tests.claims.test_plan import EXPIRED, pod, volume
from tests.controller.samples import at, metadata
from tests.controller.test_plan import LOST, Cluster
from tests.support.memory import FakeClock
from tests.support.remotes import claim, memory_remote

OURS = {"key": names.LOST_TAINT, "effect": "NoSchedule"}
THEIRS = {"key": "gpu", "effect": "NoSchedule"}


class Node:
    """Its Lease, as the API server has it and as the watch last showed it."""

    def __init__(self, term_s=40):
        self.clock, self.term_s, self.renewed, self.trouble = FakeClock(), term_s, 0, lambda: None
        self.heartbeats = Heartbeats(self, self.clock)
        self.beat()

    def lease(self):
        spec = {"renewTime": f"1999-{self.renewed}", "leaseDurationSeconds": self.term_s}
        return {"metadata": metadata("n1"), "spec": spec}

    def pages(self, *_):
        yield {"items": [self.lease()], "metadata": {"resourceVersion": "1"}}

    def get(self, path):
        self.trouble()
        return self.lease()

    def beat(self, *, seen=True):
        self.renewed += 1
        if seen:
            self.heartbeats.informer._list()
            self.heartbeats.check()
        return self

    def after(self, seconds):
        for _ in range(seconds):
            self.clock.advance(1)
            self.heartbeats.check()
        (node,) = self.heartbeats.applied_to([watched.WatchedNode("n1", None, ())])
        return "silent" if node.lost_since else "beating" if node.is_beating else "unknown"


def test_a_node_is_silent_after_15_s_of_our_own_clock_and_beats_only_once_it_is_heard():
    node = Node()
    assert [node.after(14), node.after(1), node.heartbeats.has_news] == ["unknown", "silent", True]
    assert [node.after(100), node.heartbeats.has_news] == ["silent", False]
    assert not node.beat().heartbeats._pulses["n1"].is_overdue
    assert (node.after(12), node.heartbeats._pulses["n1"].is_overdue) == ("beating", True)
    assert [node.beat().after(14), node.after(1)] == ["beating", "silent"]


def test_a_kubelet_that_renews_less_often_gets_longer():
    node = Node(term_s=120)
    assert [node.after(44), node.after(1)] == ["unknown", "silent"]


@pytest.mark.parametrize("fault", ["dead watch", "broken watch", "no answer", "late answer"])
def test_our_own_deafness_is_not_a_nodes_silence(fault):
    def refuse():
        raise ClusterUnavailable("No answer.")

    node = Node().beat()
    node.trouble = {"no answer": refuse, "late answer": lambda: node.clock.advance(9)}.get(
        fault, node.trouble
    )
    node.heartbeats.informer.fresh = fault != "broken watch"
    node.beat(seen=False) if fault == "dead watch" else None
    assert node.after(30) == "beating"
    node.trouble = lambda: None
    node.heartbeats.informer._list()
    assert [node.after(10), node.after(6)] == ["beating", "silent"]


def test_a_silent_node_is_tainted_before_its_pods_go_and_until_it_is_heard_again():
    cluster = Cluster(5)  # more than the limit, but they are one failure
    cluster.node["spec"]["taints"], cluster.pulse = [THEIRS], {"silent_since": at(0)}
    while not cluster.removed:
        tainted = OURS in cluster.node["spec"]["taints"]
        assert cluster.run(cluster.now + 6).now < 100
    assert (tainted, len(cluster.run(200).removed)) == (True, 5)
    cluster.pulse = {}  # a controller that has just started
    assert cluster.run(300).node["spec"]["taints"] == [THEIRS, OURS]
    cluster.pulse = {"is_beating": True}
    assert cluster.run(400).node["spec"]["taints"] == [THEIRS]


@pytest.mark.parametrize("case", ["lease held", "store down", "no opt-in"])
def test_silence_alone_neither_taints_nor_moves(case):
    cluster = Cluster(action="Notify" if case == "no opt-in" else "Reschedule")
    cluster.pulse = {"silent_since": at(0)}
    reports = {"lease held": cluster.lease_report | {"lease": "held"}, "store down": None}
    cluster.lease_report = reports.get(case, cluster.lease_report)
    assert (cluster.run(300).removed, cluster.node["spec"]) == ([], {})
    assert cluster.reasons.count("NodeLost") == 1


def nodes_cut_off(count, of, pods_each, limit, now):
    """How many of them a plan acts on. They fall silent a second apart, from 100."""
    nodes = [watched.WatchedNode(f"n{n}", None, ()) for n in range(of)]
    for n in range(count):
        since = at(100 + n) if now >= 100 + n else None
        nodes[n] = replace(nodes[n], silent_since=since, is_overdue=now >= 96 + n)
    volumes = [volume(f"c{n}") for n in range(count * pods_each)]
    pods = [
        replace(pod([v.claim[1]]), uid=v.uid, node=f"n{n % count}") for n, v in enumerate(volumes)
    ]
    leases = {v.uid: claim_moves.LeaseAnswer(at(now), EXPIRED) for v in volumes}
    claims = ClaimState({v.claim: v for v in volumes}, {}, leases)
    plan = Plan(ClusterState(at(now), pods, [], nodes, [], set(), {}, {}, claims), "image", limit)
    return sum(kind == "taint" for kind, _ in plan.tasks)


@pytest.mark.parametrize(
    ("count", "of", "pods_each", "first_at"),
    [
        (1, 3, 50, 100),
        (2, 3, 50, 111),
        (5, 20, 9, 111),
        (6, 20, 1, None),
        (3, 5, 2, None),
        (3, 5, 1, 111),
    ],
)
def test_nodes_that_are_cut_off_together_do_not_slip_past_the_limit(count, of, pods_each, first_at):
    acted = {now: nodes_cut_off(count, of, pods_each, 5, now) for now in range(99, 115)}
    assert next(((now, n) for now, n in acted.items() if n), None) == (
        first_at and (first_at, count)
    )


def test_one_loss_is_told_once_though_its_date_shifts():
    cluster = Cluster(action="Notify")
    for cluster.pulse in ({"silent_since": at(0)}, {"silent_since": at(1)}, {}):
        cluster.fail(LOST, 35).run(cluster.now + 10)
    assert cluster.reasons == ["NodeLost"]


def test_a_witness_gives_the_owner_a_turn_if_the_last_could_not_reach_the_store():
    cluster, watches = Cluster().fail(LOST), []
    cluster.lease_report = None
    while cluster.run(cluster.now + 6).now < 150:
        found = (
            each["spec"]["containers"][0]
            for name, each in cluster.pods.items()
            if "witness" in name
        )
        watches += [each["args"] for each in found if each["args"] not in watches]
    assert watches == [["--watch=0s"], ["--watch=15s"]]


def test_a_replica_on_a_silent_node_is_taken_out_of_the_service():
    conditions = [{"type": "PodScheduled", "status": "True"}, {"type": "Ready", "status": "True"}]
    spec = {
        "nodeName": "n1",
        "containers": [{"name": "ridealong", "command": ["ridealong", "controller"]}],
    }
    found = {"metadata": metadata("one"), "spec": spec, "status": {"conditions": conditions}}
    replica, node = watched.read_replica(found, "team"), watched.WatchedNode("n1", None, ())
    assert not lost_nodes.upkeep({"n1": node}, [replica], at(0))
    (patch,) = lost_nodes.upkeep(
        {"n1": replace(node, silent_since=at(0))}, [replica], at(0)
    ).values()
    assert [c["status"] for c in patch.changes["status"]["conditions"]] == ["True", "False"]
    assert watched.read_replica(found | {"status": patch.changes["status"]}, "team") is None
    assert watched.read_replica(found, "elsewhere") is None


def owned(age_s):
    """A name whose lease, of 60 s, was last renewed that long ago."""
    remote = memory_remote()
    lease = Lease.take(remote, None, claim("owner"))
    commit = CommitRef("0" * 16, remote.clock.now(), "checkpoint", "consistent")
    lease.update(lambda head: edited(head, commit=commit, catalog=("0" * 64,)))
    remote.clock.advance(age_s)
    return remote, lease


@pytest.mark.parametrize(
    ("age_s", "least_s", "renewed_at", "expected"),
    [
        (70, 0, None, ("expired", 0)),
        (50, 0, None, ("expired", 10)),
        (0, 0, None, ("held", 45)),
        (50, 0, 4, ("held", 4)),
        (70, 15, None, ("expired", 15)),
        (70, 15, 9, ("held", 9)),
    ],
)
def test_a_witness_watches_until_the_lease_is_renewed_or_expires(
    age_s, least_s, renewed_at, expected
):
    remote, lease = owned(age_s)
    clock, began = remote.clock, remote.clock.monotonic()

    def sleep(seconds):
        clock.advance(seconds)
        if clock.monotonic() - began == renewed_at:
            lease.update(lambda head: head)

    clock.sleep = sleep
    assert (watch_lease(remote, least_s).lease, clock.monotonic() - began) == expected


def test_an_outage_in_the_middle_of_a_watch_gives_the_owner_a_turn():
    remote, _ = owned(50)
    clock, read, delays = remote.clock, remote.store.get_versioned, iter([0, 30])
    began = clock.monotonic()
    remote.store.get_versioned = lambda key: clock.advance(next(delays, 0)) or read(key)
    assert (watch_lease(remote, 0).lease, clock.monotonic() - began) == ("expired", 45.5)


def test_after_an_outage_a_claims_expired_lease_counts_only_once_its_owner_has_had_a_turn():
    (remote, _), answers, subject = owned(100), {}, volume()

    def hold(seconds, *, down=False):
        def opened(context):
            if down:
                raise StoreUnavailable("It is down.")
            return remote, {}

        task = claim_moves.AskStore(subject, 0, at(seconds), SimpleNamespace(open=opened), answers)
        with pytest.raises(StoreUnavailable) if down else nullcontext():
            task.run(None)
        found = claim_moves.hold([subject], LOST, 900, answers, at(seconds))
        return found and found.code

    found = [hold(0), hold(1, down=True), hold(10), hold(24), hold(25)]
    assert found == [False, "no_witness", "lease_held", "lease_held", False]
