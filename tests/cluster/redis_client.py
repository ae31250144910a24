"""Redis as an app that is migrated, and a client that writes to it throughout."""

import ctypes
import threading
import time
from contextlib import suppress
from itertools import count, pairwise

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.cluster.harness.layout import NODES, netns_file
from tests.cluster.kube import until
from tests.cluster.workloads import container

_NEW_NETWORK = 0x40000000
# Its buffer reaches the disk only once a second, and when it is stopped.
REDIS = container(
    "exec redis-server --dir /data --appendonly yes --protected-mode no",
    readinessProbe={"tcpSocket": {"port": 6379}, "periodSeconds": 1},
)


def enter_network_of(node):
    """For this thread. Only a node can reach a Service."""
    with netns_file(node).open() as network:
        assert ctypes.CDLL(None).setns(network.fileno(), _NEW_NETWORK) == 0


class Client(threading.Thread):
    def __init__(self, space, name, selector):
        super().__init__(daemon=True)
        spec = {"selector": selector, "ports": [{"port": 6379}]}
        space.apply(
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}
        )
        self.address = space.get("service", name)["spec"]["clusterIP"]
        self.acknowledged, self.ended = {}, False
        self.start()
        self.await_service()

    def run(self):
        enter_network_of(NODES[0])
        server = redis.Redis(self.address, socket_timeout=0.5, retry=Retry(NoBackoff(), 0))
        for number in count():
            if self.ended:
                return
            with suppress(redis.RedisError):
                server.rpush("numbers", number)
                self.acknowledged[number] = time.monotonic()
            time.sleep(0.02)

    def await_service(self):
        before = len(self.acknowledged)
        until(lambda: len(self.acknowledged) > before + 10, "Redis to answer")

    @property
    def longest_silence_s(self):
        return max(after - before for before, after in pairwise(list(self.acknowledged.values())))

    def lost(self, pod):
        """What was acknowledged, and `pod` does not have."""
        self.await_service()
        acknowledged = set(self.acknowledged)
        return acknowledged - set(map(int, pod.run("redis-cli lrange numbers 0 -1").split()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ended = True
