"""Read a table from a file in the format that its name says, whole or in batches."""

import datetime
import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from nearkin._errors import InputError, RowError
from nearkin.data.reader import CODE
from nearkin.data.spelling import DECIMAL, SPREADSHEET_ERROR, Spelling, bare_number_pattern, is_number
from nearkin.data.table import EXACT_INTEGERS, Column, Source, Table, read_series
from nearkin.io import delimited, records
from nearkin.io.layout import data_rows, is_filled, with_summaries
from nearkin.io.options import MAX_BYTES, MAX_CELLS, ReadOptions

FORMAT_ADVICE = "Tables end in .csv, .tsv, .jsonl (each also with .gz), .parquet or .xlsx."
_FORMATS = {
    ".csv": "csv",
    ".txt": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".parq": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".arff": "arff",
}
_OTHER_FORMATS = {".xls", ".ods", ".json", ".zip", ".bz2", ".xz", ".zst", ".npy", ".npz", ".feather", ".nearkin"}
# At this share of a size limit, the whole file is measured, so that one that is too large is refused early.
_SHARE_TO_MEASURE_AT = 0.05
# This many of a column's first cells decide whether it is worth parsing the column in bulk.
_FIRST_CELLS = 40
_ROWS_FOR_THREADS = 100_000
# Such a cell does not prove that the point is the decimal mark: it has no point, or is ambiguous, like 1.700.
_PROVES_NO_MARK = r"^(?:[-+]?[1-9][0-9]?[0-9]?\.[0-9]{3}|[^.]*)$"
_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d(?:(?P<gap>[T ])\d\d:\d\d:\d\d(\.\d+)?(?P<utc>Z|\+00:?00)?)?")


def format_of(path: Path) -> str | None:
    """Return the format that a file's ending names, if any."""
    name = path.name.lower()
    found = _FORMATS.get(Path(name.removesuffix(".gz")).suffix)
    return None if name.endswith(".gz") and found in ("parquet", "xlsx") else found


def read_file(path: Path, options: ReadOptions) -> Table:
    """Read a whole table of at least one row. The path ``-`` is CSV on standard input."""
    return table_of(read_source(path, options), options)


def read_source(path: Path, options: ReadOptions, *, as_written: bool = True) -> Source:
    """Read the cells of a whole file. It is quicker if they need not stay ``as_written``."""
    stream = _sources(path, options, as_written)
    if path.is_file():
        _check_size(path, records.count_parquet_cells(path) if format_of(path) == "parquet" else 0, path.stat().st_size)
    can_measure = path.is_file() and format_of(path) not in ("parquet", "xlsx")
    batches, set_aside, rows, size = [], [], 0, 0
    for batch in stream:
        batches.append(batch)
        set_aside += [rows + position for position in batch.set_aside]
        rows += batch.cells.height
        size += int(batch.cells.estimated_size())
        width = batch.cells.width
        _check_size(path, rows * width, size)
        share_of_limit = max(rows * width / MAX_CELLS, size / MAX_BYTES)
        if can_measure and len(batches) > 1 and share_of_limit > _SHARE_TO_MEASURE_AT:
            lines, characters = delimited.measure_text(path, options)
            _check_size(path, (lines - 1) * width, characters)
            can_measure = False
    cells = pl.concat([batch.cells for batch in batches])
    row_numbers = np.concatenate([batch.row_numbers for batch in batches])
    source = replace(batches[0], cells=cells, row_numbers=row_numbers, set_aside=set_aside)
    if rows == len(set_aside):
        raise InputError(f"{source.name} has a header but no rows.")
    return source if options.all_rows else with_summaries(source)


def read_batches(path: Path, options: ReadOptions) -> Iterator[Table]:
    """Open a file at once, and return its batches of a few megabytes. All have the same columns.

    There is at least one batch, and a batch may have no rows of data. Totals and footnotes are set aside only in a
    file of one batch.
    """
    stream = _sources(path, options)
    opening = next(stream)
    filled = (batch for batch in itertools.chain([opening], stream) if batch.cells.height)
    first = next(filled, opening)  # In a file without rows, the empty opening batch still gives the columns.
    second = next(filled, None)
    if second is None:
        return iter([table_of(first if options.all_rows else with_summaries(first), options)])
    batches = itertools.chain([first, second], filled)
    return (table_of(replace(each, settled=first.settled, remarks=first.remarks), options) for each in batches)


