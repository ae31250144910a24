"""Bring .venv up to date with the named files of requirements/, using only the standard library.

The record of what is installed is removed before any change and written after it. An environment
with no record may be half installed, so it is built again.
"""

import fcntl
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
RECORD = VENV / "installed.json"


def main(groups):
    if sys.version_info < (3, 11):  # noqa: UP036 (this is where an older one is turned away)
        sys.exit("ridealong needs Python 3.11 or later; try `make PYTHON=python3.11 ...`")
    # Two makes may run at once.
    fcntl.flock(os.open(ROOT / "requirements", os.O_RDONLY), fcntl.LOCK_EX)
    record = read_record()
    # Scripts in an environment hold its absolute path, so it does not survive a move.
    if record.get("root") != str(ROOT) or not PYTHON.exists():
        record = {"root": str(ROOT)}
        base_python = Path(sys.executable).resolve()  # We may be running from .venv itself.
        change(record, "Creating .venv", [base_python, "-m", "venv", "--clear", VENV])
    for group in groups:
        pins = ROOT / "requirements" / f"{group}.txt"
        install(record, pins, ["--requirement", pins])
    if "run" in groups:
        install(record, ROOT / "pyproject.toml", ["--no-build-isolation", "--editable", ROOT])


def read_record():
    try:
        return json.loads(RECORD.read_text())
    except (OSError, ValueError):
        return {}


def install(record, source, arguments):
    name = str(source.relative_to(ROOT))
    digest = hashlib.sha256(source.read_bytes()).hexdigest()
    if record.get(name) != digest:
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        record[name] = digest
        change(record, f"Installing from {name}", [*pip, "--no-deps", *arguments])


def change(record, title, command):
    print(title, file=sys.stderr, flush=True)
    RECORD.unlink(missing_ok=True)
    if subprocess.run(command).returncode:
        sys.exit(f"{title} failed; put right what is reported above, and run make again")
    RECORD.write_text(json.dumps(record, indent=2))


if __name__ == "__main__":
    main(sys.argv[1:])
