"""A volume arrives exactly, and a crash loses no more than the window."""

import json
import os
import socket
import time

from tests.e2e.conftest import on
from tests.support import trees
from tests.support.pods import as_user
from tests.support.waiting import until
from volumes.errors import FileError


@on("minio", "moto", "gcs", "azurite", "file")
def test_a_planned_move_is_exact_and_needs_no_wait(site):
    old, new = site.pod("old"), site.pod("new")
    sidecar = old.up()
    trees.fill_awkwardly(old.data)
    sidecar.terminate().wait()

    restore = new.run("restore", wait=0)

    expected = trees.describe(old.data)
    assert expected[b"/sparse"]["sparse"]
    assert expected[b"/hard1"]["same_file_as"] == b"/a/hard2"
    assert trees.describe(new.data) == expected
    assert {line["level"] for line in restore.log} == {"info"}


@on("minio", "moto", "file")
def test_stock_restic_checks_and_restores_the_history(site):
    pod = site.pod("pod")
    sidecar = pod.up()
    trees.fill_awkwardly(pod.data)
    sidecar.terminate().wait()
    history, out = pod.json("status")["history"], pod.home / "out"

    site.restic(history, "check", "--read-data")
    site.restic(history, "restore", "--sparse", pod.snapshots()[0]["restic_id"], "--target", out)

    assert trees.describe(f"{out}{pod.data}") == trees.describe(pod.data)


def test_a_crash_under_steady_writes_loses_no_more_than_the_window(site, faulty):
    window_s = 8
    old, new = site.pod("old", window=window_s, lease_ttl=2), site.pod("new")
    proxy = faulty(old)
    sidecar = old.up()
    written_at = []
    with (old.data / "log").open("a") as log:

        def write_until_two_commits():
            print(len(written_at), file=log, flush=True)
            written_at.append(time.monotonic())
            return sum("commit" in line for line in sidecar.log) >= 2

        until(write_until_two_commits)
        # The worst moment to die: with the next commit under way.
        upload = proxy.fault("stall", "PUT", "/history-")
        until(lambda: write_until_two_commits() and upload.hits)
    killed_at = time.monotonic()
    sidecar.kill()

    restore = new.run("restore")

    lines = (new.data / "log").read_text().split()
    assert lines == [str(number) for number in range(len(lines))]
    assert killed_at - [*written_at, killed_at][len(lines)] <= window_s
    # Nothing pauses this writer, so the last commit is now and then fuzzy, and is passed over.
    assert restore.said("unclean: writes from") or restore.said("passed over: writes from")
    assert new.sidecar().status()["restore"]["lost_after"]


def test_several_volumes_go_in_one_snapshot_and_may_land_elsewhere(site):
    old, new = site.pod("old"), site.pod("new")
    old.settings["volumes"] = f'db={old.data}/we"ird [db] , files={old.data}/files/'
    new.settings["volumes"] = f"files={new.data}/f,db={new.data}/d"
    old.write({'we"ird [db]/table': "rows", "files/photo": "pixels"}).cycle()

    new.run("restore")

    assert new.texts() == {"d/table": "rows", "f/photo": "pixels"}
    [commit] = new.snapshots()
    assert {volume["name"] for volume in commit["volumes"]} == {"db", "files"}
    assert trees.texts(new.export()) == {"db/table": "rows", "files/photo": "pixels"}


@on("file")
def test_a_volume_given_as_a_symlink_is_followed(site):
    old, new = site.pod("old"), site.pod("new")
    (old.home / "link").symlink_to(old.data)
    old.write({"file": "x"}).cycle(volumes=old.home / "link")
    new.run("restore")
    assert new.texts() == {"file": "x"}


def test_sockets_are_skipped(site, monkeypatch):
    old, new = site.pod("old").write({"file": "x"}), site.pod("new")
    monkeypatch.chdir(old.data)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("app.sock")
        old.cycle()
    new.run("restore")
    assert os.listdir(new.data) == ["file"]


@on("minio")
def test_the_first_save_after_a_move_reads_only_what_changed(site):
    site.settings["engine"] = "restic"  # test_native.py has the other's
    pod = site.seed({"same": "1", "also-same": "2", "disguised": "old"})
    pod.data.rename(pod.home / "before-the-move")
    pod.data.mkdir()
    sidecar = pod.up()
    was = (pod.data / "disguised").stat()
    pod.write({"disguised": "new"})
    os.utime(pod.data / "disguised", ns=(was.st_atime_ns, was.st_mtime_ns))
    sidecar.terminate().wait()

    assert trees.texts(pod.export())["disguised"] == "new"
    newest = json.loads(site.restic(site.head()["history"], "snapshots", "--json"))[-1]
    assert newest["summary"]["files_unmodified"] == 2


def test_a_user_without_privileges_moves_exactly_and_ignores_lost_and_found(site):
    old, new = site.pod("old"), site.pod("new")
    old.wrapper = new.wrapper = as_user(1000)
    old.write({"locked/read-only": "r"})
    os.setxattr(old.data / "locked/read-only", "user.note", b"kept")
    (old.data / "locked/read-only").chmod(0o400)
    (old.data / "locked").chmod(0o500)
    for pod in (old, new):
        (pod.data / "lost+found").mkdir(mode=0)
    old.cycle()

    restore = new.run("restore")

    assert trees.describe(new.data / "locked") == trees.describe(old.data / "locked")
    assert (new.data / "lost+found").is_dir()
    assert {line["level"] for line in restore.log} == {"info"}


def test_an_unreadable_file_or_folder_fails_the_snapshot_by_name(site):
    pod = site.pod("pod")
    pod.wrapper = as_user(1000)
    sidecar = pod.up()
    pod.write({"fine": "1", "se\ncret": "2", "private/file": "3"})
    for name, shown in (("se\ncret", "se\\ncret"), ("private", "private")):
        (pod.data / name).chmod(0)
        pod.start("flush").fails(FileError, f"{pod.data}/{shown}")
        assert sidecar.status()["state"] == "failing"
        (pod.data / name).chmod(0o700)
    assert len(site.objects("/snapshots/")) == 1

    pod.run("flush")
    assert trees.texts(pod.export()) == pod.texts()


def test_an_owner_that_cannot_be_restored_is_reported(site):
    old, new = site.pod("old").write({"file": "x"}), site.pod("new")
    old.wrapper, new.wrapper = as_user(4242), as_user(1000)
    old.cycle()

    restore = new.run("restore")

    assert restore.said(f"{new.data}/file was 4242:4242 and is 1000:1000")
    assert new.texts() == {"file": "x"}


@on("file")
def test_root_that_may_not_give_files_away_reports_it_and_goes_on(site):
    old, new = site.pod("old").write({"file": "x"}), site.pod("new")
    old.wrapper, new.wrapper = as_user(4242), as_user(0)
    old.cycle()
    assert new.run("restore").said("was 4242:4242 and is 0:0")
    assert new.texts() == {"file": "x"}
