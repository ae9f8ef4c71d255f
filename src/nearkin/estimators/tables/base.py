"""Fitting, changing and storing the table models."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points, State
from nearkin._errors import RowError
from nearkin.estimators.base.batches import checked_columns, export_columns, restored_columns
from nearkin.estimators.base.fitted import fitting
from nearkin.estimators.base.lazy import LazyEstimator
from nearkin.estimators.base.uncertainty import left_out_records, truths, with_uncertainty
from nearkin.estimators.base.validation import check_choice, check_count, check_ids
from nearkin.estimators.tables.arguments import TableInput
from nearkin.learn.neighbors import conformal
from nearkin.learn.neighbors.calibration import Calibration, fit_calibration
from nearkin.learn.neighbors.evidence import Evidence, Record
from nearkin.learn.neighbors.vote import WEIGHTINGS
from nearkin.search.choice import ALGORITHMS, IndexChoice
from nearkin.search.metric import resolve_metric
from nearkin.storage.keys import from_state, to_state
from nearkin.store.batch import Batch
from nearkin.store.labels import Labels
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store
from nearkin.tables.columns.inference import ColumnTypes
from nearkin.tables.columns.schema import Schema
from nearkin.tables.columns.table import Column, Table
from nearkin.tables.encoding.vectors import Encoding
from nearkin.tables.metric_learning.fitting import weigh_table
from nearkin.tables.metric_learning.selection import choose_rule
from nearkin.tables.prediction import Classes, Rule, Search

_RULE_KEYS = ("k", "weights", "ridges", "bounded")
_CALIBRATION_KEYS = ("smoothing", "sharpness", "bias")
_STALE_SHARE = 0.25
_MOST_TRIED = 3000
_FEWEST_RECORDED = 200
# A value this many standard deviations from all of its nearest rows' starts to make a query unfamiliar.
_TOLERATED_GAP = 6.0


class StaleCalibrationWarning(UserWarning):
    """A table model's rows have changed so much since it was fitted that its uncertainty may be off."""


@dataclass(frozen=True)
class TableState:
    """What is swapped together with the rows. ``changes`` counts those added and removed since ``fitted_rows``."""

    schema: Schema
    encoding: Encoding
    fitted_rows: int
    rule: Rule
    record: Record
    calibration: Calibration
    changes: int = 0
    has_new_class: bool = False

    @property
    def is_stale(self) -> bool:
        return self.has_new_class or self.changes > _STALE_SHARE * self.fitted_rows


TableStore = Store[TableState]


