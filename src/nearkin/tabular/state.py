"""What a table model holds: a store of encoded rows with their cells, and all that was learned from them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray, State
from nearkin.base.validation import check_choice, check_count
from nearkin.data.schema import Schema
from nearkin.data.table import Column, Table
from nearkin.encoding.vectors import Encoding
from nearkin.neighbors.conformal import Record
from nearkin.neighbors.vote import WEIGHTINGS
from nearkin.search.choice import IndexChoice
from nearkin.search.metric import resolve_metric
from nearkin.storage.keys import from_state, to_state
from nearkin.store.labels import ClassWeight, Labels
from nearkin.store.snapshot import Batch, Store
from nearkin.tabular.calibration import Calibration
from nearkin.tabular.prediction import Rule

_RULE_KEYS = ("k", "weights", "ridges", "bounded")
_CALIBRATION_KEYS = ("smoothing", "sharpness", "bias")
_STALE_SHARE = 0.25
# A class of weight 0 is still the answer where no other has a row.
_LEAST_CLASS_WEIGHT = 1e-12


class StaleCalibrationWarning(UserWarning):
    """A table model's rows have changed so much since it was fitted that its uncertainty may be off."""

    __module__ = "nearkin"


@dataclass(frozen=True)
class TableState:
    """What is swapped together with the rows. ``changes`` counts those added and removed since ``fitted_rows``."""

    schema: Schema
    encoding: Encoding
    fitted_rows: int
    rule: Rule
    record: Record
    calibration: Calibration
    class_weight: ClassWeight = None
    notes: tuple[str, ...] = ()
    changes: int = 0
    has_new_class: bool = False

    @property
    def layout(self) -> tuple[Schema, Encoding]:
        return self.schema, self.encoding

    @property
    def is_stale(self) -> bool:
        return self.has_new_class or self.changes > _STALE_SHARE * self.fitted_rows

    def warn_if_stale(self) -> None:
        if self.is_stale:
            cause = "a class is new" if self.has_new_class else f"{self.changes:,} rows have been added or removed"
            warnings.warn(
                f"The calibration is stale: {cause} since the model was fitted on {self.fitted_rows:,} rows, so "
                "probabilities, sets, intervals and familiarity may be off. Fit again, or call refit().",
                StaleCalibrationWarning,
                stacklevel=4,
            )

    def export(self) -> dict[str, Any]:
        return {
            "schema": self.schema.state(),
            "encoding": self.encoding.state(),
            "rule": to_state(self.rule, _RULE_KEYS),
            "record": self.record.export(),
            "calibration": to_state(self.calibration, _CALIBRATION_KEYS),
            "class_weight": self.class_weight,
            "notes": list(self.notes),
            "fitted_rows": self.fitted_rows,
            "changes": self.changes,
            "has_new_class": self.has_new_class,
        }

    @classmethod
    def restore(cls, state: State, rows: int) -> Self:
        schema, encoding = Schema.restored(state["schema"]), Encoding.restored(state["encoding"])
        rule = from_state(Rule, state["rule"], _RULE_KEYS)
        check_count("n_neighbors", rule.k)
        check_choice("weights", rule.weights, WEIGHTINGS)
        ridges = rule.ridges
        if ridges is not None and not (ridges.shape == encoding.multipliers.shape and (ridges > 0).all()):
            raise ValueError("The ridges do not match the columns.")
        calibration = from_state(Calibration, state["calibration"], _CALIBRATION_KEYS)
        fitted = check_count("rows", state["fitted_rows"]), rule, Record.restore(state["record"], rows), calibration
        history = check_count("changes", state["changes"], 0), bool(state["has_new_class"])
        return cls(schema, encoding, *fitted, state["class_weight"], tuple(map(str, state["notes"])), *history)


# Beside the usual columns it has each row's original cells, as "cells:" and their column's name, and may have the
# "index" of the user's frame.
TableStore = Store[TableState]


def table_store(
    table: Table, columns: Mapping[str, AnyArray], labels: tuple[Labels, ...], state: TableState, choice: IndexChoice
) -> TableStore:
    batch = Batch(state.encoding.points(table), {**columns, **cell_columns(table)}, labels)
    return Store(batch, resolve_metric("minkowski", state.encoding.p), choice, state)


def calibrated(store: TableStore, estimates: FloatArray) -> FloatArray:
    """A classifier's votes as probabilities, weighed by class as a change of the classes' frequencies would.

    A class has none if conditions have left it no row.
    """
    if not store.labels:
        return estimates
    state, labels, probabilities = store.learned, store.labels[0], np.zeros(estimates.shape)
    present = slice(None) if store.origins is None else labels.sizes > 0
    probabilities[:, present] = state.calibration.probabilities(estimates[:, present], labels.sizes[present])
    if state.class_weight is None:
        return probabilities
    factors = labels.weights(state.class_weight)
    probabilities *= np.maximum(factors / (factors.max() or 1.0), _LEAST_CLASS_WEIGHT)
    return probabilities / probabilities.sum(axis=1, keepdims=True)


def cell_columns(table: Table) -> dict[str, AnyArray]:
    return {f"cells:{name}": column.values for name, column in table.columns.items()}


def stored_cells(store: TableStore, rows: IntArray) -> Table:
    names = store.learned.schema.kept
    return Table({name: Column(name, store.take(f"cells:{name}", rows)) for name in names}, len(rows))
