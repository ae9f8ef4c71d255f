"""What a plain conversion to floats would get wrong: masks, times and large integers."""

import warnings

import narwhals as nw
import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, Data, FloatArray, Points

_EXACT_INTEGERS = 2**53
_ADVICE = "so precision is lost in float64. Subtract an offset, such as the earliest time, or use a coarser unit."


def unmasked(values: Data) -> Data:
    """Converting a masked array would pass off whatever lies under its mask as data."""
    if not (isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)):
        return values
    return np.where(values.mask, np.nan, values.data.astype(np.float64 if values.dtype.kind in "biuf" else object))


def with_times_in_seconds(X: Data) -> Data:
    """Dates and durations as seconds, since 1970 for dates, so that the unit they are stored in does not matter."""
    if isinstance(X, np.ndarray):
        return _seconds(X, "X") if X.dtype.kind in "Mm" else X
    table = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(table, nw.DataFrame):
        return X
    columns = [
        nw.new_series(
            name, _seconds(table.get_column(name).to_numpy(), f"Column {name!r}"), backend=table.implementation
        )
        for name, dtype in table.schema.items()
        if dtype in (nw.Date, nw.Datetime, nw.Duration)
    ]
    return table.with_columns(columns).to_native() if columns else X


def _seconds(times: AnyArray, label: str) -> FloatArray:
    times = times if times.dtype.kind in "Mm" else times.astype("datetime64[us]")
    seconds = (times - np.datetime64(0, "s") if times.dtype.kind == "M" else times) / np.timedelta64(1, "s")
    is_fine = np.datetime_data(times.dtype)[0] not in ["Y", "M", "W", "D", "h", "m", "s", "ms", "us"]
    if is_fine and len(np.unique(seconds)) < len(np.unique(times)):
        warnings.warn(f"{label} holds times less than a microsecond apart, {_ADVICE}", stacklevel=5)
    return seconds


def warn_of_rounded_integers(X: Data, points: Points) -> None:
    if sparse.issparse(points) or points.dtype != np.float64 or getattr(X, "dtype", None) == np.float64:
        return
    if not max(np.fmax.reduce(points, axis=None), -np.fmin.reduce(points, axis=None)) >= _EXACT_INTEGERS:
        return
    table = nw.from_native(X, eager_only=True, pass_through=True)
    columns = [each.to_numpy() for each in table.iter_columns()] if isinstance(table, nw.DataFrame) else np.asarray(X).T
    for column, values in enumerate(columns):
        if values.dtype.kind in "iu" and (np.abs(points[:, column]) >= _EXACT_INTEGERS).any():
            warnings.warn(f"Column {column} holds integers beyond 2**53, {_ADVICE}", stacklevel=4)
            return
