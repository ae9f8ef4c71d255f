"""A set of cases, which ranks them against a query. It never changes: each change makes a new set."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray, State
from nearkin._errors import RowError
from nearkin.cases.similarity import GRADED, Attribute, Measure, typed_values
from nearkin.data.conditions import Where, matching_rows, row_cells
from nearkin.data.inference import ColumnTypes, infer_types
from nearkin.data.table import Column, Table, label_of, read_column

# Values under the names of columns, as the user's table has them.
ByColumn = Mapping[Any, Any]

# These column types have another name as kinds of attribute. `Attribute.declared_kind` explains "open".
_KIND_OF_TYPE = {"latitude": "number", "longitude": "number", "boolean": "category", "constant": "open"}
# Sums of weighted similarities that agree to this many decimals are tied.
_DECIMALS = 12


@dataclass(frozen=True)
class Matches:
    """Some cases, the most similar first."""

    rows: IntArray
    similarity: FloatArray
    # These are the similarities in each compared attribute alone.
    by_attribute: dict[str, FloatArray]
    # These are the compared attributes' weights, which sum to 1.
    weights: dict[str, float]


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
        return row_cells(self.table, row)

    def rows_where(self, where: Where) -> IntArray:
        return np.flatnonzero(matching_rows(self.table, where))

    def usable_query(self, query: ByColumn) -> dict[str, object]:
        """The values of a query that are present, and whose attributes have some weight."""
        weighted = {self[name].name: value for name, value in query.items() if self[name].weight > 0}
        asked = {name: self[name].query_value(value) for name, value in weighted.items()}
        present = {name: value for name, value in asked.items() if value is not None}
        if not present:
            raise ValueError("The query must give a value for at least one attribute whose weight is above 0.")
        return present

    def most_similar(self, query: Mapping[str, object], k: int, rows: IntArray) -> Matches:
        """The ``k`` of ``rows`` that are most similar to a usable query. A missing cell scores 0.

        A tie goes to the case that lacks least, then to the one that is least far out of range, then to the earliest.
        """
        weights = np.array([self[name].weight for name in query])
        weights /= weights.max()  # This keeps the sum from overflowing.
        weights /= weights.sum()
        unclipped = np.array([self[name].similarities(value)[rows] for name, value in query.items()])
        by_attribute = np.fmax(unclipped, 0)
        similarity = np.round(weights @ by_attribute, _DECIMALS)

        kth_best = np.partition(similarity, -k)[-k] if k < len(rows) else 0
        best = np.flatnonzero(similarity >= kth_best)
        missing_weight = np.round(weights @ np.isnan(unclipped[:, best]), _DECIMALS)
        out_of_range = -weights @ np.fmin(unclipped[:, best], 0)
        best = best[np.lexsort((out_of_range, missing_weight, -similarity[best]))[:k]]
        return Matches(
            rows=rows[best],
            similarity=similarity[best],
            by_attribute=dict(zip(query, by_attribute[:, best], strict=True)),
            weights=dict(zip(query, weights.tolist(), strict=True)),
        )

    def take(self, rows: IntArray) -> "Cases":
        attributes = {name: attribute.take(rows) for name, attribute in self.attributes.items()}
        return replace(self, attributes=attributes, ids=self.ids[rows])

    def with_case(self, case: ByColumn) -> "Cases":
        """These cases and one more, at the end. Attributes that it does not give are missing."""
        cells = {self[name].name: value for name, value in case.items()}
        attributes = {name: attribute.with_cells([cells.get(name)]) for name, attribute in self.attributes.items()}
        if self.id_column is None:
            return Cases(attributes, np.append(self.ids, self.next_id), None, self.next_id + 1)
        column = attributes[self.id_column].column
        if column.missing[-1]:
            raise ValueError(f"The case needs a value in the id column {self.id_column!r}.")
        if label_of(column.cell(len(self.ids))) in self._rows:
            raise ValueError(f"A case with the id {cells[self.id_column]!r} exists. To change it, use revise.")
        return Cases(attributes, column.values, self.id_column, self.next_id)

    def with_changes(self, row: int, changes: ByColumn) -> "Cases":
        """These cases with some cells of one changed. Each new cell is appended, and then takes the old one's place."""
        order = np.arange(len(self.ids))
        order[row] = len(self.ids)
        attributes = dict(self.attributes)
        for name, value in changes.items():
            if self[name].name != self.id_column:
                attributes[self[name].name] = self[name].with_cells([value]).take(order)
            elif label_of(value) != label_of(self.ids[row]):
                raise ValueError("A case's id cannot be revised. Remove the case, and retain it under the new id.")
        return replace(self, attributes=attributes)

    def export(self) -> dict[str, Any]:
        return {
            "attributes": [attribute.export() for attribute in self.attributes.values()],
            "id_column": self.id_column,
            "ids": self.ids if self.id_column is None else None,
            "next_id": self.next_id,
        }

    @classmethod
    def restore(cls, state: State) -> "Cases":
        attributes = {attribute.name: attribute for attribute in map(Attribute.restore, state["attributes"])}
        id_column, next_id = state["id_column"], int(state["next_id"])
        ids = checked_ids(read_column("id", state["ids"]) if id_column is None else attributes[id_column].column)
        if any(attribute.column.values.shape != ids.shape for attribute in attributes.values()):
            raise ValueError("The columns of the cases differ in length.")
        if id_column is None and (ids.dtype.kind != "i" or (ids >= next_id).any()):
            raise ValueError("The ids of the cases are out of range.")
        return cls(attributes, ids, id_column, next_id)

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
        is_left_out = name == id_column or types.kinds[name] == "ignore"
        weight = weights.get(name, 0.0 if is_left_out else 1.0)
        attributes[name] = _attribute(column, types, measures.get(name), weight)
    ids = np.arange(table.rows) if id_column is None else checked_ids(attributes[id_column].column)
    return Cases(attributes, ids, id_column, table.rows)


