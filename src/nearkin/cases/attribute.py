"""One column of a case base: how its cells are compared with a query, filtered and changed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._errors import warn_caller
from nearkin.cases.similarity import GRADED, Measure, checked, shortfall, word_overlap, words_of
from nearkin.data.reader import Reader
from nearkin.data.table import Column, label_of, read_column

KINDS = ("number", "date", "ordered", "category", "text", "open")
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True, eq=False)
class Attribute:
    """A column with its declared kind, its measure (None for the kind's usual one) and its weight.

    An "open" column had too few values to judge, so its kind and range follow the cases as they come. Otherwise
    ``spread`` is the range when the case base was made, and a later case cannot change another's score.
    """

    column: Column
    declared: str
    given: Measure | None = None
    weight: float = 1.0
    spread: float | None = None

    @property
    def name(self) -> str:
        return self.column.name

    @functools.cached_property
    def kind(self) -> str:
        if self.declared != "open":
            return self.declared
        if self.column.values.dtype.kind == "M":
            return "date"
        is_numeric = not np.isnan(self.column.numbers(strict=False)[~self.column.missing]).any()
        return "number" if is_numeric and not self.column.missing.all() else "category"

    @property
    def has_order(self) -> bool:
        return self.kind in ("number", "date", "ordered")

    @property
    def is_graded(self) -> bool:
        return self.has_order and self.measure.kind in GRADED

    @functools.cached_property
    def measure(self) -> Measure:
        return self.given or Measure("linear" if self.has_order else "text" if self.kind == "text" else "equal")

    @functools.cached_property
    def positions(self) -> FloatArray:
        """The cells on a line: numbers, days or ranks. NaN where there is none."""
        return self._positions_of(self.column)

    @functools.cached_property
    def range(self) -> float:
        present = self.positions[~np.isnan(self.positions)]
        if self.kind == "ordered":
            return len(self.column.order or ()) - 1.0
        return float(np.ptp(present)) if len(present) else 0.0

    @property
    def scale(self) -> float:
        """The difference at which a graded similarity reaches 0."""
        return self.measure.detail or self.spread or self.range

    def asked(self, value: object) -> object:
        """A query's value as the cases spell it, or None if it is missing. An unseen category gets a warning."""
        given = read_column(self.name, [value])
        if given.missing[0] or (self.has_order and self._is_gap(given)):
            return None
        if self.kind in ("number", "date") or self.measure.kind not in ("equal", *GRADED):
            return value
        matched, unseen = given.among({*self._labels[1], *(self.column.order or ())})
        if unseen and self.declared != "open":
            warn_caller(f"Column {self.name!r}: no case has {unseen[0][:60]!r}.")
        return value if matched is given or matched.missing[0] else matched.cell(0)

    def closeness(self, asked: object) -> FloatArray:
        """Each case's similarity to ``asked``, NaN for a missing cell. A graded one runs on below 0."""
        kind = self.measure.kind
        if (change := self.change(asked)) is not None:
            return 1 - (np.abs(change) / self.scale if self.scale else np.sign(np.abs(change)))
        if kind == "callable":
            function, source = self.measure.detail, f"the function for {self.name!r}"
            asked = self._as_cells([asked]).cell(0)
            return self._per_cell(lambda held: checked(function(asked, held), f"{source} at ({asked!r}, {held!r})"))
        if kind == "equal" and self.has_order and (position := self.position(asked)) is not None:
            return np.where(self.column.missing, np.nan, self.positions == position)
        label = label_of(read_column(self.name, [asked]).cell(0))
        codes, labels = self._labels
        if kind == "text":
            words = words_of(label)
            scores = [word_overlap(words, held) if words else float(text == label) for text, held in self._words]
        else:
            scores = list(map(self.measure.between_labels(label), labels))
        return np.array([*scores, np.nan])[codes]

    def change(self, asked: object) -> FloatArray | None:
        """Under a graded measure, the change that would make each case meet ``asked``; otherwise None."""
        if not self.is_graded or (position := self.position(asked)) is None:
            return None
        return shortfall(self.measure.kind, position, self.positions)

    def position(self, value: object) -> float | None:
        """A value's place on the line, or None for a word that is compared by name: "rotary" among cylinders."""
        position = float(self._positions_of(self._read([value]))[0])
        if not np.isnan(position):
            # In a float32 column, 0.1 must equal the cell that was typed as 0.1.
            return float(np.float32(position)) if self._is_single and abs(position) < 1e38 else position
        if self.kind == "ordered" or label_of(value) in self._labels[1]:
            return None
        wanted = "dates such as 2024-03-31" if self.kind == "date" else "numbers"
        raise ValueError(f"Column {self.name!r} holds {wanted}; got {value!r}.")

    def passes(self, condition: Any) -> BoolArray:
        """The cases that meet a value, any of a list of values, a (low, high) range, or a function of the cell."""
        if callable(condition):
            return self._per_cell(lambda cell: bool(condition(cell))) == 1
        if isinstance(condition, tuple) and self.has_order:
            ends: list[Any] = [np.nan if end is None else self.position(end) for end in condition]
            if len(ends) != 2 or None in ends:
                raise ValueError(f"A range for {self.name!r} is (low, high), None for an open end; got {condition!r}.")
            return ~(np.isnan(self.positions) | (self.positions < ends[0]) | (self.positions > ends[1]))
        is_many = isinstance(condition, set | frozenset) or np.ndim(condition) > 0
        given = list(condition) if is_many else [condition]
        values = read_column(self.name, given)
        if self.kind in ("category", "ordered"):
            given = values.among(self._labels[1])[0].values.tolist()
        exact = replace(self, given=Measure("equal"))
        passed = self.column.missing & values.missing.any()
        for value in (
            each for each, is_missing in zip(given, values.missing, strict=True) if not is_missing and each is not None
        ):
            passed |= exact.closeness(value) == 1
        return passed

    def taking(self, rows: IntArray) -> "Attribute":
        return replace(self, column=self.column.take(rows))

    def appending(self, cells: list[object]) -> "Attribute":
        """The attribute with more cases, whose cells must suit its kind."""
        old, new = self.column.values, self._as_cells(cells, strict=True)
        if new.missing.all() and old.dtype.kind in "fM":
            values = np.concatenate([old, np.full(len(new.values), None).astype(old.dtype)])
        elif old.dtype.kind == new.values.dtype.kind or {old.dtype.kind, new.values.dtype.kind} <= {"i", "f"}:
            values = np.concatenate([old, new.values])
        else:
            values = compact(read_column(self.name, np.concatenate([old.astype(object), new.values.astype(object)])))
        return replace(self, column=replace(self.column, values=values))

    @property
    def _is_single(self) -> bool:
        return self.column.values.dtype == np.float32 and self.kind == "number"

    def _read(self, cells: list[object]) -> Column:
        """New cells, under the conventions of the stored ones."""
        column, spelling = read_column(self.name, cells), self.column.spelling
        if self.kind not in ("number", "date"):
            return column
        fitted = spelling if spelling.kind != "text" else replace(spelling, kind="number")
        return Reader(like={self.name: fitted}).settle(column, "date" if self.kind == "date" else "number")

    def _is_gap(self, given: Column) -> bool:
        label = label_of(given.cell(0))
        return self.kind != "ordered" and self.column.spelling.is_missing(label) and label not in self._labels[1]

    def _as_cells(self, cells: list[object], *, strict: bool = False) -> Column:
        """Values in the form that the stored cells have, so that "4" and 4 do not mingle in one column."""
        given = self._read(cells) if self.declared != "open" else read_column(self.name, cells)
        if self.declared in ("category", "ordered") and self.column.is_text:
            given = given.among({*self._labels[1], *(self.column.order or ())})[0]
        if self.has_order and self.declared != "open":
            for cell in given.distinct[1] if given.is_text else cells:
                if not pd.isna(cell) and self.position(cell) is None and self.kind == "ordered" and strict:
                    raise ValueError(
                        f"Column {self.name!r} holds one of {list(self.column.order or ())}; got {cell!r}."
                    )
        stored = self.column.values
        if stored.dtype.kind == "O" and isinstance(next(iter(stored[~self.column.missing][:1]), None), str):
            return Column(self.name, self._as_text(given))
        if self.declared == "date":
            return Column(self.name, given.dates())
        if self._is_single and self.declared == "number" and not (np.abs(given.numbers()) > 1e38).any():
            return Column(self.name, given.numbers().astype(np.float32))
        if self.declared == "number" and any(isinstance(cell, str) for cell in given.distinct[1]):
            return Column(self.name, given.numbers())
        return Column(self.name, compact(given))

    def _as_text(self, given: Column) -> AnyArray:
        """Cells as text that the stored cells' spelling reads rightly."""
        codes, labels = given.labels()
        texts, spelling = np.array([*labels, None], dtype=object)[codes], self.column.spelling
        if self.declared not in ("number", "date"):
            return texts
        meant, read = self._positions_of(given), self._positions_of(Column(self.name, texts, spelling=spelling))
        for row in np.flatnonzero((meant != read) & ~np.isnan(meant)):
            if self.declared == "date":
                texts[row] = f"{given.dates()[row]}Z"
            elif spelling.kind in ("time", "duration"):
                texts[row] = str(pd.Timedelta(seconds=meant[row])).removeprefix("0 days ")
            else:
                texts[row] = label_of(meant[row]).replace(".", spelling.decimal or ".")
        return texts

    def _positions_of(self, column: Column) -> FloatArray:
        if self.kind == "date":
            return column.seconds(strict=False) / _SECONDS_PER_DAY
        if self.kind != "ordered":
            return column.numbers(strict=False)
        ranks = {level: float(rank) for rank, level in enumerate(self.column.order or ())}
        codes, labels = column.labels()
        return np.array([*(ranks.get(label, np.nan) for label in labels), np.nan])[codes]

    def _per_cell(self, function: Callable[[object], float]) -> FloatArray:
        """A function of each cell, called once per distinct value and never for a missing one."""
        codes, cells = self.column.distinct
        return np.array([*map(function, cells), np.nan])[codes]

    @functools.cached_property
    def _labels(self) -> tuple[AnyArray, list[str]]:
        return self.column.labels()

    @functools.cached_property
    def _words(self) -> list[tuple[str, frozenset[str]]]:
        return [(text, words_of(text)) for text in self._labels[1]]


def compact(column: Column) -> AnyArray:
    """A column's cells as a typed array if they are all integers or all booleans."""
    if column.values.dtype.kind == "O" and not column.missing.any():
        types = {type(cell) for cell in column.distinct[1]}
        if types == {bool} or (types == {int} and max(map(abs, column.distinct[1])) < 2**63):
            return column.values.astype(types.pop())
    return column.values
