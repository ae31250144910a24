"""Real apps under constant load, and how each one's own tools judge a restored copy.

A load is a shell script that is given its folder. A judge raises if the copy is torn.
"""

import os
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tests.support.pods import as_user

NOBODY = as_user(65534)  # PostgreSQL refuses to be root
# A home of the test's own, since Git reads its settings there and Gitea replaces them.
GIT = """unset XDG_CONFIG_HOME GIT_CONFIG_GLOBAL
export HOME=$(dirname $PWD) GIT_{AUTHOR,COMMITTER}_{NAME,EMAIL}=test"""


@dataclass(frozen=True)
class App:
    load: str  # it makes ../ready once there is something to judge
    judge: Callable[[Path], None]
    volumes: tuple[str, ...] = ()
    share: float = 1  # of the usual number of snapshots


def shell(script, folder, timeout_s=120):
    command = [*NOBODY, "bash", "-ec", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=timeout_s)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def beside(program, script):
    """With the programs that were installed together with that one."""
    folder = os.path.dirname(os.path.realpath(shutil.which(program) or program))
    return f"export PATH={folder}:$PATH\n{script}"


def python(script):
    return f"exec {sys.executable} - <<'END'\n{script}\nEND"


BANK = """
import os, random, sqlite3, time
db = sqlite3.connect("bank.db", isolation_level=None)
db.executescript('''pragma journal_mode=%s; pragma synchronous=off;
    create table accounts (id integer primary key, balance, note);
    create index by_balance on accounts (balance);
    with recursive n(i) as (select 0 union all select i + 1 from n where i < 19999)
    insert into accounts select i, 0, randomblob(500) from n''')
open("../ready", "w")
while True:
    db.execute("begin")
    amount = random.randrange(1000)
    for change in (amount, -amount):
        row = change, os.urandom(500), random.randrange(20000)
        db.execute("update accounts set balance = balance + ?, note = ? where id = ?", row)
    db.execute("commit")
    time.sleep(0.002)
"""


def judge_bank(folder):
    with closing(sqlite3.connect(folder / "bank.db")) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert db.execute("select count(*), sum(balance) from accounts").fetchone() == (20000, 0)


MAPPED_BANK = """
import lmdb, random, time
env = lmdb.open(".", map_size=32 << 20, writemap=True, sync=False)
with env.begin(write=True) as change:
    for n in range(20000):
        change.put(b"%d" % n, b"%200d" % 0)
open("../ready", "w")
while True:
    with env.begin(write=True) as change:
        amount = random.randrange(1000)
        for delta in (amount, -amount):
            key = b"%d" % random.randrange(20000)
            change.put(key, b"%200d" % (int(change.get(key)) + delta))
    time.sleep(0.002)
"""


def judge_mapped_bank(folder):
    """In a process of its own, since a torn LMDB can crash its reader."""
    read = "b = [int(v) for _, v in lmdb.open('.').begin().cursor()]; print(len(b), sum(b))"
    assert shell(python(f"import lmdb; {read}"), folder) == "20000 0\n"


PUSHES = f"""{GIT}
git init -q --bare -b main repo.git; git clone -q repo.git ../work 2>&-; cd ../work
for ((n = 1; ; n++)); do
  head -c 9000 /dev/urandom > file$((n % 50)); git add .; git commit -qm $n
  git push -q origin HEAD:main HEAD:refs/heads/b$((n % 7))
  ((n % 10)) || git -C ../data/repo.git gc -q --prune=now
  touch ../ready
done
"""


def judge_git(folder):
    shell("cd repo.git; git fsck --full --strict; git rev-parse -q --verify main", folder)


REDIS = """
redis-server --port 0 --unixsocket ../socket --appendonly yes --save '' &
ask() { redis-cli -s ../socket "$@"; }
until ask ping; do sleep 0.1; done
move='redis.call("incrby", KEYS[1], 7); redis.call("incrby", KEYS[2], -7)'
ask -r -1 -i 0.002 eval "$move" 2 a b > /dev/null &
redis-benchmark -s ../socket -t set -n 20000 -r 20000 -d 100 -q; touch ../ready
while sleep 0.3; do ask bgrewriteaof; done
"""
JUDGE_REDIS = """
redis-server --port 0 --unixsocket socket --appendonly yes --save '' >&2 & server=$!
trap 'kill -9 $server' EXIT
until redis-cli -s socket ping 2>&- | grep -q PONG; do kill -0 $server; sleep 0.05; done
redis-cli -s socket mget a b; redis-cli -s socket dbsize
"""


def judge_redis(folder):
    one, other, keys = map(int, shell(beside("redis-server", JUDGE_REDIS), folder).split())
    assert (one + other, one > 0, keys > 10_000) == (0, True, True)


def postgresql(script):
    return beside("pg_amcheck", f"export PGUSER=test PGDATABASE=postgres\n{script}")


PGBENCH = """
export PGHOST=$(dirname $PWD)
initdb -U test -D db/main --waldir $PWD/wal/main --wal-segsize 1 --no-sync
postgres -D db/main -k $PGHOST -c listen_addresses= -c max_wal_size=16MB -c min_wal_size=4MB &
until pg_isready; do sleep 0.1; done
pgbench -i -q; psql -c 'create extension amcheck'; touch ../ready
pgbench -c 4 -R 200 -T 100000
"""
JUDGE_POSTGRESQL = """
export PGHOST=$PWD
ln -sfn $PWD/wal/main db/main/pg_wal; rm db/main/postmaster.pid
postgres -D db/main -k $PGHOST -c listen_addresses= -c fsync=off >&2 & server=$!
trap 'kill -QUIT $server; wait' EXIT
until pg_isready -q; do kill -0 $server; sleep 0.05; done
pg_amcheck --heapallindexed -r 'pgbench*' >&2
psql -At -F ' ' -c 'select (select sum(abalance) from pgbench_accounts),
  (select sum(tbalance) from pgbench_tellers), (select sum(bbalance) from pgbench_branches),
  (select coalesce(sum(delta), 0) from pgbench_history)'
"""


