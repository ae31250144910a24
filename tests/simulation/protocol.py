"""Owners and a gc that run the real head, lease, journal, checkpoint and clean-up code.

The volume is a file list in memory. Each commit adds one file, so a restore shows which commits it
holds. restic is a process, so a stand-in does its part: dropping packs that no index lists.

A large commit also adds a file that is the same in each attempt, so that it can resume. Each owner
starts from a copy of the last one's upload log, as after a kill, though that one may still run.
A large commit is a checkpoint, or a journal commit that spans packs.
"""

import hashlib
import shutil
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

from msgspec.structs import replace

from backends.errors import RidealongError, StoreUnavailable
from snapshots.errors import Damaged, Fenced, NotConsistent, Overtaken
from snapshots.history import delta, journal, reader, records
from snapshots.history import head as head_format
from snapshots.history.catalog import Catalog, Commit
from snapshots.history.file_list import Draft, FileList
from snapshots.history.head import Keep, MaintenanceState
from snapshots.history.history import History
from snapshots.history.lease import Lease, wait_left_s
from snapshots.history.remote import Remote
from snapshots.history.resume import resuming, spanning
from snapshots.maintenance.collect import collect
from snapshots.repository import keys
from snapshots.repository.crypto import CipherKey
from snapshots.repository.layout import Layout, new_id
from snapshots.repository.packs import PackWriter, read_index
from snapshots.repository.upload_log import UploadLog
from snapshots.save import checkpoint
from snapshots.save.native import jobs
from tests.simulation.standby import Standby
from tests.simulation.world import World
from tests.support.memory import MemoryStore
from tests.support.remotes import claim
from volumes.volume import SavedVolume

LAYOUT = Layout("app")
MASTER = CipherKey.from_bytes(bytes(range(64)))
KEYRING = keys._configured(keys.Keyring(MASTER, b"key"), 1)
THREADED = ("volumes.host.pools", "snapshots.history.locator", "snapshots.repository.packs")
STEPS = {"journal": 8, "large": 5, "span": 6, "fold": 3, "gc": 4, "stock prune": 1}


class InlinePool:
    """So that the seed alone decides the order of calls."""

    def __init__(self, *_):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def shutdown(self, **_):
        pass

    def map(self, work, items):
        return list(map(work, items))

    def submit(self, work, *arguments):
        future = Future()
        future.set_result(work(*arguments))
        return future


def nothing():
    pass


def remote_of(store, clock):
    return Remote(store, LAYOUT, clock, 0.1, b"")


def record(mode, content=b""):
    start = records.begin(records.SIGNATURE.pack(mode, 0, 0, 1, 0, len(content), 0, 0, 0))
    digest = hashlib.sha256(content).digest()
    return start + (records.CHUNK.pack(digest, len(content), bytes(16)) if content else b"")


class Pruner:
    def __init__(self, history):
        self.history, self.check = history, nothing

    @contextmanager
    def session(self, transaction):
        def prune(command):
            listed = {
                p.id for name in transaction.base.index for p in read_index(transaction, name)
            }
            for name in transaction.files("data").keys() - listed:
                transaction.delete("data", name)

        yield SimpleNamespace(require=prune)


def drafted(tree, history, lease, lasting):
    name, draft = new_id(), Draft(tree)
    draft.put(b"data", record(0o40755))
    files = [file.encode() for file in (name, *lasting)]
    for file in files:
        draft.put(b"data/" + file, record(0o100644, file))
    volumes = (SavedVolume("data", "/data", *draft.totals[b"data"]),)
    head, now = lease.head, history.remote.clock.now()
    commit = Commit(name, now, "journal", "consistent", None, head.owner, head.epoch, volumes)
    return draft, commit, jobs.seal(MASTER, b"".join(files), list(map(len, files)))


