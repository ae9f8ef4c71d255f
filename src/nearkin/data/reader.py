"""Settle what a column's cells mean. Files, data frames and the queries of a fitted model all take this path."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._errors import InputError, RowError, quoted, warn_caller
from nearkin.data import dates
from nearkin.data.spelling import (
    DATE_ORDER,
    DECIMAL,
    MISSING_MARKS,
    SAMPLE,
    SPREADSHEET_ERROR,
    Convention,
    Kind,
    Spelling,
    folded,
    is_number,
    parse_vector,
    units_of,
)
from nearkin.data.table import EXACT_INTEGERS, Column, Table

# Digits name something if they have a leading zero, are more than a 64-bit integer holds, or are a phone number.
CODE = re.compile(r"^(?:0[0-9]+|-?[0-9]{20,}|\+[0-9]{10,})$", re.MULTILINE)
_NUMBER_WITH_UNIT = re.compile(r"[(\[<>~]?\s?-?[0-9][0-9.,]*\s?[^0-9]{0,8}")
_DATE_WITH_A_WORD = re.compile(r"\d\d?\w{0,2}\.?[ -][^\W\d][^\d]{2,16}\d{4}|[^\W\d]{3,10}\.? \d\d?\w{0,2}, \d{4}")
_FEW_CODES = 10
_MANY_CATEGORIES = 200
# From this year of two digits on, either century is likely.
_DOUBTFUL_YEAR = np.datetime64("2030")
# These kinds are held as numbers, but written in other ways.
_HELD_AS_NUMBERS = ("time", "duration", "boolean")
_UNSETTLED = Spelling()

_FLAGS = {
    "decimal": "Give --decimal comma or --decimal point.",
    "date_order": "Give --date-order dmy, mdy or ymd.",
    "kind": "--type overrules that, and --na names a word that marks a missing cell.",
}
_ARGUMENTS = {
    "decimal": "Pass the table through nearkin.read_table, with decimal='comma' or decimal='point'.",
    "date_order": "Pass the table through nearkin.read_table, with date_order='dmy', 'mdy' or 'ymd'.",
    "kind": "column_types overrules that.",
}


class AmbiguousCell(RowError):
    """A cell with two readings, between which nothing in its table decides."""


class Reader:
    """Reads the columns of one table as numbers, dates, truth values, vectors or words.

    A decimal mark or an order of dates comes from the first of these that tells: the user or the file's format, an
    earlier batch of the file, the column's cells, the other columns, and the spellings of a fitted model (``like``).
    A ``quiet`` reader makes no remarks, for a table about which they have been made already.
    """

    def __init__(
        self, table: Table | None = None, like: Mapping[str, Spelling] | None = None, *, quiet: bool = False
    ) -> None:
        self.table = table or Table({}, 0)
        self.like = like or {}
        # These columns hold a few whole numbers and a word, so that a sample of their rows may look numeric.
        self.numbered_categories: set[str] = set()
        self._source = self.table.source
        self._advice = _FLAGS if self._source else _ARGUMENTS
        self._is_quiet = quiet
        self._settled: dict[str, Spelling] = {}
        self._inferred: set[str] = set()
        self._shown: dict[str, dict[str, str | None]] = {}

    @property
    def spellings(self) -> dict[str, Spelling]:
        """Those of the columns read so far. A column whose cells showed no convention takes that of the others."""
        decimal = _sole(each.decimal for each in self._settled.values())
        date_order = _sole(each.date_order for each in self._settled.values())
        return {
            name: replace(each, decimal=each.decimal or decimal, date_order=each.date_order or date_order)
            for name, each in self._settled.items()
        }

    def read(self, name: str, kind: Kind | None = None, *, finite: bool = True) -> Column:
        """Return a column with values of the given kind, or of the kind that its cells show.

        A word among numbers or dates is an error, and so is an infinity unless ``finite`` is false.
        """
        with self.table.locating():
            column = self.settle(self.table[name], kind)
            kind = column.spelling.kind
            if kind == "text":
                return column.tidied()
            if kind == "vector":
                values = column.vectors()
            elif kind == "number" and column.values.dtype.kind in "iu" and not column.spelling.na:
                values = column.values
            else:
                values = _narrowed(column, self.quantities(column, finite=finite))
        return Column(column.name, values, spelling=column.spelling)

    def read_quantity(self, name: str) -> Column:
        """Read a column that must lie on a line: as dates if its cells are dates, and otherwise as numbers."""
        column = self.table[name]
        kind = column.spelling.kind or infer_kind(column).kind
        return self.read(name, "date" if kind == "date" else "number")

    def settle(self, column: Column, kind: Kind | None = None) -> Column:
        """Return the same cells with their spelling settled, as the given kind or as the kind that they show."""
        fitted = self.like.get(column.name, _UNSETTLED)
        column = self._with_what_is_known(column, fitted, kind)
        own = column.spelling
        if kind is None:
            kind = own.kind or self._infer(column)
        elif kind == "number":
            shown = own.kind or fitted.kind or infer_kind(column).kind
            kind = shown if shown in _HELD_AS_NUMBERS else kind
        if kind == "date" and fitted.epoch and own.kind in ("time", "duration"):
            spans = np.round(column.numbers() * 1e6).astype("timedelta64[us]")
            column = Column(column.name, np.datetime64(fitted.epoch) + spans)
        column = _respelled(column, kind=kind)
        if kind == "number":
            column = self._with_unit(self._with_convention(column, DECIMAL), fitted)
            self._check_decimal(column, own, fitted)
        elif kind == "date" and (own.kind == "date" or column.is_text):
            column = self._with_zone(self._with_convention(column, DATE_ORDER), fitted)
            self._check_century(column, fitted)
        elif kind == "text" and column.is_text:
            column = self.keep_na_words_as_values(column, fitted)
        self._check_spreadsheet_errors(column)
        self._settled[column.name] = column.spelling
        if self._source:
            self._source.settled[column.name] = column.spelling
        return column

    def quantities(self, column: Column, *, lenient: bool = False, finite: bool = True) -> AnyArray:
        """Return a settled column as floats or dates. In a frame, ``lenient`` lets a stray word count as missing."""
        is_date = column.spelling.kind == "date"
        values = column.dates(strict=False) if is_date else column.numbers(strict=False, finite=finite)
        strays = column.strays(np.isnan(values))
        if not len(strays):
            return values
        if self._source:
            raise self._refusal(column, strays)
        if not lenient:
            column.refuse(strays, "a date such as 2024-03-31" if is_date else column.expected)
        others = f", and so do {len(strays) - 1} more" if len(strays) > 1 else ""
        advice = " To keep such words, make the column a category." if column.name in self._inferred else ""
        cell = column.cell(strays[0])
        self._remark(
            column, strays[0], f" holds {cell!r}", f", not {column.expected}. It counts as missing{others}.{advice}"
        )
        return values

    def keep_na_words_as_values(self, column: Column, fitted: Spelling) -> Column:
        """Return a column of text in which NA and the like are values, wherever they are meant as such."""
        spelling = column.spelling
        marks = sorted(MISSING_MARKS.intersection(column.texts).difference(spelling.na, spelling.not_na))
        # Frames and typed formats have a null of their own, so their text means what it says.
        has_nulls = self._source is None or self._source.is_typed
        if has_nulls or column.categorical:
            return _respelled(column, not_na=(*spelling.not_na, *marks)) if marks else column
        if marks != ["NA"] or len(column.texts) < 3 or fitted.kind is not None:
            return column
        if all(re.fullmatch("[A-Z]{2}", text) for text in column.texts):
            self._remark_on(column, "NA", "which is taken for a code like the others. --na NA overrules that.")
            return _respelled(column, not_na=(*spelling.not_na, "NA"))
        if all(re.fullmatch("[A-Z]{2,5}", text) for text in column.texts):
            self._remark_on(column, "NA", "which counts as missing. If it is a code like the others, give --not-na NA.")
        return column

    def _with_what_is_known(self, column: Column, fitted: Spelling, kind: Kind | None) -> Column:
        """Add to a column's own spelling what earlier batches and the model have settled."""
        own = column.spelling
        earlier = self._source.settled.get(column.name, _UNSETTLED) if self._source else _UNSETTLED
        if column.written is not None and not column.is_text:
            # The cells were parsed as the file was read. They are read again from their text if an earlier batch, the
            # model or another column has another decimal mark, or if another kind is wanted.
            rivals = {earlier.decimal}
            if own.is_assumed:
                rivals |= {fitted.decimal, self._choice_of_other_columns(column.name, DECIMAL)}
            if own.decimal and rivals - {None, own.decimal}:
                column = _respelled(column.as_written(), decimal=None, is_assumed=False)
            elif kind not in (None, own.kind or "number"):
                column = column.as_written()
            own = column.spelling
        return _respelled(
            column,
            kind=fitted.kind if fitted.kind in _HELD_AS_NUMBERS else own.kind,
            decimal=own.decimal or earlier.decimal,
            date_order=own.date_order or earlier.date_order,
            is_assumed=own.is_assumed or earlier.is_assumed,
            unit=own.unit or earlier.unit,
            na=tuple(sorted({*own.na, *fitted.na})),
            not_na=tuple(sorted({*own.not_na, *fitted.not_na})),
        )

    def _infer(self, column: Column) -> Kind:
        self._inferred.add(column.name)
        is_typed = self._source is not None and self._source.is_typed
        kind, culprit, reason, has_codes = infer_kind(column, is_typed)
        if has_codes:
            self.numbered_categories.add(column.name)
        if culprit is not None:
            # Whoever holds codes as text in a data frame or in Parquet has chosen to.
            if reason != "a code" or (self._source and not is_typed):
                self._remark_on(
                    column, culprit, f"{reason}, so the column is read as categories. {self._advice['kind']}"
                )
        elif kind == "text":
            self._check_levels(column)
        elif is_typed and column.written is not None and kind in ("number", "boolean"):
            reading = "numbers" if kind == "number" else "truth values"
            self._remark(
                column, column.missing.argmin(), "", f" holds text, which is read as {reading}. --type overrules that."
            )
        return kind

    def _with_convention(self, column: Column, convention: Convention) -> Column:
        """Choose the decimal mark or the order of dates, if any cell depends on it."""
        if getattr(column.spelling, convention.name) or not column.is_text:
            return column
        fitted = self._fitted_choice(column.name, convention)
        texts = _strings(column)
        choices = convention.likeliest(texts)
        if "ymd" in choices and len(choices) > 1 and fitted != "ymd" and not _may_have_year_first(texts):
            choices.remove("ymd")
        choice: str | None
        if len(choices) == 1:
            choice = choices[0]
        elif (text := convention.first_in_doubt(texts, choices)) is None:
            return column
        elif (choice := self._resolve(column, text, convention, choices)) is None:
            return _respelled(column, decimal=".", is_assumed=True)
        if fitted and choice != fitted:
            self._remark_on_change(column, convention, choice, fitted)
        return _respelled(column, **{convention.name: choice})

    def _resolve(self, column: Column, text: str, convention: Convention, choices: list[str]) -> str | None:
        """Decide an ambiguous cell by custom, as $8,000 is eight thousand, or by the other columns or the model.

        Return None if nothing decides, but a decimal point can be assumed.
        """
        advice = self._advice[convention.name]
        fitted = self._fitted_choice(column.name, convention)
        beside = self._choice_of_other_columns(column.name, convention)
        customary = None if "ymd" in choices else convention.customary(text)
        if customary:
            if self._source and beside not in (None, customary):
                reading = convention.choices[customary]
                self._remark_on(column, text, f"which is read with {reading}, unlike other columns. {advice}")
            return customary
        if beside in choices:
            return beside
        dot_may_mean_thousands = self._source is not None and self._source.dot_may_mean_thousands
        if fitted in choices:
            if fitted == "." and dot_may_mean_thousands:
                self._remark_on(column, text, f"which is read with a decimal point, as the model's were. {advice}")
            return fitted
        if convention is DECIMAL and not (dot_may_mean_thousands or re.search("[,€]", text)):
            return None
        readings = " or ".join(convention.choices[choice] for choice in choices)
        doubt = f" holds {quoted(text)}, which could have {readings}. {advice}"
        raise AmbiguousCell("", _first_row_of(column, text), column.name, doubt)

    def _choice_of_other_columns(self, name: str, convention: Convention) -> str | None:
        """Return the one choice that the other columns show. One that is spelled as at fit says nothing new."""
        if convention.name not in self._shown:
            columns = self.table.columns.items()
            is_text_file = self._source is not None and not (self._source.is_typed or self._source.sheet)
            self._shown[convention.name] = {
                other: _shown_choice(column, convention, is_text_file) for other, column in columns
            }
        shown = self._shown[convention.name].items()
        return _sole(
            choice for other, choice in shown if other != name and choice != self._fitted_choice(other, convention)
        )

    def _fitted_choice(self, name: str, convention: Convention) -> str | None:
        choice: str | None = getattr(self.like.get(name, _UNSETTLED), convention.name)
        return choice

    def _with_unit(self, column: Column, fitted: Spelling) -> Column:
        """Refuse amounts in different units, and make percentages worth what they were at fit."""
        own = column.spelling
        units = units_of(_strings(column)) if column.is_text else {}
        if len(units) > 1:
            first, second = sorted(units.values(), key=lambda text: _first_row_of(column, text))[:2]
            other_row = self.table.row_number(_first_row_of(column, second))
            fault = f" holds {quoted(first)}, but row {other_row} holds {quoted(second)}. Convert them to one unit."
            raise RowError("", _first_row_of(column, first), column.name, fault)
        unit, text = next(iter(units.items()), (own.unit, None))
        for before in (own.unit, fitted.unit):
            if text and before not in (None, unit):
                fault = f" holds {quoted(text)}, but earlier rows were in {before}. Convert them to one unit."
                raise RowError("", _first_row_of(column, text), column.name, fault)
        if "%" in units and not own.percent:
            self._refuse_bare_shares(column, units["%"])
        percent = own.percent
        if column.is_text:
            percent = percent or (1.0 if "%" in units else None)
        elif percent and fitted.percent not in (None, percent):
            values = column.values / 100 if percent == 1 else column.values * 100
            column = Column(column.name, values, spelling=own)
        return _respelled(column, unit=unit, percent=fitted.percent or percent)

    def _refuse_bare_shares(self, column: Column, percentage: str) -> None:
        """Beside 30%, the cell 20 has only lost its sign, but 0.2 may mean either 20% or 0.2%."""
        bare = [text for text in _strings(column) if "%" not in text]
        for text, number in zip(bare, column.spelling.numbers(bare), strict=True):
            if 0 < abs(number) < 1 and number not in column.spelling.missing_numbers:
                other_row = self.table.row_number(_first_row_of(column, percentage))
                fault = f" holds {quoted(text)}, but row {other_row} holds {quoted(percentage)}. Write both with a %."
                raise RowError("", _first_row_of(column, text), column.name, fault)

    def _with_zone(self, column: Column, fitted: Spelling) -> Column:
        """Give times without a zone that of the model, or that of the times around them."""
        own = column.spelling.zone
        has_naive_times = not own and not column.missing.all()
        if column.is_text:
            order = column.spelling.date_order or "dmy"
            moments = (dates.parse_moment(text, order) for text in _spread(column.texts))
            offsets = [moment[1] for moment in moments if moment is not None]
            own = next((_zone_name(offset) for offset in reversed(offsets) if offset is not None), None)
            has_naive_times = None in offsets
        zone = fitted.zone or own or ""
        if has_naive_times and zone:
            self._remark(column, column.missing.argmin(), "", f": times without a zone are read as times in {zone}.")
            if not column.is_text:
                column = Column(column.name, dates.in_utc(column.values, zone), spelling=column.spelling)
        elif fitted.zone == "" and zone not in ("", "UTC"):
            self._remark(column, column.missing.argmin(), "", ": times are read in UTC, since the model's had no zone.")
        return _respelled(column, zone=zone)

    def _check_decimal(self, column: Column, own: Spelling, fitted: Spelling) -> None:
        """Remark on numbers that were parsed before the model's decimal mark was known, and with another."""
        if column.is_text or not fitted.decimal or own.decimal in (None, fitted.decimal):
            return
        if column.written is not None and self._source and not self._source.given.decimal:
            self._remark_on_change(column.take(slice(SAMPLE)).as_written(), DECIMAL, own.decimal, fitted.decimal)
        elif own.is_assumed:
            doubt = ": points were taken for decimal marks, but grouped thousands at fit. Give read_table like=model."
            self._remark(column, 0, "", doubt)

    def _check_century(self, column: Column, fitted: Spelling) -> None:
        if not column.is_text or fitted.kind is not None:
            return
        short = [text for text in _spread(column.texts) if not re.search(r"\d{4}", text.partition(":")[0])]
        for text, moment in zip(short, column.spelling.moments(short), strict=True):
            if moment < np.datetime64("2000") or moment >= _DOUBTFUL_YEAR:
                first = dates.FIRST_SHORT_YEAR
                rule = f"Years of two digits are read as {first} to {first + 99}; write four digits for any other."
                self._remark_on(column, text, f"which is read as a day in {moment.astype('M8[Y]')}. {rule}")
                return

    def _check_levels(self, column: Column) -> None:
        """Remark on a rare level that looks like a slip for a common one, such as dream beside Dream."""
        if len(column.texts) > _MANY_CATEGORIES or column.categorical:
            return
        counts = np.bincount(column.distinct[0] + 1)[1:]
        commonest: dict[str, int] = {}
        for at in np.argsort(-counts, kind="stable").tolist():
            text = column.texts[at]
            usual = commonest.setdefault(folded(text).rstrip("."), at)
            words = {column.spelling.word(text), column.spelling.word(column.texts[usual])} - {None}
            if len(words) == 2 and counts[usual] >= 3 * counts[at]:
                self._remark_on(
                    column, text, f"spelled differently from {column.texts[usual]!r}, so they are two levels."
                )
                return

    def _check_spreadsheet_errors(self, column: Column) -> None:
        if not column.is_text or not ("#" in column.lines or "Err:" in column.lines):
            return
        spelling = column.spelling
        for text in filter(SPREADSHEET_ERROR.fullmatch, column.texts):
            if text in spelling.marks or (spelling.kind != "text" and spelling.is_missing(text)):
                self._remark_on(column, text, "a spreadsheet's error. Such cells count as missing.")
                return

    def _remark_on_change(self, column: Column, convention: Convention, choice: str, fitted: str) -> None:
        text = next(filter(convention.shape.search, column.texts), column.texts[0])
        now, before = convention.choices[choice], convention.choices[fitted]
        self._remark_on(column, text, f"which is read with {now}, as this table shows. The model's had {before}.")

    def _remark_on(self, column: Column, text: str, verdict: str) -> None:
        self._remark(column, _first_row_of(column, text), f" holds {quoted(text)}, ", verdict)

    def _remark(self, column: Column, row: int | np.integer, cell: str, verdict: str) -> None:
        """Warn of a reading that may be wrong, but only once for all the batches of a file."""
        remarks = self._source.remarks if self._source else set()
        if not self._is_quiet and (column.name, verdict) not in remarks:
            remarks.add((column.name, verdict))
            warn_caller(f"{self.table.place(int(row), column.name)}{cell}{verdict}")

    def _refusal(self, column: Column, strays: IntArray) -> InputError:
        text = str(column.cell(strays[0])).strip()
        others = f", nor are {len(strays) - 1:,} more cells" if len(strays) > 1 else ""
        advice = f"Correct it, or give --na {quoted(text)} if it marks a missing cell"
        is_serial = column.spelling.kind == "date" and re.fullmatch(r"\d{5}([.,]\d+)?", text)
        if column.name in self._inferred:
            advice += f", or --type {column.name + '=category'!r} if the column holds names or codes"
        elif is_serial or (column.spelling.kind != "date" and dates.looks_like_date(text)):
            advice += ". If a spreadsheet saved one table's dates as counts of days, format them as dates"
        place = self.table.place(int(strays[0]), column.name)
        return InputError(f"{place}: {quoted(text)} is not {column.expected}{others}. {advice}.")


