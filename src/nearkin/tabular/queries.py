"""Put raw queries to a table model's rows, under the conditions that their comparables must meet."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points
from nearkin._compiled.distance import EARTH_RADIUS_KM
from nearkin._errors import warn_caller
from nearkin.base.batches import allowed_rows
from nearkin.base.conversion import span_in_seconds
from nearkin.base.validation import check_positive
from nearkin.data.conditions import Where, matching_rows
from nearkin.data.table import Column, Table, find_column
from nearkin.neighbors.conformal import Evidence, Record, truths
from nearkin.store.lookup import Lookup
from nearkin.tabular.prediction import Queries
from nearkin.tabular.state import TableStore, all_cells, positions_on_line, stored_cells, stored_column, stored_exposure

# For each of some columns, how far a comparable may be from the query's own value.
Within = Mapping[Any, Any] | None


@dataclass(frozen=True)
class Conditions:
    """Which stored rows may answer a query.

    Only the ``allowed`` rows may, if there is such a list. They must have the query's values in the ``same`` columns.
    ``within`` pairs a column's name with the greatest distance from the query's value, as ``_coordinates`` measure it.
    """

    allowed: IntArray | None = None
    same: tuple[str, ...] = ()
    within: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of(cls, store: TableStore, among: Data, where: Where, same: Any, within: Within) -> Self:
        """Check the user's arguments."""
        allowed = None if among is None else allowed_rows(store, among)
        if allowed is not None and not len(allowed):
            raise ValueError(f"among allows 0 of the {len(store):,} stored rows, so there is nothing to predict from.")
        if where is not None:
            passes = matching_rows(store.cached("cells as given", lambda: _cells_as_given(store)), where)
            allowed = np.flatnonzero(passes) if allowed is None else allowed[passes[allowed]]
        if same is None:
            same = []
        elif np.ndim(same) == 0 and not isinstance(same, set | frozenset):
            same = [same]
        if within is not None and not isinstance(within, Mapping):
            raise TypeError(f"within must be a dict such as {{'sold': '365d', 'area': 200}}; got {within!r}.")
        limits = tuple(_checked_limit(store, name, amount) for name, amount in (within or {}).items())
        return cls(allowed, tuple(_stored_name(store, "same", name) for name in same), limits)

    @property
    def allow_all(self) -> bool:
        return self.allowed is None and not self.same and not self.within

    @property
    def key(self) -> Hashable:
        """Equal for conditions that mean the same."""
        return None if self.allowed is None else self.allowed.tobytes(), self.same, self.within

    def sentences(self, store: TableStore) -> list[str]:
        """The conditions in words, without any stored row's cells."""
        sentences = []
        if self.allowed is not None:
            sentences.append(f"Only {len(self.allowed):,} of the {len(store):,} stored rows could be comparables.")
        if self.same:
            sentences.append(f"Comparables had to have the query's own {', '.join(self.same)}.")
        if self.within:
            sentences.append(f"Comparables had to be near the query in {', '.join(name for name, _ in self.within)}.")
        return sentences

    def pools(self, store: TableStore, table: Table) -> Iterator[tuple[IntArray, IntArray]]:
        """Batches of queries, each with the ascending rows that may answer it. A query with no such row is in none."""
        if not self.within:
            yield from self._pools_with_same_values(store, table)
            return
        asked = [_coordinates(store, table.columns, name) for name, _ in self.within]
        cells = all_cells(store).columns
        stored = [_coordinates(store, cells, name) for name, _ in self.within]
        for queries, rows in self._pools_with_same_values(store, table):
            candidates = [coordinates[rows] for coordinates in stored]
            for alike in _rows_by_values(list(np.hstack(asked)[queries].T)).values():
                is_near = np.ones(len(rows), bool)
                for ours, theirs, (_, limit) in zip(asked, candidates, self.within, strict=True):
                    is_near &= np.linalg.norm(theirs - ours[queries[alike[0]]], axis=1) <= limit
                if is_near.any():
                    yield queries[alike], rows[is_near]

    def _pools_with_same_values(self, store: TableStore, table: Table) -> Iterator[tuple[IntArray, IntArray]]:
        if not self.same:
            rows = np.arange(len(store)) if self.allowed is None else self.allowed
            if len(rows):
                yield np.arange(table.rows), rows
            return
        stored = store.cached(
            ("rows by values", self.same),
            lambda: _rows_by_values([stored_column(store, name).values for name in self.same]),
        )
        is_allowed = None if self.allowed is None else np.bincount(self.allowed, minlength=len(store)) > 0
        for values, queries in _rows_by_values([table.columns[name].values for name in self.same]).items():
            rows = stored.get(values, np.empty(0, np.int64))
            if is_allowed is not None:
                rows = rows[is_allowed[rows]]
            if len(rows):
                yield queries, rows


