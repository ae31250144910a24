"""The fields that the controller keeps of each pod and node. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime

import msgspec

from cluster import scheduling
from cluster.claims.names import WARM
from cluster.claims.objects import ClaimedVolume, plugin_address
from cluster.controller import names, times
from cluster.inject import state
from cluster.inject.containers import REQUESTS_MOUNT
from cluster.objects import FLUSH, RESTORE, SIDECAR, Object, entries, mapping, named
from cluster.pods import Pod
from cluster.scheduling import Constraints

# What autoscalers and spot handlers put on a node that is about to go.
SPOT_TAINTS = (
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/spot-itn",
)
DRAIN_TAINTS = (
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    *SPOT_TAINTS,
    "aws-node-termination-handler/asg-lifecycle-termination",
    "aws-node-termination-handler/scheduled-maintenance",
    "aws-node-termination-handler/rebalance-recommendation",
)
_OWN = (["ridealong", "controller"], ["ridealong", "witness"])
_MANAGED = (names.CONDITION, names.NOTIFIED, names.HELD, names.FLUSHED, names.STARTED_EMPTY, FLUSH)


@dataclass(frozen=True, slots=True)
class WatchedNode:
    name: str
    not_ready_since: datetime | None
    drain_signs: tuple[str, ...]
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Object, ...] = ()
    version: str = ""
    wants_warming: bool = False
    # These come from its heartbeats. None is set until this process has seen enough.
    silent_since: datetime | None = None
    is_beating: bool = False
    is_overdue: bool = False

    @property
    def lost_since(self) -> datetime | None:
        return min(filter(None, (self.not_ready_since, self.silent_since)), default=None)

    @property
    def is_tainted_as_lost(self) -> bool:
        return any(taint["key"] == names.LOST_TAINT for taint in self.taints)

    @property
    def is_open(self) -> bool:
        return not (self.lost_since or self.drain_signs or self.is_tainted_as_lost)

    @property
    def zone(self) -> str | None:
        return self.labels.get("topology.kubernetes.io/zone")


@dataclass(frozen=True, slots=True)
class WatchedReplica:
    """A pod of the controller that is marked as ready."""

    path: str
    node: str
    version: str
    conditions: tuple[Object, ...]


@dataclass(frozen=True, slots=True)
class WatchedPlugin:
    node: str
    address: tuple[str, int]


@dataclass(frozen=True, slots=True)
class WatchedPod:
    namespace: str
    name: str
    uid: str
    created: datetime
    labels: Mapping[str, str]
    node: str | None
    protected: bool
    asks: bool  # its annotations ask for protection
    origin: Mapping[str, str] | None  # None unless a policy protected it
    address: tuple[str, int] | None
    started: bool  # the sidecar has been ready, so it should answer polls
    leaving: bool
    annotations: Mapping[str, str]  # the annotations that the controller keeps
    role: str | None  # None if nothing would replace it elsewhere
    keeps_name: bool
    claims: tuple[str, ...]  # the claims that the pod may write
    takes_requests: bool
    awaited_claim: tuple[str, str] | None  # for its state folder, and the claim to model it on
    all_claims: tuple[str, ...] = ()  # with those that are read-only or ephemeral
    volumes: tuple[ClaimedVolume, ...] = ()  # of the volume type; a plan fills this in
    constraints: Constraints = (
        scheduling.UNCONSTRAINED
    )  # only of a pod with claims or anti-affinity

    @property
    def path(self) -> str:
        return f"{names.core(self.namespace, 'pods')}/{self.name}"

    @property
    def reference(self) -> Object:
        kind = {"apiVersion": "v1", "kind": "Pod"}
        return kind | {"namespace": self.namespace, "name": self.name, "uid": self.uid}


def read_node(found: Object, taints: Collection[str]) -> WatchedNode:
    spec, conditions = mapping(found, "spec"), entries(mapping(found, "status"), "conditions")
    lost = [c for c in conditions if c["type"] == "Ready" and c["status"] != "True"]
    signs = sorted({taint["key"] for taint in entries(spec, "taints")}.intersection(taints))
    return WatchedNode(
        found["metadata"]["name"],
        times.parse(lost[0].get("lastTransitionTime")) if lost else None,
        ("cordon", *signs) if spec.get("unschedulable") else tuple(signs),
        mapping(found, "metadata", "labels"),
        tuple(entries(spec, "taints")),
        found["metadata"].get("resourceVersion", ""),
        bool(spec.get("unschedulable")) and WARM in mapping(found, "metadata", "annotations"),
    )


def needs_no_injection(spec: Object) -> bool:
    """Whether the pod is already protected or is the controller's own, as in the webhook's CEL."""
    return any(named(entries(spec, kind), SIDECAR) for kind in ("initContainers", "containers"))


def is_our_own(pod: Pod) -> bool:
    """Whether the pod is the controller, a witness or a node's plugin."""
    containers = entries(mapping(pod.whole, "spec"), "containers")
    return (named(containers, SIDECAR) or {}).get("command") in _OWN or pod.is_plugin


