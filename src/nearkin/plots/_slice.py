"""Vary one or two columns of a table, and hold the others at typical values, to see what a model predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin.base.conversion import DAY
from nearkin.data.table import Column, Table, read_column, to_table


@dataclass(frozen=True)
class Slice:
    """A table, and the columns of it that are drawn."""

    model: BaseEstimator
    table: Table
    names: list[str]

    @property
    def points(self) -> FloatArray:
        """The drawn columns, of shape (rows, columns)."""
        return np.column_stack([drawn_values(self.table[name]) for name in self.names])

    @property
    def note(self) -> str | None:
        return "Other columns at typical values" if len(self.table.columns) > len(self.names) else None

    def queries(self, points: FloatArray) -> Data:
        """Whole rows for the model, in the form that it was fitted on."""
        cells = {name: _typical(column).repeat(len(points)) for name, column in self.table.columns.items()}
        for name, values in zip(self.names, points.T, strict=True):
            if is_date(self.table[name]):
                cells[name] = np.round(values * DAY * 1e6).astype("datetime64[us]")
            else:
                cells[name] = values
        frame = pd.DataFrame(cells)
        return frame if hasattr(self.model, "feature_names_in_") else frame.to_numpy()


def slice_of(model: BaseEstimator | None, X: Data, columns: Sequence[str | int] | None, count: int) -> Slice:
    """A slice along ``count`` columns of X.

    They are the named ``columns``, or else the numeric ones that the model weighs most. If it has no weights, they are
    the first numeric ones.
    """
    if isinstance(X, list | np.ndarray) and np.ndim(X) == 1:
        X = np.asarray(X)[:, None]
    table = to_table(X)
    known = [str(name) for name in getattr(model, "feature_names_in_", [])]
    if not table.named and len(known) == len(table.columns):
        # An array takes the names of the columns that the model was fitted on.
        if columns is not None:
            columns = [known[each] if isinstance(each, int) else each for each in columns]
        table = Table(dict(zip(known, table.columns.values(), strict=True)), table.rows)
    if columns is None:
        weights = getattr(model, "attribute_weights_", {})
        numeric = [name for name, each in table.columns.items() if each.values.dtype.kind in "iufM"]
        heaviest = sorted(numeric, key=lambda name: -weights.get(name, 0))[:count]
        columns = [name for name in numeric if name in heaviest]
    if len(columns) != count or not table.rows:
        raise ValueError(
            f"This plot needs rows with {count} numeric columns; got {list(columns)} in {table.rows} rows."
        )
    return Slice(model, table, [table.find(name) for name in columns])


def target_of(y: Data, rows: int) -> Column:
    """A target under its own name, or "y"."""
    values = np.asarray(y)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"y must have shape ({rows},), a value for each row of X; got {values.shape}.")
    # A series has a name, and a frame has one column.
    name = getattr(y, "name", None) or getattr(y, "columns", ["y"])[0]
    return read_column(str(name), values.ravel())


def drawn_values(column: Column) -> FloatArray:
    """A column as the numbers on an axis. Dates are days since 1970, as matplotlib counts them."""
    return column.seconds() / DAY if is_date(column) else column.numbers()


def is_date(column: Column) -> bool:
    return column.values.dtype.kind == "M"


def _typical(column: Column) -> AnyArray:
    """The median, or the commonest label, as an array of one cell."""
    present = column.take(~column.missing)
    if not len(present.values):
        return column.values[:1]
    if present.values.dtype.kind in "iufM":
        return np.sort(present.values)[[len(present.values) // 2]]
    codes, _ = present.distinct
    return present.values[codes == np.bincount(codes).argmax()][:1]
