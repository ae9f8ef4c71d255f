"""Read a pandas, polars or Arrow table, a dict or an array as plain NumPy columns."""

import datetime
import decimal
import functools
import numbers
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray, IntArray
from nearkin._errors import RowError, RowTypeError
from nearkin.data.spelling import Spelling, known_zone, parse_vector

_EXPECTED = {"date": "a date", "time": "a time of day", "duration": "a duration", "boolean": "true or false"}


@dataclass(frozen=True, eq=False)
class Column:
    """One column's cells, which can be read as numbers, dates or labels whatever their type.

    ``values`` holds numbers (NaN where missing), booleans, ``datetime64[us]`` in UTC, objects (None where missing or
    blank), or a float32 vector for each row. It may share memory with the caller's table. Times of day and durations
    are seconds. ``order`` lists the labels of an ordered category. Text is read as ``spelling`` says.
    """

    name: str
    values: AnyArray
    categorical: bool = False
    order: tuple[str, ...] | None = None
    spelling: Spelling = Spelling()  # noqa: RUF009 (it is frozen)

    @classmethod
    def of_distinct(cls, name: str, codes: IntArray, texts: list[str]) -> "Column":
        """Equal cells share one object, which keeps a long column of categories small."""
        column = cls(name, np.array([*texts, None], dtype=object)[codes])
        vars(column).update(distinct=(codes, texts), missing=codes < 0)
        return column

    @functools.cached_property
    def missing(self) -> BoolArray:
        return np.asarray(pd.isna(self.values if self.values.ndim == 1 else self.values[:, 0]))

    @functools.cached_property
    def distinct(self) -> tuple[IntArray, list[Any]]:
        """Each row's position among the distinct cells (-1 where missing), and those cells."""
        if len(self.values) == 1 and type(self.values[0]) is str:  # One record is worth answering quickly.
            return np.zeros(1, np.intp), [self.values[0]]
        codes, cells = pd.factorize(self.values)
        return codes, cells.tolist()

    @functools.cached_property
    def texts(self) -> list[str]:
        """The distinct cells as text. Numbers that stand among words get the column's decimal mark."""
        mark = self.spelling.decimal or "."
        return [cell.strip() if type(cell) is str else label_of(cell).replace(".", mark) for cell in self.distinct[1]]

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind == "O"

    @property
    def expected(self) -> str:
        """What each cell should be, as a message says it."""
        return _EXPECTED.get(self.spelling.kind or "", "a number")

    def take(self, rows: slice | IntArray | BoolArray) -> "Column":
        return Column(self.name, self.values[rows], self.categorical, self.order, self.spelling)

    def spelled(self, spelling: Spelling) -> "Column":
        """The same cells under other conventions."""
        if spelling == self.spelling:
            return self
        column = replace(self, spelling=spelling)
        vars(column).update({key: vars(self)[key] for key in ("missing", "distinct") if key in vars(self)})
        return column

    def labels(self) -> tuple[IntArray, list[str]]:
        """Each row's position among the distinct labels (-1 where missing), and those labels."""
        codes, cells = self.distinct
        if len(set(labels := [label_of(cell) for cell in cells])) == len(labels):
            return codes, labels
        merged, kept = pd.factorize(np.array(labels, dtype=object))
        return np.append(merged, -1)[codes], kept.tolist()

    def numbers(self, *, strict: bool = True) -> FloatArray:
        """The cells as float64, NaN where missing. Any other word is an error, or NaN if not ``strict``."""
        values = self.values.astype(np.float64, copy=False) if self.values.dtype.kind in "biuf" else self._numbers
        if strict and self.values.dtype.kind not in "biuf":
            self.refuse(self.strays(np.isnan(values)), self.expected)
        if marks := self.spelling.missing_numbers:
            precision = self.values.dtype if self.values.dtype.kind == "f" else np.float64
            values = np.where(np.isin(values, np.array(marks, precision)), np.nan, values)
        self.refuse(np.flatnonzero(np.isinf(values)), "a finite number")
        return values

    def dates(self, *, strict: bool = True) -> AnyArray:
        """The cells as ``datetime64[us]``, NaT where missing."""
        if self.values.dtype.kind == "M":
            return self.values
        if strict:
            self.refuse(self.strays(np.isnat(self._dates)), "a date such as 2024-03-31")
        return self._dates

    def seconds(self, *, strict: bool = True) -> FloatArray:
        """Dates as seconds since 1970, NaN where missing."""
        return (self.dates(strict=strict) - np.datetime64(0, "us")) / np.timedelta64(1, "s")

    def vectors(self) -> AnyArray:
        """The cells as rows of float32. Text is read as JSON."""
        if self.values.ndim == 2:
            return self.values
        cells = np.fromiter([*map(parse_vector, self.texts), None], object)[self.distinct[0]]
        self.refuse(self.strays(pd.isna(cells)), "a list of numbers")
        return stacked(self.name, cells)

    def words(self) -> AnyArray:
        """The cells as objects, with text in one form and None for each mark of a missing cell."""
        if self.values.ndim == 2:
            return self.native()
        codes, cells = self.distinct
        marks, word = self.spelling.missing_numbers, self.spelling.word
        cells = [str(cell) for cell in cells] if self.values.dtype.kind == "M" else cells
        tidy = [word(cell) if type(cell) is str else None if cell in marks else cell for cell in cells]
        return np.array([*tidy, None], dtype=object)[codes]

    def among(self, levels: Collection[str]) -> "tuple[Column, list[str]]":
        """Words, respelled where just one of the levels differs only in case or form; and those that match none."""
        codes, cells = self.distinct
        unseen = [at for at, cell in enumerate(cells) if label_of(cell) not in levels]
        if not unseen:
            return self, []
        by_key: dict[Hashable, list[str]] = {}
        for level in levels:
            by_key.setdefault(self.spelling.key(level), []).append(level)
        cells, unknown = [*cells, None], []
        for at in unseen:
            label = label_of(cells[at])
            if len(matches := by_key.get(self.spelling.key(label), [])) == 1:
                cells[at] = matches[0]
            elif self.spelling.kind != "text" and self.spelling.is_missing(label):
                cells[at] = None
            else:
                unknown.append(label)
        return replace(self, values=np.array(cells, dtype=object)[codes]), unknown

    def strays(self, unread: BoolArray) -> IntArray:
        """Those of the ``unread`` rows that hold something other than a spelling of "missing"."""
        rows = np.flatnonzero(unread & ~self.missing)
        if not len(rows) or (self.values.dtype.kind in "biuf" and self.spelling.kind == "number"):
            return rows[:0]
        part = self.take(rows)
        is_stray = np.array([not self.spelling.is_missing(text) for text in part.texts], dtype=bool)
        if self.spelling.missing_numbers:
            is_stray &= ~np.isin(self.spelling.numbers(part.texts), self.spelling.missing_numbers)
        return rows[is_stray[part.distinct[0]]]

    def cell(self, row: int) -> Any:
        return self.values[row : row + 1].tolist()[0]

    def native(self) -> Any:
        """The values in a form that pandas holds and that reads back the same: times keep their type and zone."""
        kind, zone = self.spelling.kind, self.spelling.zone
        if self.values.ndim == 2:
            return np.fromiter(
                (None if gap else row for row, gap in zip(self.values, self.missing, strict=True)), object
            )
        if self.values.dtype.kind == "M" and zone:
            return pd.DatetimeIndex(self.values, tz="UTC").tz_convert(zone).array
        if kind in ("time", "duration") and not self.is_text:
            spans = pd.to_timedelta(np.round(self.values * 1e6), "us")
            return (
                spans.to_numpy() if kind == "duration" else np.where(self.missing, None, (pd.Timestamp(0) + spans).time)
            )
        return self.values

    def shown(self) -> AnyArray:
        """As ``native``, but always an array, in which dates are in UTC."""
        return self.values if self.values.dtype.kind == "M" else np.asarray(self.native())

    def refuse(self, rows: IntArray, wanted: str) -> None:
        if len(rows):
            raise RowError("", rows[0], self.name, f" holds {self.cell(rows[0])!r}, not {wanted}.")

    @functools.cached_property
    def _numbers(self) -> FloatArray:
        codes, cells = self.distinct
        values = np.append(self.spelling.numbers(self.texts), np.nan)
        given = [at for at, cell in enumerate(cells) if isinstance(cell, bool | float)]
        values[given] = [cells[at] for at in given]
        return values[codes]

    @functools.cached_property
    def _dates(self) -> AnyArray:
        return np.append(self.spelling.moments(self.texts), np.datetime64("NaT"))[self.distinct[0]]


