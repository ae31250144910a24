"""An open history: reading its catalog and journal, and publishing to it with one swap."""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from backends.errors import RidealongError, StoreUnavailable
from snapshots.errors import Damaged, Fenced, Overtaken, WrongPassword
from snapshots.history import archive, journal
from snapshots.history.archive import Archive
from snapshots.history.catalog import ArchivedJournal, Catalog, Commit, merge
from snapshots.history.head import FORMAT, Head, Keep, Totals, VersionedHead
from snapshots.history.journal import Journal, JournalEntry
from snapshots.history.journal_objects import JournalObjects
from snapshots.history.lease import Lease
from snapshots.history.remote import Remote
from snapshots.history.transaction import LATE, Transaction
from snapshots.repository import keys
from snapshots.repository.blobs import Sealed
from snapshots.repository.packs import PackTable
from volumes.host.polling_lock import PollingLock

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_SEGMENTS = 16
_CHECK_EVERY_S = 10.0
_READERS_S = 600.0  # an export may still be reading what a checkpoint has replaced


class History:
    """One history, with its keys unlocked. Threads may share it.

    A thread that will change the catalog takes `lock` before it reads the catalog. `appending` is
    held from a commit's first upload until its swap. A thread that needs both takes it first.
    """

    def __init__(self, remote: Remote, history_id: str, keyring: keys.Keyring) -> None:
        self.remote = remote
        self.id = history_id
        self.keyring = keyring
        self.root = remote.layout.repository(history_id)
        self._objects = JournalObjects(remote, history_id, keyring.master)
        self.archive = Archive(self._objects)
        self.lock = PollingLock()
        self.appending = PollingLock()
        self._cache_lock = threading.RLock()
        self._entries: dict[str, JournalEntry] = {}
        self._doomed: dict[str, float] = {}  # when each key is to be deleted
        self._unchecked_since: float | None = None
        self._segments: dict[str, Catalog] = {}
        self._written: dict[str, Catalog] = {}
        self._merged: tuple[tuple[str, ...], Catalog] = (), Catalog()

    @classmethod
    def open(cls, remote: Remote, history_id: str) -> "History":
        return cls(remote, history_id, keys.unlock(remote, remote.layout.repository(history_id)))

    @classmethod
    def create(cls, remote: Remote, history_id: str, polynomial: int | None = None) -> "History":
        keyring = keys.new_keyring(remote.password, remote.clock.now(), polynomial)
        return cls.create_with(remote, history_id, keyring)

    @classmethod
    def create_with(cls, remote: Remote, history_id: str, keyring: keys.Keyring) -> "History":
        history = cls(remote, history_id, keyring)
        keys.create_repository(remote, history.root, keyring)
        return history

    @classmethod
    def unfinished(
        cls, remote: Remote, seen: VersionedHead | None, holder: str
    ) -> "History | None":
        """The history that `holder` created but made no commit in, if it can be continued.

        Each id is created only once. So if the repository opens, its key and config have both
        landed, and no late write can change them.
        """
        head = seen.head if seen else None
        if head and head.lease.holder == holder and not (head.commit or head.destroyed):
            with suppress(Damaged, WrongPassword):
                return cls.open(remote, head.history)
        return None

    def _segment_key(self, name: str) -> str:
        return self.remote.layout.segment(self.id, name)

    def catalog(self, head: Head) -> Catalog:
        with self._cache_lock:
            if self._merged[0] != head.catalog:
                self._segments = {name: self._segment(name) for name in head.catalog}
                self._merged = head.catalog, merge(self._segments.values())
            catalog = self._merged[1]
        if (
            head.commit
            and not head.journal
            and catalog.commits[-1:] != (catalog.find(head.commit.id),)
        ):
            raise self.remote.damaged(self.remote.layout.head, "does not match its catalog")
        return catalog

    def _segment(self, name: str) -> Catalog:
        return (
            self._segments.get(name)
            or self._written.get(name)
            or keys.open_sealed(self.remote, self._segment_key(name), self.keyring.master, Catalog)
        )

    def current(self, lease: Lease) -> Catalog:
        """The catalog of the lease's head."""
        with self._cache_lock:  # a segment is deleted only once no thread is reading its head
            return self.catalog(lease.head)

    def journal(self, head: Head) -> Journal:
        with self._cache_lock:
            base = self.catalog(head).commits[-1]
            unread = [commit_id for commit_id in head.journal if commit_id not in self._entries]
            failures = self._objects.read(unread, self._entries) if unread else {}
            chain = self._objects.linked(base, head.journal, self._entries, failures)
        if not chain.damage and head.commit and head.commit.id != (last := chain.last_good.id):
            key, cause = self._objects.key(head.commit.id), "the head's journal does not lead to it"
            return Journal(base, chain.entries, journal.refusal(self.remote, key, cause, last))
        return chain

    def commit_ids(self, head: Head) -> set[str]:
        """Every commit that is not known to be damaged."""
        catalog = self.catalog(head)
        sound = self.archive.listings(
            [each for each in catalog.archived if not each.damaged_at]
        ).values()
        archived = (commit for listing in sound for commit in listing.commits)
        return {*(commit.id for commit in (*catalog.commits, *archived)), *head.journal}

    def journal_packs(self, lease: Lease) -> set[str]:
        """The packs that the journal of the lease's head reaches, up to any damage."""
        with self._cache_lock:
            head = lease.head
            return self.journal(head).packs if head.journal else set()

    def forget_entries_before(self, head: Head) -> None:
        """For a reader that stays open. The owner forgets them as it makes a checkpoint."""
        with self._cache_lock:
            self._entries = {i: self._entries[i] for i in head.journal if i in self._entries}

    def newest(self, lease: Lease) -> Commit | None:
        with self._cache_lock:
            if (ref := lease.head.commit) and ref.id in self._entries:
                return self._entries[ref.id].commit
            return self.journal(lease.head).whole().last_good if ref else None

    def commits(self, lease: Lease) -> list[Commit]:
        """The checkpoints and the journal, oldest first, up to any damage in the journal."""
        with self._cache_lock:
            head = lease.head
            return [*self.catalog(head).commits, *self.journal(head).commits] if head.commit else []

    def append(
        self,
        lease: Lease,
        commit: Commit,
        previous: str,
        changes: bytes,
        data: Sequence[Sealed],
        also: Callable[[Head], Head],
        *,
        hurried: bool,
        transaction: Transaction | None = None,
        packs: Sequence[PackTable] = (),
    ) -> None:
        """Add a commit to the journal, with one upload and one swap.

        `transaction` has uploaded or resumed the `packs`, and `appending` has been held since.
        """
        key, master = self._objects.key(commit.id), self.keyring.master
        body, entry = journal.encode(master, key, commit, previous, changes, data, tuple(packs))
        size = len(body) + (transaction.uploaded_bytes if transaction else 0)

        def adopt(head: Head) -> Head:
            if head.commit_id == commit.id:
                return head
            if head.commit_id != previous:
                raise StoreUnavailable(LATE)
            if transaction:
                transaction.require_resumable(head)
            if packs:  # an earlier release would not find their chunks, and would prune them
                head = replace(head, format=FORMAT)
            totals = head.totals and replace(head.totals, bytes=head.totals.bytes + size)
            listed = (*head.journal, commit.id)
            return also(replace(head, commit=commit.ref, journal=listed, totals=totals))

        with self.appending:
            if transaction:
                transaction.finish(None)  # the swap may land unheard, so no failure undoes it now
            self.remote.put(key, body)
            with self._cache_lock:
                self._entries[commit.id] = entry
            if hurried and self._unchecked_since is None:
                self._unchecked_since = self.remote.clock.monotonic()
            lease.update(adopt, hurried=hurried)
            if transaction:
                transaction.published = True

    def check_still_there(self, *, now: bool = False) -> None:
        """After hurried swaps, check that the history still exists.

        If the bucket was emptied, a hurried swap recreates the head alone on some stores.
        """
        since = self._unchecked_since
        if since is not None and (now or self.remote.clock.monotonic() - since > _CHECK_EVERY_S):
            self.remote.fetch(f"{self.root}config")
            self._unchecked_since = None

    def delete_later(self, unreached: Iterable[str], after_s: float | None = None) -> None:
        """Readers get that long. If this process ends first, gc deletes the objects."""
        with self._cache_lock:
            due_at = self.remote.clock.monotonic() + (after_s or _READERS_S)
            self._doomed |= dict.fromkeys(unreached, due_at)

    def delete_replaced_entries(self) -> None:
        """Delete those of `delete_later` whose time has come."""
        with self._cache_lock:
            now = self.remote.clock.monotonic()
            due = [key for key, at in self._doomed.items() if at < now]
            for key in due:
                del self._doomed[key]
        self.discard(due)

    def current_catalog(self, head: Head) -> Catalog:
        return self.reading(head, self.catalog)

    def reading(self, head: Head, work: Callable[[Head], T]) -> T:
        """Run `work` for a reader that has no lease.

        If the owner removed objects meanwhile, that is not damage, so `work` runs again on the new
        head.
        """
        while True:
            catalog = None
            try:
                catalog = self.catalog(head)
                return work(head)
            except Damaged:
                seen = self.remote.read_head()
                if not seen or seen.head.history != self.id or seen.head.catalog == head.catalog:
                    raise
                if seen.head.destroyed:
                    raise Overtaken(f"{self.remote.layout.name} was destroyed meanwhile.") from None
                checkpointed, head = not set(head.journal) <= set(seen.head.journal), seen.head
                if catalog and not checkpointed and self.current_catalog(head).includes(catalog):
                    raise

    def listed(self, kind: str) -> dict[str, int]:
        """The restic files of that kind in the bucket, with their sizes, in the catalog or not."""
        entries = self.remote.store.list(f"{self.root}{kind}/")
        return {entry.key.rpartition("/")[2]: entry.size for entry in entries}

    def begin(self, catalog: Catalog) -> Transaction:
        return Transaction(self.remote, self.root, self.keyring.master, catalog)

    def rebase(self, lease: Lease, transaction: Transaction, previous: str | None) -> None:
        """Let a transaction that began without `lock` be published. The caller now holds it.

        Checkpoints and gc keep every chunk of `previous` only while that is the newest commit.
        """
        with self._cache_lock:
            head = lease.head
            if head.commit_id != previous:
                lease.check()
                raise StoreUnavailable(LATE)
            transaction.base = self.catalog(head)

    def publish(
        self,
        lease: Lease,
        transaction: Transaction,
        commit: Commit | None,
        also: Callable[[Head], Head] = lambda head: head,
        *,
        salvaging: bool = False,
        from_journal: bool = False,
    ) -> None:
        """Add the transaction's files to the catalog. `commit` replaces the journal up to itself.

        Unless `salvaging`, the commits before it are archived, and none that the head says must
        last may be among them. With `from_journal`, `commit` must still be in the journal.
        """
        with self.lock:
            base = lease.head
            catalog = self.catalog(base)
            if catalog != transaction.base:
                lease.check()
                raise StoreUnavailable(LATE)
            added, archived = transaction.finish(commit), set[str]()
            if commit and not salvaging and (found := self._archive(base, commit, transaction)):
                added, archived = replace(added, archived=found[:1]), found[1]
            merged = merge([catalog, added])
            kept = base.catalog if len(base.catalog) < MAX_SEGMENTS else ()
            names = (*kept, self._write_segment(added if kept else merged))

            def advance(head: Head) -> Head:
                transaction.require_resumable(head)
                if commit is None:
                    return also(head)
                listed = head.journal
                if from_journal and commit.id not in listed:
                    raise StoreUnavailable(LATE)
                rest = listed[listed.index(commit.id) + 1 :] if commit.id in listed else ()
                new = also(replace(head, journal=rest, commit=head.commit if rest else commit.ref))
                if new.lasting & set(listed) - {commit.id, *rest} and not salvaging:
                    raise Overtaken(
                        "A rollback or a pin was asked for during a checkpoint, which is redone."
                    )
                return new

            try:
                self._swap(lease, base, names, merged, transaction.uploaded_bytes, advance)
            except Fenced:
                self._hide_unadopted(lease.head, added)
                raise
            transaction.published = True
            if replaced := [name for name in base.journal if name not in lease.head.journal]:
                spent = [transaction.key("data", name) for name in transaction.spent_packs]
                spent += map(self._objects.key, replaced)
                self.delete_later(key for key in spent if key not in archived)
                with self._cache_lock:
                    for name in replaced:
                        self._entries.pop(name, None)

    def _archive(
        self, head: Head, checkpoint: Commit, transaction: Transaction
    ) -> tuple[ArchivedJournal, set[str]] | None:
        """Upload a listing of the commits that `checkpoint` replaces. Returns the keys to keep."""
        if head.journal[:1] in ((), (checkpoint.id,)) or not (head.upkeep.keep or Keep()).archives:
            return None
        chain = self.journal(head)
        chain = chain.through(checkpoint.id) if checkpoint.id in head.journal else chain.whole()
        archived, listing, sealed = archive.encode(
            self.keyring.master, chain.entries, checkpoint.id, set(transaction.spent_packs)
        )
        self.remote.put(self.remote.layout.listing(self.id, archived.name), sealed)
        return archived, set(self.archive.objects_of(archived.name, listing))

    def rewrite(
        self,
        lease: Lease,
        base: Head,
        catalog: Catalog,
        also: Callable[[Head], Head] = lambda head: head,
    ) -> None:
        """Replace the catalog of `base`. The caller has held `lock` since it read `base`."""
        if catalog.commits[-1].id != self.catalog(base).commits[-1].id:
            raise AssertionError("the newest checkpoint may not be forgotten")
        self._swap(lease, base, (self._write_segment(catalog),), catalog, 0, also)

    def _swap(
        self,
        lease: Lease,
        base: Head,
        names: tuple[str, ...],
        merged: Catalog,
        uploaded: int,
        also: Callable[[Head], Head],
    ) -> None:
        def adopt(head: Head) -> Head:
            if head.catalog not in (base.catalog, names):
                raise StoreUnavailable(LATE)
            if not merged.commits or head.catalog == names:
                return replace(head, catalog=names)
            if merged.archived:  # an earlier release would delete its objects
                head = replace(head, format=FORMAT)
            size = uploaded + (head.totals.bytes if head.totals else 0)
            totals = Totals(merged.count, size, merged.commits[-1].restic_id or "")
            return also(replace(head, catalog=names, totals=totals))

        lease.update(adopt)
        self.current(lease)
        self.discard(self._segment_key(name) for name in base.catalog if name not in names)

    def _write_segment(self, segment: Catalog) -> str:
        sealed = self.keyring.master.seal(msgspec.json.encode(segment))
        name = hashlib.sha256(sealed).hexdigest()
        self.remote.put(self._segment_key(name), sealed)
        self._written = {name: segment}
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
