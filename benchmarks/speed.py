"""Saves and restores, beside stock restic."""

import os
import shutil
import subprocess
import time
from statistics import median

from benchmarks import data
from benchmarks.rig import (
    Gauge,
    commit_times,
    finish,
    mebibytes,
    metrics,
    requests,
    seconds,
    site_on_minio,
    stock,
    warm,
)
from tests.support.waiting import until

SHAPES = {
    "tree": data.tree,
    "db": data.database,
    "10 x tree": lambda top: data.tree(top, 1_000_000),
    "10 x db": lambda top: data.database(top, 10_000),
    "one folder": lambda top: data.tree(top, per_folder=100_000),
}
CHANGES = 3


def measure(shape, slow=False, peer=True):
    """Times are pairs: ours, and restic's if `peer`."""
    with site_on_minio(slow) as site:
        old, new = site.pod("old"), site.pod("new")
        file = SHAPES[shape](old.data)

        def theirs(node, *arguments):
            return seconds(lambda: stock(site, node, *arguments)) if peer else None

        theirs(old, "init")
        found = {}

        def start(pod, name):
            """The whole command, which for `old` makes the first snapshot."""
            process = pod.start("restore")
            with Gauge(process.popen.pid) as gauge:
                finish(process)
            found[f"{name} MiB"] = gauge.peak

        warm(old.data)
        ours = seconds(lambda: start(old, "first"))
        if peer:
            warm(old.data)
        found["first"] = ours, theirs(old, "backup", old.data)

        sidecar = old.sidecar(window="1s")
        until(lambda: sidecar.status()["state"] == "saved")
        commits, backups = [], []
        for number in range(CHANGES):
            before, done = metrics(sidecar), len(commit_times(sidecar))
            data.change(file, number)
            until(lambda done=done: len(commit_times(sidecar)) > done)
            after = metrics(sidecar)
            sent = after["store_bytes_total up"] - before["store_bytes_total up"]
            calls = sum(requests(after).values()) - sum(requests(before).values())
            commits.append((commit_times(sidecar)[done], sent, calls))
            time.sleep(1)
            backups.append(theirs(old, "backup", old.data))
        taken, found["bytes"], found["requests"] = map(median, zip(*commits, strict=True))
        found["commit"] = taken, median(backups) if peer else None
        found["steady MiB"] = mebibytes(sidecar.popen.pid)
        finish(sidecar.terminate())

        sidecar = old.sidecar()
        finish(old.start("flush"))
        flushes = []
        for number in range(CHANGES):
            data.change(file, CHANGES + number)
            flushes.append(seconds(lambda: finish(old.start("flush"))))
        found["flush"] = median(flushes), found["commit"][1]
        finish(sidecar.terminate())

        def restore_theirs():
            stock(site, new, "restore", "latest", "--target", new.home / "stock")
            os.sync()  # as ridealong does

        found["restore"] = seconds(lambda: start(new, "restore")), peer and seconds(restore_theirs)
        subprocess.run(["diff", "-rq", old.data, new.data], check=True)
        shutil.rmtree(new.home)
        return found
