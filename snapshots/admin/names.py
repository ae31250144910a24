"""Every name in a store."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from snapshots.errors import Damaged, HeadMissing, NewerFormat
from snapshots.head import Seen
from snapshots.layout import ID, Layout
from snapshots.pools import thread_pool
from snapshots.remote import Remote

_OWNED = re.compile(rf"(.+?)/(?:head\.json$|(?:history|rescued)-{ID}/)")


@dataclass(frozen=True)
class Found:
    name: str
    bytes: int
    seen: Seen | None
    error: str | None = None


def names(remote: Remote, under: str) -> list[Found]:
    """The layout of `remote` is not used."""
    sizes: Counter[str] = Counter()
    for entry in remote.patient.list(f"{under}/" if under else ""):
        if match := _OWNED.match(entry.key):
            sizes[match[1]] += entry.size

    def look(name: str) -> Found:
        try:
            return Found(name, sizes[name], replace(remote, layout=Layout(name)).read_head())
        except (Damaged, HeadMissing, NewerFormat) as error:
            return Found(name, sizes[name], None, str(error))

    with thread_pool(8) as pool:
        return list(pool.map(look, sorted(sizes)))
