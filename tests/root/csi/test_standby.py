"""Standbys on real plugins. A stand-in for the API server says which each node is to keep."""

import json
import os
import signal
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from cluster.claims.standbys import label
from csi.node.image import Image
from tests.root.csi.test_pool import MIB, noise, take_all_but
from tests.support import trees
from tests.support.apiserver import serving
from tests.support.waiting import until


class Volumes(BaseHTTPRequestHandler):
    """It lists what has the label. A watch lasts a moment, and then has its client list again."""

    def do_GET(self):
        query = parse_qs(urlsplit(self.path).query)
        if "watch" in query:
            threading.Event().wait(0.2)
        kept = self.server.kept.get(query.get("labelSelector", [""])[0], {})
        found = {"metadata": {"resourceVersion": "1"}, "items": list(kept.values())}
        self.send_response(410 if "watch" in query else 200)
        self.end_headers()
        self.wfile.write(json.dumps(found).encode())

    def log_message(self, *_):
        pass


class Keeper:
    def __init__(self, node, server):
        self.node, self._kept = node, server.kept.setdefault(label(node.name), {})
        cluster = {"name": "c", "cluster": {"server": f"http://{server.address}"}}
        config = {"clusters": [cluster], "users": [{"name": "c", "user": {"token": "t"}}]}
        config |= {"contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}]}
        (node.home / "kubeconfig").write_text(json.dumps(config | {"current-context": "c"}))
        node.settings["driver_namespace"] = "system"
        self.start()

    def start(self):
        self.node.start("--kubeconfig", self.node.home / "kubeconfig")

    def keep(self, volume, capacity="1"):
        csi = {"driver": "csi.ridealong.dev", "volumeHandle": volume.volume_id}
        self._kept[volume.volume_id] = {
            "metadata": {"name": "pv", "uid": volume.volume_id},
            "spec": {
                "csi": csi | {"volumeAttributes": dict(volume.volume_context)},
                "claimRef": {"name": "data"},
                "capacity": {"storage": capacity},
            },
        }

    def drop(self, volume):
        del self._kept[volume.volume_id]

    def until(self, volume, state):
        def found():
            report = self.node.plugin.status()["standbys"].get(volume.volume_id, {})
            return report.get("state") == state and report

        return until(found, f"a standby that is {state}")

    def copy(self, volume):
        """Through the plugin's own mount."""
        return Path(
            f"/proc/{self.node.plugin.popen.pid}/root{Image(self.node.folder(volume)).data}"
        )

    def await_note(self, volume, text):
        self.until(volume, "following")
        note = self.copy(volume) / "note"
        until(lambda: note.exists() and note.read_text() == text, "the copy")

    def followers(self):
        tasks = Path(f"/proc/{self.node.plugin.popen.pid}/task").glob("*/children")
        children = [child for task in tasks for child in task.read_text().split()]
        return [int(c) for c in children if b"follow" in Path(f"/proc/{c}/cmdline").read_bytes()]


@pytest.fixture
def keepers(nodes):
    with ExitStack() as stack:
        server = stack.enter_context(serving(Volumes))
        server.kept = {}
        yield lambda **options: Keeper(nodes(**options), server)


def stamp(file):
    return file.stat().st_ino, file.stat().st_ctime_ns


def test_a_standby_is_taken_over_and_a_fenced_owners_copy_becomes_one(keepers):
    first, second = keepers(), keepers()
    volume = first.node.create(window="1s", lease_ttl="2s", local_sync="off", standby="1")
    assert "standby" not in volume.volume_context  # which an earlier plugin would refuse
    assert volume.volume_context["ridealong.dev/standby"] == "1"
    trees.write(here := first.node.up(volume), {"bulk": noise(8), "note": "one"})
    first.node.flush(volume)
    first.keep(volume)
    second.keep(volume)
    second.await_note(volume, "one")
    assert first.until(volume, "in_use")
    stamps = stamp(here / "bulk"), stamp(second.copy(volume) / "bulk")

    first.node.link.down()
    trees.write(here, {"note": "cut off", "extra": "unsaved"})
    there = second.node.up(volume)
    assert ((there / "note").read_text(), stamp(there / "bulk")) == ("one", stamps[1])
    assert not second.followers()
    (there / "note").write_text("two")
    second.node.flush(volume)

    first.node.link.up()
    first.node.until_condition(volume, "fenced")
    first.until(volume, "waiting")
    first.node.unpublish(volume)  # and no unstage, which a kubelet may forget
    first.await_note(volume, "two")
    assert sorted(os.listdir(first.copy(volume))) == ["bulk", "note"]
    assert stamp(first.copy(volume) / "bulk") == stamps[0]
    outside = first.node.outside(volume)
    rescued = outside.export("--at", outside.snapshots("rescued")[0]["id"])
    assert (rescued / "extra").read_text() == "unsaved"

    expected = trees.describe(there)
    second.node.down(volume)
    assert trees.describe(first.node.up(volume)) == expected


def test_a_standby_outlives_its_follower_its_plugin_and_an_outage_and_grows(node, keepers):
    keeper, volume = keepers(store_timeout="1s"), node.create(megabytes=32, window="1s")
    trees.write(here := node.up(volume), {"bulk": noise(8), "note": "0"})
    keeper.keep(volume)
    keeper.await_note(volume, "0")
    before = stamp(keeper.copy(volume) / "bulk")

    def outage():
        keeper.node.link.down()
        assert keeper.until(volume, "failing")["error"]
        keeper.node.link.up()

    for number, upset in enumerate(
        (
            lambda: os.kill(keeper.followers()[0], signal.SIGKILL),
            lambda: (keeper.node.plugin.kill(), keeper.start()),
            lambda: (keeper.node.plugin.terminate().wait(), keeper.start()),
            outage,
        ),
        1,
    ):
        upset()
        (here / "note").write_text(str(number))
        keeper.await_note(volume, str(number))
    assert stamp(keeper.copy(volume) / "bulk") == before

    node.unpublish(volume)
    place = {"volume_id": volume.volume_id, "volume_path": str(node.staging(volume))}
    node.call("NodeExpandVolume", **place, capacity_range={"required_bytes": 96 * MIB})
    keeper.keep(volume, capacity="2")
    node.publish(volume)
    trees.write(here, {"more": noise(40, 1), "note": "grown"})
    keeper.await_note(volume, "grown")

    keeper.drop(volume)
    until(lambda: keeper.node.plugin.status()["pool"]["cache_bytes"] > 40 * MIB, "a cache")
    assert not keeper.followers()


def test_a_standby_gives_way_after_caches_and_takes_no_room_that_is_needed(node, keepers):
    keeper, volume = keepers(pool_megabytes=300), node.create(megabytes=128, window="1s")
    trees.write(node.up(volume), {"bulk": noise(60), "note": "one"})
    node.flush(volume)
    small = keeper.node
    (small.up(cache := small.create("cache")) / "data").write_bytes(noise(40))
    small.down(cache)
    keeper.keep(volume)
    keeper.await_note(volume, "one")

    free = small.plugin.status()["pool"]["room_bytes"] // MIB
    small.stage(first := small.create("first", free + 10, reserve="true"))
    assert (small.folder(cache).exists(), len(keeper.followers())) == (False, 1)
    small.stage(second := small.create("second", 60, reserve="true"))
    assert not small.folder(volume).exists()
    until(lambda: "has room for" in keeper.until(volume, "no_room")["error"], "another try")
    assert b'ridealong_standby_ready{claim="",node="n1"' in small.plugin.get("/metrics")[1]

    for each in (first, second):
        small.unstage(each)
    keeper.await_note(volume, "one")
    take_all_but(small, 5)
    until(lambda: not any(small.folder(each).exists() for each in (first, second)), "caches to go")
    assert len(keeper.followers()) == 1
    take_all_but(small, 5)
    keeper.until(volume, "no_room")
    assert not small.folder(volume).exists()


def test_a_standby_whose_writes_may_have_failed_is_read_again(node, keepers):
    keeper, volume = keepers(), node.create(window="1s")
    trees.write(node.up(volume), {"note": "sound and whole"})
    keeper.keep(volume)
    keeper.await_note(volume, "sound and whole")
    keeper.node.plugin.terminate().wait()
    keeper.drop(volume)
    with Image(keeper.node.folder(volume)).file.open("r+b") as image:
        image.seek(image.read().index(b"sound and whole"))
        image.write(b"LOST!")
        image.seek(1024 + 58)  # the superblock's state, as a failed write leaves it
        image.write(b"\3")
    keeper.start()
    node.down(volume)
    assert trees.texts(keeper.node.up(volume)) == {"note": "sound and whole"}


@pytest.mark.parametrize("goes_back", [False, True])
def test_a_former_owners_copy_is_rescued_only_if_the_store_has_gone_back(
    site, node, keepers, goes_back
):
    keeper = keepers()
    volume = keeper.node.create(exclude="*.idx", lease_ttl="1s")
    (here := keeper.node.up(volume)).joinpath("note").write_text("old")
    keeper.node.flush(volume)
    earlier = {key: site.read(key) for key in site.objects()}
    trees.write(here, {"note": "new", "note.idx": "stale"})
    keeper.node.down(volume)
    for key in earlier if goes_back else ():
        site.put(key, earlier[key])
    (node.up(volume) / "note").write_text("later")
    node.down(volume)

    keeper.keep(volume)
    keeper.await_note(volume, "later")
    outside = node.outside(volume)
    rescued = [outside.export("--at", each["id"]) for each in outside.snapshots("rescued")]
    assert list(map(trees.texts, rescued)) == [{"note": "new"}] * goes_back
    assert trees.texts(keeper.node.up(volume)) == {"note": "later"}
