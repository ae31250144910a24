"""Making one folder equal another with rsync, for `migrate`."""

import logging
import os
import re
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from backends.errors import DiskFull
from volumes.errors import FileError, shown

log = logging.getLogger(__name__)

_EXACTLY = (
    *("--archive", "--hard-links", "--acls", "--xattrs", "--sparse", "--numeric-ids"),
    *("--delete-before", "--modify-window=-1", "--no-human-readable"),
)
# Only the changed blocks are then written, and so saved, and a large file needs no room for two.
_IN_PLACE = ("--inplace", "--no-whole-file")
_SOME_FILES_FAILED = (23, 24)  # as when they change or vanish under the copy
_LOST_AND_FOUND = "lost+found"
_PROGRESS = re.compile(r"\s*(\d+)\s+\d+%")


@dataclass(frozen=True)
class FolderCopy:
    """`label` names the source in messages."""

    label: str
    source: str
    target: str

    def survey(self) -> int:
        """Return the source's size. Raises if it holds anything that this user cannot read."""
        total, others = 0, []
        for path, found in self._entries(self.source):
            if stat.S_ISREG(found.st_mode):
                total += found.st_size
                if not os.access(full := f"{self.source}/{path}", os.R_OK) and os.path.exists(full):
                    raise self._unreadable(path)
            if os.geteuid() not in (0, found.st_uid):
                others.append(path)
        if others:
            log.warning(
                "In %s, %d entries of other users, such as %s, will belong to user %d.",
                *(self.label, len(others), shown(others[0]), os.geteuid()),
            )
        return total

    def update(self, advance: Callable[[int], None] = lambda _: None) -> None:
        """Copy the files whose size or time differs. The source may be changing."""
        self._split_links()
        self._rsync(*_IN_PLACE, "--info=progress2", advance=advance)

    def finish(self) -> None:
        """Copy what is left of a source at rest, and compare every byte."""
        self.update()
        if self.differences():  # as after a write through a mapping, which may move no time
            errors = self._rsync("--checksum")[1]
            if left := self.differences():
                raise FileError(
                    f"The copy of {self.label} differs in {len(left)} entries, such as "
                    f"{left[0]}. Is something still writing there? {errors}".strip()
                )

    def differences(self) -> list[str]:
        lines, errors = self._rsync("--checksum", "--dry-run", "--out-format=%i %n")
        if errors:
            raise FileError(f"{self.label} cannot be compared with its copy: {errors}")
        paths = [line.split(maxsplit=1)[-1] for line in lines]
        # Only root can set the times and the mode of a volume's top.
        return [path for path in paths if path != "./" or not os.geteuid()]

    def _unreadable(self, path: str) -> FileError:
        return FileError(
            f"User {os.geteuid()} cannot read {shown(path)} in {self.label}. Give --run-as-user "
            "a user who can."
        )

    @property
    def _skips_lost_and_found(self) -> bool:
        """It belongs to the old file system, unless fsck has put something there."""
        try:
            return not os.listdir(f"{self.source}/{_LOST_AND_FOUND}")
        except OSError as error:
            return isinstance(error, PermissionError)

    def _entries(self, top: str) -> Iterator[tuple[str, os.stat_result]]:
        waiting, skipped = [""], self._skips_lost_and_found and _LOST_AND_FOUND
        while waiting:
            folder = waiting.pop()
            try:
                names = os.listdir(f"{top}/{folder}")
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:
                raise self._unreadable(folder or ".") from None
            for path in (folder + name for name in names if folder + name != skipped):
                with suppress(FileNotFoundError, NotADirectoryError):
                    found = os.lstat(f"{top}/{path}")
                    if stat.S_ISDIR(found.st_mode):
                        waiting.append(f"{path}/")
                    yield path, found

    def _split_links(self) -> None:
        """rsync neither breaks nor reports a hard link that only the copy still has."""
        sources: dict[int, int] = {}
        for path, found in self._entries(self.target):
            if found.st_nlink > 1 and not stat.S_ISDIR(found.st_mode):
                with suppress(FileNotFoundError, NotADirectoryError):
                    source = os.lstat(f"{self.source}/{path}").st_ino
                    if sources.setdefault(found.st_ino, source) != source:
                        os.unlink(f"{self.target}/{path}")

    def _rsync(
        self, *flags: str, advance: Callable[[int], None] = lambda _: None
    ) -> tuple[list[str], str]:
        """Return its output, and its first complaint if some files failed."""
        # The node labels the new volume itself, and only root may set more than `user` attributes.
        attributes = ("-x! user.*",) if os.geteuid() else ("-x system.*", "-x security.selinux")
        rules = [*attributes, *[f"- /{_LOST_AND_FOUND}"] * self._skips_lost_and_found]
        command = ["rsync", *_EXACTLY, *flags, *(f"--filter={rule}" for rule in rules)]
        lines = []
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(
                [*command, f"{self.source}/", f"{self.target}/"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={"PATH": os.environ["PATH"], "LC_ALL": "C"},  # odd names come out escaped
                text=True,
            ) as rsync,
        ):
            try:
                for line in rsync.stdout or ():
                    if progress := _PROGRESS.match(line):
                        advance(int(progress[1]))
                    else:
                        lines.append(line.rstrip("\n"))
                code = rsync.wait()
            finally:
                rsync.terminate()
            errors.seek(0)
            said = shown(errors.read().replace(b"\n", b" "))
        if "No space left on device" in said:
            raise DiskFull(
                f"{self.label} does not fit in its new volume. Run `migrate --abort`, and migrate "
                "with a larger --size."
            )
        if code and code not in _SOME_FILES_FAILED:
            raise FileError(f"Copying {self.label} failed: {said[:500]}")
        return lines, said[:500] if code else ""
