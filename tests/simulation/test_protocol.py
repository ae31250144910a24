"""Seeded schedules of crashes, pauses and faulty requests. `make soak` runs 10,000."""

import os
import random
import secrets

import pytest
from msgspec.structs import replace

from snapshots.history import archive, resume, rounds
from snapshots.history.journal import Journal
from snapshots.maintenance import collect, retention, thinning
from snapshots.maintenance.inventory import Inventory
from snapshots.repository import crypto, keys
from tests.simulation.archive import ArchiveSimulation
from tests.simulation.groups import GroupSimulation
from tests.simulation.protocol import KEYRING, THREADED, InlinePool, Simulation
from tests.support.memory import MemoryStore

SCHEDULES, SLICES = int(os.environ.get("SCHEDULES", 100)), 4


@pytest.fixture
def simulate(monkeypatch, tmp_path):
    for module in THREADED:
        monkeypatch.setattr(f"{module}.ThreadPoolExecutor", InlinePool)
    monkeypatch.setattr(keys, "throwaway", lambda *_: ("", KEYRING))

    def run(seed, *arguments, how=None, kind=Simulation):
        entropy = random.Random(seed)  # ids and nonces too, so that a failure can be replayed
        monkeypatch.setattr(secrets, "token_hex", lambda size: entropy.randbytes(size).hex())
        monkeypatch.setattr(crypto, "urandom", entropy.randbytes)
        simulation = kind(seed, tmp_path, *arguments)
        try:
            (how or kind.run)(simulation)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        return simulation

    return run


@pytest.mark.parametrize("part", range(SLICES))
def test_no_schedule_loses_a_commit_or_admits_a_former_owner(simulate, part):
    seeds = range(part, SCHEDULES, SLICES)
    counts = [(run.commits, run.resumed) for run in map(simulate, seeds)]
    commits, resumed = map(sum, zip(*counts, strict=True))
    assert commits > len(seeds)
    assert resumed


def test_a_follower_ends_equal_to_a_commit_or_is_marked_unfinished(simulate):
    seeds = range(SCHEDULES // 4)
    runs = (simulate(seed, how=Simulation.run_with_a_standby) for seed in seeds)
    assert sum(run.followed for run in runs) > len(seeds)


def test_it_fails_without_the_fence(simulate):
    class Unfenced(MemoryStore):
        def swap(self, key, data, version, hurried=False):
            return super().swap(key, data, version and self.get_versioned(key).version)

    with pytest.raises(AssertionError, match=r"former owner|was lost"):
        for seed in range(200):
            simulate(seed, Unfenced)


def test_it_fails_if_the_listing_comes_after_the_swap(simulate, monkeypatch):
    class Lazy:
        def __init__(self, remote):
            self._remote, self._taken = remote, None

        def __getattr__(self, name):
            self._taken = self._taken or Inventory.take(self._remote)
            return getattr(self._taken, name)

    monkeypatch.setattr(collect, "Inventory", type("Late", (), {"take": Lazy}))
    with pytest.raises(AssertionError, match=r"not restorable|found damage"):
        for seed in range(5000):
            simulate(seed)


def test_it_fails_if_gc_starts_no_new_cycle(simulate, monkeypatch):
    monkeypatch.setattr(collect, "in_new_gc_cycle", lambda head: head)
    with pytest.raises(AssertionError, match=r"not restorable|found damage"):
        for seed in range(962, 5000):  # few show it, so begin with one that has
            simulate(seed)


@pytest.mark.parametrize(
    ("owner", "part", "stand_in"),
    [(Journal, "packs", set()), (resume, "_save_tag", lambda cycle, follows: cycle)],
    ids=["gc keeps them", "a landed save's are not resumed"],
)
def test_it_fails_without_each_rule_for_the_journals_packs(
    simulate, monkeypatch, owner, part, stand_in
):
    monkeypatch.setattr(owner, part, stand_in)
    monkeypatch.setattr(Simulation, "_prune_between_saves", lambda *_: None)
    with pytest.raises(AssertionError, match=r"not restorable|found damage"):
        for seed in range(5000):
            simulate(seed)


def test_the_archive_and_its_pins_outlast_thinning_gc_and_takeovers(simulate):
    runs = [simulate(seed, kind=ArchiveSimulation) for seed in range(SCHEDULES)]
    assert sum(run.read_archived for run in runs) > len(runs)
    assert sum(run.pinned for run in runs) > len(runs) / 10


@pytest.mark.parametrize(
    ("owner", "part", "stand_in"),
    [
        (thinning, "checkpoint_archived", lambda *_: None),
        (
            retention,
            "reasons_with",
            lambda h, c, *rest: retention.reasons(c.commits, *rest, h.lasting),
        ),
        (archive, "decode", lambda *args, decode=archive.decode: replace(decode(*args), packs=())),
    ],
    ids=["pins become checkpoints", "gc keeps the base", "gc keeps the packs"],
)
def test_the_archive_fails_without_each_of_its_rules(simulate, monkeypatch, owner, part, stand_in):
    monkeypatch.setattr(owner, part, stand_in)
    with pytest.raises(AssertionError, match=r"not restorable|was lost"):
        for seed in range(5000):
            simulate(seed, kind=ArchiveSimulation)


def test_a_pods_volumes_come_back_from_one_instant_with_every_flush(simulate):
    runs = [simulate(seed, kind=GroupSimulation) for seed in range(SCHEDULES // 2)]
    assert sum(run.completed for run in runs) > len(runs)
    assert sum(run.gone_back for run in runs)


@pytest.mark.parametrize(
    ("part", "stand_in", "likely"),
    [
        ("last_complete", lambda own, heads: own.number, 81),
        ("_fenced", lambda remote, own: remote.read_head().head, 192),
        ("_record_completion", lambda lease: None, 439),
    ],
)
def test_rounds_fail_without_each_of_their_rules(simulate, monkeypatch, part, stand_in, likely):
    monkeypatch.setattr(rounds, part, stand_in)
    with pytest.raises(AssertionError, match=r"one instant|was undone"):
        for seed in range(likely, 5000):
            simulate(seed, kind=GroupSimulation)