@dataclass(frozen=True)
class TableLookup:
    """A clean ``table`` of queries for a table model's store. It is to raw rows what a ``Lookup`` is to points.

    If the queries are stored rows, ``left_out`` says which, and each is answered without itself and its group. If some
    of their cells have been changed, the conditions still go by the ``original`` ones.
    """

    store: TableStore
    table: Table
    exposure: FloatArray | None
    n_jobs: int | None
    conditions: Conditions = Conditions()
    left_out: IntArray | None = None
    original: Table | None = None

    @classmethod
    def of_stored(cls, store: TableStore, rows: IntArray, n_jobs: int | None) -> Self:
        if len(store) < 2:
            raise ValueError("Leave-one-out needs at least 2 stored rows.")
        return cls(store, stored_cells(store, rows), stored_exposure(store, rows), n_jobs, left_out=rows)

    def __len__(self) -> int:
        return self.table.rows

    @property
    def answer_shape(self) -> tuple[int, ...]:
        """The shape of one query's prediction, or of its probabilities."""
        return self.store.labels[0].sizes.shape if self.store.labels else self.store.target_shape

    @property
    def folds(self) -> IntArray | None:
        """For stored rows, the folds whose models never saw them."""
        return None if self.left_out is None else self.store.take("folds", self.left_out)

    def take(self, queries: IntArray) -> Self:
        """A copy of these queries."""
        return replace(
            self,
            table=self.table.take(queries),
            exposure=None if self.exposure is None else self.exposure[queries],
            left_out=None if self.left_out is None else self.left_out[queries],
            original=None if self.original is None else self.original.take(queries),
        )

    def with_cells(self, table: Table) -> Self:
        """The same queries with other cells, answered by the same rows as before."""
        return replace(self, table=table, original=self.original or self.table)

    def searches(self, *, warn: bool = True) -> Iterator[tuple[IntArray, Lookup, Queries]]:
        """The positions of queries that the same rows may answer, a lookup among those rows, and those queries encoded.

        The answers are those of a model from which all other rows have been removed.
        """
        encoded = self.store.learned.predictor.encode(self.table, self.exposure, self.folds, self.n_jobs)
        whole = Lookup(self.store, encoded.points, n_jobs=self.n_jobs, left_out=self.left_out)
        if self.conditions.allow_all and self.left_out is None:
            yield np.arange(len(self)), whole, encoded
            return
        is_answered = np.zeros(len(self), bool)
        for queries, pool in self._pools(whole):
            is_answered[queries] = True
            lookup, part = whole.part(queries), encoded.take(queries)
            if len(pool) < len(self.store):
                part = self._encoded_for_pool(pool, queries, part)
                lookup = replace(lookup, queries=part.points).among(pool)
            yield queries, lookup, part
        if warn and len(unanswered := np.flatnonzero(~is_answered)):
            warn_caller(
                f"No stored row meets the conditions for {len(unanswered):,} of {len(self):,} queries, so their "
                f"answers are missing. The first is query {unanswered[0]}.",
                UserWarning,
            )

    def estimates(self, *, warn: bool = True) -> FloatArray:
        """Predictions or probabilities, which are NaN where no row may answer."""
        estimates = np.full((len(self), *self.answer_shape), np.nan)
        for queries, lookup, encoded in self.searches(warn=warn):
            estimates[queries] = self.store.learned.predictor.estimates(lookup, encoded)
        return estimates

    def evidence(self, *, warn: bool = True) -> Evidence:
        """The estimates, with what their neighbours tell of their errors."""
        shapes = self.answer_shape, self.store.target_shape, ()
        evidence = Evidence(*(np.full((len(self), *shape), np.nan) for shape in shapes))
        for queries, lookup, encoded in self.searches(warn=warn):
            for values, found in zip(evidence, self.store.learned.predictor.evidence(lookup, encoded), strict=True):
                values[queries] = found
        return evidence

    def record(self) -> Record:
        """How queries that are stored rows fare without themselves. It omits those that no other row may answer."""
        assert self.left_out is not None
        evidence = self.evidence(warn=False)
        is_answered = ~np.isnan(evidence.remoteness)
        rows = self.left_out[is_answered]
        return Record.of(rows, evidence.take(is_answered), truths(self.store, rows))

    def predictions(self, estimates: FloatArray) -> AnyArray:
        """A regressor's estimates themselves, or the likeliest labels with ``None`` for a query without an answer."""
        if not self.store.labels:
            return estimates
        labels = self.store.labels[0].classes[estimates.argmax(axis=1)]
        is_missing = np.isnan(estimates[:, 0])
        return np.where(is_missing, np.array(None), labels) if is_missing.any() else labels

    def _pools(self, whole: Lookup) -> Iterator[tuple[IntArray, IntArray]]:
        """Batches of queries, each with its pool: the stored rows that the conditions allow to answer it.

        A stored row that is left out skips its own group, so it is dropped from a batch whose pool holds nothing else.
        """
        store = self.store
        for queries, rows in self.conditions.pools(store, self.original or self.table):
            if self.left_out is not None:
                groups = store.take("groups", rows) if store.has_groups else rows
                if groups.min() == groups.max():
                    queries = queries[whole.part(queries).skipped() != groups[0]]
            if len(queries):
                yield queries, rows

    def _encoded_for_pool(self, pool: IntArray, queries: IntArray, encoded: Queries) -> Queries:
        """The queries, encoded as if the levels and terms that occur only outside their pool had never been seen."""
        rows = self._vocabulary.rows_beyond(pool, self._level_codes[queries], encoded.points)
        if not len(rows):
            return encoded
        # Counting these rows as removed makes the predictor forget those levels and terms.
        predictor, asked = self.store.learned.predictor.counted(stored_cells(self.store, rows), -1), self.take(queries)
        return predictor.encode(asked.table, asked.exposure, asked.folds, self.n_jobs)

    @property
    def _vocabulary(self) -> "_Vocabulary":
        return self.store.cached("vocabulary", lambda: _Vocabulary(self.store))

    @functools.cached_property
    def _level_codes(self) -> IntArray:
        return self._vocabulary.codes(self.table)


