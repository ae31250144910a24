"""A folder as a store: each key is a file, and its version is the hash of its bytes.

The root is never created. If it is missing, a disk is probably not mounted, and making it would
turn a history into a false empty.
"""

import errno
import fcntl
import hashlib
import io
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from backends import common
from backends.errors import BadSettings, Conflict, DiskFull, MissingBucket, NotFound, UnfitStore
from backends.store import Download, Entry, StoreUrl, Versioned

_RESERVED = ".ridealong-"
# Uploads are staged in the root, so a killed writer leaves nothing inside a restic repository.
_TEMPORARY = f"{_RESERVED}tmp-"
# The lock lies beside the key, so that stores with nested roots share it. It is a file because NFS
# cannot lock a folder.
_LOCK = f"{_RESERVED}lock"
_ABANDONED_AFTER_S = 24 * 3600
_LOCK_POLL_S = 0.005
_PUBLISH_ATTEMPTS = 5
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_UNFIT = (errno.EXDEV, errno.ENOTSUP, errno.ENOSYS, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR)


class FileStore:
    def __init__(self, url: StoreUrl, timeout_s: float) -> None:
        self.url = str(url)
        self._root = Path(url.bucket)
        self._timeout_s = timeout_s
        self._swept = False

    def restic_url(self, folder: str) -> str:
        return str(self._root / folder)

    def get(self, key: str, offset: int = 0, length: int | None = None) -> Download:
        def read() -> bytes:
            with self._translated():
                return file.read(min(size, common.CHUNK_BYTES))

        with self._translated():
            file = self._open(key)
            size = max(0, os.fstat(file.fileno()).st_size - offset)
            size = size if length is None else min(size, length)
            file.seek(offset)
        return common.download(self.url, size, read, file.close)

    def put(self, key: str, body: IO[bytes]) -> None:
        path = self._path(key)
        with self._translated(), self._staged(body) as staged:
            self._publish(staged, path, nullcontext)

    def copy(self, source: str, target: str) -> None:
        with self._translated(), self._open(source) as file:
            self.put(target, file)

    def get_versioned(self, key: str) -> Versioned:
        with self._translated(), self._open(key) as file:
            data = file.read()
            stat = os.fstat(file.fileno())
        # The rename that published the file set its ctime. Its mtime is older.
        return Versioned(data, _version(data), self._age_s(max(stat.st_mtime, stat.st_ctime)))

    def swap(self, key: str, data: bytes, version: str | None, *, hurried: bool = False) -> str:
        path = self._path(key)
        with self._translated(), self._staged(io.BytesIO(data)) as staged:
            self._publish(staged, path, lambda: self._unchanged(key, version))
        return _version(data)

    def list(self, prefix: str) -> Iterator[Entry]:
        folder, slash, start = prefix.rpartition("/")
        with self._translated():
            yield from self._walk(
                self._path(folder) if slash else self._root, folder + slash, start
            )

    def delete(self, key: str) -> None:
        path = self._path(key)
        with self._translated():
            try:
                path.unlink()
            except _ABSENT:
                self._require_reachable(path)
                return
        with suppress(OSError):  # Stops at the first folder that is not empty.
            for folder in reversed(self._folders(path)):
                folder.rmdir()

    def _path(self, key: str) -> Path:
        for part in key.split("/"):
            if part in ("", ".", "..") or part.startswith(_RESERVED) or "\0" in part:
                raise BadSettings(f"store {self.url} cannot hold {key!r}; choose another name")
        return self._root / key

    def _folders(self, path: Path) -> tuple[Path, ...]:
        """The folders between the root and `path`, outermost first."""
        return tuple(self._root / up for up in reversed(path.relative_to(self._root).parents[:-1]))

    def _require_reachable(self, path: Path) -> None:
        """Raise if the root is missing or a link dangles, since a key may then only seem absent."""
        links = [step for step in (*self._folders(path), path) if step.is_symlink()]
        missing = [step for step in links if not step.exists()]
        if not self._root.is_dir():
            missing = [self._root]
        if missing:
            raise MissingBucket(
                f"the folder {str(missing[0])!r} of store {self.url} does not exist; "
                "mount or create it, or correct RIDEALONG_STORE"
            )

    def _open(self, key: str) -> IO[bytes]:
        path = self._path(key)
        try:
            return path.open("rb", buffering=0)
        except _ABSENT:
            self._require_reachable(path)
            raise NotFound(key) from None

    def _walk(self, folder: Path, base: str, start: str) -> Iterator[Entry]:
        try:
            names = os.listdir(folder)
        except _ABSENT:
            names = []
        for name in names:
            if not name.startswith(start) or name.startswith(_RESERVED):
                continue
            path = folder / name
            try:
                if path.is_dir():
                    # Only root can read the lost+found at a disk's top, and it holds no keys.
                    if base or name != "lost+found":
                        yield from self._walk(path, f"{base}{name}/", "")
                else:
                    found = path.stat()
                    modified = datetime.fromtimestamp(found.st_mtime, UTC)
                    yield Entry(base + name, found.st_size, modified)
            except _ABSENT:
                self._require_reachable(path)
        self._require_reachable(folder)

    @contextmanager
    def _temporary(self) -> Iterator[tuple[Path, IO[bytes]]]:
        path = self._root / f"{_TEMPORARY}{secrets.token_hex(16)}"
        try:
            with path.open("xb") as file:
                yield path, file
        finally:
            with suppress(OSError):
                path.unlink()

    @contextmanager
    def _staged(self, body: IO[bytes]) -> Iterator[Path]:
        with self._temporary() as (path, file):
            self._sweep(now=os.fstat(file.fileno()).st_mtime)
            file.writelines(common.outgoing(body))
            file.flush()
            os.fsync(file.fileno())
            yield path

    def _sweep(self, now: float) -> None:
        """Remove killed writers' old uploads. A writer that was only paused fails its rename."""
        if self._swept:
            return
        self._swept = True
        for path in self._root.glob(f"{_TEMPORARY}*"):
            with suppress(OSError):
                if now - path.stat().st_mtime > _ABANDONED_AFTER_S:
                    path.unlink()

    def _publish(
        self, staged: Path, path: Path, guard: Callable[[], AbstractContextManager[None]]
    ) -> None:
        folders = self._folders(path)
        for attempt in range(1, _PUBLISH_ATTEMPTS + 1):
            try:
                for folder in folders:
                    with suppress(FileExistsError):
                        folder.mkdir()
                with guard():
                    staged.replace(path)
                break
            except FileNotFoundError:
                # A delete may have just removed a folder that was still empty.
                if attempt == _PUBLISH_ATTEMPTS:
                    raise
        # Sync every level: whoever made a folder may have died before syncing its parent.
        for folder in (*reversed(folders), self._root):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def _unchanged(self, key: str, version: str | None) -> Iterator[None]:
        """Lock the key for one read and one rename. A writer paused here blocks the others."""
        with self._path(key).with_name(_LOCK).open("ab") as lock:
            self._acquire(lock, key)
            try:
                with self._open(key) as file:
                    current = _version(file.read())
            except NotFound:
                current = None
            if current != version:
                raise Conflict(key)
            yield

    def _acquire(self, lock: IO[bytes], key: str) -> None:
        deadline = time.monotonic() + self._timeout_s
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            if time.monotonic() >= deadline:
                raise common.unavailable(self.url, f"another process holds the lock on {key}")
            time.sleep(_LOCK_POLL_S)

    def _age_s(self, written: float) -> float | None:
        """The age by the file system's clock (on NFS, the server's), read from a new file."""
        try:
            with self._temporary() as (_, file):
                now = os.fstat(file.fileno()).st_mtime
        except OSError:
            return None
        rounding_s = 2.0 if written.is_integer() else 0.01  # FAT's step, or a kernel tick.
        return max(0.0, now - written - rounding_s)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or str(error)
            if error.filename:
                cause += f" ({str(error.filename2 or error.filename)!r})"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFull(f"store {self.url} is full: {cause}; free some space") from error
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                remedy = "let this user read and write the folder"
                raise common.denied(self.url, cause, remedy) from error
            if isinstance(error, _ABSENT):
                self._require_reachable(self._root)
            if error.errno in _UNFIT:
                raise UnfitStore(
                    f"store {self.url} cannot be used: {cause}; choose a folder of its own, "
                    "on one file system that has locks and atomic renames"
                ) from error
            raise common.unavailable(self.url, cause) from error


def _version(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
