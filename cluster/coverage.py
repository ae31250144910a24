"""Which pods are meant to be protected, and what puts each at risk. No I/O."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.controller import names, watched
from cluster.controller.health import POLICY_CHANGED, UNPROTECTED, VOLUME_FAULTS, started_empty
from cluster.controller.policy import Policy, matching
from cluster.objects import PREFIX, Object, entries, mapping
from cluster.pods import Pod
from cluster.protected import version_of
from cluster.workloads import LiveWorkload

_SOUND_STATES = ("saved", "pending")
# With any of these, the next restore may fail or bring back less than it should.
_GRAVE = (*VOLUME_FAULTS, "fuzzy", "sidecar_broken", "history_damaged", "pool_low")
_BEFORE_CONTAINERS = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
_LONGEST = 600  # of an Event's message, which may go on to quote a whole pod
_SCC_REFUSAL = "unable to validate against any security context constraint"


class Risk(NamedTuple):
    code: str
    cause: str


@dataclass(frozen=True)
class StandbyCoverage:
    claim: str
    node: str | None  # None for one that no node can keep
    state: str
    lag_s: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class PodCoverage:
    namespace: str
    pod: str
    node: str | None
    status: Object | None
    error: str | None
    risk: str | None
    started_empty: bool
    note: str
    standbys: tuple[StandbyCoverage, ...] = ()
    sidecar_version: str | None = None
    plugin_version: str | None = None  # of the node's plugin, for a pod with claims


@dataclass(frozen=True)
class PodShortage:
    namespace: str
    kind: str
    name: str
    wanted: int
    existing: int
    note: str


class Coverage:
    def __init__(
        self,
        pods: Sequence[Pod],
        workloads: Sequence[LiveWorkload],
        policies: Sequence[Policy] | None,  # None if they could not be read
        *,
        whole_cluster: bool,
    ) -> None:
        self._pods = pods
        self._workloads = {workload.uid: workload for workload in workloads}
        everything = (*pods, *(workload.next_pod for workload in workloads))
        self._lacks_controller = whole_cluster and not any(map(watched.is_our_own, everything))
        self._knows_policies = policies is not None
        self._policies: defaultdict[str, list[Policy]] = defaultdict(list)
        for policy in policies or ():
            self._policies[policy.namespace].append(policy)

    def pods(self, has_our_claims: Callable[[Pod], bool] = lambda _: False) -> list[Pod]:
        """Return the pods to list. A finished pod is listed only if its last save failed."""
        return [
            pod
            for pod in self._pods
            if (pod.sidecar and not (pod.finished and pod.sidecar_exit_code == 0))
            or (not pod.finished and self._why_unprotected(pod))
            or has_our_claims(pod)
        ]

    def describe(self, pod: Pod, answer: Object | str, events: Sequence[Object]) -> PodCoverage:
        """`answer` is the status from the pod's sidecar, or the reason why there is none."""
        place = pod.namespace, pod.name, pod.node
        if isinstance(answer, str):
            risk = self._without_status(pod, answer, events)
            return PodCoverage(*place, None, risk.cause, risk.code, False, risk.cause)
        unprotected = self._why_unprotected(pod)  # though it has claims of the volume type
        found = Risk(UNPROTECTED, unprotected) if unprotected else _of_status(answer)
        found = found or (self._of_next_pod(pod) if pod.sidecar else None)
        is_new = mapping(answer, "restore").get("outcome") == "new"
        kinds = ", ".join(condition["type"] for condition in entries(answer, "conditions"))
        sentences = [
            found.cause if found else "",
            started_empty(str(answer.get("name")), answer["restore"].get("at")) if is_new else "",
        ]
        note = ": ".join(filter(None, (kinds, " ".join(filter(None, sentences)))))
        return PodCoverage(
            *place,
            status=answer,
            error=None,
            risk=found.code if found else None,
            started_empty=is_new,
            note=note,
            sidecar_version=version_of(answer) if pod.sidecar else None,
            plugin_version=next(map(version_of, mapping(answer, "claims").values()), None),
        )

    def short_of_pods(self) -> list[tuple[LiveWorkload, int]]:
        """Return the workloads that lack pods, each with the number that it has."""
        # A Job's pod that has succeeded still counts, and a failed one has to be made again.
        alive = (pod for pod in self._pods if pod.phase != "Failed")
        counts = Counter(owner.uid for pod in alive for owner in self._owners(pod))
        return [
            (workload, counts[workload.uid])
            for workload in self._workloads.values()
            if counts[workload.uid] < workload.wanted
            and not (workload.kind == "ReplicaSet" and any(self._owners(workload)))
            and self._is_meant(workload.next_pod)
        ]

    def _owners(self, owned: Pod | LiveWorkload) -> Iterator[LiveWorkload]:
        """Return the pod's owners, nearest first. No known kind nests deeper than two."""
        for _ in range(2):
            if not (owner := self._workloads.get((owned.controller or {}).get("uid", ""))):
                return
            yield (owned := owner)

    def _policy(self, pod: Pod) -> Policy | None:
        labels = mapping(pod.metadata, "labels")
        return next(iter(matching(self._policies.get(pod.namespace, ()), labels)), None)

    def _is_meant(self, pod: Pod) -> bool:
        return not watched.is_our_own(pod) and bool(pod.sidecar or pod.asks or self._policy(pod))

    def _why_unprotected(self, pod: Pod) -> str | None:
        if pod.sidecar or watched.is_our_own(pod):
            return None
        top = [*self._owners(pod)][-1:]
        replace = "Copy out what is on an emptyDir, and"
        if top and top[0].next_pod.sidecar:
            order = ", lowest number first" if top[0].kind == "StatefulSet" else ""
            return (
                f"{top[0].title} has ridealong, but this older pod has not been replaced. "
                f"{replace} delete it{order}."
            )
        for each in (pod, *(owner.next_pod for owner in top)):
            if policy := self._policy(each):
                return (
                    f"SnapshotPolicy {policy.name} selects it, but it started without ridealong. "
                    f"{replace} delete it while the controller runs."
                )
            if each.asks:
                return (
                    f"It has the annotation {PREFIX}volumes, but was not injected. {replace} run "
                    "its workload through `ridealong inject`."
                )
        return None

    def _without_status(self, pod: Pod, error: str, events: Sequence[Object]) -> Risk:
        if cause := self._why_unprotected(pod):
            return Risk(UNPROTECTED, cause)
        if pod.sidecar_runs or (not pod.sidecar and pod.has_started_a_container):
            return Risk("unreachable", error)
        # A missing Secret stops the pod's mounts, which only an Event tells of.
        event = (
            None if pod.has_started_a_container else _newest(events, pod.uid, _BEFORE_CONTAINERS)
        )
        what = "The sidecar" if pod.sidecar else "It"
        return Risk("not_running", f"{what} is not running: {event or pod.trouble}.")

    def _of_next_pod(self, pod: Pod) -> Risk | None:
        if not self._knows_policies:
            return None
        top = [*self._owners(pod)][-1:]
        if top and top[0].next_pod.sidecar:
            return None
        origin = watched.read_origin(mapping(pod.metadata, "annotations").get(names.ORIGIN))
        if origin is not None and not ((policy := self._policy(pod)) and policy.leads_to(origin)):
            cause = "Its next pod may start empty, since the policy that protected it has changed."
            return Risk(POLICY_CHANGED, cause)
        if top and not self._is_meant(top[0].next_pod):
            cause = f"{top[0].title} no longer has ridealong, so its next pod restores nothing."
            return Risk("next_pod_unprotected", f"{cause} Inject it again.")
        if top and self._lacks_controller:
            cause = "The webhook protected it, but the controller is gone, so its next pod restores"
            return Risk("next_pod_unprotected", f"{cause} nothing. Inject {top[0].title}.")
        return None


