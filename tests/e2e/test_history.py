"""Going back, copying and destroying, as an operator does it."""

import json
import os
import pty
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

from backends.errors import BadSettings
from snapshots.errors import LeaseHeld, NameTaken, NoHistory, NoSuchSnapshot, WrongPassword
from tests.e2e.conftest import on
from tests.support import trees
from tests.support.pods import NAME, PASSWORD, RIDEALONG


def ids(pod):
    return [commit["id"] for commit in pod.snapshots("checkpoint")]


@on("minio")
def test_a_rollback_waits_for_the_next_start_happens_once_and_can_be_undone(site):
    pod = site.seed({f"file{n}": "precious" for n in range(5)})
    sidecar, (good,) = pod.up(), ids(pod)
    for number in range(4):
        (pod.data / f"file{number}").unlink()
    pod.run("flush")
    assert sidecar.said(f"rollback --to {good}")
    assert pod.json("gc", keep="recent=0,hourly=0,daily=0,weekly=0")["forgotten"] == 0
    assert pod.snapshots()[-1]["pinned_until"]

    pod.run("rollback", "--to", good[:6])
    assert pod.json("status")["rollback"] == good
    pod.write({"late": "saved after the request"})
    sidecar.terminate().wait()
    pod.cycle()
    assert pod.texts() == {f"file{n}": "precious" for n in range(5)}

    pod.write({"after": "x"}).cycle()
    assert (len(pod.texts()), pod.json("status")["rollback"]) == (6, None)

    pod.run("rollback", "--undo")
    elsewhere = site.pod("elsewhere")
    elsewhere.cycle()
    assert elsewhere.texts() == {"file4": "precious", "late": "saved after the request"}
    pod.cycle()  # the old disk cannot undo it
    assert pod.texts() == elsewhere.texts()


@on("file")
def test_a_rollback_can_be_withdrawn_and_can_take_a_rescued_copy(site):
    pod = site.seed({"file": "first"})
    pod.start("rollback", "--to", "2 days ago").fails(NoSuchSnapshot, "oldest")
    pod.start("rollback").fails(BadSettings, "--to")
    pod.write({"file": "second"}).cycle()
    pod.run("rollback", "--to", ids(pod)[-1])
    pod.run("rollback", "--cancel")
    pod.cycle()
    assert pod.texts() == {"file": "second"}

    pod.write({"file": "never committed"}).run("rollback", "--to", ids(pod)[-1])
    pod.cycle()
    assert pod.texts() == {"file": "first"}
    (rescued,) = pod.snapshots("rescued")
    pod.run("rollback", "--to", rescued["id"])
    pod.cycle()
    assert pod.texts() == {"file": "never committed"}
    site.restic(pod.json("status")["history"], "check", "--read-data")


@on("file")
def test_export_takes_a_time_and_paths(site):
    pod = site.pod("pod")
    pod.settings["volumes"] = f"db={pod.data}/db,files={pod.data}/files"
    files = ["db/a.db", "db/wal/1", "files/a.db", "files/repos/x/HEAD", "files/repos/x/big.pack"]
    pod.write(dict.fromkeys(files, "x")).cycle()

    def exported(*flags):
        return sorted(trees.texts(pod.export("--at", "0s ago", *flags)))

    assert exported("--include", "*.db") == ["db/a.db", "files/a.db"]
    assert exported("--path", "db") == files[:2]
    assert exported("--include", "files/repos/", "--exclude", "*.pack") == [files[3]]
    assert exported("--exclude", "db/wal", "--exclude", "repos") == ["db/a.db", "files/a.db"]
    pod.start("export", pod.home / "none", "--include", "db/typo").fails(NoSuchSnapshot, "db/typo")
    assert not (pod.home / "none").exists()


@on("minio")
def test_a_clone_and_a_seed_stand_alone(site):
    production = site.seed({"file": "old"})
    (old,) = ids(production)
    production.write({"file": "new"}).cycle()

    production.run("clone", "qa/app-0", "--at", old, new_password="qa")
    production.start("clone", "qa/app-0").fails(NameTaken)
    seeded = site.pod("seeded", name="preview/app-0", password="own", seed_from=NAME)
    seeded.start("restore").fails(WrongPassword)
    seeded.start("restore", seed_from="team/typo").fails(NoHistory, "team/typo")
    seeded.cycle(seed_password=PASSWORD)
    assert seeded.texts() == {"file": "new"}
    seeded.write({"file": "its own"}).cycle()

    production.run("destroy", "--yes")
    qa, again = site.pod("qa", name="qa/app-0", password="qa"), site.pod("again")
    again.settings |= {key: seeded.settings[key] for key in ("name", "password", "seed_from")}
    for pod, text in ((qa, "old"), (again, "its own")):
        pod.cycle()
        assert pod.texts() == {"file": text}
    listed = production.json("names", name=None, password=None)["names"]
    assert [(found["name"], found["state"]) for found in listed] == [
        ("preview/app-0", "released"),
        ("qa/app-0", "released"),
        (NAME, "destroyed"),
    ]


