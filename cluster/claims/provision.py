"""Making and growing a volume. Our controller and CSI's controller service both come here."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from backends.errors import BadSettings
from cluster.claims import adoption, sources
from cluster.claims.errors import BadSize, Mismatch, UnknownVolume
from cluster.claims.ledger import Ledger, VolumeEntry
from cluster.claims.modes import is_block
from cluster.claims.names import VOLUME
from cluster.claims.parameters import Context
from cluster.claims.sizes import size_for
from cluster.claims.sources import Source, Waiting
from cluster.claims.stores import Stores
from cluster.objects import PREFIX
from snapshots.errors import NameTaken
from snapshots.history.head import Head
from snapshots.history.remote import Remote
from snapshots.load.commits import SavedCommits
from snapshots.maintenance.empty import ensure_history
from snapshots.repository.layout import check_name

_NOWHERE = {"RIDEALONG_VOLUMES": "/nonexistent/volume", "RIDEALONG_STATE_DIR": "/nonexistent/state"}


@dataclass(frozen=True)
class Request:
    id: str
    settings: Mapping[str, str]  # the checked parameters, and `claim` if it is known
    required: int  # bytes; 0 for a bound that was not given
    limit: int = 0
    source: Source | None = field(default=None, kw_only=True)
    after_a_deleted_claim: bool = field(default=False, kw_only=True)  # whose volume is still there

    @property
    def namespace(self) -> str:
        return self.id.partition("/")[0]

    @property
    def name(self) -> str:
        """The history's."""
        if "name" in self.settings:
            return self.own_name("name")
        if self.settings.get("naming") != "claim":
            return self.id
        if "claim" not in self.settings:
            raise BadSettings("`naming: claim` needs the claim's name, and the request lacks it.")
        return check_name(f"{self.namespace}/claim/{self.settings['claim'].partition('/')[2]}")

    def own_name(self, setting: str) -> str:
        if not (name := self.settings[setting]).startswith(f"{self.namespace}/"):
            raise BadSettings(
                f"{PREFIX}{setting} must start with {self.namespace}/, since a claim reaches only "
                "its own namespace. Someone with the store's keys can copy it there: "
                f"`ridealong clone {self.namespace}/{name.rpartition('/')[2]} --name {name}`"
            )
        return name


def volume_id(namespace: str, request_name: str) -> str:
    """Kubernetes asks for pvc-UID. Any other name is hashed, since it may hold anything."""
    uid = re.fullmatch(r"pvc-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", request_name)
    unique = uid[1] if uid else hashlib.sha256(request_name.encode()).hexdigest()[:32]
    if not re.fullmatch("[a-z0-9][a-z0-9-]{0,62}", namespace):
        raise BadSettings(f"{namespace[:63]!r} is not the name of a namespace.")
    return check_name(f"{namespace}/volume/{unique}")


def made_before(stores: Stores, request: Request) -> VolumeEntry | None:
    """Ask this before looking for a source, which may have gone since."""
    entry = Ledger(stores.home(request.settings.get("secret"))).volume(request.id)
    if entry and (entry.size < request.required or 0 < request.limit < entry.size):
        raise Mismatch(f"The volume {request.id} already exists, with {entry.size:,} bytes.")
    return entry


def provision(stores: Stores, request: Request, waiting: Waiting) -> VolumeEntry:
    """For a volume that was not `made_before`. If it is interrupted, it can be repeated."""
    context, source = {**request.settings, "name": request.name}, _source(stores, request)
    least, block = source.size if source else 0, is_block(context)
    size = size_for(request.required or least, request.limit, block=block)
    if size < least:
        raise BadSize(f"The source has {least:,} bytes. Ask for at least that much.")
    remote, variables = stores.briefly(context), stores.open(context)[1]
    window_s = stores.parsers.settings({**variables, **_NOWHERE}).config().window_s
    remote.probe()
    remote.require_window(window_s)
    if (seen := remote.read_head()) and seen.head.has_history:
        back_to = _rollback_for(remote, seen.head, request, source) if source else None
        with adoption.with_the_class_password(remote):
            commit = SavedCommits(remote).choose(back_to or seen.head.rollback)
        room = None if back_to and least else size
        volume = adoption.only_volume(remote, commit, room, block=block)
        facts = {"history": adoption.take_name(remote, request.id, back_to).history}
    elif "name" in request.settings:
        raise adoption.not_in_this_store(remote)
    elif source:
        volume = _pin_source(remote.named(source.name), request, source, size, waiting)
        facts = {"source": source.name}
    else:
        volume, facts = VOLUME, {"history": ensure_history(remote, VOLUME, request.id).history}
    facts |= {"size": str(size)} | ({"volume": volume} if volume != VOLUME else {})
    entry = VolumeEntry(context | facts, size, source.origin if source else "")
    Ledger(remote).put_volume(request.id, entry)
    return entry


