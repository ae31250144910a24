"""Finding a commit, looking into it and getting it back, as an operator types it."""

import json
import os
import random
import subprocess
from datetime import datetime, timedelta

from backends.errors import BadSettings
from snapshots.errors import NoSuchSnapshot
from tests.e2e.conftest import on
from tests.e2e.test_sidecar import busy_writer
from tests.support import trees
from tests.support.waiting import until


def flushed(pod, files=()):
    return pod.write(dict(files)).json("flush")["commit"]


def after(commit, seconds=0.0):
    return (datetime.fromisoformat(commit["time"]) + timedelta(seconds=seconds)).isoformat()


@on("minio")
def test_a_moment_between_two_checkpoints_is_exported_cloned_and_rolled_back_to(site):
    pod = site.pod("a").write({"table": "0"})
    sidecar = pod.up()
    commits = [flushed(pod, {"table": str(number)}) for number in range(1, 5)]
    sidecar.terminate().wait()
    pod.run("gc")
    assert (site.head()["journal"], site.head()["format"]) == ([], 2)
    assert [s["id"] for s in pod.snapshots()[3::-1]] == [commit["id"] for commit in commits]
    at = after(commits[1], 0.001)

    assert pod.run("export", pod.home / "old", "--at", at).said("0.0 s before the time asked for")
    assert trees.texts(pod.home / "old") == {"table": "2"}
    assert pod.json("clone", "copy", "--at", at)["before_s"] == 0.001
    assert pod.run("cat", "table", name="copy").stdout == "2"
    assert pod.json("rollback", "--to", at) == {"rollback": commits[1], "before_s": 0.001}
    (follower := site.pod("follower")).run("follow", "--once")
    pod.cycle()
    assert pod.texts() == follower.texts() == {"table": "2"}
    pod.run("rollback", "--undo")
    pod.cycle()
    assert pod.texts() == {"table": "4"}
    pod.start("rollback", "--undo", "--restart").fails(BadSettings, "--pod or --claim")


@on("minio")
def test_the_sidecar_keeps_the_bound_and_what_is_pinned(site):
    pod, chance = site.pod("a", keep="recent-size=1x", checkpoint_interval="1h"), random.Random(1)
    sidecar = pod.write({"db": chance.randbytes(100_000), "note": "first"}).up()
    pinned = flushed(pod, {"note": "pinned"})
    lost = [flushed(pod, {"db": chance.randbytes(100_000)}) for _ in range(3)]
    sidecar.terminate().wait()
    pod.run("pin", "CAFE1", "--at", pinned["id"][:8])

    pod.up()
    until(lambda: lost[0]["id"] not in [s["id"] for s in pod.snapshots()], "the thinning")
    assert [s["id"] for s in pod.snapshots("checkpoint")[:2]] == [lost[-1]["id"], pinned["id"]]
    assert pod.run("cat", "note", "--at", "CAFE1").stdout == "pinned"
    pod.start("export", pod.home / "x", "--at", lost[0]["id"]).fails(NoSuchSnapshot)


@on("file")
def test_a_fuzzy_commit_names_the_last_consistent_one_which_a_flag_takes(site):
    pod = site.pod("a")
    pod.up()
    sound = flushed(pod, {"note": "at rest"})
    with busy_writer(pod.data / "log"):
        fuzzy = flushed(pod)
    assert (sound["consistency"], fuzzy["consistency"]) == ("consistent", "fuzzy")

    for *words, flag in (
        ("export", pod.home / "x", "--at"),
        ("clone", "b", "--at"),
        ("rollback", "--to"),
    ):
        done = pod.run(*words, flag, after(fuzzy))
        assert done.said("a database in it may be corrupt")
        assert done.said(f"The last consistent one is {sound['id']}")
    taking = "--at", after(fuzzy), "--consistent"
    assert trees.texts(pod.export(*taking)) == {"note": "at rest"}
    assert pod.json("clone", "c", *taking)["commit"]["time"] == sound["time"]
    assert pod.json("rollback", "--to", *taking[1:])["rollback"] == sound


@on("file")
def test_a_label_works_wherever_an_id_does(site):
    pod = site.pod("a")
    pod.up()
    pinned = flushed(pod, {"note": "before"})
    pod.run("pin", "before-upgrade")
    flushed(pod, {"note": "after"})
    at = "--at", "before-upgrade"

    assert trees.texts(pod.export(*at)) == {"note": "before"}
    assert pod.run("cat", "note", *at).stdout == "before"
    assert pod.json("ls", *at)["commit"] == pod.json("diff", at[1])["from"] == pinned["id"]
    assert pod.json("pin", "again", *at)["commit"] == pinned
    assert pod.json("clone", "copy", *at)["commit"]["time"] == pinned["time"]
    seeded = site.pod("b", name="seeded", seed_from=pod.settings["name"], seed_at=at[1])
    seeded.run("restore")
    assert seeded.texts() == {"note": "before"}
    assert pod.json("rollback", "--to", at[1])["rollback"] == pinned
    pod.start("ls", "--at", "yesteday").fails(BadSettings, "neither a commit's id, nor a label")
    for label in ("latest", "2030-01-31", "2h"):
        pod.start("pin", label).fails(BadSettings, "for a time")


