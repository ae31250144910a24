"""Rounds: how several names, each with a head of its own, come back from one instant.

The owner of a group saves all its members at one instant, and has each record the round's number,
changed or not. A round counts once every member has recorded it. Until then each keeps the commit
of the last complete round, and a successor goes back to that. docs/format.md has the rules.
"""

from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from snapshots.errors import Damaged, HeadMissing, NoHistory
from snapshots.history.head import Head, Round
from snapshots.history.head_edits import edit_head
from snapshots.history.lease import Lease
from snapshots.history.remote import Remote
from snapshots.repository.layout import new_id

Heads = Mapping[str, Head | None]
"""By name."""


def last_complete(own: Round, heads: Heads) -> int:
    """The last round that every member recorded. No swap of a round may still be in doubt."""
    records: list[Round | None] = [own]
    for name, term in own.members.items():
        head = heads.get(name)
        if head and head.history == term.history and not head.destroyed:
            records.append(head.round if _is_in(own, head) else None)
    found = [record for record in records if record]
    if closed := [record.complete for record in found if record.closed]:
        return closed[0]
    if all(record and record.number == own.number for record in records):
        return own.number
    return max(record.complete for record in found)


def passed_over_for(remote: Remote, head: Head) -> str | None:
    """The commit that counts in place of the newest, if that one's round is unfinished."""
    if not ((own := head.round) and own.before):
        return None
    heads: dict[str, Head | None] = {remote.layout.name: head}
    for name in () if own.closed else own.members.keys() - heads.keys():
        with suppress(Damaged, HeadMissing):  # another name's damage must not hide this one
            seen = remote.named(name).read_head()
            heads[name] = seen.head if seen else None
    return own.before if last_complete(own, heads) < own.number else None


def _is_in(own: Round, head: Head) -> bool:
    return bool(head.round and head.round.group == own.group)


def _is_decided(record: Round) -> bool:
    return record.closed or record.number == record.complete


def _commit_in(head: Head, number: int | None) -> str | None:
    """The member's commit in its last complete round, which is `number`."""
    earlier = head.round.before if head.round and head.round.number != number else None
    return earlier or (head.commit.id if head.commit else None)


def _common_record(heads: Mapping[str, Head]) -> Round | None:
    """The latest record, if these heads, and no others, make up one open group."""
    members = {name: head.term for name, head in heads.items()}
    records = [head.round for head in heads.values() if head.round and not head.round.closed]
    same = [r for r in records if (r.group, r.members) == (records[0].group, members)]
    return max(same, key=lambda record: record.number) if len(same) == len(heads) else None


def is_complete(leases: Mapping[str, Lease]) -> bool:
    """Whether all have recorded the group's last round. `leases` must be just proven."""
    heads = {name: lease.head for name, lease in leases.items()}
    record = _common_record(heads)
    return record is not None and last_complete(record, heads) == record.number


def begin(leases: Mapping[str, Lease]) -> dict[str, Round]:
    """What each member is to record for the next round. `leases` must be just proven."""
    heads = {name: lease.head for name, lease in leases.items()}
    records = {name: head.round for name, head in heads.items() if head.round}
    complete = {name: last_complete(record, heads) for name, record in records.items()}
    if last := _common_record(heads):
        new = replace(last, number=last.number + 1, complete=last_complete(last, heads))
    else:
        # Once one has left the old group, the others could no longer tell that it was complete.
        for name, record in records.items():
            if record.number == complete[name] and not record.closed:
                finish({name: leases[name]})
                _record_completion(leases[name])
        members = {name: head.term for name, head in heads.items()}
        new = Round(new_id(), members, number=1, complete=0, before=None)
    return {n: replace(new, before=_commit_in(head, complete.get(n))) for n, head in heads.items()}


def recorded(head: Head, record: Round | None) -> Head:
    """The head with a record from `begin`. Use it in the swap of the round's commit, if any."""
    if record and head.commit and record.before == head.commit.id:
        record = replace(record, before=None)
    return replace(head, round=record)


def finish(leases: Mapping[str, Lease]) -> None:
    """Every member has recorded the round. This sends nothing."""
    for lease in leases.values():
        lease.complete_round = lease.seen.head.round


def _record_completion(lease: Lease) -> None:
    if lease.head != lease.seen.head:
        lease.update(lambda head: head)


def leave(leases: Mapping[str, Lease], name: str) -> None:
    """Take one member out, just after `finish`."""

    def without(head: Head) -> Head:
        staying = {n: t for n, t in head.round.members.items() if n != name} if head.round else {}
        record = replace(head.round, members=staying) if head.round and len(staying) > 1 else None
        return replace(head, round=record)

    for lease in leases.values():
        _record_completion(lease)
    for other in sorted(leases.keys() - {name}):
        leases[other].update(without)
    leases[name].update(lambda head: replace(head, round=None))


def has_left(own: Round, name: str, head: Head | None) -> bool:
    """Whether that member will record no more rounds of the group, so that none need wait."""
    if head is None:
        return True
    if head.round and _is_in(own, head):
        return head.round.closed
    return _is_decided(own) or head.term != own.members[name] or head.lease.released


def closed_at(record: Round, complete: int) -> Round:
    before = None if record.number == complete else record.before
    return replace(record, complete=complete, before=before, closed=True)


def close(remote: Remote, lease: Lease, running: Mapping[str, Lease] | None = None) -> None:
    """End the group of `lease`'s name, if any, and tell every member which round counts.

    The members are fenced first, so that the answer cannot change. Those that this process is
    `running` are not: they must be just proven, and must record nothing meanwhile.
    """
    if not (own := lease.head.round):
        return
    leases = {**(running or {}), remote.layout.name: lease}
    others = {name: remote.named(name) for name in sorted(own.members.keys() - leases.keys())}
    try:
        heads = {name: _fenced(other, own) for name, other in others.items()}
    except (Damaged, HeadMissing) as error:
        if lease.head.rollback and not running:  # the user has chosen the commit
            return
        raise Damaged(
            f"{error} {remote.layout.name} was saved together with that name. To go on without "
            "it, choose a commit with `ridealong rollback`."
        ) from None
    # Another successor drops its own record only after it has closed ours, so read ours last.
    lease.update(lambda head: head)
    own = lease.head.round or own
    complete = last_complete(own, heads | {name: each.head for name, each in leases.items()})

    def closed(head: Head) -> Head:
        if not (record := head.round) or record.group != own.group or record.closed:
            return head
        return replace(head, round=closed_at(record, complete))

    for other in others.values():
        with suppress(NoHistory):
            edit_head(other, closed)
    for each in leases.values():
        if closed(each.head) != each.head:
            each.update(closed)


def _fenced(remote: Remote, own: Round) -> Head | None:
    """The member's head, once the group's owner can no longer record a round in it."""
    while seen := remote.read_head():
        may_record = _is_in(own, seen.head) or not _is_decided(own)
        if seen.head.term != own.members[remote.layout.name] or not may_record:
            return seen.head
        if fence := Lease.borrow(remote, seen):
            return fence.head
    return None
