"""A protected pod as one thing, whether a sidecar saves it, or a node's plugin, or both."""

from backends.clock import Clock
from cluster.api import Api
from cluster.claims import states
from cluster.claims.objects import ClaimedVolume
from cluster.claims.plugins import Plugins
from cluster.errors import Unsaved
from cluster.objects import Object, entries, mapping
from cluster.pods import Pod
from cluster.sidecars import Sidecars
from volumes.host.version import BEFORE_REPORTS


class ProtectedPods:
    """With `lasting_only`, an ephemeral volume does not count, since it goes with its pod."""

    def __init__(self, api: Api, clock: Clock, *, lasting_only: bool) -> None:
        self._sidecars = Sidecars(api)
        self.plugins = Plugins(api, clock)
        self._lasting_only = lasting_only
        self.pods = self._sidecars.pods

    def volumes(self, pod: Pod) -> list[ClaimedVolume]:
        return self.plugins.volumes_of(pod, lasting_only=self._lasting_only)

    def ignore_claims(self) -> None:
        self.plugins.volumes = {}

    def covers(self, pod: Pod) -> bool:
        return bool(pod.sidecar or self.volumes(pod))

    def holds_nothing(self, pod: Pod) -> bool:
        return pod.holds_nothing and not (self.volumes(pod) and pod.has_started_a_container)

    def is_saving_last(self, pod: Pod) -> bool:
        """Whether the pod has ended, and its node is not done with one of its claims."""
        volumes = self.volumes(pod) if pod.finished and pod.leaving else []
        try:
            return bool(volumes) and any(self.plugins.statuses(pod, volumes))
        except Unsaved:
            return True

    def flush(self, pod: Pod, timeout_s: float) -> Object:
        """Returns the sidecar's commit, or else the first claim's."""
        volumes = self.volumes(pod)
        commit = self.plugins.flush(pod, volumes, timeout_s) if volumes else {}
        return self._sidecars.flush(pod, timeout_s) if pod.sidecar or not volumes else commit

    def status(self, pod: Pod) -> Object:
        if not (volumes := self.volumes(pod)):
            return self._sidecars.status(pod)
        claims = {}
        for volume, status in zip(volumes, self.plugins.statuses(pod, volumes), strict=True):
            if status is None:
                raise Unsaved(f"Claim {volume.claim[1]} is not in use on the pod's node.")
            claims[volume.claim[1]] = status
        return merged(self._sidecars.status(pod) if pod.sidecar else None, claims)


def merged(sidecar: Object | None, claims: dict[str, Object]) -> Object:
    """The worst of the statuses, with all their conditions. `claims` then has each claim's own."""
    parts = [*filter(None, [sidecar]), *claims.values()]
    conditions = entries(sidecar or {}, "conditions") + [
        condition | {"message": f"Claim {name}: {condition['message']}"}
        for name, status in claims.items()
        for condition in entries(status, "conditions")
    ]
    at_risk = [part.get("at_risk_s") for part in parts]
    arrivals = [arrival for part in parts if (arrival := mapping(part, "restore"))]
    lossy = [a for a in arrivals if a.get("lost_after") or a.get("outcome") == "new"]
    return min(parts, key=lambda part: states.rank(part["state"])) | {
        "conditions": conditions,
        "at_risk_s": None if None in at_risk else max(map(float, filter(None, at_risk)), default=0),
        "history": ",".join(str(part.get("history")) for part in parts),
        "restore": next(iter(lossy + arrivals), None),
        "claims": claims,
        "version": version_of(parts[0]),  # the sidecar's, if there is one
    }


def version_of(status: Object) -> str | None:
    """None if the answer came from the store, since the sidecar gave none."""
    unreported = None if status.get("source") == "store" else BEFORE_REPORTS
    return str(found) if (found := status.get("version")) else unreported
