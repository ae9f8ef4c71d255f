"""Write batches of rows as text, or to a file in the format of its ending.

A cell comes out as it went in. What a format has no type for is written as text, and any other change draws a warning.
"""

import contextlib
import copy
import datetime
import functools
import gzip
import itertools
import math
import re
import statistics
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from nearkin._arrays import IntArray
from nearkin._atomic import replacing
from nearkin._errors import InputError, quoted, warn_caller
from nearkin.data.spelling import is_number
from nearkin.data.table import Source
from nearkin.io.reading import FORMAT_ADVICE, format_of
from nearkin.io.records import as_text

_SEPARATORS = {"csv": ",", "tsv": "\t"}
_TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum)
# A sign with nothing after it, such as the class + or a dash for a missing cell, is no formula.
_FORMULA = r"^\s*[-+=@＝＋－＠]\s*\S"
_SIGNED_NUMBER = r"^[-+][0-9]+([.,][0-9]+)?$"


@dataclass(frozen=True)
class Rows:
    """A batch to write. If its rows come from a file, ``positions`` has the place of each among the source's cells."""

    cells: pl.DataFrame
    source: Source | None = None
    positions: IntArray = field(default_factory=lambda: np.empty(0, np.intp))

    @property
    def titles(self) -> list[str]:
        """The header. The source's columns get their titles as they were typed, which may be empty or repeat."""
        typed = {}
        if self.source is not None and len(self.source.titles) == self.source.cells.width:
            typed = dict(zip(self.source.cells.columns, self.source.titles, strict=True))
        return [typed.get(name, name) for name in self.cells.columns]

    @property
    def has_every_row(self) -> bool:
        return self.source is not None and np.array_equal(self.positions, np.arange(self.source.cells.height))


Batches = Iterable[Rows | pl.DataFrame]


def check_ending(path: Path) -> None:
    """Refuse an output whose format is unknown. A pipe or a device needs no ending, and gets CSV."""
    form = format_of(path)
    is_stream = not path.suffix and path.exists() and not path.is_file()
    if form == "arff":
        raise InputError(f"{path}: ARFF files can be read, but not written. {FORMAT_ADVICE}")
    if form is None and not is_stream:
        raise InputError(f"Cannot tell from its ending which format {path} should have. {FORMAT_ADVICE}")


def write_table(batches: Batches, path: Path, *, verbatim: bool = False) -> None:
    """Write one or more batches with the same columns. An error on the way leaves an earlier file as it was.

    Unless ``verbatim``, text in a CSV or TSV file is kept from running as a formula. A pipe is always verbatim.
    """
    check_ending(path)
    form = format_of(path) or "csv"
    with replacing(path) as draft:
        if form == "parquet":
            _write_parquet(_as_rows(batches), draft)
        elif form == "xlsx":
            _write_workbook(_as_rows(batches), draft, str(path))
        else:
            is_file = draft != path  # A pipe or a device gets no draft, and is written directly.
            guard = _FormulaGuard() if is_file and not verbatim else None
            pieces = text_pieces(batches, form, guard, with_preamble=is_file)
            _write_text(pieces, draft, is_compressed=path.suffix.lower() == ".gz")
            if guard is not None:
                guard.report(path)


def _as_rows(batches: Batches) -> Iterator[Rows]:
    return (batch if isinstance(batch, Rows) else Rows(batch) for batch in batches)


# CSV, TSV and JSON


class _FormulaGuard:
    """Puts an apostrophe before each text that a spreadsheet would run as a formula, and counts those cells."""

    def __init__(self) -> None:
        self.count = 0
        self.example = ""

    def apply(self, cells: pl.DataFrame) -> pl.DataFrame:
        return pl.DataFrame([self._guarded(column) if column.dtype in _TEXT_TYPES else column for column in cells])

    def report(self, path: Path) -> None:
        if self.count:
            cells = "1 cell" if self.count == 1 else f"{self.count:,} cells"
            warn_caller(
                f"{path}: put an apostrophe before {cells} that a spreadsheet would run as a formula, such as "
                f"{quoted(self.example)}. Give --verbatim to write them as they are, or write .xlsx or .parquet."
            )

    def _guarded(self, column: pl.Series) -> pl.Series:
        # The name is dropped meanwhile, because polars would take one such as ^a$ for a pattern.
        texts = column.alias("").cast(pl.String)
        suspects = texts.filter(texts.str.contains(_FORMULA))
        suspects = suspects.filter(~suspects.str.contains(_SIGNED_NUMBER))
        formulas = [text for text in suspects.unique(maintain_order=True) if not is_number(text.strip())]
        if not formulas:
            return column
        self.count += int(suspects.is_in(formulas).sum())
        self.example = self.example or formulas[0]
        return texts.replace(formulas, [f"'{text}" for text in formulas]).alias(column.name)


