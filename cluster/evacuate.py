"""`ridealong evacuate`: save every protected pod of a node and, if asked, move them off it."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from backends.clock import Clock
from backends.errors import BadSettings, RidealongError
from cluster.api import Api
from cluster.claims.warming import Warming
from cluster.controller.watched import SPOT_TAINTS
from cluster.errors import ApiError, ClusterDenied, NotDrained, Unsaved
from cluster.objects import Object, entries, mapping
from cluster.pods import Pod
from cluster.protected import ProtectedPods

log = logging.getLogger(__name__)

Result = Literal[
    "saved", "not_started", "finished", "unsaved",  # after the flush
    "moved", "moved_with_loss", "not_evicted", "not_replaced",  # after the drain
    "would_flush", "would_evict",  # of a dry run
]  # fmt: skip

_POLL_S = 1.0
_FLUSH_IS_FRESH_S = 5.0
_UNHURRIED_S = 300.0


@dataclass(frozen=True)
class PodOutcome:
    namespace: str
    pod: str
    result: Result
    at_risk_s: float | None = None  # None if unknown
    commit: str | None = None
    replacement: str | None = None
    new_node: str | None = None
    message: str | None = None
    warmed_node: str | None = None


@dataclass(frozen=True)
class EvacuationReport:
    node: str
    dry_run: bool
    pods: list[PodOutcome]
    unprotected: int

    def failure(self) -> RidealongError | None:
        def having(*results: Result) -> str:
            return ", ".join(f"{p.namespace}/{p.pod}" for p in self.pods if p.result in results)

        cordon = "" if self.dry_run else f" {self.node} stays cordoned."
        if unsaved := having("unsaved"):
            return Unsaved(f"Not saved, and not safe to evict: {unsaved}.{cordon}")
        if lossy := having("moved_with_loss"):
            return Unsaved(f"Moved, but without all their data: {lossy}.{cordon}")
        if stuck := having("not_evicted", "not_replaced"):
            return NotDrained(f"Not running elsewhere: {stuck}.{cordon}")
        return None


class Evacuation:
    def __init__(
        self, api: Api, clock: Clock, node: str, timeout_s: float, warm_s: float | None = None
    ) -> None:
        self._api = api
        self._protected = ProtectedPods(api, clock, lasting_only=True)
        self._clock = clock
        self._node = node
        self._deadline = clock.monotonic() + timeout_s
        self._timeout_s = timeout_s
        self._warm_s = warm_s
        self._flushed_at: dict[str, float] = {}
        self._histories: dict[str, str | None] = {}

    def run(self, *, drain: bool, dry_run: bool) -> EvacuationReport:
        node = self._cordon(dry_run)
        found = self._protected.pods(fieldSelector=f"spec.nodeName={self._node}")
        running = [
            pod
            for pod in found
            if not pod.finished or pod.left_data_behind or self._protected.is_saving_last(pod)
        ]
        pods = list(filter(self._protected.covers, running))
        if dry_run:
            outcomes = _in_parallel(pods, lambda pod: self._foresee(pod, drain))
        else:
            log.info("Cordoned %s. Flushing %d protected pods.", self._node, len(pods))
            outcomes = _in_parallel(pods, self._flush)
            if drain:
                flushed = dict(zip((pod.uid for pod in pods), outcomes, strict=True))
                outcomes = self._drain(node, pods, flushed)
        return EvacuationReport(self._node, dry_run, outcomes, len(running) - len(pods))

    def _drain(
        self, node: Object, pods: list[Pod], flushed: dict[str, PodOutcome]
    ) -> list[PodOutcome]:
        saved = (
            pod for pod in pods if flushed[pod.uid].result == "saved" and not _why_it_stays(pod)
        )
        cold = {pod.uid for pod in saved if self._protected.volumes(pod)}
        if not (cold and (warm_s := self._time_to_warm_s(node))):
            return _in_parallel(pods, lambda pod: self._move(pod, flushed[pod.uid]))
        deadline = self._clock.monotonic() + warm_s

        def warm_and_move(pod: Pod) -> PodOutcome:
            about = f"{pod.namespace}/{pod.name}", self._protected.volumes(pod)
            warmed = warming.wait(*about, deadline) if pod.uid in cold else None
            return replace(self._move(pod, flushed[pod.uid]), warmed_node=warmed)

        with Warming(self._api, self._clock, self._protected.plugins, self._node) as warming:
            return _in_parallel(pods, warm_and_move)

    def _time_to_warm_s(self, node: Object) -> float:
        """After a spot notice the last saves must not wait, and a short timeout suggests one."""
        if self._warm_s is not None:
            return min(self._warm_s, self._left_s())
        taints = {taint["key"] for taint in entries(mapping(node, "spec"), "taints")}
        is_urgent = taints.intersection(SPOT_TAINTS) or self._timeout_s < _UNHURRIED_S
        return 0 if is_urgent else self._left_s() / 2

    def _cordon(self, dry_run: bool) -> Object:
        path = f"/api/v1/nodes/{self._node}" + ("?dryRun=All" if dry_run else "")
        try:
            return self._api.patch(path, {"spec": {"unschedulable": True}})
        except ApiError as error:
            if error.code != 404:
                raise
            raise BadSettings(f"There is no node {self._node}. See `kubectl get nodes`.") from None

    def _left_s(self) -> float:
        return self._deadline - self._clock.monotonic()

    def _at_risk_s(self, pod: Pod) -> float | None:
        with suppress(RidealongError):
            status = self._protected.status(pod)
            self._histories[pod.uid] = status.get("history")
            return status.get("at_risk_s")
        return None

    def _reread(self, pod: Pod) -> Pod | None:
        """Return the pod as it is now, or None if it is gone."""
        found = self._protected.pods(pod.namespace, fieldSelector=f"metadata.name={pod.name}")
        return next((now for now in found if now.uid == pod.uid), None)

    def _flush(self, pod: Pod) -> PodOutcome:
        if self._protected.holds_nothing(pod):
            self._flushed_at[pod.uid] = self._clock.monotonic()
            return PodOutcome(pod.namespace, pod.name, "not_started", 0.0)
        try:
            commit = self._protected.flush(pod, max(1.0, self._left_s()))
        except RidealongError as error:
            with suppress(RidealongError):
                if (now := self._reread(pod)) is None:
                    message = (
                        "It was deleted before it confirmed a save. See its successor's status."
                    )
                    return PodOutcome(pod.namespace, pod.name, "unsaved", message=message)
                ended_well = now.sidecar_exit_code == 0 or not now.sidecar
                if now.finished and ended_well and not self._protected.is_saving_last(now):
                    return PodOutcome(pod.namespace, pod.name, "finished", 0.0)
            at_risk_s = self._at_risk_s(pod)
            return PodOutcome(pod.namespace, pod.name, "unsaved", at_risk_s, message=str(error))
        self._flushed_at[pod.uid] = self._clock.monotonic()
        return PodOutcome(pod.namespace, pod.name, "saved", self._at_risk_s(pod), commit.get("id"))

    def _foresee(self, pod: Pod, drain: bool) -> PodOutcome:
        outcome = PodOutcome(pod.namespace, pod.name, "not_started", 0.0)
        if not self._protected.holds_nothing(pod):
            try:
                status = self._protected.status(pod)
            except RidealongError as error:
                return PodOutcome(pod.namespace, pod.name, "unsaved", message=str(error))
            outcome = PodOutcome(pod.namespace, pod.name, "would_flush", status.get("at_risk_s"))
            if status.get("state") in ("failing", "fenced"):
                causes = " ".join(condition["message"] for condition in status["conditions"])
                return replace(outcome, result="unsaved", message=causes)
        if not drain:
            return outcome
        obstacle = _why_it_stays(pod) or self._evict(pod, dry_run=True)
        result: Result = "not_evicted" if obstacle else "would_evict"
        return replace(outcome, result=result, message=str(obstacle) if obstacle else None)

    def _move(self, pod: Pod, outcome: PodOutcome) -> PodOutcome:
        if outcome.result not in ("saved", "not_started"):
            return outcome
        if reason := _why_it_stays(pod):
            return replace(outcome, result="not_evicted", message=reason)
        said = False
        while True:
            # Ask without effect first: a budget may hold the pod for minutes, while it writes on.
            if not (obstacle := self._evict(pod, dry_run=True)):
                if self._clock.monotonic() - self._flushed_at[pod.uid] > _FLUSH_IS_FRESH_S:
                    with suppress(RidealongError):
                        pod = self._reread(pod) or pod
                    outcome = self._flush(pod)
                    if outcome.result in ("unsaved", "finished"):
                        return outcome
                try:
                    elders = {sibling.uid for sibling in self._siblings(pod)}
                except RidealongError as error:
                    return replace(outcome, result="not_evicted", message=str(error))
                if not (obstacle := self._evict(pod, dry_run=False)):
                    log.info("Evicted %s/%s. Waiting for its replacement.", pod.namespace, pod.name)
                    return self._await_replacement(pod, elders, outcome)
            if isinstance(obstacle, ClusterDenied) or self._left_s() <= 0:
                return replace(outcome, result="not_evicted", message=str(obstacle))
            if not said:
                log.info("Waiting to evict %s/%s. %s", pod.namespace, pod.name, obstacle)
                said = True
            self._clock.sleep(_POLL_S)

    def _evict(self, pod: Pod, *, dry_run: bool) -> RidealongError | None:
        try:
            self._api.evict(pod.namespace, pod.name, pod.uid, dry_run=dry_run)
        except RidealongError as error:
            with suppress(RidealongError):
                if (
                    isinstance(error, ApiError)
                    and error.code in (404, 409)
                    and not self._reread(pod)
                ):
                    return None
            return error
        return None

    def _siblings(self, pod: Pod) -> list[Pod]:
        labels = mapping(pod.metadata, "labels")
        selector = {"labelSelector": ",".join(f"{key}={value}" for key, value in labels.items())}
        if (pod.controller or {}).get("kind") == "StatefulSet":
            selector = {"fieldSelector": f"metadata.name={pod.name}"}
        return list(self._protected.pods(pod.namespace, **selector))

    def _await_replacement(self, pod: Pod, elders: set[str], outcome: PodOutcome) -> PodOutcome:
        while True:
            trouble = "No replacement has been made."
            try:
                for new in self._siblings(pod):
                    if new.replaces(pod) and not (new.uid in elders and new.finished):
                        if new.serving:
                            return self._arrived(pod, new, outcome)
                        trouble = f"{new.name} is not ready: {new.trouble}."
            except RidealongError as error:
                trouble = f"The handover could not be confirmed. {error}"
            if self._left_s() <= 0:
                return replace(outcome, result="not_replaced", at_risk_s=None, message=trouble)
            self._clock.sleep(_POLL_S)

    def _arrived(self, old: Pod, new: Pod, outcome: PodOutcome) -> PodOutcome:
        """The app kept writing after the flush, and only the new pod knows if that was saved."""
        moved = replace(
            outcome, result="moved", at_risk_s=None, replacement=new.name, new_node=new.node
        )
        if not self._protected.covers(new) or (old.sidecar and not new.sidecar):
            message = "It is not protected, so it restored nothing. Inject its workload again."
            return replace(moved, result="moved_with_loss", message=message)
        if new.finished:
            return replace(moved, message="It has finished, so it cannot confirm the handover.")
        status = self._protected.status(new)
        arrival = mapping(status, "restore")
        afresh = outcome.commit and arrival.get("outcome") == "new"
        if afresh or self._histories.get(old.uid) not in (None, status.get("history")):
            message = "It did not start from the old pod's data. Check its name and its store."
            return replace(moved, result="moved_with_loss", message=message)
        if lost_after := arrival.get("lost_after"):
            cause = "It rolled back" if arrival.get("rolled_back") else "The last stop was unclean"
            message = f"{cause}: writes after {lost_after} may be gone."
            return replace(moved, result="moved_with_loss", message=message)
        if new.node == self._node:
            message = "It came back to this node. Check its nodeName and tolerations."
            return replace(moved, result="not_replaced", message=message)
        return replace(moved, at_risk_s=0.0, commit=arrival.get("commit"))


def _why_it_stays(pod: Pod) -> str | None:
    if pod.controller is None or pod.controller.get("kind") in ("DaemonSet", "Node"):
        return "Nothing would start it on another node. Delete it, and create it again."
    return None


def _in_parallel(pods: list[Pod], work: Callable[[Pod], PodOutcome]) -> list[PodOutcome]:
    """Use daemon threads, so that nothing more is evicted after Ctrl-C."""
    outcomes: dict[str, PodOutcome] = {}
    failures: list[Exception] = []

    def attend(pod: Pod) -> None:
        try:
            outcomes[pod.uid] = work(pod)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=attend, args=[pod], daemon=True) for pod in pods]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return [outcomes[pod.uid] for pod in pods]
