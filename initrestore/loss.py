"""Which writes a restore may have lost, judged from the last owner's head. No I/O."""

import math
from datetime import datetime, timedelta

from msgspec.structs import replace

from snapshots.history.head import REPORT_WHEN_BEHIND_S, Head, Revert
from snapshots.history.lease import RENEWALS_PER_TTL
from volumes.state import RestoreReport


def with_lost_writes(
    report: RestoreReport, previous: Head, written: datetime, revert: Revert | None
) -> RestoreReport:
    """The report, with the period whose writes may be lost.

    `previous` is the head that was taken over, and `written` is when the store received that head.
    """
    if previous.clean and not revert:
        return report
    safe_as_of = previous.safe_as_of or report.commit_time
    after = revert.lost_after if revert else safe_as_of
    last_sign = max(previous.alive_at or written, safe_as_of, after)
    if previous.mirror and not previous.clean:  # the source may have run on until now
        last_sign = max(last_sign, report.at)
    end = last_sign if previous.clean else _latest_write(previous, safe_as_of, last_sign, revert)
    return replace(
        report,
        lost_after=after,
        lost_until=last_sign,
        lost_window_s=math.ceil((end - after) / timedelta(milliseconds=1)) / 1000,
        rolled_back=bool(revert and revert.rollback),
    )


def _latest_write(
    previous: Head, safe_as_of: datetime, last_sign: datetime, revert: Revert | None
) -> datetime:
    """When an owner that stopped uncleanly can last have written, if it could reach the store."""
    # In a group, the head's `safe_as_of` may be a round behind.
    window_end = (last_sign if previous.round else safe_as_of) + timedelta(
        seconds=previous.window_s
    )
    # An owner that writes no `alive_at` reports only when it renews its lease.
    interval_s = (
        REPORT_WHEN_BEHIND_S if previous.alive_at else previous.lease.ttl_s / RENEWALS_PER_TTL
    )
    silent_by = last_sign + timedelta(seconds=2 * interval_s)
    if "behind" in previous.conditions or last_sign > window_end:
        return silent_by
    return max(window_end, silent_by) if revert else window_end


def describe(report: RestoreReport, *, fell_back: bool) -> str:
    assert report.lost_after
    cause = "The last stop was unclean"
    if report.rolled_back:
        cause = "This start is a rollback"
    elif fell_back:
        cause = "A fuzzy commit or an unfinished round was passed over"
    after, until = (
        moment.isoformat(timespec="seconds")
        for moment in (report.lost_after, report.lost_until or report.at)
    )
    return (
        f"{cause}: writes from {after} to the last owner's last sign at {until} may be gone. "
        f"Allow for {report.lost_window_s:g} s of them, or more if that owner was cut off from "
        "the store and ran on."
    )
