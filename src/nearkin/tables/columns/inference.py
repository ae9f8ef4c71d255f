"""Decide what kind of thing each column holds."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nearkin._errors import RowError
from nearkin.tables.columns.table import Column, Table, label_of, number_of, suggestion

USED_KINDS = ("number", "boolean", "category", "ordered", "date", "text", "latitude", "longitude")
SET_ASIDE_KINDS = ("id", "constant", "ignore")

_ID_WORDS = {"id", "uuid", "guid", "key", "serial", "rowid", "unnamed"}
_CODE_WORDS = {"zip", "zipcode", "postcode", "postal"}
_MEASURE_WORDS = {"x", "y", "t", "time", "year", "month", "week", "day", "hour", "minute", "second", "age", "step"}
_TEXT_WORDS = {"text", "comment", "description", "review", "message", "note", "doc", "document", "summary"}
_LATITUDE_WORDS = {"lat", "latitude"}
_LONGITUDE_WORDS = {"lon", "lng", "long", "longitude"}
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_LEADING_ZERO = re.compile(r"0\d+$")
# Scripts without spaces count a word per character.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{UNSPACED}]|[^\\s{UNSPACED}]+")
_FEWEST_IDS = 12
_MOSTLY = 0.9
_CELLS_TO_JUDGE = 2000


@dataclass
class ColumnTypes:
    """Each column's kind, the levels of the ordered ones, the (latitude, longitude) pairs, and notes for the user."""

    kinds: dict[str, str] = field(default_factory=dict)
    orders: dict[str, tuple[str, ...]] = field(default_factory=dict)
    places: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def infer_types(table: Table, overrides: Mapping[Any, Any] | None = None, id_column: str | None = None) -> ColumnTypes:
    """The kinds of a table's columns. An override is a kind, or an ordered category's levels, lowest first."""
    if overrides is not None and not isinstance(overrides, Mapping):
        raise ValueError(f"column_types must be a dict from column names to types; got {overrides!r}.")
    given = {table.find(name): kind for name, kind in (overrides or {}).items()}
    given |= {} if id_column is None else {id_column: "id"}
    types = ColumnTypes()
    for name, column in table.columns.items():
        kind = _given_kind(column, given[name], types) if name in given else _kind_of(column, table.named, types)
        types.kinds[name] = kind
    if not set(types.kinds.values()) & set(USED_KINDS):
        # With nothing else to go by, a column of distinct values must be meant as a predictor.
        for name in [name for name, kind in types.kinds.items() if kind == "id" and name not in given]:
            types.kinds[name] = "category" if np.isnan(table[name].numbers(strict=False)).any() else "number"
    _pair_places(table, given, types)
    for name in [name for name in table.columns if name not in given]:
        if types.kinds[name] == "id":
            types.notes.append(f"Column {name!r} is set aside: it looks like an id.")
        elif types.kinds[name] == "constant":
            reason = "is empty" if table[name].missing.all() else "holds a single value"
            types.notes.append(f"Column {name!r} is set aside: it {reason}.")
    return types


def _given_kind(column: Column, kind: Any, types: ColumnTypes) -> str:
    if isinstance(kind, list | tuple):
        order = tuple(map(label_of, kind))
        if len(set(order)) < len(order):
            raise ValueError(f"The levels given for column {column.name!r} repeat: {list(kind)}.")
        codes, labels = column.labels()
        for code, label in enumerate(labels):
            if label not in order:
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
        types.orders[column.name] = column.order or tuple(sorted(column.labels()[1], key=float))
    elif kind in ("number", "boolean", "latitude", "longitude"):
        _note_strays(column, column.numbers(strict=False), "number", types)
    elif kind == "date":
        column.dates()
    return str(kind)


