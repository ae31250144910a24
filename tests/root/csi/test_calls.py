"""What the CSI spec and the kubelet expect of each call."""

import errno
import os
import random
import signal
import stat
import subprocess
import time
from contextlib import suppress

import grpc
import pytest

from csi.node import mounts
from csi.node.image import Image
from tests.support import trees
from tests.support.plugins import ONCE_POD, capability, raw_block, refused, stub
from tests.support.waiting import until


def test_a_volume_moves_exactly_and_is_reused_where_it_has_been(node, other):
    volume = node.create(megabytes=128)
    here = node.up(volume)
    assert (os.listdir(here), stat.S_IMODE(here.stat().st_mode)) == ([], 0o777)
    trees.fill_awkwardly(here)
    written = trees.describe(here)
    node.down(volume)
    assert not here.exists()
    assert not Image(node.folder(volume)).is_attached

    there = other.up(volume)
    assert trees.describe(there) == written
    assert other.status(volume)["restore"]["lost_after"] is None
    (there / "more").write_text("there")
    other.down(volume)

    assert (node.up(volume) / "more").read_text() == "there"
    assert node.status(volume)["restore"]["outcome"] == "restored"
    inode = (here / "a/b/random").stat().st_ino
    node.down(volume)
    assert (node.up(volume) / "a/b/random").stat().st_ino == inode
    assert node.plugin.said("Keeping the disk")
    assert not node.outside(volume).snapshots("rescued")


def test_a_sidecar_and_stock_restic_read_the_same_history(node, site):
    volume = node.create()
    (node.up(volume) / "note").write_text("from a claim")
    node.down(volume)
    pod = node.outside(volume)
    pod.run("run", "--", "sh", "-c", f"echo ' and a sidecar' >> {pod.data}/note")
    assert (node.up(volume) / "note").read_text() == "from a claim and a sidecar\n"
    node.down(volume)
    command = pod.json("status")["restic_command"]
    env = os.environ | site.env | {"RESTIC_PASSWORD": site.settings["password"]}
    subprocess.run(f"{command} --no-cache", shell=True, check=True, env=env, cwd=pod.home)
    (note,) = (pod.home / "restored").rglob("note")
    assert note.read_text() == "from a claim and a sidecar\n"


def test_identity_and_registration(nodes):
    node = nodes()
    node.start("--registry-dir", node.sockets)
    assert node.call("GetPluginInfo").name == "csi.ridealong.dev"
    assert node.call("Probe").ready.value
    assert node.call("NodeGetInfo").node_id == node.name
    assert {c.rpc.type for c in node.call("NodeGetCapabilities").capabilities} == {1, 2, 3, 5, 6}
    kubelet = node.channel("csi.ridealong.dev-reg.sock")
    call, request = stub(kubelet, "GetInfo")
    info = call(request())
    assert (info.type, info.endpoint) == ("CSIPlugin", f"{node.sockets}/csi.sock")
    call, request = stub(kubelet, "NotifyRegistrationStatus")
    call(request(error="too old"))
    assert b"too old" in node.plugin.get("/readyz")[1]
    call(request(plugin_registered=True))
    assert node.plugin.get("/readyz")[0] == 200
    node.plugin.terminate().wait()
    assert os.listdir(node.sockets) == []


