"""Azure Blob Storage, with ETags as versions.

The SDK finds the account, and signs and sends each request, but the few requests are composed here.
Its own methods repeat a broken download whatever the retry settings say, hold uploads and
downloads in memory, and do not tell a listing's folders from its blobs.
"""

import io
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO
from urllib.parse import quote, unquote
from xml.etree import ElementTree

import requests

from backends import azure_account, azure_errors, common
from backends.azure_account import Account
from backends.azure_errors import Refused
from backends.clock import Clock
from backends.credentials import Credentials
from backends.errors import AccessDenied, BadSettings, Conflict, NotFound, UnfitStore
from backends.lifecycle import Lifecycle
from backends.store import Download, Entry, StoreUrl, Versioned

_ABSENT = "BlobNotFound"
# A create that loses gets 409, and a replacement 412. A lease on the blob also gives 412, but under
# a code of its own, and is no conflict.
_CONDITION_FAILED = ("BlobAlreadyExists", "ConditionNotMet", _ABSENT)
_COPY_POLL_S = 0.2


class _Upload:
    """A streamed body. The SDK sends it again after a 401, which wrote nothing."""

    def __init__(self, body: IO[bytes]) -> None:
        self._body = body
        self._size, self.md5 = common.size_and_md5(body)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[bytes]:
        return common.outgoing(self._body)


