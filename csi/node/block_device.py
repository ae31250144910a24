"""A raw block claim's device. Nothing here reads what it holds.

    the pod's loop device -> the file's loop device -> one file in the image

Linux drops a discard of a file on a frozen file system, and reports success. The pod's device
passes a discard on as a write of zeros, which waits for the thaw and then punches the same hole.

No mount keeps the pod's device attached, so it is attached for good and detached once no pod has
it. Its number thus never passes to another file while a pod has a node of it, even if the plugin
is dead. The file's device goes with the last one above it.
"""

import os
import stat
import time
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from cluster.claims.errors import OutOfOrder
from cluster.claims.modes import FILE, FOLDER
from csi.node import loop, mounts
from csi.node.image import DETACH_S, Image
from csi.node.loop import Loop, Opened
from volumes.errors import FileError

KINDS = frozenset((False, True))  # of device, by whether it is read-only
_ENDING = f"/{FOLDER}/{FILE}"


class Devices(NamedTuple):
    of_file: Loop | None
    of_pods: list[Opened]


class BlockDevice:
    """Pods that may write share one loop device, and those that may not share another."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self.folder = image.point / FOLDER
        self.file = self.folder / FILE

    @contextmanager
    def held(self, read_only: Container[bool] = KINDS) -> Iterator[Devices]:
        """With the pods' devices of those kinds. This needs no mount, nor a sound file system."""
        with ExitStack() as stack:
            image, devices = self._image.file, Devices(None, [])
            if lower := image.exists() and stack.enter_context(loop.found(image)):
                number = lower.number
                for each in stack.enter_context(
                    loop.matching(_ENDING, lambda f: f.device == number)
                ):
                    above = stack.enter_context(_above(each.loop))
                    devices = Devices(
                        each.loop, [d for d in above if d.file.read_only in read_only]
                    )
            yield devices

    def is_at(self, path: str) -> bool:
        with self.held() as devices:
            return any(device.loop.number == number_at(path) for device in devices.of_pods)

    def extend(self, size: int) -> None:
        """Give the device that size. A commit may be from before it grew, or before it was used."""
        names = os.listdir(self.folder)
        if names and (names != [FILE] or not stat.S_ISREG(self.file.lstat().st_mode)):
            raise OutOfOrder(
                f"The history holds something other than one regular file called {FILE}, so it "
                "is not a raw block device's. Choose another commit with `ridealong rollback`."
            )
        with open(os.open(self.file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as file:
            if (found := os.fstat(file.fileno()).st_size) > size:
                raise OutOfOrder(
                    f"The saved device has {found:,} bytes, and the claim only {size:,}. "
                    "Ask for more storage."
                )
            if found < size:
                os.ftruncate(file.fileno(), size)
                os.fsync(file.fileno())
        with self.held() as devices:
            for device in filter(None, (devices.of_file, *(d.loop for d in devices.of_pods))):
                device.follow_file()

    def attach(self, *, read_only: bool) -> Path:
        with self.held({read_only}) as devices, ExitStack() as stack:
            if devices.of_pods:
                return Path(devices.of_pods[0].loop.path)
            under = Path((devices.of_file or stack.enter_context(loop.attached(self.file))).path)
            with loop.attached(under, direct=True, lasting=True, read_only=read_only) as new:
                if not new.is_direct():  # writes would wait in a cache that nothing syncs
                    raise FileError(f"The kernel refused direct I/O from {new.path} to {under}.")
                return Path(new.path)

    def detach(self, read_only: Container[bool] = KINDS) -> None:
        with self.held(read_only) as devices:
            for device in devices.of_pods:
                device.detach()

    def await_detached(self, read_only: Container[bool] = KINDS) -> None:
        """What still has an earlier pod's device open could write to it, past the next pod."""
        deadline = time.monotonic() + DETACH_S
        while True:
            with self.held(read_only) as devices:
                left = [device.loop for device in devices.of_pods]
            if not left:
                return
            if time.monotonic() > deadline:
                raise FileError(
                    f"{left[0].path}, an earlier pod's device, is still open on this node. Stop "
                    "whatever has it, such as a mount, a mapping or another loop device."
                )
            time.sleep(0.02)


def number_at(path: str) -> int | None:
    """Of the block device whose node is there."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_rdev if stat.S_ISBLK(found.st_mode) else None


def bind(device: Path, target: Path) -> None:
    """A mount goes at a reboot, whereas a node made there would outlast its device."""
    os.close(os.open(target, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
    mounts.bind(device, target, set())


def detach_at(path: str) -> None:
    """For a target whose volume is not known."""
    with loop.matching(_ENDING, lambda _: True) as of_files:
        for each in of_files:
            with _above(each.loop) as devices:
                for device in (d for d in devices if d.loop.number == number_at(path)):
                    device.detach()


def _above(under: Loop) -> AbstractContextManager[list[Opened]]:
    return loop.matching(f"/{under.name}", lambda file: file.node_of == under.number)
