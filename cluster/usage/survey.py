"""Reading all that a cluster says about names. What cannot be read is noted, and never skipped."""

import base64
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import msgspec

from cluster.api import Api
from cluster.claims import names as driver
from cluster.claims.objects import VOLUMES
from cluster.claims.parameters import SECRET
from cluster.controller import names
from cluster.errors import ApiError, BadManifest, ClusterDenied
from cluster.migrate.record import FORMAT, LABELS, Record
from cluster.objects import Object, mapping
from cluster.usage import workloads
from cluster.usage.claims import Claims
from cluster.usage.containers import Unreadable
from cluster.usage.references import Reference, Usage
from cluster.usage.workloads import PodSource
from cluster.workloads import KINDS

log = logging.getLogger(__name__)

_STORAGE = "/apis/storage.k8s.io/v1"
_SOURCES = {
    **{kind: f"/apis/{version}" for kind, version in KINDS.items()},
    "ReplicationController": "/api/v1",
    "Pod": "/api/v1",
}
_ROLE = "in all namespaces, as the role ridealong-names of manifests/rbac.yaml allows"
_TITLES = {"secrets": "Secret", "configmaps": "ConfigMap"}


class Survey:
    """Raises ClusterUnavailable if the cluster does not answer."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._references: list[Reference] = []
        self._denied: list[str] = []
        self._unchecked: list[str] = []
        self._data: dict[tuple[str, str, str], Mapping[str, str] | Unreadable] = {}
        self._policies = defaultdict[str, list[Object]](list)
        self._existing: set[tuple[str, str]] = set()

    def run(self, on_answer: Callable[[], None] = lambda: None) -> Usage:
        """Each kind is read before those that it makes, so that nothing slips between two lists."""
        home = self._home()
        on_answer()
        classes = list(self._listed(f"{_STORAGE}/storageclasses"))
        claims = self._claims = Claims(classes, home, self._read)
        for found in classes:
            self._take("StorageClass", found, claims.of_class(found))
        for found in self._listed(f"{names.POLICIES}/snapshotpolicies", may_be_absent=True):
            self._policies[found["metadata"]["namespace"]].append(found)
            self._take("SnapshotPolicy", found, workloads.of_policy(found, self._read))
        self._read_migrations()
        for found in self._listed("/api/v1/persistentvolumeclaims"):
            self._existing.add((found["metadata"]["namespace"], found["metadata"]["name"]))
            self._take("PersistentVolumeClaim", found, claims.of_claim(found))
        for found in self._listed(VOLUMES):
            self._take("PersistentVolume", found, claims.of_volume(found))
        for kind, group in _SOURCES.items():
            for found in self._listed(f"{group}/{kind.lower()}s"):
                self._take(kind, found, self._of_pods(PodSource(kind, found), {}))
        self._read_migrations()  # one that began meanwhile may have deleted its workload
        if self._denied:
            kinds = ", ".join(dict.fromkeys(self._denied))
            self._unchecked.insert(0, f"Kubernetes denied listing {kinds} {_ROLE}")
        return Usage(self._references, self._unchecked)

    def _home(self) -> str | None:
        try:
            found = self._api.get(f"{_STORAGE}/csidrivers/{driver.DRIVER}")
        except (ClusterDenied, ApiError):
            return None
        return mapping(found, "metadata", "annotations").get(driver.HOME)

    def _listed(self, path: str, *, may_be_absent: bool = False, **params: str) -> Iterator[Object]:
        plural = path.rpartition("/")[2]
        try:
            yield from self._api.items(path, **params)
        except ClusterDenied:
            self._denied.append(plural)
        except LookupError:
            self._unchecked.append(f"the answer for {plural} is no list")
        except ApiError as error:
            if not (may_be_absent and error.code == 404):
                self._unchecked.append(f"listing {plural} failed ({str(error).rstrip('.')})")

    def _take(self, kind: str, found: Object, references: Iterator[Reference]) -> None:
        try:
            self._references += references
        except (LookupError, TypeError, ValueError, AttributeError, BadManifest) as error:
            log.debug("Cannot read a %s", kind, exc_info=True)
            where = "/".join(filter(None, map(found["metadata"].get, ("namespace", "name"))))
            self._unchecked.append(f"{kind} {where} is not understood ({error})")

    def _read(self, plural: str, namespace: str, name: str) -> Mapping[str, str]:
        if (key := (plural, namespace, name)) not in self._data:
            self._data[key] = self._fetch(*key)
        if isinstance(found := self._data[key], Unreadable):
            raise found
        return found

    def _fetch(self, plural: str, namespace: str, name: str) -> Mapping[str, str] | Unreadable:
        title = f"the {_TITLES[plural]} {namespace}/{name}"
        if not SECRET.fullmatch(name):  # an annotation may hold anything
            return Unreadable(f"{title} is missing", is_missing=True)
        try:
            data = mapping(self._api.get(f"{names.core(namespace, plural)}/{name}"), "data")
        except ClusterDenied:
            return Unreadable(f"Kubernetes denied reading {title}")
        except ApiError as error:
            is_missing = error.code == 404
            how = "is missing" if is_missing else "cannot be read"
            return Unreadable(f"{title} {how}", is_missing=is_missing)
        if plural == "secrets":
            return {k: base64.b64decode(v).decode(errors="replace") for k, v in data.items()}
        return data

    def _of_pods(self, source: PodSource, flags: Mapping[str, str]) -> Iterator[Reference]:
        policies = self._policies[source.namespace]
        yield from workloads.references(source, policies, self._read, flags)
        yield from self._claims.of_pods(source, self._existing)

    def _read_migrations(self) -> None:
        selector = ",".join(f"{key}={value}" for key, value in LABELS.items())
        for found in self._listed("/api/v1/configmaps", labelSelector=selector):
            self._take("ConfigMap", found, self._of_migration(found))

    def _of_migration(self, config_map: Object) -> Iterator[Reference]:
        """Between two of its steps, only the record has the workload and its claims."""
        record = msgspec.json.decode(mapping(config_map, "data")["record"], type=Record)
        if record.format > FORMAT:
            raise ValueError("a later ridealong wrote it")
        if record.is_finished:
            return
        source = PodSource(record.workload["kind"], record.workload)
        user = f"the migration of {source.title}"
        flags = record.empty_dirs.flags if record.empty_dirs else {}
        yield from (replace(each, user=user) for each in self._of_pods(source, flags))
        if plan := record.claims:
            spec = {"storageClassName": plan.storage_class}
            claim = {"metadata": {"annotations": plan.annotations}, "spec": spec}
            for name in (name for replica in plan.replicas for name in replica.names):
                yield from self._claims.to_come(user, source.namespace, name, claim)
