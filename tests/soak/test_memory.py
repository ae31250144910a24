"""A sidecar's memory stays level, however many commits it makes."""

import os
import random
import re
import statistics
from pathlib import Path

from backends.clock import Clock
from sidecar.control import ask_flush
from tests.e2e.conftest import on

COMMITS = int(os.environ.get("COMMITS", 10_000))


def resident_mib(process):
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024


@on("minio")
def test_memory_is_level(site):
    """One in 20 rewrites 5 MiB, and one in 500 is too large for the journal."""
    pod, chance, samples = site.pod("pod"), random.Random(0), []
    pod.write({"rest": bytes(64 << 20)})
    pod.wrapper = ["env"]  # a fresh interpreter: a fork has all of our modules in its memory
    sidecar = pod.up()
    for number in range(COMMITS):
        size = 20 << 20 if number % 500 == 499 else 5 << 20 if number % 20 == 0 else 2000
        pod.write({f"file of {size}": chance.randbytes(size)})
        ask_flush(pod.state, Clock(), force=False, timeout_s=None)
        samples.append(resident_mib(sidecar))
    tenth = COMMITS // 10
    early, late = map(statistics.median, (samples[tenth : 2 * tenth], samples[-tenth:]))
    print(f"{COMMITS} commits: {early:.0f} MiB early, {late:.0f} late, {max(samples):.0f} at most")
    assert late < early * 1.2
