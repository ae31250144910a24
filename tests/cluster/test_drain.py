"""Real databases, from the shipped examples, drained under writes."""

import itertools
import json
import threading

import pg8000.native
import redis

from tests.cluster import workloads
from tests.cluster.kube import kubectl, other, until

# What the official image's entry point and stop signal do.
POSTGRESQL = """
test -e "$PGDATA/PG_VERSION" || {
  initdb --username postgres --auth trust && echo 'host all all all trust' >> "$PGDATA/pg_hba.conf"
}
postgres -c listen_addresses='*' -c unix_socket_directories=/tmp & server=$!
trap 'kill -INT $server; wait $server; exit' TERM
wait
"""


class Writer(threading.Thread):
    """Writes 1, 2, 3 and so on until the server goes away."""

    def __init__(self, write):
        super().__init__(daemon=True)
        self.write, self.acknowledged = write, 0
        self.start()

    def run(self):
        for number in itertools.count(1):
            try:
                self.write(number)
            except Exception:  # each client has its own ways to say so
                return
            self.acknowledged = number


def drain_under_writes(space, old, write):
    writer = Writer(write)
    until(lambda: writer.acknowledged > 500, "writes")
    before = writer.acknowledged
    kubectl("drain", old.node, "--delete-emptydir-data", "--ignore-daemonsets")
    new = space.ready(old.name, after=old)
    writer.join()
    assert writer.acknowledged > before
    assert new.node == other(old.node)
    arrival = new.status()["restore"]
    assert (arrival["outcome"], arrival["consistency"]) == ("restored", "consistent")
    assert arrival["lost_after"] is None
    return new, writer.acknowledged


def test_redis_loses_no_acknowledged_write(space):
    space.enforce("restricted")
    space.protect(workloads.shipped("examples/redis.yaml"))
    old = space.ready("redis-0")
    client = redis.Redis(old.ip, socket_timeout=10, retry=None)

    new, acknowledged = drain_under_writes(space, old, lambda n: client.rpush("numbers", n))

    found = redis.Redis(new.ip).lrange("numbers", 0, acknowledged - 1)
    assert list(map(int, found)) == list(range(1, acknowledged + 1))


def test_postgresql_loses_no_acknowledged_write(space):
    space.enforce("restricted")
    space.kubectl("create", "secret", "generic", "postgresql", "--from-literal=password=unused")
    _, database = workloads.parsed(workloads.shipped("examples/postgresql.yaml"))
    pod = database["spec"]["template"]["spec"]
    pod["containers"][0]["command"] = ["sh", "-c", POSTGRESQL]
    pod["securityContext"] |= {"runAsUser": 1000, "runAsGroup": 1000}  # a user of the test image
    space.protect(json.dumps(database))
    old = space.ready("postgresql-0")
    client = pg8000.native.Connection("postgres", old.ip, timeout=10)
    client.run("create table numbers (n int primary key)")

    new, acknowledged = drain_under_writes(
        space, old, lambda n: client.run("insert into numbers values (:n)", n=n)
    )

    with pg8000.native.Connection("postgres", new.ip) as moved:
        assert moved.run("select count(*) from numbers where n <= :n", n=acknowledged) == [
            [acknowledged]
        ]
        moved.run("create extension amcheck")
        moved.run("select bt_index_check('numbers_pkey', true)")
