"""Reading one history's journal objects, and checking that each follows the one before."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from snapshots.history import journal
from snapshots.history.catalog import Commit
from snapshots.history.journal import Journal, JournalEntry
from snapshots.history.remote import Remote
from snapshots.repository.crypto import CipherKey
from volumes.host.pools import thread_pool

AT_ONCE = 16


@dataclass(frozen=True)
class JournalObjects:
    remote: Remote
    history: str
    master: CipherKey

    def key(self, commit_id: str) -> str:
        return self.remote.layout.journal(self.history, commit_id)

    def _entry(self, commit_id: str) -> JournalEntry | str:
        try:
            return journal.read(self.remote, self.master, self.key(commit_id))
        except (ValueError, RecursionError) as error:
            return str(error)

    def linked(
        self,
        base: Commit,
        commit_ids: Sequence[str],
        known: Mapping[str, JournalEntry],
        failures: Mapping[str, str],
    ) -> Journal:
        entries: list[JournalEntry] = []
        previous = base.id
        for commit_id in commit_ids:
            entry = known.get(commit_id)
            if entry is None or entry.previous != previous:
                cause = failures.get(commit_id, "it does not follow the commit before it")
                damage = journal.refusal(self.remote, self.key(commit_id), cause, previous)
                return Journal(base, tuple(entries), damage)
            entries.append(entry)
            previous = commit_id
        return Journal(base, tuple(entries))

    def read(self, commit_ids: list[str], into: dict[str, JournalEntry]) -> dict[str, str]:
        """Returns what is wrong with each that could not be read."""
        failures = {}
        with thread_pool(AT_ONCE) as pool:
            for commit_id, found in zip(commit_ids, pool.map(self._entry, commit_ids), strict=True):
                if isinstance(found, JournalEntry):
                    into[commit_id] = found
                else:
                    failures[commit_id] = found or "it cannot be read"
        return failures
