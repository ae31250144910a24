"""A commit whose chunks are in packs that only the journal lists."""

import dataclasses
import itertools
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from backends.clock import Clock
from backends.errors import StoreUnavailable
from sidecar.audit import Audit
from snapshots.errors import Damaged, NotConsistent
from snapshots.history import head as head_format
from snapshots.history import history as history_module
from snapshots.history.head import Keep, MaintenanceState, in_new_gc_cycle
from snapshots.history.history import History
from snapshots.maintenance.repair import repair
from snapshots.maintenance.verify import Depth, verify
from snapshots.repository import packs
from snapshots.repository.upload_log import SAVE_LOG
from snapshots.save import limits
from snapshots.save.native import committer, copies
from snapshots.save.native.sink import Sink
from tests.snapshots.save.test_resume import Joined, Link
from tests.support import trees
from tests.support.node import Node
from tests.support.remotes import memory_remote
from tests.support.waiting import PATIENCE_S, until
from volumes.errors import NewerFormat
from volumes.volume import SavedVolume

PACK = 128 << 10
SIZE = 48 * PACK
EDIT = 3 * PACK


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "ThreadPoolExecutor", Joined)
    monkeypatch.setattr(packs, "PACK_BYTES", PACK)
    monkeypatch.setattr(limits, "SPILL_BYTES", PACK)
    monkeypatch.setattr(history_module, "_READERS_S", -1)
    remote = dataclasses.replace(memory_remote(Clock()), store=Link(Clock()), patience_s=0)
    node = Node(remote, tmp_path / "node")
    node.link, node.seeds = remote.store, itertools.count()
    trees.write(node.folder, {"db": random.Random("db").randbytes(SIZE), "other/small": "x"})
    node.save()
    node.link.sent = 0
    yield node
    node.engine.close()


def edit(node, at=0, size=EDIT):
    with (node.folder / "db").open("r+b") as file:
        os.pwrite(file.fileno(), random.Random(next(node.seeds)).randbytes(size), at)


def span(node, at=0):
    """Returns the keys of the commit's packs."""
    edit(node, at)
    assert node.save().kind == "journal"
    entry = node.history.journal(node.lease.head).entries[-1]
    assert entry.packs
    return {node.begin().key("data", pack.name) for pack in entry.packs}


def indexed(node):
    transaction = node.begin()
    listed = (p for name in transaction.base.index for p in packs.read_index(transaction, name))
    return {transaction.key("data", pack.id) for pack in listed}


def assert_restores(node):
    cached, node.history = node.history, History(node.remote, node.history.id, node.history.keyring)
    assert trees.describe(node.copy()) == trees.describe(node.folder)
    node.history = cached


def assert_clean_after_a_checkpoint(node):
    node.checkpoint()
    node.history.delete_replaced_entries()
    assert_restores(node)
    said = node.stock_restic("check", "--read-data")
    assert "no errors were found" in said
    assert "repair" not in said
    return said


def test_it_writes_no_index_and_only_a_reader_of_format_2_opens_it(node, monkeypatch):
    edit(node, size=100)
    node.save()
    assert node.lease.head.format == 1
    index = node.history.listed("index")
    span(node)
    assert node.history.listed("index") == index
    assert_restores(node)
    node.checkpoint()
    monkeypatch.setattr(head_format, "FORMAT", 1)
    with pytest.raises(NewerFormat, match="Upgrade"):
        node.remote.read_head()


