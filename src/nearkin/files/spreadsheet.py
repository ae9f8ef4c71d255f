"""Write an xlsx workbook in which text stays text."""

import datetime
import math
import tempfile
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

import polars as pl
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from nearkin.files.options import MAX_COLUMNS
from nearkin.files.table import InputError, first_true

_MAX_ROWS = 1_048_575
_MAX_CHARACTERS = 32_767
_EXACT_INTEGERS = 10**15
# What a spreadsheet would show again as it was typed: no leading or trailing zeros, and 15 digits at most.
_PLAIN_NUMBER = r"^(0|-?[1-9][0-9]*|-?(0|[1-9][0-9]*)\.[0-9]*[1-9])$"
_WHOLE_WITH_POINT = r"^-?(0|[1-9][0-9]*)\.0$"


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
    table = table.with_columns(_text_or_numbers(column, name) for column in table if column.dtype == pl.String)
    with tempfile.TemporaryDirectory() as scratch:
        book = xlsxwriter.Workbook(path, {"constant_memory": True, "remove_timezone": True, "tmpdir": scratch})
        sheet = _Sheet(book)
        for position, title in enumerate(table.columns):
            sheet.write(0, position, title)
        for row, cells in enumerate(table.iter_rows(), 1):
            for position, cell in enumerate(cells):
                sheet.write(row, position, cell)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None


def _text_or_numbers(column: pl.Series, name: str) -> pl.Series:
    if (long := column.str.len_chars() > _MAX_CHARACTERS).any():
        raise InputError(
            f"{name}, row {first_true(long) + 2}, column {column.name!r}: a cell holds at most {_MAX_CHARACTERS:,} "
            "characters. Write CSV or Parquet."
        )
    plain = column.str.contains(f"{_PLAIN_NUMBER}|{_WHOLE_WITH_POINT}") & (column.str.count_matches("[0-9]") <= 15)
    return column.cast(pl.Float64) if plain.all() else column


class _Sheet:
    def __init__(self, book: Any) -> None:
        self._sheet = book.add_worksheet()
        self._sheet.freeze_panes(1, 0)
        self._plain = book.add_format()
        self._moments = {
            datetime.date: book.add_format({"num_format": "yyyy-mm-dd"}),
            datetime.datetime: book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
        }

    def write(self, row: int, column: int, value: Any) -> None:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return
        if isinstance(value, bool):
            self._sheet.write_boolean(row, column, value)
        elif _is_exact_number(value):
            self._sheet.write_number(row, column, value)
        elif type(value) in self._moments and value.year >= 1900:
            self._sheet.write_datetime(row, column, value, self._moments[type(value)])
        elif (text := str(value)).startswith("<r>") and text.endswith("</r>"):
            # xlsxwriter would copy such a string into the sheet as markup, unless it is cut into runs.
            self._sheet.write_rich_string(row, column, text[:1], self._plain, text[1:])
        else:
            self._sheet.write_string(row, column, text)


def _is_exact_number(value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) < _EXACT_INTEGERS
    return isinstance(value, float | Decimal) and math.isfinite(value)
