"""What the adapters share, so that streams and failures look the same on every store."""

import base64
import hashlib
import re
import ssl
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import IO
from urllib.parse import urlsplit

from backends.errors import AccessDenied, BadSettings, MissingBucket, StoreUnavailable, UnfitStore
from backends.pacing import SPACING_S
from backends.store import Download

CHUNK_BYTES = 256 * 1024
MAX_CONNECTIONS = 32
OUTAGE_REMEDY = "check that the store is up and can be reached from here"
# Error texts may quote a credential. Each pattern also hides the rest of its line.
_CREDENTIAL = re.compile(
    r"(AWS4-[A-Z0-9-]+ |\bCredential=|\bSignature=|\bBearer |\bAuthorization['\"]?[:=]"
    r"|\bSharedKey |\bAccountKey=|SharedAccessSignature=|(\b|%26|%3F)sig(=|%3D)"
    r"|client_(secret|assertion)['\"]?[:=]"
    r"|security-token['\"]?[:=]|(access|refresh|id)_token['\"]?[:=]|header value:? b?['\"]).*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Need:
    """The permission that one request needs, and the resource that it applies to."""

    right: str
    resource: str

    def remedy(self, named_right: str | None) -> str:
        return f"allow these credentials {named_right or self.right} for {self.resource}"


def unavailable(store: str, cause: object) -> StoreUnavailable:
    return StoreUnavailable(f"store {store} is unavailable: {one_line(cause)}; {OUTAGE_REMEDY}")


def throttled(store: str, cause: object) -> StoreUnavailable:
    error = unavailable(store, cause)
    error.retry_after_s = SPACING_S
    return error


def is_unsendable(error: BaseException) -> bool:
    """Whether the HTTP library refused a header, which only a bad credential can cause."""
    return isinstance(error, UnicodeEncodeError) or any(
        words in str(error) for words in ("header value", "'latin-1' codec")
    )


def unsendable(store: str, source: str) -> BadSettings:
    return BadSettings(
        f"a key or token for store {store} holds a line break or another character that cannot "
        f"be sent; correct it in {source}"
    )


def denied(store: str, cause: object, remedy: str) -> AccessDenied:
    return AccessDenied(f"access to store {store} is denied: {one_line(cause)}; {remedy}")


def missing_bucket(store: str) -> MissingBucket:
    bucket = "container" if store.startswith("az:") else "bucket"
    return MissingBucket(
        f"the {bucket} of store {store} does not exist; "
        "create it, or correct RIDEALONG_STORE or the endpoint"
    )


def unfit(store: str, cause: object) -> UnfitStore:
    return UnfitStore(
        f"store {store} cannot be used: {one_line(cause)}; "
        "check that the endpoint is the store's API and that it supports conditional writes"
    )


def one_line(cause: object) -> str:
    return without_credentials(" ".join(str(cause).split()))[:300].rstrip(".")


def without_credentials(text: str) -> str:
    return _CREDENTIAL.sub("[hidden]", text)


def at_endpoint(store: str, endpoint: str) -> str:
    """The store and its server, since a wrong server is a common fault. Omits any password."""
    return f"{store} at {urlsplit(endpoint).netloc.rpartition('@')[2]}"


def network_cause(error: BaseException) -> str:
    """The innermost cause, such as "Connection refused", without the SDK's wrapping."""
    for _ in range(10):
        if isinstance(error, TimeoutError):
            return "timed out"
        if isinstance(error, ssl.SSLCertVerificationError):
            return (
                f"its certificate is not trusted ({error.verify_message}). "
                "If a private CA signed it, add that CA to the Secret as ca.crt"
            )
        inner = error.__cause__ or error.__context__
        if inner is None:
            break
        error = inner
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or type(error).__name__


def pieces(body: IO[bytes]) -> Iterator[bytes]:
    body.seek(0)
    while piece := body.read(CHUNK_BYTES):
        yield piece


def outgoing(body: IO[bytes]) -> Iterator[bytes]:
    """The pieces to send, which come no faster than the body's upload limit, if it has one."""
    return body.outgoing() if hasattr(body, "outgoing") else pieces(body)


def size_and_md5(body: IO[bytes]) -> tuple[int, str]:
    """The size and checksum that let a store refuse a truncated or altered upload."""
    size, digest = 0, hashlib.md5(usedforsecurity=False)
    for piece in pieces(body):
        size += len(piece)
        digest.update(piece)
    return size, base64.b64encode(digest.digest()).decode()


def download(
    store: str,
    size: int,
    read: Callable[[], bytes],
    close: Callable[[], object],
    allow_large_pieces: Callable[[], None] = lambda: None,
) -> Download:
    """Exactly `size` bytes from `read`, which returns b"" at its end."""

    def stream() -> Generator[bytes, None, None]:
        try:
            yield b""
            left = size
            while left:
                piece = read()[:left]
                if not piece:
                    raise unavailable(store, f"a download ended {left} bytes short")
                left -= len(piece)
                yield piece
        finally:
            close()

    chunks = stream()
    next(chunks)  # Closing a generator that never started would skip its `finally`.
    return Download(size, chunks, allow_large_pieces)


def empty_download() -> Download:
    return download("", 0, lambda: b"", lambda: None)


def range_header(offset: int, length: int | None) -> str | None:
    if length is None:
        return f"bytes={offset}-" if offset else None
    # HTTP has no empty range, and the request must still show whether the key exists.
    return f"bytes={offset}-{offset + max(length, 1) - 1}"


def reply_size(store: str, headers: Mapping[str, str], offset: int, length: int | None) -> int:
    """Check that a reply starts at `offset`, and return how many of its bytes to deliver."""
    if not headers.get("content-length", "").isdecimal():
        raise unfit(store, "it sent an object without its length")
    if offset and not headers.get("content-range", "").startswith(f"bytes {offset}-"):
        raise unfit(store, "it ignored the range of a download")
    size = int(headers["content-length"])
    return size if length is None else min(size, length)


def age_s(date_header: str | None, written: datetime | None, rounding_s: float) -> float | None:
    """An object's age. Both times come from the store, so this node's clock plays no part."""
    if (now := http_time(date_header)) is None or written is None:
        return None
    elapsed = now - written.replace(tzinfo=written.tzinfo or UTC)
    return max(0.0, elapsed.total_seconds() - rounding_s)


def http_time(text: str | None) -> datetime | None:
    try:
        time = parsedate_to_datetime(text or "")
    except ValueError:
        return None
    return time.replace(tzinfo=time.tzinfo or UTC)


def strong_etag(etag: str) -> str:
    """The ETag without the weak mark, which a compressing proxy adds and the store lacks."""
    bare = etag.removeprefix("W/").strip('"')
    return f'"{bare}"'
