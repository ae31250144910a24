"""Every name in a store."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from snapshots.errors import Damaged, HeadMissing
from snapshots.history.head import VersionedHead
from snapshots.history.remote import Remote
from snapshots.repository.layout import ID, Layout, check_name
from volumes.errors import NewerFormat
from volumes.host.pools import thread_pool

_OWNED = re.compile(rf"(.+?)/(?:head\.json$|(?:history|rescued)-{ID}/)")


@dataclass(frozen=True)
class StoredName:
    name: str
    bytes: int
    seen: VersionedHead | None
    error: str | None = None


def list_names(remote: Remote, under: str) -> list[StoredName]:
    """List the names at and below a prefix. The layout of `remote` is not used."""
    sizes: Counter[str] = Counter()
    for entry in remote.patient.list(f"{check_name(under)}/" if under else ""):
        if match := _OWNED.match(entry.key):
            sizes[match[1]] += entry.size

    def read(name: str) -> StoredName:
        try:
            return StoredName(name, sizes[name], replace(remote, layout=Layout(name)).read_head())
        except (Damaged, HeadMissing, NewerFormat) as error:
            return StoredName(name, sizes[name], None, str(error))

    with thread_pool(8) as pool:
        return list(pool.map(read, sorted(sizes)))
