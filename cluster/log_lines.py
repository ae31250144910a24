"""Reading the log of another `ridealong` process."""

import json
import logging
from contextlib import suppress

from volumes.errors import shown


def parse_log(line: bytes) -> tuple[int, str, bool]:
    """The level, the message, and whether it says why the command failed."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        fields = json.loads(line)
        level = logging.getLevelNamesMapping()[fields["level"].upper()]
        return level, str(fields["message"]), "exit_code" in fields
    return logging.WARNING, shown(line.strip()), False
