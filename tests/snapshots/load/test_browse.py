"""`ls`, `cat`, `diff` and `snapshots --path`, with the folder itself as the oracle."""

import hashlib
import os
import random
import shutil
import stat
from itertools import pairwise

import pytest

from backends.errors import BadSettings
from snapshots.history import archive, records
from snapshots.history.catalog import Commit
from snapshots.history.head import Keep
from snapshots.load import browse
from snapshots.load.commits import SavedCommits
from snapshots.load.path_history import path_history
from tests.support import trees
from tests.support.lives import mutate
from tests.support.node import Node
from tests.support.remotes import memory_remote
from volumes.volume import SavedVolume


def state_of(folder):
    """What `diff` compares, by key."""
    return {
        b"data" + path: (
            (entry["mode"], entry.get("xattrs")),
            None if stat.S_ISDIR(entry["mode"]) else (entry["at"], entry.get("target")),
            entry.get("sha256"),
        )
        for path, entry in trees.describe(folder).items()
    }


def expected_changes(old, new):
    keys = sorted(old.keys() | new.keys(), key=lambda key: key.split(b"/"))
    return [
        (key, "added" if key not in old else "removed" if key not in new else "modified")
        for key in keys
        if old.get(key) != new.get(key)
    ]


def lived(tmp_path, chance):
    node, states = Node(memory_remote(), tmp_path / "0"), {}
    for step in range(1, 30):
        node.remote.clock.advance(1)
        for _ in range(chance.randint(1, 4)):
            mutate(chance, node.folder)
        if commit := node.save():
            states[commit.id] = state_of(node.folder)
        if (event := chance.random()) < 0.15:
            node.checkpoint()
        elif event < 0.2:
            node = node.move(tmp_path / str(step))
    node.collect(Keep())
    node.close()
    return SavedCommits(node.remote), states


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 3))))
def test_every_commit_shows_what_the_folder_held(tmp_path, seed, monkeypatch):
    if seed % 3 == 2:
        monkeypatch.setattr(archive, "_MOST_TOUCHES", 0)
    saved, states = lived(tmp_path, chance := random.Random(seed))
    commits = saved.commits()[::-1]
    assert [commit.id for commit in commits] == list(states)

    def look(locate):
        for commit in commits:
            state = states[commit.id]
            for key in chance.sample(sorted(state), min(5, len(state))):
                found = dict(browse.list_folder(locate, commit, key))
                below = [k for k in state if k.rpartition(b"/")[0] == key]
                shown = below if stat.S_ISDIR(state[key][0][0]) else [key]
                assert {k: records.stat_of(r).mode for k, r in found.items()} == {
                    k: state[k][0][0] for k in shown
                }
                if digest := state[key][2]:
                    data = b"".join(browse.read_file(locate, commit, key))
                    assert hashlib.sha256(data).hexdigest() == digest
        for pair in [*pairwise(commits), *(chance.sample(commits, 2) for _ in range(20))]:
            views = (browse.view_of(locate, commit, b"") for commit in pair)
            expected = expected_changes(*(states[commit.id] for commit in pair))
            assert list(browse.differences(*views, b"")) == expected

        everything = sorted({key for state in states.values() for key in state})
        for key in chance.sample(everything, 10):
            since = chance.choice([None, chance.choice(commits).time])
            found = path_history(saved, locate, key, since, None)
            for previous, commit in pairwise([None, *commits]):
                old, new = states[previous.id] if previous else {}, states[commit.id]
                changed = [k for k, _ in expected_changes(old, new) if browse.is_within(k, key)]
                change = found.get(commit.id)
                if since and commit.time < since:
                    assert not change
                elif (key in old) != (key in new):
                    assert change.kind == ("added" if key in new else "removed")
                    assert change.previous == (previous and previous.id)
                elif changed or change:  # a journal also has changes of the ctime alone
                    assert (change.kind, key in new) == ("modified", True)

    saved.reading(look)


def test_a_folder_that_was_removed_and_made_again_has_lost_its_files(tmp_path):
    node = Node(memory_remote(), tmp_path / "node")
    trees.write(node.folder, {"other": "x", "more": "y", "most": "z"})
    node.save()
    trees.write(node.folder, {"d/f": "lost"})
    full = node.save()
    shutil.rmtree(node.folder / "d")
    node.save()
    (node.folder / "d").mkdir()
    commits = full, node.save()
    node.close()

    def compare(locate):
        return list(browse.differences(*(browse.view_of(locate, c, b"") for c in commits), b""))

    assert node.lease.head.journal[::2] == tuple(commit.id for commit in commits)
    assert SavedCommits(node.remote).reading(compare) == [(b"data/d/f", "removed")]


def test_a_look_fetches_only_what_it_shows(tmp_path, monkeypatch):
    node, chance = Node(memory_remote(), tmp_path / "node"), random.Random(1)
    files = {f"{n // 40}/{chance.random()}": chance.randbytes(4000) for n in range(2000)}
    trees.write(node.folder, files | {"7/wanted": "first"})
    first = node.save()
    trees.write(node.folder, {"7/wanted": "second"})
    node.save()
    node.checkpoint()
    node.close()
    saved, fetched, get = SavedCommits(node.remote), [], node.remote.store.get
    last = saved.choose(None)

    def counting(key, *part):
        fetched.append((download := get(key, *part)).size * ("/data/" in key))
        return download

    def look(locate):
        views = (browse.view_of(locate, commit, b"") for commit in (first, last))
        assert list(browse.differences(*views, b"")) == [(b"data/7/wanted", "modified")]
        assert len(browse.list_folder(locate, first, b"data/7")) == 41
        assert list(browse.read_file(locate, first, b"data/7/wanted")) == [b"first"]

    monkeypatch.setattr(node.remote.store, "get", counting)
    saved.reading(look)
    assert 0 < sum(fetched) < 60_000  # of 8 MB, and 150 kB of trees


def paths(*names):
    volumes = tuple(SavedVolume(name, f"/mnt/{name}", 0, 0) for name in names)
    return browse.Paths(Commit("0" * 16, None, "checkpoint", "consistent", None, "", 1, volumes))


@pytest.mark.parametrize("typed", ["a/b", "/a/b", "./a//b/", "a/c/../b", "/mnt/db/a/b"])
def test_a_path_as_people_type_it(typed):
    assert paths("db").key(typed) == b"db/a/b"
    assert paths("db", "files").key(typed if "mnt" in typed else f"db/{typed}") == b"db/a/b"


def test_the_top_has_many_spellings_and_nothing_is_above_it():
    assert {paths("db").key(typed) for typed in ("", ".", "/", "/mnt/db/")} == {b"db"}
    assert paths("db", "files").key("/") == b""
    with pytest.raises(BadSettings, match="leads out"):
        paths("db").key("../x")
