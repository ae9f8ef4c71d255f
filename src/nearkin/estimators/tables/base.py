"""Fitting, changing and storing the table models."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points
from nearkin._errors import RowError
from nearkin.estimators.base.labels import Labels
from nearkin.estimators.base.validation import check_choice, check_count, check_ids
from nearkin.estimators.neighbors.uncertainty import Uncertain
from nearkin.estimators.tables.arguments import TableInput
from nearkin.learn.neighbors import conformal
from nearkin.learn.neighbors.calibration import Calibration, fit_calibration
from nearkin.learn.neighbors.evidence import Evidence, Record
from nearkin.learn.neighbors.vote import WEIGHTINGS
from nearkin.search.metric import resolve_metric
from nearkin.store.snapshot import Store
from nearkin.tables.columns.inference import ColumnTypes
from nearkin.tables.columns.schema import Schema
from nearkin.tables.columns.table import Column, Table
from nearkin.tables.encoding.vectors import Encoding
from nearkin.tables.metric_learning.fitting import weigh_table
from nearkin.tables.metric_learning.selection import choose_rule
from nearkin.tables.prediction import Classes, Rule, Search

_STALE_SHARE = 0.25
_MOST_TRIED = 3000
_FEWEST_RECORDED = 200
# A value this many standard deviations from all of its nearest rows' starts to make a query unfamiliar.
_TOLERATED_GAP = 6.0


class StaleCalibrationWarning(UserWarning):
    """A table model's rows have changed so much since it was fitted that its uncertainty may be off."""


@dataclass(frozen=True)
class TableState:
    """All that is swapped together with the rows. ``changes`` counts those added and removed since ``fitted_rows``."""

    schema: Schema
    encoding: Encoding
    labels: Labels | None
    fitted_rows: int
    rule: Rule
    record: Record
    calibration: Calibration
    changes: int = 0
    has_new_class: bool = False

    @property
    def classes(self) -> Classes | None:
        return None if self.labels is None else Classes(self.labels.class_of_code, self.labels.sizes)

    @property
    def is_stale(self) -> bool:
        return self.has_new_class or self.changes > _STALE_SHARE * self.fitted_rows

    def calibrated(self, estimates: FloatArray) -> FloatArray:
        return estimates if self.labels is None else self.calibration.probabilities(estimates, self.labels.sizes)


