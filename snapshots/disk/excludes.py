"""gitignore patterns, matched from each volume's top."""

import os
from collections.abc import Sequence

from pathspec import GitIgnoreSpec

from backends.errors import BadSettings

LOST_AND_FOUND = b"lost+found"


class Excludes:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self.custom = bool(patterns)
        self.patterns = ("/lost+found", *patterns)
        try:
            # pathspec lets `a/**` match the folder itself; git matches only what is in it.
            self._spec = GitIgnoreSpec.from_lines(
                f"{p}/*" if p.endswith("/**") else f"{p}*/" if p.endswith("/**/") else p
                for p in self.patterns
            )
        except ValueError as error:
            raise BadSettings(f"{error}; write patterns as in a .gitignore file") from None

    def match(self, relative: bytes, is_dir: bool) -> str | None:
        """The pattern that excludes an entry whose folder is not excluded."""
        if not self.custom:
            return self.patterns[0] if relative == LOST_AND_FOUND else None
        # To pathspec's expressions a newline can end a name; a NUL is just a character.
        text = os.fsdecode(relative).replace("\n", "\0") + ("/" if is_dir else "")
        result = self._spec.check_file(text)
        return self.patterns[result.index] if result.include and result.index is not None else None

    def matches(self, relative: bytes, is_dir: bool) -> bool:
        return self.match(relative, is_dir) is not None

    def covers(self, relative: bytes, is_dir: bool) -> bool:
        """Whether an entry or any folder above it is excluded."""
        parts = relative.split(b"/")
        return self.matches(relative, is_dir) or any(
            self.matches(b"/".join(parts[:depth]), True) for depth in range(1, len(parts))
        )
