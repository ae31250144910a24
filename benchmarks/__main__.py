"""Measures the figures in docs/performance.md."""

import argparse
import os
import signal
from pathlib import Path
from statistics import mean

from benchmarks import (
    churn,
    difference,
    history,
    load,
    paced,
    pauses,
    speed,
    start,
    strain,
    upload_limit,
)
from benchmarks.chart import draw
from benchmarks.tables import heading, row
from tests.conftest import pytest_configure as keep_off_real_accounts

CHART = Path(__file__).parent.parent / "docs" / "performance.svg"
RESTORE_ONLY = "40,000 files"
WORK = {
    "commit": "commit one change, inside the sidecar",
    "flush": "`flush`, the whole command",
    "first": "first snapshot",
    "restore": "restore, the whole command",
}
COMMIT_CASES = ("sqlite-small", "sqlite-large", "postgresql", "extents")
HISTORY_CASES = ("long", "bytes", "looks")
NEED_ROOT = ("claims", "commits")
# S3 Standard in us-east-1, in dollars a request.
PRICES = {"put": 5e-6, "swap": 5e-6, "list": 5e-6, "get": 4e-7, "delete": 0}


def beside_restic(slow, changes=True):
    heading(
        "With 30 ms a request" if slow else "Work", "ridealong", "restic", "Times restic's speed"
    )
    rounds, ratios, found = options.rounds or (1 if slow else 3), {}, {}
    for shape in options.shape or ("tree", "db", *([] if slow else [RESTORE_ONLY])):
        whole = changes and shape != RESTORE_ONLY
        measured = speed.measure(shape, slow, rounds=rounds, changes=whole)
        if whole:
            found[shape] = measured
        for key in WORK if whole else ["restore"] if changes else ["first", "restore"]:
            ours, theirs = measured[key]
            ratios[f"{shape}: {key}"] = theirs / ours
            cells = f"{ours:.3g} s", f"{theirs:.3g} s", f"{theirs / ours:.3g}"
            memory = "" if changes else f" (peak {measured[f'{key} MiB']:.0f} MiB)"
            row(f"{shape}: {WORK[key]}{memory}", *cells)
    if changes and not slow:
        if not (options.shape or options.rounds):
            CHART.write_text(draw(ratios))
        sizes(found.items())


def empty_volume():
    columns = {
        "whole": "Start to finish",
        "whole CPU": "CPU",
        "rest": "Without scrypt",
        "scrypt": "scrypt alone",
        "restic": "restic",
    }
    heading("`restore` of an empty volume", *columns.values())
    found = start.measure(options.slow, options.rounds or 5)
    for case in (start.NEW, start.EXISTING):
        row(case, *(f"{found[case, column]:.2f} s" for column in columns))


def by_difference():
    def cells(taken, size):
        return f"{taken:.3g} s", f"{size / 1e6:.2f} MB"

    heading("Restore", "Time", "Downloaded", "Of a full restore", "restic", "restic downloaded")
    cases = options.case or difference.CASES
    for shape in options.shape or ("db", "tree"):
        full = None
        for case, ours, theirs in difference.measure(speed.SHAPES[shape], options.slow, cases):
            full = full or ours[1]
            peer = cells(*theirs) if theirs else ("", "")
            row(f"{shape}: {case}", *cells(*ours), f"{ours[1] / full:.2%}", *peer)


def after_churn():
    heading("Restore db, with 30 ms a request", "Time", "Downloaded", "Times a fresh one's time")
    found = churn.measure(options.minutes, options.megabytes, options.rounds or 3)
    for name, case in {
        "fresh": "Fresh",
        "churned": f"After {options.minutes:g} minutes of random writes and a kill",
        "restic": "restic, fresh",
    }.items():
        taken, size = found[name]
        row(case, f"{taken:.3g} s", f"{size / 1e6:.0f} MB", f"{taken / found['fresh'][0]:.2f}")


def sizes(found):
    heading(
        "Volume",
        "First",
        "Commit",
        "Sent",
        "Flush",
        "Restore",
        "Steady",
        "Peak: first",
        "Peak: restore",
        "Restore over steady",
    )
    for shape, measured in found:
        first, commit, flush, restore = (
            f"{measured[k][0]:.3g} s" for k in ("first", "commit", "flush", "restore")
        )
        sent = f"{measured['bytes'] / 1000:.1f} kB in {measured['requests']:.0f} requests"
        memory = (f"{measured[f'{name} MiB']:.0f} MiB" for name in ("steady", "first", "restore"))
        excess = f"{measured['restore MiB'] - measured['steady MiB']:+.0f} MiB"
        row(shape, first, commit, sent, flush, restore, *memory, excess)


