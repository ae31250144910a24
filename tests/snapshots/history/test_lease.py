"""The head's protocol, on an in-memory store whose swaps can go astray."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from backends.errors import Conflict, StoreUnavailable
from backends.pacing import Pacer
from snapshots.errors import Damaged, Fenced, HeadMissing
from snapshots.history import head as head_format
from snapshots.history.lease import Lease, wait_left_s
from tests.support.remotes import claim, memory_remote
from tests.support.waiting import until
from volumes.errors import NewerFormat


@pytest.fixture
def remote():
    return memory_remote()


@pytest.fixture
def lease(remote):
    return Lease.take(remote, None, claim("first"))


def set_window(seconds):
    return lambda head: replace(head, window_s=seconds)


def test_who_must_wait_and_for_how_long(remote, lease):
    remote.clock.advance(45)
    seen = remote.read_head()
    assert wait_left_s(seen, claim("second"), 0) == 15
    assert wait_left_s(seen, claim("first", holder="1"), 0) == 15
    assert wait_left_s(seen, claim("first"), 0) == 0
    assert wait_left_s(seen, claim("second"), watched_s=60) == 0
    lease.release(0)
    assert wait_left_s(remote.read_head(), claim("second"), 0) == 0


def test_a_takeover_fences_for_good_and_a_stale_takeover_fails(remote, lease):
    seen = remote.read_head()
    successor = Lease.take(remote, seen, claim("second"))
    assert Lease.take(remote, seen, claim("third")) is None
    assert successor.head.history != seen.head.history  # the first never committed
    for _ in range(2):
        with pytest.raises(Fenced, match="second"):
            lease.update(set_window(1))
    assert remote.read_head().head == successor.head


@pytest.mark.parametrize("reply", [StoreUnavailable("lost"), Conflict("repeated by a proxy")])
def test_a_swap_that_landed_counts_whatever_the_reply(remote, lease, monkeypatch, reply):
    swap = remote.store.swap

    def land_and_fail(*arguments, hurried):
        swap(*arguments)
        raise reply

    monkeypatch.setattr(remote.store, "swap", land_and_fail)
    lease.update(set_window(7))
    assert remote.read_head().head.window_s == lease.head.window_s == 7


def test_a_swap_that_lands_after_we_gave_up_is_built_upon(remote, lease, monkeypatch):
    delayed = []

    def delay(*arguments, hurried):
        delayed.append(arguments)
        raise StoreUnavailable("timed out")

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(remote.store, "swap", delay)
        lease.update(set_window(7))
    remote.store.swap(*delayed[0])

    lease.update(lambda head: replace(head, window_s=head.window_s + 1))

    assert remote.read_head().head.window_s == 8
    with pytest.raises(Conflict):
        remote.store.swap(*delayed[-1])


def test_a_later_versions_head_fences(remote, lease):
    remote.store.objects[remote.layout.head] = b'{"format": 3}'
    with pytest.raises(Fenced, match="later version"):
        lease.update(set_window(1))


def test_only_this_names_own_objects_make_a_missing_head_damage(remote):
    for key in ("history-0/head.json", "probe-0123456789abcdef", "b/history-0123456789abcdef/x"):
        remote.store.objects[f"team/app/{key}"] = b""
    assert remote.read_head() is None
    remote.store.objects["team/app/history-0123456789abcdef/restic/config"] = b""
    with pytest.raises(HeadMissing):
        remote.read_head()


def test_a_head_that_lacks_any_field_is_damaged_not_empty(lease):
    fields = json.loads(head_format.encode(lease.head))
    optional = {"rollback", "totals", "upkeep", "alive_at", "revert", "gc_cycle", "user"}
    optional |= {"owner_reads", "pins", "deleted", "round", "mirror"}
    required = fields.keys() - optional
    spoiled = [{k: v for k, v in fields.items() if k != missing} for missing in required]
    spoiled += [fields | {"history": "../other"}, fields | {"catalog": ["0" * 64]}, [], None]
    for data in (*(json.dumps(head).encode() for head in spoiled), b"", b"\xff", b"[" * 100_000):
        with pytest.raises(Damaged):
            head_format.decode(data, "head")
    with pytest.raises(NewerFormat):
        head_format.decode(json.dumps(fields | {"format": 3}).encode(), "head")


def paced_lease():
    remote = memory_remote()
    remote.store.pacer = Pacer(remote.clock, known=True)
    lease = Lease.take(remote, None, claim("owner"))
    lease.committer = threading.current_thread()
    return lease


def test_on_a_paced_store_waiting_updates_travel_with_the_committers_swap():
    lease, heads = paced_lease(), []

    def refuse(head):
        raise Fenced("this change alone fails")

    with ThreadPoolExecutor() as pool:
        rider = pool.submit(lease.update, lambda head: replace(head, window_s=7))
        refused = pool.submit(lease.update, refuse)
        until(lambda: len(lease._waiting) == 2)
        lease.update(lambda head: replace(head, clean=False))
        heads.append(lease.head)
        rider.result()
        lease.commit_is_blocked = lambda: True
        with pytest.raises(Fenced, match="alone"):
            refused.result()

    assert heads == [lease.head]
    assert (lease.head.window_s, lease.head.clean) == (7, False)
