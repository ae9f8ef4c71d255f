"""Read a table in the format that its name says, whole or in batches."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import polars as pl

from nearkin.io.delimited import read_delimited
from nearkin.io.options import MAX_BYTES, MAX_CELLS, ReadOptions
from nearkin.io.records import count_parquet_cells, read_json_lines, read_parquet
from nearkin.io.table import InputError, Sheet
from nearkin.io.text import measure_text
from nearkin.io.totals import without_summaries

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
    ".arff": "arff",
}
_OTHER_FORMATS = {".xls", ".ods", ".json", ".zip", ".bz2", ".xz", ".zst", ".npy", ".npz", ".feather", ".nearkin"}
# Once a table has filled this share of a limit, the rest of its file is measured before any more is held.
_SHARE_TO_MEASURE_AT = 0.02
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
            from nearkin.io.workbook import read_workbook

            return read_workbook(path, source, options)
        case "parquet":
            return read_parquet(path, source, options)
        case "arff":
            from nearkin.io.arff import read_arff

            return read_arff(path, source, options)
        case "jsonl":
            return read_json_lines(path, source, options)
        case _:
            return read_delimited(path, source, options)


def opened_batches(path: Path, options: ReadOptions) -> Iterator[Sheet]:
    """As ``read_batches``, but a file that cannot be read says so now, and only a table without rows is empty.

    A table of one batch loses the rows that are plainly totals or footnotes.
    """
    batches = read_batches(path, options)
    first = next(batches)
    filled = (batch for batch in batches if batch.cells.height)
    first = first if first.cells.height else next(filled, first)
    if (second := next(filled, None)) is not None:
        return itertools.chain([first, second], filled)
    return iter([first if options.all_rows else without_summaries(first, options, cautious=True)])


def read_table(path: Path, options: ReadOptions) -> Sheet:
    """A whole table of at least one row, without rows of totals or footnotes."""
    stream = read_batches(path, options)
    if path.is_file():
        _check_size(path, count_parquet_cells(path) if format_of(path) == "parquet" else 0, path.stat().st_size)
    batches, cells, size = [], 0, 0
    can_measure = path.is_file() and format_of(path) not in ("parquet", "xlsx")
    for batch in stream:
        cells += batch.cells.height * batch.cells.width
        size += int(batch.cells.estimated_size())
        _check_size(path, cells, size)
        if can_measure and max(cells / MAX_CELLS, size / MAX_BYTES) > _SHARE_TO_MEASURE_AT:
            can_measure, (rows, characters) = False, measure_text(path, options)
            _check_size(path, (rows - 1) * batch.cells.width, characters)
        batches.append(batch)
    table = replace(
        batches[0],
        cells=pl.concat([batch.cells for batch in batches]),
        rows=pl.concat([batch.rows for batch in batches]),
    )
    if not table.cells.height:
        raise InputError(f"{table.source} has a header but no rows.")
    return table if options.all_rows else without_summaries(table, options)


def _check_size(path: Path, cells: int, size: int) -> None:
    if cells > MAX_CELLS or size > MAX_BYTES:
        raise InputError(
            f"{path} is past the limit of {MAX_CELLS:,} cells or {MAX_BYTES / 1e9:g} GB for a table that is held in "
            "memory. Use a sample of its rows. Only the rows to predict are streamed, and have no limit."
        )
