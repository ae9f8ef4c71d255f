"""Columns whose cells are vectors, as pandas, polars and Arrow hold embeddings."""

import sys
from typing import TYPE_CHECKING

import narwhals as nw
import numpy as np

from nearkin._arrays import AnyArray, Data
from nearkin._errors import RowError

if TYPE_CHECKING:
    import polars as pl


def with_lists_spread(X: Data) -> Data:
    """A list column, or a table that has one, as an array with a column per element. Anything else stays as it is."""
    if isinstance(X, np.ndarray):
        return _stacked(X, None) if X.ndim == 1 and _holds_vectors(X) else X
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(X, arrow.Array):
        X = arrow.chunked_array([X])
    table = nw.from_native(X, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(table, nw.Series):
        return _spread(table, None) if _is_list(table) else X
    if not isinstance(table, nw.DataFrame):
        return X
    maybe = [name for name, dtype in table.schema.items() if dtype in (nw.List, nw.Array, nw.Object, nw.Unknown)]
    if not (lists := {name for name in maybe if _is_list(table.get_column(name))}):
        return X
    parts = []
    for column in table.iter_columns():
        if not (column.name in lists or column.dtype.is_numeric() or column.dtype == nw.Boolean):
            raise ValueError(f"Column {column.name!r} holds neither vectors nor numbers. Select the columns that do.")
        parts.append(_spread(column, str(column.name)) if column.name in lists else column.to_numpy()[:, None])
    return parts[0] if len(parts) == 1 else np.hstack(parts)


def _is_list(column: nw.Series) -> bool:
    if column.dtype in (nw.List, nw.Array):
        return True
    return column.dtype in (nw.Object, nw.Unknown) and _holds_vectors(column.to_numpy())


def _holds_vectors(cells: AnyArray) -> bool:
    return cells.dtype == object and any(isinstance(cell, list | tuple | np.ndarray) for cell in cells[:100])


def _spread(column: nw.Series, name: str | None) -> AnyArray:
    if column.dtype not in (nw.List, nw.Array):
        return _stacked(column.to_numpy(), name)
    import polars as pl

    return vectors_of(column.to_native() if column.implementation.is_polars() else pl.Series(column.to_arrow()), name)


def vectors_of(column: "pl.Series", name: str | None) -> AnyArray:
    """A polars column of lists or arrays. A missing element becomes NaN."""
    import polars as pl

    lists = column.arr if column.dtype == pl.Array else column.list
    inner = column.dtype.inner  # type: ignore[attr-defined]
    if not (inner.is_numeric() or inner == pl.Boolean):
        raise ValueError(f"{'X' if name is None else f'Column {name!r}'} holds lists of {inner}, not of numbers.")
    width = _common_length(lists.len().fill_null(0).to_numpy(), name)
    values = lists.explode()
    is_plain = not inner.is_decimal() and (inner.is_float() or not values.null_count())
    return (values if is_plain else values.cast(pl.Float64)).to_numpy().reshape(len(column), width)


def _stacked(cells: AnyArray, name: str | None) -> AnyArray:
    _common_length(np.array([len(cell) if isinstance(cell, list | tuple | np.ndarray) else 0 for cell in cells]), name)
    return np.array(cells.tolist())


def _common_length(lengths: AnyArray, name: str | None) -> int:
    if not lengths.all():
        raise RowError("There is no vector at ", int(lengths.argmin()), name, ".")
    width = int(np.bincount(lengths, minlength=1).argmax())
    if (differs := lengths != width).any():
        row = int(differs.argmax())
        raise RowError("The vector at ", row, name, f" has {lengths[row]} values, but others have {width}.")
    return width
