"""What a copy or a snapshot is made from, and the pin that keeps it until it is needed no more."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from cluster.claims.errors import StillWorking, UnknownVolume
from cluster.claims.ledger import Ledger
from cluster.claims.modes import is_block
from cluster.claims.parameters import Context
from cluster.claims.sizes import USUAL
from snapshots.errors import NoHistory
from snapshots.history.remote import Remote
from snapshots.maintenance import pins

_POLL_S = 0.25

Waiting = Callable[[str], bool]
"""Called while an owner is awaited, with its name. Returns whether to go on waiting."""


@dataclass(frozen=True)
class Source:
    secret: str | None
    name: str
    at: str | datetime | None  # None for what the volume holds now
    origin: str  # the same whenever the same is asked for, also in a rebuilt cluster
    size: int = 0  # of the volume, if it is one
    block: bool | None = None  # likewise; its newest writes may be in no commit yet


def label_for(kind: str, unique: str) -> str:
    return f"{kind}-{hashlib.sha256(unique.encode()).hexdigest()[:32]}"


def of_volume(remote: Remote, id_: str, context: Context) -> Source:
    """A copy that was never mounted has no history yet, and still equals its own source."""
    entry, secret, name = Ledger(remote).volume(id_), context.get("secret"), context["name"]
    size = entry.size if entry else int(context.get("size", USUAL))
    seed = pinned_seed(remote, id_, context)  # read first, since it goes once there is a history
    if (seen := remote.read_head()) and seen.head.has_history:
        return Source(secret, name, None, name, size, is_block(context))
    if seed is None:
        raise UnknownVolume(f"The volume {id_} has no history.")
    return Source(secret, context["source"], seed, name, size, is_block(context))


def pinned_commit(remote: Remote, label: str) -> str | None:
    seen = remote.read_head()
    pin = seen.head.pins.get(label) if seen else None
    return pin.commit if pin else None


def pinned_seed(remote: Remote, id_: str, context: Context) -> str | None:
    """The commit that a copy is to start from, until it has."""
    if "source" not in context:
        return None
    return pinned_commit(remote.named(context["source"]), label_for("copy", id_))


def release_seed(remote: Remote, id_: str, context: Context) -> None:
    if "source" in context:
        release(remote.named(context["source"]), label_for("copy", id_))


def hold(remote: Remote, at: str | datetime | None, label: str, waiting: Waiting) -> str:
    """Pin the commit, and return its id. A repeated call gets the same."""
    if commit := pinned_commit(remote, label):
        return commit
    if at is not None:
        return pins.pin(remote, label, at).id
    while not (commit := pins.request(remote, label).commit):
        if not waiting(remote.layout.name):
            raise StillWorking(f"Waiting for the owner of {remote.layout.name} to save it.")
        remote.clock.sleep(_POLL_S)
    return commit


def release(remote: Remote, label: str) -> None:
    with suppress(NoHistory):
        pins.unpin(remote, label)
