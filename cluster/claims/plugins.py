"""Asking the node plugins about a pod's claims, through the API server and so under its RBAC."""

import secrets
import threading
from functools import cached_property
from itertools import count

import msgspec

from backends.clock import Clock
from backends.errors import RidealongError
from cluster.api import Api
from cluster.claims import names
from cluster.claims.objects import VOLUMES, ClaimedVolume, read_volume
from cluster.claims.report import StandbyReport
from cluster.errors import ClusterDenied, Unsaved
from cluster.objects import Object, entries, mapping
from cluster.pods import Pod

_POLL_S = 0.5


class Plugins:
    """For one command. Threads may share it, once `volumes` has been read."""

    def __init__(self, api: Api, clock: Clock) -> None:
        self._api = api
        self._clock = clock
        self._lock = threading.Lock()
        self._asker, self._numbers = secrets.token_hex(4), count(1)

    def _plugins(self, **selectors: str) -> list[Pod]:
        label = f"app.kubernetes.io/name={names.PLUGIN}"
        found = map(Pod, self._api.items("/api/v1/pods", labelSelector=label, **selectors))
        return [pod for pod in found if pod.plugin_port and not pod.finished]

    @cached_property
    def volumes(self) -> dict[tuple[str, str], ClaimedVolume]:
        """By claim. A role from before the volume type still serves a cluster without it."""
        try:
            found = filter(None, map(read_volume, self._api.items(VOLUMES)))
            return {volume.claim: volume for volume in found if not volume.is_released}
        except ClusterDenied:
            try:
                installed = self._plugins()
            except ClusterDenied:
                return {}
            if installed:
                raise
            return {}

    def volumes_of(self, pod: Pod, *, lasting_only: bool = False) -> list[ClaimedVolume]:
        claims = ((pod.namespace, name) for name in pod.claims(lasting_only=lasting_only))
        return [self.volumes[claim] for claim in claims if claim in self.volumes]

    def statuses(self, pod: Pod, volumes: list[ClaimedVolume]) -> list[Object | None]:
        """None for a volume that the pod's node does not have in use."""
        if not pod.node:
            return [None] * len(volumes)
        listed = entries(self._report(pod.node), "volumes")
        found = {each["volume"]: each["status"] for each in listed}
        return [found.get(volume.id) for volume in volumes]

    def standbys(self, node: str) -> dict[str, StandbyReport]:
        try:
            return msgspec.convert(
                mapping(self._report(node), "standbys"), dict[str, StandbyReport]
            )
        except msgspec.ValidationError as error:
            raise RidealongError(f"The plugin of {node} is of a later version ({error}).") from None

    def _report(self, node: str) -> Object:
        if not (plugins := self._plugins(fieldSelector=f"spec.nodeName={node}")):
            raise Unsaved(f"No ridealong plugin runs on {node}, so its claims are not saved.")
        return self._api.get(f"{plugins[0].path}:{plugins[0].plugin_port}/proxy/status")

    def flush(self, pod: Pod, volumes: list[ClaimedVolume], timeout_s: float) -> Object:
        """Only on a cordoned node. This takes no exec, which in a privileged pod would be root."""
        deadline = self._clock.monotonic() + timeout_s
        with self._lock:
            number = next(self._numbers)
            request = {"annotations": {names.FLUSH: f"{self._asker}-{number}"}}
            self._api.patch(f"/api/v1/nodes/{pod.node}", {"metadata": request})
        while True:
            found = self.statuses(pod, volumes)
            answers = [self._answer(v, s, number) for v, s in zip(volumes, found, strict=True)]
            if all(answers):
                return answers[0] or {}
            if self._clock.monotonic() > deadline:
                raise Unsaved(f"The flush did not finish in {timeout_s:.0f} s.")
            self._clock.sleep(_POLL_S)

    def _answer(self, volume: ClaimedVolume, status: Object | None, number: int) -> Object | None:
        """The commit, once this request or a later one of ours has been answered."""
        label = f"Claim {volume.claim[1]}"
        if status is None:
            raise Unsaved(f"{label} is not in use on the pod's node.")
        done = mapping(status, "requested_flush")
        asker, _, answered = done.get("request", "").partition(" ")[2].partition("-")
        if asker == self._asker and int(answered) >= number:
            if done["error"]:
                raise Unsaved(f"{label}: {done['error']}")
            return {"id": done["commit"]}
        if status["state"] in ("failing", "fenced") and not status.get("reported_by"):
            causes = " ".join(condition["message"] for condition in entries(status, "conditions"))
            raise Unsaved(f"{label}: {causes}")
        return None
