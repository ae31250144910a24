"""The command line as a whole. Importing a module of commands registers them."""

from typing import Annotated

import typer

from ridealong.commands import app as _app_commands  # noqa: F401
from ridealong.commands import history as _history_commands  # noqa: F401
from ridealong.commands import kubernetes as _kubernetes_commands  # noqa: F401
from ridealong.dispatch import app
from ridealong.dispatch import invoke as invoke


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
