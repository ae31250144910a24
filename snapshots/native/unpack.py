"""Restoring a file list onto the disk.

Every path is a chain of checked names through folders that were made here, and links are made
last, so no snapshot can have anything written outside its volume.
"""

import logging
import os
import stat
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from backends.errors import RidealongError
from snapshots import linux
from snapshots.disk.scan import Key
from snapshots.errors import FileError, from_os_error, shown
from snapshots.native import jobs, nodes, placing, records
from snapshots.native.jobs import Placed, Wanted
from snapshots.native.records import CHUNK, SIGNATURE
from snapshots.native.stored import Stored
from snapshots.native.tree import TOP, Folder, join
from snapshots.native.workers import Workers
from snapshots.progress import Advance, Progress

log = logging.getLogger(__name__)

_HELP_FROM = 32 << 20  # counting each file as _FILE_COST more than it holds
_FILE_COST = 16 << 10
_WRITE_BACK_S = 0.5


class _Large:
    """A file of several chunks, whose record gains their fast hashes as they are written."""

    def __init__(self, folder: Folder, name: bytes, path: bytes) -> None:
        self.folder, self.name, self.path = folder, name, path
        self.record = bytearray(folder[name])


_Place = tuple[Key, bytes] | tuple[_Large, int, int]  # a whole file; or record and file offsets


def unpack(
    source: Stored,
    targets: Mapping[str, str],
    seed: int,
    progress: Progress,
    *,
    owners: bool = True,
) -> None:
    """Restore each volume that `targets` names. The file list is changed to describe this disk."""
    work = _Unpacking(source, targets, seed)
    try:
        work.run(progress)
    except OSError as error:
        failure: RidealongError = from_os_error(error)
        if type(failure) is FileError:
            failure = FileError(
                f"Cannot restore {shown(error.filename or '')} ({error.strerror}). "
                "Check this user's access and what the volume's file system supports."
            )
        raise failure from None
    if owners and work.strangers:
        log.warning(
            "The owner of %d entries could not be restored: %s. "
            "Run as the user who owns the data, or as root with CAP_CHOWN.",
            *(work.strangers, work.example),
        )


