"""Convert what a plain cast to floats would get wrong: masked cells, times, list columns and large integers."""

import datetime
import math
import re
import sys
import warnings
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

from nearkin._arrays import AnyArray, Data, FloatArray, Points, State
from nearkin._errors import RowError, warn_caller

if TYPE_CHECKING:
    import polars as pl

    from nearkin.data.table import Column

DAY = 86_400.0
_EXACT_INTEGERS = 2**53
PRECISION_ADVICE = "so precision is lost in float64. Subtract an offset, such as the first time, or use a coarser unit."
_TIME_DTYPES = (nw.Date, nw.Datetime, nw.Duration, nw.Time)
_SECONDS_PER_UNIT = {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600}
_SECONDS_PER_UNIT |= {"hour": 3600, "d": DAY, "D": DAY, "day": DAY, "w": 7 * DAY, "W": 7 * DAY, "week": 7 * DAY}
# Longer names come first, so that "min" is not read as "m".
_ANY_UNIT = "|".join(sorted(_SECONDS_PER_UNIT, key=len, reverse=True))
_COUNT_AND_UNIT = re.compile(rf"(\d+\.?\d*|\.\d+) ?({_ANY_UNIT})s? ?")


def is_time(cell: object) -> bool:
    kinds = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
    return isinstance(cell, kinds) or type(cell).__name__ == "Period"


def holds_times(cells: Data) -> bool:
    """Whether a series or an array holds dates, times of day or durations."""
    series = nw.from_native(cells, allow_series=True, pass_through=True)
    if isinstance(series, nw.Series) and series.dtype not in (nw.Object, nw.Unknown):
        return series.dtype in _TIME_DTYPES
    values = np.asarray(cells)
    return values.dtype.kind in "Mm" or (values.dtype.kind == "O" and is_time(first_filled_cell(values)))


def read_times(name: str, cells: Data, fitted: State | None = None) -> "Column":
    """A series or a flat array of times or of text, read as the table models read it.

    ``fitted`` is the exported ``Spelling`` that the column had in ``fit``, such as its time zone.
    """
    from nearkin.data.reader import Reader
    from nearkin.data.spelling import Spelling
    from nearkin.data.table import read_column, read_series

    is_series = isinstance(nw.from_native(cells, allow_series=True, pass_through=True), nw.Series)
    column = read_series(name, cells) if is_series else read_column(name, np.asarray(cells).reshape(-1))
    is_in_nanoseconds = str(getattr(cells, "dtype", "")) == "datetime64[ns]"
    is_finer_than_microseconds = is_in_nanoseconds and (np.asarray(cells).view(np.int64) % 1000).any()
    if is_finer_than_microseconds and len(np.unique(np.asarray(cells))) > len(np.unique(column.values)):
        warn_caller(f"Column {name!r} holds times less than a microsecond apart, {PRECISION_ADVICE}")
    if fitted is None:
        return Reader(like={}).settle(column)
    spelling = Spelling.restore(fitted)
    return Reader(like={name: spelling}).settle(column, spelling.kind)


def in_seconds(column: "Column") -> FloatArray:
    """Dates count from 1970 in UTC, and times of day from midnight."""
    return column.seconds() if column.spelling.kind == "date" else column.numbers()


def span_in_seconds(value: object) -> float | None:
    """The length of a ``timedelta``, or of text such as ``6h`` or ``1 day 30min``; None for anything else."""
    if isinstance(value, str):
        terms, leftover = _COUNT_AND_UNIT.findall(value), _COUNT_AND_UNIT.sub("", value)
        if leftover or not terms:
            return None
        return sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in terms)
    if isinstance(value, np.timedelta64):
        # Years and months have no fixed length.
        return None if np.datetime_data(value.dtype)[0] in "YM" else float(value / np.timedelta64(1, "s"))
    return value.total_seconds() if isinstance(value, datetime.timedelta) else None


def first_filled_cell(values: AnyArray) -> object:
    """The first cell that is neither None nor NaN, or None if there is no such cell."""
    for cell in values.flat:
        if cell is not None and not (isinstance(cell, float) and math.isnan(cell)):
            return cell
    return None


def unmasked(values: Data) -> Data:
    """A masked array with NaN in its masked cells. A plain conversion would take whatever lies there for data."""
    if not (isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)):
        return values
    return np.where(values.mask, np.nan, values.data.astype(np.float64 if values.dtype.kind in "biuf" else object))


def as_row(estimator: object, X: Any) -> Data:
    """One record as a table, if it has a value for each of the estimator's columns: a dict, or a frame's row."""
    names = getattr(estimator, "feature_names_in_", None)
    if names is None or not hasattr(X, "keys") or getattr(X, "ndim", 1) != 1:
        return X
    import pandas as pd

    is_record = all(name in X and np.ndim(X[name]) == 0 for name in names)
    return pd.DataFrame([{name: X[name] for name in names}]) if is_record else X


