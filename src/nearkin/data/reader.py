"""Settle what a column's cells mean: the one path for files, data frames and the queries of a fitted model."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nearkin._errors import RowError, warn_caller
from nearkin.data.dates import LAP, looks_like_date, parse_moment, parse_seconds
from nearkin.data.spelling import (
    SPREADSHEET_ERROR,
    Kind,
    Spelling,
    folded,
    in_utc,
    is_number,
    parse_number,
    parse_vector,
)
from nearkin.data.table import Column

SAMPLE = 500


@dataclass(frozen=True)
class Convention:
    """Two ways to read the texts that match ``shape``. Those that match ``usual[choice]`` are written that way only."""

    name: str
    choices: Mapping[str, str]
    shape: re.Pattern[str]
    usual: Mapping[str, re.Pattern[str]]
    read: Callable[[str, str], object]
    doubt: str

    def proved(self, texts: Sequence[str]) -> str | None:
        """The choice under which more of the first telling texts can be read."""
        first, second = self.choices
        for start in range(0, len(texts), SAMPLE):
            telling = list(filter(self.shape.search, texts[start : start + SAMPLE]))
            if lead := sum((self.read(each, second) is None) - (self.read(each, first) is None) for each in telling):
                return first if lead > 0 else second
        return None

    def customary(self, text: str) -> str | None:
        """The choice that goes with a text's style, as the decimal point does with $8,000."""
        return next((choice for choice, usual in self.usual.items() if usual.match(text)), None)

    def shown(self, texts: Sequence[str]) -> str | None:
        return self.proved(texts) or self.customary(self.first_ambiguous(texts) or "")

    def first_ambiguous(self, texts: Sequence[str]) -> str | None:
        for text in filter(self.shape.search, texts):
            if len({self.read(text, choice) for choice in self.choices} - {None}) == 2:
                return text
        return None


DECIMAL = Convention(
    "decimal",
    {".": "a decimal point", ",": "a decimal comma"},
    re.compile("[.,]"),
    {".": re.compile(r"[-(]?(\$ *|[£¥₹]|€(?=\d+,))[-(]?\d")},
    lambda text, mark: None if math.isnan(number := parse_number(text, mark)) else number,
    "in which the mark could be a decimal one or could group thousands",
)
DATE_ORDER = Convention(
    "date_order",
    {"dmy": "the day first", "mdy": "the month first"},
    re.compile(r"^\d\d?[-/.] ?\d"),
    {"dmy": re.compile(r"\d\d?\.")},
    parse_moment,
    "which could have the day or the month first",
)


# A leading zero, or more digits than a number keeps.
CODE = re.compile(r"^(0[0-9]+|-?[0-9]{20,})$")
_DECORATED_NUMBER = re.compile(r"[(\[<>~]?\s?-?[0-9][0-9.,]*\s?[^0-9]{0,8}")
_FEW_CODES = 10
_KINDS_OF_DTYPES: dict[str, Kind] = {"b": "boolean", "M": "date"}


class Verdict(NamedTuple):
    """A kind. Where the column only just failed to be numbers or dates, ``culprit`` is a cell that made it fail."""

    kind: Kind
    culprit: str | None = None
    reason: str = ""
    # A few whole numbers and a word, such as 4, 6, 8 or rotary cylinders. Any sample of them may look numeric.
    has_codes: bool = False


