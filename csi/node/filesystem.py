"""A mounted image: the core's Device, and its fence."""

import errno
import fcntl
import os
import struct
import threading
from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from pathlib import Path

from csi.guard import FITHAW
from csi.node.block_device import KINDS, BlockDevice
from csi.node.device_cache import DeviceCache
from csi.node.guard_client import GuardClient, Watch
from csi.node.image import BLOCK, Image
from csi.node.trace import Trace
from volumes.device import Written
from volumes.errors import VolumeIoError
from volumes.host import linux
from volumes.pausing.pauser import CannotPause

_FIFREEZE, _FITRIM, _SHUTDOWN = 0xC0045877, 0xC0185879, 0x8004587D
_RESIZE = 0x40086610


class Filesystem:
    """Mounts the image until `close`. `on_failure` is called once, at the first I/O error.

    Every ioctl goes to one descriptor, which was shown to be on the image's own loop device.
    Freezing the node's disk instead would stop the machine.
    """

    def __init__(
        self,
        image: Image,
        guard: GuardClient,
        trace: Trace,
        on_failure: Callable[[], None],
        *,
        local_sync: bool,
    ) -> None:
        self._image = image
        self._guard = guard
        self._trace = trace
        self._on_failure = on_failure
        self._lock = threading.RLock()  # a shutdown must not meet a freeze
        self._watch: Watch | None = None
        self._failure: str | None = None
        self._devices = ExitStack()  # a raw block claim's, held open
        self._cache: DeviceCache | None = None  # of the one that can be written to
        self._lost_write: str | None = None
        self.loop = image.mount(local_sync=local_sync)
        try:
            # It stays open, since a sync reports the failures since its descriptor was opened.
            self._fd = os.open(image.point, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            image.unmount()
            raise
        if os.fstat(self._fd).st_dev != self.loop.number:
            os.close(self._fd)
            raise VolumeIoError(f"{image.point} is not the mount of {self.loop.path}.")
        with suppress(OSError):
            fcntl.ioctl(self._fd, FITHAW)  # in case the last plugin died with its guard

    def hold_devices(self, read_only: Container[bool] = KINDS) -> None:
        """Save what is written to the block devices of those kinds, and let go of any other."""
        with self._lock, ExitStack() as stack:
            self.write_back()
            of_file, of_pods = stack.enter_context(BlockDevice(self._image).held(read_only))
            writable = next((device for device in of_pods if not device.file.read_only), None)
            self._cache = DeviceCache(writable, of_file) if writable and of_file else None
            earlier, self._devices = self._devices, stack.pop_all()
            earlier.close()

    def close(self) -> None:
        with self._lock:
            self._cache = None
            self._devices.close()
        self._trace.forget(self.loop)
        os.close(self._fd)
        self._fd = -1
        self._image.unmount()

    def writes(self) -> int | None:
        self.require_sound()
        return self.loop.sectors()[0] if self.loop.keeps_counts() else None

    def written(self) -> Written:
        return self._trace.take(self.loop)

    @property
    def has_cache(self) -> bool:
        return bool(self._cache)

    def write_back(self) -> None:
        with self._lock:
            if cache := self._cache:
                cache.write_back()
                self._lost_write = self._lost_write or cache.failure

    def require_sound(self) -> None:
        if not self._failure and (failure := self._sync()):
            self._failure = f"has failed ({failure}), as when the node's disk is full"
            self._on_failure()
        if self._failure:
            raise VolumeIoError(
                f"The volume's file system {self._failure}. It is not saved over its history. "
                "Replace the pod."
            )

    def _sync(self) -> str | None:
        self.write_back()
        if self._lost_write:
            return self._lost_write
        try:
            linux.sync_filesystem(self._fd)
        except OSError as error:
            return error.strerror
        if count := int(Path("/sys/fs/ext4", self.loop.name, "errors_count").read_bytes()):
            return f"ext4 has counted {count} errors"
        return "it became read-only" if os.statvfs(self._fd).f_flag & os.ST_RDONLY else None

    def make_durable(self) -> None:
        self.require_sound()
        with self._image.file.open("rb") as file:
            os.fsync(file.fileno())

    def freeze(self, patience_s: float) -> None:
        watch = self._guard.watch(self._fd, patience_s)
        self._lock.acquire()
        try:
            if self._cache:
                self._cache.before_freeze()
            fcntl.ioctl(self._fd, _FIFREEZE)
        except OSError as error:
            watch.end()
            self._lock.release()
            cause = "something else froze it" if error.errno == errno.EBUSY else error.strerror
            raise CannotPause(f"the volume could not be frozen ({cause})") from None
        self._watch = watch
        if self._cache:
            self._cache.after_freeze()

    def doubt(self) -> str | None:
        return self._cache.doubt() if self._cache else None

    def is_guarded(self) -> bool:
        return bool(self._watch and self._watch.is_kept)

    def stayed_frozen(self) -> bool:
        try:
            fcntl.ioctl(self._fd, _FIFREEZE)
        except OSError as error:
            return error.errno == errno.EBUSY
        return False

    def thaw(self) -> None:
        if watch := self._watch:
            self._watch = None
            with suppress(OSError):  # the guard was first
                fcntl.ioctl(self._fd, FITHAW)
            watch.end()
            self._lock.release()

    def shut_down(self) -> None:
        """Flush, and then fail every read and write, in every mount. Safe to repeat."""
        with self._lock:
            self._failure = self._failure or "was shut down to stop its pod's writes"
            self.write_back()
            try:
                fcntl.ioctl(self._fd, _SHUTDOWN, struct.pack("I", 0))
            except OSError:  # it cannot even be flushed
                fcntl.ioctl(self._fd, _SHUTDOWN, struct.pack("I", 2))
            if self._cache:
                self._cache.drop()

    def grow(self, size: int) -> None:
        """The image must have that size already. Linux demands CAP_SYS_RESOURCE for this."""
        self.loop.follow_file()
        fcntl.ioctl(self._fd, _RESIZE, struct.pack("Q", size // BLOCK))

    def trim(self) -> None:
        """Give the blocks of deleted files back to the pool."""
        with suppress(OSError):
            fcntl.ioctl(self._fd, _FITRIM, struct.pack("QQQ", 0, (1 << 64) - 1, 1 << 20))
