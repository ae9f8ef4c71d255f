"""The one table type: columns of plain NumPy values, made from a data frame, a dict, an array or a file."""

import contextlib
import datetime
import decimal
import functools
import numbers
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray, IntArray
from nearkin._errors import InputError, RowError, RowTypeError, listed, warn_caller
from nearkin.data.dates import known_zone, parse_moments
from nearkin.data.spelling import (
    MISSING_MARKS,
    SPREADSHEET_ERRORS,
    Spelling,
    export_spellings,
    folded,
    parse_vector,
    restore_spellings,
)

if TYPE_CHECKING:
    import polars as pl

LIBRARIES = ("pandas", "polars", "pyarrow")
# A float64 holds every integer below this size.
EXACT_INTEGERS = 2**53
# A pandas frame remembers how its file was written under this key of its ``attrs``.
_ATTRS_KEY = "nearkin"
_EXPECTED = {"date": "a date", "time": "a time of day", "duration": "a duration", "boolean": "true or false"}
_SPELLINGS_OF_TYPES = {
    (datetime.date, np.datetime64, pd.Period): Spelling("date"),
    (datetime.timedelta, np.timedelta64): Spelling("duration"),
    (datetime.time,): Spelling("time"),
}

Rows = slice | IntArray | BoolArray


