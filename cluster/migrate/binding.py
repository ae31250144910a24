"""Giving a claim's name to another PersistentVolume. Every step can be repeated."""

from backends.errors import BadSettings
from cluster.claims.objects import VOLUMES
from cluster.migrate.namespace import CLAIMS, Namespace
from cluster.migrate.record import ClaimMove
from cluster.objects import Object, mapping


def volume_of(space: Namespace, move: ClaimMove, name: str) -> Object:
    """The record is not believed, since whoever can edit it could name anyone's volume."""
    if not (volume := space.find(f"{VOLUMES}/{name}")):
        raise BadSettings(f"The PersistentVolume {name} of the claim {move.name} is gone.")
    user = mapping(volume, "spec", "claimRef")
    if user.get("namespace") != space.name or user.get("name") not in (move.name, move.staging):
        raise BadSettings(f"The PersistentVolume {name} is no longer kept for {move.name}.")
    return volume


def set_policy(space: Namespace, move: ClaimMove, name: str, policy: str) -> None:
    if volume_of(space, move, name)["spec"]["persistentVolumeReclaimPolicy"] != policy:
        space.api.patch(f"{VOLUMES}/{name}", {"spec": {"persistentVolumeReclaimPolicy": policy}})


def volumes(space: Namespace) -> dict[str, Object]:
    return {each["metadata"]["name"]: each for each in space.api.items(VOLUMES)}


def known_claim(space: Namespace, move: ClaimMove, name: str) -> Object | None:
    """The claim of that name, which must be on the old volume or on the new."""
    claim = space.find(space.path(CLAIMS, name))
    if claim and claim["spec"].get("volumeName") not in (move.old_volume, move.new_volume):
        raise BadSettings(
            f"Something else has made the claim {name} anew, and migrate leaves it alone. The "
            f"earlier data is in the PersistentVolume {move.old_volume}. Only if the new claim "
            "holds nothing that you need: stop whatever made it, delete it, and run this again."
        )
    return claim


def unbind(space: Namespace, move: ClaimMove, name: str) -> Object | None:
    """Begin to delete that claim, if it is there, and keep its volume."""
    claim = known_claim(space, move, name)
    if claim and not is_leaving(claim):
        set_policy(space, move, claim["spec"]["volumeName"], "Retain")
        space.delete(space.path(CLAIMS, name), claim)
    return claim


def bind(space: Namespace, move: ClaimMove, wanted: Object) -> None:
    """Make the claim `wanted`, on the volume that it names."""
    name, path = wanted["spec"]["volumeName"], space.path(CLAIMS, move.name)
    found = space.find(path)
    if not found or found["spec"].get("volumeName") != name or is_leaving(found):
        volume_of(space, move, name)
        in_the_way = [move.name, *[move.staging] * (name == move.new_volume)]
        for claim in list(filter(None, (unbind(space, move, each) for each in in_the_way))):
            space.await_gone(space.path(CLAIMS, claim["metadata"]["name"]), claim)
        reserved = {"name": move.name, "uid": None, "resourceVersion": None}
        space.api.patch(f"{VOLUMES}/{name}", {"spec": {"claimRef": reserved}})
        # A claim that is made sooner is passed over until Kubernetes' next round, 15 s later.
        _await_phase(space, f"{VOLUMES}/{name}", "Available")
        space.api.post(space.path(CLAIMS), wanted)
    _await_phase(space, path, "Bound")
    _await_phase(space, f"{VOLUMES}/{name}", "Bound")
    keep_field_managers(space, path, move.old)


def keep_field_managers(space: Namespace, path: str, original: Object) -> None:
    """Otherwise Helm's or kubectl's next server-side apply would conflict with our writes."""
    if managers := original["metadata"].get("managedFields"):
        space.api.patch(path, {"metadata": {"managedFields": managers}})


def is_leaving(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]


def _await_phase(space: Namespace, path: str, phase: str) -> None:
    space.until(
        lambda: mapping(space.api.get(path), "status").get("phase") == phase,
        f"{path.rpartition('/')[2]} to be {phase}",
    )
