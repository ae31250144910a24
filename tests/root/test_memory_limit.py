"""A restore and a save in a real cgroup whose limit has no room for helper processes."""

import os
import random
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import trees
from tests.support.pods import Site
from tests.support.waiting import until

LIMIT = 110 << 20


@pytest.fixture
def cgroup(request):
    limit = str(getattr(request, "param", LIMIT))
    rows = [row.split(":", 2) for row in Path("/proc/self/cgroup").read_text().splitlines()]
    own = [path for _, controllers, path in rows if controllers == "memory"]
    # In version 2 a group that holds processes cannot have limited groups below it.
    above = Path(f"/sys/fs/cgroup/memory{own[0]}" if own else "/sys/fs/cgroup")
    (group := above / f"ridealong-test-{os.getpid()}").mkdir()
    try:
        (group / ("memory.limit_in_bytes" if own else "memory.max")).write_text(limit)
        yield group
    finally:
        group.rmdir()


def test_a_restore_finishes_under_a_tight_limit(cgroup, minio, tmp_path):
    chance = random.Random(0)
    files = {f"{n % 200}/{n}": chance.randbytes(3000) for n in range(10_000)}
    with closing(Site(tmp_path, minio, "s3")) as site:
        seed, pod = site.seed(files | {"large": chance.randbytes(250 << 20)}), site.pod("pod")
        pod.wrapper = ["sh", "-ec", f'echo $$ > {cgroup}/cgroup.procs; exec "$@"', "sh"]

        pod.run("restore")

    assert trees.describe(pod.data) == trees.describe(seed.data)


@pytest.mark.parametrize("cgroup", [200 << 20], indirect=True)
def test_a_save_under_a_tight_limit_starts_no_helper(cgroup, minio, tmp_path):
    with closing(Site(tmp_path, minio, "s3")) as site:
        pod, seen = site.pod("pod").write({"large": random.Random(0).randbytes(250 << 20)}), set()
        pod.wrapper = ["sh", "-ec", f'echo $$ > {cgroup}/cgroup.procs; exec "$@"', "sh"]

        first_commit = pod.start("restore")

        def has_ended():
            seen.update((cgroup / "cgroup.procs").read_text().split())
            return first_commit.popen.poll() is not None

        until(has_ended, "the first commit")
        assert seen == {str(first_commit.wait().popen.pid)}
        assert trees.describe(pod.export()) == trees.describe(pod.data)
