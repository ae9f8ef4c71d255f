"""An unchanging set of cases: rank them against a query, or derive the set that follows a change."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._errors import RowError
from nearkin.cases.attribute import Attribute, compact
from nearkin.cases.similarity import GRADED, Measure
from nearkin.data.inference import infer_types
from nearkin.data.table import Column, Table, label_of

# Values under the names of columns, as the user's table has them.
ByColumn = Mapping[Any, Any]
# Conditions on columns, or a test of a whole case.
Where = ByColumn | Callable[[dict[str, Any]], object] | None

_KIND_OF_TYPE = {"latitude": "number", "longitude": "number", "boolean": "category", "constant": "open"}
# Sums of weighted similarities that agree to this many decimals are tied.
_DECIMALS = 12


@dataclass(frozen=True)
class Matches:
    """Cases in order of similarity, with each compared attribute's own similarity and share of the weight."""

    rows: IntArray
    similarity: FloatArray
    local: dict[str, FloatArray]
    shares: dict[str, float]


@dataclass(frozen=True, eq=False)
class Cases:
    """The attributes and ids of the cases. ``next_id`` is above every integer id that was ever used."""

    attributes: dict[str, Attribute]
    ids: AnyArray
    id_column: str | None
    next_id: int

    @functools.cached_property
    def table(self) -> Table:
        return Table({name: attribute.column for name, attribute in self.attributes.items()}, len(self.ids))

    def __getitem__(self, name: Hashable) -> Attribute:
        return self.attributes[self.table.find(name)]

    def row_of(self, case_id: Hashable) -> int:
        if (row := self._rows.get(label_of(case_id))) is None:
            raise ValueError(f"No case has the id {case_id!r}.")
        return row

    def case(self, row: int) -> dict[str, Any]:
        """One case's cells, None where missing."""
        columns = self.table.columns.items()
        return {name: None if column.missing[row] else column.cell(row) for name, column in columns}

    def passing(self, where: Where) -> IntArray:
        """The rows that a filter lets through: a dict of conditions on columns, or a function of a whole case."""
        passed = np.ones(len(self.ids), bool)
        if callable(where):
            passed[:] = [bool(where(self.case(row))) for row in range(len(self.ids))]
        elif isinstance(where, Mapping):
            for name, condition in where.items():
                passed &= self[name].passes(condition)
        elif where is not None:
            raise TypeError(f"where must be a dict of conditions or a function of a case; got {where!r}.")
        return np.flatnonzero(passed)

    def compared(self, query: ByColumn) -> dict[str, object]:
        """The part of a query that counts: values that are present, of attributes that have weight."""
        asked = {self[name].name: self[name].asked(value) for name, value in query.items() if self[name].weight > 0}
        present = {name: value for name, value in asked.items() if value is not None}
        if not present:
            raise ValueError("The query must give a value for at least one attribute whose weight is above 0.")
        return present

    def best(self, query: Mapping[str, object], k: int, rows: IntArray) -> Matches:
        """The ``k`` of ``rows`` most similar to a compared query.

        A missing cell scores 0. Among equals come first the cases that lack least, then those least far beyond the
        scales, then the earliest.
        """
        weights = np.array([self[name].weight for name in query])
        weights /= weights.max()
        weights /= weights.sum()
        closeness = np.array([self[name].closeness(value)[rows] for name, value in query.items()])
        local = np.fmax(closeness, 0)
        similarity = np.round(weights @ local, _DECIMALS)
        kth = np.partition(similarity, -k)[-k] if k < len(rows) else 0
        top = np.flatnonzero(similarity >= kth)
        lacking, beyond = weights @ np.isnan(closeness[:, top]), -weights @ np.fmin(closeness[:, top], 0)
        top = top[np.lexsort((beyond, np.round(lacking, _DECIMALS), -similarity[top]))[:k]]
        return Matches(
            rows[top],
            similarity[top],
            dict(zip(query, local[:, top], strict=True)),
            dict(zip(query, weights.tolist(), strict=True)),
        )

    def taking(self, rows: IntArray) -> "Cases":
        attributes = {name: attribute.taking(rows) for name, attribute in self.attributes.items()}
        return replace(self, attributes=attributes, ids=self.ids[rows])

    def retaining(self, case: ByColumn) -> "Cases":
        """These cases and one more, at the end. Attributes that it does not give are missing."""
        cells = {self[name].name: value for name, value in case.items()}
        attributes = {name: attribute.appending([cells.get(name)]) for name, attribute in self.attributes.items()}
        if self.id_column is None:
            return Cases(attributes, np.append(self.ids, self.next_id), None, self.next_id + 1)
        column = attributes[self.id_column].column
        if column.missing[-1]:
            raise ValueError(f"The case needs a value in the id column {self.id_column!r}.")
        if label_of(column.cell(len(self.ids))) in self._rows:
            raise ValueError(f"A case with the id {cells[self.id_column]!r} exists. To change it, use revise.")
        return Cases(attributes, column.values, self.id_column, self.next_id)

    def revising(self, row: int, changes: ByColumn) -> "Cases":
        """These cases with some cells of one changed."""
        order = np.arange(len(self.ids))
        order[row] = len(self.ids)
        attributes = dict(self.attributes)
        for name, value in changes.items():
            if self[name].name != self.id_column:
                attributes[self[name].name] = self[name].appending([value]).taking(order)
            elif label_of(value) != label_of(self.ids[row]):
                raise ValueError("A case's id cannot be revised. Remove the case, and retain it under the new id.")
        return replace(self, attributes=attributes)

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return {label_of(case_id): row for row, case_id in enumerate(self.ids.tolist())}


