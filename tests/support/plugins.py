"""Real node plugins, driven over their sockets as a kubelet would. All of it needs root.

Each plugin has a mount namespace of its own, as in a container. It shares only its kubelet's
folder with this process, whose own namespace is private.
"""

import ctypes
import fcntl
import functools
import itertools
import json
import os
import shutil
import struct
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

os.environ.update(GRPC_ENABLE_FORK_SUPPORT="0", GRPC_VERBOSITY="NONE")

import grpc

from csi.guard import FITHAW
from csi.node import mounts, trace
from csi.node.image import Image
from csi.services.messages import MESSAGES, METHODS
from tests.support.block_devices import detach_as_a_reboot_would, devices_of
from tests.support.pods import Process
from tests.support.waiting import PATIENCE_S, until

ONCE, ONCE_POD = 7, 6  # access modes
QUIET = {"window": "1h", "lease-ttl": "1h"}  # nothing is saved unasked, and no lease expires
_NEW_MOUNT_NAMESPACE, _SHUTDOWN, _NO_FLUSH = 0x20000, 0x8004587D, 2


@functools.cache
def enter_private_mounts():
    assert ctypes.CDLL(None).unshare(_NEW_MOUNT_NAMESPACE) == 0, "these tests need root"
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


def capability(mode=ONCE, **mount):
    return {"mount": mount, "access_mode": {"mode": mode}}


def raw_block(mode=ONCE):
    return {"block": {}, "access_mode": {"mode": mode}}


def refused(code, call, *arguments, **options):
    """Returns the message."""
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        assert error.code().name == code, (error.code(), error.details())
        return error.details()
    raise AssertionError(f"it was not refused with {code}")


def ioctl(folder, request, argument=0):
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.ioctl(fd, request, argument)
    finally:
        os.close(fd)


def stub(channel, method):
    service = next(name for name, methods in METHODS.items() if method in methods)
    request, response = (MESSAGES[name] for name in METHODS[service][method])
    call = channel.unary_unary(
        f"/{service}/{method}", request.SerializeToString, response.FromString
    )
    return call, request


