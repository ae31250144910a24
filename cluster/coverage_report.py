"""`status -A`: reading what a cluster means to protect, and asking its sidecars."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from backends.clock import Clock
from backends.errors import RidealongError
from cluster.api import Api
from cluster.claims.objects import ClaimedVolume
from cluster.claims.report import StandbyReport
from cluster.controller import names, policy
from cluster.coverage import Coverage, PodCoverage, PodShortage, StandbyCoverage, describe_shortage
from cluster.errors import ApiError, AtRisk, ClusterDenied
from cluster.inject.request import Defaults
from cluster.objects import Object
from cluster.pods import Pod
from cluster.protected import ProtectedPods
from cluster.workloads import KINDS, LiveWorkload
from volumes.host.pools import thread_pool

_ASKED_AT_ONCE = 16


@dataclass(frozen=True)
class CoverageReport:
    pods: list[PodCoverage]
    workloads: list[PodShortage]
    unchecked: list[str]  # the kinds that we were not allowed to list

    @property
    def unchecked_warning(self) -> str:
        return (
            f"Kubernetes denied listing {', '.join(self.unchecked)}, so an unprotected pod may be "
            "missing here. Grant the role ridealong-status of manifests/rbac.yaml."
        )

    def failure(self) -> RidealongError | None:
        at_risk = [f"{pod.namespace}/{pod.pod}" for pod in self.pods if pod.risk]
        at_risk += [f"{w.namespace}/{w.kind.lower()}/{w.name}" for w in self.workloads]
        if at_risk:
            more = f" and {len(at_risk) - 10} more" if len(at_risk) > 10 else ""
            return AtRisk(f"At risk: {', '.join(at_risk[:10])}{more}. See the note of each.")
        return ClusterDenied(self.unchecked_warning) if self.unchecked else None


def read_coverage(api: Api, namespace: str | None, defaults: Defaults) -> CoverageReport:
    scope, unchecked = f"/namespaces/{namespace}" if namespace else "", []
    protected = ProtectedPods(api, Clock(), lasting_only=False)

    def listed(group: str, plural: str) -> list[Object]:
        """A role that allows only pods still gets an answer."""
        try:
            return list(api.items(f"{group}{scope}/{plural}"))
        except ClusterDenied:
            unchecked.append(plural)
            return []

    @cache
    def events(place: str) -> list[Object]:
        with suppress(RidealongError):  # Events only add detail to the report
            return list(api.items(names.core(place, "events"), fieldSelector="type=Warning"))
        return []

    def ask(pod: Pod) -> Object | str:
        try:
            return protected.status(pod)
        except RidealongError as error:
            return str(error)

    @cache
    def kept_on(node: str) -> dict[str, StandbyReport] | str:
        try:
            return protected.plugins.standbys(node)
        except RidealongError as error:
            return str(error)

    def described(pod: Pod, answer: Object | str) -> PodCoverage:
        found = coverage.describe(
            pod, answer, events(pod.namespace) if pod.phase == "Pending" else ()
        )
        copies = (copy for volume in protected.volumes(pod) for copy in _standbys(volume, kept_on))
        return replace(found, standbys=tuple(copies))

    pods = list(protected.pods(namespace))
    workloads = [
        LiveWorkload(kind, found)
        for kind, version in KINDS.items()
        for found in listed(f"/apis/{version}", f"{kind.lower()}s")
    ]
    found = listed(names.POLICIES, "snapshotpolicies") if _has_policies(api) else []
    policies = (
        None if "snapshotpolicies" in unchecked else [policy.read(p, defaults) for p in found]
    )
    coverage = Coverage(pods, workloads, policies, whole_cluster=not namespace)
    try:
        meant = coverage.pods(
            lambda pod: (
                protected.is_saving_last(pod) if pod.finished else bool(protected.volumes(pod))
            )
        )
        list(map(protected.volumes, meant))  # so that a denial is met here
    except ClusterDenied:
        unchecked.append("persistentvolumes")
        protected.ignore_claims()
        meant = coverage.pods()
    with thread_pool(_ASKED_AT_ONCE) as pool:
        answers = list(pool.map(ask, meant))
        list(
            pool.map(
                kept_on, {n for p in meant for v in protected.volumes(p) for n in v.standbys.nodes}
            )
        )
    return CoverageReport(
        list(map(described, meant, answers)),
        [describe_shortage(w, count, events(w.namespace)) for w, count in coverage.short_of_pods()],
        unchecked,
    )


def _standbys(
    volume: ClaimedVolume, kept_on: Callable[[str], dict[str, StandbyReport] | str]
) -> Iterator[StandbyCoverage]:
    claim, record = volume.claim[1], volume.standbys
    for node in record.nodes:
        if isinstance(reports := kept_on(node), str):
            yield StandbyCoverage(claim, node, "unreachable", error=reports)
        else:
            report = reports.get(volume.id) or StandbyReport(None, "starting")
            yield StandbyCoverage(claim, node, report.state, report.lag_s, report.error)
    for _ in range(record.wanted - len(record.nodes)):
        yield StandbyCoverage(claim, None, "missing", error=record.problem or None)


def _has_policies(api: Api) -> bool:
    """Whether the CRD is installed. Anyone may ask this, whereas a listing can be denied."""
    try:
        with suppress(ClusterDenied):
            api.get(names.POLICIES)
    except ApiError as error:
        if error.code != 404:
            raise
        return False
    return True
