"""The paths at which the kubelet has a volume published: a folder, or a device's node."""

import os
from contextlib import suppress
from pathlib import Path

from csi.node import block_device, loop, mounts


def unmount_target(path: str, *, is_known: bool = False) -> None:
    """Even one whose record was lost, or its pod could never end."""
    numbers = mounts.device_at(Path(path)), block_device.number_at(path)
    if numbers[0] is not None and loop.MAJOR in (os.major(number or 0) for number in numbers):
        if numbers[1] and not is_known:
            block_device.detach_at(path)
        mounts.unmount(Path(path))


def remove_target(path: str) -> None:
    """Only an empty folder or file, and none that is a mount."""
    with suppress(FileNotFoundError):
        if (target := Path(path)).is_file() and not target.stat().st_size:
            target.unlink()
        else:
            target.rmdir()
