"""The columns that a model was fitted on, and how later tables are matched to them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, Data
from nearkin._errors import RowError
from nearkin.tables.columns.inference import SET_ASIDE_KINDS, USED_KINDS, ColumnTypes, stray_note
from nearkin.tables.columns.table import Column, Table, read_table, suggestion

_NUMERIC_KINDS = ("number", "boolean", "latitude", "longitude")
_DEGREE_LIMITS = {"latitude": 90, "longitude": 360}


@dataclass(frozen=True)
class Schema:
    """Every column's kind, in the order given at fit.

    ``typed`` columns held numbers or dates as text at fit, so a stray word in them is a warning and not an error.
    ``whole`` columns held integers. ``id_column`` gives the rows' ids and is not stored as a column.
    """

    kinds: dict[str, str]
    named: bool
    typed: list[str]
    whole: list[str]
    id_column: str | None
    notes: list[str]

    @classmethod
    def of(cls, table: Table, types: ColumnTypes, id_column: str | None) -> "Schema":
        dtypes = {name: column.values.dtype.kind for name, column in table.columns.items()}
        parsed = [name for name, kind in types.kinds.items() if kind in (*_NUMERIC_KINDS, "date")]
        typed, whole = ([name for name in parsed if dtypes[name] in wanted] for wanted in ("O", "iu"))
        return cls(types.kinds, table.named, typed, whole, id_column, types.notes)

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "Schema":
        schema = cls(**state)
        if unknown := set(schema.kinds.values()) - {*USED_KINDS, *SET_ASIDE_KINDS}:
            raise ValueError(f"Unknown column types: {sorted(unknown)}.")
        return schema

    @property
    def used(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in USED_KINDS]

    @property
    def kept(self) -> list[str]:
        """The columns that are stored: those set aside still help a reader to recognise a neighbour."""
        return [name for name, kind in self.kinds.items() if kind != "ignore" and name != self.id_column]

    def match(self, X: Data, owner: str) -> Table:
        """``X`` under the fitted names: matched by name, or by position if either side has none."""
        table = read_table(X, only=None if not self.named else self.kinds)
        if not table.rows:
            raise ValueError(f"Found a table with 0 rows, while a minimum of 1 is required by {owner}.")
        if not (table.named and self.named):
            if len(table.columns) != len(self.kinds):
                raise ValueError(
                    f"X has {len(table.columns)} features, but {owner} is expecting "
                    f"{len(self.kinds)} features as input."
                )
            pairs = zip(self.kinds, table.columns.values(), strict=True)
            return Table({name: Column(name, column.values) for name, column in pairs}, table.rows)
        if absent := [name for name in self.used if name not in table.columns]:
            hint = suggestion(absent[0], set(read_table(X).columns) - set(self.kinds))
            raise ValueError(f"X lacks the columns {absent} that {owner} was fitted on.{hint}")
        return table

    def clean(self, table: Table, *, warn: bool = True) -> Table:
        """The kept columns as float64, ``datetime64[us]`` or objects, according to their kinds."""
        return Table({name: Column(name, self._cells(name, table, warn)) for name in self.kept}, table.rows)

    def shown(self, column: Column) -> AnyArray:
        """A clean column's cells as the user wrote them: booleans and integers are such again."""
        kind = self.kinds[column.name]
        if kind == "boolean" and np.isin(column.values[~column.missing], (0, 1)).all():
            truths = column.values == 1
            return np.where(column.missing, np.array(None), truths) if column.missing.any() else truths
        if column.name in self.whole and ((column.values % 1 == 0) & (np.abs(column.values) < 2.0**63)).all():
            return column.values.astype(np.int64)
        return column.values

    def _cells(self, name: str, table: Table, warn: bool) -> AnyArray:
        if name not in table.columns:
            return np.full(table.rows, None)
        column, kind, strict = table.columns[name], self.kinds[name], name not in self.typed
        if kind not in (*_NUMERIC_KINDS, "date"):
            if column.values.dtype.kind == "O":
                return column.values
            codes, cells = column.distinct
            cells = [str(cell) for cell in cells] if column.values.dtype.kind == "M" else cells
            return np.array([*cells, None], dtype=object)[codes]
        values = column.dates(strict=strict) if kind == "date" else column.numbers(strict=strict)
        if warn and not strict and len(rows := column.strays(np.isnan(values))):
            warnings.warn(stray_note(column, rows, "date" if kind == "date" else "number"), stacklevel=2)
        if (limit := _DEGREE_LIMITS.get(kind)) and (outside := np.abs(values) > limit).any():
            row = outside.argmax()
            raise RowError("", int(row), name, f" holds {values[row]:g}, not a {kind} within ±{limit}°.")
        return values
