"""The states that a mirror's copy keeps: each is a head that its source had, and its objects."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime

import msgspec
from msgspec import Struct

from backends.errors import BadSettings
from snapshots.errors import NoSuchSnapshot
from snapshots.history.head import Head, VersionedHead
from snapshots.history.remote import Remote
from snapshots.repository import blobs
from snapshots.repository.layout import ID, KEPT_STATES_ID, Layout, new_id

USUAL_KEEP_S = 30 * 86400
_TIME = "%Y%m%dT%H%M%S.%fZ"
_NAME = re.compile(rf"states/(\d{{8}}T\d{{6}}\.\d{{6}}Z)-({ID}|destroyed)-{ID}(-checked)?")


class Content(Struct, frozen=True):
    head: Head | None  # None once the source was destroyed
    keys: list[str]  # below the name


@dataclass(frozen=True)
class KeptState:
    key: str
    time: datetime  # when the mirror read it
    commit: str | None  # its newest
    stored: datetime | None  # by the store's clock
    is_checked: bool  # found whole with the password, which opens one of its own key files

    def read(self, remote: Remote) -> Content:
        try:
            plain = blobs.decompress(remote.fetch(self.key), 1 << 30)
            return msgspec.json.decode(plain, type=Content)
        except ValueError as error:
            raise remote.damaged(self.key, f"is damaged ({error})") from None


def folder(layout: Layout) -> str:
    return layout.history(KEPT_STATES_ID)


def listed(remote: Remote) -> list[KeptState]:
    """Oldest first."""
    found, top = [], folder(remote.layout)
    for entry in remote.patient.list(top):
        if match := _NAME.fullmatch(entry.key.removeprefix(top)):
            time = datetime.strptime(match[1], _TIME).replace(tzinfo=UTC)
            commit = None if match[2] == "destroyed" else match[2]
            found.append(KeptState(entry.key, time, commit, entry.modified, bool(match[3])))
    return sorted(found, key=lambda state: state.key)


def add(remote: Remote, time: datetime, content: Content, *, is_checked: bool) -> None:
    commit = content.head.commit_id if content.head else "destroyed"
    key = f"{folder(remote.layout)}states/{time.astimezone(UTC):{_TIME}}-{commit}-{new_id()}"
    remote.put(key + "-checked" * is_checked, blobs.compress(msgspec.json.encode(content)))


def keys_of(remote: Remote, states: Iterable[KeptState]) -> set[str]:
    """Their objects, by their keys in the store."""
    return {f"{remote.layout.name}/{key}" for state in states for key in state.read(remote).keys}


@dataclass(frozen=True)
class PastRemote(Remote):
    """A copy as it was at one state. It can only be read."""

    content: Content = field(kw_only=True, repr=False)
    time: datetime = field(kw_only=True)

    @classmethod
    def of(cls, remote: Remote, state: KeptState) -> "PastRemote":
        same = {each.name: getattr(remote, each.name) for each in fields(Remote)}
        return cls(**same, content=state.read(remote), time=state.time)

    def peek_head(self) -> VersionedHead | None:
        return VersionedHead(self.content.head, "past", None) if self.content.head else None

    def swap_head(self, *_: object, **__: object) -> VersionedHead | None:
        raise BadSettings("A state that a mirror keeps cannot be changed.")


def as_of(remote: Remote, time: datetime) -> PastRemote:
    """The last state by then in which the name had a history."""
    states = [state for state in listed(remote) if state.commit]
    if not (earlier := [state for state in states if state.time <= time]):
        oldest = f"Its oldest is from {states[0].time.isoformat()}" if states else "It has none"
        raise NoSuchSnapshot(
            f"{remote.url(remote.layout.name)} keeps no mirrored state from {time.isoformat()} or "
            f"before. {oldest}."
        )
    return PastRemote.of(remote, earlier[-1])
