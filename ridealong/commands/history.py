"""Going back in time, and looking after a history."""

import logging
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from backends.errors import BadSettings, RidealongError
from ridealong import logs, options, render, times, values
from ridealong.dispatch import AsJson, Context, Kubeconfig, command
from ridealong.options import NODE, PROTECTION, STORE
from ridealong.settings import Settings
from snapshots.errors import NoSuchSnapshot
from snapshots.history.catalog import Commit
from snapshots.progress import size

log = logging.getLogger(__name__)

_WHEN = "An id or a label from `snapshots`, or a time: '2h ago', '14:03:27' or ISO 8601."
At = Annotated[str | None, typer.Option(metavar="ID|TIME", help=f"{_WHEN} Else the newest.")]
Consistent = Annotated[
    bool, typer.Option("--consistent", help="If that one is fuzzy, take the last consistent one.")
]
NewPasswordFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="Or set RIDEALONG_NEW_PASSWORD.")
]
NoCluster = Annotated[bool, typer.Option("--no-cluster", help="Do not ask Kubernetes for users.")]


def _distance(when: str | datetime | None, commit: Commit) -> dict[str, float | None]:
    return {
        "before_s": (when - commit.time).total_seconds() if isinstance(when, datetime) else None
    }


def _wake_sidecar(settings: Settings) -> None:
    from sidecar.control import wake

    with suppress(RidealongError):  # these commands need no sidecar, nor the settings to find one
        wake(settings.state_dir(), settings.name())


@command(*STORE, forwards=True, runs_here=True)
def export(
    settings: Settings,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    at: At = None,
    consistent: Consistent = False,
    include: Annotated[
        list[str] | None,
        typer.Option("--include", "--path", metavar="PATTERN", help="Take only this. Repeatable."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave this out. Repeatable.")
    ] = None,
) -> None:
    """Copy a commit into a folder, without disturbing its owner.

    One volume lands in DIR itself, and several in DIR/NAME. A pattern with a slash, such as
    `repos/shop.git`, starts at DIR; one without, such as `*.db`, matches at any depth.
    """
    from initrestore import export as work

    only = work.Filter(include or (), exclude or ())
    remote, when = settings.remote_at(at)
    commit = work.export(remote, folder, when, logs.progress, only, consistent=consistent)
    log.info("Exported commit %s of %s.", commit.id, commit.time.isoformat(timespec="seconds"))


@command(*STORE, forwards=True)
def rollback(
    settings: Settings,
    to: Annotated[str | None, typer.Option(metavar="ID|TIME", help=_WHEN)] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Return to what the last rollback replaced.")
    ] = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Withdraw one that has not taken effect.")
    ] = False,
    consistent: Consistent = False,
    restart: Annotated[
        bool, typer.Option("--restart", help="With --pod or --claim: replace the pod, and wait.")
    ] = False,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="For that wait.")] = "10m",
    as_json: AsJson = False,
) -> None:
    """Go back to an earlier commit at the pod's next start.

    The rollback happens once. You can ask for it while the pod runs, and then delete the pod,
    or have `--restart` do that.
    Nothing is thrown away, and the commit that is replaced is pinned for a week.
    """
    from snapshots.maintenance import rollback as work

    when = settings.when(to)
    if (when is not None) + undo + cancel != 1:
        raise BadSettings("Give one of --to, --undo and --cancel.")
    if restart:
        raise BadSettings("--restart needs --pod or --claim.")
    if cancel:
        withdrawn = work.cancel(settings.remote(head_only=True))
        said = f"Withdrew the rollback to {withdrawn}." if withdrawn else "No rollback was waiting."
        print(render.as_json({"rollback": None}) if as_json else said)
        return
    remote = settings.remote()
    target = work.undo(remote) if when is None else work.ask(remote, when, consistent=consistent)
    said = f"The next start goes back to {render.commit_text(target.ref)}. Restart the app."
    print(render.as_json({"rollback": target.ref} | _distance(when, target)) if as_json else said)