def commit_onto(
    tree, previous, history, lease, uploads=None, lasting=(), failure=None, also=lambda head: head
):
    """Returns the new commit's id, which is also a file's name and content, and if it resumed.

    With `uploads` it is a checkpoint, which raises any `failure` just before it would publish.
    """
    (draft, commit, data), head, resumed = drafted(tree, history, lease, lasting), lease.head, False
    if uploads:
        entries = history.journal(head).whole().entries if head.journal else ()
        with (
            resuming(history, lease, uploads, undo=True) as (transaction, spare),
            PackWriter(transaction, spare) as writer,
        ):
            resumed = spare.use("data", data[-1][0].hex())
            for blob_id, sealed, plain in data:
                writer.add("data", blob_id.hex(), sealed, plain)
            snapshot = checkpoint.SnapshotWriter(transaction, writer, nothing)
            commit, _ = snapshot.write(draft.onto(tree.frozen()), commit, None, entries)
            if failure:
                raise failure
            history.publish(lease, transaction, commit, also)
    else:
        changes = journal.pack_changes(list(delta.changes(draft)))
        history.append(lease, commit, previous, changes, data, also, hurried=True)
    draft.adopt()
    return commit.id, resumed


def span_onto(tree, previous, history, lease, uploads, lasting, failure):
    """Like `commit_onto`, with the chunks in a pack. Half of the packs are mostly dead."""
    draft, commit, data = drafted(tree, history, lease, lasting)
    with (
        spanning(history, lease, uploads) as (transaction, spare),
        PackWriter(transaction, spare, hold=100) as writer,
    ):
        resumed = spare.use("data", data[-1][0].hex())
        for blob_id, sealed, plain in data:
            writer.add("data", blob_id.hex(), sealed, plain)
        if int(commit.id, 16) % 2:
            writer.add("data", "00" * 32, bytes(500), 0)
        packs = writer.held_packs()
        if failure:
            raise failure
        changes = journal.pack_changes(list(delta.changes(draft)))
        how = {"hurried": True, "transaction": transaction, "packs": packs}
        history.append(lease, commit, previous, changes, [], lambda head: head, **how)
        if not int(commit.id, 16) % 3:  # the store's own faults bring this about too seldom
            raise StoreUnavailable("It landed unheard.")
    draft.adopt()
    return commit.id, resumed


