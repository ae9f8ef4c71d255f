"""Read the formats that name and type their own columns: Parquet, JSON Lines and ARFF."""

import contextlib
import datetime
import io
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from nearkin._errors import InputError, quoted
from nearkin.data.dates import known_zone, strptime
from nearkin.data.spelling import Spelling
from nearkin.data.table import Source
from nearkin.io.delimited import text_blocks
from nearkin.io.options import BATCH_CELLS, ReadOptions, check_width

_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
_MOST_DECIMAL_DIGITS = 38

# Python writes NaN, Infinity and integers of any length into JSON, and polars refuses them. The first alternative
# matches whole strings, so that nothing inside one is taken for these.
_BEYOND_JSON = re.compile(r'"(?:[^"\\]|\\.)*+"|(?P<nan>NaN)|(?P<text>-?Infinity|(?<![\d.])-?\d{38,}+(?![.eE]))')

# In ARFF, commas and spaces both separate values, and a comment runs to the end of its line.
_ARFF_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|%.*|[{}]|[^\s,{}%][^\s,{}]*""")
_ARFF_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_ARFF_NUMBERS = ("numeric", "real", "integer")
# ARFF declares the format of a date in the letters of Java's SimpleDateFormat.
_JAVA_FIELDS = {"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m", "dd": "%d", "d": "%d"}
_JAVA_FIELDS |= {"HH": "%H", "H": "%H", "hh": "%I", "h": "%I", "mm": "%M", "ss": "%S", "SSS": "%f", "a": "%p"}
_JAVA_FIELDS |= {"EEEE": "%A", "EEE": "%a", "Z": "%z", "XXX": "%z"}


def holds_objects(dtype: pl.DataType) -> bool:
    """Tell whether a type is one that no model compares: bytes, records, or lists of anything but numbers."""
    is_vector = isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric()
    return dtype in (pl.Binary, pl.Object) or (dtype.is_nested() and not is_vector)


def as_text(column: pl.Series) -> pl.Series:
    """Return cells as a CSV file would hold them: whole numbers bare, bytes in hexadecimal, and lists as JSON."""
    if column.dtype.is_nested():
        rows = column.to_list()
        texts = [
            None if cell is None else json.dumps(cell, ensure_ascii=False, default=_json_fallback) for cell in rows
        ]
        return pl.Series(column.name, texts, dtype=pl.String)
    cells = column.alias("")  # Polars would take a name such as ^a$ for a pattern.
    if cells.dtype == pl.Binary:
        cells = cells.bin.encode("hex")
    elif cells.dtype == pl.Duration:
        cells = cells.dt.to_string()
    elif cells.dtype.is_float():
        cells = cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return cells.cast(pl.String).alias(column.name)


def _json_fallback(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


def flat_frame(cells: pl.DataFrame) -> pl.DataFrame:
    """Give each field of a column of records a column of its own, called ``outer.inner``."""

    def leaves(column: pl.Series) -> Iterator[pl.Series]:
        if column.dtype != pl.Struct:
            yield column
            return
        for inner in column.struct.unnest():
            yield from leaves(inner.alias(f"{column.name}.{inner.name}"))

    if pl.Struct not in cells.dtypes:
        return cells
    columns = [leaf for column in cells for leaf in leaves(column)]
    for name, count in Counter(column.name for column in columns).items():
        if count > 1:
            raise InputError(f"{name!r} names both a column and a field within another. Rename one of them.")
    return pl.DataFrame(columns)


def count_parquet_cells(path: Path) -> int:
    """Return the size that a Parquet file declares, or 0 if it is unreadable."""
    try:
        scan = _scan(path)
        return int(scan.select(pl.len()).collect().item()) * len(scan.collect_schema())
    except _POLARS_ERRORS:
        return 0


def read_parquet(path: Path, file: str, options: ReadOptions) -> Iterator[Source]:
    try:
        scan = _scan(path)
        schema = scan.collect_schema()
        check_width(file, len(schema))
        declared = _saved_index(path)
        for name, dtype in schema.items():
            if isinstance(dtype, pl.Decimal) and (dtype.precision or 0) > _MOST_DECIMAL_DIGITS:
                fault = f"has decimals of over {_MOST_DECIMAL_DIGITS} digits. Save them as text."
                raise InputError(f"{file}, column {name!r} {fault}")
            if zone := getattr(dtype, "time_zone", None):
                declared[name] = Spelling("date", zone=known_zone(zone))
        batches = scan.collect_batches(chunk_size=max(1, BATCH_CELLS // max(1, len(schema))))
        row = 1
        # The empty batch gives the columns of a file without rows.
        for batch in itertools.chain([pl.DataFrame(schema=schema)], batches):
            cells = pl.DataFrame([_computable(column) for column in batch])
            numbers = np.arange(row, row + cells.height)
            yield Source(file, cells, numbers, titles=cells.columns, declared=declared, is_typed=True)
            row += cells.height
    except _POLARS_ERRORS as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{file} is damaged, or is not a Parquet file: {reason}.") from None


def _scan(path: Path) -> pl.LazyFrame:
    # Otherwise polars panics at a zone that is an offset, such as +05:30, which Parquet allows.
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")
    return pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)


def _saved_index(path: Path) -> dict[str, Spelling]:
    """Pandas names the column that holds a frame's index in the file's metadata."""
    with path.open("rb") as stream:
        metadata = pl.read_parquet_metadata(stream).get("pandas", "{}")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        (name,) = json.loads(metadata)["index_columns"]
        return {name: Spelling(is_index=True)}
    return {}


def _computable(column: pl.Series) -> pl.Series:
    """Return a Parquet column in a type that polars can compute with and write."""
    dtype = column.dtype
    if isinstance(dtype, pl.BaseExtension):
        column = column.ext.storage()
        if dtype.ext_name() == "pandas.period":
            step = json.loads(dtype.ext_metadata() or "")["freq"]
            starts = pd.PeriodIndex.from_ordinals(column.fill_null(pd.NaT.value).to_numpy(), freq=step).start_time
            return pl.Series(column.name, starts.to_numpy().astype("datetime64[us]"))
    is_offset = (getattr(dtype, "time_zone", None) or "").startswith(("+", "-"))
    return column.dt.convert_time_zone("UTC") if is_offset else column


def read_json_lines(path: Path, file: str, options: ReadOptions) -> Iterator[Source]:
    """Read the file twice, since a key or a fraction may first appear in the last line and all batches must agree."""
    types: dict[str, set[pl.DataType]] = {}
    schemas = []
    for lines in _numbered_lines(path, file, options):
        cells = _parse_json(lines, file)
        schemas.append(cells.schema)
        for name, dtype in flat_frame(cells).schema.items():
            types.setdefault(name, set())
            if dtype != pl.Null:
                types[name].add(dtype)
        check_width(file, len(types))
    if not types:
        raise InputError(f"{file} is empty.")
    # An object that is null throughout a batch shows up as an empty column beside its own fields, and is dropped.
    objects = {name.rpartition(".")[0] for name in types}
    common = {name: _common_type(found) for name, found in types.items() if found or name not in objects}
    declared = {name: Spelling(decimal=".") for name in common if pl.Float64() in types[name]}
    for lines, schema in zip(_numbered_lines(path, file, options), schemas, strict=False):
        cells = flat_frame(_parse_json(lines, file, schema))
        absent = pl.repeat(None, len(lines), eager=True)
        columns = {name: cells.get_column(name, default=absent) for name in common}
        typed = {
            name: as_text(each) if common[name] == pl.String else each.cast(common[name])
            for name, each in columns.items()
        }
        numbers = np.fromiter(lines, np.int64)
        yield Source(file, pl.DataFrame(typed), numbers, titles=list(common), declared=declared, is_typed=True)


def _numbered_lines(path: Path, file: str, options: ReadOptions) -> Iterator[dict[int, str]]:
    """Yield the lines that are not empty, by their numbers, a few megabytes at a time."""
    first = 1
    for block in text_blocks(path, file, options):
        lines = io.StringIO(block, newline=None).readlines()
        if filled := {row: line for row, line in enumerate(lines, first) if not line.isspace()}:
            yield filled
        first += len(lines)


def _parse_json(lines: dict[int, str], file: str, schema: pl.Schema | None = None) -> pl.DataFrame:
    """Parse a batch with the given types, or with those that it shows. Mixed types and objects in lists stay text."""
    text = "".join(lines.values())
    with contextlib.suppress(pl.exceptions.PolarsError):
        cells = pl.read_ndjson(text.encode(), schema=schema, infer_schema_length=None)
        if not any(_is_kept_as_text(dtype) and dtype != pl.Struct for dtype in cells.dtypes):
            return cells
    data = _BEYOND_JSON.sub(_as_strict_json, text).encode()
    try:
        if schema is None:
            inferred = pl.scan_ndjson(data, infer_schema_length=None).collect_schema()
            schema = pl.Schema({name: _readable_type(data, name, dtype) for name, dtype in inferred.items()})
        return pl.read_ndjson(data, schema=schema)
    except pl.exceptions.PolarsError as error:
        raise _json_fault(lines, file, error) from None


def _as_strict_json(found: re.Match[str]) -> str:
    if found["nan"]:
        return "null"
    return f'"{found[0]}"' if found["text"] else found[0]


def _readable_type(data: bytes, name: str, dtype: pl.DataType) -> pl.DataType:
    """Polars infers a number for a key that holds both numbers and truth values, and then cannot read it."""
    if dtype == pl.Struct or not _is_kept_as_text(dtype):
        with contextlib.suppress(pl.exceptions.PolarsError):
            pl.read_ndjson(data, schema={name: dtype})
            return dtype
    return pl.String()


def _json_fault(lines: dict[int, str], file: str, cause: Exception) -> InputError:
    """Polars does not say which line is at fault, so Python's parser is asked."""
    for row, line in lines.items():
        try:
            fault = "" if isinstance(json.loads(line), dict) else "is not a JSON object"
        except (ValueError, RecursionError) as error:
            fault = f"is not JSON: {getattr(error, 'msg', error)}, in {quoted(line.strip())}"
        if fault:
            advice = ", with no array round them" if line.lstrip().startswith("[") else ""
            return InputError(f"{file}, row {row} {fault}. Each line must hold one object{advice}.")
    return InputError(f"{file}, from row {min(lines)} on, cannot be read as JSON Lines: {quoted(cause)}.")


