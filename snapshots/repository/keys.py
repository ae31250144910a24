"""A restic repository's key files and config.

We open these ourselves because the catalog is sealed with the same master key, and so that
the password is stretched once per process instead of once per restic run.
"""

import hashlib
import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from typing import TypeVar

import msgspec
from msgspec import Struct
from nacl.hashlib import scrypt  # the same function as hashlib's, but faster

from backends.errors import BadSettings
from snapshots.errors import Damaged, WrongPassword
from snapshots.repository.bucket import Bucket
from snapshots.repository.crypto import CipherKey, NotAuthentic
from snapshots.repository.password import readings

log = logging.getLogger(__name__)

T = TypeVar("T")

_SCRYPT = (32768, 8, 3)  # N, r, p
_SCRYPT_FOR_RANDOM_PASSWORDS = (128, 1, 1)
_SCRYPT_MAX_BYTES = 1 << 30


class _KeyFile(Struct):
    created: str
    kdf: str
    N: int
    r: int
    p: int
    salt: bytes
    data: bytes
    username: str = "ridealong"
    hostname: str = ""


class _RepositoryConfig(Struct):
    version: int
    id: str
    chunker_polynomial: str


class _Mac(Struct):
    k: bytes
    r: bytes


class _Master(Struct):
    mac: _Mac
    encrypt: bytes


@dataclass(frozen=True, repr=False)
class Keyring:
    """A master key, a key file that holds it under some password, and the sealed config."""

    master: CipherKey
    key_file: bytes
    config: bytes = b""

    @property
    def key_id(self) -> str:
        return hashlib.sha256(self.key_file).hexdigest()


@lru_cache(maxsize=256)  # a node's plugin opens a history for each step of a mount
def _stretch(password: bytes, salt: bytes, n: int, r: int, p: int) -> CipherKey:
    return CipherKey.from_bytes(
        scrypt(password, salt=salt, n=n, r=r, p=p, maxmem=_SCRYPT_MAX_BYTES, dklen=64)
    )


def _wrap(master: CipherKey, password: bytes, cost: tuple[int, int, int], now: datetime) -> Keyring:
    if len(password) == 0:
        raise BadSettings("The password file holds only white space. Put a password in it.")
    salt = secrets.token_bytes(64)
    plain = msgspec.json.encode(_Master(_Mac(master.mac_k, master.mac_r), master.encrypt))
    sealed = _stretch(password, salt, *cost).seal(plain)
    key_file = _KeyFile(now.isoformat(), "scrypt", *cost, salt, sealed)
    return Keyring(master, msgspec.json.encode(key_file))


def new_keyring(password: bytes, now: datetime, chunking: int | None = None) -> Keyring:
    keyring = _wrap(CipherKey.from_bytes(secrets.token_bytes(64)), password, _SCRYPT, now)
    return _configured(keyring, chunking or _chunker_polynomial())


def sibling(keyring: Keyring) -> Keyring:
    """A keyring for another repository with the same master key.

    The config gets a new id, because restic names its cache by that id.
    """
    return _configured(keyring, polynomial(keyring))


def _configured(keyring: Keyring, chunking: int) -> Keyring:
    config = _RepositoryConfig(2, secrets.token_hex(32), f"{chunking:x}")
    return replace(keyring, config=keyring.master.seal(msgspec.json.encode(config)))


def polynomial(keyring: Keyring) -> int:
    config = msgspec.json.decode(keyring.master.open(keyring.config), type=_RepositoryConfig)
    return int(config.chunker_polynomial, 16)


def rewrap(keyring: Keyring, password: bytes, now: datetime) -> Keyring:
    return replace(_wrap(keyring.master, password, _SCRYPT, now), config=keyring.config)


def throwaway(master: CipherKey, now: datetime) -> tuple[str, Keyring]:
    """A random password and its key file, for one restic child. Never stored."""
    password = secrets.token_hex(32)
    return password, _wrap(master, password.encode(), _SCRYPT_FOR_RANDOM_PASSWORDS, now)


def require_key_file(data: bytes) -> None:
    """Raises ValueError. One junk file among the keys is enough to stop stock restic."""
    if msgspec.json.decode(data, type=_KeyFile).kdf != "scrypt":
        raise ValueError("it is no key file")


def _unwrap(key_file: bytes, password: bytes) -> Keyring:
    stored = msgspec.json.decode(key_file, type=_KeyFile)
    plain = _stretch(password, stored.salt, stored.N, stored.r, stored.p).open(stored.data)
    master = msgspec.json.decode(plain, type=_Master)
    return Keyring(CipherKey(master.encrypt, master.mac.k, master.mac.r), key_file)


