"""The names that pods use, and that the pods of a workload would use once it has any."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cluster.controller.policy import settings_of
from cluster.controller.watched import needs_no_injection
from cluster.inject.request import variable
from cluster.inject.workload import KINDS, usual_name
from cluster.objects import PREFIX, SIDECAR, Object, entries, mapping
from cluster.pods import Pod
from cluster.selectors import Selector
from cluster.usage import containers
from cluster.usage.containers import ReadData
from cluster.usage.references import NO_NAME, ORDINAL, UNKNOWN, UNKNOWN_PART, Reference
from cluster.workloads import LiveWorkload

_INDEXES = ("apps.kubernetes.io/pod-index", "batch.kubernetes.io/job-completion-index")
_POD_NAME = "statefulset.kubernetes.io/pod-name"
# Kubernetes adds these labels to a pod, so its template lacks them.
_ADDED = re.compile(
    r"(apps|batch|statefulset)\.kubernetes\.io/.*|job-name|controller-uid"
    r"|controller-revision-hash|pod-template-(hash|generation)"
)
_ENTRY = re.compile(r"metadata\.(labels|annotations)\['(.+)'\]")
_ABOVE = {"ReplicaSet": "Deployment", "Job": "CronJob"}


@dataclass(frozen=True)
class PodSource:
    """A pod, or a workload."""

    kind: str
    whole: Object

    @property
    def namespace(self) -> str:
        return str(self.whole["metadata"]["namespace"])

    @property
    def name(self) -> str:
        return str(self.whole["metadata"]["name"])

    @property
    def title(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"

    @property
    def pod(self) -> Pod:
        is_pod = self.kind == "Pod"
        return Pod(self.whole) if is_pod else LiveWorkload(self.kind, self.whole).next_pod

    @property
    def pod_name(self) -> str:
        """A StatefulSet has every ordinal, since it may be scaled up again."""
        endings = {"Pod": "", "StatefulSet": f"-{ORDINAL}"}
        return self.name + endings.get(self.kind, f"-{UNKNOWN_PART}")

    def field(self, path: str) -> str:
        """What the downward API gives."""
        if path in ("metadata.namespace", "metadata.name"):
            return self.namespace if path == "metadata.namespace" else self.pod_name
        if entry := _ENTRY.fullmatch(path):
            added = {_POD_NAME: self.pod_name} | dict.fromkeys(_INDEXES, ORDINAL)
            otherwise = UNKNOWN_PART if entry[1] == "labels" else UNKNOWN
            given = mapping(self.pod.metadata, entry[1])
            return str(given.get(entry[2], added.get(entry[2], otherwise)))
        part, _, key = path.partition(".")
        return str(mapping(self.pod.whole, part).get(key) or UNKNOWN_PART)

    @property
    def usual_name(self) -> str | None:
        """The one that the webhook gives. None if there is none, or if the owner's rules."""
        kind, name, owner = self.kind, self.name, Pod(self.whole).controller or {}
        if owner and owner["kind"] == _ABOVE.get(kind):
            kind, name = owner["kind"], owner["name"]
        elif owner and kind == "Pod":
            return None
        spec = mapping(self.whole, "spec")
        is_indexed = (mapping(spec, "jobTemplate", "spec") or spec).get("completionMode")
        return usual_name(kind, name, is_indexed == "Indexed") if kind in KINDS else None


def references(
    source: PodSource, policies: Sequence[Object], read: ReadData, flags: Mapping[str, str]
) -> Iterator[Reference]:
    """`policies` are those of its namespace, and `flags` those that `migrate` is to inject."""
    spec = mapping(source.pod.whole, "spec")
    kinds = ("initContainers", "containers", "ephemeralContainers")
    found = [container for kind in kinds for container in entries(spec, kind)]
    if flags or not needs_no_injection(spec):
        found += (_injected(source, asked) for asked in _requests(source, policies, flags))
    for container in filter(None, found):
        yield from containers.references(
            container, source.title, source.namespace, source.field, read
        )


def _requests(
    source: PodSource, policies: Sequence[Object], flags: Mapping[str, str]
) -> Iterator[Mapping[str, str]]:
    """Every policy that selects it counts, since the one that wins may be deleted."""
    given = mapping(source.pod.metadata, "annotations")
    ours = {key: given[key].strip() for key in given if key.startswith(PREFIX)}
    own = {key.removeprefix(PREFIX): value for key, value in ours.items() if value} | dict(flags)
    selecting = [policy for policy in policies if _may_select(policy, source)]
    yield from (settings_of(policy["spec"]) | own for policy in selecting)
    if "volumes" in own and (flags or not selecting):
        yield own


def _may_select(policy: Object, source: PodSource) -> bool:
    terms = Selector.parse(policy["spec"]["selector"]).terms
    if source.kind != "Pod":
        terms = tuple(term for term in terms if not _ADDED.fullmatch(term[0]))
    return Selector(terms).matches(mapping(source.pod.metadata, "labels"))


def _injected(source: PodSource, request: Mapping[str, str]) -> Object:
    """As much of the sidecar as says where its history is."""
    if not (name := request.get("name") or source.usual_name):
        return {}
    values = {"POD_NAMESPACE": source.namespace, "POD_NAME": source.pod_name, "POD_INDEX": ORDINAL}
    return _sidecar(request, values | {variable("name"): name})


def _sidecar(request: Mapping[str, str], values: Mapping[str, str]) -> Object:
    asked = {variable(k): request[k] for k in ("store", "seed-from", "seed-store") if k in request}
    return {
        "name": SIDECAR,
        "command": ["ridealong", "sidecar"],
        "envFrom": [{"secretRef": {"name": request["secret"]}}] if "secret" in request else [],
        "env": [{"name": name, "value": value} for name, value in {**values, **asked}.items()],
    }


def of_policy(policy: Object, read: ReadData) -> Iterator[Reference]:
    """A policy needs its seed even while it selects nothing."""
    source = PodSource("SnapshotPolicy", policy)
    sidecar = _sidecar(settings_of(policy["spec"]), {variable("name"): NO_NAME})
    yield from containers.references(sidecar, source.title, source.namespace, str, read)
