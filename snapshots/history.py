"""An unlocked history: reading its catalog, and publishing a transaction by one swap."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from backends.errors import RidealongError, StoreUnavailable
from snapshots import keys
from snapshots.catalog import Catalog, Commit, merge
from snapshots.errors import Damaged, Fenced
from snapshots.head import Head
from snapshots.lease import Lease
from snapshots.remote import Remote
from snapshots.restic.transaction import Transaction

log = logging.getLogger(__name__)

MAX_SEGMENTS = 16


class History:
    def __init__(self, remote: Remote, history_id: str, keyring: keys.Keyring) -> None:
        self.remote = remote
        self.id = history_id
        self.keyring = keyring
        self.root = remote.layout.repository(history_id)
        self._segments: dict[str, Catalog] = {}

    @classmethod
    def open(cls, remote: Remote, history_id: str) -> "History":
        return cls(remote, history_id, keys.unlock(remote, remote.layout.repository(history_id)))

    @classmethod
    def create(cls, remote: Remote, history_id: str) -> "History":
        history = cls(remote, history_id, keys.new_keyring(remote.password, remote.clock.now()))
        keys.create_repository(remote, history.root, history.keyring)
        return history

    def _segment_key(self, name: str) -> str:
        return self.remote.layout.segment(self.id, name)

    def catalog(self, head: Head) -> Catalog:
        self._segments = {
            name: self._segments.get(name)
            or keys.open_sealed(self.remote, self._segment_key(name), self.keyring.master, Catalog)
            for name in head.catalog
        }
        catalog = merge(self._segments.values())
        if head.commit and catalog.commits[-1:] != (catalog.find(head.commit.id),):
            raise self.remote.damaged(self.remote.layout.head, "does not match its catalog")
        return catalog

    def current_catalog(self, head: Head) -> Catalog:
        """For readers without the lease: the owner may merge segments away under them."""
        while True:
            try:
                return self.catalog(head)
            except Damaged:
                seen = self.remote.read_head()
                if not seen or seen.head.history != self.id or seen.head.catalog == head.catalog:
                    raise
                head = seen.head

    def begin(self, catalog: Catalog) -> Transaction:
        return Transaction(self.remote, self.root, self.keyring.master, catalog)

    def publish(
        self,
        lease: Lease,
        transaction: Transaction,
        commit: Commit | None,
        also: Callable[[Head], Head] = lambda head: head,
    ) -> None:
        """Adopt what the transaction wrote, then carry out what it deleted."""
        base = lease.head
        catalog = self.catalog(base)
        if catalog != transaction.base:
            lease.check()
            raise StoreUnavailable("An earlier commit landed late, so this one must be redone.")
        added = transaction.finish(commit)
        names = self._write_segments(base, catalog, added, transaction)

        def adopt(head: Head) -> Head:
            if head.catalog not in (base.catalog, names):
                raise StoreUnavailable("An earlier commit landed late, so this one must be redone.")
            return also(replace(head, catalog=names, commit=commit.ref if commit else head.commit))

        try:
            lease.update(adopt)
        except Fenced:
            self._hide_unadopted(lease.head, added)
            raise
        merged_away = [self._segment_key(name) for name in base.catalog if name not in names]
        self._delete([*transaction.deleted_keys(), *merged_away])

    def _write_segments(
        self, base: Head, catalog: Catalog, added: Catalog, transaction: Transaction
    ) -> tuple[str, ...]:
        kept, segment = base.catalog, added
        gone = transaction.deleted["snapshots"], transaction.deleted["index"]
        if any(gone) or len(kept) >= MAX_SEGMENTS:
            whole = merge([catalog, added])
            kept, segment = (), whole.without(*gone)
            if segment.commits[-1:] != whole.commits[-1:]:
                raise AssertionError("a transaction may not forget the newest commit")
        sealed = self.keyring.master.seal(msgspec.json.encode(segment))
        name = hashlib.sha256(sealed).hexdigest()
        self.remote.put(self._segment_key(name), sealed)
        self._segments[name] = segment
        return (*kept, name)

    def _hide_unadopted(self, successor: Head, added: Catalog) -> None:
        """Keep a fenced owner's snapshot from being stock restic's `latest`.

        The swap may have landed before the takeover, so only the successor's catalog can say.
        Packs stay in any case: the successor may have built on them.
        """
        if successor.history == self.id:
            with suppress(RidealongError):
                adopted = self.current_catalog(successor).snapshots
                self._delete(
                    f"{self.root}snapshots/{name}" for name in added.snapshots.keys() - adopted
                )

    def _delete(self, unreached: Iterable[str]) -> None:
        try:
            for key in unreached:
                self.remote.store.delete(key)
        except RidealongError as error:
            log.warning("Some unused objects stay in the bucket: %s", error)