def with_times_in_seconds(estimator: BaseEstimator, X: Any, reset: bool) -> Data:
    """Dates and durations as seconds, whatever their unit. The estimator remembers their time zones."""
    table = nw.from_native(X, eager_only=True, pass_through=True)
    columns: dict[int, Data] = {}
    names: dict[int, str] = {}
    if isinstance(table, nw.DataFrame):
        names = dict(enumerate(map(str, table.columns)))
        columns = {
            at: table[:, at].to_native() for at, dtype in enumerate(table.schema.values()) if not dtype.is_numeric()
        }
    elif _may_hold_times(X):
        X = X if isinstance(X, np.ndarray) else np.array(X, dtype=object)
        columns = dict(enumerate(X.T)) if X.ndim == 2 else {}
    columns = {at: cells for at, cells in columns.items() if holds_times(cells)}
    forms = {} if reset else getattr(estimator, "_time_forms", {})
    times = {at: read_times(names.get(at, f"x{at}"), cells, forms.get(at)) for at, cells in columns.items()}
    if reset:
        estimator._time_forms = {at: column.spelling.export() for at, column in times.items()}
    if times and isinstance(table, nw.DataFrame):
        backend = table.implementation
        series = [nw.new_series(table.columns[at], in_seconds(each), backend=backend) for at, each in times.items()]
        return table.with_columns(series).to_native()
    if times:
        return np.column_stack([in_seconds(times[at]) if at in times else cells for at, cells in enumerate(X.T)])
    return X


def _may_hold_times(X: Data) -> bool:
    """A quick test of an array, or of the first row of a list."""
    if isinstance(X, list | tuple):
        return (
            bool(X) and isinstance(X[0], list | tuple | np.ndarray) and np.ndim(X[0]) == 1 and any(map(is_time, X[0]))
        )
    return isinstance(X, np.ndarray) and X.dtype.kind in "MmO"


def has_longitude_first(estimator: BaseEstimator) -> bool:
    """Whether the estimator measures on the globe, and the names of its two columns put the longitude first."""
    metric, names = getattr(estimator, "metric", None), getattr(estimator, "feature_names_in_", ())
    if len(names) != 2 or not isinstance(metric, str) or metric not in ("great_circle", "haversine"):
        return False
    first, second = map(_coordinate_named, names)
    return first != second and (first == "longitude" or second == "latitude")


def _coordinate_named(name: str) -> str | None:
    """Which of the two coordinates a column's name mentions, if it mentions only one."""
    from nearkin.data.inference import LATITUDE_WORDS, LONGITUDE_WORDS, name_words

    words = {*name_words(name), *re.findall("longitude|latitude", name.lower())}
    is_longitude, is_latitude = bool(words & LONGITUDE_WORDS), bool(words & LATITUDE_WORDS)
    if is_longitude == is_latitude:
        return None
    return "longitude" if is_longitude else "latitude"


def warn_of_rounded_integers(X: Data, points: Points) -> None:
    """Warn if a column of integers is too large for float64 to hold exactly."""
    if sparse.issparse(points) or points.dtype != np.float64 or getattr(X, "dtype", None) == np.float64:
        return
    largest = max(np.fmax.reduce(points, axis=None), -np.fmin.reduce(points, axis=None))
    if np.isnan(largest) or largest < _EXACT_INTEGERS:
        return
    table = nw.from_native(X, eager_only=True, pass_through=True)
    columns = [each.to_numpy() for each in table.iter_columns()] if isinstance(table, nw.DataFrame) else np.asarray(X).T
    for column, values in enumerate(columns):
        if values.dtype.kind in "iu" and (np.abs(points[:, column]) >= _EXACT_INTEGERS).any():
            warnings.warn(f"Column {column} holds integers beyond 2**53, {PRECISION_ADVICE}", stacklevel=4)
            return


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
    candidates = [name for name, dtype in table.schema.items() if dtype in (nw.List, nw.Array, nw.Object, nw.Unknown)]
    if not (lists := {name for name in candidates if _is_list(table.get_column(name))}):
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
    if inner.is_decimal() or (values.null_count() and not inner.is_float()):
        values = values.cast(pl.Float64)
    return values.to_numpy().reshape(len(column), width)


def _stacked(cells: AnyArray, name: str | None) -> AnyArray:
    _common_length(np.array([len(cell) if isinstance(cell, list | tuple | np.ndarray) else 0 for cell in cells]), name)
    return np.array(cells.tolist())


def _common_length(lengths: AnyArray, name: str | None) -> int:
    """The length that all the vectors have. An error names the first row that differs from most."""
    if not lengths.all():
        raise RowError("There is no vector at ", int(lengths.argmin()), name, ".")
    width = int(np.bincount(lengths, minlength=1).argmax())
    if (differs := lengths != width).any():
        row = int(differs.argmax())
        raise RowError("The vector at ", row, name, f" has {lengths[row]} values, but others have {width}.")
    return width
