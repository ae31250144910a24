"""Bringing a commit's volumes out of the repository, and what restic leaves undone."""

import ast
import base64
import logging
import os
import re
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime

from snapshots import linux
from snapshots.catalog import Commit, SavedVolume
from snapshots.errors import FileError, ResticFailed, shown
from snapshots.progress import Advance, Progress
from snapshots.restic.process import Message, Session

log = logging.getLogger(__name__)

_CHOWN_REFUSED = re.compile(r"(?is).*lchown.*: (operation not permitted|invalid argument)")
_GO_MODE_BITS = {1 << 23: stat.S_ISUID, 1 << 22: stat.S_ISGID, 1 << 20: stat.S_ISVTX}


def extract(
    session: Session,
    commit: Commit,
    targets: Mapping[str, str],
    progress: Progress,
    *,
    owners: bool = True,
    filters: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Restore each volume that `targets` names into its folder. `filters` are restic's flags."""
    for volume in commit.volumes:
        if target := targets.get(volume.name):
            only = filters[volume.name] if filters else ()
            with progress(f"Restoring {volume.name}", volume.bytes) as advance:
                refused = _restore(session, commit, volume, target, only, advance)
            _restore_top(_top_node(session, commit, volume), target)
            # Without the capability, restic keeps quiet about owners that it cannot set.
            if owners and not only and (refused or not linux.has_capability(linux.CAP_CHOWN)):
                _report_owners(session, commit, volume, target)


def _skipped_xattrs() -> list[str]:
    """A refused xattr makes restic drop the file's others too. SELinux labels are the pod's."""
    skipped = ["security.selinux"]
    if not linux.has_capability(linux.CAP_SYS_ADMIN):
        can_set_capabilities = linux.has_capability(linux.CAP_SETFCAP)
        skipped += ["trusted.*", "security.[^c]*" if can_set_capabilities else "security.*"]
    return skipped


def _restore(
    session: Session,
    commit: Commit,
    volume: SavedVolume,
    target: str,
    only: Sequence[str],
    advance: Advance,
) -> bool:
    """True if some owner was refused, which alone is no failure."""
    can_skip = session.restic.version >= (0, 18)
    outcome = session.run(
        "restore",
        "--no-lock",
        "--sparse",
        *(f"--exclude-xattr={pattern}" for pattern in _skipped_xattrs() if can_skip),
        *only,
        f"--target={target}",
        f"{commit.restic_id}:{volume.path}",
        on_message=lambda status: advance(status.get("bytes_restored", 0)),
    )
    errors = [error for error in outcome.errors if not _CHOWN_REFUSED.fullmatch(error[1])]
    only_owners = outcome.code == 1 and outcome.errors and outcome.summary
    if not errors and (outcome.code == 0 or only_owners):
        return bool(outcome.errors)
    failure = session.failure(outcome, errors)
    if errors and isinstance(failure, ResticFailed):
        item, message = errors[0]
        raise FileError(
            f"Cannot restore {shown(target + item)} ({shown(message)}). "
            "Check this user's access and what the volume's file system supports."
        )
    raise failure


def _top_node(session: Session, commit: Commit, volume: SavedVolume) -> Message:
    folder, name = os.path.split(volume.path)
    trees: list[Message] = []
    session.require(
        "cat", "--no-lock", "tree", f"{commit.restic_id}:{folder}", on_message=trees.append
    )
    # restic stores a name in Go's quoting, which for text is also Python's.
    nodes: dict[str, Message] = {ast.literal_eval(f'"{n["name"]}"'): n for n in trees[0]["nodes"]}
    return nodes[name]


def _restore_top(node: Message, target: str) -> None:
    """restic leaves the target itself alone. It may be a mount that is not ours to change."""
    mode = node.get("mode", 0)
    mode = mode & 0o777 | sum(bit for go_bit, bit in _GO_MODE_BITS.items() if mode & go_bit)
    with suppress(OSError):
        os.chown(target, node["uid"], node["gid"])
    for xattr in node.get("extended_attributes") or ():
        if xattr["name"].startswith(("user.", "system.posix_acl_")):
            try:
                os.setxattr(target, xattr["name"], base64.b64decode(xattr["value"] or ""))
            except OSError as error:
                log.warning("Cannot set %s on %s: %s", xattr["name"], shown(target), error.strerror)
    with suppress(PermissionError):
        os.chmod(target, mode)
    with suppress(PermissionError):
        os.utime(target, ns=(_nanoseconds(node["mtime"]),) * 2)
    if stat.S_IMODE(os.stat(target).st_mode) != mode:
        log.warning("The mode of %s could not be restored to %04o.", shown(target), mode)


def _nanoseconds(time: str) -> int:
    fraction = re.search(r"\.(\d+)", time)
    seconds = int(datetime.fromisoformat(re.sub(r"\.\d+", "", time)).timestamp())
    return seconds * 10**9 + int((fraction[1] if fraction else "").ljust(9, "0"))


def _report_owners(session: Session, commit: Commit, volume: SavedVolume, target: str) -> None:
    count, example = 0, ""

    def compare(node: Message) -> None:
        nonlocal count, example
        if "name" not in node or not f"{node['path']}/".startswith(f"{volume.path}/"):
            return
        path = target + node["path"][len(volume.path) :]
        try:
            found = os.lstat(path)
            owner = (found.st_uid, found.st_gid)
        except OSError:  # the listing garbles names that are not UTF-8
            owner = (os.geteuid(), node["gid"])
        if owner != (node["uid"], node["gid"]):
            count += 1
            example = f"{shown(path)} was {node['uid']}:{node['gid']} and is {owner[0]}:{owner[1]}"

    session.require(
        "ls", "--no-lock", "--recursive", commit.restic_id, volume.path, on_message=compare
    )
    if count:
        log.warning(
            "The owner of %d entries in volume %s could not be restored: %s. "
            "Run as the user who owns the data, or as root with CAP_CHOWN.",
            count,
            volume.name,
            example,
        )
