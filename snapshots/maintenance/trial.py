"""Restoring a commit into a folder that is then thrown away."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from backends.errors import DiskFull
from snapshots.history.reader import CommitReader
from snapshots.load.unpack import unpack
from snapshots.progress import Progress
from volumes.errors import shown
from volumes.excludes import Excludes
from volumes.volume import Volume

log = logging.getLogger(__name__)

_SPARE_BYTES = 256 << 20  # a trial must not fill a disk that the app shares


@contextmanager
def trial_folder(parent: Path) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="ridealong-trial-", dir=parent))
    try:
        yield folder
    finally:
        try:
            _remove(folder)
        except OSError as error:
            log.warning("Remove the trial's folder %s yourself: %s.", shown(folder), error.strerror)
        except BaseException:  # a signal came in the middle of it
            _remove(folder)
            raise


def _remove(folder: Path) -> None:
    Volume("trial", str(folder)).wipe(Excludes())
    folder.rmdir()


def restore_for_trial(source: CommitReader, folder: Path, progress: Progress) -> int:
    """Lay the commit out as `export` does, and return how many entries were left out."""
    volumes = source.commit.volumes
    Volume("trial", str(folder)).wipe(Excludes())  # a prune may have made us start over
    needed = sum(volume.data_bytes for volume in volumes) + _SPARE_BYTES
    if shutil.disk_usage(folder).free < needed:
        raise DiskFull(
            f"A trial restore needs {needed >> 20} MiB free in {shown(folder)}. Make room, or "
            "verify without one."
        )
    targets = {v.name: f"{folder}/{v.name}" if len(volumes) > 1 else str(folder) for v in volumes}
    for path in targets.values():
        os.makedirs(path, exist_ok=True)
    # What this process may not make or set says nothing about the history.
    differences = unpack(source, targets, 0, progress, trial=True)
    for found in differences.listed:
        if found.kind == "missing":
            log.info("In the trial restore, %s %s.", found.path, found.cause)
    return differences.counts["missing"]
