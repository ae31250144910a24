"""What a bucket does with our objects by itself: keep old versions, or expire current ones."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

_DAY_S = 86400


@dataclass(frozen=True)
class Lifecycle:
    """A bucket's lifecycle settings. A field is None if the credentials may not read it."""

    versioned: bool | None
    expires_old_versions: bool | None = None
    expires_current: bool | None = None
    soft_delete_days: float | None = 0
    cold_tier: str | None = None  # where new objects go, if that bills for a least number of days

    def troubles(self) -> list[str]:
        """A sentence or two for each thing that loses data or costs money."""
        billed = "every replaced head and deleted journal object is billed"
        said = []
        if self.expires_current:
            said.append(
                "A lifecycle rule expires current objects of this name, which destroys data that "
                "the newest commit needs. Remove it, or limit it to noncurrent versions."
            )
        if self.versioned and not self.expires_old_versions:
            unread = self.expires_old_versions is None
            rule = "unless a lifecycle rule expires them" if unread else "and no rule expires them"
            said.append(
                f"The bucket keeps old versions, so {billed}, {rule}. Expire noncurrent versions."
            )
        if self.soft_delete_days:
            said.append(
                f"Soft delete is on, so {billed} for {self.soft_delete_days:g} days more. "
                "Turn it off if you do not want that."
            )
        if self.cold_tier:
            said.append(
                f"New objects go to the {self.cold_tier} tier, so {billed} for a month or more. "
                "Make Hot the account's default tier."
            )
        return said

    def summary(self) -> str:
        """One line that describes a bucket with no troubles."""
        if self.versioned is None:
            return "These credentials may not read the bucket's versioning or soft delete."
        versions = "Old versions expire" if self.versioned else "The bucket keeps no old versions"
        if self.expires_current is None:
            also = " or soft delete" if self.soft_delete_days is None else ""
            return f"{versions}. These credentials may not read its lifecycle rules{also}."
        return f"{versions}, and no rule expires current objects."


@runtime_checkable
class HasLifecycle(Protocol):
    def lifecycle(self, folder: str, sample: str) -> Lifecycle:
        """The settings for the keys under `folder`. `sample` is such a key, just written."""


def from_s3(versioned: bool | None, rules: Iterable[Any] | None, folder: str) -> Lifecycle:
    if rules is None:
        return Lifecycle(versioned)
    old = current = False
    for rule in (rule for rule in rules if rule.get("Status") == "Enabled"):
        conditions = dict(rule.get("Filter", {}))
        conditions |= conditions.pop("And", {})
        prefix = conditions.pop("Prefix", rule.get("Prefix", ""))
        if conditions.get("Tag") or conditions.get("Tags"):
            continue  # we tag nothing
        covers = folder.startswith(prefix)
        old |= covers and "NoncurrentVersionExpiration" in rule
        expires = not {"Days", "Date"}.isdisjoint(rule.get("Expiration", {}))
        current |= expires and (covers or prefix.startswith(folder))
    return Lifecycle(versioned, old, current)


def from_gcs(bucket: Mapping[str, Any], folder: str) -> Lifecycle:
    old = current = False
    for rule in bucket.get("lifecycle", {}).get("rule", ()):
        when = rule.get("condition", {})
        if rule.get("action", {}).get("type") != "Delete" or when.get("matchesSuffix"):
            continue
        prefixes = when.get("matchesPrefix") or [""]
        covers = any(map(folder.startswith, prefixes))
        only_old = when.get("isLive") is False or any(
            when.get(name) is not None
            for name in ("daysSinceNoncurrentTime", "noncurrentTimeBefore", "numNewerVersions")
        )
        old |= covers and not when.get("isLive")
        current |= not only_old and (covers or any(p.startswith(folder) for p in prefixes))
    kept_s = int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0))
    versioned = bool(bucket.get("versioning", {}).get("enabled"))
    return Lifecycle(versioned, old, current, kept_s / _DAY_S)
