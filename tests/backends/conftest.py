import pytest

from backends.gcs import GcsStore
from backends.url import StoreUrl, open_store
from tests.support.memory import FakeClock, MemoryStore
from tests.support.proxy import FaultProxy


@pytest.fixture
def connect(request, monkeypatch, tmp_path):
    """Open a store of the given kind, in a new bucket unless one is named."""

    def connect(kind, bucket=None, prefix="some/prefix", endpoint=None, timeout_s=30):
        if kind == "memory":
            return MemoryStore(FakeClock())
        if kind == "file":
            return open_store(StoreUrl("file", str(tmp_path / (bucket or "")), ""), timeout_s)
        server = request.getfixturevalue(kind)
        for name, value in server.env.items():
            monkeypatch.setenv(name, value.replace(server.endpoint, endpoint or server.endpoint))
        bucket = bucket or server.new_bucket()
        if "gcs" in kind:
            # Swaps of one key are spaced by this clock, which spares the tests the wait.
            return GcsStore(StoreUrl("gs", bucket, prefix), timeout_s, FakeClock())
        scheme = "az" if "azurite" in kind else "s3"
        return open_store(StoreUrl(scheme, bucket, prefix), timeout_s)

    return connect


@pytest.fixture(params=["minio", "gcs", "azurite"])
def remote(request):
    return request.param


@pytest.fixture
def proxy(request, remote):
    with FaultProxy(request.getfixturevalue(remote).endpoint) as proxy:
        yield proxy


@pytest.fixture
def proxied(connect, remote, proxy):
    return connect(remote, endpoint=proxy.endpoint)


@pytest.fixture
def upload_method(remote):
    return "POST" if remote == "gcs" else "PUT"
