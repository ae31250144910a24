"""Commands load only the modules that they need."""

import sys

import pytest

from tests.e2e.conftest import on

LISTING_MODULES = """
import atexit, runpy, sys
atexit.register(lambda: print("\\nmodules:", *sys.modules))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


# The app waits for each import of `restore`.
NOT_FOR_RESTORE = {
    "apscheduler",
    "asyncio",
    "boto3",
    "google",
    "httpx2",
    "lightkube",
    "pathspec",
    "prometheus_client",
    "requests",
    "rich",
    "ruamel",
    "s3transfer",
    "sidecar.maintenance",
    "sidecar.runner",
    "snapshots.maintenance.gc",
    "snapshots.maintenance.verify",
    "watchdog",
}
ONLY_FOR_FLAGS = {"cluster", "pydantic", "ridealong.cli", "typer"}


def list_modules(site):
    site.program = [sys.executable, "-P", "-c", LISTING_MODULES, site.program[-1]]


def modules_of(process):
    modules = process.stdout.rpartition("\nmodules:")[2].split()
    assert "ridealong.settings" in modules
    return set(modules)


def restic_engine_parts(process):
    return {"snapshots.save.restic", "watchdog"} & modules_of(process)


@on("minio")
def test_restore_loads_nothing_that_it_does_not_use(site):
    list_modules(site)
    usual = {"engine": None, "gc_schedule": None, "verify_schedule": None}
    old, new = (site.pod(name, **usual) for name in ("old", "new"))
    old.write({"file": "x"})
    assert not modules_of(old.run("restore")) & (NOT_FOR_RESTORE | ONLY_FOR_FLAGS)
    old.cycle()
    assert not modules_of(new.run("restore")) & (NOT_FOR_RESTORE | ONLY_FOR_FLAGS)
    assert not modules_of(new.run("restore", "--window", "1m")) & NOT_FOR_RESTORE


@pytest.mark.parametrize(
    ("engine", "loaded"), [("native", set()), ("restic", {"snapshots.save.restic", "watchdog"})]
)
@on("file")
def test_only_the_restic_engine_loads_watchdog(site, engine, loaded):
    list_modules(site)
    old, new = (site.pod(name, engine=engine) for name in ("old", "new"))
    old.write({"folder/file": "x"}).run("restore")
    assert restic_engine_parts(old.sidecar().terminate().wait()) == loaded
    assert restic_engine_parts(new.run("restore")) <= loaded
    assert new.texts() == {"folder/file": "x"}
    assert restic_engine_parts(new.run("doctor")) == loaded
