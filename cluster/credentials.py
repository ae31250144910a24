"""A kubeconfig user's credentials, from its own fields, its files or its exec plugin."""

import base64
import json
import os
import shutil
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from backends.clock import Clock
from cluster.errors import ClusterUnavailable
from cluster.kubeconfig import Cluster, ExecPlugin, User, pem
from cluster.objects import Object

_REREAD = timedelta(minutes=1)  # as kubectl does, since the kubelet rotates a pod's token
_EXEC_EXTENSION = "client.authentication.k8s.io/exec"


@dataclass(frozen=True, repr=False)
class KubeCredential:
    authorization: str  # the header's value
    certificate: bytes  # followed by its key
    expires: datetime | None


class KubeCredentials:
    """Threads may share an instance, and a plugin then runs once for all of them."""

    def __init__(
        self,
        cluster: Cluster,
        user: User,
        environ: Mapping[str, str],
        clock: Clock,
        login_s: float | None = None,
    ) -> None:
        self._login_s = login_s
        self._cluster = cluster
        self._user = user
        self._environ = environ
        self._clock = clock
        self._lock = threading.Lock()
        own = self._read()
        # As in kubectl, a plugin is only for a user who has no other credential.
        self._plugin = None if own.authorization or own.certificate else user.exec
        self._held = None if self._plugin else own
        self.first_certificate = own.certificate  # known without running a plugin

    def get(self, rejected: KubeCredential | None = None) -> KubeCredential:
        with self._lock:
            held = self._held
            if not held or held is rejected or (held.expires and held.expires <= self._clock.now()):
                held = self._held = self._ask(self._plugin) if self._plugin else self._read()
            return held

    def _read(self) -> KubeCredential:
        user = self._user
        certificate = pem(user.client_certificate_data, user.client_certificate)
        if certificate:
            certificate += b"\n" + pem(user.client_key_data, user.client_key)
        return KubeCredential(_authorization(user), certificate, self._clock.now() + _REREAD)

    def _ask(self, plugin: ExecPlugin) -> KubeCredential:
        try:
            status = msgspec.json.decode(self._run(plugin), type=_ExecCredential).status
        except msgspec.DecodeError as error:
            raise _failure(plugin, f"did not print an ExecCredential ({error})") from None
        pair = [part for part in (status.client_certificate_data, status.client_key_data) if part]
        if len(pair) == 1 or not (pair or status.token):
            raise _failure(plugin, "gave neither a token nor a certificate with its key")
        authorization = _bearer(status.token) if status.token else ""
        return KubeCredential(authorization, "\n".join(pair).encode(), status.expiration_timestamp)

    def _run(self, plugin: ExecPlugin) -> bytes:
        interactive = plugin.interactive_mode != "Never" and os.isatty(0) and not self._login_s
        if plugin.interactive_mode == "Always" and not interactive:
            raise _failure(plugin, "needs a terminal on standard input")
        if not (program := shutil.which(plugin.command, path=self._environ.get("PATH"))):
            raise _failure(plugin, "was not found", " ".join(plugin.install_hint.split()))
        spec: Object = {"interactive": interactive}
        if plugin.provide_cluster_info:
            spec["cluster"] = _cluster_info(self._cluster)
        request = {"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec}
        env = {**self._environ, **{variable.name: variable.value for variable in plugin.env}}
        # Its standard error is ours, since that is where it asks a person to log in.
        try:
            done = subprocess.run(
                [program, *plugin.args],
                env=env | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
                stdin=None if interactive else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                # Whatever it leaves running must not hold a script's pipe open.
                stderr=subprocess.DEVNULL if self._login_s else None,
                timeout=self._login_s,
            )
        except subprocess.TimeoutExpired:
            raise _failure(plugin, f"took over {self._login_s:g} s") from None
        if done.returncode:
            raise _failure(plugin, f"exited with {done.returncode}")
        return done.stdout


class _ExecStatus(Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, Meta(tz=True)] | None = None


class _ExecCredential(Struct):
    status: _ExecStatus


def _failure(plugin: ExecPlugin, what: str, advice: str = "") -> ClusterUnavailable:
    advice = advice or "Check that kubectl can log in."
    return ClusterUnavailable(f"The kubeconfig's exec plugin {plugin.command} {what}. {advice}")


def _cluster_info(cluster: Cluster) -> Object:
    extensions = {each.get("name"): each.get("extension") for each in cluster.extensions}
    optional = {
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(cluster.authorities()).decode(),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
    }
    always = {"server": cluster.server, "config": extensions.get(_EXEC_EXTENSION)}
    return always | {name: value for name, value in optional.items() if value}


def _authorization(user: User) -> str:
    if user.token_file and (not user.token or Path(user.token_file).exists()):
        return _bearer(Path(user.token_file).read_text())
    if user.token:
        return _bearer(user.token)
    if user.username:
        return f"Basic {base64.b64encode(f'{user.username}:{user.password}'.encode()).decode()}"
    if (provider := user.auth_provider) and not user.exec:
        if provider.name != "oidc" or "id-token" not in provider.config:
            raise ValueError(f"auth-provider {provider.name} has no id-token; use an exec plugin")
        return _bearer(provider.config["id-token"])
    return ""


def _bearer(token: str) -> str:
    """Check the token here, because the HTTP library's own error would quote it."""
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ValueError("the token is not one line of plain text")
    return f"Bearer {token}"