def judge_postgresql(folder):
    sums = shell(postgresql(JUDGE_POSTGRESQL), folder).split()
    assert (len(sums), len(set(sums))) == (4, 1), sums


# Each round commits a file and then opens an issue, which ties the repository to the database.
GITEA = f"""{GIT}
export GITEA_WORK_DIR=$PWD
mkdir -p custom/conf; cat > custom/conf/app.ini <<END
[server]
PROTOCOL = http+unix
HTTP_ADDR = $HOME/socket
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
[security]
INSTALL_LOCK = true
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Error
END
gitea migrate
token=$(gitea admin user create --username test --email test@example.invalid --random-password \
  --must-change-password=false --access-token | sed -n 's/.*token.* //p')
gitea web &
ask() {{
  curl -fsS --unix-socket $HOME/socket -H "Authorization: token $token" -o /dev/null \
    -H 'Content-Type: application/json' http://localhost/api/v1/$1 -d "$2"
}}
until ask user/repos '{{"name": "work", "auto_init": true}}'; do sleep 0.2; done
for ((n = 1; ; n++)); do
  ask repos/test/work/contents/$n '{{"content": "'$(head -c 900 /dev/urandom | base64 -w0)'"}}'
  ask repos/test/work/issues '{{"title": "'$n'"}}'
  touch ../ready
done
"""
JUDGE_GITEA = f"""{GIT}
export GITEA_WORK_DIR=$PWD
sed -i '/^WORK_PATH/d' custom/conf/app.ini
gitea doctor check --run check-db-version --run check-db-consistency >&2
cd data/gitea-repositories/test/work.git; git fsck --full --strict >&2; git rev-list --count HEAD
"""


def judge_gitea(folder):
    with closing(sqlite3.connect(folder / "data/gitea.db")) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        [(issues,)] = db.execute("select count(*) from issue")
    files = int(shell(JUDGE_GITEA, folder)) - 1
    assert 0 < issues <= files <= issues + 1


def mariadb(script):
    return beside("mariadbd", f"{MARIADB_TOOLS}\n{script}")


# A buffer pool far smaller than the table, so that pages are written all the time.
MARIADB_TOOLS = """
socket=$PWD.socket; data=$PWD/db
ask() { mariadb --no-defaults -S $socket -u root -N "$@"; }
serve() {
  mariadbd --no-defaults --datadir=$data --socket=$socket --skip-networking --skip-grant-tables \\
    --tmpdir=$(dirname $PWD) --pid-file=$socket.pid "$@" >&2 & server=$!
  until ask -e 'do 0' 2>&-; do kill -0 $server; sleep 0.05; done
}
"""
MARIADB_BANK = """
base=$(dirname $(readlink -f $(which mariadbd)))/..; [ -d $base/tree ] && base=$base/tree/usr
mariadb-install-db --no-defaults --basedir=$base --datadir=$data --skip-test-db >&2
serve %s
ask <<'END'
create database bank; use bank;
create table accounts (id int primary key, balance bigint, note varbinary(500), key (balance));
create table ticks (n int primary key);
insert into accounts select seq, 0, random_bytes(500) from seq_0_to_39999;
delimiter //
create procedure transfer() loop
  set @amount = floor(rand() * 1000), @a = floor(rand() * 40000), @b = floor(rand() * 40000);
  start transaction;
  update accounts set balance = balance + @amount, note = random_bytes(500) where id = @a;
  update accounts set balance = balance - @amount, note = random_bytes(500) where id = @b;
  commit;
end loop//
END
"""
MARIADB_LOAD = "touch ../ready; ask bank -e 'call transfer()'"
WITH_AIO = "--innodb-use-native-aio=1 --innodb-linux-aio=aio --innodb-buffer-pool-size=8M"
WITH_IO_URING = WITH_AIO.replace("aio=aio", "aio=io_uring")
JUDGE_MARIADB = """
serve; trap 'kill -9 $server' EXIT
ask bank -e 'check table accounts extended; select count(*), sum(balance) from accounts'
"""


def judge_mariadb(folder):
    said = shell(mariadb(JUDGE_MARIADB), folder).split()
    assert said == ["bank.accounts", "check", "status", "OK", "40000", "0"], said


def busy_mariadb(options):
    return App(mariadb(MARIADB_BANK % options + MARIADB_LOAD), judge_mariadb)


APPS = {
    "sqlite-wal": App(python(BANK % "wal"), judge_bank),
    "sqlite-rollback": App(python(BANK % "delete"), judge_bank),
    "lmdb": App(python(MAPPED_BANK), judge_mapped_bank),
    "git": App(PUSHES, judge_git),
    "redis": App(beside("redis-server", REDIS), judge_redis),
    "postgresql": App(postgresql(PGBENCH), judge_postgresql, ("db", "wal")),
    "mariadb": busy_mariadb(""),
    "mariadb-aio": busy_mariadb(WITH_AIO),
    "mariadb-io_uring": busy_mariadb(WITH_IO_URING),
    "gitea": App(GITEA, judge_gitea, share=0.3),
}
