"""Manifests and nodes."""

from typing import Annotated

import typer

from cluster.inject import request
from ridealong import options, values
from ridealong.dispatch import AsJson, Context, Kubeconfig, command, invoke
from ridealong.settings import Settings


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
    """Print a manifest with ridealong added to its workloads.

    It takes a Pod, StatefulSet, Deployment, Job or CronJob, and leaves the rest as it is. Each flag
    is also a pod annotation: `--window` is `ridealong.dev/window`. A flag wins.

    Example: `ridealong inject app.yaml --volumes data --secret ridealong --image IMAGE | kubectl
    apply -f -`
    """
    from ridealong import injection

    injection.inject(settings, file, flags)


@command(more_flags=_annotation_flags())
def migrate(
    settings: Settings,
    workload: Annotated[
        str, typer.Argument(metavar="WORKLOAD", help="statefulset/NAME or deployment/NAME.")
    ],
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Else the kubeconfig's.")
    ] = None,
    storage_class: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="If there are several of ours.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="BYTES", help="Of each new volume, such as 20Gi.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan, and change nothing.")
    ] = False,
    abort: Annotated[bool, typer.Option("--abort", help="Give up one that is unfinished.")] = False,
    undo: Annotated[
        bool, typer.Option("--undo", help="Go back to the old claims, after one has finished.")
    ] = False,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="For each wait on a pod.")] = "10m",
    as_json: AsJson = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    **flags: str,
) -> None:
    """Bring a running workload's data under protection.

    Its claims become ridealong claims of the same names. Or, with `--volumes` and `--secret`, its
    emptyDirs are saved and it is injected, for which it takes inject's flags. Each pod stops once.
    If the command is interrupted, run it again.
    """
    from cluster.api import connect
    from cluster.migrate.planning import Wishes
    from ridealong import injection, migration, volume_type

    api = connect(kubeconfig, context, settings.environ, migration.RIGHTS)
    subject = migration.subject_of(api, workload, namespace, values.duration(timeout, 1))
    defaults = injection.defaults(settings.environ.get("RIDEALONG_IMAGE", "").strip() or None)
    given = ((text or "").strip() or None for text in (storage_class, size))
    wishes = Wishes(flags, next(given), next(given), defaults, volume_type.PARSERS)
    migration.Migration(subject, wishes, as_json=as_json).run(
        abort=abort, undo=undo, dry_run=dry_run
    )


@command(hidden=True)
def migrate_copy(settings: Settings, again: bool = False, last: bool = False) -> None:
    """Copy claims, in the pod that `migrate` makes for that."""
    from ridealong.migration import copy_claims

    copy_claims(again=again, last=last)


@command(hidden=True)
def migrate_save(settings: Settings, last: bool = False) -> None:
    """Save emptyDirs, in the container that `migrate` adds for that."""
    from ridealong.migration import save_empty_dirs

    save_empty_dirs(settings, last=last)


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
    warm: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="The longest that `--drain` waits for claims to be copied to another node. "
            "By default half the timeout, or 0 if that is under 5m or after a spot notice.",
        ),
    ] = None,
    as_json: AsJson = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Cordon a node and save every protected pod on it.

    It exits with 0 only if all were saved. `--drain` honours disruption budgets, never evicts a
    pod whose flush failed, and leaves unprotected pods for `kubectl drain`.
    """
    from ridealong import kubernetes

    limits_s = values.duration(timeout, 1), None if warm is None else values.duration(warm)
    cluster = kubernetes.api(settings, kubeconfig, context)
    kubernetes.evacuate(cluster, node, *limits_s, drain=drain, dry_run=dry_run, as_json=as_json)


@command(*options.CONTROLLER, handles_signals=True, container_main=True)
def controller(settings: Settings, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """Protect the pods that each SnapshotPolicy selects.

    The controller also flushes pods before a drain, and reacts to their faults.

    The Helm chart in manifests/chart runs this, and makes the objects that it needs. Set
    `RIDEALONG_IMAGE` to the image that pods are to get. Sidecars keep every promise without it.
    """
    from ridealong.controller import run

    run(settings, kubeconfig, context)


@command(
    *options.PLUGIN,
    *(options.ALL[name] for name in ("memory_dir", "drain_taints", "listen")),
    handles_signals=True,
    container_main=True,
)
def csi(settings: Settings, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """Serve the volume type on this node, as a CSI driver.

    The Helm chart in manifests/chart runs this on every node. It needs root. Without Kubernetes,
    set the store and the password in its environment. On SIGTERM it saves every volume, and leaves
    the apps running.
    """
    from ridealong.volume_type import run

    run(settings, kubeconfig, context)


@command(hidden=True)
def relay(
    settings: Settings,
    wait: Annotated[bool, typer.Option("--await", help="Keep a pod up for relays.")] = False,
) -> int | None:
    """Serve `--pod` and `--claim` from inside the cluster."""
    from ridealong import relay as work

    if wait:
        work.await_relays()
        return None
    return work.serve(settings, invoke)


@command(*options.STORE, container_main=True)
def witness(
    settings: Settings,
    watch: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Wait for the lease to be renewed or to expire, at least this long.",
        ),
    ] = None,
) -> None:
    """Print a lease's state and the age of the store's copy.

    The controller runs this in a pod of its own, before it reschedules anything.
    """
    from ridealong.controller import witness

    witness(settings, None if watch is None else values.duration(watch))
