"""Rescued copies: unsaved work, kept apart from the history and never restored unasked."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import msgspec

from backends.errors import NotFound, RidealongError
from backends.store import copy_within
from snapshots.errors import Damaged, WrongPassword
from snapshots.history.catalog import Catalog, Commit
from snapshots.history.history import History
from snapshots.history.remote import Remote
from snapshots.history.transaction import Transaction
from snapshots.repository import keys
from snapshots.repository.blob_ids import BlobIds
from snapshots.repository.layout import ID, new_id
from snapshots.repository.packs import Pack, fetch_header, read_index
from snapshots.repository.spare_packs import SparePacks

log = logging.getLogger(__name__)


class Rescue:
    """One rescued-<id> repository. It has one writer, so it needs no head."""

    def __init__(self, remote: Remote, keyring: keys.Keyring, history: str | None) -> None:
        self._remote = remote
        self._keyring = keyring
        self._history = history
        self._catalog: Catalog | None = None
        self.id = new_id()
        self._root = remote.layout.rescued(self.id)

    def begin(self) -> Transaction:
        if self._catalog is None:
            remote, own = self._remote, keys.sibling(self._keyring)
            keys.create_repository(remote, self._root, own, self._current_key_files())
            self._catalog = Catalog()
        return Transaction(self._remote, self._root, self._keyring.master, self._catalog)

    def spare_packs(self, transaction: Transaction, wanted: BlobIds) -> SparePacks:
        """The packs of earlier rescues here, and those of the history, which the store can copy.

        Of the history's chunks only the `wanted` are offered, to bound the memory. Claiming a
        pack that cannot be had raises Damaged, and the rescue must then be redone with none.
        """
        spare = SparePacks()
        with suppress(RidealongError):  # what is not offered is uploaded
            for pack in _indexed_packs(transaction):
                spare.offer(pack.blobs, partial(_claim, transaction, pack.id, _end(pack), None))
            if wanted and (source := self._sound_history()):
                for pack in _indexed_packs(source):
                    blobs = [
                        b for b in pack.blobs if b.type == "tree" or bytes.fromhex(b.id) in wanted
                    ]
                    spare.offer(blobs, partial(_claim, transaction, pack.id, _end(pack), source))
        return spare

    def _sound_history(self) -> Transaction | None:
        """The history's repository, unless it is gone or known to be damaged."""
        seen = self._remote.read_head()
        if not (seen and seen.head.has_history and seen.head.history == self._history):
            return None
        history = History(self._remote, seen.head.history, self._keyring)
        catalog = history.current_catalog(seen.head)
        damaged = seen.head.upkeep.mend or any(commit.damaged_at for commit in catalog.commits)
        return None if damaged else history.begin(catalog)

    def _current_key_files(self) -> list[bytes]:
        """The password may have been rotated since this owner started."""
        root = self._remote.layout.repository(self._history or "")
        with suppress(Damaged):
            keys.open_sealed(self._remote, f"{root}config", self._keyring.master, dict)
            return list(filter(None, keys.key_files(self._remote, root).values()))
        return []

    @property
    def expired(self) -> bool:
        """Whether gc removed this repository while its writer was still running."""
        made = self._catalog and self._catalog.commits
        return bool(made) and not list(self._remote.patient.list(f"{self._root}rescued/"))

    def publish(self, transaction: Transaction, commit: Commit) -> None:
        added = transaction.finish(commit)
        # Each record lists all that its copy needs. It is written last, because a copy without a
        # record does not count.
        record = Catalog((commit,), added.snapshots, transaction.base.index | added.index)
        sealed = self._keyring.master.seal(msgspec.json.encode(record))
        self._remote.put(f"{self._root}rescued/{commit.id}", sealed)
        self._catalog = record


def _indexed_packs(transaction: Transaction) -> Iterator[Pack]:
    for name in transaction.base.index:
        yield from read_index(transaction, name)


def _end(pack: Pack) -> int:
    return sum(blob.length for blob in pack.blobs)


def _claim(own: Transaction, name: str, header_at: int, source: Transaction | None) -> Pack | None:
    """Check that the rescue has a pack, after copying it if there is a `source`.

    A failed rescue does not delete its copies: the delete could land after the next one's copy.
    """
    try:
        if source:
            copy_within(own.remote.patient, source.key("data", name), own.key("data", name))
        pack = fetch_header(own, name, header_at)
    except NotFound:
        pack = None
    except RidealongError as error:
        raise Damaged(f"The store did not copy a pack: {error}") from error
    if pack is None:
        raise Damaged(f"The pack {name} is missing or damaged.")
    return pack if source else None


def list_rescued(remote: Remote, keyring: keys.Keyring | None) -> list[tuple[Commit, Transaction]]:
    """Every rescued copy, each with a transaction to read it through."""
    found = []
    for entry in remote.patient.list(remote.layout.prefix("rescued")):
        rescue = remote.layout.folder_id("rescued", entry.key)
        if rescue and re.fullmatch(f".*{rescue}/rescued/{ID}", entry.key):
            root = remote.layout.rescued(rescue)
            try:
                master = keys.unlock(remote, root, keyring).master
                record = keys.open_sealed(remote, entry.key, master, Catalog)
            except (Damaged, WrongPassword) as error:
                if keyring is None:  # so there is no history, and this may be all there is
                    raise
                log.warning("A rescued copy is left out: %s", error)
            else:
                found += [(c, Transaction(remote, root, master, record)) for c in record.commits]
    return found
