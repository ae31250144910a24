"""A store's credentials: the provider's variables, and files that may be rotated while we run."""

import functools
import os
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import certifi

from backends.errors import BadSettings

CA_FILE = "ca.crt"
_PEM = "-----BEGIN"


@dataclass(frozen=True)
class Credentials:
    """`variables` have the provider's usual names, such as AWS_ACCESS_KEY_ID.

    `secret_dir` is a mounted Secret, with a file for each variable. The kubelet keeps those files
    up to date, which it cannot do for a process's environment. If neither gives a key, the SDK
    searches as usual, which finds a workload identity.
    """

    variables: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)
    secret_dir: Path | None = None

    def get(self, name: str) -> str | None:
        """A variable's value without surrounding white space, or None if it is blank."""
        return _clean(self.variables.get(name, ""))

    def token(self, name: str) -> str | None:
        """A variable's value, checked to be safe in a header or a URL."""
        require_token(name, value := self.get(name))
        return value

    def keys(self, *names: str) -> dict[str, str | None]:
        """Values that belong together. If the Secret has the first, all come from the Secret."""
        if self.secret_dir and (self.secret_dir / names[0]).exists():
            files = {name: self.secret_dir / name for name in names}
            return {n: _clean(_read(f)) if f.exists() else None for n, f in files.items()}
        return {name: self.get(name) for name in names}

    def alternatives(self, *names: str) -> dict[str, str | None]:
        """Values of which one is enough. If the Secret has any, all come from the Secret."""
        folder = self.secret_dir
        return self.keys(*(name for name in names if folder and (folder / name).exists()), *names)

    def ca_bundle(self, variable: str) -> str | None:
        """A file of the CAs to trust, or None for the usual ones.

        If `variable` holds a path, only that file is trusted. If it holds a CA as text, or the
        Secret has a ca.crt, that CA is trusted beside the usual ones.
        """
        given = self.keys(variable)[variable]
        if given and _PEM not in given:
            _require_certificates(f"{variable} ({given!r})", _read(Path(given), variable))
            return given
        if given:
            return _beside_usual_cas(_require_certificates(variable, given))
        if self.secret_dir and (file := self.secret_dir / CA_FILE).exists():
            return _beside_usual_cas(_require_certificates(repr(str(file)), _read(file)))
        return None

    def stamp(self, names: Iterable[str], files: Iterable[str | None]) -> tuple[object, ...]:
        """A value that changes when one of `files` does, or the Secret's file for a name."""
        folder = self.secret_dir
        in_secret = [f"{folder}/{name}" for name in (*names, CA_FILE)] if folder else []
        return tuple(_signature(file) for file in (*in_secret, *files) if file)


def _signature(file: str) -> tuple[int, ...] | None:
    try:
        found = os.stat(file)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


def _read(file: Path, variable: str = "RIDEALONG_SECRET_DIR") -> str:
    try:
        return file.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise BadSettings(
            f"cannot read {str(file)!r}: {error.strerror}; correct that file or {variable}"
        ) from None


def _clean(value: str) -> str | None:
    return value.removeprefix("\ufeff").strip() or None


def require_token(name: str, value: str | None) -> None:
    """Refuse a value that cannot be sent. The error never shows the value."""
    if value and value[0] in "'\"" and value[-1] == value[0]:
        raise BadSettings(f"{name} is in quotes; remove them")
    if value and not (value.isascii() and value.isprintable()):
        raise BadSettings(
            f"{name} holds a line break or a character that is not plain ASCII; type it again"
        )


def _require_certificates(source: str, text: str) -> str:
    # A bundle's comments may hold any character, and the parser takes only ASCII.
    pem = text.encode("ascii", "ignore").decode()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError):
        raise BadSettings(
            f"{source} holds no certificate; give the store's CA in PEM form, "
            f"which starts with {_PEM} CERTIFICATE-----"
        ) from None
    return pem


@functools.cache
def _beside_usual_cas(pem: str) -> str:
    """The path of an in-memory bundle: the SDKs need a path, and a pod's root is read-only."""
    descriptor = os.memfd_create("ca-bundle")
    with open(descriptor, "w", encoding="utf-8", closefd=False) as file:
        file.write(f"{certifi.contents()}\n{pem}\n")
    return f"/proc/self/fd/{descriptor}"
