"""How well one cell of a case meets the value that a query asks for, from 0 to 1."""

import functools
import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, FloatArray, IntArray, State
from nearkin._errors import warn_caller
from nearkin.data.inference import UNSPACED
from nearkin.data.reader import Reader
from nearkin.data.spelling import Spelling
from nearkin.data.table import Column, label_of, read_column, suggestion

KINDS = ("number", "date", "ordered", "category", "text", "open")
# Under these measures, similarity falls gradually with the difference between two values.
GRADED = ("linear", "at_least", "at_most")
_NAMES = (*GRADED, "equal", "text", "table", "taxonomy")
_WORD = re.compile(f"[{UNSPACED}]|[^\\W{UNSPACED}]+")
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Measure:
    """A kind of similarity and its detail.

    The detail is a scale or None for the graded kinds, ``{asked: {held: similarity}}`` for a table, each label's path
    from the root for a taxonomy, and the function for a callable.
    """

    kind: str
    detail: Any = None

    def as_argument(self) -> Any:
        """The measure as a user would give it, in plain data that ``read_measure`` reads back."""
        if self.kind == "taxonomy":
            tree: dict[str, Any] = {}
            for path in self.detail.values():
                branch = tree
                for label in path:
                    branch = branch.setdefault(label, {})
            return self.kind, tree
        if self.kind == "callable":
            return self.detail
        return self.kind if self.detail is None else (self.kind, self.detail)

    def between_labels(self, asked: str) -> Callable[[str], float]:
        """The similarity of any label to ``asked``, under equality, a table or a taxonomy."""
        if self.kind == "table":
            return lambda held: self.detail.get(asked, {}).get(held, float(held == asked))
        if self.kind == "taxonomy":
            path = self.detail.get(asked, (asked,))
            return lambda held: _wu_palmer(path, self.detail.get(held, (held,)))
        return lambda held: float(held == asked)


def read_measure(name: str, given: Any) -> Measure:
    """The measure that a user means by a name, a (name, detail) pair, a bare table or a function."""
    if callable(given):
        return Measure("callable", given)
    if isinstance(given, Mapping):
        given = ("table", given)
    kind, detail = given if isinstance(given, tuple | list) and len(given) == 2 else (given, None)
    if not isinstance(kind, str) or kind not in _NAMES:
        raise ValueError(
            f"The similarity of {name!r} must be a function or one of {', '.join(_NAMES)}; "
            f"got {kind!r}.{suggestion(str(kind), _NAMES)}"
        )
    if kind in ("table", "taxonomy"):
        if not isinstance(detail, Mapping):
            raise ValueError(f"The {kind} for {name!r} needs a dict: ({kind!r}, {{...}}); got {detail!r}.")
        return Measure(kind, _read_pairs(name, detail) if kind == "table" else _read_paths(name, detail))
    if detail is None:
        return Measure(kind)
    if kind not in GRADED:
        raise ValueError(f"The similarity {kind!r} of {name!r} takes no argument; got {detail!r}.")
    if not (isinstance(detail, numbers.Real) and 0 < float(detail) < math.inf):
        raise ValueError(f"The scale of {name!r} must be a positive number (days, for dates); got {detail!r}.")
    return Measure(kind, float(detail))


