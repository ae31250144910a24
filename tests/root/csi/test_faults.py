"""Outages, fences, power cuts and lost histories."""

import errno
import os
import signal

import pytest

from csi.node.image import Image
from tests.support import trees
from tests.support.plugins import refused
from tests.support.waiting import until


def rescued(pod):
    (copy,) = until(lambda: pod.snapshots("rescued"), "a rescued copy")
    return trees.texts(pod.export("--at", copy["id"]))


def write_durably(file, text):
    with file.open("w") as opened:
        opened.write(text)
        opened.flush()
        os.fsync(opened.fileno())


@pytest.mark.parametrize("retried", [True, False])
def test_an_unpublish_fails_until_the_store_has_everything(nodes, retried):
    node = nodes(store_timeout="1s").start()
    volume = node.create()
    (node.up(volume) / "note").write_text("last words")
    outage = node.link.fault(503, times=None)
    refused("UNAVAILABLE", node.unpublish, volume)
    assert node.target(volume).exists()
    refused("UNAVAILABLE", node.unstage, volume)
    assert node.plugin.status()["pool"]["unsaved_images"] == 1
    if not retried:  # the pod was deleted by force, and the plugin restarts too
        node.plugin.kill()
        node.start()
    outage.clear()
    if retried:
        node.unpublish(volume)
    pod = node.outside(volume)
    until(lambda: pod.json("status")["state"] == "released")
    assert trees.texts(pod.export()) == {"note": "last words"}


def test_work_is_saved_and_not_rescued_once_the_keys_may_write_again(node):
    volume = node.create()
    (node.up(volume) / "note").write_text("last words")
    denial = node.link.fault(403, "PUT", times=None)
    refused("FAILED_PRECONDITION", node.unpublish, volume)
    denial.clear()
    node.unpublish(volume)
    assert trees.texts(node.outside(volume).export()) == {"note": "last words"}


def test_a_successor_that_saw_the_outage_lets_the_owner_save_first(nodes):
    old, new = (nodes(store_timeout="1s").start() for _ in range(2))
    volume = old.create(window="1s", lease_ttl="3s")
    here = old.up(volume)
    outages = [node.link.fault(503, times=None) for node in (old, new)]
    (here / "note").write_text("last words")
    refused("UNAVAILABLE", old.unpublish, volume)
    refused("UNAVAILABLE", new.stage, volume)
    until(lambda: old.outside(volume).json("status")["lease"] == "expired")
    outages[1].clear()
    new.link.requests.clear()
    staged = new.stage(volume, wait=False)
    until(lambda: sum("head.json" in path for _, path in new.link.requests) > 4)
    outages[0].clear()
    staged.result()
    assert trees.texts(new.up(volume)) == {"note": "last words"}


@pytest.mark.parametrize("restarts", [False, True])
def test_a_fenced_volume_fails_and_its_unsaved_work_is_rescued(node, other, restarts):
    volume = node.create(lease_ttl="2s")
    here, pod = node.up(volume), node.outside(volume)
    (here / "saved").write_text("both have it")
    node.flush(volume)
    node.plugin.signal(signal.SIGSTOP)
    (other.up(volume) / "new").write_text("the successor's")
    with (here / "unsaved").open("wb", buffering=0) as held:
        held.write(b"never synced")
        node.plugin.signal(signal.SIGCONT)
        # The protector reports the fence a moment before the plugin has acted on it.
        until(lambda: "Replace the pod" in node.until_condition(volume, "fenced"), "the shutdown")
        until(lambda: fails(held))
    if restarts:
        node.plugin.kill()
        node.start().until_condition(volume, "fenced")
    refused("FAILED_PRECONDITION", node.publish, volume, "second")
    node.down(volume)
    assert rescued(pod)["unsaved"].startswith("never synced")
    other.down(volume)
    assert trees.texts(node.up(volume)) == {"saved": "both have it", "new": "the successor's"}
    assert len(pod.snapshots("rescued")) == 1


def test_a_fence_that_is_found_at_a_start_is_not_blamed_on_the_disk(node, other):
    volume = node.create(lease_ttl="2s")
    here = node.up(volume)
    node.plugin.kill()
    (here / "unsaved").write_text("while nothing saved")
    other.up(volume)
    node.start().until_condition(volume, "fenced")
    node.down(volume)
    assert rescued(node.outside(volume))["unsaved"] == "while nothing saved"
    assert not node.plugin.said("disk is full")


def fails(file):
    try:
        file.write(b".")
    except OSError as error:
        return error.errno in (errno.EIO, errno.EROFS)
    return False


