"""What the plugin does with the Kubernetes API, if it has one."""

import logging
import threading
from collections.abc import Collection
from functools import partial

from backends.clock import Clock
from backends.errors import RidealongError
from cluster.api import Api
from cluster.claims import names
from cluster.claims.objects import VOLUMES, read_volume
from cluster.claims.secrets import Secrets
from cluster.claims.standbys import label
from cluster.controller import watched
from cluster.controller.informer import Informer
from cluster.controller.tasks import Event
from cluster.objects import Object, mapping
from csi.node.record import PodRef
from csi.node.standby import Assignment
from csi.services.requests import could_be_ours

log = logging.getLogger(__name__)

_SECRETS_EVERY_S = 60.0


def flush_request(node: Object, taints: Collection[str]) -> str:
    """The signs that the node is about to go, and what `evacuate` asked for. Empty if neither."""
    signs = ",".join(watched.read_node(node, taints).drain_signs)
    asked = mapping(node, "metadata", "annotations").get(names.FLUSH, "")[:64]
    return f"{signs} {asked}" if signs else ""


class Kubernetes:
    def __init__(self, api: Api, node_name: str, taints: Collection[str], secrets: Secrets) -> None:
        self._api = api
        self._secrets = secrets
        self._clock = Clock()
        read = partial(flush_request, taints=taints)
        self._node = Informer(api, self._clock, "/api/v1/nodes", read, node_name)
        self._standbys = Informer(api, self._clock, VOLUMES, read_volume, label=label(node_name))

    def start(self) -> None:
        for work in (self._node.run, self._standbys.run, self._refresh_secrets):
            threading.Thread(target=work, name="kubernetes", daemon=True).start()

    def _refresh_secrets(self) -> None:
        while True:
            self._clock.sleep(_SECRETS_EVERY_S)
            self._secrets.refresh()

    @property
    def flush_request(self) -> str | None:
        return self._node.only() or None

    @property
    def standbys(self) -> dict[str, Assignment]:
        volumes = (v for v in self._standbys.all() if could_be_ours(v.id) and not v.is_released)
        return {volume.id: Assignment(volume.context, volume.capacity) for volume in volumes}

    def warn(self, pod: PodRef, reason: str, message: str) -> None:
        """The kubelet makes no Event when an unpublish fails. Events expire, so repeat hourly."""
        about = {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace}
        about |= {"name": pod.name, "uid": pod.uid}
        now = self._clock.now()
        event = Event(about, reason, message, f"{now:%F %H}", now, source=names.PLUGIN)
        try:
            event.run(self._api)
        except RidealongError as error:
            log.warning("No Event was made for %s. %s", pod.name, error)
