"""Time, passed in so that tests can drive it."""

import time
from datetime import UTC, datetime


class Clock:
    def monotonic(self) -> float:
        """For every decision. It counts a suspended machine's sleep, as the store's clock does."""
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    def now(self) -> datetime:
        """For labels that people read."""
        return datetime.now(UTC)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
