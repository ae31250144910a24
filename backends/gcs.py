"""Google Cloud Storage, with generations as versions.

The SDK supplies the endpoint, the credentials and the session, but the few JSON API requests are
made here: its Blob class hides the Date header that ages a lease, and cannot hand over a download
piece by piece. A 404 means NotFound only once a listing has confirmed it.
"""

import io
import json
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import IO, Any
from urllib.parse import quote

import google.auth
import google.auth.exceptions
import requests
import requests.adapters
import urllib3.exceptions

from backends import common, gcs_session, lifecycle
from backends.clock import Clock
from backends.credentials import Credentials
from backends.errors import AccessDenied, Conflict, NotFound
from backends.pacing import Pacer
from backends.store import Download, Entry, StoreUrl, Versioned

_VERSIONED_READS = 3
_CHECK_KEYS = "check GOOGLE_APPLICATION_CREDENTIALS, or the workload's identity"
_NAMED_RIGHT = re.compile(r"\bstorage\.(?:objects|buckets)\.\w+")


class _Multipart:
    """An upload that is streamed, and whose checksum the store verifies before keeping it."""

    def __init__(self, name: str, body: IO[bytes]) -> None:
        self._body = body
        self._size, md5 = common.size_and_md5(body)
        boundary = secrets.token_hex(24)
        self.content_type = f"multipart/related; boundary={boundary}"
        self._head = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n"
            f"{json.dumps({'name': name, 'md5Hash': md5})}\r\n"
            f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        ).encode()
        self._tail = f"\r\n--{boundary}--".encode()

    def __len__(self) -> int:
        return len(self._head) + self._size + len(self._tail)

    def __iter__(self) -> Iterator[bytes]:
        yield self._head
        yield from common.outgoing(self._body)
        yield self._tail