def test_a_file_that_vanished_is_found_and_read(site):
    pod = site.pod("a").write({"repo/keep": "k", "other": "o"})
    sidecar = pod.up()
    added = flushed(pod, {"repo/lost": "one"})
    edited = flushed(pod, {"repo/lost": "two"})
    last = flushed(pod, {"other": random.Random(1).randbytes(50_000)})
    (pod.data / "repo/lost").unlink()
    removed = flushed(pod)
    flushed(pod, {"other": random.Random(2).randbytes(50_000)})
    sidecar.terminate().wait()

    def found(*flags):
        return pod.json("snapshots", *flags)["snapshots"]

    assert [(s["id"], s["change"], s["previous"]) for s in found("--path", "repo/lost")[:2]] == [
        (removed["id"], "removed", last["id"]),
        (edited["id"], "modified", added["id"]),
    ]
    assert f"removed, last in {last['id']}" in pod.run("snapshots", "--path", "repo/lost").stdout
    assert [s["change"] for s in found("--path", "repo/", "--since", after(last))] == ["modified"]
    assert pod.run("snapshots", "--path", "never").stdout == "No commit changed never.\n"
    large, small = found("--since", after(edited), "--until", after(last))
    assert (large["id"], small["id"]) == (last["id"], edited["id"])
    assert small["changed"]["bytes"] < 5000 < 50_000 < large["changed"]["bytes"] < 60_000
    assert 1 <= small["changed"]["entries"] <= 2

    assert pod.run("cat", "repo/lost", "--at", last["id"]).stdout == "two"
    pod.start("cat", "repo/lost").fails(NoSuchSnapshot, "has no repo/lost")
    pod.start("cat", "repo").fails(BadSettings, "not a regular file")
    assert pod.run("diff", edited["id"]).stdout == "modified  other\nremoved   repo/lost\n"
    assert pod.run("diff").stdout == "modified  other\n"
    assert pod.json("diff", removed["id"], added["id"], "--path", "repo")["changes"] == [
        {"path": "repo/lost", "change": "added"}
    ]
    pod.start("diff", "--path", "never").fails(NoSuchSnapshot, "Neither commit has never")
    pod.start("snapshots", "--since", "soon").fails(BadSettings, "is not a time")
    pod.start("snapshots", "--since", "now", "--until", "1h ago").fails(BadSettings, "Swap")


def test_every_kind_of_entry_is_shown_and_no_name_reaches_the_terminal(site):
    pod, evil = site.pod("a"), "\x1b[2J\x9b\r\x7f\u202e"
    trees.fill_awkwardly(pod.data)
    (pod.data / evil).symlink_to(evil)
    pod.cycle()

    listed = {entry["path"]: entry for entry in pod.json("ls")["entries"]}
    assert listed.keys() == set(os.listdir(pod.data))
    assert {key: listed["link"][key] for key in ("type", "target", "mtime")} == {
        "type": "symlink",
        "target": "a/b/random",
        "mtime": "2009-02-13T23:31:30.123456789Z",
    }
    assert [listed["tool"][key] for key in ("type", "size", "mode")] == ["file", 10, 0o4751]
    assert (listed["a"]["type"], listed["fifo"]["type"]) == ("dir", "fifo")
    for words in (
        ["ls"],
        ["diff"],
        ["ls", "--json"],
        ["diff", "--json"],
        ["snapshots", "--path", f"x{evil}"],
    ):
        assert pod.run(*words).stdout.replace("\n", "").isprintable()
    assert pod.run("ls").stdout.count("\n") == len(listed)
    pod.start("cat", evil).fails(BadSettings, r"is a link to \x1b[2J")

    odd = os.fsdecode(trees.ODD_NAMES[0])
    for path in ("a/b/random", "sparse", "zero", f"{odd}/{odd}"):
        command = [*site.program, "cat", path]
        done = subprocess.run(command, env=pod.environment(), capture_output=True, check=True)
        assert done.stdout == (pod.data / path).read_bytes()


@on("file")
def test_several_volumes_start_with_their_names(site):
    pod = site.pod("a").write({"db/table": "rows", "files/photo": "pixels"})
    pod.settings["volumes"] = f"db={pod.data}/db,files={pod.data}/files"
    pod.cycle()
    assert [entry["path"] for entry in json.loads(pod.run("ls", "--json").stdout)["entries"]] == [
        "db",
        "files",
    ]
    assert pod.run("cat", "files/photo").stdout == pod.run("cat", pod.data / "files/photo").stdout
    assert pod.run("diff", "--path", "db").stdout == "added     db\nadded     db/table\n"
    pod.start("ls", "photo").fails(NoSuchSnapshot, "starts with a volume's name")
