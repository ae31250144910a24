"""A host is a set of namespaces with this module as its PID 1. Killing that is a power cut."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from csi.node import loop
from tests.cluster.harness import cgroups, services
from tests.cluster.harness.layout import ENV, LOGS, ROOT, STATE, netns_file, run
from tests.support.block_devices import detach_as_a_reboot_would
from tests.support.waiting import until

_SELF = (sys.executable, "-m", "tests.cluster.harness.hosts")


def start(host):
    with open(LOGS / f"{host}.log", "a") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        subprocess.run(["setsid", "-f", *_SELF, "enter", host], env=ENV, cwd=ROOT, **streams)
    until(lambda: first_process(host), f"{host} to start (see {LOGS})")


def first_process(host):
    """Found through the host's own cgroup, so it is never a stranger with a reused id."""
    depth = len(_ids(os.getpid()))
    for pid in cgroups.members(host):
        with suppress(OSError):
            if _ids(pid)[depth:] == ["1"]:
                return pid
    return None


def _ids(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return status.partition("NSpid:")[2].partition("\n")[0].split()


def kill(host):
    if pid := first_process(host):
        os.kill(pid, signal.SIGKILL)
    until(lambda: _thaw(host) or not cgroups.members(host), f"{host} to stop")
    for folder in (STATE / host).glob("lib/ridealong/*/*"):
        detach_as_a_reboot_would(folder)


def _thaw(host):
    """The kernel outlives a host here, and so would a freeze of one of the host's images."""
    for image in (STATE / host).glob("lib/ridealong/volumes/*/image"):
        with loop.found(image) as device:
            if device:
                script = f"mount {device.path} {image.parent} && fsfreeze -u {image.parent}"
                run("unshare", "--mount", "sh", "-c", script, check=False)


def run_on(host, *command, **options):
    return run("nsenter", "--all", f"--target={first_process(host)}", *command, **options)


def _enter(host):
    cgroups.join(host)
    apart = ("--mount", "--pid", "--uts", "--ipc", "--cgroup", "--kill-child", "--mount-proc")
    command = ("nsenter", f"--net={netns_file(host)}", "unshare", *apart, *_SELF, "boot", host)
    os.execvp(command[0], command)


def _boot(host):
    if os.getpid() != 1:
        sys.exit("A host boots only in namespaces of its own.")
    socket.sethostname(host)
    home = STATE / host
    _mount_cgroups()
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    for private in ("lib", "log"):  # so that the kubelet and containerd keep their usual paths
        (home / private).mkdir(parents=True, exist_ok=True)
        run("mount", "--bind", home / private, f"/var/{private}")
    services.show_instead("/etc/resolv.conf", "nameserver 127.0.0.1")
    os.chdir(home)
    services.start(host)
    while True:
        os.wait()


def _mount_cgroups():
    run("umount", "--recursive", "/sys")
    run("mount", "-t", "sysfs", "sysfs", "/sys")
    run("mount", "-t", "tmpfs", "tmpfs", cgroups.MOUNT)
    for hierarchy in cgroups.trees():
        point = cgroups.MOUNT / hierarchy
        point.mkdir()
        flags = "none,name=systemd" if hierarchy == "systemd" else hierarchy
        kind = ("cgroup2",) if hierarchy == "unified" else ("cgroup", "-o", flags)
        run("mount", "-t", *kind, "cgroup", point)
        (point / "system" / "cgroup.procs").write_text("1")


if __name__ == "__main__":
    {"enter": _enter, "boot": _boot}[sys.argv[1]](sys.argv[2])
