"""Whether a history can serve a claim, and making a volume its user."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from backends.errors import BadSettings
from cluster.claims.errors import BadSize, UnknownVolume
from cluster.claims.modes import require_content
from cluster.claims.sizes import bytes_on_disk
from snapshots.errors import WrongPassword
from snapshots.history.catalog import Commit
from snapshots.history.head import Head
from snapshots.history.head_edits import edit_head
from snapshots.history.remote import Remote
from snapshots.progress import size as shown_size

_PASSWORD = "--new-password-file", "FILE_WITH_THE_CLASS_PASSWORD"


def _clone(remote: Remote, new_name: str, *flags: str) -> str:
    return f"`{shlex.join(['ridealong', 'clone', new_name, '--name', remote.layout.name, *flags])}`"


def not_in_this_store(remote: Remote) -> UnknownVolume:
    name = remote.layout.name
    command = _clone(remote, name, "--to-store", remote.store.url, *_PASSWORD)
    return UnknownVolume(
        f"The class's store has no history called {name}. Check the name. If it is in another "
        f"store, run this with that store's settings: {command}"
    )


@contextmanager
def with_the_class_password(remote: Remote) -> Iterator[None]:
    try:
        yield
    except WrongPassword:
        name = remote.layout.name
        raise BadSettings(
            f"The class's password does not open {name}. Run this with its own password, and use "
            f"the new name: {_clone(remote, f'{name}-copy', *_PASSWORD)}"
        ) from None


def only_volume(remote: Remote, commit: Commit, size: int | None, *, block: bool) -> str:
    """The name of the commit's volume. Raises unless it has just one, of that mode and `size`."""
    name, first = remote.layout.name, commit.volumes[0]
    if len(commit.volumes) > 1:
        command = _clone(remote, f"{name}-{first.name}", "--volume", first.name)
        raise BadSettings(
            f"{name} has the volumes {', '.join(v.name for v in commit.volumes)}, and a claim has "
            f"one. Run this for each, and use the new names: {command}"
        )
    require_content(name, first, block=block)
    if size is not None and (needed := first.bytes if block else bytes_on_disk(first)) > size:
        raise BadSize(f"{name} needs about {shown_size(needed)}. Ask for more storage.")
    return first.name


def take_name(remote: Remote, volume_id: str, back_to: str | None = None) -> Head:
    """From now on, only this volume's deletion can mark the name. `back_to` is a pinned commit."""

    def change(head: Head) -> Head:
        if head.user == volume_id and not head.deleted:
            return head
        if back_to and back_to not in head.lasting:
            raise UnknownVolume("There is no such snapshot.")
        return replace(head, user=volume_id, deleted=None, rollback=back_to or head.rollback)

    return edit_head(remote, change)
