"""Parameters, annotations, sizes and Secrets, as people write them."""

import base64
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from backends.errors import BadSettings
from cluster.claims import parameters
from cluster.claims.errors import BadSize
from cluster.claims.provision import volume_id
from cluster.claims.secrets import Secrets
from cluster.claims.sizes import size_for
from cluster.claims.stores import environment
from cluster.controller.provision_task import checked_settings
from cluster.controller.watched_claims import WatchedClaim
from cluster.errors import ApiError, ClusterUnavailable
from ridealong.volume_type import PARSERS

MIB = 1 << 20


def test_values_mean_the_same_however_they_are_typed():
    given = {"window": " 5s\n", "reserve": "Yes", "local-sync": "OFF", "keep": "", "secret": "s "}
    context = parameters.of_class(given | {"csi.storage.k8s.io/pv/name": "x"}, PARSERS)
    assert context == {"window": "5s", "reserve": "true", "local-sync": "false", "secret": "s"}
    switches = [parameters.is_on(context, name) for name in ("reserve", "local-sync", "reschedule")]
    assert switches == [True, False, False]
    assert parameters.variables(context) == {"RIDEALONG_WINDOW": "5s"}


@pytest.mark.parametrize(
    ("name", "value", "mention"),
    [
        ("window", "0.5s", "ridealong.dev/window: '0.5s' is out of range"),
        ("leaseTTL", "5s", "Did you mean lease-ttl"),
        ("secret", "other", "Only a StorageClass"),
        ("reschedule", "true", "Only a StorageClass"),
        ("name", "team/../victim", "is not a name"),
        ("seed-at", "last week", "neither a commit's id, nor a label, nor a time"),
        ("destroy-after", "1s", "Only a StorageClass"),
        ("before-hook", "id", "is not known"),
        ("exclude", "tmp,*a*a*b", "more than two"),
        ("exclude", "**/a/**/b", "more than two"),
        ("exclude", "x," * 1000, "longer than 1,500 bytes"),
    ],
)
def test_a_claim_can_set_only_what_is_safe(name, value, mention):
    with pytest.raises(BadSettings, match=mention):
        parameters.of_claim({f"ridealong.dev/{name}": value, "other.io/x": "y"}, PARSERS)


def test_a_block_claim_takes_no_file_system_settings_from_its_class():
    claim = WatchedClaim("team", "disk", "uid", {}, {"volumeMode": "Block"}, "1Gi", False)
    of_class = {"parameters": {"csi.storage.k8s.io/fstype": "xfs"}, "mountOptions": ["discard"]}
    settings = checked_settings(claim, of_class, SimpleNamespace(parsers=PARSERS))
    assert settings == {"mode": "block", "claim": "team/disk"}
    assert parameters.of_volume("id", {"mode": " Block\n"}, PARSERS)["mode"] == "block"
    with pytest.raises(BadSettings, match="must be block"):
        parameters.of_volume("id", {"mode": "raw"}, PARSERS)


def test_sizes_and_ids():
    assert [size_for(n) for n in (0, 1, 10**9)] == [1024 * MIB, 16 * MIB, 954 * MIB]
    assert size_for(0, 100 * MIB) == 100 * MIB
    for bounds in ((0, MIB), (64 * MIB, 32 * MIB), (1 << 44, 0)):
        with pytest.raises(BadSize):
            size_for(*bounds)
    uid = "0a1b2c3d-0000-4000-8000-0123456789ab"
    assert volume_id("team", f"pvc-{uid}") == f"team/volume/{uid}"
    assert len(volume_id("n" * 63, "../☃ " * 25)) <= 128
    with pytest.raises(BadSettings):
        volume_id("../other", "x")


class Cluster:
    def __init__(self, **data):
        self.data, self.failure = data, None

    def get(self, path):
        if self.failure:
            raise self.failure
        assert path == "/api/v1/namespaces/home/secrets/store"
        return {"data": {k: base64.b64encode(v.encode()).decode() for k, v in self.data.items()}}


@pytest.fixture
def memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def test_a_secret_becomes_variables_and_files_that_rotate(memory):
    key = {"GOOGLE_APPLICATION_CREDENTIALS": "/ridealong/secret/key.json", "key.json": "old"}
    cluster = Cluster(RIDEALONG_STORE="gs://b", LD_PRELOAD="evil.so", **key)
    secrets = Secrets(cluster, "home", memory, {"RIDEALONG_PASSWORD": "the plugin's own"})
    found = secrets.variables("store")
    assert found.keys() == {"RIDEALONG_STORE", "RIDEALONG_SECRET_DIR", *list(key)[:1]}
    file = Path(found["GOOGLE_APPLICATION_CREDENTIALS"])
    assert file.read_text() == "old"
    cluster.data["key.json"] = "new"
    secrets.refresh()
    cluster.failure = ClusterUnavailable("It is down.")
    assert (secrets.variables("store"), file.read_text()) == (found, "new")
    assert [path.read_text() for path in memory.glob("*/store/tmp*/key.json")] == ["new"]
    secrets.close()
    assert os.listdir(memory) == []


def test_a_claims_process_has_its_secrets_azure_account_and_the_plugins_identity(memory):
    secret = {"RIDEALONG_STORE": "az://box", "AZURE_ACCOUNT_NAME": "theirs"}
    identity = {"AZURE_CLIENT_ID": "a", "AZURE_TENANT_ID": "b", "AZURE_FEDERATED_TOKEN_FILE": "c"}
    keys = ("AZURE_STORAGE_CONNECTION_STRING", "AZURE_ACCOUNT_KEY", "AZURE_CLIENT_SECRET")
    own = identity | dict.fromkeys(keys, "the plugin's own")
    found = environment(own, Secrets(Cluster(**secret), "home", memory, own).variables("store"))
    del found["RIDEALONG_SECRET_DIR"]
    assert found == secret | identity


def test_a_secret_that_cannot_be_used_is_named(memory):
    cluster = Cluster(RIDEALONG_BEFORE_HOOK="id")
    with pytest.raises(BadSettings, match="sets RIDEALONG_BEFORE_HOOK"):
        Secrets(cluster, "home", memory, {}).variables("store")
    with pytest.raises(BadSettings, match="not a tmpfs"):
        Secrets(cluster, "home", Path("/proc"), {}).variables("store")
    cluster.failure = ApiError(404, "not found")
    with pytest.raises(BadSettings, match="no Secret store in the namespace home"):
        Secrets(cluster, "home", memory, {}).variables("store")
