"""The Kubernetes API, as plain data in and out."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx2
import lightkube
from lightkube.config import models
from lightkube.config.kubeconfig import KubeConfig

from backends.clock import Clock
from backends.errors import BadSettings
from cluster.credentials import KubeCredentials
from cluster.errors import ApiError, ClusterDenied, ClusterUnavailable
from cluster.kubeconfig import load
from cluster.objects import Object
from cluster.transport import Transport

_TIMEOUT_S = 15
_PAGE = 500
_WATCH_S = 40
_STDIN, STDOUT, _STDERR, _RESULT = range(4)  # the channels of an exec
_RIGHTS = "manifests/rbac.yaml has what is needed."


@dataclass(frozen=True)
class ExecOutput:
    exit_code: int
    stdout: str
    stderr: str


class Exec:
    """A command that runs in a container. Any thread may `send`, and one may `receive`."""

    def __init__(self, socket: Any, failures: Callable[[], AbstractContextManager[None]]) -> None:
        self._socket = socket
        self._failures = failures
        self._lock = threading.Lock()
        self.exit_code: int | None = None

    def send(self, data: bytes) -> None:
        with self._lock, self._failures():
            self._socket.send_bytes(bytes([_STDIN]) + data)

    def receive(self, timeout_s: float) -> tuple[int, bytes] | None:
        """A channel and what was written to it, or None once the command has ended."""
        with self._failures():
            while self.exit_code is None:
                message = self._socket.receive_bytes(timeout_s)
                if message[1:] and message[0] != _RESULT:
                    return message[0], message[1:]
                if message[1:]:
                    self.exit_code = _exit_code(json.loads(message[1:]))
        return None


def _exit_code(status: Object) -> int:
    if status["status"] == "Success":
        return 0
    for cause in status.get("details", {}).get("causes", []):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    raise ApiError(status.get("code", 500), status["message"])


def connect(
    kubeconfig: str | None,
    context: str | None,
    environ: Mapping[str, str],
    rights: str = _RIGHTS,
    *,
    login_s: float | None = None,
) -> "Api":
    """Open the API. `rights` is the advice to give when a request is denied.

    With `login_s`, a credential plugin gets only that long, and no terminal.
    """
    try:
        cluster, user = load(kubeconfig, context, environ)
        credentials = KubeCredentials(cluster, user, environ, Clock(), login_s)
        return Api(cluster.server, Transport(cluster, user, credentials), rights, user.namespace)
    except Exception as error:  # a bad file raises almost anything
        raise BadSettings(
            f"Cannot use the Kubernetes configuration ({type(error).__name__}: {error}). "
            "Check --kubeconfig, KUBECONFIG and --context."
        ) from None


class Api:
    def __init__(
        self, server: str, transport: Transport, rights: str, namespace: str = "default"
    ) -> None:
        self.namespace = namespace  # the context's
        self._rights = rights
        self.server = server
        timeout = httpx2.Timeout(_TIMEOUT_S)
        self._http = httpx2.Client(base_url=server, timeout=timeout, transport=transport)
        # lightkube speaks the protocol of exec. It reads too little of a kubeconfig to log in.
        bare = KubeConfig.from_one(cluster=models.Cluster(server), user=models.User())
        self._typed = lightkube.Client(bare, timeout=timeout, transport=transport)

    def get(self, path: str, **params: str | int) -> Object:
        return self._request("GET", path, params=params)

    def items(self, path: str, **params: str) -> Iterator[Object]:
        for page in self.pages(path, _PAGE, **params):
            yield from page["items"]

    def pages(self, path: str, size: int, **params: str) -> Iterator[Object]:
        more = ""
        while True:
            yield (page := self.get(path, **params, limit=size, **{"continue": more}))
            if not (more := page["metadata"].get("continue")):
                return

    def watch(self, path: str, version: str, **params: str) -> Iterator[tuple[str, Object]]:
        """Yield changes. The server soon ends each watch, which reveals a silently dead link."""
        params |= {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version}
        params["timeoutSeconds"] = str(_WATCH_S)
        timeout, rest = httpx2.Timeout(_TIMEOUT_S, read=_WATCH_S + 5), b""
        with (
            self._failures(),
            self._http.stream("GET", path, params=params, timeout=timeout) as response,
        ):
            if response.is_error:
                response.read()
            for data in response.raise_for_status().iter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                for change in map(json.loads, lines):
                    if change["type"] == "ERROR":
                        raise ApiError(change["object"]["code"], change["object"]["message"])
                    yield change["type"], change["object"]

    def post(self, path: str, body: Object) -> Object:
        return self._request("POST", path, json=body)

    def patch(self, path: str, changes: Object) -> Object:
        headers = {"Content-Type": "application/merge-patch+json"}
        return self._request("PATCH", path, content=json.dumps(changes), headers=headers)

    def delete(self, path: str, options: Object) -> Object:
        return self._request("DELETE", path, json=options)

    def evict(self, namespace: str, pod: str, uid: str, *, dry_run: bool = False) -> None:
        """Evict by UID, because a StatefulSet's next pod has the same name."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": namespace, "name": pod},
            "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": ["All"] if dry_run else []},
        }
        self.post(f"/api/v1/namespaces/{namespace}/pods/{pod}/eviction", eviction)

    def execute(
        self, namespace: str, pod: str, container: str, command: Sequence[str], timeout_s: float
    ) -> ExecOutput:
        with self._failures():
            done = self._typed.exec(
                pod,
                namespace=namespace,
                container=container,
                command=list(command),
                stdout=True,
                stderr=True,
                timeout=timeout_s,
            )
        return ExecOutput(done.exit_code, str(done.stdout), str(done.stderr))

    @contextmanager
    def stream(
        self, namespace: str, pod: str, container: str, command: Sequence[str]
    ) -> Iterator[Exec]:
        """Unlike `execute`, this keeps the command's input open, and holds none of its output."""
        params = {"container": container, "command": list(command)}
        opening = self._http.websocket(
            f"/api/v1/namespaces/{namespace}/pods/{pod}/exec",
            params=params | dict.fromkeys(("stdin", "stdout", "stderr"), "true"),
            subprotocols=["v4.channel.k8s.io"],
            max_message_size_bytes=1 << 20,
            queue_size=64,
            keepalive_ping_interval_seconds=None,  # a pong would wait behind unread output
        )
        with self._failures():
            socket = (stack := ExitStack()).enter_context(opening)
        try:
            yield Exec(socket, self._failures)
        finally:
            with suppress(Exception):  # whatever broke the link has been raised already
                stack.close()

    def _request(self, method: str, path: str, **options: Any) -> Object:
        with self._failures():
            found = self._http.request(method, path, **options).raise_for_status().json()
            if not isinstance(found, dict):
                raise ValueError("the answer is not an object")
            return found

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except ClusterUnavailable:
            raise
        except Exception as caught:  # HTTP, websockets and TLS share no base class
            error = caught
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            response = getattr(error, "response", None)
            if response is None:
                raise ClusterUnavailable(
                    f"No answer through {self.server} ({str(error) or type(error).__name__}). "
                    "Check the network, the node and your credentials."
                ) from None
            message = _message(response)
            if response.status_code in (401, 403):
                advice = f"Kubernetes denied it: {message}. {self._rights}"
                raise ClusterDenied(advice.strip()) from None
            raise ApiError(response.status_code, message) from None


def _message(response: httpx2.Response) -> str:
    try:
        status = response.json()
        causes = [cause["message"] for cause in status.get("details", {}).get("causes", [])]
        return " ".join([status["message"], *causes]).rstrip(".")
    except (ValueError, LookupError, TypeError, AttributeError, httpx2.StreamError):
        return f"{response.status_code} {response.reason_phrase} for {response.url.path}"