def _unwrap_by_any_reading(key_file: bytes, password: bytes) -> Keyring:
    usual, *older = readings(password)
    try:
        return _unwrap(key_file, usual)
    except NotAuthentic:
        if not older:
            raise
    keyring = _unwrap(key_file, older[0])
    log.warning(
        "Stock restic cannot open this history with this password file. To let it, run "
        "`ridealong rotate-password --new-password-file` with the same file."
    )
    return keyring


def unlock(remote: Bucket, root: str, likely: Keyring | None = None) -> Keyring:
    """Open the repository at `root`.

    `likely` is tried first. If it has the same master key, the password need not be stretched.
    """
    if likely:
        with suppress(Damaged):
            return _with_config(remote, root, likely)
    keys = [entry.key for entry in remote.patient.list(f"{root}keys/")]
    damage = None if keys else remote.damaged(f"{root}keys/", "holds no key")
    for key in keys:
        key_file = remote.fetch(key)
        try:
            if not key.endswith(hashlib.sha256(key_file).hexdigest()):
                raise ValueError("its hash is not its name")
            keyring = _unwrap_by_any_reading(key_file, remote.password)
        except NotAuthentic:
            continue
        except (ValueError, TypeError, OverflowError) as error:
            damage = remote.damaged(key, f"is damaged ({error})")
            continue
        return _with_config(remote, root, keyring)
    raise damage or WrongPassword(
        f"The password does not open {remote.url(root)}. "
        "Set RIDEALONG_PASSWORD or RIDEALONG_PASSWORD_FILE to the one that it was made with."
    )


def open_sealed(remote: Bucket, key: str, master: CipherKey, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(master.open(remote.fetch(key)), type=kind)
    except (ValueError, RecursionError) as error:
        raise remote.damaged(key, f"is damaged ({error})") from None


def _with_config(remote: Bucket, root: str, keyring: Keyring) -> Keyring:
    keyring = replace(keyring, config=remote.fetch(f"{root}config"))
    try:
        polynomial(keyring)
    except ValueError as error:
        raise remote.damaged(f"{root}config", f"is damaged ({error})") from None
    return keyring


def create_repository(
    remote: Bucket, root: str, keyring: Keyring, key_files: Sequence[bytes] = ()
) -> None:
    for key_file in key_files or [keyring.key_file]:
        remote.put(f"{root}keys/{hashlib.sha256(key_file).hexdigest()}", key_file)
    remote.put(f"{root}config", keyring.config)


def key_files(remote: Bucket, root: str) -> dict[str, bytes | None]:
    """The repository's key files by their keys in the store, with None for a damaged one."""
    found: dict[str, bytes | None] = {}
    for entry in remote.patient.list(f"{root}keys/"):
        with suppress(Damaged):  # a rotation has just removed it
            data = remote.fetch(entry.key)
            found[entry.key] = (
                data if entry.key.endswith(hashlib.sha256(data).hexdigest()) else None
            )
    return found


def check_repository(remote: Bucket, root: str, master: CipherKey) -> None:
    """Check the key files and config. `restic check` cannot, as it sees a throwaway key."""
    files = key_files(remote, root)
    if not files:
        raise remote.damaged(f"{root}keys/", "holds no key")
    for key in (key for key, data in files.items() if data is None):
        raise remote.damaged(key, "is damaged (its hash is not its name)")
    open_sealed(remote, f"{root}config", master, _RepositoryConfig)


def repair_repository(remote: Bucket, root: str, keyring: Keyring) -> None:
    """Restore the config and key files.

    A missing key file is put back only if no sound one is left, since that could undo a rotation.
    """
    files, own = key_files(remote, root), f"{root}keys/{keyring.key_id}"
    if files.get(own, b"") is None or not any(files.values()):
        remote.put(own, keyring.key_file)
    for key in (key for key, data in files.items() if data is None and key != own):
        remote.patient.delete(key)
    remote.put(f"{root}config", keyring.config)


def _chunker_polynomial() -> int:
    """A random irreducible polynomial of degree 53 over GF(2), as restic's chunker needs."""
    while True:
        candidate = 1 << 53 | secrets.randbits(53) | 1
        # Rabin's test, for a prime degree: no root, and x^(2^53) = x.
        power = 0b10
        for _ in range(53):
            power = int("0".join(f"{power:b}"), 2)  # squaring spreads the bits apart
            while power.bit_length() > 53:
                power ^= candidate << (power.bit_length() - 54)
        if candidate.bit_count() % 2 and power == 0b10:
            return candidate
