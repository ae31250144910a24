"""Choosing a Microsoft Entra identity from Credentials, in the order of the SDK's own search.

That search reads only the process's environment, so it would miss a Secret's files.
"""

import os
from typing import Any

from azure.core.credentials import TokenCredential
from azure.core.exceptions import ServiceResponseError
from azure.core.pipeline.transport import RequestsTransport
from azure.identity import (
    AzureAuthorityHosts,
    CertificateCredential,
    ClientSecretCredential,
    DefaultAzureCredential,
    WorkloadIdentityCredential,
)

from backends import common
from backends.credentials import Credentials, require_token
from backends.errors import BadSettings

SECRET, CERT = "AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH"
_CLIENT, _TENANT = "AZURE_CLIENT_ID", "AZURE_TENANT_ID"
_CERT_PASSWORD, _TOKEN_FILE = "AZURE_CLIENT_CERTIFICATE_PASSWORD", "AZURE_FEDERATED_TOKEN_FILE"
ROTATED = (_CLIENT, _TENANT, _CERT_PASSWORD)
_OR_A_KEY = "or give AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN"


def find(
    credentials: Credentials, secret: str | None, transport: RequestsTransport
) -> tuple[str, TokenCredential]:
    """What to check if the identity is refused, and the identity."""

    def setting(name: str) -> str:
        # AKS gives its variables to the process, so a class's Secret lacks them.
        value = credentials.keys(name)[name] or os.environ.get(name, "").strip()
        require_token(name, value)
        return value

    require_token(SECRET, secret)
    client, tenant = setting(_CLIENT), setting(_TENANT)
    certificate, token_file = credentials.token(CERT), setting(_TOKEN_FILE)
    kind = SECRET if secret else CERT if certificate else _TOKEN_FILE if token_file else None
    if kind and not (client and tenant):
        on_aks = ", as the service account's annotation does on AKS" if kind == _TOKEN_FILE else ""
        raise BadSettings(
            f"{kind} is set without {_TENANT if client else _CLIENT}; set that too{on_aks}"
        )
    options: dict[str, Any] = {
        "authority": setting("AZURE_AUTHORITY_HOST") or AzureAuthorityHosts.AZURE_PUBLIC_CLOUD,
        "disable_instance_discovery": True,  # or a private cloud would need the public one
        "transport": transport,
        "retry_total": 0,
        "raw_response_hook": _raise_outage,
    }
    try:
        if secret:
            source = f"{SECRET}, {_CLIENT} and {_TENANT}"
            return source, ClientSecretCredential(tenant, client, secret, **options)
        if certificate:
            password = credentials.keys(_CERT_PASSWORD)[_CERT_PASSWORD]
            chain = bool(credentials.get("AZURE_CLIENT_SEND_CERTIFICATE_CHAIN"))
            options |= {"password": password, "send_certificate_chain": chain}
            source = f"{CERT}, {_CLIENT} and {_TENANT}"
            return source, CertificateCredential(tenant, client, certificate, **options)
        if token_file:
            source = f"{_CLIENT}, and that the identity trusts this pod's service account"
            return source, WorkloadIdentityCredential(
                tenant_id=tenant, client_id=client, token_file_path=token_file, **options
            )
        source = f"the workload's identity or `az login`, {_OR_A_KEY}"
        return source, DefaultAzureCredential(
            managed_identity_client_id=client or None,
            exclude_environment_credential=True,  # or it would take a blank or withdrawn secret
            **options,
        )
    except (ValueError, TypeError, OSError) as error:
        raise BadSettings(
            f"the Azure identity cannot be used: {common.one_line(error)}; "
            f"check {kind or 'AZURE_TOKEN_CREDENTIALS'}, {_TENANT} and AZURE_AUTHORITY_HOST"
        ) from error


def _raise_outage(reply: Any) -> None:
    """The SDK would report a token service that is down as one that has refused us."""
    status = reply.http_response.status_code
    if status in (408, 429) or status >= 500:
        raise ServiceResponseError(f"the token service answered HTTP {status}")
