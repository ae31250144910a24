"""The workload's namespace, and the requests and waits that every step is made of."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from backends.clock import Clock
from cluster.api import Api
from cluster.controller.names import core
from cluster.controller.tasks import CONFLICT, GONE, unless
from cluster.objects import Object
from cluster.pods import Pod
from snapshots.errors import TimedOut

log = logging.getLogger(__name__)

T = TypeVar("T")

CLAIMS = "persistentvolumeclaims"
_POLL_S, _REMIND_S = 0.2, 15.0


@dataclass(frozen=True)
class Namespace:
    api: Api
    clock: Clock
    name: str
    timeout_s: float  # for each wait

    def path(self, kind: str, name: str = "") -> str:
        return f"{core(self.name, kind)}/{name}".rstrip("/")

    def find(self, path: str) -> Object | None:
        with unless(GONE):
            return self.api.get(path)
        return None

    def pod(self, name: str) -> Pod | None:
        return Pod(found) if (found := self.find(self.path("pods", name))) else None

    def pods(self) -> list[Pod]:
        return list(map(Pod, self.api.items(self.path("pods"))))

    def delete(self, path: str, found: Object, **options: object) -> None:
        with unless(GONE, CONFLICT):
            self.api.delete(path, {"preconditions": {"uid": found["metadata"]["uid"]}} | options)

    def await_gone(self, path: str, found: Object) -> None:
        def is_gone() -> bool:
            return (
                not (now := self.find(path)) or now["metadata"]["uid"] != found["metadata"]["uid"]
            )

        self.until(is_gone, f"{found['metadata']['name']} to go", lambda: self.warning(found))

    def warning(self, about: Object) -> str:
        """The message of the object's last Warning Event."""
        selector = f"involvedObject.uid={about['metadata']['uid']},type=Warning"
        events = self.api.items(self.path("events"), fieldSelector=selector)
        last = max(events, key=lambda event: event.get("lastTimestamp") or "", default={})
        return str(last.get("message", ""))

    def trouble(self, pod: Pod) -> str:
        return f"{pod.name}: {pod.trouble}. {self.warning(pod.whole)}"

    def until(
        self, condition: Callable[[], T | None], what: str, why_not: Callable[[], str] = str
    ) -> T:
        began = said_at = self.clock.monotonic()
        while not (found := condition()):
            if (now := self.clock.monotonic()) > began + self.timeout_s:
                waited = f"Waited {self.timeout_s:g} s for {what}. {why_not()}".strip()
                raise TimedOut(f"{waited} Run the command again to go on, or with --abort.")
            if now > said_at + _REMIND_S:
                said_at = now
                log.info("%s", f"Waiting for {what}. {why_not()}".strip())
            self.clock.sleep(_POLL_S)
        return found
