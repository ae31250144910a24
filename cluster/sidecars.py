"""Finding sidecars and asking them things, always through the API server and so under its RBAC."""

import json
from collections.abc import Iterator
from contextlib import suppress

from backends.errors import RidealongError
from cluster.api import Api
from cluster.errors import Unsaved
from cluster.objects import SIDECAR, Object
from cluster.pods import Pod

_START_S = 30.0  # for the command to start in a busy container


class Sidecars:
    def __init__(self, api: Api) -> None:
        self._api = api

    def pods(self, namespace: str | None = None, **selectors: str) -> Iterator[Pod]:
        path = f"/api/v1/namespaces/{namespace}/pods" if namespace else "/api/v1/pods"
        return map(Pod, self._api.items(path, **selectors))

    def flush(self, pod: Pod, timeout_s: float) -> Object:
        """Flush for a drain, and return the commit. It needs exec, as the port is read-only."""
        flags = ["--json", f"--timeout={timeout_s:.0f}s"]
        with suppress(RidealongError):  # an earlier release has no limit, and not this flag
            flags += ["--unlimited"] if self.status(pod).get("upload_limit_bytes_s") else []
        answer = self._run(pod, timeout_s, "flush", *flags)
        return answer.get("commit") or {}

    def status(self, pod: Pod) -> Object:
        if pod.port and pod.sidecar_runs:
            # Quicker than exec and a lesser right, but a mesh or a network policy may block it.
            with suppress(RidealongError):
                found = self._api.get(f"{pod.path}:{pod.port}/proxy/status")
                if "state" in found:
                    return found
        return self._run(pod, 0, "status", "--json")

    def _run(self, pod: Pod, timeout_s: float, *arguments: str) -> Object:
        if not pod.sidecar_runs:
            raise Unsaved(f"The sidecar is not running: {pod.trouble}.")
        command = ("ridealong", *arguments)
        done = self._api.execute(pod.namespace, pod.name, SIDECAR, command, timeout_s + _START_S)
        last_line = (done.stderr.strip().splitlines() or [f"exit code {done.exit_code}"])[-1]
        with suppress(ValueError, LookupError, TypeError):
            if done.exit_code == 0:
                return dict(json.loads(done.stdout))
            last_line = json.loads(last_line)["message"]
        raise Unsaved(last_line)