@dataclass(frozen=True, eq=False)
class Column:
    """One column's cells, which can be read as numbers, dates or labels whatever their type."""

    name: str
    # These are numbers (NaN where missing), booleans, ``datetime64[us]`` in UTC, objects (None where missing or blank),
    # or a float32 vector for each row. Times of day and durations are seconds. They may share the caller's memory.
    values: AnyArray
    categorical: bool = False
    # The labels of an ordered category, lowest first.
    order: tuple[str, ...] | None = None
    # This says how any text among the values is read.
    spelling: Spelling = Spelling()  # noqa: RUF009 (it is frozen)
    # The text in the file, if the cells came from text. Bare numbers and timestamps are parsed as the file is read.
    written: "pl.Series | None" = None

    @classmethod
    def of_distinct(cls, name: str, codes: IntArray, cells: Sequence[Any], **fields: Any) -> "Column":
        """Make a column from each row's position among the distinct cells, which is -1 where it is missing."""
        column = cls(name, np.array([*cells, None], dtype=object)[codes], **fields)
        # A cached property keeps its value among the attributes, so filling that in spares computing it.
        vars(column).update(distinct=(codes, list(cells)), missing=codes < 0)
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

    @functools.cached_property
    def lines(self) -> str:
        """The distinct texts, one to a line. One search of this is far quicker than a look at each text."""
        return "\n".join(self.texts)

    @property
    def is_text(self) -> bool:
        """Whether the cells are Python objects. Most are text, but numbers may stand among them."""
        return self.values.dtype.kind == "O"

    @property
    def expected(self) -> str:
        """What each cell should be, as a message says it."""
        return _EXPECTED.get(self.spelling.kind or "", "a number")

    def cell(self, row: int) -> Any:
        return self.values[row : row + 1].tolist()[0]

    def take(self, rows: Rows) -> "Column":
        written = self.written
        if written is not None:
            written = written[rows if isinstance(rows, slice) else np.arange(len(written))[rows]]
        return Column(self.name, self.values[rows], self.categorical, self.order, self.spelling, written)

    def spelled(self, spelling: Spelling) -> "Column":
        """Return the same cells under other conventions."""
        return self if spelling == self.spelling else self._with_same_cells(self.name, spelling)

    def renamed(self, name: str) -> "Column":
        return self if name == self.name else self._with_same_cells(name, self.spelling)

    def as_written(self) -> "Column":
        """Return the cells as text, as the file has them: 1.50 keeps its zero, and NA is not missing."""
        spelling = replace(self.spelling, kind=None, zone=None)
        if self.written is not None:
            values = self.values if self.is_text else read_series(self.name, self.written).values
            return Column(self.name, values, spelling=spelling)
        return Column.of_distinct(self.name, *self.labels(), spelling=spelling)

    def labels(self) -> tuple[IntArray, list[str]]:
        """Return each row's position among the distinct labels (-1 where missing), and those labels."""
        codes, cells = self.distinct
        labels = [label_of(cell) for cell in cells]
        if len(set(labels)) == len(labels):
            return codes, labels
        merged, kept = pd.factorize(np.array(labels, dtype=object))
        return np.append(merged, -1)[codes], kept.tolist()

    def numbers(self, *, strict: bool = True, finite: bool = True) -> FloatArray:
        """Return the cells as float64, with NaN where missing. A word is an error if ``strict``, and otherwise NaN."""
        if self.values.dtype.kind in "biuf":
            values: FloatArray = self.values.astype(np.float64, copy=False)
        else:
            values = self._parsed_numbers
            if strict:
                self.refuse(self.strays(np.isnan(values)), self.expected)
        if self.spelling.na:
            precision = self.values.dtype if self.values.dtype.kind == "f" else np.float64
            values = np.where(np.isin(values, np.array(self.spelling.missing_numbers, precision)), np.nan, values)
        if finite:
            self.refuse(np.flatnonzero(np.isinf(values)), "a finite number")
        return values

    def dates(self, *, strict: bool = True) -> AnyArray:
        """Return the cells as ``datetime64[us]``, with NaT where missing."""
        if self.values.dtype.kind == "M":
            if not self.spelling.na:
                return self.values
            marks = parse_moments(self.spelling.na, self.spelling.date_order or "dmy")[0]
            return np.where(np.isin(self.values, marks), np.datetime64("NaT", "us"), self.values)
        if strict:
            self.refuse(self.strays(np.isnat(self._parsed_dates)), "a date such as 2024-03-31")
        return self._parsed_dates

    def seconds(self, *, strict: bool = True) -> FloatArray:
        """Return dates as seconds since 1970, with NaN where missing."""
        return (self.dates(strict=strict) - np.datetime64(0, "us")) / np.timedelta64(1, "s")

    def vectors(self) -> AnyArray:
        """Return the cells as rows of float32. Text is read as JSON."""
        if self.values.ndim == 2:
            return self.values
        cells = np.fromiter([*map(parse_vector, self.texts), None], object)[self.distinct[0]]
        self.refuse(self.strays(pd.isna(cells)), "a list of numbers")
        return _stacked(self.name, cells)

    def words(self) -> AnyArray:
        """Return the cells as objects, with text in one form and None for each mark of a missing cell."""
        return self.tidied().values

    def tidied(self) -> "Column":
        """Return the column whose values are the ``words``."""
        fields: dict[str, Any] = {"categorical": self.categorical, "order": self.order, "spelling": self.spelling}
        if self.values.ndim == 2:
            return Column(self.name, self.native(), **fields)
        codes, cells = self.distinct
        if self.values.dtype.kind == "M":
            cells = [str(cell) for cell in cells]
        missing_numbers, word = self.spelling.missing_numbers, self.spelling.word
        tidy = [word(cell) if type(cell) is str else cell for cell in cells]
        if missing_numbers:
            tidy = [None if cell in missing_numbers else cell for cell in tidy]
        if self.is_text and tidy == cells:
            column = Column(self.name, self.values, **fields)
            vars(column)["distinct"] = self.distinct
            return column
        merged, kept = pd.factorize(np.array(tidy, dtype=object))
        return Column.of_distinct(self.name, np.append(merged, -1)[codes], kept.tolist(), **fields)

    def among(self, levels: Collection[str], *, adding: bool = False) -> "tuple[Column, list[str]]":
        """Match the words with known levels, and return those that match none too.

        A word takes the spelling of the one level from which it differs only in case or form. One that matches none and
        is a usual mark such as NA counts as missing, unless we are ``adding`` levels.
        """
        codes, cells = self.distinct
        unseen = [at for at, cell in enumerate(cells) if label_of(cell) not in levels]
        if not unseen:
            return self, []
        levels_by_key: dict[Hashable, list[str]] = {}
        for level in levels:
            levels_by_key.setdefault(self.spelling.key(level), []).append(level)
        cells, unknown = [*cells, None], []
        for at in unseen:
            label = label_of(cells[at])
            matches = levels_by_key.get(self.spelling.key(label), [])
            is_mark = not adding and (label in MISSING_MARKS or label in SPREADSHEET_ERRORS)
            if len(matches) == 1:
                cells[at] = matches[0]
            elif is_mark or (self.spelling.kind != "text" and self.spelling.is_missing(label)):
                cells[at] = None
            else:
                unknown.append(label)
        return replace(self, values=np.array(cells, dtype=object)[codes], written=None), unknown

    def strays(self, unread: BoolArray) -> IntArray:
        """Return those of the ``unread`` rows that hold something other than a spelling of "missing"."""
        is_numeric = self.values.dtype.kind in "biuf" and self.spelling.kind == "number"
        if is_numeric or (self.values.dtype.kind == "M" and self.spelling.kind == "date") or not unread.any():
            return np.empty(0, np.intp)
        rows = np.flatnonzero(unread & ~self.missing)
        part = Column(self.name, self.values[rows], spelling=self.spelling)
        is_stray = np.array([not self.spelling.is_missing(text) for text in part.texts], dtype=bool)
        if self.spelling.missing_numbers:
            is_stray &= ~np.isin(self.spelling.numbers(part.texts), self.spelling.missing_numbers)
        return rows[is_stray[part.distinct[0]]]

    def refuse(self, rows: IntArray, wanted: str) -> None:
        """Raise an error about the first of the rows, if there are any."""
        if len(rows):
            raise RowError("", rows[0], self.name, f" holds {self.cell(rows[0])!r}, not {wanted}.")

    def native(self) -> Any:
        """Return the values in a form that pandas holds and that reads back the same. Times keep type and zone."""
        kind, zone = self.spelling.kind, self.spelling.zone
        if self.values.ndim == 2:
            pairs = zip(self.values, self.missing, strict=True)
            return np.fromiter((None if is_missing else vector for vector, is_missing in pairs), object)
        if self.values.dtype.kind == "M" and zone:
            return pd.DatetimeIndex(self.values, tz="UTC").tz_convert(zone).array
        if kind in ("time", "duration") and not self.is_text:
            spans = pd.to_timedelta(np.round(self.values * 1e6), "us")
            if kind == "duration":
                return spans.to_numpy()
            return np.where(self.missing, None, (pd.Timestamp(0) + spans).time)
        return self.values

    def shown(self) -> AnyArray:
        """Return what ``native`` does, but always as an array, in which dates are in UTC."""
        return self.values if self.values.dtype.kind == "M" else np.asarray(self.native())

    def _with_same_cells(self, name: str, spelling: Spelling) -> "Column":
        """Finding the distinct cells of a long column is slow, so the copy keeps them."""
        column = Column(name, self.values, self.categorical, self.order, spelling, self.written)
        known = (
            ["missing", "distinct", "texts"] if spelling.decimal == self.spelling.decimal else ["missing", "distinct"]
        )
        vars(column).update({key: vars(self)[key] for key in known if key in vars(self)})
        return column

    @functools.cached_property
    def _parsed_numbers(self) -> FloatArray:
        codes, cells = self.distinct
        values = np.append(self.spelling.numbers(self.texts), np.nan)
        given = [at for at, cell in enumerate(cells) if isinstance(cell, bool | float)]
        values[given] = [cells[at] for at in given]
        return values[codes]

    @functools.cached_property
    def _parsed_dates(self) -> AnyArray:
        return np.append(self.spelling.moments(self.texts), np.datetime64("NaT", "us"))[self.distinct[0]]


