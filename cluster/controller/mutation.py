"""A new pod with ridealong added. No I/O.

The pod is put back into its workload as the template, and `inject` does the rest. So the checks
are the same, and so is the name: a workload can change between the two and keep its history.
"""

import json
from collections.abc import Sequence
from datetime import datetime

from cluster.controller import names, reschedule, watched
from cluster.controller.placement import prefer_other_nodes
from cluster.controller.policy import Policy
from cluster.errors import BadManifest
from cluster.inject import caveats, state
from cluster.inject.caveats.subject import Subject
from cluster.inject.pod import inject
from cluster.inject.request import Defaults, ours
from cluster.inject.workload import KINDS, Warn, Workload, is_workload
from cluster.objects import PREFIX, Object, entries, mapping, named
from cluster.pods import Pod

_ALIKE = ("DaemonSet", "ReplicaSet", "ReplicationController", "Node")


def protect(
    pod: Object,
    owners: Sequence[Object],
    policy: Policy | None,
    defaults: Defaults,
    now: datetime,
    warn: Warn,
) -> Object:
    """Return the protected pod's metadata and spec. `owners` lists the nearest owner first."""
    if policy and policy.problem:
        raise BadManifest(f"SnapshotPolicy {policy.name} is not valid. {policy.problem}")
    own = ours(mapping(pod, "metadata", "annotations"))
    flags = {k: v for k, v in (policy.settings if policy else {}).items() if k not in own}
    original = _workload(pod, owners, "name" in own | flags, warn)
    templates = [mapping(claim, "metadata") for claim in Workload(original).claim_templates]
    if named(templates, state.NAME) and "state-volume" not in own:
        flags.setdefault("state-volume", state.NAME)  # left by an earlier `inject`
    claims = {
        volume["name"]: claim["claimName"]
        for volume in entries(mapping(pod, "spec"), "volumes")
        if (claim := mapping(volume, "persistentVolumeClaim"))
    }
    namespace = {"namespace": Workload(original).namespace}
    others = [
        {"kind": "PersistentVolumeClaim", "metadata": namespace | {"name": name}}
        for name in claims.values()
    ]

    injected = inject(original, flags, defaults, others, warn, admitting=True)
    for caveat in caveats.of_pod(Subject(injected, [], defaults.seconds)):
        warn(caveat)
    result = Workload(injected.workload).template
    if injected.gains_claim_template:  # which only a StatefulSet could; this is the same claim
        claim = {"claimName": f"{state.NAME}-{pod['metadata']['name']}"}
        result["spec"]["volumes"].append({"name": state.NAME, "persistentVolumeClaim": claim})
    if injected.gains_claim_template or injected.claim:
        lasting = next(volume for volume in injected.settings.data if volume.outlives_pod)
        result["metadata"]["annotations"][names.STATE_CLAIM_LIKE] = claims[lasting.name]
    if policy:
        result["metadata"]["annotations"][names.ORIGIN] = json.dumps(policy.origin(own))
    moves = reschedule.recent(policy.moves if policy else (), now)
    if left := sorted({move.node for move in moves if move.role == watched.role(pod)}):
        prefer_other_nodes(result["spec"], left)
    return result


def _workload(pod: Object, owners: Sequence[Object], has_name: bool, warn: Warn) -> Object:
    known = [owner for owner in owners if is_workload(owner)]
    if not known:
        if kind := (Pod(pod).controller or {}).get("kind"):
            if kind in _ALIKE:
                raise BadManifest(f"The pods of a {kind} would share a name. Use a StatefulSet.")
            if not has_name:
                raise BadManifest(
                    f"It belongs to a {kind}, so no name is known to follow it. Set "
                    f"{PREFIX}name to one that its next pod will have too, and no other."
                )
            warn(f"Make sure that no other pod of its {kind} has the same {PREFIX}name.")
        return pod | {"apiVersion": "v1", "kind": "Pod"}
    top, spec = known[-1], known[0]["spec"]
    spec = spec | {"template": {"metadata": pod["metadata"], "spec": pod["spec"]}}
    if KINDS[top["kind"]][1][1] == "jobTemplate":
        spec = top["spec"] | {"jobTemplate": {"spec": spec}}
    metadata = {key: top["metadata"][key] for key in ("name", "namespace")}
    return {key: top[key] for key in ("apiVersion", "kind")} | {"metadata": metadata, "spec": spec}