def text_pieces(
    batches: Batches, form: str, guard: _FormulaGuard | None = None, *, with_preamble: bool = False
) -> Iterator[str]:
    """The text of a ``csv``, ``tsv`` or ``jsonl`` file, or of one ``json`` array of objects, a batch at a time."""
    rows = _as_rows(batches)
    if form in _SEPARATORS:
        return _delimited_pieces(rows, _SEPARATORS[form], guard, with_preamble)
    lines = (_json_lines(batch.cells) for batch in rows)
    return lines if form == "jsonl" else _json_array(lines)


def _delimited_pieces(
    batches: Iterator[Rows], separator: str, guard: _FormulaGuard | None, with_preamble: bool
) -> Iterator[str]:
    def lines(cells: pl.DataFrame) -> str:
        cells = cells if guard is None else guard.apply(cells)
        return cells.write_csv(include_header=False, separator=separator, time_format="%T%.f")

    for number, batch in enumerate(batches):
        if number == 0:
            above = [batch.titles]
            # The rows above the header are kept only if the columns are unchanged. A table that gains results starts
            # with its header, since other programs will read it.
            if with_preamble and batch.source and batch.cells.columns == batch.source.cells.columns:
                above = [*map(list, batch.source.preamble), batch.titles]
            for texts in above:
                cells = {str(at): pl.Series([text or None], dtype=pl.String) for at, text in enumerate(texts or [""])}
                yield lines(pl.DataFrame(cells))
        # A cell of a CSV file cannot hold a list, a record, bytes or a duration, so these become text.
        unfit = (
            column for column in batch.cells if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration)
        )
        yield lines(batch.cells.with_columns(map(as_text, unfit)))


def _json_lines(cells: pl.DataFrame) -> str:
    for column in cells:
        if column.dtype.is_float() and column.is_infinite().any():
            warn_caller(f"JSON has no infinity, so those in the column {column.name!r} are written as null.")
    holding_bytes = (column for column in cells if "Binary" in str(column.dtype))
    return cells.with_columns(map(as_text, holding_bytes)).write_ndjson()


def _json_array(pieces: Iterator[str]) -> Iterator[str]:
    is_open = False
    for lines in filter(None, pieces):
        yield ",\n" if is_open else "[\n"
        yield ",\n".join(lines.removesuffix("\n").split("\n"))
        is_open = True
    yield "\n]\n" if is_open else "[]\n"


def _write_text(pieces: Iterator[str], draft: Path, is_compressed: bool) -> None:
    with contextlib.ExitStack() as stack:
        stream: Any = stack.enter_context(draft.open("wb"))
        if is_compressed:
            # Without a name and a time in its header, the same table always gives the same bytes.
            stream = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=6, fileobj=stream, mtime=0))
        for piece in pieces:
            stream.write(piece.encode())


# Parquet


def _write_parquet(batches: Iterator[Rows], draft: Path) -> None:
    """Polars cannot append to a Parquet file, so the batches wait in files of their own and are then joined."""
    with tempfile.TemporaryDirectory(prefix=".nearkin-", dir=draft.parent) as folder:
        scans = []
        for number, batch in enumerate(batches):
            part = Path(folder, f"{number}.parquet")
            batch.cells.write_parquet(part, compression="lz4", statistics=False)
            scans.append(pl.scan_parquet(part, glob=False, hive_partitioning=False))
        with draft.open("wb") as file:
            pl.concat(scans, how="vertical_relaxed", parallel=False).sink_parquet(file)


# Workbooks

# These are the limits of a sheet. Its numbers keep 15 digits, and its calendar starts in 1900.
_MAX_ROWS = 1_048_575
_MAX_COLUMNS = 16_384
_MAX_CHARACTERS = 32_767
_MAX_DIGITS = 15
_FIRST_YEAR = 1900
# openpyxl needs some hundreds of bytes for each cell, so a larger sheet is not copied with its formats.
_MAX_COPIED_CELLS = 2_000_000

