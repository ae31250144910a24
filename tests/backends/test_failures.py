"""How the adapters name what goes wrong. Nothing here may look like a missing key."""

import io
import json
import time

import pytest

from backends.errors import (
    AccessDenied,
    BadSettings,
    Conflict,
    MissingBucket,
    NotFound,
    StoreUnavailable,
    UnfitStore,
)
from backends.gcs import GcsStore
from backends.store import Entry
from backends.url import StoreUrl
from tests.backends.calls import CALLS, assert_every_call_fails
from tests.support.memory import FakeClock
from tests.support.proxy import FaultProxy, Reply, s3_error
from tests.support.servers import reserved_port

HTML = {"content-type": "text/html"}
only_s3 = pytest.mark.parametrize("remote", ["minio"])
only_gcs = pytest.mark.parametrize("remote", ["gcs"])


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (401, AccessDenied),
        (403, AccessDenied),
        (409, StoreUnavailable),
        (429, StoreUnavailable),
        (500, StoreUnavailable),
        (501, UnfitStore),
        (503, StoreUnavailable),
    ],
)
def test_an_error_is_named_after_one_request(proxy, proxied, status, kind):
    proxy.fault(status, times=None)
    assert_every_call_fails(proxied, kind)
    assert len(proxy.requests) == len(CALLS)


def test_a_web_servers_404_is_unfit(proxy, proxied):
    proxy.fault(Reply(404, HTML, b"<html><body>Not Found</body></html>"), times=None)
    assert_every_call_fails(proxied, UnfitStore)


def test_a_bare_404_is_not_a_missing_key(remote, proxy, proxied):
    proxy.fault(Reply(404), times=None)
    assert_every_call_fails(proxied, MissingBucket if remote == "gcs" else UnfitStore)


def test_a_web_page_is_neither_an_object_nor_an_empty_listing(proxy, proxied):
    proxy.fault(Reply(200, HTML, b"<html><body>Log in</body></html>"), times=None)
    assert_every_call_fails(proxied, UnfitStore, but=["delete"])


def test_a_garbled_answer_is_neither_an_object_nor_an_empty_listing(proxy, proxied):
    proxy.fault(Reply(200, HTML, b"<!doctype html><p>Hi"), times=None)
    for name in CALLS.keys() - {"delete"}:
        # botocore takes broken XML for a reply that was cut short.
        with pytest.raises((UnfitStore, StoreUnavailable)):
            CALLS[name](proxied)


def test_a_gateways_error_page_is_an_outage(proxy, proxied):
    proxy.fault(Reply(502, HTML, b"<html><body>Bad Gateway</body></html>"), times=None)
    assert_every_call_fails(proxied, StoreUnavailable)


def test_a_dead_server_is_unavailable(connect, remote):
    with reserved_port() as port:
        store = connect(remote, endpoint=f"http://127.0.0.1:{port}")
        for message in assert_every_call_fails(store, StoreUnavailable):
            assert f"127.0.0.1:{port} is unavailable: Connection refused" in message


def test_a_store_works_again_after_an_outage(proxy, proxied):
    proxied.put("key", io.BytesIO(b"kept"))
    proxy.down()
    assert_every_call_fails(proxied, StoreUnavailable)
    proxy.up()
    assert proxied.get("key").read() == b"kept"


def test_a_stalled_swap_times_out_and_may_land_later(connect, remote, proxy, upload_method):
    store = connect(remote, endpoint=proxy.endpoint, timeout_s=1)
    stall = proxy.fault("stall", upload_method)
    with pytest.raises(StoreUnavailable, match="timed out"):
        store.swap("head", b"late", None)
    assert list(store.list("")) == []
    stall.clear()
    deadline = time.monotonic() + 20
    while not list(store.list("")):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert store.get("head").read() == b"late"


def test_a_lost_reply_is_undecided_and_not_a_conflict(proxy, proxied, upload_method):
    proxy.fault("lose_reply", upload_method)
    with pytest.raises(StoreUnavailable):
        proxied.swap("head", b"landed", None)
    assert len(proxy.requests) == 1
    assert proxied.get_versioned("head").data == b"landed"


def test_a_short_read_is_an_error(proxy, proxied):
    proxied.put("key", io.BytesIO(bytes(1_000_000)))
    proxy.fault("cut_body", "GET", times=None)
    for name in ("get", "get range", "get_versioned", "list"):
        with pytest.raises(StoreUnavailable):
            CALLS[name](proxied)


def test_an_interrupted_upload_changes_nothing(proxy, proxied, upload_method):
    proxied.put("old", io.BytesIO(b"before"))
    proxy.fault("cut_upload", upload_method, times=2)
    for key in ("old", "new"):
        with pytest.raises(StoreUnavailable):
            proxied.put(key, io.BytesIO(bytes(1_000_000)))
    assert list(proxied.list("")) == [Entry("old", 6)]


def test_an_ignored_range_is_not_passed_off_as_the_range(proxy, proxied):
    proxy.fault(Reply(200, {"etag": '"1"'}, b"the whole object"))
    with pytest.raises(UnfitStore, match="range"):
        proxied.get("key", 4, 5)


@only_s3
@pytest.mark.parametrize(
    ("code", "kind"), [("ExpiredToken", AccessDenied), ("RequestTimeout", StoreUnavailable)]
)
def test_s3_codes_that_come_as_400(proxy, proxied, code, kind):
    proxy.fault(s3_error(400, code), times=None)
    assert_every_call_fails(proxied, kind)