class Node:
    def __init__(self, site, name, *, own_mounts=True, pool_megabytes=None, **settings):
        enter_private_mounts()
        self.site, self.name, self.home = site, name, site.folder / name
        self.kubelet, self.pool = self.home / "kubelet", self.home / "pool"
        self.env, self.plugin, self._channel = dict(site.env), None, None
        self._wrapper = ["unshare", "--mount", "--propagation=unchanged"] if own_mounts else []
        self._count = itertools.count()
        self.sockets = tempfile.mkdtemp(dir="/tmp")  # since a socket's path must be short
        self.settings = {key: site.settings[key] for key in ("store", "password", "listen")}
        self.settings |= {"gc_schedule": "off", "verify_schedule": "off", "pool_keep_free": "0%"}
        self.settings |= settings
        for folder in (self.kubelet, self.pool):
            folder.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "--make-shared", "none", self.kubelet], check=True)
        if pool_megabytes:
            with (self.home / "disk").open("wb") as disk:
                disk.truncate(pool_megabytes << 20)
            subprocess.run(["mkfs.ext4", "-qm0", disk.name], check=True)
            subprocess.run(["mount", "-o", "loop", disk.name, self.pool], check=True)

    def start(self, *flags):
        command = [*self._wrapper, *self.site.program, "csi", "--node-name", self.name, *flags]
        command += ["--csi-endpoint", f"unix://{self.sockets}/csi.sock", "--pool-dir", self.pool]
        ours = {f"RIDEALONG_{name.upper()}": str(value) for name, value in self.settings.items()}
        stem = self.home / f"plugin-{next(self._count)}"
        self.plugin = Process(command, os.environ | self.env | ours, stem)

        def serves():
            assert self.plugin.popen.poll() is None, self.plugin.stderr
            return self.plugin.said("Serving csi.ridealong.dev")

        until(serves, "the plugin")
        self._channel = self.channel("csi.sock")
        return self

    def channel(self, name):
        return grpc.insecure_channel(
            f"unix:{self.sockets}/{name}", [("grpc.use_local_subchannel_pool", 1)]
        )

    def call(self, method, timeout=PATIENCE_S, *, wait=True, **fields):
        call, request = stub(self._channel, method)
        return (call if wait else call.future)(request(**fields), timeout=timeout)

    def create(
        self, name="claim", megabytes=64, *, source=None, claim=None, block=False, **parameters
    ):
        """`source` is a volume or a snapshot."""
        given = QUIET | {key.replace("_", "-"): value for key, value in parameters.items()}
        given |= {"csi.storage.k8s.io/pvc/name": claim} if claim else {}
        kind = "snapshot" if hasattr(source, "snapshot_id") else "volume"
        return self.call(
            "CreateVolume",
            name=name,
            capacity_range={"required_bytes": megabytes << 20},
            volume_capabilities=[raw_block() if block else capability()],
            parameters=given,
            volume_content_source=source and {kind: {f"{kind}_id": getattr(source, f"{kind}_id")}},
        ).volume

    def delete(self, volume):
        self.call("DeleteVolume", volume_id=volume.volume_id)

    def snapshot(self, volume, name="snapshot"):
        return self.call("CreateSnapshot", name=name, source_volume_id=volume.volume_id).snapshot

    def staging(self, volume):
        return self.kubelet / f"stage-{volume.volume_id[-12:]}"

    def target(self, volume, pod="pod"):
        return self.kubelet / f"{pod}-{volume.volume_id[-12:]}"

    def _mounting(self, volume, how):
        self.staging(volume).mkdir(exist_ok=True)
        is_block = volume.volume_context.get("mode") == "block"
        return {
            "volume_id": volume.volume_id,
            "staging_target_path": str(self.staging(volume)),
            "volume_capability": how or (raw_block() if is_block else capability()),
            "volume_context": volume.volume_context,
        }

    def stage(self, volume, how=None, **options):
        return self.call("NodeStageVolume", **self._mounting(volume, how), **options)

    def publish(self, volume, pod="pod", how=None, *, uid=None, **options):
        """Volumes that are published with the same `uid` belong to one pod."""
        fields = self._mounting(volume, how) | {"target_path": str(self.target(volume, pod))}
        about = {"namespace": "default", "name": pod, "uid": uid} if uid else {}
        about = {f"csi.storage.k8s.io/pod.{key}": value for key, value in about.items()}
        fields["volume_context"] = {**volume.volume_context, **about}
        return self.call("NodePublishVolume", **fields, **options)

    def unpublish(self, volume, pod="pod", **options):
        place = {"volume_id": volume.volume_id, "target_path": str(self.target(volume, pod))}
        return self.call("NodeUnpublishVolume", **place, **options)

    def unstage(self, volume, **options):
        place = {"volume_id": volume.volume_id, "staging_target_path": str(self.staging(volume))}
        return self.call("NodeUnstageVolume", **place, **options)

    def up(self, volume, how=None, uid=None):
        """Returns what the pod sees."""
        self.stage(volume, how)
        self.publish(volume, how=how, uid=uid)
        return self.target(volume)

    def down(self, volume):
        self.unpublish(volume)
        self.unstage(volume)

    def folder(self, volume):
        return self.pool / "volumes" / volume.volume_id.replace("/", "~")

    def status(self, volume):
        listed = self.plugin.status()["volumes"]
        return next((each["status"] for each in listed if each["volume"] == volume.volume_id), {})

    def until_condition(self, volume, kind):
        def found():
            conditions = self.status(volume).get("conditions", ())
            return next((each["message"] for each in conditions if each["type"] == kind), None)

        return until(found, f"condition {kind}")

    def outside(self, volume):
        """For running commands on the volume's history."""
        return self.site.pod(f"{self.name}-{next(self._count)}", name=volume.volume_context["name"])

    def flush(self, volume, *flags):
        self.outside(volume).run("flush", *flags, state_dir=self.folder(volume) / "state")

    def head(self, volume):
        return json.loads(self.site.read(f"pre/{volume.volume_context['name']}/head.json"))

    def guard_pid(self):
        pid = self.plugin.popen.pid
        tasks = Path(f"/proc/{pid}/task").glob("*/children")
        children = [child for task in tasks for child in task.read_text().split()]
        (guard,) = [c for c in children if b"guard.py" in Path(f"/proc/{c}/cmdline").read_bytes()]
        return int(guard)

    def _targets(self):
        return [path for path in self.kubelet.iterdir() if mounts.device_at(path)]

    def _take_devices_away(self, *request):
        """Detach the raw block devices, after that ioctl on the file system beneath each."""
        for folder in filter(devices_of, self.pool.glob("*/*")):
            (image := Image(folder)).mount(local_sync=True)
            with suppress(OSError):
                ioctl(image.point, *request)
            image.unmount()
            detach_as_a_reboot_would(folder)

    def lose_power(self):
        """Whatever was not synced is gone, every mount too, and the boot id changes."""
        self.plugin.kill()
        self._take_devices_away(_SHUTDOWN, struct.pack("I", _NO_FLUSH))
        for target in self._targets():
            if target.is_dir():
                ioctl(target, _SHUTDOWN, struct.pack("I", _NO_FLUSH))
            mounts.unmount(target)
        for folder in (self.pool / "volumes").iterdir():
            until(lambda folder=folder: not Image(folder).is_attached, "the image to be detached")
            boot_id = json.loads((folder / "state/state.json").read_text())["boot_id"]
            for file in (folder / "state/state.json", folder / "volume.json"):
                file.write_text(file.read_text().replace(boot_id, "an-earlier-boot"))

    def close(self):
        if self.plugin:
            self.plugin.kill()
        trace.remove_instance(trace.instance_name(self.name, self.pool.resolve()))
        for target in self._targets():
            with suppress(OSError):
                ioctl(target, FITHAW)
            mounts.unmount(target, lazily=True)
        self._take_devices_away(FITHAW)
        images = [Image(folder) for folder in self.pool.glob("*/*") if folder.is_dir()]
        for image in images:
            image.unmount()
        until(lambda: not any(image.is_attached for image in images), "the loop devices to go")
        for image in images:
            image.file.unlink(missing_ok=True)
        shutil.rmtree(self.sockets)
        for folder in (self.kubelet, self.pool):
            mounts.unmount(folder, lazily=True)
        (self.home / "disk").unlink(missing_ok=True)
