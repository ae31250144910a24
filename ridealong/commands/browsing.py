"""Finding a commit, and looking into it."""

from typing import Annotated

import typer

from ridealong.commands.history import At, Consistent
from ridealong.commands.mirror import AsOf
from ridealong.dispatch import AsJson, command
from ridealong.options import STORE
from ridealong.settings import Settings

_FROM_THE_TOP = "From the top of the volume, or VOLUME/PATH if there are several."
Moment = Annotated[str | None, typer.Option(metavar="TIME", help="Such as '2h ago' or 14:03.")]


@command(*STORE, forwards=True)
def snapshots(
    settings: Settings,
    since: Moment = None,
    until: Moment = None,
    path: Annotated[
        str | None,
        typer.Option("--path", metavar="PATH", help="Only the commits that changed this."),
    ] = None,
    as_of: AsOf = None,
    as_json: AsJson = False,
) -> None:
    """List the commits and rescued copies, newest first.

    Example: `ridealong snapshots --since 14:00 --path repos/shop.git`
    """
    from ridealong import browsing

    span = settings.moment(since), settings.moment(until)
    browsing.snapshots(settings.remote_as_of(as_of), *span, path, as_json=as_json)


@command(*STORE, forwards=True)
def ls(
    settings: Settings,
    path: Annotated[str, typer.Argument(metavar="[PATH]", help=_FROM_THE_TOP)] = "",
    at: At = None,
    consistent: Consistent = False,
    as_json: AsJson = False,
) -> None:
    """List one folder of a commit."""
    from ridealong import browsing

    remote, when = settings.remote_at(at)
    browsing.ls(remote, path, when, consistent=consistent, as_json=as_json)


@command(*STORE, forwards=True)
def cat(
    settings: Settings,
    path: Annotated[str, typer.Argument(metavar="PATH", help=_FROM_THE_TOP)],
    at: At = None,
    consistent: Consistent = False,
) -> None:
    """Write one file of a commit to standard output."""
    from ridealong import browsing

    remote, when = settings.remote_at(at)
    browsing.cat(remote, path, when, consistent=consistent)


@command(*STORE, forwards=True)
def diff(
    settings: Settings,
    old: Annotated[
        str | None,
        typer.Argument(metavar="[A]", help="An id, a label or a time. Else the one before B."),
    ] = None,
    new: Annotated[str | None, typer.Argument(metavar="[B]", help="Else the newest.")] = None,
    path: Annotated[str, typer.Option("--path", metavar="PATH", help="Compare only this.")] = "",
    as_of: AsOf = None,
    as_json: AsJson = False,
) -> None:
    """List the paths that differ between two commits."""
    from ridealong import browsing

    ends = settings.when(old), settings.when(new)
    browsing.diff(settings.remote_as_of(as_of), *ends, path, as_json=as_json)
