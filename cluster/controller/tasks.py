"""What a plan can ask of the cluster. Each is safe to repeat, and names its object by UID."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

from cluster.api import Api
from cluster.controller import names, times, witness
from cluster.controller.watched import WatchedPod
from cluster.controller.witness import Witness
from cluster.errors import ApiError, ClusterDenied
from cluster.inject.state import claim_like
from cluster.objects import Object

log = logging.getLogger(__name__)

GONE, CONFLICT = 404, 409

TaskKey = tuple[str, str]  # the kind of task, and its object's UID


class Task(Protocol):
    def run(self, api: Api) -> None: ...


@contextmanager
def unless(*codes: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code not in codes:
            raise


@dataclass(frozen=True)
class Event:
    about: Object
    reason: str
    message: str
    occasion: str  # with the object and the reason, it names the Event, so none is made twice
    at: datetime = field(compare=False)
    warning: bool = True
    source: str = names.NAME

    def run(self, api: Api) -> None:
        about = self.about
        mark = hashlib.sha256(f"{about['uid']} {self.reason} {self.occasion}".encode()).hexdigest()
        event = {
            "metadata": {"name": f"{about['name'][:200].rstrip('.-')}.{mark[:16]}"},
            "involvedObject": about,
            "reason": self.reason,
            "message": self.message[:1000],
            "type": "Warning" if self.warning else "Normal",
            "firstTimestamp": times.stamp(self.at),
            "lastTimestamp": times.stamp(self.at),
            "count": 1,
            "source": {"component": self.source},
        }
        try:
            with unless(CONFLICT, GONE):
                api.post(names.core(about["namespace"], "events"), event)
        except ClusterDenied as error:  # a quota, say, must not hold up a flush
            log.warning("No Event was made for %s: %s %s", about["name"], self.message, error)


@dataclass(frozen=True)
class Patch:
    """Events are posted first, because no plan asks for them again once the patch is applied."""

    path: str
    changes: Object
    events: tuple[Event, ...] = ()

    def run(self, api: Api) -> None:
        for event in self.events:
            event.run(api)
        with unless(CONFLICT, GONE):  # the next plan starts from the newer object
            api.patch(self.path, self.changes)


def annotate(pod: WatchedPod, changes: Mapping[str, str | None], events: list[Event]) -> Patch:
    return Patch(pod.path, {"metadata": {"uid": pod.uid, "annotations": changes}}, tuple(events))


@dataclass(frozen=True)
class StartWitness:
    pod: WatchedPod
    image: str
    watch_s: float | None = None

    def run(self, api: Api) -> None:
        with unless(CONFLICT, GONE):
            found = api.get(self.pod.path)
            if found["metadata"]["uid"] == self.pod.uid:
                made = witness.make(found, self.image, self.watch_s)
                api.post(names.core(self.pod.namespace, "pods"), made)


@dataclass(frozen=True)
class Delete:
    """Deletes a pod at once, without waiting for its node."""

    pod: WatchedPod | Witness

    def run(self, api: Api) -> None:
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.pod.uid}}
        with unless(CONFLICT, GONE):
            api.delete(self.pod.path, options)


@dataclass(frozen=True)
class Evict:
    pod: WatchedPod

    def run(self, api: Api) -> None:
        with unless(CONFLICT, GONE):
            api.evict(self.pod.namespace, self.pod.name, self.pod.uid)


@dataclass(frozen=True)
class MakeClaim:
    """Makes a state folder's claim. The data's claim owns it, so both last equally long."""

    namespace: str
    name: str
    like: str

    def run(self, api: Api) -> None:
        path = names.core(self.namespace, "persistentvolumeclaims")
        found = api.get(f"{path}/{self.like}")
        kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
        owner = kind | {"name": self.like, "uid": found["metadata"]["uid"]}
        metadata = {"name": self.name, "ownerReferences": [owner]}
        with unless(CONFLICT):
            api.post(path, kind | {"metadata": metadata, "spec": claim_like(found)})
