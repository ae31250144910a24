"""How long PostgreSQL's client goes without service when its pod moves, on the test cluster.

The database moves between two nodes. The controller and the client are on a third.
"""

import json
import os
import random
import re
import threading
import time
from contextlib import suppress
from datetime import datetime
from itertools import count, pairwise
from statistics import median

import pg8000.native

from benchmarks.tables import heading, row
from tests.cluster import chart, kube, volume_type
from tests.cluster.harness.layout import NODES, SPARE
from tests.cluster.kube import kubectl, until
from tests.cluster.redis_client import enter_network_of
from tests.cluster.test_drain import POSTGRESQL

RUNS = int(os.environ.get("RUNS", "5"))
SCALES = [int(n) for n in os.environ.get("SCALES", "320,4").split(",")]  # about 5 GB and 100 MB
ONLY = os.environ.get("ONLY", "")  # a pattern for the events' titles
WINDOW_S = 1
# Bulk loads then write no log, which would take as much room again.
SCRIPT = "export PGDATA=/data/main\n" + POSTGRESQL.replace(
    "postgres -c", "postgres -c wal_level=minimal -c max_wal_senders=0 -c"
)
WRITE = """with changed as (update pgbench_accounts set abalance = :n where aid = :account)
insert into numbers values (:n)"""
_PACE_S = 0.02


class Client(threading.Thread):
    """Up to 50 transactions a second through the Service, each to a random account."""

    def __init__(self, address, accounts):
        super().__init__(daemon=True)
        self.address, self.accounts, self.acknowledged, self.ended = address, accounts, [], False
        self.start()

    def run(self):
        enter_network_of(SPARE)
        numbers, chance = count(1), random.Random(0)
        while not self.ended:
            with (
                suppress(OSError, pg8000.native.Error),
                pg8000.native.Connection("postgres", self.address, timeout=0.5) as connection,
            ):
                while not self.ended:
                    connection.run(
                        WRITE, n=(n := next(numbers)), account=chance.randrange(self.accounts)
                    )
                    self.acknowledged.append((n, time.time()))
                    time.sleep(_PACE_S)
            time.sleep(0.05)

    def await_service(self, for_s):
        since = time.time() + for_s
        until(lambda: self.acknowledged and self.acknowledged[-1][1] > since, "service")


class Database:
    def __init__(self, space, scale):
        self.space, self.checked = space, 0
        off_the_third = {"key": "kubernetes.io/hostname", "operator": "In", "values": list(NODES)}
        required = {"nodeSelectorTerms": [{"matchExpressions": [off_the_third]}]}
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
        service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "db"}}
        space.apply(
            volume_type.on_a_claim("db", SCRIPT, volume_type.claim_spec("10Gi"), affinity=affinity),
            service | {"spec": {"selector": {"app": "db"}, "ports": [{"port": 5432}]}},
        )
        self.pod = space.ready("db-0")
        self.pod.run("until pg_isready -h /tmp; do sleep 0.2; done")
        self.pod.run(f"/usr/lib/postgresql/*/bin/pgbench -h /tmp -U postgres -iqs{scale} postgres")
        self.ask("create table numbers (n int primary key); checkpoint")
        self.size = self.pod.run("du -sh --si /data").split()[0]
        self.client = Client(space.get("service", "db")["spec"]["clusterIP"], scale * 100_000)

    def ask(self, sql):
        return self.pod.run(f"psql -h /tmp -U postgres -qAtc '{sql}'")

    def settle(self, standby):
        self.space.kubectl(
            "annotate", "--overwrite", "pvc", "--all", f"ridealong.dev/standby={standby}"
        )

        def is_calm():
            found = volume_type.listed(self.space)["db-0"]
            return not found["risk"] and len(found["standbys"]) == standby

        for node in NODES:
            until(lambda node=node: is_at_rest(node), f"{node} to have rescued its copy", 1800)
        if standby:
            volume_type.await_standby(self.space, self.pod, timeout_s=1800)
        self.client.await_service(5)
        until(is_calm, "the saves to keep up", 1800)

    def measure(self, event):
        """The longest silence, PostgreSQL's own start within it, and the seconds of writes lost."""
        first, old = len(self.client.acknowledged) - 1, self.pod
        event(old)
        self.pod = self.space.ready("db-0", after=old)
        self.client.await_service(2)
        written = list(self.client.acknowledged)
        gaps = pairwise(at for _, at in written[first:])
        before, after = max(gaps, key=lambda pair: pair[1] - pair[0])
        kept = set(self.ask("select n from numbers").split())
        lost = [at for n, at in written[self.checked :] if str(n) not in kept]
        self.checked = len(written)
        assert (self.pod.node == old.node) == (event is restart)
        kube.mend_nodes()
        return after - before, self.recovery_s(), lost[-1] - lost[0] + _PACE_S if lost else 0

    def recovery_s(self):
        log = self.space.kubectl("logs", "db-0")
        began, ready = (
            datetime.fromisoformat(re.search(rf"^(\S+ \S+) .*{words}", log, re.MULTILINE)[1])
            for words in ("starting PostgreSQL", "ready to accept connections")
        )
        return (ready - began).total_seconds()


