"""From a volume's context to its settings and its place in a store."""

import dataclasses
from collections.abc import Mapping
from functools import lru_cache

from cluster.claims import parameters
from cluster.claims.parameters import Context, Parsers
from cluster.claims.secrets import Secrets
from snapshots.history.remote import Remote
from snapshots.repository.layout import Layout, check_name
from volumes.host.budget import Budget

_PATIENCE_S = 5.0
# The rest of the environment is the driver's own, such as its proxy or its workload identity.
_NOT_INHERITED = (
    *("RIDEALONG_", "RESTIC_", "KUBERNETES_", "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID"),
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "STORAGE_EMULATOR_HOST"),
    *("AWS_REGION", "AWS_DEFAULT_REGION", "AZURE_STORAGE_", "AZURE_ACCOUNT_"),
    *("AZURE_ENDPOINT_SUFFIX", "AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_"),
)


def environment(own: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """For a process that works on one volume."""
    return {k: v for k, v in own.items() if not k.startswith(_NOT_INHERITED)} | dict(variables)


class Stores:
    """Volumes with the same Secret share one client, since each takes over 10 MiB."""

    def __init__(self, secrets: Secrets, parsers: Parsers) -> None:
        self.secrets = secrets
        self.parsers = parsers
        self._budget = Budget(spool_bytes=256 << 20)
        self._shared = lru_cache(32)(self._open)

    def open(self, context: Context) -> tuple[Remote, Mapping[str, str]]:
        """Returns the volume's name in its store, and the variables that a sidecar would have."""
        name, given = check_name(context["name"]), self.secrets.variables(context.get("secret"))
        shared, budget = self._shared(frozenset(given.items())), self._budget.with_own_connections()
        remote = dataclasses.replace(shared, layout=Layout(name), budget=budget)
        return remote, {**given, **parameters.variables(context), "RIDEALONG_NAME": name}

    def briefly(self, context: Context) -> Remote:
        """For a call that is soon repeated, while others wait."""
        remote = self.open(context)[0]
        return dataclasses.replace(remote, patience_s=min(_PATIENCE_S, remote.patience_s))

    def home(self, secret: str | None) -> Remote:
        """A Secret's store, with no name in particular."""
        return self.briefly({"name": "any"} | ({"secret": secret} if secret else {}))

    def exists(self, secret: str | None) -> bool:
        """In Kubernetes, the process's own environment usually names no store."""
        return secret is not None or "RIDEALONG_STORE" in self.secrets.variables(None)

    def _open(self, given: frozenset[tuple[str, str]]) -> Remote:
        # Each volume adds an upload limit of its own, which its last save can lift.
        shared = {"RIDEALONG_NAME": "any", "RIDEALONG_UPLOAD_LIMIT": "off"}
        return self.parsers.settings(dict(given) | shared).remote()