_NUMBER_TEXT = re.compile(r"(?P<number>-?(0|[1-9]\d*)(\.(?P<decimals>\d+))?)(?P<percent>%?)", re.ASCII)
_DATE_TEXT = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?", re.ASCII)
# A column with any such cell stays text: it has a leading zero, a comma among digits, or too many digits.
_NOT_FOR_NUMBER_CELLS = rf"^0\d+$|\d,\d|^-?(\d\.?){{{_MAX_DIGITS + 1},}}$"
_TIME_FORMATS = {
    datetime.date: "yyyy-mm-dd",
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}

# This is a value that a sheet can hold, with the number format that it needs, if any.
_SheetCell = tuple[Any, str | None]


def _write_workbook(batches: Iterator[Rows], draft: Path, name: str) -> None:
    held = []
    height = 0
    for batch in batches:
        height += batch.cells.height
        if height > _MAX_ROWS or batch.cells.width > _MAX_COLUMNS:
            raise InputError(
                f"{name}: a sheet holds at most {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns. Write CSV or Parquet."
            )
        held.append(batch)
    cells = pl.concat([batch.cells for batch in held], how="vertical_relaxed")
    cells = pl.DataFrame([_sheet_column(column, name) for column in cells])
    rows = Rows(cells, held[0].source, held[0].positions)
    source = rows.source
    if source is None or source.sheet is None:
        _write_new_sheet(rows, draft)
    elif source.cells.height * source.cells.width > _MAX_COPIED_CELLS:
        warn_caller(f"{source.name} is too large to copy its formats, so {name} has plain cells, and none is hidden.")
        _write_new_sheet(rows, draft)
    else:
        _write_copy_of_sheet(rows, source, draft)


def _sheet_column(column: pl.Series, name: str) -> pl.Series:
    """The column in a type whose values a sheet can hold."""
    if column.dtype in (pl.Float32, pl.Float16):
        # By way of text, 0.1 stays 0.1 and does not become 0.10000000149.
        return column.cast(pl.String).cast(pl.Float64)
    if not (column.dtype.is_nested() or column.dtype in (*_TEXT_TYPES, pl.Binary)):
        return column
    texts = as_text(column).alias("")
    # A sheet counts in UTF-16, where an emoji is two characters.
    is_too_long = texts.str.len_chars() + texts.str.count_matches(r"[^\x00-\uffff]") > _MAX_CHARACTERS
    if is_too_long.any():
        raise InputError(
            f"{name}, row {is_too_long.arg_true()[0] + 2}, column {column.name!r}: a cell holds at most "
            f"{_MAX_CHARACTERS:,} characters, of which an emoji is two. Write CSV or Parquet."
        )
    return texts.alias(column.name)


def _sheet_cells(column: pl.Series, source: Source | None) -> Iterator[_SheetCell]:
    """A column's cells. Text that stands for a number or a date becomes one, unless that could change its meaning."""
    is_meant_as_text = source is not None and source.is_typed and source.sheet is None
    if column.dtype != pl.String or is_meant_as_text or column.alias("").str.contains(_NOT_FOR_NUMBER_CELLS).any():
        return map(_cell_of_value, column)
    dot_may_mean_thousands = source is not None and source.dot_may_mean_thousands
    return ((None, None) if text is None else _cell_of_text(text, dot_may_mean_thousands) for text in column)


def _cell_of_text(text: str, dot_may_mean_thousands: bool) -> _SheetCell:
    """A number or a date with the format that shows it as it was typed, or else the text itself."""
    if found := _NUMBER_TEXT.fullmatch(text):
        decimals = len(found["decimals"] or "")
        if dot_may_mean_thousands and decimals == 3:
            return text, None
        number_format = "0." + "0" * decimals if decimals else "0"
        if found["percent"]:
            return float(Decimal(found["number"]) / 100), number_format + "%"
        return float(text), number_format if decimals and text.endswith("0") else None
    if _DATE_TEXT.fullmatch(text):
        with contextlib.suppress(ValueError):
            kind = datetime.datetime if " " in text else datetime.date
            return _cell_of_value(kind.fromisoformat(text))
    return text, None


