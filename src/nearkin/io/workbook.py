"""Read one sheet of an xlsx workbook.

Calamine reads the values, many times quicker than openpyxl could. Openpyxl tells what the values do not show: the size
of a sheet, which numbers are percentages, and why a cell has no value.
"""

import contextlib
import datetime
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import openpyxl
import polars as pl
import python_calamine as calamine

from nearkin._errors import InputError, listed, warn_caller
from nearkin.data.spelling import Spelling
from nearkin.data.table import EXACT_INTEGERS, Source, label_of
from nearkin.io import layout
from nearkin.io.options import MAX_WORKBOOK_BYTES, MAX_WORKBOOK_CELLS, ReadOptions

_DAMAGE = (zipfile.BadZipFile, zlib.error, calamine.CalamineError, KeyError, OSError, ParseError, TypeError)
_TYPES: dict[type, pl.DataType] = {
    bool: pl.Boolean(),
    datetime.date: pl.Date(),
    datetime.time: pl.Time(),
    datetime.timedelta: pl.Duration("us"),
}
# In a sheet's XML, this matches an error cell, or a formula whose saved value is absent, empty or zero. Openpyxl is
# slow, so it looks at every cell only if there is a match.
_SIGN_OF_LOST_VALUES = re.compile(rb't="e"|f>(?:</|<(?:\w+:)?v ?/>|<(?:\w+:)?v>0?<)')

# A row of cells as calamine gives them, with "" for an empty one.
Cells = list[Any]


def read_workbook(path: Path, file: str, options: ReadOptions) -> Iterator[Source]:
    """Yield the whole sheet as one batch, since the format cannot be streamed."""
    content = path.read_bytes()
    if not content:
        raise InputError(f"{file} is empty.")
    try:
        _check_unpacked_size(content, file)
        styled = _open(content, data_only=True)
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet = _choose_sheet(styled, file, options)
        _check_extent(styled[sheet], file)
        values = book.get_sheet_by_name(sheet)
        rows = values.to_python(skip_empty_area=False)
        _check_lost_values(content, styled[sheet], file)
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{file} is damaged, or is not an xlsx workbook: {reason}.") from None
    left = values.start[1] if values.start else 0
    header = _find_header([row[left:] for row in rows] if left else rows, file, options)
    _unmerge(rows, values.merged_cell_ranges or [], header.start, left)
    columns = {name: [row[left + at] for row in rows[header.start :]] for at, name in header.names.items()}
    cells = pl.DataFrame([_series(name, column) for name, column in columns.items()])
    source = header.source(file, cells, header.start + 1)
    sheet_columns = {name: left + at + 1 for at, name in header.names.items()}
    percentages = _percentage_columns(styled[sheet], header.start)
    declared = dict(source.declared)
    for name, column in columns.items():
        if sheet_columns[name] in percentages:
            declared[name] = Spelling(decimal=".", percent=0.01)
        elif cells[name].dtype == pl.String and any(type(cell) is float and cell % 1 for cell in column):
            declared[name] = Spelling(decimal=".")
    source = replace(source, declared=declared, path=path, sheet=sheet, sheet_columns=sheet_columns)
    return layout.set_aside_non_data([source], header, options)


def _open(content: bytes, data_only: bool) -> openpyxl.Workbook:
    with warnings.catch_warnings(action="ignore"):  # Openpyxl warns of each feature that it could not save again.
        return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only, keep_links=False)


def _check_unpacked_size(content: bytes, file: str) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > MAX_WORKBOOK_BYTES:
        raise InputError(
            f"{file} unpacks to {size:,} bytes; the limit for xlsx is {MAX_WORKBOOK_BYTES:,}. "
            "Save it as CSV or Parquet."
        )


def _check_extent(sheet: Any, file: str) -> None:
    """Calamine allocates the whole rectangle, however little of it is filled."""
    if (sheet.max_row or 0) * (sheet.max_column or 0) > MAX_WORKBOOK_CELLS:
        corner = sheet.calculate_dimension().rpartition(":")[2]
        raise InputError(
            f"{file} has a sheet that reaches cell {corner}; the limit for xlsx is {MAX_WORKBOOK_CELLS:,} cells. "
            "Delete the empty rows and columns, or save it as CSV."
        )
    sheet.reset_dimensions()  # Some programs declare too small a sheet.


def _choose_sheet(book: openpyxl.Workbook, file: str, options: ReadOptions) -> str:
    """Return the sheet that was asked for, or else the first visible one that holds a table."""
    names: list[str] = [sheet.title for sheet in book.worksheets]
    if options.sheet is not None:
        for name in names:
            if name.casefold() == options.sheet.casefold():
                return name
        raise InputError(f"{file} has no sheet {options.sheet!r}. Its sheets are {listed(names)}.")
    if not names:
        raise InputError(f"{file} is empty.")
    visible = [name for name in names if book[name].sheet_state == "visible"] or names
    if len(visible) == 1:
        return visible[0]
    chosen = next((name for name in visible if _holds_a_table(book[name])), visible[0])
    warn_caller(f"{file}: reading sheet {chosen!r} of {listed(visible)}; --sheet picks another.")
    return chosen


