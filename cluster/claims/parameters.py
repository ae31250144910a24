"""A class's parameters and a claim's annotations, as a volume's context. No I/O."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from backends.errors import BadSettings
from backends.throttle import Throttle
from cluster.claims import standbys
from cluster.claims.modes import BLOCK, MODE, is_block
from cluster.claims.names import VOLUME
from cluster.claims.sizes import size_for
from cluster.objects import PREFIX
from sidecar.calendar import Schedule
from snapshots.config import Config
from snapshots.history.remote import Remote
from snapshots.repository.layout import check_name

Context = Mapping[str, str]

# These are the sidecar's settings of the same names.
SETTINGS = (
    *("window", "lease-ttl", "keep", "exclude", "allow-empty", "consistency", "max-pause"),
    "upload-limit",
)
_SWITCHES = {"reserve": False, "local-sync": True, "reschedule": False}
STANDBY = "standby"  # only the controller uses it, and reads a claim's afresh
STANDBY_IN_CONTEXT = PREFIX + STANDBY  # a key that earlier plugins pass over
_OF_EITHER = (*SETTINGS, STANDBY)
OF_A_CLASS = ("secret", "naming", "destroy-after", *_SWITCHES, *_OF_EITHER)
OF_A_CLAIM = ("name", "seed-from", "seed-at", *_OF_EITHER)
_FACTS = ("name", "size", "history", "claim", "volume", "source", MODE)
_SPENT = ("seed-from", "seed-at", "source-id")  # of use only when the volume was made
KUBERNETES = "csi.storage.k8s.io/"
SECRET = re.compile(r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?")
_LONGEST, _LONGEST_EXCLUDE = 253, 1500  # bytes; CSI allows a context 4 KiB in all


class VolumeSettings(Protocol):
    def config(self) -> Config: ...

    def remote(self) -> Remote: ...

    def schedule(self) -> Schedule: ...

    def throttle(self) -> Throttle: ...


@dataclass(frozen=True)
class Parsers:
    """The command line's own parsers, so that a value means the same everywhere."""

    settings: Callable[[Mapping[str, str]], VolumeSettings]  # from variables
    check: Callable[[Mapping[str, str]], None]  # the same, with stand-ins for those left out
    boolean: Callable[[str], bool]
    duration: Callable[[str], float]
    when: Callable[[str], str | datetime]  # a commit's id, or a time


def variable(setting: str) -> str:
    return "RIDEALONG_" + setting.upper().replace("-", "_")


def variables(context: Context) -> dict[str, str]:
    return {variable(name): context[name] for name in SETTINGS if name in context}


def volume_name(context: Context) -> str:
    """What the one volume of the history is called. A sidecar may have named it."""
    return context.get("volume", VOLUME)


def is_on(context: Context, switch: str) -> bool:
    return context[switch] == "true" if switch in context else _SWITCHES[switch]


def of_class(parameters: Mapping[str, str], parsers: Parsers) -> dict[str, str]:
    ours = {name: value for name, value in parameters.items() if not name.startswith(KUBERNETES)}
    for name in sorted(ours.keys() & {*OF_A_CLAIM} - {*_OF_EITHER}):
        raise BadSettings(f"Only a claim may set {name}, as the annotation {PREFIX}{name}.")
    found = _checked(ours, OF_A_CLASS, "The class's parameter ", parsers)
    return {STANDBY_IN_CONTEXT if name == STANDBY else name: text for name, text in found.items()}


def of_claim(annotations: Mapping[str, str], parsers: Parsers) -> dict[str, str]:
    given = annotated(annotations)
    for name in sorted(given.keys() & {*OF_A_CLASS} - {*_OF_EITHER}):
        raise BadSettings(f"Only a StorageClass may set {name}. Remove {PREFIX}{name}.")
    return _checked(given, OF_A_CLAIM, f"The claim's annotation {PREFIX}", parsers)


def of_volume(volume_id: str, context: Context, parsers: Parsers) -> dict[str, str]:
    """Check a context again, since a PersistentVolume may have been written by hand."""
    given = dict(context)
    facts = {key: given.pop(key) for key in _FACTS if key in given}
    if MODE in facts:
        facts[MODE] = facts[MODE].strip().lower()
        if not is_block(facts):
            raise BadSettings(f"The volume's attribute {MODE} must be {BLOCK}, or be left out.")
    if "size" in facts:
        if not (facts["size"].isascii() and facts["size"].isdecimal()):
            raise BadSettings("The volume's attribute size is not a number of bytes.")
        size_for(int(facts["size"][:20]), block=is_block(facts))
    ours = {key: value for key, value in given.items() if "/" not in key and key not in _SPENT}
    return {"name": volume_id} | facts | of_class(ours, parsers)


def annotated(annotations: Mapping[str, str]) -> dict[str, str]:
    ours = (key for key in annotations if key.startswith(PREFIX))
    return {key.removeprefix(PREFIX): annotations[key].strip() for key in ours}


def _checked(
    given: Mapping[str, str], allowed: tuple[str, ...], label: str, parsers: Parsers
) -> dict[str, str]:
    found = {}
    for name, text in sorted(given.items()):
        if name not in allowed:
            close = difflib.get_close_matches(re.sub("[_ ]", "-", name.lower()), allowed, 1)
            remedy = f"Did you mean {close[0]}?" if close else f"Use only {', '.join(allowed)}."
            raise BadSettings(f"{label}{name[:63]} is not known. {remedy}")
        try:
            if text := text.strip():
                found[name] = _value(name, text, parsers)
        except BadSettings as error:
            cause = str(error).removeprefix(f"{variable(name)}: ").rstrip(".")
            raise BadSettings(f"{label}{name}: {cause}.") from None
    return found


def _value(name: str, text: str, parsers: Parsers) -> str:
    if len(text.encode()) > (most := _LONGEST_EXCLUDE if name == "exclude" else _LONGEST):
        raise BadSettings(f"it is longer than {most:,} bytes")
    if name in _SWITCHES:
        return str(parsers.boolean(text)).lower()
    if name == STANDBY:
        return str(standbys.count(text))
    if name == "secret":
        if not SECRET.fullmatch(text):
            raise BadSettings(f"{text!r} is not the name of a Secret in the driver's namespace")
        return text
    if name == "naming":
        if text.lower() not in ("volume", "claim"):
            raise BadSettings(f"{text!r} is not one of volume, claim")
        return text.lower()
    if name in ("name", "seed-from"):
        return check_name(text.strip("/"))
    if name in ("destroy-after", "seed-at"):
        (parsers.when if name == "seed-at" else parsers.duration)(text)
        return text
    if name == "exclude":
        for pattern in re.split(r"(?<!\\),|\n", text):
            # Each wildcard multiplies the time of a match, in a process that all volumes share.
            stars = re.findall(r"\*+", pattern)
            if stars.count("*") > 2 or len(stars) - stars.count("*") > 1:
                raise BadSettings(f"{pattern.strip()!r} has more than two * or one **")
    parsers.check({variable(name): text})
    return text
