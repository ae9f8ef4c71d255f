"""Decide what a column's cells mean, and turn them into numbers, dates, booleans or text."""

from collections.abc import Callable
from typing import Literal
from unicodedata import normalize

import polars as pl

from nearkin.files.dates import evident_date_order, look_like_dates, parse_dates
from nearkin.files.numbers import ambiguous_numbers, evident_decimal_mark, parse_numbers
from nearkin.files.options import ReadOptions
from nearkin.files.table import InputError, Sheet, first_true, quoted

Kind = Literal["number", "date", "boolean", "text"]

_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
# These can be values among words, but not among numbers or dates.
_NO_MEASUREMENT = ("na", "Na", "NAN", "NaT", "None", "none", "Null", "?", "-", "--", "–", "—", ".")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
_ZERO_PADDED = r"^0[0-9]+$"
_DECORATED_NUMBER = r"^[(\[<>~]?\s?-?[0-9][0-9.,]*\s?[^0-9]{0,8}$"
_FEW_CODES = 10
_MANY_CATEGORIES = 200


class Interpreter:
    """Reads the cells of one file. A decimal mark or a date order that one batch proves holds for the next."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._decimal_marks: dict[str, str] = {}
        self._date_orders: dict[str, str] = {}
        # Columns that look numeric, but were read as categories.
        self.codes: set[str] = set()

    def read(self, table: Sheet, name: str, kind: Kind | None = None) -> pl.Series:
        """A column as the given kind, or as the kind that its cells show. Missing cells are null."""
        column = table.cells[name].alias("")
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            raise InputError(f"{table.source}, column {name!r} holds {column.dtype}. Leave it out with --ignore.")
        if column.dtype.is_float():
            column = column.fill_nan(None)
        stored = kind_of(column.dtype)
        if column.dtype == pl.String or kind not in (None, stored):
            values = self._from_text(table, name, self._present(as_text(column)), kind)
        else:
            values = column.cast(pl.Float64) if column.dtype.is_decimal() else column
            if self._options.na:
                values = values.set(as_text(column).is_in(self._options.na).fill_null(False), None)
        if values.dtype.is_float() and (infinite := values.is_infinite()).any():
            position = first_true(infinite)
            raise InputError(f"{table.place(position, name)}: {quoted(column[position])} is not a finite number.")
        return values.alias(name)

    def _present(self, cells: pl.Series, missing: tuple[str, ...] = _MISSING) -> pl.Series:
        words = [word for word in (*missing, *self._options.na) if word not in self._options.not_na]
        cells = cells.str.strip_chars()
        return cells.set(cells.is_in(words).fill_null(False), None)

    def _from_text(self, table: Sheet, name: str, cells: pl.Series, kind: Kind | None) -> pl.Series:
        measured = cells if kind == "text" else self._present(cells, _NO_MEASUREMENT)
        match kind or self._infer(table, name, measured):
            case "number":
                values, expected = self._numbers(table, name, measured), "a number"
            case "date":
                values, expected = self._dates(table, name, measured), "a date"
            case "boolean":
                values = measured.str.to_lowercase().replace_strict(_BOOLEANS, default=None, return_dtype=pl.Boolean)
                expected = "true or false"
            case _:
                words = cells.str.normalize("NFC").str.replace_all("\xa0", " ", literal=True)
                if kind is None:
                    self._note_respelling(table, name, words)
                return words
        if (stray := values.is_null() & measured.is_not_null()).any():
            position, others = first_true(stray), int(stray.sum()) - 1
            raise InputError(
                f"{table.place(position, name)}: {quoted(cells[position])} is not {expected}"
                + (f", nor are {others:,} more cells" if others else "")
                + f". Correct it, or give --na {quoted(cells[position])} if it marks a missing cell"
                + ("." if kind else f", or --type {name + '=category'!r} if the column holds names or codes.")
            )
        return values

    def _infer(self, table: Sheet, name: str, cells: pl.Series) -> Kind:
        filled = cells.count()
        if not filled:
            return "text"
        if cells.str.contains("(?i)^(true|false)$").all():
            return "boolean"
        if 2 * cells.str.contains(r"\d").sum() < filled:
            return "text"
        numbers = parse_numbers(cells, ".")
        if numbers.count() < filled:
            numbers = numbers.fill_null(parse_numbers(cells, ","))
        if 2 * numbers.count() >= filled:
            return self._infer_among_numbers(table, name, cells, numbers)
        if _nearly_all(dated := look_like_dates(cells), cells):
            return "date"
        if 2 * dated.sum() > filled:
            self._note_text(table, name, cells, ~dated & cells.is_not_null(), "is not a date")
        elif cells.str.contains(_DECORATED_NUMBER).sum() >= 0.9 * filled and cells.n_unique() > _FEW_CODES:
            self._note_text(table, name, cells, numbers.is_null() & cells.is_not_null(), "is not a bare number")
        return "text"

    def _infer_among_numbers(self, table: Sheet, name: str, cells: pl.Series, numbers: pl.Series) -> Kind:
        whole = (numbers == numbers.round()).all()
        padded = cells.str.contains(_ZERO_PADDED)
        same_length = cells.str.len_bytes().drop_nulls().n_unique() == 1
        if whole and padded.any() and (same_length or 20 * padded.sum() >= cells.count()):
            self._note_text(table, name, cells, padded, "has a leading zero")
            return "text"
        words = numbers.is_null() & cells.is_not_null()
        if not words.any():
            return "number"
        # A few whole numbers that repeat are codes, among which a word is at home: 4, 6, 8 or rotary cylinders.
        codes = numbers.drop_nulls().n_unique()
        if whole and codes <= _FEW_CODES and numbers.count() >= 5 * codes:
            self.codes.add(name)
        if name in self.codes or not _nearly_all(~words, cells):
            self._note_text(table, name, cells, words, "is not a number")
            return "text"
        return "number"

    def _note_text(self, table: Sheet, name: str, cells: pl.Series, culprits: pl.Series, reason: str) -> None:
        position = first_true(culprits)
        self._options.note(
            f"{table.place(position, name)}: {quoted(cells[position])} {reason}, so the column is read as "
            "categories. --type overrules that, and --na names a word that marks a missing cell."
        )

    def _note_respelling(self, table: Sheet, name: str, words: pl.Series) -> None:
        """Point at a rare category that looks like a common one, mistyped."""
        if words.n_unique() > _MANY_CATEGORIES:
            return
        seen: dict[str, tuple[str, int]] = {}
        for word, count in words.drop_nulls().alias("word").value_counts(sort=True).iter_rows():
            usual, most = seen.setdefault(normalize("NFKC", word).casefold().rstrip("."), (word, count))
            if most >= 3 * count:
                self._options.note(
                    f"{table.place(first_true(words == word), name)}: {quoted(word)} and {quoted(usual)} are spelled "
                    "differently, so they count as different values."
                )
                return

    def _numbers(self, table: Sheet, name: str, cells: pl.Series) -> pl.Series:
        integers = cells.cast(pl.Int64, strict=False)
        if integers.null_count() == cells.null_count():
            return integers
        # Numbers that a file stored as such were printed here, with points.
        if table.cells[name].dtype != pl.String:
            return parse_numbers(cells, ".")
        mark = self._options.decimal or _settle(self._decimal_marks, evident_decimal_mark, table, name, cells)
        if mark is None:
            for doubtful in ",." if table.points_may_group else ",":
                if (ambiguous := ambiguous_numbers(cells, doubtful)).any():
                    position = first_true(ambiguous)
                    raise InputError(
                        f"{table.place(position, name)}: in {quoted(cells[position])}, the {doubtful!r} could be a "
                        "decimal mark or could group thousands. Give --decimal comma or --decimal point."
                    )
        return parse_numbers(cells, mark or ".").fill_nan(None)

    def _dates(self, table: Sheet, name: str, cells: pl.Series) -> pl.Series:
        order = self._options.date_order or _settle(self._date_orders, evident_date_order, table, name, cells)
        dates = parse_dates(cells, order or "dmy")
        if order is None and (ambiguous := dates != parse_dates(cells, "mdy")).any():
            position = first_true(ambiguous)
            raise InputError(
                f"{table.place(position, name)}: {quoted(cells[position])} could have the day or the month first. "
                "Give --date-order dmy or --date-order mdy."
            )
        return dates


def kind_of(dtype: pl.DataType) -> Kind:
    if dtype.is_numeric() or dtype in (pl.Duration, pl.Time):
        return "number"
    return "boolean" if dtype == pl.Boolean else "date" if dtype.is_temporal() else "text"


def as_text(column: pl.Series) -> pl.Series:
    """Cells as a CSV file would hold them, with whole numbers bare."""
    if column.dtype == pl.Duration:
        return column.dt.to_string()
    text = column.cast(pl.String)
    return text.str.strip_suffix(".0") if column.dtype.is_float() else text


def _nearly_all(fits: pl.Series, cells: pl.Series) -> bool:
    """Whether the cells that do not fit are strays: under a tenth of all, or a minority that repeats one word."""
    others = cells.filter(~fits).drop_nulls()
    return 10 * len(others) <= cells.count() or (others.n_unique() == 1 and 2 * len(others) <= cells.count())


def _settle(
    known: dict[str, str], evidence: Callable[[pl.Series], str | None], table: Sheet, name: str, cells: pl.Series
) -> str | None:
    """A convention that the column itself proves or, failing that, the one on which the other columns agree."""
    if name not in known and (own := evidence(cells)):
        known[name] = own
    if name in known:
        return known[name]
    texts = (column.head(1000).str.strip_chars() for column in table.cells.iter_columns() if column.dtype == pl.String)
    found = set(known.values()) or set(map(evidence, texts)) - {None}
    return found.pop() if len(found) == 1 else None