@pytest.mark.parametrize("why", ["a large share", "too many chunks", "a resend", "a loss"])
def test_it_is_a_checkpoint_for(node, monkeypatch, why):
    span(node, SIZE // 2)
    edit(node, size=SIZE // 4 if why == "a large share" else EDIT)
    if why == "too many chunks":
        monkeypatch.setattr(committer, "MOST_PACKED_CHUNKS", 10)
    elif why == "a resend":
        node.engine.distrust_history()
    elif why == "a loss":
        os.truncate(node.folder / "db", SIZE // 4)
    assert node.save().kind == "checkpoint"
    assert_clean_after_a_checkpoint(node)


@pytest.mark.parametrize("restarted", [False, True])
def test_a_checkpoint_indexes_live_packs_and_deletes_those_that_it_copies(node, restarted):
    node.lease.update(lambda head: replace(head, upkeep=MaintenanceState(Keep(recent_s=0))))
    live, dead = span(node, SIZE // 2), span(node)
    edit(node, PACK // 4, EDIT + PACK // 2)  # leaves a chunk or two of the first pack
    node.save()
    if restarted:
        node.restart()
        node.save()
    before = node.link.sent
    said = assert_clean_after_a_checkpoint(node)
    assert node.link.sent - before < PACK
    assert live <= indexed(node) == node.link.packs()
    assert not dead & node.link.packs()
    assert "additional files" not in said


def test_commits_go_on_during_a_checkpoint_and_a_gc_that_waits_for_it(node):
    span(node)
    began, go_on = threading.Event(), threading.Event()

    def check():
        began.set()
        assert go_on.wait(PATIENCE_S)

    with ThreadPoolExecutor(2) as pool:
        try:
            work = [pool.submit(node.engine.checkpoint, node.history, node.lease, check, last=True)]
            assert began.wait(PATIENCE_S)
            work.append(pool.submit(node.collect, Keep(0, 0, 0, 0)))
            until(lambda: node.history.lock._waiters)
            span(node, SIZE // 2)
            assert not any(each.done() for each in work)
        finally:
            go_on.set()
        for each in work:
            each.result()
    assert len(node.lease.head.journal) == 1
    assert_restores(node)
    node.checkpoint()
    assert "no errors were found" in node.stock_restic("check", "--read-data")


def test_gc_waits_for_a_commit_whose_packs_it_listed(node, monkeypatch):
    append, collecting = node.history.append, []

    def late(*arguments, **options):
        collecting.append(pool.submit(node.collect, Keep(0, 0, 0, 0)))
        until(lambda: node.history.appending._waiters)
        append(*arguments, **options)

    monkeypatch.setattr(node.history, "append", late)
    with ThreadPoolExecutor(1) as pool:
        span(node)
        collecting[0].result()
    assert_restores(node)


@pytest.mark.parametrize("readable", [True, False])
def test_gc_keeps_the_journals_packs(node, readable):
    edit(node, size=100)
    first = node.remote.layout.journal(node.history.id, node.save().id)
    own, good = span(node), node.link.objects[first]
    if not readable:
        node.link.objects[first] = b"garbled"
    node.history = History(node.remote, node.history.id, node.history.keyring)
    node.collect(Keep(0, 0, 0, 0))
    assert own <= node.link.packs()
    node.link.objects[first] = good
    assert_restores(node)


def fail_before_the_swap(node):
    edit(node)
    with node.link.failing(StoreUnavailable, lambda key: "/journal/" in key):
        node.save()


@pytest.mark.parametrize("killed", [False, True])
def test_it_resumes(node, killed):
    fail_before_the_swap(node)
    sent = node.link.sent
    if killed:
        node.restart()
    assert node.save().kind == "journal"
    assert node.link.sent == sent
    assert not (node.state.path / SAVE_LOG).exists()
    assert_restores(node)
    assert_clean_after_a_checkpoint(node)


def test_resumed_packs_are_not_committed_in_another_cycle(node):
    def change_cycle(_):
        node.link.before = lambda _: None
        node.lease.update(in_new_gc_cycle)

    fail_before_the_swap(node)
    node.link.before = change_cycle
    with pytest.raises(StoreUnavailable, match="gc began"):
        node.save()


@pytest.mark.parametrize("error", [StoreUnavailable, NotConsistent])
def test_packs_of_a_commit_that_landed_unheard_are_neither_undone_nor_resumed(
    node, monkeypatch, error
):
    update = node.lease.update

    def unheard(*arguments, **options):
        monkeypatch.setattr(node.lease, "update", update)
        update(*arguments, **options)
        raise error("injected")

    log, db = node.state.path / SAVE_LOG, node.folder / "db"
    edit(node)
    monkeypatch.setattr(node.lease, "update", unheard)
    with pytest.raises(error):
        node.save()
    assert_restores(node)
    logged, content = log.read_bytes(), db.read_bytes()
    span(node)
    node.checkpoint()  # those packs are dead now, and wait for their delete
    log.write_bytes(logged)  # as if a power cut brought it back
    node.restart()
    db.write_bytes(content)
    node.save()
    node.history.delete_replaced_entries()
    assert_restores(node)


def test_a_save_does_not_become_a_checkpoint_over_one_that_landed_late(node, monkeypatch):
    flush = packs.PackWriter.flush

    def land(writer):
        monkeypatch.setattr(packs.PackWriter, "flush", flush)
        late = replace(node.catalog.commits[-1], id="0" * 16)
        node.history.publish(node.lease, node.begin(), late)

    edit(node, size=SIZE // 4)
    monkeypatch.setattr(packs.PackWriter, "flush", land)
    with pytest.raises(StoreUnavailable, match="landed late"):
        node.save()
    node.save()
    assert_restores(node)


@pytest.mark.parametrize("harm", ["deleted", "altered"])
def test_verify_finds_a_damaged_pack_and_a_repair_adopts_none(node, harm):
    def save_everything():
        node.engine.distrust_history()
        node.save()

    own = span(node)
    verify(node.worker(), node.lease.head, Depth(0))
    if harm == "deleted":
        node.link.delete(min(own))
    else:
        node.link.objects[min(own)] = bytes(40) + node.link.objects[min(own)][40:]
    with pytest.raises(Damaged, match=f"{min(own)}.*last good commit"):
        verify(node.worker(), node.lease.head, Depth(0))
    repair(node.worker(), node.lease, save_everything)
    assert not own & indexed(node)
    assert_clean_after_a_checkpoint(node)


def test_no_pack_is_indexed_unread_while_a_repair_is_wanted(node):
    own = span(node)
    node.lease.update(lambda head: replace(head, upkeep=replace(head.upkeep, mend=True)))
    assert_clean_after_a_checkpoint(node)
    assert not own & indexed(node)


def test_a_missing_pack_stops_a_checkpoint_and_the_audit_finds_it_at_any_age(node):
    audit, own = Audit(node.remote.clock, Mock(), lambda: None), span(node)
    for _ in range(3):
        audit._due_at = 0
        audit.run_if_due(node.history, node.lease)
    assert not audit.finding.is_set()
    node.link.delete(min(own))
    with pytest.raises(Damaged, match=min(own)):
        node.checkpoint()
    audit.run(node.history, node.lease)
    assert audit.finding.is_set()
    node.engine.distrust_history()
    node.save()
    assert_restores(node)


def test_the_file_list_lets_go_of_the_checkpoints_old_records(node):
    span(node)
    assert node.engine._committer.last_commit.snapshot_trees.folders.keys() == {b"data/other"}


@pytest.mark.parametrize(("edited", "searches"), [(0, 1), (2 * EDIT, 0)])
def test_edits_in_place_start_no_search_for_copies(node, monkeypatch, edited, searches):
    begin = Sink.__init__

    def with_edits(sink, *arguments):
        begin(sink, *arguments)
        sink.edited_bytes = edited

    monkeypatch.setattr(Sink, "__init__", with_edits)
    monkeypatch.setattr(copies, "chunk_ids", search := Mock(wraps=copies.chunk_ids))
    trees.write(node.folder, {"new": random.Random("new").randbytes(EDIT)})
    node.save()
    assert search.call_count == searches


def test_a_search_that_becomes_worthwhile_after_the_spill_is_made(node, monkeypatch):
    monkeypatch.setattr(copies, "_BYTES_PER_STEP", 2000)  # about four packs for this volume
    (node.folder / "copy").write_bytes(b"shifted" + (node.folder / "db").read_bytes())
    node.save()
    assert PACK < node.link.sent < SIZE / 3
    assert_restores(node)


@pytest.mark.parametrize(
    ("size", "spill", "entries", "due", "most"),
    [
        (1 << 20, 8 << 20, 600, 64 << 20, 1000),
        (100 << 20, 8 << 20, 600, 400 << 20, 1000),
        (10**10, 1 << 20, 986, 10**10 // 8, 3288),
        (1 << 40, 1 << 20, 3000, 1 << 37, 10_000),
    ],
)
def test_the_limits_scale_with_the_data(size, spill, entries, due, most):
    found = limits.limits_for([SavedVolume("data", "/data", 1, 2 * size, holes=size)])
    assert (found.spill_bytes, found.due_entries, found.due_bytes) == (spill, entries, due)
    assert found.most_entries == most
