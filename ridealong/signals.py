"""How each kind of command takes signals. SIGTERM and SIGINT start out blocked."""

import os
import signal
import threading
from collections.abc import Callable, Collection

STOPPING = (signal.SIGTERM, signal.SIGINT)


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


def listen(numbers: Collection[signal.Signals], handle: Callable[[int, bool], None]) -> None:
    """Call `handle(number, children_got_it_too)` on a thread. Later threads inherit the mask."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers = {*numbers} - {signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    for number in numbers:
        # For one that lands on a thread from before.
        signal.signal(number, lambda number, _: handle(number, False))

    def wait() -> None:
        while True:
            info = signal.sigwaitinfo(numbers)
            # A terminal signals its whole foreground group, but a hangup only the session leader.
            ours_alone = info.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
            handle(info.si_signo, info.si_code > 0 and not ours_alone)

    threading.Thread(target=wait, name="signals", daemon=True).start()
