"""What a plain conversion to floats would get wrong: masks, times, large integers and order."""

import re
import sys
import warnings
from typing import TYPE_CHECKING

import narwhals as nw
import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, Data, Points
from nearkin._errors import RowError
from nearkin.base.times import PRECISION_ADVICE, holds_times, in_seconds, is_time, read_times

_EXACT_INTEGERS = 2**53


def unmasked(values: Data) -> Data:
    """Converting a masked array would pass off whatever lies under its mask as data."""
    if not (isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)):
        return values
    return np.where(values.mask, np.nan, values.data.astype(np.float64 if values.dtype.kind in "biuf" else object))


def as_row(estimator: object, X: Data) -> Data:
    """One record as a table, if it has a value for each of the estimator's columns: a dict, or a frame's row."""
    names = getattr(estimator, "feature_names_in_", None)
    if names is None or not hasattr(X, "keys") or getattr(X, "ndim", 1) != 1:
        return X
    import pandas as pd

    is_record = all(name in X and np.ndim(X[name]) == 0 for name in names)
    return pd.DataFrame([{name: X[name] for name in names}]) if is_record else X


def with_times_in_seconds(estimator: object, X: Data, reset: bool) -> Data:
    """Dates and durations as seconds, whatever their unit. The estimator remembers their time zones."""
    table = nw.from_native(X, eager_only=True, pass_through=True)
    columns: dict[int, Data] = {}
    if isinstance(table, nw.DataFrame):
        suspects = (at for at, dtype in enumerate(table.schema.values()) if not dtype.is_numeric())
        columns = {at: cells for at in suspects if holds_times(cells := table[:, at].to_native())}
    elif _may_hold_times(X) and (X := X if isinstance(X, np.ndarray) else np.array(X, dtype=object)).ndim == 2:
        columns = {at: cells for at, cells in enumerate(X.T) if holds_times(cells)}
    names = dict(enumerate(map(str, table.columns))) if isinstance(table, nw.DataFrame) else {}
    forms = {} if reset else getattr(estimator, "_time_forms", {})
    times = {at: read_times(names.get(at, f"x{at}"), cells, forms.get(at)) for at, cells in columns.items()}
    if reset:
        remember(estimator, "_time_forms", {at: column.spelling.state() for at, column in times.items()})
    if times and isinstance(table, nw.DataFrame):
        backend = table.implementation
        series = [nw.new_series(table.columns[at], in_seconds(each), backend=backend) for at, each in times.items()]
        return table.with_columns(series).to_native()
    if times:
        return np.column_stack([in_seconds(times[at]) if at in times else cells for at, cells in enumerate(X.T)])
    return X


def _may_hold_times(X: Data) -> bool:
    if isinstance(X, list | tuple):
        return (
            bool(X) and isinstance(X[0], list | tuple | np.ndarray) and np.ndim(X[0]) == 1 and any(map(is_time, X[0]))
        )
    return isinstance(X, np.ndarray) and X.dtype.kind in "MmO"


def with_latitude_first(estimator: object, points: Points, reset: bool) -> Points:
    """The columns of a metric on the globe in its order, where their names at fit showed the other."""
    if reset:
        metric, names = getattr(estimator, "metric", None), getattr(estimator, "feature_names_in_", ())
        is_named_pair = len(names) == 2 and isinstance(metric, str) and metric in ("great_circle", "haversine")
        remember(estimator, "_longitude_first", is_named_pair and _starts_with_longitude(*names))
    is_swapped = "_longitude_first" in vars(estimator) and not sparse.issparse(points)
    return np.ascontiguousarray(points[:, ::-1]) if is_swapped else points


def _starts_with_longitude(first: str, second: str) -> bool:
    from nearkin.data.inference import LATITUDE_WORDS, LONGITUDE_WORDS, name_words

    def eastness(name: str) -> int:
        words = {*name_words(name), *re.findall("longitude|latitude", name.lower())}
        return bool(words & LONGITUDE_WORDS) - bool(words & LATITUDE_WORDS)

    return eastness(first) > eastness(second)


def remember(estimator: object, name: str, value: object) -> None:
    """Keep what ``fit`` saw of its input's form, if there was anything to see."""
    vars(estimator).pop(name, None)
    vars(estimator).update({name: value} if value else {})


def warn_of_rounded_integers(X: Data, points: Points) -> None:
    if sparse.issparse(points) or points.dtype != np.float64 or getattr(X, "dtype", None) == np.float64:
        return
    if not max(np.fmax.reduce(points, axis=None), -np.fmin.reduce(points, axis=None)) >= _EXACT_INTEGERS:
        return
    table = nw.from_native(X, eager_only=True, pass_through=True)
    columns = [each.to_numpy() for each in table.iter_columns()] if isinstance(table, nw.DataFrame) else np.asarray(X).T
    for column, values in enumerate(columns):
        if values.dtype.kind in "iu" and (np.abs(points[:, column]) >= _EXACT_INTEGERS).any():
            warnings.warn(f"Column {column} holds integers beyond 2**53, {PRECISION_ADVICE}", stacklevel=4)
            return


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