class Verdict(NamedTuple):
    """The kind of a column's cells."""

    kind: Kind
    # Where the column only just failed to be numbers or dates, this cell made it fail, for this reason.
    culprit: str | None = None
    reason: str = ""
    # This is true of a few whole numbers and a word, as when a column of cylinders holds 4, 6, 8 and "rotary".
    has_codes: bool = False


def infer_kind(column: Column, is_typed: bool = False) -> Verdict:
    """Tell from its cells what a column holds. In a format that ``is_typed``, text is more likely meant as text."""
    if column.categorical:
        return Verdict("text")
    if column.values.ndim == 2:
        return Verdict("vector")
    if not column.is_text:
        kinds: dict[str, Kind] = {"b": "boolean", "M": "date"}
        return Verdict(kinds.get(column.values.dtype.kind, "number"))
    is_missing = column.spelling.is_missing
    spread = Column(column.name, _spread(column.values), spelling=column.spelling)
    sample = [spread.texts[code] for code in spread.distinct[0].tolist() if code >= 0]
    sample = [text for text in sample if not is_missing(text)]
    sample = sample or [text for text in column.texts if not is_missing(text)]
    if not sample:
        return Verdict("text")
    if all(text.lower() in ("true", "false") or is_missing(text) for text in column.texts):
        return Verdict("boolean")
    if all(map(parse_vector, sample)):
        odd = next((text for text in sample if text.count(",") != sample[0].count(",")), None)
        return Verdict("vector") if odd is None else Verdict("text", odd, "a list of another length than the first")
    if 2 * sum(bool(re.search(r"\d", text)) for text in sample) < len(sample):
        return Verdict("text")
    if 2 * sum(map(is_number, sample)) >= len(sample):
        return _judge_numbers(column, sample, is_typed)
    return _judge_times(sample) or _judge_dates(sample)


