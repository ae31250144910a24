"""The flags that find a history through a cluster, and a command without them."""

import inspect
import os
from collections.abc import Callable, Set
from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

from backends.errors import BadSettings, RidealongError

Kubeconfig = Annotated[
    str | None, typer.Option(metavar="FILE", help="Found as kubectl finds it, if not given.")
]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig's context.")]


def _completing(kind: str) -> Callable[[typer.Context], list[str]]:
    def names(parsed: typer.Context) -> list[str]:
        from cluster.api import connect
        from cluster.controller.names import core

        given = parsed.params
        try:
            api = connect(given.get("kubeconfig"), given.get("context"), os.environ)
            listed = api.items(core(given.get("namespace") or api.namespace, kind))
            return [item["metadata"]["name"] for item in listed]
        except RidealongError:
            return []

    return names


def _flag(*names: str, help: str, metavar: str = "NAME", kind: str | None = None) -> Any:
    completion = _completing(kind) if kind else None
    option = typer.Option(*names, metavar=metavar, help=help, autocompletion=completion)
    return Annotated[str | None, option]


@dataclass(frozen=True)
class Place:
    pod: str | None
    claim: str | None
    namespace: str | None
    driver_namespace: str | None
    image: str | None
    kubeconfig: str | None
    context: str | None


_ANNOTATIONS = {
    "pod": _flag("--pod", help="Take the store, name and password from it.", kind="pods"),
    "claim": _flag("--claim", help="The same, from a claim.", kind="persistentvolumeclaims"),
    "namespace": _flag("--namespace", "-n", help="Theirs. Else the kubeconfig's."),
    "driver_namespace": _flag("--driver-namespace", help="The chart's, if you cannot look it up."),
    "image": _flag("--image", help="Run in a new pod of this image.", metavar="IMAGE"),
    "kubeconfig": Kubeconfig,
    "context": Context,
}
FLAGS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
    for name, annotation in _ANNOTATIONS.items()
]


def taken_from(arguments: dict[str, Any], own: Set[str]) -> Place | None:
    """Remove the flags. Without --pod or --claim, the command keeps those that are its `own`."""
    names = [field.name for field in fields(Place)]
    if arguments["pod"] is not None or arguments["claim"] is not None:
        return Place(*map(arguments.pop, names))
    for name in names:
        if name not in own and arguments.pop(name) is not None:
            raise BadSettings(f"--{name.replace('_', '-')} goes with --pod or --claim.")
    return None


def as_words(parsed: typer.Context, values: dict[str, Any]) -> list[str]:
    """The command line that gives those values, without the command's name."""
    flags, positional = [], []
    for parameter in parsed.command.params:
        value = values.get(parameter.name or "")
        if value is None or value is False:
            continue
        if parameter.param_type_name == "argument":
            positional.append(value)
        else:
            flags.append(parameter.opts[0] + ("" if value is True else f"={value}"))
    return [*flags, "--", *positional]