class Simulation:
    KEEP = Keep(recent_s=0)  # an archive would put off the deletes that the rules guard against

    def __init__(self, seed, folder, store_type=MemoryStore):
        self.world = world = World(seed, store_type)
        self.acknowledged, self.commits, self.epoch = set(), 0, 0
        self.resumed, self._folder, self._last_log = 0, folder, None
        self._large = 0  # names the file that large commits try to add
        self._plain = remote_of(world.store, world.clock)
        lease = Lease.take(self._plain, None, claim("first"))
        history = History(self._plain, lease.head.history, KEYRING)
        self.acknowledged.add(commit_onto(FileList(), None, history, lease, UploadLog())[0])
        lease.release(0, lambda head: replace(head, upkeep=MaintenanceState(self.KEEP)))
        self._newest, self._reach = lease.head.commit.id, None
        world.after_write = self._check
        for number in range(3):
            world.add(f"owner-{number}", self._own)
        world.add("gc", self._collect_alone)

    def policy(self):
        return Keep(0, 0, 0, 0)

    def after_a_checkpoint(self, history, lease):
        pass

    def run(self):
        self.world.run()
        self._check_restorable()

    def run_with_a_standby(self):
        def history(remote):
            return History(remote, self._plain.read_head().head.history, KEYRING)

        def follow(actor):
            standby.follow(history(remote_of(actor, actor)), self.acknowledged)

        with closing(Standby(self._folder / "standby", self.world.clock)) as standby:
            self.world.add("follower", follow)
            self.run()
            standby.take_over(history(self._plain), self.acknowledged)
        self.followed = standby.steps

    def _own(self, actor):
        remote, chance, lease = remote_of(actor, actor), self.world.chance, None
        terms = claim(actor.name, actor.name[-1])
        while lease is None:
            with suppress(StoreUnavailable):
                seen = remote.read_head()
                actor.sleep(min(wait_left_s(seen, terms, 0), 30))
                if chance.random() < 0.4:  # safety must not rest on the lease having expired
                    lease = Lease.take(remote, seen, terms)
        history, tree, tip = History(remote, lease.head.history, KEYRING), None, None
        uploads = self._inherit_log()
        for _ in range(7):
            try:
                if tree is None:
                    lease.update(lambda head: head)
                    chain = history.journal(lease.head).whole()
                    found = reader.open_commit(
                        history.begin(history.current(lease)), chain, nothing
                    )
                    tree, tip = found.file_list, found.commit.id
                step = chance.choices(list(STEPS), STEPS.values())[0]
                if step == "gc":
                    collect(Pruner(history), lease, self.policy())
                elif step == "stock prune":
                    self._prune_between_saves(lease)
                elif step == "fold" and tip in lease.head.journal:
                    checkpoint.checkpoint_file_list(
                        history, lease, tree, history.newest(lease), None, nothing
                    )
                    self.after_a_checkpoint(history, lease)
                    actor.sleep(601)
                    history.delete_replaced_entries()
                else:
                    lasting = [f"large-{self._large}"] if step in ("large", "span") else []
                    failure = chance.choice([None, None, StoreUnavailable, NotConsistent])
                    log = uploads if lasting else None
                    make = span_onto if step == "span" else commit_onto
                    tip, resumed = make(tree, tip, history, lease, log, lasting, failure)
                    self.acknowledged.update([tip, *lasting])
                    self.commits += 1
                    self.resumed += resumed
                    self._large += len(lasting)
            except (StoreUnavailable, Overtaken, NotConsistent):
                tree = None
            except Fenced:
                return
            except Damaged:
                # Only a former owner may find things gone, since its successor cleans up.
                assert self.epoch > lease.head.epoch or lease.fenced, "an owner found damage"
                return
        with suppress(RidealongError):
            lease.release(0)

    def _inherit_log(self):
        path = self._folder / new_id()
        if self._last_log and self._last_log.exists():
            shutil.copy(self._last_log, path)
        self._last_log = path
        return UploadLog(path)

    def _prune_between_saves(self, lease):
        """During a save, or to the journal's packs, it does harm that only the audit finds."""
        if lease.head.epoch == self.epoch:
            history = History(self._plain, lease.head.history, KEYRING)
            transaction = history.begin(Catalog(index=history.listed("index")))
            with Pruner(history).session(transaction) as session:
                session.require("prune")
            for name in transaction.deleted["data"] - history.journal_packs(lease):
                self.world.store.delete(transaction.key("data", name))

    def _collect_alone(self, actor):
        remote = remote_of(actor, actor)
        for _ in range(2):
            with suppress(RidealongError):
                actor.sleep(1)
                if lease := Lease.borrow(remote, remote.read_head()):
                    history = History(remote, lease.head.history, KEYRING)
                    collect(Pruner(history), lease, self.policy())

    def _check(self, key, actor):
        assert actor.name != "follower", "a follower wrote to the store"
        objects = self.world.store.objects
        if key == LAYOUT.head:
            head = head_format.decode(objects[key], key)
            assert head.epoch >= self.epoch, "a former owner's swap was accepted"
            if head.commit.id != self._newest:
                assert head.owner == actor.name, "a former owner's commit was accepted"
            self.epoch, self._newest = head.epoch, head.commit.id
            if (reach := (head.catalog, head.journal, head.commit)) == self._reach:
                return
            self._reach = reach
        elif key in objects:
            return  # an upload under a new name harms nothing
        self._check_restorable()

    def _check_restorable(self):
        head = self._plain.read_head().head
        history = History(self._plain, head.history, KEYRING)
        try:
            chain = history.journal(head).whole()
            found = reader.open_commit(history.begin(history.catalog(head)), chain, nothing)
            ids = [records.chunk_ids(file)[0] for file in found.file_list.folders[b"data"].values()]
            held = {content.decode() for _, content, _, _ in found.locator.opened(ids)}
        except Damaged as error:
            raise AssertionError(f"the head is not restorable: {error}") from None
        assert held >= self.acknowledged, "an acknowledged commit was lost"