def label_of(cell: object) -> str:
    """A cell as a category's label. 3, 3.0 and "3" are one label, as a missing cell turns integers into floats."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def stacked(name: str, cells: AnyArray) -> AnyArray:
    """Lists of numbers as rows of float32. A missing one is all NaN."""
    rows = [row for row, cell in enumerate(cells) if not (pd.api.types.is_scalar(cell) and pd.isna(cell))]
    lists = [row for row in rows if not pd.api.types.is_scalar(cells[row])]
    vectors = np.full((len(cells), max(1, len(cells[lists[0]])) if lists else 1), np.nan, np.float32)
    for row in rows:
        try:
            (width,) = np.shape(vector := np.asarray(cells[row], np.float32))
        except (TypeError, ValueError):
            row = row if row in lists else lists[0]
            wanted = "each argument must be a string, a number, a boolean or a date, or every one a list of numbers."
            raise RowTypeError("", row, name, f" holds a {type(cells[row]).__name__}: {wanted}") from None
        if width != vectors.shape[1]:
            raise RowError("", row, name, f" holds a list of {width} numbers, not {vectors.shape[1]}.")
        vectors[row] = vector
    if (is_broken := ~(np.isfinite(vectors).all(axis=1) | np.isnan(vectors).all(axis=1))).any():
        raise RowError("", int(is_broken.argmax()), name, " holds a list with a number that is not finite.")
    return vectors


# The key in a pandas frame's ``attrs`` under which it remembers how its file was written.
SPELLINGS = "nearkin"
_TIMES = {
    (datetime.date, np.datetime64, pd.Period): Spelling("date"),
    (datetime.timedelta, np.timedelta64): Spelling("duration"),
    (datetime.time,): Spelling("time"),
}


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

    def samples(self) -> Iterator[Column]:
        """The first cells of each column of text."""
        return (column.take(slice(1000)) for column in self.columns.values() if column.is_text)

    def spelled(self, spellings: Mapping[str, Spelling]) -> "Table":
        """The table whose named columns were read from text with these spellings."""
        columns = {name: column.spelled(spellings.get(name, column.spelling)) for name, column in self.columns.items()}
        return replace(self, columns=columns)


def to_table(X: Data, only: Iterable[str] | None = None, vectors: Collection[str] = ()) -> Table:
    """``X`` as a table: a data frame, a dict of columns, one record, a list of records, or a 2-D array.

    Named columns that are not among ``only`` are left unread. In a record, those of ``vectors`` hold a list each.
    """
    if isinstance(X, Table):
        return X
    if sparse.issparse(X):
        raise TypeError("Sparse input is not a table. The KNeighbors estimators take sparse matrices.")
    wanted = None if only is None else set(only)
    if (record := as_record(X, wanted, vectors)) is not None:
        return Table({name: read_column(name, [cell]) for name, cell in record.items()}, 1)
    if isinstance(X, Mapping):
        X = pd.DataFrame({name: list(cells) if getattr(cells, "ndim", 1) > 1 else cells for name, cells in X.items()})
    elif isinstance(X, list) and X and isinstance(X[0], Mapping | pd.Series):
        X = pd.DataFrame([flat_record(each) for each in X])
    frame = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(frame, nw.Series):
        frame = frame.to_frame()
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, nw.DataFrame):
        return _read_array(X)
    fields = (field for name in frame.columns for field in _fields(str(name), frame.get_column(name)))
    columns = {name: read_series(name, cells) for name, cells in fields if wanted is None or name in wanted}
    for name, state in (X.attrs.get(SPELLINGS, {}) if isinstance(X, pd.DataFrame) else {}).items():
        if (column := columns.get(name)) is not None:
            own = column.spelling
            columns[name] = column.spelled(replace(Spelling.restored(state), kind=own.kind, zone=own.zone))
    return Table(columns, len(frame))


def as_record(X: Data, wanted: Collection[str] | None, vectors: Collection[str] = ()) -> dict[str, Any] | None:
    """The wanted cells of ``X``, if it is one row: a dict of single values and ``vectors``, or a frame's row."""
    if isinstance(X, pd.Series) and wanted is not None and any(str(name) in wanted for name in X.index[:10_000]):
        # The index of a lone column may happen to hold numbers that name columns too.
        X = dict(X.items()) if X.index.is_unique and str(X.name) not in wanted else X
    X = X._asdict() if isinstance(X, tuple) and hasattr(X, "_asdict") and wanted is not None else X
    if not isinstance(X, Mapping):
        return None
    cells = {name: cell for name, cell in flat_record(X).items() if wanted is None or name in wanted}
    # Lists beside single values are columns, over which the single values repeat.
    is_one = not any(
        _depth(cell) > (name in vectors) for name, cell in cells.items() if type(cell) not in (str, float, int)
    )
    return cells if cells and is_one else None


