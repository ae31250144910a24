"""What every Store promises, the in-memory fake included."""

import io
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from backends.errors import Conflict, MissingBucket, NotFound, StoreUnavailable
from backends.store import Entry, copy_within
from tests.backends.calls import assert_every_call_fails

SERVERS = ["minio", "tls_minio", "moto", "gcs", "azurite"]
ALL = ["memory", "file", *SERVERS]
ATOMIC = [kind for kind in ALL if kind != "moto"]


@pytest.fixture(params=ALL)
def store(request, connect):
    return connect(request.param)


def put(store, key, data=b"x"):
    store.put(key, io.BytesIO(data))


def keys(store, prefix=""):
    return sorted(entry.key for entry in store.list(prefix))


def test_a_large_object_comes_back_in_bounded_pieces(store):
    data = random.Random(0).randbytes(3_000_000) + b"\r\n"
    put(store, "a/b", data)
    download = store.get("a/b")
    pieces = list(download.chunks)
    assert download.size == len(data)
    assert b"".join(pieces) == data
    assert max(map(len, pieces)) <= 1024 * 1024


def test_a_copy_outlives_its_source(store):
    put(store, "a+b/c:d", b"content")
    copy_within(store, "a+b/c:d", "e@f/g")
    store.delete("a+b/c:d")
    assert store.get("e@f/g").read() == b"content"
    with pytest.raises(NotFound):
        copy_within(store, "a+b/c:d", "h")


def test_put_replaces_with_the_whole_file_wherever_its_position_is(store):
    put(store, "key", b"a longer old value")
    body = io.BytesIO(b"new")
    body.seek(2)
    store.put("key", body)
    assert store.get("key").read() == b"new"


def test_ranges_are_cut_at_the_end(store):
    data = b"0123456789"
    put(store, "key", data)
    for offset in (0, 3, 9, 10, 11):
        for length in (None, 0, 1, 4, 100):
            download = store.get("key", offset, length)
            expected = data[offset:][:length]
            assert (download.size, download.read()) == (len(expected), expected), (offset, length)


def test_an_empty_object_is_not_a_missing_one(store):
    put(store, "key", b"")
    assert store.get("key").read() == store.get("key", 0, 5).read() == b""
    assert list(store.list("")) == [Entry("key", 0)]
    store.swap("key", b"full", store.get_versioned("key").version)
    assert store.get("key").read() == b"full"


def test_a_missing_key_is_not_found(store):
    put(store, "folder/key-and-more")
    for key in ("other", "other/key", "folder", "folder/key", "folder/key-and-more/below"):
        for arguments in ((), (2, 3), (0, 0)):
            with pytest.raises(NotFound):
                store.get(key, *arguments)
        with pytest.raises(NotFound):
            store.get_versioned(key)


@pytest.mark.parametrize("kind", ["file", *SERVERS])
def test_a_missing_bucket_is_never_a_missing_key(connect, kind):
    assert_every_call_fails(connect(kind, bucket="no-such-bucket"), MissingBucket)


def test_a_download_can_be_abandoned(store):
    put(store, "key", bytes(1_000_000))
    store.get("key").chunks.close()
    download = store.get("key")
    next(download.chunks)
    download.chunks.close()
    assert store.get("key", 999_999).read() == b"\0"


def test_delete_removes_one_key_and_can_be_repeated(store):
    put(store, "a/one")
    put(store, "a/two")
    for key in ("a/one", "a/one", "a", "never/there"):
        store.delete(key)
    assert keys(store) == ["a/two"]


def test_swap_needs_the_current_version(store):
    first = store.swap("a/head", b"one", None)
    assert store.get_versioned("a/head").version == first
    second = store.swap("a/head", b"two", first)
    for stale in (None, first):
        with pytest.raises(Conflict):
            store.swap("a/head", b"three", stale)
    current = store.get_versioned("a/head")
    assert (current.data, current.version) == (b"two", second)
    assert keys(store) == ["a/head"]


def test_swap_does_not_bring_back_a_deleted_key(store):
    version = store.swap("head", b"one", None)
    store.delete("head")
    with pytest.raises(Conflict):
        store.swap("head", b"two", version)
    assert keys(store) == []


@pytest.mark.parametrize("kind", ATOMIC)
def test_one_of_sixteen_racing_swaps_wins(connect, kind):
    store, barrier = connect(kind), threading.Barrier(16)

    def race(key, data, version):
        barrier.wait(timeout=60)
        try:
            return data, store.swap(key, data, version)
        except Conflict:
            return None

    with ThreadPoolExecutor(16) as pool:
        for key in ("a/head", "b/head", "c/head"):
            version = None
            for turn in range(3):
                racers = [pool.submit(race, key, b"%d %d" % (turn, n), version) for n in range(16)]
                winners = [racer.result() for racer in racers if racer.result()]
                current = store.get_versioned(key)
                assert winners == [(current.data, current.version)]
                version = current.version


def test_a_prefix_may_end_mid_name(store):
    everything = ["app-1/head", "app/data/x", "app/head", "app/history-1/y", "apple", "b/app"]
    for key in everything:
        put(store, key)
    for prefix in ("", "a", "app", "app/", "app/h", "app/head", "app/head/", "none/", "z"):
        assert keys(store, prefix) == [key for key in everything if key.startswith(prefix)]


def test_a_listing_goes_past_a_thousand_keys(store):
    expected = [Entry(f"many/{n:04}", n % 7) for n in range(1005)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda entry: put(store, entry.key, bytes(entry.size)), expected))
    assert sorted(store.list("many/"), key=lambda entry: entry.key) == expected


def test_odd_characters_in_keys_are_kept(store):
    odd = ["a b", "a+b", "a%20b", "a%2Fb", "a?b=c&d", "a#b", "ü/日本", "<'\">", "[a]*", ".hidden"]
    for key in odd:
        store.swap(key, key.encode(), None)
    assert keys(store) == sorted(odd)
    for key in odd:
        assert keys(store, key) == [key]
        assert store.get_versioned(key).data == key.encode()
        store.delete(key)
    assert keys(store) == []


@pytest.mark.parametrize("kind", SERVERS)
def test_a_store_keeps_to_its_prefix(request, connect, kind):
    bucket = request.getfixturevalue(kind).new_bucket()
    put(connect(kind, bucket, "app"), "one")
    put(connect(kind, bucket, "apple"), "two")
    assert keys(connect(kind, bucket, "app")) == ["one"]
    assert keys(connect(kind, bucket, "")) == ["app/one", "apple/two"]


@pytest.mark.parametrize("kind", ["file", *SERVERS])
def test_age_grows_and_is_never_overstated(connect, kind):
    store = connect(kind)
    started = time.monotonic()
    store.swap("head", b"one", None)
    while True:
        age_s = store.get_versioned("head").age_s
        assert 0 <= age_s <= time.monotonic() - started < 20
        if age_s > 0:
            break
        time.sleep(0.1)


class FailingBody(io.BytesIO):
    def read(self, size=-1):
        if size < 0 or self.tell() > 0:
            raise OSError("the source broke off")
        return super().read(size)


def test_an_upload_whose_source_fails_changes_nothing(store):
    put(store, "old", b"before")
    for key in ("old", "new"):
        with pytest.raises((OSError, StoreUnavailable), match="the source broke off"):
            store.put(key, FailingBody(bytes(1_000_000)))
    assert list(store.list("")) == [Entry("old", 6)]
