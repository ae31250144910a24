"""The kinds of workload: where each keeps its pod, and which name follows that pod."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from backends.errors import BadSettings
from cluster.errors import BadManifest
from cluster.objects import OURS, PREFIX, Object, entries, mapping, number, text
from snapshots.repository.layout import check_name

Warn = Callable[[str], None]

_TEMPLATE = ("spec", "template")
# Kind: its API group, and the path to its pod.
KINDS = {
    "Pod": ("", ()),
    "StatefulSet": ("apps", _TEMPLATE),
    "Deployment": ("apps", _TEMPLATE),
    "Job": ("batch", _TEMPLATE),
    "CronJob": ("batch", ("spec", "jobTemplate", *_TEMPLATE)),
}
_INDEX_FIELD = {
    "StatefulSet": "metadata.labels['apps.kubernetes.io/pod-index']",
    "Job": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
}
_VARIABLE = re.compile(r"\$\((POD_NAMESPACE|POD_NAME|POD_INDEX)\)")


def is_workload(candidate: Object) -> bool:
    kind, version = candidate.get("kind"), str(candidate.get("apiVersion", ""))
    return isinstance(kind, str) and kind in KINDS and KINDS[kind][0] == version.rpartition("/")[0]


def title(candidate: Object) -> str:
    metadata = candidate.get("metadata")
    found = metadata if isinstance(metadata, dict) else {}
    return f"{candidate.get('kind')} {found.get('name') or found.get('generateName') or ''}".strip()


@dataclass(frozen=True)
class Workload:
    whole: Object

    @property
    def kind(self) -> str:
        return str(self.whole["kind"])

    @property
    def name(self) -> str:
        return text(mapping(self.whole, "metadata"), "name")

    @property
    def namespace(self) -> str:
        return text(mapping(self.whole, "metadata"), "namespace")

    @property
    def template(self) -> Object:
        return mapping(self.whole, *KINDS[self.kind][1])

    @property
    def pod(self) -> Object:
        return mapping(self.template, "spec")

    @property
    def controller(self) -> Object:
        """Return the spec that holds the pod template."""
        return mapping(self.whole, *KINDS[self.kind][1][:-1])

    @property
    def claim_templates(self) -> list[Object]:
        return entries(self.controller, "volumeClaimTemplates")

    @property
    def apps(self) -> list[Object]:
        """Every container but ours, with the main ones first."""
        early = [c for c in entries(self.pod, "initContainers") if c.get("name") not in OURS]
        return [*entries(self.pod, "containers"), *early]

    @property
    def at_once(self) -> int:
        """Return how many of the workload's pods run together."""
        if self.kind in ("Job", "CronJob"):
            together = number(self.controller, "parallelism") or 1
            return min(together, number(self.controller, "completions") or together)
        return number(self.controller, "replicas") or 1

    @property
    def index_field(self) -> str | None:
        indexed = self.controller.get("completionMode") == "Indexed"
        return _INDEX_FIELD.get("Job" if indexed else "" if self.kind == "Job" else self.kind)


def usual_name(kind: str, name: str, is_indexed: bool) -> str:
    if kind in ("Pod", "StatefulSet"):
        return "$(POD_NAMESPACE)/$(POD_NAME)"
    return f"$(POD_NAMESPACE)/{kind.lower()}/{name}" + "/$(POD_INDEX)" * is_indexed


def history_name(workload: Workload, asked: str | None, warn: Warn) -> str:
    """Return the name, with $(VARIABLES) for the kubelet. Refuse one that two pods share."""
    kind, keeps_pod_name = workload.kind, workload.kind in ("Pod", "StatefulSet")
    if not workload.name and (not asked or "$(POD_NAME)" in asked):
        raise BadManifest(
            "It has no fixed name, so each pod would start empty. Set metadata.name, or "
            f"{PREFIX}name to a name that stays the same."
        )
    owners = entries(mapping(workload.whole, "metadata"), "ownerReferences")
    if kind == "Pod" and not asked and any(owner.get("controller") for owner in owners):
        raise BadManifest(
            f"It belongs to a {owners[0].get('kind')}, whose next pod would not be protected. "
            "Inject the workload that makes it."
        )
    name = (asked or usual_name(kind, workload.name, bool(workload.index_field))).strip("/")
    try:
        check_name(_VARIABLE.sub("x", name))
    except BadSettings:
        raise BadManifest(
            f"{PREFIX}name: {name!r} is not a name. Use letters, digits, . _ - and slashes, with "
            "$(POD_NAMESPACE), $(POD_NAME) or $(POD_INDEX)."
        ) from None
    used = set(_VARIABLE.findall(name))
    if "POD_NAME" in used and not keeps_pod_name:
        raise BadManifest(
            f"The pods of a {kind} get new names, so with $(POD_NAME) in {PREFIX}name each would "
            "start empty. Leave it out."
        )
    if "POD_INDEX" in used and not workload.index_field:
        raise BadManifest(f"Its pods have no index. Take $(POD_INDEX) out of {PREFIX}name.")
    if not used & {"POD_NAME", "POD_INDEX"}:
        _refuse_sharing(workload, warn)
    return name


def _refuse_sharing(workload: Workload, warn: Warn) -> None:
    spec = workload.controller
    if workload.index_field:
        remedy = f"Put $(POD_INDEX) in {PREFIX}name, or leave that annotation out."
    elif workload.kind == "Deployment":
        remedy = "Set replicas: 1, or use a StatefulSet, which gives each its own."
    else:
        remedy = "Set parallelism: 1, or completionMode: Indexed, which gives each its own."
    if workload.at_once > 1:
        raise BadManifest(
            f"Its {workload.at_once} replicas would share one name, and a name has one writer. "
            + remedy
        )
    if workload.kind == "StatefulSet":
        warn(f"A second replica would share its name, so do not scale it up. {remedy}")
    if workload.kind == "Deployment":
        strategy = mapping(spec, "strategy")
        surge = mapping(strategy, "rollingUpdate").get("maxSurge")
        if strategy.get("type") != "Recreate" and surge not in (0, "0%"):
            raise BadManifest(
                "A RollingUpdate would deadlock: the new pod waits for the lease, and the old one "
                "keeps it until the new one is ready. Set spec.strategy to {type: Recreate}."
            )
    policy = mapping(workload.whole, "spec").get("concurrencyPolicy")
    if workload.kind == "CronJob" and policy not in ("Forbid", "Replace"):
        warn("A run that overlaps the last waits for its lease. Set concurrencyPolicy: Forbid.")