@dataclass(frozen=True, eq=False)
class Source:
    """The file, or the batch of a file, that a table came from. It serves messages and writing the table back."""

    name: str
    # Every filled row below the header as it was written, including those that were set aside, such as totals.
    cells: "pl.DataFrame"
    # The number of each of those rows, as an editor or a spreadsheet shows it.
    row_numbers: IntArray
    # The positions among the cells of the rows that are not data.
    set_aside: Sequence[int] = ()
    # The header's cells as they were typed, which may be empty or repeat. A file without a header has none.
    titles: Sequence[str] = ()
    # The rows above the header, such as a title.
    preamble: Sequence[Sequence[str]] = ()
    # The names in the lower row of a header, and the columns that they stand for.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # What the format says of some columns, such as that their numbers have a decimal point.
    declared: Mapping[str, Spelling] = field(default_factory=dict)
    # What the user has said about the spelling of all columns.
    given: Spelling = Spelling()  # noqa: RUF009 (it is frozen)
    # This is true of formats such as Parquet, which tell text from numbers and have a null of their own.
    is_typed: bool = False
    # Semicolons come from places where 1.234 may mean a thousand.
    dot_may_mean_thousands: bool = False
    # These place the cells in a workbook. Rows and columns count from 1.
    path: Path | None = None
    sheet: str | None = None
    header_row: int = 0
    sheet_columns: Mapping[str, int] = field(default_factory=dict)
    # All batches of a file share these two, so that they are read alike and a remark is made only once.
    settled: dict[str, Spelling] = field(default_factory=dict)
    remarks: set[Hashable] = field(default_factory=set)

    @property
    def has_header(self) -> bool:
        return bool(self.titles)


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length, by name. The columns of a bare array are called x0, x1..., and it is not ``named``."""

    columns: dict[str, Column]
    rows: int
    named: bool = True
    # A table that was read from a file knows the position of each of its rows among the source's cells.
    source: Source | None = None
    positions: IntArray = field(default_factory=lambda: np.empty(0, np.intp))

    def __getitem__(self, name: Any) -> Column:
        return self.columns[self.find(name)]

    @property
    def name(self) -> str:
        """What a message calls the table."""
        return self.source.name if self.source else "The table"

    def has(self, name: str) -> bool:
        """Tell whether a name means any column, as ``find`` takes it."""
        return bool(self._matches(name, self.columns)) if self.source else name in self.columns

    def find(self, name: Any, among: Collection[str] | None = None) -> str:
        """Return the column that a name means. In a file, letter case and spacing need not match."""
        names = self.columns if among is None else among
        if self.source is None:
            return find_column(name, names, self.named)
        name, file = str(name), self.source.name
        if name not in names and (count := self.source.titles.count(name)) > 1:
            raise InputError(f"{file}: {count} columns are named {name!r}. Rename them, or say {f'{name}.1'!r}.")
        matches = self._matches(name, names)
        if len(matches) > 1:
            raise InputError(f"{file}: {name!r} could mean any of the columns {listed(matches)}. Spell it exactly.")
        if not matches:
            raise InputError(
                f"{file} has no column {name!r}.{suggestion(name, names)} Its columns are {listed(self.columns)}."
            )
        return matches[0]

    def select(self, names: Iterable[str]) -> "Table":
        return replace(self, columns={column.name: column for column in map(self.__getitem__, names)})

    def drop(self, names: Iterable[str]) -> "Table":
        dropped = set(map(self.find, names))
        return self.select(name for name in self.columns if name not in dropped)

    def take(self, rows: Rows) -> "Table":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        if isinstance(rows, slice):
            count = len(range(self.rows)[rows])
        else:
            chosen: AnyArray = np.asarray(rows)
            count = int(chosen.sum()) if chosen.dtype == bool else len(chosen)
        return Table(columns, count, self.named, self.source, self.positions[rows] if self.source else self.positions)

    def spelled(self, spellings: Mapping[str, Spelling]) -> "Table":
        """Return the table whose named columns are spelled in these ways."""
        columns = {name: column.spelled(spellings.get(name, column.spelling)) for name, column in self.columns.items()}
        return replace(self, columns=columns)

    def renamed(self, names: Iterable[str]) -> "Table":
        """Return the table with a new name for each column, in order."""
        pairs = zip(names, self.columns.values(), strict=True)
        return replace(self, columns={name: column.renamed(name) for name, column in pairs}, named=True)

    def matched(self, names: Sequence[str], required: Collection[str]) -> "Table":
        """Return a file's columns under the ``names`` of a model's columns, of which only some may be ``required``."""
        if self.source and not self.source.has_header and len(self.columns) == len(names):
            if list(self.columns) != list(names) and "no header" not in self.source.remarks:
                warn_caller(f"{self.source.name} has no header, so its columns are taken to be {listed(names)}.")
                self.source.remarks.add("no header")
            return self.renamed(names)
        # A column that has one of the names exactly cannot also stand in for another.
        spare = self.columns.keys() - names
        columns = {}
        for name in names:
            if name in self.columns:
                columns[name] = self.columns[name]
            elif name in required or len(self._matches(name, spare)) == 1:
                candidates = [each for each in self.columns if each in spare]
                columns[name] = self.columns[self.find(name, candidates)].renamed(name)
        return replace(self, columns=columns)

    def row_number(self, row: int) -> int:
        """Return what the file calls a row, or its position if there is no file."""
        return int(self.source.row_numbers[self.positions[row]]) if self.source else int(row)

    def place(self, row: int, column: str | None = None) -> str:
        """Name a row or a cell, to start a message."""
        start = f"{self.source.name}, row" if self.source else "Row"
        return f"{start} {self.row_number(row)}" + ("" if column is None else f", column {column!r}")

    @contextlib.contextmanager
    def locating(self, start: int = 0) -> Iterator[None]:
        """Make an error that counts rows from 0 at ``start`` name the file and its own row instead."""
        try:
            yield
        except RowError as error:
            if self.source is None or start + error.row >= self.rows:
                raise
            raise InputError(str(error.renumbered(self.row_number(start + error.row), self.source.name))) from None

    def to_frame(self, index: pd.Index | None = None) -> pd.DataFrame:
        """Return a pandas frame, whose ``attrs`` remember how the cells were spelled."""
        cells = {name: _for_pandas(column) for name, column in self.columns.items()}
        # Copying each column spares pandas from gathering them into blocks, which is several times slower.
        copies = {name: each.copy() for name, each in cells.items()}
        frame = pd.DataFrame(copies, index=pd.RangeIndex(self.rows) if index is None else index, copy=False)
        spellings = {name: column.spelling for name, column in self.columns.items()}
        non_default = {name: spelling for name, spelling in spellings.items() if spelling != Spelling(spelling.kind)}
        frame.attrs[_ATTRS_KEY] = export_spellings(non_default)
        return frame

    def _matches(self, name: str, names: Collection[str]) -> list[str]:
        aliases = self.source.aliases if self.source else {}
        matches = matching_columns(name, names) or [aliases[each] for each in matching_columns(name, aliases)]
        return [each for each in matches if each in names]


def to_table(X: Data, only: Iterable[str] | None = None, vectors: Collection[str] = ()) -> Table:
    """Make a table of a data frame, a dict of columns, one record, a list of records, or a 2-D array.

    Named columns that are not among ``only`` are left unread. In a record, the columns ``vectors`` hold a list each.
    """
    if isinstance(X, Table):
        return X
    if sparse.issparse(X):
        raise TypeError("Sparse input is not a table. The KNeighbors estimators take sparse matrices.")
    wanted = None if only is None else set(only)
    if (record := as_record(X, wanted, vectors)) is not None:
        return Table({name: read_column(name, [cell]) for name, cell in record.items()}, 1)
    if isinstance(X, pd.DataFrame) and not X.columns.is_unique:
        X = X.set_axis(unique_names(list(map(str, X.columns))), axis="columns")
    frame = native_frame(X)
    if frame is None:
        return _read_array(X)
    fields = (each for name in frame.columns for each in _fields(str(name), frame.get_column(name)))
    columns = {name: read_series(name, cells) for name, cells in fields if wanted is None or name in wanted}
    remembered = X.attrs.get(_ATTRS_KEY) if isinstance(X, pd.DataFrame) else None
    if remembered:
        for name, spelling in restore_spellings(remembered).items():
            if name in columns:
                own = columns[name].spelling
                columns[name] = columns[name].spelled(replace(spelling, kind=own.kind, zone=own.zone))
    return Table(columns, len(frame))


def native_frame(X: Any) -> nw.DataFrame[Any] | None:
    """Return ``X`` as a frame of its own library, or None if it is an array. Dicts and records become pandas."""
    if isinstance(X, Mapping) and as_record(X, None) is not None:
        X = [X]
    if isinstance(X, list) and X and isinstance(X[0], Mapping | pd.Series):
        records = [flat_record(each) for each in X]
        names = dict.fromkeys(name for record in records for name in record)
        X = {name: [record.get(name) for record in records] for name in names}
    if isinstance(X, Mapping):
        X = pd.DataFrame({name: _for_constructor(cells) for name, cells in X.items()})
    frame = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(frame, nw.Series):
        return frame.to_frame()
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, nw.DataFrame) else None


def library_of(table: Data) -> str:
    """The library whose tables the caller uses: pandas, unless ``table`` is from polars or Arrow."""
    frame = nw.from_native(table, pass_through=True)
    name = str(frame.implementation) if isinstance(frame, nw.DataFrame | nw.LazyFrame) else "pandas"
    return name if name in LIBRARIES else "pandas"


def native_table(columns: Mapping[str, AnyArray], library: Any) -> Any:
    """A table of that library, which shares no memory with ``columns``."""
    if library == "pandas":
        return pd.DataFrame(columns, copy=True)
    frame = nw.from_dict({name: _of_one_type(values) for name, values in columns.items()}, backend=library)
    return frame.with_columns(nw.selectors.by_dtype(nw.Float64, nw.Float32).fill_nan(None)).to_native()


def _of_one_type(values: AnyArray) -> Any:
    """A column of polars or Arrow has one type, so mixed cells become text."""
    if values.dtype.kind != "O":
        return values.copy()
    is_mixed = len({type(cell) for cell in values if cell is not None}) > 1
    return [label_of(cell) if is_mixed and cell is not None else cell for cell in values]


def as_record(X: Any, wanted: Collection[str] | None, vectors: Collection[str] = ()) -> dict[str, Any] | None:
    """Return the wanted cells of ``X`` if it is one row: a dict of single values and ``vectors``, or a frame's row."""
    if wanted is not None and isinstance(X, pd.Series):
        # The index of a lone column may happen to hold numbers that name columns too.
        is_row = str(X.name) not in wanted and any(str(name) in wanted for name in X.index[:10_000])
        X = dict(X.items()) if is_row and X.index.is_unique else X
    elif wanted is not None and isinstance(X, tuple) and hasattr(X, "_asdict"):
        X = X._asdict()
    if not isinstance(X, Mapping):
        return None
    cells = {name: cell for name, cell in flat_record(X).items() if wanted is None or name in wanted}
    for name, cell in cells.items():
        # A list beside single values is a column, over which the single values repeat.
        if type(cell) not in (str, float, int) and _depth(cell) > (1 if name in vectors else 0):
            return None
    return cells or None


