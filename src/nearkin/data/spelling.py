"""How a column's cells are written, and what they mean once that is known."""

import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, FloatArray
from nearkin.data.dates import parse_moment, parse_moments, parse_seconds

_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪฿]|CHF|EUR|GBP|USD|kr\.?|zł|Kč)"
_GROUP_MARKS = {".": ", '’", ",": ". '’"}


def _pattern(decimal: str) -> re.Pattern[str]:
    group = _GROUP_MARKS[decimal]
    whole = rf"\d+|[1-9]\d?\d?(?:[{group}]\d{{3}})+|[1-9]\d?(?:,\d\d)+[{group[0]}]\d{{3}}"
    return re.compile(
        rf"(?P<before>[-+(]?(?:{_CURRENCY} *[-+(]?)?)"
        rf"(?P<digits>(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?)"
        rf"(?P<after>[-)]? ?(?:{_CURRENCY}|%)?\)?)"
    )


_NUMBERS = {mark: _pattern(mark) for mark in ".,"}
_BARE = {mark: str.maketrans(mark, ".", groups) for mark, groups in _GROUP_MARKS.items()}
_PLAIN_LINES = {
    mark: re.compile(
        rf"(?a)(?:[-+]?(?:[1-9]\d?\d?(?:[{groups[0]}]\d{{3}})++|\d*+)(?:[{mark}]\d*+)?(?:[eE][-+]?\d+)?\n)*+"
    )
    for mark, groups in _GROUP_MARKS.items()
}
_ACCOUNTING_ZERO = re.compile(rf"{_CURRENCY} *-|- *{_CURRENCY}")


