"""python -m tests.cluster.harness COMMAND

build           install the programs and build the images
up              start the cluster and leave it running; if it is up, load the newest images
down            end the cluster
run CMD...      run a command on the cluster's network, with kubectl on its PATH
test ARGS...    run pytest there, on a cluster that is started and ended for it if none is up
bench [NAME]    the same for the benchmarks fleet, claim_start, failover and migrate
namespace NAME  make a namespace, a bucket of that name, and the Secret `ridealong` that joins them
kill HOST       cut the power of n1, n2 or store
partition HOST  cut its network, and leave it running
revive HOST     undo either
"""

import subprocess
import sys

from tests.cluster.harness import hosts, lifecycle, network
from tests.cluster.harness.layout import ENV, NODES, PATH, ROOT, netns_file

EXPENDABLE = (*NODES, "store")  # not the control plane, whose bridge joins the others
BENCHMARKS = ("fleet", "claim_start", "failover", "migrate")
MAKE_NAMESPACE = (
    "import sys; from tests.cluster import kube; kube.await_store(); kube.Namespace(sys.argv[1])"
)


def run_inside(command):
    env = ENV | {"PATH": f"{ROOT}/.venv/bin:{ROOT}/.tools/bin:{PATH}"}
    return subprocess.call(["nsenter", f"--net={netns_file('control')}", *command], env=env)


def require_cluster():
    if not lifecycle.is_up():
        sys.exit("This checkout's test cluster is not up; see docs/cluster-tests.md.")


def require_running(host):
    if not hosts.first_process(host):
        sys.exit(f"{host} is down. Run `python -m tests.cluster.harness revive {host}` first.")


def up():
    if lifecycle.is_up():
        for host in EXPENDABLE:
            require_running(host)
    lifecycle.up()


def revive(host):
    if hosts.first_process(host):
        network.heal(host)
    else:
        network.remove(host)  # in case the host died and left its link
        network.add(host)
        hosts.start(host)
    if host not in NODES:
        return 0
    return run_inside(["kubectl", "wait", "--for=condition=Ready", "--timeout=4m", f"node/{host}"])


def run_on_a_cluster(command):
    was_up = lifecycle.is_up()
    up()
    try:
        return run_inside(command)
    finally:
        if not was_up:
            lifecycle.down()


match sys.argv[1:]:
    case ["build"]:
        lifecycle.prepare()
    case ["up"]:
        up()
    case ["down"]:
        lifecycle.down()
    case ["run", *command] if command:
        sys.exit(run_inside(command))
    case ["test", *arguments]:
        only_these = ("-o", "testpaths=tests/cluster", "-o", "norecursedirs=harness")
        sys.exit(run_on_a_cluster(["pytest", *only_these, "--timeout=600", *arguments]))
    case ["bench", *parts] if set(parts) <= set(BENCHMARKS):
        script = " && ".join(f"python -m benchmarks.{part}" for part in parts or BENCHMARKS)
        sys.exit(run_on_a_cluster(["sh", "-c", script]))
    case ["namespace", name]:
        require_cluster()
        sys.exit(run_inside(["python", "-c", MAKE_NAMESPACE, name]))
    case ["kill", host] if host in EXPENDABLE:
        require_cluster()
        hosts.kill(host)
        network.remove(host)
    case ["partition", host] if host in EXPENDABLE:
        require_cluster()
        require_running(host)
        network.cut(host)
    case ["revive", host] if host in EXPENDABLE:
        require_cluster()
        sys.exit(revive(host))
    case _:
        sys.exit(__doc__)
