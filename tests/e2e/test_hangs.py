"""Nothing hangs, dies or is left behind without a word."""

import json
import os
import subprocess
import sys

import pytest

from snapshots.errors import NoSidecar
from tests.e2e.conftest import on
from tests.e2e.test_cuts import is_stopped, start_counter
from tests.support import trees
from tests.support.pods import as_user, in_own_mounts
from tests.support.waiting import until
from volumes.errors import VolumeChanged


@pytest.fixture(autouse=True)
def native(site):
    site.settings["engine"] = "native"


@on("minio")
def test_a_held_app_goes_on_once_it_is_fenced_if_that_is_asked_for(site, faulty):
    pod = site.pod("pod", window=1, lease_ttl=1, on_breach="pause", on_fenced="continue")
    proxy = faulty(pod)
    running, pid = start_counter(pod)
    proxy.down()
    running.until_condition("store_unavailable")
    running.until_condition("app_held")
    site.pod("successor", volumes=pod.settings["volumes"].replace("/pod/", "/successor/")).cycle()
    proxy.up()
    running.until_state("fenced")
    until(lambda: "app_held" not in [c["type"] for c in running.status()["conditions"]])
    written = pod.texts()
    until(lambda: pod.texts() != written and not is_stopped(pid), "the app to go on")


FLUSH_AT_THE_END = """
import subprocess, sys, time
from sidecar.protector import Protector
def run(self, run=Protector.run):
    run(self)
    asked = []
    self.flush = lambda *a, flush=self.flush, **k: asked.append(1) or flush(*a, **k)
    print(flush=True)
    while not asked:
        time.sleep(0.01)
Protector.run = run
"""


@on("file")
def test_a_flush_that_comes_as_the_last_save_ends_is_refused(site):
    site.patch(FLUSH_AT_THE_END)
    pod = site.pod("pod")
    sidecar = pod.up().terminate()
    until(lambda: sidecar.stdout)
    pod.start("flush").fails(NoSidecar, "stopped before this flush")
    sidecar.wait()


BREAKS = """
import importlib, os, threading
from sidecar import liveness
liveness.STUCK_S = -2 * (20 + 10 + 10) + 2  # on top of the timeouts that a thread may wait out
owner = getattr(importlib.import_module("{module}"), "{owner}")
def broken(*arguments, usual=getattr(owner, "{method}"), **options):
    if os.path.exists("break") and threading.current_thread().name == "{thread}":
        {harm}
    return usual(*arguments, **options)
setattr(owner, "{method}", broken)
"""
DIES, STICKS = "raise KeyError(7)", "threading.Event().wait()"


@on("file")
@pytest.mark.parametrize(
    ("thread", "place", "harm"),
    [
        ("renew", "sidecar.heartbeat.Heartbeat._renew_if_due", DIES),
        ("inotify", "volumes.inotify.Inotify._parse", DIES),
        ("upkeep", "sidecar.maintenance.Maintenance.step", DIES),
        ("accept", "sidecar.control._ControlServer.process_request", DIES),
        ("MainThread", "sidecar.saver.Saver.save", STICKS),
        ("renew", "sidecar.heartbeat.Heartbeat._renew_if_due", STICKS),
    ],
)
def test_a_dead_or_stuck_thread_fails_liveness(site, thread, place, harm):
    module, owner, method = place.rsplit(".", 2)
    site.patch(BREAKS.format(module=module, owner=owner, method=method, thread=thread, harm=harm))
    pod = site.pod("pod", window=1)
    sidecar = pod.up()
    until(lambda: sidecar.get("/healthz")[0] == 200)
    (pod.home / "break").touch()
    pod.write({"file": "1"}).start("status")
    name = thread.replace("MainThread", "save")
    said = f"{name} thread {'died of KeyError(7)' if harm == DIES else 'has been blocked'}"
    until(lambda: (reply := sidecar.get("/healthz"))[0] == 503 and said in reply[1].decode())
    assert said in sidecar.until_condition("sidecar_broken")["message"]


LONG_SAVE = """
import os, time
from sidecar import liveness
from snapshots.save.native import sink
liveness.STUCK_S = -2 * (20 + 10 + 10) + 3
def slowly(self, *arguments, usual=sink.Sink._keep):
    usual(self, *arguments)
    while self.spilled and os.path.exists("slow"):
        time.sleep(0.01)
sink.Sink._keep = slowly
"""


@on("file")
def test_a_long_save_and_the_threads_that_wait_for_it_are_alive(site):
    site.patch(LONG_SAVE)
    pod = site.pod("pod", window=1)
    sidecar = pod.up()
    pod.write({"small": "1"}).run("flush")
    (pod.home / "slow").touch()
    pod.write({"large": os.urandom(10 << 20)})
    answers = set()
    until(lambda: answers.add(sidecar.get("/healthz")[0]) or sidecar.status()["at_risk_s"] > 6)
    assert answers == {200}


APP = """
import sys
with open(sys.argv[1], "w", buffering=1) as file:
    print(flush=True)
    file.writelines(sys.stdin)
"""


