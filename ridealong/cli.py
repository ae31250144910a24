"""The command line as a whole. Importing a module of commands registers them."""

from typing import Annotated

import typer

from ridealong.commands import app as _app_commands  # noqa: F401
from ridealong.commands import browsing as _browsing_commands  # noqa: F401
from ridealong.commands import history as _history_commands  # noqa: F401
from ridealong.commands import kubernetes as _kubernetes_commands  # noqa: F401
from ridealong.commands import mirror as _mirror_commands  # noqa: F401
from ridealong.dispatch import app
from ridealong.dispatch import invoke as invoke


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Ridealong makes a folder follow its app, through object storage.

    \b
    To see it work, run `ridealong demo`.
    To protect a command, use `ridealong run -- CMD`.
    Set RIDEALONG_STORE, RIDEALONG_NAME and RIDEALONG_VOLUMES first.
    Set RIDEALONG_PASSWORD too. Every other setting is also a flag.
    In a pod, `restore` is the init container and `sidecar` runs beside the app.
    From outside a cluster, add `--pod POD` or `--claim CLAIM` instead.
    Credentials come from the usual places, such as AWS_ACCESS_KEY_ID.
    For an S3 store other than AWS, set AWS_ENDPOINT_URL.
    For Azure, set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING.
    """
    if version:
        from volumes.host.version import version as release

        print(f"ridealong {release()}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
