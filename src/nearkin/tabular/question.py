"""Queries for a table model, under the conditions that their comparables must meet."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin._errors import warn_caller
from nearkin.base.copies import evenly_drawn, leave_out_groups, table_codes
from nearkin.base.lazy import allowed_rows
from nearkin.data.column import Column
from nearkin.data.conditions import Where, matching_rows
from nearkin.data.table import Table, find_column
from nearkin.neighbors.conformal import MOST_RECORDED, Evidence, Record, truths
from nearkin.store.lookup import Lookup
from nearkin.tabular.prediction import Classes, Search
from nearkin.tabular.state import TableStore, calibrated, stored_cells

_FEWEST_RECORDED = 200
_RECORDED_UNDER_CONDITIONS = 2000


@dataclass(frozen=True)
class Question:
    """A clean ``table`` of queries, which are the stored rows ``left_out`` if there are such.

    Only the ``allowed`` rows may answer, and of those only the ones that have a query's values in the ``same`` columns.
    """

    store: TableStore
    table: Table
    n_jobs: int | None
    left_out: IntArray | None = None
    allowed: IntArray | None = None
    same: tuple[str, ...] = ()

    @classmethod
    def of_stored(cls, store: TableStore, rows: IntArray, n_jobs: int | None) -> Self:
        if len(store) < 2:
            raise ValueError("Leave-one-out needs at least 2 stored rows.")
        return cls(store, stored_cells(store, rows), n_jobs, rows)

    def under(self, among: Data, where: Where, same: Data) -> Self:
        store, allowed = self.store, None
        if among is not None and not len(allowed := allowed_rows(store, among)):
            raise ValueError(f"among allows 0 of the {len(store):,} stored rows, so there is nothing to predict from.")
        if where is not None:
            passing = np.flatnonzero(matching_rows(store.cached("as given", lambda: _as_given(store)), where))
            allowed = passing if allowed is None else np.intersect1d(allowed, passing, assume_unique=True)
        names = [] if same is None else [same] if np.ndim(same) == 0 and not isinstance(same, set) else same
        return replace(self, allowed=allowed, same=tuple(_compared_column(store, name) for name in names))

    def of_queries(self, queries: IntArray) -> Self:
        left_out = None if self.left_out is None else self.left_out[queries]
        return replace(self, table=self.table.take(queries), left_out=left_out)

    def searches(self, *, warn: bool = True) -> Iterator[tuple[IntArray, Search]]:
        """The positions of the queries that the same rows may answer, and the search among those rows."""
        store, own, answered = self.store, self.left_out, np.zeros(self.table.rows, bool)
        points = store.learned.encoding.points(self.table, queries=True)
        asked = Lookup(store, points, n_jobs=self.n_jobs, left_out=own)
        skipped = asked.skipped()
        for queries, rows in self._pools():
            if own is not None and (rows is not None or store.has_groups):
                groups = store.column("groups") if store.has_groups else np.arange(len(store))
                if np.ptp(groups := groups if rows is None else groups[rows]) == 0:
                    queries = queries[skipped[queries] != groups[0]]
            if len(queries):
                part = asked if len(queries) == len(asked) else asked.part(queries)
                answered[queries] = True
                yield queries, Search(part if rows is None else part.among(rows), store.learned.encoding)
        if warn and len(lacking := np.flatnonzero(~answered)):
            warn_caller(
                f"No stored row meets the conditions for {len(lacking):,} of {self.table.rows:,} queries, so their "
                f"answers are missing. The first is query {lacking[0]}.",
                UserWarning,
            )

    def estimates(self, *, warn: bool = True) -> FloatArray:
        """Predictions or probabilities, NaN where no row may answer."""

        def answer(search: Search) -> list[FloatArray]:
            return [
                calibrated(
                    search.asked.store, search.estimates(self.store.learned.rule, Classes.of(search.asked.store))
                )
            ]

        return self._gathered(answer, [self.answer_shape], warn)[0]

    def predictions(self, estimates: FloatArray) -> AnyArray:
        """The estimates themselves, or the likeliest labels, with ``None`` where they are missing."""
        if not self.store.labels:
            return estimates
        labels, missing = self.store.labels[0].classes[estimates.argmax(axis=1)], np.isnan(estimates[:, 0])
        return np.where(missing, np.array(None), labels) if missing.any() else labels

    def evidence(self, *, warn: bool = True) -> Evidence:
        def answer(search: Search) -> Evidence:
            evidence = search.evidence(self.store.learned.rule, Classes.of(search.asked.store))
            return evidence._replace(estimates=calibrated(search.asked.store, evidence.estimates))

        return Evidence(*self._gathered(answer, [self.answer_shape, self.store.target_shape, ()], warn))

    def record(self) -> Record:
        """How stored rows fare when each is left out, under the same conditions."""
        store = self.store
        is_narrowed = self.allowed is not None or bool(self.same)
        # Once most of the recorded rows have been removed, those now stored must stand in for them.
        if not is_narrowed and len(store.learned.record.rows) >= min(_FEWEST_RECORDED, len(store) // 2):
            return store.learned.record
        key = self.same, None if self.allowed is None else self.allowed.tobytes()
        latest: dict[object, Record] = store.cached("latest record", dict)
        if (record := latest.get(key)) is None:
            record = self._fresh_record(_RECORDED_UNDER_CONDITIONS if is_narrowed else MOST_RECORDED)
            latest.clear()
            latest[key] = record
        return record

    @property
    def answer_shape(self) -> tuple[int, ...]:
        return self.store.labels[0].sizes.shape if self.store.labels else self.store.target_shape

    def _fresh_record(self, most: int) -> Record:
        store = self.store.cached("with copies grouped", lambda: _with_copies_grouped(self.store))
        rows = evenly_drawn(len(store), most)
        trial = replace(Question.of_stored(store, rows, self.n_jobs), allowed=self.allowed, same=self.same)
        evidence = trial.evidence(warn=False)
        answered = ~np.isnan(evidence.remoteness)
        return Record.of(
            rows[answered], Evidence(*(each[answered] for each in evidence)), truths(store, rows[answered])
        )

    def _gathered(
        self, answer: Callable[[Search], Sequence[FloatArray]], shapes: list[tuple[int, ...]], warn: bool
    ) -> list[FloatArray]:
        arrays = [np.full((self.table.rows, *shape), np.nan) for shape in shapes]
        for queries, search in self.searches(warn=warn):
            for array, values in zip(arrays, answer(search), strict=True):
                array[queries] = values
        return arrays

    def _pools(self) -> Iterator[tuple[IntArray, IntArray | None]]:
        """Queries, and the rows that may answer them; ``None`` for all."""
        store, allowed = self.store, self.allowed
        if not self.same:
            if allowed is None or len(allowed):
                yield np.arange(self.table.rows), allowed
            return
        stored = store.cached(
            ("pools", self.same), lambda: _by_values([store.column(f"cells:{name}") for name in self.same])
        )
        passes = None if allowed is None else np.bincount(allowed, minlength=len(store)) > 0
        for values, queries in _by_values([self.table.columns[name].values for name in self.same]).items():
            if (rows := stored.get(values)) is not None and len(rows := rows if passes is None else rows[passes[rows]]):
                yield queries, rows


def _by_values(columns: list[AnyArray]) -> dict[tuple[str | None, ...], IntArray]:
    """The ascending rows that have each combination of values. A missing cell is a value too."""
    coded = [Column("", values).labels() for values in columns]
    codes = np.column_stack([codes for codes, _ in coded])
    order = np.lexsort(codes.T)
    pools = np.split(order, 1 + np.flatnonzero(np.diff(codes[order], axis=0).any(axis=1)))
    return {tuple(None if at[rows[0]] < 0 else labels[at[rows[0]]] for at, labels in coded): rows for rows in pools}


def _compared_column(store: TableStore, name: Any) -> str:
    schema = store.learned.schema
    found = find_column(name, schema.kinds, schema.named)
    if found not in schema.kept or schema.kinds[found] == "vector":
        raise ValueError(f"same cannot use column {found!r}, which holds the ids or vectors, or is ignored.")
    return found


def _as_given(store: TableStore) -> Table:
    """The stored cells as the user wrote them, which is how ``where`` sees them."""
    schema = store.learned.schema
    orders = store.learned.encoding.column_types(schema.kinds).orders
    columns = {} if schema.id_column is None else {schema.id_column: Column(schema.id_column, store.column("ids"))}
    for name in schema.kept:
        column, kind = Column(name, store.column(f"cells:{name}"), order=orders.get(name)), schema.kinds[name]
        if kind == "boolean" or name in schema.whole:
            column = replace(column, values=schema.shown(column))
        if kind != "vector":
            column = column.spelled(schema.spellings.get(name, column.spelling))
            columns[name] = column
    return Table(columns, len(store), schema.named)


def _with_copies_grouped(store: TableStore) -> TableStore:
    """Copies are found by their cells: their points may coincide only because columns have been dropped."""
    codes = table_codes(stored_cells(store, np.arange(len(store))), store.learned.schema.kinds)
    groups = leave_out_groups(codes, store.column("targets"), store.column("groups") if store.has_groups else None)
    return store if groups is None else store.with_columns(groups=groups)
