"""Commits that a checkpoint has replaced stay readable, within the policy."""

import itertools
import os
import random
from datetime import timedelta

import pytest
from msgspec.structs import replace

from initrestore.export import Filter, export
from ridealong.logs import progress_lines
from snapshots.errors import Damaged, NoSuchSnapshot, Overtaken
from snapshots.history import head as head_format
from snapshots.history.archive import Archive
from snapshots.history.head import Keep
from snapshots.load.commits import SavedCommits
from snapshots.maintenance import gc, pins
from snapshots.maintenance.repair import repair
from snapshots.maintenance.thinning import thin
from snapshots.maintenance.verify import Depth, verify
from snapshots.repository import packs
from snapshots.save import limits
from tests.support import trees
from tests.support.node import Node
from tests.support.remotes import memory_remote
from volumes.errors import NewerFormat

PACK = 64 << 10
SIZE = 32 * PACK
NOTHING = Keep(0, 0, 0, 0)
RECENT_ONLY = Keep(hourly=0, daily=0, weekly=0)


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", PACK)
    monkeypatch.setattr(limits, "SPILL_BYTES", PACK)
    node = Node(memory_remote(), tmp_path / "node")
    node.seeds, node.held, node.objects = itertools.count(), {}, node.remote.store.objects
    trees.write(node.folder, {"db": random.Random("db").randbytes(SIZE)})
    commit(node, 0)
    yield node
    node.engine.close()


def commit(node, size, at=0):
    """Beyond PACK, it spans packs."""
    node.remote.clock.advance(1)
    with (node.folder / "db").open("r+b") as file:
        os.pwrite(file.fileno(), random.Random(next(node.seeds)).randbytes(size), at)
    made = node.save()
    node.held[made.id] = (node.folder / "db").read_bytes()
    return made


