"""CSI's identity service, and the kubelet's registration service."""

import logging
from pathlib import Path
from typing import Any

from cluster.claims.names import DRIVER
from csi.services.server import Reply, Waits
from volumes.host.version import version

log = logging.getLogger(__name__)

_CONTROLLER_SERVICE, _ONLINE = 1, 1


class Identity:
    def get_plugin_info(self, request: Any, waits: Waits) -> Reply:
        return {"name": DRIVER, "vendor_version": version()}

    def get_plugin_capabilities(self, request: Any, waits: Waits) -> Reply:
        service, growth = {"type": _CONTROLLER_SERVICE}, {"type": _ONLINE}
        return {"capabilities": [{"service": service}, {"volume_expansion": growth}]}

    def probe(self, request: Any, waits: Waits) -> Reply:
        return {"ready": {"value": True}}


class Registration:
    """`endpoint` must be the socket's path on the node too."""

    def __init__(self, endpoint: Path) -> None:
        self._endpoint = endpoint
        self.problem: str | None = "The kubelet has not registered the plugin yet."

    def get_info(self, request: Any, waits: Waits) -> Reply:
        plugin = {"type": "CSIPlugin", "name": DRIVER, "endpoint": str(self._endpoint)}
        return plugin | {"supported_versions": ["1.0.0"]}

    def notify_registration_status(self, request: Any, waits: Waits) -> None:
        refusal = f"The kubelet did not register the plugin: {request.error}"
        self.problem = None if request.plugin_registered else refusal
        log.log(
            logging.ERROR if self.problem else logging.INFO, "%s", self.problem or "Registered."
        )
