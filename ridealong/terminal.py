"""The person at a terminal: what is safe to show them, and asking them."""

import sys

from backends.errors import BadSettings


def printable(text: str) -> str:
    """A name or a message from a manifest or a pod must not break a line or move the cursor."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def confirm(deleting: str, name: str) -> None:
    if not sys.stdin.isatty():
        raise BadSettings(f"This deletes {deleting}. Confirm with --yes.")
    print(f"This deletes {deleting}. Type {name} to go on:", file=sys.stderr)
    if sys.stdin.readline().strip() != name:
        raise BadSettings("That is not the name, so nothing was deleted.")
