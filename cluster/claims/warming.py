"""Having a pod's claims copied to another node before `evacuate` evicts it."""

import logging
from contextlib import suppress

from backends.clock import Clock
from backends.errors import RidealongError
from cluster.api import Api
from cluster.claims import names
from cluster.claims.objects import VOLUMES, ClaimedVolume, read_volume
from cluster.claims.plugins import Plugins
from cluster.errors import NotDrained

log = logging.getLogger(__name__)

_POLL_S = 0.5
_CONTROLLER_S = 25.0  # it learns that a node has no room at its next poll


class Warming:
    """The controller picks the nodes. Whatever fails only makes the move slower."""

    def __init__(self, api: Api, clock: Clock, plugins: Plugins, node: str) -> None:
        self._api = api
        self._clock = clock
        self._plugins = plugins
        self._node = node

    def __enter__(self) -> "Warming":
        self._ask("true")
        return self

    def __exit__(self, *_: object) -> None:
        self._ask(None)

    def _ask(self, value: str | None) -> None:
        with suppress(RidealongError):
            changes = {"metadata": {"annotations": {names.WARM: value}}}
            self._api.patch(f"/api/v1/nodes/{self._node}", changes)

    def wait(self, label: str, volumes: list[ClaimedVolume], deadline: float) -> str | None:
        """Return a node that has all that was saved before this call, if one has it in time."""
        began = sound_at = self._clock.monotonic()
        said: str | None = None
        while True:
            try:
                node = self._node_of(volumes)
                if self._has_caught_up(node, volumes, began):
                    return node
                if node != said:
                    log.info("Warming a copy of %s on %s.", label, said := node)
                trouble, sound_at = (
                    f"The copy on {node} has not caught up.",
                    self._clock.monotonic(),
                )
            except RidealongError as error:
                trouble = str(error)
                if isinstance(error, _NoPlace):
                    deadline = 0
            if self._clock.monotonic() > min(deadline, sound_at + _CONTROLLER_S):
                log.warning("%s goes without a warm copy. %s", label, trouble)
                return None
            self._clock.sleep(_POLL_S)

    def _node_of(self, volumes: list[ClaimedVolume]) -> str:
        """All the claims of a pod have the same."""
        found = self._api.items(VOLUMES, fieldSelector=f"metadata.name={volumes[0].name}")
        for record in (volume.standbys for volume in filter(None, map(read_volume, found))):
            if record.owner == self._node and record.nodes:
                return record.nodes[0]
            if record.owner == self._node and record.problem:
                raise _NoPlace(record.problem)
        raise RidealongError("No node was picked. Check that the controller runs.")

    def _has_caught_up(self, node: str, volumes: list[ClaimedVolume], since: float) -> bool:
        asked_at, reports = self._clock.monotonic(), self._plugins.standbys(node)
        found = [reports.get(volume.id) for volume in volumes]
        for each in found:
            if each is None or each.error:
                raise RidealongError(each.error if each else f"{node} has not begun the copy.")
        return all(r and r.ready and (r.lag_s or 0) <= asked_at - since for r in found)


class _NoPlace(NotDrained):
    pass