def read_column(name: str, cells: Any) -> Column:
    """A column from a flat array or a list of cells."""
    values = cells if isinstance(cells, np.ndarray) else np.fromiter(cells, dtype=object)
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported, in column {name!r}.")
    if values.dtype.kind == "M":
        return Column(name, values.astype("datetime64[us]", copy=False), spelling=Spelling("date"))
    if values.dtype.kind == "m":
        return Column(name, values / np.timedelta64(1, "s"), spelling=Spelling("duration"))
    if values.dtype.kind in "biuf" and values.ndim == 1:
        return Column(name, values)
    try:
        codes, distinct = pd.factorize(values if values.ndim == 2 else values.astype(object, copy=False))
    except (TypeError, ValueError):
        return Column(name, stacked(name, values))
    if len(distinct) and all(type(cell) is str and cell and not cell.isspace() for cell in distinct):
        return Column.of_distinct(name, codes, distinct.tolist())
    present = (cell for cell in distinct if not isinstance(cell, str) or cell.strip())
    first, spelling = next(present, None), Spelling()
    for types, typed in _TIMES.items():
        if isinstance(first, types) and all(isinstance(cell, types) for cell in present):
            spelling = typed
    plain = np.array([*(_plain(cell, spelling.kind is None) for cell in distinct), None], dtype=object)
    if spelling.kind == "date":
        zone = getattr(first, "tzinfo", None)
        return Column(name, plain.astype("M8[us]")[codes], spelling=Spelling("date", zone=zone and known_zone(zone)))
    is_numeric = float in (kinds := set(map(type, plain))) and kinds <= {int, float, type(None)}
    return Column(name, (plain.astype(np.float64) if is_numeric else plain)[codes], spelling=spelling)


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


