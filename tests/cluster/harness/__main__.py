"""python -m tests.cluster.harness COMMAND

build           install the programs and build the images
up, down        start the cluster and leave it running, or end it
run CMD...      run a command on the cluster's network, with kubectl on its PATH
test ARGS...    run pytest there, on a cluster that is started and ended for it if none is up
bench           the same for the controller's benchmark
"""

import subprocess
import sys

from tests.cluster.harness import lifecycle
from tests.cluster.harness.layout import ENV, PATH, ROOT, netns_file


def run_inside(command):
    env = ENV | {"PATH": f"{ROOT}/.venv/bin:{ROOT}/.tools/bin:{PATH}"}
    return subprocess.call(["nsenter", f"--net={netns_file('control')}", *command], env=env)


def run_on_a_cluster(command):
    was_up = lifecycle.is_up()
    lifecycle.up()
    try:
        return run_inside(command)
    finally:
        if not was_up:
            lifecycle.down()


match sys.argv[1:]:
    case ["build"]:
        lifecycle.prepare()
    case ["up"]:
        lifecycle.up()
    case ["down"]:
        lifecycle.down()
    case ["run", *command] if command:
        sys.exit(run_inside(command))
    case ["test", *arguments]:
        only_these = ("-o", "testpaths=tests/cluster", "-o", "norecursedirs=harness")
        sys.exit(run_on_a_cluster(["pytest", *only_these, "--timeout=600", *arguments]))
    case ["bench"]:
        sys.exit(run_on_a_cluster(["python", "-m", "benchmarks.fleet"]))
    case _:
        sys.exit(__doc__)
