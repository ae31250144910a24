"""Store URLs as people type them, and the store that each one names."""

import re

from backends.credentials import Credentials
from backends.errors import BadSettings
from backends.store import Store
from backends.store import StoreUrl as StoreUrl

_FORMS = "s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or file:///folder"
# Looser than either provider's rule: old buckets and compatible stores allow more.
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")
_CONTAINER = re.compile(r"(?=.{3,63}$)[a-z0-9]+(-[a-z0-9]+)*")
_AZURE_HOST = re.compile(r"\.(blob|dfs)\.core\.", re.IGNORECASE)
_SERVER_VARIABLES = {
    "s3": "AWS_ENDPOINT_URL",
    "gs": "STORAGE_EMULATOR_HOST",
    "az": "AZURE_STORAGE_SERVICE_ENDPOINT",
}
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")  # AWS reserves these endings for them and their aliases


def parse_store_url(text: str) -> StoreUrl:
    """Parse a store URL. The text is taken literally, with no percent escapes."""
    text = text.strip()

    def refusal(cause: str, remedy: str = f"write {_FORMS}") -> BadSettings:
        may_hold_secret = any(mark in text for mark in "@?=") or text.count(":") > 1
        shown = "" if may_hold_secret or not text else f" {text!r}"
        return BadSettings(f"RIDEALONG_STORE{shown} {cause}; {remedy}")

    scheme, separator, rest = text.partition("://")
    scheme = scheme.lower()
    parts = [part for part in rest.split("/") if part]
    if not text:
        raise refusal("is empty")
    if not text.isprintable():
        raise refusal("holds a character that cannot be printed")
    is_azure_host = scheme not in ("s3", "gs", "file") and parts and _AZURE_HOST.search(parts[0])
    if scheme.startswith("azure:") or is_azure_host:
        raise refusal(
            "is an Azure address or a restic repository, not a store URL",
            "write az://container/prefix, and put the account in AZURE_STORAGE_ACCOUNT",
        )
    if scheme.startswith("s3:") or scheme in ("http", "https"):
        raise refusal(
            "is a server's address or a restic repository, not a store URL",
            "write s3://bucket/prefix, and put the server in AWS_ENDPOINT_URL",
        )
    if not separator:
        raise refusal("has no scheme")
    if scheme not in (*_SERVER_VARIABLES, "file"):
        raise refusal("has an unknown scheme")
    if "." in parts or ".." in parts:
        raise refusal("holds '.' or '..'", "write the path in full")
    if scheme == "file":
        if not rest.startswith("/"):
            raise refusal("is not an absolute folder", "write file:///folder, with three slashes")
        return StoreUrl(scheme, "/" + "/".join(parts), "")
    if not parts or rest.startswith("/"):
        raise refusal("names no bucket")
    if "@" in parts[0] or (":" in parts[0] and "@" in rest):
        raise refusal("holds credentials", "remove them, and set the provider's usual variables")
    if ":" in parts[0]:
        variable = _SERVER_VARIABLES[scheme]
        raise refusal("has a server where the bucket belongs", f"put the server in {variable}")
    if "?" in rest or "#" in rest:
        raise refusal("has options after '?' or '#'", "set them by the provider's usual variables")
    if scheme == "az" and not _CONTAINER.fullmatch(parts[0]):
        raise refusal(
            "has an impossible container name",
            "use 3 to 63 lower-case letters and digits, with single hyphens between them",
        )
    if not _BUCKET.fullmatch(parts[0]):
        raise refusal("has an impossible bucket name", "use letters, digits, '.', '_' and '-'")
    if scheme == "s3" and parts[0].endswith(_DIRECTORY_BUCKETS):
        raise refusal(
            "is an S3 directory bucket (S3 Express One Zone), which can list only whole folders",
            "use a general purpose bucket",
        )
    return StoreUrl(scheme, parts[0], "/".join(parts[1:]))


def open_store(url: StoreUrl, timeout_s: float, credentials: Credentials | None = None) -> Store:
    """Makes no network call. `timeout_s` bounds an attempt's connect and each of its reads.

    Without `credentials`, they come from the process's environment.
    """
    # Each SDK costs about 40 MiB and 0.3 s, so only the chosen one is imported.
    if url.scheme == "s3":
        from backends.s3 import S3Store

        return S3Store(url, timeout_s, credentials)
    if url.scheme == "gs":
        from backends.gcs import GcsStore

        return GcsStore(url, timeout_s, credentials=credentials)
    if url.scheme == "az":
        from backends.azure import AzureStore

        return AzureStore(url, timeout_s, credentials)
    from backends.file import FileStore

    return FileStore(url, timeout_s)