def _attribute(column: Column, types: ColumnTypes, measure: Measure | None, weight: float) -> Attribute:
    name = column.name
    column = column.spelled(types.spellings.get(name, column.spelling))
    order = types.orders.get(name) or column.order
    kind = _kind_of(column, types, is_graded=measure is not None and measure.kind in GRADED)
    if order and kind == "open":
        kind = "ordered"
    copy = Column(name, typed_values(column).copy(), order=order, spelling=column.spelling)
    attribute = Attribute(copy, kind, measure, weight)
    if not attribute.has_order or types.kinds[name] == "constant":
        return attribute
    if np.isinf(attribute.range):
        raise ValueError(f"The range of column {name!r} is too large for float64. Use a coarser unit.")
    return replace(attribute, first_range=attribute.range or None)


def _kind_of(column: Column, types: ColumnTypes, is_graded: bool) -> str:
    """The kind of attribute that suits a column's type and its measure."""
    name, column_type = column.name, types.kinds[column.name]
    if column_type == "vector":
        raise ValueError(f"Column {name!r} holds lists, which a case base cannot compare. Leave it out.")
    kind = "number" if name in types.numbered_categories else _KIND_OF_TYPE.get(column_type, column_type)
    if column_type in ("id", "ignore") or (is_graded and kind == "category"):
        holds_numbers = not len(column.strays(np.isnan(column.numbers(strict=False))))
        kind = "number" if holds_numbers and (is_graded or not column.is_text) else "category"
    if is_graded and kind in ("category", "text"):
        raise ValueError(
            f"Column {name!r} has no order for its similarity to follow. "
            f"Give its levels, lowest first: column_types={{{name!r}: [...]}}."
        )
    return kind


def checked_ids(column: Column) -> AnyArray:
    """A column's cells, if each is present and none repeats."""
    codes, _ = column.labels()
    if (codes < 0).any():
        raise RowError("", int(codes.argmin()), column.name, " has no id.")
    # Codes count up in the order of first appearance, so they equal the rows' positions until a value repeats.
    if (repeats := codes != np.arange(len(codes))).any():
        row = int(repeats.argmax())
        raise ValueError(f"Rows {codes[row]} and {row}, column {column.name!r} share the id {column.cell(row)!r}.")
    return column.values
