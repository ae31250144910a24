"""Finding a storage account and its key in Credentials, and making the SDK's client for it."""

import base64
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast
from urllib.parse import parse_qs

import requests
import requests.adapters
from azure.core.credentials import AzureSasCredential
from azure.core.pipeline.transport import HttpRequest, RequestsTransport
from azure.core.utils import parse_connection_string
from azure.storage.blob import BlobServiceClient

from backends import azure_identity, common
from backends.credentials import Credentials, require_token
from backends.errors import BadSettings

# Fixed, since the SDK's default is at times ahead of Azurite and of some regions.
_API_VERSION = "2023-11-03"
_STRING, _CA = "AZURE_STORAGE_CONNECTION_STRING", "REQUESTS_CA_BUNDLE"
# For each part of a connection string, the Azure CLI's variable and restic's.
_NAMES = ("AZURE_STORAGE_ACCOUNT", "AZURE_ACCOUNT_NAME")
_KEYS = ("AZURE_STORAGE_KEY", "AZURE_ACCOUNT_KEY")
_TOKENS = ("AZURE_STORAGE_SAS_TOKEN", "AZURE_ACCOUNT_SAS")
_ENDPOINT, _SUFFIX = "AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_ENDPOINT_SUFFIX"
_SECRETS = (_STRING, *_KEYS, *_TOKENS, azure_identity.SECRET)
_USUAL_SUFFIX = "core.windows.net"


@dataclass(frozen=True)
class Account:
    client: BlobServiceClient = field(repr=False)
    name: str | None  # a SAS or an identity needs only the endpoint
    source: str  # the variables to check if the account refuses us
    has_key: bool
    sas: str = field(repr=False)

    @property
    def endpoint(self) -> str:
        return str(self.client.url).partition("?")[0].rstrip("/")

    def send(
        self, method: str, path: str, headers: Mapping[str, str], body: Iterable[bytes] | None
    ) -> requests.Response:
        """Returns as soon as the reply's headers have come."""
        headers = {"x-ms-version": _API_VERSION, **headers}
        request = HttpRequest(method, f"{self.endpoint}/{path}", headers, data=cast(Any, body))
        # The SDK has no public way to send a request of one's own.
        sent = self.client._pipeline.run(request, stream=True)
        reply: requests.Response = sent.http_response.internal_response
        return reply

    def source_url(self, path: str) -> str:
        """A key or a token covers the source of a copy too, but a SAS must be repeated."""
        return f"{self.endpoint}/{path}" + (f"?{self.sas}" if self.sas else "")

    def restic_variables(self) -> dict[str, str]:
        """restic always asks https://NAME.blob.SUFFIX, and takes both parts from variables."""
        address = self.endpoint.partition("://")[2]
        name = self.name or address.partition(".")[0]
        suffix = address.removeprefix(f"{name}.blob.")
        if suffix == address:
            suffix = f"@{address}"  # which makes all before it a user's name, and not the host's
        return {_NAMES[1]: name} | ({} if suffix == _USUAL_SUFFIX else {_SUFFIX: suffix})


def stamp(credentials: Credentials) -> object:
    """A value that changes when a new client would have other keys or CAs."""
    names = (*_SECRETS, *azure_identity.ROTATED, _CA)
    return credentials.stamp(names, [credentials.get(azure_identity.CERT), credentials.get(_CA)])


def connect(store: str, credentials: Credentials, timeout_s: float) -> Account:
    """Makes no network call."""
    secrets = credentials.alternatives(*_SECRETS)
    for name in (_STRING, *_KEYS, *_TOKENS):
        require_token(name, secrets[name])
    parts = _parts(secrets[_STRING])
    if is_local := parts.pop("usedevelopmentstorage", "").lower() == "true":
        parts["usedevelopmentstorage"] = "true"  # The SDK knows Azurite's address and key.
    sas_in_endpoint = _locate(parts, credentials)
    if not (is_local or parts.keys() & {"accountname", "blobendpoint"}):
        raise BadSettings(
            f"no storage account is named for store {store}; set {_NAMES[0]} or {_STRING}"
        )
    source, key, sas = _key_or_sas(parts, secrets, sas_in_endpoint)
    transport = _transport(credentials, timeout_s)
    credential: Any = AzureSasCredential(sas) if sas else None
    if key:
        parts["accountkey"] = key
    elif not (sas or is_local):
        source, credential = azure_identity.find(
            credentials, secrets[azure_identity.SECRET], transport
        )
    try:
        client = BlobServiceClient.from_connection_string(
            ";".join(f"{name}={value}" for name, value in parts.items()),
            credential,
            transport=transport,
            retry_total=0,  # A retry after a lost reply would report a conflict with our own write.
            permit_redirects=False,
        )
    except ValueError as error:
        raise BadSettings(
            f"store {store} cannot be opened: {common.one_line(error)}; "
            "correct the account's endpoint, or give a key"
        ) from error
    account = parts.get("accountname") or client.account_name
    return Account(client, account, source, bool(key) or is_local, sas)


