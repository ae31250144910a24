"""Looking for writes that raise no event, between saves."""

from collections.abc import Callable

from backends.clock import Clock


class Check:
    """`finds` is true if it suspects a change. `delay_s` is given how long that last took."""

    def __init__(
        self, clock: Clock, finds: Callable[[], bool], delay_s: Callable[[float], float]
    ) -> None:
        self._clock = clock
        self._finds = finds
        self._delay_s = delay_s
        self._took_s = self._ended_at = 0.0
        self.clear_at = 0.0  # when the last run that found nothing began

    @property
    def due_at(self) -> float:
        return self._ended_at + self._delay_s(self._took_s)

    def run(self) -> bool:
        began = self._clock.monotonic()
        found = self._finds()
        self._ended_at = self._clock.monotonic()
        self._took_s = self._ended_at - began
        if not found:
            self.clear_at = began
        return found

    def covered(self, began: float) -> None:
        """A survey that began then has looked at all that this would."""
        self.clear_at = self._ended_at = began
