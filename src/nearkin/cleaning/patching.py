"""Write new cells into a copy of a caller's table, in the type and the manner of the cells around them."""

import datetime
import decimal
import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.data.table import Column, flat_record, label_of

_AFFIXES = re.compile(r"([^\d()+\-−]*)\d[\d.,' \xa0]*?([^\d()+\-−.,]*)")
_MOST_DECIMALS = 6
_TRIED = 100


class Patch(NamedTuple):
    """The ``cells`` for some ``rows`` of the column at ``position``. ``known`` are the numbers that it has."""

    position: int
    rows: IntArray
    cells: Column
    known: FloatArray | None = None


def as_table(X: Data) -> Data:
    """A frame or an array: records and dicts become a pandas frame."""
    frame = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(frame, nw.DataFrame | nw.LazyFrame | nw.Series):
        frame = frame.to_frame() if isinstance(frame, nw.Series) else frame
        return (frame.collect() if isinstance(frame, nw.LazyFrame) else frame).to_native()
    if isinstance(X, Mapping) and any(map(pd.api.types.is_list_like, flat_record(X).values())):
        return pd.DataFrame(
            {name: list(cells) if getattr(cells, "ndim", 1) > 1 else cells for name, cells in X.items()}
        )
    if isinstance(X, Mapping) or (isinstance(X, list) and X and isinstance(X[0], Mapping | pd.Series)):
        return pd.DataFrame(map(flat_record, [X] if isinstance(X, Mapping) else X))
    if isinstance(X, list | tuple):
        cells = np.array(X, dtype=object)
        return cells.astype(np.float64) if all(isinstance(each, numbers.Real | None) for each in cells.flat) else cells
    return np.asanyarray(X) if hasattr(X, "__array__") else X


def patched(table: Data, patches: list[Patch]) -> Data:
    """A copy of a frame or an array, with the patches."""
    if isinstance(table, np.ndarray):
        result = table.copy()
        for patch in patches:
            present = pd.Series(np.ma.compressed(table[:, patch.position])).dropna().head(_TRIED).tolist()
            result[patch.rows, patch.position] = _python_cells(patch, _example(present))
        return result
    result = table.copy() if isinstance(table, pd.DataFrame) else table
    for patch in patches:
        if isinstance(table, pd.DataFrame):
            result.isetitem(patch.position, _with_pandas(table.iloc[:, patch.position], patch))
        else:
            result = _with_arrow_layout(result, patch)
    return result


def _with_pandas(series: pd.Series, patch: Patch) -> pd.Series:
    is_whole = pd.api.types.is_integer_dtype(series.dtype)
    cells = _python_cells(patch, 0 if is_whole else _example(series.dropna().head(_TRIED).tolist()))
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.cat.add_categories(pd.Index(pd.unique(cells)).difference(series.cat.categories))
    values = series.array.copy()
    try:
        if series.dtype.kind == "f" and patch.cells.values.dtype.kind != "f" and series.isna().all():
            raise TypeError  # A column of nothing but gaps is of floats by default.
        values[patch.rows] = cells if series.dtype == object else pd.array(cells.tolist(), dtype=series.dtype)
        return pd.Series(values, series.index, series.dtype)
    except (TypeError, ValueError):
        values = series.to_numpy(object, copy=True)
        values[patch.rows] = cells
        return pd.Series(values, series.index).infer_objects()


