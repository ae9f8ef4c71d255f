"""From a clean table and its targets to a store whose settings are chosen and whose uncertainty is measured."""

from dataclasses import dataclass, replace

import numpy as np

from nearkin._arrays import AnyArray
from nearkin.estimators.base.uncertainty import truths
from nearkin.estimators.tables.state import TableState, TableStore, calibrated, table_store
from nearkin.learn.neighbors.calibration import Calibration, fit_calibration
from nearkin.learn.neighbors.evidence import Evidence, Record
from nearkin.search.choice import IndexChoice
from nearkin.store.labels import ClassWeight, Labels
from nearkin.tables.columns.inference import ColumnTypes
from nearkin.tables.columns.schema import Schema
from nearkin.tables.columns.table import Table
from nearkin.tables.metric_learning.examples import TrainingRows
from nearkin.tables.metric_learning.fitting import FitOptions, weigh_table
from nearkin.tables.metric_learning.selection import choose_rule
from nearkin.tables.prediction import Classes, Rule, Search

_MOST_TRIED = 3000


@dataclass(frozen=True)
class Trainer:
    """A model's checked parameters. ``k`` and ``weights`` are ``None`` where they are to be chosen."""

    schema: Schema
    types: ColumnTypes
    options: FitOptions
    choice: IndexChoice
    k: int | None
    weights: str | None
    class_weight: ClassWeight

    def store(self, table: Table, columns: dict[str, AnyArray], labels: tuple[Labels, ...]) -> TableStore:
        if labels:  # As a first fit on these rows alone would code them.
            given = labels[0].values[columns["targets"]]
            codes, fresh = Labels.none(given).with_rows(given)
            columns, labels = columns | {"targets": codes}, (fresh,)
            if self.class_weight is not None and not fresh.weights(self.class_weight, strict=True).any():
                raise ValueError("class_weight gives every class the weight 0.")
        rows = TrainingRows.of(table, self.schema.kinds, columns, self.options.random_state)
        rule, record = Rule(self.k or 1, self.weights or "uniform"), Record(np.empty(0, np.int64), *np.empty((3, 0)))
        best: tuple[float, Rule, TableStore, list[Search]] | None = None
        for weighed in weigh_table(table, self.types, rows, self.options):
            state = TableState(
                self.schema, weighed.encoding, table.rows, rule, record, Calibration(), self.class_weight
            )
            store = table_store(table, columns, labels, state, self.choice)
            if table.rows < 2:
                return store
            grouped = store.with_columns(groups=rows.groups) if rows.is_grouped or store.has_groups else store
            trials = weighed.trials(grouped, rows.shuffled, self.options.n_jobs)
            tried = [each.part(slice(_MOST_TRIED)) for each in trials]
            chosen, loss = choose_rule(tried, Classes.of(store), self.k, self.weights, weighed.ridges)
            best = best if best and best[0] <= loss else (loss, chosen, store, trials)
        assert best is not None
        return _calibrated(*best[1:])


def _calibrated(rule: Rule, store: TableStore, trials: list[Search]) -> TableStore:
    evidence = Evidence.joined(each.evidence(rule, Classes.of(store)) for each in trials)
    rows, state = np.concatenate([each.left_out for each in trials]), replace(store.learned, rule=rule)
    if store.labels:
        held_out = evidence.estimates, truths(store, rows), store.labels[0].sizes, store.take("weights", rows)
        state = replace(state, calibration=fit_calibration(*held_out))
        evidence = evidence._replace(estimates=calibrated(store.replace(learned=state), evidence.estimates))
    return store.replace(learned=replace(state, record=Record.of(rows, evidence, truths(store, rows))))
