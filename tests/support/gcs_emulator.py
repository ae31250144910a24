"""Run gcp-storage-emulator in memory, on the loopback port given as the only argument."""

import logging
import sys

from gcp_storage_emulator.server import create_server
from gcp_storage_emulator.storage import Storage

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    # It serialises its whole index after every write, even with no disk to save it to, which
    # makes a thousand uploads quadratic.
    Storage._write_config_to_file = lambda self: None
    create_server("127.0.0.1", int(sys.argv[1]), in_memory=True).run()
