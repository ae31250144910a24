"""What the claims of our classes need: a volume, its growth, and its removal. No I/O."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime

from backends.errors import BadSettings
from cluster.claims import parameters, standbys
from cluster.claims.objects import ClaimedVolume
from cluster.claims.stores import Stores
from cluster.controller.claim_tasks import DeleteVolume, DestroyDue, Grow, bytes_of
from cluster.controller.provision_task import Provision
from cluster.controller.tasks import Event, Task, TaskKey
from cluster.controller.watched_claims import WatchedClaim
from cluster.objects import PREFIX, Object, mapping


def plan(
    claims: Sequence[WatchedClaim],
    volumes: Sequence[ClaimedVolume],
    classes: Sequence[Object],
    stores: Stores,
    now: datetime,
) -> dict[TaskKey, Task]:
    """No I/O: `stores` is only passed on."""
    tasks: dict[TaskKey, Task] = {}
    made = {volume.name: volume for volume in volumes}
    by_name = {each["metadata"]["name"]: each for each in classes}
    bound = {v.claim_uid: v for v in volumes if not v.is_released}
    for claim in claims:
        if volume := made.get(f"pvc-{claim.uid}"):
            if event := _ignored_annotations(claim, volume, now):
                tasks["ignored", claim.uid] = event
        elif claim.wanted and (of_class := by_name.get(claim.wanted.get("storageClassName"))):
            tasks["provision", claim.uid] = Provision(claim, of_class, stores, now)
        volume = bound.get(claim.uid)
        if volume and bytes_of(claim.storage) > bytes_of(volume.capacity):
            tasks["grow", claim.uid] = Grow(claim, volume, stores, now)
    for volume in volumes:
        if volume.is_released and volume.is_deleted_when_released:
            tasks["reclaim", volume.uid] = DeleteVolume(volume, stores)
    secrets = {mapping(each, "parameters").get("secret", "").strip() for each in classes}
    for secret in secrets | {volume.context.get("secret", "") for volume in volumes}:
        tasks["destroy", secret] = DestroyDue(secret or None, stores)
    return tasks


def standbys_wanted(
    claims: Sequence[WatchedClaim], volumes: Iterable[ClaimedVolume]
) -> dict[str, int]:
    """By the id of each volume that outlives its pod. A claim's annotation wins, if it is sound."""
    by_uid, found = {claim.uid: claim for claim in claims}, {}
    for volume in volumes:
        claim = by_uid.get(volume.claim_uid)
        if not (claim and claim.is_ephemeral):
            found[volume.id] = 0
            for given in (volume.context, claim.annotations if claim else {}):
                with suppress(KeyError, BadSettings):
                    found[volume.id] = standbys.count(given[parameters.STANDBY_IN_CONTEXT].strip())
    return found


def _ignored_annotations(claim: WatchedClaim, volume: ClaimedVolume, now: datetime) -> Event | None:
    given = parameters.annotated(claim.annotations)
    try:
        standbys.count(standby := given.pop(parameters.STANDBY, "") or "0")
    except BadSettings as error:
        message = f"{PREFIX}{parameters.STANDBY} has no effect: {error}."
        return Event(claim.reference, "AnnotationIgnored", message, standby, now)
    if late := sorted(k for k, text in given.items() if text and not _is(volume, k, text)):
        message = (
            f"{PREFIX}{late[0]} has no effect: a claim's annotations are read only when its volume "
            "is made."
        )
        return Event(claim.reference, "AnnotationIgnored", message, given[late[0]], now)
    return None


def _is(volume: ClaimedVolume, setting: str, text: str) -> bool:
    return volume.context.get(setting) in (text, text.strip("/"))
