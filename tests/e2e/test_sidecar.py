"""What the sidecar saves, when, and what it says."""

import mmap
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager

import pytest

from snapshots.errors import NotConsistent, WrongPassword
from tests.e2e.conftest import on
from tests.support import trees
from tests.support.pods import in_own_mounts
from tests.support.waiting import until

MOVING_RESTIC = """#!/bin/sh
cd {1}
[ "$2" = backup ] && [ -e z/job ] || exec {0} "$@"
mv z/job ../job; {0} "$@"; mv ../job a/job; printf ', running' >> a/job
"""


def let_renewals_pass(site, count):
    nonces = set()
    until(lambda: nonces.add(site.head()["nonce"]) or len(nonces) > count)


@contextmanager
def busy_writer(file):
    done = threading.Event()

    def write():
        with file.open("ab", buffering=0) as log:
            while not done.wait(0.005):
                log.write(b".")

    thread = threading.Thread(target=write)
    thread.start()
    try:
        until(file.exists)
        yield
    finally:
        done.set()
        thread.join()


def test_a_write_is_saved_unasked_and_an_idle_volume_causes_no_snapshot(site):
    site.seed({"old": "x"})
    pod = site.pod("pod", window=1, lease_ttl=2, exclude="*.tmp")
    sidecar = pod.up()
    status = sidecar.until_state("saved")
    assert (status["at_risk_s"], status["restore"]["outcome"]) == (0, "restored")

    pod.write({"new/folder/file": "y"})
    until(lambda: site.head()["commit"] != status["commit"])
    sidecar.until_state("saved")
    assert trees.texts(pod.export()) == pod.texts()
    assert sidecar.status()["missed_changes"] == 0

    commit = pod.json("flush")["commit"]
    pod.write({"excluded.tmp": "z"}).texts()
    let_renewals_pass(site, 5)  # over two windows
    assert pod.json("flush")["commit"] == commit


@on("minio")
def test_restarts_and_moves_of_an_idle_volume_add_no_commit(site):
    site.seed({"file": "x"}).cycle()
    pod = site.pod("pod")
    pod.up().terminate().wait()
    pod.sidecar().terminate().wait()
    assert len(pod.snapshots()) == 1


@on("minio")
def test_a_restarted_sidecar_saves_what_was_written_while_it_was_down(site):
    pod = site.pod("pod")
    pod.up().terminate().wait()
    pod.write({"file": "meanwhile"})
    pod.start("sidecar", password="wrong").fails(WrongPassword)

    pod.sidecar().until_state("saved")

    assert trees.texts(pod.export()) == {"file": "meanwhile"}
    assert not site.head()["lease"]["released"]


def test_excludes_mean_what_they_mean_to_git(site):
    patterns = ["*.log", "!keep.log", "cache/", "/top", "b/**", "!b/kept", "*.tmp", "docs/*.pdf"]
    names = ["a.log", "d/a.log", "d/keep.log", "cache/x", "d/cache", "top", "d/top", "b/x"]
    names += ["b/kept", "x.tmp/y", "docs/a.pdf", "d/docs/a.pdf", "lost+found/x", "d/lost+found/x"]
    for odd in map(os.fsdecode, trees.ODD_NAMES):
        names += [f"{odd}/{odd}.log", f"{odd}/{odd}", f"b/{odd}"]
    names += ["e/*.log", "e/keep.log", "f.log\n"]
    pod = site.pod("pod", exclude=" , ".join(patterns)).write(dict.fromkeys(names, "x"))
    pod.run("restore")

    git = ["git", f"--git-dir={pod.home}/git", f"--work-tree={pod.data}"]
    subprocess.run([*git, "init", "-q"], check=True)
    listed = [*git, "ls-files", "-zo", *(f"--exclude={p}" for p in ["/lost+found", *patterns])]
    expected = subprocess.run(listed, cwd=pod.data, capture_output=True, check=True).stdout
    assert set(trees.texts(pod.export())) == set(os.fsdecode(expected).split("\0")[:-1])


@on("file")
def test_a_change_that_raises_no_event_is_found_by_a_scan_and_counted(site):
    pod = site.pod("pod", window=1).write({"file": "1"})
    os.link(pod.data / "file", pod.home / "outside")
    sidecar = pod.up()
    status = sidecar.until_state("saved")
    (pod.home / "outside").write_text("2")
    assert sidecar.until_commit_after(status)["missed_changes"] >= 1
    assert trees.texts(pod.export()) == {"file": "2"}


