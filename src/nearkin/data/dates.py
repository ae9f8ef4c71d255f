"""Dates, times of day and durations in their common spellings."""

import contextlib
import datetime
import functools
import re
from collections.abc import Sequence

import numpy as np

from nearkin._arrays import AnyArray, FloatArray

_EPOCH = datetime.date(1970, 1, 1).toordinal()
# The starts of the months' names in English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTHS = re.compile(
    "(?:(jan|jän|ene|gen)|(feb|f[eé]v)|(mar|mär|mrz|maa|mrt)|(a[pvb]r)|(ma[yig]|mei)|(jun|juin|giu)|(jul|juil|lug)"
    "|(aug|ao[uû]|ago)|(se[pt])|(o[cktu]t)|(nov)|(d[eéi][cz]))"
)
_NAME = rf"(?P<name>(?={_MONTHS.pattern})[^\W\d]{{3,10}})\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|\.)?", r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAYS = [
    re.compile(shape)
    for shape in (
        r"(?P<year>\d{4})[-/.年] ?(?P<month>\d\d?)[-/.月] ?(?P<day>\d\d?)[.日]?",
        rf"(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/]{_YEAR}",
        rf"(?=.*\d{{4}}$|.{{8}}$)(?P<first>\d\d?)\. ?(?P<second>\d\d?)\. ?{_YEAR}",
        rf"{_WEEKDAY}{_DAY}(?:[-/ ]| de )?{_NAME}(?:,? |[-/]| de )?{_YEAR}",
        rf"{_WEEKDAY}{_NAME}[- ]{_DAY}(?:,? |-)(?P<year>\d{{4}})",
    )
]
# Each stands for its first day. Seasons such as 2011-12 and codes such as 20240131 have these shapes too.
_PERIODS = [
    re.compile(shape)
    for shape in (
        r"(?P<year>[12]\d{3})[-/m](?P<month>\d\d)",
        r"(?P<month>\d\d?)/(?P<year>[12]\d{3})",
        rf"{_NAME}[- ](?P<year>\d{{4}}|(?<=-)\d\d)",
        r"(?P<year>\d{4})[- ]?q(?P<quarter>[1-4])",
        r"q(?P<quarter>[1-4])[- /](?P<year>\d{4})",
        r"(?P<year>\d{4})-?w(?P<week>\d\d)",
        r"(?P<year>[12]\d{3})(?P<month>\d\d)(?P<day>\d\d)",
    )
]
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\.?)?"
# The names of RFC 2822, and a few others that mean one thing only.
_ZONES = {"Z": 0, "UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "JST": 9}
_ZONES |= {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_MOMENT = re.compile(rf"(?i)(.*?[\d日])(?:T|,? +)({_CLOCK}) ?({'|'.join(_ZONES)})? ?([-+]\d\d(?::?\d\d)?)?")
# As C and many logs write it: Mon Jan  1 10:00:00 2024.
_YEAR_LAST = re.compile(r"(\w{3} \w{3}) +(\d\d?) (\d\d:.*) (\d{4})")
_SPAN = re.compile(
    r"(?i)(-?)(?:(\d+) days?,? \+?)?(\d+)(?::([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?|(?= ?[ap]\.?m))(?: ?([ap])\.?m\.?)?"
)
LAP = re.compile(r"(-?)(\d+):([0-5]\d[.,]\d+)")
_ISO_LINES = re.compile(r"(?a)(?:[12]\d{3}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?\n)*+")
_ISO_SPAN = re.compile(r"(-?)P(?=.*\d)(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?)?()")


def parse_moment(text: str, order: str = "dmy") -> tuple[int, int | None] | None:
    """Microseconds since 1970 on the wall clock, and the zone's offset in minutes if one is given; or None."""
    day, clock, offset = _parts(text)
    days, seconds = _days(day, order), parse_seconds(clock) if clock else 0.0
    if days is None or not seconds <= 86_400:
        return None
    return days * 86_400_000_000 + round(seconds * 1e6), offset


def parse_moments(texts: Sequence[str], order: str) -> tuple[AnyArray, FloatArray]:
    """Wall-clock times and offsets as ``parse_moment`` gives them, or NaT and NaN. Plain ISO 8601 is read in bulk."""
    joined = "\n".join([*texts, ""])
    for ending, offset in (("\n", np.nan), ("Z\n", 0), ("+00:00\n", 0)):
        if joined.count(ending) == len(texts) and _ISO_LINES.fullmatch(bare := joined.replace(ending, "\n")):
            with contextlib.suppress(ValueError):
                return np.array(bare.splitlines(), "datetime64[us]").reshape(len(texts)), np.full(len(texts), offset)
    parsed = [parse_moment(text, order) or (np.iinfo(np.int64).min, None) for text in texts]
    clocks = np.array([clock for clock, _ in parsed], dtype=np.int64).view("datetime64[us]")
    return clocks, np.array([offset for _, offset in parsed], dtype=np.float64)


def looks_like_date(text: str) -> bool:
    """Whether the text has the shape of a full date, whether or not the calendar has such a day."""
    day = _parts(text)[0].lower()
    return any(shape.fullmatch(day) for shape in _DAYS)


@functools.lru_cache(maxsize=2**12)
def parse_seconds(text: str) -> float:
    """The seconds of a time of day (8:30, 5:15 PM) or of a duration (26:05:00, 1:23.4, 2 days 01:00, PT9M), or NaN."""
    if lap := LAP.fullmatch(text):
        return (60 * int(lap[2]) + float(lap[3].replace(",", "."))) * int(f"{lap[1]}1")
    if not (found := _SPAN.fullmatch(text) or _ISO_SPAN.fullmatch(text)):
        return np.nan
    sign, days, hours, minutes, seconds, half = found.groups("0")
    if half.isalpha() and int(hours) > 12:
        return np.nan
    hour = int(hours) % 12 + 12 * (half in "pP") if half.isalpha() else int(hours)
    total = 3600 * hour + 60 * int(minutes) + float(seconds.replace(",", "."))
    # Python and pandas put the sign on the days alone: -1 days +23:00:00.
    return (-total if sign and "day" not in text else total) + 86_400 * int(sign + days)


def _parts(text: str) -> tuple[str, str, int | None]:
    """The day, the time of day, and the zone's offset in minutes."""
    if ":" not in text:
        return text, "", None
    found = _MOMENT.fullmatch(_YEAR_LAST.sub(r"\1 \2 \4 \3", text) if text[0].isalpha() else text)
    if found is None:
        return text, "", None
    day, clock, name, zone = found.groups()
    if zone:
        return day, clock, (60 * int(zone[1:3]) + int(zone[3:].lstrip(":") or 0)) * int(f"{zone[0]}1")
    return day, clock, 60 * _ZONES[name.upper()] if name else None


@functools.lru_cache(maxsize=2**14)
def _days(text: str, order: str) -> int | None:
    found = next(filter(None, (shape.fullmatch(text.lower()) for shape in _DAYS + _PERIODS)), None)
    if found is None:
        return None
    parts = {key: int(part) for key, part in found.groupdict().items() if key != "name"}
    if "first" in parts:
        parts["day"], parts["month"] = (parts["first"], parts["second"])[:: 1 if order == "dmy" else -1]
    elif named := _MONTHS.match(found.groupdict().get("name", "")):
        parts["month"] = named.lastindex or 0
    year = parts["year"] + (len(found["year"]) == 2) * (2000 if parts["year"] < 70 else 1900)
    try:
        if "week" in parts:
            return datetime.date.fromisocalendar(year, parts["week"], 1).toordinal() - _EPOCH
        month = parts["month"] if "month" in parts else 3 * parts["quarter"] - 2
        return datetime.date(year, month, parts.get("day", 1)).toordinal() - _EPOCH
    except ValueError:
        return None
