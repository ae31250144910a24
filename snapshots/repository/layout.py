"""Where a name's objects live, and why no name can reach another's."""

import re
import secrets
from dataclasses import dataclass

from backends.errors import BadSettings

ID = "[0-9a-f]{16}"
# A mirror's states lie as a history would, so that any release's `destroy` and `names` count them.
KEPT_STATES_ID = "0" * 16
# Everything directly under a name matches this, and no part of a name may.
_RESERVED = re.compile(rf"head\.json|(history|rescued|probe)-{ID}", re.IGNORECASE)
_PART = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+=:-]{0,254}")
_MAX_NAME = 600


def new_id() -> str:
    return secrets.token_hex(8)


def refuse_reserved(path: str) -> None:
    for part in path.split("/"):
        if _RESERVED.fullmatch(part):
            raise BadSettings(f"{part!r} is reserved for ridealong's own objects; pick another")


def check_name(name: str) -> str:
    if len(name) > _MAX_NAME or not all(_PART.fullmatch(part) for part in name.split("/")):
        raise BadSettings(
            f"{name!r} is not a name; use up to {_MAX_NAME} letters, digits and . _ - in parts "
            "joined by single slashes, such as team/gitea-0"
        )
    refuse_reserved(name)
    return name


@dataclass(frozen=True)
class Layout:
    name: str

    @property
    def head(self) -> str:
        return f"{self.name}/head.json"

    @property
    def copy_begun(self) -> str:
        """A mirror writes this before anything else."""
        return f"{self.history(KEPT_STATES_ID)}begun"

    def history(self, history: str) -> str:
        return f"{self.name}/history-{history}/"

    def repository(self, history: str) -> str:
        return f"{self.name}/history-{history}/restic/"

    def segment(self, history: str, segment: str) -> str:
        return f"{self.name}/history-{history}/catalog/{segment}"

    def journal(self, history: str, commit: str) -> str:
        return f"{self.name}/history-{history}/journal/{commit}"

    def listing(self, history: str, listing: str) -> str:
        return f"{self.name}/history-{history}/archive/{listing}"

    def rescued(self, rescue: str) -> str:
        return f"{self.name}/rescued-{rescue}/"

    def scratch(self) -> str:
        return f"{self.name}/probe-{new_id()}"

    def is_scratch(self, key: str) -> bool:
        return bool(re.fullmatch(re.escape(self.prefix("probe")) + ID, key))

    def prefix(self, kind: str) -> str:
        """The prefix of all folders of a kind. It may match other names, so use `folder_id`."""
        return f"{self.name}/{kind}-"

    def folder_id(self, kind: str, key: str) -> str | None:
        match = re.match(rf"{re.escape(self.prefix(kind))}({ID})/", key)
        return match[1] if match else None
