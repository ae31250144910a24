"""The ways in which a volume may be asked for and mounted. No I/O."""

from collections.abc import Iterable

from backends.errors import BadSettings

ACCESS_MODES = ("ReadWriteOnce", "ReadWriteOncePod")
MOUNT_OPTIONS = ("ro", "rw", "nodev", "nosuid", "noexec", "noatime", "nodiratime", "relatime")


def require_access_mode(mode: str) -> None:
    if mode not in ACCESS_MODES:
        raise BadSettings(
            f"The access mode {mode} is not supported, since one node at a time has the volume. "
            f"Use {' or '.join(ACCESS_MODES)}."
        )


def require_filesystem(kind: str) -> None:
    if kind.strip().lower() not in ("", "ext4"):
        raise BadSettings(f"The file system {kind!r} is not supported. Use ext4, or name none.")


def mount_options(given: Iterable[str]) -> frozenset[str]:
    """Only options of one mount are allowed. Those of the file system could break a promise."""
    options = {option.strip() for text in given for option in text.split(",")} - {"", "defaults"}
    for option in sorted(options.difference(MOUNT_OPTIONS)):
        # CSI says that an option's value may be a secret.
        raise BadSettings(
            f"The mount option {option.partition('=')[0][:40]!r} is not supported. "
            f"Use only {', '.join(MOUNT_OPTIONS)}."
        )
    return frozenset(options)
