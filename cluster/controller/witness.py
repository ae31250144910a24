"""A short-lived pod that reads a name's head with the protected pod's own credentials.

The controller reads no pod's Secret, so this is how it learns whether a lease is still renewed.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import msgspec
from msgspec import Struct

from cluster import stand_in
from cluster.controller import names, times
from cluster.objects import SIDECAR, Object, entries, mapping, named
from cluster.pods import Pod
from sidecar.status import from_head, stored_age_s
from snapshots.history.head import VersionedHead
from snapshots.history.lease import OWNERS_TURN_S
from snapshots.history.remote import Remote

STUMBLE_S = 5.0  # a store that takes this long to answer may have been down
_LONGEST_WATCH_S = 45.0
_POLL_S = 0.5


class LeaseReport(Struct, frozen=True):
    lease: Literal["held", "released", "expired"] | None
    commit: str | None
    age_s: float | None  # how long ago the store last had every write


def read_lease(remote: Remote) -> LeaseReport:
    return _report(remote, remote.read_head())


def watch_lease(remote: Remote, least_s: float) -> LeaseReport:
    """Wait until the lease is either renewed, or has expired and `least_s` have passed."""
    clock, first, began = remote.clock, None, remote.clock.monotonic()
    while True:
        asked, seen = clock.monotonic(), remote.read_head()
        if clock.monotonic() - asked > STUMBLE_S:
            began, least_s = clock.monotonic(), max(least_s, OWNERS_TURN_S)
        first, report = first or seen, _report(remote, seen)
        enough_s = {"held": max(least_s, _LONGEST_WATCH_S), "expired": least_s}
        is_renewed = first and seen and seen.version != first.version
        if is_renewed or clock.monotonic() - began >= enough_s.get(report.lease or "", 0):
            return report
        clock.sleep(_POLL_S)


def _report(remote: Remote, seen: VersionedHead | None) -> LeaseReport:
    status = from_head(remote.layout.name, remote.store, seen)
    commit = status.commit.id if status.commit else None
    return LeaseReport(status.lease, commit, stored_age_s(status, remote.clock.now()))


@dataclass(frozen=True, slots=True)
class Witness:
    namespace: str
    name: str
    uid: str
    about: str
    created: datetime
    finished: datetime | None
    lease_report: LeaseReport | None
    trouble: str

    @property
    def path(self) -> str:
        return f"{names.core(self.namespace, 'pods')}/{self.name}"


def read(found: Object) -> Witness | None:
    pod = Pod(found)
    about = mapping(pod.metadata, "labels").get(names.WITNESS)
    if pod.name != _name(about):
        return None
    status = named(entries(mapping(found, "status"), "containerStatuses"), SIDECAR) or {}
    ended, lease_report, trouble = mapping(status, "state", "terminated"), None, pod.trouble
    if ended.get("exitCode") == 0:
        try:
            lease_report = msgspec.json.decode(ended.get("message", ""), type=LeaseReport)
        except ValueError:
            trouble = "it left no answer"
    created = datetime.fromisoformat(pod.metadata["creationTimestamp"])
    finished = times.parse(ended.get("finishedAt")) or (created if pod.finished else None)
    return Witness(
        pod.namespace, pod.name, pod.uid, str(about), created, finished, lease_report, trouble
    )


def _name(uid: object) -> str:
    return f"ridealong-witness-{uid}"


def make(found: Object, image: str, watch_s: float | None = None) -> Object:
    pod, arguments = Pod(found), [] if watch_s is None else [f"--watch={watch_s:g}s"]
    witness = stand_in.of(pod, image, ["ridealong", "witness"], arguments)
    witness["metadata"] = {
        "name": _name(pod.uid),
        "labels": {names.WITNESS: pod.uid},
        "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}],
    }
    elsewhere = {"nodeSelectorTerms": [stand_in.away_from([pod.node or ""])]}
    witness["spec"]["affinity"] = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": elsewhere}
    }
    return witness
