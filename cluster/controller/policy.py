"""A SnapshotPolicy, and which of several applies to a pod. No I/O."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec import Struct

from cluster.controller import names, times
from cluster.errors import BadManifest
from cluster.inject import request
from cluster.inject.request import Defaults
from cluster.objects import PREFIX, Object
from cluster.selectors import Selector

_ORIGIN = ("secret", "store", "name")


class Move(Struct, frozen=True):
    """One rescheduling, which is recorded in the policy's status before the pod is touched."""

    pod: str
    uid: str
    role: str  # the same for its replacement
    node: str
    condition: str
    at: str
    done: bool


@dataclass(frozen=True)
class Reaction:
    condition: str
    action: Literal["Notify", "Reschedule"]
    after_s: int


@dataclass(frozen=True)
class Policy:
    namespace: str
    name: str
    uid: str
    version: str
    generation: int
    rank: tuple[int, str, str]  # the least wins
    selector: Selector
    settings: Mapping[str, str]  # as the flags of `inject`
    reactions: tuple[Reaction, ...]
    most_age_s: int
    problem: str | None
    status: Object
    moves: tuple[Move, ...]

    @property
    def path(self) -> str:
        return f"{names.policies_in(self.namespace)}/{self.name}"

    @property
    def reference(self) -> Object:
        kind = {"apiVersion": names.POLICIES.removeprefix("/apis/"), "kind": "SnapshotPolicy"}
        return kind | {"namespace": self.namespace, "name": self.name, "uid": self.uid}

    def origin(self, own: Container[str] = ()) -> dict[str, str]:
        """Return the policy's settings that locate a pod's history, except those the pod sets."""
        return {name: self.settings.get(name, "") for name in _ORIGIN if name not in own}

    def leads_to(self, origin: Mapping[str, str]) -> bool:
        return origin.items() <= self.origin().items()


def read(found: Object, defaults: Defaults) -> Policy:
    """Read a policy, to which the API server has applied the CRD's schema and defaults."""
    metadata, spec, status = found["metadata"], found["spec"], found.get("status", {})
    selector, settings = Selector.parse(spec["selector"]), settings_of(spec)
    return Policy(
        metadata["namespace"],
        metadata["name"],
        metadata["uid"],
        metadata["resourceVersion"],
        metadata["generation"],
        (-spec["priority"], metadata["creationTimestamp"], metadata["name"]),
        selector,
        settings,
        tuple(
            Reaction(each["condition"], each["action"], times.seconds(each["after"]))
            for each in spec.get("reactions", ())
        ),
        times.seconds(spec["maxSnapshotAge"]),
        _problem(selector, settings, defaults),
        status,
        msgspec.convert(status.get("rescheduled", ()), tuple[Move, ...]),
    )


def settings_of(spec: Object) -> dict[str, str]:
    own = {
        "volumes": ",".join(spec["volumes"]),
        "secret": spec["secret"],
        "window": spec.get("window"),
        "upload-limit": spec.get("uploadLimit"),
        "keep": ",".join(f"{key}={value}" for key, value in spec.get("retention", {}).items()),
    }
    both = [*spec.get("settings", {}).items(), *own.items()]
    return {name: value.strip() for name, value in both if value and value.strip()}


def _problem(selector: Selector, settings: Mapping[str, str], defaults: Defaults) -> str | None:
    if problem := selector.problem():
        return f"In its selector, {problem}."
    if "$(POD_NAME)" not in settings.get("name", "$(POD_NAME)"):
        return "The pods that it selects would share its `name`. Put $(POD_NAME) in that."
    try:
        request.check(request.ours({PREFIX + k: v for k, v in settings.items()}), defaults)
    except BadManifest as error:
        return str(error)
    except Exception as error:  # one namespace's policy must not stop the controller
        return f"Its settings cannot be read ({error!r})."
    return None


def matching(policies: Iterable[Policy], labels: Mapping[str, str]) -> list[Policy]:
    """Sort one namespace's matching policies by priority, then age. Only the first applies."""
    return sorted((p for p in policies if p.selector.matches(labels)), key=lambda p: p.rank)
