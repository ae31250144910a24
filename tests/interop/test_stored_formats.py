"""What a release stored must open in every later one. Add fixtures; never rewrite them."""

import os
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import trees
from tests.support.pods import Site


@pytest.fixture
def pod_on(tmp_path):
    with closing(Site(tmp_path, None, "file")) as site:

        def unpack(fixture):
            with tarfile.open(Path(__file__).with_name(f"{fixture}.tar.gz")) as archive:
                # Python has filters only from 3.11.4.
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(site.bucket)
            pod = site.pod("pod")
            pod.settings["volumes"] = f"db={pod.data}/db,files={pod.data}/files"
            return pod

        yield unpack


def test_format_1(pod_on):
    pod = pod_on("format-1")

    pod.run("restore", wait=0)

    assert pod.texts() == {"db/table": "second", "files/photo": "pixels"}
    copies = [(c["kind"], trees.texts(pod.export("--at", c["id"]))) for c in pod.snapshots()]
    assert [(kind, files["db/table"]) for kind, files in copies] == [
        ("rescued", "unsaved"),
        ("checkpoint", "second"),
        ("checkpoint", "first"),
    ]


def test_format_1_with_the_journal_that_a_crash_left(pod_on):
    pod, rows = pod_on("format-1-journal"), "".join(f"{n % 977}\n" for n in range(60_000))
    assert [commit["kind"] for commit in pod.snapshots()] == ["journal", "journal", "checkpoint"]

    pod.run("restore")

    pictures = {f"files/{name}": "pixels" for name in ("moved/photo", "twin", "link")}
    assert pod.texts() == {"db/table": f"{rows[:100_000]}edit{rows[100_004:]}more"} | pictures
    files = pod.data / "files"
    assert os.readlink(files / "link") == "twin"
    assert (files / "twin").samefile(files / "moved/photo")
    assert os.getxattr(pod.data / "db/table", "user.note") == b"kept"
