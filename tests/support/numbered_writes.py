"""A writer whose every step is known, so that any image of its device can be dated.

python -m tests.support.numbered_writes KINDS PAGES DEVICE [FILE]. Each step's number also goes to
FILE, after the device.
"""

import itertools
import os
import struct
import sys

from tests.support.block_devices import PAGE, Disk

_NUMBER = struct.Struct("<Q")


def _step(number, kinds, pages):
    mixed = number * 0x9E3779B97F4A7C15 % (1 << 64)
    mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9 >> 32
    return kinds[(mixed >> 20) % len(kinds)], mixed % pages


def _page(number):
    return _NUMBER.pack(number) * (PAGE // _NUMBER.size)


def instant_of(image, kinds, pages):
    """The step after which the device was just so. None if it never was."""
    found = [image[at : at + PAGE] for at in range(0, pages * PAGE, PAGE)]
    last = max(_NUMBER.unpack_from(page)[0] for page in found)
    for end in range(last, last + 50):  # the newest writes may have been discarded
        model = {}
        for number in range(end, 0, -1):
            kind, page = _step(number, kinds, pages)
            model.setdefault(page, 0 if kind == "discard" else number)
            if len(model) == pages:
                break
        kind, under_way = _step(end + 1, kinds, pages)  # a discard drops cached writes first
        sure = set(range(pages)) - ({under_way} if kind == "discard" else set())
        if all(_page(model.get(page, 0)) == found[page] for page in sure):
            return end
    return None


def _main(kinds, pages, device, file=None):
    disk, log = Disk(device), file and os.open(file, os.O_WRONLY | os.O_CREAT)
    kinds, pages = kinds.split(","), int(pages)
    for number in itertools.count(1):
        kind, page = _step(number, kinds, pages)
        if kind == "discard":
            disk.discard(page * PAGE, PAGE)
        else:
            (disk.write_directly if kind == "direct" else disk.write)(page * PAGE, _page(number))
        if kind == "synced":
            os.fsync(disk.buffered)
        if log:
            os.pwrite(log, b"%12d" % number, 0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
