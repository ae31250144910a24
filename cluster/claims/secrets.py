"""A class's Secret as variables and files, as a sidecar would have them, but only in memory."""

import base64
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from backends.errors import BadSettings, RidealongError
from cluster.api import Api
from cluster.claims.parameters import SETTINGS, variable
from cluster.errors import ApiError
from volumes.errors import shown
from volumes.host import linux

log = logging.getLogger(__name__)

_IN_A_SIDECAR = "/ridealong/secret/"
OF_THE_STORE = (
    *("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_HOST"),
    *("REQUESTS_CA_BUNDLE", "RESTIC_PASS"),
)
_ALSO = (
    *("store", "password", "password-file", "secret-dir", "store-timeout", "checkpoint-interval"),
    *("gc-schedule", "verify-schedule", "verify-share"),
)
_ALLOWED = frozenset(map(variable, (*_ALSO, *SETTINGS)))


def _is_used(name: str) -> bool:
    return name in _ALLOWED or name.startswith(OF_THE_STORE)


def as_if_mounted_at(folder: str, name: str, value: str) -> str:
    """A Secret's value, which may name another of its entries by a sidecar's path."""
    is_file = value.startswith(_IN_A_SIDECAR) and name != "RIDEALONG_PASSWORD"
    return value.replace(_IN_A_SIDECAR, f"{folder}/", 1) if is_file else value


class Secrets:
    """Threads may share it. With no `api`, only the process's own environment is to be had."""

    def __init__(
        self, api: Api | None, namespace: str, memory_dir: Path, environ: Mapping[str, str]
    ) -> None:
        self._api = api
        self._namespace = namespace
        self._memory_dir = memory_dir
        self._own = {name: value for name, value in environ.items() if _is_used(name)}
        self._lock = threading.Lock()
        self._folder: Path | None = None
        self._known: dict[str, dict[str, bytes]] = {}

    def variables(self, name: str | None) -> dict[str, str]:
        """Read the Secret anew. If that fails, use what it last held."""
        if name is None:
            return self._own
        try:
            self._read(name)
        except RidealongError as error:
            if name not in self._known:
                raise
            log.warning("Using the Secret %s as it was last read. %s", name, error)
        folder, found = f"{self._folder}/{name}/now", {}
        for key, value in self._known[name].items():
            if key.startswith("RIDEALONG_") and key not in _ALLOWED:
                raise BadSettings(f"The Secret {name} sets {key}, which a claim cannot have.")
            if _is_used(key):
                found[key] = as_if_mounted_at(folder, key, os.fsdecode(value))
        return found | {"RIDEALONG_SECRET_DIR": folder}

    def refresh(self) -> None:
        """Bring rotated keys to the stores that are open."""
        for name in list(self._known):
            with suppress(RidealongError):
                self._read(name)

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _read(self, name: str) -> None:
        if self._api is None:
            raise BadSettings(
                f"The Secret {name} cannot be read outside Kubernetes. Leave out the parameter "
                "`secret`, and set the store in the plugin's environment."
            )
        try:
            found = self._api.get(f"/api/v1/namespaces/{self._namespace}/secrets/{name}")
        except ApiError as error:
            if error.code != 404:
                raise
            raise BadSettings(
                f"There is no Secret {name} in the namespace {self._namespace}. Make it there."
            ) from None
        data = {key: base64.b64decode(value) for key, value in (found.get("data") or {}).items()}
        with self._lock:
            if data != self._known.get(name):
                self._write(name, data)
                self._known[name] = data

    def _write(self, name: str, data: Mapping[str, bytes]) -> None:
        """Swap all the files at once, so that nobody reads a new key with an old secret."""
        self._folder = self._folder or self._make_folder()
        (home := self._folder / name).mkdir(exist_ok=True)
        new = Path(tempfile.mkdtemp(dir=home))
        for key, value in data.items():
            (new / key).write_bytes(value)
        old = (home / "now").resolve()
        (home / "next").symlink_to(new.name)
        (home / "next").replace(home / "now")
        if old.name != "now":
            shutil.rmtree(old)

    def _make_folder(self) -> Path:
        mount = linux.mount_of(os.fsencode(self._memory_dir.resolve()), linux.mounts())
        if not mount or mount.kind != "tmpfs":
            raise BadSettings(
                f"RIDEALONG_MEMORY_DIR ({shown(self._memory_dir)}) is not a tmpfs, so a Secret "
                "would reach the disk. Mount an emptyDir there, with medium: Memory."
            )
        return Path(tempfile.mkdtemp(prefix="ridealong-", dir=self._memory_dir))