def _source(stores: Stores, request: Request) -> Source | None:
    settings, source = request.settings, request.source
    if sum(("name" in settings, "seed-from" in settings, bool(source))) > 1:
        raise BadSettings(f"Give only one of {PREFIX}name, {PREFIX}seed-from and a data source.")
    if "seed-from" in settings:
        name, when = request.own_name("seed-from"), settings.get("seed-at")
        at = stores.parsers.when(when) if when else None
        return Source(settings.get("secret"), name, at, f"{name} at {when}" if when else name)
    if "seed-at" in settings:
        raise BadSettings(f"{PREFIX}seed-at needs {PREFIX}seed-from.")
    if source and source.block not in (None, is_block(settings)):
        mode = "Block" if source.block else "Filesystem"
        raise BadSettings(f"The source has volumeMode: {mode}. Give its copy the same.")
    if source and source.secret != settings.get("secret"):
        raise BadSettings("The source's class has another `secret`. Use a class with the same.")
    return source


def _rollback_for(remote: Remote, head: Head, request: Request, source: Source) -> str | None:
    """For a copy whose name has a history: the commit to go back to, or None to take it as it is.

    A rebuilt cluster asks for its copies again, and wants them as they were left.
    """
    if head.user == request.id:  # an earlier call was interrupted
        return None
    earlier = Ledger(remote).volume(head.user) if head.user else None
    if earlier and earlier.origin == source.origin and not request.after_a_deleted_claim:
        return None
    if source.name == request.name and isinstance(source.at, str) and source.at in head.lasting:
        return source.at  # its own snapshot
    raise NameTaken(
        f"{remote.layout.name} already has a history, which a copy would replace. Give the "
        "claim another name, or make it with no source and use `ridealong rollback`."
    )


def _pin_source(
    remote: Remote, request: Request, source: Source, size: int, waiting: Waiting
) -> str:
    """Returns the name of its volume. What can be refused is refused before anything is pinned."""
    label, block = sources.label_for("copy", request.id), is_block(request.settings)
    if not ((seen := remote.read_head()) and seen.head.has_history):
        raise adoption.not_in_this_store(remote)
    at = sources.pinned_commit(remote, label) or source.at
    with adoption.with_the_class_password(remote):
        commit = SavedCommits(remote).choose(at)
    volume = adoption.only_volume(remote, commit, None if source.size else size, block=block)
    sources.hold(remote, at and commit.id, label, waiting)
    return volume


def grow(stores: Stores, id_: str, context: Context, required: int, limit: int = 0) -> int:
    """Record the size that the volume has from now on, wherever it is staged. Returns that size."""
    size = size_for(required, limit, block=is_block(context))
    ledger = Ledger(remote := stores.briefly(context))
    if not (entry := ledger.volume(id_)):  # as for a PersistentVolume that was written by hand
        if not ((seen := remote.read_head()) and seen.head.has_history) or seen.head.deleted:
            raise UnknownVolume("There is no such volume.")
        entry = VolumeEntry(dict(context), int(context.get("size", 0)))
    if 0 < limit < entry.size:
        raise BadSize(f"The volume has {entry.size:,} bytes, and cannot shrink.")
    if required > entry.size:
        ledger.put_volume(id_, entry := replace(entry, size=size))
    return entry.size
