"""The workload that is migrated: finding it, and keeping it from starting a pod for a while."""

import re
from dataclasses import dataclass

from backends.errors import BadSettings
from cluster.migrate.binding import keep_field_managers
from cluster.migrate.manifests import again, class_of
from cluster.migrate.namespace import Namespace
from cluster.migrate.record import Record, Records
from cluster.objects import Object, entries, mapping
from cluster.pods import Pod
from cluster.selectors import Selector

STATEFUL_SET, DEPLOYMENT = "StatefulSet", "Deployment"
_SPELLINGS = {STATEFUL_SET: "sts|statefulsets?", DEPLOYMENT: "deploy|deployments?"}


def is_own(pod: Pod, workload: Object) -> bool:
    """A backup Job often has its app's labels, and a StatefulSet's pod may be orphaned."""
    owner, selector = (pod.controller or {}).get("kind"), workload["spec"]["selector"]
    if workload["kind"] == STATEFUL_SET:
        is_named = re.fullmatch(rf"{re.escape(workload['metadata']['name'])}-\d+", pod.name)
        is_owned = bool(is_named) and owner in (STATEFUL_SET, None)
    else:
        is_owned = owner == "ReplicaSet"
    return is_owned and Selector.parse(selector).matches(mapping(pod.metadata, "labels"))


def is_settled(workload: Object) -> bool:
    status, wanted = mapping(workload, "status"), workload["spec"]["replicas"]
    counts = {status.get(key, 0) for key in ("replicas", "readyReplicas", "updatedReplicas")}
    return is_observed(workload) and counts == {wanted}


def is_observed(workload: Object) -> bool:
    seen = mapping(workload, "status").get("observedGeneration", 0)
    return bool(seen >= workload["metadata"]["generation"])


@dataclass(frozen=True)
class Subject:
    space: Namespace
    kind: str
    name: str

    @classmethod
    def named(cls, space: Namespace, text: str) -> "Subject":
        """As kubectl takes it. Without a kind, the name must have only one."""
        given, _, name = text.strip().rpartition("/")
        kinds = [k for k, s in _SPELLINGS.items() if re.fullmatch(rf"(?i)(({s})(\.apps)?)?", given)]
        if not kinds or not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,200}[a-z0-9])?", name):
            raise BadSettings(f"{text[:80]!r} is not statefulset/NAME or deployment/NAME.")
        found = [cls(space, kind, name) for kind in kinds]
        found = [each for each in found if each.find() or space.find(each.records().path)]
        if len(found) > 1:
            raise BadSettings(f"Write statefulset/{name} or deployment/{name}, since both exist.")
        if not found:
            raise BadSettings(
                f"There is no {' or '.join(kinds)} {name} in the namespace {space.name}. Check -n "
                "and --context."
            )
        return found[0]

    @property
    def title(self) -> str:
        return f"{self.kind.lower()}/{self.name}"

    @property
    def path(self) -> str:
        return f"/apis/apps/v1/namespaces/{self.space.name}/{self.kind.lower()}s/{self.name}"

    def records(self) -> Records:
        return Records(self.space, self.kind, self.name)

    def find(self) -> Object | None:
        return self.space.find(self.path)

    def pods(self, workload: Object) -> list[Pod]:
        return [pod for pod in self.space.pods() if is_own(pod, workload)]

    def hold(self, record: Record, records: Records) -> None:
        """Keep any pod from being replaced. A StatefulSet's run on, and a Deployment's end."""
        live = self.find()
        if live and not (record.held and self._is_held(live)):
            record.workload, record.held = live, True
            records.write(record)
        if live and self.kind == STATEFUL_SET:
            self._orphan(live)
        elif live:
            self.space.api.patch(self.path, {"spec": {"replicas": 0}})

    def generation(self) -> int | None:
        return live["metadata"]["generation"] if (live := self.find()) else None

    def _is_held(self, live: Object) -> bool:
        if self.kind == STATEFUL_SET:
            return "deletionTimestamp" in live["metadata"]
        return not live["spec"]["replicas"]

    def _orphan(self, live: Object) -> None:
        self.space.delete(self.path, live, propagationPolicy="Orphan")
        self.space.await_gone(self.path, live)

    def release(self, record: Record, records: Records, templates: list[Object]) -> None:
        """Undo `hold`. A StatefulSet comes back with those claim templates."""
        live, wanted = self.find(), again(record.workload)
        if self.kind == STATEFUL_SET:
            if live and (
                self._is_held(live) or _classes(live["spec"]) != list(map(class_of, templates))
            ):
                self.hold(record, records)
                live, wanted = None, again(record.workload)
            wanted["spec"]["volumeClaimTemplates"] = templates
        if not (live or record.held):
            raise BadSettings(f"Something else has deleted {self.title}. Apply it again first.")
        if not live:
            self.space.api.post(self.path.rpartition("/")[0], wanted)
        elif record.held and self._is_held(live):
            self.space.api.patch(self.path, {"spec": {"replicas": wanted["spec"]["replicas"]}})
        if record.held:
            keep_field_managers(self.space, self.path, record.workload)
            record.held = False
            records.write(record)

    def await_ready(self) -> None:
        def why_not() -> str:
            unready = (pod for pod in self.pods(self.space.api.get(self.path)) if not pod.serving)
            return next(map(self.space.trouble, unready), "")

        self.space.until(
            lambda: is_settled(self.space.api.get(self.path)), f"{self.title} to be ready", why_not
        )


def _classes(spec: Object) -> list[str | None]:
    return list(map(class_of, entries(spec, "volumeClaimTemplates")))