class _Vocabulary:
    """Which stored rows have which levels and pairs of levels of the categories, and which terms of the texts."""

    def __init__(self, store: TableStore) -> None:
        predictor, cells = store.learned.predictor, all_cells(store)
        self._encoding = predictor.encoding
        codings = [self._encoding.codings[at] for at in self._encoding.used]
        names = [coding.columns[0] for coding in codings if coding.kind == "category"]
        self._labels = {name: pd.Index(cells.columns[name].labels()[1], dtype=object) for name in names}
        guess = predictor.first_guess
        self._paired = guess.inputs if guess is not None and guess.inputs.has_pairs else None
        self._codes = self.codes(cells)
        self._highest_code = self._codes.max(initial=0)
        self._terms = sparse.csc_array(store.points) if store.is_sparse else None

    def codes(self, table: Table) -> IntArray:
        """Each row's level in each category, and then its pairs of levels. Each of those has a code of its own."""
        codes: list[IntArray] = [np.empty((table.rows, 0), np.int64)]
        first_code = 0
        for name, known in self._labels.items():
            of_row, labels = table.columns[name].labels()
            # A column's codes stand for an unseen label, for each stored label, and last for a missing cell.
            of_label = np.append(1 + known.get_indexer(labels), 1 + len(known))
            codes.append(first_code + of_label[of_row, None])
            first_code += 2 + len(known)
        if self._paired is not None:
            codes.append(first_code + self._paired.places(self._encoding.features(table)))
        return np.hstack(codes)

    def rows_beyond(self, pool: IntArray, codes: IntArray, points: Points) -> IntArray:
        """The stored rows that hold a level or a term which the queries have but their pool lacks.

        ``codes`` and ``points`` are those of the queries.
        """
        is_lacking = np.zeros(max(self._highest_code, codes.max(initial=0)) + 1, bool)
        is_lacking[codes] = True
        is_lacking[self._codes[pool]] = False
        rows = np.flatnonzero(is_lacking[self._codes].any(axis=1)) if is_lacking.any() else np.empty(0, np.int64)
        if self._terms is None:
            return rows
        shared = self._terms[:, np.unique(points.indices)]
        lacking = shared[:, np.flatnonzero(shared[pool].count_nonzero(axis=0) == 0)]
        return np.union1d(rows, lacking.indices)


