"""Azure's keys, tokens and identities as people give them, and as they change."""

import base64
import json
import os
import traceback
from datetime import timedelta

import jwt
import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import rsa

from backends.common import without_credentials
from backends.credentials import Credentials
from backends.errors import AccessDenied, BadSettings, StoreUnavailable
from backends.store import restic_variables
from backends.url import StoreUrl, open_store
from tests.backends.calls import assert_every_call_fails
from tests.backends.test_credentials import mount, works
from tests.support.azure_stand_ins import CLIENT, TENANT, TokenService, access_token
from tests.support.proxy import FaultProxy, Reply
from tests.support.servers import AZURE_ACCOUNT, AZURE_KEY, reserved_port

STRING, ENDPOINT = "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_SERVICE_ENDPOINT"
ACCOUNT, KEY, SAS = "AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_TOKEN"
WRONG_KEY = base64.b64encode(b"hunter2").decode()


def opened(server, secret_dir=None, container=None, **variables):
    own = {ACCOUNT: AZURE_ACCOUNT, ENDPOINT: server.account_url}
    own |= {"REQUESTS_CA_BUNDLE": str(server.ca)} if server.ca else {}
    url = StoreUrl("az", container or server.new_bucket(), "pre")
    return open_store(url, 10, Credentials(own | variables, secret_dir))


def unopened(**variables):
    """For what is decided before any request."""
    return open_store(StoreUrl("az", "container", ""), 1, Credentials(variables))


@pytest.fixture
def entra(tls_azurite):
    with TokenService(tls_azurite.ca.parent, "right") as service:
        yield service


@pytest.mark.parametrize(
    "form",
    [
        {KEY: " {key}\n"},
        {ACCOUNT: "", "AZURE_ACCOUNT_NAME": "{name}\r\n", "AZURE_ACCOUNT_KEY": "{key}"},
        {KEY: "{key}", ENDPOINT: "{url}/"},
        {SAS: "{sas}"},
        {SAS: "?{sas}\n"},
        {SAS: "{url}/container?{sas}"},
        {"AZURE_ACCOUNT_SAS": "?{sas}"},
        {ACCOUNT: "", ENDPOINT: "{url}/?{sas}"},
        {ACCOUNT: "", ENDPOINT: "", STRING: "BlobEndpoint={url}/;SharedAccessSignature={sas}"},
        {ENDPOINT: "", STRING: "accountname={name}; AccountKey={key}; BlobEndpoint={url};\n"},
        {ENDPOINT: "", STRING: "BlobEndpoint={url}", KEY: "{key}"},
    ],
    ids=str,
)
def test_a_key_or_sas_in_each_usual_form(azurite, form):
    container = azurite.new_bucket()
    values = {"name": AZURE_ACCOUNT, "key": AZURE_KEY, "url": azurite.account_url}
    given = {name: text.format(**values, sas=azurite.sas(container)) for name, text in form.items()}
    store = opened(azurite, None, container, **given)
    assert works(store)
    store.copy("key", "copy")
    assert sorted(entry.key for entry in store.list("")) == ["copy", "key"]


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({ACCOUNT: ""}, f"set {ACCOUNT} or {STRING}"),
        ({"AZURE_ACCOUNT_NAME": "another"}, "different accounts"),
        ({STRING: f"AccountName=another;AccountKey={WRONG_KEY}"}, "different accounts"),
        ({ACCOUNT: "https://name.blob.azure.test"}, "name alone"),
        ({STRING: "hunter2"}, "NAME=VALUE"),
        ({STRING: '"AccountName=name;AccountKey=hunter2"'}, "in quotes"),
        ({KEY: "hunter2"}, f"{KEY} is not base64"),
        ({KEY: "hunter\n2"}, f"{KEY} holds a line break"),
        ({SAS: "sig=hunter2"}, f"{SAS} lacks"),
        ({ENDPOINT: "https://name.blob.azure.test/container?sig=hunter2"}, "without a container"),
        ({ENDPOINT: "name.blob.azure.test"}, "not an account's address"),
        ({ENDPOINT: "http://127.0.0.1/name"}, "only supported with HTTPS"),
        ({"AZURE_ENDPOINT_SUFFIX": "https://azure.test"}, "not a domain"),
        ({"AZURE_CLIENT_SECRET": "hunter2", "AZURE_CLIENT_ID": "a"}, "without AZURE_TENANT_ID"),
        ({"AZURE_FEDERATED_TOKEN_FILE": "/token", "AZURE_TENANT_ID": "a"}, "annotation"),
    ],
)
def test_a_setting_that_cannot_be_right_is_named_and_not_shown(variables, said):
    with pytest.raises(BadSettings, match=said) as raised:
        restic_variables(unopened(**{ACCOUNT: "name"} | variables))
    assert "hunter" not in str(raised.value) and WRONG_KEY not in str(raised.value)


