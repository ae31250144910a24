"""Single values as people type them. Each parser raises BadSettings with what it wanted."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from backends.errors import BadSettings
from snapshots.history.head import Keep
from volumes.volume import VOLUME_NAME, Volume

T = TypeVar("T", bound=str)

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_TERM = rf"({_NUMBER})\s*(ms|s|m|h|d|w)\s*"
_LONGEST_S = 365 * 86400
_RATE = rf"({_NUMBER}) ?([kmgt]i?)? ?(bytes?|bits?|b)?(ps| ?/ ?s(?:ec(?:ond)?)?)?"
_SLOWEST, _FASTEST = 10_000, 100 * 10**9


def duration(text: str, least_s: float = 0) -> float:
    if re.fullmatch(_NUMBER, text, re.ASCII):
        seconds = float(text)
    elif re.fullmatch(f"(?:{_TERM})+", text, re.ASCII):
        seconds = sum(float(n) * _UNITS[unit] for n, unit in re.findall(_TERM, text))
    else:
        raise BadSettings(f"{text!r} is not a duration; write it as 30, 30s, 1m30s or 2h")
    if not least_s <= seconds <= _LONGEST_S:
        raise BadSettings(f"{text!r} is out of range; use {least_s:g}s to 365d")
    return seconds


def size(text: str) -> int:
    match = re.fullmatch(rf"0|({_NUMBER}) ?(?:([kmgt])(i?)b?|b)", text.lower(), re.ASCII)
    if not match or len(text) > 16:
        raise BadSettings(f"{text!r} is not a size; write 500MB, 20GiB, or 5x for a multiple")
    unit: int = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return min(int(float(match[1] or 0) * unit), 1 << 62)


def rate(text: str) -> int | None:
    """Bytes a second, or None for no limit."""
    if text.lower() in ("off", "none", "unlimited", "0"):
        return None
    match = re.fullmatch(_RATE, text, re.ASCII | re.IGNORECASE) if len(text) <= 32 else None
    if not match or len(match[1]) > 12:
        raise BadSettings(f"{text[:40]!r} is not a rate; write 10MB, 10MiB/s, 80Mbit or off")
    number, prefix, unit, per = (part or "" for part in match.groups())
    in_bits = unit.lower().startswith("bit") or unit + per == "bps"
    # Kubernetes reads 10M as bits and curl as bytes, and people write both as Mb.
    if not in_bits and (unit in ("", "b") or unit + per == "BPS"):
        raise BadSettings(
            f"{text!r} could be bits or bytes; write MB for bytes a second or Mbit for bits, "
            "as in 10MB or 80Mbit"
        )
    bytes_s = size(f"{number}{prefix}B") // (8 if in_bits else 1)
    if not _SLOWEST <= bytes_s <= _FASTEST:
        raise BadSettings(f"{text!r} is out of range; use 10kB to 100GB a second, or off")
    return bytes_s


def choice(*allowed: T) -> Callable[[str], T]:
    def parse(text: str) -> T:
        for option in allowed:
            if text.lower() == option:
                return option
        raise BadSettings(f"{text!r} is not one of {', '.join(allowed)}")

    return parse


def boolean(text: str) -> bool:
    yes, no = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
    return choice(*yes, *no)(text) in yes


def items(text: str) -> list[str]:
    """Split at commas and line ends. `\\,` is a comma."""
    parts = (part.strip() for part in re.split(r"(?<!\\),|\r?\n", text))
    return [part.replace("\\,", ",") for part in parts if part]


def path(text: str) -> str:
    if not text.isprintable():
        raise BadSettings(f"{text!r} is not printable UTF-8; pick another path")
    return "/" + os.path.abspath(os.path.expanduser(text)).lstrip("/")


def volumes(text: str) -> tuple[Volume, ...]:
    parts = items(text)
    found: dict[str, Volume] = {}
    for part in parts:
        name, equals, folder = (piece.strip() for piece in part.partition("="))
        if not equals or "/" in name:
            # A lone volume keeps its name wherever it is mounted.
            name, folder = "data" if len(parts) == 1 else os.path.basename(path(part)), part
        if not re.fullmatch(VOLUME_NAME, name) or not folder:
            raise BadSettings(f"{part!r} is not NAME=PATH with a name of letters, digits and . _ -")
        if name in found:
            raise BadSettings(f"two volumes are named {name!r}; write each as NAME=PATH")
        found[name] = Volume(name, path(folder))
    if not found:
        raise BadSettings("it names no folder; write /data, or db=/var/lib/db,files=/srv/files")
    return tuple(found.values())


def address(text: str) -> tuple[str, int] | None:
    if text.lower() == "off":
        return None
    match = re.fullmatch(r"(?:\[([^\]]+)\]:|([^:/\s]*):)?(\d{1,5})", text, re.ASCII)
    if not match or int(match[3]) > 65535:
        raise BadSettings(f"{text!r} is not an address; write 127.0.0.1:9477, :9477 or off")
    return match[1] or ("127.0.0.1" if match[2] is None else match[2]), int(match[3])


def keep(text: str, base: Keep) -> Keep:
    """Parse a retention policy. Rules that the text does not name stay as in `base`."""
    changes: dict[str, Any] = {}
    for item in items(text):
        name, _, value = (piece.strip() for piece in item.lower().partition("="))
        if name in ("recent", "rescued", "damaged"):
            changes[f"{name}_s"] = duration(value)
        elif name in ("recent-size", "recent_size"):
            multiple = (
                re.fullmatch(rf"({_NUMBER}) ?[x\u00d7]", value, re.ASCII)
                if len(value) < 16
                else None
            )
            changes["recent_multiple"] = float(multiple[1]) if multiple else 0
            changes["recent_bytes"] = 0 if multiple else size(value)
        elif name in ("hourly", "daily", "weekly", "monthly") and re.fullmatch("[0-9]{1,6}", value):
            changes[name] = int(value)
        else:
            raise BadSettings(
                f"{item!r} is not part of a policy; recent, rescued and damaged take a duration, "
                "recent-size a size, and hourly, daily, weekly and monthly a count, as in "
                "recent=6h,daily=30"
            )
    return replace(base, **changes)


def parts(text: str) -> int:
    """Into how many parts a share divides the whole, or 0 for none. restic allows up to 256."""
    match = re.fullmatch(rf"({_NUMBER})\s*%|0|(all)|none", text.strip().lower(), re.ASCII)
    percent = 101.0 if not match else 100.0 if match[2] else float(match[1] or 0)
    if percent > 100:
        raise BadSettings(f"{text!r} is not a share; write 0% to 100%")
    return min(256, int(100 / percent)) if percent else 0