def cases_from(
    table: Table,
    id_column: str | None,
    column_types: ByColumn | None,
    measures: Mapping[str, Measure],
    weights: Mapping[str, float],
) -> Cases:
    """A copy of a table's rows as cases. The id column and ignored columns weigh nothing unless given a weight."""
    types = infer_types(table, column_types)
    attributes = {}
    for name, column in table.columns.items():
        found, given = types.kinds[name], measures.get(name)
        if found == "vector":
            raise ValueError(f"Column {name!r} holds lists, which a case base cannot compare. Leave it out.")
        kind = "number" if name in types.codes else _KIND_OF_TYPE.get(found, found)
        column = column.spelled(types.spellings.get(name, column.spelling))
        is_graded = given is not None and given.kind in GRADED
        if found in ("id", "ignore") or (is_graded and kind == "category"):
            is_numeric = not len(column.strays(np.isnan(column.numbers(strict=False))))
            kind = "number" if is_numeric and (is_graded or column.values.dtype.kind != "O") else "category"
        if is_graded and kind in ("category", "text"):
            raise ValueError(
                f"Column {name!r} has no order for its similarity to follow. "
                f"Give its levels, lowest first: column_types={{{name!r}: [...]}}."
            )
        order = types.orders.get(name) or column.order
        attribute = Attribute(
            Column(name, compact(column).copy(), order=order, spelling=column.spelling),
            "ordered" if order and kind == "open" else kind,
            given,
            weights.get(name, float(name != id_column and found != "ignore")),
        )
        if attribute.has_order and kind != "open":
            if np.isinf(attribute.range):
                raise ValueError(f"The range of column {name!r} is too large for float64. Use a coarser unit.")
            attribute = replace(attribute, spread=attribute.range or None)
        attributes[name] = attribute
    ids = np.arange(table.rows) if id_column is None else checked_ids(attributes[id_column].column)
    return Cases(attributes, ids, id_column, table.rows)


def checked_ids(column: Column) -> AnyArray:
    """A column's cells, if each is present and none repeats."""
    codes, _ = column.labels()
    if (codes < 0).any():
        raise RowError("", int(codes.argmin()), column.name, " has no id.")
    if (repeats := codes != np.arange(len(codes))).any():
        row = int(repeats.argmax())
        raise ValueError(f"Rows {codes[row]} and {row}, column {column.name!r} share the id {column.cell(row)!r}.")
    return column.values