def _holds_a_table(sheet: Any) -> bool:
    """A cover sheet or a page of notes has one column, or hardly any rows."""
    rows = sheet.iter_rows(max_row=layout.SAMPLE_ROWS, max_col=layout.SAMPLE_ROWS, values_only=True)
    return sum(sum(cell is not None for cell in row) > 1 for row in rows) > 1


def _check_lost_values(content: bytes, sheet: Any, file: str) -> None:
    """Remark on a spreadsheet's errors, and refuse formulas that no program has calculated."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = (archive.read(name) for name in archive.namelist() if "sheet" in name)
        if not any(_SIGN_OF_LOST_VALUES.search(part) for part in parts):
            return
        # XlsxWriter saves 0 for every formula, and asks for all of them to be calculated on loading.
        books = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
        may_hold_placeholders = any(b'fullCalcOnLoad="1"' in book for book in books)
    formulas = _open(content, data_only=False)[sheet.title]
    formulas.reset_dimensions()
    first_error, results = None, {}
    for saved_row, formula_row in zip(sheet.iter_rows(), formulas.iter_rows(), strict=True):
        for saved, formula in zip(saved_row, formula_row, strict=True):
            if saved.data_type == "e":
                first_error = first_error or saved.coordinate
            if formula.data_type == "f":
                # A lost value is None with the type of a number. Empty text is None too, but is a real result.
                results[formula.coordinate] = saved.value if saved.data_type == "n" else ""
    are_placeholders = may_hold_placeholders and all(result == 0 for result in results.values())
    for cell, result in results.items():
        if result is None or are_placeholders:
            raise InputError(
                f"{file}: cell {cell} holds a formula that was saved without its value. Open the workbook in a "
                "spreadsheet program, let it calculate, and save it again."
            )
    if first_error:
        warn_caller(f"{file}: cell {first_error} holds a spreadsheet's error. Such cells count as missing.")


def _find_header(rows: Sequence[Cells], file: str, options: ReadOptions) -> layout.Header:
    count = layout.SAMPLE_ROWS + (options.header_row or 0)
    sample = [[_text(cell) or "" for cell in row] for row in rows[:count]]
    if len(rows) > count:
        # A column without a title, whose first value lies below the sample, is still a column.
        sample.append(["NA" if any(row[at] != "" for row in rows[count:]) else "" for at in range(len(rows[0]))])
    return layout.find_header(file, sample, options)


def _unmerge(rows: list[Cells], ranges: Sequence[Any], first_row: int, first_column: int) -> None:
    """Give each cell of a merged range the value that it shows.

    A range that starts in the table's first column is filled only downwards, since it may be a remark across the table.
    """
    for (top, left), (bottom, right) in ranges:
        if first_row <= top < len(rows) and left < len(rows[top]):
            last = left if left == first_column else min(right, len(rows[top]) - 1)
            for row in rows[top : bottom + 1]:
                row[left : last + 1] = [rows[top][left]] * (last + 1 - left)


def _percentage_columns(sheet: Any, header_row: int) -> set[int]:
    """Return the columns, counted from 1, in which most of the first numbers are shown as percentages."""
    votes: dict[int, int] = {}
    with contextlib.suppress(IndexError):  # Openpyxl finds no styles if the parts are not where Excel puts them.
        for row in sheet.iter_rows(min_row=header_row + 1, max_row=header_row + 20):
            for cell in row:
                if cell.data_type == "n" and cell.value is not None:
                    # A percent sign in quotes or after a backslash is mere text, which scales nothing.
                    is_percentage = "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format)
                    votes[cell.column] = votes.get(cell.column, 0) + (1 if is_percentage else -1)
    return {column for column, vote in votes.items() if vote > 0}


def _series(name: str, column: Cells) -> pl.Series:
    """Return a column in the type that all its cells have, or else as text."""
    cells = [None if cell == "" else cell for cell in column]
    types = set(map(type, cells)) - {type(None)}
    if types and types <= {float, int}:
        numbers = pl.Series(name, cells, pl.Float64, strict=False)
        unnamed = numbers.alias("")  # Polars would take a name such as ^a$ for a pattern.
        are_whole = ((unnamed == unnamed.round()) & (unnamed.abs() < EXACT_INTEGERS)).all()
        return numbers.cast(pl.Int64) if are_whole else numbers
    if datetime.datetime in types and types <= {datetime.date, datetime.datetime}:
        midnight = datetime.time()
        moments = [datetime.datetime.combine(cell, midnight) if type(cell) is datetime.date else cell for cell in cells]
        return pl.Series(name, moments, pl.Datetime("us"))
    if len(types) == 1 and (dtype := _TYPES.get(next(iter(types)))):
        return pl.Series(name, cells, dtype)
    return pl.Series(name, cells if types == {str} else list(map(_text, cells)), pl.String)


def _text(cell: Any) -> str | None:
    """Spell a cell so that it reads back the same."""
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, bool):
        return "true" if cell else "false"
    return label_of(cell)
