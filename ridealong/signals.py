"""Turning SIGTERM and SIGINT, which start out blocked, into an exception in a short command."""

import signal

from volumes.host.signals import STOPPING


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name} before it was finished.")
        self.exit_code = 128 + number


def raise_on_stop() -> None:
    def interrupt(number: int, _: object) -> None:
        for stopping in STOPPING:
            signal.signal(stopping, signal.SIG_DFL)  # a second one ends the clean-up too
        raise Interrupted(number)

    for number in STOPPING:
        signal.signal(number, interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)


def also_on_hangup() -> None:
    """After `raise_on_stop`. Under nohup, a hangup is still ignored."""
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
