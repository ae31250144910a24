"""The commands and their help. Each imports its work when it runs, to start fast."""

import inspect
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from backends.errors import BadSettings, RidealongError
from ridealong import logs, options, render, signals, values
from ridealong.options import NODE, PROTECTION, STORE, Option
from ridealong.settings import Settings
from snapshots.errors import from_os_error

log = logging.getLogger(__name__)

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 100},
)
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Command = Callable[..., int | None]


def command(
    *accepted: Option, handles_signals: bool = False, **context: Any
) -> Callable[[Command], Command]:
    """Register a function whose first parameter is Settings, with a flag for each setting."""
    accepted = (*accepted, *options.LOGGING)

    def register(function: Command) -> Command:
        def call(**arguments: Any) -> int | None:
            given = {option.name: arguments.pop(option.name) for option in accepted}
            flags = {name: None if value is None else str(value) for name, value in given.items()}
            settings = Settings(flags, os.environ)
            levels = values.choice("debug", "info", "warning", "error")
            logs.set_up(settings.get("log_level", levels))
            if not handles_signals:
                signals.raise_on_stop()
            return function(settings, **arguments)

        own = list(inspect.signature(function).parameters.values())[1:]
        parameters = [*own, *map(_parameter, accepted)]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {p.name: p.annotation for p in parameters}
        app.command(function.__name__, help=function.__doc__, context_settings=context)(call)
        return function

    return register


def _parameter(option: Option) -> inspect.Parameter:
    default = f", default {option.default}" if option.default else ""
    flag = typer.Option(
        option.flag,
        metavar=option.form or None,
        help=f"{option.help} [{option.variable}{default}]",
        show_default=False,
    )
    kind: Any = Annotated[str | None, flag] if option.form else Annotated[bool | None, flag]
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind
    )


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


@command(*STORE, *NODE, *PROTECTION, allow_interspersed_args=False)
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


@command(*STORE, *NODE, *PROTECTION)
def restore(settings: Settings) -> None:
    """Take ownership of the name and make the volumes ready (the init container).

    It restores the newest commit, or keeps the disk if that is newer. It starts empty only when
    the store shows that the name has no history. Start the app only if it exits with 0.
    """
    from ridealong import protect

    protect.restore(settings)


@command(*STORE, *NODE, *PROTECTION, handles_signals=True)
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
def status(settings: Settings, as_json: AsJson = False) -> None:
    """Show who owns the name, what is at risk and what is wrong.

    Beside a sidecar it reports what that sidecar knows. Anywhere else it needs only `--store` and
    `--name`, and reports what the owner last told the store.
    """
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


def invoke(arguments: Sequence[str]) -> int:
    """Run a command, and turn any failure into one line and an exit code."""
    logs.set_up("info")
    failure: RidealongError | signals.Interrupted
    try:
        return int(app(list(arguments), prog_name="ridealong", standalone_mode=False) or 0)
    except (RidealongError, signals.Interrupted) as error:
        failure = error
    except typer.TyperException as error:
        failure = BadSettings(f"{error.format_message()} See `ridealong --help`.")
    except OSError as error:
        failure = from_os_error(error)
    except Exception as error:
        log.debug("Unexpected failure", exc_info=True)
        failure = RidealongError(
            f"Unexpected {error!r}. This is a bug; RIDEALONG_LOG_LEVEL=debug shows where."
        )
    log.error("%s", " ".join(str(failure).splitlines()), extra={"exit_code": failure.exit_code})
    return failure.exit_code
