"""How long work reports itself. The command line decides what that looks like."""

from collections.abc import Callable
from contextlib import AbstractContextManager

Advance = Callable[[int], None]
"""Takes the number of bytes done so far."""

Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Takes a label and the number of bytes in all."""
