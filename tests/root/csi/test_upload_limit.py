"""A claim's upload limit, and a node's."""

import os
import re
import time

import pytest

from tests.root.csi.test_rounds import up
from tests.support.waiting import until

HUGE = 12_000_000  # 20 minutes at 10 kB a second, which no test would outlast


@pytest.fixture
def limited(nodes, tmp_path):
    return lambda rate: nodes(node_upload_limit=rate, memory_dir=tmp_path).start()


def await_waits(node):
    def waited_s():
        text = node.plugin.get("/metrics")[1].decode()
        return sum(map(float, re.findall(r"(?m)^ridealong_upload_throttled\S+ (\S+)", text)))

    until(lambda: waited_s() > 1, "an upload to wait")


def saved(node, volume):
    return (node.outside(volume).export() / "file").read_bytes()


def test_the_last_save_of_one_claim_lifts_the_limit_of_those_saved_with_it(node):
    volumes = [node.create(name, window="1s", upload_limit="10kB") for name in ("log", "table")]
    (up(node, volumes)[1] / "file").write_bytes(data := os.urandom(HUGE))
    await_waits(node)
    assert node.status(volumes[1])["upload_limit_bytes_s"] == 10_000
    for volume in volumes:
        node.down(volume)
    assert saved(node, volumes[1]) == data


def test_a_plugin_that_stops_ignores_the_nodes_limit(limited):
    node = limited("10kB")
    (node.up(volume := node.create(window="1s")) / "file").write_bytes(data := os.urandom(HUGE))
    await_waits(node)
    node.plugin.terminate().wait()
    assert saved(node, volume) == data


def test_a_rescue_keeps_to_the_limit_until_an_unpublish_waits_for_it(limited):
    node = limited("10kB")
    with (node.up(volume := node.create()) / "file").open("wb") as file:
        file.write(os.urandom(HUGE))
        file.flush()
        os.fsync(file.fileno())
    node.lose_power()
    turns = node.settings["memory_dir"] / "ridealong-upload-turns-0"
    turns.unlink(missing_ok=True)
    node.start()
    seen = set()
    until(lambda: turns.exists() and (seen.add(turns.read_bytes()) or len(seen) > 30), "turns")
    assert not node.outside(volume).snapshots("rescued")
    node.down(volume)
    assert node.outside(volume).snapshots("rescued")


def test_the_claims_of_a_node_and_their_restores_share_its_limit(limited):
    node = limited("100kB")
    volumes = [node.create(name) for name in ("one", "two")]
    folders, began = [node.up(volume) for volume in volumes], time.monotonic()
    for folder in folders:
        (folder / "file").write_bytes(os.urandom(200_000))
    flushes = [node.outside(v).start("flush", state_dir=node.folder(v) / "state") for v in volumes]
    for flush in flushes:
        flush.wait()
    assert time.monotonic() - began > 3.85

    copies = [node.create(f"copy-{n}", source=volume) for n, volume in enumerate(volumes)]
    began = time.monotonic()
    for staged in [node.stage(copy, wait=False) for copy in copies]:
        staged.result()
    assert time.monotonic() - began > 3.85
