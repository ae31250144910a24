"""The entry point, and the only place that exits."""

import signal
import sys


def main() -> None:
    # Held back while the imports load, so that an early SIGTERM still leads to a save.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
    from ridealong.cli import invoke

    sys.exit(invoke(sys.argv[1:]))


if __name__ == "__main__":
    main()