def infer_kind(column: Column) -> Verdict:
    if column.values.ndim == 2 or column.categorical:
        return Verdict("text" if column.categorical else "vector")
    if not column.is_text:
        return Verdict(_KINDS_OF_DTYPES.get(column.values.dtype.kind, "number"))
    codes, is_missing = column.distinct[0][~column.missing], column.spelling.is_missing
    spread = [column.texts[code] for code in codes[:: max(1, len(codes) // SAMPLE)].tolist()]
    sample = [text for text in spread if not is_missing(text)] or [
        each for each in column.texts if not is_missing(each)
    ]
    if not sample:
        return Verdict("text")
    if all(text.lower() in ("true", "false") or is_missing(text) for text in column.texts):
        return Verdict("boolean")
    if all(map(parse_vector, sample)):
        odd = next((text for text in sample if text.count(",") != sample[0].count(",")), None)
        return Verdict("vector") if odd is None else Verdict("text", odd, "a list of another length than the first")
    if 2 * sum(map(bool, map(re.compile(r"\d").search, sample))) < len(sample):
        return Verdict("text")
    if 2 * sum(map(is_number, sample)) >= len(sample):
        return _among_numbers(column)
    return _among_times(sample) or _among_dates(sample)


def _among_numbers(column: Column) -> Verdict:
    texts, spelling = column.texts, column.spelling
    numbers = replace(spelling, decimal=spelling.decimal or DECIMAL.proved(texts)).numbers(texts)
    counts, unread = np.bincount(column.distinct[0][~column.missing]), np.flatnonzero(np.isnan(numbers)).tolist()
    gaps = {at for at in unread if spelling.is_missing(texts[at])}
    words = [at for at in unread if at not in gaps and not is_number(texts[at])]
    filled, values = counts.sum() - counts[list(gaps)].sum(), len(texts) - len(unread)
    is_whole = np.array_equal(numbers, np.round(numbers), equal_nan=True)
    if coded := [at for at, text in enumerate(texts) if CODE.match(text)] if is_whole else []:
        lengths = {len(text) for at, text in enumerate(texts) if at not in gaps}
        if len(lengths) == 1 or 20 * counts[coded].sum() >= filled or max(lengths) >= 20:
            return Verdict("text", texts[coded[0]], "a code")
    has_codes = bool(words and is_whole and values <= _FEW_CODES and filled - counts[words].sum() >= 5 * values)
    if not has_codes and _are_slips([texts[at] for at in words for _ in range(counts[at])], filled):
        return Verdict("number")
    return Verdict("text", texts[words[0]], "not a number", has_codes)


def _among_times(sample: Sequence[str]) -> Verdict | None:
    spans = {text: seconds for text in sample if not math.isnan(seconds := parse_seconds(text))}
    if not _are_slips([text for text in sample if text not in spans], len(sample)):
        return None
    has_laps, short = any(map(LAP.fullmatch, spans)), [text for text in spans if re.fullmatch(r"\d+:\d\d", text)]
    has_seconds = any(text.count(":") == 2 for text in spans)
    if doubtful := [text for text in short if has_laps or (has_seconds and 25 <= int(text[:-3]) < 60)]:
        return Verdict("text", doubtful[0], "which could be hours or minutes")
    is_clock = not has_laps and all(
        0 <= each < 86_400 and not re.search("day|^P", text) for text, each in spans.items()
    )
    return Verdict("time" if is_clock else "duration")


def _among_dates(sample: Sequence[str]) -> Verdict:
    undated = [text for text in sample if not looks_like_date(text)]
    unread = [text for text in undated if not parse_moment(text)]
    # A month that does not exist, such as 2012-13, shows the others to be seasons.
    if _are_slips(undated, len(sample)) or (
        not any(re.search(r"\d", text) for text in unread) and _are_slips(unread, len(sample))
    ):
        return Verdict("date")
    if 2 * len(unread) < len(sample) or all(looks_like_date(text[:10]) and len(text) < 40 for text in unread):
        return Verdict("text", unread[0], "not a date")
    decorated = [text for text in sample if _DECORATED_NUMBER.fullmatch(text)]
    if len(decorated) >= 0.9 * len(sample) and len(set(decorated)) > _FEW_CODES:
        return Verdict("text", next(text for text in sample if not is_number(text)), "not a bare number")
    return Verdict("text")


def _are_slips(others: Sequence[str], total: int) -> bool:
    """Whether the cells that do not fit are strays: under a tenth of all, or a minority that repeats one word."""
    return 10 * len(others) <= total or (len(set(others)) == 1 and 2 * len(others) <= total)


_UNSETTLED = Spelling()
_MANY_CATEGORIES = 200
# Kinds that are held as numbers, but written otherwise.
_COUNTED = ("time", "duration", "boolean")


class AmbiguousCell(RowError):
    """A cell with two readings, between which nothing in its table decides."""


class Reader:
    """Reads the columns of one table. What one batch of it settles holds for the next.

    A convention comes from the first of these that tells: the file's format, the user's ``given`` options, the
    column's cells, the ``others`` in the table, and the spelling that a model was ``fitted`` with.
    """

    advice: Mapping[str, str] = {
        "decimal": "Pass the table through nearkin.read_table, with decimal='comma' or decimal='point'.",
        "date_order": "Pass the table through nearkin.read_table, with date_order='dmy' or date_order='mdy'.",
        "kind": "column_types overrules that.",
    }

    def __init__(
        self,
        others: Callable[[], Iterable[Column]] = tuple,
        fitted: Mapping[str, Spelling] | None = None,
        given: Spelling = _UNSETTLED,
    ) -> None:
        self.others, self.fitted, self.given = others, dict(fitted or {}), given
        # Semicolons come from places where 1.234 may mean a thousand.
        self.points_may_group = False
        # Columns that look numeric, but were read as categories.
        self.codes: set[str] = set()
        self.settled: dict[str, Spelling] = {}
        self._chosen: dict[tuple[str, str], str] = {}
        self._assumed: set[str] = set()
        self._proofs: dict[str, dict[str, str | None]] = defaultdict(dict)

    @property
    def spellings(self) -> dict[str, Spelling]:
        """Those of the columns read so far. One whose cells showed no convention takes that of the others."""
        mark, order = (_sole(getattr(each, key) for each in self.settled.values()) for key in ("decimal", "date_order"))
        return {
            name: replace(each, decimal=each.decimal or mark, date_order=each.date_order or order)
            for name, each in self.settled.items()
        }

    def known(self, name: str, own: Spelling) -> Spelling:
        """What is settled about a column before its cells are looked at."""
        sources = own, self.given, self.fitted.get(name, _UNSETTLED)
        return replace(
            own,
            kind=sources[2].kind if sources[2].kind in _COUNTED else own.kind,
            decimal=own.decimal or self.given.decimal or self._chosen.get(("decimal", name)),
            date_order=own.date_order or self.given.date_order or self._chosen.get(("date_order", name)),
            na=tuple(sorted({mark for each in sources for mark in each.na})),
            not_na=tuple(sorted({mark for each in sources for mark in each.not_na})),
        )

    def settle(self, column: Column, kind: Kind | None = None) -> Column:
        """The column with its spelling settled, as the given kind or as the kind that its cells show."""
        fitted = self.fitted.get(column.name, _UNSETTLED)
        column = column.spelled(own := self.known(column.name, column.spelling))
        if kind is None:
            kind = own.kind or self._infer(column)
        elif kind == "number" and (shown := own.kind or fitted.kind or infer_kind(column).kind) in _COUNTED:
            kind = shown
        column = column.spelled(replace(column.spelling, kind=kind))
        if kind == "number":
            column = self._in_percent(self._under(DECIMAL, column), fitted)
            if column.name in self._assumed:
                column = column.spelled(replace(column.spelling, is_assumed=True))
            elif own.is_assumed and fitted.decimal == ",":
                doubt = (
                    ", points were taken for decimal marks, but grouped thousands at fit. Give read_table like=model."
                )
                self.remark(RowError("From ", 0, column.name, doubt))
        elif kind == "date" and (own.kind == "date" or column.is_text):
            column = self._in_zone(self._under(DATE_ORDER, column), fitted)
        elif kind == "text" and column.is_text and fitted.kind is None:
            column = self._with_marks_that_are_values(column)
        errors = (text for text in column.texts if text[:1] in "#E") if column.is_text else ()
        if (error := next(filter(SPREADSHEET_ERROR.fullmatch, errors), None)) and column.spelling.is_missing(error):
            self.remark(about(column, error, "a spreadsheet's error. Such cells count as missing."))
        self.settled[column.name] = column.spelling
        return column

    def remark(self, remark: RowError) -> None:
        """Tell the user of a reading that may be wrong."""
        warn_caller(str(remark))

    def mention(self, remark: RowError) -> None:
        """Tell of one that is hardly in doubt. Whoever holds text in a data frame has chosen to."""

    def _infer(self, column: Column) -> Kind:
        kind, culprit, reason, has_codes = infer_kind(column)
        self.codes |= {column.name} if has_codes else set()
        if culprit is not None:
            tell = self.mention if reason == "a code" else self.remark
            tell(about(column, culprit, f"{reason}, so the column is read as categories. {self.advice['kind']}"))
        elif kind == "text" and len(column.texts) <= _MANY_CATEGORIES and not column.categorical:
            counts, seen = np.bincount(column.distinct[0][~column.missing]), dict[str, int]()
            for at in np.argsort(-counts, kind="stable").tolist():
                usual = seen.setdefault(folded(word := column.texts[at]).rstrip("."), at)
                words = {column.spelling.word(column.texts[each]) for each in (at, usual)} - {None}
                if len(words) == 2 and counts[usual] >= 3 * counts[at]:
                    self.remark(
                        about(column, word, f"spelled differently from {column.texts[usual]!r}, so they differ.")
                    )
                    break
        return kind

    def _under(self, convention: Convention, column: Column) -> Column:
        """The column with a choice for the convention, if any of its cells depends on one."""
        if getattr(column.spelling, convention.name) or not column.is_text:
            return column
        if not (choice := self._choose(convention, column)):
            return column
        self._chosen[convention.name, column.name] = choice
        return column.spelled(replace(column.spelling, **{convention.name: choice}))  # type: ignore[arg-type]

    def _choose(self, convention: Convention, column: Column) -> str | None:
        def at_fit(name: str) -> str | None:
            return getattr(self.fitted.get(name), convention.name, None)

        texts = [text for text, cell in zip(column.texts, column.distinct[1], strict=True) if type(cell) is str]
        proofs, fitted, advice = self._proofs[convention.name], at_fit(column.name), self.advice[convention.name]
        choice = proofs[column.name] = convention.proved(texts)
        if choice is None:
            if (text := convention.first_ambiguous(texts)) is None:
                return None
            proofs |= {each.name: convention.shown(each.texts) for each in self.others() if each.name not in proofs}
            # A column that is spelled as it was at fit says nothing new.
            choice = _sole(proof for name, proof in proofs.items() if proof != at_fit(name))
            if customary := convention.customary(text):
                if choice not in (None, customary):
                    reading = f"which is read with {convention.choices[customary]}, unlike other columns. {advice}"
                    self.mention(about(column, text, reading))
                choice = proofs[column.name] = customary
            if choice is None and fitted == "." and self.points_may_group:
                self.remark(about(column, text, f"which is read with a decimal point, as the model's were. {advice}"))
            has_usual_points = convention is DECIMAL and not (self.points_may_group or re.search("[,€]", text))
            if (choice := choice or fitted) is None:
                if not has_usual_points:
                    raise AmbiguousCell(*about(column, text, f"{convention.doubt}. {advice}").args)
                self._assumed.add(column.name)
                choice = "."
        if fitted and choice != fitted:
            now, before = convention.choices[choice], convention.choices[fitted]
            text = next(filter(convention.shape.search, texts))
            self.remark(
                about(column, text, f"which is read with {now}, as this table shows. The model's had {before}.")
            )
        return choice

    def _in_percent(self, column: Column, fitted: Spelling) -> Column:
        """Percentages are worth what they were at fit."""
        own = column.spelling.percent
        if column.is_text:
            own = own or (1.0 if any("%" in text for text in column.texts[:SAMPLE]) else None)
        elif own and fitted.percent not in (None, own):
            column = replace(column, values=column.values / 100 if own == 1 else column.values * 100)
        return column.spelled(replace(column.spelling, percent=fitted.percent or own))

    def _in_zone(self, column: Column, fitted: Spelling) -> Column:
        """Times without a zone take the model's, or that of the times around them."""
        own, is_naive = column.spelling.zone, not (column.spelling.zone or column.missing.all())
        if column.is_text:
            order, step = column.spelling.date_order or "dmy", max(1, len(column.texts) // SAMPLE)
            offsets = [moment[1] for text in column.texts[::step] if (moment := parse_moment(text, order))]
            zones = [
                f"UTC{'-+'[each > 0]}{abs(each) // 60:02}:{abs(each) % 60:02}" if each else "UTC"
                for each in offsets
                if each is not None
            ]
            own, is_naive = zones[-1] if zones else None, None in offsets
        zone = fitted.zone or own or ""
        if is_naive and zone:
            column = column if column.is_text else replace(column, values=in_utc(column.values, zone))
            doubt = f", times without a zone are read as times in {zone}."
        else:
            doubt = ", times are read in UTC, since the model's had no zone." * (
                fitted.zone == "" and zone not in ("", "UTC")
            )
        if doubt:
            self.remark(RowError("From ", int(column.missing.argmin()), column.name, doubt))
        return column.spelled(replace(column.spelling, zone=zone))

    def _with_marks_that_are_values(self, column: Column) -> Column:
        """A declared level is a value whatever it is called, and so is NA among other codes of two capitals."""
        spelling = column.spelling
        kept = [text for text in column.texts if text in spelling.marks and text not in spelling.na]
        if not column.categorical:
            if kept != ["NA"] or len(column.texts) < 3 or not all(map(re.compile("[A-Z]{2}").fullmatch, column.texts)):
                return column
            self.mention(about(column, "NA", "which is taken for a code like the others. --na NA overrules that."))
        return column.spelled(replace(spelling, not_na=(*spelling.not_na, *kept)))


def about(column: Column, text: str, verdict: str) -> RowError:
    """A sentence on the first cell that holds a text."""
    row = int((column.distinct[0] == column.texts.index(text)).argmax())
    return RowError("", row, column.name, f" holds {text if len(text) <= 60 else text[:57] + '...'!r}, {verdict}")


def _sole(choices: Iterable[str | None]) -> str | None:
    distinct = set(choices) - {None}
    return distinct.pop() if len(distinct) == 1 else None
