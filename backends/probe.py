"""Refuse a store that ignores conditional writes, since it could not fence a former owner.

The probe shows that the store checks conditions, not that the check and the write are atomic.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from backends import common
from backends.clock import Clock
from backends.errors import Conflict, NotFound, RidealongError, StoreUnavailable, UnfitStore
from backends.pacing import pacer_of
from backends.retry import in_turn, retry
from backends.store import Store, Versioned

_BYTES = 2048  # more than a head usually has, since proxies compress only what is large enough


def probe(store: Store, scratch_key: Callable[[], str], patience_s: float, clock: Clock) -> None:
    """Raise UnfitStore unless `store` passes. `scratch_key` returns a key never used before."""
    keys: list[str] = []

    def attempt() -> None:
        # An unanswered write may still land, so its key can prove nothing any more.
        keys.append(scratch_key())
        _check(store, keys[-1], clock)

    try:
        retry(attempt, patience_s, clock)
    except StoreUnavailable:
        raise  # deleting would only add to the wait
    except RidealongError:
        _tidy(store, keys, clock)
        raise
    _tidy(store, keys, clock)


def _check(store: Store, key: str, clock: Clock) -> None:
    found: Versioned | None = None  # what the key held after the last refusal

    def write_once(version: str | None) -> str | None:
        """The new version, or None if the write was refused."""
        nonlocal found
        data = secrets.token_hex(_BYTES // 2).encode()
        try:
            # A version is named only after the object was read, so it need not be looked for again.
            return store.swap(key, data, version, hurried=True)
        except Conflict:
            found = _read(store, key)
        # A proxy that repeats a request after a lost reply makes it conflict with itself.
        if found and found.data == data:
            raise common.unavailable(store.url, "it kept a write that it refused")
        return None

    def write(version: str | None) -> str | None:
        return in_turn(lambda: write_once(version), clock)

    written = write(None)
    if written is None:
        raise _unfit(store, "refused to create a new object")
    if write(None) is not None:
        raise _unfit(store, "let a create overwrite an object")
    if found is None:
        raise _unfit(store, "did not show an object that was just written")
    # An owner swaps with versions that its writes returned, and a successor with one that it read.
    first = found.version
    if first != written:
        raise UnfitStore(
            f"store {store.url} gave an object one version when it was written and another when "
            "it was read, so a name could not be taken over; reach the store without a proxy or "
            "CDN that compresses or rewrites its replies"
        )
    second = write(first)
    if second is None:
        raise _unfit(store, "refused a write that named the current version")
    if write(first) is not None:
        raise _unfit(store, "accepted a write that named a stale version")
    if pacer_of(store).undecided:  # one more write, at once, settles whether it has a rate limit
        write(second)


def _read(store: Store, key: str) -> Versioned | None:
    try:
        return store.get_versioned(key)
    except NotFound:
        return None


def _tidy(store: Store, keys: list[str], clock: Clock) -> None:
    with suppress(RidealongError):  # A few stray bytes are no reason to keep an app down.
        for key in reversed(keys):
            in_turn(partial(store.delete, key), clock)


def _unfit(store: Store, behaviour: str) -> UnfitStore:
    return UnfitStore(
        f"store {store.url} {behaviour}, so it cannot keep to one writer; use a store with "
        "conditional writes, such as Amazon S3, Cloud Storage through gs://, Azure through az://, "
        "or a recent MinIO"
    )
