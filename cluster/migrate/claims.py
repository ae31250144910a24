"""Moving a workload's claims to a ridealong class, one pod at a time, and moving them back."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from backends.errors import BadSettings, RidealongError
from cluster.claims import names
from cluster.claims.objects import VOLUMES
from cluster.controller.tasks import CONFLICT, unless
from cluster.errors import Unsaved
from cluster.inject.workload import Workload
from cluster.migrate import binding, claims_plan, manifests
from cluster.migrate.namespace import CLAIMS
from cluster.migrate.record import ClaimMove, ClaimsPlan, Record, Records, Replica
from cluster.migrate.workload import Subject
from cluster.objects import Object, mapping
from cluster.pods import Pod
from cluster.relay.connection import has_started, in_owner
from cluster.relay.session import Request
from cluster.relay.target import ClaimTarget
from snapshots.errors import NoSidecar, Overtaken

log = logging.getLogger(__name__)


@dataclass
class ClaimsMigration:
    subject: Subject
    records: Records
    record: Record
    plan: ClaimsPlan

    def __post_init__(self) -> None:
        self.space = self.subject.space
        self.downtimes: dict[str, float] = {}  # of this run, by each pod's first claim
        self._stopped_at: float | None = None

    def _step(self, text: str = "") -> None:
        self.records.write(self.record, text)

    def run(self) -> None:
        while replica := self._next():
            self._stopped_at = None
            if replica.stage != "verified":
                with self._resuming_on_failure(replica):
                    self._copy(replica)
            self._switch(replica)
        self._release()

    def _next(self) -> Replica | None:
        """A StatefulSet that was scaled up meanwhile may have made more claims of the old class."""
        plan, space = self.plan, self.space
        if plan.old_templates and all(each.stage == "done" for each in plan.replicas):
            claims = space.api.items(space.path(CLAIMS))
            old = [each for each in claims if manifests.class_of(each) != plan.storage_class]
            found = claims_plan.claims_by_volume(self.record.workload, old)
            chosen = {name: found.get(name, {}) for name in plan.template_names}
            plan.replicas += claims_plan.replicas(
                self.record.workload, chosen, binding.volumes(space), space.pods(), plan.size
            )
        return next((each for each in plan.replicas if each.stage != "done"), None)

    def _copy(self, replica: Replica) -> None:
        """Ends with the app stopped, the copy verified and saved, and the old claims deleted."""
        listed = " and ".join(replica.names)
        self._step(f"Making a new volume for {listed}")
        self._bind_old(replica)
        for move in replica.claims:
            binding.set_policy(self.space, move, move.old_volume, "Retain")
            self._make_volume(move)
        if replica.stage == "copying":
            self._resume()
            self.subject.await_ready()
        node = next((pod.node for pod in self._users(replica) if not pod.finished), None)
        if claims_plan.is_exclusive(replica):
            self._stop(replica)
        copier = self._start_copier(replica, node)
        if self._users(replica):
            self._step(f"Copying {listed} while the app runs")
            for flags in ([], ["--again"]):  # the second brings what came during the first
                with self._copying(replica, copier, flags):
                    pass
        with self._copying(replica, copier, ["--last"]):
            self._stop(replica)
            held_at = self.subject.generation()
            self._step(f"Copying the rest of {listed}, comparing every byte and saving it")
        self._step(f"Deleting the old {listed}")
        self._require_still_stopped(replica, held_at)
        self.space.delete(copier.path, copier.whole)
        for move in replica.claims:
            binding.unbind(self.space, move, move.name)
        # No pod can start on a claim that is being deleted, so after this check the copy is final.
        self._require_still_stopped(replica, held_at)
        replica.stage = "verified"
        self._step()

    def _require_still_stopped(self, replica: Replica, held_at: int | None) -> None:
        if self._users(replica) or self.subject.generation() != held_at:
            raise Unsaved(
                f"Something changed or started {self.subject.title} during the last copy. Stop "
                "whatever applies or scales it, and run the command again."
            )

    def _bind_old(self, replica: Replica) -> None:
        self._remove_copier(replica)
        for move in replica.claims:
            found = self.space.find(self.space.path(CLAIMS, move.name))
            if found and binding.is_leaving(found) and self._users(replica):
                self._stop(replica)  # or the claim would never go, nor a pod ever start again
            binding.bind(self.space, move, manifests.old_claim(move))

    @contextmanager
    def _copying(self, replica: Replica, copier: Pod, flags: list[str]) -> Iterator[None]:
        """Copy and flush after the block. The relays start before it, so the app need not wait."""
        api, requests = self.space.api, [(copier, Request(["migrate-copy", *flags]))]
        flush = ["flush", "--force", *["--unlimited"] * ("--last" in flags)]
        for move in replica.claims:
            claim = api.get(self.space.path(CLAIMS, move.staging))
            target = ClaimTarget(api, self.space.name, claim, None)
            if not target.owner:
                raise NoSidecar(f"No plugin is saving {move.staging}. See `ridealong status -A`.")
            requests.append((target.owner, Request(flush, target.claim)))
        with ExitStack() as stack:
            sessions = [stack.enter_context(in_owner(api, pod)) for pod, _ in requests]
            stack.enter_context(in_owner(api, copier))  # it would end during a long flush
            yield
            for session, (_, request) in zip(sessions, requests, strict=True):
                session.complete(request)

    def _users(self, replica: Replica) -> list[Pod]:
        return claims_plan.users(replica.names, self.space.pods())

    def _serves(self, replica: Replica) -> bool:
        return any(pod.serving for pod in self._users(replica))

    def _make_volume(self, move: ClaimMove) -> None:
        with unless(CONFLICT):
            self.space.api.post(self.space.path(CLAIMS), manifests.staging_claim(move, self.plan))

        def staging() -> Object:
            if found := self._staging(move):
                return found
            raise BadSettings(f"There is another claim called {move.staging}. Delete it first.")

        move.new_volume = self.space.until(
            lambda: staging()["spec"].get("volumeName"),
            f"the claim {move.staging} to be bound",
            lambda: self.space.warning(staging()),
        )
        self._step()

    def _staging(self, move: ClaimMove) -> Object | None:
        found = self.space.find(self.space.path(CLAIMS, move.staging)) or {}
        is_ours = mapping(found, "metadata", "annotations").get(names.STANDS_IN_FOR) == move.name
        return found if is_ours else None

    def _start_copier(self, replica: Replica, node: str | None) -> Pod:
        record = self.record
        wanted = manifests.copier(replica, record.workload, record.image, self.plan.user, node)
        copier = Pod(self.space.api.post(self.space.path("pods"), wanted))

        def started() -> Pod | None:
            now = Pod(self.space.api.get(copier.path))
            return now if has_started(now) else None

        def why_not() -> str:
            return self.space.trouble(Pod(self.space.api.get(copier.path)))

        copier = self.space.until(started, "the pod that copies", why_not)
        for move in replica.claims:
            copied_on = {"annotations": {names.COPIED_ON: copier.node}}
            self.space.api.patch(f"{VOLUMES}/{move.new_volume}", {"metadata": copied_on})
        return copier

    def _remove_copier(self, replica: Replica) -> None:
        if copier := self.space.pod(manifests.copier_name(replica)):
            self.space.delete(copier.path, copier.whole)
            self.space.await_gone(copier.path, copier.whole)

    def _stop(self, replica: Replica) -> None:
        for pod in claims_plan.strangers(self.record.workload, replica.names, self.space.pods()):
            raise BadSettings(f"The pod {pod.name} has {replica.names[0]} too. Delete it first.")
        replica.stage = "stopping"
        self._step(f"Stopping the pod of {' and '.join(replica.names)}")
        if self._stopped_at is None and self._users(replica):
            self._stopped_at = self.space.clock.monotonic()
        self.subject.hold(self.record, self.records)
        while pods := self._users(replica):
            for pod in pods:
                self.space.delete(pod.path, pod.whole)
            for pod in pods:
                self.space.await_gone(pod.path, pod.whole)

    def _switch(self, replica: Replica) -> None:
        self._step(
            f"Switching {' and '.join(replica.names)} to the class {self.plan.storage_class}"
        )
        self._remove_copier(replica)
        for move in replica.claims:
            binding.bind(self.space, move, manifests.new_claim(move, self.plan))
        self._step(f"Starting {self.subject.title}")
        self._release()
        self.subject.await_ready()
        if self._stopped_at is not None:
            self.downtimes[replica.names[0]] = self.space.clock.monotonic() - self._stopped_at
        for move in replica.claims:
            binding.set_policy(self.space, move, move.new_volume, self.plan.reclaim_policy)
            spent = {"annotations": {names.COPIED_ON: None}}
            self.space.api.patch(f"{VOLUMES}/{move.new_volume}", {"metadata": spent})
        replica.stage = "done"
        self._step()

    def _release(self) -> None:
        templates = manifests.claim_templates(self.record.workload, self.plan)
        self.subject.release(self.record, self.records, templates)

    def _resume(self) -> None:
        """Let the workload run as it last did."""
        if self.record.held:
            templates = Workload(self.record.workload).claim_templates
            self.subject.release(self.record, self.records, templates)

    @contextmanager
    def _resuming_on_failure(self, replica: Replica) -> Iterator[None]:
        try:
            yield
        except Overtaken:
            raise
        except BaseException:
            try:
                if replica.stage == "stopping":
                    self._step("That failed, so the app starts again on its old claims")
                    self._put_back(replica)
                    self._resume()
                elif replica.stage == "copying":
                    self._step()  # a run that has taken over has a copier of the same name
                    self._remove_copier(replica)
            except RidealongError as error:
                log.warning("The app may be down until you run the command again. %s", error)
            raise

    def _put_back(self, replica: Replica) -> None:
        self._bind_old(replica)
        replica.stage = "copying"
        self._step()

    def undo(self) -> list[ClaimMove]:
        """Returns the moves whose new volume is kept, since it may hold the app's writes."""
        for replica in reversed(self.plan.replicas):
            self._step(f"Putting back {' and '.join(replica.names)}")
            ran = bool(self._users(replica))
            if replica.stage != "copying":
                self._stop(replica)
            self._put_back(replica)
            self._release()
            for move in replica.claims:
                binding.set_policy(self.space, move, move.old_volume, move.old_policy)
                self._drop_staging(move)
            if ran:  # the later pods may be unready until they too are back
                self.space.until(partial(self._serves, replica), f"the pod of {replica.names[0]}")
        self._release()
        self.subject.await_ready()
        return [move for each in self.plan.replicas for move in each.claims if move.new_volume]

    def _drop_staging(self, move: ClaimMove) -> None:
        if not (staging := self._staging(move)):
            return
        if name := staging["spec"].get("volumeName"):
            # A history that is named after the claim may have an earlier claim's past in it.
            csi = binding.volume_of(self.space, move, name)["spec"]["csi"]
            is_kept = csi["volumeAttributes"]["name"] != csi["volumeHandle"]
            binding.set_policy(self.space, move, name, "Retain" if is_kept else "Delete")
            move.new_volume = name if is_kept else ""
            self._step()
        self.space.delete(self.space.path(CLAIMS, move.staging), staging)
