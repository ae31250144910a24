"""Plain YAML scalars as Kubernetes reads them: YAML 1.1, where 0644 is octal and `no` is false."""

import json
import re

_WORDS: dict[str, bool | None] = {"": None, "~": None}
for _meaning, _words in ((None, "null"), (True, "y yes true on"), (False, "n no false off")):
    for _word in _words.split():
        _WORDS |= dict.fromkeys((_word, _word.title(), _word.upper()), _meaning)

_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|0|[1-9][0-9]{0,30})")
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
# Narrow on purpose: whatever any YAML version might take for something else is quoted.
_SAFE = re.compile(
    r"(--)?[A-Za-z/$][\w./$()=@+-]*(:[\w./$()=@+-]+)*|[1-9]\d*([KMGT]i|[smh])", re.ASCII
)


def read(plain: str) -> object:
    if plain in _WORDS:
        return _WORDS[plain]
    digits = plain if plain.startswith("_") else plain.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    return float(digits) if _FLOAT.fullmatch(digits) else plain


def write(value: object) -> str:
    if not isinstance(value, str):
        return json.dumps(value)
    if _SAFE.fullmatch(value) and value not in _WORDS:
        return value
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)
