"""Saving each pod's emptyDirs from inside it, and replacing it by its injected form."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from backends.errors import BadSettings, RidealongError
from cluster.errors import ClusterUnavailable, Unsaved
from cluster.inject.request import volume_names
from cluster.inject.workload import Workload
from cluster.migrate import manifests
from cluster.migrate.binding import keep_field_managers
from cluster.migrate.record import EmptyDirsPlan, Record, Records, Saving
from cluster.migrate.workload import STATEFUL_SET, Subject, is_observed
from cluster.objects import SIDECAR, Object, entries, mapping, named
from cluster.pods import Pod
from cluster.relay.connection import HOPELESS
from cluster.relay.session import COMMAND, Request, Session
from cluster.workloads import LiveWorkload
from snapshots.errors import Overtaken

log = logging.getLogger(__name__)

_KINDS = {"containers": "containerStatuses", "initContainers": "initContainerStatuses"}
_ON_DELETE = {"updateStrategy": {"type": "OnDelete", "rollingUpdate": None}}
RECREATE = {"strategy": {"type": "Recreate", "rollingUpdate": None}}


def waiting_pods(pods: list[Pod]) -> list[Pod]:
    """Those that are yet to be saved, the highest number first."""
    found = [pod for pod in pods if not (pod.sidecar or pod.leaving or pod.finished)]
    return sorted(found, key=lambda pod: (len(pod.name), pod.name), reverse=True)


def ended_unsaved(pods: list[str]) -> Unsaved:
    return Unsaved(
        f"Something else ended {' and '.join(pods)} before the last save, and an emptyDir goes "
        "with its pod. `ridealong snapshots` shows whether an earlier save is in the store."
    )


def steps(kind: str, plan: EmptyDirsPlan, pods: list[Pod]) -> Iterator[str]:
    volumes = volume_names(plan.flags)
    for pod in waiting_pods(pods):
        writers = [name for each in _KINDS for name in manifests.writers(pod, each, volumes)]
        yield f"Save {' and '.join(volumes)} of {pod.name} from an ephemeral container."
        yield (
            f"Stop {' and '.join(writers) or 'nothing'} inside {pod.name}, and save the rest. "
            "Replace the pod by its injected form."
        )
    if kind == STATEFUL_SET:
        yield "Inject the StatefulSet, with the update strategy OnDelete until all pods are saved."
    else:
        yield "Inject the Deployment, and give it the strategy Recreate for good."


@dataclass
class EmptyDirsMigration:
    subject: Subject
    records: Records
    record: Record
    plan: EmptyDirsPlan
    inject: Callable[[Object], Object]

    def __post_init__(self) -> None:
        self.space = self.subject.space
        self.downtimes: dict[str, float] = {}  # by each pod that this run stopped
        self._volumes = volume_names(self.plan.flags)
        self._stopped_at: float | None = None

    def _step(self, text: str = "") -> None:
        self.records.write(self.record, text)

    def _live(self) -> Object:
        return self.space.api.get(self.subject.path)

    def run(self) -> None:
        """The pods are listed anew each time, so that none that came meanwhile is passed over.

        Any that is left in the plan's `unsaved` was ended by something else.
        """
        while self.plan.pod or (waiting := waiting_pods(self.subject.pods(self._live()))):
            self.plan.pod = saving = self.plan.pod or Saving(waiting[0].name, waiting[0].uid)
            self._stopped_at = None
            if not saving.saved:
                with self._resuming_on_failure(saving):
                    self._save(saving)
            self._replace(saving)
        self._step(f"Finishing {self.subject.title}")
        self._inject()
        if self.subject.kind == STATEFUL_SET:
            self.space.api.patch(
                self.subject.path, {"spec": {"updateStrategy": self.plan.strategy}}
            )
        keep_field_managers(self.space, self.subject.path, self.record.workload)
        self.subject.await_ready()

    def _pod(self, saving: Saving) -> Pod | None:
        pod = self.space.pod(saving.name)
        return pod if pod and pod.uid == saving.uid else None

    def _require(self, saving: Saving) -> Pod:
        if (pod := self._pod(saving)) and not (pod.leaving or pod.finished):
            return pod
        self.plan.pod = None
        self.plan.unsaved.pop(saving.name, None)
        self._step()
        raise ended_unsaved([saving.name])

    def _save(self, saving: Saving) -> None:
        self._step(f"Saving {saving.name} while its app runs")
        container = self._start_saver(saving)
        if not self._is_stopping(self._require(saving)):
            with self._session(saving, container) as session:
                session.complete(Request(["migrate-save"]))
        with self._session(saving, container) as session:  # which also keeps the container up
            self._step(f"Stopping the app inside {saving.name}")
            self._stopped_at = self.space.clock.monotonic()
            for kind in _KINDS:
                self._stop(saving, kind)
            self._step(f"Comparing every file of {saving.name}, and saving the rest")
            session.complete(Request(["migrate-save", "--last"]))
        saving.saved = True
        if self.plan.unsaved.get(saving.name) == saving.uid:
            del self.plan.unsaved[saving.name]
        self._step()

    @contextmanager
    def _session(self, saving: Saving, container: str) -> Iterator[Session]:
        with self.space.api.stream(self.space.name, saving.name, container, COMMAND) as stream:
            yield Session(stream, saving.name)

    def _start_saver(self, saving: Saving) -> str:
        """One that an earlier run left may be about to end, or have a Secret since corrected."""
        pod, template = self._require(saving), Workload(self.inject(self._live())).pod
        sidecar = named(template["initContainers"], SIDECAR) or {}
        saver = manifests.saver(pod, sidecar, self._volumes)
        added = {"ephemeralContainers": [*entries(pod.whole["spec"], "ephemeralContainers"), saver]}
        patch = {"metadata": {"uid": pod.uid}, "spec": added}
        self.space.api.patch(f"{pod.path}/ephemeralcontainers", patch)

        def runs() -> bool:
            state = self._state(saving, "ephemeralContainerStatuses", saver["name"])
            cause = mapping(state, "waiting") or mapping(state, "terminated")
            if "terminated" in state or cause.get("reason", "").startswith(HOPELESS):
                said = cause.get("message") or cause.get("reason")
                raise ClusterUnavailable(f"ridealong did not start inside {pod.name}: {said}.")
            return "running" in state

        self.space.until(runs, f"a container in {pod.name}", lambda: self.space.warning(pod.whole))
        return str(saver["name"])

    def _state(self, saving: Saving, kind: str, container: str) -> Object:
        statuses = entries(mapping(self._require(saving).whole, "status"), kind)
        return mapping(named(statuses, container) or {}, "state")

    def _is_stopping(self, pod: Pod) -> bool:
        containers = (each for kind in _KINDS for each in entries(pod.whole["spec"], kind))
        return any(each["image"].endswith(manifests.STOPPED) for each in containers)

    def _stop(self, saving: Saving, kind: str) -> None:
        """The kubelet stops a container whose image has changed, as it would at the pod's end."""
        pod = self._require(saving)
        if writers := manifests.writers(pod, kind, self._volumes):
            self.space.api.patch(pod.path, manifests.with_stopped(pod, kind, writers))

        def have_stopped() -> bool:  # one that has only crashed would be started again
            states = (self._state(saving, _KINDS[kind], name) for name in writers)
            return all(mapping(s, "waiting").get("reason") == "InvalidImageName" for s in states)

        self.space.until(have_stopped, f"{' and '.join(writers)} to stop in {pod.name}")

    def _resume(self, saving: Saving) -> None:
        if (pod := self._pod(saving)) and self._is_stopping(pod):
            for kind in (kind for kind in _KINDS if kind in pod.whole["spec"]):
                self.space.api.patch(pod.path, manifests.with_stopped(pod, kind, []))

    @contextmanager
    def _resuming_on_failure(self, saving: Saving) -> Iterator[None]:
        try:
            yield
        except Overtaken:
            raise
        except BaseException:
            try:
                saving.saved = False
                self._step()
                self._resume(saving)
            except RidealongError as error:
                log.warning("The app may be down until you run the command again. %s", error)
            raise

    def _inject(self) -> None:
        live = self._live()
        own = _ON_DELETE if self.subject.kind == STATEFUL_SET else RECREATE
        spec = own | {"template": self.inject(live)["spec"]["template"]}
        self.space.api.patch(self.subject.path, {"spec": spec})
        # Or the pod would come back in its old form, and empty.
        self.space.until(lambda: is_observed(self._live()), f"{self.subject.title} to be updated")

    def _replace(self, saving: Saving) -> None:
        self._step(f"Replacing {saving.name}")
        self._inject()
        if pod := self._pod(saving):
            self.space.delete(pod.path, pod.whole)
            self.space.await_gone(pod.path, pod.whole)

        def successors() -> list[Pod]:
            pods = self.subject.pods(self.record.workload)
            return [p for p in pods if p.name == saving.name or self.subject.kind != STATEFUL_SET]

        for pod in waiting_pods(successors()) if self.subject.kind == STATEFUL_SET else ():
            raise Unsaved(
                f"Something else replaced {pod.name} after its last save, and it started empty. "
                "Take out anything that it has been given since, delete it, and run this again: "
                "its successor restores that save."
            )
        self.space.until(
            lambda: any(pod.sidecar and pod.serving for pod in successors()),
            f"the successor of {saving.name} to be ready",
            lambda: next(map(self.space.trouble, successors()), ""),
        )
        if self._stopped_at is not None:
            self.downtimes[saving.name] = self.space.clock.monotonic() - self._stopped_at
        self.plan.pod = None
        self._step()

    def abort(self) -> None:
        if LiveWorkload(self.subject.kind, self._live()).next_pod.sidecar:
            raise BadSettings(
                f"{self.subject.title} is injected already, and its pods would start empty without "
                "ridealong. Run the command without --abort to finish."
            )
        if saving := self.plan.pod:
            saving.saved = False
            self._step(f"Starting the app inside {saving.name} again")
            self._resume(saving)
