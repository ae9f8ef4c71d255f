"""From a clean table and its targets to a store whose settings are chosen and whose uncertainty is measured."""

from dataclasses import dataclass, replace

import numpy as np

from nearkin._arrays import AnyArray
from nearkin.base.copies import near_copy_notes
from nearkin.data.inference import ColumnTypes
from nearkin.data.schema import Schema
from nearkin.data.table import Table
from nearkin.encoding.vectors import Encoding
from nearkin.neighbors.conformal import Evidence, Record, truths
from nearkin.search.choice import IndexChoice
from nearkin.store.labels import ClassWeight, Labels
from nearkin.tabular.calibration import Calibration, fit_calibration
from nearkin.tabular.examples import TrainingRows
from nearkin.tabular.fitting import FitOptions, weigh_table
from nearkin.tabular.prediction import Classes, Rule
from nearkin.tabular.selection import Candidate, Judge, choose_rule, choose_with_scores
from nearkin.tabular.state import TableState, TableStore, calibrated, table_store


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

        def stored(encoding: Encoding) -> TableStore:
            state = TableState(self.schema, encoding, table.rows, rule, record, Calibration(), self.class_weight)
            return table_store(table, columns, labels, state, self.choice)

        candidates: list[tuple[Candidate, TableStore]] = []
        notes: tuple[str, ...] = ()
        for weighed in weigh_table(table, self.types, rows, self.options):
            store = stored(weighed.encoding)
            if table.rows < 2:
                return store
            grouped = store.with_columns(groups=rows.groups) if rows.is_grouped or store.has_groups else store
            notes = notes if candidates else tuple(near_copy_notes(grouped, self.options.n_jobs))
            trials = weighed.trials(grouped, rows.shuffled, self.options.n_jobs)
            if weighed.scored:
                settings = self.k, self.weights, weighed.ridges, self.options.linear is not False
                best = choose_with_scores(weighed.encoding, trials, weighed.scored, *settings)
                return _calibrated(best, store if best.encoding.scorer is None else stored(best.encoding), notes)
            chosen, losses = choose_rule(Judge(trials), self.k, self.weights, weighed.ridges)
            candidates.append((Candidate(weighed.encoding, chosen, trials, losses), store))
        return _calibrated(*min(candidates, key=lambda each: each[0].losses.mean()), notes)


def _calibrated(best: Candidate, store: TableStore, notes: tuple[str, ...]) -> TableStore:
    rule, trials = best.rule, best.trials
    evidence = Evidence.joined(each.evidence(rule, Classes.of(store)) for each in trials)
    rows, state = np.concatenate([each.left_out for each in trials]), replace(store.learned, rule=rule, notes=notes)
    if store.labels:
        held_out = evidence.estimates, truths(store, rows), store.labels[0].sizes, store.take("weights", rows)
        state = replace(state, calibration=fit_calibration(*held_out))
        evidence = evidence._replace(estimates=calibrated(store.replace(learned=state), evidence.estimates))
    record = Record.of(rows, evidence, truths(store, rows))
    return store.replace(learned=replace(state, record=record._replace(outcomes=record.outcomes * best.error_ratio)))
