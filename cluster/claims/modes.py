"""A claim's volumeMode, and how a history shows that it is a raw block device's. No I/O."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from backends.errors import BadSettings
from volumes.volume import SavedVolume

MODE, BLOCK = "mode", "block"  # in a context; a file system's has no such key
# A device is saved as this one file, from a folder of this name. Each commit has the folder's path.
FOLDER, FILE = "raw-block", "disk.img"


def is_block(context: Mapping[str, str]) -> bool:
    return context.get(MODE) == BLOCK


def as_setting(*, block: bool) -> dict[str, str]:
    return {MODE: BLOCK} if block else {}


def _shown(block: bool) -> str:
    return f"volumeMode: {'Block' if block else 'Filesystem'}"


def require_mode(context: Mapping[str, str], *, block: bool) -> None:
    if block != is_block(context):
        raise BadSettings(
            f"The volume was made for {_shown(not block)}, and cannot serve {_shown(block)}. "
            f"Only a block volume has the attribute `{MODE}: {BLOCK}`."
        )


def require_content(name: str, volume: SavedVolume, *, block: bool) -> None:
    """A volume that was never written to serves either mode."""
    is_device = volume.entries == 1 and PurePosixPath(volume.path).name == FOLDER
    if volume.entries and block != is_device:
        what = "a raw block device" if is_device else "files"
        raise BadSettings(f"{name} holds {what}, so its claim needs {_shown(is_device)}.")
