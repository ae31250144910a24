"""Reading kubeconfig files as kubectl does, to find one cluster and one user."""

import base64
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field
from ruamel.yaml import YAML

from cluster.objects import Object

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_FILES = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class Cluster(Struct, rename="kebab"):
    server: str
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[Object] = field(default_factory=list)

    def authorities(self) -> bytes:
        return pem(self.certificate_authority_data, self.certificate_authority)


class Variable(Struct):
    name: str
    value: str = ""


class ExecPlugin(Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] = field(default_factory=list)
    env: list[Variable] = field(default_factory=list)
    install_hint: str = ""
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = "IfAvailable"
    provide_cluster_info: bool = False


class AuthProvider(Struct):
    name: str
    config: dict[str, str] = field(default_factory=dict)


class User(Struct, rename="kebab"):
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    exec: ExecPlugin | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = field(default_factory=list)
    as_user_extra: dict[str, list[str]] = field(default_factory=dict)
    namespace: str = "default"  # from the context


def pem(data: str, file: str) -> bytes:
    """A kubeconfig holds each certificate or key either in base64 or as a file's name."""
    return Path(file).read_bytes() if file and not data else base64.b64decode(data)


def load(
    kubeconfig: str | None, context: str | None, environ: Mapping[str, str]
) -> tuple[Cluster, User]:
    """Search in kubectl's order, so that both programs reach the same cluster."""
    listed = (environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    names = [kubeconfig] if kubeconfig else [f for f in listed if _is_there(f)]
    files = [Path(name).expanduser().absolute() for name in names]
    configs = {file: _read(file) for file in files}
    current = (config.get("current-context") for config in configs.values())
    context = context or next(filter(None, current), None)
    asked_for = context or kubeconfig or environ.get("KUBECONFIG")
    if "KUBERNETES_SERVICE_HOST" in environ and not asked_for:
        return _in_cluster(environ)
    if not files:
        raise FileNotFoundError(f"there is no {' or '.join(listed)}")
    if not context:
        raise ValueError("no current context is set")
    if (chosen := _named(configs, "context", context)) is None:
        raise ValueError(f"context {context!r} not found")
    if (found := _named(configs, "cluster", chosen.get("cluster", ""))) is None:
        raise ValueError(f"cluster {chosen.get('cluster', '')!r} not found")
    cluster, user = msgspec.convert(found, Cluster), {}
    if "://" not in cluster.server:  # kubectl takes that for plain HTTP, and sends no credentials
        cluster.server = f"http://{cluster.server}"
    else:
        user = _named(configs, "user", chosen.get("user", "")) or {}
    return cluster, msgspec.convert(user | {"namespace": chosen.get("namespace", "default")}, User)


def _is_there(name: str) -> bool:
    """The path need not be a regular file: a shell's `<(command)` is a pipe."""
    return bool(name) and Path(name).expanduser().exists()


def _read(file: Path) -> Object:
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)  # kubectl's, in which `yes` is true
    yaml.allow_duplicate_keys = True
    with file.open("rb") as stream:  # given a stream, its errors quote no line, and so no secret
        return dict(yaml.load(stream) or {})


def _named(configs: Mapping[Path, Object], kind: str, name: str) -> Object | None:
    """The first file that has the name wins, and its paths are relative to that file."""
    for file, config in configs.items():
        for entry in config.get(f"{kind}s") or ():
            if entry.get("name") == name:
                found = _without_blanks(entry.get(kind) or {})
                found |= {key: str(file.parent / found[key]) for key in _FILES if key in found}
                if os.sep in found.get("exec", {}).get("command", ""):
                    found["exec"]["command"] = str(file.parent / found["exec"]["command"])
                return found
    return None


def _without_blanks(fields: Mapping[str, Any]) -> Object:
    """Tools write `env: null` and the like for what is not set."""
    return {
        key: _without_blanks(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if value not in (None, "")
    }


def _in_cluster(environ: Mapping[str, str]) -> tuple[Cluster, User]:
    host, port = environ["KUBERNETES_SERVICE_HOST"], environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = Cluster(server, certificate_authority=str(_SERVICE_ACCOUNT / "ca.crt"))
    user = User(token_file=str(_SERVICE_ACCOUNT / "token"))
    with suppress(OSError):
        user.namespace = (_SERVICE_ACCOUNT / "namespace").read_text()
    return cluster, user
