"""The commands and their help. Each imports its work when it runs, to start fast."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from cluster.inject import request
from ridealong import logs, options, render, values
from ridealong.dispatch import app, command
from ridealong.dispatch import invoke as invoke
from ridealong.options import NODE, PROTECTION, STORE
from ridealong.settings import Settings

log = logging.getLogger(__name__)

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Kubeconfig = Annotated[
    str | None, typer.Option(metavar="FILE", help="Found as kubectl finds it, if not given.")
]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig's context.")]


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A folder that follows its app from machine to machine, through object storage.

    To see it work, run `ridealong demo`. To protect a command, set `RIDEALONG_STORE`,
    `RIDEALONG_NAME`, `RIDEALONG_VOLUMES` and `RIDEALONG_PASSWORD`, then use
    `ridealong run -- CMD`. In a pod, `restore` is the init container and `sidecar` runs beside
    the app.

    Every setting but the password is also a flag. Credentials come from the provider's usual
    sources, such as `AWS_ACCESS_KEY_ID` and `AWS_ENDPOINT_URL`.
    """
    if version:
        from importlib import metadata

        print(f"ridealong {metadata.version('ridealong')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@command()
def demo(settings: Settings) -> None:
    """Watch a real database move, survive a crash and fence a former owner.

    It needs no settings, and works in a temporary folder that it removes.
    """
    from ridealong.demo.story import tell

    tell()


@command(*STORE, *NODE, *PROTECTION, last_words=True, allow_interspersed_args=False)
def run(
    settings: Settings,
    cmd: Annotated[
        list[str], typer.Argument(metavar="CMD", help="The app and its arguments, after --.")
    ],
) -> int:
    """Restore, run a command while saving its folders, then save and release.

    This is `restore` and `sidecar` in one, for use outside Kubernetes. Signals go to the
    command, and its exit code is returned unless the last save fails.

    Example: `ridealong run --store s3://bucket/apps --name redis --volumes /data -- redis-server`
    """
    from ridealong import protect

    return protect.run(settings, cmd)


@command(*STORE, *NODE, *PROTECTION, last_words=True)
def restore(settings: Settings) -> None:
    """Take ownership of the name and make the volumes ready (the init container).

    It restores the newest commit, or keeps the disk if that is newer. It starts empty only when
    the store shows that the name has no history. Start the app only if it exits with 0.
    """
    from ridealong import protect

    protect.restore(settings)


@command(*STORE, *NODE, *PROTECTION, handles_signals=True, last_words=True)
def sidecar(settings: Settings) -> None:
    """Save the volumes within the window as they change (beside the app).

    Run it after `restore`, with the same settings. On SIGTERM it saves what is left, releases
    the name and exits with 0.
    """
    from ridealong import protect

    protect.sidecar(settings)


@command(*STORE, *NODE)
def flush(
    settings: Settings,
    force: Annotated[
        bool, typer.Option("--force", help="Save even a volume that was emptied or replaced.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop waiting after this long.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Save now, and exit with 0 once everything written so far is durable.

    It asks the running sidecar, so it needs only that sidecar's `--state-dir`, or else its store,
    name and volumes.
    """
    from ridealong import query

    commit = query.flush(settings, force, values.duration(timeout) if timeout else None)
    if as_json:
        print(render.as_json({"commit": commit}))
    elif commit:
        print(f"Saved: commit {commit.id} ({commit.consistency}).")


@command(*STORE, *NODE)
def status(
    settings: Settings,
    as_json: AsJson = False,
    everywhere: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="List a cluster's protected pods.")
    ] = False,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help="List one namespace's.")
    ] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show who owns the name, what is at risk and what is wrong.

    Beside a sidecar it reports what that sidecar knows. Anywhere else it needs only `--store` and
    `--name`, and reports what the owner last told the store. With `-A` it asks every sidecar in a
    cluster.
    """
    if everywhere or namespace or kubeconfig or context:
        from ridealong import kubernetes

        cluster = kubernetes.api(settings, kubeconfig, context)
        kubernetes.status(cluster, None if everywhere else namespace, as_json)
        return
    from ridealong import query

    found = query.status(settings)
    print(render.as_json(found) if as_json else render.status_text(found))


@command(*STORE)
def snapshots(settings: Settings, as_json: AsJson = False) -> None:
    """List the commits and rescued copies, newest first."""
    from snapshots.archive import Archive

    archive = Archive(settings.remote())
    commits = archive.commits()
    if archive.head_missing:
        log.warning("Only rescued copies are listed: %s", archive.head_missing)
    if as_json:
        listed = [render.commit_json(commit) for commit in commits]
        print(render.as_json({"name": settings.name(), "snapshots": listed}))
    else:
        print(render.commits_text(commits) if commits else "Nothing is saved under this name.")


@command(*STORE)
def export(
    settings: Settings,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    at: Annotated[
        str | None,
        typer.Option(
            metavar="ID|TIME",
            help="An id from `ridealong snapshots`, or an ISO 8601 time. The newest if not given.",
        ),
    ] = None,
) -> None:
    """Copy a commit into a folder, without disturbing its owner.

    One volume lands in DIR itself, and several in DIR/NAME.
    """
    from initrestore.export import export as export_commit
    from snapshots.restic.process import Restic

    when = None if at is None else values.id_or_time(at)
    commit = export_commit(settings.remote(), Restic.find(), folder, when, logs.progress)
    log.info("Exported commit %s of %s.", commit.id, commit.time.isoformat(timespec="seconds"))


def _annotation_flags() -> dict[str, tuple[str, str]]:
    settings = (options.ALL[name.replace("-", "_")] for name in request.SETTINGS)
    return request.OWN | {
        option.flag[2:]: (option.form or "true|false", option.help.removesuffix(" Required."))
        for option in settings
        if option not in options.LOGGING  # that flag is this command's own
    }


@command(more_flags=_annotation_flags())
def inject(
    settings: Settings,
    file: Annotated[str, typer.Argument(metavar="FILE", help="YAML or JSON, or - for stdin.")],
    **flags: str,
) -> None:
    """Add ridealong to the workloads of a Kubernetes manifest, and print the result.

    It takes a Pod, StatefulSet, Deployment, Job or CronJob, and leaves the rest as it is. Each flag
    is also a pod annotation: `--window` is `ridealong.dev/window`. A flag wins.

    Example: `ridealong inject app.yaml --volumes data --secret ridealong --image IMAGE | kubectl
    apply -f -`
    """
    from ridealong import injection

    injection.inject(settings, file, flags)


@command()
def evacuate(
    settings: Settings,
    node: Annotated[str, typer.Argument(metavar="NODE", help="As in `kubectl get nodes`.")],
    drain: Annotated[
        bool, typer.Option("--drain", help="Then evict each saved pod, and await its replacement.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")
    ] = False,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="For all of it.")] = "10m",
    as_json: AsJson = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Cordon a node and save every protected pod on it.

    It exits with 0 only if all were saved. `--drain` honours disruption budgets, never evicts a
    pod whose flush failed, and leaves unprotected pods for `kubectl drain`.
    """
    from ridealong import kubernetes

    timeout_s = values.duration(timeout, 1)
    cluster = kubernetes.api(settings, kubeconfig, context)
    kubernetes.evacuate(cluster, node, timeout_s, drain=drain, dry_run=dry_run, as_json=as_json)