def _cell_of_value(value: Any) -> _SheetCell:
    """The value itself if a sheet can hold it exactly, and otherwise its text."""
    if value is None or isinstance(value, str | bool):
        return value, None
    if isinstance(value, float):
        if math.isnan(value):
            return None, None
        is_exact = math.isfinite(value)
    elif isinstance(value, int | Decimal):
        is_exact = len(Decimal(value).normalize().as_tuple().digits) <= _MAX_DIGITS and abs(value) < 10**_MAX_DIGITS
    elif isinstance(value, datetime.timedelta):
        is_exact = value.days >= 0
    else:
        # A sheet has no time zones, and nothing finer than a millisecond.
        is_in_range = getattr(value, "year", _FIRST_YEAR) >= _FIRST_YEAR
        is_exact = is_in_range and not getattr(value, "tzinfo", None) and not getattr(value, "microsecond", 0) % 1000
    return (value, _TIME_FORMATS.get(type(value))) if is_exact else (str(value), None)


def _write_new_sheet(rows: Rows, draft: Path) -> None:
    """Write each cell by its type, so that no text is taken for a formula or a link."""
    import xlsxwriter
    from xlsxwriter.exceptions import FileCreateError

    with tempfile.TemporaryDirectory() as scratch:
        book = xlsxwriter.Workbook(draft, {"constant_memory": True, "tmpdir": scratch})
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)

        @functools.cache
        def style(number_format: str | None) -> Any:
            return None if number_format is None else book.add_format({"num_format": number_format})

        def write(row: int, column: int, value: Any, number_format: str | None) -> None:
            if not isinstance(value, str):
                sheet.write(row, column, value, style(number_format))
            elif value.startswith("<r>") and value.endswith("</r>"):
                # xlsxwriter would copy such a text into the sheet as markup, unless it is cut into two runs.
                sheet.write_rich_string(row, column, value[:1], style("General"), value[1:])
            else:
                sheet.write_string(row, column, value)

        for column, title in enumerate(rows.titles):
            write(0, column, title, None)
        columns = [_sheet_cells(column, rows.source) for column in rows.cells]
        for row, cells in enumerate(zip(*columns, strict=True), 1):
            for column, cell in enumerate(cells):
                write(row, column, *cell)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None


def _write_copy_of_sheet(rows: Rows, source: Source, draft: Path) -> None:
    """Copy the source's own cells with their formats, and write only what is new or changed.

    The workbook's other sheets are left out, since they may hold what the reader of this table should not see.
    """
    book = _open_workbook(source, data_only=True)
    original = book[str(source.sheet)]
    sheet = book.create_sheet()
    copied_rows, data_rows = _place_rows(rows, source)
    copied_columns, added_columns = _place_columns(rows.cells.columns, source, original)
    _copy_cells(original, sheet, copied_rows, copied_columns)
    for column in rows.cells:
        cells = list(_sheet_cells(column, source))
        if column.name in source.sheet_columns:
            before = source.cells[column.name].gather(rows.positions)
            changed = [at for at, (old, new) in enumerate(zip(before, column, strict=True)) if old != new]
            _write_changes(sheet, copied_columns[source.sheet_columns[column.name]], data_rows, cells, changed)
            continue
        if source.header_row:
            title = sheet.cell(source.header_row, added_columns[column.name])
            _set_cell(title, column.name, None)
            title._style = copy.copy(original.cell(source.header_row, max(source.sheet_columns.values()))._style)
        for row, cell in zip(data_rows, cells, strict=True):
            _set_cell(sheet.cell(row, added_columns[column.name]), *cell)

    for other in book.sheetnames[:-1]:
        del book[other]
    book.defined_names.clear()
    book.active = book.views[0].firstSheet = 0
    sheet.title = original.title
    book.save(draft)
    _warn_of_formulas(source)


def _place_rows(rows: Rows, source: Source) -> tuple[dict[int, int], list[int]]:
    """The original row for each row of the new sheet, and the new row for each row of the batch."""
    originals = source.row_numbers[rows.positions].tolist()
    if rows.has_every_row:
        return {row: row for row in range(1, max(originals, default=source.header_row) + 1)}, originals
    # A selection of rows keeps what is above the table, and follows the header without gaps.
    copied = dict(enumerate([*range(1, source.header_row + 1), *originals], 1))
    return copied, list(copied)[source.header_row :]


