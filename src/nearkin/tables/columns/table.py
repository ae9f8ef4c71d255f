"""Read a pandas, polars or Arrow table, a dict or an array as plain NumPy columns."""

import datetime
import decimal
import functools
import numbers
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray, IntArray
from nearkin._errors import RowError, RowTypeError

# These mean "missing" among numbers and dates only: among categories, "None" and "NA" are values like any other.
MISSING_WORDS = frozenset({"na", "n/a", "#n/a", "nan", "nat", "null", "none", "?", "-", "."})
_TRUTHS = {"true": 1.0, "false": 0.0}
_ISO_DATE = re.compile(r"\s*\d{4}[-/]\d\d?[-/]\d\d?(?:[T ]|$)")


@dataclass(frozen=True, eq=False)
class Column:
    """One column's cells, which can be read as numbers, dates or labels whatever their type.

    ``values`` holds numbers (NaN where missing), booleans, ``datetime64[us]`` in UTC, or objects (None where missing
    or blank). It may share memory with the caller's table. ``order`` lists the labels of an ordered category.
    """

    name: str
    values: AnyArray
    categorical: bool = False
    order: tuple[str, ...] | None = None

    @functools.cached_property
    def missing(self) -> BoolArray:
        return np.asarray(pd.isna(self.values))

    @functools.cached_property
    def distinct(self) -> tuple[IntArray, list[Any]]:
        """Each row's position among the distinct cells (-1 where missing), and those cells."""
        codes, cells = pd.factorize(self.values)
        return codes, cells.tolist()

    def take(self, rows: Any) -> "Column":
        return Column(self.name, self.values[rows], self.categorical, self.order)

    def labels(self) -> tuple[IntArray, list[str]]:
        """Each row's position among the distinct labels (-1 where missing), and those labels."""
        codes, cells = self.distinct
        merged, labels = pd.factorize(np.array([label_of(cell) for cell in cells], dtype=object))
        return np.append(merged, -1)[codes], labels.tolist()

    def numbers(self, *, strict: bool = True) -> FloatArray:
        """The cells as float64, NaN where missing. Any other word is an error, or NaN if not ``strict``."""
        if self.values.dtype.kind in "biuf":
            values = self.values.astype(np.float64, copy=False)
        else:
            codes, cells = self.distinct
            values = np.array([*map(number_of, cells), np.nan])[codes]
            if strict:
                self._refuse(self.strays(np.isnan(values)), "a number")
        self._refuse(np.flatnonzero(np.isinf(values)), "a finite number")
        return values

    def dates(self, *, strict: bool = True) -> AnyArray:
        """The cells as ``datetime64[us]``, NaT where missing. Text must be year first, as in ISO 8601."""
        if self.values.dtype.kind == "M":
            return self.values
        codes, cells = self.distinct
        texts = [text if _ISO_DATE.match(text := str(cell)) else None for cell in cells]
        parsed = pd.to_datetime([*texts, None], format="ISO8601", errors="coerce", utc=True)
        values = parsed.tz_localize(None).to_numpy().astype("datetime64[us]")[codes]
        if strict:
            self._refuse(self.strays(np.isnat(values)), "a date such as 2024-03-31")
        return values

    def seconds(self, *, strict: bool = True) -> FloatArray:
        """Dates as seconds since 1970, NaN where missing."""
        return (self.dates(strict=strict) - np.datetime64(0, "us")) / np.timedelta64(1, "s")

    def strays(self, unread: BoolArray) -> IntArray:
        """Those of the ``unread`` rows that hold something other than a spelling of "missing"."""
        rows = np.flatnonzero(unread & ~self.missing)
        codes, cells = self.take(rows).distinct
        return rows[np.array([label_of(cell).lower() not in MISSING_WORDS for cell in cells], dtype=bool)[codes]]

    def cell(self, row: int) -> Any:
        return self.values[row : row + 1].tolist()[0]

    def _refuse(self, rows: IntArray, wanted: str) -> None:
        if len(rows):
            raise RowError("", rows[0], self.name, f" holds {self.cell(rows[0])!r}, not {wanted}.")


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length, by name. The columns of a bare array are called x0, x1..., and it is not ``named``."""

    columns: dict[str, Column]
    rows: int
    named: bool = True

    def __getitem__(self, name: Any) -> Column:
        return self.columns[self.find(name)]

    def find(self, name: Any) -> str:
        return find_column(name, self.columns, self.named)

    def take(self, rows: slice | IntArray) -> "Table":
        count = len(range(self.rows)[rows] if isinstance(rows, slice) else rows)
        return Table({name: column.take(rows) for name, column in self.columns.items()}, count, self.named)


def read_table(X: Data, only: Iterable[str] | None = None) -> Table:
    """``X`` as a table: a data frame, a dict of columns, a dict for one row, a list of such dicts, or a 2-D array.

    Named columns that are not among ``only`` are left unread.
    """
    if isinstance(X, Table):
        return X
    if sparse.issparse(X):
        raise TypeError("Sparse input is not a table. The KNeighbors estimators take sparse matrices.")
    if isinstance(X, Mapping):
        X = pd.DataFrame(X if any(np.ndim(cells) for cells in X.values()) else [X])
    elif isinstance(X, list) and X and isinstance(X[0], Mapping):
        X = pd.DataFrame(X)
    frame = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(frame, nw.Series):
        frame = frame.to_frame()
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, nw.DataFrame):
        return _read_array(X)
    wanted = None if only is None else set(only)
    names = [name for name in frame.columns if wanted is None or str(name) in wanted]
    return Table({str(name): _read_series(str(name), frame.get_column(name)) for name in names}, len(frame))


def read_column(name: str, cells: Any) -> Column:
    """A column from a flat array or a list of cells."""
    values = cells if isinstance(cells, np.ndarray) else np.fromiter(cells, dtype=object)
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported, in column {name!r}.")
    if values.dtype.kind == "M":
        return Column(name, values.astype("datetime64[us]", copy=False))
    if values.dtype.kind == "m":
        return Column(name, values / np.timedelta64(1, "s"))
    if values.dtype.kind in "biuf":
        return Column(name, values)
    try:
        codes, distinct = pd.factorize(values.astype(object, copy=False))
    except TypeError:
        row = next(row for row, cell in enumerate(values) if not pd.api.types.is_scalar(cell))
        wanted = "each argument must be a string, a number, a boolean or a date."
        raise RowTypeError("", row, name, f" holds a {type(values[row]).__name__}: {wanted}") from None
    # Equal cells share one object, which keeps a long column of categories small.
    column = Column(name, np.array([*map(_plain, distinct), None], dtype=object)[codes])
    kinds = {type(cell) for cell in column.distinct[1]}
    if kinds == {datetime.datetime}:
        return Column(name, column.values.astype("datetime64[us]"))
    if kinds <= {int, float} and float in kinds:
        return Column(name, column.values.astype(np.float64))
    return column


def label_of(cell: Any) -> str:
    """A cell as a category's label. 3, 3.0 and "3" are one label, as a missing cell turns integers into floats."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def find_column(name: Any, names: Collection[str], named: bool) -> str:
    """The name of the column that a caller means, or an error that suggests one."""
    key = f"x{name}" if not named and isinstance(name, numbers.Integral) else str(name)
    if key not in names:
        raise ValueError(f"The table has no column {key!r}.{suggestion(key, names)}")
    return key


