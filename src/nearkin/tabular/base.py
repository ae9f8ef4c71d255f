"""What the two table models share: fitting, searching, changing and storing their rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, State
from nearkin._errors import LeakWarning, RowError, warn_caller
from nearkin.base.batches import Columns, checked_columns, export_columns, restored_columns, with_saved_ids
from nearkin.base.copies import evenly_drawn
from nearkin.base.fitted import fitting
from nearkin.base.lazy import LazyEstimator
from nearkin.base.targets import check_same_order, codec_of
from nearkin.base.validation import check_choice, check_count, check_flag, check_ids, check_row_weights
from nearkin.data.conditions import Where
from nearkin.data.inference import ColumnTypes
from nearkin.data.schema import Schema
from nearkin.data.table import Column, Table, find_column
from nearkin.encoding.vectors import Encoding
from nearkin.neighbors.conformal import MOST_RECORDED, Evidence, Record, familiarities
from nearkin.neighbors.nearest import checked_k, named_rows, nearest
from nearkin.neighbors.vote import WEIGHTINGS
from nearkin.search.choice import ALGORITHMS, IndexChoice
from nearkin.store.labels import ClassWeight, Labels
from nearkin.store.snapshot import Batch
from nearkin.tabular import checks, uncertainty
from nearkin.tabular.arguments import TableInput
from nearkin.tabular.explanation import TableExplanation
from nearkin.tabular.queries import Conditions, TableLookup, Within
from nearkin.tabular.state import (
    TableState,
    TableStore,
    cell_columns,
    has_column,
    other_columns,
    stored_cells,
    stored_column,
    table_store,
)
from nearkin.tabular.training import FitOptions, Trained, train

# A value this many standard deviations from those of all its nearest rows starts to make a query unfamiliar.
_TOLERATED_GAP = 6.0
_NEAREST_FOR_FAMILIARITY = 5
_CELLS_PER_WAVE = 2**20
_MOST_WILD_ROWS_NAMED = 5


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
        longest = np.count_nonzero((rows >= 0).any(axis=0))
        if n_neighbors is None and longest:
            distances, rows = distances[:, :longest], rows[:, :longest]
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
                # Distances play down far tails and idle columns, but a wild value there is unfamiliar all the same.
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
        return [*state.schema.notes, *state.notes, *map(checks.leak_message, state.leaking_columns)]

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
            kept = np.flatnonzero(columns["weights"])[-(self.max_instances or table.rows) :]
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
        """Learn from these rows, measure the errors of what was learned, and warn of what looks wrong in them."""
        options = self._training_options(schema)
        if labels:
            _check_classes(_recoded(columns, labels)[1][0], self.class_weight, options)
        trained = self._trained(cells, columns, labels, schema, types, options)
        store, state = trained.store, trained.store.learned
        groups = trained.grouped_store.column("groups") if trained.grouped_store.has_groups else None

        def fit_rows(rows: IntArray) -> TableStore:
            part = {name: values[rows] for name, values in columns.items()}
            chosen = replace(options, target_scale=state.predictor.target_scale, weights=state.predictor.weights)
            chosen = replace(chosen, n_neighbors=min(state.predictor.k, len(rows) - 1))
            return self._trained(cells.take(rows), part, labels, schema, types, chosen).store

        if state.time_column is not None:
            state = replace(state, backtest=uncertainty.backtest(store, fit_rows, self.n_jobs))
        names = [name for names in state.attributes_by_importance for name in names]
        leaking = checks.leaking_columns(cells, names, store.column("targets"), groups)
        for name in leaking:
            warn_caller(LeakWarning(checks.leak_message(name), name))
        if len(trained.wild_rows):
            warn_caller(_wild_rows_message(store, trained.wild_rows))
        return store.replace(learned=replace(state, leaking_columns=tuple(leaking), target_name=target_name))

    def _trained(
        self,
        cells: Table,
        columns: dict[str, AnyArray],
        labels: tuple[Labels, ...],
        schema: Schema,
        types: ColumnTypes,
        options: FitOptions,
    ) -> Trained:
        """What training makes of these rows, with a store that has its state and its record of errors."""
        class_weight = dict(self.class_weight) if isinstance(self.class_weight, dict) else self.class_weight
        columns, labels = _recoded(columns, labels)
        choice = IndexChoice(check_choice("algorithm", self.algorithm, set(ALGORITHMS) - {"in_place"}))
        trained = train(cells, types, columns | cell_columns(cells), labels, options, choice)
        empty = Record.empty(trained.store.target_shape)
        state = TableState(
            schema=schema,
            predictor=trained.predictor,
            fitted_rows=cells.rows,
            record=empty,
            added_record=empty,
            backtest=empty,
            time_column=options.time_column,
            class_weight=class_weight,
            notes=tuple(trained.notes),
        )
        if cells.rows > 1:
            grouped, rows = trained.grouped_store.replace(learned=state), evenly_drawn(cells.rows, MOST_RECORDED)
            record = uncertainty.left_out_record(TableLookup.of_stored(grouped, rows, self.n_jobs))
            state = replace(state, record=record._replace(outcomes=record.outcomes * trained.error_ratio))
        return trained._replace(store=trained.store.replace(learned=state))

    def _training_options(self, schema: Schema) -> FitOptions:
        """The checked parameters."""
        k = None
        if not (isinstance(self.n_neighbors, str) and self.n_neighbors == "auto"):
            k = check_count("n_neighbors, unless 'auto',", self.n_neighbors)
        weights = check_choice("weights", self.weights, {"auto", *WEIGHTINGS})
        options = self._fit_options(schema, False)
        time_column = time_column_of(self.time_column, schema.kinds, schema.named)
        return replace(
            options,
            trees=check_flag("trees", self.trees),
            n_neighbors=k,
            weights=None if weights == "auto" else weights,
            monotonic=_checked_constraints(self.monotonic_cst, schema),
            time_column=None if time_column in options.unused else time_column,
            verbose=check_flag("verbose", self.verbose),
        )

    def _importances(self) -> dict[str, float]:
        return self._snapshot().learned.predictor.importances

    def _layout(self) -> tuple[Schema, Encoding]:
        state = self._snapshot().learned
        return state.schema, state.predictor.encoding

    # Answering.

    def _table_lookup(
        self, X: Data, among: Data, where: Where, same: Data, within: Within, exposure: Data = None
    ) -> TableLookup:
        store = self._snapshot()
        state = store.learned
        if X is None:
            lookup = TableLookup.of_stored(store, np.arange(len(store)), self.n_jobs)
        else:
            table = state.schema.read(X, type(self).__name__, state.predictor.encoding.levels)
            lookup = TableLookup(store, table, None, self.n_jobs)
            if table.rows >= checks.FEWEST_QUERIES:
                checks.warn_of_drift(store, table)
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
        points, further = state.predictor.stored(cells, columns, self.n_jobs)
        ids = columns.get("ids", store.next_id + np.arange(cells.rows))
        old_rows = store.rows_of(ids)
        if len(old_rows := old_rows[old_rows >= 0]):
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
        cells = {name: stored_column(store, name).values for name in store.learned.schema.kept}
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


def time_column_of(setting: Any, kinds: Mapping[str, str], named: bool = True) -> str | None:
    """The column that a ``time_column`` parameter means, among columns of these kinds."""
    if setting is None:
        return None
    if isinstance(setting, str) and setting == "auto":
        dates = [name for name, kind in kinds.items() if kind == "date"]
        return dates[0] if len(dates) == 1 else None
    name = find_column(setting, kinds, named)
    if kinds[name] != "date":
        raise ValueError(f"time_column must hold dates, but column {name!r} has the type {kinds[name]!r}.")
    return name


def check_exposure(exposure: Data, rows: int, X: Data = None) -> FloatArray:
    """A positive number for each row, from one such number or from one for each."""
    try:
        check_same_order(X, exposure)
    except ValueError:
        raise ValueError(
            "X and exposure have the same index in a different order. Pass exposure.loc[X.index]."
        ) from None
    try:
        values = np.array(exposure, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError("exposure must be numbers: the time or the size that each row is counted over.") from None
    if values.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"exposure has shape {values.shape}, but X has {rows} rows: expected ({rows},).")
    values = np.resize(values, rows)
    is_valid = np.isfinite(values) & (values > 0)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise RowError("", row, None, f" has the exposure {values[row]:g}, which is not a positive number.")
    return values


def _checked_constraints(constraints: Any, schema: Schema) -> dict[str, int]:
    """The direction of each column that ``monotonic_cst`` constrains. As in scikit-learn, it may also list them all."""
    if constraints is None:
        return {}
    if not isinstance(constraints, Mapping):
        if np.shape(constraints) != (len(schema.kinds),):
            raise ValueError(f"monotonic_cst must be a dict such as {{'area': 1, 'age': -1}}; got {constraints!r}.")
        constraints = dict(zip(schema.kinds, constraints, strict=True))
    directions = {}
    for given, direction in constraints.items():
        name = find_column(given, schema.kinds, schema.named)
        if direction not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst[{name!r}] must be 1, -1 or 0; got {direction!r}.")
        if direction == 0 or name not in schema.used:
            continue
        if schema.kinds[name] not in ("number", "ordered", "boolean"):
            raise ValueError(
                f"monotonic_cst needs numbers, booleans or an ordered category, but column {name!r} has the type "
                f"{schema.kinds[name]!r}. column_types can give a category's levels in order."
            )
        directions[name] = int(direction)
    return directions


def _check_classes(labels: Labels, class_weight: ClassWeight, options: FitOptions) -> None:
    if class_weight is not None and not labels.weights(class_weight, strict=True).any():
        raise ValueError("class_weight gives every class the weight 0.")
    if options.monotonic and len(labels.classes) > 2:
        raise ValueError(f"monotonic_cst needs two classes, but y has {len(labels.classes)}.")


def _recoded(columns: dict[str, AnyArray], labels: tuple[Labels, ...]) -> Columns:
    """The rows with their classes coded as a first fit on these rows alone would code them."""
    if not labels:
        return columns, labels
    given = labels[0].values[columns["targets"]]
    codes, fresh = Labels.none(given).with_rows(given)
    return columns | {"targets": codes}, (fresh,)


def _with_state(store: TableStore, state: TableState) -> TableStore:
    """The same rows under a new state. They are encoded again if its encoding has made room for new levels or terms."""
    encoding = state.predictor.encoding
    if len(encoding.owners) == len(store.learned.predictor.encoding.owners):
        return store.replace(learned=state)
    cells = stored_cells(store, np.arange(len(store)))
    wider = table_store(encoding.points(cells), cells, other_columns(store), store.labels, state, store.choice)
    return wider.succeeding(store)


def _wild_rows_message(store: TableStore, rows: IntArray) -> str:
    named = rows[:_MOST_WILD_ROWS_NAMED]
    ids, targets = store.take("ids", named).tolist(), store.take("targets", named).tolist()
    listed = ", ".join(f"row {name!r} has {target}" for name, target in zip(ids, targets, strict=True))
    if len(rows) > len(named):
        listed += f", and there are {len(rows) - len(named):,} more"
    return f"Targets far from all the others are taken for mistakes, and have no vote: {listed}."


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
