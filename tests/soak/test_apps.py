"""Snapshots of real apps under load, each restored and judged. `make soak` takes 100 of each."""

import math
import os
import shutil
import sqlite3
from collections import Counter

import pytest

from backends.clock import Clock
from sidecar.control import ask_flush, ask_status
from tests.e2e.conftest import on
from tests.soak.apps import APPS, NOBODY
from tests.support.waiting import until

FULL = "SOAK" in os.environ
SNAPSHOTS = int(os.environ.get("SNAPSHOTS", 100 if FULL else 2))


def verdicts(site, name, **settings):
    """Each snapshot's label, and what its judge raised."""
    app, pod = APPS[name], site.pod("pod", engine="native", **settings)
    pod.wrapper = NOBODY
    if app.volumes:
        pod.settings["volumes"] = ",".join(f"{v}={pod.data}/{v}" for v in app.volumes)
    running = pod.start("run", "--", "bash", "-ec", f"cd {pod.data}\n{app.load}").until_ready()
    until(lambda: (pod.home / "ready").exists() or running.popen.poll(), "the load")
    previous = None
    if settings.get("window"):  # so that no commit from before the load is judged
        previous = ask_flush(pod.state, Clock(), force=False, timeout_s=None)
    while True:
        assert running.popen.poll() is None, running.stderr[-2000:]
        if settings.get("window"):  # unasked, since a flush's scan could hide a missed write
            commit = until(lambda: (c := ask_status(pod.state).commit) != previous and c)  # noqa: B023
        else:
            commit = ask_flush(pod.state, Clock(), force=False, timeout_s=None)
            assert commit != previous, "the load has stopped"
        # The newest, since a checkpoint may drop this one. Its warning gives its label.
        copy, previous = pod.home / "copy", commit
        label = "fuzzy" if pod.run("export", copy).said("is fuzzy") else "consistent"
        try:
            app.judge(copy)
            yield label, None
        except (AssertionError, sqlite3.DatabaseError) as error:
            yield label, error
        shutil.rmtree(copy)


@on("file")
@pytest.mark.parametrize("name", APPS if FULL else ["sqlite-wal", "lmdb", "git"])
def test_no_snapshot_is_torn(site, name):
    settings = {"consistency": "strict", "store_timeout": "5m"}
    if name.startswith("mariadb"):
        settings = {"window": "4s"}
    labels, found = Counter(), verdicts(site, name, **settings)
    for _ in range(math.ceil(SNAPSHOTS * APPS[name].share)):
        label, error = next(found)
        assert error is None
        labels[label] += 1
    print(f"{name}: {dict(labels)}, none torn")
    assert labels.keys() == {"consistent"}


@on("file")
def test_the_same_harness_finds_torn_ones_with_consistency_off(site):
    found = verdicts(site, "sqlite-rollback", consistency="off")
    count, (label, _) = next(
        (count, verdict)
        for count, verdict in zip(range(1, 101), found, strict=False)
        if verdict[1] is not None
    )
    print(f"with CONSISTENCY=off, snapshot {count} was torn")
    assert label == "fuzzy"
