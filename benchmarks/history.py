"""A history of every commit: what it slows, what it stores, and how fast one can look into it."""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from datetime import datetime, timedelta
from statistics import median

from msgspec.structs import replace as edited

from backends.clock import Clock
from benchmarks import data
from benchmarks.load import BUSY_SQLITE
from benchmarks.rig import complete, metrics, release, seconds, site_on_minio
from benchmarks.tables import heading, row
from ridealong.settings import Settings
from snapshots.history.head import Keep
from tests.support.node import Node
from tests.support.pods import PASSWORD

COMMITS, PER_CHECKPOINT = 7200, 300
# A child's peak memory starts at its parent's, so the parent must be small.
MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


class Hurried(Clock):
    """Its date moves a second at each commit, and ends at the present."""

    def __init__(self):
        self.date = super().now() - timedelta(seconds=COMMITS)

    def now(self):
        return self.date


def _two_hours(site, name, keep):
    """Returns the pod, and the median time of the last commits."""
    pod, clock, times = site.pod(name, name=name), Hurried(), []
    remote = replace(Settings({}, pod.environment()).remote(), clock=clock)
    node = Node(remote, pod.home / "owner")
    data.tree(node.folder, 2000)
    files, chance = sorted(node.folder.rglob("*.txt")), random.Random(1)
    node.save()
    node.lease.update(lambda head: edited(head, upkeep=edited(head.upkeep, keep=keep)))
    for number in range(1, COMMITS + 1):
        clock.date += timedelta(seconds=1)
        data.change(chance.choice(files), number)
        ends_a_journal = not number % PER_CHECKPOINT
        # With no archive, earlier commits leave nothing behind, so they need not be made.
        if keep.archives or ends_a_journal or number > COMMITS - PER_CHECKPOINT:
            began = time.perf_counter()
            node.save()
            times.append(time.perf_counter() - began)
        if ends_a_journal:
            node.checkpoint()
    node.lease.release(0)
    node.close()
    complete(pod, "gc")
    return pod, median(times[-PER_CHECKPOINT:])


def long_history(rounds):
    heading(f"After {COMMITS:,} commits", "All kept", "Checkpoints only", "Ratio")
    with site_on_minio() as site:
        policies = {"all": Keep(), "checkpoints": Keep(recent_multiple=0, recent_bytes=0)}
        pods, commits = zip(*(_two_hours(site, *each) for each in policies.items()), strict=True)

        def compare(title, values, form="{:.2f} s"):
            row(title, *map(form.format, values), f"{values[0] / values[1]:.2f}")

        def timed(*words):
            def once(pod, number):
                own = {"volumes": pod.home / f"v{number}", "state_dir": pod.home / f"s{number}"}
                taken = seconds(lambda: complete(pod, *words, **own))
                if words == ("restore",):
                    complete(pod, "run", "true", **own)
                return taken

            runs = [[once(pod, number) for pod in pods] for number in range(rounds)]
            return list(map(median, zip(*runs, strict=True)))

        compare("Commits listed", [len(pod.snapshots()) for pod in pods], "{:,}")
        compare("A commit, of the last 300", [1000 * each for each in commits], "{:.1f} ms")
        heads = (site.read(f"pre/{name}/head.json") for name in policies)
        compare("The head", list(map(len, heads)), "{:,} B")
        for words in (
            ("snapshots",),
            ("snapshots", "--since", "20m ago"),
            ("snapshots", "--path", "d0/d0/file-0.txt"),
            ("cat", "d0/d0/file-0.txt", "--at", "61m ago"),
            ("gc",),
            ("restore",),
        ):
            compare(f"`{' '.join(words).replace('d0/d0/file-0.txt', 'FILE')}`", timed(*words))


def _stored(site, name):
    """Bytes, by whether restic's index or the journals have them."""
    pages = site.server.client.get_paginator("list_objects_v2")
    found = Counter()
    for page in pages.paginate(Bucket=site.bucket, Prefix=f"pre/{name}/"):
        for entry in page.get("Contents", ()):
            found["restic" if "/restic/" in entry["Key"] else "journals"] += entry["Size"]
    return found


def busy_database(minutes):
    heading(
        f"Busy SQLite, for {minutes:g} minutes",
        *("Uploaded", "Journals, at most", "Checkpoints, at the end", "Every commit back to"),
    )
    with site_on_minio() as site:
        pod = site.pod("pod", window="1s", lease_ttl=None, name="busy")
        file = data.database(pod.data, 100)
        size = file.stat().st_size
        sidecar = pod.start("run", "--", sys.executable, "-c", BUSY_SQLITE, file).until_ready()
        began, most, reaches = time.monotonic(), 0, []
        while time.monotonic() - began < 60 * minutes:
            time.sleep(10)
            most = max(most, _stored(site, "busy")["journals"])
            if time.monotonic() - began > 30 * minutes:
                reaches.append(_reach_s(pod.snapshots()))
        uploaded = metrics(sidecar)["store_bytes_total up"]
        sizes = uploaded, most, _stored(site, "busy")["restic"]
        cells = (f"{each / 1e6:,.0f} MB ({each / size:.1f}x)" for each in sizes)
        row(f"{size / 1e6:.0f} MB", *cells, f"{min(reaches):.0f} to {max(reaches):.0f} s ago")


def _reach_s(commits):
    oldest = [commit for commit in commits if commit["kind"] == "journal"][-1]
    return time.time() - datetime.fromisoformat(oldest["time"]).timestamp()


def _cost(command, env):
    """Its time, and the most memory that it had."""
    done = subprocess.run([sys.executable, "-Sc", MEASURE, *command], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return tuple(map(float, done.stdout.split()))


def looks(files):
    heading(f"In {files:,} files", "Longest", "Peak memory", "restic", "restic's memory")
    with site_on_minio() as site:
        pod = site.pod("pod")
        first = data.tree(pod.data, files)
        release(pod)
        last = max(pod.data.glob("*/*"), key=lambda folder: int(folder.name[1:]))
        data.change(next(last.iterdir()), 1)
        release(pod)
        new, old = json.loads(complete(pod, "snapshots", "--json").stdout)["snapshots"][:2]
        where = f"{site.bucket}/{site.head_key.removesuffix('head.json')}"
        repository = f"s3:{site.env['AWS_ENDPOINT_URL']}/{where}history-{site.head()['history']}"
        restic = ["restic", "--repo", f"{repository}/restic", "--no-lock", "--no-cache", "--quiet"]
        env = pod.environment() | {"RESTIC_PASSWORD": PASSWORD}
        # The time depends on how far into the index the file is, so sample it from end to end.
        folders = sorted(pod.data.glob("*/*"))
        folders = [first.parent, last, *random.Random(1).sample(folders, 10)]
        samples = [next(folder.iterdir()) for folder in folders]
        for title, ours, theirs in (
            ("`ls` of one folder", [["ls", f] for f in folders], ["ls", "latest", first.parent]),
            ("`cat` of one file", [["cat", f] for f in samples], ["dump", "latest", first]),
            ("`diff` of one change", [["diff"]], ["diff", old["restic_id"], new["restic_id"]]),
        ):
            cells = []
            for commands in ([[*site.program, *words] for words in ours], [[*restic, *theirs]]):
                taken, memory = zip(*(_cost(command, env) for command in commands), strict=True)
                cells += f"{max(taken):.2f} s", f"{max(memory):.0f} MiB"
            row(title, *cells)