class GcsStore:
    def __init__(
        self,
        url: StoreUrl,
        timeout_s: float,
        clock: Clock | None = None,
        credentials: Credentials | None = None,
    ) -> None:
        self.url = str(url)
        self._where = self.url
        self._objects = f"/storage/v1/b/{url.bucket}/o"
        self._bucket = url.bucket
        self._prefix = f"{url.prefix}/" if url.prefix else ""
        self._timeout_s = timeout_s
        self._credentials = credentials or Credentials()
        self._lock = threading.Lock()
        self._connection: tuple[requests.Session, str] | None = None
        self._connection_stamp: object = None
        self.pacer = Pacer(clock or Clock(), known=True)

    def restic_url(self, folder: str) -> str:
        return f"gs:{self._bucket}:/{self._prefix}{folder}"

    def get(self, key: str, offset: int = 0, length: int | None = None) -> Download:
        span = common.range_header(offset, length)
        reply = self._media(key, span, {}, expected=(404, 416) if span else (404,))
        if reply.status_code == 404:
            raise self._absence(key)
        if reply.status_code == 416:
            return common.empty_download()
        return self._download(reply, offset, length)

    def put(self, key: str, body: IO[bytes]) -> None:
        self._upload(key, body, {})

    def copy(self, source: str, target: str) -> None:
        path = f"{self._path(source)}/copyTo{self._path(target).removeprefix('/storage/v1')}"
        reply = self._request(self._need("create", target), "POST", path, expected=(404,), json={})
        if reply.status_code == 404:
            raise self._absence(source)

    def get_versioned(self, key: str) -> Versioned:
        for _ in range(_VERSIONED_READS):
            described = self._request(
                self._need("get", key), "GET", self._path(key), expected=(404,)
            )
            if described.status_code == 404:
                raise self._absence(key)
            resource = self._resource(described, "storage#object")
            generation = str(resource["generation"])
            # The condition keeps a newer write's bytes from being paired with this generation.
            reply = self._media(key, None, {"ifGenerationMatch": generation}, expected=(404, 412))
            if reply.ok:
                written = datetime.fromisoformat(resource["updated"])
                age_s = common.age_s(described.headers.get("date"), written, rounding_s=0)
                return Versioned(self._download(reply, 0, None).read(), generation, age_s)
        raise common.unavailable(self._where, f"{key} kept changing while it was read")

    def swap(self, key: str, data: bytes, version: str | None, *, hurried: bool = False) -> str:
        with self.pacer.writing(key):
            return self._upload(key, io.BytesIO(data), {"ifGenerationMatch": version or "0"})

    def list(self, prefix: str) -> Iterator[Entry]:
        return self._list(prefix, page_size=1000)

    def delete(self, key: str) -> None:
        self.pacer.wait(key)
        reply = self._request(self._need("delete", key), "DELETE", self._path(key), expected=(404,))
        if reply.status_code == 404:
            self._is_listed(key)  # Raises if the bucket itself is missing.

    def lifecycle(self, folder: str, sample: str) -> lifecycle.Lifecycle:
        need = common.Need("storage.buckets.get", f"gs://{self._bucket}")
        try:
            reply = self._request(need, "GET", self._objects.removesuffix("/o"))
        except AccessDenied:
            return lifecycle.Lifecycle(versioned=None, soft_delete_days=None)
        return lifecycle.from_gcs(self._resource(reply, "storage#bucket"), self._prefix + folder)

    def _need(self, verb: str, key: str) -> common.Need:
        return common.Need(f"storage.objects.{verb}", f"gs://{self._bucket}/{self._prefix}{key}")

    def _path(self, key: str) -> str:
        return f"{self._objects}/{quote(self._prefix + key, safe='')}"

    def _list(self, prefix: str, page_size: int) -> Iterator[Entry]:
        query = {
            "prefix": self._prefix + prefix,
            "maxResults": str(page_size),
            "fields": "kind,nextPageToken,items(name,size,timeCreated)",
        }
        while True:
            reply = self._request(self._need("list", prefix), "GET", self._objects, query)
            page = self._resource(reply, "storage#objects")
            for item in page.get("items", ()):
                made = (
                    datetime.fromisoformat(item["timeCreated"]) if "timeCreated" in item else None
                )
                yield Entry(item["name"].removeprefix(self._prefix), int(item["size"]), made)
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def _is_listed(self, key: str) -> bool:
        # Listings are sorted, so a key comes first among those that it is a prefix of.
        first = next(self._list(key, page_size=1), None)
        return first is not None and first.key == key

    def _absence(self, key: str) -> Exception:
        """The error for a 404, which may mean a missing key or bucket, or a wrong server."""
        if self._is_listed(key):
            return common.unavailable(self._where, f"{key} was not found, yet it is listed")
        return NotFound(key)

    def _media(
        self, key: str, span: str | None, query: dict[str, str], expected: tuple[int, ...]
    ) -> requests.Response:
        return self._request(
            self._need("get", key),
            "GET",
            f"/download{self._path(key)}",
            {"alt": "media", **query},
            expected=expected,
            headers={"Accept-Encoding": "identity", **({"Range": span} if span else {})},
            stream=True,
        )

    def _download(self, reply: requests.Response, offset: int, length: int | None) -> Download:
        def read() -> bytes:
            with self._translated():
                return bytes(reply.raw.read(common.CHUNK_BYTES))

        try:
            if reply.headers.get("content-type", "").startswith("text/html"):
                raise common.unfit(self._where, "it answered with a web page")
            size = common.reply_size(self._where, reply.headers, offset, length)
        except BaseException:
            reply.close()
            raise
        return common.download(self._where, size, read, reply.close)

    def _upload(self, key: str, body: IO[bytes], condition: dict[str, str]) -> str:
        upload = _Multipart(self._prefix + key, body)
        reply = self._request(
            self._need("create", key),
            "POST",
            f"/upload{self._objects}",
            {"uploadType": "multipart", "name": self._prefix + key, **condition},
            expected=(412,) if condition else (),
            headers={"Content-Type": upload.content_type},
            data=upload,
        )
        if reply.status_code == 412:
            raise Conflict(key)
        return str(self._resource(reply, "storage#object")["generation"])

    def _resource(self, reply: requests.Response, kind: str) -> dict[str, Any]:
        try:
            resource = reply.json()
        except ValueError:
            resource = None
        if not isinstance(resource, dict) or resource.get("kind") != kind:
            raise common.unfit(self._where, "its answer is not Cloud Storage's JSON")
        return resource

    def _request(
        self,
        need: common.Need,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        expected: tuple[int, ...] = (),
        **options: Any,
    ) -> requests.Response:
        with self._translated():
            session, endpoint = self._connect()
            reply = session.request(
                method,
                endpoint + path,
                params=query,
                timeout=self._timeout_s,
                allow_redirects=False,
                verify=session.verify,  # or requests would prefer its own variables
                **options,
            )
            if 200 <= reply.status_code < 300:
                return reply
            text = reply.text  # Reading it also frees the connection.
        if reply.status_code in expected:
            return reply
        raise self._from_reply(reply.status_code, text, need)

    def _from_reply(self, status: int, text: str, need: common.Need) -> Exception:
        try:
            message = str(json.loads(text)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            message = ""
        cause = f"HTTP {status}" + (f" ({message})" if message else "")
        # Requests for one object expect their 404, so this one was for the bucket.
        if status == 404 and (message or not text):
            return common.missing_bucket(self._where)
        altered_on_the_way = status == 400 and "MD5" in message
        if status == 429:
            return common.throttled(self._where, cause)
        if status in (408, 409) or (status >= 500 and status != 501) or altered_on_the_way:
            return common.unavailable(self._where, cause)
        if status == 401:
            return common.denied(self._where, cause, _CHECK_KEYS)
        if status == 403:
            named = _NAMED_RIGHT.search(message)  # a replacement also needs the right to delete
            return common.denied(self._where, cause, need.remedy(named[0] if named else None))
        return common.unfit(self._where, cause)

    def _connect(self) -> tuple[requests.Session, str]:
        """Connect at first use, since finding credentials may need the network. Connect again when
        the credentials change.
        """
        stamp = gcs_session.stamp(self._credentials)
        with self._lock:
            if self._connection is None or stamp != self._connection_stamp:
                self._connection = gcs_session.connect(self.url, self._credentials)
                self._connection_stamp = stamp
                self._where = common.at_endpoint(self.url, self._connection[1])
            return self._connection

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (requests.exceptions.InvalidHeader, UnicodeEncodeError) as error:
            raise common.unsendable(self._where, "the Google credentials") from error
        except (
            requests.RequestException,
            urllib3.exceptions.HTTPError,
            google.auth.exceptions.TransportError,
            google.auth.exceptions.TimeoutError,
        ) as error:
            raise common.unavailable(self._where, common.network_cause(error)) from error
        except google.auth.exceptions.GoogleAuthError as error:
            if _is_token_outage(error):
                raise common.unavailable(self._where, common.network_cause(error)) from error
            raise common.denied(self._where, error, _CHECK_KEYS) from error


def _is_token_outage(error: google.auth.exceptions.GoogleAuthError) -> bool:
    """Whether the token service is down. Only some credentials mark that as retryable."""
    return (
        bool(error.retryable)
        or isinstance(error.__cause__, google.auth.exceptions.TransportError)
        or any(code in str(error) for code in ("temporarily_unavailable", "server_error"))
    )
