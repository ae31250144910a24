"""Amazon S3 and compatible stores. Only the error code NoSuchKey ever means NotFound."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any
from urllib.parse import urlsplit

import boto3
import botocore.session
import urllib3.exceptions
from botocore import exceptions as sdk
from botocore.config import Config
from botocore.parsers import ResponseParserError

from backends import common
from backends.errors import BadSettings, Conflict, NotFound, UnfitStore
from backends.store import Download, Entry, Versioned
from backends.url import StoreUrl

# Codes that may come with a status, usually 400, that says nothing of their kind.
_TRANSIENT = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IDPCommunicationError",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "XAmzContentSHA256Mismatch",
}
_DENIED = {
    "AccessDenied",
    "AuthorizationHeaderMalformed",
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidIdentityToken",
    "InvalidToken",
    "InvalidTokenId",
    "TokenRefreshRequired",
}
_DENIED_REMEDY = (
    "check the AWS credentials and region, and that they allow "
    "s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject"
)


class _Refused(Exception):
    """An error code that the caller said it would interpret."""


class S3Store:
    def __init__(self, url: StoreUrl, timeout_s: float) -> None:
        self.url = str(url)
        self._where = self.url
        self._bucket = url.bucket
        self._prefix = f"{url.prefix}/" if url.prefix else ""
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._client: Any = None
        self._endpoint_path = ""

    def restic_url(self, folder: str) -> str:
        with self._translated():
            endpoint = urlsplit(self._connect().meta.endpoint_url)
        server = f"{endpoint.scheme}://{endpoint.netloc.rpartition('@')[2]}{endpoint.path}"
        return f"s3:{server.rstrip('/')}/{self._bucket}/{self._prefix}{folder}"

    def get(self, key: str, offset: int = 0, length: int | None = None) -> Download:
        span = common.range_header(offset, length)
        try:
            reply = self._get(key, {"Range": span} if span else {})
        except _Refused:
            return common.empty_download()
        return self._download(reply, offset, length)

    def put(self, key: str, body: IO[bytes]) -> None:
        self._put(key, body, {})

    def get_versioned(self, key: str) -> Versioned:
        reply = self._get(key, {})
        date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
        age_s = common.age_s(date, reply.get("LastModified"), rounding_s=1)
        return Versioned(self._download(reply, 0, None).read(), reply["ETag"], age_s)

    def swap(self, key: str, data: bytes, version: str | None, *, hurried: bool = False) -> str:
        if version is None:
            return self._put(key, io.BytesIO(data), {"IfNoneMatch": "*"})
        # MinIO before September 2025 lets If-Match create a missing key. A HEAD could not tell
        # that from a missing bucket. Comparing versions is left to the store, or the probe
        # would pass one that does not.
        try:
            if not hurried:
                self.get(key, 0, 1).read()
        except NotFound:
            raise Conflict(key) from None
        return self._put(key, io.BytesIO(data), {"IfMatch": version})

    def list(self, prefix: str) -> Iterator[Entry]:
        request = {"Bucket": self._bucket, "Prefix": self._prefix + prefix}
        while True:
            with self._translated():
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
        try:
            with self._translated("NoSuchKey"):
                self._connect().delete_object(Bucket=self._bucket, Key=self._prefix + key)
        except _Refused:
            return

    def _get(self, key: str, options: dict[str, str]) -> Any:
        expected = ("NoSuchKey", "InvalidRange") if options else ("NoSuchKey",)
        try:
            with self._translated(*expected):
                reply = self._connect().get_object(
                    Bucket=self._bucket, Key=self._prefix + key, **options
                )
        except _Refused as refusal:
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
        """Some stores live under a path, but more often it is a bucket's name, pasted with the
        server's. Every key is then looked for in the wrong place, and only listings fail."""
        try:
            next(self.list(key), None)
        except UnfitStore as error:
            raise UnfitStore(
                f"store {self._where} cannot be listed through the endpoint's path "
                f"/{self._endpoint_path}; remove the path from AWS_ENDPOINT_URL"
            ) from error

    def _download(self, reply: Any, offset: int, length: int | None) -> Download:
        body = reply["Body"]

        def read() -> bytes:
            with self._translated():
                return bytes(body.read(common.CHUNK_BYTES))

        try:
            headers = reply["ResponseMetadata"]["HTTPHeaders"]
            size = common.reply_size(self._where, headers, offset, length)
        except BaseException:
            body.close()
            raise
        return common.download(self._where, size, read, body.close)

    def _put(self, key: str, body: IO[bytes], condition: dict[str, str]) -> str:
        size, md5 = common.size_and_md5(body)
        body.seek(0)
        expected = ("PreconditionFailed", "412", "NoSuchKey") if condition else ()
        try:
            with self._translated(*expected):
                reply = self._connect().put_object(
                    Bucket=self._bucket,
                    Key=self._prefix + key,
                    Body=body,
                    ContentLength=size,
                    ContentMD5=md5,
                    **condition,
                )
        except _Refused:
            raise Conflict(key) from None
        if not reply.get("ETag"):
            raise common.unfit(self._where, "it accepted an object without giving an ETag")
        return str(reply["ETag"])

    def _connect(self) -> Any:
        """Made at first use, because finding credentials may need the network."""
        with self._lock:
            if self._client is None:
                self._client = self._new_client()
                endpoint = self._client.meta.endpoint_url
                self._where = common.at_endpoint(self.url, endpoint)
                self._endpoint_path = urlsplit(endpoint).path.strip("/")
            return self._client

    def _new_client(self) -> Any:
        config = Config(
            connect_timeout=self._timeout_s,
            read_timeout=self._timeout_s,
            # A retry after a lost reply would report a conflict with our own write.
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=common.MAX_CONNECTIONS,
            # Many compatible stores reject the default trailing checksums; we send Content-MD5.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        core = botocore.session.get_session()
        core.set_default_client_config(config)  # So that it also bounds the calls to STS.
        session = boto3.Session(botocore_session=core)
        try:
            # A client made without credentials would never look for them again.
            if session.get_credentials() is None:
                raise sdk.NoCredentialsError
            return session.client("s3", config=config)
        except ValueError as error:
            raise BadSettings(
                f"the AWS settings for store {self.url} are not valid; check the region, and "
                "that AWS_ENDPOINT_URL, if set, looks like https://host:port"
            ) from error

    @contextmanager
    def _translated(self, *expected: str) -> Iterator[None]:
        try:
            yield
        except sdk.ClientError as error:
            raise self._from_reply(error.response, expected) from error
        except (
            sdk.ConnectionError,
            sdk.HTTPClientError,
            sdk.IncompleteReadError,
            urllib3.exceptions.HTTPError,
        ) as error:
            raise common.unavailable(self._where, common.network_cause(error)) from error
        except (sdk.CredentialRetrievalError, sdk.MetadataRetrievalError) as error:
            raise common.unavailable(self._where, error) from error
        except (sdk.ParamValidationError, sdk.ProfileNotFound, sdk.ConfigParseError) as error:
            raise BadSettings(
                f"store {self.url} cannot be opened: {common.one_line(error)}; "
                "correct RIDEALONG_STORE or the AWS settings"
            ) from error
        except ResponseParserError as error:
            raise common.unfit(self._where, "its answer is not S3's XML") from error
        except (sdk.BotoCoreError, OSError, RuntimeError) as error:
            # What is left comes from credentials: none, partial, expired, or in a missing file.
            raise common.denied(self._where, error, _DENIED_REMEDY) from error

    def _from_reply(self, reply: Any, expected: tuple[str, ...]) -> Exception:
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = reply.get("Error", {}).get("Code") or str(status)
        message = reply.get("Error", {}).get("Message") or "no reason given"
        cause = f"HTTP {status}{'' if code == str(status) else ' ' + code} ({message})"
        if code in expected:
            return _Refused(code)
        if code == "NoSuchBucket":
            return common.missing_bucket(self._where)
        if code == "NotImplemented" or status == 501:
            return common.unfit(self._where, cause)
        if code in _TRANSIENT or status in (408, 429) or status >= 500:
            return common.unavailable(self._where, cause)
        if code in _DENIED or status in (401, 403):
            return common.denied(self._where, cause, _DENIED_REMEDY)
        return common.unfit(self._where, cause)
