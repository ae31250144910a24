"""Whether a commit shows the volumes as they stood at one instant. No I/O."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What an engine's last pass over the volumes has shown."""

    change_list_complete: bool  # the pass looked at every file that could have changed
    all_read: bool  # every file that the pass wanted was read
    found_nothing: bool = False  # nothing differed from what earlier passes had read
    writers_held: bool = False  # the app was paused throughout, and nothing else wrote
    doubted: bool = False  # even so, a cache above the files may have been half written back


NO_EVIDENCE = Evidence(change_list_complete=False, all_read=False)


def is_consistent(evidence: Evidence) -> bool:
    """A complete pass that finds nothing new proves that the earlier reads were all still true
    when the pass began. A complete pass with the writers held reads one instant by itself.
    """
    still = evidence.found_nothing or (evidence.writers_held and not evidence.doubted)
    return evidence.change_list_complete and evidence.all_read and still
