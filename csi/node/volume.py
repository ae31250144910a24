"""What each CSI call does to one volume on this node, and the upkeep between calls."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from backends.errors import DiskFull, RidealongError
from cluster.claims import provision
from cluster.claims.errors import Mismatch, OutOfOrder, StillWorking
from cluster.claims.modes import is_block
from cluster.claims.parameters import Context
from csi.node import block_device, fs_group, mounts
from csi.node.copy import Copy, Host
from csi.node.operations import Operations
from csi.node.record import PodRef, Record, RecordFile, Target
from csi.node.targets import remove_target, unmount_target
from sidecar.conditions import Condition, type_of
from volumes.errors import FileError, from_os_error, shown
from volumes.host import linux

log = logging.getLogger(__name__)

Warn = Callable[[PodRef, str, str], None]
"""Tells a pod's owner of something. It takes a reason and a message."""

_RETRY_S, _RETRY_LASTING_S = 5.0, 30.0
_UNUSED_S = 300.0  # a kubelet that restarts may forget to unstage
_TRIM_EVERY_S = 3600.0


class NodeVolume:
    """The methods that change anything run as `operations`, one at a time."""

    def __init__(self, host: Host, file: RecordFile, warn: Warn) -> None:
        self._stores = host.stores
        self._file = file
        self._warn = warn
        self._retry_at = self._staged_at = 0.0
        self._trimmed_at = time.monotonic()
        self.copy = Copy(host, host.pool.folder(file.record.id), file, self._warn_pod)
        self.operations = Operations(file.record.id)
        self.context: Context = file.record.context  # known before there is a record of it
        self.is_starting = False
        self.publishing: str | None = None  # the target of the last publish to begin
        self.failure: Condition | None = None  # of the last operation
        self.failed_at = 0.0

    @property
    def record(self) -> Record:
        return self._file.record

    @property
    def staging_path(self) -> str | None:
        staged = self.record.staged
        return staged[0] if staged and staged[1] == linux.boot_id() else None

    @property
    def is_cache(self) -> bool:
        """Whether the store has all that the image holds, and nothing uses it."""
        record = self.record
        is_used = record.targets or self.staging_path or self.copy.follower
        return bool(record.context) and not (record.unsaved or is_used)

    def _warn_pod(self, reason: str, message: str) -> None:
        if self.record.pod:
            self._warn(self.record.pod, reason, message)

    @contextmanager
    def staying_staged(self) -> Iterator[None]:
        """The kubelet does not stage again because an image was discarded, with its record."""
        staged = self.record.staged
        try:
            yield
        finally:
            if staged and not self.record.staged:
                self.copy.remember(self.context, staged)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except StillWorking:
            raise
        except (RidealongError, OSError) as caught:
            error = from_os_error(caught) if isinstance(caught, OSError) else caught
            same = self.failure if self.failure and self.failure.type == type_of(error) else None
            if not same:
                log.warning("%s", error)
            since = same.since if same else datetime.now(UTC)
            self.failure = Condition(type_of(error), since, str(error))
            self.failed_at = time.monotonic()
            raise error from None
        self.failure = None

    def _bring_up(self, context: Context) -> None:
        if self.copy.is_protected:
            return
        if self.record.targets:
            raise OutOfOrder(
                "A pod on this node still has the volume, which is not being saved. Delete that "
                "pod, or see the plugin's log."
            )
        self.context, self.is_starting = context, True
        try:
            with self._noting_failure(), self.staying_staged():
                self.copy.bring_up(context)
        finally:
            self.is_starting, self._staged_at = False, time.monotonic()

    def stage(self, path: str, context: Context) -> None:
        self.copy.restorer.cancelled.clear()
        self.publishing = None
        if self.staging_path not in (None, path):
            raise Mismatch(f"The volume is already staged, at {shown(self.staging_path or '')}.")
        self._forget_unmounted()
        if not self.record.targets:
            self._bring_up(context)
        self._file.update(staged=(path, linux.boot_id()))

    def publish(
        self, staging_path: str, path: str, target: Target, group: int | None, pod: PodRef | None
    ) -> None:
        self.copy.restorer.cancelled.clear()
        self.publishing = path
        self._forget_unmounted()
        if (present := self.record.targets.get(path)) == target:
            return
        if present:
            raise Mismatch(f"The volume is already published at {shown(path)}, in another way.")
        if self.staging_path != staging_path:
            raise OutOfOrder("The volume is not staged there.")
        if any(target.exclusive or other.exclusive for other in self.record.targets.values()):
            raise OutOfOrder("The volume is for a single pod, and another has it.")
        if mounts.device_at(Path(path)) is not None:
            raise Mismatch(f"Something else is mounted at {shown(path)}.")
        if self.record.targets and self._awaits_rollback():
            raise OutOfOrder(
                "A rollback is waiting, which needs the volume to itself. Delete the pods that "
                "have it, or run `ridealong rollback --cancel`."
            )
        self._bring_up(self.context)
        if is_block(self.context) and target.read_only not in self.record.kinds:
            self.copy.device.await_detached({target.read_only})
        # The record comes first: a kill must not leave a mount that nobody knows of.
        staged, targets = (staging_path, linux.boot_id()), self.record.targets | {path: target}
        self._file.update(staged=staged, targets=targets, unsaved=True, pod=pod)
        try:
            assert self.copy.protection
            self.copy.protection.protector.record_group()
            if is_block(self.context):
                self._bind_device(Path(path), target)
            else:
                self._bind_folder(Path(path), target, group)
        finally:
            self._forget_unmounted()

    def _bind_folder(self, path: Path, target: Target, group: int | None) -> None:
        if group is not None and not target.read_only:
            fs_group.apply(self.copy.image.data, group)
        path.mkdir(mode=0o750, exist_ok=True)
        mounts.bind(self.copy.image.data, path, {*target.options, "nodev"})

    def _bind_device(self, path: Path, target: Target) -> None:
        self.copy.device.extend(self.record.size)
        node = self.copy.device.attach(read_only=target.read_only)
        self.copy.mount().hold_devices(self.record.kinds)
        block_device.bind(node, path)

    def _awaits_rollback(self) -> bool:
        """A pod that joined its predecessor here would start with no restore."""
        with suppress(RidealongError):
            seen = self.copy.open(self.context)[0].peek_head()
            return bool(seen and seen.head.rollback)
        return False

    def expand(self, required: int, limit: int) -> None:
        size = provision.grow(self._stores, self.record.id, self.context, required, limit)
        if size <= self.record.size:
            return None
        self._forget_unmounted()
        if not self.record.targets:
            self.copy.restorer.cancelled.clear()
            self._put_away()
            return self._bring_up(self.context)
        try:
            self.copy.capacity.grow_in_use(size, self.copy.mount())
        except OutOfOrder as error:  # the kubelet makes no Event of this code
            self._warn_pod("GrowthDeferred", str(error))
            raise

    def unpublish(self, path: str) -> None:
        unmount_target(path, is_known=path in self.record.targets)
        self._forget_unmounted()
        if not self.record.targets and (self.record.unsaved or self.publishing == path):
            # The next pod waits for this call, but not for unstage.
            self._put_away(hurried=True, awaited=True)
        remove_target(path)

    def unstage(self, path: str) -> None:
        if self.staging_path not in (None, path):
            return
        self._forget_unmounted()
        if self.record.targets:
            raise OutOfOrder("The volume is still published.")
        self._put_away(awaited=True)
        if self.record.staged:
            self._file.update(staged=None)

    def _put_away(self, *, hurried: bool = False, awaited: bool = False) -> None:
        """A drain waits while this fails. It need not wait for a disk that cannot be read."""
        try:
            with self._noting_failure(), self.staying_staged():
                self.copy.put_away(hurried=hurried, awaited=awaited)
        except RidealongError as error:
            if not self.record.unsaved:
                return
            if isinstance(error, FileError | DiskFull):
                self._warn_pod("UnsavedWorkKept", f"Unsaved work stays on the node. {error}")
                return
            advice = "To give up, delete the pod with --force. The work then stays on the node."
            self._warn_pod("SaveFailed", f"The pod waits for its last save. {error} {advice}")
            raise

    def _forget_unmounted(self) -> None:
        """After a reboot, or a kill in the middle of a call, the record may list too many."""
        listed = self.record.targets
        mounted = {p: t for p, t in listed.items() if mounts.device_at(Path(p)) is not None}
        if is_block(self.record.context):  # before the record, or a kill would leave them behind
            kinds = {target.read_only for target in mounted.values()}
            if self.copy.filesystem and mounted != listed:
                self.copy.filesystem.hold_devices(kinds)
            self.copy.device.detach(block_device.KINDS - kinds)
        if mounted != listed:
            self._file.update(targets=mounted)

    @property
    def _is_left_over(self) -> bool:
        copy = self.copy
        unused = copy.is_protected and time.monotonic() > self._staged_at + _UNUSED_S
        lingers = bool(copy.filesystem) and not (copy.is_protected or copy.follower)
        return not self.record.targets and (self.record.unsaved or unused or lingers)

    def needs_tending(self) -> bool:
        record, now = self.record, time.monotonic()
        if not record.targets:
            return self._is_left_over and now >= self._retry_at
        if record.fault or self.copy.is_protected:
            return now >= self._trimmed_at + _TRIM_EVERY_S and not record.fault
        return now >= self._retry_at

    def tend(self) -> None:
        """Do what no call may come to ask for: go on saving, or save or rescue what is left."""
        delay_s = _RETRY_S
        try:
            self._forget_unmounted()
            if not self.record.targets:
                if self._is_left_over:
                    self._put_away()
            elif self.record.fault:
                self.copy.halt(self.record.fault)
            elif self.copy.is_protected:
                self.trim()
            else:
                with self._noting_failure():
                    self.copy.protect_again()
        except RidealongError as error:
            if error.lasting and not self.record.targets:
                delay_s = _RETRY_LASTING_S
        finally:
            self._retry_at = time.monotonic() + delay_s

    def trim(self) -> None:
        self._trimmed_at = time.monotonic()
        self.copy.trim()

    def evict(self) -> None:
        if self.is_cache and not self.copy.image.is_attached:
            log.info("Evicting the cached image, since the pool is short of room.")
            self.copy.discard()

    def hand_over(self) -> None:
        """The plugin is stopping. A published volume keeps its lease, for the next plugin."""
        if not self.record.targets:
            self.copy.put_away(awaited=True)
        elif (protection := self.copy.protection) and protection.runs:
            protection.hand_over()
            if protection.error:
                raise protection.error
        self.copy.unmount()
