"""python -m tests.cluster.killed SEEN ARGS...

Runs `ridealong ARGS`, and kills it just after the first change to the cluster, or the start of a
command in a pod, that the file SEEN does not list yet. Repeated, it dies once at every step.
With ONLY_AT set, it dies only at a step or a request with that text.
"""

import json
import os
import re
import signal
import sys
from collections import Counter
from pathlib import Path

from cluster.api import Api
from cluster.relay.session import Session
from ridealong.__main__ import main

SEEN = Path(sys.argv.pop(1))
request, run = Api._request, Session.run
step, counts = "", Counter()


def passed(event):
    if (last := os.environ.get("ONLY_AT")) and last not in f"{step}: {event}":
        return
    counts[event := f"{step}: {event}"] += 1
    line = f"{event} #{counts[event]}"
    if line not in SEEN.read_text().splitlines():
        with SEEN.open("a") as seen:
            print(line, file=seen)
        os.kill(os.getpid(), signal.SIGKILL)


def requesting(self, method, path, **options):
    global step
    answer = request(self, method, path, **options)
    if "/configmaps" in path and method != "GET" and "data" in answer:
        step = json.loads(answer["data"]["record"])["step"]
    if method != "GET" and not re.search("dryRun|accessreviews", path):
        passed(f"{method} {path}")
    return answer


def running(self, asked):
    output = run(self, asked)
    passed(asked.arguments)
    return output


Api._request, Session.run = requesting, running
main()
