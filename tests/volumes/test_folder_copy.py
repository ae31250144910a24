"""The copy of a claim, with real rsync."""

import os

import pytest

from tests.support.trees import describe, fill_awkwardly, texts, write
from volumes.errors import FileError
from volumes.folder_copy import FolderCopy


@pytest.fixture
def copy(tmp_path):
    for side in ("old", "new"):
        (tmp_path / side).mkdir()
    return FolderCopy("data", str(tmp_path / "old"), str(tmp_path / "new"))


def test_the_copy_is_exact_and_loses_what_the_app_removed(copy, tmp_path):
    fill_awkwardly(old := tmp_path / "old")
    write(old, {"passing": "x"})
    done = []
    copy.update(done.append)
    assert done[-1] > 0
    (old / "passing").unlink()
    assert "passing" in copy.differences()

    copy.finish()

    assert describe(tmp_path / "new") == describe(old)


def test_a_write_that_moved_no_time_is_found_by_content(copy, tmp_path):
    write(tmp_path / "old", {"db": "before"})
    copy.update()
    times = os.stat(path := tmp_path / "old/db")
    path.write_text("after!")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    copy.finish()

    assert texts(tmp_path / "new") == {"db": "after!"}


def test_a_link_that_the_app_broke_is_broken_in_the_copy(copy, tmp_path):
    write(old := tmp_path / "old", {"a": "same"})
    os.link(old / "a", old / "b")
    copy.update()
    times = os.stat(old / "a")
    (old / "b").unlink()
    (old / "b").write_text("same")
    os.utime(old / "b", ns=(times.st_atime_ns, times.st_mtime_ns))

    copy.finish()

    assert not (tmp_path / "new/a").samefile(tmp_path / "new/b")


def test_lost_and_found_is_copied_only_if_it_holds_something(copy, tmp_path):
    (tmp_path / "old/lost+found").mkdir()
    copy.finish()
    assert os.listdir(tmp_path / "new") == []

    write(tmp_path / "old", {"lost+found/#12": "recovered"})
    copy.finish()
    assert texts(tmp_path / "new") == {"lost+found/#12": "recovered"}


def test_a_source_that_still_changes_is_never_called_copied(copy, tmp_path, monkeypatch):
    compare = FolderCopy.differences

    def after_a_write(self):
        (tmp_path / "old/log").write_bytes(os.urandom(8))
        return compare(self)

    monkeypatch.setattr(FolderCopy, "differences", after_a_write)
    with pytest.raises(FileError, match=r"differs in 1 entries, such as log"):
        copy.finish()
