"""Real store servers on loopback. One that cannot start fails the tests that need it."""

import base64
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import boto3
import requests
from azure.storage.blob import BlobServiceClient, generate_container_sas
from botocore.config import Config

from tests.support.gcs_proxy import GenerationProxy
from tests.support.tls import private_ca

ACCESS_KEY = "ridealong-test"
SECRET_KEY = "ridealong-test-secret"
AZURE_ACCOUNT, AZURE_SUFFIX = "ridealong", "azure.test"
AZURE_KEY = base64.b64encode(SECRET_KEY.encode() + b"?").decode()
_START_TIMEOUT_S = 60
# PR_SET_PDEATHSIG with SIGKILL, so that a server cannot outlive a test run that is killed.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
)


class S3Server:
    def __init__(self, endpoint, ca=None):
        self.endpoint, self.ca = endpoint, ca
        self.env = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        } | ({"AWS_CA_BUNDLE": str(ca)} if ca else {})
        self.client = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
            "s3",
            endpoint_url=endpoint,
            verify=ca and str(ca),
            config=Config(
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )

    def limited_keys(self, policy):
        """MinIO's temporary keys, with only the rights in that policy."""
        root = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1")
        keys = root.client("sts", endpoint_url=self.endpoint).assume_role(
            RoleArn="arn:aws:iam::000000000000:role/any", RoleSessionName="test", Policy=policy
        )["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }

    def new_bucket(self):
        name = _bucket_name()
        self.client.create_bucket(Bucket=name)
        return name


class GcsServer:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        # Without a token, stock restic looks for real credentials even when it has an emulator.
        self.env = {"STORAGE_EMULATOR_HOST": endpoint, "GOOGLE_ACCESS_TOKEN": "dummy"}

    def new_bucket(self):
        name = _bucket_name()
        url = f"{self.endpoint}/storage/v1/b?project=test"
        requests.post(url, json={"name": name}, timeout=30).raise_for_status()
        return name


class AzureServer:
    def __init__(self, endpoint, ca=None):
        self.endpoint, self.ca = endpoint, ca
        self.account_url = f"{endpoint}/{AZURE_ACCOUNT}"
        text = f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={self.account_url}"
        self.env = {"AZURE_STORAGE_CONNECTION_STRING": text}
        self.env |= {"REQUESTS_CA_BUNDLE": str(ca)} if ca else {}
        self.client = BlobServiceClient.from_connection_string(
            text, api_version="2023-11-03", connection_verify=str(ca) if ca else True
        )

    def sas(self, container, rights="rwdl", starts=timedelta(days=-1), ends=timedelta(hours=1)):
        now = datetime.now(UTC)
        terms = {"permission": rights, "start": now + starts, "expiry": now + ends}
        return generate_container_sas(AZURE_ACCOUNT, container, AZURE_KEY, **terms)

    def new_bucket(self):
        return self.client.create_container(_bucket_name()).container_name


@contextmanager
def reserved_port():
    """A port that refuses connections, and that the kernel gives to nobody else meanwhile.

    A server that sets SO_REUSEADDR can still listen on it, so there is no moment when it is free.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def run_minio(folder, tls=False):
    program = shutil.which("minio")
    if program is None:
        raise RuntimeError("minio is not on PATH; `make test` installs it")
    env = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    data, ca = folder / "data", private_ca(folder / "certs") if tls else None
    with reserved_port() as port:
        command = [program, "server", data, "--address", f"127.0.0.1:{port}"]
        command += ["--certs-dir", folder / "certs", "--quiet"]
        try:
            with _serving(command, folder, port, "/minio/health/cluster", env, ca) as endpoint:
                yield S3Server(endpoint, ca)
        finally:
            shutil.rmtree(data, ignore_errors=True)


@contextmanager
def run_moto(folder):
    with reserved_port() as port:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        with _serving(command, folder, port, "/moto-api/") as endpoint:
            yield S3Server(endpoint)


@contextmanager
def run_bare_gcs(folder):
    with reserved_port() as port:
        command = [sys.executable, "-P", Path(__file__).with_name("gcs_emulator.py"), str(port)]
        with _serving(command, folder, port, "/") as endpoint:
            yield GcsServer(endpoint)


@contextmanager
def run_gcs(folder):
    with run_bare_gcs(folder) as bare, GenerationProxy(bare.endpoint) as proxy:
        yield GcsServer(proxy.endpoint)


@contextmanager
def run_azurite(folder, tls=False):
    """Over TLS it also takes tokens, and answers to a host name of Azure's form."""
    program = shutil.which("azurite-blob")
    if program is None:
        raise RuntimeError("azurite-blob is not on PATH; `make test` installs it")
    env, certs = {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}, folder / "certs"
    ca = private_ca(certs, f"{AZURE_ACCOUNT}.blob.{AZURE_SUFFIX}") if tls else None
    with reserved_port() as port:
        command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
        command += ["--disableTelemetry", "--inMemoryPersistence"]
        command += [
            "--blobKeepAliveTimeout",
            "3600",
        ]  # or it may close a connection as it is reused
        if tls:
            command += ["--oauth", "basic"]
            command += ["--cert", certs / "public.crt", "--key", certs / "private.key"]
        with _serving(command, folder, port, None, env, ca) as endpoint:
            yield AzureServer(endpoint, ca)


@contextmanager
def _serving(command, folder, port, health_path, env=None, ca=None):
    endpoint = f"{'https' if ca else 'http'}://127.0.0.1:{port}"
    log_path = folder / "server.log"
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-c", _DIE_WITH_PARENT, *command],
            cwd=folder,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _answers(endpoint, health_path, ca):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command} did not start:\n{log_path.read_text()}")
            time.sleep(0.05)
        yield endpoint
    finally:
        process.kill()
        process.wait()


def _answers(endpoint, health_path, ca):
    """For a server with no health path, any answer will do."""
    try:
        url = endpoint + (health_path or "/")
        return requests.get(url, timeout=5, verify=str(ca) if ca else True).ok or not health_path
    except requests.RequestException:
        return False


def _bucket_name():
    return f"test-{uuid.uuid4().hex[:16]}"
