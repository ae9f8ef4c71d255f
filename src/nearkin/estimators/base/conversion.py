"""What a plain conversion to floats would get wrong: masks, times, large integers and order."""

import re
import warnings

import narwhals as nw
import numpy as np
from scipy import sparse

from nearkin._arrays import Data, Points
from nearkin.estimators.base.times import PRECISION_ADVICE, holds_times, in_seconds, is_time, read_times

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
    from nearkin.tables.columns.inference import LATITUDE_WORDS, LONGITUDE_WORDS, name_words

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
