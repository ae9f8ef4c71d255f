"""Read a table in the format that its name says, whole or in batches."""

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import polars as pl

from nearkin.files.delimited import read_delimited
from nearkin.files.options import MAX_BYTES, MAX_CELLS, ReadOptions
from nearkin.files.records import count_parquet_cells, read_json_lines, read_parquet
from nearkin.files.table import InputError, Sheet, first_true, is_filled

_FORMATS = {
    ".csv": "csv",
    ".txt": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
_OTHER_FORMATS = {".xls", ".ods", ".json", ".zip", ".bz2", ".xz", ".zst", ".npy", ".npz", ".feather", ".nearkin"}
_LONGEST_FOOTER = 20
FORMAT_ADVICE = "Tables end in .csv, .tsv, .jsonl (each also with .gz), .parquet or .xlsx."


def format_of(path: Path) -> str | None:
    """The format that a file's ending names, if any."""
    name = path.name.lower()
    found = _FORMATS.get(Path(name.removesuffix(".gz")).suffix)
    return None if name.endswith(".gz") and found in ("parquet", "xlsx") else found


def read_batches(path: Path, options: ReadOptions) -> Iterator[Sheet]:
    """One or more batches of a few megabytes, all with the same columns. ``-`` is CSV on standard input."""
    source = "standard input" if str(path) == "-" else str(path)
    if str(path) != "-":
        if not path.exists():
            raise InputError(f"{source} does not exist.")
        if path.is_dir():
            raise InputError(f"{source} is a folder, not a table.")
        if path.suffix.lower() in _OTHER_FORMATS:
            raise InputError(f"{source}: {path.suffix} files cannot be read as tables. {FORMAT_ADVICE}")
    match format_of(path):
        case "xlsx":
            from nearkin.files.workbook import read_workbook

            return read_workbook(path, source, options)
        case "parquet":
            return read_parquet(path, source, options)
        case "jsonl":
            return read_json_lines(path, source, options)
        case _:
            return read_delimited(path, source, options)


def opened_batches(path: Path, options: ReadOptions) -> Iterator[Sheet]:
    """As ``read_batches``, but a file that cannot be read says so now, and only a table without rows is empty."""
    batches = read_batches(path, options)
    first = next(batches)
    filled = (batch for batch in batches if batch.cells.height)
    return itertools.chain([first if first.cells.height else next(filled, first)], filled)


def read_table(path: Path, options: ReadOptions) -> Sheet:
    """A whole table of at least one row, without a closing row of totals or footnotes."""
    stream = read_batches(path, options)
    if path.is_file():
        _check_size(path, count_parquet_cells(path) if format_of(path) == "parquet" else 0, path.stat().st_size)
    batches, cells, size = [], 0, 0
    for batch in stream:
        cells += batch.cells.height * batch.cells.width
        size += int(batch.cells.estimated_size())
        _check_size(path, cells, size)
        batches.append(batch)
    table = replace(
        batches[0],
        cells=pl.concat([batch.cells for batch in batches]),
        rows=pl.concat([batch.rows for batch in batches]),
    )
    if not table.cells.height:
        raise InputError(f"{table.source} has a header but no rows.")
    return _without_totals(_without_footer(table, options), options)


def _check_size(path: Path, cells: int, size: int) -> None:
    if cells > MAX_CELLS or size > MAX_BYTES:
        raise InputError(
            f"{path} is past the limit of {MAX_CELLS:,} cells or {MAX_BYTES / 1e9:g} GB for a table that is held in "
            "memory. Use a sample of its rows. Only the rows to predict are streamed, and have no limit."
        )


def _without_footer(table: Sheet, options: ReadOptions) -> Sheet:
    """Drop closing rows that have a remark in the first column and nothing else."""
    first, *others = table.cells.tail(_LONGEST_FOOTER).iter_columns()
    if len(others) < 2 or first.dtype != pl.String:
        return table
    has_data = functools.reduce(operator.or_, map(is_filled, others))
    if has_data[-1] or not has_data.any():
        return table
    start = table.cells.height - first_true(has_data.reverse())
    options.note(f"{table.place(start)}: set aside a footer, which fills only the first column.")
    return table.filter(table.rows < table.rows[start])


def _without_totals(table: Sheet, options: ReadOptions) -> Sheet:
    last = table.cells.height - 1
    label = next((column for column in table.cells.iter_columns() if is_filled(column.tail(1))[0]), None)
    if label is None or label.dtype != pl.String or last < 2:
        return table
    is_total = label.alias("").str.contains(r"(?i)^\s*((grand )?totals?|sum):?\s*$").fill_null(False)
    if not is_total[last] or first_true(is_total) != last:
        return table
    options.note(f"{table.place(last)}: set aside a row of totals.")
    return table.filter(~is_total)
