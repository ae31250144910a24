"""Claims with volumeMode: Block, on real kubelets."""

import json
import time

import pytest

from csi.node.image import Image
from tests.cluster import chart, kube, volume_type
from tests.cluster.harness.layout import NODES, STATE
from tests.cluster.kube import kubectl, other, ridealong, until
from tests.cluster.test_volume_type import history_of
from tests.cluster.volume_type import (
    WINDOW_S,
    claim,
    claim_spec,
    events,
    listed,
    on_a_claim,
    plugin_on,
)
from tests.cluster.workloads import IDLE, lines_of

DEVICE = "/dev/claim"
# The mount is in the container's own namespace, so it goes with the container, or with its node.
OWN_FILE_SYSTEM = f"""
set -e
if blkid -p {DEVICE}; then e2fsck -p {DEVICE} || test $? = 1; else mkfs.ext4 -q {DEVICE}; fi
e2fsck -fn {DEVICE}
mkdir -p /data
mount {DEVICE} /data
test -e /data/bulk || head -c 20M /dev/urandom > /data/bulk
sync /data/bulk
trap exit TERM
while true; do echo "$UID_ $(date +%s.%N)" >> /data/lines; sync /data/lines; sleep 0.05; done
"""


@pytest.fixture(scope="module", autouse=True)
def store():
    parameters = {"window": f"{WINDOW_S}s", "lease-ttl": "10s", "reschedule": "true"}
    with volume_type.installed(**parameters) as settings:
        yield settings


@pytest.fixture(autouse=True)
def driver(request):
    for node in NODES:
        plugin_on(node)
    chart.spread()
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed > failures:
        print(volume_type.logs())


def on_a_device(name, script=IDLE, size="64Mi", **more):
    app = on_a_claim(name, script, claim_spec(size, volumeMode="Block"))
    pod = app["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    del pod["securityContext"], container["volumeMounts"], container["securityContext"]
    container |= {"volumeDevices": [{"name": "data", "devicePath": DEVICE}], **more}
    return app


def await_detached(node, name):
    image = Image(STATE / node / "lib/ridealong/volumes" / name.replace("/", "~"))
    assert image.file.exists()
    until(lambda: not image.is_attached, f"the loop devices of {node} to go")


def megabytes(pod):
    return int(pod.run(f"blockdev --getsize64 {DEVICE}")) / (1 << 20)


def test_a_pods_own_file_system_is_moved_by_a_killed_node(space, store, tmp_path):
    has_written = {"exec": {"command": ["sh", "-c", 'grep -q "$UID_" /data/lines']}}
    more = {"securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}}
    more["readinessProbe"] = has_written | {"periodSeconds": 1, "timeoutSeconds": 5}
    space.apply(on_a_device("app", OWN_FILE_SYSTEM, "256Mi", **more))
    old, name = space.ready("app-0"), history_of(space, "data-app-0")
    assert megabytes(old) == 256
    bulk = old.run("sha256sum /data/bulk")
    # For longer than the window, or losing everything would pass.
    until(lambda: float((at := lines_of(old, old))[-1]) - float(at[0]) > 2 * WINDOW_S, "writes")
    until(lambda: not listed(space)["app-0"]["risk"], "the claim to be shown as saved")

    killed_at = time.time()
    kube.kill_node(old.node)
    await_detached(old.node, name)
    new = space.ready("app-0", after=old)
    assert (new.node, new.run("sha256sum /data/bulk")) == (other(old.node), bulk)
    assert killed_at - float(lines_of(new, old)[-1]) <= WINDOW_S
    assert "data-app-0" in events(space, "Rescheduled")

    kube.mend_nodes()
    plugin_on(old.node)
    kubectl("cordon", new.node)
    new.run("echo never synced > /data/note")
    new.delete()
    back = space.ready("app-0", after=new)
    assert (back.node, back.run("cat /data/note")) == (old.node, "never synced\n")
    assert back.run("sha256sum /data/bulk") == bulk
    await_detached(new.node, name)

    ridealong("export", tmp_path / "copy", env=store | {"RIDEALONG_NAME": name})
    found = (tmp_path / "copy/disk.img").stat()
    assert (found.st_size, found.st_blocks * 512 < 64 << 20) == (256 << 20, True)


def test_a_device_grows_in_use_and_is_cloned(space):
    space.apply(on_a_device("app"))
    pod = space.ready("app-0")
    pod.run(f"echo kept > {DEVICE}")
    volume = space.get("pvc", "data-app-0")["spec"]["volumeName"]
    assert space.get("pv", volume)["spec"]["volumeMode"] == "Block"
    larger = {"spec": {"resources": {"requests": {"storage": "128Mi"}}}}
    space.kubectl("patch", "pvc/data-app-0", "-p", json.dumps(larger))
    until(lambda: megabytes(pod) == 128, "the device to grow")

    def capacity():
        return space.get("pvc", "data-app-0")["status"]["capacity"]["storage"]

    until(lambda: capacity() == "128Mi", "the claim's new size")

    source = {
        "size": "128Mi",
        "dataSource": {"kind": "PersistentVolumeClaim", "name": "data-app-0"},
    }
    space.apply(
        claim("data-copy-0", volumeMode="Block", **source),
        on_a_device("copy"),
        claim("files", **source),
    )
    copy = space.ready("copy-0")
    assert (megabytes(copy), copy.run(f"head -c 5 {DEVICE}")) == (128, "kept\n")
    said = until(lambda: events(space, "ProvisioningFailed").get("files"), "a refusal")
    assert "volumeMode: Block" in said
