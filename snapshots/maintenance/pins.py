"""Keeping a commit under a label. The pins are in the head, where gc and checkpoints see them."""

from collections.abc import Mapping
from datetime import datetime

from msgspec.structs import replace

from backends.errors import BadSettings
from snapshots.errors import Damaged, LeaseHeld, NameTaken, NoSuchSnapshot
from snapshots.history import rounds
from snapshots.history.catalog import Commit
from snapshots.history.head import LABEL, Head, Pin
from snapshots.history.head_edits import edit_head, existing_head, has_older_owner, is_owned
from snapshots.history.remote import Remote
from snapshots.load.commits import SavedCommits
from snapshots.load.picking import pick

_MOST = 1000  # every swap writes them all


def pin(
    remote: Remote, label: str, at: str | datetime | None, *, consistent: bool = False
) -> Commit:
    """Pin a commit that is already saved. Repeating it changes nothing."""
    _require_pinnable(remote, label)
    chosen = pick(SavedCommits(remote), at, consistent=consistent)
    if chosen.rescue:
        raise NoSuchSnapshot(
            f"{chosen.id} is a rescued copy, which cannot be pinned. `ridealong clone` keeps one."
        )
    if chosen.damaged_at:
        raise Damaged(f"Commit {chosen.id} is damaged. Pick another from `ridealong snapshots`.")

    def change(head: Head) -> Head:
        if (present := head.pins.get(label)) and present.commit == chosen.id:
            return head
        if present:
            raise NameTaken(f"The label {label} is in use. Pick another, or remove it first.")
        # Read after this head, so the swap fails if the commit has been forgotten since.
        SavedCommits(remote).choose(chosen.id)
        return _with(head, label, Pin(chosen.id, chosen.time))

    edit_head(remote, change)
    return chosen


def request(remote: Remote, label: str) -> Pin:
    """Pin what the volumes hold now. Repeat this until the pin has a commit.

    A live owner names the commit, once it has saved. Otherwise it is the newest.
    """
    _require_pinnable(remote, label)
    seen = existing_head(remote)
    if (present := seen.head.pins.get(label)) and present.commit:
        return present
    is_free = not is_owned(remote, seen)

    def change(head: Head) -> Head:
        if label not in head.pins:
            head = _with(head, label, Pin(None, remote.clock.now()))
        if not (is_free and head.term == seen.head.term):
            return head
        return answered(head, head.pins, rounds.passed_over_for(remote, head))

    return edit_head(remote, change).pins[label]


def requests_in(head: Head) -> dict[str, Pin]:
    return {label: pin for label, pin in head.pins.items() if pin.commit is None}


def answered(head: Head, asked: Mapping[str, Pin], earlier: str | None = None) -> Head:
    """The head, with those requests given the commit that a restore would take."""
    commit = earlier or head.fallback or (head.commit and head.commit.id)
    waiting = {label: pin for label, pin in requests_in(head).items() if asked.get(label) == pin}
    filled = {label: replace(pin, commit=commit) for label, pin in waiting.items()}
    return replace(head, pins=head.pins | filled)


def unpin(remote: Remote, label: str) -> bool:
    """True if there was such a pin."""
    found = []

    def change(head: Head) -> Head:
        if label not in head.pins:
            return head
        found.append(label)
        return replace(head, pins={k: pin for k, pin in head.pins.items() if k != label})

    edit_head(remote, change)
    return bool(found)


def _with(head: Head, label: str, new: Pin) -> Head:
    if len(head.pins) >= _MOST:
        raise BadSettings(f"A name can have {_MOST:,} pins. Remove one, or a VolumeSnapshot.")
    return replace(head, pins=head.pins | {label: new})


def _require_pinnable(remote: Remote, label: str) -> None:
    if not LABEL.fullmatch(label):
        raise BadSettings(
            f"{label[:63]!r} cannot be a label. Use up to 63 letters, digits and . _ -, starting "
            "with a letter or a digit."
        )
    if has_older_owner(remote, seen := existing_head(remote)):
        raise LeaseHeld(
            f"{seen.head.owner} runs an earlier ridealong, which a pin would stop. Upgrade it."
        )
