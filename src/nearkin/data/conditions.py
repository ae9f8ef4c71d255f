"""Evaluate ``where``: the conditions that pick rows of a table model, a case base or an index's metadata."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nearkin._arrays import BoolArray, FloatArray
from nearkin.data.reader import Reader
from nearkin.data.table import Column, Table, label_of, read_column

# Either a condition for each of some columns, or a function that tests a whole row.
Where = Mapping[Any, Any] | Callable[[dict[str, Any]], object] | None

_SPELLED_AS_NUMBERS = ("number", "time", "duration")


def matching_rows(table: Table, where: Where) -> BoolArray:
    """Mark the rows that meet ``where``.

    A condition on a column is a value, a list or set of values, a range ``(low, high)`` or a function of the cell.
    Values are read in the column's own spelling, so "$8,000" and "2024-03-31" work. A range needs numbers, dates or an
    ordered category. In any other column, a tuple is a list of values.
    """
    passes = np.ones(table.rows, bool)
    if callable(where):
        passes[:] = [bool(where(row_cells(table, row))) for row in range(table.rows)]
    elif isinstance(where, Mapping):
        for name, condition in where.items():
            passes &= _matching_cells(table[name], condition)
    elif where is not None:
        raise TypeError(f"where must be a dict of conditions or a function of a row; got {where!r}.")
    return passes


def row_cells(table: Table, row: int) -> dict[str, Any]:
    """One row's cells by name, with None for a missing one."""
    return {name: None if column.missing[row] else column.cell(row) for name, column in table.columns.items()}


def _matching_cells(column: Column, condition: Any) -> BoolArray:
    if callable(condition):
        # The function is called once for each distinct cell, and never for a missing one.
        codes, cells = column.distinct
        verdicts = [bool(condition(cell)) for cell in cells]
        # A missing cell has the code -1, which picks the False at the end.
        return np.array([*verdicts, False])[codes]
    if isinstance(condition, tuple) and _scale_of(column) is not None:
        return _in_range(column, condition)
    if isinstance(condition, set | frozenset) or np.ndim(condition) > 0:
        return _equal_to_any(column, list(condition))
    return _equal_to_any(column, [condition])


def _in_range(column: Column, ends: tuple[Any, ...]) -> BoolArray:
    complaint = f"A range for {column.name!r} is (low, high), None for an open end; got {ends!r}."
    if len(ends) != 2:
        raise ValueError(complaint)
    low = -np.inf if ends[0] is None else _position(column, ends[0])
    high = np.inf if ends[1] is None else _position(column, ends[1])
    if low is None or high is None:
        raise ValueError(complaint)
    if column.values.dtype.kind in "iu" and all(end is None or isinstance(end, numbers.Integral) for end in ends):
        # Long integers, such as times in nanoseconds, would become equal to their neighbours in float64.
        limits = np.iinfo(column.values.dtype)
        first = limits.min if ends[0] is None else int(ends[0])
        last = limits.max if ends[1] is None else int(ends[1])
        return (column.values >= first) & (column.values <= last)
    positions = _positions(column, column)
    return (low <= positions) & (positions <= high)


def _equal_to_any(column: Column, values: list[Any]) -> BoolArray:
    given = read_column(column.name, values)
    passes = column.missing & given.missing.any()
    present = [value for value, is_missing in zip(values, given.missing, strict=True) if not is_missing]
    if _scale_of(column) not in ("number", "date"):
        return passes | _has_label(column, present)
    if column.values.dtype.kind in "iu" and all(isinstance(value, numbers.Integral) for value in present):
        # Long integers, such as ids, would become equal to their neighbours in float64.
        limits = np.iinfo(column.values.dtype)
        possible = [int(value) for value in present if limits.min <= int(value) <= limits.max]
        return passes | np.isin(column.values, np.array(possible, column.values.dtype))
    positions = [_position(column, value) for value in present]
    words = [value for value, position in zip(present, positions, strict=True) if position is None]
    passes |= np.isin(_positions(column, column), [position for position in positions if position is not None])
    return passes | _has_label(column, words)


def _has_label(column: Column, values: list[Any]) -> BoolArray:
    """Compare cells as text. A value also finds the sole label that differs from it only in case or form."""
    if not values:
        return np.zeros(len(column.values), bool)
    codes, labels = column.labels()
    matched, _ = read_column(column.name, values).among(set(labels))
    wanted = set(matched.labels()[1])
    return np.array([*(label in wanted for label in labels), False])[codes]


def _scale_of(column: Column) -> str | None:
    """What orders a column's cells: "rank", "date" or "number". Plain categories and text have no order."""
    if column.order:
        return "rank"
    if column.values.dtype.kind == "M" or column.spelling.kind == "date":
        return "date"
    if column.spelling.kind in _SPELLED_AS_NUMBERS:
        return "number"
    if column.spelling.kind is None and column.values.dtype.kind in "iuf":
        return "number"
    return None


def _positions(cells: Column, column: Column) -> FloatArray:
    """Place cells on the scale of ``column``. A cell that has no place there gets NaN."""
    scale = _scale_of(column)
    if scale == "date":
        return cells.seconds(strict=False)
    if scale == "number":
        return cells.numbers(strict=False)
    ranks = {level: float(rank) for rank, level in enumerate(column.order or ())}
    codes, labels = cells.among(ranks)[0].labels()
    return np.array([*(ranks.get(label, np.nan) for label in labels), np.nan])[codes]


def _position(column: Column, value: Any) -> float | None:
    """Place one value on a column's scale.

    Returns ``None`` for a value that is no level of an ordered category, and for a word that the column holds among
    its numbers or dates, such as "rotary" in a column of cylinder counts.
    """
    scale, given = _scale_of(column), read_column(column.name, [value])
    if scale != "rank":
        kind: Any = scale
        given = Reader(like={column.name: column.spelling}).settle(given, kind)
    position = float(_positions(given, column)[0])
    if np.isnan(position):
        if scale == "rank" or label_of(value) in column.labels()[1]:
            return None
        wanted = "dates such as 2024-03-31" if scale == "date" else "numbers"
        raise ValueError(f"Column {column.name!r} holds {wanted}; got {value!r}.")
    if column.values.dtype == np.float32 and abs(position) < np.finfo(np.float32).max:
        # In a float32 column, 0.1 must equal the cell that was typed as 0.1.
        return float(np.float32(position))
    return position
