"""The table of cells that `NearestNeighbors` keeps beside its vectors, so that ``where`` can pick rows by them.

The cells are columns of the store, and so follow their rows through every change.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, Data, IntArray, State
from nearkin.data.conditions import Where, matching_rows
from nearkin.data.reader import Reader, infer_kind
from nearkin.data.spelling import Spelling
from nearkin.data.table import EXACT_INTEGERS, Column, Table, find_column, to_table
from nearkin.store.snapshot import Store

_PREFIX = "metadata:"


@dataclass(frozen=True)
class Metadata:
    """The columns as ``fit`` saw them. Each has its type, its order and its spelling, but no cells."""

    columns: dict[str, Column]
    named: bool

    @classmethod
    def of(cls, metadata: Data) -> tuple[Self, dict[str, AnyArray]]:
        """Read the table that ``fit`` was given. Returns its description, and its columns for the store."""
        table = to_table(metadata)
        if not table.columns:
            raise ValueError("metadata has no columns.")
        columns = {name: _typed(column) for name, column in table.columns.items()}
        blank = {name: replace(column, values=column.values[:0].copy()) for name, column in columns.items()}
        return cls(blank, table.named), {_PREFIX + name: column.values.copy() for name, column in columns.items()}

    def later_columns(self, metadata: Data, store: Store, old_rows: IntArray) -> dict[str, AnyArray]:
        """Make the store's columns for more rows, each of which replaces ``old_rows[row]`` unless that is -1.

        Where a column is not given, a replaced row keeps its cell and a new row has a missing one.
        """
        given = {} if metadata is None else to_table(metadata).columns
        for name in given:
            find_column(name, self.columns, self.named)
        columns = {}
        for name, fitted in self.columns.items():
            if name in given:
                cells = _as_fitted_type(given[name], fitted)
            else:
                cells = _with_missing(store.take(_PREFIX + name, np.maximum(old_rows, 0)), old_rows < 0)
            _check_integers_survive(name, [*(each.columns[_PREFIX + name] for each in store.segments), cells])
            columns[_PREFIX + name] = cells
        return columns

    def matching(self, store: Store, where: Where) -> BoolArray:
        """Mark the stored rows that meet ``where``."""
        names = list(self.columns)
        if isinstance(where, Mapping):
            names = [find_column(name, self.columns, self.named) for name in where]
        return matching_rows(Table({name: self._column(store, name) for name in names}, len(store), self.named), where)

    def export(self, store: Store) -> dict[str, Any]:
        columns = {
            name: {"cells": store.column(_PREFIX + name), "order": column.order, "spelling": column.spelling.export()}
            for name, column in self.columns.items()
        }
        return {"columns": columns, "named": self.named}

    @classmethod
    def restore(cls, state: State, rows: int) -> tuple[Self, dict[str, AnyArray]]:
        blank, columns = {}, {}
        for name, saved in state["columns"].items():
            cells = np.array(saved["cells"])
            if cells.shape != (rows,):
                raise ValueError(f"The metadata's column {name!r} must have a cell for each row.")
            order = None if saved["order"] is None else tuple(map(str, saved["order"]))
            blank[name] = Column(name, cells[:0].copy(), order=order, spelling=Spelling.restore(saved["spelling"]))
            columns[_PREFIX + name] = cells
        return cls(blank, bool(state["named"])), columns

    def _column(self, store: Store, name: str) -> Column:
        """A column remembers its distinct cells, so keeping it with the snapshot makes later conditions quick."""
        return store.cached((_PREFIX, name), lambda: replace(self.columns[name], values=store.column(_PREFIX + name)))


def _checked(column: Column) -> Column:
    """Refuse cells that are lists. Long integers arrive as Python objects, and become int64 so that ranges work."""
    if column.values.ndim != 1:
        raise ValueError(f"The metadata's column {column.name!r} holds lists. Each cell must be a single value.")
    if column.is_text and all(type(cell) is int and abs(cell) < 2**63 for cell in column.values):
        return replace(column, values=column.values.astype(np.int64))
    return column


def _typed(column: Column) -> Column:
    """Read dates that are written as text. Other text stays text, since the tenants "7" and "007" are not the same."""
    column = _checked(column)
    if not column.is_text or column.order:
        return column
    kind = column.spelling.kind or ("date" if infer_kind(column).kind == "date" else None)
    if kind not in ("date", "number"):
        return column
    column = Reader().settle(column, kind)
    return replace(column, values=column.dates() if kind == "date" else column.numbers())


def _as_fitted_type(column: Column, fitted: Column) -> AnyArray:
    """Convert later cells to the type that their column had at ``fit``."""
    column = _checked(column)
    kind, reader = fitted.values.dtype.kind, Reader(like={fitted.name: fitted.spelling})
    if kind == "M":
        return reader.settle(column, "date").dates().copy()
    if kind in "iuf":
        return column.values.copy() if column.values.dtype.kind in "iuf" else reader.settle(column, "number").numbers()
    if kind == "b" and column.values.dtype.kind == "b":
        return column.values.copy()
    return np.where(column.missing, np.array(None), column.values.astype(object))


def _with_missing(cells: AnyArray, is_missing: BoolArray) -> AnyArray:
    """Put the missing value that suits the dtype (NaT, NaN or None) in the marked cells."""
    if not is_missing.any():
        return cells
    by_kind: dict[str, Any] = {"M": np.datetime64("NaT", "us"), "i": np.nan, "u": np.nan, "f": np.nan}
    return np.where(is_missing, by_kind.get(cells.dtype.kind, np.array(None)), cells)


def _check_integers_survive(name: str, parts: list[AnyArray]) -> None:
    """Refuse to join long integers with floats, in which two different keys could become equal."""
    integers = [part for part in parts if part.dtype.kind in "iu"]
    if not integers or np.result_type(*parts).kind != "f":
        return
    if max(max(int(part.max()), -int(part.min())) for part in integers) > EXACT_INTEGERS:
        raise ValueError(
            f"The metadata's column {name!r} holds integers beyond 2**53, so every row needs an integer there. "
            "To allow missing cells, give the column as text."
        )
