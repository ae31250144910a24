"""An object's reference to names, and what all of them together say of one name. No I/O.

A reference is text with wildcards, since a template stands for pods that do not exist yet.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Literal

from backends.errors import BadSettings
from backends.url import StoreUrl, parse_store_url
from snapshots.history.head import Head

# No name has these characters.
UNKNOWN = "\0"  # text that could not be read
UNKNOWN_PART = "\1"  # the same, but known to have no slash
ORDINAL = "\2"  # every index of a StatefulSet or a Job
NO_NAME = "."  # it matches none, and still shows that the cluster knows the store
_WILDCARDS = {UNKNOWN: ".*", UNKNOWN_PART: "[^/]*", ORDINAL: "[0-9]+"}
_MOST_DOUBTS = 10  # for each name, since one missing right can raise thousands
_MOST_WILDCARDS = 3  # each multiplies the time of a match


@dataclass(frozen=True)
class Reference:
    user: str  # such as "StatefulSet shop/db"
    store: str  # as it was written, or UNKNOWN
    name: str
    doubt: str = ""  # why some of it is not known

    @cached_property
    def path(self) -> str | None:
        """Of the store, if that is known."""
        if _has_unknown(self.store):
            return None
        try:
            url = parse_store_url(self.store)
        except BadSettings:  # a slip, which someone will correct
            return None
        return None if url.bucket.endswith("-s3alias") else path_of(url)

    @cached_property
    def _pattern(self) -> str:
        name = self.name.strip().strip("/")
        parts = re.split(f"([{''.join(_WILDCARDS)}])", name)
        if len(parts) > 2 * _MOST_WILDCARDS + 1:
            parts = [parts[0], UNKNOWN]
        return "/" + "".join(_WILDCARDS.get(part) or re.escape(part) for part in parts)

    @cached_property
    def _in_its_store(self) -> re.Pattern[str]:
        return re.compile(re.escape(self.path or "") + self._pattern)

    @cached_property
    def _in_any_store(self) -> re.Pattern[str]:
        return re.compile(f".*{self._pattern}")

    def reaches(self, path: str) -> bool | None:
        """Whether it means the name at that path. None if it may."""
        if self.path is not None and self._in_its_store.fullmatch(path):
            return None if _has_unknown(self.name) else True
        # A container may have mounted a store's folder anywhere.
        is_anywhere = self.path is None or self.path[0] == path[0] == "/"
        return None if is_anywhere and self._in_any_store.fullmatch(path) else False

    @property
    def stem(self) -> str | None:
        """That of every name that it reaches, if they all have the same."""
        stem = _stem(self.name.strip().strip("/"))
        is_whole = sum(map(self.name.count, _WILDCARDS)) <= _MOST_WILDCARDS
        return stem if is_whole and _WILDCARDS.keys().isdisjoint(stem) else None


def _stem(name: str) -> str:
    """Its last part without an ordinal. This spares comparing each name with each reference."""
    return name.rpartition("/")[2].rstrip(f"0123456789{ORDINAL}")


def _has_unknown(text: str) -> bool:
    return UNKNOWN in text or UNKNOWN_PART in text


def path_of(store: StoreUrl) -> str:
    """Without the scheme or the endpoint, since one bucket can be reached in several ways.

    Names are compared by their whole paths: `b/c` in the store `a` is `c` in the store `a/b`.
    """
    return "/".join(filter(None, (store.bucket, store.prefix)))


@dataclass(frozen=True)
class Use:
    users: tuple[str, ...]
    doubts: tuple[str, ...]

    @property
    def verdict(self) -> Literal["used", "unused", "unknown"]:
        return "used" if self.users else "unknown" if self.doubts else "unused"


class Usage:
    """`unchecked` says what could not be looked at. With any, no name is unused."""

    def __init__(self, references: Iterable[Reference], unchecked: Iterable[str]) -> None:
        self._references, everywhere = list(dict.fromkeys(references)), []
        self._by_stem = defaultdict[str | None, list[Reference]](list)
        for each in self._references:
            if each.name == UNKNOWN and each.path is None:
                everywhere.append(each.doubt or f"{each.user} does not say which name it uses")
            else:
                self._by_stem[each.stem].append(each)
        self.unchecked = tuple(dict.fromkeys((*unchecked, *everywhere)))

    def knows(self, store: StoreUrl) -> bool:
        """Whether anything may use the store. If not, it may be another cluster's."""
        ours = f"{path_of(store)}/"
        paths = (f"{each.path}/" if each.path else ours for each in self._references)
        return any(path.startswith(ours) or ours.startswith(path) for path in paths)

    def of(self, store: StoreUrl, name: str, head: Head | None, now: datetime) -> Use:
        """`head` is None if it cannot be read."""
        users, doubts, path = [], [], f"{path_of(store)}/{name}"
        for each in (*self._by_stem[_stem(name)], *self._by_stem[None]):
            if reaches := each.reaches(path):
                users.append(each.user)
            elif reaches is None:
                why = each.doubt or "its store or its name is not known for sure"
                doubts.append(f"{each.user} may use it, since {why}")
        users += _users_in(head, now) if head else ()
        doubts += _doubts_in(head)
        doubts += self.unchecked[:_MOST_DOUBTS]
        return Use(tuple(dict.fromkeys(users)), tuple(dict.fromkeys(doubts))[:_MOST_DOUBTS])


def _users_in(head: Head, now: datetime) -> Iterable[str]:
    for label in sorted(head.pins):
        kind = "a VolumeSnapshot" if label.startswith("snapshot-") else None
        kind = kind or ("a claim's copy" if label.startswith("copy-") else None)
        yield f"the pin {label}" + (f" of {kind}" if kind else "")
    if head.deleted and now < head.deleted.until:
        yield f"a deleted claim, until {head.deleted.until.isoformat(timespec='seconds')}"


def _doubts_in(head: Head | None) -> Iterable[str]:
    if head is None:
        yield "its head cannot be read"
    elif head.mirror:
        yield "it is a mirror's copy, which its source's users may need"
    elif head.rollback:
        yield "a rollback waits for its next start"