@on("file")
@pytest.mark.parametrize("ends", [True, False])
def test_a_stop_is_clean_only_once_the_app_has_gone(site, ends):
    pod = site.pod("pod", stop_timeout="1m" if ends else "2s")
    sidecar, pipes = pod.up(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", APP, pod.data / "file"], **pipes) as app:
        app.stdout.readline()
        pod.run("flush")
        sidecar.terminate()
        until(lambda: sidecar.said("app still runs") or sidecar.said("app is still running"))
        if ends:
            app.communicate(b"last words\n")
        sidecar.wait()
    heir = site.pod("heir", wait=0, report_file=site.folder / "report")
    heir.run("restore")
    assert heir.texts() == {"file": "last words\n" if ends else ""}
    assert (json.loads((site.folder / "report").read_text())["lost_after"] is None) == ends


FAILING_WRITES = """
import errno, os
from volumes.state import StateFolder
for name in {}:
    def write(self, *arguments, usual=getattr(StateFolder, name), **options):
        if os.path.exists("full"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return usual(self, *arguments, **options)
    setattr(StateFolder, name, write)
"""


@on("file")
@pytest.mark.parametrize(
    ("failing", "then", "engine"),
    [
        (["write"], "sidecar", "native"),
        (["_overwrite"], "restore", "native"),
        (["write", "_overwrite"], "sidecar", "native"),
        (["write", "_overwrite"], "restore", "native"),
        (["write", "_overwrite"], "sidecar", "restic"),
    ],
)
def test_writes_to_the_state_folder_may_fail_before_a_kill(site, failing, then, engine):
    site.settings["engine"] = engine
    site.patch(FAILING_WRITES.format(failing))
    pod = site.pod("pod").write({"a": "1", "b": "1", "c": "1"})
    sidecar = pod.up()
    (pod.home / "full").touch()
    for step in ({"a": "2"}, {"large": os.urandom(9 << 20).hex()}, {"a": "3"}):
        pod.write(step).run("flush")
    if len(failing) == 2:
        sidecar.until_condition("state_unwritable")
    sidecar.kill()
    (pod.home / "full").unlink()
    written = pod.write({"b": "unsaved"}).texts()

    if then == "restore":
        pod.run("restore")
    sidecar = pod.sidecar()
    pod.run("flush")
    assert (sidecar.status()["conditions"], pod.snapshots("rescued")) == ([], [])
    assert trees.texts(pod.export()) == pod.texts() == written


def shell_in_own_mounts(site, pod, script):
    """`r` runs ridealong."""
    script = f'r() {{ {" ".join(site.program)} "$@"; }}; cd {pod.home}; {script}'
    command = in_own_mounts(f"{script}; exit")
    done = subprocess.run(command, env=pod.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@on("file")
def test_a_really_full_disk_keeps_the_memory_of_an_emptied_volume(site):
    pod = site.pod("pod").write({"precious": "1"})
    pod.state.mkdir()
    done = shell_in_own_mounts(
        site,
        pod,
        f"""mount -t tmpfs -o size=1m tmpfs state; r restore
        {" ".join(site.program)} sidecar & trap 'kill -9 $! || true' EXIT
        r flush; cat /dev/zero > state/filler || true
        echo 2 > data/more; r flush
        rm data/*; r flush && exit 1
        kill -9 $!; wait || true; rm state/filler; echo fresh > data/start
        {" ".join(site.program)} sidecar & r flush || echo $?""",
    )
    assert done.stdout.split()[-1] == str(VolumeChanged.exit_code)
    assert trees.texts(pod.export()) == {"precious": "1", "more": "2\n"}


@on("file")
@pytest.mark.parametrize("engine", ["native", "restic"])
def test_a_mount_that_comes_or_goes_takes_no_data_in_silence(site, engine):
    pod = site.pod("pod", engine=engine).write({f"{n}": "x" for n in range(9)} | {"in/old": "1"})
    done = shell_in_own_mounts(
        site,
        pod,
        f"""r restore; {" ".join(site.program)} sidecar & trap 'kill -9 $!' EXIT
        r flush; mount -t tmpfs tmpfs data/in; echo 2 > data/in/new; r flush
        umount -l data/in; r flush || echo $?; r export refused; r flush --force""",
    )
    assert "in/old is hidden by a mount" in done.stderr
    assert "data/in is no longer a mount" in done.stderr
    assert str(VolumeChanged.exit_code) in done.stdout.split()
    assert trees.texts(pod.home / "refused/in") == {"new": "2\n"}
    assert trees.texts(pod.export() / "in") == {"old": "1"}
    assert any(commit["pinned_until"] for commit in pod.snapshots())


@on("file")
def test_a_top_that_its_user_cannot_read_is_not_committed(site):
    pod, heir = site.pod("pod", window=1, lease_ttl=1).write({"file": "1"}), site.pod("heir")
    pod.wrapper = heir.wrapper = as_user(1000)
    sidecar = pod.up()
    pod.data.chmod(0)
    assert str(pod.data) in sidecar.until_condition("file_error")["message"]
    sidecar.kill()
    pod.data.chmod(0o700)
    heir.cycle()
    assert heir.texts() == {"file": "1"}