class TableModel(TableInput, LazyEstimator):
    """The store holds each row's encoded point, and its original cells in columns called "cells:" and their name."""

    n_neighbors: int | str
    weights: str
    algorithm: str

    def fit(self, X: Data, y: Data, *, ids: Data = None, groups: Data = None) -> Self:  # type: ignore[override]
        """Infer the columns' types, fix their scales, learn their weights, choose the settings and calibrate.

        Parameters
        ----------
        X : pandas, polars or Arrow table, dict of columns, or array-like of shape (rows, columns)
        y : array-like of shape (rows,)
        ids : array-like of int or str, optional
            A unique id for each row. By default, its cell in ``id_column``, or else its position.
        groups : array-like of shape (rows,), optional
            Labels rows that belong together. Wherever a row is left out of its own neighbours, its whole group is.
        """
        with fitting(self, X, y):
            self._check_settings()
            table, types, schema = self._read(X)
            newest = np.arange(table.rows)[-(self.max_instances or table.rows) :]
            ids = np.arange(table.rows) if (ids := _ids(ids, table, schema)) is None else ids
            columns, labels = checked_columns(self, table.rows, y, None, ids, groups)
            columns = {name: values[newest] for name, values in columns.items()}
            table = schema.clean(table, warn=False).take(newest)  # A copy, since the caller keeps X.
            self._store = self._learned(table, types, schema, columns, labels)
            self._name_features(schema)
        return self

    def refit(self) -> Self:
        """Fit again on the rows now stored, which renews scales, weights and calibration. Ids and types are kept."""
        with self._changeable().change_lock:
            store, state = self._store.compact(), self._store.learned
            table, types = self._cells(store, np.arange(len(store))), state.encoding.column_types(state.schema.kinds)
            fresh = self._learned(table, types, state.schema, dict(store.segments[0].columns), store.labels)
            self._store = fresh.replace(next_id=store.next_id, change_lock=store.change_lock)
        return self

    def familiarity(self, X: Data) -> FloatArray:
        """How much each query is like the stored rows, from 0 to 1, of shape (queries,).

        It is the share of stored rows that lie at least as far from their own neighbours. For rows like the stored
        ones it is uniform, so about 1% of them fall below 0.01. A query that holds no evidence gets 0.

        Parameters
        ----------
        X : table of shape (queries, columns)
        """
        store = self._snapshot()
        encoding, own = store.learned.encoding, self._lookup(None).left_out if X is None else None
        table = self._table(X, store) if own is None else self._cells(store, own)
        lookup = Lookup(store, encoding.points(table, queries=True), 5, ties=True, n_jobs=self.n_jobs, left_out=own)
        remoteness, gaps = np.empty(table.rows), np.empty(table.rows)
        for span, voters in lookup.voters(2**20 // (len(encoding.codings) + 1)):
            remoteness[span] = Evidence.of(voters, np.zeros(len(voters.found))).remoteness
            # Distances play down far tails and idle columns, but a wild value there is unfamiliar all the same.
            asked = encoding.deviations(table.take(span))[voters.found.queries]
            apart = np.abs(asked - encoding.deviations(self._cells(store, voters.found.rows)))
            gaps[span] = np.fmax.reduce(np.fmin.reduceat(apart, voters.found.starts[:-1]), axis=1, initial=0.0)
        tameness = np.exp(-np.clip(gaps - _TOLERATED_GAP, 0, 500))
        return conformal.familiarity(remoteness, self._records(store)[0].remoteness) * tameness * encoding.known(table)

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
        state = self._snapshot().learned
        return state.schema, state.encoding

    def _learned(
        self, table: Table, types: ColumnTypes, schema: Schema, columns: dict[str, AnyArray], labels: tuple[Labels, ...]
    ) -> TableStore:
        options = self._fit_options(schema, self._wants_slopes())
        choice = IndexChoice(check_choice("algorithm", self.algorithm, set(ALGORITHMS) - {"in_place"}))
        k = None if isinstance(self.n_neighbors, str) and self.n_neighbors == "auto" else self.n_neighbors
        if k is not None and check_count("n_neighbors, unless 'auto',", k) > table.rows:
            raise ValueError(f"Expected n_neighbors <= n_samples, but n_neighbors = {k}, n_samples = {table.rows}.")
        k = None if k is None else int(k)
        weights = None if check_choice("weights", self.weights, {"auto", *WEIGHTINGS}) == "auto" else self.weights
        if labels:  # As a first fit on these rows alone would code them.
            given = labels[0].values[columns["targets"]]
            columns["targets"], fresh = Labels.none(given).with_rows(given)
            labels = (fresh,)
        best: tuple[float, Rule, TableStore, list[Search]] | None = None
        for weighed in weigh_table(table, types, columns["targets"], options):
            rule, record = Rule(k or 1, weights or "uniform"), Record(np.empty(0, np.int64), *np.empty((3, 0)))
            state = TableState(schema, weighed.encoding, table.rows, rule, record, Calibration())
            store = _stored(table, columns, labels, state, choice)
            if table.rows < 2:
                return store
            trials = weighed.trials(store, self.n_jobs)
            tried = [each.part(slice(_MOST_TRIED)) for each in trials]
            rule, loss = choose_rule(tried, Classes.of(store), k, weights, weighed.ridges)
            best = best if best and best[0] <= loss else (loss, rule, store, trials)
        assert best is not None
        return self._calibrated(*best[1:])

    def _calibrated(self, rule: Rule, store: TableStore, trials: list[Search]) -> TableStore:
        evidence = Evidence.joined(each.evidence(rule, Classes.of(store)) for each in trials)
        rows = np.concatenate([each.left_out for each in trials])
        if store.labels:
            calibration = fit_calibration(evidence.estimates, truths(store, rows), store.labels[0].sizes)
            store = store.replace(learned=replace(store.learned, calibration=calibration))
        record = Record.of(
            rows, evidence._replace(estimates=calibrated(store, evidence.estimates)), truths(store, rows)
        )
        return store.replace(learned=replace(store.learned, rule=rule, record=record))

    def _table(self, X: Data, store: TableStore) -> Table:
        return store.learned.schema.read(X, type(self).__name__, store.learned.encoding.levels)

    def _cells(self, store: TableStore, rows: IntArray) -> Table:
        names = store.learned.schema.kept
        return Table({name: Column(name, store.take(f"cells:{name}", rows)) for name in names}, len(rows))

    def _points(self, X: Data, store: TableStore, *, copy: bool = False) -> Points:
        return store.learned.encoding.points(self._table(X, store), queries=True)

    def _lookup(self, X: Data, among: Data = None, *, allow_none: bool = False) -> Lookup:
        asked = super()._lookup(X, among, allow_none=allow_none)
        if X is None and len(asked.store) < 2:
            raise ValueError("Leave-one-out needs at least 2 stored rows.")
        return asked

    def _estimates(self, asked: Lookup) -> FloatArray:
        store = asked.store
        return calibrated(store, Search(asked, store.learned.encoding).estimates(store.learned.rule, Classes.of(store)))

    def _evidence(self, asked: Lookup) -> list[Evidence]:
        store = asked.store
        evidence = Search(asked, store.learned.encoding).evidence(store.learned.rule, Classes.of(store))
        return [evidence._replace(estimates=calibrated(store, evidence.estimates))]

    def _records(self, store: TableStore) -> list[Record]:
        warn_if_stale(state := store.learned)
        # Once most of the recorded rows have been removed, those now stored must stand in for them.
        is_worn = len(state.record.rows) < min(_FEWEST_RECORDED, len(store) // 2)
        return left_out_records(store, self._evidence, None, self.n_jobs) if is_worn else [state.record]

    def _with_uncertainty(self, X: Data, level: float) -> tuple[FloatArray, AnyArray]:
        asked = self._lookup(X)
        return with_uncertainty(asked.store, self._records(asked.store)[0], self._evidence(asked)[0], level)

    def _with_rows(
        self, store: TableStore, X: Data, y: Data, sample_weight: Data, ids: Data, groups: Data
    ) -> TableStore:
        if sample_weight is not None:
            raise ValueError(f"{type(self).__name__} takes no sample_weight.")
        before = store.learned
        given = before.schema.match(X, type(self).__name__)
        table = before.schema.clean(given, levels=before.encoding.levels, adding=True).take(np.arange(given.rows))
        columns, labels = checked_columns(self, table.rows, y, None, _ids(ids, given, before.schema), groups, store)
        is_new = bool(labels) and np.count_nonzero(labels[0].sizes) > np.count_nonzero(store.labels[0].sizes)
        encoding, changes = before.encoding.counted(table, +1), before.changes + table.rows
        state = replace(before, encoding=encoding, changes=changes, has_new_class=before.has_new_class or bool(is_new))
        if len(encoding.owners) != len(before.encoding.owners):  # It has made room for new levels or terms.
            kept, cells = store.compact().segments[0].columns, self._cells(store, np.arange(len(store)))
            wider = _stored(cells, kept, store.labels, state, store.choice)
            store = wider.replace(next_id=store.next_id, change_lock=store.change_lock)
        if not before.is_stale:
            warn_if_stale(state)
        batch = Batch(encoding.points(table), _cell_columns(table) | columns, labels)
        return self._within_window(store.replace(learned=state).added(batch))

    def _without_rows(self, store: TableStore, rows: IntArray) -> TableStore:
        before = store.learned
        encoding = before.encoding.counted(self._cells(store, rows), -1)
        state = replace(
            before, encoding=encoding, record=before.record.without(rows), changes=before.changes + len(rows)
        )
        if not before.is_stale:
            warn_if_stale(state)
        return store.replace(learned=state).removed(rows)

    def _export(self) -> dict[str, Any]:
        store = self._snapshot()
        state = store.learned
        return {
            **export_columns(store),
            "cells": {name: store.column(f"cells:{name}") for name in state.schema.kept},
            "schema": state.schema.state(),
            "encoding": state.encoding.state(),
            "rule": to_state(state.rule, _RULE_KEYS),
            "record": state.record.state(),
            "calibration": to_state(state.calibration, _CALIBRATION_KEYS),
            "fitted_rows": state.fitted_rows,
            "changes": state.changes,
            "has_new_class": state.has_new_class,
        }

    def _restore(self, state: State) -> None:
        schema, encoding, rows = (
            Schema.restored(state["schema"]),
            Encoding.restored(state["encoding"]),
            len(state["ids"]),
        )
        table = Table({name: Column(name, np.asarray(state["cells"][name])) for name in schema.kept}, rows)
        if not rows or any(column.values.shape[:1] != (rows,) for column in table.columns.values()):
            raise ValueError("The stored columns differ in length.")
        rule = from_state(Rule, state["rule"], _RULE_KEYS)
        check_count("n_neighbors", rule.k)
        check_choice("weights", rule.weights, WEIGHTINGS)
        if rule.ridges is not None and not (
            rule.ridges.shape == encoding.multipliers.shape and (rule.ridges > 0).all()
        ):
            raise ValueError("The ridges do not match the columns.")
        calibration = from_state(Calibration, state["calibration"], _CALIBRATION_KEYS)
        fitted = check_count("rows", state["fitted_rows"]), rule, Record.restored(state["record"], rows), calibration
        history = check_count("changes", state["changes"], 0), bool(state["has_new_class"])
        learned, choice = TableState(schema, encoding, *fitted, *history), IndexChoice.restore(state["index"])
        store = _stored(schema.clean(table), *restored_columns(self, state, rows), learned, choice)
        self._store = store.replace(next_id=max(store.next_id, check_count("next_id", state["next_id"], 0)))
        self._name_features(schema)


def calibrated(store: TableStore, estimates: FloatArray) -> FloatArray:
    return store.learned.calibration.probabilities(estimates, store.labels[0].sizes) if store.labels else estimates


def _stored(
    table: Table, columns: Mapping[str, AnyArray], labels: tuple[Labels, ...], state: TableState, choice: IndexChoice
) -> TableStore:
    batch = Batch(state.encoding.points(table), {**columns, **_cell_columns(table)}, labels)
    return Store(batch, resolve_metric("minkowski", state.encoding.p), choice, state)


def _cell_columns(table: Table) -> dict[str, AnyArray]:
    return {f"cells:{name}": column.values for name, column in table.columns.items()}


def _ids(given: Data, table: Table, schema: Schema) -> Data:
    if given is not None or schema.id_column is None:
        return given
    if (column := table[schema.id_column]).missing.any():
        raise RowError("", int(column.missing.argmax()), column.name, " has no id.")
    return check_ids(column.values.astype(str) if column.values.dtype.kind == "M" else column.values)


def warn_if_stale(state: TableState) -> None:
    if state.is_stale:
        cause = "a class is new" if state.has_new_class else f"{state.changes:,} rows have been added or removed"
        warnings.warn(
            f"The calibration is stale: {cause} since the model was fitted on {state.fitted_rows:,} rows, so "
            "probabilities, sets, intervals and familiarity may be off. Fit again, or call refit().",
            StaleCalibrationWarning,
            stacklevel=4,
        )