def stretch(node):
    """Its packs end up dead, half live and live."""
    made = [commit(node, *edit) for edit in [(99,), (3 * PACK,), (3 * PACK,), (PACK // 2,), (9,)]]
    node.checkpoint()
    return made


def content(node, at):
    folder = node.home / f"export-{next(node.seeds)}"
    export(node.remote, folder, at, progress_lines, Filter())
    return (folder / "db").read_bytes()


def listed(node):
    return [each.id for each in reversed(SavedCommits(node.remote).commits())]


def require_all_readable(node):
    assert all(content(node, commit_id) == node.held[commit_id] for commit_id in listed(node))


def let_readers_finish(node):
    node.remote.clock.advance(601)
    node.history.delete_replaced_entries()


def thinned(node, keep):
    node.lease.update(lambda head: head)
    gone = thin(node.history, node.lease, keep, lambda: None)
    let_readers_finish(node)
    return gone


def test_every_recent_commit_outlasts_checkpoints_and_a_prune_that_rewrites_packs(node):
    made = stretch(node) + stretch(node)
    commit(node, 3 * PACK)
    node.checkpoint()
    let_readers_finish(node)
    node.collect(RECENT_ONLY)

    assert listed(node) == list(node.held)
    assert node.lease.head.totals.commits == len(node.held)
    require_all_readable(node)
    for each in made:
        assert content(node, each.time + timedelta(seconds=0.9)) == node.held[each.id]
    verify(node.worker(), node.lease.head, Depth(1))
    node.stock_restic("check", "--read-data")


def test_the_release_refuses_an_archive_and_reads_a_history_that_keeps_none(node, monkeypatch):
    def keep(policy):
        node.lease.update(lambda head: replace(head, upkeep=replace(head.upkeep, keep=policy)))

    for policy in (Keep(recent_s=0), Keep(recent_multiple=0, recent_bytes=0), Keep()):
        assert node.lease.head.format == 1
        keep(policy)
        commit(node, 9), commit(node, 9)
        node.checkpoint()
    monkeypatch.setattr(head_format, "FORMAT", 1)
    with pytest.raises(NewerFormat, match="format 2"):
        node.remote.read_head()


def test_the_head_and_a_restore_do_not_grow_with_the_archive(node, monkeypatch):
    def cost():
        keys, get = [], node.remote.store.get
        with monkeypatch.context() as patch:
            patch.setattr(node.remote.store, "get", lambda k, *a: keys.append(k) or get(k, *a))
            content(node, None)
        assert not [key for key in keys if "/journal/" in key or "/archive/" in key]
        return len(node.objects[node.remote.layout.head]) - 72 * len(node.lease.head.catalog)

    sizes = []
    for count in (2, 100):
        for _ in range(count):
            commit(node, 9)
        node.checkpoint()
        sizes.append(cost())
    assert sizes[1] - sizes[0] < 10  # some more digits


def test_the_oldest_go_first_when_the_bytes_exceed_the_bound_and_leave_nothing_behind(node):
    first, second, third = stretch(node), stretch(node), stretch(node)
    sizes = [each.bytes for each in node.catalog.archived]
    let_readers_finish(node)
    before = sum(map(len, node.objects.values()))

    assert not thinned(node, Keep(recent_multiple=sum(sizes) / SIZE + 0.001, recent_bytes=0))
    assert len(thinned(node, Keep(recent_multiple=0, recent_bytes=sum(sizes) - 1))) == 1
    assert listed(node)[1:] == [each.id for each in (first[-1], *second, *third)]
    assert before - sum(map(len, node.objects.values())) > 3 * PACK
    require_all_readable(node)

    node.collect(NOTHING)
    assert not [key for key in node.objects if "/journal/" in key or "/archive/" in key]
    assert sum(map(len, node.objects.values())) < 1.15 * SIZE
    assert listed(node) == [third[-1].id]


def test_age_drops_a_journal_and_a_kept_one_keeps_its_checkpoint(node):
    old = stretch(node)
    node.remote.clock.advance(7200)
    new = stretch(node)
    commits, kept = gc.preview(node.remote, lambda _: RECENT_ONLY)
    assert kept[old[-1].id] == "needed by later commits"

    assert node.collect(RECENT_ONLY).forgotten == len(commits) - len(kept) == 5
    assert listed(node) == list(kept) == [each.id for each in (old[-1], *new)]
    require_all_readable(node)


def test_a_volume_that_shrinks_does_not_shrink_the_bound(node):
    made = stretch(node)
    os.truncate(node.folder / "db", 10)
    commit(node, 1)
    node.checkpoint()
    assert not thinned(node, Keep(recent_multiple=1, recent_bytes=0))
    assert content(node, made[1].id) == node.held[made[1].id]


def test_pinned_commits_of_the_archive_become_checkpoints_in_their_places(node):
    made = stretch(node)
    for label, each in (("late", made[3]), ("early", made[1])):
        pins.pin(node.remote, label, each.id)
        assert not thinned(node, Keep())
    assert listed(node) == list(node.held)
    assert node.lease.head.totals.commits == len(node.held)

    node.collect(NOTHING)
    assert listed(node) == [made[n].id for n in (1, 3, 4)]
    assert content(node, "early") == node.held[made[1].id]
    require_all_readable(node)
    assert "duplicate" not in node.stock_restic("check", "--read-data")


def test_a_pin_that_arrives_during_the_thinning_is_not_lost(node, monkeypatch):
    made, listings = stretch(node), Archive.listings

    def pin_meanwhile(archive, journals):
        monkeypatch.setattr(Archive, "listings", listings)
        pins.pin(node.remote, "late", made[1].id)
        return listings(archive, journals)

    monkeypatch.setattr(Archive, "listings", pin_meanwhile)
    with pytest.raises(Overtaken):
        thin(node.history, node.lease, NOTHING, lambda: None)
    node.collect(NOTHING)
    assert content(node, "late") == node.held[made[1].id]


def test_a_reader_of_the_last_journal_gets_ten_minutes_and_is_then_told_that_it_is_gone(node):
    made, early, late = stretch(node), SavedCommits(node.remote), SavedCommits(node.remote)
    chosen = late.choose(made[1].id)
    thin(node.history, node.lease, NOTHING, lambda: None)
    node.remote.clock.advance(590)
    node.history.delete_replaced_entries()
    assert early.read(chosen, lambda source: source.commit) == chosen
    let_readers_finish(node)
    with pytest.raises(NoSuchSnapshot, match="forgotten meanwhile"):
        late.read(chosen, lambda source: None)


def save_everything(node):
    node.engine.distrust_history()
    node.held[node.save().id] = (node.folder / "db").read_bytes()


@pytest.mark.parametrize("harm", ["a missing object", "a flipped bit", "a missing pack"])
def test_damage_in_the_archive_is_found_and_marked_and_keeps_a_pin_waiting(node, harm):
    made = stretch(node)
    let_readers_finish(node)
    key, sound = node.remote.layout.journal(node.history.id, made[3].id), 3
    if harm == "a missing pack":
        pack = node.history.archive.listing(node.catalog.archived[0]).unindexed[0]
        key, sound = node.begin().key("data", pack), 1
    if harm == "a flipped bit":
        node.objects[key] = node.objects[key][:-1] + bytes([node.objects[key][-1] ^ 1])
        verify(node.worker(), node.lease.head, Depth(0))
    else:
        del node.objects[key]
    pins.pin(node.remote, "kept", made[sound].id)

    with pytest.raises(Damaged, match="checkpoints do not need them"):
        verify(node.worker(), node.lease.head, Depth(int(harm == "a flipped bit")))
    repair(node.worker(), node.lease, lambda: save_everything(node))
    verify(node.worker(), node.lease.head, Depth(1))
    marked = [each.id for each in SavedCommits(node.remote).commits() if each.damaged_at]
    assert marked[::-1] == [each.id for each in made[sound:-1]]
    assert content(node, made[sound - 1].id) == node.held[made[sound - 1].id]
    if harm != "a missing pack":  # whose chunks the repair may have found elsewhere
        assert not thinned(node, NOTHING)
    pins.unpin(node.remote, "kept")
    assert thinned(node, NOTHING)


def test_gc_spares_what_a_lost_listing_may_reach_until_a_repair(node, caplog):
    made = stretch(node)
    let_readers_finish(node)
    listing = node.objects.pop(key := next(key for key in node.objects if "/archive/" in key))
    node.collect(RECENT_ONLY)
    assert (listed(node)[1:], "are left out" in caplog.text) == ([made[-1].id], True)

    node.objects[key] = listing
    require_all_readable(node)
    del node.objects[key]
    repair(node.worker(), node.lease, lambda: save_everything(node))
    assert node.catalog.archived == ()
