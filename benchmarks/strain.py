"""Apps that are hard on a sidecar: with many files open, a log that outruns the link, and holes."""

import os
import subprocess
import time
from datetime import datetime

from benchmarks.load import python, watch
from benchmarks.rig import Gauge, finish, site_on_minio
from tests.support.pods import in_own_mounts
from tests.support.proxy import SlowProxy
from tests.support.waiting import until

# It wakes ten times a second. With a ring, as MariaDB has, any waking may be a write.
HOLDER = """
import os, resource, sys, time
from tests.support import ways
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
files = [os.open(f"{sys.argv[1]}/{n}", os.O_WRONLY | os.O_CREAT) for n in range(1000)]
for fd in files:
    os.write(fd, os.urandom(350 << 10))
if sys.argv[2] == "ring":
    ring = ways.WAYS["aio"](f"{sys.argv[1]}/0")
print(flush=True)
while True:
    time.sleep(0.1)
"""
LOGGER = """
import os, sys, time
log, started = open(sys.argv[1], "ab", buffering=0), time.monotonic()
for count in range(10**9):
    log.write(os.urandom(200_000))
    time.sleep(max(0, started + count / 100 - time.monotonic()))
"""


def idle_with_files_held(window, kind):
    """The share of a core, once the files are saved."""
    with site_on_minio() as site:
        pod = site.pod("pod", window=window, lease_ttl=None)
        if kind == "hidden":
            pod.wrapper = in_own_mounts("true")  # another user namespace may not inspect the app
        sidecar = pod.up()
        with python(HOLDER, pod.data, kind, stdout=subprocess.PIPE) as app:
            app.stdout.readline()
            finish(pod.start("flush"))
            time.sleep(2)
            return watch(sidecar)["cpu"]


def log_on_a_slow_link():
    """For the first two commits: seconds until the instant was fixed, and until they landed."""
    with site_on_minio() as site, SlowProxy(site.server.endpoint, 8e6) as proxy:
        pod = site.pod("pod", window="10s", lease_ttl=None)
        pod.env["AWS_ENDPOINT_URL"] = proxy.endpoint
        running = pod.start("run", "--", site.program[0], "-c", LOGGER, pod.data / "log")
        commit, found = running.until_ready().status()["commit"], []
        for _ in range(2):
            commit = until(lambda: (c := running.status()["commit"]) != commit and c, timeout_s=300)  # noqa: B023
            line = until(lambda: [s for s in running.log if s.get("commit") == commit["id"]])[0]  # noqa: B023
            took_s = float(line["message"].split()[-2])
            landed, fixed = map(datetime.fromisoformat, (line["time"], commit["time"]))
            found.append((took_s - (landed - fixed).total_seconds(), took_s))
        return found


def terabyte_of_holes():
    """Seconds for a flush and a restore, and the most memory that either took."""
    with site_on_minio() as site:
        pod = site.pod("pod")
        sidecar = pod.up()
        with (pod.data / "sparse").open("wb") as file:
            os.pwrite(file.fileno(), b"8 bytes!", 10**12 - 8)
        with Gauge(sidecar.popen.pid) as saving:
            finish(pod.start("flush"))
        sidecar.terminate().wait()
        restore = site.pod("heir").start("restore")
        with Gauge(restore.popen.pid) as restoring:
            finish(restore)
        return saving.seconds, restoring.seconds, max(saving.peak, restoring.peak)
