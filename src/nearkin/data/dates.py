"""Dates, times of day and durations, in the formats that the manual lists and in no others."""

import contextlib
import datetime
import functools
import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, FloatArray

DAY_SECONDS = 86_400
DATE_ORDERS = {"dmy": "the day first", "mdy": "the month first", "ymd": "the year first"}
# A year of two digits lies in the hundred years from this one on.
FIRST_SHORT_YEAR = 1940

_DAY_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日"),
    *("%d %b %Y", "%d %B %Y", "%d %b %y", "%d-%b-%Y", "%d-%b-%y", "%d/%b/%Y", "%d%b%Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
    *("%a, %d %b %Y", "%A, %d %B %Y", "%A, %B %d, %Y"),
)
# Each of these is read with slashes, dashes or dots.
_FORMATS_BY_ORDER = {"dmy": ("%d/%m/%Y", "%d/%m/%y"), "mdy": ("%m/%d/%Y", "%m/%d/%y"), "ymd": ("%y/%m/%d",)}
_MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y")
_QUARTER = re.compile(r"([12]\d{3})[- ]?Q([1-4])")
_ISO_DAY_OR_WEEK = re.compile(r"\d{4}-\d\d-\d\d|[12]\d{7}|[12]\d{3}-?W\d\d")
# With dots, a short year needs two digits in every part, which tells 01.02.24 from the version 1.2.24.
_NUMERIC_DAY = re.compile(r"\d\d?([-/])\d\d?\1(\d\d|\d{4})|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d")
_YEAR_FIRST_DAY = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?")
_PUNCTUATION = re.compile(r"[^\dA-Za-z%]")