def _judge_numbers(column: Column, sample: Sequence[str], is_typed: bool) -> Verdict:
    """Judge a column of which at least half are numbers."""
    texts, spelling = column.texts, column.spelling
    if code := CODE.search(column.lines):
        # One 007 among other integers may be a slip, but not if such cells are common or all have one length.
        are_common = 20 * sum(bool(CODE.match(text)) for text in sample) >= len(sample)
        are_whole = not any(re.search("[.,]", text) and is_number(text) for text in sample)
        if are_whole and (are_common or len(set(map(len, sample))) == 1 or len(code[0]) >= 20):
            return Verdict("text", next(text for text in texts if CODE.search(text)), "a code")
    numbers = replace(spelling, decimal=spelling.decimal or DECIMAL.proved(texts)).numbers(texts)
    counts = np.bincount(column.distinct[0] + 1)[1:]
    unread = [at for at in np.flatnonzero(np.isnan(numbers)).tolist() if not spelling.is_missing(texts[at])]
    words = [at for at in unread if not is_number(texts[at])]
    if not words:
        return Verdict("number")
    is_read = ~np.isnan(numbers)
    distinct, numeric = int(is_read.sum()), int(counts[is_read].sum())
    has_codes = distinct <= _FEW_CODES and numeric >= 5 * distinct and not np.nansum(numbers % 1)
    strays = [texts[at] for at in words for _ in range(counts[at])]
    if not has_codes and _are_slips(strays, numeric + int(counts[unread].sum()), is_typed):
        return Verdict("number")
    return Verdict("text", strays[0], "not a number", has_codes)