@command(*STORE, forwards=True)
def pin(
    settings: Settings,
    label: Annotated[str, typer.Argument(metavar="LABEL", help="Such as before-upgrade.")],
    at: At = None,
    consistent: Consistent = False,
    remove: Annotated[bool, typer.Option("--remove", help="Let the commit go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Keep a commit under a label, until that is removed.

    The label works wherever an id does. While it has a pin, a name cannot be destroyed.
    """
    from snapshots.maintenance import pins

    if not remove:
        if times.could_be_a_time(label):
            raise BadSettings(f"--at would take {label} for a time. Pick another label.")
        commit = pins.pin(settings.remote(), label, settings.when(at), consistent=consistent).ref
        said = f"Pinned {render.commit_text(commit)} as {label}."
        print(render.as_json({"label": label, "commit": commit}) if as_json else said)
    elif at is not None:
        raise BadSettings("Give --at or --remove, not both.")
    elif pins.unpin(settings.remote(head_only=True), label):
        print(render.as_json({"label": label, "commit": None}) if as_json else f"Removed {label}.")
    else:
        raise NoSuchSnapshot(
            f"Nothing is pinned as {label}. `ridealong snapshots` shows the labels."
        )


@command(*STORE, options.ALL["upload_limit"], forwards=True)
def clone(
    settings: Settings,
    new_name: Annotated[str, typer.Argument(metavar="NEW_NAME", help="It must have no history.")],
    at: At = None,
    consistent: Consistent = False,
    to_store: Annotated[
        str | None, typer.Option(metavar="URL", help="Another store for the copy.")
    ] = None,
    new_password_file: NewPasswordFile = None,
    volume: Annotated[str | None, typer.Option(metavar="NAME", help="Copy only this.")] = None,
    as_json: AsJson = False,
) -> None:
    """Start a new name from one commit of this one.

    Use it for a QA copy of production, for example. The copy shares nothing with its source, and
    has the same password unless given a new one.
    """
    from snapshots.history.remote import Source
    from snapshots.maintenance import clone as work

    source = Source(*settings.remote_at(at))
    target = settings.other_remote(new_name, to_store, settings.new_password(new_password_file))
    commit = work.clone(source, target, settings.lease_ttl_s(), volume, consistent=consistent)
    said = f"{target.url(target.layout.name)} now starts from {render.commit_text(commit.ref)}."
    result = {"name": target.layout.name, "commit": commit.ref} | _distance(source.at, commit)
    print(render.as_json(result) if as_json else said)


@command(*STORE, forwards=True)
def destroy(
    settings: Settings,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    if_unused: Annotated[
        bool, typer.Option("--if-unused", help="Refuse, with code 43, instead of warning.")
    ] = False,
    no_cluster: NoCluster = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Delete a name's history and its rescued copies for good.

    It asks you to type the name, and refuses while an owner holds the lease. It warns if the name
    did not stop cleanly, or if something in the cluster uses it or may do so.
    """
    from ridealong import cleaning

    cluster = cleaning.ClusterChoice(kubeconfig, context, no_cluster, if_unused)
    cleaning.destroy(settings, cluster, yes=yes, if_unused=if_unused, as_json=as_json)


@command(options.ALL["store"], options.ALL["store_timeout"], forwards=True)
def names(
    settings: Settings,
    under: Annotated[str, typer.Argument(metavar="[PREFIX]", help="Such as a namespace.")] = "",
    no_cluster: NoCluster = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """List every name in the store, with its size and its users.

    No password is needed. The users are looked for in the cluster that kubectl would reach.
    """
    from ridealong import cleaning

    cluster = cleaning.ClusterChoice(kubeconfig, context, no_cluster)
    cleaning.names(settings, under.strip("/"), cluster, as_json=as_json)


@command(*STORE, forwards=True)
def rotate_password(
    settings: Settings,
    new_password_file: NewPasswordFile = None,
    keep_old: Annotated[
        bool, typer.Option("--keep-old", help="Let the old password work too, for now.")
    ] = False,
) -> None:
    """Change the password that encrypts the data.

    A running pod goes on saving, and needs the new password at its next start. To leave no gap, run
    this with `--keep-old`, change the Secret, then run this again without that flag.
    """
    from snapshots.maintenance import passwords

    if not (new := settings.new_password(new_password_file)):
        raise BadSettings("Set RIDEALONG_NEW_PASSWORD, or pass --new-password-file.")
    passwords.rotate(settings.remote(), new, keep_old=keep_old)
    print("Both passwords work." if keep_old else "Only the new password works. Keep a copy of it.")


@command(*STORE, *NODE, options.ALL["keep"], options.ALL["upload_limit"], forwards=True)
def gc(
    settings: Settings,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would stay and why, and change nothing.")
    ] = False,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="To wait for an owner.")] = "1h",
    as_json: AsJson = False,
) -> None:
    """Apply retention now, and delete whatever no commit needs.

    If a pod owns the name, its sidecar is asked to do it. `--keep` changes the owner's policy for
    this run alone.
    """
    from snapshots.maintenance import gc as work

    if dry_run:
        commits, kept = work.preview(settings.remote(), settings.keep)
        print((render.gc_preview_json if as_json else render.gc_preview_text)(commits, kept))
        return
    timeout_s, wake = values.duration(timeout), partial(_wake_sidecar, settings)
    run = work.gc_now(settings.remote(), settings.keep, timeout_s, logs.progress, wake)
    result = {"forgotten": run.forgotten, "deleted_bytes": run.deleted_bytes}
    said = f"Forgot {run.forgotten} commits, and deleted {size(run.deleted_bytes)}."
    print(render.as_json(result) if as_json else said)


@command(*STORE, *NODE, forwards=True)
def verify(
    settings: Settings,
    read_data: Annotated[
        str, typer.Option(metavar="SHARE", help="How much of the data to read back.")
    ] = "100%",
    trial_restore: Annotated[
        bool, typer.Option("--trial-restore", help="A drill: also restore a commit, under TMPDIR.")
    ] = False,
    at: At = None,
    consistent: Consistent = False,
    run: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="For sh to run in that folder. It must exit with 0."),
    ] = None,
    run_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long it may take; 1h if not given.")
    ] = None,
    metrics_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write the drill's metrics there.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the history for damage.

    This is safe while the pod runs. If there is damage, the exit code is 17 and the owner repairs
    what it can from its volumes. If a drill's command fails, the exit code is 42.

    Example: `ridealong verify --trial-restore --at '1d ago' --run 'git -C shop.git fsck'`
    """
    parts, wake = values.parts(read_data), partial(_wake_sidecar, settings)
    if trial_restore:
        from ridealong import drilling

        check = drilling.command_of(settings, run, run_timeout)
        file = drilling.metrics_file_of(metrics_file)
        drilling.drill(
            settings, at, check, parts, file, wake, consistent=consistent, as_json=as_json
        )
        return
    if consistent or any(flag is not None for flag in (at, run, run_timeout, metrics_file)):
        raise BadSettings(
            "--at, --consistent, --run, --run-timeout and --metrics-file go with --trial-restore."
        )
    from snapshots.maintenance.verify import verify_now

    count = verify_now(settings.remote(), parts, logs.progress, wake)
    print((render.verify_json if as_json else render.verify_text)(count, parts))


@command(*STORE, *NODE, *PROTECTION)
def doctor(settings: Settings, as_json: AsJson = False) -> None:
    """Check the setup, and say what to change.

    The checks cover the settings, the store, the password, restic, the volumes and inotify. Run
    them where the sidecar runs, with the same settings. They are safe beside a running sidecar.
    """
    from sidecar.doctor import DoctorInputs, examine, value_or_failure

    inputs = DoctorInputs(
        config=value_or_failure(settings.checked_config),
        remote=value_or_failure(lambda: settings.remote(head_only=True, most_patience_s=5)),
        password=value_or_failure(settings.password),
        window_s=value_or_failure(settings.window_s),
        needs_restic=settings.given("engine") == "restic",
    )
    findings = list(examine(inputs))
    rows = [(finding.result, finding.check, finding.message) for finding in findings]
    print(render.as_json({"checks": findings}) if as_json else render.table(rows))
    if failed := [finding for finding in findings if finding.exit_code]:
        error = RidealongError(f"These checks failed: {', '.join(f.check for f in failed)}.")
        error.exit_code = failed[0].exit_code
        raise error
