"""Write new cells into a copy of the caller's table, in the type and the manner of the cells around them."""

import datetime
import decimal
import numbers
import re
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.data.table import Column, label_of, native_frame, unique_names

# These are the signs before and after a number's digits, such as a currency or a percent sign.
_AFFIXES = re.compile(r"[-+(−]?([^\d()+\-−.,]*)[-+(−]?[.,]?\d[\d.,'’\s]*?[-)]?([^\d()+\-−.,]*)\)?")
_MOST_DECIMALS = 6


class NewCells(NamedTuple):
    """The ``cells`` for some ``rows`` of the column at ``position``."""

    position: int
    rows: IntArray
    cells: Column
    # This row has a valid cell, whose type and manner the new ones follow. The column may have none.
    example_row: int | None
    # These are the column's stored numbers, which show how many decimals it has.
    known_numbers: FloatArray | None

    def among(self, positions: IntArray) -> "NewCells":
        """The same cells for a longer table, in which the rows have these positions."""
        example_row = None if self.example_row is None else int(positions[self.example_row])
        return self._replace(rows=positions[self.rows], example_row=example_row)


def frame_or_array(X: Data) -> Any:
    """The table in the form in which it is returned. Records and dicts become a pandas frame, and lists an array."""
    if isinstance(X, pd.DataFrame):
        return X
    if (frame := native_frame(X)) is not None:
        return frame.to_native()
    if isinstance(X, list | tuple):
        cells = np.array(X, dtype=object)
        return cells.astype(np.float64) if all(isinstance(each, numbers.Real | None) for each in cells.flat) else cells
    return np.asanyarray(X) if hasattr(X, "__array__") else X


def column_names(frame: Any) -> list[str]:
    """A frame's columns, under the names that a ``Table`` gives them."""
    names = frame.columns if isinstance(frame, pd.DataFrame) else nw.from_native(frame, eager_only=True).columns
    return unique_names([str(name) for name in names])


def filled_copy(table: Any, columns: list[NewCells]) -> Any:
    """A copy of a frame or an array, with the new cells."""
    # Tables of polars and Arrow never change, so they need no copy.
    result: Any = table.copy() if isinstance(table, np.ndarray | pd.DataFrame) else table
    for new in columns:
        if isinstance(table, np.ndarray):
            example = None if new.example_row is None else table[new.example_row, new.position]
            result[new.rows, new.position] = _python_cells(new, example)
        elif isinstance(table, pd.DataFrame):
            result.isetitem(new.position, _filled_series(table.iloc[:, new.position], new))
        else:
            result = _filled_polars_or_arrow(result, new)
    return result


def _filled_series(series: pd.Series, new: NewCells) -> pd.Series:
    if new.example_row is not None:
        example = series.iloc[new.example_row]
    elif pd.api.types.is_integer_dtype(series.dtype):
        example = 0
    else:
        example = "" if series.notna().any() and pd.api.types.is_string_dtype(series.dropna()) else None
    cells = _python_cells(new, example)
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.cat.add_categories(pd.Index(pd.unique(cells)).difference(series.cat.categories))

    # A column of nothing but gaps holds floats by default, whatever it is meant to hold.
    is_untyped = series.dtype.kind == "f" and series.isna().all() and new.cells.values.dtype.kind != "f"
    if not is_untyped:
        values = series.array.copy()
        try:
            values[new.rows] = cells if series.dtype == object else pd.array(cells.tolist(), dtype=series.dtype)
            return pd.Series(values, series.index, series.dtype)
        except (TypeError, ValueError):
            pass  # The column's type cannot hold the new cells, so pandas chooses another below.
    values = series.to_numpy(object, copy=True)
    values[new.rows] = cells
    return pd.Series(values, series.index).infer_objects()


