"""A save that fails goes on from the packs that it uploaded, but only while they are safe."""

import dataclasses
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from backends.clock import Clock
from backends.errors import AccessDenied, StoreUnavailable
from sidecar.maintenance import Maintenance, Schedule
from snapshots.errors import Fenced, NotConsistent
from snapshots.history.head import GcRequest, Keep, in_new_gc_cycle
from snapshots.history.history import History
from snapshots.history.lease import Lease
from snapshots.repository import packs
from snapshots.repository.upload_log import SAVE_LOG
from snapshots.save import limits
from tests.support import trees
from tests.support.memory import MemoryStore
from tests.support.node import Node
from tests.support.remotes import claim, memory_remote

PACK = 128 << 10
BIG = random.Random(1).randbytes(16 * PACK)


class Link(MemoryStore):
    """Counts the bytes of packs, and calls `before` ahead of each write."""

    def __init__(self, clock):
        super().__init__(clock)
        self.sent, self.before = 0, lambda key: None

    def _write(self, key, data):
        with self._lock:
            self.before(key)
            self.sent += len(data) * ("/data/" in key)
            super()._write(key, data)

    @contextmanager
    def failing(self, error, when, *, at="/"):
        """From when `when` is true of a key, the writes to keys with `at` in them fail."""

        def fail(key):
            if at in key:
                raise error("injected")

        def watch(key):
            if when(key):
                self.before = fail
                fail(key)

        self.before = watch
        with pytest.raises(error):
            yield
        self.before = lambda key: None

    def packs(self):
        return {key for key in self.objects if "/data/" in key}


class Joined(ThreadPoolExecutor):
    """An upload that a failed save left running would otherwise land after the outage, or not."""

    def shutdown(self, wait=True, **options):
        super().shutdown(wait=True, **options)


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "ThreadPoolExecutor", Joined)
    monkeypatch.setattr(packs, "PACK_BYTES", PACK)
    monkeypatch.setattr(limits, "SPILL_BYTES", PACK)
    remote = dataclasses.replace(memory_remote(Clock()), store=Link(Clock()), patience_s=0)
    node = Node(remote, tmp_path / "node")
    node.link = remote.store
    trees.write(node.folder, {"small": "x"})
    node.save()
    trees.write(node.folder, {"big": BIG})
    yield node
    node.engine.close()


def interrupt(node, share=0.7, error=StoreUnavailable, at="/"):
    """Returns the packs that the failed save left."""
    link, before = node.link, node.link.packs()
    with link.failing(error, lambda _: link.sent > share * len(BIG), at=at):
        node.save()
    return link.packs() - before


def finish(node):
    """Returns all that was sent, as a share of the file."""
    node.save()
    assert trees.describe(node.copy()) == trees.describe(node.folder)
    return node.link.sent / len(BIG)


@pytest.mark.parametrize("killed", [False, True])
def test_no_pack_is_sent_twice_however_often_a_save_fails(node, killed):
    for share in (0.2, 0.5, 0.8):
        interrupt(node, share)
        if killed:
            node.restart()
    assert finish(node) < 1.05
    assert not (node.state.path / SAVE_LOG).exists()
    node.collect(Keep(0, 0, 0, 0))
    assert "no errors were found" in node.stock_restic("check", "--read-data")


def test_refused_credentials_lose_no_progress(node):
    interrupt(node, error=AccessDenied)
    assert finish(node) < 1.05


def test_a_file_that_changed_meanwhile_is_saved_as_it_is_now(node):
    interrupt(node)
    trees.write(node.folder, {"big": b"new" + BIG[PACK:]})
    assert finish(node) < 1.05


@pytest.mark.parametrize("engine", ["native", "restic"])
def test_a_failed_swap_leaves_nothing_to_send_and_stock_restic_nothing_to_repair(node, engine):
    node.restart(engine=engine)
    with node.link.failing(StoreUnavailable, lambda key: "/catalog/" in key):
        node.save()
    assert finish(node) < 1.05
    assert "repair" not in node.stock_restic("check", "--read-data")


def test_a_checkpoint_resumes_too(node, monkeypatch):
    monkeypatch.setattr(limits, "SPILL_BYTES", 2 * len(BIG))
    assert node.save().kind == "journal"
    with node.link.failing(StoreUnavailable, lambda _: node.link.sent > len(BIG) / 2):
        node.checkpoint()
    node.restart()
    node.checkpoint()
    assert 1 < finish(node) < 1.05