def parse_number(text: str, decimal: str = ".") -> float:
    """The number, or NaN if the text is none with that decimal mark. 12% is 12, and (350.00) is -350."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("–", "-")
    if not (found := _NUMBERS[decimal].fullmatch(text)):
        if text.lstrip("+-").lower() in ("inf", "infinity"):
            return np.inf
        return 0.0 if _ACCOUNTING_ZERO.fullmatch(text) else np.nan
    before, digits, after = found.groups()
    signs = [sign for sign in before + after if sign in "+-()"] if before or after else []
    # A minus after bare digits is a school mark, such as 2-.
    if signs not in ([], ["+"], ["-"], ["(", ")"]) or (after == "-" and digits.isdigit()):
        return np.nan
    return float(digits.translate(_BARE[decimal])) * (-1 if signs and signs != ["+"] else 1)


def parse_numbers(texts: Sequence[str], decimal: str) -> FloatArray:
    """As ``parse_number``, but many times quicker where all the texts are digits and marks alone."""
    joined = "\n".join(texts)
    if _PLAIN_LINES[decimal].fullmatch(f"{joined}\n") and joined.count("\n") == len(texts) - 1:
        with contextlib.suppress(ValueError):
            return np.array(joined.translate(_BARE[decimal]).split("\n"), dtype=np.float64)
    return np.array([parse_number(text, decimal) for text in texts], dtype=np.float64)


def is_number(text: str) -> bool:
    """Whether the text is a number with either decimal mark."""
    return not (np.isnan(parse_number(text, ".")) and np.isnan(parse_number(text, ",")))


Kind = Literal["number", "time", "duration", "date", "boolean", "vector", "text"]

_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N"}
# These, in any letter case, can be values among words, but not among numbers or dates.
_NO_MEASUREMENT = {"na", "n/a", "n.a.", "#n/a", "nan", "-nan", "nat", "none", "null", "?", "-", "--", "–", "—", "."}
# In any language: #DIV/0!, #VALUE!, #NAME?, #WERT!, #¡REF!, #NV.
SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[A-ZÀ-ÝА-Я][A-ZÀ-ÝА-Я0/]+[!?]|#NV|#N/D|#{5,}|Err:\d{3}")
_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "1": 1.0, "0": 0.0, "1.0": 1.0, "0.0": 0.0}


@dataclass(frozen=True)
class Spelling:
    """What the cells were read as, and under which conventions. None is what nothing has settled.

    ``zone`` is that of the times, and empty if they have none. ``percent`` is what 1% is worth: 1 in text, and 0.01
    in a workbook. ``na`` adds marks of a missing cell, and ``not_na`` takes some of the usual ones away. The
    decimal point ``is_assumed`` if all that showed it were cells such as 1.700.
    """

    kind: Kind | None = None
    decimal: str | None = None
    date_order: str | None = None
    zone: str | None = None
    percent: float | None = None
    na: tuple[str, ...] = ()
    not_na: tuple[str, ...] = ()
    is_assumed: bool = False

    def state(self) -> dict[str, Any]:
        conventions = {"decimal": self.decimal, "date_order": self.date_order, "zone": self.zone}
        marks = {"na": list(self.na), "not_na": list(self.not_na)}
        return {"kind": self.kind, **conventions, "percent": self.percent, **marks, "is_assumed": self.is_assumed}

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "Spelling":
        kind, decimal, order, percent = state["kind"], state["decimal"], state["date_order"], state["percent"]
        choices = [(kind, get_args(Kind)), (decimal, (".", ",")), (order, ("dmy", "mdy")), (percent, (1, 0.01))]
        if any(value not in (None, *allowed) for value, allowed in choices):
            raise ValueError(f"A column's spelling is not valid: {dict(state)}.")
        na, not_na = (tuple(map(str, state[key])) for key in ("na", "not_na"))
        zone = state["zone"] and known_zone(state["zone"])
        return cls(kind, decimal, order, zone, percent, na, not_na, bool(state.get("is_assumed")))

    @functools.cached_property
    def marks(self) -> frozenset[str]:
        """The texts that stand for a missing cell in a column of any kind."""
        return frozenset(_MISSING - set(self.not_na) | set(self.na))

    @functools.cached_property
    def missing_numbers(self) -> list[float]:
        """The marks that are numbers: -999 also marks -999.00 and -999,0."""
        values = [(parse_number(mark, "."), parse_number(mark, ",")) for mark in self.na]
        return [comma if np.isnan(point) else point for point, comma in values if not np.isnan([point, comma]).all()]

    def is_missing(self, text: str) -> bool:
        """Whether the text stands for a missing number or date."""
        is_usual = text.lower() in _NO_MEASUREMENT or SPREADSHEET_ERROR.fullmatch(text)
        return text in self.marks or (bool(is_usual) and text not in self.not_na)

    def word(self, text: str) -> str | None:
        """Text in one form, whichever system wrote it; None if it marks a missing cell."""
        text = text.strip()
        if not text.isascii():
            text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
        is_marked = text in self.marks or (self.na and self._number(text) in self.missing_numbers)
        is_gap = (self.kind == "number" or text[:1] == "#") and self.is_missing(text)
        return None if is_marked or is_gap else text

    def key(self, label: str) -> Hashable:
        """What two spellings of one level share: Yes and yes, 1001.0 and 1001, or 2021-01 and its first moment."""
        if abs(number := self._number(label)) < 2**53:
            return number
        moment = parse_moment(label.partition("/")[0]) if re.match(r"\d{4}[-Q]", label) else None
        return moment or " ".join(folded(label).lstrip("'").split())

    def numbers(self, texts: Sequence[str]) -> FloatArray:
        """Each text as a number, a truth value or seconds; NaN where it is missing or is no such thing."""
        if self.kind in ("time", "duration"):
            return np.array([np.nan if text in self.marks else parse_seconds(text) for text in texts], np.float64)
        if self.kind == "boolean":
            return np.array([_TRUTHS.get(text.lower(), np.nan) for text in texts], dtype=np.float64)
        values = np.full(len(texts), np.nan)
        worded = np.array([not text[-1:].isdigit() for text in texts], dtype=bool)
        for part in (np.flatnonzero(worded), np.flatnonzero(~worded)):  # Apart, since bare digits are read in bulk.
            values[part] = parse_numbers([texts[at] for at in part.tolist()], self.decimal or ".")
        if self.percent == 0.01:
            values[["%" in text for text in texts]] /= 100
        return values

    def moments(self, texts: Sequence[str]) -> AnyArray:
        """Each text as ``datetime64[us]`` in UTC; NaT where it is missing or is no date."""
        clocks, offsets = np.full(len(texts), np.datetime64("NaT", "us")), np.full(len(texts), np.nan)
        rows = [at for at, text in enumerate(texts) if text not in self.marks]
        clocks[rows], offsets[rows] = parse_moments([texts[at] for at in rows], self.date_order or "dmy")
        return np.where(np.isnan(offsets), in_utc(clocks, self.zone), clocks - offsets.astype("timedelta64[m]"))

    def _number(self, text: str) -> float:
        return parse_number(text, self.decimal or ("," if "," in text else "."))


def parse_vector(text: str) -> list[float] | None:
    """The numbers of a JSON list, such as ``[0.1, 0.2]``."""
    with contextlib.suppress(ValueError, RecursionError):
        if text[:1] == "[" and (cells := json.loads(text)) and all(type(cell) in (int, float) for cell in cells):
            return list(cells)
    return None


def in_utc(clocks: AnyArray, zone: str | None) -> AnyArray:
    """Wall-clock times of a zone. An hour that the clocks repeat is taken the first time."""
    if not zone or zone == "UTC":
        return clocks
    placed = pd.DatetimeIndex(clocks).tz_localize(zone, np.ones(len(clocks), bool), "shift_forward")
    return np.asarray(placed.tz_convert(None), dtype="datetime64[us]")


def known_zone(zone: object) -> str:
    """A zone's name, or UTC for one whose name cannot be looked up."""
    try:
        return str(pd.Timestamp(0, tz=str(zone)).tzinfo)
    except (KeyError, ValueError, OSError):
        return "UTC"


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()