def _judge_times(sample: Sequence[str]) -> Verdict | None:
    """Judge a column of times of day or of durations. Return None if it holds neither."""
    spans = {text: seconds for text in sample if not math.isnan(seconds := dates.parse_seconds(text))}
    if not _are_slips([text for text in sample if text not in spans], len(sample)):
        return None
    has_laps = any(map(dates.MINUTES_AND_SECONDS.fullmatch, spans))
    has_seconds = any(text.count(":") == 2 for text in spans)
    for text in filter(dates.HOURS_AND_MINUTES.fullmatch, spans):
        # Beside 1:23.4 or 1:02:10, the text 59:30 is more likely minutes and seconds.
        if has_laps or (has_seconds and 25 <= int(text[:-3]) < 60):
            return Verdict("text", text, "which could be hours or minutes")
    within_a_day = all(0 <= seconds < dates.DAY_SECONDS for seconds in spans.values())
    is_clock = within_a_day and not has_laps and not any(re.search("day|^P", text) for text in spans)
    return Verdict("time" if is_clock else "duration")


def _judge_dates(sample: Sequence[str]) -> Verdict:
    """Judge a column that holds neither numbers nor times, though most of its cells have digits."""
    unread = [text for text in sample if not any(dates.parse_moment(text, order) for order in dates.DATE_ORDERS)]
    # A month that does not exist, such as 2012-13, shows that 2010-11 and 2011-12 are seasons.
    are_days = any(map(dates.looks_like_date, sample))
    if _are_slips(unread, len(sample)) and (are_days or not any(re.search(r"\d", text) for text in unread)):
        return Verdict("date")
    near_misses = [text for text in unread if _resembles_a_date(text)]
    if 2 * len(unread) < len(sample) or len(near_misses) == len(unread):
        return Verdict("text", unread[0], "not a date in a known format")
    with_units = [text for text in sample if _NUMBER_WITH_UNIT.fullmatch(text)]
    has_one_unit = len({re.sub(r"[\d.,-]", "", text) for text in with_units}) == 1
    if len(with_units) >= 0.9 * len(sample) and len(set(with_units)) > (3 if has_one_unit else _FEW_CODES):
        return Verdict("text", next(text for text in sample if not is_number(text)), "not a bare number")
    return Verdict("text")