@pytest.mark.parametrize(
    ("variables", "suffix"),
    [
        ({ACCOUNT: "Name", KEY: WRONG_KEY}, None),
        ({ENDPOINT: "https://name.z1.blob.a.test"}, "@name.z1.blob.a.test"),
        ({ACCOUNT: "name", "AZURE_ENDPOINT_SUFFIX": "azure.test"}, "azure.test"),
        ({STRING: f"AccountName=name;AccountKey={WRONG_KEY};EndpointSuffix=a.test"}, "a.test"),
        (
            {STRING: "BlobEndpoint=https://name.blob.a.test;SharedAccessSignature=sv=1&sig=2"},
            "a.test",
        ),
    ],
)
def test_restic_is_told_the_account_and_no_secret(variables, suffix):
    told = restic_variables(unopened(**variables))
    assert (told.pop("AZURE_ENDPOINT_SUFFIX", None), told) == (
        suffix,
        {"AZURE_ACCOUNT_NAME": "name"},
    )


def test_azurites_short_connection_string_is_known():
    told = restic_variables(unopened(**{STRING: "UseDevelopmentStorage=True"}))
    assert list(told.values()) == ["devstoreaccount1", "@127.0.0.1:10000/devstoreaccount1"]


def test_a_wrong_key_is_named_and_not_shown(azurite):
    store = opened(azurite, AZURE_ACCOUNT_KEY=WRONG_KEY)
    for message in assert_every_call_fails(store, AccessDenied):
        assert message.endswith("check AZURE_ACCOUNT_KEY") and WRONG_KEY not in message


@pytest.mark.parametrize(
    ("terms", "said"),
    [
        ({"ends": timedelta(hours=-1)}, f"renew the SAS in {SAS}: it expired at 2"),
        ({"starts": timedelta(minutes=30)}, "not valid until 2"),
        ({"rights": "rl"}, "may read, write, delete and list"),
    ],
)
def test_a_sas_that_is_refused_says_why(azurite, terms, said):
    container = azurite.new_bucket()
    with pytest.raises(AccessDenied, match=said):
        works(opened(azurite, None, container, **{SAS: azurite.sas(container, **terms)}))


def test_a_sas_is_in_no_message_or_logged_trace(azurite):
    sas = {SAS: "sv=2023-11-03&sig=hunter2"}
    with reserved_port() as port, FaultProxy(azurite.endpoint) as proxy:
        echo = b"<Error><Message>Cannot read /a?sv=1&amp;sig=hunter2</Message></Error>"
        proxy.fault(Reply(400, {}, echo))
        for endpoint in (f"http://127.0.0.1:{port}", proxy.endpoint):
            with pytest.raises(Exception, match=r"refused|Cannot read") as raised:
                opened(azurite, **sas, **{ENDPOINT: endpoint}).get("key")
            trace = "".join(traceback.format_exception(raised.value))
            assert "hunter2" not in str(raised.value) + without_credentials(trace)


def test_the_secret_can_change_its_kind_of_key_but_not_its_account(azurite, tmp_path):
    container, secret = azurite.new_bucket(), mount(tmp_path, {KEY: WRONG_KEY})
    # A pod's environment keeps the key that the Secret had at its start.
    store = opened(azurite, secret, container, **{KEY: WRONG_KEY})
    assert_every_call_fails(store, AccessDenied)
    mount(secret, {SAS: azurite.sas(container)})
    assert works(store)
    mount(secret, {STRING: azurite.env[STRING].replace(azurite.account_url, azurite.endpoint)})
    with pytest.raises(AccessDenied, match="another account"):
        store.get("key")
    mount(secret, azurite.env)
    assert works(store)


