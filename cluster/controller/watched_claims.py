"""The fields that the controller keeps of each claim of our classes. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

from cluster.claims import names
from cluster.objects import PREFIX, Object, entries, mapping

CLAIMS = "/api/v1/persistentvolumeclaims"
CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
_OLD_CLASS = "volume.beta.kubernetes.io/storage-class"


@dataclass(frozen=True, slots=True)
class WatchedClaim:
    namespace: str
    name: str
    uid: str
    annotations: Mapping[str, str]  # the user's, under our prefix
    wanted: Object | None  # its spec, while it waits for a volume from us
    storage: str  # the quantity that it asks for
    is_ephemeral: bool
    stands_in_for: str = ""  # the claim whose name it is to take

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/persistentvolumeclaims/{self.name}"

    @property
    def reference(self) -> Object:
        kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
        return kind | {"namespace": self.namespace, "name": self.name, "uid": self.uid}


def read_claim(found: Object) -> WatchedClaim | None:
    metadata, spec = found["metadata"], found["spec"]
    annotations = mapping(metadata, "annotations")
    if annotations.get(names.PROVISIONER) != names.DRIVER:
        return None
    waits = not spec.get("volumeName") and "deletionTimestamp" not in metadata
    if _OLD_CLASS in annotations:
        spec = spec | {"storageClassName": annotations[_OLD_CLASS]}
    owners = entries(metadata, "ownerReferences")
    return WatchedClaim(
        metadata["namespace"],
        metadata["name"],
        metadata["uid"],
        {key: value for key, value in annotations.items() if key.startswith(PREFIX)},
        spec if waits else None,
        mapping(spec, "resources", "requests").get("storage", "0"),
        # A StatefulSet's pod owns its claim only as it is scaled away, when the claim is bound.
        any(owner["kind"] == "Pod" for owner in owners),
        annotations.get(names.STANDS_IN_FOR, ""),
    )


def read_class(found: Object) -> Object | None:
    return found if found.get("provisioner") == names.DRIVER else None