def _place_columns(names: list[str], source: Source, original: Any) -> tuple[dict[int, int], dict[str, int]]:
    """The new column for each original one, and for each added name. Added ones go before or after the others."""
    heading = original.iter_rows(max_row=max(source.header_row, 1))
    last = max(*source.sheet_columns.values(), *(cell.column for row in heading for cell in row if cell.value), 0)
    left_out = {column for name, column in source.sheet_columns.items() if name not in names}
    kept = [column for column in range(1, last + 1) if column not in left_out]
    added = [name for name in names if name not in source.sheet_columns]
    before = list(itertools.takewhile(added.__contains__, names))
    order = [*before, *kept, *added[len(before) :]]
    places = {each: number for number, each in enumerate(order, 1)}
    return {column: places[column] for column in kept}, {name: places[name] for name in added}


def _open_workbook(source: Source, **options: bool) -> Any:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of features, such as sparklines, that are not copied.
            return openpyxl.load_workbook(source.path, keep_links=False, **options)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The formats of {source.name} cannot be read: {error}. Write CSV or Parquet.") from None


def _copy_cells(original: Any, sheet: Any, copied_rows: dict[int, int], copied_columns: dict[int, int]) -> None:
    from openpyxl.utils import get_column_letter

    for row, old_row in copied_rows.items():
        if old_row in original.row_dimensions:
            sheet.row_dimensions[row].hidden = original.row_dimensions[old_row].hidden
            sheet.row_dimensions[row].height = original.row_dimensions[old_row].height
        for old_column, column in copied_columns.items():
            old, new = original.cell(old_row, old_column), sheet.cell(row, column)
            new.hyperlink = copy.copy(old.hyperlink)
            new.value = old.value
            new.data_type = old.data_type
            new.comment = old.comment
            new._style = copy.copy(old._style)  # openpyxl's own copy_worksheet copies a cell's formats in this way.
    for span in original.column_dimensions.values():
        for old_column in copied_columns.keys() & range(span.min, span.max + 1):
            dimension = sheet.column_dimensions[get_column_letter(copied_columns[old_column])]
            dimension.hidden, dimension.width = span.hidden, span.width
    for merged in original.merged_cells.ranges:
        stays_in_place = all(copied_rows.get(row) == row for row in range(merged.min_row, merged.max_row + 1))
        if stays_in_place and {merged.min_col, merged.max_col} <= copied_columns.keys():
            left, right = copied_columns[merged.min_col], copied_columns[merged.max_col]
            sheet.merge_cells(start_row=merged.min_row, end_row=merged.max_row, start_column=left, end_column=right)
    sheet.freeze_panes = original.freeze_panes


def _write_changes(sheet: Any, column: int, rows: list[int], cells: list[_SheetCell], changed: list[int]) -> None:
    """Write the changed cells of an original column. One with no format of its own takes the column's usual format."""
    if not changed:
        return
    formats = [cell.number_format for row in rows if (cell := sheet.cell(row, column)).value is not None]
    usual = statistics.mode(formats or ["General"])
    for at in changed:
        coordinate = sheet.cell(rows[at], column).coordinate
        for merged in [each for each in sheet.merged_cells.ranges if coordinate in each]:
            sheet.unmerge_cells(str(merged))  # Merged cells can hold only one value between them.
        cell = sheet.cell(rows[at], column)
        value, number_format = cells[at]
        existing = (each for each in (cell.number_format, usual) if each != "General")
        _set_cell(cell, value, next(existing, number_format))


def _set_cell(cell: Any, value: Any, number_format: str | None) -> None:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if isinstance(value, str):
        cell.value = ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
        cell.data_type = "s"  # Otherwise text that starts with = would become a formula.
    else:
        cell.value = value
    if number_format is not None:
        cell.number_format = number_format


def _warn_of_formulas(source: Source) -> None:
    """openpyxl cannot keep a formula together with its result, and other programs would read only the result."""
    with contextlib.closing(_open_workbook(source, read_only=True)) as book:
        count = sum(cell.data_type == "f" for row in book[str(source.sheet)].iter_rows() for cell in row)
    if count:
        warn_caller(f"{source.name} has formulas, in {count:,} of its cells. The output holds their results instead.")
