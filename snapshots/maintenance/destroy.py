"""Deleting a name's data. A tombstone stays, so that no former owner can restore the head."""

from msgspec.structs import replace

from snapshots.errors import LeaseHeld, NameTaken, NoHistory, Overtaken
from snapshots.history.head import MaintenanceState, VersionedHead
from snapshots.history.head_edits import is_owned
from snapshots.history.remote import Remote
from snapshots.maintenance.inventory import Inventory, delete_all
from snapshots.repository.layout import new_id


def unowned(remote: Remote) -> VersionedHead:
    seen, where = remote.read_head(), remote.url(remote.layout.name)
    if seen is None:
        raise NoHistory(f"There is no {where}. `ridealong names` lists what there is.")
    if is_owned(remote, seen):
        raise LeaseHeld(f"{seen.head.owner} still owns {where}. Stop it first.")
    if seen.head.pins:
        raise NameTaken(
            f"{where} has a commit pinned as {min(seen.head.pins)}. Delete the VolumeSnapshot or "
            "the copy that needs it, or use `ridealong pin --remove`."
        )
    return seen


def destroy(remote: Remote, confirmed: VersionedHead) -> int:
    """Return the bytes deleted. A second run finishes an interrupted one."""
    inventory = Inventory.take(remote)  # before the swap: what comes later is a new history's
    head = confirmed.head
    tombstone = replace(
        head,
        destroyed=True,
        owner="destroy",
        epoch=head.epoch + 1,
        lease=replace(head.lease, released=True),
        nonce=new_id(),
        commit=None,
        fallback=None,
        catalog=(),
        journal=(),
        conditions={},
        rollback=None,
        totals=None,
        upkeep=MaintenanceState(),
        user=None,
        deleted=None,
        round=None,
        mirror=None,
    )
    seen = remote.swap_head(confirmed, tombstone, remote.patience_s)
    if seen is None or seen.head.nonce != tombstone.nonce:
        raise Overtaken(
            f"{remote.layout.name} was used meanwhile, so nothing was deleted. See its status."
        )
    folders = (*inventory.histories.values(), *inventory.rescues.values())
    entries = [entry for folder in folders for entry in folder]
    delete_all(remote, (entry.key for entry in entries))
    return sum(entry.size for entry in entries)