def _kind_of(column: Column, named: bool, types: ColumnTypes) -> str:
    present = column.values[~column.missing]
    if not len(present) or (len(present) == len(column.values) and (present == present[0]).all()):
        return "constant"
    if column.order is not None:
        types.orders[column.name] = column.order
        return "ordered"
    if present.dtype.kind == "M":
        return "date"
    if column.categorical:
        return "id" if len(column.distinct[1]) == len(present) >= _FEWEST_IDS else "category"
    sample = column.take(np.flatnonzero(~column.missing)[:: max(1, len(present) // _CELLS_TO_JUDGE)])
    cells = sample.distinct[1]
    if all(str(cell).strip().lower() in ("true", "false") for cell in cells):
        _note_strays(column, column.numbers(strict=False), "boolean", types)
        return "boolean"
    if present.dtype.kind != "O":
        return _kind_of_numbers(column.name, column.numbers(), named)
    is_code = any(isinstance(cell, str) and _LEADING_ZERO.match(cell) for cell in cells)
    if not is_code and _mostly_read(sample, np.array([number_of(cell) for cell in cells])[sample.distinct[0]]):
        values = column.numbers(strict=False)
        kind = _kind_of_numbers(column.name, values, named)
        if kind == "number":
            _note_strays(column, values, "number", types)
        return kind
    if _mostly_read(sample, sample.seconds(strict=False)):
        _note_strays(column, column.seconds(strict=False), "date", types)
        return "date"
    return _kind_of_words(column, float(np.mean([len(_WORD.findall(str(cell))) for cell in cells])))


def _kind_of_numbers(name: str, values: Any, named: bool) -> str:
    present = values[~np.isnan(values)]
    if not named or (present != np.round(present)).any():
        return "number"
    words = _name_words(name)
    is_dense = present.max() - present.min() < 2 * len(present)
    if not (is_dense or set(words) & (_ID_WORDS | _CODE_WORDS)):
        return "number"
    distinct = len(np.unique(present))
    if _names_an_id(name):
        return "id" if distinct > _MOSTLY * len(present) else "category"
    if set(words) & _CODE_WORDS:
        return "category"
    # Row numbers have few gaps, even in a fold of a cross-validation.
    is_counter = is_dense and distinct == len(values) >= _FEWEST_IDS
    return "id" if is_counter and not {word.rstrip("s") for word in words} & _MEASURE_WORDS else "number"


def _kind_of_words(column: Column, words_per_cell: float) -> str:
    distinct, present = len(column.distinct[1]), int((~column.missing).sum())
    if _names_an_id(column.name):
        return "id" if distinct > present / 2 else "category"
    varied = distinct > present / 2
    is_phrases = varied or distinct > 30 or (words_per_cell >= 4 and distinct >= 4) or words_per_cell >= 6
    is_named = bool({word.rstrip("s") for word in _name_words(column.name)} & _TEXT_WORDS)
    if (words_per_cell >= 3 and is_phrases) or (words_per_cell >= 1.5 and (is_named or (varied and distinct >= 12))):
        return "text"
    return "id" if distinct > _MOSTLY * present and distinct >= _FEWEST_IDS else "category"


def _mostly_read(column: Column, values: Any) -> bool:
    """Whether the cells that could not be read are few enough to be slips."""
    read, strays = int((~np.isnan(values)).sum()), len(column.strays(np.isnan(values)))
    return read > 0 and (read >= _MOSTLY * (read + strays) or (strays == 1 and read >= 4))


def _note_strays(column: Column, values: Any, kind: str, types: ColumnTypes) -> None:
    if len(rows := column.strays(np.isnan(values))):
        warnings.warn(stray_note(column, rows, kind) + " To keep such words, make the column a category.", stacklevel=2)
        # Notes are saved with a model and outlive its rows, so they quote no cell.
        count = f"{len(rows)} cells, from row {rows[0]} on" if len(rows) > 1 else f"row {rows[0]}"
        types.notes.append(f"Column {column.name!r} holds no {kind} in {count}, which counts as missing.")


def stray_note(column: Column, rows: Any, kind: str) -> str:
    """Say which cells of a column of numbers or dates could not be read."""
    others = f", and so do {len(rows) - 1} more" if len(rows) > 1 else ""
    cell = column.cell(rows[0])
    return f"Row {rows[0]}, column {column.name!r} holds {cell!r}, not a {kind}. It counts as missing{others}."


def _pair_places(table: Table, given: Mapping[str, Any], types: ColumnTypes) -> None:
    """Pair the coordinates that the user declared, in order, then those whose names and ranges say so."""
    latitudes, longitudes = ([name for name in given if types.kinds[name] == kind] for kind in USED_KINDS[-2:])
    if len(latitudes) != len(longitudes):
        raise ValueError(f"Each latitude needs a longitude; got latitudes {latitudes} and longitudes {longitudes}.")
    types.places += zip(latitudes, longitudes, strict=True)

    def candidates(words: set[str], limit: float) -> dict[tuple[str, ...], str]:
        return {
            tuple(word for word in _name_words(name) if word not in words): name
            for name, kind in types.kinds.items()
            if kind == "number" and name not in given and words & set(_name_words(name))
            if not (np.abs(table[name].numbers(strict=False)) > limit).any()
        }

    east = candidates(_LONGITUDE_WORDS, 360)
    for rest, name in candidates(_LATITUDE_WORDS, 90).items():
        if rest in east:
            types.kinds[name], types.kinds[east[rest]] = "latitude", "longitude"
            types.places.append((name, east[rest]))


def _name_words(name: str) -> list[str]:
    return [word.lower() for word in _NAME_WORD.findall(name)]


def _names_an_id(name: str) -> bool:
    words = _name_words(name)
    return bool(words) and (words[-1] in _ID_WORDS or words[0] in ("id", "unnamed"))
