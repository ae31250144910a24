"""The entry point, and the only place that exits."""

import gc
import signal
import sys


def main() -> None:
    # Held back while the imports load, so that an early SIGTERM still leads to a save.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
    # A file list is many objects and no cycles, which the usual threshold would walk over and over.
    gc.set_threshold(50_000)
    from ridealong.cli import invoke

    sys.exit(invoke(sys.argv[1:]))


if __name__ == "__main__":
    main()
