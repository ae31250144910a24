"""`ridealong` as a child process, so that no other volume's freeze waits for its work."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

from volumes.host.launcher import dying_with_parent

# The rest of the environment is the plugin's own, such as its proxy or its workload identity.
_NOT_INHERITED = (
    *("RIDEALONG_", "RESTIC_", "KUBERNETES_", "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID"),
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "STORAGE_EMULATOR_HOST"),
    *("AWS_REGION", "AWS_DEFAULT_REGION"),
)


def start(arguments: list[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Its log comes with its output. It dies with the thread that started it."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    return subprocess.Popen(
        dying_with_parent([sys.executable, "-P", "-m", "ridealong", *arguments], 0),
        env=inherited | dict(variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def parse_log(line: bytes) -> tuple[int, str]:
    with suppress(ValueError, LookupError, TypeError):
        fields = json.loads(line)
        return logging.getLevelNamesMapping()[fields["level"].upper()], str(fields["message"])
    return logging.WARNING, line.decode(errors="replace").strip()
