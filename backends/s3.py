"""Amazon S3 and compatible stores."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any
from urllib.parse import urlsplit

from backends import common, lifecycle, s3_client, s3_errors
from backends.clock import Clock
from backends.credentials import Credentials
from backends.errors import AccessDenied, Conflict, NotFound, UnfitStore
from backends.pacing import Pacer
from backends.s3_errors import Refused
from backends.store import Download, Entry, StoreUrl, Versioned

_LARGE_PIECE_BYTES = 16 << 20
_NO_RULES = "NoSuchLifecycleConfiguration"
_R2 = ".r2.cloudflarestorage.com"


class S3Store:
    def __init__(
        self,
        url: StoreUrl,
        timeout_s: float,
        credentials: Credentials | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.url = str(url)
        self._where = self.url
        self._bucket = url.bucket
        self._prefix = f"{url.prefix}/" if url.prefix else ""
        self._timeout_s = timeout_s
        self._credentials = credentials or Credentials()
        self._lock = threading.Lock()
        self._client: Any = None
        self._client_stamp: object = None
        self._endpoint_path = ""
        self._quotes_etags: bool | None = None  # in If-Match; None until a swap has shown it
        self.pacer = Pacer(
            clock or Clock(), known=_R2 in (s3_client.endpoint(self._credentials) or "")
        )

    def restic_url(self, folder: str) -> str:
        with self._translated("s3:ListBucket", folder):
            endpoint = urlsplit(self._connect().meta.endpoint_url)
        server = f"{endpoint.scheme}://{endpoint.netloc.rpartition('@')[2]}{endpoint.path}"
        return f"s3:{server.rstrip('/')}/{self._bucket}/{self._prefix}{folder}"

    def get(self, key: str, offset: int = 0, length: int | None = None) -> Download:
        span = common.range_header(offset, length)
        try:
            reply = self._get(key, {"Range": span} if span else {})
        except Refused:
            return common.empty_download()
        return self._download(key, reply, offset, length)

    def put(self, key: str, body: IO[bytes]) -> None:
        self._put(key, body, {})

    def copy(self, source: str, target: str) -> None:
        origin = {"Bucket": self._bucket, "Key": self._prefix + source}
        try:
            with self._translated("s3:PutObject", target, "NoSuchKey"):
                self._connect().copy_object(
                    Bucket=self._bucket, Key=self._prefix + target, CopySource=origin
                )
        except Refused:
            raise NotFound(source) from None

    def get_versioned(self, key: str) -> Versioned:
        reply = self._get(key, {})
        date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
        age_s = common.age_s(date, reply.get("LastModified"), rounding_s=1)
        version = common.strong_etag(reply["ETag"])
        return Versioned(self._download(key, reply, 0, None).read(), version, age_s)

    def swap(self, key: str, data: bytes, version: str | None, *, hurried: bool = False) -> str:
        # MinIO before September 2025 lets If-Match create a missing key. A HEAD could not tell
        # that from a missing bucket. Comparing versions is left to the store, or the probe
        # would pass one that does not.
        try:
            if version is not None and not hurried:
                self.get(key, 0, 1).read()
            with self.pacer.writing(key):
                if version is None:
                    return self._put(key, io.BytesIO(data), {"IfNoneMatch": "*"})
                return self._replace(key, data, version)
        except NotFound:
            raise Conflict(key) from None

    def _replace(self, key: str, data: bytes, version: str) -> str:
        """HTTP wants the ETag in quotes, but Ceph, Hetzner and DigitalOcean match it only bare."""

        def put(quoted: bool) -> str:
            etag = version if quoted else version.strip('"')
            written = self._put(key, io.BytesIO(data), {"IfMatch": etag})
            self._quotes_etags = quoted
            return written

        quoted = self._quotes_etags is not False
        try:
            return put(quoted)
        except Conflict:
            # Try the other form only if the refusal was wrong, because a strict server may treat a
            # bare ETag as no condition at all.
            if self._quotes_etags or self.get_versioned(key).version != version:
                raise
        return put(not quoted)

    def list(self, prefix: str) -> Iterator[Entry]:
        request = {"Bucket": self._bucket, "Prefix": self._prefix + prefix}
        while True:
            with self._translated("s3:ListBucket", prefix):
                page = self._connect().list_objects_v2(**request)
            # botocore reads any well-formed page, such as a web console's, as an empty listing.
            if "IsTruncated" not in page:
                raise common.unfit(self._where, "its answer is not an S3 listing")
            for item in page.get("Contents", ()):
                key = item["Key"].removeprefix(self._prefix)
                yield Entry(key, item["Size"], item.get("LastModified"))
            if not page["IsTruncated"]:
                return
            token = page.get("NextContinuationToken")
            if not token or token == request.get("ContinuationToken"):
                raise common.unfit(self._where, "it cannot continue a listing")
            request["ContinuationToken"] = token

    def delete(self, key: str) -> None:
        self.pacer.wait(key)
        try:
            with self._translated("s3:DeleteObject", key, "NoSuchKey"):
                self._connect().delete_object(Bucket=self._bucket, Key=self._prefix + key)
        except Refused:
            return

    def lifecycle(self, folder: str, sample: str) -> lifecycle.Lifecycle:
        reply = self._get(sample, {})
        reply["Body"].close()
        # An object shows its version to credentials that may not ask the bucket.
        versioned = reply.get("VersionId", "null") != "null"
        rules = None
        with suppress(AccessDenied, UnfitStore):
            try:
                with self._translated("s3:GetLifecycleConfiguration", "", _NO_RULES):
                    found = self._connect().get_bucket_lifecycle_configuration(Bucket=self._bucket)
                rules = found.get("Rules", [])
            except Refused:
                rules = []
        return lifecycle.from_s3(versioned, rules, self._prefix + folder)

    def _get(self, key: str, options: dict[str, str]) -> Any:
        expected = ("NoSuchKey", "InvalidRange") if options else ("NoSuchKey",)
        try:
            with self._translated("s3:GetObject", key, *expected):
                reply = self._connect().get_object(
                    Bucket=self._bucket, Key=self._prefix + key, **options
                )
        except Refused as refusal:
            if refusal.args != ("NoSuchKey",):
                raise
            if self._endpoint_path:
                self._require_listing(key)
            raise NotFound(key) from None
        if not reply.get("ETag"):
            reply["Body"].close()
            raise common.unfit(self._where, "it sent an object without an ETag")
        return reply

    def _require_listing(self, key: str) -> None:
        """Raise if the endpoint has a path through which the bucket cannot be listed.

        Some stores do live under a path, but more often the path is a bucket's name pasted in by
        mistake. Every key is then looked for in the wrong place, and only listings fail.
        """
        try:
            next(self.list(key), None)
        except UnfitStore as error:
            raise UnfitStore(
                f"store {self._where} cannot be listed through the endpoint's path "
                f"/{self._endpoint_path}; remove the path from AWS_ENDPOINT_URL"
            ) from error

    def _download(self, key: str, reply: Any, offset: int, length: int | None) -> Download:
        body, piece_bytes = reply["Body"], common.CHUNK_BYTES

        def allow_large_pieces() -> None:
            nonlocal piece_bytes
            piece_bytes = max(piece_bytes, min(size, _LARGE_PIECE_BYTES))

        def read() -> bytes:
            with self._translated("s3:GetObject", key):
                return bytes(body.read(piece_bytes))

        try:
            headers = reply["ResponseMetadata"]["HTTPHeaders"]
            size = common.reply_size(self._where, headers, offset, length)
        except BaseException:
            body.close()
            raise
        return common.download(self._where, size, read, body.close, allow_large_pieces)

    def _put(self, key: str, body: IO[bytes], condition: dict[str, str]) -> str:
        size, md5 = common.size_and_md5(body)
        body.seek(0)
        expected = ("PreconditionFailed", "412", "NoSuchKey") if condition else ()
        try:
            with self._translated("s3:PutObject", key, *expected):
                reply = self._connect().put_object(
                    Bucket=self._bucket,
                    Key=self._prefix + key,
                    Body=body,
                    ContentLength=size,
                    ContentMD5=md5,
                    **condition,
                )
        except Refused as refusal:
            raise (NotFound if refusal.args == ("NoSuchKey",) else Conflict)(key) from None
        if not reply.get("ETag"):
            raise common.unfit(self._where, "it accepted an object without giving an ETag")
        return common.strong_etag(reply["ETag"])

    def _connect(self) -> Any:
        """Connect at first use, since finding credentials may need the network. Connect again when
        the credentials change.
        """
        stamp = s3_client.stamp(self._credentials)
        with self._lock:
            if self._client is None or stamp != self._client_stamp:
                self._client = s3_client.new_client(self.url, self._credentials, self._timeout_s)
                self._client_stamp = stamp
                endpoint = self._client.meta.endpoint_url
                self._where = common.at_endpoint(self.url, endpoint)
                self._endpoint_path = urlsplit(endpoint).path.strip("/")
            return self._client

    @contextmanager
    def _translated(self, right: str, key: str, *expected: str) -> Iterator[None]:
        try:
            yield
        except s3_errors.CAUGHT as error:
            need = common.Need(right, f"s3://{self._bucket}/{self._prefix}{key}")
            raise s3_errors.translate(error, self._where, need, expected) from error
