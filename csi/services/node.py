"""CSI's node service."""

import os
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any

from cluster.claims import parameters
from cluster.claims.errors import OutOfOrder, StillWorking, UnknownVolume
from cluster.claims.modes import is_block, require_mode
from cluster.claims.parameters import KUBERNETES, Parsers
from csi.node import mounts
from csi.node.node import Node
from csi.node.record import PodRef, Target
from csi.node.targets import remove_target, unmount_target
from csi.node.volume import NodeVolume
from csi.services import requests
from csi.services.server import Reply, Waits

_STAGE_UNSTAGE, _STATS, _GROWTH, _SINGLE_NODE_MULTI_WRITER, _MOUNT_GROUP = 1, 2, 3, 5, 6
_BYTES, _INODES = 1, 2


def _is_at(volume: NodeVolume, path: str) -> bool:
    """The kubelet may name a device by its own mount of it, or by the target of an earlier pod."""
    targets = volume.record.targets
    if path in (volume.staging_path, *targets):
        return True
    if not is_block(volume.context):
        return False
    beside = os.path.dirname(path) in map(os.path.dirname, targets) and not os.path.exists(path)
    return beside or volume.copy.device.is_at(path)


class NodeService:
    def __init__(self, name: str, node: Node, parsers: Parsers) -> None:
        self._name = name
        self._node = node
        self._parsers = parsers

    def node_get_info(self, request: Any, waits: Waits) -> Reply:
        return {"node_id": self._name}

    def node_get_capabilities(self, request: Any, waits: Waits) -> Reply:
        kinds = _STAGE_UNSTAGE, _STATS, _GROWTH, _SINGLE_NODE_MULTI_WRITER, _MOUNT_GROUP
        return {"capabilities": [{"rpc": {"type": kind}} for kind in kinds]}

    def node_stage_volume(self, request: Any, waits: Waits) -> None:
        id_ = requests.required(request, "volume_id")
        path = requests.path(request, "staging_target_path")
        wanted = requests.capability(requests.required(request, "volume_capability"))
        if not requests.could_be_ours(id_):
            raise UnknownVolume("There is no such volume.")
        context = parameters.of_volume(id_, request.volume_context, self._parsers)
        require_mode(context, block=wanted.block)
        volume = self._node.volume(id_)
        self._run(volume, ("stage", path), partial(volume.stage, path, context), waits)

    def node_publish_volume(self, request: Any, waits: Waits) -> None:
        id_, path = requests.required(request, "volume_id"), requests.path(request, "target_path")
        wanted = requests.capability(requests.required(request, "volume_capability"))
        if not request.staging_target_path:  # as for an inline volume, which a pod's author writes
            raise OutOfOrder("The request lacks staging_target_path. Use a claim.")
        staging_path, volume = requests.path(request, "staging_target_path"), self._node.find(id_)
        if volume is None or not volume.context:
            raise OutOfOrder("The volume is not staged.")
        require_mode(volume.context, block=wanted.block)
        options = wanted.options | ({"ro"} if request.readonly else set())
        about = [request.volume_context.get(f"{KUBERNETES}pod.{k}") for k in PodRef.__match_args__]
        pod = PodRef(*about) if all(about) else None
        target = Target(options, wanted.exclusive, pod.uid if pod else "")
        work = partial(volume.publish, staging_path, path, target, wanted.group, pod)
        self._run(volume, ("publish", staging_path, path, target), work, waits)
        if pod:
            self._node.warn_if_saved_apart(volume, pod)

    def node_unpublish_volume(self, request: Any, waits: Waits) -> None:
        id_, path = requests.required(request, "volume_id"), requests.path(request, "target_path")
        if volume := self._node.find(id_):
            if volume.is_starting and volume.publishing == path:
                volume.copy.restorer.cancel()
            volume.copy.hurry()
            self._run(volume, ("unpublish", path), partial(volume.unpublish, path), waits)
        else:
            unmount_target(path)
            remove_target(path)

    def node_unstage_volume(self, request: Any, waits: Waits) -> None:
        id_ = requests.required(request, "volume_id")
        path = requests.path(request, "staging_target_path")
        if volume := self._node.find(id_):
            volume.copy.restorer.cancel()
            volume.copy.hurry()
            self._run(volume, ("unstage", path), partial(volume.unstage, path), waits)

    def node_expand_volume(self, request: Any, waits: Waits) -> Reply:
        volume = self._node.find(requests.required(request, "volume_id"))
        path = os.path.normpath(requests.required(request, "volume_path"))
        if not (volume and _is_at(volume, path)):
            raise UnknownVolume("The volume is not mounted there.")
        bounds = request.capacity_range.required_bytes, request.capacity_range.limit_bytes
        self._run(volume, ("expand", bounds), partial(volume.expand, *bounds), waits)
        return {"capacity_bytes": volume.record.size}

    def node_get_volume_stats(self, request: Any, waits: Waits) -> Reply:
        volume = self._node.find(requests.required(request, "volume_id"))
        path = os.path.normpath(requests.required(request, "volume_path"))
        if volume and is_block(volume.context) and _is_at(volume, path):
            return {"usage": [{"total": volume.record.size, "unit": _BYTES}]}
        if volume and path == volume.staging_path and volume.copy.filesystem:
            path = str(volume.copy.image.point)
        elif not (volume and path in volume.record.targets):
            raise UnknownVolume("The volume is not mounted there.")
        if mounts.device_at(Path(path)) is None:
            raise UnknownVolume("The volume is not mounted there.")
        disk = os.statvfs(path)
        blocks = disk.f_bavail, disk.f_blocks, disk.f_blocks - disk.f_bfree
        counts = {
            _BYTES: [count * disk.f_frsize for count in blocks],
            _INODES: [disk.f_favail, disk.f_files, disk.f_files - disk.f_ffree],
        }
        names = "available", "total", "used"
        return {"usage": [dict(zip(names, n, strict=True), unit=u) for u, n in counts.items()]}

    def _run(
        self, volume: NodeVolume, key: Hashable, work: Callable[[], None], waits: Waits
    ) -> None:
        if not volume.operations.run(key, work, lambda: waits() and not self._node.is_stopping):
            doing = volume.copy.restorer.doing or "It is being saved or restored."
            raise StillWorking(f"The volume is not ready yet. {doing}")