def _stored_name(store: TableStore, argument: str, name: Any) -> str:
    schema = store.learned.schema
    found = find_column(name, schema.kinds, schema.named)
    if found not in schema.kept or schema.kinds[found] == "vector":
        raise ValueError(f"{argument} cannot use column {found!r}, which holds ids or vectors, or is ignored.")
    return found


def _checked_limit(store: TableStore, name: Any, amount: Any) -> tuple[str, float]:
    """One entry of ``within``, with its amount in the unit of the column's coordinates."""
    schema, name = store.learned.schema, _stored_name(store, "within", name)
    kind, label = schema.kinds[name], f"within[{name!r}]"
    if kind not in ("number", "date", "latitude"):
        raise ValueError(
            f"within needs numbers, dates or a latitude, which stands for its place, but column {name!r} has the type "
            f"{kind!r}. For categories, use same."
        )
    seconds = span_in_seconds(amount)
    if kind == "date" and seconds is None:
        raise ValueError(f"{label} must be a span of time, such as '365d' or a timedelta; got {amount!r}.")
    holds_times = kind == "date" or getattr(schema.spellings.get(name), "kind", None) in ("time", "duration")
    amount = seconds if holds_times and seconds is not None else amount
    limit = check_positive(label, amount, allow_zero=True, allow_infinity=True)
    if kind == "latitude":
        # The straight line between two points on the unit sphere grows with the angle between them.
        angle = limit / EARTH_RADIUS_KM
        limit = 2 * np.sin(angle / 2) if angle < np.pi else np.inf
    return name, limit


def _coordinates(store: TableStore, columns: Mapping[str, Column], name: str) -> FloatArray:
    """A row for each cell: a number, a date in seconds, or for a latitude its place on the unit sphere."""
    schema = store.learned.schema
    if schema.kinds[name] != "latitude":
        return np.asarray(positions_on_line(columns[name]))[:, None]
    longitude_name = dict(store.learned.predictor.encoding.column_types(schema.kinds).places)[name]
    latitudes, longitudes = np.radians(columns[name].values), np.radians(columns[longitude_name].values)
    return np.column_stack(
        [np.cos(latitudes) * np.cos(longitudes), np.cos(latitudes) * np.sin(longitudes), np.sin(latitudes)]
    )


def _rows_by_values(columns: list[AnyArray]) -> dict[tuple[str | None, ...], IntArray]:
    """The ascending rows that have each combination of values. A missing cell is a value too."""
    coded = [Column("", values).labels() for values in columns]
    codes = np.column_stack([codes for codes, _ in coded])
    order = np.lexsort(codes.T)
    changes = np.flatnonzero(np.diff(codes[order], axis=0).any(axis=1))
    by_values: dict[tuple[str | None, ...], IntArray] = {}
    for rows in np.split(order, changes + 1):
        values = tuple(None if codes[rows[0]] < 0 else labels[codes[rows[0]]] for codes, labels in coded)
        by_values[values] = rows
    return by_values


def _cells_as_given(store: TableStore) -> Table:
    """The stored cells in the types and the spelling that the user gave them in, which is how ``where`` sees them."""
    schema = store.learned.schema
    orders = store.learned.predictor.encoding.column_types(schema.kinds).orders
    columns = {} if schema.id_column is None else {schema.id_column: Column(schema.id_column, store.column("ids"))}
    for name in schema.kept:
        if schema.kinds[name] == "vector":
            continue
        column = replace(stored_column(store, name), order=orders.get(name))
        if schema.kinds[name] == "boolean" or name in schema.whole:
            column = replace(column, values=schema.shown(column))
        columns[name] = column.spelled(schema.spellings.get(name, column.spelling))
    return Table(columns, len(store), schema.named)
