"""Keeping a second copy."""

from typing import Annotated

import typer

from ridealong import options
from ridealong.dispatch import AsJson, command
from ridealong.settings import Settings

AsOf = Annotated[
    str | None, typer.Option(metavar="TIME", help="Read a mirror's copy as it was by then.")
]
_ONE_NAME = options.Option("name", "NAME", "Copy only this name.")


@command(
    *(_ONE_NAME if option.name == "name" else option for option in options.STORE),
    options.ALL["listen"],
    options.ALL["upload_limit"],
    container_main=True,
)
def mirror(
    settings: Settings,
    to_store: Annotated[str, typer.Option(metavar="URL", help="The store of the copy.")],
    under: Annotated[
        str | None,
        typer.Argument(metavar="[PREFIX]", help="Such as a namespace. Else --name, or else all."),
    ] = None,
    to_secret_dir: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Its mounted Secret. Or set TO_AWS_ACCESS_KEY_ID and so on."
        ),
    ] = None,
    keep_for: Annotated[
        str, typer.Option(metavar="TIME", help="How long the copy keeps each state.")
    ] = "30d",
    as_of: AsOf = None,
    schedule: Annotated[
        str | None, typer.Option(metavar="CRON", help="Stay, run again then, and serve /metrics.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Bring a second copy of whole histories up to date.

    It only reads the source, and sends only what is new. Nothing that happens to the source takes
    the copy's past with it. With the password, it checks more of what it copies.

    Example: `ridealong mirror team --store s3://apps --to-store gs://apps-copy`
    """
    from ridealong import mirroring

    work = mirroring.prepared(settings, under, to_store, to_secret_dir, keep_for, as_of)
    if schedule is None:
        mirroring.once(work, as_json=as_json)
    else:
        mirroring.on_a_schedule(settings, work, to_store, schedule)
