"""gc: forget what retention lets go, prune, and delete whatever the head does not reach.

The order is list, swap, delete what was listed. An object in the listing that the head does not
reach after the swap can never be reached again, so its delete is harmless however late it lands.
For that, the swap starts a new gc cycle: a save resumes only from packs of the current one.
"""

import logging
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from backends.store import Entry
from snapshots.errors import Damaged, Overtaken
from snapshots.history import kept_states
from snapshots.history.catalog import Catalog, merge
from snapshots.history.head import Head, Keep, in_new_gc_cycle
from snapshots.history.lease import Lease
from snapshots.history.remote import Remote
from snapshots.history.transaction import Transaction
from snapshots.maintenance import retention
from snapshots.maintenance.context import MaintenanceContext
from snapshots.maintenance.inventory import Inventory, delete_all
from snapshots.maintenance.thinning import thin
from snapshots.repository.layout import KEPT_STATES_ID

log = logging.getLogger(__name__)

_PROBE_LIFE_S = 86400  # a successor probes before it has the lease, so no swap fences that
_CHECKS_BESIDE_COMMITS = 2


@dataclass(frozen=True)
class Collected:
    forgotten: int
    deleted_bytes: int


def to_forget(catalog: Catalog, head: Head, keep: Keep, now: datetime) -> set[str]:
    kept = retention.reasons_with(head, catalog, keep, now)
    return {commit.id for commit in catalog.commits} - kept.keys()


def collect(context: MaintenanceContext, lease: Lease, keep: Keep) -> Collected:
    history, remote = context.history, context.history.remote
    thinned = thin(history, lease, keep, context.check)
    inventory = Inventory.take(remote)
    # Wait for any commit whose objects were listed. The swap then decides any in doubt. Commits go
    # on while we wait for the lock: one that resumes listed packs is ahead of the swap, or fails.
    with history.appending:
        context.check()
    with history.lock:
        context.check()
        lease.update(in_new_gc_cycle)
        start = lease.head
        base, chain = history.catalog(start), history.journal(start)
    listings = history.archive.listings(base.archived)
    forget = to_forget(base, start, keep, remote.clock.now())
    own = inventory.histories.get(history.id, [])

    transaction = history.begin(base.forgetting(forget))
    pack_bytes = sum(entry.size for entry in _packs(history.root, own))
    nothing_to_prune = start.upkeep.pruned_bytes == pack_bytes
    # restic cannot tell what is unused while a snapshot lacks parts, nor we which packs a damaged
    # journal or a lost listing reaches.
    prunes = not (chain.damage or any(commit.damaged_at for commit in transaction.base.commits))
    prunes &= (knows_archive := len(listings) == len(base.archived))
    if prunes and (forget or thinned or not nothing_to_prune):
        with context.session(transaction) as session:
            session.require("prune")
        transaction.deleted["data"] -= chain.packs  # no index lists them, so restic sees no use
        transaction.deleted["data"] -= {pack for each in listings.values() for pack in each.packs}
    if forget or transaction.changes_anything:
        _adopt(context, lease, transaction, base, forget)

    reached = base.forgetting(forget).with_index(transaction.files("index"))
    journal = {*start.journal, *(c.id for listing in listings.values() for c in listing.commits)}
    garbage = [
        *_unreached(context, own, start, journal if knows_archive else None, reached, transaction),
        *(e for id_, others in inventory.histories.items() if id_ != history.id for e in others),
        *(entry for entry in inventory.probes if inventory.untouched_for(_PROBE_LIFE_S, [entry])),
    ]
    for entries in inventory.rescues.values():
        if inventory.untouched_for(keep.rescued_s, entries) and not lease.head.rollback:
            garbage += entries
    # A checkpoint that ended after the listing may have added files that are dropped already. Stock
    # restic would follow them to packs that are gone.
    dropped = {
        *(transaction.key("snapshots", name) for name in base.snapshots.keys() - reached.snapshots),
        *(transaction.key("index", name) for name in base.index.keys() - reached.index),
    }
    spared = _of_kept_states(remote, inventory)
    garbage = [entry for entry in garbage if entry.key not in spared]
    delete_all(remote, sorted((dropped - spared).union(e.key for e in garbage)), context.check)
    pruned = prunes and not spared and history.current(lease).snapshots == reached.snapshots
    _record_sizes(context, lease, set(own).difference(garbage), pruned=pruned)
    forgotten = len(forget) + sum(each.count for each in thinned)
    return Collected(forgotten, sum(entry.size for entry in garbage))


