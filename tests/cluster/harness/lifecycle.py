"""Bringing the whole cluster up, and taking it down without a trace."""

import os
import shutil
from pathlib import Path

from csi.node import trace
from tests.cluster.harness import cgroups, hosts, images, network, pki, programs
from tests.cluster.harness.layout import ADDRESS, LOGS, NODES, SPARE, STATE, netns_file, run
from tests.support.waiting import until


def prepare():
    if os.geteuid():
        raise SystemExit("The test cluster needs root; see docs/cluster-tests.md.")
    cgroups.require_v1()
    programs.install()
    images.build()


def is_up():
    return bool(cgroups.trees()) and hosts.first_process("control") is not None


def up():
    """If it is up already, only give its nodes the newest images."""
    prepare()
    if is_up():
        for node in NODES:
            for archive in images.archives():
                hosts.run_on(node, "ctr", "--namespace=k8s.io", "images", "import", archive)
        return
    down()
    if netns_file("control").exists():
        raise SystemExit("Another checkout's test cluster is up. Take it down there first.")
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir()
    STATE.mkdir(mode=0o700)
    try:
        pki.create()
        cgroups.create()
        for host in ("control", "store", *NODES):
            network.add(host)
            hosts.start(host)
        for node in NODES:
            _await("wait", "--for=condition=Ready", f"node/{node}")
        _await("get", "serviceaccount", "default")
    except BaseException:
        down()
        raise


def _await(*arguments):
    command = ("nsenter", f"--net={netns_file('control')}", "kubectl", *arguments)
    until(lambda: run(*command, check=False), f"{' '.join(arguments)} (see {LOGS})", 240)


def down():
    if cgroups.trees():
        for host in reversed(ADDRESS):
            hosts.kill(host)
            network.remove(host)
        until(cgroups.remove, "the cgroups to go")
        for node in (*NODES, SPARE):  # which a killed plugin leaves
            trace.remove_instance(trace.instance_name(node, Path("/pool")))
    run("rm", "-rf", "--one-file-system", STATE)
