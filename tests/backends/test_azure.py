"""What only Azure does. The contract and the usual failures run on Azurite with the rest."""

import io
import time
from email.utils import formatdate

import pytest

from backends.azure import AzureStore
from backends.errors import AccessDenied, BadSettings, Conflict, NotFound, StoreUnavailable
from backends.store import Entry, StoreUrl
from tests.backends import test_store as contract
from tests.backends.calls import CALLS, assert_every_call_fails
from tests.support.azure_stand_ins import FolderProxy
from tests.support.memory import FakeClock
from tests.support.proxy import Proxy, Reply, azure_error

BLOB = {"etag": '"1"', "x-ms-blob-type": "BlockBlob"}


@pytest.fixture
def remote():
    return "azurite"


def page(names, marker=""):
    sized = "<Properties><Content-Length>1</Content-Length></Properties>"
    blobs = "".join(f"<Blob>{name}{sized}</Blob>" for name in names)
    rest = f"<Blobs>{blobs}</Blobs><NextMarker>{marker}</NextMarker>"
    return Reply(200, {}, f"\ufeff<EnumerationResults>{rest}</EnumerationResults>".encode())


def test_each_call_is_one_request_even_for_a_large_or_empty_blob(proxy, proxied):
    for data in (b"", bytes(70 << 20)):  # above 64 MiB, the SDK would send blocks
        proxied.put("key", io.BytesIO(data))
        assert proxied.get("key").read() == data
    proxy.fault("cut_body")
    with pytest.raises(StoreUnavailable):
        proxied.get("key", 0, 100).read()
    assert [method for method, _ in proxy.requests] == ["PUT", "GET", "PUT", "GET", "GET"]


def test_a_listing_goes_on_past_an_empty_page(proxy, proxied):
    proxy.fault(page(["<Name>some/prefix/a</Name>"], "2!a+/="))
    proxy.fault(page([], "last"))
    proxy.fault(page(['<Name Encoded="true">some/prefix/%EF%BF%BE</Name>']))
    assert list(proxied.list("")) == [Entry("a", 1), Entry("\ufffe", 1)]
    assert [path.partition("&marker=")[2] for _, path in proxy.requests] == ["", "2!a+/=", "last"]


@pytest.mark.parametrize(
    "check",
    [
        contract.test_a_missing_key_is_not_found,
        contract.test_delete_removes_one_key_and_can_be_repeated,
        contract.test_a_prefix_may_end_mid_name,
    ],
)
def test_the_folders_of_a_hierarchical_namespace_are_not_objects(azurite, connect, check):
    with FolderProxy(azurite.endpoint) as proxy:
        check(connect("azurite", endpoint=proxy.endpoint))


def test_an_upload_that_is_altered_on_the_way_is_not_kept(azurite, connect):
    class Altering(Proxy):
        def answer(self, request):
            request.body = request.body.upper()
            return self.forward(request)

    with Altering(azurite.endpoint) as proxy:
        store = connect("azurite", endpoint=proxy.endpoint)
        with pytest.raises(StoreUnavailable, match="MD5"):
            store.put("key", io.BytesIO(b"data"))
        assert list(store.list("")) == []


@pytest.mark.parametrize("refusal", [(404, "BlobNotFound"), (412, "ConditionNotMet")])
def test_either_answer_to_replacing_a_deleted_blob_is_a_conflict(proxy, proxied, refusal):
    proxy.fault(azure_error(*refusal))
    with pytest.raises(Conflict):
        CALLS["replace"](proxied)


def test_a_leased_snapshotted_or_archived_blob_is_neither_a_conflict_nor_missing(azurite, connect):
    store = connect("azurite", container := azurite.new_bucket(), prefix="")
    version = store.swap("head", b"one", None)
    blob = azurite.client.get_blob_client(container, "head")
    lease = blob.acquire_lease()
    with pytest.raises(AccessDenied, match="break the lease"):
        store.swap("head", b"two", version)
    lease.release()
    blob.create_snapshot()
    with pytest.raises(AccessDenied, match="delete the snapshots"):
        store.delete("head")
    blob.set_standard_blob_tier("Archive")
    with pytest.raises(AccessDenied, match=f"az://{container}/head; rehydrate"):
        store.get("head")