def _filled_polars_or_arrow(table: Any, new: NewCells) -> Any:
    """Append the new cells to the column, and then take each row's cell from the old or the new ones."""
    frame = nw.from_native(table, eager_only=True)
    series = frame.get_column(frame.columns[new.position])
    if new.example_row is not None:
        example = series[new.example_row : new.example_row + 1].to_list()[0]
    elif series.dtype.is_integer():
        example = 0
    else:
        example = "" if series.dtype == nw.String else None
    cells = _python_cells(new, example).tolist()
    sources = np.arange(len(series))
    sources[new.rows] = len(series) + np.arange(len(cells))

    old = series.to_native()
    has_no_type = series.dtype == nw.Unknown or (series.dtype.is_float() and new.cells.is_text)
    is_untyped = has_no_type and series.null_count() == len(series)
    if frame.implementation.is_polars():
        import polars as pl

        appended = pl.Series(series.name, cells, None if is_untyped else old.dtype)
        return table.with_columns(pl.concat([old.cast(appended.dtype), appended]).gather(sources))
    import pyarrow as pa

    chunk = pa.array(cells, None if is_untyped else old.type)
    column = pa.chunked_array([*old.cast(chunk.type).chunks, chunk]).take(sources)
    return table.set_column(new.position, series.name, column)


def _python_cells(new: NewCells, example: Any) -> AnyArray:
    """The new cells as objects of the example's type."""
    column = new.cells
    if column.is_text or column.values.ndim == 2:
        cells = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in column.native()]
        if isinstance(example, str):
            cells = [cell if isinstance(cell, str) else label_of(cell) for cell in cells]
    elif isinstance(example, str):
        cells = _as_text(new, example)
    elif column.values.dtype.kind == "M":
        cells = _as_dates(column, example)
    elif column.spelling.kind in ("time", "duration"):
        whole_seconds = Column(column.name, np.round(column.values), spelling=column.spelling)
        cells = pd.Series(whole_seconds.native()).tolist()
    elif isinstance(example, bool | np.bool_):
        cells = (column.values != 0).tolist()
    elif isinstance(example, numbers.Integral):
        cells = [round(value) for value in column.values.tolist()]
    elif isinstance(example, decimal.Decimal):
        cells = [decimal.Decimal(value).quantize(example) for value in column.values.tolist()]
    else:
        cells = column.values.tolist()
    return np.fromiter(cells, object)


def _as_dates(column: Column, example: Any) -> list[Any]:
    moments = pd.DatetimeIndex(column.values)
    if zone := getattr(example, "tzinfo", None) or column.spelling.zone:
        moments = moments.tz_localize("UTC").tz_convert(zone)
    if isinstance(example, pd.Period):
        return list(moments.to_period(example.freq))
    return list(moments.date if type(example) is datetime.date else moments)


def _as_text(new: NewCells, example: str) -> list[str]:
    """Dates and times are written as in ISO 8601, and numbers with the column's decimals, mark and unit."""
    values, spelling = new.cells.values, new.cells.spelling
    if values.dtype.kind == "M":
        if spelling.zone:
            return list(np.datetime_as_string(values, "s", "UTC").tolist())
        are_days = (values == values.astype("M8[D]")).all()
        return list(np.datetime_as_string(values, "D" if are_days else "s").tolist())
    if spelling.kind in ("time", "duration"):
        return [_clock_text(round(value)) for value in values.tolist()]
    if new.known_numbers is None:
        return list(map(label_of, values.tolist()))

    affixes = _AFFIXES.fullmatch(example.strip())
    before, after = affixes.groups() if affixes else ("", "")
    scale = 100 if "%" in after and spelling.percent == 0.01 else 1
    number_format = _format_of(new.known_numbers * scale)
    texts = []
    for value in (values * scale).tolist():
        digits = format(abs(value), number_format)
        sign = "-" if value < 0 and float(digits) else ""
        texts.append(sign + before + digits.replace(".", spelling.decimal or ".") + after)
    return texts


def _format_of(known: FloatArray) -> str:
    """The format with the fewest decimals that shows these numbers in full."""
    known = known[~np.isnan(known)]
    for decimals in range(_MOST_DECIMALS + 1):
        if np.allclose(known.round(decimals), known, rtol=1e-12, atol=0):
            return f".{decimals}f"
    return ".12g"


def _clock_text(seconds: int) -> str:
    sign = "-" if seconds < 0 else ""
    minutes, seconds = divmod(abs(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{sign}{hours:02}:{minutes:02}:{seconds:02}"
