"""How the cells of a column are written: numbers, the marks of a missing cell, and the choices that they leave open."""

import contextlib
import dataclasses
import functools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from nearkin._arrays import AnyArray, FloatArray
from nearkin.data.dates import DATE_ORDERS, in_utc, known_zone, parse_moment, parse_moments, parse_seconds

Kind = Literal["number", "time", "duration", "date", "boolean", "vector", "text"]

# This many cells of a column are enough to judge it by.
SAMPLE = 500
# Cells are examined in blocks of this many, until a block settles the decimal mark or the order of dates.
_CELLS_PER_BLOCK = 40

# These stand for a missing cell in any column of a text file or a workbook.
MISSING_MARKS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N"})
# Among numbers or dates, these mark a missing cell too, in any letter case. Among words they can be real values.
_NO_MEASUREMENT = {"na", "n/a", "n.a.", "#n/a", "nan", "-nan", "nat", "none", "null", "?", "-", "--", "–", "—", "."}
# In a column of words, only these exact texts count as a spreadsheet's errors, since #WOW! may be a real value.
SPREADSHEET_ERRORS = frozenset({"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"})
# In a column of numbers, anything of this shape counts, which covers other languages: #WERT!, #¡REF!, #NV.
SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[A-ZÀ-ÝА-Я][A-ZÀ-ÝА-Я0/]+[!?]|#NV|#N/D|#{5,}|Err:\d{3}")
_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "1": 1.0, "0": 0.0, "1.0": 1.0, "0.0": 0.0}

_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪฿]|CHF|EUR|GBP|USD|kr\.?|zł|Kč)"
_UNIT = re.compile(f"{_CURRENCY}|%")
_UNIT_SYNONYMS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "kr.": "kr"}
_ACCOUNTING_ZERO = re.compile(rf"{_CURRENCY} *-|- *{_CURRENCY}")
# The marks that may group thousands beside each decimal mark, with the usual one first.
_GROUP_MARKS = {".": ", '’", ",": ". '’"}
# For each decimal mark, a table for ``str.translate`` that gives what ``float`` takes: 1.234,5 becomes 1234.5.
_WITHOUT_GROUPS = {mark: str.maketrans(mark, ".", groups) for mark, groups in _GROUP_MARKS.items()}


def bare_number_pattern(decimal: str) -> str:
    """Return a regular expression for a number that has only a sign, digits, the usual marks and an exponent."""
    whole = rf"[1-9][0-9]?[0-9]?(?:[{_GROUP_MARKS[decimal][0]}][0-9]{{3}})+|[0-9]+"
    return rf"[-+]?(?:{whole})(?:[{decimal}][0-9]*)?(?:[eE][-+]?[0-9]+)?"


def _number_pattern(decimal: str) -> re.Pattern[str]:
    groups = _GROUP_MARKS[decimal]
    in_thousands = rf"[1-9]\d?\d?(?:[{groups}]\d{{3}})+"
    in_lakhs = rf"[1-9]\d?(?:,\d\d)+[{groups[0]}]\d{{3}}"  # The Indian grouping, as in 12,34,567.
    return re.compile(
        rf"(?P<before>[-+(]?(?:{_CURRENCY} *[-+(]?)?)"
        rf"(?P<digits>(?:(?:\d+|{in_thousands}|{in_lakhs})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?)"
        rf"(?P<after>[-)]? ?(?:{_CURRENCY}|%)?\)?)"
    )


_NUMBER = {mark: _number_pattern(mark) for mark in ".,"}
_BARE_LINES = {mark: re.compile(rf"(?:{bare_number_pattern(mark)}\n)*+") for mark in ".,"}


