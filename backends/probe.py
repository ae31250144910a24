"""Refuse a store that ignores conditional writes, since it could not fence a former owner.

This shows that conditions are checked, not that checking and writing are atomic.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress

from backends import common
from backends.clock import Clock
from backends.errors import Conflict, NotFound, RidealongError, UnfitStore
from backends.retry import retry
from backends.store import Store


def probe(store: Store, scratch_key: Callable[[], str], patience_s: float, clock: Clock) -> None:
    """Raise UnfitStore unless `store` passes. `scratch_key` returns a key never used before."""
    keys: list[str] = []

    def attempt() -> None:
        # An unanswered write may still land, so its key can prove nothing any more.
        keys.append(scratch_key())
        _check(store, keys[-1])

    try:
        retry(attempt, patience_s, clock)
    except UnfitStore:
        _tidy(store, keys)
        raise
    _tidy(store, keys)


def _check(store: Store, key: str) -> None:
    first = _write(store, key, None)
    if first is None:
        raise _unfit(store, "refused to create a new object")
    if _write(store, key, None) is not None:
        raise _unfit(store, "let a create overwrite an object")
    if _write(store, key, first) is None:
        raise _unfit(store, "refused a write that named the current version")
    if _write(store, key, first) is not None:
        raise _unfit(store, "accepted a write that named a stale version")


def _write(store: Store, key: str, version: str | None) -> str | None:
    """The new version, or None if the write was refused."""
    data = secrets.token_hex(16).encode()
    try:
        return store.swap(key, data, version)
    except Conflict:
        # A proxy that repeats a request after a lost reply makes it conflict with itself.
        with suppress(NotFound):
            if store.get_versioned(key).data == data:
                raise common.unavailable(store.url, "it kept a write that it refused") from None
        return None


def _tidy(store: Store, keys: list[str]) -> None:
    with suppress(RidealongError):  # A few stray bytes are no reason to keep an app down.
        for key in reversed(keys):
            store.delete(key)


def _unfit(store: Store, behaviour: str) -> UnfitStore:
    return UnfitStore(
        f"store {store.url} {behaviour}, so it cannot keep to one writer; use a store with "
        "conditional writes, such as Amazon S3, Cloud Storage through gs://, or a recent MinIO"
    )
