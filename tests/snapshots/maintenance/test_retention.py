import random
from datetime import UTC, datetime, timedelta

import pytest

from backends.errors import BadSettings
from ridealong import times, values
from sidecar.calendar import Calendar
from snapshots.history.catalog import Commit
from snapshots.history.head import Keep
from snapshots.maintenance.retention import reasons
from snapshots.save.losses import shrinking
from volumes.volume import SavedVolume

START = datetime(2030, 1, 7, tzinfo=UTC)  # a Monday
NOTHING = Keep(0, 0, 0, 0, 0, 0, 0)


def volumes(entries):
    return (SavedVolume("data", "/data", entries, 0),)


def commit(name, hours, consistency="consistent", entries=10, **more):
    when = START + timedelta(hours=hours)
    return Commit(name, when, "checkpoint", consistency, name, "o", 1, volumes(entries), **more)


def test_a_year_of_commits_settles_at_a_fixed_number():
    commits, sizes = [], []
    for step in range(365 * 48):
        commits.append(commit(str(step), step / 2))
        if step % 12 == 0:
            kept = reasons(commits, Keep(), commits[-1].time)
            commits = [c for c in commits if c.id in kept]
            sizes.append(len(commits))
    assert 60 <= sizes[-1] <= max(sizes) <= 4 + 48 + 14 + 8
    assert timedelta(weeks=6) < commits[-1].time - commits[0].time < timedelta(weeks=8)


@pytest.mark.parametrize("seed", range(20))
def test_the_newest_and_the_newest_consistent_always_stay(seed):
    chance = random.Random(seed)
    labels = chance.choices(["consistent", "fuzzy"], [1, 5], k=40)
    commits = [commit(str(i), chance.uniform(-999, 999), label) for i, label in enumerate(labels)]
    consistent = [c.id for c in commits if c.consistency == "consistent"]
    assert reasons(commits, NOTHING, START).keys() == {"39", *consistent[-1:]}


def test_neither_a_long_rest_nor_a_wrong_clock_forgets_more():
    commits = [commit(str(hour), hour) for hour in range(200)]
    at_once = reasons(commits, Keep(), commits[-1].time)
    assert reasons(commits, Keep(), START + timedelta(days=9999)) == at_once


def test_a_period_is_represented_by_a_sound_consistent_commit():
    commits = [
        commit("good", 0.1),
        commit("damaged", 0.2, damaged_at=START),
        commit("fuzzy", 0.3, "fuzzy"),
        commit("newest", 300),
    ]
    keep = Keep(recent_s=0)
    assert reasons(commits, keep, START + timedelta(days=6)).keys() == {"good", "damaged", "newest"}
    assert reasons(commits, keep, START + timedelta(days=8)).keys() == {"good", "newest"}


def test_a_pin_lasts_a_week_and_flapping_makes_one_an_hour():
    commits = []
    for index, entries in enumerate([8, 90, 9]):
        full = commit(f"full{index}", index / 10, entries=entries)
        commits += [full, commit(f"empty{index}", index / 10 + 0.01, entries=1, pins=full.id)]
    assert reasons(commits, NOTHING, START + timedelta(days=6.9))["full1"] == "pinned"
    assert reasons(commits, NOTHING, START + timedelta(days=6.9)).keys() == {
        "full1",
        "empty1",
        "empty2",
    }
    assert reasons(commits, NOTHING, START + timedelta(days=7.1)).keys() == {"empty2"}


@pytest.mark.parametrize(("left", "pins"), [(10, False), (5, False), (4, True), (0, True)])
def test_most_means_more_than_half(left, pins):
    assert bool(shrinking([commit("a", 0)], commit("b", 1, entries=left))) == pins