def _common_type(types: set[pl.DataType]) -> pl.DataType:
    """Return the type that holds a key's values in all batches. Any mixture but that of numbers is text."""
    for whole, real in ((pl.Int64(), pl.Float64()), (pl.List(pl.Int64), pl.List(pl.Float64))):
        if types == {whole, real}:
            return real
    dtype = next(iter(types), pl.Null())
    return pl.String() if len(types) > 1 or _is_kept_as_text(dtype) else dtype


def _is_kept_as_text(dtype: pl.DataType) -> bool:
    return dtype == pl.Int128 or holds_objects(dtype)


def read_arff(path: Path, file: str, options: ReadOptions) -> Iterator[Source]:
    """Read the format of Weka and OpenML. Nominal attributes are categories, even the classes {0,1}."""
    lines = itertools.chain.from_iterable(each.items() for each in _numbered_lines(path, file, options))
    rows = ((row, tokens) for row, line in lines if (tokens := _arff_tokens(line)))
    attributes = _arff_attributes(rows, file)
    # The kind of a nominal attribute is the brace that opens its list of levels.
    kinds = {name: words[0].lower() for name, words in attributes.items()}
    types = {name: pl.Categorical if kind == "{" else pl.String for name, kind in kinds.items()}
    declared = {name: Spelling("date" if kind == "date" else "text") for name, kind in kinds.items()}
    declared |= {name: Spelling("number", ".") for name, kind in kinds.items() if kind in _ARFF_NUMBERS}
    formats = {name: words[1] for name, words in attributes.items() if kinds[name] == "date" and words[1:]}
    # A sparse row leaves out its zeros, which for a nominal attribute stand for the first level.
    zeros: list[str | None] = ["0" if kind in _ARFF_NUMBERS else None for kind in kinds.values()]
    for position, words in enumerate(attributes.values()):
        if words[0] == "{" and words[1:]:
            zeros[position] = _arff_value(words[1])
    while True:
        batch = dict(itertools.islice(rows, max(1, BATCH_CELLS // len(attributes))))
        values = [_arff_cells(tokens, zeros, f"{file}, row {row}") for row, tokens in batch.items()]
        cells = pl.DataFrame(values, schema=types, orient="row")
        for name, pattern in formats.items():
            dates = _arff_dates(cells[name], _arff_value(pattern) or "", list(batch), file)
            cells.replace_column(cells.get_column_index(name), dates)
        yield Source(file, cells, np.fromiter(batch, np.int64), titles=cells.columns, declared=declared, is_typed=True)
        if not batch:
            return


def _arff_attributes(rows: Iterator[tuple[int, list[str]]], file: str) -> dict[str, list[str]]:
    """Read the declarations down to @data. Return the words of each attribute's type, or its levels in braces."""
    attributes: dict[str, list[str]] = {}
    for row, (keyword, *words) in rows:
        keyword = keyword.lower()
        if keyword == "@data":
            break
        if keyword == "@attribute" and len(words) > 1 and words[1].lower() in ("{", "string", "date", *_ARFF_NUMBERS):
            name = _arff_value(words[0]) or "?"
            if name in attributes:
                raise InputError(f"{file}, row {row}: two attributes are named {quoted(name)}.")
            attributes[name] = words[1:]
        elif keyword != "@relation":
            raise InputError(f"{file}, row {row} is neither @data nor a numeric, nominal, string or date @attribute.")
    if not attributes:
        raise InputError(f"{file} declares no @attribute.")
    check_width(file, len(attributes))
    return attributes


def _arff_tokens(line: str) -> list[str]:
    tokens = _ARFF_TOKEN.findall(line)
    return tokens[:-1] if tokens and tokens[-1].startswith("%") else tokens


def _arff_value(token: str) -> str | None:
    if len(token) > 1 and token[0] == token[-1] and token[0] in "'\"":
        return re.sub(r"\\(.)", lambda found: _ARFF_ESCAPES.get(found[1], found[1]), token[1:-1])
    return None if token == "?" else token


def _arff_cells(tokens: list[str], zeros: list[str | None], place: str) -> list[str | None]:
    """Read a dense row, or a sparse one such as ``{0 1.5, 3 yes}``. A weight would follow the row, as in ``{2}``."""
    if len(tokens) > 3 and tokens[-3] == "{":
        raise InputError(f"{place} ends in a weight, which cannot be read. Make the weights an attribute.")
    if tokens[0] != "{":
        if len(tokens) != len(zeros):
            raise InputError(f"{place} has {len(tokens)} values for {len(zeros)} attributes. Quote those with spaces.")
        return list(map(_arff_value, tokens))
    cells, positions, values = zeros.copy(), tokens[1:-1:2], tokens[2:-1:2]
    are_positions = all(position.isdecimal() and int(position) < len(cells) for position in positions)
    if tokens[-1] != "}" or len(positions) != len(values) or not are_positions:
        raise InputError(f"{place} is not a sparse row of positions from 0 to {len(cells) - 1}, each with a value.")
    for position, token in zip(positions, values, strict=True):
        cells[int(position)] = _arff_value(token)
    return cells


def _arff_dates(texts: pl.Series, pattern: str, rows: list[int], file: str) -> pl.Series:
    """Read dates in their declared format."""
    # A run of one letter is a field, and text in single quotes stands for itself.
    form = re.sub(r"'([^']*)'|([A-Za-z])\2*", lambda found: found[1] or _JAVA_FIELDS.get(found[0], "?"), pattern)
    moments: list[datetime.datetime | None] = []
    for row, text in zip(rows, texts, strict=True):
        moments.append(None if text is None else strptime(text, form))
        if text is not None and moments[-1] is None:
            fault = f"{quoted(text)} cannot be read in the declared format {pattern!r}"
            raise InputError(f"{file}, row {row}, column {texts.name!r}: {fault}.")
    return pl.Series(texts.name, moments, pl.Datetime("us", "UTC" if "%z" in form else None))