@on("file")
def test_a_copy_can_cross_stores_and_start_from_an_earlier_commit(site):
    production = site.seed({"file": "old"})
    (old,) = ids(production)
    production.write({"file": "new"}).cycle()
    (site.folder / "other").mkdir()
    other = f"file://{site.folder}/other"

    production.run("clone", "qa", "--to-store", other)
    cloned = site.pod("cloned", name="qa", store=other, on_empty="fail")
    seed = {"seed_from": NAME, "seed_store": site.settings["store"], "seed_at": old}
    seeded = site.pod("seeded", store=other, **seed)

    for pod, text in ((cloned, "new"), (seeded, "old")):
        pod.cycle()
        assert pod.texts() == {"file": text}


def destroy_on_a_terminal(pod, answer):
    ours, theirs = pty.openpty()
    os.write(ours, f"{answer}\n".encode())
    try:
        command = [*RIDEALONG, "destroy"]
        return subprocess.run(command, env=pod.environment(), stdin=theirs, capture_output=True)
    finally:
        os.close(ours)
        os.close(theirs)


@on("minio")
def test_destroy_asks_waits_for_the_owner_and_pages_through_everything(site):
    pod = site.seed({"file": "x"})
    sidecar = pod.up()
    pod.start("destroy", "--yes").fails(LeaseHeld, "seed")
    sidecar.terminate().wait()
    pod.start("destroy").fails(BadSettings, "--yes")
    assert destroy_on_a_terminal(pod, "yes").returncode == 2

    history = f"pre/{NAME}/history-{site.head()['history']}"
    before = pod.json("names")["names"][0]["bytes"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: site.put(f"{history}/restic/index/{n:064x}", b"x"), range(1010)))
    assert pod.json("names")["names"][0]["bytes"] == before + 1010
    assert pod.json("gc")["deleted_bytes"] == 1010
    assert destroy_on_a_terminal(pod, NAME).returncode == 0

    assert site.objects() == [site.head_key]
    new = site.pod("new")
    new.cycle()
    assert new.texts() == {}


@on("file")
def test_the_password_changes_under_a_running_pod(site):
    pod = site.seed({"file": "x"}, lease_ttl="1s")
    sidecar = pod.up()
    pod.run("rotate-password", "--keep-old", new_password="new")
    pod.run("snapshots")
    pod.run("rotate-password", new_password="new")
    pod.start("snapshots").fails(WrongPassword)
    pod.run("rotate-password", new_password="new")  # as after an interruption
    pod.write({"file": "y"}).run("flush")

    heir = site.pod("heir", password="new")
    with site.between_swaps():
        sidecar.signal(signal.SIGSTOP)
    heir.cycle()
    assert heir.texts() == {"file": "y"}
    pod.write({"file": "unsaved"})
    sidecar.signal(signal.SIGCONT)
    sidecar.terminate().wait(20)
    assert len({file.name for file in site.bucket.rglob("keys/*")}) == 1
    assert trees.texts(heir.export("--at", heir.snapshots("rescued")[0]["id"])) == {
        "file": "unsaved"
    }


@on("minio", "gcs", "file")
def test_status_gives_the_size_and_a_restic_command_that_works(site):
    pod = site.seed({"file": "x" * 1000})
    pod.run("gc")
    status = pod.json("status", password=None)
    assert status["restic_command"] in pod.run("status").stdout
    head_bytes = pod.json("names")["names"][0]["bytes"] - status["history_bytes"]
    assert (status["history_commits"], 0 < head_bytes < 2000) == (1, True)

    env = os.environ | site.env | {"RESTIC_PASSWORD": PASSWORD, "XDG_CACHE_HOME": str(pod.home)}
    subprocess.run(shlex.split(status["restic_command"]), env=env, cwd=pod.home, check=True)

    assert list(trees.texts(pod.home / "restored").values()) == ["x" * 1000]
    assert (
        json.loads(pod.run("gc", "--dry-run", "--json").stdout)["commits"][0]["kept_as"] == "newest"
    )
