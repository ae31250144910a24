"""The package installs and works away from the checkout. Dependencies are borrowed, not fetched."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_outside_the_checkout(tmp_path, source):
    copy, env = tmp_path / "copy", tmp_path / "env"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=copy)
        [requirement] = (copy / "dist").glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", copy]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "copy"]):
            run(*git, *arguments)
        requirement = f"git+{copy.as_uri()}"
    venv.create(env)
    # A folder named in a .pth has its own .pth files ignored, so the checkout stays out of reach.
    [site_packages] = env.glob("lib/python*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(env / "bin/python", "-m", "pip", "install", *offline, requirement, cwd=tmp_path)
    shutil.rmtree(copy)

    (tmp_path / "store").mkdir()
    where = run(env / "bin/python", "-c", "import sidecar; print(sidecar.__file__)", cwd=tmp_path)
    assert where.startswith(str(env))
    settings = os.environ | {
        "RIDEALONG_STORE": f"file://{tmp_path}/store",
        "RIDEALONG_NAME": "app",
        "RIDEALONG_PASSWORD": "test",
        "RIDEALONG_LISTEN": "off",
        "XDG_STATE_HOME": str(tmp_path / "state"),
    }
    ridealong, here = env / "bin/ridealong", {"cwd": tmp_path, "env": settings}
    run(ridealong, "run", "--volumes", "a", "--", "sh", "-c", "echo moved > a/file", **here)
    assert run(ridealong, "run", "--volumes", "b", "--", "cat", "b/file", **here) == "moved\n"