class AzureStore:
    def __init__(
        self,
        url: StoreUrl,
        timeout_s: float,
        credentials: Credentials | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.url = str(url)
        self._where = self.url
        self._container = url.bucket
        self._prefix = f"{url.prefix}/" if url.prefix else ""
        self._timeout_s = timeout_s
        self._credentials = credentials or Credentials()
        self._clock = clock or Clock()
        self._lock = threading.Lock()
        self._account: Account | None = None
        self._account_stamp: object = None

    def restic_url(self, folder: str) -> str:
        return f"azure:{self._container}:/{self._prefix}{folder}"

    def restic_variables(self) -> dict[str, str]:
        return self._connect().restic_variables()

    def get(self, key: str, offset: int = 0, length: int | None = None) -> Download:
        span = common.range_header(offset, length)
        try:
            reply = self._get(key, {"x-ms-range": span} if span else {})
        except Refused:
            return common.empty_download()
        return self._download(reply, offset, length)

    def put(self, key: str, body: IO[bytes]) -> None:
        self._put(key, body, {})

    def copy(self, source: str, target: str) -> None:
        need, path = self._need("write", target), self._path(target)
        origin = {"x-ms-copy-source": self._connect().source_url(self._path(source))}
        try:
            reply = self._request(need, "PUT", path, origin, (_ABSENT, azure_errors.NO_SOURCE))
        except Refused:
            raise NotFound(source) from None
        # A copy within an account is usually done at once, but Azure does not promise that.
        deadline = self._clock.monotonic() + self._timeout_s
        while (status := reply.headers.get("x-ms-copy-status")) != "success":
            if status != "pending" or self._clock.monotonic() >= deadline:
                raise common.unavailable(self._where, f"the copy of {source} did not finish")
            self._clock.sleep(_COPY_POLL_S)
            reply = self._request(self._need("read", target), "HEAD", path)

    def get_versioned(self, key: str) -> Versioned:
        reply = self._get(key, {})
        written = common.http_time(reply.headers.get("last-modified"))
        age_s = common.age_s(reply.headers.get("date"), written, rounding_s=1)
        return Versioned(self._download(reply, 0, None).read(), self._version(reply), age_s)

    def swap(self, key: str, data: bytes, version: str | None, *, hurried: bool = False) -> str:
        condition = {"If-None-Match": "*"} if version is None else {"If-Match": version}
        try:
            return self._put(key, io.BytesIO(data), condition)
        except Refused:
            raise Conflict(key) from None

    def list(self, prefix: str) -> Iterator[Entry]:
        need, marker = self._need("read", prefix), ""
        path = f"{self._container}?restype=container&comp=list"
        if start := quote(self._prefix + prefix, safe=""):
            path += f"&prefix={start}"
        while True:
            rest = f"&marker={quote(marker, safe='')}" if marker else ""
            page = self._document(need, path + rest, "EnumerationResults")
            for blob in page.iterfind("Blobs/Blob"):
                # An account with a hierarchical namespace lists its folders too.
                if blob.findtext("Properties/ResourceType") != "directory":
                    yield self._entry(blob)
            # A page may be short or empty, and still not be the last.
            before, marker = marker, page.findtext("NextMarker") or ""
            if not marker:
                return
            if marker == before:
                raise common.unfit(self._where, "it cannot continue a listing")

    def delete(self, key: str) -> None:
        no_object = (_ABSENT, "DirectoryIsNotEmpty")
        with suppress(Refused):
            self._request(self._need("delete", key), "DELETE", self._path(key), {}, no_object)

    def lifecycle(self, folder: str, sample: str) -> Lifecycle:
        """Lifecycle rules are kept by Azure's management API, so they cannot be seen from here."""
        need, kept_days = self._need("read", sample), None
        blob = self._request(need, "HEAD", self._path(sample)).headers
        with suppress(AccessDenied, UnfitStore):
            path = "?restype=service&comp=properties"
            service = self._document(need, path, "StorageServiceProperties")
            is_on = service.findtext("DeleteRetentionPolicy/Enabled") == "true"
            kept_days = int(service.findtext("DeleteRetentionPolicy/Days") or 0) if is_on else 0
        tier = blob.get("x-ms-access-tier")
        return Lifecycle(
            versioned="x-ms-version-id" in blob,
            soft_delete_days=kept_days,
            cold_tier=tier if tier in ("Cool", "Cold") else None,
        )

    def _need(self, verb: str, key: str) -> common.Need:
        return common.Need(f"blobs/{verb}", f"az://{self._container}/{self._prefix}{key}")

    def _path(self, key: str) -> str:
        name = self._prefix + key
        # Azure may store such a name as another, and a listing would then miss it.
        if "\\" in name or "./" in f"{name}/":
            raise BadSettings(
                f"store {self.url} cannot hold {name!r}, since Azure allows no backslash and no "
                "part that ends with a dot; change RIDEALONG_NAME or the prefix in RIDEALONG_STORE"
            )
        return f"{self._container}/{quote(name)}"

    def _entry(self, blob: ElementTree.Element) -> Entry:
        name, size = blob.findtext("Name"), blob.findtext("Properties/Content-Length", "")
        if not name or not size.isdecimal():
            raise common.unfit(self._where, "it listed a blob without its name or length")
        if blob.find("Name[@Encoded='true']") is not None:  # it has a character that XML lacks
            name = unquote(name)
        modified = common.http_time(blob.findtext("Properties/Last-Modified"))
        return Entry(name.removeprefix(self._prefix), int(size), modified)

    def _get(self, key: str, span: Mapping[str, str]) -> requests.Response:
        need, headers = self._need("read", key), {"Accept-Encoding": "identity", **span}
        expected = (_ABSENT, azure_errors.PAST_THE_END) if span else (_ABSENT,)
        try:
            reply = self._request(need, "GET", self._path(key), headers, expected, stream=True)
        except Refused as refusal:
            if refusal.args == (_ABSENT,):
                raise NotFound(key) from None
            raise
        if reply.headers.get("x-ms-meta-hdi_isfolder", "").lower() == "true":
            reply.close()
            raise NotFound(key)
        return reply

    def _download(self, reply: requests.Response, offset: int, length: int | None) -> Download:
        def read() -> bytes:
            with self._translated():
                return bytes(reply.raw.read(common.CHUNK_BYTES))

        try:
            size = common.reply_size(self._where, reply.headers, offset, length)
            if "x-ms-blob-type" not in reply.headers:
                raise common.unfit(self._where, "its answer is not a blob")
        except BaseException:
            reply.close()
            raise
        return common.download(self._where, size, read, reply.close)

    def _put(self, key: str, body: IO[bytes], condition: Mapping[str, str]) -> str:
        """One request, which takes up to 5,000 MiB and leaves no uncommitted blocks behind."""
        upload = _Upload(body)
        headers = {
            "x-ms-blob-type": "BlockBlob",
            "Content-Type": "application/octet-stream",
            "Content-Length": str(len(upload)),
            "Content-MD5": upload.md5,
            **condition,
        }
        need, expected = self._need("write", key), _CONDITION_FAILED if condition else ()
        return self._version(self._request(need, "PUT", self._path(key), headers, expected, upload))

    def _version(self, reply: requests.Response) -> str:
        if not (etag := reply.headers.get("etag")):
            raise common.unfit(self._where, "it gave a blob no ETag")
        return common.strong_etag(etag)

    def _document(self, need: common.Need, path: str, tag: str) -> ElementTree.Element:
        document = azure_errors.xml(self._request(need, "GET", path).content)
        if document.tag != tag:
            raise common.unfit(self._where, "its answer is not Blob Storage's XML")
        return document

    def _request(
        self,
        need: common.Need,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        expected: Collection[str] = (),
        body: _Upload | None = None,
        stream: bool = False,
    ) -> requests.Response:
        account = self._connect()
        with self._translated():
            # requests would send an empty stream in chunks, which Azure refuses.
            reply = account.send(method, path, headers or {}, body or None)
            is_success = 200 <= reply.status_code < 300
            if not (is_success and stream):
                _ = reply.content  # Reading it also frees the connection.
        if not is_success:
            raise azure_errors.from_reply(reply, self._where, account, need, expected)
        return reply

    def _connect(self) -> Account:
        """Connect at first use, and again when the credentials change."""
        stamp = azure_account.stamp(self._credentials)
        with self._lock:
            if self._account is None or stamp != self._account_stamp:
                account = azure_account.connect(self.url, self._credentials, self._timeout_s)
                if self._account and account.endpoint != self._account.endpoint:
                    cause = "the Secret now names another account or endpoint"
                    raise common.denied(self._where, cause, "put the former one back")
                self._account, self._account_stamp = account, stamp
                self._where = common.at_endpoint(self.url, account.endpoint)
            return self._account

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except azure_errors.CAUGHT as error:
            raise azure_errors.translate(error, self._where, self._connect()) from error
