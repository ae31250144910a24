"""The names that a container's variables and command line refer to."""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from cluster.inject.request import variable
from cluster.objects import Object, entries, mapping
from cluster.usage.references import UNKNOWN, Reference

_PROGRAM = "ridealong"
_SETTINGS = ("store", "name", "seed-from", "seed-store")
_OWNERS = ("restore", "sidecar", "run", "follow")
_READERS = (
    *("flush", "status", "doctor", "snapshots", "ls", "cat", "diff", "export", "rollback"),
    *("clone", "pin", "gc", "verify", "rotate-password"),
)
# These keep no name in use. A clean-up job is among them, or it would stand in its own way.
_BYSTANDERS = (
    *("names", "destroy", "controller", "csi", "witness", "relay"),
    *("inject", "migrate", "evacuate", "mirror", "demo"),
)
_COMMANDS = (*_OWNERS, *_READERS, *_BYSTANDERS)
_KUBELET_VARIABLE = re.compile(r"\$\$|\$\(([^()]*)\)")
_FLAG = re.compile(r"--(name|store|seed-from)(=|$)")
_END = re.compile(r"[;&|\n]+")


class Unreadable(Exception):
    """A Secret or a ConfigMap. One that is missing may come back, but holds nothing now."""

    def __init__(self, why: str, *, is_missing: bool = False) -> None:
        super().__init__(why)
        self.is_missing = is_missing


ReadData = Callable[[str, str, str], Mapping[str, str]]
"""Takes `secrets` or `configmaps`, a namespace and a name. Raises Unreadable."""


@dataclass
class _Environment:
    values: dict[str, str] = field(default_factory=dict)
    doubt: str = ""
    hidden: list[str] = field(default_factory=list)  # the prefixes of sources that were denied

    def get(self, name: str) -> str | None:
        return self.values.get(name, UNKNOWN if name.startswith(tuple(self.hidden)) else None)

    def expand(self, text: str) -> str:
        """As the kubelet does."""

        def value(match: re.Match[str]) -> str:
            found = "$" if match[1] is None else self.get(match[1])
            return match[0] if found is None else found

        return _KUBELET_VARIABLE.sub(value, text)

    def note(self, error: Unreadable) -> None:
        self.doubt = self.doubt or str(error)


def _environment(
    container: Object, namespace: str, pod_field: Callable[[str], str], read: ReadData
) -> _Environment:
    found = _Environment()
    for source in entries(container, "envFrom"):
        kind = "secret" if "secretRef" in source else "configMap"
        prefix, name = source.get("prefix", ""), mapping(source, f"{kind}Ref")["name"]
        try:
            data = read(f"{kind.lower()}s", namespace, name)
            found.values |= {prefix + key: value for key, value in data.items()}
        except Unreadable as error:
            found.note(error)
            if not error.is_missing:  # it may override any earlier source
                found.values = {k: v for k, v in found.values.items() if not k.startswith(prefix)}
                found.hidden.append(prefix)
    for entry in entries(container, "env"):
        name, source = entry["name"], mapping(entry, "valueFrom")
        kind = "secret" if "secretKeyRef" in source else "configMap"
        if not source:
            found.values[name] = found.expand(entry.get("value", ""))
        elif path := mapping(source, "fieldRef").get("fieldPath"):
            found.values[name] = pod_field(path)
        elif (key := mapping(source, f"{kind}KeyRef")) and _matters(name, container):
            try:
                data = read(f"{kind.lower()}s", namespace, key["name"])
                if key["key"] in data or not key.get("optional"):
                    found.values[name] = data.get(key["key"], UNKNOWN)
            except Unreadable as error:
                found.note(error)
                found.values[name] = UNKNOWN
        else:
            found.values[name] = UNKNOWN
    return found


def _matters(name: str, container: Object) -> bool:
    """So that no Secret is read for a password's sake."""
    return name in map(variable, _SETTINGS) or f"$({name})" in str(container)