class TableModel(TableInput, Uncertain):
    """The store holds each row's encoded point, and its original cells in columns called "cells:" and their name."""

    n_neighbors: int | str
    weights: str

    def fit(self, X: Data, y: Data) -> Self:
        """Infer the columns' types, fix their scales, learn their weights, choose the settings and calibrate.

        Parameters
        ----------
        X : pandas, polars or Arrow table, dict of columns, or array-like of shape (rows, columns)
        y : array-like of shape (rows,)
        """
        table, types, schema = self._read(X)
        targets = self._checked_targets(y, table.rows)
        ids = np.arange(table.rows) if schema.id_column is None else _ids_in(table[schema.id_column])
        limit = table.rows if self.max_instances is None else check_count("max_instances", self.max_instances)
        newest = np.arange(table.rows)[-limit:]
        table = schema.clean(table, warn=False).take(newest)  # A copy, since the caller keeps X.
        self._store = self._learned(table, types, schema, targets[newest], ids[newest])
        self._name_features(schema)
        return self

    def refit(self) -> Self:
        """Fit again on the rows now stored, which renews scales, weights and calibration. Ids and types are kept."""
        with self._changeable().change_lock:
            store, facts = self._store, self._store.facts
            table, targets = self._cells(store, np.arange(len(store))), store.column("targets")
            targets = targets if facts.labels is None else facts.labels.values[targets]
            types = facts.encoding.column_types(facts.schema.kinds)
            fresh = self._learned(table, types, facts.schema, targets, store.column("ids"))
            fresh.next_id, fresh.change_lock = store.next_id, store.change_lock
            self._store = fresh
        return self

    @property
    def n_neighbors_(self) -> int:
        """The number of neighbours, as given or chosen."""
        return int(self._snapshot().facts.rule.k)

    @property
    def weights_(self) -> str:
        """The weighting of neighbours, as given or chosen."""
        return str(self._snapshot().facts.rule.weights)

    @property
    def calibration_stale_(self) -> bool:
        """Whether a class is new, or a quarter as many rows as were fitted have been added or removed since."""
        return bool(self._snapshot().facts.is_stale)

    def _checked_targets(self, y: Data, rows: int) -> AnyArray:
        raise NotImplementedError

    def _coded(self, targets: AnyArray, labels: Labels | None) -> tuple[AnyArray, Labels | None]:
        """Targets as they are stored, and the classes once they are in."""
        return targets, None

    def _wants_slopes(self) -> bool | None:
        return False

    def _layout(self) -> tuple[Schema, Encoding]:
        facts = self._snapshot().facts
        return facts.schema, facts.encoding

    def _learned(self, table: Table, types: ColumnTypes, schema: Schema, targets: AnyArray, ids: AnyArray) -> Store:
        options = self._fit_options(schema, self._wants_slopes())
        k = None if isinstance(self.n_neighbors, str) and self.n_neighbors == "auto" else self.n_neighbors
        if k is not None and check_count("n_neighbors, unless 'auto',", k) > table.rows:
            raise ValueError(f"Expected n_neighbors <= n_samples, but n_neighbors = {k}, n_samples = {table.rows}.")
        k = None if k is None else int(k)
        weights = None if check_choice("weights", self.weights, {"auto", *WEIGHTINGS}) == "auto" else self.weights
        targets, labels = self._coded(targets, None)
        best: tuple[float, Rule, Store, list[Search]] | None = None
        for weighed in weigh_table(table, types, targets, options):
            rule, record = Rule(k or 1, weights or "uniform"), Record(np.empty(0, np.int64), *np.empty((3, 0)))
            facts = TableState(schema, weighed.encoding, labels, table.rows, rule, record, Calibration())
            store = _stored(table, {"targets": targets, "ids": ids}, facts)
            if table.rows < 2:
                return store
            trials = weighed.trials(store, self.n_jobs)
            tried = [each.part(slice(_MOST_TRIED)) for each in trials]
            rule, loss = choose_rule(tried, facts.classes, k, weights, weighed.ridges)
            best = best if best and best[0] <= loss else (loss, rule, store, trials)
        assert best is not None
        return self._calibrated(*best[1:])

    def _calibrated(self, rule: Rule, store: Store, trials: list[Search]) -> Store:
        facts, labels = store.facts, store.facts.labels
        evidence = Evidence.joined(each.evidence(rule, facts.classes) for each in trials)
        rows = np.concatenate([each.own for each in trials])
        truths = self._truths(store, rows)[0]
        if labels is not None:
            facts = replace(facts, calibration=fit_calibration(evidence.estimates, truths, labels.sizes))
        record = Record.of(rows, evidence._replace(estimates=facts.calibrated(evidence.estimates)), truths)
        return store.with_facts(replace(facts, rule=rule, record=record))

    def _table(self, X: Data, store: Store) -> Table:
        schema = store.facts.schema
        return schema.clean(schema.match(X, type(self).__name__))

    def _cells(self, store: Store, rows: IntArray) -> Table:
        names = store.facts.schema.kept
        return Table({name: Column(name, store.take(f"cells:{name}", rows)) for name in names}, len(rows))

    def _queries(self, X: Data, store: Store) -> Points:
        return store.facts.encoding.points(self._table(X, store), queries=True)

    def _search(self, store: Store, X: Data) -> Search:
        if X is None:
            return Search(store, store.facts.encoding, store.points, self._everyone(store), self.n_jobs)
        return Search(store, store.facts.encoding, self._queries(X, store), None, self.n_jobs)

    def _everyone(self, store: Store) -> IntArray:
        if len(store) < 2:
            raise ValueError("Leave-one-out needs at least 2 stored rows.")
        return np.arange(len(store))

    def _estimates(self, store: Store, X: Data) -> FloatArray:
        facts = store.facts
        return facts.calibrated(self._search(store, X).estimates(facts.rule, facts.classes))

    def _evidence(self, store: Store, queries: Points, own: IntArray | None = None) -> list[Evidence]:
        facts = store.facts
        evidence = Search(store, facts.encoding, queries, own, self.n_jobs).evidence(facts.rule, facts.classes)
        return [evidence._replace(estimates=facts.calibrated(evidence.estimates))]

    def _records(self, store: Store) -> list[Record]:
        facts = store.facts
        warn_if_stale(facts)
        # Once most of the recorded rows have been removed, those now stored must stand in for them.
        is_worn = len(facts.record.rows) < min(_FEWEST_RECORDED, len(store) // 2)
        return super()._records(store) if is_worn else [facts.record]

    def _familiarity(self, store: Store, X: Data) -> FloatArray:
        encoding = store.facts.encoding
        table = self._cells(store, np.arange(len(store))) if X is None else self._table(X, store)
        own = self._everyone(store) if X is None else None
        search = Search(store, encoding, encoding.points(table, queries=True), own, self.n_jobs)
        remoteness, gaps = np.empty(table.rows), np.empty(table.rows)
        for span, voters in search.lookup(5).voters(2**20 // (len(encoding.codings) + 1)):
            remoteness[span] = Evidence.of(voters, np.zeros(len(voters.found))).remoteness
            # Distances play down far tails and idle columns, but a wild value there is unfamiliar all the same.
            asked = encoding.deviations(table.take(span))[voters.found.queries]
            apart = np.abs(asked - encoding.deviations(self._cells(store, voters.found.rows)))
            gaps[span] = np.fmax.reduce(np.fmin.reduceat(apart, voters.found.starts[:-1]), axis=1, initial=0.0)
        tameness = np.exp(-np.clip(gaps - _TOLERATED_GAP, 0, 500))
        return conformal.familiarity(remoteness, self._records(store)[0].remoteness) * tameness * encoding.known(table)

    def _with_rows(self, store: Store, X: Data, y: Data, ids: Data, sample_weight: Data) -> Store:
        if sample_weight is not None:
            raise ValueError(f"{type(self).__name__} takes no sample_weight.")
        before = store.facts
        given = before.schema.match(X, type(self).__name__)
        table = before.schema.clean(given).take(np.arange(given.rows))
        targets, labels = self._coded(self._checked_targets(y, table.rows), before.labels)
        if ids is None and before.schema.id_column is not None:
            ids = _ids_in(given[before.schema.id_column])
        columns = {**_cell_columns(table), **self._columns(table.rows, None, ids, None, store)[0], "targets": targets}
        is_new = labels is not None and np.count_nonzero(labels.sizes) > np.count_nonzero(before.labels.sizes)
        encoding = before.encoding.counted(table, +1)
        changes = {"changes": before.changes + table.rows, "has_new_class": before.has_new_class or bool(is_new)}
        facts = replace(before, encoding=encoding, labels=labels, **changes)
        if len(encoding.owners) != len(before.encoding.owners):
            store = self._widened(store, facts)
        if not before.is_stale:
            warn_if_stale(facts)
        return self._within_window(store.added(encoding.points(table), columns, facts))

    def _widened(self, store: Store, facts: TableState) -> Store:
        """The same rows under an encoding that has made room for new levels or terms."""
        columns = {name: store.column(name) for name in ("targets", "ids")}
        wider = _stored(self._cells(store, np.arange(len(store))), columns, facts, store.next_id)
        wider.change_lock = store.change_lock
        return wider

    def _facts_without(self, store: Store, rows: IntArray) -> TableState:
        before = store.facts
        facts = replace(
            before,
            encoding=before.encoding.counted(self._cells(store, rows), -1),
            labels=before.labels and before.labels.without_rows(store.take("targets", rows)),
            record=before.record.without(rows),
            changes=before.changes + len(rows),
        )
        if not before.is_stale:
            warn_if_stale(facts)
        return facts

    def _export(self) -> dict[str, Any]:
        store = self._snapshot()
        facts = store.facts
        return {
            "schema": asdict(facts.schema),
            "cells": {name: store.column(f"cells:{name}") for name in facts.schema.kept},
            "ids": store.column("ids"),
            "next_id": store.next_id,
            "encoding": facts.encoding.state(),
            "rule": asdict(facts.rule),
            "record": facts.record._asdict(),
            "calibration": facts.calibration._asdict(),
            **{name: getattr(facts, name) for name in ("fitted_rows", "changes", "has_new_class")},
            **self._export_targets(store),
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        schema, encoding = Schema.restored(state["schema"]), Encoding.restored(state["encoding"])
        ids = check_ids(state["ids"])
        table = Table({name: Column(name, np.asarray(state["cells"][name])) for name in schema.kept}, len(ids))
        if not len(ids) or any(column.values.shape != ids.shape for column in table.columns.values()):
            raise ValueError("The stored columns differ in length.")
        targets, labels = self._restore_targets(state, len(ids))
        rule = Rule(**state["rule"])
        check_count("n_neighbors", rule.k)
        check_choice("weights", rule.weights, WEIGHTINGS)
        if rule.ridges is not None and not (
            rule.ridges.shape == encoding.multipliers.shape and (rule.ridges > 0).all()
        ):
            raise ValueError("The ridges do not match the columns.")
        record, calibration = Record.restored(state["record"], len(ids)), Calibration(**state["calibration"])
        history = check_count("changes", state["changes"], 0), bool(state["has_new_class"])
        facts = TableState(
            schema, encoding, labels, check_count("rows", state["fitted_rows"]), rule, record, calibration, *history
        )
        self._store = _stored(
            schema.clean(table), {**targets, "ids": ids}, facts, check_count("next_id", state["next_id"], 0)
        )
        self._name_features(schema)


def _stored(table: Table, columns: Mapping[str, AnyArray], facts: TableState, next_id: int = 0) -> Store:
    columns = {**_cell_columns(table), **columns, "weights": np.broadcast_to(1.0, table.rows)}
    return Store(
        facts.encoding.points(table), columns, resolve_metric("minkowski", facts.encoding.p), "auto", facts, next_id
    )


def _cell_columns(table: Table) -> dict[str, AnyArray]:
    return {f"cells:{name}": column.values for name, column in table.columns.items()}


def _ids_in(column: Column) -> AnyArray:
    if column.missing.any():
        raise RowError("", int(column.missing.argmax()), column.name, " has no id.")
    return check_ids(column.values.astype(str) if column.values.dtype.kind == "M" else column.values)


def warn_if_stale(facts: TableState) -> None:
    if facts.is_stale:
        cause = "a class is new" if facts.has_new_class else f"{facts.changes:,} rows have been added or removed"
        warnings.warn(
            f"The calibration is stale: {cause} since the model was fitted on {facts.fitted_rows:,} rows, so "
            "probabilities, sets, intervals and familiarity may be off. Fit again, or call refit().",
            StaleCalibrationWarning,
            stacklevel=4,
        )