def _fields(name: str, series: nw.Series[Any]) -> Iterator[tuple[str, nw.Series[Any]]]:
    """The column itself or, of a column of records, those called ``outer.inner``."""
    if not isinstance(dtype := series.dtype, nw.Struct):
        yield name, series
    for field in dtype.fields if isinstance(dtype, nw.Struct) else ():
        yield from _fields(f"{name}.{field.name}", series.struct.field(field.name))


def _depth(cell: Any) -> int:
    return 1 + _depth(next(iter(cell), None)) if pd.api.types.is_list_like(cell) else 0


def flat_record(record: Any, prefix: str = "") -> dict[str, Any]:
    """A record's cells by name. Those of a record within it are called ``outer.inner``, as in JSON Lines."""
    cells: dict[str, Any] = {}
    for name, cell in record.items():
        if isinstance(cell, dict) and cell:
            cells |= flat_record(cell, f"{prefix}{name}.")
        else:
            cells[f"{prefix}{name}"] = cell
    return cells


def read_series(name: str, cells: Data) -> Column:
    """A column from a series of pandas, polars or Arrow."""
    series = nw.from_native(cells, series_only=True)
    dtype = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        moments = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return read_column(name, moments).spelled(Spelling("date", zone=known_zone(dtype.time_zone)))
    if dtype not in (nw.Categorical, nw.Enum):
        return read_column(name, series.to_numpy())
    values = read_column(name, series.to_list()).values
    if not nw.is_ordered_categorical(series):
        return Column(name, values, categorical=True)
    order = tuple(label_of(_plain(level, False)) for level in series.cat.get_categories().to_list())
    return Column(name, values, categorical=True, order=order)


def _plain(cell: Any, is_mixed: bool) -> Any:
    """A cell as a string, a boolean, a number, a naive UTC datetime or None. Among other things, times are text."""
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
    if isinstance(cell, datetime.date | np.datetime64 | pd.Period):
        stamp = cell.start_time if isinstance(cell, pd.Period) else pd.Timestamp(cell)
        return str(stamp) if is_mixed else stamp.to_datetime64().astype("datetime64[us]").item()
    if isinstance(cell, datetime.time):
        return cell.hour * 3600 + cell.minute * 60 + cell.second + cell.microsecond / 1e6
    return str(cell)


read_table = to_table
