"""One column's cells, as plain NumPy values."""

import functools
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._errors import RowError, RowTypeError
from nearkin.data.spelling import Spelling, parse_vector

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
