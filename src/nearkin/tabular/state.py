"""What a table model holds: a store of encoded rows with their original cells, and all that was learned from them."""

# A "clean" table is one from `Schema.clean`: its cells have been parsed into floats, dates, vectors or labels.

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points, State
from nearkin._errors import warn_caller
from nearkin.base.validation import check_count
from nearkin.data.schema import Schema
from nearkin.data.table import Column, Table
from nearkin.neighbors.conformal import Record
from nearkin.search.choice import IndexChoice
from nearkin.search.metric import resolve_metric
from nearkin.store.labels import Labels
from nearkin.store.snapshot import Batch, Store
from nearkin.tabular.prediction import Predictor

# A model is stale once the rows added and removed exceed this share of those that it was fitted on.
_STALE_SHARE = 0.25
_CELL_PREFIX = "cells:"


class StaleCalibrationWarning(UserWarning):
    """A table model's rows have changed so much since ``fit`` that what it learned there may no longer suit them."""

    __module__ = "nearkin"


@dataclass(frozen=True)
class TableState:
    """All that a change must swap together with the rows.

    Three records say how stored rows fared when each was predicted without itself. ``record`` has rows of ``fit``, and
    ``added_record`` has rows that came later, oldest first. ``backtest`` has the latest rows by ``time_column``, as a
    model of only the earlier ones predicted them. ``changes`` counts the rows added and removed since ``fit``.
    """

    schema: Schema
    predictor: Predictor
    fitted_rows: int
    record: Record
    added_record: Record
    backtest: Record
    time_column: str | None = None
    target_name: str | None = None
    notes: tuple[str, ...] = ()
    leaking_columns: tuple[str, ...] = ()
    changes: int = 0
    has_new_class: bool = False

    @property
    def is_stale(self) -> bool:
        return self.has_new_class or self.changes > _STALE_SHARE * self.fitted_rows

    def stale_message(self) -> str:
        cause = "a class is new" if self.has_new_class else f"{self.changes:,} rows have been added or removed"
        return (
            f"The model is stale: {cause} since it was fitted on {self.fitted_rows:,} rows. Sets and intervals follow "
            "the rows, but scales, weights and probabilities are still those of the old ones. Call refit(), or run "
            "nearkin refit on a model file."
        )

    def warn_if_stale(self) -> None:
        if self.is_stale:
            warn_caller(self.stale_message(), StaleCalibrationWarning)

    def without_rows(self, cells: Table, rows: IntArray) -> Self:
        """The state once these ascending rows, which have these cells, are gone."""
        return replace(
            self,
            predictor=self.predictor.counted(cells, -1),
            record=self.record.without(rows),
            added_record=self.added_record.without(rows),
            backtest=self.backtest.without(rows),
            changes=self.changes + len(rows),
        )

    def with_rows_replaced(self, cells: Table, rows: IntArray) -> Self:
        """The state once these rows, which had these cells, hold other examples. No row is renumbered."""
        record, added_record, backtest = (
            each.take(~np.isin(each.rows, rows)) for each in (self.record, self.added_record, self.backtest)
        )
        predictor = self.predictor.counted(cells, -1)
        return replace(self, predictor=predictor, record=record, added_record=added_record, backtest=backtest)

    def export(self, labels: tuple[Labels, ...]) -> dict[str, Any]:
        return {
            "schema": self.schema.export(),
            "predictor": self.predictor.export(labels),
            "fitted_rows": self.fitted_rows,
            "record": self.record.export(),
            "added_record": self.added_record.export(),
            "backtest": self.backtest.export(),
            "time_column": self.time_column,
            "target_name": self.target_name,
            "notes": list(self.notes),
            "leaking_columns": list(self.leaking_columns),
            "changes": self.changes,
            "has_new_class": self.has_new_class,
        }

    @classmethod
    def restore(cls, state: State, schema: Schema, labels: tuple[Labels, ...]) -> Self:
        rows = len(state["ids"])
        if state["time_column"] is not None and schema.kinds.get(state["time_column"]) != "date":
            raise ValueError("The time column is not among the columns of dates.")
        return cls(
            schema=schema,
            predictor=Predictor.restore(state["predictor"], labels),
            fitted_rows=check_count("rows", state["fitted_rows"]),
            record=Record.restore(state["record"], rows),
            added_record=Record.restore(state["added_record"], rows),
            backtest=Record.restore(state["backtest"], rows),
            time_column=state["time_column"],
            target_name=state["target_name"],
            notes=tuple(map(str, state["notes"])),
            leaking_columns=tuple(map(str, state["leaking_columns"])),
            changes=check_count("changes", state["changes"], 0),
            has_new_class=bool(state["has_new_class"]),
        )


# Beside the columns of any store, a table model's has each row's original cells and the columns that its predictor
# asks for. It may also have the "index" of the user's frame, and the rows' "exposure".
TableStore = Store[TableState]


def table_store(
    points: Points,
    cells: Table,
    columns: Mapping[str, AnyArray],
    labels: tuple[Labels, ...],
    state: TableState,
    choice: IndexChoice,
) -> TableStore:
    batch = Batch(points, {**columns, **cell_columns(cells)}, labels)
    return Store(batch, resolve_metric("minkowski", state.predictor.encoding.p), choice, state)


def cell_columns(table: Table) -> dict[str, AnyArray]:
    """A clean table as columns of a store."""
    return {_CELL_PREFIX + name: column.values for name, column in table.columns.items()}


def has_column(store: TableStore, name: str) -> bool:
    return name in store.segments[0].columns


def other_columns(store: TableStore) -> dict[str, AnyArray]:
    """All of a store's columns but the cells."""
    return {name: store.column(name) for name in store.segments[0].columns if not name.startswith(_CELL_PREFIX)}


def stored_column(store: TableStore, name: str) -> Column:
    """Every stored row's cell in one column of the table."""
    return Column(name, store.column(_CELL_PREFIX + name))


def all_cells(store: TableStore) -> Table:
    """The original cells of every row, as a clean table that may share the store's memory."""
    return Table({name: stored_column(store, name) for name in store.learned.schema.kept}, len(store))


def stored_cells(store: TableStore, rows: IntArray) -> Table:
    """The original cells of these rows, as a clean table."""
    names = store.learned.schema.kept
    return Table({name: Column(name, store.take(_CELL_PREFIX + name, rows)) for name in names}, len(rows))


def stored_exposure(store: TableStore, rows: IntArray) -> FloatArray | None:
    return store.take("exposure", rows) if has_column(store, "exposure") else None


def positions_on_line(column: Column) -> FloatArray | None:
    """A clean column's numbers, or its dates as seconds, with NaN where missing. Labels, text and vectors have none."""
    if column.values.dtype.kind == "M":
        return column.seconds()
    if column.values.dtype == np.float64 and column.values.ndim == 1:
        return column.values
    return None
