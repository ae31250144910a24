"""One name's copy. docs/format.md has the rules that each step keeps."""

import logging
from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from backends.store import restic_variables
from snapshots.errors import Damaged, NameTaken, Overtaken
from snapshots.history import kept_states
from snapshots.history.head import CommitRef, Head, Mirrored, Time, VersionedHead
from snapshots.history.kept_states import Content
from snapshots.history.remote import Remote
from snapshots.maintenance.destroy import destroy
from snapshots.maintenance.mirror import checks, expiry, heads, objects
from snapshots.progress import Progress
from snapshots.repository.layout import new_id

log = logging.getLogger(__name__)


class Outcome(Struct):
    """One row of what `mirror` prints."""

    name: str
    result: Literal["updated", "unchanged", "destroyed", "expired", "failed"] = "failed"
    commit: CommitRef | None = None  # the copy's newest
    mirrored_at: Time | None = None  # when the copy was last known to equal its source
    sent_bytes: int = 0
    deleted_bytes: int = 0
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
        self._begun = f"{kept_states.folder(target.layout)}begun"
        self._seen: VersionedHead | None = None
        self._last: Content | None = None
        self._new: Content | None = None
        self._head: Head | None = None

    def open(self) -> None:
        target = self._target
        # Until its first head, a copy counts as one whose head is missing, and no pod starts empty.
        is_begun = any(entry.key == self._begun for entry in target.patient.list(self._begun))
        self._seen = target.read_head(may_be_missing=is_begun)
        self._states = kept_states.listed(target)
        self._last = self._states[-1].read(target) if self._states else None
        self._is_begun, self._copied = is_begun, objects.of_copy(target)
        if self._seen and not (own := self._seen.head).destroyed:
            if not own.mirror:
                raise NameTaken(
                    f"{self._where} has a history of its own, or a pod has started from this copy. "
                    "Mirror to another prefix, or `ridealong destroy` it there."
                )
            self.outcome.commit, self.outcome.mirrored_at = own.commit, own.mirror.at
            if own.lasting - own.mirror.lasting:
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
            self._new = Content(None, []) if self._last and self._last.head else None
            return True
        listed = objects.of_source(source, head.history)
        now = source.read_head()
        if not heads.keeps_all_of(head, now.head if now else None):
            return False
        if lacking := checks.named_by(head) - listed.keys():
            if now and now.head.catalog != head.catalog:
                return False
            raise self._damaged(min(lacking), "is missing")
        for key in (key for key, size in listed.items() if self._copied.get(key, size) != size):
            raise self._damaged(key, "has been overwritten")
        last = self._last
        is_same = last and last.head and heads.essence(last.head) == heads.essence(head)
        if is_same and last and listed.keys() <= self._copied.keys() & last.keys:
            self._new = None
            return True
        return self._bring(head, listed)

    def _bring(self, head: Head, listed: objects.Sizes) -> bool:
        def on_sent(key: str, size: int) -> None:
            self._copied[key] = size
            self.outcome.sent_bytes += size

        source, target = self.source, self._target
        keyring = checks.keyring_of(source, target, head.history, self._copied.keys())
        if not self._is_begun:
            target.probe()
            target.put(self._begun, b"")
            self._is_begun = True
        wanted = {key: size for key, size in listed.items() if key not in self._copied}
        master = keyring.master if keyring else None
        if not objects.send(source, target, wanted, master, self._progress, on_sent):
            return False
        reached = checks.reached_by(head, target, keyring) if keyring else set()
        if lacking := reached - listed.keys():
            raise self._damaged(min(lacking), "is missing")
        self._new = Content(heads.for_the_copy(head, None), sorted(listed))
        return True

    def _damaged(self, key: str, how: str) -> Damaged:
        return Damaged(
            f"{self.source.url(f'{self.source.layout.name}/{key}')} {how}, so the copy stays as it "
            "was. Run `ridealong verify` on the source."
        )

    def publish(self, read_at: datetime) -> None:
        """`read_at` is a time before the source's head was read."""
        target, outcome, own = self._target, self.outcome, self._own
        if self._new:
            after = [state.time + timedelta(microseconds=1) for state in self._states[-1:]]
            kept_states.add(target, max([read_at, *after]), self._new)  # a clock may step back
        if self._head:
            old = self._seen.head if self._seen else None
            mark = Mirrored(identity(self.source), read_at, self._head.lasting)
            if self._head.mirror:  # a copy of a copy is no newer than that one
                mark = replace(mark, at=min(read_at, self._head.mirror.at))
            self._swap(replace(heads.for_the_copy(self._head, old), mirror=mark))
            is_changed = not own or heads.essence(own) != heads.essence(self._head)
            outcome.result = "updated" if self._new or is_changed else "unchanged"
            outcome.commit, outcome.mirrored_at = self._head.commit, mark.at
            trouble = heads.setback(own, self._head) if own else None
        else:
            if own:
                self._swap(own)  # which tells the store's time
            outcome.result, trouble = "destroyed", "has been destroyed" if self._new else None
        if trouble and own and own.mirror:
            outcome.warning = (
                f"{outcome.name} {trouble}. If that was not meant, the copy still has it as of "
                f"{own.mirror.at.isoformat()}."
            )
            log.warning("%s", outcome.warning)

    def _swap(self, head: Head) -> None:
        new = replace(head, nonce=new_id())
        self._seen = self._target.swap_head(self._seen, new, self._target.patience_s)
        if not self._seen or self._seen.head.nonce != new.nonce:
            raise Overtaken(f"Something else changed {self._where} meanwhile. Run mirror again.")

    def expire(self, keep_s: float) -> None:
        target, outcome = self._target, self.outcome
        states = kept_states.listed(target) if self._new else self._states
        if not (self._own and self._seen and len(states) > 1):
            return
        if count := expiry.expired(states, expiry.store_time(target), keep_s):
            if states[count:] == states[-1:] and not states[-1].commit:
                outcome.deleted_bytes = destroy(target, self._seen)
                outcome.result, outcome.commit, outcome.mirrored_at = "expired", None, None
            else:
                outcome.deleted_bytes = expiry.sweep(target, states, count)
