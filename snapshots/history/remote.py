"""One name in one store: reading its head and swapping it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

from backends.errors import BadSettings, Conflict, NotFound, RidealongError, StoreUnavailable
from backends.pacing import pacer_of
from backends.probe import probe
from backends.retry import retry
from snapshots.errors import HeadMissing, NoHistory
from snapshots.history.head import Head, VersionedHead, decode, encode, in_needed_format
from snapshots.repository.bucket import Bucket
from snapshots.repository.layout import Layout, check_name

_PROBE_LIFE_S = 600  # a scratch key serves one attempt, which ends long before this


@dataclass(frozen=True)
class Remote(Bucket):
    """A Bucket, and the head in it."""

    def named(self, name: str) -> "Remote":
        """Another name in the same store, with the same password."""
        return replace(self, layout=Layout(check_name(name)))

    def probe(self) -> None:
        probe(self.store, self.layout.scratch, self.patience_s, self.clock)
        with suppress(RidealongError, NotFound):  # gc gets what is left
            self._delete_old_scratch()

    def _delete_old_scratch(self) -> None:
        """A probe that was killed leaves its key behind."""
        listed = [entry.key for entry in self.store.list(self.layout.prefix("probe"))]
        for key in filter(self.layout.is_scratch, listed):
            if (self.store.get_versioned(key).age_s or 0) > _PROBE_LIFE_S:
                self.store.delete(key)

    @property
    def swap_spacing_s(self) -> float:
        """The least time between two swaps of the head. 0 if the store has no such limit."""
        return pacer_of(self.store).spacing_s

    def swap_wait_s(self) -> float:
        return pacer_of(self.store).wait_s(self.layout.head)

    def require_window(self, window_s: float) -> None:
        """Refuse a window shorter than two turns to swap.

        A write that just misses one commit waits a whole turn, and then for its own upload.
        """
        if window_s < (least_s := 2 * self.swap_spacing_s):
            raise BadSettings(
                f"{self.store.url} takes one write a second to a key, so it cannot hold a window "
                f"of {window_s:g} s. Set RIDEALONG_WINDOW to {least_s:g}s or more."
            )

    def no_history(self) -> NoHistory:
        return NoHistory(
            f"Nothing is saved as {self.url(self.layout.name)}. "
            "Check RIDEALONG_STORE and RIDEALONG_NAME."
        )

    def head_missing(self) -> HeadMissing:
        return HeadMissing(
            f"{self.url(self.layout.head)} is missing, though this name had a history. "
            "Put it back, or recover the data with stock restic and use a new name."
        )

    def peek_head(self) -> VersionedHead | None:
        """Read the head in one attempt. None means only that the object is absent."""
        try:
            found = self.store.get_versioned(self.layout.head)
        except NotFound:
            return None
        return VersionedHead(
            decode(found.data, self.url(self.layout.head)), found.version, found.age_s
        )

    def read_head(self, *, may_be_missing: bool = False) -> VersionedHead | None:
        """Read the head. None only when the store positively shows that the name was never used."""
        seen = retry(self.peek_head, self.patience_s, self.clock)
        if seen is None and not may_be_missing and self._has_objects():
            # The head is created first, so another first start would have made it by now.
            seen = retry(self.peek_head, self.patience_s, self.clock)
            if seen is None and self.was_mirrored_to():
                raise HeadMissing(
                    f"{self.url(self.layout.head)} is missing. A mirror has copied to this name: "
                    "if its first run has not finished, let it finish or run it again. Otherwise "
                    "put the head back, or recover the data with stock restic and use a new name."
                )
            if seen is None:
                raise self.head_missing()
        return seen

    def was_mirrored_to(self) -> bool:
        key = self.layout.copy_begun
        return any(entry.key == key for entry in self.patient.list(key))

    def _has_objects(self) -> bool:
        return any(
            self.layout.folder_id(kind, entry.key)
            for kind in ("history", "rescued")
            for entry in self.patient.list(self.layout.prefix(kind))
        )

    def swap_head(
        self, old: VersionedHead | None, new: Head, patience_s: float, *, hurried: bool = False
    ) -> VersionedHead | None:
        """Try to replace `old`, and return the head once it is no longer `old`.

        The swap landed if the result has the nonce of `new`. StoreUnavailable leaves it
        undecided: it may land at any time until the head changes.
        """
        version, new = old.version if old else None, in_needed_format(new)

        def attempt() -> VersionedHead | None:
            try:
                swapped = self.store.swap(self.layout.head, encode(new), version, hurried=hurried)
                return VersionedHead(new, swapped, 0.0)
            except (Conflict, StoreUnavailable) as failure:
                # Even a refusal may be of our own write, repeated by a proxy.
                seen = self.peek_head()
                if (seen.version if seen else None) != version:
                    return seen
                if isinstance(failure, StoreUnavailable):
                    raise
                raise StoreUnavailable(
                    f"{self.url(self.layout.head)} refused a swap of its current version."
                ) from None

        return retry(attempt, patience_s, self.clock)


@dataclass(frozen=True)
class Source:
    """A commit to copy: by id, the newest at a time, or the newest."""

    remote: Remote
    at: str | datetime | None
