"""How long Redis's client goes without service in a `migrate` of 1 GB, on the test cluster.

Half of the gigabyte is 5,000 files at rest. The other half is one file, in which a page is
overwritten ten times a second. A plain restart of the same pod is the peer.
"""

import os
import time
from statistics import median

from benchmarks.tables import heading, row
from tests.cluster import chart, kube, volume_type
from tests.cluster.redis_client import REDIS
from tests.cluster.test_migrate import FOR_EMPTY_DIRS, client_of, migrate, redis_on_claims
from tests.cluster.workloads import container, stateful_set

RUNS = int(os.environ.get("RUNS", "3"))
FILL = """cd /data; mkdir files; head -c 500M /dev/urandom > new; mv new large
head -c 500000000 /dev/urandom | split -b 100000 -a 4 - files/"""
OVERWRITE = """trap exit TERM; while sleep 0.1; do test -e /data/large &&
dd status=none conv=notrunc if=/dev/urandom of=/data/large bs=4k count=1 seek=$(shuf -i 0-99999 -n1)
done"""


def measure(space, on_a_claim):
    app = redis_on_claims(space) if on_a_claim else chart.plain(stateful_set("app"))
    app["spec"]["template"]["spec"]["containers"] = [REDIS, container(OVERWRITE, "pages")]
    space.apply(app)
    pod = space.ready("app-0")
    with client_of(space, "app-0") as client:
        pod.delete()
        pod = space.ready("app-0", after=pod)
        client.await_service()
        restart_s = client.longest_silence_s
        pod.run(f"{FILL}; sync")
        client.acknowledged.clear()
        began = time.monotonic()
        done = migrate(space, "app", *(("--size", "2Gi") if on_a_claim else FOR_EMPTY_DIRS))
        whole_s = time.monotonic() - began
        if os.environ.get("VERBOSE"):
            print(done.stdout, done.stderr)
        lost = client.lost(space.ready("app-0", after=pod))
        return client.longest_silence_s, restart_s, whole_s, len(lost)


if __name__ == "__main__":
    kube.await_store()
    kube.mend_nodes()
    with volume_type.installed():
        heading(
            "Data on", "Seconds without service", "A plain restart", "The whole command", "Lost"
        )
        for title, on_a_claim in (("A local claim", True), ("An `emptyDir`", False)):
            found = []
            for _ in range(RUNS):
                space = kube.Namespace(f"migrate-{int(time.time())}")
                try:
                    found.append(measure(space, on_a_claim))
                finally:
                    space.remove()
            silences, restarts, wholes, losses = zip(*found, strict=True)
            each = ", ".join(f"{seconds:.1f}" for seconds in sorted(silences))
            row(title, each, f"{median(restarts):.1f}", f"{median(wholes):.0f}", str(sum(losses)))
