"""An image's size: making it, growing it, and the room that it takes in the pool."""

import logging
from collections.abc import Callable

from cluster.claims.errors import OutOfOrder
from cluster.claims.modes import is_block
from cluster.claims.parameters import Context, is_on
from cluster.claims.sizes import LARGEST_DEVICE
from csi.node.block_device import BlockDevice
from csi.node.filesystem import Filesystem
from csi.node.history_check import Found
from csi.node.image import BLOCK, Image
from csi.node.pool import Pool
from csi.node.record import RecordFile
from snapshots.progress import size as shown_size

log = logging.getLogger(__name__)

_OVERHEAD = 32 << 20  # the file system's own, and the state folder
_JOURNAL_AND_MORE = 48 << 20
_HEADROOM = 4  # so a device can grow in use even where a mounted ext4 cannot


def least_image(context: Context, size: int) -> int:
    """All of a device must fit, however it is scattered, and must not cause `volume_low_space`."""
    if not is_block(context):
        return size
    spare = _JOURNAL_AND_MORE + size // 32 + min(size // 16, 1 << 30)
    return size + spare // BLOCK * BLOCK


def usual_image(context: Context, size: int) -> int:
    if is_block(context) and not is_on(context, "reserve"):
        size = min(size * _HEADROOM, LARGEST_DEVICE)
    return least_image(context, size)


def room_for(context: Context, found: Found) -> int:
    whole = least_image(context, found.size)
    tables = usual_image(context, found.size) >> 16 if is_block(context) else 0
    return whole if is_on(context, "reserve") else min(whole, found.needed + _OVERHEAD + tables)


class Capacity:
    def __init__(self, pool: Pool, image: Image, file: RecordFile) -> None:
        self._pool = pool
        self._image = image
        self._file = file

    @property
    def _formatted(self) -> int:
        return self._file.record.formatted or self._file.record.size

    def provide(self, context: Context, size: int, unmount: Callable[[], None]) -> None:
        """Make the image, or grow it, while no pod has it."""
        image, wanted = self._image, usual_image(context, size)
        if not image.file.exists():
            self._file.update(size=size, formatted=wanted)
            image.create(wanted, for_one_file=is_block(context))
        elif wanted > self._formatted:
            unmount()
            image.await_detached()
            self._file.update(fault="failed")  # so that a kill meanwhile discards this cache
            image.grow(wanted)
            self._file.update(fault=None, size=size, formatted=wanted)
            log.info("The volume has grown to %s.", shown_size(size))
        elif size > self._file.record.size:
            self._file.update(size=size)
        if is_on(context, "reserve"):
            image.reserve()

    def grow_in_use(self, size: int, filesystem: Filesystem) -> None:
        context = self._file.record.context
        if least_image(context, size) > self._formatted:
            self._grow_mounted(size, filesystem)
        if is_block(context):
            BlockDevice(self._image).extend(size)
        self._file.update(size=size)
        log.info("The volume has grown to %s while in use.", shown_size(size))

    def _grow_mounted(self, size: int, filesystem: Filesystem) -> None:
        context = self._file.record.context
        reserves, wanted = is_on(context, "reserve"), usual_image(context, size)
        with self._pool.promising(self._image, wanted if reserves else 0):
            self._image.extend(wanted)
            if reserves:
                self._image.reserve()
        try:
            filesystem.grow(wanted)
        except OSError as error:
            raise OutOfOrder(
                f"The kernel refused to grow the mounted volume ({error.strerror}). It grows to "
                f"{shown_size(size)} when it is next staged, so restart its pod."
            ) from None
        self._file.update(formatted=wanted)