def _resembles_a_date(text: str) -> bool:
    return len(text) < 40 and (dates.looks_like_date(text[:10]) or _DATE_WITH_A_WORD.fullmatch(text) is not None)


def _are_slips(others: Sequence[str], total: int, is_typed: bool = False) -> bool:
    """Tell whether the cells that do not fit are strays: a tenth of all at most, or a minority of one word."""
    is_one_word = len(set(others)) == 1 and 2 * len(others) <= total
    return 10 * len(others) <= total or (is_one_word and not is_typed)


def _may_have_year_first(texts: Sequence[str]) -> bool:
    """Dashes allow a short year to come first. With other marks, the first number must vary less than the last."""
    telling = [text for text in _spread(texts) if dates.numeric_parts(text)]
    parts = [dates.numeric_parts(text) for text in telling]
    has_dashes = any(re.match(r"\d\d-", text) for text in telling)
    return has_dashes or len({each[0] for each in parts}) < len({each[-1] for each in parts})


def _shown_choice(column: Column, convention: Convention, is_text_file: bool) -> str | None:
    """Return the choice that the first cells of a column prove, or that goes with them by custom."""
    if not column.is_text:
        is_proof = not column.spelling.is_assumed and (column.written is not None or is_text_file)
        return getattr(column.spelling, convention.name) if is_proof else None
    texts = _strings(column.take(slice(2 * SAMPLE)))
    choices = convention.likeliest(texts)
    if "ymd" in choices and len(choices) > 1 and not _may_have_year_first(texts):
        choices.remove("ymd")
    return choices[0] if len(choices) == 1 else convention.customary(convention.first_in_doubt(texts, choices) or "")