def under_load():
    tree = load.tree_under_writes()
    heading("Sidecar on tree, `WINDOW=1s`", "Measured")
    row("Memory, steady", f"{tree['steady MiB']:.0f} MiB")
    row("Memory, peak while all of tree arrives at once", f"{tree['peak MiB']:.0f} MiB")
    row("Idle", f"{tree['idle']['cpu']:.1f}% of a core")
    row("5,000 writes a second to four files", f"{tree['busy']['cpu']:.1f}% of a core")
    row("watchdog alone, under the same writes", f"{tree['watchdog cpu']:.1f}% of a core")
    row("Lost to one SIGKILL under those writes", f"{tree['killed']:.2f} s")
    row("Age of the newest commit, the worst of 40 looks", f"{max(tree['lost']):.2f} s")

    heading("A month at `WINDOW=1s`", "Writes and listings", "Reads", "Requests cost")
    for name in ("idle", "busy"):
        counts = tree[name]["a month"]
        writes = counts["put"] + counts["swap"] + counts["list"]
        dollars = sum(PRICES[kind] * count for kind, count in counts.items())
        row(name, f"{writes:,.0f}", f"{counts['get']:,.0f}", f"${dollars:.2f}")

    heading("Busy 100 MB SQLite", "Lost to a SIGKILL", "CPU", "Peak memory", "Uploaded")
    for name, work in (
        ("ridealong", load.sqlite_with_ridealong),
        ("Litestream", load.sqlite_with_litestream),
    ):
        found = work()
        sent = f"{found['bytes a second'] / 1e6:.2f} MB/s"
        row(
            name,
            f"{found['lost']:.2f} s",
            f"{found['cpu']:.0f}%",
            f"{found['peak MiB']:.0f} MiB",
            sent,
        )


def cost_to_apps():
    heading("`WINDOW=1s`", "Commits", "Consistent", "Pauses", "Median", "p99", "Longest")
    for name, app in pauses.APPS.items():
        labels, lengths = pauses.lengths(app)
        shares = (f"{lengths[int(q * (len(lengths) - 1))] * 1000:.0f} ms" for q in (0.5, 0.99, 1))
        row(name, len(labels), labels.count("consistent"), len(lengths), *shares)
    heading("Default window, flat out", "Alone", "Protected", "Change", "Consistent", "Pauses")
    for name, app in pauses.APPS.items():
        alone, protected, labels, lengths = pauses.throughput(app)
        row(
            name,
            *(f"{mean(r):,.0f}/s ({min(r):,.0f} to {max(r):,.0f})" for r in (alone, protected)),
            f"{mean(protected) / mean(alone) - 1:+.1%}",
            f"{labels.count('consistent')} of {len(labels)}",
            f"{len(lengths)}, up to {max(lengths, default=0) * 1000:.0f} ms",
        )


def under_strain():
    heading("Idle, with 1,000 files of 350 MiB held open", "`WINDOW=30s`", "`WINDOW=1s`")
    for kind in ("plain", "ring", "hidden"):
        row(kind, *(f"{strain.idle_with_files_held(w, kind):.2f}%" for w in ("30s", "1s")))
    heading("A log at 20 MB/s on an 8 MB/s link", "Instant fixed after", "Landed after")
    for number, times in enumerate(strain.log_on_a_slow_link(), 1):
        row(f"Commit {number}", *(f"{seconds:.1f} s" for seconds in times))
    heading("Sparse file", "Flush", "Restore", "Peak memory")
    flush, restore, peak = strain.terabyte_of_holes()
    row("1 TB, with 8 bytes in it", f"{flush:.2f} s", f"{restore:.2f} s", f"{peak:.0f} MiB")