def parse_number(text: str, decimal: str = ".") -> float:
    """Return the number, or NaN if it cannot be read with that decimal mark. 12% is 12, and (350.00) is -350."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("–", "-")
    found = _NUMBER[decimal].fullmatch(text)
    if found is None:
        if text.lstrip("+-").lower() in ("inf", "infinity"):
            return -math.inf if text.startswith("-") else math.inf
        return 0.0 if _ACCOUNTING_ZERO.fullmatch(text) else math.nan
    before, digits, after = found.groups()
    signs = "".join(sign for sign in before + after if sign in "+-()")
    is_school_mark = after == "-" and digits.isdigit()  # A grade such as 2- is no debit.
    if signs not in ("", "+", "-", "()") or is_school_mark:
        return math.nan
    size = float(digits.translate(_WITHOUT_GROUPS[decimal]))
    return -size if signs in ("-", "()") else size


def parse_numbers(texts: Sequence[str], decimal: str) -> FloatArray:
    """Apply ``parse_number`` to each text, which is many times quicker where all are bare numbers."""
    lines = "\n".join([*texts, ""])
    has_one_line_each = lines.count("\n") == len(texts)
    if has_one_line_each and _BARE_LINES[decimal].fullmatch(lines):
        return np.array(lines.translate(_WITHOUT_GROUPS[decimal]).splitlines(), dtype=np.float64)
    return np.array([parse_number(text, decimal) for text in texts], dtype=np.float64)


def is_number(text: str) -> bool:
    """Tell whether the text is a number with either decimal mark."""
    return not (math.isnan(parse_number(text, ".")) and math.isnan(parse_number(text, ",")))


def units_of(texts: Sequence[str]) -> dict[str, str]:
    """Return each currency or percent sign that the numbers carry, with the first text that has it."""
    units: dict[str, str] = {}
    for sign in dict.fromkeys(_UNIT.findall("\n".join(texts))):
        carriers = (text for text in texts if sign in _UNIT.findall(text) and is_number(text))
        if (text := next(carriers, None)) is not None:
            units.setdefault(_UNIT_SYNONYMS.get(sign, sign), text)
    return units


def parse_vector(text: str) -> list[float] | None:
    """Return the numbers of a JSON list such as ``[0.1, 0.2]``, or None for other text."""
    with contextlib.suppress(ValueError, RecursionError):
        cells = json.loads(text) if text.startswith("[") else None
        if cells and all(type(cell) in (int, float) for cell in cells):
            return list(cells)
    return None


def folded(text: str) -> str:
    """Return the text without differences of letter case or Unicode form."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


@dataclass(frozen=True)
class Convention:
    """A choice that one cell may leave open and that other cells can prove, as with 1,234 or 01/02/2024."""

    # The field of ``Spelling`` that holds the choice.
    name: str
    # Each choice, and how a message describes it.
    choices: Mapping[str, str]
    # Only the texts that match this depend on the choice.
    shape: re.Pattern[str]
    # This gives a text's value under a choice, or None if it cannot be read so.
    read: Callable[[str, str], object]
    # A text that matches one of these is by custom written with that choice, as $8,000 is with a decimal point.
    customs: Mapping[str, re.Pattern[str]]

    def likeliest(self, texts: Sequence[str]) -> list[str]:
        """Return the choices under which the most texts can be read."""
        choices = list(self.choices)
        for start in range(0, len(texts), _CELLS_PER_BLOCK):
            affected = list(filter(self.shape.search, texts[start : start + _CELLS_PER_BLOCK]))
            counts = [sum(self.read(text, choice) is not None for text in affected) for choice in choices]
            choices = [choice for choice, count in zip(choices, counts, strict=True) if count == max(counts)]
            if len(choices) == 1:
                break
        return choices

    def proved(self, texts: Sequence[str]) -> str | None:
        """Return the choice that the texts prove, if they prove one."""
        choices = self.likeliest(texts)
        return choices[0] if len(choices) == 1 else None

    def first_in_doubt(self, texts: Sequence[str], choices: Sequence[str]) -> str | None:
        """Return the first text whose value differs between the choices."""
        for text in filter(self.shape.search, texts):
            if len({self.read(text, choice) for choice in choices} - {None}) > 1:
                return text
        return None

    def customary(self, text: str) -> str | None:
        return next((choice for choice, custom in self.customs.items() if custom.match(text)), None)


def _number_or_none(text: str, decimal: str) -> float | None:
    number = parse_number(text, decimal)
    return None if math.isnan(number) else number


DECIMAL = Convention(
    name="decimal",
    choices={".": "a decimal point", ",": "a decimal comma"},
    shape=re.compile("[.,]"),
    read=_number_or_none,
    customs={".": re.compile(r"[-(]?(\$ *|[£¥₹]|€(?=\d+,))[-(]?\d")},
)
DATE_ORDER = Convention(
    name="date_order",
    choices=DATE_ORDERS,
    shape=re.compile(r"^\d\d?[-/.]\d\d?[-/.]"),
    read=parse_moment,
    customs={"dmy": re.compile(r"\d\d?\.")},
)