def is_at_rest(node):
    plugin = volume_type.plugin_on(node)
    report = kubectl(
        "get", "--raw", f"/api/v1/namespaces/{chart.HOME}/pods/{plugin.name}:9477/proxy/status"
    )
    return not json.loads(report)["pool"]["unsaved_images"]


def restart(pod):
    pod.delete()


def drain(pod):
    kubectl("drain", pod.node, "--ignore-daemonsets")


def evacuate(pod):
    kube.ridealong("evacuate", pod.node, "--drain", "--timeout=30m")


def kill_after(delay_s):
    """Silence counts from the last heartbeat, so a kill just after one is the worst case."""

    def kill(pod):
        last = kube.heartbeat(pod.node)
        until(lambda: kube.heartbeat(pod.node) != last, "a heartbeat")
        time.sleep(delay_s)
        kube.kill_node(pod.node)

    return kill


def measure(database, with_the_leader):
    kills = [kill_after(10 * run / RUNS) for run in range(RUNS)]
    cases = {
        "`evacuate --drain`, no standby": ([evacuate] * RUNS, 0),
        "A restart on the same node": ([restart] * RUNS, 1),
        "A drain": ([drain] * RUNS, 1),
        "The node is killed": (kills, 1),
    } | ({"The same, with the controller's leader": (kills, 1)} if with_the_leader else {})
    for title, (events, standby) in cases.items():
        if not re.search(ONLY, title):
            continue
        found = []
        for event in events:
            if "leader" in title:
                chart.keep_on(database.pod.node, SPARE)
            database.settle(standby)
            found.append(database.measure(event))
        silences, recoveries, losses = zip(*found, strict=True)
        net = sorted(silence - recovery for silence, recovery, _ in found)
        row(
            *(title, database.size, ", ".join(f"{seconds:.1f}" for seconds in net)),
            *(f"{n:.1f}" for n in (median(net), median(recoveries), max(silences), max(losses))),
        )
    database.client.ended = True


if __name__ == "__main__":
    kube.await_store()
    kube.mend_nodes()
    of_the_class = {"window": f"{WINDOW_S}s", "lease-ttl": "10s", "reschedule": "true"}
    with kube.third_node():
        kubectl("label", "node", SPARE, "controller=here")
        with volume_type.installed(chart.CONFINED | {"pollInterval": "10s"}, **of_the_class):
            heading(
                *("Event", "Data", "Seconds without service, less PostgreSQL's recovery", "Median"),
                *("Recovery: median", "Longest, with recovery", "Most lost"),
            )
            for scale in SCALES:
                chart.keep_on(SPARE)
                space = kube.Namespace(f"failover-{int(time.time())}")
                try:
                    measure(Database(space, scale), with_the_leader=scale == SCALES[-1])
                finally:
                    kube.mend_nodes()
                    space.remove()
