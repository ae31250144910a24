"""`inject`: reading a manifest and printing the injected one."""

import sys
from collections.abc import Mapping
from pathlib import Path

from backends.errors import BadSettings
from cluster.inject.documents import inject_all
from cluster.inject.request import Defaults
from cluster.manifest.files import rewrite
from ridealong import logs, values
from ridealong.settings import Settings
from volumes.host.version import version

# Stand-ins for what a pod gets from its Secret and from inject itself.
_THE_REST = {
    "RIDEALONG_STORE": "s3://bucket",
    "RIDEALONG_NAME": "stand.in",
    "RIDEALONG_PASSWORD": "password",
    "RIDEALONG_VOLUMES": "stand.in=/ridealong/volumes/any",
    "RIDEALONG_STATE_DIR": "/ridealong/state",
}


def check_variables(variables: Mapping[str, str]) -> None:
    """Check the variables as the sidecar will."""
    settings = Settings({}, _THE_REST | dict(variables))
    settings.config()
    settings.patience_s()
    settings.throttle()
    settings.log_level()
    settings.seed()
    settings.schedule()
    settings.hooks()
    if settings.store_url().scheme == "file":
        raise BadSettings(
            "RIDEALONG_STORE: a folder cannot follow a pod. Use s3://, gs:// or az://."
        )


def defaults(image: str | None) -> Defaults:
    return Defaults(image, f"ridealong:{version()}", check_variables, values.duration)


def inject(settings: Settings, file: str, flags: Mapping[str, str]) -> None:
    """Print nothing unless every workload could be injected."""
    data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    image = settings.environ.get("RIDEALONG_IMAGE", "").strip() or None
    warnings: list[str] = []
    result = rewrite(
        data, lambda documents: inject_all(documents, flags, defaults(image), warnings.append)
    )
    for warning in warnings:
        logs.warn_plainly(warning)
    sys.stdout.buffer.write(result)
    sys.stdout.buffer.flush()