@only_s3
def test_s3_key_deleted_just_before_a_swap_is_a_conflict(proxy, proxied):
    version = proxied.swap("head", b"one", None)
    proxy.fault(404, "PUT")
    with pytest.raises(Conflict):
        proxied.swap("head", b"two", version)


@only_s3
def test_s3_age_is_by_the_stores_clock_less_its_rounding(proxy, proxied):
    headers = {
        "etag": '"1"',
        "last-modified": "Mon, 01 Jan 2001 00:00:00 GMT",
        "date": "Mon, 01 Jan 2001 00:01:00 GMT",
    }
    proxy.fault(Reply(200, headers, b"head"))
    assert proxied.get_versioned("head").age_s == 59
    proxy.fault(Reply(200, headers | {"date": "unknown"}, b"head"))
    assert proxied.get_versioned("head").age_s is None


def test_s3_wrong_secret_is_denied_and_not_shown(connect, monkeypatch):
    store = connect("minio")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    assert "hunter2" not in "".join(assert_every_call_fails(store, AccessDenied))


def test_s3_without_credentials_is_denied_until_there_are_some(connect, monkeypatch):
    store = connect("minio")
    with monkeypatch.context() as without:
        without.delenv("AWS_ACCESS_KEY_ID")
        without.delenv("AWS_SECRET_ACCESS_KEY")
        assert_every_call_fails(store, AccessDenied)
    with pytest.raises(NotFound):
        store.get("key")


def test_s3_endpoint_without_a_scheme_is_a_bad_setting(connect, minio):
    store = connect("minio", endpoint=minio.endpoint.removeprefix("http://"))
    with pytest.raises(BadSettings, match="AWS_ENDPOINT_URL"):
        store.get("key")


def test_s3_endpoint_that_repeats_the_bucket_is_not_an_empty_store(connect, minio):
    bucket = minio.new_bucket()
    connect("minio", bucket).swap("head", b"history", None)
    store = connect("minio", bucket, endpoint=f"{minio.endpoint}/{bucket}")
    with pytest.raises(UnfitStore, match="AWS_ENDPOINT_URL"):
        store.get_versioned("head")
    with pytest.raises(UnfitStore):
        list(store.list(""))


def test_gcs_without_credentials_is_denied(monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))
    assert_every_call_fails(GcsStore(StoreUrl("gs", "bucket", ""), 1), AccessDenied)


@only_gcs
def test_gcs_404_for_a_key_that_exists_is_not_believed(proxy, proxied):
    proxied.swap("head", b"history", None)
    proxy.fault(404, path="/o/some/prefix/head")
    with pytest.raises(StoreUnavailable):
        proxied.get_versioned("head")


@only_gcs
def test_gcs_never_pairs_new_bytes_with_an_old_generation(proxy, proxied):
    old = proxied.swap("head", b"one", None)
    new = proxied.swap("head", b"two", old)
    stale = {"kind": "storage#object", "generation": old, "updated": "2001-01-01T00:00:00Z"}
    proxy.fault(Reply(200, {}, json.dumps(stale).encode()))
    current = proxied.get_versioned("head")
    assert (current.data, current.version) == (b"two", new)


@only_gcs
def test_gcs_age_is_by_the_stores_clock(proxy, proxied):
    generation = proxied.swap("head", b"one", None)
    old = {"kind": "storage#object", "generation": generation, "updated": "2001-01-01T00:00:00.5Z"}
    proxy.fault(Reply(200, {"date": "Mon, 01 Jan 2001 00:01:00 GMT"}, json.dumps(old).encode()))
    assert proxied.get_versioned("head").age_s == 59.5


def test_gcs_spaces_swaps_of_one_key(gcs, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.endpoint)
    clock = FakeClock()
    store = GcsStore(StoreUrl("gs", gcs.new_bucket(), ""), 30, clock)
    started = clock.monotonic()
    version = store.swap("head", b"one", None)
    store.swap("other", b"one", None)
    assert clock.monotonic() == started
    clock.advance(0.25)
    store.swap("head", b"two", version)
    assert clock.monotonic() == started + 1


@pytest.mark.parametrize(
    ("token_status", "kind"), [(200, NotFound), (400, AccessDenied), (503, StoreUnavailable)]
)
def test_gcs_with_credentials(gcs, monkeypatch, tmp_path, token_status, kind):
    """The path that production takes, with the token service and the API both on loopback."""
    answers = {
        200: {"access_token": "dummy", "expires_in": 3600},
        400: {"error": "invalid_grant"},
        503: {"error": "temporarily_unavailable"},
    }
    with FaultProxy(gcs.endpoint) as proxy:
        answer = Reply(token_status, {}, json.dumps(answers[token_status]).encode())
        token = proxy.fault(answer, path="/token", times=None)
        credentials = {
            "type": "external_account_authorized_user",
            "token_url": f"{proxy.endpoint}/token",
            **dict.fromkeys(["client_id", "client_secret", "refresh_token"], "dummy"),
        }
        (tmp_path / "credentials.json").write_text(json.dumps(credentials))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
        monkeypatch.setenv("API_ENDPOINT_OVERRIDE", proxy.endpoint)
        with pytest.raises(kind):
            GcsStore(StoreUrl("gs", gcs.new_bucket(), ""), 30).get("key")
        assert token.hits
