"""How a function becomes a command."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import typer

from backends.errors import BadSettings
from ridealong import options, place
from ridealong.help import CommandsByTask
from ridealong.invocation import exit_code_of, prepare
from ridealong.options import Option
from ridealong.place import Context as Context
from ridealong.place import Kubeconfig as Kubeconfig

app = typer.Typer(
    cls=CommandsByTask,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 100},
)
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Command = Callable[..., int | None]
_CONTAINER_COMMANDS: set[str] = set()
_PARSED = inspect.Parameter("parsed", inspect.Parameter.POSITIONAL_ONLY, annotation=typer.Context)


def command(
    *accepted: Option,
    handles_signals: bool = False,
    container_main: bool = False,
    forwards: bool = False,
    runs_here: bool = False,
    hidden: bool = False,
    more_flags: Mapping[str, tuple[str, str]] | None = None,
    **context: Any,
) -> Callable[[Command], Command]:
    """Register a function whose first parameter is Settings, with a flag for each setting.

    `more_flags` maps a flag's name to its form and help. The function gets those that were given
    as keywords. `container_main` marks a command whose failure becomes the termination message.
    One that `forwards` takes `--pod` and `--claim`, and then runs in the cluster, unless it
    `runs_here` and only reads the store from there.
    """
    extra = {name.replace("-", "_"): name for name in more_flags or {}}
    accepted = (*accepted, *options.LOGGING)

    def register(function: Command) -> Command:
        def call(parsed: typer.Context, **arguments: Any) -> int | None:
            given = {option.name: arguments.pop(option.name) for option in accepted}
            flags = {name: None if value is None else str(value) for name, value in given.items()}
            settings = prepare(flags, handles_signals=handles_signals)
            texts = {name: (arguments.pop(key) or "").strip() for key, name in extra.items()}
            arguments |= {name: text for name, text in texts.items() if text}
            if not (forwards and (where := place.taken_from(arguments, own_names))):
                return function(settings, **arguments)
            from ridealong.forwarding import Forwarder

            forwarder = Forwarder(settings, where)
            if runs_here:
                with forwarder.remote() as remote:
                    return function(settings.with_remote(remote), **arguments)
            forwarder.run(name, arguments | given, partial(place.as_words, parsed))
            return None

        own = list(inspect.signature(function).parameters.values())[1:]
        own_names = {parameter.name for parameter in own}
        parameters = [
            _PARSED,
            *(parameter for parameter in own if parameter.kind is not parameter.VAR_KEYWORD),
            *(_parameter(name, *described) for name, described in (more_flags or {}).items()),
            *(flag for flag in place.FLAGS if forwards and flag.name not in own_names),
            *map(_setting, accepted),
        ]
        if container_main:
            _CONTAINER_COMMANDS.add(function.__name__)
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {p.name: p.annotation for p in parameters}
        name = function.__name__.replace("_", "-")
        app.command(name, help=function.__doc__, context_settings=context, hidden=hidden)(call)
        return function

    return register


def _setting(option: Option) -> inspect.Parameter:
    default = f", default {option.default}" if option.default else ""
    return _parameter(option.flag[2:], option.form, f"{option.help} [{option.variable}{default}]")


def _parameter(name: str, form: str, help: str) -> inspect.Parameter:
    flag = typer.Option(f"--{name}", metavar=form or None, help=help, show_default=False)
    kind: Any = Annotated[str | None, flag] if form else Annotated[bool | None, flag]
    return inspect.Parameter(
        name.replace("-", "_"), inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind
    )


def _narrowed(arguments: Sequence[str]) -> typer.Typer:
    """The app with only the command that is named, since typer builds every flag of each one."""
    named = [command for command in app.registered_commands if command.name in arguments[:1]]
    narrowed = copy.copy(app)
    narrowed.registered_commands = named or app.registered_commands
    return narrowed


def invoke(arguments: Sequence[str]) -> int:
    """Run a command, and turn any failure into one line and an exit code."""

    def parse_and_run() -> Any:
        try:
            return _narrowed(arguments)(
                list(arguments), prog_name="ridealong", standalone_mode=False
            )
        except typer.TyperException as error:
            raise BadSettings(f"{error.format_message()} See `ridealong --help`.") from None

    container_main = bool(_CONTAINER_COMMANDS.intersection(arguments[:1]))
    return exit_code_of(parse_and_run, container_main=container_main)
