"""Earlier releases, from git's history. `make test` must not use this."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Both call themselves 0.1.0.
FORMAT_1 = "6ab40af"  # has the sidecar and the controller
FORMAT_2 = "25ca997"  # has the volume type too, but no raw block claims and no mirror
ALL = (FORMAT_1, FORMAT_2)


def is_in_history(commit):
    asked = ("git", "cat-file", "-e", f"{commit}^{{commit}}")
    return subprocess.run(asked, cwd=ROOT, capture_output=True).returncode == 0


def unpack(commit, folder):
    assert is_in_history(commit), f"This clone lacks {commit}. Run `git fetch --unshallow`."
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(("git", "archive", commit), cwd=ROOT)
    subprocess.run(("tar", "-x", "-C", folder), input=archive, check=True)
    return folder


def command(source):
    """That release's `ridealong`, on today's libraries."""
    return ["env", f"PYTHONPATH={source}", sys.executable, "-P", "-m", "ridealong"]