def flat_record(record: Any, prefix: str = "") -> dict[str, Any]:
    """Return a record's cells by name. Those of a record within it are called ``outer.inner``."""
    cells: dict[str, Any] = {}
    for name, cell in record.items():
        if isinstance(cell, dict) and cell:
            cells |= flat_record(cell, f"{prefix}{name}.")
        else:
            cells[f"{prefix}{name}"] = cell
    return cells


def read_series(name: str, cells: Any) -> Column:
    """Make a column of a series of pandas, polars or Arrow."""
    series = nw.from_native(cells, series_only=True)
    if isinstance(getattr(series.to_native(), "dtype", None), pd.ArrowDtype):
        # Pandas supports only some of the Arrow types that it wraps, so Arrow is asked directly.
        series = nw.from_native(series.to_native().array.__arrow_array__(), series_only=True)
    dtype = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        moments = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return read_column(name, moments).spelled(Spelling("date", zone=known_zone(dtype.time_zone)))
    if dtype in (nw.Categorical, nw.Enum):
        values = read_column(name, series.to_list()).values
        return Column(name, values, categorical=True, order=_order_of(series))
    if dtype in (nw.Int128, nw.UInt128) or (dtype in (nw.Int64, nw.UInt64) and _has_long_integers_and_gaps(series)):
        return read_column(name, series.to_list())
    return read_column(name, series.to_numpy())


