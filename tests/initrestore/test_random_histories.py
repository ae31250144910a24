"""Three disks own and follow one name in turn, through kills, rollbacks, prunes and tampering."""

import os
import random
import shutil
from collections import Counter

import pytest
from msgspec.structs import replace

from initrestore.export import Filter, export
from ridealong.logs import progress_lines
from snapshots.history.head import Keep
from snapshots.load.commits import SavedCommits
from snapshots.maintenance.collect import collect
from snapshots.maintenance.context import MaintenanceContext
from tests.support.hosts import killed_after
from tests.support.lives import described, entries, mutate, spoil_in_secret
from volumes.errors import UnknownData

EVENTS = {"follow": 10, "move": 4, "rollback": 2, "checkpoint": 2, "prune": 0.3, "tamper": 2}


class Life:
    def __init__(self, seed, remote, host):
        self.chance, self.remote = random.Random(seed), remote
        self.owner, *self.others = (host(name, wait="0") for name in "abc")
        self.owner.own()
        self.saved, self.seen = {}, Counter()

    def write(self):
        for _ in range(self.chance.randint(1, 6)):
            mutate(self.chance, self.owner.data)
        if not entries(self.owner.data):  # a follower leaves an empty folder's own time alone
            (self.owner.data / "a").touch()
        self.newest = self.saved[self.owner.save()] = described(self.owner.data)

    def perhaps_killed(self, host, work, expected):
        before = described(host.data)
        while self.chance.random() < 0.4:
            with killed_after(int(self.chance.expovariate(1 / 15))) as killed:
                work()
            if not killed:
                return
            self.seen["kill"] += 1
            host.crash(reboot=self.chance.random() < 0.3)
            assert host.state.record.partial or described(host.data) in (before, expected)
        work()

    def follow(self):
        host = self.chance.choice(self.others)
        before, writes = described(host.data), host.remote.store.bytes["up"]
        try:
            self.perhaps_killed(host, host.follow, self.newest)
        except UnknownData:
            assert not host.state.record.partial
            assert described(host.data) == before
            return
        assert described(host.data) == self.newest
        assert host.remote.store.bytes["up"] == writes
        self.seen["followed"] += 1
        if self.chance.random() < 0.2:
            host.stop_following()

    def tamper(self):
        """Behind a follower's back. It finds out when it next starts, as a restore does."""
        host = self.chance.choice(self.others)
        if host.following and host.state.record.following:
            host.stop_following()
            for _ in range(3):
                mutate(self.chance, host.data)
            for path in entries(host.data):
                if not os.path.islink(path) and os.path.isfile(path) and os.path.getsize(path):
                    spoil_in_secret(path)
                    break

    def checkpoint(self):
        self.owner.checkpoint()

    def prune(self):
        context = MaintenanceContext(self.owner.history, None, progress_lines)
        collect(context, self.owner.lease, Keep(0, 0, 0, 0))

    def rollback(self):
        commits = [c.id for c in SavedCommits(self.remote).commits() if c.id in self.saved]
        target = self.chance.choice(commits)
        self.owner.lease.update(lambda head: replace(head, rollback=target))
        self.newest = self.saved[target]
        self.hand_over(self.chance.choice([self.owner, *self.others]), cleanly=True)

    def move(self):
        self.hand_over(self.chance.choice(self.others), cleanly=self.chance.random() < 0.5)

    def hand_over(self, heir, cleanly):
        old = self.owner
        if cleanly:
            old.stop()
        else:
            (old.data / "unsaved").write_bytes(self.chance.randbytes(8))
            old.crash(reboot=self.chance.random() < 0.5)
            self.remote.clock.advance(100)
        unsaved = heir.data / "unsaved"
        precious = unsaved.exists() and not heir.state.record.partial and unsaved.read_bytes()
        heir.crash()
        was_kept = heir.state.record.commit == self.remote.read_head().head.commit.id
        self.perhaps_killed(heir, heir.own, self.newest)
        self.owner, self.others = heir, [h for h in (old, *self.others) if h is not heir]
        if precious and unsaved.exists():
            assert was_kept
            unsaved.unlink()
            return
        assert described(heir.data) == self.newest
        if precious:
            assert precious in self.rescued()

    def rescued(self):
        out = self.owner.home / "rescued"
        for commit in SavedCommits(self.remote).commits():
            if commit.rescue:
                export(self.remote, out, commit.id, progress_lines, Filter())
                found = (out / "unsaved").exists() and (out / "unsaved").read_bytes()
                shutil.rmtree(out)
                yield found


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 3))))
def test_each_disk_ends_equal_to_the_commit_or_is_marked_unfinished(remote, host, seed):
    life = Life(seed, remote, host)
    for _ in range(50):
        life.write()
        getattr(life, life.chance.choices(list(EVENTS), EVENTS.values())[0])()
    assert life.seen["kill"] and life.seen["followed"]
