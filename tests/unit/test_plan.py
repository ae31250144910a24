from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from initrestore.plan import Disk, Plan, Saved, decide
from snapshots.catalog import Commit, SavedVolume
from snapshots.disk.state import Record
from snapshots.errors import HistoryLost, UnknownData
from tests.unit.test_settings import settings

CONFIG = settings(VOLUMES="/a,/b").config()
VOLUMES = (SavedVolume("a", "/a", 1, 1), SavedVolume("b", "/b", 1, 1))
NEWEST = Commit("new", datetime.now(UTC), "checkpoint", "consistent", "", "o", 1, VOLUMES)
IDENTITIES = {"a": "1", "b": "2"}
OURS = Record(1, "id", "o", history="h", boot_id="boot", volumes=IDENTITIES, commit="new")


def plan(saved, empty="", **record):
    return decide(saved, Disk(replace(OURS, **record), "boot", IDENTITIES, set(empty)), CONFIG, "")


@pytest.mark.parametrize(
    ("disk", "expected"),
    [
        ({}, Plan.KEEP),
        ({"commit": "old", "pending": "new"}, Plan.KEEP),
        ({"commit": None, "pending": "new"}, Plan.KEEP),
        ({"boot_id": "other", "clean": True}, Plan.KEEP),
        ({"empty": "ab"}, Plan.RESTORE),
        ({"empty": "ab", "history": "other", "volumes": {}}, Plan.RESTORE),
        ({"partial": True}, Plan.RESTORE_AGAIN),
        ({"partial": True, "history": "other"}, Plan.RESTORE_AGAIN),
        ({"commit": "old"}, Plan.REPLACE),
        ({"boot_id": "other"}, Plan.REPLACE),
        ({"empty": "b"}, Plan.REPLACE),
        ({"empty": "b", "volumes": {"a": "1", "b": "other"}}, Plan.REPLACE),
        ({"emptied": ("a",)}, Plan.REPLACE),
        ({"fenced": True}, Plan.REPLACE),
    ],
)
def test_with_a_history(disk, expected):
    assert plan(Saved("h", NEWEST), **disk) is expected


@pytest.mark.parametrize(
    "disk",
    [
        {"history": "other"},
        {"volumes": {"a": "1", "b": "another folder"}},
        {"volumes": {"a": "1", "b": "another folder"}, "partial": True},
        {"commit": None, "pending": "an adoption that never landed"},
    ],
)
def test_data_that_is_not_known_to_be_ours_is_never_wiped(disk):
    with pytest.raises(UnknownData):
        plan(Saved("h", NEWEST), **disk)


def test_without_a_history():
    assert plan(None, commit=None, pending="a first commit that never landed") is Plan.START
    with pytest.raises(HistoryLost):
        plan(None, empty="ab")