def test_a_service_principals_new_secret_is_taken_up(tls_azurite, entra, tmp_path):
    secret = mount(tmp_path, {"AZURE_CLIENT_SECRET": "hunter2"})
    store = opened(tls_azurite, secret, **entra.env)
    for message in assert_every_call_fails(store, AccessDenied):
        assert "AADSTS7000215" in message and "check AZURE_CLIENT_SECRET" in message
        assert "hunter2" not in message
    mount(secret, {"AZURE_CLIENT_SECRET": "right\n"})
    entra.outage = 503
    assert_every_call_fails(store, StoreUnavailable)
    entra.outage = None
    assert works(store)


def test_a_service_principals_certificate(tls_azurite, entra, tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    text = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    (file := tmp_path / "client.pem").write_bytes(text + tls_azurite.ca.read_bytes())
    checks = key.public_key(), ["RS256", "PS256"], {"verify_aud": False, "verify_iat": False}
    entra.takes = lambda proof: jwt.decode(proof, *checks)["sub"] == CLIENT
    assert works(opened(tls_azurite, AZURE_CLIENT_CERTIFICATE_PATH=str(file), **entra.env))
    with pytest.raises(BadSettings, match="AZURE_CLIENT_CERTIFICATE_PATH"):
        works(opened(tls_azurite, AZURE_CLIENT_CERTIFICATE_PATH=__file__, **entra.env))


def test_a_workload_identity_is_the_processs_even_beside_a_classs_secret(
    tls_azurite, entra, tmp_path, monkeypatch
):
    token = tmp_path / "token"
    for name, value in (entra.env | {"AZURE_FEDERATED_TOKEN_FILE": str(token)}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(AccessDenied, match="AZURE_FEDERATED_TOKEN_FILE"):
        works(opened(tls_azurite))
    token.write_text("right")
    with pytest.raises(AccessDenied, match="trusts this pod's service account"):
        works(opened(tls_azurite, AZURE_CLIENT_ID="the class's own"))
    store, entra.outage = opened(tls_azurite), 503
    assert_every_call_fails(store, StoreUnavailable)
    entra.outage, entra.shown = None, []
    assert works(store)
    assert entra.shown == ["right"]


def test_an_identity_without_a_role_is_told_which_and_a_401_resends_the_whole_body(azurite, entra):
    with FaultProxy(azurite.endpoint).over_tls(entra.certificates) as proxy:
        ca = {"REQUESTS_CA_BUNDLE": str(entra.certificates / "ca.pem"), ENDPOINT: proxy.endpoint}
        store = opened(azurite, AZURE_CLIENT_SECRET="right", **ca, **entra.env)
        proxy.fault(403)
        role = "blobs/write for az://.*/pre/key, as the role Storage Blob Data Contributor"
        with pytest.raises(AccessDenied, match=role):
            works(store)
        ask = f"authorization_uri={entra.endpoint}/{TENANT}/a resource_id=https://storage.azure.com"
        proxy.fault(Reply(401, {"www-authenticate": f"Bearer {ask}"}))
        proxy.fault(Reply(201, {"etag": '"2"'}))  # which needs the promised bytes to have come
        assert store.swap("key", b"data", None) == '"2"'


def test_the_sdks_own_search_finds_az_login(tls_azurite, tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")  # and no metadata service
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (az := tmp_path / "az").write_text("#!/bin/sh\necho \"Please run 'az login'\" >&2; exit 1")
    az.chmod(0o755)
    store = opened(tls_azurite)
    with pytest.raises(AccessDenied, match=r"no identity was found.*az login.*AZURE_STORAGE_KEY"):
        works(store)
    token = {"accessToken": access_token(), "expires_on": 2**32}
    az.write_text(f"#!/bin/sh\necho '{json.dumps(token)}'")
    assert works(store)