def _of_kept_states(remote: Remote, inventory: Inventory) -> set[str]:
    """If this was a mirror's copy, they may be all that is left of what its source once had."""
    records = inventory.histories.get(KEPT_STATES_ID, [])
    if inventory.untouched_for(kept_states.USUAL_KEEP_S, records):
        return set()
    found = {entry.key for entry in records}
    for state in kept_states.listed(remote):
        with suppress(Damaged):  # nothing can be read through it
            found |= kept_states.keys_of(remote, [state])
    return found


def _packs(root: str, entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.key.startswith(f"{root}data/")]


def _adopt(
    context: MaintenanceContext,
    lease: Lease,
    transaction: Transaction,
    base: Catalog,
    forget: set[str],
) -> None:
    """Publish the prune, after checking that no commit made meanwhile needs a blob it dropped."""
    history, added = context.history, transaction.finish(None)
    checked, rounds = set(base.snapshots), 0

    def pruned(catalog: Catalog) -> Catalog:
        merged = merge([catalog, added]).forgetting(forget)
        return merged.with_index(
            {n: size for n, size in merged.index.items() if n not in transaction.deleted["index"]}
        )

    def still_unwanted(head: Head) -> Head:
        if {*head.lasting, head.fallback} & forget:
            raise Overtaken("A rollback or a pin needs what gc was forgetting. Run gc again.")
        return head

    while True:
        with history.lock:
            context.check()
            lease.update(lambda head: head)
            result = pruned(history.catalog(head := lease.head))
            new = result.snapshots.keys() - checked if transaction.deleted["index"] else set()
            if not new or rounds == _CHECKS_BESIDE_COMMITS:
                _require_whole(context, result, new)
                history.rewrite(lease, head, result, still_unwanted)
                return
        _require_whole(context, result, new)
        checked, rounds = checked | new, rounds + 1


def _require_whole(context: MaintenanceContext, catalog: Catalog, snapshots: set[str]) -> None:
    if snapshots:
        view = replace(catalog, snapshots={name: catalog.snapshots[name] for name in snapshots})
        with context.session(context.history.begin(view)) as session:
            try:
                session.require("check", "--with-cache")
            except Damaged:
                raise Overtaken(
                    "A new commit needs data that gc was removing, so gc changed nothing. "
                    "Run it again."
                ) from None


def _unreached(
    context: MaintenanceContext,
    listed: list[Entry],
    start: Head,
    commit_ids: Set[str] | None,
    reached: Catalog,
    transaction: Transaction,
) -> Iterator[Entry]:
    """The listed objects that the head does not reach. With no `commit_ids`, all journals stay.

    A pack that was not listed stays even if restic deleted it: a commit under way may own it.
    """
    history = context.history
    segments = history.remote.layout.segment(history.id, "")
    journal = history.remote.layout.journal(history.id, "")
    archive = history.remote.layout.listing(history.id, "")
    listings = {each.name for each in reached.archived}
    for entry in listed:
        folder, _, name = entry.key.rpartition("/")
        if (
            (f"{folder}/" == segments and name not in start.catalog)
            or (f"{folder}/" == journal and commit_ids is not None and name not in commit_ids)
            or (f"{folder}/" == archive and name not in listings)
            or (folder == f"{history.root}snapshots" and name not in reached.snapshots)
            or (folder == f"{history.root}index" and name not in reached.index)
            or (name in transaction.deleted["data"] and entry.key == transaction.key("data", name))
        ):
            yield entry


def _record_sizes(
    context: MaintenanceContext, lease: Lease, spared: Set[Entry], *, pruned: bool
) -> None:
    """The journals' objects are many, and gc adds none, so they are not listed again."""
    history, remote = context.history, context.history.remote
    folders = history.root, remote.layout.segment(history.id, "")
    left = [entry for folder in folders for entry in remote.patient.list(folder)]
    left += (entry for entry in spared if not entry.key.startswith(folders))
    packs = sum(entry.size for entry in _packs(history.root, left)) if pruned else None
    context.check()
    lease.update(
        lambda head: replace(
            head,
            totals=head.totals and replace(head.totals, bytes=sum(entry.size for entry in left)),
            upkeep=replace(head.upkeep, pruned_bytes=packs),
        )
    )
