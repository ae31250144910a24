"""What consistent snapshots cost an app: its pauses, and its throughput."""

import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import data
from benchmarks.rig import finish, site_on_minio
from tests.soak.apps import NOBODY, postgresql, python, shell

PACED_S = 70
PACE = 200  # transactions a second
FLAT_OUT_S = 32  # two saves at the default window
PAIRS = 4

SQLITE = """
import os, random, sqlite3, time
db = sqlite3.connect("app.db", isolation_level=None)
db.executescript("pragma journal_mode=wal; pragma synchronous=full")
span, pace, started, count = %d, %d, time.monotonic(), 0
while time.monotonic() < started + span:
    row = os.urandom(500).hex(), random.randrange(97000)
    db.execute("update rows set body = ? where id = ?", row)
    count += 1
    if pace:
        time.sleep(max(0, started + count / pace - time.monotonic()))
print("tps =", count / span)
"""
POSTGRESQL = """
export PGHOST=$(dirname $PWD)
[ -d db ] || initdb -U test -D db --no-sync
pg_ctl -D db -o "-k $PGHOST -c listen_addresses=" -l ../server.log start
trap 'pg_ctl -D db stop' EXIT
pgbench %s
"""


@dataclass(frozen=True)
class App:
    fill: Callable
    load: Callable[[int, int], str]  # from seconds and a pace, or 0, to a script that prints tps


APPS = {
    "SQLite, 100 MB": App(
        lambda folder: data.database(folder, 100), lambda *given: python(SQLITE % given)
    ),
    "PostgreSQL, pgbench at scale 7": App(
        lambda folder: shell(postgresql(POSTGRESQL % "-i -q -s 7"), folder),
        lambda span, pace: postgresql(POSTGRESQL % f"-c 2 -T {span} {f'-R {pace}' * bool(pace)}"),
    ),
}


def rate(output):
    return float(re.search(r"tps = ([\d.]+)", output)[1])


def protected(pod, script, **settings):
    """Its rate, the labels of the commits made while it ran, and the lengths of its pauses."""
    pod.wrapper = NOBODY
    command = "bash", "-ec", f"cd {pod.data}\n{script}"
    running = finish(pod.start("run", "--", *command, log_level="debug", **settings))
    log = running.stderr.partition("Protecting")[2].partition("Stopping")[0]
    lengths = map(float, re.findall(r"Paused the app for ([\d.]+) s", log))
    return rate(running.stdout), re.findall(r"Saved commit \w+ \((\w+)", log), sorted(lengths)


def lengths(app):
    with site_on_minio() as site:
        pod = site.pod("pod", window="1s", lease_ttl=None)
        app.fill(pod.data)
        return protected(pod, app.load(PACED_S, PACE))[1:]


def throughput(app):
    """Runs alone and protected take turns, each on a database of its own.

    The store is in memory, since a real one would not share the app's disk.
    """
    with site_on_minio(store_in="/dev/shm") as site:
        bare, pod = site.pod("bare"), site.pod("pod", window=None, lease_ttl=None)
        for each in (bare, pod):
            app.fill(each.data)
        script, alone, runs = app.load(FLAT_OUT_S, 0), [], []
        for _ in range(PAIRS):
            os.sync()
            command = [*NOBODY, "bash", "-ec", script]
            alone.append(rate(subprocess.check_output(command, cwd=bare.data, text=True)))
            os.sync()
            runs.append(protected(pod, script))
        rates, labels, pauses = zip(*runs, strict=True)
        return alone, rates, [x for run in labels for x in run], [x for run in pauses for x in run]
