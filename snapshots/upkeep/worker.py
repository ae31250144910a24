"""What a piece of upkeep works with."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from snapshots.history import History
from snapshots.progress import Progress
from snapshots.restic.process import Restic, Session
from snapshots.restic.transaction import Transaction


@dataclass(frozen=True)
class Worker:
    history: History
    restic: Restic
    progress: Progress
    check: Callable[[], None] = lambda: None  # raises to stop the work

    def session(self, transaction: Transaction) -> AbstractContextManager[Session]:
        """With a cache of its own: a shared one would hide damage, and lose what a save needs."""
        return replace(self.restic, cache=None, nice=True).session(transaction, self.check)