@dataclass(frozen=True, eq=False)
class Attribute:
    """One column of a case base, which compares its cells with a query's value."""

    column: Column
    # This is one of `KINDS`. An "open" column had too few values to judge, so its kind follows the cases as they come.
    declared_kind: str
    # None stands for the usual measure of the kind.
    given_measure: Measure | None = None
    weight: float = 1.0
    # This is the range when the case base was made. It stays fixed, so that no later case changes another's score.
    first_range: float | None = None

    @property
    def name(self) -> str:
        return self.column.name

    @functools.cached_property
    def kind(self) -> str:
        if self.declared_kind != "open":
            return self.declared_kind
        if self.column.values.dtype.kind == "M":
            return "date"
        is_numeric = not np.isnan(self.column.numbers(strict=False)[~self.column.missing]).any()
        return "number" if is_numeric and not self.column.missing.all() else "category"

    @property
    def has_order(self) -> bool:
        return self.kind in ("number", "date", "ordered")

    @property
    def is_graded(self) -> bool:
        """Whether similarity falls gradually with the difference between two values."""
        return self.has_order and self.measure.kind in GRADED

    @functools.cached_property
    def measure(self) -> Measure:
        if self.given_measure is not None:
            return self.given_measure
        if self.has_order:
            return Measure("linear")
        return Measure("text" if self.kind == "text" else "equal")

    @functools.cached_property
    def positions(self) -> FloatArray:
        """Each cell as a number, a count of days or a rank. A missing cell or a word among numbers is NaN."""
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
        return self.measure.detail or self.first_range or self.range

    def query_value(self, value: object) -> object:
        """A query's value as the cases spell it, or None if it is missing. An unseen category gets a warning."""
        given = read_column(self.name, [value])
        if given.missing[0] or (self.has_order and self._means_missing(given)):
            return None
        if self.kind in ("number", "date") or self.measure.kind not in ("equal", *GRADED):
            return value
        matched, unseen = given.among({*self._labels[1], *(self.column.order or ())})
        if unseen and self.declared_kind != "open":
            warn_caller(f"Column {self.name!r}: no case has {unseen[0][:60]!r}.")
        return value if matched is given or matched.missing[0] else matched.cell(0)

    def similarities(self, asked: object) -> FloatArray:
        """Each case's similarity to the value that is ``asked`` for, or NaN for a missing cell.

        A graded similarity goes on falling below 0, so that cases which are all far off can still be ranked.
        """
        kind = self.measure.kind
        if (shortfalls := self.shortfalls(asked)) is not None:
            if self.scale:
                return 1 - np.abs(shortfalls) / self.scale
            # Without a range to divide by, a case scores 1 if it meets the value, and otherwise 0.
            return 1 - np.sign(np.abs(shortfalls))
        if kind == "callable":
            function, source = self.measure.detail, f"the function for {self.name!r}"
            asked = self._as_stored([asked]).cell(0)
            return self._per_cell(lambda held: _checked(function(asked, held), f"{source} at ({asked!r}, {held!r})"))
        if kind == "equal" and self.has_order and (position := self.position(asked)) is not None:
            return np.where(self.column.missing, np.nan, self.positions == position)
        label = label_of(read_column(self.name, [asked]).cell(0))
        codes, labels = self._labels
        if kind == "text":
            words = _words_of(label)
            scores = [_word_overlap(words, held) if words else float(text == label) for text, held in self._words]
        else:
            scores = list(map(self.measure.between_labels(label), labels))
        return np.array([*scores, np.nan])[codes]

    def shortfalls(self, asked: object) -> FloatArray | None:
        """The signed change that would make each case meet ``asked``, or None if the measure is not graded."""
        if not self.is_graded or (position := self.position(asked)) is None:
            return None
        changes = position - self.positions
        if self.measure.kind == "at_least":
            return np.maximum(changes, 0.0)
        if self.measure.kind == "at_most":
            return np.minimum(changes, 0.0)
        return changes

    def position(self, value: object) -> float | None:
        """A value as one of the ``positions``, or None for a word that some case has, like "rotary" among cylinders."""
        position = float(self._positions_of(self._read([value]))[0])
        if not np.isnan(position):
            # In a float32 column, 0.1 must equal the cell that was typed as 0.1.
            return float(np.float32(position)) if self._is_float32 and abs(position) < 1e38 else position
        if self.kind == "ordered" or label_of(value) in self._labels[1]:
            return None
        wanted = "dates such as 2024-03-31" if self.kind == "date" else "numbers"
        raise ValueError(f"Column {self.name!r} holds {wanted}; got {value!r}.")

    def export(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "values": self.column.values,
            "order": self.column.order,
            "kind": self.declared_kind,
            "similarity": None if self.given_measure is None else self.given_measure.as_argument(),
            "weight": self.weight,
            "range": self.first_range,
            "spelling": self.column.spelling.export(),
        }

    @classmethod
    def restore(cls, state: State) -> "Attribute":
        name, weight, first_range = str(state["name"]), state["weight"], state["range"]
        has_valid_range = first_range is None or 0 < first_range < np.inf
        if not (state["kind"] in KINDS and 0 <= weight < np.inf and has_valid_range):
            raise ValueError(f"The kind, weight or range of attribute {name!r} is not valid.")
        column = Column(
            name,
            read_column(name, state["values"]).values,
            order=None if state["order"] is None else tuple(state["order"]),
            spelling=Spelling() if state["spelling"] is None else Spelling.restore(state["spelling"]),
        )
        measure = None if state["similarity"] is None else read_measure(name, state["similarity"])
        return cls(column, state["kind"], measure, weight, first_range)

    def take(self, rows: IntArray) -> "Attribute":
        return replace(self, column=self.column.take(rows))

    def with_cells(self, cells: list[object]) -> "Attribute":
        """The attribute with more cases, whose cells must suit its kind."""
        old, new = self.column.values, self._as_stored(cells, strict=True)
        if new.missing.all() and old.dtype.kind in "fM":
            values = np.concatenate([old, np.full(len(new.values), None).astype(old.dtype)])
        elif old.dtype.kind == new.values.dtype.kind or {old.dtype.kind, new.values.dtype.kind} <= {"i", "f"}:
            values = np.concatenate([old, new.values])
        else:
            values = typed_values(
                read_column(self.name, np.concatenate([old.astype(object), new.values.astype(object)]))
            )
        return replace(self, column=replace(self.column, values=values))

    @property
    def _is_float32(self) -> bool:
        return self.column.values.dtype == np.float32 and self.kind == "number"

    def _read(self, cells: list[object]) -> Column:
        """Read new cells with the decimal mark and the order of dates that the stored ones have."""
        column, spelling = read_column(self.name, cells), self.column.spelling
        if self.kind not in ("number", "date"):
            return column
        fitted = spelling if spelling.kind != "text" else replace(spelling, kind="number")
        return Reader(like={self.name: fitted}).settle(column, "date" if self.kind == "date" else "number")

    def _means_missing(self, given: Column) -> bool:
        label = label_of(given.cell(0))
        return self.kind != "ordered" and self.column.spelling.is_missing(label) and label not in self._labels[1]

    def _as_stored(self, cells: list[object], *, strict: bool = False) -> Column:
        """Values in the form that the stored cells have, so that "4" and 4 do not mingle in one column."""
        given = self._read(cells) if self.declared_kind != "open" else read_column(self.name, cells)
        if self.declared_kind in ("category", "ordered") and self.column.is_text:
            given = given.among({*self._labels[1], *(self.column.order or ())})[0]
        if self.has_order and self.declared_kind != "open":
            for cell in given.distinct[1] if given.is_text else cells:
                # `position` raises an error for a word that has no place among numbers or dates.
                is_unplaced = not pd.isna(cell) and self.position(cell) is None
                if is_unplaced and strict and self.kind == "ordered":
                    levels = list(self.column.order or ())
                    raise ValueError(f"Column {self.name!r} holds one of {levels}; got {cell!r}.")
        present = self.column.values[~self.column.missing]
        if len(present) and isinstance(present[0], str):
            return Column(self.name, self._as_text(given))
        if self.declared_kind == "date":
            return Column(self.name, given.dates())
        if self._is_float32 and self.declared_kind == "number" and not (np.abs(given.numbers()) > 1e38).any():
            return Column(self.name, given.numbers().astype(np.float32))
        if self.declared_kind == "number" and any(isinstance(cell, str) for cell in given.distinct[1]):
            return Column(self.name, given.numbers())
        return Column(self.name, typed_values(given))

    def _as_text(self, given: Column) -> AnyArray:
        """Cells as text. One that the stored column's spelling would misread is written again in that spelling."""
        codes, labels = given.labels()
        texts, spelling = np.array([*labels, None], dtype=object)[codes], self.column.spelling
        if self.declared_kind not in ("number", "date"):
            return texts
        meant = self._positions_of(given)
        read = self._positions_of(Column(self.name, texts, spelling=spelling))
        for row in np.flatnonzero((meant != read) & ~np.isnan(meant)):
            if self.declared_kind == "date":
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
        """Apply a function to the cells. It is called once for each distinct value, and never for a missing one."""
        codes, cells = self.column.distinct
        return np.array([*map(function, cells), np.nan])[codes]

    @functools.cached_property
    def _labels(self) -> tuple[AnyArray, list[str]]:
        return self.column.labels()

    @functools.cached_property
    def _words(self) -> list[tuple[str, frozenset[str]]]:
        return [(text, _words_of(text)) for text in self._labels[1]]


