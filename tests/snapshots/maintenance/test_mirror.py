"""The mirror's protocol."""

import dataclasses
import hashlib
import itertools
import os
import random
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from backends.errors import BadSettings
from ridealong.logs import progress_lines
from snapshots.errors import HeadMissing, NoSuchSnapshot
from snapshots.history import kept_states
from snapshots.history.head import Round
from snapshots.history.head_edits import edit_head
from snapshots.load.commits import SavedCommits
from snapshots.maintenance import pins
from snapshots.maintenance.destroy import destroy
from snapshots.maintenance.gc import gc_now
from snapshots.maintenance.verify import verify_now
from tests.support.hosts import Host, Killed
from tests.support.mirrors import DAY_S, Watched, World, results
from tests.support.trees import texts


@pytest.fixture
def world(tmp_path):
    with ExitStack() as stack:
        yield World(tmp_path, stack)


@pytest.mark.parametrize("password", [None, b"", b"another"])
def test_it_only_reads_the_source_and_sends_only_what_is_new(world, password):
    owner, asked = world.owner(), set()
    (owner.data / "large").write_bytes(os.urandom(1 << 20))
    first = world.save(owner, "one")
    store = Watched(world.source.store, lambda method, _: asked.add(method))
    source = dataclasses.replace(world.source, store=store)
    assert world.mirror(source, password=password)[0].sent_bytes > 1 << 20

    owner.lease.update(lambda head: head)
    [idle] = world.mirror(source, password=password)
    assert (idle.result, idle.sent_bytes, idle.mirrored_at) == ("unchanged", 0, world.clock.now())
    world.save(owner, "two")
    assert 0 < world.mirror(source, password=password)[0].sent_bytes < 5000

    assert asked == {"list", "get", "get_versioned"}
    assert (world.text(first), world.text(), len(kept_states.listed(world.copy))) == (
        "one",
        "two",
        2,
    )


def test_killed_at_every_request_the_copy_is_whole_or_refuses_to_start(world):
    owner, states = world.owner(), [None]
    for text in ("one", "two"):
        world.save(owner, text)
        world.prune(owner)
        world.save(owner, f"{text} and more")
        states.append(f"{text} and more")
        for allowed in itertools.count():
            left = itertools.count(allowed, -1)

            def die(method, _, left=left):
                if method in ("put", "swap", "delete") and next(left) <= 0:
                    raise Killed

            try:
                world.mirror(
                    target=dataclasses.replace(world.copy, store=Watched(world.copy.store, die))
                )
                break
            except Killed:
                pass
            if any("/history-" in key for key in world.copy.store.objects):
                try:
                    assert world.text() == states[-2]
                except HeadMissing:
                    assert states[-2] is None
        assert allowed > 2 and world.text() == states[-1]
    world.check_copy()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("password", [None, b""])
def test_the_owner_commits_and_prunes_between_any_two_requests(world, seed, password):
    owner, chance, saved = world.owner(), random.Random(seed), {}

    def commit():
        text = chance.randbytes(20_000).hex()
        saved[world.save(owner, text)] = text

    def meddle(*_):
        if plan and (deed := plan.pop()):
            commit()
            deed(owner)

    source = dataclasses.replace(world.source, store=Watched(world.source.store, meddle))
    for _ in range(2):
        commit()
        owner.checkpoint()
        commit()
        plan = [world.prune, Host.checkpoint, Host.save, *[None] * 20]
        chance.shuffle(plan)
        assert results(world.mirror(source, password=password)) == ["updated"]
    world.check_copy()
    for state in kept_states.listed(world.copy):
        assert world.text(state.commit) == saved[state.commit]


def junk_in(*parts, same_size=True):
    def harm(world, owner):
        world.save(owner, "lost")
        owner.checkpoint()
        world.save(owner, "lost too")
        objects = world.source.store.objects
        for key in [key for key in objects if any(part in key for part in parts)]:
            objects[key] = objects[key][:4] + os.urandom(len(objects[key]) - 4 * same_size)

    return harm


def junk_key(world, owner):
    world.source.put(f"{owner.history.root}keys/{hashlib.sha256(b'junk').hexdigest()}", b"junk")


def without(part):
    def harm(world, owner):
        world.save(owner, "lost")
        for key in [key for key in world.source.store.objects if part in key]:
            world.source.store.delete(key)

    return harm


@pytest.mark.parametrize(
    "harm",
    [
        *(junk_in(part) for part in ("/", "head.json", "/data/", "/journal/", "/catalog/")),
        junk_in("config", same_size=False),
        *(without(part) for part in ("/", "head.json", "/history-", "/data/", "/index/")),
        without("/keys/"),
        junk_key,
    ],
)
def test_a_damaged_source_fails_and_the_copy_stays_for_good(world, harm):
    world.save(owner := world.owner(), "good")
    world.mirror()
    harm(world, owner)
    for _ in range(2):
        [outcome] = world.mirror()
        assert outcome.result == "failed" and outcome.exit_code in (15, 17)
        world.clock.advance(40 * DAY_S)
    assert world.text() == "good"
    verify_now(world.copy, 1, progress_lines, lambda: None)


