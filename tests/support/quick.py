"""ridealong with a cheap password hash, which is otherwise a third of each test process's time."""

import signal
import sys

PROGRAM = [sys.executable, "-P", __file__]


def hold_signals():
    """As ridealong's own start does."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))


def main():
    hold_signals()
    from ridealong import __main__
    from snapshots.repository import keys

    keys._SCRYPT = (1024, 8, 1)
    __main__.main()


if __name__ == "__main__":
    main()
