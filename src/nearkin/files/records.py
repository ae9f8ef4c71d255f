"""Read the formats that name and type their own columns: Parquet and JSON Lines."""

import json
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from nearkin.files.header import check_width
from nearkin.files.options import BATCH_CELLS, ReadOptions
from nearkin.files.table import InputError, Sheet
from nearkin.files.text import open_lines


def count_parquet_cells(path: Path) -> int:
    """The size that a Parquet file declares, or 0 if it is unreadable."""
    try:
        scan = _scan(path)
        return int(scan.select(pl.len()).collect().item()) * len(scan.collect_schema())
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        return 0


def read_parquet(path: Path, source: str, options: ReadOptions) -> Iterator[Sheet]:
    try:
        scan = _scan(path)
        schema = scan.collect_schema()
        check_width(source, len(schema))
        row = 1
        for cells in scan.collect_batches(chunk_size=max(1, BATCH_CELLS // max(1, len(schema)))):
            yield Sheet(source, cells, pl.int_range(row, row + cells.height, eager=True))
            row += cells.height
        if row == 1:
            yield Sheet.numbered(source, pl.DataFrame(schema=schema))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{source} is damaged, or is not a Parquet file: {reason}.") from None


def read_json_lines(path: Path, source: str, options: ReadOptions) -> Iterator[Sheet]:
    """Two passes, since a key or a fraction may first appear in the last line and batches must agree."""
    schema: dict[str, pl.DataType] = {}
    for batch in _json_batches(path, source, options, None):
        for name, dtype in batch.cells.schema.items():
            schema[name] = _common_type(schema.get(name, pl.Null()), dtype)
        check_width(source, len(schema))
    if not schema:
        raise InputError(f"{source} is empty.")
    yield from _json_batches(
        path, source, options, {name: _common_type(dtype, dtype) for name, dtype in schema.items()}
    )


def _scan(path: Path) -> pl.LazyFrame:
    return pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)


def _common_type(first: pl.DataType, second: pl.DataType) -> pl.DataType:
    """Lists, objects and mixtures are kept as their JSON text."""
    types = {first, second} - {pl.Null()}
    if types == {pl.Int64(), pl.Float64()}:
        return pl.Float64()
    if len(types) > 1 or any(dtype.is_nested() for dtype in types):
        return pl.String()
    return types.pop() if types else pl.Null()


def _json_batches(
    path: Path, source: str, options: ReadOptions, schema: dict[str, pl.DataType] | None
) -> Iterator[Sheet]:
    with open_lines(path, source, options.encoding) as lines:
        first = 1
        while block := lines.block():
            records = {row: line for row, line in enumerate(block.split("\n"), first) if line.strip()}
            first = lines.count + 1
            if not records:
                continue
            try:
                cells = _parse(list(records.values()), schema)
            except pl.exceptions.PolarsError:
                cells = _parse([_strict_record(line, source, row) for row, line in records.items()], schema)
            if cells.width:
                yield Sheet(source, cells, pl.Series(list(records)))


def _parse(lines: list[str], schema: dict[str, pl.DataType] | None) -> pl.DataFrame:
    return pl.read_ndjson("\n".join(lines).encode(), schema=schema, infer_schema_length=None)


def _strict_record(line: str, source: str, row: int) -> str:
    """A line without the NaN that Python writes, or the error that says what else is wrong with it."""
    try:
        record = json.loads(line, parse_constant=lambda word: None if word == "NaN" else word)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise InputError(f"{source}, row {row} is not JSON: {reason}. Each line must hold one object.") from None
    if not isinstance(record, dict):
        raise InputError(f"{source}, row {row} is not a JSON object. Each line must hold one object.")
    return json.dumps(
        {key: json.dumps(cell) if isinstance(cell, list | dict) else cell for key, cell in record.items()}
    )
