"""Fitting, searching, changing and storing the table models."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, State
from nearkin._errors import RowError
from nearkin.base.batches import checked_columns, export_columns, restored_columns
from nearkin.base.fitted import fitting
from nearkin.base.lazy import LazyEstimator
from nearkin.base.validation import check_choice, check_count, check_flag, check_ids, check_row_weights
from nearkin.data.column import Column
from nearkin.data.conditions import Where
from nearkin.data.inference import ColumnTypes
from nearkin.data.schema import Schema
from nearkin.data.table import Table
from nearkin.encoding.vectors import Encoding
from nearkin.neighbors.conformal import Evidence, Record, familiarities
from nearkin.neighbors.nearest import checked_k, named_rows, nearest
from nearkin.neighbors.vote import WEIGHTINGS
from nearkin.search.choice import ALGORITHMS, IndexChoice
from nearkin.store.labels import ClassWeight
from nearkin.store.snapshot import Batch
from nearkin.tabular.arguments import TableInput
from nearkin.tabular.explanation import TableExplanation
from nearkin.tabular.question import Question
from nearkin.tabular.state import TableState, TableStore, cell_columns, stored_cells, table_store
from nearkin.tabular.training import Trainer

# A value this many standard deviations from all of its nearest rows' starts to make a query unfamiliar.
_TOLERATED_GAP = 6.0


class TableModel(TableInput, LazyEstimator):
    """A lazy model whose store holds encoded rows beside their original cells."""

    n_neighbors: int | str
    weights: str
    algorithm: str
    trees: bool
    class_weight: ClassWeight = None

    def fit(self, X: Data, y: Data, sample_weight: Data = None, ids: Data = None, groups: Data = None) -> Self:
        """Infer the columns' types, fix their scales, learn what matters, choose the settings and calibrate.

        Parameters
        ----------
        X : pandas, polars or Arrow table, dict of columns, or array-like of shape (rows, columns)
            The rows to store.
        y : array-like of shape (rows,)
            Their targets. A regressor also takes the shape (rows, outputs).
        sample_weight : array-like of shape (rows,), optional
            Scales each row's vote, and its say in what is learned. A row of weight 0 is not stored.
        ids : array-like of int or str, optional
            A unique id for each row. By default, its cell in ``id_column``, or else its position.
        groups : array-like of shape (rows,), optional
            Labels rows that belong together. Wherever a row is left out of its own neighbours, its whole group is.
        """
        with fitting(self, X, y):
            self._check_settings()
            table, types, schema = self._read(X)
            ids = np.arange(table.rows) if (ids := _ids(ids, table, schema)) is None else ids
            columns, labels = checked_columns(
                self, table.rows, y, check_row_weights(sample_weight, table.rows), ids, groups
            )
            if columns["targets"].shape[1:] == (1,):
                columns["targets"] = columns["targets"][:, 0]
            if (index := frame_index(X)) is not None and not np.array_equal(index, np.arange(table.rows)):
                columns["index"] = index
            kept = np.flatnonzero(columns["weights"])[-(self.max_instances or table.rows) :]
            columns = {name: values[kept] for name, values in columns.items()}
            table = schema.clean(table, warn=False).take(kept)  # A copy, since the caller keeps X.
            self._store = self._trainer(schema, types, table.rows).store(table, columns, labels)
            self._name_features(schema)
        return self

    def refit(self) -> Self:
        """Fit again on the rows now stored, which renews scales, weights and calibration. Ids and types are kept."""
        with self._changeable().change_lock:
            store, state = self._store.compact(), self._store.learned
            trainer = self._trainer(state.schema, state.encoding.column_types(state.schema.kinds), len(store))
            table = stored_cells(store, np.arange(len(store)))
            fresh = trainer.store(table, dict(store.segments[0].columns), store.labels)
            self._store = fresh.replace(next_id=store.next_id, change_lock=store.change_lock)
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
    ) -> Any:
        """Find the stored rows that are nearest under the learned metric, ordered by (distance, row).

        Parameters
        ----------
        X : table of shape (queries, columns), optional
            By default, each stored row, which is then not its own neighbour.
        n_neighbors : int, optional
            By default ``n_neighbors_``, or as many as ``where`` and ``same`` leave any query, if those are fewer.
        return_distance : bool, default=True
            Whether to give the distances too.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer. There must be at least ``n_neighbors``.
        return_ids : bool, default=False
            Give ids in place of positions, ready for ``remove`` and ``among``.
        where, same
            As for ``predict``. Places that they leave empty have an infinite distance, and the position -1 or no id.

        Returns
        -------
        distances : ndarray of shape (queries, n_neighbors)
            Only with ``return_distance``.
        rows : ndarray of shape (queries, n_neighbors)
            Positions in ``ids_``, or ids.
        """
        question = self._question(X, among, where, same)
        k = question.store.learned.rule.k if n_neighbors is None else check_count("n_neighbors", n_neighbors)
        distances, rows = np.full((question.table.rows, k), np.inf), np.full((question.table.rows, k), -1)
        for queries, (asked, _) in question.searches():
            if where is None and same is None:
                distances[queries], found_rows = nearest(asked, k)
                rows[queries] = named_rows(asked.store, found_rows, False)
                continue
            found = replace(asked, k=checked_k(k, asked)).all()
            places = queries[found.queries], np.arange(found.entries) - found.starts[found.queries]
            distances[places], rows[places] = found.distances, named_rows(asked.store, found.rows, False)
        if n_neighbors is None and 0 < (filled := (rows >= 0).any(axis=0).sum()) < k:
            distances, rows = distances[:, :filled], rows[:, :filled]
        names: AnyArray = rows
        if return_ids:
            names = question.store.take("ids", np.maximum(rows, 0).ravel()).reshape(rows.shape)
            names = np.where(rows < 0, np.array(None), names) if (rows < 0).any() else names
        return (distances, names) if return_distance else names

    def familiarity(self, X: Data, *, among: Data = None, where: Where = None, same: Data = None) -> FloatArray:
        """How much each query is like the stored rows, from 0 to 1, of shape (queries,).

        It is the share of stored rows that lie at least as far from their own neighbours. For rows like the stored
        ones it is uniform, so about 1% of them fall below 0.01. A query that holds no evidence gets 0.

        Parameters
        ----------
        X, among, where, same
            As for ``predict``. A query that they leave no row gets 0.
        """
        question = self._question(X, among, where, same)
        store, table, encoding = question.store, question.table, question.store.learned.encoding
        remoteness, gaps = np.full(table.rows, np.inf), np.zeros(table.rows)
        for queries, search in question.searches():
            for span, voters in search.lookup(5).voters(2**20 // (len(encoding.codings) + 1)):
                found, at = voters.found, queries[span]
                remoteness[at] = Evidence.of(voters, np.zeros(len(found)), np.zeros(len(found))).remoteness
                # Distances play down far tails and idle columns, but a wild value there is unfamiliar all the same.
                theirs = encoding.deviations(stored_cells(search.asked.store, found.rows))
                apart = np.abs(encoding.deviations(table.take(at))[found.queries] - theirs)
                gaps[at] = np.fmax.reduce(np.fmin.reduceat(apart, found.starts[:-1]), axis=1, initial=0.0)
        tameness = np.exp(-np.clip(gaps - _TOLERATED_GAP, 0, 500))
        return familiarities(store, self._record(question), remoteness, self.n_jobs) * tameness * encoding.known(table)

    @property
    def notes_(self) -> list[str]:
        """Sentences on the columns that were set aside, on cells that could not be read, and on rows that repeat."""
        state = self._snapshot().learned
        return [*state.schema.notes, *state.notes]

    @property
    def n_neighbors_(self) -> int:
        """The number of neighbours, as given or chosen."""
        return int(self._snapshot().learned.rule.k)

    @property
    def weights_(self) -> str:
        """The weighting of neighbours, as given or chosen."""
        return str(self._snapshot().learned.rule.weights)

    @property
    def calibration_stale_(self) -> bool:
        """Whether a class is new, or a quarter as many rows as were fitted have been added or removed since."""
        return bool(self._snapshot().learned.is_stale)

    def _wants_slopes(self) -> bool | None:
        return False

    def _layout(self) -> tuple[Schema, Encoding]:
        return self._snapshot().learned.layout

    def _trainer(self, schema: Schema, types: ColumnTypes, rows: int) -> Trainer:
        options = replace(self._fit_options(schema, self._wants_slopes()), trees=check_flag("trees", self.trees))
        choice = IndexChoice(check_choice("algorithm", self.algorithm, set(ALGORITHMS) - {"in_place"}))
        is_auto = isinstance(self.n_neighbors, str) and self.n_neighbors == "auto"
        k = None if is_auto else check_count("n_neighbors, unless 'auto',", self.n_neighbors)
        if k is not None and k > rows:
            raise ValueError(f"Expected n_neighbors <= n_samples, but n_neighbors = {k}, n_samples = {rows}.")
        weights = None if check_choice("weights", self.weights, {"auto", *WEIGHTINGS}) == "auto" else self.weights
        class_weight = dict(self.class_weight) if isinstance(self.class_weight, dict) else self.class_weight
        return Trainer(schema, types, options, choice, k, weights, class_weight)

    def _question(self, X: Data, among: Data, where: Where, same: Data) -> Question:
        store = self._snapshot()
        if X is None:
            return Question.of_stored(store, np.arange(len(store)), self.n_jobs).under(among, where, same)
        table = store.learned.schema.read(X, type(self).__name__, store.learned.encoding.levels)
        return Question(store, table, self.n_jobs).under(among, where, same)

    def _explanation(self, X: Data, among: Data, where: Where, same: Data) -> TableExplanation:
        question = self._question(X, among, where, same)
        # The explanation outlives this call, and the caller keeps X.
        return TableExplanation(question.of_queries(np.arange(question.table.rows)), frame_index(X))

    def _record(self, question: Question) -> Record:
        question.store.learned.warn_if_stale()
        return question.record()

    def _with_rows(
        self, store: TableStore, X: Data, y: Data, sample_weight: Data, ids: Data, groups: Data
    ) -> TableStore:
        before = store.learned
        given = before.schema.match(X, type(self).__name__)
        table = before.schema.clean(given, levels=before.encoding.levels, adding=True).take(np.arange(given.rows))
        ids = _ids(ids, given, before.schema)
        columns, labels = checked_columns(self, table.rows, y, sample_weight, ids, groups, store)
        if "index" in store.segments[0].columns:
            index = frame_index(X)
            columns["index"] = columns.get("ids", store.next_id + np.arange(table.rows)) if index is None else index
        is_new = bool(labels) and np.count_nonzero(labels[0].sizes) > np.count_nonzero(store.labels[0].sizes)
        encoding, changes = before.encoding.counted(table, +1), before.changes + table.rows
        state = replace(before, encoding=encoding, changes=changes, has_new_class=before.has_new_class or bool(is_new))
        if len(encoding.owners) != len(before.encoding.owners):  # It has made room for new levels or terms.
            kept, cells = store.compact().segments[0].columns, stored_cells(store, np.arange(len(store)))
            wider = table_store(cells, kept, store.labels, state, store.choice)
            store = wider.replace(next_id=store.next_id, change_lock=store.change_lock)
        if not before.is_stale:
            state.warn_if_stale()
        weightless = len(store) + np.flatnonzero(columns["weights"] == 0)
        store = store.replace(learned=state).added(Batch(encoding.points(table), cell_columns(table) | columns, labels))
        return self._within_window(self._without_rows(store, weightless) if len(weightless) else store)

    def _without_rows(self, store: TableStore, rows: IntArray) -> TableStore:
        before = store.learned
        encoding = before.encoding.counted(stored_cells(store, rows), -1)
        state = replace(
            before, encoding=encoding, record=before.record.without(rows), changes=before.changes + len(rows)
        )
        if not before.is_stale:
            state.warn_if_stale()
        return store.replace(learned=state).removed(rows)

    def _export(self) -> dict[str, Any]:
        store = self._snapshot()
        cells = {name: store.column(f"cells:{name}") for name in store.learned.schema.kept}
        index = store.column("index") if "index" in store.segments[0].columns else None
        return {**export_columns(store), "cells": cells, "frame_index": index, **store.learned.export()}

    def _restore(self, state: State) -> None:
        rows = len(state["ids"])
        learned, (columns, labels) = TableState.restore(state, rows), restored_columns(self, state, rows)
        columns |= {} if state["frame_index"] is None else {"index": np.array(state["frame_index"])}
        cells = {name: Column(name, np.asarray(state["cells"][name])) for name in learned.schema.kept}
        lengths = {each.shape[:1] for each in (*columns.values(), *(column.values for column in cells.values()))}
        if not rows or lengths != {(rows,)}:
            raise ValueError("The stored columns differ in length.")
        table = learned.schema.clean(Table(cells, rows))
        store = table_store(table, columns, labels, learned, IndexChoice.restore(state["index"]))
        self._store = store.replace(next_id=max(store.next_id, check_count("next_id", state["next_id"], 0)))
        self._name_features(learned.schema)


def frame_index(X: Data) -> AnyArray | None:
    """A pandas frame's row labels, as integers or text."""
    if not isinstance(X, pd.DataFrame):
        return None
    if isinstance(X.index.dtype, np.dtype) and X.index.dtype.kind == "i":
        return X.index.to_numpy(np.int64, copy=True)
    return np.fromiter(map(str, X.index.to_flat_index().astype(str).to_numpy(object)), object, len(X))


def _ids(given: Data, table: Table, schema: Schema) -> Data:
    if given is not None or schema.id_column is None:
        return given
    if (column := table[schema.id_column]).missing.any():
        raise RowError("", int(column.missing.argmax()), column.name, " has no id.")
    return check_ids(column.values.astype(str) if column.values.dtype.kind == "M" else column.values)