def test_after_a_power_cut_unsaved_work_is_rescued_with_no_call(node):
    volume = node.create()
    here, pod = node.up(volume), node.outside(volume)
    (here / "saved").write_text("in the history")
    node.flush(volume)
    write_durably(here / "synced", "only on the node")
    node.lose_power()
    node.start()
    assert rescued(pod) == {"saved": "in the history", "synced": "only on the node"}
    assert trees.texts(node.up(volume)) == {"saved": "in the history"}
    assert node.status(volume)["restore"]["lost_after"]
    assert len(pod.snapshots("rescued")) == 1


def test_after_a_clean_stop_and_a_reboot_the_copy_is_kept(node):
    volume = node.create(local_sync="off")
    (node.up(volume) / "note").write_text("kept")
    node.unpublish(volume)
    node.lose_power()
    assert trees.texts(node.start().up(volume)) == {"note": "kept"}
    assert node.status(volume)["restore"]["outcome"] == "kept"


@pytest.mark.parametrize("damaged", ["image", "volume.json"])
def test_what_cannot_be_read_is_set_aside_and_blocks_no_restore(node, damaged):
    volume = node.create(lease_ttl="2s")
    (node.up(volume) / "note").write_text("saved")
    node.flush(volume)
    node.lose_power()
    with (node.folder(volume) / damaged).open("r+b") as file:
        file.write(b"\xa5" * (1 << 20))
    assert trees.texts(node.start().up(volume)) == {"note": "saved"}
    assert node.plugin.status()["pool"]["set_aside_images"] == 1
    (kept,) = (node.pool / "aside").glob("*/image")
    assert kept.stat().st_size == volume.capacity_bytes


def test_a_claim_never_starts_empty(node, site):
    volume = node.create()
    for key in site.objects():
        site.delete(key)
    assert "never starts empty" in refused("NOT_FOUND", node.stage, volume)
    assert node.create().volume_id == volume.volume_id  # as a late CreateVolume would
    assert "empty history" in refused("NOT_FOUND", node.stage, volume)
    assert not Image(node.folder(volume)).file.exists()


def test_a_drain_waits_while_the_node_has_the_only_copy(node, site):
    volume = node.create()
    (node.up(volume) / "note").write_text("the only copy")
    node.flush(volume)
    for key in site.objects():
        site.delete(key)
    assert "had a history" in refused("FAILED_PRECONDITION", node.unpublish, volume)
    assert node.plugin.status()["pool"]["unsaved_images"] == 1


def test_a_wrong_password_stops_the_stage(node, nodes):
    volume = node.create()
    stranger = nodes(password="another").start()
    assert "does not open" in refused("FAILED_PRECONDITION", stranger.stage, volume)
    stranger.until_condition(volume, "wrong_password")


def test_an_emptied_volume_is_not_saved_over_its_history(node):
    volume = node.create()
    (node.up(volume) / "note").write_text("saved")
    node.flush(volume)
    (node.target(volume) / "note").unlink()
    node.down(volume)
    assert trees.texts(node.up(volume)) == {"note": "saved"}


def test_a_volume_whose_record_is_lost_fails_and_lets_its_pod_end(node):
    volume = node.create()
    with (node.up(volume) / "note").open("wb", buffering=0) as held:
        node.plugin.kill()
        (node.folder(volume) / "volume.json").write_text("{")
        node.start()
        assert fails(held)
    node.down(volume)
    assert not node.target(volume).exists()
    assert node.plugin.status()["pool"]["set_aside_images"] == 1


def test_a_volume_that_is_staged_and_forgotten_gives_up_its_lease(nodes, site):
    site.patch("import csi.node.volume; csi.node.volume._UNUSED_S = 0.5")
    node = nodes().start()
    node.stage(volume := node.create())
    until(lambda: node.outside(volume).json("status")["state"] == "released")
    node.publish(volume)
    assert node.outside(volume).json("status")["lease"] == "held"


def test_a_publish_that_replaces_a_bad_image_and_then_fails_can_be_repeated(nodes):
    node = nodes(store_timeout="1s").start()
    volume = node.create()
    (node.up(volume) / "note").write_text("saved")
    node.unpublish(volume)
    with Image(node.folder(volume)).file.open("r+b") as file:
        file.write(b"\xa5" * (1 << 20))
    outage = node.link.fault(503, "PUT", times=None)
    refused("UNAVAILABLE", node.publish, volume)
    outage.clear()
    node.publish(volume)
    assert trees.texts(node.target(volume)) == {"note": "saved"}