@dataclass(frozen=True)
class Spelling:
    """What a column's cells are read as, and under which conventions. None stands for what nothing has settled."""

    kind: Kind | None = None
    decimal: str | None = None
    date_order: str | None = None
    # The time zone of the dates, which is empty if they have none.
    zone: str | None = None
    # What 1% is worth: 1 in text, and 0.01 in a workbook.
    percent: float | None = None
    # Further marks of a missing cell, and usual marks that are values here.
    na: tuple[str, ...] = ()
    not_na: tuple[str, ...] = ()
    # This is true if the decimal point is a guess, because the only cells with a point are ambiguous, such as 1.700.
    is_assumed: bool = False
    # The currency or percent sign that the numbers carry.
    unit: str | None = None
    # This is true of a column that its file marks as the saved index of a data frame.
    is_index: bool = False
    # In a column of dates, a bare time of day or a duration counts from this day. Without one it is an error.
    epoch: str | None = None

    def export(self) -> dict[str, Any]:
        """Return the plain values that a model file or a frame's ``attrs`` keeps."""
        return dataclasses.asdict(self) | {"na": list(self.na), "not_na": list(self.not_na)}

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> "Spelling":
        """Check and rebuild a spelling from what ``export`` gave. A field that is absent takes its default."""
        values = {each.name: state.get(each.name, each.default) for each in dataclasses.fields(cls)}
        allowed = {"kind": get_args(Kind), "decimal": DECIMAL.choices, "date_order": DATE_ORDERS, "percent": (1, 0.01)}
        if any(values[name] not in (None, *choices) for name, choices in allowed.items()):
            raise ValueError(f"A column's spelling is not valid: {dict(state)}.")
        values["na"] = tuple(map(str, values["na"]))
        values["not_na"] = tuple(map(str, values["not_na"]))
        if values["zone"]:
            values["zone"] = known_zone(values["zone"])
        return cls(**values)

    @functools.cached_property
    def marks(self) -> frozenset[str]:
        """The texts that stand for a missing cell in a column of any kind."""
        return (MISSING_MARKS | SPREADSHEET_ERRORS).difference(self.not_na).union(self.na)

    @functools.cached_property
    def missing_numbers(self) -> list[float]:
        """The marks that are numbers, so that -999 also marks -999.00 and -999,0."""
        return [parse_number(mark, DECIMAL.likeliest([mark])[0]) for mark in self.na if is_number(mark)]

    def is_missing(self, text: str) -> bool:
        """Tell whether the text stands for a missing number or date."""
        if text in self.marks:
            return True
        is_usual = text.lower() in _NO_MEASUREMENT or SPREADSHEET_ERROR.fullmatch(text) is not None
        return is_usual and text not in self.not_na

    def word(self, text: str) -> str | None:
        """Return text in one form, whichever system wrote it; or None if it marks a missing cell."""
        text = text.strip()
        if not text.isascii():
            text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
        if text in self.marks or (self.kind == "number" and self.is_missing(text)):
            return None
        return None if self.na and self._number(text) in self.missing_numbers else text

    def key(self, label: str) -> Hashable:
        """Return what two spellings of one level share: Yes and yes, 1001.0 and 1001, or 2021-01 and 2021-01-01."""
        number = self._number(label)
        if abs(number) < 2**53:  # Beyond this, two different integers can become the same float.
            return number
        # A period such as 2021-01-04/2021-01-10 goes by its first day.
        moment = parse_moment(label.partition("/")[0]) if re.match(r"\d{4}[-Q]", label) else None
        return moment or " ".join(folded(label).lstrip("'").split())

    def numbers(self, texts: Sequence[str]) -> FloatArray:
        """Read each text as a number, a truth value or seconds. NaN stands where it is missing or is none of these."""
        if self.kind in ("time", "duration"):
            return np.array([np.nan if text in self.marks else parse_seconds(text) for text in texts], np.float64)
        if self.kind == "boolean":
            return np.array([_TRUTHS.get(text.lower(), np.nan) for text in texts], dtype=np.float64)
        # Words such as NA are read apart, so that they do not keep the bare numbers from being read in bulk.
        ends_in_digit = np.array([text[-1:].isdigit() for text in texts], dtype=bool)
        values = np.full(len(texts), np.nan)
        for part in (np.flatnonzero(ends_in_digit), np.flatnonzero(~ends_in_digit)):
            values[part] = parse_numbers([texts[at] for at in part.tolist()], self.decimal or ".")
        if self.percent == 0.01:
            values[["%" in text for text in texts]] /= 100
        return values

    def moments(self, texts: Sequence[str]) -> AnyArray:
        """Read each text as ``datetime64[us]`` in UTC. NaT stands where it is missing or is no date."""
        clocks = np.full(len(texts), np.datetime64("NaT", "us"))
        offsets = np.full(len(texts), np.nan)
        rows = [at for at, text in enumerate(texts) if text not in self.marks]
        clocks[rows], offsets[rows] = parse_moments([texts[at] for at in rows], self.date_order or "dmy")
        return np.where(np.isnan(offsets), in_utc(clocks, self.zone), clocks - offsets.astype("timedelta64[m]"))

    def _number(self, text: str) -> float:
        return parse_number(text, self.decimal or ("," if "," in text else "."))


def export_spellings(spellings: Mapping[str, Spelling]) -> dict[str, dict[str, Any]]:
    """Return the spellings of named columns as plain values."""
    return {name: spelling.export() for name, spelling in spellings.items()}


def restore_spellings(state: Mapping[str, Mapping[str, Any]]) -> dict[str, Spelling]:
    """Rebuild what ``export_spellings`` gave."""
    return {name: Spelling.restore(each) for name, each in state.items()}
