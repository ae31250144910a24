"""What the plugin asks the store before it spends any of the pool on a volume."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cluster.claims import sources
from cluster.claims.errors import Mismatch
from cluster.claims.ledger import Ledger
from cluster.claims.parameters import Context, volume_name
from cluster.claims.sizes import USUAL, bytes_on_disk
from initrestore.findings import newest_commit
from snapshots.errors import Damaged, HeadMissing, NoHistory
from snapshots.history.history import History
from snapshots.history.lease import OWNERS_TURN_S
from snapshots.history.remote import Remote
from snapshots.load.commits import SavedCommits
from volumes.errors import NewerFormat

_POLL_S = 0.5


@dataclass(frozen=True)
class Found:
    size: int  # of the volume, which may have grown
    needed: int  # bytes, to restore it
    variables: Mapping[str, str]  # that the restore needs besides
    seed_is_pinned: bool


def look_up(remote: Remote, volume_id: str, context: Context) -> Found:
    """Raises unless the name has the history that a claim may start from, or a pinned source."""
    variables: dict[str, str] = {}
    seen, where = remote.read_head(), remote.url(remote.layout.name)
    try:
        seed = sources.pinned_seed(remote, volume_id, context)
    except (Damaged, HeadMissing, NewerFormat):
        if not (seen and seen.head.has_history):
            raise
        seed = None  # a copy that has a history needs its source no more
    remedy = "A claim never starts empty. Check the class's Secret and the bucket."
    if seen and seen.head.has_history:
        commit = newest_commit(History.open(remote, seen.head.history), seen.head)
        # Another history with data in it is a clone that someone put there on purpose.
        is_other = context.get("history", seen.head.history) != seen.head.history
        if is_other and not any(volume.entries for volume in commit.volumes):
            raise NoHistory(f"{where} has an empty history in place of this claim's. {remedy}")
    elif seed:
        commit = SavedCommits(remote.named(context["source"])).choose(seed)
        variables = {"RIDEALONG_SEED_FROM": context["source"], "RIDEALONG_SEED_AT": seed}
    elif "source" in context:
        raise NoHistory(f"{where} has no history, and its source is no longer pinned. {remedy}")
    else:
        raise NoHistory(f"{where} has no history, though it had one. {remedy}")
    if [volume.name for volume in commit.volumes] != [name := volume_name(context)]:
        raise Mismatch(f"{where} must hold one volume, called {name}, to serve this claim.")
    entry = Ledger(remote).volume(volume_id)
    size = entry.size if entry else int(context.get("size", USUAL))
    return Found(size, bytes_on_disk(commit.volumes[0]), variables, bool(seed))


def give_the_owner_a_turn(remote: Remote, is_cancelled: Callable[[float], bool]) -> None:
    """After an outage, a lease has expired even if its owner is alive and has work to save."""
    first = remote.read_head()
    if first and not first.head.lease.released:
        for _ in range(round(OWNERS_TURN_S / _POLL_S)):
            seen = remote.read_head()
            if not seen or seen.version != first.version or is_cancelled(_POLL_S):
                return
