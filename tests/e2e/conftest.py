from contextlib import ExitStack, closing

import pytest

from tests.support import quick
from tests.support.pods import Site
from tests.support.proxy import FaultProxy

_SCHEMES = {
    "minio": "s3",
    "tls_minio": "s3",
    "moto": "s3",
    "gcs": "gs",
    "bare_gcs": "gs",
    "azurite": "az",
    "tls_azurite": "az",
    "file": "file",
}


def on(*stores):
    """Tests run on MinIO and moto, unless this names other stores.

    moto has the restic engine and the others the native one, unless --engine says otherwise.
    """
    return pytest.mark.parametrize("site", stores, indirect=True)


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "site" in metafunc.fixturenames and all(mark.args[0] != "site" for mark in marks):
        metafunc.parametrize("site", ["minio", "moto"], indirect=True)


@pytest.fixture
def site(request, tmp_path):
    server = None if request.param == "file" else request.getfixturevalue(request.param)
    with closing(Site(tmp_path, server, _SCHEMES[request.param])) as site:
        site.program = quick.PROGRAM
        usual = "restic" if request.param == "moto" else "native"
        site.settings["engine"] = request.config.getoption("engine") or usual
        yield site


@pytest.fixture
def faulty(site):
    """Route a pod through a proxy of its own, and return the proxy."""
    with ExitStack() as stack:

        def route(pod):
            proxy = stack.enter_context(FaultProxy(site.server.endpoint))
            pod.env["AWS_ENDPOINT_URL"] = proxy.endpoint
            return proxy

        yield route
