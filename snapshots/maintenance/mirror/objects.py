"""Listing a name's objects, and copying those that the copy lacks.

No object of a copy is ever replaced, so nothing that happens to the source can spoil it.
"""

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import as_completed
from itertools import groupby

from backends.errors import NotFound
from snapshots.errors import Damaged
from snapshots.history import journal
from snapshots.history.kept_states import PastRemote
from snapshots.history.remote import Remote
from snapshots.progress import Amount, Progress
from snapshots.repository import blobs
from snapshots.repository.crypto import CipherKey
from snapshots.repository.keys import require_key_file
from snapshots.repository.layout import ID
from snapshots.repository.packs import BLOB
from volumes.host.pools import thread_pool

log = logging.getLogger(__name__)

Sizes = dict[str, int]
"""By key, below the name."""

_HASH = "[0-9a-f]{64}"
_RESTIC = rf"config|(keys|index|snapshots|data/[0-9a-f]{{2}})/{_HASH}"
_OURS = re.compile(
    rf"history-{ID}/(restic/({_RESTIC})|(catalog|archive)/{_HASH}|journal/{ID})"
    rf"|rescued-{ID}/({_RESTIC}|rescued/{ID})"
)
_LARGEST = 512 << 20  # far above any pack, and each object is held in memory
_AT_ONCE = {1 << 20: 16, 64 << 20: 4, math.inf: 1}  # for objects up to each size


def _kind(key: str) -> str:
    parts = key.split("/")
    return "config" if parts[-1] == "config" else "data" if "data" in parts else parts[-2]


def _rank(key: str) -> int:
    """What is referred to comes first, so that stock restic can read a copy that was cut short."""
    return {"index": 1, "snapshots": 2, "rescued": 3}.get(_kind(key), 0)


def _list(remote: Remote, prefix: str) -> Sizes:
    top = f"{remote.layout.name}/"
    found = (
        (entry.key.removeprefix(top), entry.size) for entry in remote.patient.list(top + prefix)
    )
    return {key: size for key, size in found if _OURS.fullmatch(key)}


def of_copy(remote: Remote) -> Sizes:
    return _list(remote, "history-") | _list(remote, "rescued-")


def of_source(remote: Remote, history: str) -> Sizes:
    """Referrers are listed before what they refer to, since a writer uploads them after it."""
    found = _list(remote, f"history-{history}/") | _list(remote, "rescued-")
    if isinstance(remote, PastRemote):
        if lacking := set(remote.content.keys) - found.keys():
            raise remote.damaged(f"{remote.layout.name}/{min(lacking)}", "is missing")
        return {key: found[key] for key in remote.content.keys}
    rescues = {f"{key.partition('/')[0]}/" for key in found if key.startswith("rescued-")}
    for root in (f"history-{history}/restic/", *rescues):
        for folder in (f"{root}index/", f"{root}data/"):
            found = {key: size for key, size in found.items() if not key.startswith(folder)}
            found |= _list(remote, folder)
    return found


def require_sound(key: str, data: bytes, master: CipherKey | None) -> None:
    """Raises ValueError. Most objects are named by their hash, and so need no key to be checked."""
    name, kind = key.rpartition("/")[2], _kind(key)
    if re.fullmatch(_HASH, name) and blobs.name_of(data) != name:
        raise ValueError("its hash is not its name")
    if kind == "journal" and not 0 < int.from_bytes(data[:4], "little") <= len(data) - 4:
        raise ValueError("it is no journal object")
    if kind == "keys":
        require_key_file(data)
    if not master or key.startswith("rescued-") or kind in ("data", "keys"):
        return
    if kind != "journal":
        master.open(data)
        return
    entry = journal.decode(master, key, data)
    at, view = entry.blobs_at, memoryview(data)
    if entry.size != len(data):
        raise ValueError("it is not the size that its manifest says")
    for blob_id, sealed, plain in BLOB.iter_unpack(entry.blobs):
        blobs.open_blob(master, view[at : (at := at + sealed)], blob_id.hex(), plain)


def send(
    source: Remote,
    target: Remote,
    wanted: Mapping[str, int],
    master: CipherKey | None,
    progress: Progress,
    on_sent: Callable[[str, int], None],
    is_needed: Callable[[str], bool],
) -> bool:
    """False if the owner has deleted some of them meanwhile. Their referrers are then held back.

    An object that is not sound raises Damaged if it `is_needed`, and is otherwise left out.
    """
    left_out = set()

    def copy(key: str) -> str | None:
        theirs = f"{source.layout.name}/{key}"
        try:
            data = source.patient.get(theirs, 0, min(wanted[key], _LARGEST) + 1).read()
            if len(data) != wanted[key]:
                raise ValueError("it is too large, or has been overwritten")
            require_sound(key, data, master)
        except NotFound:
            return None
        except (ValueError, RecursionError) as error:
            if not is_needed(key):
                log.warning("%s is damaged (%s), and is left out.", source.url(theirs), error)
                left_out.add(key)
                return key
            raise Damaged(
                f"{source.url(theirs)} is damaged ({error}), so the copy stays as it was. Run "
                "`ridealong verify` on the source."
            ) from None
        target.put(f"{target.layout.name}/{key}", data)
        return key

    def turn(key: str) -> tuple[int, float]:
        return _rank(key), min(size for size in _AT_ONCE if wanted[key] <= size)

    done = files = 0
    vanished_in = None
    total = Amount(sum(wanted.values()), len(wanted))
    with progress(f"Mirroring {source.layout.name}", total) as advance:
        for (rank, size), keys in groupby(sorted(wanted, key=turn), turn):
            if vanished_in not in (None, rank):
                break
            for key in _each(copy, keys, _AT_ONCE[size]):
                if key is None:
                    vanished_in = rank
                elif key not in left_out:
                    on_sent(key, wanted[key])
                    advance(Amount(done := done + wanted[key], files := files + 1))
    return vanished_in is None


def _each(
    work: Callable[[str], str | None], keys: Iterable[str], at_once: int
) -> Iterable[str | None]:
    with thread_pool(at_once) as pool:
        for future in as_completed([pool.submit(work, key) for key in keys]):
            yield future.result()
