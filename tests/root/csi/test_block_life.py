"""A raw block claim through the plugin's socket: its device, faults, growth and copies."""

import errno
import os
import random
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from csi.node import mounts
from csi.node.image import Image
from tests.root.csi.test_block_saving import MIB, saved
from tests.root.csi.test_life import CAP_SYS_RESOURCE, expand
from tests.root.csi.test_pool import noise, take_all_but
from tests.root.csi.test_standby import keepers  # noqa: F401
from tests.support.block_devices import PAGE, Disk, devices_of
from tests.support.plugins import capability, raw_block, refused
from tests.support.waiting import until
from volumes.host import linux


def write(device, text, at=0):
    with Disk(device) as disk:
        disk.write(at, text)


def read(device):
    """Its size in MiB, and its start."""
    with device.open("rb") as disk:
        return disk.seek(0, os.SEEK_END) / MIB, os.pread(disk.fileno(), PAGE, 0).rstrip(b"\0")


def await_detached(node, volume):
    until(lambda: not Image(node.folder(volume)).is_attached, "the loop devices to go")


@contextmanager
def as_the_kubelet_holds(target):
    """It mounts the target once more, and puts a loop device of its own on that."""
    (own := target.parent / "kubelets-own").touch()
    mounts.bind(target, own, set())
    holder = subprocess.check_output(["losetup", "--find", "--show", own], text=True).strip()
    try:
        yield own
    finally:
        subprocess.run(["losetup", "--detach", holder], check=True)
        mounts.unmount(own, lazily=True)


def test_pods_share_one_device_which_outlasts_the_plugin_and_goes_with_the_last(node):
    volume = node.create(megabytes=20, block=True)
    assert "cannot serve" in refused("INVALID_ARGUMENT", node.stage, volume, capability())
    assert "cannot serve" in refused("INVALID_ARGUMENT", node.stage, node.create("fs"), raw_block())
    refused("ALREADY_EXISTS", node.create, megabytes=20)
    refused("OUT_OF_RANGE", node.create, "huge", 31 << 19, block=True)
    device = node.up(volume)
    (loop,) = devices_of(node.folder(volume))
    about = ("queue/logical_block_size", "loop/partscan")
    assert [int(Path("/sys/block", loop.name, name).read_text()) for name in about] == [512, 0]
    write(device, b"first")
    with as_the_kubelet_holds(device) as own:
        stats = node.call("NodeGetVolumeStats", volume_id=volume.volume_id, volume_path=str(own))
        assert [usage.total for usage in stats.usage] == [20 * MIB]
    node.plugin.terminate().wait()
    assert devices_of(node.folder(volume)) == [loop]

    node.start().publish(volume, "second")
    node.publish(volume, "reader", readonly=True)
    assert node.target(volume, "second").stat().st_rdev == loop.number
    reader = node.target(volume, "reader")
    assert read(reader) == (20, b"first")
    with pytest.raises(PermissionError):
        write(reader, b"never")
    node.unpublish(volume)
    write(node.target(volume, "second"), b"second")
    for pod in ("second", "reader", "reader"):
        node.unpublish(volume, pod)
        assert not node.target(volume, pod).exists()
    assert saved(node, volume).rstrip(b"\0") == b"second"
    node.unstage(volume)
    await_detached(node, volume)


def test_no_pod_starts_while_an_earlier_ones_device_is_open(node):
    volume = node.create(megabytes=16, block=True)
    node.up(volume)
    with Disk(devices_of(node.folder(volume))[0].path) as disk:  # a container has its own node
        disk.write(0, b"never synced")
        node.unpublish(volume)
        assert saved(node, volume).startswith(b"never synced")
        assert "still open" in refused("INTERNAL", node.publish, volume)
    assert read(node.up(volume)) == (16, b"never synced")


def test_a_device_whose_record_is_lost_fails_and_is_detached(node):
    volume = node.create(megabytes=16, block=True)
    device = node.up(volume)
    node.plugin.kill()
    (node.folder(volume) / "volume.json").unlink()
    node.start()
    with Disk(device) as disk, pytest.raises(OSError, match="Input/output"):
        disk.write_directly(0, bytes(PAGE))
    node.down(volume)
    (aside,) = (node.pool / "aside").iterdir()
    until(lambda: not Image(aside).is_attached, "the loop devices to go")


def test_a_reserved_device_can_be_filled_in_any_order_on_a_full_pool(nodes):
    node = nodes(pool_megabytes=300).start()
    volume = node.create(megabytes=64, block=True, reserve="true", local_sync="off")
    data, places = noise(64), list(range(0, 64 * MIB, PAGE))
    random.Random(1).shuffle(places)
    with Disk(node.up(volume)) as disk:
        take_all_but(node, 2)
        for at in places:
            disk.write_directly(at, data[at : at + PAGE])
        os.fsync(disk.direct)
        with pytest.raises(OSError, match="No space"):
            disk.write(64 * MIB, b"beyond")
    (node.pool / "filler").unlink()
    node.down(volume)
    assert saved(node, volume) == data


def test_a_device_that_lost_a_write_to_a_full_pool_is_not_saved(nodes):
    node = nodes(pool_megabytes=200).start()
    volume = node.create(megabytes=64, block=True, window="1s")
    with Disk(node.up(volume)) as disk:
        disk.write(0, b"good")
        node.flush(volume)
        take_all_but(node, 4)
        disk.write(0, noise(32))
        node.until_condition(volume, "volume_io_error")
    (node.pool / "filler").unlink()
    node.down(volume)
    assert read(node.up(volume)) == (64, b"good")