def _words(arguments: list[str]) -> list[str]:
    """A command line, with each script in it taken apart. Only a shell knows what `$x` is."""
    words = []
    for argument in arguments:
        if not re.search(rf"{_PROGRAM}['\"]?\s|RIDEALONG_\w+=.*\s", argument):
            words.append(argument)
            continue
        lexer = shlex.shlex(argument.replace("\\\n", " "), posix=True, punctuation_chars=";&|\n")
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
        try:
            script = list(lexer)
        except ValueError:  # such as an apostrophe in a comment
            script = argument.split()
        words += [re.sub(r"(?s)[$`].*", UNKNOWN, _program_in(word)) for word in script] + [";"]
    return words


def _program_in(word: str) -> str:
    return _PROGRAM if re.search(rf"[(`]{_PROGRAM}$", word) else word


def _calls(words: list[str], is_entrypoint: bool) -> Iterator[tuple[str, list[str]]]:
    """Each ridealong command, with its arguments."""
    for at, word in enumerate(words):
        is_ours = posixpath.basename(words[at - 1]) == _PROGRAM if at else is_entrypoint
        if is_ours and word in _COMMANDS:
            yield word, list(takewhile(lambda each: not _END.fullmatch(each), words[at + 1 :]))


def _flags(arguments: list[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    for word in (rest := takewhile(lambda each: each != "--", arguments)):
        name, has_value, value = word.removeprefix("--").partition("=")
        if word.startswith("--") and name in _SETTINGS:
            flags.setdefault(name, []).append(value if has_value else next(rest, ""))
    return flags


def _is_entrypoint(container: Object) -> bool:
    """Whether its `args` are ridealong's own. Another image may pass them on to an app."""
    first, *rest = container.get("args") or [""]
    image = re.split("[:@]", container.get("image", "").rpartition("/")[2])[0]
    has_our_flag = any(_FLAG.match(word) for word in rest) and first not in _BYSTANDERS
    return not container.get("command") and (image == _PROGRAM or has_our_flag)


def _shows_a_sign(container: Object, words: list[str]) -> bool:
    sources = (ref for each in entries(container, "envFrom") for ref in each.values())
    titles = (container.get("name"), container.get("image", "").rpartition("/")[2], *sources)
    variables = (each["name"] for each in entries(container, "env"))
    return any(_PROGRAM in str(title) for title in titles) or any(
        word.startswith("RIDEALONG_") for word in (*variables, *words)
    )


def references(
    container: Object, user: str, namespace: str, pod_field: Callable[[str], str], read: ReadData
) -> Iterator[Reference]:
    """Nothing is read for a container that shows no sign of ridealong."""
    line = [*container.get("command", ()), *container.get("args", ())]
    words = _words(line)
    is_entrypoint = _is_entrypoint(container)
    calls = [command for command, _ in _calls(words, is_entrypoint)]
    if not (calls or _shows_a_sign(container, words)):
        return
    if calls and set(calls) <= set(_BYSTANDERS):
        return
    environment = _environment(container, namespace, pod_field, read)
    words = _words(list(map(environment.expand, line)))
    assigned = [word.partition("=")[::2] for word in words if word.startswith("RIDEALONG_")]
    # With no command in sight, the image or a script in it runs one.
    for command, arguments in list(_calls(words, is_entrypoint)) or [("", [])]:
        if command not in _BYSTANDERS:
            yield from _of_call(user, command, arguments, assigned, environment)


def _of_call(
    user: str,
    command: str,
    arguments: list[str],
    assigned: list[tuple[str, str]],
    environment: _Environment,
) -> Iterator[Reference]:
    flags = _flags(arguments)

    def setting(name: str) -> list[str]:
        """Each value that it may have, since a script's assignments may be conditional."""
        given = flags.get(name, [])
        if command == "run" or not any(given):  # a flag after `run` may be the app's
            given = [*given, *(value for key, value in assigned if key == variable(name))]
            given.append(environment.get(variable(name)) or "")
        return [value.strip() for value in given if value.strip()]

    def refer(title: str, stores: list[str], names: list[str]) -> Iterator[Reference]:
        for store in stores or [UNKNOWN]:
            for name in names:
                yield Reference(title, store, name, environment.doubt)

    stores, names = setting("store"), setting("name")
    if not names and (command in _OWNERS or (stores and not command)):
        names = [UNKNOWN]
    yield from refer(user, stores, names)
    if command in ("", *_OWNERS):
        yield from refer(
            f"{user}, as a seed", setting("seed-store") or stores, setting("seed-from")
        )
