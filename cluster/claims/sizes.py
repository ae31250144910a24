"""A volume's size, and what fits in it. No I/O."""

from backends.errors import BadSettings
from cluster.claims.errors import BadSize
from volumes.volume import SavedVolume

_MIB = 1 << 20
_SMALLEST, USUAL = 16 * _MIB, 1 << 30
_LARGEST = (16 << 40) - _MIB  # of a file on the node's ext4
LARGEST_DEVICE = 15 << 40  # its image is larger, and is such a file
_BYTES_PER_ENTRY = 2400  # half a block, an inode and a name


def size_for(required: int, limit: int = 0, *, block: bool = False) -> int:
    """0 stands for a bound that was not given, as in CSI."""
    if min(required, limit) < 0:
        raise BadSettings("A size cannot be negative.")
    size = max(_SMALLEST, -(-required // _MIB) * _MIB) if required else USUAL
    if limit and size > limit:
        size = limit // 4096 * 4096
    if not max(required, _SMALLEST) <= size <= _LARGEST:
        raise BadSize("That size cannot be given. A volume has from 16 MiB to just under 16 TiB.")
    if block and size > LARGEST_DEVICE:
        raise BadSize("That size cannot be given. A raw block device has at most 15 TiB.")
    return size


def bytes_on_disk(volume: SavedVolume) -> int:
    return volume.data_bytes + volume.entries * _BYTES_PER_ENTRY
