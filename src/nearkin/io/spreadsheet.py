"""Write an xlsx workbook in which text stays text."""

import contextlib
import datetime
import functools
import math
import re
import tempfile
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

import polars as pl
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from nearkin.data.dates import parse_seconds
from nearkin.io.options import MAX_COLUMNS
from nearkin.io.table import InputError, first_true
from nearkin.io.values import as_text

_MAX_ROWS = 1_048_575
_MAX_CHARACTERS = 32_767
_EXACT_DIGITS = 15
# What a spreadsheet would show again as it was typed: no leading or trailing zeros, and 15 digits at most.
_PLAIN_NUMBER = r"^(0|-?[1-9][0-9]*|-?(0|[1-9][0-9]*)\.[0-9]*[1-9])$"
_WHOLE_WITH_POINT = r"^-?(0|[1-9][0-9]*)\.0$"
_CLOCK = r"^([01]\d|2[0-3]):"
# Text that stands for a cell with a format, as a workbook's reader writes it.
_FORMATTED = re.compile(
    r"(?P<percent>-?(?:0|[1-9]\d*)(?P<places>\.\d+)?)%"
    r"|(?P<date>(?:19|[2-9]\d)\d\d-\d\d-\d\d(?: \d\d:\d\d:\d\d(?:\.\d{3})?)?)"
    r"|(?P<clock>(?:[01]\d|2[0-3]):\d\d:\d\d)|\d+:\d\d:\d\d",
    re.ASCII,
)
_FORMATS = {
    datetime.date: "yyyy-mm-dd",
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


def write_workbook(batches: Iterable[pl.DataFrame], path: Path, name: str) -> None:
    """One sheet. Every cell is written by its type, so that no text is taken for a formula or a link."""
    held, rows = [], 0
    for batch in batches:
        rows += batch.height
        if rows > _MAX_ROWS or batch.width > MAX_COLUMNS:
            raise InputError(
                f"{name}: a sheet holds at most {_MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns. Write CSV or Parquet."
            )
        held.append(batch)
    table = pl.concat(held, how="vertical_relaxed")
    table = pl.DataFrame([_as_cells(column, name) for column in table])
    with tempfile.TemporaryDirectory() as scratch:
        book = xlsxwriter.Workbook(path, {"constant_memory": True, "remove_timezone": True, "tmpdir": scratch})
        sheet = _Worksheet(book)
        for position, title in enumerate(table.columns):
            sheet.write(0, position, title)
        for row, cells in enumerate(table.iter_rows(), 1):
            for position, cell in enumerate(cells):
                sheet.write(row, position, cell)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None


def _as_cells(column: pl.Series, name: str) -> pl.Series:
    """Numbers where no cell loses or gains a digit by it."""
    if column.dtype in (pl.Float32, pl.Float16):
        return column.cast(pl.String).cast(pl.Float64)
    if not (column.dtype.is_nested() or column.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Binary)):
        return column
    texts = as_text(column).alias("")
    # A sheet counts in UTF-16, where an emoji is two characters.
    if (long := texts.str.len_chars() + texts.str.count_matches(r"[^\x00-\uffff]") > _MAX_CHARACTERS).any():
        raise InputError(
            f"{name}, row {first_true(long) + 2}, column {column.name!r}: a cell holds at most {_MAX_CHARACTERS:,} "
            "characters, of which an emoji is two. Write CSV or Parquet."
        )
    if (
        texts.count()
        and texts.str.contains(r"^\d{1,6}:[0-5]\d:[0-5]\d$").all()
        and not texts.str.contains(_CLOCK).all()
    ):
        # Beside 26:00:00, 23:00:00 is no time of day.
        spans = [text and datetime.timedelta(seconds=parse_seconds(text)) for text in texts]
        return pl.Series(column.name, spans, pl.Duration("us"))
    is_short = texts.str.count_matches("[0-9]") <= _EXACT_DIGITS
    plain = texts.str.contains(f"{_PLAIN_NUMBER}|{_WHOLE_WITH_POINT}") & is_short
    return (texts.cast(pl.Float64) if plain.all() else texts).alias(column.name)


class _Worksheet:
    def __init__(self, book: xlsxwriter.Workbook) -> None:
        self._sheet = book.add_worksheet()
        self._sheet.freeze_panes(1, 0)
        self._format = functools.cache(lambda pattern: book.add_format({"num_format": pattern}))

    def write(self, row: int, column: int, value: object) -> None:
        if isinstance(value, str) and row and (found := _FORMATTED.fullmatch(value)):
            if found["percent"] and _is_exact_number(number := Decimal(found["percent"])):
                pattern = "0" + re.sub(r"\d", "0", found["places"] or "") + "%"
                self._sheet.write_number(row, column, float(number.scaleb(-2)), self._format(pattern))
                return
            value = _time_of(found) or value
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return
        if isinstance(value, bool):
            self._sheet.write_boolean(row, column, value)
        elif _is_exact_number(value):
            self._sheet.write_number(row, column, value)
        elif type(value) in _FORMATS and getattr(value, "year", 1900) >= 1900 and getattr(value, "days", 0) >= 0:
            self._sheet.write_datetime(row, column, value, self._format(_FORMATS[type(value)]))
        elif (text := str(value)).startswith("<r>") and text.endswith("</r>"):
            # xlsxwriter would copy such a string into the sheet as markup, unless it is cut into runs.
            self._sheet.write_rich_string(row, column, text[:1], self._format("General"), text[1:])
        else:
            self._sheet.write_string(row, column, text)


def _time_of(found: re.Match[str]) -> object:
    """The date, time of day or duration that a text spells, or None if there is no such time."""
    text = found[0]
    with contextlib.suppress(ValueError, OverflowError):
        if found["date"]:
            return (datetime.datetime if " " in text else datetime.date).fromisoformat(text)
        return datetime.time.fromisoformat(text) if found["clock"] else datetime.timedelta(seconds=parse_seconds(text))
    return None


def _is_exact_number(value: object) -> bool:
    if isinstance(value, Decimal):
        return value.is_finite() and len("".join(map(str, value.as_tuple().digits)).rstrip("0")) <= _EXACT_DIGITS
    return (
        abs(value) < 10**_EXACT_DIGITS if isinstance(value, int) else isinstance(value, float) and math.isfinite(value)
    )