@pytest.mark.parametrize("restarts", [False, True])
def test_a_fenced_device_fails_and_even_its_cached_writes_are_rescued(node, other, restarts):
    volume = node.create(megabytes=16, block=True, lease_ttl="2s")
    pod = node.outside(volume)
    with Disk(node.up(volume)) as disk:
        disk.write(0, b"both")
        node.flush(volume)
        node.plugin.signal(signal.SIGSTOP)
        write(other.up(volume), b" and the successor's", 4)
        disk.write(4, b" and never synced")
        node.plugin.signal(signal.SIGCONT)
        until(lambda: "Replace the pod" in node.until_condition(volume, "fenced"), "the shutdown")

        def fails(action, *arguments):
            try:
                action(*arguments)
            except OSError as error:
                return error.errno == errno.EIO
            return False

        until(lambda: fails(disk.read, 0, 4), "reads to fail")
        if restarts:
            node.plugin.kill()
            node.start().until_condition(volume, "fenced")
        assert fails(disk.write_directly, 0, bytes(PAGE))
    node.down(volume)
    (copy,) = until(lambda: pod.snapshots("rescued"), "a rescued copy")
    assert saved(node, volume, "--at", copy["id"]).rstrip(b"\0") == b"both and never synced"
    other.down(volume)
    assert read(node.up(volume)) == (16, b"both and the successor's")


def test_after_a_power_cut_what_was_synced_is_rescued(node):
    volume = node.create(megabytes=16, block=True, lease_ttl="2s")
    with Disk(node.up(volume)) as disk:
        disk.write(0, b"saved")
        node.flush(volume)
        disk.write(0, b"synced")
        os.fsync(disk.buffered)
    node.lose_power()
    node.start()
    (copy,) = until(lambda: node.outside(volume).snapshots("rescued"), "a rescued copy")
    assert saved(node, volume, "--at", copy["id"]).rstrip(b"\0") == b"synced"
    assert read(node.up(volume)) == (16, b"saved")


def test_a_device_grows_in_use_and_keeps_its_size_through_a_rollback(node, other):
    volume = node.create(megabytes=16, block=True)
    with Disk(device := node.up(volume)) as disk:
        disk.write(0, b"small")
        node.flush(volume)
        small = node.head(volume)["commit"]["id"]
        assert expand(node, volume, 64, device).capacity_bytes == disk.size == 64 * MIB
        disk.write(0, data := noise(64))
        if linux.has_capability(CAP_SYS_RESOURCE):
            assert expand(node, volume, 200, device).capacity_bytes == disk.size == 200 * MIB
        else:
            assert "next staged" in refused(
                "FAILED_PRECONDITION", expand, node, volume, 200, device
            )
            assert disk.size == 64 * MIB
    node.down(volume)
    for here in (other, node):
        assert here.up(volume).read_bytes() == data.ljust(200 * MIB, b"\0")
        here.down(volume)
    node.outside(volume).run("rollback", "--to", small)
    assert node.up(volume).read_bytes() == b"small".ljust(200 * MIB, b"\0")


def test_copies_of_a_device_have_their_own_size_and_the_same_mode(node, other):
    source, files = node.create(megabytes=16, block=True), node.create("files")
    (node.up(files) / "disk.img").write_text("a file like any other")
    with Disk(node.up(source)) as disk:
        disk.write(0, b"one")
        snapshot = node.snapshot(source)
        disk.write(0, b"two")
        clone = node.create("clone", 32, source=source, block=True)
        disk.discard(0, disk.size)
    node.down(source)
    assert read(other.up(clone)) == (32, b"two")
    assert read(other.up(other.create("copy", 16, source=snapshot, block=True))) == (16, b"one")
    assert read(other.up(source)) == (16, b"")  # which is not taken for an emptied volume

    for origin in (source, snapshot):
        assert "volumeMode: Block" in refused("INVALID_ARGUMENT", node.create, "x", source=origin)
    for origin in (files, node.snapshot(files, "of files")):
        said = refused("INVALID_ARGUMENT", node.create, "x", source=origin, block=True)
        assert "volumeMode: Filesystem" in said


@pytest.mark.parametrize("kind", ["link", "fifo", "node", "too large"])
def test_a_history_that_is_no_device_is_never_attached(node, site, kind):
    volume = node.create(megabytes=16, block=True)
    (folder := site.folder / "raw-block").mkdir()
    (private := site.folder / "private").write_text("the node's own")
    {
        "link": lambda file: file.symlink_to(private),
        "fifo": os.mkfifo,
        "node": lambda file: os.mknod(file, 0o020600, os.stat("/dev/null").st_rdev),
        "too large": lambda file: file.write_bytes(bytes(17 * MIB)),
    }[kind](folder / "disk.img")
    node.outside(volume).cycle(volumes=f"data={folder}", on_unknown_data="disk")
    node.stage(volume)
    said = refused("FAILED_PRECONDITION", node.publish, volume)
    assert ("more storage" if kind == "too large" else "one regular file") in said
    assert not devices_of(node.folder(volume))
    node.down(volume)
    assert private.read_text() == "the node's own"


def test_a_standby_follows_a_device_and_is_taken_over(keepers):  # noqa: F811
    first, second = keepers(), keepers()
    volume = first.node.create(megabytes=16, block=True, window="1s")
    write(device := first.node.up(volume), noise(8), MIB)
    second.keep(volume)
    copy = second.copy(volume).with_name("raw-block") / "disk.img"
    for text in (b"one", b"two"):
        write(device, text)
        until(lambda text=text: copy.exists() and read(copy)[1] == text, "the copy")
    inode = copy.stat().st_ino
    first.node.down(volume)
    assert second.node.up(volume).read_bytes() == b"two".ljust(MIB, b"\0") + noise(8) + bytes(
        7 * MIB
    )
    assert copy.stat().st_ino == inode
