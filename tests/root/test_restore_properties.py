"""tests/e2e/test_restore_properties.py with real users, capabilities and device nodes."""

import os
import stat
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import odd_volumes, quick
from tests.support.forged import Entry, file, folder, forge, remote_of
from tests.support.observer import observe
from tests.support.odd_volumes import (
    AS_INJECTED,
    DEFAULT,
    MASK,
    OTHER,
    OWNER,
    OWNING_GROUP,
    STRANGER,
    TARGETS,
    USER,
    WITHOUT_CAPABILITIES,
    acl,
)
from tests.support.pods import Site

WHO = {
    "root": (0, []),
    "user": (1000, ["setpriv", "--reuid=1000", "--regid=1000", "--clear-groups"]),
    "injected": (0, AS_INJECTED),
    "powerless": (0, WITHOUT_CAPABILITIES),
}


@pytest.fixture
def site():
    assert os.geteuid() == 0, "these tests need root"
    with tempfile.TemporaryDirectory() as home, closing(Site(Path(home), None, "file")) as site:
        os.chmod(home, 0o755)  # pytest's own folders are closed to other users
        site.program = quick.PROGRAM
        yield site


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("who", WHO)
def test_any_volume_comes_back_or_each_difference_is_named(site, who, target):
    us, inner = WHO[who]
    seed = f"{who} {target}"

    told = odd_volumes.check_restore(site, seed, target, us, outer=["unshare", "-m"], inner=inner)

    assert any("CAP_MKNOD" in cause for _, _, cause in told) == (who != "root")
    assert any(kind == "owner" for kind, _, _ in told) == (who in ("user", "powerless"))


def test_nothing_inherits_from_a_top_that_is_another_users(site):
    ours = {"owner": (1000, 1000)}
    entries = {b"": folder(0o700, **ours), b"in": folder(0o750, **ours)}
    entries |= {path: file(mode=0o640, **ours) for path in (b"small", b"in/small")}
    entries[b"large"] = Entry(0o100640, chunks=[b"a", b"b"], xattrs={b"user.a": b"1"}, **ours)
    entries[b"fifo"] = Entry(0o10640, **ours)
    forge(remote_of(site), entries)
    pod = site.pod("pod")
    subprocess.run(["chown", "-R", "1000", pod.home, site.bucket], check=True)
    os.chown(pod.data, 0, 2000)
    pod.data.chmod(0o2777)
    shared = acl((OWNER, 4), (USER, 7, STRANGER), (OWNING_GROUP, 7), (MASK, 7), (OTHER, 7))
    os.setxattr(pod.data, DEFAULT, shared)
    pod.wrapper = WHO["user"][1]

    restore = pod.run("restore")

    assert restore.said(f"{pod.data} keeps this disk's system.posix_acl_default")
    assert restore.said(f"{pod.data} had mode 0700 and has 2777: that change was not permitted")
    found = observe(os.fsencode(pod.data))
    for path in filter(None, entries):
        (info, content, _, xattrs), saved = found[path], entries[path]
        assert (info.st_mode, info[4:6], xattrs) == (saved.mode, saved.owner, saved.xattrs)
        assert content == b"".join(saved.chunks)


def test_a_real_device_node_is_saved_and_does_not_cost_an_injected_pod_its_volume(site):
    old, new = site.pod("old").write({"file": "x"}), site.pod("new")
    os.mknod(old.data / "device", stat.S_IFCHR | 0o600, os.makedev(240, 7))
    old.cycle()
    new.wrapper = AS_INJECTED

    assert new.cycle().said(f"{new.data}/device was left out: making a device node needs CAP_MKNOD")
    assert os.listdir(new.data) == ["file"]
