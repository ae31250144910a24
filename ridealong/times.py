"""Times as people type them."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from backends.errors import BadSettings
from snapshots.history.head import LABEL

_A_TIME = "a time such as '2h ago', 'yesterday 14:00' or 2030-01-31T12:00:00Z"
_UNITS = {
    "s sec secs second seconds": 1,
    "m min mins minute minutes": 60,
    "h hr hrs hour hours": 3600,
    "d day days": 86400,
    "w week weeks": 7 * 86400,
}
_SECONDS = {word: seconds for words, seconds in _UNITS.items() for word in words.split()}
_TERM = r"(\d{1,6}(?:\.\d+)?|an? )\s*([a-z]+)(?:,? and |,| )?\s*"
_ONE_WORD = re.compile(
    r"now|latest|today|yesterday|(\d[\d.]*+[a-z]+)*ago|(\d+[smhdw])+"
    r"|\d{4}(-\d\d?-\d\d?|-?w\d\d(-?\d)?|\d{4}(?=t))(t\d.*)?"
)
_DAY = re.compile(r"(today|yesterday)?\s*(?:at )?(?:(\d\d?):(\d\d)(?::(\d\d))?)?")


def id_or_time(text: str, now: datetime) -> str | datetime:
    """A time with no zone is local. Only the history can tell whether other text is a label."""
    text = " ".join(text.split())
    is_label = LABEL.fullmatch(text) and not could_be_a_time(text)
    if is_label or re.fullmatch("[0-9a-fA-F]{4,64}", text):
        return text
    with suppress(ValueError, KeyError, OverflowError):
        return _time(text.lower(), now)
    raise BadSettings(f"{text!r} is neither a commit's id, nor a label, nor {_A_TIME}")


def could_be_a_time(label: str) -> bool:
    return bool(_ONE_WORD.fullmatch(label[:64].lower()))


def moment(text: str, now: datetime) -> datetime:
    with suppress(ValueError, KeyError, OverflowError):
        return _time(" ".join(text.lower().split()), now)
    raise BadSettings(f"{text!r} is not {_A_TIME}")


def _time(text: str, now: datetime) -> datetime:
    if text in ("now", "latest"):
        return now
    if text == "yesterday":
        return now - timedelta(days=1)
    if re.fullmatch(f"(?:{_TERM}){{1,5}}ago", text, re.ASCII):
        terms = re.findall(_TERM, text.removesuffix("ago"))
        seconds = sum((1 if n[0] == "a" else float(n)) * _SECONDS[unit] for n, unit in terms)
        return now - timedelta(seconds=seconds)
    if (match := _DAY.fullmatch(text)) and match[2]:
        day: date = now.astimezone().date() - timedelta(days=match[1] == "yesterday")
        clock = time(int(match[2]), int(match[3]), int(match[4] or 0))
        found = datetime.combine(day, clock).astimezone()
        # Said just after midnight, 23:50 means ten minutes ago.
        return found - timedelta(days=found > now and not match[1])
    found = datetime.fromisoformat(
        re.sub(r" ?(utc|gmt|z)$", "+00:00", text).replace(" +", "+").upper()
    )
    return found if found.tzinfo else found.astimezone()
