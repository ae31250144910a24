"""Warnings about applying the injected manifest to a workload that already runs."""

import shlex
from collections.abc import Iterator

from cluster.inject import state
from cluster.inject.caveats.subject import Subject
from cluster.inject.workload import title
from cluster.objects import Object, mapping, number


def first_apply(subject: Subject) -> Iterator[str]:
    workload, injected = subject.workload, subject.injected
    if injected.gains_claim_template:
        kubectl = ["kubectl", *(["-n", workload.namespace] if workload.namespace else [])]
        orphan = shlex.join([*kubectl, "delete", "statefulset", workload.name, "--cascade=orphan"])
        first = f"{workload.name}-{number(mapping(workload.controller, 'ordinals'), 'start') or 0}"
        yield (
            f"It gains the claim template {state.NAME}, which Kubernetes forbids if the "
            f"StatefulSet exists without it. In that case run `{orphan}`, apply this, and then "
            f"delete its pods one at a time, from {first} upward. The claims keep their data. No "
            "pod is protected until you have deleted it."
        )
    fleeting = [
        v.name
        for v in subject.settings.data
        if not v.outlives_pod and v.name not in injected.saved_before
    ]
    has_history = subject.setting("on-empty") == "fail" or subject.setting("seed-from")
    if fleeting and not has_history and workload.kind not in ("Job", "CronJob"):
        yield (
            f"If it already runs unprotected, replacing its pods loses what is in "
            f"{' and '.join(fleeting)}. Use `ridealong migrate` to keep it."
        )


def replacement(subject: Subject) -> Iterator[str]:
    spec = subject.workload.controller
    strategy = mapping(spec, "updateStrategy")
    if strategy.get("type") == "OnDelete":
        yield "Under OnDelete its running pods stay as they are. Delete each to protect it."
    elif partition := number(mapping(strategy, "rollingUpdate"), "partition"):
        yield f"Its pods below the partition, {partition}, stay as they are. Lower that to 0."
    if spec.get("paused"):
        yield "It is paused, so its running pod stays as it is. Run `kubectl rollout resume`."


def jobs(subject: Subject) -> Iterator[str]:
    if subject.workload.kind in ("Job", "CronJob"):
        yield (
            "A Job succeeds even if its last save fails, and a short one never prunes its history. "
            "Run `ridealong status -A --check` before its pod is removed, and `ridealong gc` now "
            "and then."
        )


def autoscaler(subject: Subject, other: Object) -> Iterator[str]:
    most = {"HorizontalPodAutoscaler": "maxReplicas", "ScaledObject": "maxReplicaCount"}
    if not (key := most.get(str(other.get("kind")))) or not subject.is_beside(other):
        return
    workload, spec = subject.workload, mapping(other, "spec")
    target = mapping(spec, "scaleTargetRef")
    if (target.get("kind", "Deployment"), target.get("name")) != (workload.kind, workload.name):
        return
    own_names = any(part in subject.settings.name for part in ("$(POD_NAME)", "$(POD_INDEX)"))
    if number(spec, key) != 1 and not own_names:
        yield (
            f"{title(other)} can give it a second pod, which would wait for the first one's lease "
            f"and never start. Set {key} to 1, or use a StatefulSet with a name for each pod."
        )