def test_bad_requests_are_refused_with_the_specs_codes(node):
    volume, usual = node.create(), {"volume_capabilities": [capability()]}
    assert node.create() == volume
    assert "exists" in refused("ALREADY_EXISTS", node.create, megabytes=65)
    refused("OUT_OF_RANGE", node.create, "huge", 1 << 25)
    for mention, fields in {
        "name": usual,
        "volume_capabilities": {"name": "x"},
        "ReadWriteMany": {"name": "x", "volume_capabilities": [capability(5)]},
        "not both": {"name": "x", "volume_capabilities": [raw_block(), capability()]},
        "xfs": {"name": "x", "volume_capabilities": [capability(fs_type="xfs")]},
        "'data'": {"name": "x", "volume_capabilities": [capability(mount_flags=["data=x"])]},
        "Did you mean window": usual | {"name": "x", "parameters": {"windw": "1s"}},
        "not a duration": usual | {"name": "x", "parameters": {"window": "soon"}},
        "before-hook": usual | {"name": "x", "parameters": {"before-hook": "id"}},
        "outside Kubernetes": usual | {"name": "x", "parameters": {"secret": "s"}},
        "source": usual | {"name": "x", "volume_content_source": {}},
    }.items():
        assert mention in refused("INVALID_ARGUMENT", node.call, "CreateVolume", **fields)
    for method in ("NodeStage", "NodeUnstage", "NodePublish", "NodeUnpublish", "Delete"):
        refused("INVALID_ARGUMENT", node.call, f"{method}Volume")
    check = "ValidateVolumeCapabilities"
    assert node.call(check, volume_id=volume.volume_id, **usual).HasField("confirmed")
    shared = node.call(check, volume_id=volume.volume_id, volume_capabilities=[capability(5)])
    assert not shared.HasField("confirmed")
    for unknown in ("default/volume/none", "../../etc", "a" * 129):
        refused("NOT_FOUND", node.call, check, volume_id=unknown, **usual)
        place = {"volume_id": unknown, "staging_target_path": "/nowhere"}
        refused("NOT_FOUND", node.call, "NodeStageVolume", volume_capability=capability(), **place)
        refused("NOT_FOUND", node.call, "NodeGetVolumeStats", volume_id=unknown, volume_path="/")
        node.call("NodeUnstageVolume", **place)
        node.call("DeleteVolume", volume_id=unknown)
    assert os.listdir(node.pool / "volumes") == []


def test_calls_out_of_order_are_refused_or_harmless(node):
    volume = node.create()
    node.down(volume)
    refused("FAILED_PRECONDITION", node.publish, volume)
    (node.up(volume) / "note").write_text("kept")
    node.up(volume)
    refused("FAILED_PRECONDITION", node.unstage, volume)
    refused("ALREADY_EXISTS", node.publish, volume, readonly=True)
    refused("FAILED_PRECONDITION", node.publish, volume, "second", capability(ONCE_POD))
    node.publish(volume, "second")
    node.unpublish(volume)
    node.unpublish(volume)
    assert node.outside(volume).json("status")["lease"] == "held"
    node.unpublish(volume, "second")
    assert node.outside(volume).json("status")["state"] == "released"
    node.publish(volume, "third", capability(ONCE_POD))  # with no new stage
    refused("FAILED_PRECONDITION", node.publish, volume)
    node.unpublish(volume)  # late, and for another pod
    node.call("DeleteVolume", volume_id=volume.volume_id)
    assert node.outside(volume).json("status")["lease"] == "held"
    assert (node.target(volume, "third") / "note").read_text() == "kept"


def test_the_size_is_a_limit_that_df_and_the_stats_show(node):
    volume = node.create(megabytes=32)
    here = node.up(volume)
    with pytest.raises(OSError) as caught, (here / "big").open("wb", buffering=0) as file:
        for _ in range(32 << 8):
            file.write(b"x" * 4096)
    assert caught.value.errno == errno.ENOSPC
    stats = node.call("NodeGetVolumeStats", volume_id=volume.volume_id, volume_path=str(here))
    size, inodes = stats.usage
    disk = os.statvfs(here)
    assert 24 << 20 < size.total == disk.f_blocks * disk.f_frsize < 32 << 20
    assert size.used > 20 << 20 > size.available
    assert inodes.total == inodes.used + inodes.available == disk.f_files
    node.until_condition(volume, "volume_low_space")
    node.flush(volume)  # a full volume is still saved
    assert (node.outside(volume).export() / "big").stat().st_size == (here / "big").stat().st_size


