"""Whether a copy holds all that a head reaches. With the password, far more can be told."""

import logging
from collections.abc import Set
from contextlib import suppress

from snapshots.errors import Damaged, WrongPassword
from snapshots.history.head import Head
from snapshots.history.history import History
from snapshots.history.remote import Remote
from snapshots.repository import keys
from snapshots.repository.keys import Keyring
from snapshots.repository.packs import read_index

log = logging.getLogger(__name__)


def keyring_of(source: Remote, target: Remote, history: str, copied: Set[str]) -> Keyring | None:
    """The copy's key comes first, since the source's may have been replaced."""
    root = f"history-{history}/restic/"
    has_keys = f"{root}config" in copied and any(key.startswith(f"{root}keys/") for key in copied)
    for remote in (*[target] * has_keys, source) if source.password else ():
        try:
            return keys.unlock(remote, remote.layout.repository(history))
        except WrongPassword:
            if remote is source:
                log.warning(
                    "The password does not open %s, so less is checked.", source.layout.name
                )
    return None


def has_own_key(source: Remote, history: str, keyring: Keyring, listed: Set[str]) -> bool:
    """Whether the password would still open it if the copy had only the `listed` key files."""
    folder = f"history-{history}/restic/keys/"
    if folder + keyring.key_id in listed:
        return True
    with suppress(WrongPassword, Damaged):
        theirs = keys.unlock(source, source.layout.repository(history))
        return theirs.master == keyring.master and folder + theirs.key_id in listed
    return False


def lacking(head: Head, listed: Set[str]) -> set[str]:
    """What can be known with no password. Keys are below the name."""
    top = f"history-{head.history}"
    segments = (f"{top}/catalog/{name}" for name in head.catalog)
    named = {f"{top}/restic/config", *segments, *(f"{top}/journal/{id_}" for id_ in head.journal)}
    if not any(key.startswith(f"{top}/restic/keys/") for key in listed):
        named.add(f"{top}/restic/keys/")
    return named.difference(listed)


def reached_by(head: Head, copy: Remote, keyring: Keyring) -> set[str]:
    """The restic files of its commits, but for those known to be damaged. Raises Damaged."""
    history = History(copy, head.history, keyring)
    catalog, chain = history.catalog(head), history.journal(head).whole()
    catalog = catalog.forgetting({commit.id for commit in catalog.commits if commit.damaged_at})
    reading = history.begin(catalog)
    packs = chain.packs.union(
        pack.id for name in catalog.index for pack in read_index(reading, name)
    )
    files = {"snapshots": catalog.snapshots, "index": catalog.index, "data": packs}
    found = (reading.key(kind, name) for kind, names in files.items() for name in names)
    return {key.removeprefix(f"{copy.layout.name}/") for key in found}
