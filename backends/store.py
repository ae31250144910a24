"""What ridealong needs from an object store."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import IO, Protocol

from backends.errors import UnfitStore


@dataclass(frozen=True)
class StoreUrl:
    scheme: str
    bucket: str  # For file://, the absolute folder.
    prefix: str  # No slash at either end; may be empty.

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}" + (f"/{self.prefix}" if self.prefix else "")


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    modified: datetime | None = field(default=None, compare=False)  # by the store's clock


@dataclass(frozen=True)
class Download:
    """`size` bytes, in pieces of bounded size. Exhaust `chunks` or close it."""

    size: int
    chunks: Generator[bytes, None, None]
    # Tells the source that the caller will hold everything, so small pieces would only be copied.
    allow_large_pieces: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)

    @classmethod
    def of(cls, data: bytes) -> "Download":
        return cls(len(data), (piece for piece in [data]))

    def read(self) -> bytes:
        self.allow_large_pieces()
        return b"".join(self.chunks)


@dataclass(frozen=True)
class Versioned:
    data: bytes
    version: str
    # Time since the last write by the store's own clock, never overstated. None if unknown.
    age_s: float | None


class Store(Protocol):
    """Keys are relative to the store's prefix. All methods may be called from several threads.

    A call makes one attempt, with a timeout. It fails with StoreUnavailable, AccessDenied,
    MissingBucket, UnfitStore or DiskFull, and never with an SDK's own exception.
    """

    @property
    def url(self) -> str:
        """The store as users write it, for messages."""

    def restic_url(self, folder: str) -> str:
        """The repository in that folder, as stock restic names it."""

    def get(self, key: str, offset: int = 0, length: int | None = None) -> Download:
        """Stream an object or a range of it, or raise NotFound.

        A range is cut at the object's end, and is empty if it starts there or beyond. A
        transfer that breaks off raises StoreUnavailable from `chunks`; it never just ends.
        """

    def put(self, key: str, body: IO[bytes]) -> None:
        """Store all of a seekable file, from its start: durably, and whole or not at all."""

    def get_versioned(self, key: str) -> Versioned:
        """Read a small object with the version that `swap` needs, or raise NotFound."""

    def swap(self, key: str, data: bytes, version: str | None, *, hurried: bool = False) -> str:
        """Atomically replace `version` (None: no object) and return the new one.

        Raises Conflict if the object has another version or is gone. Equal bytes may get an equal
        version, so callers put a nonce in `data`. Some stores create a missing object in spite of
        `version`. With `hurried`, the request that guards against this is skipped, and the caller
        must notice in another way.
        """

    def list(self, prefix: str) -> Iterator[Entry]:
        """Every key that starts with `prefix`, which may end mid-name. In no set order."""

    def delete(self, key: str) -> None:
        """Remove an object. A missing one is no error."""


def restic_variables(store: Store) -> dict[str, str]:
    """What stock restic must be told beside `restic_url`, if anything. It holds no secret."""
    return dict(getattr(store, "restic_variables", dict)())


def copy_within(store: Store, source: str, target: str) -> None:
    """Have the store copy an object, so that the bytes do not cross the link. Or raise NotFound.

    A store need not have the `copy` method that this calls, and then the error is UnfitStore.
    """
    if not (copy := getattr(store, "copy", None)):
        raise UnfitStore(f"store {store.url} cannot copy an object")
    copy(source, target)
