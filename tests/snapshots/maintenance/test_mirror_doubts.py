"""A mirror whose source, copy or clock is wrong in ways that do not stop a run at once."""

import dataclasses
import os
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from cluster.claims.ledger import Ledger, VolumeEntry
from ridealong.logs import progress_lines
from ridealong.mirror_endpoints import Report
from snapshots.errors import Damaged, HeadMissing, WrongPassword
from snapshots.history import kept_states
from snapshots.history.head_edits import edit_head
from snapshots.load.commits import SavedCommits
from snapshots.maintenance import pins
from snapshots.maintenance.context import MaintenanceContext
from snapshots.maintenance.destroy import destroy
from snapshots.maintenance.passwords import rotate
from snapshots.maintenance.repair import repair
from tests.support.hosts import Killed
from tests.support.memory import FakeClock
from tests.support.mirrors import DAY_S, Watched, World, results
from tests.support.trees import write


@pytest.fixture
def world(tmp_path):
    with ExitStack() as stack:
        yield World(tmp_path, stack)


def keys_in(remote, part):
    return [key for key in remote.store.objects if part in key]


def spoil(remote, keys):
    for key in keys:
        remote.store.objects[key] = os.urandom(len(remote.store.objects[key]))


def after_a_month(world, **options):
    world.clock.advance(32 * DAY_S)
    return world.mirror(**options)


def killed_at_the_head(world):
    def die(method, _):
        if method == "swap":
            raise Killed

    with pytest.raises(Killed):
        world.mirror(target=dataclasses.replace(world.copy, store=Watched(world.copy.store, die)))


@pytest.mark.parametrize("password", [None, b""])
def test_a_thiefs_password_never_shuts_the_owner_out_of_the_copy(world, password):
    world.save(owner := world.owner(), "one")
    world.mirror(password=password)
    rotate(world.source, b"thief", keep_old=False)
    world.save(owner, "two")

    warning = world.mirror(password=password)[0].warning
    assert "no longer opens" in warning if password is None else not warning
    for _ in range(2):
        assert results(after_a_month(world, password=password)) == ["unchanged"]
    assert (world.text(), len(kept_states.listed(world.copy))) == ("two", 2 - (password == b""))


def test_an_old_password_goes_once_the_mirror_has_the_new_one(world):
    world.save(world.owner(), "one")
    world.mirror()
    rotate(world.source, b"new", keep_old=False)
    assert not world.mirror(password=b"new")[0].warning
    after_a_month(world, password=b"new")

    assert world.text(remote=dataclasses.replace(world.copy, password=b"new")) == "one"
    with pytest.raises(WrongPassword):
        world.text()


def test_the_last_checked_state_outlasts_those_that_could_not_be_checked(world):
    good = world.save(owner := world.owner(), "good")
    owner.checkpoint()
    world.mirror()
    for key in keys_in(world.source, "/data/"):
        world.source.store.delete(key)
    for text in ("bad", "worse"):
        world.save(owner, text)
        assert results(after_a_month(world, password=b"")) == ["updated"]
    after_a_month(world, password=b"")

    assert [state.commit == good for state in kept_states.listed(world.copy)] == [True, False]
    assert world.text(good) == "good"
    assert "is missing" in world.mirror()[0].error


def test_kills_neither_leave_the_head_on_an_expired_state_nor_lose_a_warning(world):
    world.save(owner := world.owner(), "one")
    world.mirror(password=b"")
    world.save(owner, "two")
    world.prune(owner)
    killed_at_the_head(world)
    world.clock.advance(10 * DAY_S)
    destroy(world.source, world.source.read_head())
    killed_at_the_head(world)

    assert "has been destroyed" in world.mirror()[0].warning
    world.clock.advance(22 * DAY_S)
    assert world.mirror()[0].deleted_bytes and world.text() == "two"


def test_a_stray_key_or_a_damaged_state_fails_only_its_name(world):
    world.save(world.owner(), "a")
    world.save(world.owner(world.source.named("team/b")), "b")
    world.source.put("old copy/head.json", b"junk")
    assert results(world.mirror()) == ["failed", "updated", "updated"]

    spoil(world.copy, [kept_states.listed(world.copy)[0].key])
    recovered = world.mirror(world.copy, world.store("new"), as_of=world.clock.now())
    assert results(recovered) == ["failed", "updated"]
    assert results(world.mirror()) == ["failed", "updated", "unchanged"]


