"""The entry point, and the only place that exits."""

import gc
import os
import signal
import sys
import threading
from contextlib import suppress


def main() -> None:
    # Held back while the imports load, so that an early SIGTERM still leads to a save.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
    # A file list is many objects and no cycles, which the usual threshold would walk over and over.
    gc.set_threshold(50_000)
    from ridealong.cli import invoke

    code = invoke(sys.argv[1:])
    if code and sum(not thread.daemon for thread in threading.enumerate()) > 1:
        # Python would wait for each abandoned request until the store's timeout.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError):
                stream.flush()
        os._exit(code)
    sys.exit(code)


if __name__ == "__main__":
    main()