def _with_arrow_layout(table: Data, patch: Patch) -> Data:
    """polars and Arrow: append the new cells to the column, and take each row's from the two."""
    frame = nw.from_native(table, eager_only=True)
    series = frame.get_column(frame.columns[patch.position])
    present, old = series.drop_nulls(), series.to_native()
    cells = _python_cells(patch, 0 if series.dtype.is_integer() else _example(present.head(_TRIED).to_list()))
    places = np.arange(len(series))
    places[patch.rows] = len(series) + np.arange(len(cells))
    is_untyped = not len(present) and (series.dtype == nw.Unknown or (series.dtype.is_float() and patch.cells.is_text))
    if frame.implementation.is_polars():
        import polars as pl

        new = pl.Series(series.name, cells.tolist(), None if is_untyped else old.dtype)
        return table.with_columns(pl.concat([old.cast(new.dtype), new]).gather(places))
    import pyarrow as pa

    added = pa.array(cells.tolist(), None if is_untyped else old.type)
    column = pa.chunked_array([*old.cast(added.type).chunks, added]).take(places)
    return table.set_column(patch.position, series.name, column)


def _example(present: list[Any]) -> Any:
    """One of some cells: one with a digit if there is any, rather than a word for a gap."""
    return next((cell for cell in present if re.search(r"\d", str(cell))), present[0] if present else None)


def _python_cells(patch: Patch, example: Any) -> AnyArray:
    """The new cells as objects like the example."""
    column = patch.cells
    if column.is_text or column.values.ndim == 2:
        cells = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in column.native()]
        return np.fromiter([label_of(cell) for cell in cells] if _needs_words(cells, example) else cells, object)
    if isinstance(example, str):
        return np.array(_written(patch, example), dtype=object)
    if column.values.dtype.kind == "M":
        return np.fromiter(_dates(column, example), object)
    if column.spelling.kind in ("time", "duration"):
        return pd.Series(Column(column.name, np.round(column.values), spelling=column.spelling).native()).to_numpy(
            object
        )
    if isinstance(example, bool | np.bool_):
        return (column.values != 0).astype(object)
    if isinstance(example, numbers.Integral):
        return np.array([round(value) for value in column.values.tolist()], dtype=object)
    if isinstance(example, decimal.Decimal):
        return np.array([decimal.Decimal(value).quantize(example) for value in column.values.tolist()], dtype=object)
    return column.values.astype(object)


def _needs_words(cells: list[Any], example: Any) -> bool:
    return isinstance(example, str) and not all(isinstance(cell, str) for cell in cells)


def _dates(column: Column, example: Any) -> list[Any]:
    moments, zone = pd.DatetimeIndex(column.values), getattr(example, "tzinfo", None) or column.spelling.zone
    moments = moments.tz_localize("UTC").tz_convert(zone) if zone else moments
    if isinstance(example, pd.Period):
        return list(moments.to_period(example.freq))
    return list(moments.date if type(example) is datetime.date else moments)


def _written(patch: Patch, example: str) -> list[str]:
    """Numbers with the column's decimals, mark and unit; dates and times as in ISO 8601."""
    values, spelling = patch.cells.values, patch.cells.spelling
    if values.dtype.kind == "M":
        is_days = not spelling.zone and (values == values.astype("M8[D]")).all()
        return list(
            np.datetime_as_string(values, "D" if is_days else "s", "UTC" if spelling.zone else "naive").tolist()
        )
    if spelling.kind in ("time", "duration"):
        clocks = ((round(value), abs(round(value))) for value in values.tolist())
        return [f"{'-' * (sign < 0)}{size // 3600:02}:{size // 60 % 60:02}:{size % 60:02}" for sign, size in clocks]
    if patch.known is None:
        return list(map(label_of, values.tolist()))
    affixes = _AFFIXES.fullmatch(example.strip())
    before, after = affixes.groups() if affixes else ("", "")
    scale = 100 if "%" in after and spelling.percent == 0.01 else 1
    known = patch.known[~np.isnan(patch.known)] * scale
    decimals = next((at for at in range(_MOST_DECIMALS + 1) if np.allclose(known.round(at), known, 1e-12, 0)), None)
    form = ".12g" if decimals is None or not len(known) else f".{decimals}f"
    texts = (format(abs(value), form).replace(".", spelling.decimal or ".") for value in values * scale)
    return [f"{'-' * (value < 0)}{before}{text}{after}" for value, text in zip(values.tolist(), texts, strict=True)]
