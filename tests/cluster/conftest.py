import secrets
import socket

import pytest

from tests.cluster.harness import lifecycle
from tests.cluster.harness.layout import netns_file

pytest.register_assert_rewrite("tests.cluster.kube")

from tests.cluster import kube  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def cluster():
    own_network = netns_file("control")
    if not (lifecycle.is_up() and own_network.samefile("/proc/self/ns/net")):
        pytest.exit("These tests run on the test cluster's network: use `make cluster-test`.", 1)
    socket.setdefaulttimeout(10)
    kube.await_store()
    kube.mend_nodes()


@pytest.fixture
def space(request):
    namespace = kube.Namespace(f"test-{secrets.token_hex(4)}")
    failures = request.session.testsfailed
    yield namespace
    if request.session.testsfailed > failures:
        print(namespace.story())
    kube.mend_nodes()
    namespace.remove()
