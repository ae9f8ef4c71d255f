"""Read the formats that name and type their own columns: Parquet and JSON Lines."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd
import polars as pl

from nearkin.data.spelling import Spelling, known_zone
from nearkin.data.table import flat_record
from nearkin.io.header import check_width
from nearkin.io.options import BATCH_CELLS, ReadOptions
from nearkin.io.table import InputError, Sheet, flat_frame, quoted
from nearkin.io.text import open_lines
from nearkin.io.values import as_text, holds_objects

_MOST_DECIMAL_DIGITS = 38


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
        for name, dtype in schema.items():
            if isinstance(dtype, pl.Decimal) and (dtype.precision or 0) > _MOST_DECIMAL_DIGITS:
                raise InputError(
                    f"{source}, column {name!r} has decimals of over {_MOST_DECIMAL_DIGITS} digits. Save them as text."
                )
        zones = {name: getattr(dtype, "time_zone", None) for name, dtype in schema.items()}
        spellings = {name: Spelling("date", zone=known_zone(zone)) for name, zone in zones.items() if zone}
        row = 1
        for cells in scan.collect_batches(chunk_size=max(1, BATCH_CELLS // max(1, len(schema)))):
            yield replace(Sheet.numbered(source, pl.DataFrame(list(map(_plain, cells))), row), spellings=spellings)
            row += cells.height
        if row == 1:
            yield Sheet.numbered(source, pl.DataFrame(list(map(_plain, pl.DataFrame(schema=schema)))))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{source} is damaged, or is not a Parquet file: {reason}.") from None


def read_json_lines(path: Path, source: str, options: ReadOptions) -> Iterator[Sheet]:
    """Two passes, since a key or a fraction may first appear in the last line and batches must agree."""
    types: dict[str, set[pl.DataType]] = {}
    stored: list[pl.Schema | None] = []
    for records in _blocks(path, source, options):
        cells, schema = _parse(records, source)
        stored.append(schema)
        for name, dtype in cells.schema.items():
            types.setdefault(name, set()).update({dtype} - {pl.Null()})
        check_width(source, len(types))
    if not types:
        raise InputError(f"{source} is empty.")
    # Where an object is null throughout a batch, it looks like a column of its own.
    objects = {name.rpartition(".")[0] for name in types}
    common = {name: _common_type(found) for name, found in types.items() if found or name not in objects}
    spellings = {name: Spelling(decimal=".") for name in common if pl.Float64() in types[name]}
    for records, schema in zip(_blocks(path, source, options), stored, strict=False):
        cells = _parse(records, source, schema)[0]
        absent = pl.repeat(None, len(records), eager=True)
        columns = [
            _as_type(cells.get_column(name, default=absent), dtype).alias(name) for name, dtype in common.items()
        ]
        yield Sheet(source, pl.DataFrame(columns), pl.Series(list(records)), spellings=spellings, mixes_types=True)


def _scan(path: Path) -> pl.LazyFrame:
    # Otherwise polars panics at a zone that is an offset, such as +05:30, which Parquet allows.
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")
    return pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)


def _plain(column: pl.Series) -> pl.Series:
    """A Parquet column in a type that polars can compute with and write."""
    dtype = column.dtype
    if isinstance(dtype, pl.BaseExtension):
        column = column.ext.storage()
        if dtype.ext_name() == "pandas.period":
            step = json.loads(dtype.ext_metadata() or "")["freq"]
            starts = pd.PeriodIndex.from_ordinals(column.fill_null(pd.NaT.value).to_numpy(), freq=step).start_time
            return pl.Series(column.name, starts.to_numpy().astype("datetime64[us]"))
    is_offset = (getattr(dtype, "time_zone", None) or "").startswith(("+", "-"))
    return column.dt.convert_time_zone("UTC") if is_offset else column


def _common_type(types: set[pl.DataType]) -> pl.DataType:
    """Mixtures are text."""
    for whole, real in ((pl.Int64(), pl.Float64()), (pl.List(pl.Int64), pl.List(pl.Float64))):
        if types == {whole, real}:
            return real
    dtype = next(iter(types), pl.Null())
    return pl.String() if len(types) > 1 or _is_kept_as_text(dtype) else dtype


def _is_kept_as_text(dtype: pl.DataType) -> bool:
    return dtype == pl.Int128 or holds_objects(dtype)


def _as_type(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    return as_text(column) if dtype == pl.String else column.cast(dtype)


def _blocks(path: Path, source: str, options: ReadOptions) -> Iterator[dict[int, str]]:
    """Lines by their numbers, a few megabytes at a time."""
    with open_lines(path, source, options.encoding) as lines:
        first = 1
        while block := lines.block():
            if records := {row: line for row, line in enumerate(block.split("\n"), first) if line.strip()}:
                yield records
            first = lines.count + 1


def _parse(
    records: dict[int, str], source: str, schema: pl.Schema | None = None
) -> tuple[pl.DataFrame, pl.Schema | None]:
    """A column for each key, called ``outer.inner`` within an object; and the types with which to parse them again."""
    try:
        cells = pl.read_ndjson("\n".join(records.values()).encode(), schema=schema, infer_schema_length=None)
        types = {
            name: pl.String() if dtype != pl.Struct and _is_kept_as_text(dtype) else dtype
            for name, dtype in cells.schema.items()
        }
        return flat_frame(cells), pl.Schema(types)
    except pl.exceptions.PolarsError:
        rows = [_strict_record(line, source, row) for row, line in records.items()]
        names = dict.fromkeys(name for row in rows for name in row)
        return pl.DataFrame([_of_one_type(name, [row.get(name) for row in rows]) for name in names]), None


def _strict_record(line: str, source: str, row: int) -> dict[str, object]:
    """A line's cells without the NaN that Python writes, or the error that says what else is wrong with it."""
    try:
        record = json.loads(line, parse_constant=lambda word: None if word == "NaN" else word)
        if isinstance(record, dict):
            return flat_record(record)
    except (ValueError, RecursionError) as error:
        fault = f"is not JSON: {getattr(error, 'msg', error)}, in {quoted(line.strip())}"
    else:
        fault = "is not a JSON object"
    advice = ", with no array round them" * line.lstrip().startswith("[")
    raise InputError(f"{source}, row {row} {fault}. Each line must hold one object{advice}.")


def _of_one_type(name: str, cells: list[object]) -> pl.Series:
    types = {type(cell) if type(cell) is not int or abs(cell) < 2**63 else str for cell in cells if cell is not None}
    if types <= {int, float} or types == {bool}:
        return pl.Series(name, cells, strict=False)
    texts = [cell if cell is None or isinstance(cell, str) else json.dumps(cell, ensure_ascii=False) for cell in cells]
    return pl.Series(name, [text and text.encode(errors="replace").decode() for text in texts], pl.String)
