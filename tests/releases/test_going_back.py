"""What docs/upgrading.md says of earlier releases, tried on their own code."""

import json
import subprocess
import sys
from contextlib import closing

import pytest

from csi.node.record import Record, RecordFile, Target
from snapshots.errors import NewerFormat
from tests.support import releases, trees
from tests.support.pods import NAME, RIDEALONG, Site
from tests.support.releases import FORMAT_1, FORMAT_2


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {each: releases.unpack(each, tmp_path_factory.mktemp(each)) for each in releases.ALL}


@pytest.fixture
def site(tmp_path, sources):
    with closing(Site(tmp_path, None, "file")) as site:

        def use(commit):
            site.program = releases.command(sources[commit]) if commit else RIDEALONG

        site.use = use
        yield site


def head(site, folder="pre"):
    return json.loads((site.bucket / folder / NAME / "head.json").read_text())


def work(pod, label, **settings):
    """A whole life, with three commits. Returns what the volume then holds."""
    pod.run("restore", **settings)
    sidecar = pod.sidecar(**settings)
    for number in range(3):
        pod.write({f"{label}-{number}": label}).run("flush")
    sidecar.terminate().wait()
    return pod.texts()


@pytest.mark.parametrize(
    ("commit", "settings", "stored"), [(FORMAT_1, {"keep": "recent-size=0"}, 1), (FORMAT_2, {}, 2)]
)
def test_there_and_back_on_the_same_disk_and_on_a_new_one(site, commit, settings, stored):
    pod = site.pod("pod")
    site.use(commit)
    work(pod, "old")
    site.use(None)
    work(pod, "new", **settings)
    assert head(site)["format"] == stored
    site.use(commit)
    everything = work(pod, "back")
    assert len(everything) == 9
    for release in (commit, None):
        site.use(release)
        fresh = site.pod(f"fresh-{release}")
        fresh.cycle()
        assert fresh.texts() == everything


def test_the_first_release_refuses_format_2_and_reads_a_clone_of_it(site):
    pod = site.pod("pod")
    everything = work(pod, "new")
    before = head(site)
    assert before["format"] == 2
    site.use(FORMAT_1)
    for arguments in (["restore"], ["gc"], ["snapshots"]):
        pod.start(*arguments).fails(NewerFormat, "format 2")
    assert (head(site), pod.texts()) == (before, everything)

    site.use(None)
    pod.run("clone", "team/back")
    site.use(FORMAT_1)
    back = site.pod("back", name="team/back")
    back.cycle()
    assert back.texts() == everything


def test_an_old_owner_is_not_fenced_by_a_new_command(site):
    pod = site.pod("pod")
    site.use(FORMAT_1)
    sidecar = pod.up()
    pod.write({"file": "one"}).run("flush")
    site.use(None)
    assert pod.json("status")["version"] is None
    assert trees.texts(pod.export()) == {"file": "one"}
    pod.write({"file": "two"}).run("flush")
    sidecar.terminate().wait()
    assert head(site)["format"] == 1


@pytest.mark.parametrize("commit", releases.ALL)
def test_a_new_setting_stops_an_old_release(site, commit):
    site.use(commit)
    refused = site.pod("pod").start("restore", upload_limit="1MB").wait(2)
    assert "RIDEALONG_UPLOAD_LIMIT is not a setting" in refused.stderr


def test_an_old_release_starts_from_a_mirrors_copy_but_its_gc_does_not_spare_one(site):
    pod = site.pod("pod")
    everything = work(pod, "new")
    copies = {name: f"file://{site.bucket}/{name}" for name in ("started", "collected")}
    for name, url in copies.items():
        (site.bucket / name).mkdir()
        pod.run("mirror", "--to-store", url)
        assert head(site, name)["mirror"]
    site.use(FORMAT_2)
    survivor = site.pod("survivor", store=copies["started"])
    survivor.cycle()
    assert survivor.texts() == everything
    assert "mirror" not in head(site, "started")

    def states():
        return list((site.bucket / "collected").glob("**/states/*"))

    assert states()
    pod.run("gc", store=copies["collected"])
    assert not states()


def test_a_plugin_from_before_raw_block_refuses_only_a_device_that_is_in_use(tmp_path, sources):
    def loads():
        code = f"from csi.node.record import *; RecordFile.load(Path({str(tmp_path)!r}))"
        command = (sys.executable, "-c", code)
        done = subprocess.run(command, cwd=sources[FORMAT_2], capture_output=True, text=True)
        assert not done.returncode or "written by a later version" in done.stderr
        return not done.returncode

    file = RecordFile(tmp_path, Record("volume"))
    file.update(targets={"/pod": Target(frozenset(), False)}, unsaved=True)
    assert loads()
    file.update(context={"mode": "block"})
    assert not loads()
    file.update(targets={})
    assert not loads()
    file.update(unsaved=False)
    assert loads()
