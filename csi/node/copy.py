"""This node's copy of a volume: restoring it, protecting it, and putting it away with no loss.

Only the volume's current operation may call these methods, but for `halt` and `hurry`.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from backends.clock import Clock
from backends.errors import OUT_OF_REACH, DiskFull, RidealongError, StoreUnavailable
from backends.throttle import Throttle, throttled
from cluster.claims import sources
from cluster.claims.modes import is_block
from cluster.claims.parameters import Context, is_on, volume_name
from cluster.claims.stores import Stores
from csi.node import history_check
from csi.node.block_device import BlockDevice
from csi.node.capacity import Capacity, room_for
from csi.node.filesystem import Filesystem
from csi.node.following import Follower
from csi.node.guard_client import GuardClient
from csi.node.image import Image, Unmountable
from csi.node.pool import Pool
from csi.node.protection import Protection, no_progress
from csi.node.record import Fault, RecordFile
from csi.node.restoring import Restorer
from csi.node.trace import Trace
from initrestore.rescue import give_to_follower, rescue
from sidecar.groups import Groups
from snapshots.errors import NotRestored
from snapshots.history import local_list
from snapshots.history.remote import Remote
from snapshots.save.engine import EngineSetup
from volumes.errors import FileError, UnknownData, VolumeIoError
from volumes.host import linux
from volumes.state import StateFolder, StateRecord

log = logging.getLogger(__name__)

_ROOM_TO_RECOVER = 8 << 20  # replaying a journal writes into the image's holes


@dataclass(frozen=True)
class Host:
    """What all the volumes of a node share."""

    name: str
    pool: Pool
    stores: Stores
    guard: GuardClient
    trace: Trace
    groups: Groups
    variables: Mapping[str, str]


class Copy:
    """`warn` tells the last pod's owner of something. It takes a reason and a message."""

    def __init__(
        self, host: Host, folder: Path, file: RecordFile, warn: Callable[[str, str], None]
    ) -> None:
        self._warn = warn
        self._cause = ""  # why the last save failed
        self._host = host
        self._folder = folder
        self._file = file
        self._saw_outage = False
        self._freezes = True
        self.image = Image(folder)
        self.device = BlockDevice(self.image)  # of use only to a raw block claim
        self.capacity = Capacity(host.pool, self.image, file)
        self.restorer = Restorer()
        self.filesystem: Filesystem | None = None
        self.protection: Protection | None = None
        self.follower: Follower | None = None
        self._promise = ExitStack()  # of room for the follower
        self._rescue_throttle: Throttle | None = None

    @property
    def is_protected(self) -> bool:
        return bool(self.protection and self.protection.runs and not self._file.record.fault)

    @property
    def links(self) -> set[tuple[str | None, str]]:
        """Volumes with one in common are saved together. That takes one store, and a freeze."""
        record = self._file.record
        return {(record.context.get("secret"), pod) for pod in record.pods if self._freezes}

    def _data(self, context: Context) -> Path:
        return self.device.folder if is_block(context) else self.image.data

    def open(self, context: Context) -> tuple[Remote, Mapping[str, str]]:
        remote, variables = self._host.stores.open(context)
        return remote, {
            **variables,
            **self._host.variables,
            **({"RIDEALONG_EXCLUDE": ""} if is_block(context) else {}),  # a class may serve both
            "RIDEALONG_VOLUMES": f"{volume_name(context)}={self._data(context)}",
            "RIDEALONG_STATE_DIR": str(self._folder / "state"),
            "RIDEALONG_VOLUME_ID": self._file.record.id,
            "RIDEALONG_OWNER": self._host.name,
            "RIDEALONG_ON_EMPTY": "fail",
            "RIDEALONG_ON_UNKNOWN_DATA": "snapshot",
            "RIDEALONG_STOP_TIMEOUT": "10s",
        }

    def mount(self, *, local_sync: bool = False) -> Filesystem:
        if self.filesystem is None:
            local_sync = local_sync or is_on(self._file.record.context, "local-sync")
            parts = self.image, self._host.guard, self._host.trace, lambda: self.halt("failed")
            with ExitStack() as undo:  # so that a device is never saved without its cache
                undo.callback((filesystem := Filesystem(*parts, local_sync=local_sync)).close)
                if is_block(self._file.record.context):
                    filesystem.hold_devices(self._file.record.kinds)
                self.filesystem = filesystem
                undo.pop_all()
        return self.filesystem

    def unmount(self) -> None:
        if filesystem := self.filesystem:
            self.filesystem = None
            filesystem.close()

    def is_sound(self) -> bool:
        """If it is not, it has been halted."""
        try:
            self.mount().require_sound()
        except VolumeIoError:
            return False
        return True

    def trim(self) -> None:
        if self.filesystem and not is_on(self._file.record.context, "reserve"):
            self.filesystem.trim()

    def halt(self, fault: Fault) -> None:
        """Make the app's writes fail, since they would never be saved."""
        with suppress(OSError):
            self._file.update(fault=self._file.record.fault or fault)
        if self.filesystem:
            self.filesystem.shut_down()
        if self.protection:
            self.protection.protector.stop()

    def hurry(self) -> None:
        """A stop has begun, and would have to wait for any rescue that is under way."""
        if self._rescue_throttle:
            self._rescue_throttle.lift()

    def protect(self) -> None:
        remote, variables = self.open(self._file.record.context)
        settings = self._host.stores.parsers.settings(variables)
        self._freezes = settings.config().consistency != "off"
        remote = replace(remote, store=throttled(remote.store, settings.throttle()))
        self.protection = Protection(settings, remote, self.mount(), lambda: self.halt("fenced"))
        self.protection.start(self._host.groups, lambda: self.links)

    def protect_again(self) -> None:
        """For a volume that a pod has, after a restart of the plugin or a failure."""
        if failed := self.protection:
            self.protection = None
            raise failed.error or RidealongError("Saving stopped, and will begin again.")
        try:
            self.protect()
        except (NotRestored, UnknownData):  # the state folder is lost, so the lease is too
            self.halt("fenced")
            raise

    def remember(self, context: Context, staged: tuple[str, str]) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._file.update(context=dict(context), staged=staged)

    def bring_up(self, context: Context) -> None:
        """Take the lease, make the image equal the history, and begin to protect it."""
        try:
            # A standby stays mounted if it can, so that the app finds its pages cached.
            stays = self.follower and is_on(context, "local-sync") and self.image.file.exists()
            self._stop_following()
            if self._file.record.fault or not stays:
                self.put_away()
            remote, variables = self.open(context)
            found = history_check.look_up(remote, id_ := self._file.record.id, context)
            if self._saw_outage:
                history_check.give_the_owner_a_turn(remote, self.restorer.cancelled.wait)
            self._saw_outage = False
            self._restore(context, {**variables, **found.variables}, found)
            if found.seed_is_pinned:  # before any write, so that the seed can never replace one
                sources.release_seed(remote, id_, context)
            self.protect()
        except BaseException as error:
            self._saw_outage |= isinstance(error, StoreUnavailable)
            if not self.is_protected:
                self.unmount()
            raise

    def _restore(
        self, context: Context, variables: Mapping[str, str], found: history_check.Found
    ) -> None:
        with self._host.pool.promising(self.image, room_for(context, found)):
            self._prepare(context, found.size, local_sync=False)
            try:
                self.restorer.run(variables)
            finally:
                self.mount().require_sound()

    def follow(
        self, context: Context, size: int, variables: Mapping[str, str], promise: ExitStack
    ) -> None:
        """Only for a copy that was put away. It keeps the `promise` of room while it follows."""
        try:
            self._prepare(context, size, local_sync=True)  # or its clean stop would be a lie
            with self._engine_setup() as setup:
                give_to_follower(setup)
            self.follower, self._promise = Follower(variables), promise.pop_all()
        finally:
            if not self.follower:
                self.unmount()

    def _stop_following(self) -> None:
        if follower := self.follower:
            with self._promise:
                follower.stop()
                self.follower = None
            self.is_sound()

    def _prepare(self, context: Context, size: int, *, local_sync: bool) -> None:
        if is_block(context):
            self.device.await_detached()
        try:
            self._make_image(context, size)
            self.mount(local_sync=local_sync)
        except Unmountable as error:  # it is only a cache, or `put_away` would have met that
            log.warning("%s It is replaced.", error)
            self.discard()
            self._make_image(context, size)
            self.mount(local_sync=local_sync)
        self._data(context).mkdir(exist_ok=True)

    def _make_image(self, context: Context, size: int) -> None:
        if self.image.crashed:
            # A follower's writes may have failed with no plugin to see it, so read every file.
            with suppress(UnknownData), StateFolder(self._folder / "state", Clock()) as state:
                if state.record.following:
                    local_list.remove(state)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._file.update(context=dict(context), used_at=time.time())
        self.capacity.provide(context, size, self.unmount)

    def put_away(self, *, hurried: bool = False, awaited: bool = False) -> None:
        """Save or rescue what the copy holds, release the lease, and unmount.

        If this raises, the copy keeps its unsaved work, and may still be protected. A `hurried`
        call leaves a saved copy mounted, so that no pod waits for the trim and the unmount.
        A last save always ignores the upload limit, and a rescue does if a stop has `awaited` it.
        """
        self._stop_following()
        if not self._folder.exists():  # someone gave it up by hand
            self._file.forget()
        if self.image.file.exists() and self._save_last():
            self._file.update(unsaved=False, used_at=time.time())
            if hurried and not self._file.record.fault:
                return
            self.trim()
        self.unmount()
        if self._file.record.unsaved:
            self._rescue(unlimited=awaited)
        if self._file.record.fault:
            self.image.await_detached()
            if self._file.record.fault == "failed":
                self.discard()  # its files may differ from their records, with the same stat
            else:
                self._file.update(fault=None)

    def _save_last(self) -> bool:
        """True if the history now has everything."""
        record = self._file.record
        if not (self.protection and self.protection.runs):
            self.protection = None
            if record.fault or not (known := self._read_state()):
                return False
            if known.clean or not self._resume(known):
                return known.clean
        assert self.protection
        if record.unsaved and not record.fault:
            error = self.protection.protector.flush(unlimited=True).exception()
            if isinstance(error, OUT_OF_REACH):
                raise error
        protection, clean = self.protection, self.protection.stop()
        self.protection, self._cause = None, str(protection.error or "")
        if record.unsaved and isinstance(protection.error, OUT_OF_REACH) and not record.fault:
            self.protect()
            raise protection.error
        return clean and not self._file.record.fault

    def _read_state(self) -> StateRecord | None:
        with suppress(UnknownData), StateFolder(self._folder / "state", Clock()) as state:
            return state.record
        return None

    def _resume(self, known: StateRecord) -> bool:
        """Protect the copy again, if this node may still be its owner."""
        if known.fenced or not known.ready or known.boot_id != linux.boot_id():
            return False
        if self.image.crashed:  # on the same boot, only a failed write does that
            self._file.update(fault="failed")
            return False
        try:
            self.protect()
        except (NotRestored, Unmountable):
            return False
        return True

    @contextmanager
    def _engine_setup(self, *, unlimited: bool = False) -> Iterator[EngineSetup]:
        remote, variables = self.open(self._file.record.context)
        settings = self._host.stores.parsers.settings(variables)
        if not unlimited:
            self._rescue_throttle = settings.throttle()
            remote = replace(remote, store=throttled(remote.store, self._rescue_throttle))
        config, filesystem = settings.config(), self.mount()
        with StateFolder(config.state_dir, remote.clock) as state:
            yield EngineSetup(config.saving, remote, state, no_progress, device=filesystem)

    def _rescue(self, *, unlimited: bool) -> None:
        if not self.image.file.exists():
            log.error("The image is gone from the pool, with whatever it had not saved.")
            self._file.update(unsaved=False)
            return
        pool = self._host.pool
        if self._file.record.fault:
            self.image.await_detached()  # only a fresh mount can be read
        pool.free_up(lambda: _ROOM_TO_RECOVER - pool.free)
        if pool.free < _ROOM_TO_RECOVER:
            raise DiskFull("The node's disk is too full to rescue the volume. Free some space.")
        try:
            with self._engine_setup(unlimited=unlimited) as setup:
                rescue(setup)
        except (FileError, UnknownData) as error:
            self.unmount()
            self._set_aside(error)
        else:
            self._file.update(unsaved=False, used_at=time.time())
            name, cause, self._cause = setup.remote.layout.name, self._cause, ""
            self._warn(
                "LastSaveMissed",
                f"The next pod starts from the last commit of {name}. `ridealong snapshots` lists "
                f"any later work as rescued. {cause}".strip(),
            )
        finally:
            self.unmount()

    def _set_aside(self, cause: RidealongError) -> None:
        self.image.await_detached()
        place = self._host.pool.set_aside(self._folder)
        message = f"{cause} It may hold unsaved work, and is kept on {self._host.name} as {place}."
        log.error("%s", message)
        self._warn("ImageSetAside", message)
        self._file.forget()

    def discard(self) -> None:
        self._stop_following()
        self.unmount()
        self.image.await_detached()
        self._host.pool.discard(self._folder)
        self._file.forget()
