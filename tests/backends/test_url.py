import subprocess
import sys

import pytest

from backends.errors import BadSettings
from backends.url import StoreUrl, parse_store_url


@pytest.mark.parametrize(
    ("text", "parts", "canonical"),
    [
        ("s3://bucket", ("s3", "bucket", ""), "s3://bucket"),
        ("s3://bucket/", ("s3", "bucket", ""), "s3://bucket"),
        (" S3://bucket//a//B/ \n", ("s3", "bucket", "a/B"), "s3://bucket/a/B"),
        ("gs://my_bucket.x/me@home", ("gs", "my_bucket.x", "me@home"), "gs://my_bucket.x/me@home"),
        ("AZ://my-container/a/\n", ("az", "my-container", "a"), "az://my-container/a"),
        ("file:////srv//my data/", ("file", "/srv/my data", ""), "file:///srv/my data"),
    ],
)
def test_urls_as_people_type_them(text, parts, canonical):
    url = parse_store_url(text)
    assert url == StoreUrl(*parts) == parse_store_url(canonical)
    assert str(url) == canonical


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (" ", "is empty"),
        ("/srv/data", "no scheme"),
        ("bucket/prefix", "no scheme"),
        ("azure://bucket", "unknown scheme"),
        ("file://data", "three slashes"),
        ("file://", "three slashes"),
        ("https://example.com/bucket", "AWS_ENDPOINT_URL"),
        ("s3:example.com/bucket", "AWS_ENDPOINT_URL"),
        ("s3:http://example.com/bucket", "AWS_ENDPOINT_URL"),
        ("s3://minio:9000/bucket", "AWS_ENDPOINT_URL"),
        ("https://name.blob.core.windows.net/data?sig=hunter2", "az://container/prefix, and"),
        ("abfss://data@name.dfs.core.windows.net/a", "AZURE_STORAGE_ACCOUNT"),
        ("az://name.blob.core.windows.net/data", "AZURE_STORAGE_ACCOUNT"),
        ("azure:data:/prefix", "AZURE_STORAGE_ACCOUNT"),
        ("AccountName=name;AccountKey=hunter2", "no scheme"),
        ("az://azurite:10000/data", "AZURE_STORAGE_SERVICE_ENDPOINT"),
        ("az://My_Data", "container name"),
        ("s3://", "no bucket"),
        ("s3:///prefix", "no bucket"),
        ("s3://my bucket", "bucket name"),
        ("s3://bucket/a/../b", "'..'"),
        ("file:///srv/..", "'..'"),
        ("s3://bucket/a\nb", "cannot be printed"),
        ("s3://key:hunter2@bucket/prefix", "credentials"),
        ("s3://key:hunter2/more@bucket", "credentials"),
        ("https://key:hunter2@example.com", "AWS_ENDPOINT_URL"),
        ("s3://bucket/prefix?secret=hunter2", "options"),
    ],
)
def test_a_bad_url_gets_its_cause_and_no_secret_back(text, hint):
    with pytest.raises(BadSettings) as refusal:
        parse_store_url(text)
    message = str(refusal.value)
    assert message.startswith("RIDEALONG_STORE")
    assert hint in message
    assert "hunter2" not in message
    assert "\n" not in message


@pytest.mark.parametrize(
    ("url", "loaded"),
    [("file:///x", ""), ("s3://b", "botocore"), ("gs://b", "google.auth"), ("az://box", "azure")],
)
def test_opening_loads_one_sdk_and_uses_no_network(url, loaded):
    script = f"""
import sys
from backends.url import open_store, parse_store_url

def forbid(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event

sys.addaudithook(forbid)
open_store(parse_store_url({url!r}), 1)
print(*(name for name in ("azure", "boto3", "botocore", "google.auth") if name in sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == loaded
