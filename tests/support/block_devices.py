"""A raw block claim's device, as a pod and a kubelet use it. All of it needs root."""

import fcntl
import mmap
import os
import struct

from csi.node import loop
from csi.node.block_device import BlockDevice
from csi.node.image import Image

PAGE = 4096
_DISCARD, _ZERO_OUT = 0x1277, 0x127F


class Disk:
    """Both kinds of descriptor stay open, since a last close would write the cache back."""

    def __init__(self, path):
        self.buffered = os.open(path, os.O_RDWR)
        self.direct = os.open(path, os.O_RDWR | os.O_DIRECT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.buffered)
        os.close(self.direct)

    @property
    def size(self):
        return os.lseek(self.buffered, 0, os.SEEK_END)

    def read(self, at, count):
        return os.pread(self.buffered, count, at)

    def write(self, at, data):
        assert os.pwrite(self.buffered, data, at) == len(data)

    def write_directly(self, at, data):
        with mmap.mmap(-1, len(data)) as aligned:
            aligned[:] = data
            assert os.pwrite(self.direct, aligned, at) == len(data)

    def write_mapped(self, at, data):
        with mmap.mmap(self.buffered, at + len(data)) as mapped:
            mapped[at:] = data

    def discard(self, at, count):
        fcntl.ioctl(self.buffered, _DISCARD, struct.pack("QQ", at, count))

    def zero_out(self, at, count):
        fcntl.ioctl(self.buffered, _ZERO_OUT, struct.pack("QQ", at, count))


def devices_of(folder):
    """The pods' loop devices, for a folder of the pool."""
    with BlockDevice(Image(folder)).held() as devices:
        return [device.loop for device in devices.of_pods]


def detach_as_a_reboot_would(folder):
    """Those devices, and the ones that a kubelet has put on them."""
    if numbers := {device.number for device in devices_of(folder)}:
        with loop.matching("", lambda file: file.node_of in numbers) as holders:
            for holder in holders:
                holder.detach()
        BlockDevice(Image(folder)).detach()
