"""What the two table models share: fitting, searching, changing and storing their rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, State
from nearkin._errors import RowError
from nearkin.base.batches import checked_columns, export_columns, restored_columns, with_saved_ids
from nearkin.base.fitted import fitting
from nearkin.base.lazy import LazyEstimator
from nearkin.base.targets import codec_of
from nearkin.base.validation import check_choice, check_count, check_flag, check_ids, check_row_weights
from nearkin.data.conditions import Where
from nearkin.data.inference import ColumnTypes
from nearkin.data.schema import Schema
from nearkin.data.table import Column, Table
from nearkin.encoding.vectors import Encoding
from nearkin.neighbors.conformal import Evidence, familiarities
from nearkin.neighbors.nearest import checked_k, named_rows, nearest
from nearkin.neighbors.vote import WEIGHTINGS
from nearkin.search.choice import ALGORITHMS, IndexChoice
from nearkin.store.labels import ClassWeight, Labels
from nearkin.store.snapshot import Batch
from nearkin.tabular import uncertainty
from nearkin.tabular.explanation import TableExplanation
from nearkin.tabular.queries import Conditions, TableLookup, Within
from nearkin.tabular.state import (
    TableState,
    TableStore,
    all_cells,
    cell_columns,
    has_column,
    other_columns,
    stored_cells,
    table_store,
)
from nearkin.tabular.training import progress_reporter, train
from nearkin.tabular.validation import (
    FitOptions,
    TableInput,
    check_classes,
    check_constraints,
    check_exposure,
    leak_message,
    time_column_of,
    warn_of_drift,
    warn_of_fitted_rows,
)

# A value this many standard deviations from those of all its nearest rows starts to make a query unfamiliar.
_TOLERATED_GAP = 6.0
_NEAREST_FOR_FAMILIARITY = 5
_CELLS_PER_WAVE = 2**20  # A wave is a batch of queries that are searched together.
_BACKTEST_FOLDS = 2  # Few folds keep the backtest quick, and make its errors slightly larger, which is the safe side.


class TableModel(TableInput, LazyEstimator):
    """A lazy model whose store holds encoded rows beside their original cells."""

    n_neighbors: int | str
    weights: str
    algorithm: str
    trees: bool
    monotonic_cst: Mapping[Any, int] | None
    time_column: Any
    verbose: bool
    class_weight: ClassWeight = None

    def refit(self) -> Self:
        """Fit again on the rows now stored, which renews scales, weights and calibration. Ids and types are kept."""
        with self._changeable().change_lock:
            store, state = self._store, self._store.learned
            types = state.predictor.encoding.column_types(state.schema.kinds)
            cells = stored_cells(store, np.arange(len(store)))
            learned = state.predictor.column_names
            columns = {name: values for name, values in other_columns(store).items() if name not in learned}
            fresh = self._fitted_store(cells, columns, store.labels, state.schema, types, state.target_name)
            self._store = fresh.succeeding(store)
        return self

    def kneighbors(
        self,
        X: Data = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        among: Data = None,
        return_ids: bool = False,
        where: Where = None,
        same: Data = None,
        within: Within = None,
    ) -> Any:
        """Find the stored rows that are nearest under the learned metric, ordered by (distance, row).

        Parameters
        ----------
        X : table of shape (queries, columns), optional
            By default, each stored row, which is then not its own neighbour.
        n_neighbors : int, optional
            By default ``n_neighbors_``, or as many as the conditions leave any query, if those are fewer.
        return_distance : bool, default=True
            Whether to give the distances too.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer. There must be at least ``n_neighbors``.
        return_ids : bool, default=False
            Give ids in place of positions, ready for ``remove`` and ``among``.
        where, same, within
            As for ``predict``. Places that they leave empty have an infinite distance, and the position -1 or no id.

        Returns
        -------
        distances : ndarray of shape (queries, n_neighbors)
            Only with ``return_distance``.
        rows : ndarray of shape (queries, n_neighbors)
            Positions in ``ids_``, or ids.
        """
        lookup = self._table_lookup(X, among, where, same, within)
        k = lookup.store.learned.predictor.k if n_neighbors is None else check_count("n_neighbors", n_neighbors)
        may_leave_gaps = where is not None or same is not None or within is not None
        distances, rows = np.full((len(lookup), k), np.inf), np.full((len(lookup), k), -1)
        for queries, in_pool, _ in lookup.searches():
            if may_leave_gaps:
                found = replace(in_pool, k=checked_k(k, in_pool)).all()
                places = queries[found.queries], np.arange(found.entries) - found.starts[found.queries]
                distances[places], rows[places] = found.distances, named_rows(in_pool.store, found.rows, False)
            else:
                distances[queries], nearest_rows = nearest(in_pool, k)
                rows[queries] = named_rows(in_pool.store, nearest_rows, False)
        most_found = np.count_nonzero((rows >= 0).any(axis=0))
        if n_neighbors is None and most_found:
            distances, rows = distances[:, :most_found], rows[:, :most_found]
        names: AnyArray = rows
        if return_ids:
            names = lookup.store.take("ids", np.maximum(rows, 0).ravel()).reshape(rows.shape)
            if (rows < 0).any():
                names = np.where(rows < 0, np.array(None), names)
        return (distances, names) if return_distance else names

    def familiarity(
        self, X: Data, *, among: Data = None, where: Where = None, same: Data = None, within: Within = None
    ) -> FloatArray:
        """How much each query is like the stored rows, from 0 to 1, of shape (queries,).

        It is the share of stored rows that lie at least as far from their own neighbours. For rows like the stored
        ones it is uniform, so about 1% of them fall below 0.01. A query that holds no evidence gets 0.

        Parameters
        ----------
        X, among, where, same, within
            As for ``predict``. A query that they leave no row gets 0.
        """
        lookup = self._table_lookup(X, among, where, same, within)
        lookup.store.learned.warn_if_stale()
        encoding = lookup.store.learned.predictor.encoding
        remoteness, widest_gaps = np.full(len(lookup), np.inf), np.zeros(len(lookup))
        for queries, in_pool, _ in lookup.searches():
            search = replace(in_pool, k=_NEAREST_FOR_FAMILIARITY, ties=True)
            for span, voters in search.voters(_CELLS_PER_WAVE // (len(encoding.codings) + 1)):
                found, wave = voters.found, queries[span]
                remoteness[wave] = Evidence.of(voters, np.zeros(len(found)), np.zeros(len(found))).remoteness
                # The distance understates an extreme value, since it compresses tails and gives some columns little
                # weight. So each quantity is also compared, in standard deviations, with the closest neighbour's value.
                ours = encoding.deviations(lookup.table.take(wave))[found.queries]
                theirs = encoding.deviations(stored_cells(in_pool.store, found.rows))
                least_gaps = np.fmin.reduceat(np.abs(ours - theirs), found.starts[:-1])
                widest_gaps[wave] = np.fmax.reduce(least_gaps, axis=1, initial=0.0)
        shares = familiarities(lookup.store, uncertainty.usual_record(lookup), remoteness, self.n_jobs)
        penalties = np.exp(-np.clip(widest_gaps - _TOLERATED_GAP, 0, 500))
        return np.where(encoding.known(lookup.table), shares * penalties, 0.0)

    @property
    def notes_(self) -> list[str]:
        """Sentences on columns that were set aside or that leak, on unreadable cells, and on rows that repeat."""
        state = self._snapshot().learned
        return [*state.schema.notes, *state.notes, *map(leak_message, state.leaking_columns)]

    @property
    def leaking_columns_(self) -> list[str]:
        """The columns that alone give the target away."""
        return list(self._snapshot().learned.leaking_columns)

    @property
    def time_column_(self) -> str | None:
        """The column of dates that orders the rows, as given or found."""
        return self._snapshot().learned.time_column

    @property
    def n_neighbors_(self) -> int:
        """The number of neighbours, as given or chosen."""
        return int(self._snapshot().learned.predictor.k)

    @property
    def weights_(self) -> str:
        """The weighting of neighbours, as given or chosen."""
        return str(self._snapshot().learned.predictor.weights)

    @property
    def calibration_stale_(self) -> bool:
        """Whether a class is new, or a quarter as many rows as were fitted have been added or removed since."""
        return bool(self._snapshot().learned.is_stale)

    # Fitting.

    def _fit(self, X: Data, y: Data, sample_weight: Data, ids: Data, groups: Data, exposure: Data = None) -> Self:
        with fitting(self, X, y):
            self._check_settings()
            table, types, schema = self._read(X)
            k = self._training_options(schema).n_neighbors
            if k is not None and k > table.rows:
                raise ValueError(f"Expected n_neighbors <= n_samples, but n_neighbors = {k}, n_samples = {table.rows}.")
            ids = _given_ids(ids, table, schema)
            ids = np.arange(table.rows) if ids is None else ids
            weights = check_row_weights(sample_weight, table.rows)
            columns, labels = checked_columns(self, table.rows, y, weights, ids, groups)
            if columns["targets"].shape[1:] == (1,):
                columns["targets"] = columns["targets"][:, 0]
            if exposure is not None:
                columns["exposure"] = check_exposure(exposure, table.rows, X)
            if (index := _frame_index(X)) is not None and not np.array_equal(index, np.arange(table.rows)):
                columns["index"] = index
            most_rows = self.max_instances or table.rows
            kept = np.flatnonzero(columns["weights"])[-most_rows:]
            columns = {name: values[kept] for name, values in columns.items()}
            cells = schema.clean(table, warn=False).take(kept)  # This is a copy, since the caller keeps X.
            name = getattr(y, "name", None)
            self._store = self._fitted_store(cells, columns, labels, schema, types, name if type(name) is str else None)
            self._name_features(schema)
        return self

    def _fitted_store(
        self,
        cells: Table,
        columns: dict[str, AnyArray],
        labels: tuple[Labels, ...],
        schema: Schema,
        types: ColumnTypes,
        target_name: str | None,
    ) -> TableStore:
        """Learn from these rows, run a backtest if they have dates, and warn of what looks wrong in them."""
        options = self._training_options(schema)
        if labels:
            check_classes(labels[0].values[columns["targets"]], options)
        store = train(cells, schema, types, columns, labels, options)
        state = replace(store.learned, target_name=target_name)

        def fit_rows(rows: IntArray) -> TableStore:
            """A model of only these rows, with the settings that were chosen for all."""
            options.report("fitting the earlier rows again, for a backtest")
            predictor = state.predictor
            k = min(predictor.k, len(rows) - 1)
            settings = replace(options, n_neighbors=k, weights=predictor.weights, target_scale=predictor.target_scale)
            part = {name: values[rows] for name, values in columns.items()}
            return train(cells.take(rows), schema, types, part, labels, replace(settings, n_folds=_BACKTEST_FOLDS))

        if state.time_column is not None:
            state = replace(state, backtest=uncertainty.backtest(store, fit_rows, self.n_jobs))
        warn_of_fitted_rows(store)
        return store.replace(learned=state)

    def _training_options(self, schema: Schema) -> FitOptions:
        """The checked parameters."""
        k = None
        if not (isinstance(self.n_neighbors, str) and self.n_neighbors == "auto"):
            k = check_count("n_neighbors, unless 'auto',", self.n_neighbors)
        weights = check_choice("weights", self.weights, {"auto", *WEIGHTINGS})
        options = self._fit_options(schema)
        time_column = time_column_of(self.time_column, schema.kinds, schema.named)
        return replace(
            options,
            algorithm=check_choice("algorithm", self.algorithm, set(ALGORITHMS) - {"in_place"}),
            class_weight=dict(self.class_weight) if isinstance(self.class_weight, dict) else self.class_weight,
            trees=check_flag("trees", self.trees),
            n_neighbors=k,
            weights=None if weights == "auto" else weights,
            monotonic=check_constraints(self.monotonic_cst, schema),
            time_column=None if time_column in options.unused else time_column,
            report=progress_reporter(check_flag("verbose", self.verbose)),
        )

    def _importances(self) -> dict[str, float]:
        return self._snapshot().learned.predictor.importances

    def _layout(self) -> tuple[Schema, Encoding]:
        state = self._snapshot().learned
        return state.schema, state.predictor.encoding

    # Answering.

    def _table_lookup(
        self,
        X: Data,
        among: Data = None,
        where: Where = None,
        same: Data = None,
        within: Within = None,
        exposure: Data = None,
    ) -> TableLookup:
        store = self._snapshot()
        state = store.learned
        if X is None:
            lookup = TableLookup.of_stored(store, np.arange(len(store)), self.n_jobs)
        else:
            table = state.schema.read(X, type(self).__name__, state.predictor.encoding.levels)
            lookup = TableLookup(store, table, None, self.n_jobs)
            warn_of_drift(store, table)
        if exposure is not None:
            lookup = replace(lookup, exposure=check_exposure(exposure, len(lookup), X))
        return replace(lookup, conditions=Conditions.of(store, among, where, same, within))

    def _explanation(self, X: Data, lookup: TableLookup) -> TableExplanation:
        # The explanation outlives this call while the caller keeps X, so it gets a copy of the queries.
        return TableExplanation(lookup.take(np.arange(len(lookup))), _frame_index(X), codec_of(self))

    # Changing and storing.

    def _with_rows(
        self,
        store: TableStore,
        X: Data,
        y: Data,
        sample_weight: Data,
        ids: Data,
        groups: Data,
        exposure: Data = None,
        *,
        replaces: bool = False,
    ) -> TableStore:
        before = store.learned
        given = before.schema.match(X, type(self).__name__)
        levels = before.predictor.encoding.levels
        cells = before.schema.clean(given, levels=levels, adding=True).take(np.arange(given.rows))
        ids = _given_ids(ids, given, before.schema)
        columns, labels = checked_columns(self, cells.rows, y, sample_weight, ids, groups, store, replaces=replaces)
        if has_column(store, "index"):
            index = _frame_index(X)
            columns["index"] = columns.get("ids", store.next_id + np.arange(cells.rows)) if index is None else index
        if has_column(store, "exposure"):
            columns["exposure"] = check_exposure(1.0 if exposure is None else exposure, cells.rows, X)
        elif exposure is not None:
            raise ValueError("The stored rows have no exposure. Give exposure to fit first.")

        has_new_class = bool(labels) and np.count_nonzero(labels[0].sizes) > np.count_nonzero(store.labels[0].sizes)
        state = replace(
            before,
            predictor=before.predictor.counted(cells, +1),
            changes=before.changes + cells.rows,
            has_new_class=before.has_new_class or bool(has_new_class),
        )
        if not before.is_stale:
            state.warn_if_stale()
        store = _with_state(store, state)
        points, features = state.predictor.encoding.points_and_features(cells)
        further = state.predictor.further_columns(cells, features, columns, self.n_jobs)
        ids = columns.get("ids", store.next_id + np.arange(cells.rows))
        positions = store.rows_of(ids)
        old_rows = positions[positions >= 0]
        if len(old_rows):
            store = store.replace(learned=state.with_rows_replaced(stored_cells(store, old_rows), old_rows))
        store = store.added(Batch(points, cell_columns(cells) | columns | further, labels))
        has_weight = columns["weights"] > 0
        if not has_weight.all():
            store = self._without_rows(store, np.sort(store.rows_of(ids[~has_weight])))
        new_rows = np.sort(store.rows_of(ids[has_weight]))
        return self._within_window(uncertainty.with_added_rows_recorded(store, new_rows, self.n_jobs))

    def _without_rows(self, store: TableStore, rows: IntArray) -> TableStore:
        state = store.learned.without_rows(stored_cells(store, rows), rows)
        if not store.learned.is_stale:
            state.warn_if_stale()
        return store.replace(learned=state).removed(rows)

    def _export(self) -> dict[str, Any]:
        store = self._snapshot()
        cells = {name: column.values for name, column in all_cells(store).columns.items()}
        names = [
            name for name in ("index", "exposure", *store.learned.predictor.column_names) if has_column(store, name)
        ]
        further = {name: store.column(name) for name in names}
        return {
            **export_columns(store),
            "cells": cells,
            "further_columns": further,
            **store.learned.export(store.labels),
        }

    def _restore(self, state: State) -> None:
        rows = len(state["ids"])
        columns, labels = restored_columns(self, state, rows)
        columns |= {name: np.array(values) for name, values in state["further_columns"].items()}
        schema = Schema.restore(state["schema"])
        cells = {name: Column(name, np.asarray(state["cells"][name])) for name in schema.kept}
        arrays = [*columns.values(), *(column.values for column in cells.values())]
        if not rows or any(array.shape[:1] != (rows,) for array in arrays):
            raise ValueError("The stored columns differ in length.")
        table = schema.clean(Table(cells, rows))
        if state["predictor"] is None:  # The state holds only rows, from which all else is learned again.
            types = ColumnTypes(schema.kinds, **state["column_types"])
            store = self._fitted_store(table, columns, labels, schema, types, None)
        else:
            learned = TableState.restore(state, schema, labels)
            if not columns.keys() >= set(learned.predictor.column_names):
                raise ValueError("The stored rows lack some of what was learned about them.")
            points = learned.predictor.encoding.points(table)
            store = table_store(points, table, columns, labels, learned, IndexChoice.restore(state["index"]))
        self._store = with_saved_ids(store, state)
        self._name_features(schema)


def _with_state(store: TableStore, state: TableState) -> TableStore:
    """The same rows under a new state. They are encoded again if its encoding has made room for new levels or terms."""
    encoding = state.predictor.encoding
    if len(encoding.owners) == len(store.learned.predictor.encoding.owners):
        return store.replace(learned=state)
    cells = stored_cells(store, np.arange(len(store)))
    wider = table_store(encoding.points(cells), cells, other_columns(store), store.labels, state, store.choice)
    return wider.succeeding(store)


def _frame_index(X: Data) -> AnyArray | None:
    """A pandas frame's row labels, as integers or text."""
    if not isinstance(X, pd.DataFrame):
        return None
    if isinstance(X.index.dtype, np.dtype) and X.index.dtype.kind == "i":
        return X.index.to_numpy(np.int64, copy=True)
    return np.fromiter(map(str, X.index.to_flat_index().astype(str).to_numpy(object)), object, len(X))


def _given_ids(ids: Data, table: Table, schema: Schema) -> Data:
    """The ids that were passed, or else those in the id column, or else ``None``."""
    if ids is not None or schema.id_column is None:
        return ids
    column = table[schema.id_column]
    if column.missing.any():
        raise RowError("", int(column.missing.argmax()), column.name, " has no id.")
    return check_ids(column.values.astype(str) if column.values.dtype.kind == "M" else column.values)
