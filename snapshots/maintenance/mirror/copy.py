"""One name's copy. docs/format.md has the rules that each step keeps."""

import logging
from collections.abc import Set
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from backends.errors import BadSettings
from backends.store import restic_variables
from snapshots.errors import Damaged, NameTaken, Overtaken
from snapshots.history import kept_states
from snapshots.history.head import CommitRef, Head, Mirrored, Setback, Time, VersionedHead
from snapshots.history.kept_states import Content, PastRemote
from snapshots.history.remote import Remote
from snapshots.maintenance.destroy import destroy
from snapshots.maintenance.mirror import checks, expiry, heads, objects
from snapshots.progress import Progress
from snapshots.repository.layout import new_id

log = logging.getLogger(__name__)

_MOST_SKEW = timedelta(minutes=5)
_DESTROYED = "has been destroyed"


class Outcome(Struct):
    """One row of what `mirror` prints."""

    name: str
    result: Literal["updated", "unchanged", "destroyed", "expired", "skipped", "failed"] = "failed"
    commit: CommitRef | None = None  # the copy's newest
    mirrored_at: Time | None = None  # when the copy was last known to equal its source
    sent_bytes: int = 0
    deleted_bytes: int = 0
    setback_at: Time | None = None  # when the mirror saw what `warning` says
    warning: str | None = None
    error: str | None = None
    exit_code: int = 0


def identity(source: Remote) -> str:
    """Unlike the store's URL, this has the endpoint, or the account."""
    account = restic_variables(source.store).values()
    return " ".join([*account, source.store.restic_url("").rstrip("/")])


