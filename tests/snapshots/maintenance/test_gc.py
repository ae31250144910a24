"""gc with real restic, on an in-memory store whose clock the test moves."""

import copy
import dataclasses
import random
from datetime import timedelta

import pytest
from msgspec.structs import replace

from snapshots.errors import Fenced, Overtaken
from snapshots.history.head import Keep
from snapshots.history.history import History
from snapshots.maintenance import rollback
from snapshots.maintenance.destroy import destroy, unowned
from snapshots.maintenance.names import list_names
from snapshots.repository.layout import Layout
from snapshots.repository.packs import read_index
from tests.support.owner import Owner, content_of
from tests.support.remotes import memory_remote

ONLY_NEWEST = Keep(0, 0, 0, 0)
DAY_S = 86400


@pytest.fixture
def owner(tmp_path):
    return Owner(memory_remote(), tmp_path)


def assert_no_garbage(owner):
    catalog, transaction, layout = owner.catalog, owner.begin(), owner.remote.layout
    reached = {
        layout.head,
        f"{owner.history.root}config",
        f"{owner.history.root}keys/{owner.history.keyring.key_id}",
        *(layout.segment(owner.history.id, name) for name in owner.lease.head.catalog),
        *(transaction.key("snapshots", name) for name in catalog.snapshots),
        *(transaction.key("index", name) for name in catalog.index),
        *(
            transaction.key("data", p.id)
            for name in catalog.index
            for p in read_index(transaction, name)
        ),
    }
    assert {entry.key for entry in owner.remote.store.list("")} == reached


def test_a_month_of_commits_moves_and_crashes_stays_bounded_and_whole(owner):
    chance, keep = random.Random(1), Keep(recent_s=3600, hourly=3, daily=4, weekly=2)
    seeds, sizes = {}, []
    for day in range(30):
        for part in range(3):
            owner.remote.clock.advance(DAY_S / 3)
            seed = day * 3 + part
            seeds[owner.commit(seed).id] = seed
            if chance.random() < 0.1:  # a crash just before a swap
                (owner.folder / "file").write_bytes(content_of(-seed))
                transaction, commit = owner.back_up()
                transaction.finish(commit)
            if chance.random() < 0.3:
                owner = owner.successor()
        if day % 2:
            owner.collect(keep)
            sizes.append(owner.lease.head.totals.bytes)

    assert max(sizes) < 10 * len(content_of(0))
    assert_no_garbage(owner)
    commits = owner.catalog.commits
    assert len(commits) >= 6
    assert commits[-1].time - commits[0].time >= timedelta(days=3)
    for commit in commits:
        assert owner.content(commit) == content_of(seeds[commit.id])
    assert "no errors were found" in owner.stock_restic("check", "--read-data")


class Interrupted:
    """Calls `interrupt` before the store's write or delete of that number."""

    def __init__(self, store, number, interrupt):
        self.store, self.left, self.interrupt = store, number, interrupt

    def __getattr__(self, name):
        if name in ("put", "swap", "delete"):
            self.left -= 1
            if self.left == -1 or (self.left < 0 and self.interrupt is die):
                self.interrupt()
        return getattr(self.store, name)


class Killed(Exception):
    pass


def die():
    raise Killed


@pytest.fixture(scope="module")
def worn(tmp_path_factory):
    """A history whose prune must repack: its first pack is partly unused."""
    owner = Owner(memory_remote(), tmp_path_factory.mktemp("worn"))
    (owner.folder / "lasting").write_bytes(content_of(99))
    owner.commit(1)
    owner.commit(2)
    return owner


def twin(owner, number, interrupt):
    """Returns an owner of a copy of the store, and the same store without the interruption."""
    store = copy.copy(owner.remote.store)
    store.objects = dict(store.objects)
    plain = dataclasses.replace(owner.remote, store=store)
    faulty = Interrupted(store, 10**6, interrupt)
    victim = owner.successor(dataclasses.replace(plain, store=faulty))
    faulty.left = number
    return victim, plain, faulty


def test_a_prune_killed_at_each_step_needs_nobody(worn):
    for step in range(100):
        victim, plain, faulty = twin(worn, step, die)
        try:
            victim.collect(ONLY_NEWEST)
        except Exception:  # the gateway wraps it
            assert faulty.left < 0
        if faulty.left >= 0:
            break
        heir = worn.successor(plain)
        heir.run("check", "--read-data", "--no-lock")
        heir.collect(ONLY_NEWEST)
        assert_no_garbage(heir)
        assert [heir.content(commit) for commit in heir.catalog.commits] == [content_of(2)]
    assert step > 8