def test_each_state_lasts_its_time_from_when_it_was_replaced_and_then_frees_its_room(world):
    (owner := world.owner()).data.joinpath("large").write_bytes(os.urandom(1 << 20))
    old = world.save(owner, "old")
    world.mirror()
    world.clock.advance(100 * DAY_S)  # an idle name's state is as old as it likes
    (owner.data / "large").unlink()
    world.save(owner, "new")
    world.clock.advance(8 * DAY_S)  # past the pin of what shrank
    world.save(owner, "newer")
    world.prune(owner)
    assert old not in {commit.id for commit in SavedCommits(world.source).commits()}
    world.mirror()

    world.clock.advance(30 * DAY_S - 10)
    assert not world.mirror()[0].deleted_bytes and world.text(old) == "old"
    world.clock.advance(2 * DAY_S)
    assert world.mirror()[0].deleted_bytes > 1 << 20

    with pytest.raises(NoSuchSnapshot):
        world.text(old)
    assert world.text() == "newer"
    world.check_copy()


def test_a_destroyed_names_copy_serves_for_its_time_and_then_goes(world):
    world.save(world.owner(), "good")
    world.mirror()
    destroy(world.source, world.source.read_head())
    assert [bool(world.mirror()[0].warning) for _ in range(2)] == [True, True]
    world.clock.advance(29 * DAY_S)
    assert (results(world.mirror()), world.text()) == (["destroyed"], "good")

    world.clock.advance(3 * DAY_S)
    assert results(world.mirror()) == ["expired"]
    assert list(world.copy.store.objects) == [world.copy.layout.head]


def test_a_head_that_was_put_back_is_followed_and_later_commits_are_still_found_by_time(world):
    world.save(owner := world.owner(), "early")
    early = world.source.store.objects[key := world.source.layout.head]
    world.save(owner, "late")
    then = world.clock.now()
    world.mirror()
    world.source.store.objects[key] = early

    assert "gone back in time" in world.mirror()[0].warning
    assert (world.text(), world.text(then)) == ("early", "late")


def test_a_copy_that_a_pod_took_over_or_that_holds_a_pin_is_left_alone(world):
    world.save(owner := world.owner(), "one")
    world.mirror()
    world.save(owner, "two")
    with pytest.raises(BadSettings, match="mirror's copy"):
        gc_now(world.copy, lambda keep: keep, 1, progress_lines, lambda: None)
    pins.pin(world.copy, "mine", None)
    assert "A pin or a rollback" in world.mirror()[0].error
    pins.unpin(world.copy, "mine")

    world.clock.advance(600)
    world.save(successor := world.owner(world.copy), "three")
    assert successor.report.lost_window_s > 600

    assert world.mirror()[0].exit_code == 39
    assert world.text() == "three"


def test_a_pods_gc_spares_the_copys_states_for_their_time(world):
    (owner := world.owner()).data.joinpath("large").write_bytes(os.urandom(1 << 20))
    good = world.save(owner, "good")
    world.mirror()
    (owner.data / "large").unlink()
    world.save(owner, "bad")
    world.clock.advance(8 * DAY_S)  # past the pin of what shrank
    world.save(owner, "worse")
    world.prune(owner)
    world.mirror()

    world.prune(successor := world.owner(world.copy))
    assert world.text(good) == "good"
    world.check_copy()

    world.clock.advance(31 * DAY_S)
    world.save(successor, "later")
    world.prune(successor)
    assert sum(map(len, world.copy.store.objects.values())) < 1 << 20


def test_a_pods_gc_spares_the_copys_earlier_histories(world):
    good = world.save(world.owner(), "good")
    world.mirror()
    destroy(world.source, world.source.read_head())
    world.owner()
    assert "new history" in world.mirror()[0].warning

    world.prune(world.owner(world.copy))

    assert world.text(good) == "good"


def test_another_sources_name_does_not_replace_a_copy(world):
    world.save(world.owner(), "ours")
    world.mirror()
    world.save(world.owner(other := world.store("other")), "theirs")
    assert "is a copy from memory://store" in world.mirror(other)[0].error
    with pytest.raises(BadSettings, match="the source itself"):
        world.mirror(target=world.source)


def test_a_groups_names_are_copied_from_one_round_though_rounds_go_on(world):
    names = ("team/a", "team/b")
    owners = {name: world.owner(world.source.named(name)) for name in names}
    members = {name: owner.lease.head.term for name, owner in owners.items()}
    turns = ((number, name) for number in itertools.count(1) for name in names)

    def half_a_round(*_):
        number, name = next(turns)
        before = owners[name].lease.head.commit.id
        world.save(owners[name], str(number))
        record = Round("1" * 16, members, number, number - 1, before)
        edit_head(owners[name].remote, lambda head: replace(head, round=record))

    def meddle(method, _):
        for _ in range(chance.choice((0, 0, 1, 2, 3)) * (method == "get_versioned")):
            half_a_round()

    chance = random.Random(0)
    for _ in range(3):
        half_a_round()
    source = dataclasses.replace(world.source, store=Watched(world.source.store, meddle))
    for _ in range(3):
        assert results(world.mirror(source)) == ["updated", "updated"]
        assert len({world.text(remote=world.copy.named(name)) for name in names}) == 1
    started = [texts(world.owner(world.copy.named(name)).data) for name in names]
    assert started[0] == started[1]
