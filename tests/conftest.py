"""An environment that cannot reach a real account, and servers that start when first needed."""

import os
import random
import secrets
import signal
from pathlib import Path

import pytest

from tests.support import servers

pytest.register_assert_rewrite(
    "tests.backends.calls", "tests.support.pods", "tests.support.odd_volumes"
)

_AMBIENT = (
    "API_ENDPOINT_OVERRIDE",
    "AWS_",
    "AZURE_",
    "GCE_",
    "GOOGLE_",
    "KUBERNETES_",
    "MINIO_",
    "REQUESTS_CA_BUNDLE",
    "RESTIC_",
    "RIDEALONG_",
    "STORAGE_EMULATOR_HOST",
)


def pytest_addoption(parser):
    parser.addoption("--engine", choices=["native", "restic"], help="for every end-to-end test")


def pytest_configure():
    for name in list(os.environ):
        if name.startswith(_AMBIENT) or name.lower().endswith("_proxy"):
            del os.environ[name]
    # These end each SDK's search before it reaches a home folder or a metadata service.
    os.environ.update(
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        AZURE_TOKEN_CREDENTIALS="WorkloadIdentityCredential",
        BOTO_CONFIG=os.devnull,
        GOOGLE_APPLICATION_CREDENTIALS="/nonexistent/credentials.json",
    )
    # nohup and `&` leave these ignored, which the processes under test would inherit.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # So that pytest also works when it is run directly, after a first `make test`.
    tools = Path(__file__).parent.parent / ".tools" / "bin"
    # Hundreds of processes start, and would each compile the SDKs if Python may not cache them.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(tools.parent / "pycache")
    os.environ["PATH"] = f"{tools}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with servers.run_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def tls_minio(tmp_path_factory):
    """Over HTTPS boto3 frames uploads differently. Its CA is a private one."""
    with servers.run_minio(tmp_path_factory.mktemp("tls-minio"), tls=True) as server:
        yield server


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    """Its conditional writes are not atomic, so races belong on MinIO."""
    with servers.run_moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    with servers.run_gcs(tmp_path_factory.mktemp("gcs")) as server:
        yield server


@pytest.fixture(scope="session")
def bare_gcs(tmp_path_factory):
    """An emulator that ignores conditional writes."""
    with servers.run_bare_gcs(tmp_path_factory.mktemp("bare-gcs")) as server:
        yield server


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with servers.run_azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(scope="session")
def tls_azurite(tmp_path_factory):
    """An identity's token is sent only over HTTPS, and stock restic knows nothing else."""
    with servers.run_azurite(tmp_path_factory.mktemp("tls-azurite"), tls=True) as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def cheap_password_hash():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("snapshots.repository.keys._SCRYPT", (1024, 8, 1))
        yield


@pytest.fixture(autouse=True)
def same_chunks_in_every_run(request, monkeypatch):
    """A history draws its chunker's seed by chance, which decides how many bytes an edit costs."""
    monkeypatch.setattr(secrets, "randbits", random.Random(request.node.nodeid).getrandbits)
