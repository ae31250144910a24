"""The page cache of a pod's block device, and whether a freeze beneath it holds one instant.

The freeze does not hold buffered writes, and the cache is written back in no order. So the frozen
file is the device at one instant only if one of these can be shown:

- A sync found nothing to write, and nothing has reached the file since.
- A sync during the freeze found nothing to write. It runs on a thread of its own, since otherwise
  it would wait for the thaw.

In both cases nothing may reach the file during the freeze. Older kernels may let it.
"""

import os
import threading
import time
from contextlib import suppress

from csi.node.loop import Loop, Opened
from volumes.host import linux

_PLAIN_SYNCS = 4
_THROTTLED_S = 0.25
_CLEAN_SYNC_S = 0.02  # ample for a sync that has nothing to write


class DeviceCache:
    """For one thread at a time."""

    def __init__(self, device: Opened, of_file: Loop) -> None:
        self._device = device
        self._of_file = of_file  # whose counts say what has reached the file
        self.failure: str | None = None  # of a write that the app may have taken for done
        self._was_raced = False
        self._clean_at: tuple[int, int] | None = None  # the counts when the cache was last clean
        self._frozen_at = 0, 0
        self._is_clean = threading.Event()
        self._device.loop.throttle(on=False)  # in case the last plugin died meanwhile

    def drop(self) -> None:
        """So that after a fence, reads fail too."""
        with suppress(OSError):
            self._device.drop_cache()

    def write_back(self) -> None:
        self._write_back(self._device.fd)

    def _write_back(self, fd: int) -> None:
        try:
            linux.write_back(fd)
        except OSError as error:
            self.failure = error.strerror

    def before_freeze(self) -> None:
        """Look for a moment with a clean cache. A writer that leaves none is slowed down."""
        if any(self._finds_clean() for _ in range(_PLAIN_SYNCS)) or not self._was_raced:
            return
        deadline = time.monotonic() + _THROTTLED_S
        try:
            self._device.loop.throttle(on=True)
            while not self._finds_clean() and time.monotonic() < deadline:
                pass
        finally:
            self._device.loop.throttle(on=False)

    def _finds_clean(self) -> bool:
        before = self._of_file.sectors()
        self.write_back()
        self._clean_at = before if self._of_file.sectors() == before else None
        return bool(self._clean_at)

    def after_freeze(self) -> None:
        self._frozen_at, self._is_clean = self._of_file.sectors(), threading.Event()
        if self._frozen_at == self._clean_at:
            self._is_clean.set()
            return

        def sync(fd: int, done: threading.Event) -> None:
            self._write_back(fd)
            done.set()
            os.close(fd)

        arguments = os.dup(self._device.fd), self._is_clean
        threading.Thread(target=sync, args=arguments, name="sync", daemon=True).start()

    def doubt(self) -> str | None:
        """While it is still frozen: why the file is not known to be the device at one instant."""
        self._was_raced = not self._is_clean.wait(_CLEAN_SYNC_S)
        if not self._of_file.keeps_counts():
            return f"{self._of_file.path} keeps no count of its writes (iostats)"
        if self._of_file.sectors() != self._frozen_at:
            return "the kernel let discards or writes through the freeze"
        return "a freeze cannot hold a device's buffered writes" if self._was_raced else None
