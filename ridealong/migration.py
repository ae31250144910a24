"""`migrate`: what it prints, and the two commands that it runs inside pods."""

import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from backends.clock import Clock
from backends.errors import BadSettings
from cluster.api import Api
from cluster.migrate import binding, claims_plan, empty_dirs, manifests
from cluster.migrate.claims import ClaimsMigration
from cluster.migrate.empty_dirs import EmptyDirsMigration
from cluster.migrate.namespace import Namespace
from cluster.migrate.planning import Planner, Wishes, injected
from cluster.migrate.record import ClaimsPlan, EmptyDirsPlan, Record
from cluster.migrate.workload import Subject
from cluster.objects import Object
from ridealong import logs, render
from ridealong.kubernetes import checked_name
from ridealong.settings import Settings

log = logging.getLogger(__name__)

RIGHTS = "docs/migrating.md lists the rights that migrate needs."


def subject_of(api: Api, workload: str, namespace: str | None, timeout_s: float) -> Subject:
    name = checked_name(namespace or api.namespace, "namespace")
    return Subject.named(Namespace(api, Clock(), name, timeout_s), workload)


class Migration:
    def __init__(self, subject: Subject, wishes: Wishes, *, as_json: bool) -> None:
        self._subject = subject
        self._wishes = wishes
        self._as_json = as_json
        self._records = subject.records()
        self._command = f"ridealong migrate {subject.title} -n {subject.space.name}"
        self._result: Object = {"workload": subject.title, "plan": [], "done": False}

    def run(self, *, abort: bool, undo: bool, dry_run: bool) -> None:
        if abort and undo:
            raise BadSettings("Give --abort or --undo, not both.")
        record = self._undoing(abort=abort) if abort or undo else self._planned()
        undo |= abort
        if record is None:
            self._say(f"Nothing of {self._subject.title} is left to migrate.", done=True)
        else:
            self._show_plan(record, undo=undo)
            if not dry_run:
                self._records.write(record)
                if record.empty_dirs:
                    self._empty_dirs(record, record.empty_dirs, undo=undo)
                elif record.claims:
                    self._claims(record, record.claims, undo=undo)
        if self._as_json:
            print(render.as_json(self._result))

    def _say(self, *lines: str, **facts: object) -> None:
        self._result |= facts
        if not self._as_json:
            print(*lines, sep="\n", flush=True)

    def _planned(self) -> Record | None:
        record = self._records.read()
        if not record or record.is_finished:
            return Planner(self._subject, self._wishes, logs.warn_plainly).plan(record)
        if record.claims and record.claims.undoing:
            raise BadSettings(f"An undo was interrupted. Finish it: `{self._command} --undo`")
        log.info(
            "Going on with the flags of the run that stopped at: %s.", record.step or "its start"
        )
        return record

    def _undoing(self, *, abort: bool) -> Record:
        """Each flag has its own case, so that a repeated --abort never undoes what had finished."""
        record = self._records.read()
        if not record or (abort and record.is_finished):
            raise BadSettings(f"No migration of {self._subject.title} is under way or on record.")
        claims = None if record.empty_dirs else record.claims
        if not (abort or record.is_finished or (claims and claims.undoing)):
            raise BadSettings("That migration has not finished. To give it up, use --abort.")
        if claims:
            claims.undoing = True
            for move in (move for replica in claims.replicas for move in replica.claims):
                binding.volume_of(self._subject.space, move, move.old_volume)
                binding.known_claim(self._subject.space, move, move.name)
        return record

    def _show_plan(self, record: Record, *, undo: bool) -> None:
        if not record.empty_dirs:
            steps = list(claims_plan.steps(record.claims)) if record.claims else []
        elif undo:
            steps = ["Start the app again inside its pod, if it was stopped."]
        else:
            pods = self._subject.pods(record.workload)
            steps = list(empty_dirs.steps(self._subject.kind, record.empty_dirs, pods))
        numbered = (f"{number:3}. {step}" for number, step in enumerate(steps, 1))
        self._say(f"The plan for {self._subject.title}:", *numbered, plan=steps)

    def _claims(self, record: Record, plan: ClaimsPlan, *, undo: bool) -> None:
        migration = ClaimsMigration(self._subject, self._records, record, plan)
        if undo:
            kept = {move.name: move.new_volume for move in migration.undo()}
            self._records.remove()
            notes = (
                f"The copy of {name}, with any later writes, stays in the volume {volume}."
                for name, volume in kept.items()
            )
            back = "The old claims are back. Name their class in the chart's values again."
            self._say(back, *notes, done=True, kept_volumes=kept)
            return
        migration.run()
        old = {move.name: move.old_volume for each in plan.replicas for move in each.claims}
        self._say(
            f"Migrated.{_downtime(migration.downtimes)}",
            f"Name the class {plan.storage_class} in the chart's values before its next upgrade.",
            f"To go back to the old data, as it was at the switch:\n  {self._command} --undo",
            "Once you no longer need that, delete the old volumes and their disks:",
            *[f"  kubectl delete pv {' '.join(old.values())}"] * bool(old),
            f"  kubectl delete configmap {self._records.name} -n {self._subject.space.name}",
            done=True,
            downtime_s=migration.downtimes,
            kept_volumes=old,
        )

    def _empty_dirs(self, record: Record, plan: EmptyDirsPlan, *, undo: bool) -> None:
        def inject(workload: Object) -> Object:
            return injected(workload, plan.flags, self._wishes.defaults, lambda _: None)

        migration = EmptyDirsMigration(self._subject, self._records, record, plan, inject)
        migration.abort() if undo else migration.run()
        record.empty_dirs = None
        self._records.write(record) if record.claims else self._records.remove()
        if undo:
            self._say("The app runs on unprotected. Any save of it stays in the store.", done=True)
            return
        if plan.unsaved:
            raise empty_dirs.ended_unsaved(list(plan.unsaved))
        self._say(
            f"Migrated.{_downtime(migration.downtimes)}",
            "From now on, pass this workload's manifest through `ridealong inject` with the same "
            "flags. A pod without ridealong would start empty.",
            "To go back, take the files with `ridealong export DIR --pod POD`.",
            done=True,
            downtime_s=migration.downtimes,
        )


def _downtime(seconds: Mapping[str, float]) -> str:
    return f" No pod was down for longer than {max(seconds.values()):.0f} s." if seconds else ""


def copy_claims(*, again: bool, last: bool) -> None:
    from volumes.folder_copy import FolderCopy

    for name in sorted(os.listdir(manifests.OLD)):
        copy = FolderCopy(name, f"{manifests.OLD}/{name}", f"{manifests.NEW}/{name}")
        if last:
            copy.finish()
        elif again:
            copy.update()
        else:
            with logs.progress(f"Copying {name}", copy.survey()) as advance:
                copy.update(advance)


def save_empty_dirs(settings: Settings, *, last: bool) -> None:
    from initrestore.save_once import save_once

    with tempfile.TemporaryDirectory() as folder:
        files, variables = manifests.secret_as_files(settings.environ, folder)
        for name, text in files.items():
            Path(folder, name).write_bytes(os.fsencode(text))
        os.environ.update(variables)  # some SDKs read it themselves
        settings = Settings({"upload_limit": "off"} if last else {}, os.environ)
        commit = save_once(settings.config(), settings.remote(), logs.progress, last=last)
    log.info("Saved as commit %s of %s.", commit.id, settings.name())
