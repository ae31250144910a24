"""All the volumes of one node."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from backends.errors import RidealongError
from cluster.claims.report import NodeReport, PoolReport, VolumeReport
from csi.node.copy import Host
from csi.node.filesystem import Filesystem
from csi.node.image import Image
from csi.node.record import PodRef, Record, RecordFile
from csi.node.standby import Assignment, Standby
from csi.node.status import VolumeStatus
from csi.node.volume import NodeVolume, Warn
from sidecar.conditions import Condition
from sidecar.status import Status
from snapshots.progress import size
from volumes.host.pools import thread_pool
from volumes.host.version import version

log = logging.getLogger(__name__)

_FREE_UP_EVERY_S = 30.0
_EVICTION_S = 30.0
_WAKE_S = 2.0


class Node:
    def __init__(self, host: Host, warn: Warn) -> None:
        self._host = host
        self._warn = warn
        self._lock = threading.Lock()
        self._volumes: dict[str, tuple[NodeVolume, VolumeStatus]] = {}
        self._standbys: dict[str, Standby] = {}
        self._low_since: datetime | None = None
        self._free_up_at = 0.0
        self.is_stopping = False
        host.pool.free_up = self._free_up
        host.pool.evict_caches = partial(self._free_up, standbys_too=False)

    def volumes(self) -> list[NodeVolume]:
        return [volume for volume, _ in list(self._volumes.values())]

    def find(self, volume_id: str) -> NodeVolume | None:
        return self._volumes[volume_id][0] if volume_id in self._volumes else None

    def volume(self, volume_id: str) -> NodeVolume:
        with self._lock:
            folder = self._host.pool.folder(volume_id)
            return self.find(volume_id) or self._add(RecordFile(folder, Record(volume_id)))

    def _add(self, file: RecordFile) -> NodeVolume:
        volume = NodeVolume(self._host, file, self._warn)
        self._standbys[file.record.id] = Standby(self._host, volume)
        self._volumes[file.record.id] = volume, VolumeStatus(volume)
        return volume

    def wake(self, name: str) -> None:
        """Have the name's owner, if it is here, read the head now and not at its next renewal."""
        for volume in self.volumes():
            if volume.context.get("name") == name and (protection := volume.copy.protection):
                wait([protection.protector.flush()], _WAKE_S)

    def warn_if_saved_apart(self, volume: NodeVolume, pod: PodRef) -> None:
        for other in self.volumes():
            shared = {uid for _, uid in other.copy.links & volume.copy.links}
            if other is not volume and pod.uid in other.record.pods - shared:
                claims = sorted(v.context.get("claim", v.record.id) for v in (volume, other))
                message = (
                    f"{claims[0]} and {claims[1]} are saved apart, so after a crash they may come "
                    "back from different instants. To be saved together they need the same "
                    "`secret`, and a `consistency` that is not off."
                )
                log.warning("%s", message)
                self._warn(pod, "NotSavedTogether", message)
                return

    def load(self) -> None:
        """Thaw first, since an app may be waiting. Then go on saving, or save what is left."""
        for folder in self._host.pool.folders():
            try:
                volume = self._add(RecordFile.load(folder))
            except (FileNotFoundError, ValueError) as error:
                self._without_record(folder, error)
                continue
            try:
                volume.copy.image.unmount()
                if volume.copy.image.is_attached:
                    volume.copy.mount()
                    if not volume.record.targets:
                        volume.copy.unmount()
            except (OSError, RidealongError) as error:
                log.warning("Cannot mount %s: %s", folder.name, error)
        for volume in self.volumes():
            volume.operations.try_to(volume.tend)
        self._host.pool.empty_trash()

    def _without_record(self, folder: Path, error: Exception) -> None:
        if not (image := Image(folder)).file.exists():
            self._host.pool.discard(folder)
            return
        if image.is_attached:  # a pod may be writing what nothing could save
            host = self._host
            filesystem = Filesystem(image, host.guard, host.trace, lambda: None, local_sync=True)
            with closing(filesystem):
                filesystem.hold_devices()
                filesystem.shut_down()
        place = self._host.pool.set_aside(folder)
        log.error("The image in %s has no sound record (%s), so it is not used.", place, error)

    def tick(self, flush_request: str | None, standbys: Mapping[str, Assignment]) -> None:
        """Call this about once a second. It waits for nothing."""
        for volume_id in standbys:
            self.volume(volume_id)
        for volume in self.volumes():
            standby = self._standbys[volume.record.id]
            standby.assignment = standbys.get(volume.record.id)
            if volume.needs_tending():
                volume.operations.try_to(volume.tend)
            elif standby.needs_tending():
                volume.operations.try_to(standby.tend)
            if protection := volume.copy.protection:
                protection.answer(flush_request)
        pool = self._host.pool
        if not pool.is_low:
            self._low_since, self._free_up_at = None, 0.0
        elif time.monotonic() >= self._free_up_at:
            self._free_up_at = float("inf")
            threading.Thread(target=self._relieve, name="pool", daemon=True).start()

    def _relieve(self) -> None:
        pool = self._host.pool
        try:
            self._free_up(lambda: pool.lacking, even_in_part=True)
            if pool.is_low and not self._low_since:
                self._low_since = datetime.now(UTC)
                log.warning("%s", self._conditions()[0].message)
        finally:
            self._free_up_at = time.monotonic() + _FREE_UP_EVERY_S

    def _free_up(
        self, lacking: Callable[[], int], *, even_in_part: bool = False, standbys_too: bool = True
    ) -> None:
        """Evict caches, the least recently used first, then trim images, then evict standbys."""
        volumes = sorted(self.volumes(), key=lambda volume: volume.record.used_at)
        caches = [volume for volume in volumes if volume.is_cache]
        spares = [v for v in volumes if standbys_too and self._standbys[v.record.id].is_kept]
        evictable = sum(self._host.pool.taken_by(volume.copy.image) for volume in caches + spares)
        if not even_in_part and evictable < lacking():
            caches = spares = []
        steps = [(volume, volume.evict) for volume in caches]
        steps += [(v, v.trim) for v in volumes if v.copy.is_protected or v in spares]
        for volume, step in steps:
            if lacking() > 0 and (future := volume.operations.try_to(step)):
                wait([future], _EVICTION_S)
        for volume in spares:
            if lacking() > 0:
                self._evict_standby(volume)

    def _evict_standby(self, volume: NodeVolume) -> None:
        standby, deadline = self._standbys[volume.record.id], time.monotonic() + _EVICTION_S
        with suppress(RidealongError, OSError):
            volume.operations.run(
                "give way",
                standby.give_way,
                lambda: time.monotonic() < deadline and not volume.is_starting,
            )

    def _conditions(self) -> list[Condition]:
        if not (since := self._low_since):
            return []
        message = (
            f"The disk of the node {self._host.name} has only {size(self._host.pool.free)} free, "
            "with no cache left to evict. Free some space, or move pods off the node."
        )
        return [Condition("pool_low", since, message)]

    def report(self) -> NodeReport[Status]:
        pool, shared, reports = self._host.pool, self._conditions(), []
        for volume, status in list(self._volumes.values()):
            if found := status.read(shared):
                reports.append(VolumeReport(volume.record.id, volume.context.get("claim"), found))
        volumes = self.volumes()
        images = {v.record.id: n for v in volumes if (n := v.copy.image.allocated)}
        cached = sum(images.get(volume.record.id, 0) for volume in volumes if volume.is_cache)
        totals = PoolReport(
            max(0, pool.room),
            cached,
            sum(volume.record.unsaved and not volume.record.targets for volume in volumes),
            pool.set_aside_count,
            bool(shared),
            max(0, pool.spare_room + cached),
        )
        standbys = {key: r for key, each in list(self._standbys.items()) if (r := each.report())}
        return NodeReport(self._host.name, totals, reports, standbys, images, version())

    def stop(self) -> None:
        """Save every volume. Raises the first failure, once all have been tried."""
        self.is_stopping, volumes = True, self.volumes()
        for volume in volumes:
            volume.copy.restorer.cancel()
            volume.copy.hurry()

        def hand_over(volume: NodeVolume) -> None:
            volume.operations.run("stop", volume.hand_over, lambda: True)

        with thread_pool(len(volumes) or 1) as pool:
            for done in [pool.submit(hand_over, volume) for volume in volumes]:
                done.result()