@pytest.mark.parametrize(
    ("refusal", "remedy"),
    [
        (azure_error(409, "BlobImmutableDueToPolicy"), "no immutability policy"),
        (azure_error(403, "KeyBasedAuthenticationNotPermitted"), "use an identity"),
        (azure_error(403, "AuthorizationFailure"), "firewall"),
        (azure_error(403, "AuthenticationFailed"), "; check AZURE_STORAGE_CONNECTION_STRING"),
    ],
)
def test_a_refusal_has_its_own_remedy(proxy, proxied, refusal, remedy):
    proxy.fault(refusal, times=None)
    assert all(remedy in message for message in assert_every_call_fails(proxied, AccessDenied))


@pytest.mark.parametrize("skew_s", [-1000, 1000])
def test_a_wrong_clock_is_not_taken_for_a_wrong_key(proxy, proxied, skew_s):
    refusal = azure_error(403, "AuthenticationFailed")
    refusal.headers["date"] = formatdate(time.time() + skew_s, usegmt=True)
    proxy.fault(refusal)
    with pytest.raises(AccessDenied, match="clock"):
        proxied.get("key")


def test_age_is_by_the_stores_clock_less_its_rounding(proxy, proxied):
    times = {"last-modified": formatdate(0, usegmt=True), "date": formatdate(60, usegmt=True)}
    proxy.fault(Reply(200, BLOB | times, b"head"))
    assert proxied.get_versioned("head").age_s == 59


def test_a_copy_counts_only_once_it_has_finished(proxy, proxied):
    store = AzureStore(StoreUrl("az", "any", ""), 1, clock=FakeClock())
    for status in ("pending", "pending", "success", "pending", "failed"):
        proxy.fault(Reply(200, {"x-ms-copy-status": status}))
    store.copy("a", "b")
    assert [method for method, _ in proxy.requests] == ["PUT", "HEAD", "HEAD"]
    proxy.fault(Reply(200, {"x-ms-copy-status": "pending"}), times=None)
    for _ in ("one that fails", "one that never ends"):
        with pytest.raises(StoreUnavailable, match="did not finish"):
            store.copy("a", "b")


def test_a_copys_source_is_missing_only_if_azure_says_404(proxy, proxied):
    for status, kind in ((404, NotFound), (403, AccessDenied), (500, StoreUnavailable)):
        proxy.fault(azure_error(status, "CannotVerifyCopySource"))
        with pytest.raises(kind):
            proxied.copy("a", "b")


@pytest.mark.parametrize(("prefix", "key"), [("a\\b", "key"), ("", "team/app./head.json")])
def test_a_name_that_azure_may_change_is_refused(connect, prefix, key):
    with pytest.raises(BadSettings, match="RIDEALONG_NAME"):
        connect("azurite", prefix=prefix).swap(key, b"", None)


def test_versions_a_cold_tier_and_soft_delete_are_seen(proxy, proxied):
    proxied.put("sample", io.BytesIO(b""))
    assert proxied.lifecycle("", "sample").troubles() == []

    proxy.fault(Reply(200, {"x-ms-version-id": "1", "x-ms-access-tier": "Cool"}), "HEAD")
    kept = "<DeleteRetentionPolicy><Enabled>true</Enabled><Days>7</Days></DeleteRetentionPolicy>"
    service = f"<StorageServiceProperties>{kept}</StorageServiceProperties>"
    proxy.fault(Reply(200, {}, service.encode()), "GET")
    versions, soft_delete, tier = proxied.lifecycle("", "sample").troubles()
    assert "old versions" in versions and "7 days" in soft_delete and "Cool tier" in tier

    proxy.fault(403, "GET")
    assert proxied.lifecycle("", "sample").summary().endswith("lifecycle rules or soft delete.")
