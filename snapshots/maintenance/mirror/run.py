"""Choosing the names to mirror, and bringing each one's copy up to date."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

from backends.errors import BadSettings, RidealongError
from snapshots.errors import NoHistory, NoSuchSnapshot, Overtaken
from snapshots.history import kept_states
from snapshots.history.head import Head
from snapshots.history.remote import Remote
from snapshots.maintenance.mirror import heads
from snapshots.maintenance.mirror.copy import Copy, Outcome, identity
from snapshots.maintenance.names import StoredName, list_names
from snapshots.progress import Progress

log = logging.getLogger(__name__)

_TRIES = 30  # each sends less than the one before


@dataclass(frozen=True)
class Mirror:
    source: Remote  # its password may be empty
    target: Remote
    keep_s: float
    progress: Progress
    as_of: datetime | None = None  # for a source that is itself a copy
    beside: Callable[[Remote, Remote, Head], None] = lambda *_: None  # copies what goes with a name

    def run(self, under: str, *, only_it: bool) -> list[Outcome]:
        """One name's failure stops only those that are saved together with it."""
        if identity(self.source) == identity(self.target):
            raise BadSettings("--to-store is the source itself. Give another bucket or prefix.")
        groups: dict[str, list[str]] = {}
        for name, head in self._names(under, only_it=only_it).items():
            groups.setdefault(head.round.group if head and head.round else name, []).append(name)
        outcomes = [each for names in groups.values() for each in self._update(names)]
        if all(each.result == "skipped" for each in outcomes):
            if outcomes and self.as_of:
                raise NoHistory(
                    f"No name under {self.source.url(under)} has a state from that time. --as-of "
                    "reads a mirror's copy, so that must be the source."
                )
            raise NoHistory(
                f"Nothing is saved under {self.source.url(under)}. `ridealong names` lists what is."
            )
        return outcomes

    def _names(self, under: str, *, only_it: bool) -> dict[str, Head | None]:
        """Those of the source, and those that it had."""

        def listed(remote: Remote) -> Iterator[tuple[StoredName, Head | None, bool]]:
            for found in list_names(remote, under):
                head = found.seen.head if found.seen else None
                is_copy = bool(head and head.mirror and head.mirror.source == identity(self.source))
                if found.name == under or not only_it:
                    yield found, head, is_copy

        names: dict[str, Head | None] = {
            f.name: None for f, _, is_copy in listed(self.target) if is_copy
        }
        for found, head, _ in listed(self.source):
            if not self._is_in_the_target(found.name) and (found.error or (head and head.commit)):
                names[found.name] = head
        return dict(sorted(names.items()))

    def _is_in_the_target(self, name: str) -> bool:
        """As when the copy lies below the source's prefix."""
        source, target = f"{identity(self.source)}/", f"{identity(self.target)}/"
        return target.startswith(source) and f"{source}{name}/".startswith(target)

    def _update(self, names: list[str]) -> list[Outcome]:
        copies, others = [], []
        for name in names:
            try:
                source = self.source.named(name)
                source = kept_states.as_of(source, self.as_of) if self.as_of else source
                copies.append(Copy(source, self.target.named(name), self.progress))
            except NoSuchSnapshot as error:  # it may be younger
                log.warning("%s", error)
                others.append(Outcome(name, "skipped", warning=str(error)))
            except RidealongError as error:
                others.append(Outcome(name))
                _fail(others[-1:], error)
        try:
            if copies:
                self._together(copies)
        except RidealongError as error:
            _fail([copy.outcome for copy in copies], error)
        return [copy.outcome for copy in copies] + others

    def _together(self, copies: list[Copy]) -> None:
        for copy in copies:
            copy.open()
        for _ in range(_TRIES):
            read_at = self.source.clock.now()
            found = heads.at_one_instant([copy.source for copy in copies])
            if found and all(copy.fetch(found[copy.outcome.name]) for copy in copies):
                break
        else:
            raise Overtaken(f"{copies[0].outcome.name} kept changing. Run mirror again.")
        for copy in copies:
            if head := found[copy.outcome.name]:
                self.beside(copy.source, self.target, head)
        for copy in copies:
            copy.publish(read_at, self.keep_s)
        for copy in copies:
            copy.expire(self.keep_s)


def _fail(outcomes: list[Outcome], error: RidealongError) -> None:
    log.warning("Not mirrored: %s", error)
    for outcome in outcomes:
        outcome.result, outcome.error, outcome.exit_code = "failed", str(error), error.exit_code