def at_one_write_a_second():
    heading("`WINDOW=2s`", "Restore and start", "Commits", "Median at risk", "Longest", "Over 2 s")
    for name, store in paced.STORES.items():
        start_s, waits = paced.measure(*store)
        at_risk = (f"{seconds:.2f} s" for seconds in (waits[len(waits) // 2], waits[-1]))
        row(name, f"{start_s:.1f} s", len(waits), *at_risk, sum(s > 2 for s in waits))


def under_an_upload_limit():
    heading("Engine", "Limit", "Achieved", "Busiest second")
    for engine, bytes_s in (("native", 10**6), ("native", 10**7), ("restic", 10**7)):
        rates = (bytes_s, *upload_limit.measure(engine, bytes_s))
        row(engine, *(f"{rate / 1e6:.2f} MB/s" for rate in rates))


def volume_type():
    from benchmarks import claims  # needs root

    if "idle" in (cases := options.case or ("idle", "pgbench")):
        heading("Idle volumes on a node", "Memory", "CPU")
        memory, cpu = claims.idle(50)
        row(50, f"{memory:.0f} MiB", f"{cpu:.1f}% of a core")
    if "pgbench" in cases:
        heading("pgbench", "Transactions a second", "Of a plain folder's", "Consistent commits")
        found = claims.pgbench(options.rounds or 3)
        for name, (rates, labels) in found.items():
            share = f"{mean(rates) / mean(found[claims.PLAIN][0]):.2f}"
            commits = f"{labels.count('consistent')} of {len(labels)}" if labels else ""
            row(
                name, f"{mean(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})", share, commits
            )


def commit_costs():
    from benchmarks import commits  # needs root

    cases, seconds = options.case or COMMIT_CASES, options.minutes * 60
    if "sqlite-small" in cases:
        commits.sqlite(100, seconds)
    if "sqlite-large" in cases:
        commits.sqlite(10_000 // options.shrink, seconds, options.kills)
    if "postgresql" in cases:
        commits.pgbench(5000 // options.shrink, seconds / 3)
    if "extents" in cases:
        commits.extents(100_000 // options.shrink, min(60, seconds))


def whole_history():
    cases, rounds = options.case or HISTORY_CASES, options.rounds or 3
    if "long" in cases:
        history.long_history(rounds)
    if "bytes" in cases:
        history.busy_database(options.minutes)
    if "looks" in cases:
        history.looks(1_000_000 // options.shrink)


def at_scale():
    sizes(
        (shape, speed.measure(shape, peer=False))
        for shape in options.shape or ("one folder", "10 x tree", "10 x db")
    )


PARTS = {
    "speed": lambda: beside_restic(False),
    "slow": lambda: beside_restic(True),
    "start": empty_volume,
    "difference": by_difference,
    "churn": after_churn,
    "load": under_load,
    "pauses": cost_to_apps,
    "strain": under_strain,
    "paced": at_one_write_a_second,
    "limit": under_an_upload_limit,
    "scale": at_scale,
    "history": whole_history,
    "claims": volume_type,
    "commits": commit_costs,
}

QUICK = {"restore": lambda: beside_restic(options.slow, changes=False)}  # `speed` includes it

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS | QUICK))
parser.add_argument(
    "--shape",
    action="append",
    choices=speed.SHAPES,
    help="for speed, slow, restore, difference and scale; may be repeated",
)
parser.add_argument(
    "--case",
    action="append",
    choices=[*difference.CASES, "idle", "pgbench", *COMMIT_CASES, *HISTORY_CASES],
    help="for difference, history, claims and commits; may be repeated",
)
parser.add_argument("--rounds", type=int, help="for speed, slow, restore, start and churn")
parser.add_argument("--slow", action="store_true", help="30 ms for restore, start and difference")
parser.add_argument(
    "--minutes", type=float, default=10, help="of writes, in churn, history, commits"
)
parser.add_argument("--megabytes", type=int, default=1000, help="of the database, in churn")
parser.add_argument("--shrink", type=int, default=1, help="divides the sizes, in commits, history")
parser.add_argument("--kills", type=int, default=20, help="of the plugin, in commits")
options = parser.parse_intermixed_args()
if unknown := set(options.parts) - (PARTS | QUICK).keys():
    parser.error(f"there is no part {min(unknown)}")
if os.geteuid() and (refused := set(options.parts) & set(NEED_ROOT)):
    parser.error(f"the part {min(refused)} needs root")
keep_off_real_accounts()
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
for part in options.parts or [name for name in PARTS if name not in NEED_ROOT or not os.geteuid()]:
    (PARTS | QUICK)[part]()