def suggestion(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the closest of ``names``, or nothing if none is close."""
    folded = {each.strip().lower(): each for each in names}
    close = get_close_matches(name.strip().lower(), folded, n=1)
    return f" Did you mean {folded[close[0]]!r}?" if close else ""


def _read_array(X: Data) -> Table:
    array = np.array(X, dtype=object) if isinstance(X, list | tuple) else np.asarray(X)
    if isinstance(X, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(X), np.array(None), array)
    if array.ndim != 2:
        raise ValueError(
            f"Expected a table or a 2D array, got shape {array.shape}. "
            "Reshape your data with reshape(-1, 1) for one column or reshape(1, -1) for one row."
        )
    columns = {f"x{position}": read_column(f"x{position}", cells) for position, cells in enumerate(array.T)}
    return Table(columns, len(array), named=False)


def _read_series(name: str, series: nw.Series[Any]) -> Column:
    dtype = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if dtype not in (nw.Categorical, nw.Enum):
        return read_column(name, series.to_numpy())
    values = read_column(name, series.to_list()).values
    if not nw.is_ordered_categorical(series):
        return Column(name, values, categorical=True)
    order = tuple(label_of(_plain(level)) for level in series.cat.get_categories().to_list())
    return Column(name, values, categorical=True, order=order)


def _plain(cell: Any) -> Any:
    """A cell as a string, a boolean, a number, a naive UTC datetime or None."""
    if isinstance(cell, str):
        return str(cell) if cell.strip() else None
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        return pd.Timedelta(cell).total_seconds()
    if isinstance(cell, numbers.Integral):
        return int(cell)
    if isinstance(cell, numbers.Real | decimal.Decimal):
        return float(cell)
    if isinstance(cell, datetime.date | np.datetime64):
        return pd.Timestamp(cell).to_datetime64().astype("datetime64[us]").item()
    if isinstance(cell, datetime.time):
        return cell.hour * 3600 + cell.minute * 60 + cell.second + cell.microsecond / 1e6
    return str(cell)


def number_of(cell: Any) -> float:
    """A cell as a number, or NaN if it is none."""
    if isinstance(cell, str) and ("_" in cell or cell.strip().lower() in _TRUTHS):  # float() would read 1_2 as 12.
        return _TRUTHS.get(cell.strip().lower(), np.nan)
    try:
        return float(cell)
    except (TypeError, ValueError):
        return np.nan