def table_of(source: Source, options: ReadOptions) -> Table:
    """Make a table of the rows of a source that are data."""
    positions, cells = data_rows(source)
    cells = records.flat_frame(cells)

    def column_of(series: pl.Series) -> Column:
        spelling = with_options(source.declared.get(series.name, Spelling()), options)
        # Polars would take a name such as ^a$ for a pattern, so the cells go without theirs.
        return _column(series.name, series.alias(""), spelling, source.dot_may_mean_thousands)

    # Polars parses a column on one core, without holding Python's lock.
    with ThreadPoolExecutor(pl.thread_pool_size()) as threads:
        map_columns = threads.map if cells.height > _ROWS_FOR_THREADS else map
        columns = dict(zip(cells.columns, map_columns(column_of, cells.iter_columns()), strict=True))
    source = replace(source, given=with_options(Spelling(), options))
    return Table(columns, len(positions), source=source, positions=positions)


def with_options(spelling: Spelling, options: ReadOptions) -> Spelling:
    """Add what the user has said to what a format says of a column."""
    return replace(
        spelling,
        decimal=spelling.decimal or options.decimal,
        date_order=spelling.date_order or options.date_order,
        na=(*spelling.na, *options.na),
        not_na=(*spelling.not_na, *options.not_na),
    )


def _sources(path: Path, options: ReadOptions, as_written: bool = True) -> Iterator[Source]:
    file = "standard input" if str(path) == "-" else str(path)
    if str(path) != "-":
        if not path.exists():
            raise InputError(f"{file} does not exist.")
        if path.is_dir():
            raise InputError(f"{file} is a folder, not a table.")
        if path.suffix.lower() in _OTHER_FORMATS:
            raise InputError(f"{file}: {path.suffix} files cannot be read as tables. {FORMAT_ADVICE}")
    match format_of(path):
        case "xlsx":
            from nearkin.io.workbook import read_workbook  # Importing openpyxl takes a quarter of a second.

            return read_workbook(path, file, options)
        case "parquet":
            return records.read_parquet(path, file, options)
        case "arff":
            return records.read_arff(path, file, options)
        case "jsonl":
            return records.read_json_lines(path, file, options)
        case _:
            return delimited.read_delimited(path, file, options, as_written)


def _check_size(path: Path, cells: int, size: int) -> None:
    if cells > MAX_CELLS or size > MAX_BYTES:
        raise InputError(
            f"{path} is past the limit of {MAX_CELLS:,} cells or {MAX_BYTES / 1e9:g} GB for a table that is held in "
            "memory. Use a sample of its rows. Only the rows to predict are streamed, and have no limit."
        )


def _column(name: str, cells: pl.Series, spelling: Spelling, dot_may_mean_thousands: bool) -> Column:
    """Make a column of a file's cells. Bare numbers and timestamps are parsed here, as polars does that in bulk."""
    if records.holds_objects(cells.dtype):
        return _text(name, records.as_text(cells), replace(spelling, kind="text"))
    if cells.dtype == pl.String:
        first = [text for text in _first_filled(cells) if not spelling.is_missing(text)]
        parsed = None
        if first and spelling.kind in (None, "number") and not spelling.na and is_number(first[0]):
            parsed = _bare_numbers(name, cells, first, spelling, dot_may_mean_thousands)
        elif first and spelling.kind in (None, "date") and (form := _ISO_TIMESTAMP.fullmatch(first[0])):
            parsed = _timestamps(name, cells, form, spelling)
        return parsed or _text(name, cells, spelling)
    try:
        column = read_series(name, cells)
    except RowError:  # Lists of unequal length are no vectors.
        return _text(name, records.as_text(cells), spelling)
    own = column.spelling
    return column.spelled(replace(spelling, kind=own.kind or spelling.kind, zone=spelling.zone or own.zone))


def _first_filled(cells: pl.Series) -> pl.Series:
    first = cells.head(_FIRST_CELLS).drop_nulls()
    return first if len(first) else cells.drop_nulls().head(_FIRST_CELLS)


def _text(name: str, cells: pl.Series, spelling: Spelling) -> Column:
    levels = cells.cast(pl.Categorical(pl.Categories.random()))
    # Polars numbers the levels in no fixed order, so they are numbered again as they first appear.
    physical = levels.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
    codes, found = pd.factorize(physical)
    distinct = pl.Series(found).cast(pl.UInt32, strict=False).cat.to(levels.dtype).cast(pl.String)
    is_present = is_filled(distinct).to_numpy()
    if not is_present.all():
        # Empty levels get the code -1, and the others are renumbered to close the gaps.
        new_codes = np.where(is_present, np.cumsum(is_present) - 1, -1)
        codes = new_codes[codes]
    return Column.of_distinct(name, codes, distinct.filter(is_present).to_list(), spelling=spelling, written=cells)


