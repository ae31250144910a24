"""Noticing that something else deleted files that the catalog counts on.

Stock `restic forget --prune` does that: it deletes snapshots and replaces index files. It also
deletes the journal's packs, which no index lists. A few listings show it, where a verify would read
the whole history.
"""

from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

from msgspec.structs import replace

from backends.errors import NotFound
from snapshots.errors import Damaged
from snapshots.history.catalog import Catalog
from snapshots.history.head import Head
from snapshots.history.history import History
from snapshots.history.lease import Lease
from snapshots.repository import keys
from snapshots.repository.packs import read_index
from volumes.host.pools import thread_pool

_ASKED_FOR_SINGLY = 64  # for more packs than this, one listing costs less than a request each


@dataclass(frozen=True)
class Missing:
    snapshots: frozenset[str]
    index: frozenset[str]  # index files that are gone, or that list a pack that is gone
    journal_packs: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.snapshots) + len(self.index) + len(self.journal_packs)


def list_packs(history: History, catalog: Catalog, index: str) -> list[str]:
    """The packs in one index file. An unreadable file is left for the listing or verify."""
    with suppress(Damaged):
        return [pack.id for pack in read_index(history.begin(catalog), index)]
    return []


def find_missing(
    history: History, lease: Lease, packs: Mapping[str, list[str]], journal_packs: Set[str]
) -> Missing:
    """Find the catalog's files that are gone. `packs` maps index files to packs to check too.

    Take `journal_packs` before `packs`, or a checkpoint could move a pack past both.
    """
    before = history.current(lease)
    snapshots = before.snapshots.keys() - history.listed("snapshots").keys()
    index = before.index.keys() - history.listed("index").keys()
    wanted = {pack for listed in packs.values() for pack in listed}
    absent = _absent_packs(history, wanted.union(journal_packs))
    index |= {name for name, listed in packs.items() if not absent.isdisjoint(listed)}
    # Our own gc deletes only what the journal and the catalog have let go.
    reached, after = history.journal_packs(lease), history.current(lease)
    if moved := absent.intersection(journal_packs) - reached:
        index |= {name for name in after.index if moved & {*list_packs(history, after, name)}}
    sound = {commit.restic_id for commit in after.commits if not commit.damaged_at}
    index &= after.index.keys()
    return Missing(frozenset(snapshots & sound), frozenset(index), frozenset(absent & reached))


def _absent_packs(history: History, names: set[str]) -> set[str]:
    if len(names) > _ASKED_FOR_SINGLY:
        return names - history.listed("data").keys()

    def is_absent(name: str) -> bool:
        try:
            history.remote.store.get(f"{history.root}data/{name[:2]}/{name}", 0, 1).read()
        except NotFound:
            return True
        return False

    with thread_pool(8) as pool:
        return set(compress(names, pool.map(is_absent, names)))


def write_off(history: History, lease: Lease, missing: Missing) -> None:
    """Stop counting on those files, so that a full save makes a commit that can be restored.

    This also asks for a repair, which recovers older commits from the packs that are left.
    """
    now = history.remote.clock.now()

    def ask_for_repair(head: Head) -> Head:
        return replace(head, upkeep=replace(head.upkeep, mend=True))

    with history.lock:
        catalog = history.catalog(head := lease.head)
        # The newest commit is always marked, which tells a restarted owner to save everything.
        lost = {*missing.snapshots, catalog.commits[-1].restic_id}
        commits = tuple(
            replace(commit, damaged_at=now) if commit.restic_id in lost else commit
            for commit in catalog.commits
        )
        index = {name: size for name, size in catalog.index.items() if name not in missing.index}
        history.rewrite(lease, head, replace(catalog, commits=commits, index=index), ask_for_repair)
    keys.repair_repository(history.remote, history.root, history.keyring)
