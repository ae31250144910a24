"""Which claims of a workload are migrated, and what rules that out. No I/O."""

import re
from collections.abc import Iterator, Mapping, Sequence

from cluster.claims.access_modes import ACCESS_MODES
from cluster.controller.claim_tasks import bytes_of
from cluster.errors import BadManifest
from cluster.inject.workload import Workload
from cluster.migrate.manifests import class_of
from cluster.migrate.record import ClaimMove, ClaimsPlan, Replica
from cluster.migrate.workload import is_own
from cluster.objects import Object, entries, mapping
from cluster.pods import Pod


def claims_by_volume(workload: Object, claims: Sequence[Object]) -> dict[str, dict[int, Object]]:
    """For each volume of the pod, its claims by their pod's number, even if that is scaled away."""
    subject, by_name = Workload(workload), {each["metadata"]["name"]: each for each in claims}
    first = mapping(workload, "spec", "ordinals").get("start", 0)
    found: dict[str, dict[int, Object]] = {}
    for volume in entries(subject.pod, "volumes"):
        if (name := mapping(volume, "persistentVolumeClaim").get("claimName")) in by_name:
            found[volume["name"]] = {first: by_name[name]}
    for template in subject.claim_templates:
        pattern = re.escape(f"{template['metadata']['name']}-{subject.name}-") + r"(\d+)"
        matches = filter(None, (re.fullmatch(pattern, name) for name in by_name))
        found[template["metadata"]["name"]] = {int(m[1]): by_name[m[0]] for m in matches}
    return found


def replicas(
    workload: Object,
    chosen: Mapping[str, Mapping[int, Object]],
    volumes: Mapping[str, Object],
    pods: Sequence[Pod],
    size: str | None,
) -> list[Replica]:
    """The highest number first, as in a rolling update. `volumes` are the PersistentVolumes."""
    templates = {each["metadata"]["name"] for each in Workload(workload).claim_templates}
    moves: dict[int, dict[str, ClaimMove]] = {}
    for volume, claims in chosen.items():
        for number, claim in claims.items():
            name, is_shared = claim["metadata"]["name"], volume not in templates
            for problem in _problems(claim, workload, pods, is_shared=is_shared):
                raise BadManifest(
                    f"The claim {name} cannot be migrated: {problem}. To leave it as it is, name "
                    "the others with --volumes."
                )
            policy = volumes[claim["spec"]["volumeName"]]["spec"]["persistentVolumeReclaimPolicy"]
            moves.setdefault(number, {})[name] = ClaimMove(claim, policy, _size(claim, size))
    return [Replica(list(moves[number].values())) for number in sorted(moves, reverse=True)]


def _problems(
    claim: Object, workload: Object, pods: Sequence[Pod], *, is_shared: bool
) -> Iterator[str]:
    spec = claim["spec"]
    if mapping(claim, "status").get("phase") != "Bound" or "deletionTimestamp" in claim["metadata"]:
        yield "it is not bound, or is being deleted"
    if spec.get("volumeMode") == "Block":
        yield "it is a raw block device, and migrate copies files"
    for mode in set(spec["accessModes"]).difference(ACCESS_MODES):
        yield f"it is {mode}, and a ridealong claim is on one node at a time"
    if is_shared and workload["spec"]["replicas"] > 1:
        yield "several replicas share it, and a ridealong claim is on one node at a time"
    for pod in strangers(workload, [claim["metadata"]["name"]], pods):
        yield f"the pod {pod.name} has it too, so delete that pod first"


def strangers(workload: Object, claims: Sequence[str], pods: Sequence[Pod]) -> list[Pod]:
    """Even a pod that has finished keeps its claims from being deleted."""
    return [pod for pod in users(claims, pods) if not is_own(pod, workload)]


def users(claims: Sequence[str], pods: Sequence[Pod]) -> list[Pod]:
    copiers = "ridealong-migrate-"
    return [p for p in pods if set(claims) & {*p.claims()} and not p.name.startswith(copiers)]


def _size(claim: Object, asked: str | None) -> str:
    """The app may be using all that its old volume offers."""
    requested = claim["spec"]["resources"]["requests"]["storage"]
    offered = mapping(claim, "status", "capacity").get("storage", requested)
    return str(max(requested, asked or offered, key=bytes_of))


def is_exclusive(replica: Replica) -> bool:
    return any("ReadWriteOncePod" in move.old["spec"]["accessModes"] for move in replica.claims)


def steps(plan: ClaimsPlan) -> Iterator[str]:
    if plan.undoing:
        for replica in reversed(plan.replicas):
            for move in replica.claims:
                yield f"Put {move.name} back on the PersistentVolume {move.old_volume}."
        return
    for replica in (each for each in plan.replicas if each.stage != "done"):
        when = "once its pod has stopped" if is_exclusive(replica) else "while the app runs"
        for move in replica.claims:
            yield (
                f"Set the PersistentVolume {move.old_volume} to Retain. Copy {move.name} "
                f"(class {class_of(move.old) or 'none'}) to a new volume of {move.size}, {when}."
            )
        yield (
            f"Stop the pod of {' and '.join(replica.names)}, copy the rest, compare every byte and "
            f"save it. Make the claim anew in the class {plan.storage_class}, and start the pod."
        )
    if plan.old_templates:
        yield "At each stop, make the StatefulSet anew in that class, while its other pods run on."