def _bare_numbers(
    name: str, cells: pl.Series, first: list[str], spelling: Spelling, dot_may_mean_thousands: bool
) -> Column | None:
    """Parse a column of nothing but digits, signs and marks. Return None wherever the reader must judge the text."""
    with_marks = list(filter(DECIMAL.shape.search, first))
    if not with_marks:
        integers = cells.cast(pl.Int64, strict=False)
        if _only_gaps_are_unread(cells, integers, spelling):
            suspects = cells.filter(cells.str.starts_with("0") | cells.str.starts_with("+"))
            has_codes = suspects.str.contains(CODE.pattern).any()
            # Missing cells turn the column into floats, which would alter long integers.
            is_inexact = integers.has_nulls() and not integers.is_between(-EXACT_INTEGERS, EXACT_INTEGERS).all()
            if has_codes or is_inexact:
                return None
            return Column(name, integers.to_numpy(), spelling=spelling, written=cells)
        if cells.str.contains(CODE.pattern).any():
            return None
        with_marks = cells.filter(cells.str.contains(DECIMAL.shape.pattern)).head(_FIRST_CELLS).to_list()
    decimal = spelling.decimal or DECIMAL.proved(with_marks)
    is_guess = decimal is None
    is_assumed = False
    if decimal is None:
        if dot_may_mean_thousands or not with_marks:
            return None
        decimal = "."
        is_assumed = bool(cells.str.contains(_PROVES_NO_MARK).all())
    numbers = cells.cast(pl.Float64, strict=False) if decimal == "." else None
    if numbers is None or not _only_gaps_are_unread(cells, numbers, spelling):
        if is_guess:
            return None
        # Polars reads neither a decimal comma nor grouped thousands, so 1.234,5 is first rewritten as 1234.5.
        group = "," if decimal == "." else "."
        bare = cells.str.replace_all(group, "", literal=True).str.replace(",", ".", literal=True)
        is_bare = cells.str.contains(f"^{bare_number_pattern(decimal)}$").fill_null(False)
        numbers = bare.cast(pl.Float64, strict=False).set(~is_bare, None)
        if not _only_gaps_are_unread(cells, numbers, spelling):
            return None
    spelling = replace(spelling, decimal=decimal, is_assumed=is_assumed)
    return Column(name, numbers.to_numpy(), spelling=spelling, written=cells)


def _timestamps(name: str, cells: pl.Series, form: re.Match[str], spelling: Spelling) -> Column | None:
    """Parse a column whose dates all have the form of the first, which is ISO 8601 in UTC or without a zone."""
    clocks = cells
    if form["utc"]:
        is_utc = cells.str.ends_with(form["utc"]).fill_null(False)
        clocks = cells.str.strip_suffix(form["utc"]).set(~is_utc, None)
    pattern = f"%Y-%m-%d{form['gap']}%H:%M:%S" if form["gap"] else "%Y-%m-%d"
    # Polars is several times quicker if it need not allow for fractions of a second.
    if form["gap"] and clocks.str.len_bytes().max() != len("2024-01-31 08:30:00"):
        pattern += "%.f"
    moments = clocks.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
    # Polars would take the 24 of 24-01-31 for a whole year.
    if (moments < datetime.datetime(1000, 1, 1)).any():
        return None
    if not _only_gaps_are_unread(cells, moments, spelling):
        return None
    spelling = replace(spelling, kind="date", zone="UTC" if form["utc"] else None)
    return Column(name, moments.to_numpy(), spelling=spelling, written=cells)


def _only_gaps_are_unread(cells: pl.Series, parsed: pl.Series, spelling: Spelling) -> bool:
    """Tell whether each cell that did not parse marks a missing value.

    A spreadsheet's error does not pass, so that its column goes to ``Reader``, which warns of it.
    """
    if parsed.null_count() == cells.null_count():
        return True
    unread = cells.filter(parsed.is_null()).drop_nulls().unique()
    return all(spelling.is_missing(text) and not SPREADSHEET_ERROR.fullmatch(text) for text in unread)
