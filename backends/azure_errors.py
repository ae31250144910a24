"""Turning Azure's replies and its SDK's errors into ours. Only a code ever means a missing blob."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl
from xml.etree import ElementTree

import requests
import urllib3.exceptions
from azure.core import exceptions as sdk

from backends import common
from backends.azure_account import Account

# An OSError comes from requests, or from a workload identity whose token file is missing.
CAUGHT = (sdk.AzureError, urllib3.exceptions.HTTPError, OSError, UnicodeEncodeError)
_NETWORK = (
    sdk.ServiceRequestError,
    sdk.ServiceResponseError,
    requests.RequestException,
    urllib3.exceptions.HTTPError,
)
PAST_THE_END, NO_SOURCE = "InvalidRange", "CannotVerifyCopySource"
_MOST_SKEW = timedelta(minutes=15)  # that Azure allows a request which is signed with a key
_REHYDRATE = "rehydrate the blob, and let no lifecycle rule move these blobs to the archive tier"
_MUTABLE = "use a container with no immutability policy or legal hold, as blobs must be replaced"
# Refusals that no role would cure.
_REMEDIES = {
    "AccountIsDisabled": "enable the storage account or its subscription",
    "AccountRequiresHttps": "give the account's endpoint with https://",
    "AuthorizationSourceIPMismatch": "make a SAS that allows this node's address",
    "BlobArchived": _REHYDRATE,
    "BlobBeingRehydrated": "wait until Azure has rehydrated the blob, which can take 15 hours",
    "BlobImmutableDueToLegalHold": _MUTABLE,
    "BlobImmutableDueToPolicy": _MUTABLE,
    "KeyBasedAuthenticationNotPermitted": "remove the key or SAS, and use an identity",
    "LeaseIdMissing": "break the lease that another program has on the blob",
    "SnapshotsPresent": "delete the snapshots that another program has made of the blob",
}
# Of all that the SDK's search has tried, these are the ones that only the search can find.
_SEARCHED = re.compile(r"^\s*(?:ManagedIdentity|AzureCli)Credential: (.*)", re.MULTILINE)


class Refused(Exception):
    """An error code that the caller said it would interpret."""


def xml(body: bytes) -> ElementTree.Element:
    """The document, or an empty one if the body is not XML."""
    try:
        return ElementTree.fromstring(body)
    except ElementTree.ParseError:
        return ElementTree.Element("")


def translate(error: Exception, store: str, account: Account) -> Exception:
    if common.is_unsendable(error):
        return common.unsendable(store, "the Azure credentials")
    if broken := [cause for cause in _causes(error) if isinstance(cause, _NETWORK)]:
        return common.unavailable(store, common.network_cause(broken[-1]))
    if isinstance(error, OSError):
        return common.denied(store, error, "check AZURE_FEDERATED_TOKEN_FILE")
    cause = str(error).partition("\nContent:")[0]
    if cause.startswith("DefaultAzureCredential failed"):
        cause = " ".join(["no identity was found.", *_SEARCHED.findall(cause)])
    return common.denied(store, cause, f"check {account.source}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or getattr(error, "inner_exception", None)


def from_reply(
    reply: requests.Response,
    store: str,
    account: Account,
    need: common.Need,
    expected: Collection[str],
) -> Exception:
    status, document = reply.status_code, xml(reply.content)
    code = reply.headers.get("x-ms-error-code") or document.findtext("Code") or ""
    # The later lines only identify the request. The error's details may quote a signature.
    message = document.findtext("Message", "").strip().partition("\n")[0]
    cause = f"HTTP {status} {code}".strip() + (f" ({message})" if message else "")
    if status == 416:
        code = PAST_THE_END  # Azurite has another name for it
    if code in expected and (code != NO_SOURCE or status == 404):
        return Refused(code)
    if code in ("ContainerNotFound", "ContainerBeingDeleted"):
        return common.missing_bucket(store)
    if code in _REMEDIES:
        return common.denied(store, f"{cause} for {need.resource}", _REMEDIES[code])
    if status == 429:
        return common.throttled(store, cause)
    altered_on_the_way = status == 400 and "MD5" in message
    if status in (408, 409) or (status >= 500 and status != 501) or altered_on_the_way:
        return common.unavailable(store, cause)
    if status in (401, 403) or code == "InvalidAuthenticationInfo":
        remedy = _about_time(reply, account) or _about_rights(status, code, account, need)
        return common.denied(store, cause, remedy)
    return common.unfit(store, cause)


def _about_time(reply: requests.Response, account: Account) -> str | None:
    """Azure gives a wrong key, a wrong clock and an expired SAS the same code."""
    now = common.http_time(reply.headers.get("date"))
    sent = common.http_time(str(reply.request.headers.get("x-ms-date")))
    if now and sent and account.has_key and abs(now - sent) > _MOST_SKEW:
        return "set this node's clock right"
    terms = dict(parse_qsl(account.sas))
    start, end = _sas_time(terms.get("st", "")), _sas_time(terms.get("se", ""))
    if now and end and end <= now:
        return f"renew the SAS in {account.source}: it expired at {terms['se']}"
    if now and start and start > now:
        return f"correct the SAS in {account.source}: it is not valid until {terms['st']}"
    return None


def _sas_time(text: str) -> datetime | None:
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC)
    return None


def _about_rights(status: int, code: str, account: Account, need: common.Need) -> str:
    if code == "AuthorizationFailure":
        return f"check that the account's firewall admits this node, and check {account.source}"
    if status != 403 or code == "AuthenticationFailed" or account.has_key:
        return f"check {account.source}"
    if account.sas:
        return f"put a SAS in {account.source} that may read, write, delete and list the container"
    return f"{need.remedy(None)}, as the role Storage Blob Data Contributor does"
