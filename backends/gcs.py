"""Google Cloud Storage, with generations as versions.

The SDK supplies the endpoint, the credentials and the session, but the few JSON API requests are
made here: its Blob class hides the Date header that ages a lease, and cannot hand over a download
piece by piece. A 404 means NotFound only once a listing has confirmed it.
"""

import io
import json
import os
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
from google.auth.transport.requests import AuthorizedSession, Request
from google.cloud.storage import Client

from backends import common
from backends.clock import Clock
from backends.errors import BadSettings, Conflict, NotFound
from backends.store import Download, Entry, Versioned
from backends.url import StoreUrl

_WRITE_SPACING_S = 1.0  # GCS throttles faster writes to one name.
_VERSIONED_READS = 3
_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_write"]
_DENIED_REMEDY = (
    "check the Google credentials, and that they have roles/storage.objectUser on the bucket"
)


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
        yield from common.pieces(self._body)
        yield self._tail


class GcsStore:
    def __init__(self, url: StoreUrl, timeout_s: float, clock: Clock | None = None) -> None:
        self.url = str(url)
        self._where = self.url
        self._objects = f"/storage/v1/b/{url.bucket}/o"
        self._bucket = url.bucket
        self._prefix = f"{url.prefix}/" if url.prefix else ""
        self._timeout_s = timeout_s
        self._clock = clock or Clock()
        self._lock = threading.Lock()
        self._connection: tuple[requests.Session, str] | None = None
        self._next_swap_at: dict[str, float] = {}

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

    def get_versioned(self, key: str) -> Versioned:
        for _ in range(_VERSIONED_READS):
            described = self._request("GET", self._path(key), expected=(404,))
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
        wait_s = self._next_swap_at.get(key, 0.0) - self._clock.monotonic()
        if wait_s > 0:
            self._clock.sleep(wait_s)
        generation = self._upload(key, io.BytesIO(data), {"ifGenerationMatch": version or "0"})
        with self._lock:
            now = self._clock.monotonic()
            waiting = {name: at for name, at in self._next_swap_at.items() if at > now}
            self._next_swap_at = waiting | {key: now + _WRITE_SPACING_S}
        return generation

    def list(self, prefix: str) -> Iterator[Entry]:
        return self._list(prefix, page_size=1000)

    def delete(self, key: str) -> None:
        if self._request("DELETE", self._path(key), expected=(404,)).status_code == 404:
            self._is_listed(key)  # Raises if it is the bucket that is missing.

    def _path(self, key: str) -> str:
        return f"{self._objects}/{quote(self._prefix + key, safe='')}"

    def _list(self, prefix: str, page_size: int) -> Iterator[Entry]:
        query = {
            "prefix": self._prefix + prefix,
            "maxResults": str(page_size),
            "fields": "kind,nextPageToken,items(name,size,timeCreated)",
        }
        while True:
            page = self._resource(self._request("GET", self._objects, query), "storage#objects")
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
        """A missing key, a missing bucket and a wrong server all answer 404."""
        if self._is_listed(key):
            return common.unavailable(self._where, f"{key} was not found, yet it is listed")
        return NotFound(key)

    def _media(
        self, key: str, span: str | None, query: dict[str, str], expected: tuple[int, ...]
    ) -> requests.Response:
        return self._request(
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
                **options,
            )
            if 200 <= reply.status_code < 300:
                return reply
            text = reply.text  # Reading it also frees the connection.
        if reply.status_code in expected:
            return reply
        raise self._from_reply(reply.status_code, text)

    def _from_reply(self, status: int, text: str) -> Exception:
        try:
            message = str(json.loads(text)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            message = ""
        cause = f"HTTP {status}" + (f" ({message})" if message else "")
        # Requests for one object expect their 404, so this one was for the bucket.
        if status == 404 and (message or not text):
            return common.missing_bucket(self._where)
        altered_on_the_way = status == 400 and "MD5" in message
        if status in (408, 409, 429) or (status >= 500 and status != 501) or altered_on_the_way:
            return common.unavailable(self._where, cause)
        if status in (401, 403):
            return common.denied(self._where, cause, _DENIED_REMEDY)
        return common.unfit(self._where, cause)

    def _connect(self) -> tuple[requests.Session, str]:
        """Made at first use, because finding credentials may need the network."""
        with self._lock:
            if self._connection is None:
                self._connection = self._new_connection()
                self._where = common.at_endpoint(self.url, self._connection[1])
            return self._connection

    def _new_connection(self) -> tuple[requests.Session, str]:
        if endpoint := os.environ.get("STORAGE_EMULATOR_HOST"):
            # Real credentials are neither looked for nor sent to an emulator.
            session = requests.Session()
            endpoint = endpoint if "://" in endpoint else f"http://{endpoint}"
        else:
            credentials, _ = google.auth.default(scopes=_SCOPES)
            try:
                endpoint = Client(project=None, credentials=credentials).api_endpoint
            except ValueError as error:
                raise BadSettings(
                    f"store {self.url} cannot be opened: {common.one_line(error)}; "
                    "correct the Google Cloud settings"
                ) from error
            # Our own transport for tokens has no retries. The one resend that remains follows
            # a 401, which wrote nothing.
            session = AuthorizedSession(credentials, auth_request=Request(), max_refresh_attempts=1)
        adapter = requests.adapters.HTTPAdapter(pool_maxsize=common.MAX_CONNECTIONS, max_retries=0)
        session.mount("https://", adapter)
        session.mount("http://", adapter)
        return session, endpoint.rstrip("/")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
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
            raise common.denied(self._where, error, _DENIED_REMEDY) from error


def _is_token_outage(error: google.auth.exceptions.GoogleAuthError) -> bool:
    """A token service that is down has not refused us. Only some credentials flag that."""
    return (
        bool(error.retryable)
        or isinstance(error.__cause__, google.auth.exceptions.TransportError)
        or any(code in str(error) for code in ("temporarily_unavailable", "server_error"))
    )
