"""What a raw block claim's commits hold, and what they cost."""

import os
import random
import subprocess
import sys
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path

import pytest

from tests.support.block_devices import PAGE, Disk
from tests.support.numbered_writes import instant_of
from tests.support.waiting import until

MIB = 1 << 20
SEEDS = int(os.environ.get("BLOCK_SEEDS", "1"))


def saved(node, volume, *flags):
    file = node.outside(volume).export(*flags) / "disk.img"
    content = file.read_bytes()
    file.unlink()
    return content


def change_at_random(disk, model, chance):
    how = chance.choice(["write", "write_directly", "write_mapped"] * 2 + ["discard", "zero_out"])
    unit = 1 if how in ("write", "write_mapped") else 512
    count = chance.randint(1, chance.choice([PAGE, 16 * PAGE, 2 * MIB]) // unit) * unit
    last = (len(model) - count) // unit
    at = chance.choice([0, last, *[chance.randint(0, last)] * 8]) * unit
    if how.startswith("write"):
        data = chance.choice([bytes, *[chance.randbytes] * 5])(count)
        getattr(disk, how)(at, data)
    else:
        data = bytes(count)
        getattr(disk, how)(at, count)
    model[at : at + count] = data


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_writes_equal_a_model_through_commits_restarts_and_moves(node, other, seed):
    volume = node.create(megabytes=24, block=True, window="1s", exclude="*")
    chance, model = random.Random(seed), bytearray(24 * MIB)
    for here in (node, other, node):
        with Disk(here.up(volume)) as disk:
            assert disk.read(0, disk.size) == model
            for restarts in (False, True, False):
                if restarts:
                    here.plugin.kill()
                    change_at_random(disk, model, chance)
                    here.start()
                before = here.head(volume)["commit"]

                def writes_through_a_commit(here=here, before=before):
                    for _ in range(5):
                        change_at_random(disk, model, chance)
                    return here.head(volume)["commit"] != before

                until(writes_through_a_commit, "a commit")
                here.flush(volume)
                assert saved(here, volume) == model
            change_at_random(disk, model, chance)
        here.down(volume)
    assert saved(node, volume) == model


def test_a_buffered_write_that_is_never_synced_is_saved_unasked(node):
    volume = node.create(megabytes=16, block=True, window="1s")
    with Disk(node.up(volume)) as disk:
        for text in (b"into a hole", b"and over it"):
            node.flush(volume)
            before = node.head(volume)["commit"]
            disk.write(5 * MIB + 1, text)
            # The kernel itself would write it back only after 30 s.
            until(lambda before=before: node.head(volume)["commit"] != before, "a commit", 15)
            assert saved(node, volume)[5 * MIB + 1 :].startswith(text)


@contextmanager
def numbered_writes(*arguments):
    command = [sys.executable, "-m", "tests.support.numbered_writes", *map(str, arguments)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[3]) as writer:
        try:
            yield
            assert writer.poll() is None
        finally:
            writer.kill()


def consistent_commits(node, volume, count):
    """Of a volume that is being written to."""
    seen, found = {node.head(volume)["commit"]["id"]}, []

    def enough():
        if (commit := node.head(volume)["commit"])["id"] not in seen:
            seen.add(commit["id"])
            found.extend([commit["id"]] * (commit["consistency"] == "consistent"))
        return len(found) == count

    until(enough, "consistent commits")
    print(f"{count} of {len(seen) - 1} commits were consistent")
    return found


@pytest.mark.parametrize(
    ("kinds", "pages"),
    [
        ("direct", 1024),
        ("buffered", 1024),
        ("buffered", 3),
        ("synced", 64),
        ("direct,buffered,buffered,discard", 256),
    ],
)
def test_a_consistent_commit_is_the_device_at_one_instant(node, kinds, pages):
    volume = node.create(megabytes=16, block=True, window="1s")
    device = node.up(volume)
    node.flush(volume)
    with numbered_writes(kinds, pages, device):
        commits = consistent_commits(node, volume, 5 * SEEDS)
    images = (saved(node, volume, "--at", commit) for commit in commits)
    instants = [instant_of(image, kinds.split(","), pages) for image in images]
    assert None not in instants
    assert instants == sorted(set(instants))


def test_a_device_and_a_file_system_of_one_pod_come_back_from_one_instant(node, other):
    settings = {"window": "1s", "lease_ttl": "2s"}
    volume, log = node.create("disk", 16, block=True, **settings), node.create("log", **settings)
    device, folder = node.up(volume, uid="one"), node.up(log, uid="one")
    with numbered_writes("buffered", 64, device, folder / "n"):
        consistent_commits(node, volume, 4)
        node.plugin.kill()
    number = int((other.up(log, uid="two") / "n").read_text())
    instant = instant_of(other.up(volume, uid="two").read_bytes(), ["buffered"], 64)
    assert instant - number in (0, 1)


def test_a_commit_is_fuzzy_if_the_cache_was_never_clean(nodes, site):
    site.patch(
        "import os\n"
        "from csi.node.device_cache import DeviceCache\n"
        "def race(self):\n"
        "    with open(self._device.loop.path, 'r+b') as device: device.write(os.urandom(8))\n"
        "DeviceCache.before_freeze = race\n"
    )
    node = nodes().start()
    volume = node.create(megabytes=16, block=True, window="1s")
    with numbered_writes("buffered", 1024, node.up(volume)):
        assert "buffered writes" in node.until_condition(volume, "fuzzy")
    node.down(volume)
    assert node.head(volume)["commit"]["consistency"] == "consistent"


def test_only_data_costs_anything_and_the_copies_are_sparse(node, site):
    def stored():
        pages = site.server.client.get_paginator("list_objects_v2").paginate(Bucket=site.bucket)
        return sum(each["Size"] for page in pages for each in page["Contents"])

    volume, data = node.create(megabytes=2048, block=True), random.Random(1).randbytes(MIB)
    with Disk(node.up(volume)) as disk:
        disk.write(1500 * MIB, data)
        disk.write(100 * MIB, bytes(64 * MIB))
        disk.write_directly(300 * MIB, os.urandom(32 * MIB))
        disk.discard(300 * MIB, 16 * MIB)
        disk.zero_out(316 * MIB, 16 * MIB)
    node.down(volume)
    assert stored() < 2.1 * MIB  # the journal and the checkpoint each have the data

    pod = node.outside(volume)
    newest, name = (
        max(pod.snapshots("checkpoint"), key=itemgetter("time")),
        volume.volume_context["name"],
    )
    source = f"{newest['restic_id']}:{newest['volumes'][0]['path']}"
    by_restic = ("restore", "--sparse", source, "--target", pod.data)
    site.restic(node.head(volume)["history"], *by_restic, name=name)
    for folder in (pod.export(), pod.data):
        found = (file := folder / "disk.img").stat()
        assert (found.st_size, found.st_blocks * 512 < 2 * MIB) == (2048 * MIB, True)
        with file.open("rb") as image:
            assert os.pread(image.fileno(), MIB, 1500 * MIB) == data
