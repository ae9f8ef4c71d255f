"""The rows that a cleaning model keeps, to name them and to show their cells."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, IntArray, State
from nearkin.cases.retrieval import checked_ids
from nearkin.data.schema import Schema
from nearkin.data.table import Column, Table, label_of


@dataclass(frozen=True)
class StoredRows:
    """Clean cells, and each row's id: its position, unless the schema has an id column."""

    schema: Schema
    cells: Table
    ids: AnyArray

    @classmethod
    def of(cls, schema: Schema, table: Table) -> Self:
        ids = np.arange(table.rows) if schema.id_column is None else checked_ids(table[schema.id_column])
        # Taking the rows copies them, so that the caller's table may change.
        return cls(schema, schema.clean(table, warn=False), ids).take(np.arange(table.rows))

    def take(self, rows: IntArray) -> Self:
        return replace(self, cells=self.cells.take(rows), ids=self.ids[rows])

    def shown(self, column: Column) -> AnyArray:
        """Clean cells as Python values, with None for a gap."""
        cells = np.full(len(column.values), None)
        cells[~column.missing] = pd.Series(self.schema.shown(column.take(~column.missing))).to_numpy(object)
        return cells

    def state(self) -> dict[str, Any]:
        cells = {name: column.values for name, column in self.cells.columns.items()}
        return {"schema": self.schema.state(), "cells": cells, "ids": self.ids}

    @classmethod
    def restored(cls, state: State) -> Self:
        schema, ids = Schema.restored(state["schema"]), np.asarray(state["ids"])
        columns = {name: Column(name, np.asarray(state["cells"][name])) for name in schema.kept}
        if ids.ndim != 1 or not len(ids) or any(len(column.values) != len(ids) for column in columns.values()):
            raise ValueError("The saved columns differ in length.")
        return cls(schema, Table(columns, len(ids)), ids)


def spelled_cell(cell: Any) -> str:
    """A cell as text, without a needless .0 or midnight."""
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, pd.Timestamp) else label_of(cell)
