"""`ridealong export`: a copy of a commit, taken without the lease."""

import logging
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from backends.errors import BadSettings
from snapshots.archive import Archive
from snapshots.catalog import Commit
from snapshots.disk.excludes import Excludes
from snapshots.disk.volume import Volume
from snapshots.errors import shown
from snapshots.progress import Progress
from snapshots.remote import Remote
from snapshots.restic.extract import extract
from snapshots.restic.process import Restic

log = logging.getLogger(__name__)


def export(
    remote: Remote, restic: Restic, folder: Path, at: str | datetime | None, progress: Progress
) -> Commit:
    target, existed = Volume("export", str(folder.absolute())), folder.exists()
    if existed and not (folder.is_dir() and target.is_empty(Excludes())):
        raise BadSettings(f"{shown(folder)} is not an empty folder. Export to a new one.")
    archive = Archive(remote)
    commit = archive.choose(at)
    if commit.consistency == "fuzzy":
        log.warning("Commit %s is fuzzy: files changed while it was taken.", commit.id)
    folder.mkdir(parents=True, exist_ok=True)
    several = len(commit.volumes) > 1
    targets = {
        v.name: f"{target.real}/{v.name}" if several else target.real for v in commit.volumes
    }
    try:
        with restic.session(archive.begin(commit)) as session:
            extract(session, commit, targets, progress)
    except BaseException:
        # Half a copy could be taken for a whole one.
        with suppress(OSError):
            target.wipe(Excludes())
            if not existed:
                folder.rmdir()
        raise
    return commit