@pytest.mark.parametrize("skew_s", [DAY_S, -DAY_S])
def test_a_wrong_clock_dates_no_state(world, skew_s):
    world.save(world.owner(), "one")
    (wrong := FakeClock()).advance(DAY_S + skew_s)
    world.clock.advance(DAY_S)
    assert "Set the clock" in world.mirror(dataclasses.replace(world.source, clock=wrong))[0].error
    assert not kept_states.listed(world.copy)


def test_a_junk_rescue_hides_no_other(world):
    world.save(owner := world.owner(), "one")
    write(owner.data, {"file": "unsaved"})
    owner.crash()
    world.clock.advance(600)
    world.save(successor := world.owner(), "two")
    successor.stop()
    owner.own()
    world.source.put(f"{world.source.layout.rescued('a' * 16)}rescued/{'b' * 16}", b"junk")
    world.mirror()
    assert "rescued" in {commit.kind for commit in SavedCommits(world.copy).commits()}


def test_a_copy_that_failed_its_verify_fails_until_it_is_mended(world):
    world.save(owner := world.owner(), "one")
    owner.checkpoint()
    world.mirror()
    spoil(world.copy, packs := keys_in(world.copy, "/data/"))
    with pytest.raises(Damaged):
        world.check_copy()
    assert "failed its last verify" in world.mirror()[0].error

    for key in packs:
        world.copy.store.delete(key)
    world.mirror()
    world.check_copy()
    assert (results(world.mirror()), world.text()) == (["unchanged"], "one")


def test_a_repaired_source_is_followed_though_it_still_has_its_damaged_packs(world):
    def save_all():
        owner.engine.distrust_history()
        world.save(owner, "three")
        owner.checkpoint()

    world.save(owner := world.owner(), "one")
    owner.checkpoint()
    world.mirror()
    world.save(owner, "two")
    owner.checkpoint()
    spoil(world.source, set(keys_in(world.source, "/data/")) - set(world.copy.store.objects))
    assert results(world.mirror()) == ["failed"]
    repair(MaintenanceContext(owner.history, None, progress_lines), owner.lease, save_all)

    assert results(world.mirror() + world.mirror()) == ["updated", "unchanged"]
    assert world.text() == "three"


def test_the_source_can_only_grow_a_claims_entry(world):
    world.save(world.owner(), "one")
    edit_head(world.source, lambda head: replace(head, user="v"))
    for context, size in (({"name": "team/app"}, 10), ({}, 20), ({}, 0)):
        Ledger(world.source).put_volume("v", VolumeEntry(context, size))
        world.mirror()
    assert Ledger(world.copy).volume("v") == VolumeEntry({"name": "team/app"}, 20)


def test_a_rollback_to_a_pin_is_not_dropped_and_a_removed_label_is_still_found(world):
    good = world.save(owner := world.owner(), "good")
    owner.stop()
    pins.pin(world.source, "before-upgrade", None)
    world.save(world.owner(), "bad")
    world.mirror()
    edit_head(world.copy, lambda head: replace(head, rollback=good))
    assert "A pin or a rollback" in world.mirror()[0].error

    edit_head(world.copy, lambda head: replace(head, rollback=None))
    pins.unpin(world.source, "before-upgrade")
    assert (results(world.mirror()), world.text("before-upgrade")) == (["updated"], "good")


def test_a_copy_as_of_a_time_says_what_it_lacks(world):
    world.save(owner := world.owner(), "one")
    owner.checkpoint()
    then = world.mirror()[0].mirrored_at
    world.save(world.owner(world.source.named("team/younger")), "two")
    world.mirror()

    found = world.mirror(world.copy, world.store("new"), as_of=then)
    assert (results(found), found[0].mirrored_at) == (["updated", "skipped"], then)
    world.copy.store.delete(keys_in(world.copy, "/data/")[0])
    assert "is missing" in world.mirror(world.copy, world.store("next"), b"", then)[0].error


def test_a_name_that_fails_keeps_its_age(world):
    world.save(world.owner(), "one")
    (report := Report("copy", world.clock.now())).add(world.mirror())
    then = world.clock.now()
    world.owner(world.copy)
    report.add(world.mirror())
    assert (results(report.names), report.names[0].mirrored_at) == (["failed"], then)


def test_a_copy_whose_first_run_was_killed_says_to_mirror_again(world):
    world.save(world.owner(), "text")

    def kill(_, key):
        if key == world.copy.layout.head and keys_in(world.copy, "/restic/"):
            raise Killed

    with pytest.raises(Killed):
        world.mirror(target=dataclasses.replace(world.copy, store=Watched(world.copy.store, kill)))
    with pytest.raises(HeadMissing, match="let it finish or run it again"):
        world.copy.read_head()
    assert results(world.mirror()) == ["updated"]
