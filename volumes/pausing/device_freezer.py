"""Pausing the app by freezing its file system, which holds writers only and sends no signal."""

from collections.abc import Callable

from backends.clock import Clock
from volumes.device import Device
from volumes.pausing.pauser import CannotPause
from volumes.pausing.timed import TimedPauser


class DeviceFreezer(TimedPauser):
    holds_everyone = True

    def __init__(
        self,
        device: Device,
        clock: Clock,
        max_pause_s: float,
        on_pause: Callable[[float], None],
        long_pause_s: float = 0,
    ) -> None:
        super().__init__(clock, max_pause_s, on_pause, long_pause_s)
        self._device = device

    @property
    def sees_app(self) -> bool:
        return False

    def check(self) -> None:
        super().check()
        if not self._device.is_guarded():
            self.give_up("the freeze's guard died")

    def confirm(self) -> None:
        self.doubt = self._device.doubt()
        self.check()
        if not self._device.stayed_frozen():
            self.give_up("the volume was thawed during the pause")

    def close(self) -> None:
        pass

    def expect(self, path: bytes, seconds: float) -> None:
        super().expect(path, seconds)
        self._device.require_sound()  # which leaves the freeze few pages to write back

    def _prepare(self, patience_s: float) -> float:
        return self._clock.monotonic()

    def _stop_all(self, deadline: float) -> None:
        try:
            self._device.freeze(self._limit_s)
        except CannotPause as error:
            self.give_up(str(error))

    def _resume(self) -> None:
        self._device.thaw()