def test_a_prune_that_wakes_at_any_step_after_a_takeover_harms_nothing(worn):
    for step in range(100):
        heirs = []

        def take_over(heirs=heirs):
            heirs.append(worn.successor(plain))  # noqa: B023
            heirs[0].commit(1)  # of the very content that the prune wants gone

        victim, plain, _ = twin(worn, step, take_over)
        try:
            victim.collect(ONLY_NEWEST)
        except Fenced:
            assert heirs
        if not heirs:
            break
        heirs[0].run("check", "--read-data", "--no-lock")
        assert heirs[0].catalog.commits[-1].id == plain.read_head().head.commit.id
    assert step > 8


def during_the_prune(owner, action):
    """Runs it once the prune has uploaded something."""
    before, done = set(owner.remote.store.list(owner.history.root)), []

    def check():
        if not done and set(owner.remote.store.list(owner.history.root)) - before:
            done.append(True)
            done.append(action())

    owner.collect(ONLY_NEWEST, check)
    return done[1]


def test_a_commit_during_a_prune_survives_it(worn):
    owner, _, _ = twin(worn, 10**6, die)
    commit = during_the_prune(owner, lambda: owner.commit(3))
    assert len(owner.catalog.commits) == 2
    assert owner.content(commit) == content_of(3)
    owner.stock_restic("check", "--read-data")


def test_a_prune_gives_way_to_a_commit_that_revives_what_it_drops(worn):
    owner, _, _ = twin(worn, 10**6, die)
    with pytest.raises(Overtaken):
        during_the_prune(owner, lambda: owner.commit(1))
    owner.collect(ONLY_NEWEST)
    assert [owner.content(commit) for commit in owner.catalog.commits] == [content_of(1)]
    assert_no_garbage(owner)


def test_a_prune_gives_way_to_a_rollback_and_then_keeps_its_commit(worn):
    owner, plain, _ = twin(worn, 10**6, die)
    first = owner.catalog.commits[0]
    with pytest.raises(Overtaken):
        during_the_prune(owner, lambda: rollback.ask(plain, first.id))
    assert owner.collect(ONLY_NEWEST).forgotten == 0
    assert owner.content(first) == content_of(1)


def test_a_reader_is_not_misled_by_a_prune(worn):
    owner, plain, _ = twin(worn, 10**6, die)
    reader, head = History(plain, owner.history.id, owner.history.keyring), owner.lease.head
    reader.catalog(head)
    owner.collect(ONLY_NEWEST)

    def read(head):
        catalog = reader.catalog(head)
        return [read_index(reader.begin(catalog), name) for name in catalog.index]

    assert reader.reading(head, read) == read(owner.lease.head)


def test_leftovers_go_when_they_are_old_enough(owner):
    owner.commit(1)
    store, name, other = owner.remote.store, owner.remote.layout.name, "1" * 16
    left = {kind: f"{name}/{kind}-{other}{rest}" for kind, rest in LEFTOVERS.items()}
    for key in left.values():
        owner.remote.put(key, b"x")
    remaining = []
    for days in (0, 2, 27, 2):
        owner.remote.clock.advance(days * DAY_S)
        owner.lease.update(lambda head: head)
        owner.collect(Keep())
        remaining.append([kind for kind, key in left.items() if key in store.objects])
    assert remaining == [["probe", "rescued"], ["rescued"], ["rescued"], []]


LEFTOVERS = {"history": "/restic/config", "probe": "", "rescued": "/config"}
NEIGHBOURS = ["team", "team/app-0", "team/app/inner", "team/app/history-x", "team/app/rescued-1"]


def test_gc_and_destroy_touch_no_other_name(worn):
    owner, plain, _ = twin(worn, 10**6, die)
    objects = plain.store.objects
    theirs = {
        key.replace("team/app", name, 1): data
        for name in NEIGHBOURS
        for key, data in objects.items()
    }
    theirs[f"team/app/probe-{'0' * 16}x/head.json"] = objects["team/app/head.json"]
    for key, data in theirs.items():
        plain.put(key, data)
    plain.clock.advance(99 * DAY_S)
    owner.lease.update(lambda head: head)

    assert owner.collect(ONLY_NEWEST).forgotten == 1
    owner.lease.release(0)
    destroy(plain, unowned(plain))

    assert objects == theirs | {"team/app/head.json": objects["team/app/head.json"]}
    assert {found.name for found in list_names(plain, "")} >= {"team/app", *NEIGHBOURS}
    assert dataclasses.replace(plain, layout=Layout("team")).read_head().head.has_history
    with pytest.raises(Fenced):
        owner.lease.update(lambda head: replace(head, clean=False))