def role(pod: Object) -> str | None:
    owner = Pod(pod).controller
    if owner is None or owner["kind"] in ("DaemonSet", "Node"):
        return None
    return f"{owner['uid']}/{pod['metadata']['name'] if owner['kind'] == 'StatefulSet' else ''}"


def read_plugin(found: Object, namespace: str) -> WatchedPlugin | None:
    pod = Pod(found)
    address = plugin_address(pod) if pod.namespace == namespace and not pod.finished else None
    return WatchedPlugin(pod.node, address) if pod.node and address else None


def read_replica(found: Object, namespace: str) -> WatchedReplica | None:
    pod = Pod(found)
    own = named(entries(mapping(found, "spec"), "containers"), SIDECAR) or {}
    if not (pod.namespace == namespace and own.get("command") == _OWN[0] and pod.serving):
        return None
    conditions = tuple(entries(mapping(found, "status"), "conditions"))
    return WatchedReplica(pod.path, pod.node or "", pod.metadata["resourceVersion"], conditions)


def read_pod(found: Object) -> WatchedPod | None:
    pod, spec, status = Pod(found), mapping(found, "spec"), mapping(found, "status")
    protected = bool(pod.sidecar and named(entries(spec, "initContainers"), RESTORE))
    if pod.finished or is_our_own(pod):
        return None
    annotations = mapping(pod.metadata, "annotations")
    claims = {v["name"]: mapping(v, "persistentVolumeClaim") for v in entries(spec, "volumes")}
    sidecar = named(entries(status, "initContainerStatuses"), SIDECAR) or {}
    started = bool(sidecar.get("started")) or status.get("phase") == "Running"
    own, like = claims.get(state.NAME, {}).get("claimName"), annotations.get(names.STATE_CLAIM_LIKE)
    awaits = own and not started and like and {"claimName": like} in claims.values()
    matters = pod.claims() or mapping(spec, "affinity", "podAntiAffinity").get(scheduling.REQUIRED)
    return WatchedPod(
        pod.namespace,
        pod.name,
        pod.uid,
        datetime.fromisoformat(pod.metadata["creationTimestamp"]),
        mapping(pod.metadata, "labels"),
        pod.node,
        protected,
        pod.asks,
        read_origin(annotations.get(names.ORIGIN)),
        (status["podIP"], pod.port) if protected and pod.port and status.get("podIP") else None,
        started,
        pod.leaving,
        {key: value for key, value in annotations.items() if key.startswith(_MANAGED)},
        role(found),
        (pod.controller or {}).get("kind") == "StatefulSet",
        tuple(c["claimName"] for c in claims.values() if c and not c.get("readOnly")),
        REQUESTS_MOUNT["name"] in claims,
        (str(own), str(like)) if awaits else None,
        tuple(pod.claims()),
        constraints=scheduling.read(spec, pod.namespace) if matters else scheduling.UNCONSTRAINED,
    )


def read_origin(text: str | None) -> dict[str, str] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, str]) if text else None
    except ValueError:
        return None
