"""Keys, regions and CAs as people give them, and as they change."""

import io
import json

import pytest

from backends.credentials import Credentials
from backends.errors import AccessDenied, BadSettings, StoreUnavailable
from backends.url import StoreUrl, open_store
from tests.backends.calls import CALLS, assert_every_call_fails
from tests.support.proxy import Proxy, Reply, gcs_error
from tests.support.quirks import KeyCheckingProxy
from tests.support.servers import ACCESS_KEY, SECRET_KEY
from tests.support.tls import private_ca

ALLOW = {"Effect": "Allow", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]}
ANYTHING = json.dumps({"Version": "2012-10-17", "Statement": [ALLOW]})
NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


def opened(server, secret_dir=None, scheme="s3", **variables):
    own = {"AWS_SHARED_CREDENTIALS_FILE": "/dev/null", "AWS_CONFIG_FILE": "/dev/null"}
    credentials = Credentials(own | server.env | variables, secret_dir)
    return open_store(StoreUrl(scheme, server.new_bucket(), "pre"), 10, credentials)


def works(store):
    store.put("key", io.BytesIO(b"data"))
    return store.get("key").read() == b"data"


def mount(folder, files):
    """As the kubelet updates a Secret: a new folder, and one link swapped."""
    folder.mkdir(exist_ok=True)
    (version := folder / f"..{len(list(folder.iterdir()))}").mkdir()
    for name, text in files.items():
        (version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").replace(folder / "..data")
    return folder


@pytest.mark.parametrize("form", ["{}\n", "{}\r\n", " {} ", "\ufeff{}\xa0"])
def test_white_space_around_any_variable_is_dropped(minio, tmp_path, form):
    keys = minio.limited_keys(ANYTHING)
    typed = {name: form.format(value) for name, value in (minio.env | keys).items()}
    assert works(opened(minio, **typed))
    assert works(opened(minio, mount(tmp_path, {name: typed[name] for name in keys}), **NO_KEYS))


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_DEFAULT_REGION"])
@pytest.mark.parametrize("value", ["hunter\n2", "hunter\u200b2", '"hunter2"'])
def test_a_value_that_cannot_be_right_is_named_and_not_shown(minio, name, value):
    with pytest.raises(BadSettings, match=name) as raised:
        opened(minio, **{name: value}).get("key")
    assert "hunter" not in str(raised.value)


@pytest.mark.parametrize(
    ("key_id", "kind"), [("hunter\n  2", BadSettings), ("hunter\u20192", AccessDenied)]
)
def test_a_mangled_key_in_a_file_is_no_outage_and_shows_no_header(minio, tmp_path, key_id, kind):
    file = tmp_path / "credentials"
    file.write_text(f"[default]\naws_access_key_id = {key_id}\naws_secret_access_key = x\n")
    store = opened(minio, AWS_SHARED_CREDENTIALS_FILE=str(file), **NO_KEYS)
    for message in assert_every_call_fails(store, kind):
        assert "hunter" not in message and "Signature" not in message


def test_a_header_that_the_server_quotes_is_hidden(minio):
    class Echo(Proxy):
        def answer(self, request):
            said = f"<Message>Cannot parse {request.headers['Authorization']}</Message>"
            return Reply(400, {}, f"<Error><Code>InvalidArgument</Code>{said}</Error>".encode())

    with Echo(minio.endpoint) as proxy, pytest.raises(Exception, match="Cannot parse") as raised:
        opened(minio, AWS_ENDPOINT_URL=proxy.endpoint).get("key")
    assert ACCESS_KEY not in str(raised.value) and "Signature" not in str(raised.value)


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_a_wrong_key_is_named(minio, name):
    with pytest.raises(AccessDenied, match=f"correct {name}"):
        opened(minio, **{name: "mistaken"}).get("key")


@pytest.mark.parametrize(
    ("default", "expected"),
    [("", "eu-west-1"), ("ap-south-1", "ap-south-1")],
    ids=["alone", "both"],
)
def test_requests_are_signed_for_aws_region(minio, default, expected):
    with KeyCheckingProxy(minio.endpoint, [ACCESS_KEY]) as proxy:
        regions = {"AWS_REGION": "eu-west-1", "AWS_DEFAULT_REGION": default}
        assert works(opened(minio, AWS_ENDPOINT_URL=proxy.endpoint, **regions))
    assert all(f"/{expected}/s3/" in header for header in proxy.seen)


@pytest.mark.parametrize("place", ["file", "secret"])
def test_new_s3_keys_are_taken_up(minio, tmp_path, place):
    def give(keys):
        lines = "".join(f"{name.lower()} = {value}\n" for name, value in keys.items())
        mount(tmp_path, keys if place == "secret" else {"credentials": f"[default]\n{lines}"})

    old = minio.limited_keys(ANYTHING)
    give(old)
    # A pod's environment keeps the keys that the Secret had at its start.
    at_start = old if place == "secret" else NO_KEYS
    with KeyCheckingProxy(minio.endpoint, [old["AWS_ACCESS_KEY_ID"]]) as proxy:
        where = {
            "AWS_ENDPOINT_URL": proxy.endpoint,
            "AWS_SHARED_CREDENTIALS_FILE": f"{tmp_path}/credentials",
        }
        store = opened(minio, tmp_path, **at_start, **where)
        assert works(store)
        proxy.valid = {ACCESS_KEY}
        assert_every_call_fails(store, AccessDenied)
        give({"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY})
        assert works(store)


def test_a_new_gcs_key_is_taken_up_over_tls_with_the_secrets_ca(gcs, tmp_path, monkeypatch):
    ca = private_ca(tmp_path / "certs").read_text()
    with KeyCheckingProxy(gcs.endpoint, ["old"]).over_tls(tmp_path / "certs") as proxy:

        def give(token):
            key = {"type": "external_account_authorized_user", "refresh_token": token}
            key |= {"token_url": f"{proxy.endpoint}/token", "client_id": "x", "client_secret": "x"}
            return mount(tmp_path / "secret", {"key.json": json.dumps(key), "ca.crt": ca})

        monkeypatch.setenv("API_ENDPOINT_OVERRIDE", proxy.endpoint)
        secret = give("old")
        own = {
            "STORAGE_EMULATOR_HOST": "",
            "GOOGLE_APPLICATION_CREDENTIALS": f"{secret}/key.json\n",
        }
        store = opened(gcs, secret, "gs", **own)
        assert works(store)
        proxy.valid = {"new"}
        with pytest.raises(AccessDenied, match="GOOGLE_APPLICATION_CREDENTIALS"):
            store.get("key")
        give("new")
        assert works(store)


def test_the_secret_carries_a_private_ca(tls_minio, tmp_path):
    store = opened(tls_minio, mount(tmp_path / "secret", {}), AWS_CA_BUNDLE="")
    with pytest.raises(StoreUnavailable, match=r"not trusted.*ca\.crt"):
        store.get("key")
    mount(tmp_path / "secret", {"ca.crt": private_ca(tmp_path / "another").read_text()})
    with pytest.raises(StoreUnavailable, match="not trusted"):
        store.get("key")
    mount(tmp_path / "secret", {"ca.crt": tls_minio.ca.read_text().replace("\n", "\r\n")})
    assert works(store)
    assert works(opened(tls_minio, AWS_CA_BUNDLE=tls_minio.ca.read_text()))


@pytest.mark.parametrize("value", ["/nonexistent/ca.crt", __file__, "-----BEGIN nonsense"])
def test_a_bad_ca_names_its_variable(tls_minio, value):
    with pytest.raises(BadSettings, match="AWS_CA_BUNDLE"):
        opened(tls_minio, AWS_CA_BUNDLE=value).get("key")


@pytest.mark.parametrize(
    ("call", "s3_right", "gcs_right"),
    [
        ("get", "s3:GetObject", "storage.objects.get"),
        ("create", "s3:PutObject", "storage.objects.create"),
        ("list folder", "s3:ListBucket", "storage.objects.list"),
        ("delete", "s3:DeleteObject", "storage.objects.delete"),
    ],
)
@pytest.mark.parametrize("remote", ["minio", "gcs"])
def test_a_denial_names_the_key_and_one_right(remote, proxy, proxied, call, s3_right, gcs_right):
    proxy.fault(403)
    with pytest.raises(AccessDenied) as raised:
        CALLS[call](proxied)
    right = gcs_right if remote == "gcs" else s3_right
    key = "folder/" if "list" in call else "key"
    assert str(raised.value).endswith(f"; allow these credentials {right} for {proxied.url}/{key}")


@pytest.mark.parametrize("remote", ["minio", "gcs"])
def test_a_right_that_the_store_names_is_the_one_given(remote, proxy, proxied):
    said = "<Message>User: x is not authorized to perform: kms:GenerateDataKey on y</Message>"
    s3 = Reply(403, {}, f"<Error><Code>AccessDenied</Code>{said}</Error>".encode())
    gcs = gcs_error(403, "x does not have storage.objects.delete access to the object.")
    proxy.fault(gcs if remote == "gcs" else s3)
    with pytest.raises(AccessDenied, match=r"credentials (kms:Gen|storage\.objects\.delete)"):
        CALLS["put"](proxied)
