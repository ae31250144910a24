"""CSI's controller service. Our own controller calls the same functions directly."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from backends.errors import BadSettings
from cluster.claims import access_modes, deletion, parameters, provision, sources, volume_snapshots
from cluster.claims.errors import Mismatch, StillWorking, UnknownVolume
from cluster.claims.ledger import Ledger, SnapshotEntry
from cluster.claims.modes import MODE, as_setting, require_mode
from cluster.claims.parameters import KUBERNETES, Context
from cluster.claims.sources import Source, Waiting
from cluster.claims.stores import Stores
from csi.services import requests
from csi.services.directory import Directory
from csi.services.server import Reply, Waits
from volumes.host.keyed_lock import KeyedLock

_VOLUMES, _SNAPSHOTS, _LIST_SNAPSHOTS, _CLONES, _GROWTH = 1, 5, 6, 7, 9
_SINGLE_NODE_MULTI_WRITER = 13
_TOKEN = "after "


class ControllerService:
    """`wake` has a name's owner read its head now, if that owner is in this process."""

    def __init__(
        self,
        stores: Stores,
        directory: Directory,
        wake: Callable[[str], None],
        on_delete: Callable[[], None],
    ) -> None:
        self._stores = stores
        self._directory = directory
        self._wake = wake
        self._on_delete = on_delete
        self._changing = KeyedLock()

    def _waiting(self, waits: Waits) -> Waiting:
        def waiting(name: str) -> bool:
            self._wake(name)
            return waits()

        return waiting

    def _context(self, id_: str) -> Context:
        if (context := self._directory.context(id_)) is None:
            raise UnknownVolume("There is no such volume.")
        return context

    def controller_get_capabilities(self, request: Any, waits: Waits) -> Reply:
        kinds = _VOLUMES, _SNAPSHOTS, _LIST_SNAPSHOTS, _CLONES, _GROWTH, _SINGLE_NODE_MULTI_WRITER
        return {"capabilities": [{"rpc": {"type": kind}} for kind in kinds]}

    def create_volume(self, request: Any, waits: Waits) -> Reply:
        wanted, stores, given = self._wanted(request), self._stores, request.volume_content_source
        source_id = given.snapshot.snapshot_id or given.volume.volume_id
        if request.HasField("volume_content_source") and not source_id:
            raise BadSettings("The request's source names neither a snapshot nor a volume.")
        if source_id:
            wanted = replace(wanted, settings={**wanted.settings, "source-id": source_id})
        with self._changing.held(wanted.id):
            if not (made := provision.made_before(stores, wanted)):
                wanted = replace(wanted, source=self._source(given))
                made = provision.provision(stores, wanted, self._waiting(waits))
        compared = "source-id", MODE, *parameters.OF_A_CLASS
        if any(made.context.get(key) != wanted.settings.get(key) for key in compared):
            raise Mismatch(f"The volume {wanted.id} already exists, with other arguments.")
        volume = {"volume_id": wanted.id, "capacity_bytes": made.size}
        volume |= {"volume_context": made.context, "content_source": given if source_id else None}
        return {"volume": volume}

    def _wanted(self, request: Any) -> provision.Request:
        name, given = requests.required(request, "name"), dict(request.parameters)
        asked = requests.required(request, "volume_capabilities")
        block, *others = {requests.capability(each).block for each in asked}
        if others:
            raise BadSettings("A volume is either a raw block device or a file system, not both.")
        if request.mutable_parameters:
            raise BadSettings("A volume cannot be made with mutable parameters.")
        access_modes.require_filesystem("" if block else given.get(f"{KUBERNETES}fstype", ""))
        settings = parameters.of_class(given, self._stores.parsers) | as_setting(block=block)
        namespace = given.get(f"{KUBERNETES}pvc/namespace", "default")
        if claim := given.get(f"{KUBERNETES}pvc/name"):
            settings["claim"] = f"{namespace}/{claim}"
        id_, sizes = provision.volume_id(namespace, name), request.capacity_range
        return provision.Request(id_, settings, sizes.required_bytes, sizes.limit_bytes)

    def _source(self, given: Any) -> Source | None:
        if id_ := given.snapshot.snapshot_id:
            return volume_snapshots.as_source(self._stores, id_)
        if id_ := given.volume.volume_id:
            context = self._context(id_)
            return sources.of_volume(self._stores.briefly(context), id_, context)
        return None

    def delete_volume(self, request: Any, waits: Waits) -> None:
        with self._changing.held(id_ := requests.required(request, "volume_id")):
            if context := self._directory.context(id_):
                deletion.delete(self._stores, id_, context)
                self._on_delete()

    def controller_expand_volume(self, request: Any, waits: Waits) -> Reply:
        id_ = requests.required(request, "volume_id")
        sizes = requests.required(request, "capacity_range")
        if request.HasField("volume_capability"):
            requests.capability(request.volume_capability)
        with self._changing.held(id_):
            bounds = sizes.required_bytes, sizes.limit_bytes
            size = provision.grow(self._stores, id_, self._context(id_), *bounds)
        return {"capacity_bytes": size, "node_expansion_required": True}

    def validate_volume_capabilities(self, request: Any, waits: Waits) -> Reply:
        id_, context = requests.required(request, "volume_id"), dict(request.volume_context)
        wanted = requests.required(request, "volume_capabilities")
        made = self._context(id_)
        try:
            for each in wanted:
                require_mode(made, block=requests.capability(each).block)
        except BadSettings as error:
            return {"message": str(error)}
        return {"confirmed": {"volume_context": context, "volume_capabilities": wanted}}

    def create_snapshot(self, request: Any, waits: Waits) -> Reply:
        name, id_ = (
            requests.required(request, "name"),
            requests.required(request, "source_volume_id"),
        )
        for key in (key for key in request.parameters if not key.startswith(KUBERNETES)):
            raise BadSettings(f"A snapshot's class takes no parameters. Remove {key[:63]}.")
        with self._changing.held(name):
            context, waiting = self._context(id_), self._waiting(waits)
            return _described(*volume_snapshots.create(self._stores, name, id_, context, waiting))

    def delete_snapshot(self, request: Any, waits: Waits) -> None:
        volume_snapshots.delete(self._stores, requests.required(request, "snapshot_id"))
        self._on_delete()

    def list_snapshots(self, request: Any, waits: Waits) -> Reply:
        token, volume = request.starting_token, request.source_volume_id
        listed: list[Reply] = []
        if token and not token.startswith(_TOKEN):
            raise StillWorking("That starting_token is not one of ours. List from the start.")
        if request.max_entries < 0:
            raise BadSettings("max_entries cannot be negative.")
        ids = [request.snapshot_id] if request.snapshot_id else sorted(self._snapshot_ids())
        for id_ in (id_ for id_ in ids if id_ > token.removeprefix(_TOKEN)):
            entry = volume_snapshots.find(self._stores, id_)
            if entry and volume in ("", entry.volume):
                if len(listed) == request.max_entries > 0:
                    token = _TOKEN + listed[-1]["snapshot"]["snapshot_id"]
                    return {"entries": listed, "next_token": token}
                listed.append(_described(id_, entry))
        return {"entries": listed}

    def _snapshot_ids(self) -> list[str]:
        return [
            volume_snapshots.id_of(label, secret)
            for secret in self._directory.secrets()
            for label in Ledger(self._stores.home(secret)).snapshot_labels()
        ]


def _described(id_: str, entry: SnapshotEntry) -> Reply:
    made = {"seconds": int(entry.time.timestamp()), "nanos": entry.time.microsecond * 1000}
    ids = {"snapshot_id": id_, "source_volume_id": entry.volume}
    return {
        "snapshot": ids | {"size_bytes": entry.size, "creation_time": made, "ready_to_use": True}
    }
