"""A subtree of each cgroup hierarchy, below the caller's own, so that its limits still hold."""

import json
import os
from contextlib import suppress
from pathlib import Path

from tests.cluster.harness.layout import NAME, STATE

MOUNT = Path("/sys/fs/cgroup")
_RECORD = STATE / "cgroups.json"


def require_v1():
    if not (MOUNT / "pids").is_dir():
        raise SystemExit("The test cluster needs cgroup v1 or hybrid; see docs/cluster-tests.md.")


def create():
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        hierarchy = controllers.removeprefix("name=") or "unified"
        found[hierarchy] = f"{MOUNT}/{hierarchy}{own.rstrip('/')}/{NAME}"
    _RECORD.write_text(json.dumps(found))
    for tree in trees().values():
        _make(tree)


def trees():
    found = json.loads(_RECORD.read_text()) if _RECORD.exists() else {}
    return {hierarchy: Path(tree) for hierarchy, tree in found.items()}


def _make(group):
    if not group.exists():
        group.mkdir()
        for name in ("cpuset.cpus", "cpuset.mems"):  # a new cpuset is empty, and takes no process
            if (group / name).exists():
                (group / name).write_text((group.parent / name).read_text())


def join(host):
    for tree in trees().values():
        _make(tree / host)
        _make(tree / host / "system")
        (tree / host / "cgroup.procs").write_text(str(os.getpid()))


def members(host):
    pids = []
    for folder, _, _ in os.walk(trees()["pids"] / host):
        with suppress(OSError):
            pids += map(int, Path(folder, "cgroup.procs").read_text().split())
    return pids


def remove():
    """False while the kernel still holds one."""
    for tree in trees().values():
        for folder, _, _ in os.walk(tree, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)
    return not any(tree.exists() for tree in trees().values())
