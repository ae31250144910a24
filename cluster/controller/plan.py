"""Deciding what to do about the cluster's current state. No I/O, and no memory.

The progress of each reaction is stored in the cluster: in annotations, a witness pod and the
policy's status. So a new leader carries on where the last one stopped.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from datetime import datetime

from cluster.claims.objects import ClaimedVolume
from cluster.controller import (
    claim_health,
    claim_moves,
    health,
    lost_nodes,
    names,
    placement,
    reschedule,
    summary,
    times,
)
from cluster.controller.annotations import PodAnnotations
from cluster.controller.claim_moves import LeaseAnswer, MovePod
from cluster.controller.health import NODE_LOST, Fault
from cluster.controller.policy import Move, Policy, matching
from cluster.controller.polling import PollResult
from cluster.controller.reschedule import RescheduleHold
from cluster.controller.standby_choice import Layout, Pools
from cluster.controller.standby_plan import StandbyPlan
from cluster.controller.summary import PolicyTotals
from cluster.controller.tasks import Delete, Evict, MakeClaim, StartWitness, Task, TaskKey
from cluster.controller.watched import WatchedNode, WatchedPod, WatchedReplica
from cluster.controller.witness import Witness
from snapshots.history.lease import OWNERS_TURN_S

_Diagnosis = tuple[WatchedPod, Policy | None, dict[str, Fault]]


@dataclass(frozen=True)
class ClaimState:
    """What is known of the volume type."""

    volumes: Mapping[tuple[str, str], ClaimedVolume] = field(default_factory=dict)  # by claim
    plugins: Mapping[str, PollResult] = field(default_factory=dict)  # by node
    leases: Mapping[str, LeaseAnswer] = field(default_factory=dict)  # by the volume's UID
    standbys_wanted: Mapping[str, int] = field(default_factory=dict)  # by the volume's id
    all_polled: bool = True  # each plugin has been asked at least once


@dataclass(frozen=True)
class ClusterState:
    now: datetime
    pods: Sequence[WatchedPod]
    witnesses: Sequence[Witness]
    nodes: Sequence[WatchedNode]
    policies: Sequence[Policy]
    registered: Set[str]  # the policies whose pods the webhook gets
    answers: Mapping[str, PollResult]
    failures: Mapping[TaskKey, str]  # why a task last failed
    claims: ClaimState = field(default_factory=ClaimState)
    replicas: Sequence[WatchedReplica] = ()

    def with_claims(self) -> "ClusterState":
        """The same, with each pod's volumes, and its plugin's part in its answer."""
        if not self.claims.volumes:
            return self
        pods, answers = [claim_health.with_volumes(p, self.claims.volumes) for p in self.pods], {}
        for pod in pods:
            plugin = self.claims.plugins.get(pod.node or "")
            if answer := claim_health.answer(pod, self.answers.get(pod.uid), plugin):
                answers[pod.uid] = answer
        return replace(self, pods=pods, answers=answers)


class Plan:
    def __init__(self, state: ClusterState, image: str, most_failing: int) -> None:
        self._state = state = state.with_claims()
        self._image = image
        self._most_failing = most_failing
        self._nodes = {node.name: node for node in state.nodes}
        self._witnesses = {(each.namespace, each.about): each for each in state.witnesses}
        self._totals = {policy.uid: PolicyTotals() for policy in state.policies}
        self.tasks: dict[TaskKey, Task] = {}
        self.counts: Counter[tuple[str, str]] = Counter()  # for the metrics
        self.to_ask: list[ClaimedVolume] = []  # whose heads the next plan needs

        cases = self._diagnose()
        last_moves = filter(None, map(claim_moves.last_move, state.claims.volumes.values()))
        of_claims = {move.uid: move for move in last_moves}.values()
        of_policies = (move for policy in state.policies for move in policy.moves)
        moved = reschedule.recent((*of_policies, *of_claims), state.now)
        faults, places = {p.uid: f for p, _, f in cases}, {p.uid: p.node or "" for p in state.pods}
        self._similar = reschedule.SimilarFailures(faults, moved)
        self._similar_by_node = reschedule.SimilarFailures(faults, moved, places)

        for case in cases:
            self._plan_pod(*case)
        self.tasks |= lost_nodes.upkeep(self._nodes, state.replicas, state.now)
        if state.claims.volumes:
            self._plan_copies()
        for witness in self._witnesses.values():
            self.tasks["dismiss", witness.uid] = Delete(witness)
        pods = {pod.uid: pod for pod in state.pods}
        for policy in state.policies:
            totals, registered = self._totals[policy.uid], policy.uid in state.registered
            if patch := summary.patch(policy, totals, pods, registered, state.now):
                self.tasks["status", policy.uid] = patch

    def _plan_copies(self) -> None:
        state, claims = self._state, self._state.claims
        volumes = list(claims.volumes.values())
        where = Layout(self._nodes, state.pods), Pools(claims.plugins, volumes, state.now)
        standbys = StandbyPlan(
            *where, volumes, claims.standbys_wanted, state.now, all_polled=claims.all_polled
        )
        self.tasks |= standbys.tasks
        self.counts.update(standbys.counts)
        self.tasks.update(placement.stranded(state.pods, self._nodes, state.now))

    def _diagnose(self) -> list[_Diagnosis]:
        state = self._state
        cases: list[_Diagnosis] = []
        by_namespace: defaultdict[str, list[Policy]] = defaultdict(list)
        for policy in state.policies:
            by_namespace[policy.namespace].append(policy)
        for pod in state.pods:
            policies = matching(by_namespace.get(pod.namespace, ()), pod.labels)
            for loser in policies[1:]:
                self._totals[loser.uid].overridden += 1
            if pod.protected or pod.volumes or pod.asks or policies:
                first, node = next(iter(policies), None), self._nodes.get(pod.node or "")
                found = health.faults(pod, first, node, state.answers.get(pod.uid), state.now)
                cases.append((pod, first, found))
            elif pod.annotations:
                cases.append((pod, None, {}))
        return cases

    def _plan_pod(self, pod: WatchedPod, policy: Policy | None, found: dict[str, Fault]) -> None:
        state = self._state
        annotations, answer = PodAnnotations(pod, state.now), state.answers.get(pod.uid)
        at_risk = health.is_at_risk(found, answer)
        self.counts["pods", "protected"] += pod.protected or bool(pod.volumes)
        self.counts["pods", "at_risk"] += at_risk
        for kind in found:
            self.counts["conditions", kind] += 1
        annotations.faults(found)
        if pod.protected or pod.volumes:
            annotations.start(answer)
            annotations.flush(self._nodes.get(pod.node or ""), answer)
        if event := claim_health.saved_apart(pod, state.now):
            self.tasks["apart", pod.uid] = event
        if pod.awaited_claim:
            self.tasks["claim", pod.uid] = MakeClaim(pod.namespace, *pod.awaited_claim)
        if policy:
            totals = self._totals[policy.uid]
            totals.matched += 1
            totals.protected += pod.protected
            totals.at_risk += at_risk
            for kind in reschedule.due(policy, "Notify", found):
                annotations.notify(kind, found[kind], policy.reference)
                self.counts["notified", kind] += 1
        if policy and (cause := reschedule.cause(pod, policy, found)):
            hold = self._reschedule(pod, policy, cause, found[cause])
            self._note_hold(pod, annotations, hold, found[cause])
        elif pod.volumes and not policy and (cause := claim_moves.cause(pod, found)):
            hold = self._move_for_claims(pod, cause, found[cause])
            self._note_hold(pod, annotations, hold, found[cause])
        if patch := annotations.patch():
            self.tasks["annotate", pod.uid] = patch

    def _note_hold(
        self,
        pod: WatchedPod,
        annotations: PodAnnotations,
        hold: RescheduleHold | None,
        fault: Fault,
    ) -> None:
        if hold:
            annotations.hold(hold, fault)
        else:
            annotations.keep(names.HELD)  # while the next answer is on its way
        if code := hold.code if hold else pod.annotations.get(names.HELD):
            self.counts["held", code] += 1

    def _mass_failure(self, cause: str, fault: Fault) -> int | None:
        alike = self._similar.size(cause, fault.since)
        if alike <= self._most_failing:
            return None
        if cause != NODE_LOST:
            return alike
        lost = self._similar_by_node.size(cause, fault.since)
        is_most_of_the_cluster = lost > max(2, len(self._nodes) / 2)
        return lost if lost > self._most_failing or is_most_of_the_cluster else None

    def _held_by_claims(
        self, pod: WatchedPod, cause: str, most_age_s: int
    ) -> RescheduleHold | bool:
        self.to_ask += pod.volumes
        state = self._state
        return claim_moves.hold(pod.volumes, cause, most_age_s, state.claims.leases, state.now)

    def _move_for_claims(self, pod: WatchedPod, cause: str, fault: Fault) -> RescheduleHold | None:
        state, mass_failure = self._state, self._mass_failure(cause, fault)
        moves = filter(None, map(claim_moves.last_move, pod.volumes))
        if obstacle := reschedule.obstacle(pod, None, moves, cause, mass_failure, state.now):
            return obstacle
        if held := self._held_by_claims(pod, cause, claim_moves.MOST_AGE_S):
            return None if held is True else held
        place = pod.role or "", pod.node or ""
        move = Move(pod.name, pod.uid, *place, cause, times.stamp(state.now), done=True)
        return self._replace(pod, cause, MovePod(pod, cause, move, state.now))

    def _replace(self, pod: WatchedPod, cause: str, removal: Task) -> RescheduleHold | None:
        """A lost node is tainted first, or the next pod might be sent to it."""
        if cause == NODE_LOST:
            node = self._nodes[pod.node or ""]
            if lost_nodes.more_may_follow(node, self._state.nodes, self._state.now):
                return None
            if taint := lost_nodes.taint(node):
                return self._attempt(("taint", node.name), taint)
        return self._attempt(("replace", pod.uid), removal)

    def _attempt(self, key: TaskKey, task: Task) -> RescheduleHold | None:
        self.tasks[key], refusal = task, self._state.failures.get(key)
        return RescheduleHold("refused", refusal.rstrip(".")) if refusal else None

    def _reschedule(
        self, pod: WatchedPod, policy: Policy, cause: str, fault: Fault
    ) -> RescheduleHold | None:
        now, totals = self._state.now, self._totals[policy.uid]
        witness = self._witnesses.get((pod.namespace, pod.uid))
        step = reschedule.step(pod, policy, cause, self._mass_failure(cause, fault), witness, now)
        held = step.do != "nothing" and self._held_by_claims(pod, cause, policy.most_age_s)
        if held and step.do == "replace":
            step = reschedule.RescheduleStep("wait", None if held is True else held)
        decided = next(
            (m for m in policy.moves if (m.uid, m.condition, m.done) == (pod.uid, cause, False)),
            None,
        )
        if step.do in ("wait", "replace"):
            del self._witnesses[pod.namespace, pod.uid]  # the rest are dismissed
        refusal = None
        if step.do == "ask" and witness is None:
            watch_s = OWNERS_TURN_S if pod.annotations.get(names.HELD) == "no_witness" else 0
            start = StartWitness(pod, self._image, watch_s if cause == NODE_LOST else None)
            refusal = self._attempt(("ask", pod.uid), start)
        if step.do == "replace" and decided:
            refusal = self._replace(pod, cause, Delete(pod) if cause == NODE_LOST else Evict(pod))
        elif step.do == "replace":
            place = pod.role or "", pod.node or ""
            decided = Move(pod.name, pod.uid, *place, cause, times.stamp(now), done=False)
        if decided and not step.hold:
            totals.moves.append(decided)
        if step.hold and step.hold.code == "mass_failure":
            totals.halt = f"Nothing is rescheduled: {step.hold.reason}."
        return refusal or step.hold
