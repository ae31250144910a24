"""The upload limit: its arithmetic on a clock of our own, and each store's wire."""

import heapq
import io
import os
import random
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from backends.clock import Clock
from backends.errors import StoreUnavailable
from backends.lifecycle import HasLifecycle
from backends.rate_limit import RateLimit, next_turn
from backends.retry import PatientStore
from backends.store import copy_within
from backends.throttle import Throttle, throttled
from tests.support.memory import FakeClock
from tests.support.waiting import until

RATE = 1_000_000
STORES = pytest.mark.parametrize("kind", ["file", "minio", "tls_minio", "gcs", "azurite"])


def sent(throttle, clock, size):
    """When each piece went, and its size."""
    data, log = random.Random(1).randbytes(size), []
    pieces = [data[at : at + 300_000] for at in range(0, size, 300_000)]
    for piece in throttle.paced(pieces):
        log.append((clock.monotonic(), piece))
    assert b"".join(piece for _, piece in log) == data
    return [(at, len(piece)) for at, piece in log]


@pytest.mark.parametrize("rates", [[RATE], [RATE, 3 * RATE], [3 * RATE, RATE], [RATE, RATE]])
def test_a_pack_goes_out_evenly_at_the_lowest_limit_even_after_a_rest(rates):
    throttle = Throttle(clock := FakeClock(), [RateLimit(rate) for rate in rates])
    for _ in range(2):
        clock.advance(3600)
        log = sent(throttle, clock, 16 * RATE)
        assert log[-1][0] - log[0][0] == pytest.approx(16, rel=0.015)
        for start, _ in log:
            assert sum(size for at, size in log if start <= at < start + 0.5) <= 0.65 * RATE
    assert throttle.waited_s == pytest.approx(32, rel=0.015)


@pytest.mark.parametrize("uploads", [1, 4, 32, 500])
def test_many_uploads_share_the_rate_and_none_stays_silent_for_long(uploads):
    limit, total, longest_s = RateLimit(10_000), 0, 0
    asking = [(1000.0, upload) for upload in range(uploads)]
    while (now := asking[0][0]) < 1060:
        turn = limit.reserve(1 << 18, now)
        total, longest_s = total + turn.size, max(longest_s, turn.start - now)
        heapq.heapreplace(asking, (max(now, turn.start), asking[0][1]))
    assert 600_000 <= total <= 620_000
    assert longest_s < 2


def test_processes_share_a_limit_through_a_file(tmp_path):
    one, other = (RateLimit(RATE, tmp_path / "turns") for _ in range(2))
    assert one.reserve(RATE, 1000).end == other.reserve(RATE, 1000).start
    alone = RateLimit(RATE, tmp_path / "missing/turns")
    assert alone.reserve(RATE, 1000).end == alone.reserve(RATE, 1000).start


@pytest.mark.parametrize("junk", [1e12, float("nan"), float("inf")])
def test_a_time_from_another_boot_holds_nothing_up(junk):
    assert next_turn(RATE, junk, 1000, 1).start <= 1000


def test_a_lift_frees_an_upload_under_way_until_the_last_one_ends():
    throttle = Throttle(clock := FakeClock(), [RateLimit(RATE)])
    pieces = iter(throttle.paced([bytes(RATE)] * 3))
    assert len(next(pieces)) == RATE // 20
    first, second = throttle.lift_until(Future()), throttle.lift_until(Future())
    assert len(next(pieces)) == RATE - RATE // 20
    first.set_result(None)
    assert (len(next(pieces)), clock.monotonic()) == (RATE, 1000)
    second.set_exception(StoreUnavailable("down"))
    assert len(list(pieces)) == 20


def test_waiting_for_the_limit_uses_up_no_patience():
    class BreaksOnce:
        attempts = 0

        def put(self, key, body):
            list(body.outgoing())
            self.attempts += 1
            if self.attempts == 1:
                raise StoreUnavailable("reset")

    store = throttled(inner := BreaksOnce(), Throttle(clock := FakeClock(), [RateLimit(10_000)]))
    PatientStore(store, 20, clock).put("key", io.BytesIO(bytes(RATE)))
    assert inner.attempts == 2


@STORES
def test_each_byte_waits_once_though_it_is_also_hashed_and_signed(connect, kind):
    throttle = Throttle(clock := FakeClock(), [RateLimit(RATE)])
    store, data = throttled(connect(kind), throttle), os.urandom(3 * RATE)
    store.put("empty", io.BytesIO())
    store.put("key", io.BytesIO(data))
    assert (store.get("key").read(), store.get("empty").read()) == (data, b"")
    store.swap("head", data, None)
    assert clock.monotonic() - 1000 == pytest.approx(3, abs=0.15)
    copy_within(store, "key", "copy")
    assert clock.monotonic() - 1000 == pytest.approx(6 if kind == "file" else 3, abs=0.15)
    assert isinstance(store, HasLifecycle) == (kind != "file")


@STORES
def test_a_swap_passes_more_waiting_uploads_than_there_are_connections(connect, kind):
    class Stopped(FakeClock):
        def sleep(self, seconds):
            waiting.add(threading.get_ident())
            go_on.wait()

    waiting, go_on = set(), threading.Event()
    store = throttled(connect(kind), throttle := Throttle(Stopped(), [RateLimit(10_000)]))
    with ThreadPoolExecutor(40) as pool:
        try:
            puts = [pool.submit(store.put, f"{n}", io.BytesIO(bytes(5000))) for n in range(40)]
            until(lambda: len(waiting) == 40, "the uploads to wait")
            store.swap("head", b"two", store.swap("head", b"one", None))
            assert store.get_versioned("head").data == b"two"
            assert not any(put.done() for put in puts)
        finally:
            throttle.lift()
            go_on.set()
    assert [put.result() for put in puts] == [None] * 40


@pytest.mark.parametrize("kind", ["minio", "gcs", "azurite"])
def test_an_upload_may_take_longer_than_the_timeout(connect, kind):
    class Late(Clock):
        def sleep(self, seconds):
            if not slept:
                slept.append(super().sleep(3.1))

        def monotonic(self):
            return super().monotonic() if slept else 0

    slept = []
    store = throttled(connect(kind, timeout_s=3), Throttle(Late(), [RateLimit(RATE)]))
    store.put("key", io.BytesIO(bytes(200_000)))
    assert slept and store.get("key").size == 200_000