def _of_status(status: Object) -> Risk | None:
    conditions = entries(status, "conditions")
    if (state := str(status.get("state"))) not in _SOUND_STATES:
        return Risk(state, " ".join(str(each.get("message")) for each in conditions[:1]))
    grave = next((each for each in conditions if each["type"] in _GRAVE), None)
    return Risk(grave["type"], str(grave.get("message"))) if grave else None


def describe_shortage(
    workload: LiveWorkload, existing: int, events: Sequence[Object]
) -> PodShortage:
    cause = workload.refusal or _newest(events, workload.uid, ("FailedCreate", "FailedUpdate"))
    note = f"It has {existing} of {workload.wanted} pods"
    if not cause and existing and workload.kind == "StatefulSet":
        cause = "the next may be waiting for an earlier one to be ready"
    note += f": {cause.rstrip('.')}." if cause else ", and Kubernetes has not said why."
    if cause and _SCC_REFUSAL in cause:
        note += " On OpenShift, inject it with `--run-as-user assigned`."
    return PodShortage(
        workload.namespace, workload.kind, workload.name, workload.wanted, existing, note
    )


def _newest(events: Sequence[Object], uid: str, reasons: Sequence[str]) -> str | None:
    about = [
        event
        for event in events
        if mapping(event, "involvedObject").get("uid") == uid and event.get("reason") in reasons
    ]
    newest = max(
        about, key=lambda e: e.get("lastTimestamp") or e.get("eventTime") or "", default={}
    )
    return textwrap.shorten(newest.get("message", ""), _LONGEST).rstrip(".") or None
