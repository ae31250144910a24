"""One round of protection at a time: look at the volumes, and commit what is unsaved."""

import logging
from collections import deque
from collections.abc import Callable
from datetime import datetime, timedelta

from msgspec.structs import replace

from backends.clock import Clock
from sidecar import schedule
from sidecar.conditions import Conditions
from sidecar.exposure import Exposure
from sidecar.tenure import Tenure
from sidecar.watcher import Watcher
from snapshots.catalog import Catalog, Commit
from snapshots.config import Config
from snapshots.disk import content
from snapshots.disk.changes import Hints, Survey
from snapshots.errors import NotConsistent
from snapshots.head import Head
from snapshots.saver import Saver

log = logging.getLogger(__name__)


class Tracker:
    def __init__(
        self,
        config: Config,
        clock: Clock,
        tenure: Tenure,
        saver: Saver,
        conditions: Conditions,
        *,
        wake: Callable[[], None],
        on_look: Callable[[], None],
        on_commit: Callable[[str, float], None],
    ) -> None:
        self._config = config
        self._clock = clock
        self._tenure = tenure
        self._saver = saver
        self._conditions = conditions
        self._wake = wake
        self._on_look = on_look
        self._on_commit = on_commit
        self._watcher = Watcher(config.volumes, config.excludes, self._on_change)
        self._written: Hints = {}
        self._save_times_s: deque[float] = deque([1.0], maxlen=4)
        self._scan_s = 0.0
        self._scanned_at = 0.0
        self._glance_s = 0.0
        self._glanced_at = 0.0
        self._glances_empty = 0
        self._thorough_next = True
        self._resumed = False
        self.exposure = Exposure(clock.monotonic())
        self.missed_changes = 0

    def close(self) -> None:
        self._watcher.close()

    def _on_change(self) -> None:
        if self.exposure.touch(self._clock.monotonic()):
            self._wake()

    def _events_trusted(self) -> bool:
        baseline = self._saver.baseline
        return self._watcher.whole and not (baseline and baseline.mapped)

    def due_at(self) -> float:
        window_s, since = self._config.window_s, self.exposure.unsaved_since
        if not self._resumed or self._glances_empty > 1:
            return 0.0
        if since is not None:
            return since + schedule.save_delay_s(window_s, max(self._save_times_s))
        trusted = self._events_trusted()
        return self._scanned_at + schedule.scan_delay_s(window_s, self._scan_s, trusted)

    def glance_at(self) -> float:
        unsaved = self.exposure.unsaved_since is not None
        delay_s = schedule.glance_delay_s(self._config.window_s, self._glance_s, unsaved)
        return self._glanced_at + delay_s

    def glance(self) -> None:
        """The checks that cannot wait for the next scan, and need none."""
        began, baseline = self._clock.monotonic(), self._saver.baseline
        if self.exposure.unsaved_since is not None:
            # Twice running, since an app may delete its only file just to write it again.
            emptied = self._saver.looks_emptied(self._tenure.newest())
            self._glances_empty = self._glances_empty + 1 if emptied else 0
        elif baseline and content.mapped_files(baseline.entries) - baseline.mapped:
            self.exposure.touch(self._glanced_at)
        self._glanced_at = self._clock.monotonic()
        self._glance_s = self._glanced_at - began

    def safe_as_of(self) -> datetime:
        since = self.exposure.at_risk_since
        if since is None and not self._events_trusted():
            since = self.exposure.verified_at
        return self._clock.now() if since is None else self._wall_time(since)

    def _wall_time(self, moment: float) -> datetime:
        return self._clock.now() - timedelta(seconds=self._clock.monotonic() - moment)

    def report(self, head: Head) -> Head:
        """What others may know of this owner: every swap carries it."""
        return replace(
            head,
            safe_as_of=self.safe_as_of() if self._resumed else head.safe_as_of,
            window_s=self._config.window_s,
            conditions={c.type: c.since for c in self._conditions.all()},
        )

    def watch(self) -> None:
        self._watcher.refresh()
        if self._watcher.problem:
            self._conditions.set(
                "watch",
                "polling",
                f"Cannot watch the volumes ({self._watcher.problem}), so they are polled. If a "
                "limit was reached, raise fs.inotify.max_user_watches or max_user_instances.",
            )
        else:
            self._conditions.clear("watch")

    def _survey(self, *, thorough: bool, folder_times: bool) -> tuple[float, Survey]:
        self.watch()
        self.exposure.begin()
        began, self._glances_empty = self._clock.monotonic(), 0
        self._written |= self._watcher.take()
        survey = self._saver.survey(
            self._written, self._tenure.newest(), thorough=thorough, folder_times=folder_times
        )
        self._written = {k: v for k, v in self._written.items() if k in survey.listing.entries}
        self._scanned_at = self._glanced_at = self._clock.monotonic()
        self._scan_s = self._scanned_at - began
        self._on_look()
        if not survey.unsaved:
            self._saver.note_handles(survey)
            self._written.clear()
            self.exposure.settle(began, still_moving=False)
        return began, survey

    def poll(self) -> None:
        """Check by stat that the silence of the watcher is true. The store is not asked."""
        trusted = self._events_trusted()
        _, survey = self._survey(thorough=True, folder_times=not self._config.excludes.custom)
        self._thorough_next = survey.unsaved
        if survey.unsaved and (not trusted or self.exposure.unsaved_since is None):
            self.exposure.found_unannounced()
            if trusted:
                self.missed_changes += 1
                self._watcher.distrust()
                log.info("A scan found a change that raised no event.")

    def save(self, *, promised: bool, exact: bool = False, force: bool = False) -> Commit | None:
        """`promised` if a caller will be told that it is durable. None if nothing was unsaved."""
        started, window_s = self._clock.monotonic(), self._config.window_s
        history, lease = self._tenure.confirm(self.report)
        self._conditions.clear("lease")
        self._resume(lease.head)
        if force:
            self._saver.accept_volumes()
            self._watcher.distrust()
        announced = self.exposure.unsaved_since is not None
        folder_times = exact or announced or not self._config.excludes.custom
        thorough = promised or self._thorough_next
        began, survey = self._survey(thorough=thorough, folder_times=folder_times)
        if not survey.unsaved:
            self._thorough_next = False
            return None
        if self.exposure.unsaved_since is None:
            self.exposure.found_unannounced()

        previous, safe_as_of = self._tenure.newest(), self.safe_as_of()
        fallback = None
        if previous and previous.consistency == "consistent" and not promised:
            now = self._wall_time(began)
            ages = (now - previous.time).total_seconds(), (now - safe_as_of).total_seconds()
            if self._config.consistency == "auto" and schedule.may_fall_back(window_s, *ages):
                fallback = previous.id

        def describe(head: Head, commit: Commit) -> Head:
            if fallback and commit.consistency == "fuzzy":
                return replace(self.report(head), fallback=fallback)
            return replace(self.report(head), fallback=None, safe_as_of=self._wall_time(began))

        commit, complete = self._saver.commit(
            history,
            lease,
            survey,
            describe=describe,
            disturbed=lambda: self._watcher.modified,
            promised=promised,
        )
        self._written.clear()
        self._thorough_next = False
        fuzzy = commit.consistency == "fuzzy"
        self.exposure.settle(began, still_moving=fuzzy, passed_over=fuzzy and bool(fallback))
        self._save_times_s.append(self._clock.monotonic() - started)
        self._announce(commit, len(survey.changed))
        if promised and not complete:
            raise NotConsistent(
                "Files kept being renamed during the snapshot, so it may lack some. "
                "Let the app rest."
            )
        return commit

    def _resume(self, head: Head) -> None:
        """Writes made while no sidecar ran are as old as the last one's final report."""
        if not self._resumed and head.safe_as_of:
            age_s = max(0.0, (self._clock.now() - head.safe_as_of).total_seconds())
            self.exposure.verified_at = self._clock.monotonic() - age_s
            self.exposure.found_unannounced()
        self._resumed = True

    def _announce(self, commit: Commit, changed: int) -> None:
        self._on_commit(commit.consistency, self._save_times_s[-1])
        log.info(
            "Saved commit %s (%s, %d changed) in %.2f s.",
            commit.id,
            commit.consistency,
            changed,
            self._save_times_s[-1],
            extra={"commit": commit.id},
        )
        if commit.consistency == "fuzzy" and self._config.consistency != "off":
            self._conditions.set(
                "label",
                "fuzzy",
                "The newest commit is fuzzy: the app wrote while it was taken, so its files may "
                "not be from one instant. The next one taken at rest will be consistent.",
            )
        else:
            self._conditions.clear("label")

    def distrust_history(self) -> None:
        """The next save reads every file, and uploads whatever the store lacks."""
        self._saver.forget_what_is_saved()

    def rescue(self, *, trust_history: bool = True) -> None:
        self._written |= self._watcher.take()
        saved = self._tenure.saved() if trust_history else Catalog()
        self._saver.rescue(self._tenure.keyring(), saved, self._written)
        self._written.clear()
