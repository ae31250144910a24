"""Looking at a workload, and deciding what its migration is. Nothing here changes the cluster."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from backends.errors import BadSettings
from cluster.claims import parameters
from cluster.claims.sizes import size_for
from cluster.controller.claim_tasks import bytes_of
from cluster.controller.names import NAME as CONTROLLER
from cluster.controller.watched_claims import CLASSES, read_class
from cluster.errors import ApiError, BadManifest, ClusterDenied
from cluster.inject import request, security, volumes
from cluster.inject.documents import inject_all
from cluster.inject.request import Defaults
from cluster.inject.workload import Warn, Workload
from cluster.migrate import binding, claims_plan, empty_dirs, manifests, rights
from cluster.migrate.namespace import CLAIMS
from cluster.migrate.record import ClaimsPlan, EmptyDirsPlan, Record
from cluster.migrate.workload import STATEFUL_SET, Subject, is_settled
from cluster.objects import PREFIX, SIDECAR, Object, entries, mapping, named, unshared
from cluster.pods import Pod
from cluster.relay.target import home_of_driver
from cluster.workloads import LiveWorkload

_FOR_BOTH = ("volumes", "image", "run-as-user")


@dataclass(frozen=True)
class Wishes:
    flags: Mapping[str, str]  # inject's
    storage_class: str | None
    size: str | None
    defaults: Defaults
    parsers: parameters.Parsers


def injected(workload: Object, flags: Mapping[str, str], defaults: Defaults, warn: Warn) -> Object:
    if workload["kind"] != STATEFUL_SET:
        workload = workload | {"spec": workload["spec"] | empty_dirs.RECREATE}
    found: Object = inject_all([unshared(workload)], flags, defaults, warn)[0][0]
    return found


@dataclass(frozen=True)
class Planner:
    subject: Subject
    wishes: Wishes
    warn: Warn

    def plan(self, earlier: Record | None) -> Record | None:
        """None if all is protected already. `earlier` is a migration that has finished."""
        space = self.subject.space
        workload = space.api.get(self.subject.path)
        ours = {c["metadata"]["name"]: c for c in space.api.items(CLASSES) if read_class(c)}
        by_volume = claims_plan.claims_by_volume(
            workload, list(space.api.items(space.path(CLAIMS)))
        )
        templates = {t["metadata"]["name"]: [t] for t in Workload(workload).claim_templates}
        foreign = {
            volume: {n: c for n, c in claims.items() if manifests.class_of(c) not in ours}
            for volume, claims in by_volume.items()
            if any(
                manifests.class_of(each) not in ours
                for each in (*claims.values(), *templates.get(volume, ()))
            )
        }
        asked = self._asked(workload, list(foreign), is_done=bool(by_volume))
        folders = [name for name in asked if name not in by_volume]
        chosen = {name: foreign[name] for name in asked if name in foreign}
        if folders and chosen:
            raise BadSettings(
                f"Migrate the claims first, and then {folders[0]} in a run of its own."
            )
        saved = entries(self._sidecar(workload), "volumeMounts")
        if not chosen and all(named(saved, name) for name in folders):
            return None
        self._require_at_rest(workload)
        record = Record("", workload, earlier.claims if earlier else None)
        if folders:
            record.empty_dirs = self._empty_dirs(record, folders)
        else:
            record.claims = self._claims(record, chosen, ours)
        return record

    def _sidecar(self, workload: Object) -> Object:
        """The webhook gives one to the pods, and not to their template."""
        pods = [LiveWorkload(self.subject.kind, workload).next_pod, *self.subject.pods(workload)]
        return next((pod.sidecar for pod in pods if pod.sidecar), {})

    def _asked(self, workload: Object, claims: list[str], *, is_done: bool) -> list[str]:
        annotated = request.ours(mapping(Workload(workload).template, "metadata", "annotations"))
        asked = request.volume_names(self.wishes.flags) or claims or request.volume_names(annotated)
        if not (asked or is_done):
            found = [
                v["name"] for v in entries(Workload(workload).pod, "volumes") if "emptyDir" in v
            ]
            raise BadSettings(
                f"{self.subject.title} has no claims. Name its emptyDirs with --volumes (it has: "
                f"{', '.join(found) or 'none'}), and the store's Secret with --secret."
            )
        for name in asked:
            volumes.require_known(Workload(workload), name)
        return asked

    def _require_at_rest(self, workload: Object) -> None:
        title = self.subject.title
        if owner := Pod(workload).controller:
            raise BadManifest(f"{title} belongs to a {owner['kind']}, which would undo each step.")
        if workload["spec"].get("paused"):
            raise BadManifest(f"{title} is paused. Run `kubectl rollout resume {title}`.")
        if not is_settled(workload):
            raise BadManifest(
                f"Not all pods of {title} are ready and up to date. Wait for that, or scale it to "
                "0 if its data is on claims."
            )

    def _empty_dirs(self, record: Record, folders: list[str]) -> EmptyDirsPlan:
        workload, space = record.workload, self.subject.space
        if self.wishes.storage_class or self.wishes.size:
            raise BadSettings(f"--class and --size are for claims, and {folders[0]} is not one.")
        for name in folders:
            if (
                kind := volumes.protect(Workload(workload), name, lambda _: None).kind
            ) != "emptyDir":
                raise BadManifest(f"Volume {name} is a {kind}. Protect it with `ridealong inject`.")
        if self._sidecar(workload):
            raise BadManifest(f"{self.subject.title} has a sidecar, and migrate cannot add to it.")
        flags = {**self.wishes.flags, "volumes": ",".join(folders)}
        annotations = mapping(Workload(workload).template, "metadata", "annotations")
        record.image = flags["image"] = self._image(annotations.get(f"{PREFIX}image"))

        def warn(message: str) -> None:
            if "migrate" not in message:  # inject's advice to do just this
                self.warn(message)

        template = Workload(injected(workload, flags, self.wishes.defaults, warn)).template
        rights.require(space, rights.of_empty_dirs(self.subject))
        metadata = {"generateName": "ridealong-trial-"}
        lasting = [{"name": t["metadata"]["name"]} for t in Workload(workload).claim_templates]
        spec = template["spec"] | {"volumes": template["spec"]["volumes"] + lasting}
        if refusal := self._refusal({"metadata": metadata, "spec": spec}):
            raise BadManifest(f"The injected pod would not be admitted. {refusal}")
        unsaved = {
            pod.name: pod.uid for pod in empty_dirs.waiting_pods(self.subject.pods(workload))
        }
        return EmptyDirsPlan(flags, mapping(workload, "spec", "updateStrategy"), unsaved)

    def _claims(
        self, record: Record, chosen: Mapping[str, Mapping[int, Object]], ours: Mapping[str, Object]
    ) -> ClaimsPlan:
        workload, space, size = record.workload, self.subject.space, self.wishes.size
        for name in (
            n for n in chosen if named(entries(self._sidecar(workload), "volumeMounts"), n)
        ):
            raise BadManifest(
                f"A sidecar protects {name} already. Let a new claim adopt its history instead; "
                "see docs/claims.md."
            )
        of_class, annotations = self._class(ours), self._annotations()
        record.image = self._image(None)
        rights.require(space, rights.of_claims(self.subject))
        rights.require(replace(space, name=home_of_driver(space.api)), rights.of_the_driver())
        replicas = claims_plan.replicas(
            workload, chosen, binding.volumes(space), space.pods(), size
        )
        for move in (move for replica in replicas for move in replica.claims):
            size_for(bytes_of(move.size))
        templates = [
            t for t in Workload(workload).claim_templates if t["metadata"]["name"] in chosen
        ]
        if record.claims:
            self.warn("After this, --undo goes back from this migration, and not from the last.")
        plan = ClaimsPlan(
            of_class["metadata"]["name"],
            of_class.get("reclaimPolicy", "Delete"),
            0,
            annotations,
            templates,
            replicas,
            size,
        )
        refusal = None
        for plan.user in self._users(workload, list(chosen)) if replicas else ():
            copier = manifests.copier(replicas[0], workload, record.image, plan.user, None)
            if not (refusal := self._refusal(copier)):
                break
        if refusal:
            raise BadManifest(f"The pod that copies would not be admitted. {refusal}")
        self._require_admitted(workload, plan)
        return plan

    def _require_admitted(self, workload: Object, plan: ClaimsPlan) -> None:
        """What is deleted must be able to come back, and a policy may be newer than it is."""
        claims, made = self.subject.space.path(CLAIMS), []
        for move in plan.replicas[0].claims if plan.replicas else ():
            made += [(claims, manifests.old_claim(move)), (claims, manifests.new_claim(move, plan))]
        if self.subject.kind == STATEFUL_SET:
            new = manifests.again(workload)
            new["spec"]["volumeClaimTemplates"] = manifests.claim_templates(workload, plan)
            sets = self.subject.path.rpartition("/")[0]
            made += [(sets, manifests.again(workload)), (sets, new)]
        for path, wanted in made:
            if refusal := self._refusal(wanted, path):
                raise BadManifest(f"{wanted['metadata']['name']} could not be made anew. {refusal}")

    def _users(self, workload: Object, chosen: list[str]) -> list[int | None]:
        """Only root can keep every file's owner, so the app's user is the second choice."""
        if asked := self.wishes.flags.get("run-as-user"):
            return [None if asked == request.ASSIGNED else int(asked)]
        subject = Workload(workload)
        writers = [app for name in chosen for app, _ in volumes.mounts_of(subject, name)]
        data = volumes.ProtectedVolume("", "claimTemplate", {}, [], writers)
        return [0, security.writer_contexts(subject, [data])[0].get("runAsUser")]

    def _annotations(self) -> dict[str, str]:
        flags = self.wishes.flags
        request.check({"volumes": "any", "secret": "any"} | dict(flags), self.wishes.defaults)
        for name in sorted(flags.keys() - {*_FOR_BOTH, *parameters.SETTINGS}):
            raise BadSettings(f"--{name} is for an emptyDir. A claim takes that from its class.")
        found = {PREFIX + name: flags[name] for name in parameters.SETTINGS if name in flags}
        parameters.of_claim(found, self.wishes.parsers)
        return found

    def _class(self, ours: Mapping[str, Object]) -> Object:
        name = self.wishes.storage_class or (min(ours) if len(ours) == 1 else "ridealong")
        if not ours:
            raise BadSettings("The volume type is not installed; see docs/volume-type.md.")
        if name not in ours:
            raise BadSettings(f"Give --class one of ridealong's: {', '.join(ours)}.")
        return ours[name]

    def _image(self, annotated: str | None) -> str:
        if image := self.wishes.flags.get("image") or annotated or self.wishes.defaults.image:
            return image
        space = self.subject.space
        found = None
        with suppress(ApiError, ClusterDenied):
            home = home_of_driver(space.api)
            found = space.api.get(f"/apis/apps/v1/namespaces/{home}/deployments/{CONTROLLER}")
        if own := named(entries(Workload(found).pod, "containers"), SIDECAR) if found else None:
            return str(own["image"])
        raise BadSettings("Name your ridealong image with --image, or in RIDEALONG_IMAGE.")

    def _refusal(self, wanted: Object, path: str = "") -> str | None:
        """Ask admission beforehand. A quota may pass once the old object has gone."""
        space = self.subject.space
        try:
            space.api.post(f"{path or space.path('pods')}?dryRun=All", wanted)
        except (ClusterDenied, ApiError) as error:
            is_harmless = any(text in str(error) for text in ("exceeded quota", "already exists"))
            return None if is_harmless else str(error)
        return None