class Copy:
    """Call `open`, `fetch` until it succeeds, `publish` and `expire`."""

    def __init__(self, source: Remote, target: Remote, progress: Progress) -> None:
        self.source, self._target, self._progress = source, target, progress
        self.outcome = Outcome(source.layout.name)
        self._where = target.url(target.layout.name)
        self._begun = target.layout.copy_begun
        self._seen: VersionedHead | None = None
        self._last: Content | None = None
        self._new: Content | None = None
        self._head: Head | None = None
        self._is_checked = False

    def open(self) -> None:
        target = self._target
        # Until its first head, a copy counts as one whose head is missing, and no pod starts empty.
        is_begun = target.was_mirrored_to()
        self._seen = target.read_head(may_be_missing=is_begun)
        self._states = kept_states.listed(target)
        with suppress(Damaged):  # a new state then follows it
            self._last = self._states[-1].read(target) if self._states else None
        self._was_checked = bool(self._states) and self._states[-1].is_checked
        self._is_begun, self._copied = is_begun, objects.of_copy(target)
        if self._seen and not (own := self._seen.head).destroyed:
            if not own.mirror:
                raise NameTaken(
                    f"{self._where} has a history of its own, or a pod has started from this copy. "
                    "It may hold the newest data, so mirror to another prefix."
                )
            self.outcome.commit, self.outcome.mirrored_at = own.commit, own.mirror.at
            if heads.asked(own) - own.mirror.asked:
                raise NameTaken(
                    f"A pin or a rollback was asked for in {self._where}, and mirroring would drop "
                    "it. Remove the pin, or cancel the rollback."
                )

    @property
    def _own(self) -> Head | None:
        return self._seen.head if self._seen and self._seen.head.mirror else None

    def fetch(self, head: Head | None) -> bool:
        """Bring the objects of `head`. False if the owner pruned meanwhile, so that it is stale."""
        self._head, own, source = head, self._own, self.source
        is_same_history = own and head and own.history == head.history
        if own and own.mirror and own.mirror.source != identity(source) and not is_same_history:
            raise NameTaken(
                f"{self._where} is a copy from {own.mirror.source}. Use another prefix."
            )
        if head is None:
            if source.read_head() is None and (own or self._states):
                raise Damaged(
                    f"{source.url(source.layout.name)} has vanished, and its copy stays as it is. "
                    "If that was meant, `ridealong destroy` the copy."
                )
            self._new = Content(None, []) if self._states and self._states[-1].commit else None
            self._is_checked = False
            return True
        listed = objects.of_source(source, head.history)
        now = source.read_head()
        if not heads.keeps_all_of(head, now.head if now else None):
            return False
        if lacking := checks.lacking(head, listed.keys()):
            if now and now.head.catalog != head.catalog:
                return False
            raise self._damaged(min(lacking), "is missing")
        for key in (key for key, size in listed.items() if self._copied.get(key, size) != size):
            raise self._damaged(key, "has been overwritten")
        self._new, self._is_checked = None, self._was_checked
        if self._is_known(head, listed.keys()) and (self._was_checked or not source.password):
            return True
        return self._bring(head, listed)

    def _is_known(self, head: Head, keys: Set[str]) -> bool:
        if not ((last := self._last) and last.head):
            return False
        is_same = heads.essence(last.head) == heads.essence(head)
        return is_same and keys <= self._copied.keys() & last.keys

    def _bring(self, head: Head, listed: objects.Sizes) -> bool:
        def on_sent(key: str, size: int) -> None:
            self._copied[key] = size
            self.outcome.sent_bytes += size

        def is_needed(key: str) -> bool:
            """A repaired source keeps its damaged packs until it can prune."""
            is_pack = key.startswith(f"history-{head.history}/restic/data/")
            return not (is_pack and keyring) or key in checks.reached_by(head, source, keyring)

        source, target = self.source, self._target
        keyring = checks.keyring_of(source, target, head.history, self._copied.keys())
        if not self._is_begun:
            target.probe()
            target.put(self._begun, b"")
            self._is_begun = True
        wanted = {key: size for key, size in listed.items() if key not in self._copied}
        master = keyring.master if keyring else None
        if not objects.send(source, target, wanted, master, self._progress, on_sent, is_needed):
            return False
        keys = listed.keys() & self._copied.keys()
        reached = checks.reached_by(head, target, keyring) if keyring else set()
        if lacking := reached - keys:
            raise self._damaged(min(lacking), "is missing")
        is_checked = bool(keyring and checks.has_own_key(source, head.history, keyring, keys))
        if is_checked > self._was_checked or not self._is_known(head, keys):
            self._new = Content(heads.for_the_copy(head, None), sorted(keys))
            self._is_checked = is_checked
        return True

    def _damaged(self, key: str, how: str) -> Damaged:
        return Damaged(
            f"{self.source.url(f'{self.source.layout.name}/{key}')} {how}, so the copy stays as it "
            "was. Run `ridealong verify` on the source."
        )

    def publish(self, read_at: datetime, keep_s: float) -> None:
        """`read_at` is a time before the source's head was read."""
        if self._new:
            self._add_state(self._new, read_at)
        if self._head:
            self._follow(self._head, read_at)
        else:
            self._outlive(read_at)
        outcome, mark = self.outcome, self._own.mirror if self._own else None
        if self._own and mark:
            outcome.commit, outcome.mirrored_at = self._own.commit, mark.at
            if (last := mark.setback) and (read_at - last.at).total_seconds() < keep_s:
                outcome.setback_at = last.at
                outcome.warning = (
                    f"{outcome.name} {last.what}. If that was not meant, the copy still has it as "
                    f"of {last.good_at.isoformat()}."
                )
                log.warning("%s", outcome.warning)

    def _add_state(self, content: Content, read_at: datetime) -> None:
        target, now = self._target, self.source.clock.now
        before = now()
        target.put(self._begun, b"")
        stored = expiry.store_time(target, self._begun)
        if stored and not before - _MOST_SKEW <= stored <= now() + _MOST_SKEW:
            raise BadSettings(
                f"This machine's clock says {before.isoformat(timespec='seconds')}, and the copy's "
                f"store says {stored.isoformat(timespec='seconds')}. Set the clock, since states "
                "are found by their time."
            )
        after = [state.time + timedelta(microseconds=1) for state in self._states[-1:]]
        kept_states.add(target, max([read_at, *after]), content, is_checked=self._is_checked)

    def _follow(self, head: Head, read_at: datetime) -> None:
        own, source, setback = self._own, self.source, None
        if own and own.mirror:
            is_shut_out = source.password and self._was_checked and not self._is_checked
            what = "no longer opens with the mirror's password" if is_shut_out else None
            what = heads.setback(own, head) or what
            setback = Setback(read_at, what, own.mirror.at) if what else own.mirror.setback
        at = min(read_at, head.mirror.at) if head.mirror else read_at  # a copy of a copy
        at = source.time if isinstance(source, PastRemote) else at
        mark = Mirrored(identity(source), at, heads.asked(head), setback)
        old = self._seen.head if self._seen else None
        self._swap(replace(heads.for_the_copy(head, old), mirror=mark))
        is_changed = self._new or not own or heads.essence(own) != heads.essence(head)
        self.outcome.result = "updated" if is_changed else "unchanged"

    def _outlive(self, read_at: datetime) -> None:
        """The source is destroyed. The swap also tells the store's time."""
        if (own := self._own) and (mark := own.mirror):
            if self._new or not (mark.setback and mark.setback.what == _DESTROYED):
                # A kill may have left the head behind the last state, which expires later.
                last = [state for state in self._states if state.commit][-1]
                head, at = last.read(self._target).head or own, max(mark.at, last.time)
                mark = Mirrored(
                    mark.source, at, heads.asked(head), Setback(read_at, _DESTROYED, at)
                )
                own = replace(heads.for_the_copy(head, own), mirror=mark)
            self._swap(own)
        self.outcome.result = "destroyed"

    def _swap(self, head: Head) -> None:
        new = replace(head, nonce=new_id())
        self._seen = self._target.swap_head(self._seen, new, self._target.patience_s)
        if not self._seen or self._seen.head.nonce != new.nonce:
            raise Overtaken(f"Something else changed {self._where} meanwhile. Run mirror again.")

    def expire(self, keep_s: float) -> None:
        target, outcome = self._target, self.outcome
        if not (self._own and self._seen):
            return
        if (verify := self._own.upkeep.verify) and verify.exit_code:
            raise Damaged(
                f"{self._where} failed its last verify, so none of its states expire. Delete the "
                "object that verify names from the copy, run mirror, and verify the copy again."
            )
        if len(states := kept_states.listed(target) if self._new else self._states) < 2:
            return
        now = expiry.store_time(target, target.layout.head)
        if not states[-1].commit and expiry.outlived(states, now, keep_s) == states[:-1]:
            deleted = destroy(target, self._seen)
            self.outcome = Outcome(outcome.name, "expired", deleted_bytes=deleted)
        elif old := expiry.to_sweep(states, now, keep_s):
            outcome.deleted_bytes = expiry.sweep(target, states, old)