def typed_values(column: Column) -> AnyArray:
    """A column's cells as a typed array if they are all integers or all booleans."""
    if column.values.dtype.kind == "O" and not column.missing.any():
        types = {type(cell) for cell in column.distinct[1]}
        if types == {bool} or (types == {int} and max(map(abs, column.distinct[1])) < 2**63):
            return column.values.astype(types.pop())
    return column.values


def _words_of(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.casefold()))


def _word_overlap(asked: frozenset[str], held: frozenset[str]) -> float:
    """The cosine of two sets of words. Words have no rarity weights, so no case's text affects another's score."""
    return len(asked & held) / math.sqrt(len(asked) * len(held)) if asked and held else 0.0


def _checked(similarity: Any, source: str) -> float:
    """Refuse a similarity that is not a number from 0 to 1."""
    if not (isinstance(similarity, numbers.Real | np.bool_) and 0 <= float(similarity) <= 1):
        raise ValueError(f"A similarity must be a number from 0 to 1, but {source} gives {similarity!r}.")
    return float(similarity)


def _wu_palmer(asked: tuple[str, ...], held: tuple[str, ...]) -> float:
    """Wu and Palmer's similarity of two paths from the root, or 1 if ``held`` is a kind of ``asked``."""
    shared = sum(one == other for one, other in zip(asked, held, strict=False))
    return 1.0 if shared == len(asked) else 2 * shared / (len(asked) + len(held))


