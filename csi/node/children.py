"""`ridealong` as a child process, so that no other volume's freeze waits for its work."""

import os
import subprocess
import sys
from collections.abc import Mapping

from cluster.claims.stores import environment
from volumes.host.launcher import dying_with_parent


def start(arguments: list[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Its log comes with its output. It dies with the thread that started it."""
    return subprocess.Popen(
        dying_with_parent([sys.executable, "-P", "-m", "ridealong", *arguments], 0),
        env=environment(os.environ, variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
