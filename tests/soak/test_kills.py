"""Large databases, flat out and at the default settings, killed again and again.

Each load also commits numbered ticks, and notes outside the volume when each was acknowledged.
"""

import json
import os
import random
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import datetime

import pytest

from sidecar.control import ask_status
from tests.e2e.conftest import on
from tests.soak import apps
from tests.soak.apps import NOBODY, mariadb, postgresql, python, shell
from tests.support.waiting import until

FULL = "SOAK" in os.environ
KILLS = int(os.environ.get("KILLS", 10 if FULL else 1))
GB = float(os.environ.get("GB", 2 if FULL else 0.01))
PATIENCE_S = 900
ROWS = int(GB * 10**9 / 1024)

SQLITE = f"""
import sqlite3
sqlite3.connect("bank.db").executescript('''pragma journal_mode=wal;
    create table accounts (id integer primary key, balance, note);
    create table ticks (n integer primary key);
    with recursive n(i) as (select 0 union all select i + 1 from n where i < {ROWS - 1})
    insert into accounts select i, 0, cast(randomblob(300) || zeroblob(680) as blob) from n''')
"""
SQLITE_LOAD = f"""
import itertools, os, random, sqlite3, time
db, acks = sqlite3.connect("bank.db", isolation_level=None), open("../acks", "w", buffering=1)
db.execute("pragma synchronous=normal")
for n in itertools.count(db.execute("select coalesce(max(n), 0) + 1 from ticks").fetchone()[0]):
    db.execute("begin")
    amount = random.randrange(1000)
    for change in (amount, -amount):
        row = change, os.urandom(300) + bytes(680), random.randrange({ROWS})
        db.execute("update accounts set balance = balance + ?, note = ? where id = ?", row)
    db.execute("insert into ticks values (?)", (n,))
    db.execute("commit")
    print(n, time.time(), file=acks)
"""


def judge_sqlite(folder):
    with closing(sqlite3.connect(folder / "bank.db")) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert db.execute("select count(*), sum(balance) from accounts").fetchone() == (ROWS, 0)
        return db.execute("select coalesce(max(n), 0) from ticks").fetchone()[0]


LAST_TICK = "select coalesce(max(n), 0) from ticks"
TICKS = f"""
last=$(echo '{LAST_TICK}' | sql)
for ((n = last + 1; ; n++)); do
  echo "insert into ticks values ($n); select $n;"; sleep 0.05
done | sql | while read n; do echo $n $EPOCHREALTIME; done > ../acks
"""
SERVE_POSTGRESQL = """
export PGHOST=$(dirname $PWD); rm -f db/postmaster.pid
sql() { psql -qAt -F ' '; }
postgres -D db -k $PGHOST -c listen_addresses= >&2 & server=$!
until pg_isready -q; do kill -0 $server; sleep 0.1; done
"""
POSTGRESQL = f"""
initdb -U test -D db --no-sync
{SERVE_POSTGRESQL}
pgbench -i -q -s {max(1, round(GB * 128 / 2))}
psql -c 'create extension amcheck; create table ticks (n int primary key)'
kill -INT $server; wait
"""
JUDGE_POSTGRESQL = f"""{SERVE_POSTGRESQL}
trap 'kill -INT $server; wait' EXIT
pg_amcheck -r 'pgbench*' >&2
echo 'select (select sum(abalance) from pgbench_accounts),
  (select sum(tbalance) from pgbench_tellers), (select sum(bbalance) from pgbench_branches),
  (select coalesce(sum(delta), 0) from pgbench_history), ({LAST_TICK})' | sql
"""


def judge_postgresql(folder):
    *sums, last = shell(postgresql(JUDGE_POSTGRESQL), folder, PATIENCE_S).split()
    assert (len(sums), len(set(sums))) == (4, 1), sums
    return int(last)


def judge_mariadb(folder):
    apps.judge_mariadb(folder)
    script = f"serve; trap 'kill $server; wait' EXIT; ask bank -e '{LAST_TICK}'"
    return int(shell(mariadb(script), folder))


DATABASES = {
    "sqlite": (python(SQLITE), python(SQLITE_LOAD), judge_sqlite),
    "postgresql": (
        postgresql(POSTGRESQL),
        postgresql(f"{SERVE_POSTGRESQL}\npgbench -n -c 4 -T 100000 >&2 &\n{TICKS}"),
        judge_postgresql,
    ),
    "mariadb": (
        mariadb(apps.MARIADB_BANK % "" + "kill $server; wait"),
        mariadb(
            f"serve {apps.WITH_AIO}; sql() {{ ask -n bank; }}\n"
            f"ask bank -e 'call transfer()' &\n{TICKS}"
        ),
        judge_mariadb,
    ),
}


def restore(site, name):
    pod = site.pod(name, window=None if FULL else 2, lease_ttl="5s" if FULL else "1s")
    pod.wrapper, report = NOBODY, pod.home / "report"
    assert pod.start("restore", report_file=report).popen.wait(PATIENCE_S) == 0
    return pod, json.loads(report.read_text())


def run_and_kill(pod, load, chance):
    """At a random moment after its first commit under load. Returns the acknowledged ticks."""
    running = pod.start("run", "--", "bash", "-ec", f"cd {pod.data}\n{load}").until_ready()
    acks = pod.home / "acks"
    until(lambda: acks.exists() and "\n" in acks.read_text(), "the load", PATIENCE_S)
    loaded_at = time.time()

    def committed():
        assert running.popen.poll() is None, running.stderr[-2000:]
        time.sleep(0.2)
        return (status := ask_status(pod.state)) and status.commit.time.timestamp() > loaded_at

    until(committed, "a commit", PATIENCE_S)
    time.sleep(chance.uniform(0, 25 if FULL else 1))
    running.kill()
    assert pod.start("sidecar", owner="another").popen.wait() != 0  # it waits for the app's end
    saves = [line for line in running.stderr.splitlines() if "Saved commit" in line]
    assert [line for line in saves if "fuzzy" in line] == []
    return {int(n): float(at) for n, at in map(str.split, acks.read_text().split("\n")[:-1])}


@on("file")
@pytest.mark.parametrize("name", DATABASES if FULL else ["sqlite"])
def test_every_restore_is_whole_and_the_report_covers_the_loss(site, name):
    (create, load, judge), chance = DATABASES[name], random.Random(0)
    pod, _ = restore(site, "pod0")
    shell(create, pod.data, PATIENCE_S)
    for kill in range(1, KILLS + 1):
        acks = run_and_kill(pod, load, chance)
        shutil.rmtree(pod.data)
        pod, report = restore(site, f"pod{kill}")
        last = judge(pod.data)
        lost = [at for n, at in acks.items() if n > last]
        lost_s = lost[-1] - lost[0] if lost else 0
        size = sum(file.stat().st_size for file in pod.data.rglob("*"))
        print(
            f"{name}, {size / 1e9:.2f} GB, kill {kill}: {len(acks)} ticks, "
            f"lost {lost_s:.1f} s, reported {report['lost_window_s']:.1f} s"
        )
        assert (report["consistency"], last >= min(acks)) == ("consistent", True)
        assert lost_s <= report["lost_window_s"]
        lost_after = datetime.fromisoformat(report["lost_after"]).timestamp()
        assert all(lost_after <= at for at in lost)
    shutil.rmtree(site.folder)
