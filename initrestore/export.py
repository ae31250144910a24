"""`ridealong export`: a copy of a commit, taken without the lease."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from backends.errors import BadSettings
from snapshots.archive import Archive
from snapshots.catalog import Commit
from snapshots.disk.excludes import Excludes
from snapshots.disk.volume import Volume
from snapshots.errors import NoSuchSnapshot, shown
from snapshots.progress import Progress
from snapshots.remote import Remote
from snapshots.restic.extract import extract
from snapshots.restic.process import Restic
from snapshots.restic.transaction import Transaction

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Filter:
    """Patterns as in gitignore, from the top of the export."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def within(self, volume: str, commit: Commit) -> "Filter | None":
        """As seen from a volume's top. None if it takes nothing of that volume."""

        def localise(patterns: Sequence[str]) -> list[str]:
            found = []
            for pattern in (p.removeprefix("./").rstrip("/") for p in patterns):
                first, slash, rest = pattern.lstrip("/").partition("/")
                if len(commit.volumes) > 1 and any(v.name == first for v in commit.volumes):
                    found += [f"/{rest or '*'}"] if first == volume else []
                elif len(commit.volumes) > 1 and slash and first == "*":
                    found.append(f"/{rest}")
                elif len(commit.volumes) == 1 or first == "**" or "/" not in pattern:
                    found.append(f"/{pattern.lstrip('/') or '*'}" if slash else pattern or "/*")
            return found

        include = localise(self.include)
        return Filter(include, localise(self.exclude)) if include or not self.include else None

    def flags(self) -> list[str]:
        if not self.include:
            return [f"--exclude={pattern}" for pattern in self.exclude]
        return [f"--include={p}" for p in (*self.include, *(f"!{p}" for p in self.exclude))]


def export(
    remote: Remote,
    restic: Restic,
    folder: Path,
    at: str | datetime | None,
    progress: Progress,
    only: Filter,
) -> Commit:
    target, existed = Volume("export", str(folder.absolute())), folder.exists()
    if existed and not (folder.is_dir() and target.is_empty(Excludes())):
        raise BadSettings(f"{shown(folder)} is not an empty folder. Export to a new one.")
    archive = Archive(remote)
    commit = archive.choose(at)
    if commit.consistency == "fuzzy":
        log.warning("Commit %s is fuzzy: files changed while it was taken.", commit.id)
    folder.mkdir(parents=True, exist_ok=True)
    filters = {v.name: f.flags() for v in commit.volumes if (f := only.within(v.name, commit))}
    several = len(commit.volumes) > 1
    targets = {name: f"{target.real}/{name}" if several else target.real for name in filters}

    def copy(transaction: Transaction) -> None:
        target.wipe(Excludes())
        for path in targets.values():
            os.makedirs(path, exist_ok=True)
        with restic.session(transaction) as session:
            extract(session, commit, targets, progress, filters=filters)

    try:
        archive.read(commit, copy)
        if only.include and not any(map(os.listdir, targets.values())):
            raise NoSuchSnapshot(
                f"Nothing in commit {commit.id} matches {', '.join(only.include)}. A pattern with "
                "a slash starts at the top of the export."
            )
    except BaseException:
        # Half a copy could be taken for a whole one.
        with suppress(OSError):
            target.wipe(Excludes())
            if not existed:
                folder.rmdir()
        raise
    return commit
