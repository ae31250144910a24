"""The fields that we need of a PersistentVolume and of a plugin's pod. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cluster.claims.names import COPIED_ON, DRIVER, MOVED, STANDBY_LABEL, STANDBYS
from cluster.claims.standbys import Standbys, read
from cluster.objects import Object, mapping
from cluster.pods import Pod

VOLUMES = "/api/v1/persistentvolumes"
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"


@dataclass(frozen=True, slots=True)
class ClaimedVolume:
    name: str
    uid: str
    id: str
    context: Mapping[str, str]
    claim: tuple[str, str]  # its namespace and name
    is_released: bool  # its claim was deleted
    is_deleted_when_released: bool
    claim_uid: str
    moved: str  # the annotation of that name
    capacity: str = "0"  # a quantity
    standbys: Standbys = field(default_factory=Standbys)
    standby_labels: frozenset[str] = frozenset()
    copied_on: str = field(default="", kw_only=True)  # the annotation of that name

    @property
    def claim_reference(self) -> Object:
        kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
        return kind | {"namespace": self.claim[0], "name": self.claim[1], "uid": self.claim_uid}


def read_volume(found: Object) -> ClaimedVolume | None:
    """None unless it is ours, and has or had a claim."""
    metadata, spec = found["metadata"], found["spec"]
    csi, claim = mapping(spec, "csi"), mapping(spec, "claimRef")
    if csi.get("driver") != DRIVER or not claim:
        return None
    is_ours = mapping(metadata, "annotations").get(PROVISIONED_BY) == DRIVER
    return ClaimedVolume(
        metadata["name"],
        metadata["uid"],
        csi["volumeHandle"],
        {"name": csi["volumeHandle"]} | mapping(csi, "volumeAttributes"),
        (claim.get("namespace", ""), claim.get("name", "")),
        mapping(found, "status").get("phase") == "Released",
        is_ours and spec.get("persistentVolumeReclaimPolicy") == "Delete",
        claim.get("uid", ""),
        mapping(metadata, "annotations").get(MOVED, ""),
        mapping(spec, "capacity").get("storage", "0"),
        read(mapping(metadata, "annotations").get(STANDBYS, "")),
        frozenset(key for key in mapping(metadata, "labels") if key.startswith(STANDBY_LABEL)),
        copied_on=mapping(metadata, "annotations").get(COPIED_ON, ""),
    )


def plugin_address(pod: Pod) -> tuple[str, int] | None:
    ip = mapping(pod.whole, "status").get("podIP")
    return (ip, pod.plugin_port) if ip and pod.plugin_port else None
