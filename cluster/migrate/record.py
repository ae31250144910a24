"""How far a migration has come. It is kept in a ConfigMap, so that any later run can go on."""

import logging
import secrets
from typing import Literal

import msgspec
from msgspec import Struct, field

from backends.errors import BadSettings
from cluster.errors import ApiError
from cluster.migrate.namespace import Namespace
from cluster.objects import Object, mapping
from snapshots.errors import Overtaken
from volumes.errors import NewerFormat

log = logging.getLogger(__name__)

LABELS = {"app.kubernetes.io/name": "ridealong-migrate"}
FORMAT = 1


class ClaimMove(Struct):
    old: Object  # the claim as it was
    old_policy: str  # its volume's reclaim policy
    size: str  # of the new volume
    new_volume: str = ""

    @property
    def name(self) -> str:
        return str(self.old["metadata"]["name"])

    @property
    def old_volume(self) -> str:
        return str(self.old["spec"]["volumeName"])

    @property
    def staging(self) -> str:
        """The claim that has the new volume until the switch."""
        return f"{self.name}-ridealong"


class Replica(Struct):
    """The claims that one pod uses, which are switched in one stop."""

    claims: list[ClaimMove]
    # The app runs on the old claims while `copying`, and may be down while `stopping`.
    stage: Literal["copying", "stopping", "verified", "done"] = "copying"

    @property
    def names(self) -> list[str]:
        return [claim.name for claim in self.claims]


class ClaimsPlan(Struct):
    storage_class: str
    reclaim_policy: str  # the class's
    user: int | None  # who copies; None leaves it to the cluster
    annotations: dict[str, str]  # settings, for the new claims
    old_templates: list[Object]  # the claim templates that change
    replicas: list[Replica]
    size: str | None = None  # as it was asked for
    undoing: bool = False

    @property
    def template_names(self) -> list[str]:
        return [template["metadata"]["name"] for template in self.old_templates]


class Saving(Struct):
    """The pod whose emptyDirs are being saved."""

    name: str
    uid: str
    saved: bool = False  # its app is stopped, and the last save is made


class EmptyDirsPlan(Struct):
    flags: dict[str, str]  # inject's
    strategy: Object  # a StatefulSet's own, to put back
    unsaved: dict[str, str]  # the UID of each pod that it began with, until that is saved
    pod: Saving | None = None


class Record(Struct):
    image: str
    workload: Object  # as it last was while it ran
    claims: ClaimsPlan | None = None
    empty_dirs: EmptyDirsPlan | None = None
    held: bool = False  # the workload may be deleted, or scaled to zero
    step: str = ""
    run: str = field(default_factory=lambda: secrets.token_hex(4))
    format: int = FORMAT

    @property
    def is_finished(self) -> bool:
        claims = self.claims
        going = claims and (claims.undoing or any(r.stage != "done" for r in claims.replicas))
        return not (going or self.empty_dirs or self.held)


class Records:
    """Each write is conditional, so of two runs only the one that began later goes on."""

    def __init__(self, space: Namespace, kind: str, workload: str) -> None:
        self._space = space
        self.name = f"ridealong-migrate-{kind.lower()}-{workload}"
        self.path = space.path("configmaps", self.name)
        self._version: str | None = None

    def read(self) -> Record | None:
        if not (found := self._space.find(self.path)):
            return None
        self._version = found["metadata"]["resourceVersion"]
        try:
            record = msgspec.json.decode(mapping(found, "data").get("record", ""), type=Record)
        except ValueError as error:
            raise BadSettings(f"The ConfigMap {self.name} is not migrate's ({error}).") from None
        if record.format > FORMAT:
            raise NewerFormat("A later ridealong began this migration. Finish it with that one.")
        return msgspec.structs.replace(record, run=secrets.token_hex(4))

    def write(self, record: Record, step: str = "") -> None:
        """`step` says what comes next."""
        record.step = step or record.step
        api, data = self._space.api, {"data": {"record": msgspec.json.encode(record).decode()}}
        try:
            if self._version:
                made = api.patch(self.path, data | {"metadata": {"resourceVersion": self._version}})
            else:
                metadata = {"metadata": {"name": self.name, "labels": LABELS}}
                made = api.post(self._space.path("configmaps"), data | metadata)
        except ApiError as error:
            if error.code in (404, 409):
                raise Overtaken("Another `migrate` has taken over this workload.") from None
            raise
        self._version = made["metadata"]["resourceVersion"]
        if step:
            log.info("%s.", step)

    def remove(self) -> None:
        self._space.api.delete(self.path, {"preconditions": {"resourceVersion": self._version}})
        self._version = None
