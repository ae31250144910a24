"""`ridealong export`: a copy of a commit, taken without the lease."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from backends.errors import BadSettings
from snapshots.errors import NoSuchSnapshot
from snapshots.history import records
from snapshots.history.catalog import Commit
from snapshots.history.file_list import TOP, FileList, join
from snapshots.history.reader import CommitReader
from snapshots.history.remote import Remote
from snapshots.load.commits import SavedCommits
from snapshots.load.picking import pick
from snapshots.load.unpack import unpack
from snapshots.progress import Progress
from volumes.errors import shown
from volumes.excludes import Excludes
from volumes.volume import PathKey, Volume


@dataclass(frozen=True)
class Filter:
    """Which paths to export, as gitignore patterns that start at the top of the export."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def apply(self, tree: FileList) -> FileList:
        if not (self.include or self.exclude):
            return tree
        several = len(tree.folders[TOP]) > 1
        wanted, unwanted = (
            Excludes(
                [p.removeprefix(".") if p.startswith("./") else p for p in patterns], bare=True
            )
            for patterns in (self.include, self.exclude)
        )
        folders: dict[PathKey, dict[bytes, bytes]] = {TOP: {}}
        pending = [(TOP, not self.include)]
        for folder, taken in pending:
            for name, record in tree.folders[folder].items():
                key, is_folder = join(folder, name), records.is_folder(record)
                path = key if several else key.partition(b"/")[2]
                if path and unwanted.matches(path, is_folder):
                    continue
                takes = taken or bool(path and wanted.matches(path, is_folder))
                if is_folder:
                    pending.append((key, takes))
                if takes and is_folder:
                    folders.setdefault(key, {})
                while (
                    takes
                    and key
                    and key.rpartition(b"/")[2] not in folders.get(key.rpartition(b"/")[0], ())
                ):
                    above, _, last = key.rpartition(b"/")
                    folders.setdefault(above, {})[last], key = tree.folders[above][last], above
        return FileList(folders)


def export(
    remote: Remote,
    folder: Path,
    at: str | datetime | None,
    progress: Progress,
    only: Filter,
    *,
    consistent: bool = False,
) -> Commit:
    target, existed = Volume("export", str(folder.absolute())), folder.exists()
    if existed and not (folder.is_dir() and target.is_empty_even_if_locked(Excludes())):
        raise BadSettings(f"{shown(folder)} is not an empty folder. Export to a new one.")
    saved_commits = SavedCommits(remote)
    commit = pick(saved_commits, at, consistent=consistent)
    folder.mkdir(parents=True, exist_ok=True)
    several = len(commit.volumes) > 1

    def copy(source: CommitReader) -> None:
        file_list = only.apply(source.file_list)
        if only.include and not file_list.totals:
            raise NoSuchSnapshot(
                f"Nothing in commit {commit.id} matches {', '.join(only.include)}. A pattern with "
                "a slash starts at the top of the export."
            )
        target.wipe(Excludes())
        names = map(bytes.decode, file_list.totals)
        targets = {name: f"{target.real}/{name}" if several else target.real for name in names}
        for path in targets.values():
            os.makedirs(path, exist_ok=True)
        unpack(replace(source, file_list=file_list), targets, 0, progress).warn()

    try:
        saved_commits.read(commit, copy)
    except BaseException:
        # A partial copy could be mistaken for a complete one.
        with suppress(OSError):
            target.wipe(Excludes())
            if not existed:
                folder.rmdir()
        raise
    return commit
