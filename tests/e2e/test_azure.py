"""Azure as docs/buckets.md sets it up, on Azurite under a host name of Azure's form."""

import os
import re
import signal
import subprocess

import pytest

from backends.errors import AccessDenied, MissingBucket
from snapshots.errors import Fenced
from tests.backends.test_credentials import mount
from tests.e2e.conftest import on
from tests.e2e.test_health import findings
from tests.e2e.test_pod_needs import DOCS
from tests.support import trees
from tests.support.azure_stand_ins import TokenService, tunnel
from tests.support.pods import PASSWORD
from tests.support.proxy import FaultProxy
from tests.support.servers import AZURE_ACCOUNT, AZURE_KEY, AZURE_SUFFIX
from tests.support.waiting import PATIENCE_S, until

MANUAL = (DOCS / "buckets.md").read_text().partition("\n## Azure\n")[2]


def documented_secret(site):
    shell = {"$ACCOUNT": AZURE_ACCOUNT, "$CONTAINER": site.bucket, "$KEY": AZURE_KEY}
    shell |= {"$PASSWORD": PASSWORD, "PREFIX": "pre"}
    return {
        name: re.sub(r"\$\w+|PREFIX", lambda word: shell[word[0]], value)
        for name, value in re.findall(r'--from-literal=(\w+)="(.*?)"', MANUAL)
    }


def read_by_restic(site, pod, variables):
    """Run the printed command in a shell that has none of the pod's variables."""
    env = os.environ | variables | {"RESTIC_PASSWORD": PASSWORD}
    env |= {"SSL_CERT_FILE": str(site.server.ca), "XDG_CACHE_HOME": str(pod.home)}
    command = pod.json("status")["restic_command"]
    subprocess.run(command, shell=True, env=env, cwd=pod.home, check=True, timeout=PATIENCE_S)
    return list(trees.texts(pod.home / "restored").values())


@pytest.mark.parametrize("kind", ["key", "sas", "workload identity"])
@on("tls_azurite")
def test_a_volume_moves_with_the_documented_secret_and_stock_restic_reads_it(site, kind):
    ca, secret = site.server.ca, documented_secret(site)
    secret["AZURE_ENDPOINT_SUFFIX"] = AZURE_SUFFIX
    with tunnel(site.server.endpoint) as proxy, TokenService(ca.parent, "projected") as entra:
        outside = {"HTTPS_PROXY": proxy, "NO_PROXY": "127.0.0.1"}
        if kind != "key":
            del secret["AZURE_ACCOUNT_KEY"]
        if kind == "sas":
            secret["AZURE_ACCOUNT_SAS"] = site.server.sas(site.bucket)
        if kind == "workload identity":
            (token := site.folder / "token").write_text("projected")
            outside |= entra.env | {"AZURE_FEDERATED_TOKEN_FILE": str(token)}
        site.env = outside | secret
        folder = mount(site.folder / "secret", secret | {"ca.crt": ca.read_text()})
        site.settings |= {"store": None, "password": None, "secret_dir": folder}
        old, new = site.pod("old", log_level="debug"), site.pod("new")
        sidecar = old.up()
        old.write({"folder/file": "moved"})
        sidecar.terminate().wait()
        new.run("restore", wait=0)
        assert new.texts() == {"folder/file": "moved"}
        assert findings(new) == {}

        for hidden in (AZURE_KEY, "sig=", "projected"):
            assert hidden not in new.run("status").stdout + sidecar.stderr
        name = "AZURE_ACCOUNT_SAS" if kind == "sas" else "AZURE_ACCOUNT_KEY"
        assert read_by_restic(site, new, outside | {name: secret.get(name, AZURE_KEY)}) == ["moved"]
    assert bool(entra.shown) == (kind == "workload identity")


@on("tls_azurite")
def test_stock_restic_is_led_to_a_connection_strings_own_endpoint(site):
    pod = site.seed({"file": "x"})
    assert read_by_restic(site, pod, {"AZURE_ACCOUNT_KEY": AZURE_KEY}) == ["x"]


@on("azurite")
def test_a_swap_that_lands_after_a_takeover_changes_nothing_and_its_work_is_rescued(site):
    old, new = site.pod("old", lease_ttl=1), site.pod("new")
    with FaultProxy(site.server.endpoint) as proxy:
        old.env = {k: v.replace(site.server.endpoint, proxy.endpoint) for k, v in old.env.items()}
        sidecar = old.up()
        old.write({"file": "saved"}).run("flush")
        old.write({"file": "unsaved"})
        stall = proxy.fault("stall", "PUT", "head.json", times=None)
        until(lambda: stall.hits)
        sidecar.signal(signal.SIGSTOP)
        new.run("run", "sh", "-c", f"printf +successor >> {new.data}/file")
        stall.clear()
        sidecar.signal(signal.SIGCONT)
        sidecar.terminate().fails(Fenced, "new took it over")

    assert trees.texts(new.export()) == {"file": "saved+successor"}
    [rescued] = new.snapshots("rescued")
    assert trees.texts(new.export("--at", rescued["id"])) == old.texts()


@on("azurite")
def test_a_history_is_cloned_from_azure_to_s3_and_back(site, minio):
    site.env |= minio.env
    pod, s3 = site.seed({"file": "x"}), f"s3://{minio.new_bucket()}"
    pod.run("clone", "there", "--to-store", s3)
    pod.run("clone", "back", "--to-store", site.settings["store"], store=s3, name="there")
    (heir := site.pod("heir", name="back")).run("restore")
    assert heir.texts() == {"file": "x"}
    heir.run("verify")


@on("azurite")
def test_a_missing_container_and_a_wrong_sas_stop_a_start_and_no_log_has_the_sas(site):
    pod = site.pod("pod", log_level="debug")
    pod.start("restore", store="az://mistyped").fails(MissingBucket, "the container of")
    sas = site.server.sas(site.bucket).partition("&sig=")[0] + "&sig=hunter2"
    text = f"BlobEndpoint={site.server.account_url};SharedAccessSignature={sas}"
    pod.env["AZURE_STORAGE_CONNECTION_STRING"] = text
    said = pod.start("restore").fails(AccessDenied, "AZURE_STORAGE_CONNECTION_STRING").stderr
    assert "hunter2" not in said
