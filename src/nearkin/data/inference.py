"""Decide how each column is to be compared, and whether a target holds classes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nearkin._arrays import Data, FloatArray, IntArray
from nearkin._errors import RowError, warn_caller
from nearkin.data.reader import AmbiguousCell, Reader, infer_kind
from nearkin.data.spelling import Kind, Spelling
from nearkin.data.table import Column, Table, label_of, suggestion, to_table

# What the cells of each type of column are read as.
CELL_KINDS: dict[str, Kind] = {
    "number": "number",
    "boolean": "boolean",
    "category": "text",
    "ordered": "text",
    "date": "date",
    "text": "text",
    "vector": "vector",
    "latitude": "number",
    "longitude": "number",
}
USED_KINDS = tuple(CELL_KINDS)
SET_ASIDE_KINDS = ("id", "constant", "ignore")
MOST_NUMBERED_CLASSES = 20

_ID_WORDS = {"id", "uuid", "guid", "key", "serial", "rowid", "unnamed"}
_CODE_WORDS = {"zip", "zipcode", "postcode", "postal"}
_MEASURE_WORDS = {"x", "y", "t", "time", "year", "month", "week", "day", "hour", "minute", "second", "age", "step"}
_TEXT_WORDS = {"text", "comment", "description", "review", "message", "note", "doc", "document", "summary"}
LATITUDE_WORDS = {"lat", "latitude"}
LONGITUDE_WORDS = {"lon", "lng", "long", "longitude"}
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
# Scripts without spaces count a word per character.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{UNSPACED}]|[^\\s{UNSPACED}]+")
_FEWEST_IDS = 12
_MOSTLY = 0.9
_CELLS_TO_JUDGE = 2000


@dataclass
class ColumnTypes:
    """Each column's kind, the levels of the ordered ones, the (latitude, longitude) pairs, and notes for the user.

    ``codes`` are the categories that hold a few whole numbers and a word.
    """

    kinds: dict[str, str] = field(default_factory=dict)
    orders: dict[str, tuple[str, ...]] = field(default_factory=dict)
    places: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    spellings: dict[str, Spelling] = field(default_factory=dict)
    codes: set[str] = field(default_factory=set)


def infer_types(table: Table, overrides: Mapping[Any, Any] | None = None, id_column: str | None = None) -> ColumnTypes:
    """The kinds of a table's columns. An override is a kind, or an ordered category's levels, lowest first."""
    if overrides is not None and not isinstance(overrides, Mapping):
        raise ValueError(f"column_types must be a dict from column names to types; got {overrides!r}.")
    given = {table.find(name): kind for name, kind in (overrides or {}).items()}
    given |= {} if id_column is None else {id_column: "id"}
    types, reader, settled = ColumnTypes(), Reader(table.samples), dict(table.columns)
    for name, column in table.columns.items():
        kind = (
            _given_kind(column, given[name], types) if name in given else "constant" if _is_constant(column) else None
        )
        if kind not in SET_ASIDE_KINDS:
            column = settled[name] = _settled(column, CELL_KINDS.get(kind or ""), reader)
            kind = kind or _kind_of(column, table.named, name in reader.codes, types)
            if CELL_KINDS.get(kind) in ("number", "boolean", "date"):
                _note_strays(column, types, strict=kind == "date" and name in given)
        types.kinds[name] = kind or ""
    table, types.spellings, types.codes = Table(settled, table.rows, table.named), reader.spellings, reader.codes
    if not set(types.kinds.values()) & set(USED_KINDS):
        # With nothing else to go by, a column of distinct values must be meant as a predictor.
        for name in [name for name, kind in types.kinds.items() if kind == "id" and name not in given]:
            types.kinds[name] = "number" if types.spellings[name].kind == "number" else "category"
    _pair_places(table, given, types)
    for name in [name for name in table.columns if name not in given]:
        if types.kinds[name] == "id":
            types.notes.append(f"Column {name!r} is set aside: it looks like an id.")
        elif types.kinds[name] == "constant":
            reason = "is empty" if table[name].missing.all() else "holds a single value"
            types.notes.append(f"Column {name!r} is set aside: it {reason}.")
    return types


def holds_classes(y: Data) -> bool:
    """Whether a target holds classes: words, truth values, categoricals, or a few whole numbers that repeat."""
    if not isinstance(y, Column):
        (y, *_) = to_table(y if hasattr(y, "name") else np.asarray(y).reshape(len(y), -1)).columns.values()
    kind = y.spelling.kind or infer_kind(y).kind
    if kind != "number":
        return kind in ("text", "boolean")
    cells = y.distinct[1]
    if words := [cell.strip() for cell in cells if isinstance(cell, str)]:
        return all(map(str.isdigit, words))  # Digits that were kept as text name something, but $8,000 is an amount.
    most = min(MOST_NUMBERED_CLASSES, max(2, int((~y.missing).sum()) // 3))
    return len(cells) <= most and not any(cell % 1 for cell in cells)


def _settled(column: Column, kind: Kind | None, reader: Reader) -> Column:
    try:
        return reader.settle(column, kind)
    except AmbiguousCell as error:
        if kind is not None:
            raise
        warn_caller(f"{error} Until then, the column is read as categories.")
        return reader.settle(column, "text")


def _is_constant(column: Column) -> bool:
    return bool(column.missing.all() or (not column.missing.any() and (column.values == column.values[0]).all()))


def _given_kind(column: Column, kind: Any, types: ColumnTypes) -> str:
    if isinstance(kind, list | tuple):
        order = tuple(map(label_of, kind))
        if len(set(order)) < len(order):
            raise ValueError(f"The levels given for column {column.name!r} repeat: {list(kind)}.")
        codes, labels = column.labels()
        for code, label in enumerate(labels):
            if label not in order and column.spelling.word(label) is not None:
                row = (codes == code).argmax()
                raise RowError("", row, column.name, f" holds {label!r}, not one of {list(kind)}.")
        types.orders[column.name] = order
        return "ordered"
    kinds = USED_KINDS + SET_ASIDE_KINDS
    if kind not in kinds:
        raise ValueError(
            f"The type of column {column.name!r} must be a list of ordered levels or one of {', '.join(kinds)}; "
            f"got {kind!r}.{suggestion(str(kind), kinds)}"
        )
    if kind == "ordered":
        if column.order is None and len(column.strays(np.isnan(column.numbers(strict=False)))):
            raise ValueError(f"Give the levels of column {column.name!r} in order, such as ['low', 'mid', 'high'].")
        numbers = dict(zip(column.texts, column.spelling.numbers(column.texts).tolist(), strict=True))
        ranked = sorted((text for text in numbers if not np.isnan(numbers[text])), key=numbers.__getitem__)
        types.orders[column.name] = column.order or tuple(ranked)
    return str(kind)


def _kind_of(column: Column, named: bool, has_codes: bool, types: ColumnTypes) -> str:
    kind = column.spelling.kind
    if column.order is not None:
        types.orders[column.name] = column.order
        return "ordered"
    if column.categorical or has_codes:
        return "id" if len(column.distinct[1]) == (~column.missing).sum() >= _FEWEST_IDS else "category"
    if kind == "number":
        return _kind_of_numbers(column.name, column.numbers(strict=False), named)
    if kind != "text":
        return "number" if kind in ("time", "duration") else str(kind)
    words = Column(column.name, column.words())
    if words.missing.all():
        return "constant"
    present = np.flatnonzero(~words.missing)
    sample = words.take(present[:: max(1, len(present) // _CELLS_TO_JUDGE)])
    return _kind_of_words(words, float(np.mean([len(_WORD.findall(text)) for text in sample.texts])))


def _kind_of_numbers(name: str, values: FloatArray, named: bool) -> str:
    present = values[~np.isnan(values)]
    if not (named and len(present)) or (present != np.round(present)).any():
        return "number"
    words = name_words(name)
    is_dense = present.max() - present.min() < 2 * len(present)
    if not (is_dense or set(words) & (_ID_WORDS | _CODE_WORDS)):
        return "number"
    distinct = len(np.unique(present))
    if names_an_id(name):
        return "id" if distinct > _MOSTLY * len(present) else "category"
    if set(words) & _CODE_WORDS:
        return "category"
    # Row numbers have few gaps, even in a fold of a cross-validation.
    is_counter = is_dense and distinct == len(values) >= _FEWEST_IDS
    return "id" if is_counter and not {word.rstrip("s") for word in words} & _MEASURE_WORDS else "number"


def _kind_of_words(column: Column, words_per_cell: float) -> str:
    distinct, present = len(column.distinct[1]), int((~column.missing).sum())
    if names_an_id(column.name):
        return "id" if distinct > present / 2 else "category"
    varied = distinct > present / 2
    is_phrases = varied or distinct > 30 or (words_per_cell >= 4 and distinct >= 4) or words_per_cell >= 6
    is_named = bool({word.rstrip("s") for word in name_words(column.name)} & _TEXT_WORDS)
    if (words_per_cell >= 3 and is_phrases) or (words_per_cell >= 1.5 and (is_named or (varied and distinct >= 12))):
        return "text"
    return "id" if distinct > _MOSTLY * present and distinct >= _FEWEST_IDS else "category"


def _note_strays(column: Column, types: ColumnTypes, strict: bool) -> None:
    values = column.dates(strict=strict) if column.spelling.kind == "date" else column.numbers(strict=False)
    if len(rows := column.strays(np.isnan(values))):
        advice = " To keep such words, make the column a category."
        warn_caller(f"{stray_note(column, rows)}{advice}")
        # Notes are saved with a model and outlive its rows, so they quote no cell.
        count = f"{len(rows)} cells, from row {rows[0]} on" if len(rows) > 1 else f"row {rows[0]}"
        types.notes.append(
            f"Column {column.name!r} holds no {column.spelling.kind} in {count}, which counts as missing."
        )


def stray_note(column: Column, rows: IntArray) -> RowError:
    """Say which cells of a column of numbers or dates could not be read."""
    others, cell = f", and so do {len(rows) - 1} more" if len(rows) > 1 else "", column.cell(rows[0])
    return RowError("", rows[0], column.name, f" holds {cell!r}, not {column.expected}. It counts as missing{others}.")


def _pair_places(table: Table, given: Mapping[str, Any], types: ColumnTypes) -> None:
    """Pair the coordinates that the user declared, in order, then those whose names and ranges say so."""
    latitudes, longitudes = ([name for name in given if types.kinds[name] == kind] for kind in USED_KINDS[-2:])
    if len(latitudes) != len(longitudes):
        raise ValueError(f"Each latitude needs a longitude; got latitudes {latitudes} and longitudes {longitudes}.")
    types.places += zip(latitudes, longitudes, strict=True)

    def candidates(words: set[str], limit: float) -> dict[tuple[str, ...], str]:
        return {
            tuple(word for word in name_words(name) if word not in words): name
            for name, kind in types.kinds.items()
            if kind == "number" and name not in given and words & set(name_words(name))
            if not (np.abs(table[name].numbers(strict=False)) > limit).any()
        }

    east = candidates(LONGITUDE_WORDS, 360)
    for rest, name in candidates(LATITUDE_WORDS, 90).items():
        if rest in east:
            types.kinds[name], types.kinds[east[rest]] = "latitude", "longitude"
            types.places.append((name, east[rest]))


def name_words(name: str) -> list[str]:
    return [word.lower() for word in _NAME_WORD.findall(name)]


def names_an_id(name: str) -> bool:
    words = name_words(name)
    return bool(words) and (words[-1] in _ID_WORDS or words[0] in ("id", "unnamed"))
