"""Which processes count as the app's. Anything else must never be signalled."""

from pathlib import PurePosixPath

import pytest

from sidecar.processes import can_write, container_beside, mounts

POD = "/kubepods/burstable/pod1"


@pytest.mark.parametrize(
    ("theirs", "ours", "beside"),
    [
        (f"{POD}/app", f"{POD}/sidecar", True),
        (f"{POD}/app/service", f"{POD}/sidecar", True),
        (f"{POD}/sidecar", f"{POD}/sidecar", False),
        ("/kubepods/burstable/pod2/app", f"{POD}/sidecar", False),
        ("/system.slice/kubelet", f"{POD}/sidecar", False),
        ("/system.slice/database", "/system.slice/ridealong", False),
        ("/../app", "/", True),
        ("/../../pod2/app", "/", False),
        ("/..", "/", False),
        ("/", "/", False),
        ("/user.slice", "/", False),
    ],
)
@pytest.mark.parametrize("form", ["0::{}\n", "8:pids:{}\n0::/\n"], ids=["v2", "v1"])
def test_only_another_container_of_the_pod_is_beside_us(form, theirs, ours, beside):
    assert container_beside(form.format(theirs), form.format(ours)) == beside


OURS = "1 0 0:9 / / rw\n2 1 8:1 /pods/my\\040data /volume rw,relatime"


@pytest.mark.parametrize(
    ("theirs", "writes"),
    [
        ("8:1 /pods/my\\040data /data rw", True),
        ("8:1 /pods/my\\040data/sub /data rw", True),
        ("8:1 /pods /all rw", True),
        ("8:1 /pods/my\\040data /data ro", False),
        ("8:1 /pods/my\\040data2 /volume rw", False),
        ("8:2 /pods/my\\040data /volume rw", False),
    ],
)
def test_only_a_writable_mount_of_the_volume_counts(theirs, writes):
    assert can_write(mounts(f"5 4 {theirs}"), mounts(OURS), PurePosixPath("/volume")) == writes
