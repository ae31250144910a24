"""An unlocked history: reading its catalog, and publishing a transaction by one swap."""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from backends.errors import RidealongError, StoreUnavailable
from snapshots import keys
from snapshots.catalog import Catalog, Commit, merge
from snapshots.errors import Damaged, Fenced, Overtaken
from snapshots.head import Head, Totals
from snapshots.lease import Lease
from snapshots.remote import Remote
from snapshots.restic.transaction import Transaction

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_SEGMENTS = 16
_LATE = "An earlier commit landed late, so this one must be redone."


class History:
    """Threads may share it. One that will publish holds `lock` from reading the catalog."""

    def __init__(self, remote: Remote, history_id: str, keyring: keys.Keyring) -> None:
        self.remote = remote
        self.id = history_id
        self.keyring = keyring
        self.root = remote.layout.repository(history_id)
        self.lock = threading.RLock()
        self._segments: dict[str, Catalog] = {}
        self._merged: tuple[tuple[str, ...], Catalog] = (), Catalog()

    @classmethod
    def open(cls, remote: Remote, history_id: str) -> "History":
        return cls(remote, history_id, keys.unlock(remote, remote.layout.repository(history_id)))

    @classmethod
    def create(cls, remote: Remote, history_id: str, polynomial: int | None = None) -> "History":
        keyring = keys.new_keyring(remote.password, remote.clock.now(), polynomial)
        history = cls(remote, history_id, keyring)
        keys.create_repository(remote, history.root, keyring)
        return history

    def _segment_key(self, name: str) -> str:
        return self.remote.layout.segment(self.id, name)

    def catalog(self, head: Head) -> Catalog:
        with self.lock:
            if self._merged[0] != head.catalog:
                self._segments = {name: self._segment(name) for name in head.catalog}
                self._merged = head.catalog, merge(self._segments.values())
            catalog = self._merged[1]
        if head.commit and catalog.commits[-1:] != (catalog.find(head.commit.id),):
            raise self.remote.damaged(self.remote.layout.head, "does not match its catalog")
        return catalog

    def _segment(self, name: str) -> Catalog:
        return self._segments.get(name) or keys.open_sealed(
            self.remote, self._segment_key(name), self.keyring.master, Catalog
        )

    def current(self, lease: Lease) -> Catalog:
        with self.lock:
            return self.catalog(lease.head)

    def current_catalog(self, head: Head) -> Catalog:
        return self.reading(head, lambda catalog: catalog)

    def reading(self, head: Head, work: Callable[[Catalog], T]) -> T:
        """For readers without the lease: what gc removed under them is no damage."""
        while True:
            catalog = None
            try:
                return work(catalog := self.catalog(head))
            except Damaged:
                seen = self.remote.read_head()
                if not seen or seen.head.history != self.id or seen.head.catalog == head.catalog:
                    raise
                if seen.head.destroyed:
                    raise Overtaken(f"{self.remote.layout.name} was destroyed meanwhile.") from None
                head = seen.head
                if catalog and self.current_catalog(head).includes(catalog):
                    raise

    def begin(self, catalog: Catalog) -> Transaction:
        return Transaction(self.remote, self.root, self.keyring.master, catalog)

    def publish(
        self,
        lease: Lease,
        transaction: Transaction,
        commit: Commit | None,
        also: Callable[[Head], Head] = lambda head: head,
    ) -> None:
        """Adopt what the transaction wrote."""
        with self.lock:
            base = lease.head
            catalog = self.catalog(base)
            if catalog != transaction.base:
                lease.check()
                raise StoreUnavailable(_LATE)
            added = transaction.finish(commit)
            whole = merge([catalog, added])
            kept = base.catalog if len(base.catalog) < MAX_SEGMENTS else ()
            names = (*kept, self._write_segment(added if kept else whole))
            try:
                self._swap(lease, base, names, whole, transaction.uploaded_bytes, also)
            except Fenced:
                self._hide_unadopted(lease.head, added)
                raise

    def rewrite(
        self, lease: Lease, catalog: Catalog, also: Callable[[Head], Head] = lambda head: head
    ) -> None:
        """Replace the whole catalog. The caller has held `lock` since it read the present one."""
        base = self._merged[0]
        if catalog.commits[-1].id != self._merged[1].commits[-1].id:
            raise AssertionError("the newest commit may not be forgotten")
        names = (self._write_segment(catalog),)
        self._swap(lease, replace(lease.head, catalog=base), names, catalog, 0, also)

    def _swap(
        self,
        lease: Lease,
        base: Head,
        names: tuple[str, ...],
        whole: Catalog,
        uploaded: int,
        also: Callable[[Head], Head],
    ) -> None:
        size = uploaded + (base.totals.bytes if base.totals else 0)

        def adopt(head: Head) -> Head:
            if head.catalog not in (base.catalog, names):
                raise StoreUnavailable(_LATE)
            if not whole.commits or head.catalog == names:
                return replace(head, catalog=names)
            newest = whole.commits[-1]
            totals = Totals(len(whole.commits), size, newest.restic_id)
            return also(replace(head, catalog=names, commit=newest.ref, totals=totals))

        lease.update(adopt)
        self.discard(self._segment_key(name) for name in base.catalog if name not in names)

    def _write_segment(self, segment: Catalog) -> str:
        sealed = self.keyring.master.seal(msgspec.json.encode(segment))
        name = hashlib.sha256(sealed).hexdigest()
        self.remote.put(self._segment_key(name), sealed)
        self._segments[name] = segment
        return name

    def _hide_unadopted(self, successor: Head, added: Catalog) -> None:
        """Keep a fenced owner's snapshot from being stock restic's `latest`.

        The swap may have landed before the takeover, so only the successor's catalog can say.
        Packs stay in any case: the successor may have built on them.
        """
        if successor.history == self.id:
            with suppress(RidealongError):
                adopted = self.current_catalog(successor).snapshots
                self.discard(
                    f"{self.root}snapshots/{name}" for name in added.snapshots.keys() - adopted
                )

    def discard(self, unreached: Iterable[str]) -> None:
        try:
            for key in unreached:
                self.remote.store.delete(key)
        except RidealongError as error:
            log.warning("Some unused objects stay in the bucket: %s", error)
