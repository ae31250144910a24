"""How `migrate` saves an emptyDir."""

import os

import pytest

from initrestore.save_once import save_once
from ridealong.logs import progress_lines
from snapshots.errors import NameTaken
from tests.support.trees import describe, fill_awkwardly, texts, write


def save(pod, *, last):
    return save_once(pod.config, pod.remote, progress_lines, last=last)


def test_the_last_save_compares_every_byte_and_sends_only_what_is_new(host):
    old = host("old")
    fill_awkwardly(old.data)
    write(old.data, {"db": "before"})
    (old.data / "large").write_bytes(os.urandom(4 << 20))
    save(old, last=False)
    stored = sum(entry.size for entry in old.remote.store.list(""))
    times = os.stat(old.data / "db")
    (old.data / "db").write_text("after!")
    os.utime(old.data / "db", ns=(times.st_atime_ns, times.st_mtime_ns))

    assert save(old, last=True).consistency == "consistent"

    assert sum(entry.size for entry in old.remote.store.list("")) - stored < 100_000
    report = (new := host("new", wait="0")).own()
    assert (report.outcome, report.lost_after) == ("restored", None)
    assert describe(new.data) == describe(old.data)


def test_a_pod_that_went_before_its_last_save_is_reported_as_a_loss(host):
    write((old := host("old")).data, {"a": "1"})
    save(old, last=False)
    assert host("new").own().lost_after


def test_a_folder_that_the_app_emptied_is_saved_as_it_is(host):
    write((old := host("old")).data, {"a": "1"})
    save(old, last=False)
    (old.data / "a").unlink()
    save(old, last=True)
    (new := host("new")).own()
    assert texts(old.data) == texts(new.data) == {}


def test_another_pods_history_is_never_replaced(host):
    write((first := host("first")).data, {"a": "1"})
    commit = save(first, last=True)
    with pytest.raises(NameTaken, match="which this pod did not write"):
        save(host("second"), last=True)
    assert first.remote.read_head().head.commit.id == commit.id
