"""Making botocore's S3 client from Credentials."""

import os
from typing import Any

import botocore.session
from botocore import exceptions as sdk
from botocore.config import Config
from botocore.configprovider import ConstantProvider

from backends import common, s3_parsing
from backends.credentials import Credentials, require_token
from backends.errors import BadSettings

_KEY_ID, _SECRET = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
_TOKENS = ("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN")
_CA = "AWS_CA_BUNDLE"
_FILES = {
    "credentials_file": ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    "config_file": ("AWS_CONFIG_FILE", "~/.aws/config"),
}


def stamp(credentials: Credentials) -> object:
    """A value that changes when a new client would have other keys or CAs."""
    files = [*_files(credentials).values(), credentials.get(_CA)]
    return credentials.stamp((_KEY_ID, _SECRET, *_TOKENS, _CA), files)


def _files(credentials: Credentials) -> dict[str, str]:
    return {
        setting: os.path.expanduser(credentials.get(variable) or usual)
        for setting, (variable, usual) in _FILES.items()
    }


def endpoint(credentials: Credentials) -> str | None:
    if (credentials.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS") or "").lower() == "true":
        return None
    return credentials.token("AWS_ENDPOINT_URL_S3") or credentials.token("AWS_ENDPOINT_URL")


def new_client(store: str, credentials: Credentials, timeout_s: float) -> Any:
    config = Config(
        connect_timeout=timeout_s,
        read_timeout=timeout_s,
        # A retry after a lost reply would report a conflict with our own write.
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=common.MAX_CONNECTIONS,
        # Many compatible stores reject the default trailing checksums; we send Content-MD5.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        # An endpoint in the process's environment may be another store's.
        ignore_configured_endpoint_urls=True if endpoint(Credentials()) else None,
    )
    core = botocore.session.get_session()
    core.set_default_client_config(config)  # So that it also bounds the calls to STS.
    settings = {
        **_files(credentials),
        # botocore itself ignores AWS_REGION, which is the one that EKS and most charts set.
        "region": credentials.token("AWS_DEFAULT_REGION") or credentials.token("AWS_REGION"),
        "ca_bundle": credentials.ca_bundle(_CA),
    }
    if profile := credentials.get("AWS_DEFAULT_PROFILE") or credentials.get("AWS_PROFILE"):
        # Setting the profile like the values below would turn off the web identity's variables.
        core.get_component("config_store").set_config_provider("profile", ConstantProvider(profile))
    for name, value in settings.items():
        if value:
            core.set_config_variable(name, value)
    s3_parsing.install(core)
    core.register("before-send.s3.PutObject", _pace)
    _set_keys(core, credentials)
    try:
        # A client made without credentials would never look for them again.
        if core.get_credentials() is None:
            raise sdk.NoCredentialsError
        return core.create_client("s3", config=config, endpoint_url=endpoint(credentials))
    except ValueError as error:
        raise BadSettings(
            f"the AWS settings for store {store} are not valid; check AWS_REGION, and "
            "that AWS_ENDPOINT_URL, if set, looks like https://host:port"
        ) from error


def _pace(request: Any, **_: object) -> None:
    """botocore may read a body to sign it, so an upload limit applies only from here on."""
    if hasattr(request.body, "outgoing"):
        request.body = common.outgoing(request.body)


def _set_keys(core: Any, credentials: Credentials) -> None:
    keys = credentials.keys(_KEY_ID, _SECRET, *_TOKENS)
    for name in (_KEY_ID, *_TOKENS):
        require_token(name, keys[name])
    if keys[_KEY_ID]:
        if not keys[_SECRET]:
            raise sdk.PartialCredentialsError(provider="the settings", cred_var=_SECRET)
        token = next(filter(None, map(keys.get, _TOKENS)), None)
        core.set_credentials(keys[_KEY_ID], keys[_SECRET], token)
    else:  # or botocore would take a blank key from the process's own environment
        core.get_component("credential_provider").remove("env")