@on("file")
def test_polling_takes_over_past_the_watch_limit(site):
    pod = site.pod("pod", window=1)
    pod.wrapper = in_own_mounts("echo 3 > /proc/sys/user/max_inotify_watches")
    sidecar = pod.up()
    pod.write({f"{n}/file": "1" for n in range(8)})
    assert "max_user_watches" in sidecar.until_condition("polling")["message"]
    pod.run("flush")
    status = sidecar.until_state("saved")
    pod.write({"7/file": "2"})
    sidecar.until_commit_after(status)
    assert trees.texts(pod.export()) == pod.texts()


@on("file")
@pytest.mark.parametrize("visible", [True, False], ids=["seen in proc", "hidden"])
def test_writes_through_mmap_that_move_no_timestamp_are_saved(site, visible):
    pod = site.pod("pod").write({"db": b"0" * 4096})
    os.link(pod.data / "db", pod.data / "a-link")
    if not visible:
        pod.wrapper = in_own_mounts("true")  # another user namespace may not read our maps
    sidecar = pod.up()
    with (pod.data / "db").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:1] = b"1"
        pod.run("flush")
        mapping[:1] = b"2"
        commit = pod.json("flush")["commit"]
        assert trees.texts(pod.export())["db"][0] == "2"
        assert pod.json("flush")["commit"] == commit
        mapping[:1] = b"3"
    sidecar.terminate().wait()
    assert {text[0] for text in trees.texts(pod.export()).values()} == {"3"}


@on("file")
def test_a_file_moved_and_extended_behind_restics_back_is_not_lost_by_a_flush(site):
    pod = site.pod("pod", engine="restic").write({"z/job": "queued", "a/other": "x"})
    pod.run("restore")
    # The first backup finds the file in neither place, as when a move overtakes its walk.
    trees.write(pod.home, {"bin/restic": MOVING_RESTIC.format(shutil.which("restic"), pod.data)})
    (pod.home / "bin/restic").chmod(0o755)
    pod.env["PATH"] = f"{pod.home}/bin:{os.environ['PATH']}"
    pod.sidecar()

    pod.write({"a/other": "y"}).run("flush")

    assert trees.texts(pod.export()) == {"a/job": "queued, running", "a/other": "y"}


@on("file")
def test_a_snapshot_of_a_busy_app_is_fuzzy_and_the_next_at_rest_is_consistent(site):
    pod = site.pod("pod")
    sidecar = pod.up()
    with busy_writer(pod.data / "log"):
        assert pod.json("flush")["commit"]["consistency"] == "fuzzy"
        sidecar.until_condition("fuzzy")
    assert pod.json("flush")["commit"]["consistency"] == "consistent"
    assert sidecar.status()["conditions"] == []


@on("file")
def test_strict_commits_nothing_fuzzy_and_rescues_what_is_left(site):
    pod = site.pod("pod", consistency="strict", store_timeout=1, stop_timeout=2)
    sidecar = pod.up()
    with busy_writer(pod.data / "log"):
        pod.start("flush").fails(NotConsistent)
        sidecar.terminate().fails(NotConsistent)
    assert [s["kind"] for s in pod.snapshots()] == ["rescued", "checkpoint"]


@on("minio")
@pytest.mark.parametrize("flushed", [False, True])
def test_a_crash_goes_back_to_a_recent_consistent_commit_but_never_past_a_flush(site, flushed):
    old = site.pod("old", window=20, lease_ttl=1).write({"file": "x"})
    sidecar = old.up()
    with busy_writer(old.data / "log"):
        if flushed:
            old.run("flush")
        until(lambda: site.head()["commit"]["consistency"] == "fuzzy")
        sidecar.kill()
    new = site.pod("new")

    assert new.run("restore").said("is fuzzy")

    assert ("log" in new.texts()) == flushed
    if not flushed:
        choice, _, consistent = new.snapshots()
        assert choice["reverts_to"] == consistent["id"]
        new.sidecar().terminate().wait()
        old.run("restore")
        assert old.texts() == {"file": "x"}


@on("file")
def test_a_stop_while_the_app_still_writes_is_reported_to_the_successor(site):
    old = site.pod("old", stop_timeout=2)
    sidecar = old.up()
    with busy_writer(old.data / "log"):
        sidecar.terminate().wait()
    assert site.pod("new").run("restore", wait=0).said("unclean")


@on("file")
def test_a_full_disk_does_not_stop_its_data_from_being_saved(site):
    old, new = site.pod("old"), site.pod("new")
    disk = old.home / "disk"
    disk.mkdir()
    old.wrapper = in_own_mounts(f"mount -t tmpfs -o size=2m tmpfs {disk}")
    fill = f"printf x > {disk}/data/file; head -c 9M /dev/urandom > {disk}/data/big 2>&-; true"
    old.run("run", "sh", "-c", fill, volumes=disk / "data", state_dir=disk / "state")

    new.run("restore", wait=0)

    assert (new.data / "file").read_text() == "x"
    assert (new.data / "big").stat().st_size > 1 << 20
