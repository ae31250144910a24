"""What the process behind `warm` loads once, for all of its forks."""

import functools
import gc
import importlib
import pkgutil

import botocore.session
import typer

from ridealong.cli import app
from tests.support import quick, warm  # noqa: F401

quick.hold_signals()  # a fork inherits this, and so is safe from its first moment
for name in ("backends", "initrestore", "ridealong", "sidecar", "snapshots", "volumes"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)

# typer loads more at its first parse, and botocore reads S3's model for its first client.
typer.main.get_command(app).commands["status"].make_context("status", [])
botocore.session.create_loader = functools.cache(botocore.session.create_loader)
botocore.session.get_session().create_client(
    "s3",
    "us-east-1",
    endpoint_url="http://127.0.0.1:1",
    aws_access_key_id="unused",
    aws_secret_access_key="unused",
)
gc.freeze()
