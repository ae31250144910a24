"""Which folders of a pod's volumes are protected, and how our containers mount them."""

import difflib
import posixpath
import re
from dataclasses import dataclass, field
from typing import Literal

from cluster.errors import BadManifest
from cluster.inject.workload import Warn, Workload
from cluster.objects import PREFIX, Object, entries, mapping, named, text
from volumes.volume import VOLUME_NAME

HOME = "/ridealong"
_LOCAL = ("emptyDir", "ephemeral", "hostPath", "persistentVolumeClaim")
_PER_POD = re.compile(r"metadata\.(name|uid|\w+\['.*(-index|pod-name)'\])")
_REFERENCE = re.compile(r"\$\$|\$\(([^)]+)\)")


@dataclass(frozen=True)
class ProtectedFolder:
    """A volume, or one subPath of it: one entry of RIDEALONG_VOLUMES."""

    name: str
    sub_path: str = ""
    expands: bool = False
    env: dict[str, Object] = field(default_factory=dict)  # what its subPathExpr refers to

    @property
    def path(self) -> str:
        return f"{HOME}/volumes/{self.name}"

    @property
    def per_pod(self) -> bool:
        paths = (text(mapping(source, "fieldRef"), "fieldPath") for source in self.env.values())
        return any(map(_PER_POD.fullmatch, paths))

    @property
    def selector(self) -> Object:
        return (
            {"subPathExpr" if self.expands else "subPath": self.sub_path} if self.sub_path else {}
        )

    def overlaps(self, other: "ProtectedFolder") -> bool:
        shorter, longer = sorted((self.sub_path, other.sub_path), key=len)
        return not shorter or f"{longer}/".startswith(f"{shorter}/")


@dataclass(frozen=True)
class ProtectedVolume:
    name: str
    kind: Literal["emptyDir", "ephemeral", "hostPath", "persistentVolumeClaim", "claimTemplate"]
    source: Object
    parts: list[ProtectedFolder]
    writers: list[Object]

    @property
    def outlives_pod(self) -> bool:
        return self.kind not in ("emptyDir", "ephemeral")


def available(workload: Workload) -> list[str]:
    claims = [mapping(claim, "metadata") for claim in workload.claim_templates]
    return [text(volume, "name") for volume in (*entries(workload.pod, "volumes"), *claims)]


def mounts_of(workload: Workload, name: str) -> list[tuple[Object, Object]]:
    """Return the volume's mounts, each with its container."""
    return [
        (container, mount)
        for container in workload.apps
        for mount in entries(container, "volumeMounts")
        if mount.get("name") == name
    ]


def require_known(workload: Workload, name: str) -> None:
    known = [found for found in available(workload) if not found.startswith("ridealong-")]
    if name not in available(workload):
        close = difflib.get_close_matches(name, known, 1)
        remedy = f"Did you mean {close[0]}?" if close else "Name a volume, not its path."
        listed = ", ".join(known) or "none"
        raise BadManifest(f"It has no volume named {name!r} (it has: {listed}). {remedy}")


def protect(workload: Workload, name: str, warn: Warn) -> ProtectedVolume:
    require_known(workload, name)
    kind, source = _source(workload, name)
    claim = mapping(source, "volumeClaimTemplate") if kind == "ephemeral" else source
    devices = [device for app in workload.apps for device in entries(app, "volumeDevices")]
    if (
        named(devices, name)
        or mapping(claim, "spec").get("volumeMode") == "Block"
        or source.get("type") == "BlockDevice"
    ):
        raise BadManifest(
            f"Volume {name} is a raw block device, and a sidecar saves files. Use a claim with "
            "`storageClassName: ridealong` instead, or volumeMode: Filesystem with volumeMounts."
        )
    if kind == "hostPath" and text(source, "type") not in ("", "Directory", "DirectoryOrCreate"):
        raise BadManifest(f"Volume {name} is a {source['type']}. Mount the folder that holds it.")
    if source.get("readOnly"):
        raise BadManifest(f"Volume {name} is read-only, so it could not be restored. Allow writes.")
    mounts = mounts_of(workload, name)
    if not mounts:
        warn(f"No container mounts volume {name}, so there will be nothing to save in it.")
    # The rest of a disk that outlives the pod may be someone else's, and a restore would wipe it.
    shared = kind not in ("emptyDir", "ephemeral")
    parts = _parts(name, mounts) if shared and mounts else [ProtectedFolder(name)]
    if workload.at_once > 1 and not all(part.per_pod for part in parts):
        remedy = "or a subPathExpr with the pod's name."
        if kind == "persistentVolumeClaim":
            raise BadManifest(f"Its replicas would share {name}. Use volumeClaimTemplates {remedy}")
        if kind == "hostPath":
            warn(f"Two replicas on one node would share {name}. Use pod anti-affinity {remedy}")
    writers = [container for container, mount in mounts if not mount.get("readOnly")]
    return ProtectedVolume(name, kind, source, parts, writers)  # type: ignore[arg-type]


def _source(workload: Workload, name: str) -> tuple[str, Object]:
    for claim in workload.claim_templates:
        if mapping(claim, "metadata").get("name") == name:
            return "claimTemplate", claim
    volume = named(entries(workload.pod, "volumes"), name) or {}
    kinds = [key for key, source in volume.items() if key != "name" and source is not None]
    kind = kinds[0] if kinds else "emptyDir"  # as Kubernetes takes it
    if kind not in _LOCAL:
        raise BadManifest(
            f"Volume {name} is of type {kind}. ridealong protects emptyDir, hostPath and claims; "
            f"take it out of {PREFIX}volumes."
        )
    return kind, mapping(volume, kind)


def _parts(volume: str, mounts: list[tuple[Object, Object]]) -> list[ProtectedFolder]:
    found: dict[str, ProtectedFolder] = {}
    for container, mount in mounts:
        written = text(mount, "subPathExpr") or text(mount, "subPath")
        if posixpath.normpath(written) == ".":
            return [ProtectedFolder(volume)]
        env: dict[str, Object] = {}
        path = _expand(written, entries(container, "env"), env) if mount.get("subPathExpr") else ""
        slug = re.sub(r"[^A-Za-z0-9_.]+", "-", posixpath.normpath(written)).strip("-")
        part = ProtectedFolder(
            f"{volume}.{slug}", posixpath.normpath(path or written), "$" in path, env
        )
        if found.setdefault(part.name, part) != part or not re.fullmatch(VOLUME_NAME, part.name):
            raise BadManifest(
                f"The subPath {written!r} of volume {volume} gives no name of its own "
                f"({part.name}). Use a shorter or more distinct one."
            )
    outermost: list[ProtectedFolder] = []
    for part in sorted(found.values(), key=lambda part: part.sub_path):
        if not any(map(part.overlaps, outermost)):
            outermost.append(part)
    return outermost


def _expand(expression: str, defined: list[Object], needed: dict[str, Object]) -> str:
    """Fill in the app's literal variables, and point the others at copies of our own."""

    def fill(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        places = [i for i, entry in enumerate(defined) if entry.get("name") == match[1]]
        if not places:
            raise BadManifest(
                f"A subPathExpr uses {match[0]}, which is not in that container's `env`. "
                "Define it there."
            )
        entry = defined[places[-1]]
        if entry.get("valueFrom"):
            needed[f"APP_{match[1]}"] = mapping(entry, "valueFrom")
            return f"$(APP_{match[1]})"
        return _expand(text(entry, "value"), defined[: places[-1]], needed)

    return _REFERENCE.sub(fill, expression)