def _narrowed(column: Column, values: FloatArray) -> AnyArray:
    """Return floats as booleans or integers where the cells were written so, and long integers with all digits."""
    kind = column.spelling.kind
    if kind not in ("number", "boolean"):
        return values
    has_gaps = np.isnan(values).any()
    if kind == "boolean" and not has_gaps and np.isin(values, (0, 1)).all():
        return values == 1
    if kind != "number" or column.values.dtype.kind == "b":
        return values
    if not column.is_text:
        return values if column.spelling.na and has_gaps else column.values
    cells = [cell for cell in column.distinct[1] if not isinstance(cell, str)]
    has_fractions = re.search(rf"\d[{column.spelling.decimal or '.'}eE]", " ".join(column.texts))
    if (
        has_fractions
        or any(isinstance(cell, float) for cell in cells)
        or np.isinf(values).any()
        or np.nansum(values % 1)
    ):
        return values
    if not (np.abs(values) >= EXACT_INTEGERS).any():
        return values if has_gaps else values.astype(np.int64)
    with contextlib.suppress(ValueError):
        exact = [None if column.spelling.is_missing(text) else int(text) for text in column.texts]
        integers = np.array([*exact, None], dtype=object)[column.distinct[0]]
        return np.where(np.isnan(values), np.array(None), integers)
    return values


def _respelled(column: Column, **changes: object) -> Column:
    return column.spelled(replace(column.spelling, **changes))  # type: ignore[arg-type]


def _strings(column: Column) -> list[str]:
    """Return the distinct cells that are text, without the numbers that may stand among them in a frame."""
    return [text for text, cell in zip(column.texts, column.distinct[1], strict=True) if type(cell) is str]


def _spread(cells: Sequence[str] | AnyArray) -> AnyArray:
    """Return a sample that is spread evenly over the cells."""
    return np.asarray(cells[:: max(1, len(cells) // SAMPLE)], dtype=object)


def _first_row_of(column: Column, text: str) -> int:
    return int((column.distinct[0] == column.texts.index(text)).argmax())


def _zone_name(minutes: int) -> str:
    hours, rest = divmod(abs(minutes), 60)
    return f"UTC{'+' if minutes > 0 else '-'}{hours:02}:{rest:02}" if minutes else "UTC"


def _sole(choices: Iterable[str | None]) -> str | None:
    distinct = set(choices) - {None}
    return distinct.pop() if len(distinct) == 1 else None
