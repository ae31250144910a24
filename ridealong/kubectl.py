"""`kubectl_complete-ridealong`, which kubectl runs to complete `kubectl ridealong`."""

import os
import shlex
import sys
from contextlib import suppress

from ridealong.cli import invoke


def complete() -> None:
    """It gets the words so far, and prints a candidate on each line, and then a directive."""
    words = ["ridealong", *(sys.argv[1:] or [""])]
    os.environ["_RIDEALONG_COMPLETE"] = "complete_bash"
    os.environ.update(COMP_WORDS=shlex.join(words), COMP_CWORD=str(len(words) - 1))
    with suppress(SystemExit):
        invoke([])
    print(":0")  # with no candidates, the shell offers files