def read_column(name: str, cells: Any) -> Column:
    """Make a column of a flat array or a list of cells."""
    values = cells if isinstance(cells, np.ndarray) else np.fromiter(cells, dtype=object)
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported, in column {name!r}.")
    if values.dtype.kind == "M":
        return Column(name, values.astype("datetime64[us]", copy=False), spelling=Spelling("date"))
    if values.dtype.kind == "m":
        return Column(name, values / np.timedelta64(1, "s"), spelling=Spelling("duration"))
    if values.dtype.kind in "biuf" and values.ndim == 1:
        return Column(name, values)
    if values.ndim == 2:
        return Column(name, _stacked(name, values))
    try:
        codes, distinct = pd.factorize(values.astype(object, copy=False))
    except (TypeError, ValueError):  # Lists cannot be hashed.
        return Column(name, _stacked(name, values))
    if len(distinct) and all(type(cell) is str and cell and not cell.isspace() for cell in distinct):
        return Column.of_distinct(name, codes, distinct.tolist())
    return _read_objects(name, codes, distinct)


def label_of(cell: object) -> str:
    """Return a cell as a category's label. 3, 3.0 and "3" are one label, as a gap turns integers into floats."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def unique_names(names: Sequence[str]) -> list[str]:
    """Number the names that repeat: two columns called x become x.1 and x.2, so that neither passes for x."""
    counts, taken = Counter(names), set(names)
    last: Counter[str] = Counter()
    unique = []
    for name in names:
        numbered = name
        while counts[name] > 1 and numbered in taken:
            last[name] += 1
            numbered = f"{name}.{last[name]}"
        taken.add(numbered)
        unique.append(numbered)
    return unique


def find_column(name: Any, names: Collection[str], named: bool) -> str:
    """Return the name of the column that a caller means, or raise an error that suggests one."""
    key = f"x{name}" if not named and isinstance(name, numbers.Integral) else str(name)
    if key not in names:
        raise ValueError(f"The table has no column {key!r}.{suggestion(key, names)}")
    return key


def matching_columns(name: str, names: Collection[str]) -> list[str]:
    """Return the names that equal ``name`` or, failing that, those that differ only in letter case and spacing."""
    if name in names:
        return [name]
    same_letters = [each for each in names if folded(each) == folded(name)]
    return same_letters or [each for each in names if _squeezed(each) == _squeezed(name)]


def suggestion(name: str, names: Iterable[str]) -> str:
    """Return a sentence that offers the closest of ``names``, or nothing if none is close."""
    squeezed = {_squeezed(each): each for each in names}
    close = get_close_matches(_squeezed(name), squeezed, n=1)
    return f" Did you mean {squeezed[close[0]]!r}?" if close else ""


def _squeezed(name: str) -> str:
    return re.sub(r"^#|[\s_.-]+", "", folded(name))


def _read_array(X: Any) -> Table:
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


def _read_objects(name: str, codes: IntArray, distinct: AnyArray) -> Column:
    """Make a column of Python objects, which holds times or floats if all of them are such."""
    present = [cell for cell in distinct if not isinstance(cell, str) or cell.strip()]
    spelling = Spelling()
    for types, typed in _SPELLINGS_OF_TYPES.items():
        if present and all(isinstance(cell, types) for cell in present):
            spelling = typed
    cells = np.array([*(_plain(cell, is_mixed=spelling.kind is None) for cell in distinct), None], dtype=object)
    if spelling.kind == "date":
        zone = getattr(present[0], "tzinfo", None)
        return Column(name, cells.astype("M8[us]")[codes], spelling=Spelling("date", zone=zone and known_zone(zone)))
    types_present = set(map(type, cells))
    if float in types_present and types_present <= {int, float, type(None)}:
        cells = cells.astype(np.float64)
    return Column(name, cells[codes], spelling=spelling)


def _plain(cell: Any, is_mixed: bool) -> Any:
    """Return a cell as a string, a boolean, a number, a naive UTC datetime or None. Among others, dates are text."""
    if isinstance(cell, str):
        return str(cell) if cell.strip() else None
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        return pd.Timedelta(cell).total_seconds()
    if isinstance(cell, numbers.Integral):
        return int(cell)
    if isinstance(cell, decimal.Decimal) and abs(cell) >= EXACT_INTEGERS and cell == cell.to_integral_value():
        return int(cell) if cell.is_finite() else float(cell)
    if isinstance(cell, numbers.Real | decimal.Decimal):
        return float(cell)
    if isinstance(cell, datetime.date | np.datetime64 | pd.Period):
        stamp = cell.start_time if isinstance(cell, pd.Period) else pd.Timestamp(cell)
        return str(stamp) if is_mixed else stamp.to_datetime64().astype("datetime64[us]").item()
    if isinstance(cell, datetime.time):
        return cell.hour * 3600 + cell.minute * 60 + cell.second + cell.microsecond / 1e6
    return str(cell)


def _stacked(name: str, cells: AnyArray) -> AnyArray:
    """Return lists of numbers as rows of float32. A missing list is all NaN."""
    present = [row for row, cell in enumerate(cells) if not (pd.api.types.is_scalar(cell) and pd.isna(cell))]
    first_list = next((row for row in present if not pd.api.types.is_scalar(cells[row])), None)
    width = 1 if first_list is None else max(1, len(cells[first_list]))
    vectors = np.full((len(cells), width), np.nan, np.float32)
    for row in present:
        try:
            vector = np.asarray(cells[row], np.float32)
            (length,) = vector.shape
        except (TypeError, ValueError):
            # Among single values it is the list that is out of place.
            culprit = first_list if first_list is not None and pd.api.types.is_scalar(cells[row]) else row
            wanted = "each argument must be a string, a number, a boolean or a date, or every one a list of numbers."
            raise RowTypeError("", culprit, name, f" holds a {type(cells[culprit]).__name__}: {wanted}") from None
        if length != width:
            raise RowError("", row, name, f" holds a list of {length} numbers, not {width}.")
        vectors[row] = vector
    is_broken = ~(np.isfinite(vectors).all(axis=1) | np.isnan(vectors).all(axis=1))
    if is_broken.any():
        raise RowError("", int(is_broken.argmax()), name, " holds a list with a number that is not finite.")
    return vectors


def _fields(name: str, series: nw.Series[Any]) -> Iterator[tuple[str, nw.Series[Any]]]:
    """Yield the column itself or, for a column of records, a column called ``outer.inner`` for each field."""
    dtype = series.dtype
    if isinstance(dtype, nw.Struct):
        for inner in dtype.fields:
            yield from _fields(f"{name}.{inner.name}", series.struct.field(inner.name))
    else:
        yield name, series


def _order_of(series: nw.Series[Any]) -> tuple[str, ...] | None:
    if not nw.is_ordered_categorical(series):
        return None
    return tuple(label_of(_plain(level, is_mixed=False)) for level in series.cat.get_categories().to_list())


def _has_long_integers_and_gaps(series: nw.Series[Any]) -> bool:
    """NumPy would turn such a column into floats, in which neighbouring integers become one."""
    return 0 < series.null_count() < len(series) and max(int(series.max()), -int(series.min())) >= EXACT_INTEGERS


def _depth(cell: Any) -> int:
    return 1 + _depth(next(iter(cell), None)) if pd.api.types.is_list_like(cell) else 0


def _for_constructor(cells: Any) -> Any:
    """Prepare one column for ``pd.DataFrame``, which refuses a matrix and makes floats of integers beside None."""
    if getattr(cells, "ndim", 1) > 1:
        return list(cells)
    if isinstance(cells, list) and any(type(cell) is int and abs(cell) >= EXACT_INTEGERS for cell in cells):
        return np.fromiter(cells, object)
    return cells


def _for_pandas(column: Column) -> Any:
    """Return a typed column in the form that a user of pandas expects."""
    if column.order is not None:
        return pd.Categorical.from_codes(*column.labels()).set_categories(column.order, ordered=True)
    if column.categorical:
        return pd.Categorical(column.values)
    if column.spelling.kind == "boolean" and column.values.dtype.kind == "f":
        return np.where(column.missing, np.array(None), column.values == 1)
    if column.spelling.kind == "number" and column.is_text:  # These are long integers, perhaps with gaps.
        return pd.array(column.values, dtype="Int64") if _fit_64_bits(column) else column.values
    if column.is_text and "distinct" in vars(column):
        # Pandas converts each string that it is given, so it is given each only once.
        codes, cells = column.distinct
        return pd.Series(np.array([*cells, None], dtype=object)).array.take(codes)
    return column.native()


def _fit_64_bits(column: Column) -> bool:
    return all(-(2**63) <= cell < 2**63 for cell in column.distinct[1])
