"""Making the volume that a claim waits for."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from backends.clock import Clock
from backends.errors import BadSettings
from cluster.api import Api
from cluster.claims import access_modes, names, parameters, provision, sources, volume_snapshots
from cluster.claims.errors import StillWorking
from cluster.claims.ledger import VolumeEntry
from cluster.claims.modes import as_setting, is_block
from cluster.claims.objects import PROVISIONED_BY, VOLUMES, read_volume
from cluster.claims.parameters import KUBERNETES
from cluster.claims.sources import Source
from cluster.claims.stores import Stores
from cluster.controller.claim_tasks import as_quantity, bytes_of, reporting
from cluster.controller.tasks import CONFLICT, GONE, Event, unless
from cluster.controller.watched_claims import WatchedClaim
from cluster.objects import Object, mapping
from snapshots.errors import NameTaken
from volumes.host.keyed_lock import KeyedLock

_SNAPSHOTS = "snapshot.storage.k8s.io"
_NOT_SUPPORTED = ("selector", "volumeAttributesClassName")
_WAIT = timedelta(seconds=20)  # for a source's owner; other claims may be waiting
_NAMING = KeyedLock()  # two claims may ask for one name at once


def checked_settings(claim: WatchedClaim, of_class: Object, stores: Stores) -> dict[str, str]:
    spec, given = claim.wanted or {}, mapping(of_class, "parameters")
    for mode in spec.get("accessModes", ()):
        access_modes.require_access_mode(mode)
    if not (block := spec.get("volumeMode") == "Block"):
        access_modes.require_filesystem(given.get(f"{KUBERNETES}fstype", ""))
        access_modes.mount_options(of_class.get("mountOptions") or ())
    for key in filter(spec.get, _NOT_SUPPORTED):
        raise BadSettings(f"The claim's {key} is not supported. Make the claim without it.")
    if of_class.get("allowedTopologies"):
        raise BadSettings("The class has allowedTopologies, but its volumes can be on any node.")
    for key in (key for key in given if key.startswith(KUBERNETES) and "secret" in key):
        raise BadSettings(f"The class's parameter {key} is not used. Name the Secret in `secret`.")
    of_claim = parameters.of_claim(claim.annotations, stores.parsers)
    of_claim.pop(parameters.STANDBY, None)  # so that removing the annotation undoes it
    return (
        parameters.of_class(given, stores.parsers)
        | ({"naming": "volume"} if claim.is_ephemeral and "naming" in given else {})
        | of_claim
        | as_setting(block=block)
        | {"claim": f"{claim.namespace}/{claim.stands_in_for[:253] or claim.name}"}
    )


@dataclass(frozen=True)
class Provision:
    claim: WatchedClaim
    of_class: Object
    stores: Stores = field(compare=False)
    at: datetime = field(compare=False)

    def run(self, api: Api) -> None:
        claim, name = self.claim, f"pvc-{self.claim.uid}"
        with reporting(api, claim, "ProvisioningFailed", self.at):
            settings = checked_settings(claim, self.of_class, self.stores)
            id_ = provision.volume_id(claim.namespace, name)
            request = provision.Request(id_, settings, bytes_of(claim.storage))
            with _NAMING.held(request.name):
                made = provision.made_before(self.stores, request) or self._make(api, request)
                with unless(CONFLICT):
                    api.post(VOLUMES, self._volume(name, id_, made))
        message = f"Made {name}, whose history is {made.context['name']}."
        Event(claim.reference, "Provisioned", message, "", self.at, warning=False).run(api)

    def _make(self, api: Api, request: provision.Request) -> VolumeEntry:
        if request.name != request.id:
            released = _released_volumes(api, request.name, request.settings.get("secret"))
            request = replace(request, after_a_deleted_claim=bool(released))
        ends_at = Clock().now() + _WAIT
        request = replace(request, source=self._source(api))
        return provision.provision(self.stores, request, lambda _: Clock().now() < ends_at)

    def _source(self, api: Api) -> Source | None:
        spec, namespace = self.claim.wanted or {}, self.claim.namespace
        if not (given := spec.get("dataSourceRef") or spec.get("dataSource")):
            return None
        if (given.get("namespace") or namespace) != namespace:
            raise BadSettings("The claim's data source must be in its own namespace.")
        kind = given.get("apiGroup") or "", given["kind"]
        if kind == (_SNAPSHOTS, "VolumeSnapshot"):
            return volume_snapshots.as_source(self.stores, _handle(api, namespace, given["name"]))
        if kind != ("", "PersistentVolumeClaim"):
            raise BadSettings("A data source must be a PersistentVolumeClaim or a VolumeSnapshot.")
        for volume in filter(None, map(read_volume, api.items(VOLUMES))):
            if volume.claim == (namespace, given["name"]) and not volume.is_released:
                remote = self.stores.briefly(volume.context)
                return sources.of_volume(remote, volume.id, volume.context)
        raise StillWorking(f"The data source {given['name']} is not a bound claim of ridealong.")

    def _volume(self, name: str, id_: str, made: VolumeEntry) -> Object:
        block = is_block(made.context)
        csi = {"driver": names.DRIVER, "volumeHandle": id_} | ({} if block else {"fsType": "ext4"})
        return {
            "metadata": {"name": name, "annotations": {PROVISIONED_BY: names.DRIVER}},
            "spec": {
                "capacity": {"storage": as_quantity(made.size)},
                "accessModes": (self.claim.wanted or {})["accessModes"],
                "volumeMode": "Block" if block else "Filesystem",
                "claimRef": self.claim.reference,
                "storageClassName": self.of_class["metadata"]["name"],
                "persistentVolumeReclaimPolicy": self.of_class.get("reclaimPolicy", "Delete"),
                "mountOptions": self.of_class.get("mountOptions") or [],
                "csi": csi | {"volumeAttributes": made.context},
            },
        }


def _released_volumes(api: Api, name: str, secret: str | None) -> int:
    """How many PersistentVolumes have the name. Raises if any of them is in use."""
    volumes = filter(None, map(read_volume, api.items(VOLUMES)))
    same = [v for v in volumes if (v.context["name"], v.context.get("secret")) == (name, secret)]
    for volume in (volume for volume in same if not volume.is_released):
        raise NameTaken(
            f"The claim {volume.claim[1]} has {name}. Delete that claim first, or ask for a "
            "copy with ridealong.dev/seed-from."
        )
    return len(same)


def _handle(api: Api, namespace: str, name: str) -> str:
    """Both sides must agree on the binding, since a snapshot's author can name any content."""
    base = f"/apis/{_SNAPSHOTS}/v1"
    with unless(GONE):
        snapshot = api.get(f"{base}/namespaces/{namespace}/volumesnapshots/{name}")
        status = mapping(snapshot, "status")
        if status.get("readyToUse") and (bound := status.get("boundVolumeSnapshotContentName")):
            content = api.get(f"{base}/volumesnapshotcontents/{bound}")
            if content["spec"]["driver"] != names.DRIVER:
                raise BadSettings(f"The VolumeSnapshot {name} is another driver's.")
            agrees = content["spec"]["volumeSnapshotRef"].get("uid") == snapshot["metadata"]["uid"]
            if agrees and (handle := mapping(content, "status").get("snapshotHandle")):
                return str(handle)
    raise StillWorking(f"The VolumeSnapshot {name} does not exist, or is not ready.")
