"""A volume's status, also for the times when no Protector runs."""

import time
from datetime import UTC, datetime

from msgspec.structs import replace

from csi.node.volume import NodeVolume
from sidecar.conditions import Condition
from sidecar.status import State, Status
from volumes.host.version import version

_FORGET_S = 300.0  # a failed stage is never unstaged, and the kubelet retries sooner than this
_FAULTS: dict[str, tuple[State, str, str]] = {
    "fenced": ("fenced", "fenced", "Another node has the volume"),
    "failed": ("failing", "volume_io_error", "A write to the node's disk failed"),
}


class VolumeStatus:
    def __init__(self, volume: NodeVolume) -> None:
        self._volume = volume
        self._since: dict[str, datetime] = {}

    def read(self, shared: list[Condition]) -> Status | None:
        """None for a volume that nothing uses or waits for. `shared` are the node's conditions."""
        volume, record = self._volume, self._volume.record
        protection, failure = volume.copy.protection, volume.failure
        if protection and volume.copy.is_protected:
            self._since = {}
            status = protection.protector.status()
            conditions = (*status.conditions, *shared)
            return replace(
                status, conditions=conditions, requested_flush=protection.requested_flush
            )
        if failure and not record.unsaved and time.monotonic() > volume.failed_at + _FORGET_S:
            failure = None
        found, state = [failure] if failure else [], self._state(failure)
        if record.fault and record.targets:
            state, kind, cause = _FAULTS[record.fault]
            remedy = "Replace the pod. What it had not saved is then rescued."
            found = [self._condition(kind, f"{cause}, so its reads and writes fail. {remedy}")]
        elif record.targets:
            message = "A pod has the volume, and nothing is saving it."
            found += [self._condition("not_protected", message)]
        if state is None:
            self._since = {}
            return None
        name = volume.context.get("name", record.id)
        return Status(
            name=name,
            store="",
            state=state,
            source="sidecar",
            conditions=(*found, *shared),
            version=version(),
        )

    def _state(self, failure: Condition | None) -> State | None:
        record = self._volume.record
        if failure:
            return "failing"
        return "starting" if self._volume.is_starting or record.unsaved else None

    def _condition(self, kind: str, message: str) -> Condition:
        return Condition(kind, self._since.setdefault(kind, datetime.now(UTC)), message)
