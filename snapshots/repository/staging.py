"""A repository as one restic run sees it.

restic is shown the catalog's files and its own writes. Its locks stay in memory and its deletes are
only recorded, so nothing that restic does takes effect until the head is swapped.
"""

import io
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Protocol, Self, TypeVar

import msgspec

from backends.errors import NotFound, RidealongError, StoreUnavailable
from backends.store import Download
from snapshots.repository import blobs, keys
from snapshots.repository.bucket import Bucket
from snapshots.repository.crypto import CipherKey

T = TypeVar("T")

KINDS = ("snapshots", "index", "data", "keys", "locks")


class VisibleFiles(Protocol):
    """The snapshots and index files that count, each with its size."""

    @property
    def snapshots(self) -> Mapping[str, int]: ...

    @property
    def index(self) -> Mapping[str, int]: ...


class StagedRepository:
    """The catalog's files plus one run's writes and deletes, none of which count yet."""

    def __init__(self, remote: Bucket, root: str, master: CipherKey, base: VisibleFiles) -> None:
        self.remote = remote
        self.root = root
        self.base = base
        self.master = master
        self.password, keyring = keys.throwaway(master, remote.clock.now())
        self.deleted: dict[str, set[str]] = {kind: set() for kind in KINDS}
        self.before_upload: Callable[[str, str, IO[bytes]], None] = lambda kind, name, body: None
        self._store = remote.patient
        self._lock = threading.Lock()
        self._uploaded: dict[str, dict[str, int]] = {"index": {}, "data": {}}
        # Snapshots are held back, so that stock restic never sees one of a run that failed.
        self._held: dict[str, dict[str, bytes]] = {
            "snapshots": {},
            "keys": {keyring.key_id: keyring.key_file},
            "locks": {},
        }
        self._own: set[str] = set()
        self._finished = False

    def key(self, kind: str, name: str) -> str:
        if kind == "config":
            return f"{self.root}config"
        return f"{self.root}{kind}/{name[:2] + '/' if kind == 'data' else ''}{name}"

    def files(self, kind: str) -> dict[str, int]:
        files = dict(self._catalogued(kind))
        if kind == "data":
            for entry in self._store.list(f"{self.root}data/"):
                files[entry.key.rpartition("/")[2]] = entry.size
        with self._lock:
            files |= self._uploaded.get(kind, {})
            files |= {name: len(data) for name, data in self._held.get(kind, {}).items()}
            return {name: size for name, size in files.items() if name not in self.deleted[kind]}

    def _catalogued(self, kind: str) -> Mapping[str, int]:
        return {"snapshots": self.base.snapshots, "index": self.base.index}.get(kind, {})

    def get(self, kind: str, name: str, offset: int = 0, length: int | None = None) -> Download:
        """Download a file. Raises NotFound if it is hidden from the run, Damaged if it is lost."""
        if (data := self._held.get(kind, {}).get(name)) is not None:
            part = data[offset:][:length]
            return Download.of(part)
        visible = name in self._catalogued(kind) or name in self._uploaded.get(kind, {})
        if name in self.deleted.get(kind, ()) or not (visible or kind in ("config", "data")):
            raise NotFound(name)
        key = self.key(kind, name)
        try:
            download = self._store.get(key, offset, length)
        except NotFound:
            raise self.remote.damaged(key, "is missing") from None
        if length is not None and download.size < length:
            download.chunks.close()
            raise self.remote.damaged(key, "is cut short")
        return download

    def put(self, kind: str, name: str, body: IO[bytes], size: int) -> None:
        with self._lock:
            self._own.add(name)
            self.deleted[kind].discard(name)
            if kind in self._held:
                self._held[kind][name] = body.read()
                return
        with self.remote.budget.connections:
            self.before_upload(kind, name, body)
            self._store.put(self.key(kind, name), body)
        with self._lock:
            self._uploaded[kind][name] = size

    def read(self, kind: str, name: str, form: type[T]) -> T:
        return self.parse(kind, name, self.get(kind, name).read(), form)

    def parse(self, kind: str, name: str, sealed: bytes, form: type[T]) -> T:
        try:
            if blobs.name_of(sealed) != name:
                raise ValueError("its hash is not its name")
            return msgspec.json.decode(blobs.open_file(self.master, sealed), type=form)
        except (ValueError, RecursionError) as error:
            raise self.remote.damaged(self.key(kind, name), f"is damaged ({error})") from None

    def write(self, kind: str, sealed: bytes) -> str:
        name = blobs.name_of(sealed)
        self.put(kind, name, io.BytesIO(sealed), len(sealed))
        return name

    @property
    def uploaded_bytes(self) -> int:
        return sum(size for files in self._uploaded.values() for size in files.values())

    @property
    def changes_anything(self) -> bool:
        return bool(self._uploaded["index"] or self.deleted["index"])

    def delete(self, kind: str, name: str) -> None:
        with self._lock:
            if kind == "locks":
                self._held[kind].pop(name, None)
            # restic deletes an upload that seems stuck and sends it again, and those requests
            # may reach us in any order. So what the run wrote is never deleted.
            elif name not in self._own:
                self.deleted[kind].add(name)

    def drop_snapshot(self, name: str) -> None:
        del self._held["snapshots"][name]

    def new_snapshots(self) -> set[str]:
        return set(self._held["snapshots"])

    def upload_held_back(self) -> tuple[dict[str, int], dict[str, int]]:
        """Upload the snapshots. Returns them and the new index files, each with its size."""
        self._finished = True
        snapshots = self._held["snapshots"]
        for name, data in snapshots.items():
            self.remote.put(self.key("snapshots", name), data)
        return {name: len(data) for name, data in snapshots.items()}, dict(self._uploaded["index"])

    @contextmanager
    def undone_on_failure(self, disown: Callable[[], None] = lambda: None) -> Iterator[Self]:
        """Delete the run's uploads if it fails, unless the cause is an outage.

        A delete may land at any later time, so `disown` must first ensure that nothing will reuse
        them. If it raises, they stay.
        """
        try:
            yield self
        except StoreUnavailable:
            raise
        except (RidealongError, OSError):
            self._abandon(disown)
            raise

    def _abandon(self, disown: Callable[[], None]) -> None:
        """Take back the uploads of a run that no swap has named, as far as the store allows."""
        if self._finished:
            return
        with self._lock:
            own = [self.key(kind, name) for kind, names in self._uploaded.items() for name in names]
        with suppress(RidealongError):
            if own:
                disown()
            for key in own:
                self.remote.store.delete(key)