def _parts(text: str | None) -> dict[str, str]:
    """A connection string's parts, with their names in lower case."""
    try:
        parts = parse_connection_string(text) if text else {}
    except ValueError:
        raise BadSettings(
            f"{_STRING} is not a list of NAME=VALUE joined by semicolons; "
            "copy it again, whole, and quote it in a shell"
        ) from None
    return {name.strip(): value.strip() for name, value in parts.items()}


def _locate(parts: dict[str, str], credentials: Credentials) -> str:
    """Add the account and its endpoint to `parts`. Returns the SAS that the endpoint ended with."""
    given = {_STRING: parts.get("accountname")} | {n: credentials.token(n) for n in _NAMES}
    names = {variable: name.lower() for variable, name in given.items() if name}
    if len({*names.values()}) > 1:
        raise BadSettings(f"{' and '.join(names)} name different accounts; keep only one")
    for variable, name in names.items():
        if not re.fullmatch(r"[a-z0-9]{3,24}", name):
            raise BadSettings(
                f"{variable} holds no account's name, which is 3 to 24 letters and digits; "
                f"give the name alone, and put an address in {_ENDPOINT}"
            )
        parts["accountname"] = name
    if suffix := parts.get("endpointsuffix") or credentials.token(_SUFFIX):
        parts["endpointsuffix"] = suffix = suffix.strip("./").removeprefix("blob.")
        if not re.fullmatch(r"[\w.-]+(:\d+)?", suffix):
            raise BadSettings(f"the endpoint's suffix is not a domain; write it as {_USUAL_SUFFIX}")
    variable = _STRING if "blobendpoint" in parts else _ENDPOINT
    if not (endpoint := parts.get("blobendpoint") or credentials.token(_ENDPOINT)):
        return ""
    parts["blobendpoint"], _, sas = endpoint.partition("?")
    found = re.fullmatch(r"https?://([\w.:\[\]-]+)(/\w+)?/*", parts["blobendpoint"], re.IGNORECASE)
    # Only an emulator has a path, which is the account. With a container there, every key would be
    # looked for in the wrong place.
    if not found or (found[2] and ".blob." in found[1]):
        raise BadSettings(
            f"the endpoint in {variable} is not an account's address; "
            f"write https://ACCOUNT.blob.{_USUAL_SUFFIX}, without a container"
        )
    return sas


def _key_or_sas(
    parts: dict[str, str], secrets: Mapping[str, str | None], sas_in_endpoint: str
) -> tuple[str, str, str]:
    """The variable that counts, and its key or else its SAS. Both are removed from `parts`."""
    choices = [
        (_STRING, parts.pop("accountkey", None), None),
        (_STRING, None, parts.pop("sharedaccesssignature", None)),
        *((name, secrets[name], None) for name in _KEYS),
        *((name, None, secrets[name]) for name in _TOKENS),
        ("the account's endpoint", None, sas_in_endpoint),
    ]
    for source, key, sas in choices:
        if key:
            try:
                base64.b64decode(key, validate=True)
            except ValueError:
                raise BadSettings(
                    f"the key in {source} is not base64; copy the account's key again, whole"
                ) from None
            if "accountname" not in parts:
                raise BadSettings(f"the key in {source} has no account; set {_NAMES[0]}")
            return source, key, ""
        if sas:
            sas = sas.rpartition("?")[2]  # The portal also offers it as a whole URL.
            if not parse_qs(sas).keys() >= {"sv", "sig"}:
                raise BadSettings(
                    f"the SAS in {source} lacks its version or signature; "
                    "copy it again, whole, and quote it in a shell"
                )
            return source, "", sas
    return _STRING, "", ""


def _transport(credentials: Credentials, timeout_s: float) -> RequestsTransport:
    session = requests.Session()
    adapter = requests.adapters.HTTPAdapter(pool_maxsize=common.MAX_CONNECTIONS, max_retries=0)
    session.mount("https://", adapter)
    session.mount("http://", adapter)
    return RequestsTransport(
        session=session,
        session_owner=False,
        connection_timeout=timeout_s,
        read_timeout=timeout_s,
        connection_verify=credentials.ca_bundle(_CA) or True,
    )