@contextmanager
def _written_back(folders: Iterable[bytes]) -> Iterator[None]:
    """Keeps the disk busy meanwhile, which leaves little for the sync that ends a restore."""
    done, paths = threading.Event(), list(map(os.fsdecode, folders))

    failures: list[OSError] = []

    def sync() -> None:
        while not done.wait(_WRITE_BACK_S):
            try:
                for path in paths:
                    linux.syncfs(path)
            except OSError as error:  # the kernel tells of a failed write only once
                failures.append(error)

    thread = threading.Thread(target=sync, name="write-back", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
    thread.join()
    if failures:
        raise failures[0]


class _Unpacking:
    def __init__(self, source: Stored, targets: Mapping[str, str], seed: int) -> None:
        self._source = source
        self._seed = seed
        self._tops = {name.encode(): os.fsencode(path) for name, path in targets.items()}
        self._folders = {
            key: folder
            for key, folder in sorted(source.tree.folders.items())
            if key.partition(b"/")[0] in self._tops
        }
        self._places: dict[bytes, list[_Place]] = {}
        self._large: list[_Large] = []
        self._first_names: dict[tuple[bytes, bytes], Key] = {}
        self._links: list[tuple[Key, Key]] = []
        self._last: list[tuple[Key, bytes]] = []
        self._size = self._files = 0
        self.strangers, self.example = 0, ""

    def _path(self, key: Key) -> bytes:
        name, slash, relative = key.partition(b"/")
        return self._tops[name] + slash + relative

    def run(self, progress: Progress) -> None:
        for key, folder in self._folders.items():
            if b"/" in key:
                placing.make_folder(self._path(key))
            for name, record in folder.items():
                if not records.is_folder(record):
                    self._plan(key, folder, name, record)
        with progress("Restoring", self._size) as advance, _written_back(self._tops.values()):
            self._fill(advance)
        for large in self._large:
            self._settle(
                large.folder,
                large.name,
                large.path,
                placing.dress(large.path, large.record),
                large.record,
            )
        self._link()
        for key, name in self._last:
            self._make_special(self._folders[key], name, self._path(join(key, name)))
        for key in reversed(self._folders):
            self._dress_folder(key)

    def _plan(self, key: Key, folder: Folder, name: bytes, record: bytes) -> None:
        if not records.is_file(record):
            self._last.append((key, name))
            return
        if records.is_linked(record):
            group = key.partition(b"/")[0], nodes.link_group(record)
            if (first := self._first_names.setdefault(group, join(key, name))) != join(key, name):
                self._links.append((first, join(key, name)))
                return
        at = records.chunks_at(record)
        self._size, self._files = self._size + records.size(record), self._files + 1
        if len(record) - at == CHUNK.size:
            self._places.setdefault(record[at : at + 32], []).append((key, name))
            return
        path = self._path(join(key, name))
        if len(record) == at:
            self._settle(folder, name, path, placing.create_file(path, record, b""), record)
            return
        large, offset = _Large(folder, name, path), 0
        for blob_id, length, _ in records.chunks(record):
            self._places.setdefault(blob_id, []).append((large, at, offset))
            at, offset = at + CHUNK.size, offset + length
        os.close(placing.open_new(path))
        os.truncate(path, offset)
        self._large.append(large)

    def _fill(self, advance: Advance) -> None:
        helped = self._size + self._files * _FILE_COST > _HELP_FROM
        workers = Workers(0 if helped else 1 << 62)
        master, locator, done = self._source.transaction.master, self._source.locator, 0

        def take(source: int, ids: list[bytes], placed: list[Placed]) -> None:
            nonlocal done
            for blob_id, result in zip(ids, placed, strict=True):
                done += self._note(source, blob_id, *result)
            advance(done)

        try:
            for piece in locator.fetch(self._places):
                wanted = [self._wanted(*blob) for blob in piece.blobs]
                job = partial(jobs.place, master, self._seed, piece.source, piece.data, wanted)
                workers.submit(job, 1, partial(take, piece.source, [blob[0] for blob in wanted]))
            workers.drain()
        except jobs.BadBlob as error:
            raise locator.damage(error.args[1], error.args[0]) from None
        finally:
            workers.close()

    def _wanted(self, blob_id: bytes, at: int, length: int, plain: int) -> Wanted:
        places: list[tuple[bytes, int, bytes | None]] = [
            (self._path(place[0]) + b"/" + place[1], 0, self._folders[place[0]][place[1]])
            if len(place) == 2
            else (place[0].path, place[2], None)
            for place in self._places[blob_id]
        ]
        return blob_id, at, length, plain, places

    def _note(
        self,
        source: int,
        blob_id: bytes,
        fast: bytes,
        length: int,
        whole: list[tuple[bytes, bool]],
    ) -> int:
        entry, made = CHUNK.pack(blob_id, length, fast), iter(whole)
        places = self._places.pop(blob_id)
        for place in places:
            if len(place) == 2:
                folder, name = self._folders[place[0]], place[1]
                result = next(made)
                path = b"" if result[1] else self._path(join(*place))
                self._settle(folder, name, path, result, folder[name][: -CHUNK.size] + entry)
                continue
            record, at = place[0].record, place[1]
            if CHUNK.unpack_from(record, at)[1] != length:
                raise self._source.locator.damage(source, "a chunk is not of its listed size")
            record[at : at + CHUNK.size] = entry
        return length * len(places)

    def _settle(
        self,
        folder: Folder,
        name: bytes,
        path: bytes,
        result: tuple[bytes, bool],
        record: records.Record,
    ) -> None:
        signed, owned = result
        if not owned:
            was, now = records.stat_of(record), records.stat_of(signed)
            self.strangers += 1
            self.example = (
                self.example or f"{shown(path)} was {was.uid}:{was.gid} and is {now.uid}:{now.gid}"
            )
        folder[name] = signed + record[SIGNATURE.size :]

    def _link(self) -> None:
        for first, other in self._links:
            path = self._path(other)
            placing.anew(path, partial(os.link, self._path(first), path))
        for first, other in self._links:
            signed = records.signature(os.lstat(self._path(first)))
            record = signed + (self._source.tree.get(first) or b"")[SIGNATURE.size :]
            for key in (first, other):
                folder, _, name = key.rpartition(b"/")
                self._folders[folder][name] = record

    def _make_special(self, folder: Folder, name: bytes, path: bytes) -> None:
        record = folder[name]
        mode, more = records.stat_of(record).mode, records.extras(record)
        if stat.S_ISLNK(mode):
            placing.anew(path, partial(os.symlink, more.target, path))
        else:
            placing.anew(path, partial(os.mknod, path, stat.S_IFMT(mode) | 0o600, more.device))
        self._settle(folder, name, path, placing.dress(path, record), record)

    def _dress_folder(self, key: Key) -> None:
        above, _, name = key.rpartition(b"/")
        parent, path = self._source.tree.folders[above], self._path(key)
        mode = records.stat_of(parent[name]).mode
        signed, owned = placing.dress(path, parent[name], ours=above != TOP)
        # A pod's volume belongs to whoever the kubelet says, which is no news.
        self._settle(parent, name, path, (signed, owned or above == TOP), parent[name])
        if above == TOP and records.stat_of(signed).mode != mode:
            log.warning("The mode of %s could not be restored to %04o.", shown(path), mode & 0o7777)