def _read_pairs(name: str, given: Mapping[Any, Any]) -> dict[str, dict[str, float]]:
    pairs = {}
    for key, value in given.items():
        if isinstance(value, Mapping):
            pairs.update({(key, held): similarity for held, similarity in value.items()})
        elif isinstance(key, tuple) and len(key) == 2:
            pairs[key] = value
        else:
            raise ValueError(
                f"The table for {name!r} must be {{(asked, held): similarity}} or {{asked: {{held: similarity}}}}; "
                f"got {key!r}: {value!r}. Give a taxonomy as ('taxonomy', tree)."
            )
    table: dict[str, dict[str, float]] = {}
    for pair, value in pairs.items():
        asked, held = map(label_of, pair)
        similarity = _checked(value, f"the table for {name!r} at {pair}")
        table.setdefault(asked, {})[held] = similarity
        # The table is symmetric, unless the other direction is given too.
        table.setdefault(held, {}).setdefault(asked, similarity)
    return table


def _read_paths(name: str, tree: Mapping[Any, Any]) -> dict[str, tuple[str, ...]]:
    paths: dict[str, tuple[str, ...]] = {}

    def visit(branch: Any, above: tuple[str, ...]) -> None:
        if isinstance(branch, list | tuple | set | frozenset):
            for child in branch:
                visit(child if isinstance(child, Mapping) else {child: ()}, above)
        elif isinstance(branch, Mapping):
            for node, children in branch.items():
                if (label := label_of(node)) in paths:
                    raise ValueError(f"{label!r} stands twice in the taxonomy of {name!r}.")
                paths[label] = (*above, label)
                visit(children, paths[label])
        else:
            raise ValueError(
                f"In the taxonomy of {name!r}, {above[-1]!r} must map to a list or dict of its kinds; got {branch!r}."
            )

    visit(tree, ())
    return paths