def test_mount_options_reach_the_kubelets_namespace(node):
    volume = node.create()
    here = node.up(volume)
    (here / "tool").write_text("#!/bin/sh\necho ran")
    (here / "tool").chmod(0o755)
    (here / "link").symlink_to("tool")
    assert subprocess.check_output([here / "link"]) == b"ran\n"
    strict = os.ST_RDONLY | os.ST_NOEXEC | os.ST_NOSUID | os.ST_NOATIME
    assert os.statvfs(here).f_flag & (strict | os.ST_NODEV) == os.ST_NODEV
    how = capability(mount_flags=["noexec,nosuid", "noatime"])
    node.publish(volume, "reader", how, readonly=True)
    assert os.statvfs(node.target(volume, "reader")).f_flag & strict == strict
    (here / "still writable").touch()


def test_an_fs_group_is_given_once(node, other, tmp_path):
    volume, how = node.create(), capability(volume_mount_group="2000")
    here = node.up(volume)
    trees.write(here, {"a/file": "x"})
    (here / "a/file").chmod(0o4700)
    (tmp_path / "outside").touch()
    (here / "link").symlink_to(tmp_path / "outside")
    node.down(volume)
    node.up(volume, how)
    found = [(here / name).lstat() for name in ("", "a", "a/file", "link")]
    assert {each.st_gid for each in found} == {2000}
    assert [stat.S_IMODE(each.st_mode) for each in found[:3]] == [0o2777, 0o2775, 0o4760]
    assert (tmp_path / "outside").stat().st_gid == 0
    (here / "a/file").chmod(0o600)
    node.down(volume)
    assert stat.S_IMODE((other.up(volume, how) / "a/file").stat().st_mode) == 0o600


def test_a_stage_outlives_its_call_and_an_unstage_cancels_it(node, other):
    volume = node.create()
    (node.up(volume) / "note").write_text("first")
    refused("DEADLINE_EXCEEDED", other.stage, volume, timeout=0.2)
    until(lambda: other.plugin.said("Waiting for n0"))
    other.unstage(volume)
    assert not Image(other.folder(volume)).is_attached
    assert other.status(volume) == {}

    refused("DEADLINE_EXCEEDED", other.stage, volume, timeout=0.2)
    repeats = [other.stage(volume, wait=False) for _ in range(3)]
    node.down(volume)
    for repeat in repeats:
        repeat.result()
    assert sum("Ready in epoch" in line["message"] for line in other.plugin.log) == 1
    other.publish(volume)
    assert (other.target(volume) / "note").read_text() == "first"


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 3))))
def test_each_call_may_be_repeated_time_out_or_be_cut_by_a_kill(nodes, seed):
    chance, both = random.Random(seed), [nodes().start(), nodes(own_mounts=False).start()]
    volume, notes = both[0].create(), {}

    def insist(node, call):
        """As a kubelet does: until one attempt is answered."""
        trouble = chance.choice(["repeat", "time out", "kill", "stop"])
        attempt = call(volume, wait=False, timeout=0.02 if trouble == "time out" else 60)
        if trouble in ("kill", "stop"):
            time.sleep(chance.choice([0.005, 0.05, 0.3, 1]) * chance.random())
            node.plugin.signal(signal.SIGKILL if trouble == "kill" else signal.SIGTERM)
            node.plugin.popen.wait()
            node.start()
        call(volume)
        with suppress(grpc.RpcError):
            attempt.result()

    for turn in range(2):
        node = chance.choice(both)
        insist(node, node.stage)
        insist(node, node.publish)
        assert trees.texts(node.target(volume)) == notes
        notes[f"note-{turn}"] = f"from {node.name}"
        trees.write(node.target(volume), notes)
        insist(node, node.unpublish)
        assert mounts.device_at(node.target(volume)) is None
        assert trees.texts(node.outside(volume).export()) == notes
        insist(node, node.unstage)
        assert not Image(node.folder(volume)).is_attached
    assert not both[0].outside(volume).snapshots("rescued")
