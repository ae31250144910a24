"""Protecting an app, and asking how that goes."""

from typing import Annotated

import typer

from backends.errors import BadSettings
from ridealong import render, values
from ridealong.dispatch import AsJson, Context, Kubeconfig, command
from ridealong.options import NODE, PROTECTION, STORE
from ridealong.settings import Settings


@command()
def demo(settings: Settings) -> None:
    """Watch a real database move and survive a crash.

    The demo also fences a former owner. It needs no settings, and works in a temporary folder that
    it removes.
    """
    from ridealong.demo.story import tell

    tell()


@command(*STORE, *NODE, *PROTECTION, container_main=True, allow_interspersed_args=False)
def run(
    settings: Settings,
    cmd: Annotated[
        list[str], typer.Argument(metavar="CMD", help="The app and its arguments, after --.")
    ],
) -> int:
    """Restore the volumes, then run a command while saving them.

    This is `restore` and `sidecar` in one, for use outside Kubernetes. Signals go to the
    command. When the command ends, `run` saves, releases the name and returns the command's exit
    code, unless the last save fails.

    Example: `ridealong run --store s3://bucket/apps --name redis --volumes /data -- redis-server`
    """
    from ridealong import protect

    return protect.run(settings, cmd)


@command(*STORE, *NODE, *PROTECTION, container_main=True)
def restore(settings: Settings) -> None:
    """Take ownership of the name and make the volumes ready.

    This is the init container. It restores the newest commit, or keeps the disk if that is newer.
    It starts empty only when the store shows that the name has no history. Start the app only if
    `restore` exits with 0.
    """
    from ridealong import protect

    protect.restore(settings)


@command(*STORE, *NODE, *PROTECTION, handles_signals=True, container_main=True)
def sidecar(settings: Settings) -> None:
    """Save the volumes within the window as they change.

    Run it beside the app, after `restore` and with the same settings. On SIGTERM it saves what is
    left, releases the name and exits with 0.
    """
    from volumes.pausing import thaw

    # Resume the app before anything slow. If another sidecar is pausing it, that pause just fails.
    thaw.resume(settings.state_dir() / thaw.RECORD)
    from ridealong import protect

    protect.sidecar(settings)


@command(*STORE, *NODE, *PROTECTION, container_main=True)
def follow(
    settings: Settings,
    once: Annotated[bool, typer.Option("--once", help="Catch up, and then exit.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print its status as a line, twice a second.")
    ] = False,
) -> None:
    """Keep a standby copy within a window of the head.

    It takes no lease and never writes to the store. To use the copy, stop `follow` and run
    `restore` with the same settings, which then fetches only what is new.
    """
    from ridealong import following

    following.follow(settings, once=once, as_json=as_json)


@command(*STORE, *NODE, forwards=True)
def flush(
    settings: Settings,
    force: Annotated[
        bool, typer.Option("--force", help="Save even a volume that was emptied or replaced.")
    ] = False,
    unlimited: Annotated[
        bool, typer.Option("--unlimited", help="Ignore the upload limit, as a last save does.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop waiting after this long.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Save now, and wait until every earlier write is durable.

    Exit code 0 means that they all are. `flush` asks the running sidecar, so it needs only that
    sidecar's `--state-dir`, or else its store, name and volumes.
    """
    from ridealong import query

    timeout_s = values.duration(timeout) if timeout else None
    commit = query.flush(settings, force, timeout_s, unlimited=unlimited)
    if as_json:
        print(render.as_json({"commit": commit}))
    elif commit:
        print(f"Saved: commit {commit.id} ({commit.consistency}).")


@command(*STORE, *NODE, forwards=True)
def status(
    settings: Settings,
    as_json: AsJson = False,
    everywhere: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="List a cluster's protected pods.")
    ] = False,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            metavar="NAME",
            help="List this one's, or find --pod or --claim there.",
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="With -A or -n: fail if any pod is at risk.")
    ] = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show who owns the name, what is at risk and what is wrong.

    Beside a sidecar it reports what that sidecar knows. Anywhere else it needs only `--store` and
    `--name`, and reports what the owner last told the store. With `-A` it asks every sidecar in a
    cluster, and lists the pods that should have one and do not.
    """
    if everywhere or namespace or kubeconfig or context:
        from ridealong import kubernetes

        cluster = kubernetes.api(settings, kubeconfig, context)
        kubernetes.status(cluster, None if everywhere else namespace, as_json=as_json, check=check)
        return
    if check:
        raise BadSettings("--check is for a cluster. Add -A, or -n NAMESPACE.")
    from ridealong import query

    found = query.status(settings)
    print(render.as_json(found) if as_json else render.status_text(found))