# The hours by which each zone of RFC 2822, and a few others, is ahead of UTC.
_ZONES = {"Z": 0, "UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "JST": 9}
_ZONES |= {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_MOMENT = re.compile(
    r"(?P<day>.*?[\d日])(?:T|,? +)"
    r"(?P<clock>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?)"
    rf" ?(?P<zone>{'|'.join(_ZONES)})? ?(?P<offset>[-+]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_ISO_LINES = re.compile(r"(?:[12]\d{3}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?\n)*+", re.ASCII)

HOURS_AND_MINUTES = re.compile(r"-?\d+:[0-5]\d")
MINUTES_AND_SECONDS = re.compile(r"-?\d+:[0-5]\d[.,]\d+")
_CLOCK_DURATION = re.compile(r"-?(\d+ days?,? \+?)?\d+:[0-5]\d:[0-5]\d([.,]\d+)?")
_ISO_DURATION = re.compile(r"-?P(?=.*\d)(\d+D)?(T(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?")
_TWELVE_HOURS = re.compile(r"(1[0-2]|0?\d)((?::[0-5]\d){0,2}(?:\.\d+)?) ?([AP]M)", re.IGNORECASE)


def parse_moment(text: str, order: str = "dmy") -> tuple[int, int | None] | None:
    """Return microseconds since 1970 on the wall clock and the zone's offset in minutes, or None for other text."""
    day_text, clock, offset = _split_moment(text)
    day = _parse_day(day_text, order)
    seconds = parse_seconds(clock) if clock else 0.0
    if day is None or math.isnan(seconds) or seconds > DAY_SECONDS:
        return None
    days = (day - datetime.date(1970, 1, 1)).days
    return days * DAY_SECONDS * 1_000_000 + round(seconds * 1e6), offset


def parse_moments(texts: Sequence[str], order: str) -> tuple[AnyArray, FloatArray]:
    """Return the wall-clock times and the offsets of many texts, with NaT and NaN where there is none."""
    # NumPy reads plain ISO 8601 in bulk, which matters since every timestamp of a long column may differ.
    lines = "\n".join([*texts, ""])
    for ending, offset in (("\n", np.nan), ("Z\n", 0), ("+00:00\n", 0)):
        bare = lines.replace(ending, "\n")
        if lines.count(ending) == len(texts) and _ISO_LINES.fullmatch(bare):
            with contextlib.suppress(ValueError):
                clocks = np.array(bare.splitlines(), "datetime64[us]").reshape(len(texts))
                return clocks, np.full(len(texts), offset)
    not_a_time = (np.iinfo(np.int64).min, None)  # NumPy stores NaT as the least integer.
    moments = [parse_moment(text, order) or not_a_time for text in texts]
    clocks = np.array([clock for clock, _ in moments], dtype=np.int64).view("datetime64[us]")
    return clocks, np.array([offset for _, offset in moments], dtype=np.float64)


def looks_like_date(text: str) -> bool:
    """Tell whether the text is written as one day, even if the calendar has no such day."""
    day = _split_moment(text)[0]
    if _NUMERIC_DAY.fullmatch(day) or _YEAR_FIRST_DAY.fullmatch(day):
        return True
    return _first_fit(day, _DAY_FORMATS) is not None


def numeric_parts(text: str) -> list[str]:
    """Return the three numbers of a date whose order must be known, such as 01/02/24; or none for other text."""
    day = _split_moment(text)[0]
    return re.split("[-/.]", day) if _NUMERIC_DAY.fullmatch(day) else []


@functools.lru_cache(maxsize=2**12)
def parse_seconds(text: str) -> float:
    """Return the seconds of a time of day (8:30, 5:15 PM) or a duration (26:05:00, 1:23.4, PT9M), or NaN."""
    if found := _TWELVE_HOURS.fullmatch(text):
        hour, rest, half = found.groups()
        hours = int(hour) % 12 + (12 if half.upper() == "PM" else 0)
        return parse_seconds(f"{hours}{rest or ':00'}")
    if HOURS_AND_MINUTES.fullmatch(text):
        text = f"{text}:00"
    elif MINUTES_AND_SECONDS.fullmatch(text):
        text = f"-0:{text[1:]}" if text.startswith("-") else f"0:{text}"
    elif not (_CLOCK_DURATION.fullmatch(text) or _ISO_DURATION.fullmatch(text)):
        return np.nan
    try:
        return float(pd.Timedelta(re.sub(r",(?=\d)", ".", text)).total_seconds())
    except (ValueError, OverflowError):
        return np.nan


def strptime(text: str, form: str) -> datetime.datetime | None:
    """Read a text in one format, or return None if it does not fit."""
    try:
        moment = datetime.datetime.strptime(text, form)
    except ValueError:
        return None
    is_too_late = "%y" in form and moment.year >= FIRST_SHORT_YEAR + 100
    return moment.replace(year=moment.year - 100) if is_too_late else moment


def in_utc(clocks: AnyArray, zone: str | None) -> AnyArray:
    """Convert a zone's wall-clock times to UTC. An hour that the clocks repeat is taken the first time."""
    if not zone or zone == "UTC":
        return clocks
    is_summer_time = np.ones(len(clocks), bool)
    placed = pd.DatetimeIndex(clocks).tz_localize(zone, ambiguous=is_summer_time, nonexistent="shift_forward")
    return np.asarray(placed.tz_convert(None), dtype="datetime64[us]")


def known_zone(zone: object) -> str:
    """Return a zone's name, or UTC for a zone whose name cannot be looked up."""
    try:
        return str(pd.Timestamp(0, tz=str(zone)).tzinfo)
    except (KeyError, ValueError, OSError):
        return "UTC"


def _split_moment(text: str) -> tuple[str, str, int | None]:
    """Split a text into the day, the time of day, and the zone's offset in minutes."""
    found = _MOMENT.fullmatch(text) if ":" in text else None
    if found is None:
        return text, "", None
    day, clock, zone, offset = found.groups()
    if offset:
        minutes = 60 * int(offset[1:3]) + int(offset[3:].lstrip(":") or 0)
        return day, clock, -minutes if offset[0] == "-" else minutes
    if zone:
        return day, clock, 60 * _ZONES[zone.upper()]
    return day, clock, None


@functools.lru_cache(maxsize=2**14)
def _parse_day(text: str, order: str) -> datetime.date | None:
    """A month, a quarter or a week stands for its first day."""
    if _NUMERIC_DAY.fullmatch(text):
        return _first_fit(re.sub("[-.]", "/", text), _FORMATS_BY_ORDER[order])
    if quarter := _QUARTER.fullmatch(text.upper()):
        return datetime.date(int(quarter[1]), 3 * int(quarter[2]) - 2, 1)
    if _ISO_DAY_OR_WEEK.fullmatch(text):
        with contextlib.suppress(ValueError):
            return datetime.date.fromisoformat(text)
    month = _first_fit(text, _MONTH_FORMATS)
    if month is not None:
        # Codes such as 4711-03 and 2024-1 have nearly the shape of a month.
        is_code = not 1000 <= month.year < 3000 or re.fullmatch(r"\d{4}[-/]\d", text)
        return None if is_code else month
    return _first_fit(text, _DAY_FORMATS)


def _first_fit(text: str, formats: tuple[str, ...]) -> datetime.date | None:
    """Read the text in the first of the formats that fits it."""
    single_spaced = " ".join(text.split())
    punctuation = "".join(_PUNCTUATION.findall(single_spaced))
    for form in _with_punctuation(formats, punctuation):
        if (moment := strptime(text, form)) is not None:
            return moment.date()
    return None


@functools.lru_cache(maxsize=2**8)
def _with_punctuation(formats: tuple[str, ...], punctuation: str) -> list[str]:
    """A failed ``strptime`` is slow, so only the formats with a text's own punctuation are tried."""
    return [form for form in formats if "".join(_PUNCTUATION.findall(form)) == punctuation]
