"""Which commits stay. Pure.

Tiers count periods that have a commit, and not periods of the calendar, so neither a long rest nor
a clock that jumps ahead can empty a history.
"""

from collections.abc import Sequence, Set
from datetime import UTC, datetime, timedelta

from snapshots.history.catalog import ArchivedJournal, Catalog, Commit
from snapshots.history.head import Head, Keep

PIN = timedelta(days=7)
AWAITED = "awaited by a restore"
_PERIODS = {"hourly": "%Y%j%H", "daily": "%Y%j", "weekly": "%G%V", "monthly": "%Y%m"}


def reasons(
    commits: Sequence[Commit], keep: Keep, now: datetime, wanted: Set[str | None] = frozenset()
) -> dict[str, str]:
    """The id of each commit that stays, with one reason. `wanted` are those that the head names."""
    kept = {commits[-1].id: "newest"}

    def stay(commit: Commit | None, reason: str) -> None:
        if commit:
            kept.setdefault(commit.id, reason)

    sound = [commit for commit in commits if commit.damaged_at is None]
    consistent = [commit for commit in sound if commit.consistency == "consistent"]
    stay(consistent[-1] if consistent else None, "newest consistent")
    for commit in commits:
        if commit.id in wanted:
            stay(commit, AWAITED)
        if commit.damaged_at and now - commit.damaged_at < timedelta(seconds=keep.damaged_s):
            stay(commit, "damaged")
    for pinned, pinning in pins(commits, now):
        stay(pinned, "pinned")
        stay(pinning, "holds a pin")

    since = _recent_since(commits, keep, now)
    for commit in sound:
        if keep.recent_s and commit.time > since:
            stay(commit, "recent")
    for tier, form in _PERIODS.items():
        periods: dict[str, Commit] = {}
        for commit in (*sound, *consistent):  # so a period's last consistent one wins
            periods[commit.time.astimezone(UTC).strftime(form)] = commit
        for period in sorted(periods, reverse=True)[: getattr(keep, tier)]:
            stay(periods[period], tier)
    return kept


def _recent_since(commits: Sequence[Commit], keep: Keep, now: datetime) -> datetime:
    return min(now, commits[-1].time) - timedelta(seconds=keep.recent_s)


def kept_journals(catalog: Catalog, keep: Keep, now: datetime) -> list[ArchivedJournal]:
    """The newest archived journals that are recent and fit the bound.

    The bound goes by the largest recent size, or a wiped volume would lose its way back.
    """
    since = _recent_since(catalog.commits, keep, now)
    recent = [each for each in catalog.archived if keep.archives and each.last > since]
    bases = {each.base for each in recent}
    sizes = (
        sum(volume.data_bytes for volume in commit.volumes)
        for commit in catalog.commits
        if commit.time > since or commit.id in bases
    )
    room = max(keep.recent_bytes, keep.recent_multiple * max(sizes, default=0))
    kept = []
    for archived in reversed(recent):
        if (room := room - archived.bytes) < 0:
            break
        kept.append(archived)
    return kept[::-1]


def reasons_with(head: Head, catalog: Catalog, keep: Keep, now: datetime) -> dict[str, str]:
    """For the checkpoints, once the archive has been thinned."""
    kept = reasons(catalog.commits, keep, now, {*head.lasting, head.fallback})
    return {each.base: "needed by later commits" for each in catalog.archived} | kept


def pinned_until(commits: Sequence[Commit], now: datetime) -> dict[str, datetime]:
    """When each pinned commit's pin ends, by its id."""
    return {pinned.id: pinning.time + PIN for pinned, pinning in pins(commits, now)}


def pins(commits: Sequence[Commit], now: datetime) -> list[tuple[Commit, Commit]]:
    """Each pinned commit, with the commit that pins it.

    A queue folder may empty at every other commit, so only each hour's fullest commits stay pinned.
    """
    by_id = {commit.id: commit for commit in commits}
    pairs = [
        (by_id[commit.pins], commit)
        for commit in commits
        if commit.pins and commit.pins in by_id and now - commit.time < PIN
    ]
    kept: dict[str, tuple[Commit, Commit]] = {}
    for measure in ("entries", "data_bytes"):
        pairs.sort(key=lambda pair: sum(getattr(volume, measure) for volume in pair[0].volumes))
        fullest = {
            pinning.id if pinning.reverts_to else f"{pinning.time:%Y%j%H}": (pinned, pinning)
            for pinned, pinning in pairs
        }
        kept |= {pair[1].id: pair for pair in fullest.values()}
    return list(kept.values())