def test_a_policy_changes_only_what_it_names():
    assert values.keep(" Daily=30, rescued=2w", Keep(hourly=1)) == Keep(
        hourly=1, daily=30, rescued_s=14 * 86400
    )
    for bad in ("daily", "daily=7d", "dayly=7", "recent=-1"):
        with pytest.raises(BadSettings):
            values.keep(bad, Keep())


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("@hourly", "01-07 01:00"),
        ("@weekly", "01-13 00:00"),
        ("30 2 * * 0", "01-13 02:30"),
        ("30 2 * * 7", "01-13 02:30"),
        ("0 3 * * 2-5", "01-08 03:00"),
        ("0 3 * * Sat-Sun", "01-12 03:00"),
    ],
)
def test_a_calendar_reads_as_cron_does_and_spreads_a_fleet(text, first):
    earliest = datetime.fromisoformat(f"2030-{first}Z")
    delays = {Calendar.parse(text).due_at(START, f"app-{n}") - earliest for n in range(50)}
    assert len(delays) == 50
    assert timedelta(0) <= min(delays) < timedelta(minutes=10) < max(delays) < timedelta(hours=1)


@pytest.mark.parametrize("text", ["hourly", "* * *", "61 * * * *", "0 0 30 2 *", "0 0 * * 9", ""])
def test_a_bad_calendar_is_refused(text):
    with pytest.raises(BadSettings, match="not a schedule"):
        Calendar.parse(text)


NOW = datetime(2030, 1, 31, 0, 10).astimezone()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2h ago", NOW - timedelta(hours=2)),
        ("1h30m ago", NOW - timedelta(minutes=90)),
        (" 2 Days  and 3 hours ago", NOW - timedelta(hours=51)),
        ("an hour ago", NOW - timedelta(hours=1)),
        ("1.5 weeks ago", NOW - timedelta(days=10.5)),
        ("yesterday", NOW - timedelta(days=1)),
        ("yesterday at 14:00", datetime(2030, 1, 30, 14).astimezone()),
        ("23:50", NOW - timedelta(minutes=20)),
        ("2030-01-02", datetime(2030, 1, 2).astimezone()),
        ("2030-01-02 03:04 UTC", datetime(2030, 1, 2, 3, 4, tzinfo=UTC)),
        ("2030-01-02T03:04:05.123456789Z", datetime(2030, 1, 2, 3, 4, 5, 123456, tzinfo=UTC)),
        ("2030-01-02 04:04:00 +01:00", datetime(2030, 1, 2, 3, 4, tzinfo=UTC)),
        ("BEEF01", "BEEF01"),  # an id or a label, as the history decides
        ("v1.2-before", "v1.2-before"),
        ("20300102T0304Z", datetime(2030, 1, 2, 3, 4, tzinfo=UTC)),
    ],
)
def test_times_as_people_type_them(text, expected):
    assert times.id_or_time(text, NOW) == expected


@pytest.mark.parametrize(
    "text", ["", "2h", "ago", "2 months ago", "01/02/2030", "2030-13-01", "25:00", "999999w ago"]
)
def test_an_unclear_time_is_refused(text):
    with pytest.raises(BadSettings, match="2h ago"):
        times.id_or_time(text, NOW)


@pytest.mark.parametrize(
    ("text", "bound"),
    [
        ("10x", (10, 0)),
        ("2.5 X", (2.5, 0)),
        ("500MB", (0, 500_000_000)),
        ("20Gi", (0, 20 << 30)),
        ("1.5 GiB", (0, 3 << 29)),
        ("0", (0, 0)),
    ],
)
def test_the_archives_bound_as_people_type_it(text, bound):
    keep = values.keep(f"daily=1, recent-size={text}", Keep())
    assert (keep.recent_multiple, keep.recent_bytes) == bound


@pytest.mark.parametrize("text", ["", "5", "-1x", "x", "2h", "9" * 400 + "x", "9" * 400 + "G"])
def test_an_unclear_bound_is_refused(text):
    with pytest.raises(BadSettings, match="or 5x"):
        values.keep(f"recent-size={text}", Keep())