@pytest.mark.parametrize("by", ["its owner", "another owner", "an earlier release"])
def test_no_pack_is_reused_after_a_gc_whose_deletes_may_still_land(node, monkeypatch, by):
    left, late = interrupt(node), []
    with monkeypatch.context() as patch:
        patch.setattr(node.link, "delete", late.append)
        if by == "an earlier release":
            node.lease.update(lambda head: replace(head, gc_cycle=None))
            late += left
        elif by == "another owner":
            node.successor().collect(Keep())
            node.lease = Lease.take(node.remote, node.remote.read_head(), claim("node"))
        else:
            node.collect(Keep())
    assert left <= set(late)
    node.save()
    for key in late:
        node.link.delete(key)
    finish(node)


def test_packs_that_a_stock_prune_took_or_that_were_cut_short_are_sent_again(node):
    gone, short, *_ = interrupt(node)
    node.link.delete(gone)
    node.link.objects[short] = node.link.objects[short][:-1]
    assert 1.1 < finish(node) < 1.25


def test_a_reused_pack_that_goes_during_the_save_is_not_committed(node):
    gone, *_ = interrupt(node)
    node.link.before = lambda _: node.link.delete(gone)
    with pytest.raises(StoreUnavailable, match="deleted a pack"):
        node.save()
    assert finish(node) < 1.15


def test_a_resumed_save_is_not_committed_in_another_cycle(node):
    def change_cycle(_):
        node.link.before = lambda _: None
        node.lease.update(in_new_gc_cycle)

    interrupt(node)
    node.link.before = change_cycle
    with pytest.raises(StoreUnavailable, match="gc began"):
        node.save()
    finish(node)


@pytest.mark.parametrize(
    ("overdue_h", "idle_h", "asked", "waits"),
    [(1, 0, False, True), (25, 0, False, False), (1, 2, False, False), (1, 0, True, False)],
)
def test_a_scheduled_gc_waits_a_while_for_an_unfinished_save(node, overdue_h, idle_h, asked, waits):
    interrupt(node)
    os.utime(node.state.path / SAVE_LOG, (0, time.time() - idle_h * 3600))
    if asked:
        request = GcRequest("0" * 16, Keep())
        node.lease.update(lambda head: replace(head, upkeep=replace(head.upkeep, asked=request)))
    clock = node.remote.clock
    calendar = SimpleNamespace(due_at=lambda *_: clock.now() - timedelta(hours=overdue_h))
    schedule = Schedule(calendar, None, 0, False)
    maintenance = Maintenance(schedule, Keep(), clock, None, node.state, None, Mock(), None)
    maintenance._gc = Mock()
    maintenance.step(node.worker(), node.lease)
    assert maintenance._gc.called != waits


def test_a_save_that_is_refused_takes_back_its_packs_and_never_reuses_them(node, monkeypatch):
    log, late = node.state.path / SAVE_LOG, []
    with monkeypatch.context() as patch:
        patch.setattr(node.link, "delete", late.append)
        patch.setattr(type(log), "unlink", lambda _: None)  # as if a power cut brought it back
        left = interrupt(node, error=NotConsistent, at="/data/")
    assert left == set(late)
    node.restart()
    node.save()
    for key in late:
        node.link.delete(key)
    finish(node)


def test_a_fenced_owner_leaves_its_packs_since_a_copy_of_its_disk_may_resume(node):
    left = interrupt(node)
    node.successor()
    with pytest.raises(Fenced):
        node.save()
    assert left < node.link.packs()


def test_a_log_that_is_garbled_or_cannot_be_written_only_costs_uploads(node):
    interrupt(node, 0.3)
    (log := node.state.path / SAVE_LOG).write_bytes(b"\0\xff\n" + log.read_bytes()[:-20])
    node.restart()
    log.unlink()
    log.mkdir()
    interrupt(node, 0.8)
    assert finish(node) < 1.2


def test_only_a_whole_repository_of_the_same_disk_is_continued():
    remote = memory_remote()
    head = Lease.take(remote, None, claim("first")).head

    def continued(holder=head.lease.holder):
        return History.unfinished(remote, remote.read_head(), holder)

    assert not continued()
    history = History.create(remote, head.history)
    assert continued().keyring == history.keyring
    assert not continued("1" * 16)
    remote.store.delete(f"{history.root}config")
    assert not continued()
