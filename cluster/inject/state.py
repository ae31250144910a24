"""Placing the state folder where it lasts as long as the data and the app does not see it."""

import posixpath
from dataclasses import dataclass

from cluster.errors import BadManifest
from cluster.inject import volumes
from cluster.inject.volumes import ProtectedVolume
from cluster.inject.workload import Warn, Workload
from cluster.objects import PREFIX, Object, mapping, text

NAME = "ridealong-state"
PATH = f"{volumes.HOME}/state"
_CLAIM_SIZE = "1Gi"


@dataclass(frozen=True)
class StatePlacement:
    mount: Object
    volume: Object | None = None
    claim_template: Object | None = None
    claim: Object | None = None
    needs_root: bool = False


def place(
    workload: Workload,
    data: list[ProtectedVolume],
    asked: str | None,
    others: list[Object],
    warn: Warn,
) -> StatePlacement:
    """`others` are the objects of the same file."""
    lasting = next((volume for volume in data if volume.outlives_pod), None)
    if asked:
        return _chosen(workload, data, asked, lasting)
    mount = {"name": NAME, "mountPath": PATH}
    if lasting is None:
        return StatePlacement(mount, {"name": NAME, "emptyDir": {}})
    # The kubelet makes a missing host folder for root alone.
    on_host = lasting.kind == "hostPath"
    if lasting.parts[0].sub_path:
        # Pods that would share a folder share this too, and so its lock keeps the second out.
        own = f"$(POD_NAMESPACE)/{workload.kind.lower()}/{workload.name}"
        if all(part.per_pod for part in lasting.parts):
            own = "$(RIDEALONG_NAME)"
        beside = {"name": lasting.name, "subPathExpr": f".ridealong/{own}"}
        return StatePlacement(mount | beside, needs_root=on_host)
    if on_host:
        path = posixpath.normpath(text(lasting.source, "path"))
        if not path.startswith("/") or not path.strip("/"):
            raise BadManifest(f"Volume {lasting.name} needs the path of a folder of its own.")
        sibling = {"path": f"{path}.ridealong", "type": "DirectoryOrCreate"}
        return StatePlacement(mount, {"name": NAME, "hostPath": sibling}, needs_root=True)
    if lasting.kind == "claimTemplate":
        spec = claim_like(lasting.source)
        return StatePlacement(mount, claim_template={"metadata": {"name": NAME}, "spec": spec})
    return _companion(workload, text(lasting.source, "claimName"), mount, others, warn)


def _chosen(
    workload: Workload, data: list[ProtectedVolume], name: str, lasting: ProtectedVolume | None
) -> StatePlacement:
    volumes.require_known(workload, name)
    if volumes.mounts_of(workload, name) or any(volume.name == name for volume in data):
        raise BadManifest(f"{PREFIX}state-volume: the app uses {name}. Give it one of its own.")
    chosen = volumes.protect(workload, name, warn=lambda _: None)
    if lasting and not chosen.outlives_pod:
        raise BadManifest(
            f"{PREFIX}state-volume: {name} ends with the pod, but {lasting.name} does not. "
            "Use a hostPath or a claim."
        )
    return StatePlacement({"name": name, "mountPath": PATH}, needs_root=chosen.kind == "hostPath")


def _companion(
    workload: Workload, data_claim: str, mount: Object, others: list[Object], warn: Warn
) -> StatePlacement:
    claims = {
        text(mapping(other, "metadata"), "name"): other
        for other in others
        if other.get("kind") == "PersistentVolumeClaim"
        and text(mapping(other, "metadata"), "namespace") == workload.namespace
    }
    if mapping(claims.get(data_claim, {}), "spec").get("volumeMode") == "Block":
        raise BadManifest(
            f"Claim {data_claim} is a raw block device, and a sidecar saves files. Give it "
            "`storageClassName: ridealong` instead, or volumeMode: Filesystem."
        )
    name = f"{data_claim}-{NAME}"
    volume = {"name": NAME, "persistentVolumeClaim": {"claimName": name}}
    if name in claims:
        return StatePlacement(mount, volume)
    if data_claim not in claims:
        warn(f"Claim {data_claim} is not in this file, so {name} has the default storage class.")
    claim = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name}
        | ({"namespace": workload.namespace} if workload.namespace else {}),
        "spec": claim_like(claims.get(data_claim, {})),
    }
    return StatePlacement(mount, volume, claim=claim)


def claim_like(claim: Object) -> Object:
    spec = mapping(claim, "spec")
    kept = {key: spec[key] for key in ("accessModes", "storageClassName") if key in spec}
    size = {"resources": {"requests": {"storage": _CLAIM_SIZE}}}
    return {"accessModes": ["ReadWriteOnce"]} | kept | size
