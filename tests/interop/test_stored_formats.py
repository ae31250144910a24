"""What a release stored must open in every later one. Add fixtures; never rewrite them."""

import tarfile
from contextlib import closing
from pathlib import Path

from tests.support import trees
from tests.support.pods import Site


def test_format_1(tmp_path):
    with closing(Site(tmp_path, None, "file")) as site:
        with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
            archive.extractall(site.bucket, filter="data")
        pod = site.pod("pod")
        pod.settings["volumes"] = f"db={pod.data}/db,files={pod.data}/files"

        pod.run("restore", wait=0)

        assert pod.texts() == {"db/table": "second", "files/photo": "pixels"}
        copies = [(c["kind"], trees.texts(pod.export("--at", c["id"]))) for c in pod.snapshots()]
        assert [(kind, files["db/table"]) for kind, files in copies] == [
            ("rescued", "unsaved"),
            ("checkpoint", "second"),
            ("checkpoint", "first"),
        ]
