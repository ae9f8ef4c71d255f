"""The columns that a model was fitted on, and how later tables are matched to them."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, Data
from nearkin._errors import RowError, warn_caller
from nearkin.data.inference import CELL_KINDS, SET_ASIDE_KINDS, USED_KINDS, ColumnTypes, stray_note
from nearkin.data.reader import Reader
from nearkin.data.spelling import Spelling
from nearkin.data.table import Column, Table, as_record, read_column, suggestion, to_table

# The labels that a model knows, for each of its categories.
Levels = Mapping[str, Collection[str]]

_DEGREE_LIMITS = {"latitude": 90, "longitude": 360}


class _SilentReader(Reader):
    """For the rows of ``fit``, on which all has been said when their types were inferred."""

    def remark(self, remark: RowError) -> None:
        pass


@dataclass(frozen=True)
class Schema:
    """Every column's kind, in the order given at fit, and how its cells were spelled.

    ``typed`` columns held numbers or dates as text at fit, so a stray word in them is a warning and not an error.
    ``whole`` columns held integers. ``id_column`` gives the rows' ids and is not stored as a column.
    """

    kinds: dict[str, str]
    named: bool
    typed: list[str]
    whole: list[str]
    id_column: str | None
    notes: list[str]
    spellings: dict[str, Spelling]

    @classmethod
    def of(cls, table: Table, types: ColumnTypes, id_column: str | None) -> "Schema":
        dtypes = {name: column.values.dtype.kind for name, column in table.columns.items()}
        parsed = [name for name, kind in types.kinds.items() if CELL_KINDS.get(kind, "text") != "text"]
        typed, whole = ([name for name in parsed if dtypes[name] in wanted] for wanted in ("O", "iu"))
        return cls(types.kinds, table.named, typed, whole, id_column, types.notes, types.spellings)

    def state(self) -> dict[str, Any]:
        return {
            "kinds": self.kinds,
            "named": self.named,
            "typed": self.typed,
            "whole": self.whole,
            "id_column": self.id_column,
            "notes": self.notes,
            "spellings": {name: spelling.state() for name, spelling in self.spellings.items()},
        }

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "Schema":
        if unknown := set(state["kinds"].values()) - {*USED_KINDS, *SET_ASIDE_KINDS}:
            raise ValueError(f"Unknown column types: {sorted(unknown)}.")
        spellings = {name: Spelling.restored(each) for name, each in state["spellings"].items()}
        columns = state["kinds"], state["named"], state["typed"], state["whole"], state["id_column"]
        return cls(*columns, state["notes"], spellings)

    @functools.cached_property
    def used(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in USED_KINDS]

    @functools.cached_property
    def kept(self) -> list[str]:
        """The columns that are stored: those set aside still help a reader to recognise a neighbour."""
        return [name for name, kind in self.kinds.items() if kind != "ignore" and name != self.id_column]

    def read(self, X: Data, owner: str, levels: Levels | None = None) -> Table:
        """``X`` as clean queries. One record of plain numbers and known levels costs a few microseconds a cell."""
        record = as_record(X, self.kinds, self._vectors) if self.named else None
        if record is None or not record.keys() >= set(self.used):
            return self.clean(self.match(X, owner), levels=levels)
        levels, ready = levels or {}, {}
        for name in self.kept:
            cell, limit = record.get(name, np.nan), self._limits.get(name, -1)
            if type(cell) in (float, int, np.float64, np.int64) and (
                abs(cell) <= limit or (cell != cell and limit > 0)
            ):
                ready[name] = Column(name, np.array([cell], np.float64))
            elif type(cell) is str and cell and cell in levels.get(name, ()):
                ready[name] = Column(name, np.array([cell], object))
            elif name in levels and (cell is None or (type(cell) is float and cell != cell)):
                ready[name] = Column(name, np.array([None]))
        rest = Table({name: read_column(name, [record.get(name)]) for name in self.kept if name not in ready}, 1)
        reader = Reader(rest.samples, self.spellings)
        return Table({name: ready.get(name) or self._clean(rest[name], reader, levels, True) for name in self.kept}, 1)

    def match(self, X: Data, owner: str) -> Table:
        """``X`` under the fitted names: matched by name, or by position if either side has none."""
        table = to_table(X, self.kinds if self.named else None, self._vectors)
        if not table.rows:
            raise ValueError(f"Found a table with 0 rows, while a minimum of 1 is required by {owner}.")
        if not (table.named and self.named):
            if len(table.columns) != len(self.kinds):
                raise ValueError(
                    f"X has {len(table.columns)} features, but {owner} is expecting "
                    f"{len(self.kinds)} features as input."
                )
            pairs = zip(self.kinds, table.columns.values(), strict=True)
            return Table({name: replace(column, name=name) for name, column in pairs}, table.rows)
        if absent := [name for name in self.used if name not in table.columns]:
            hint = suggestion(absent[0], set(to_table(X).columns) - set(self.kinds))
            raise ValueError(f"X lacks the columns {absent} that {owner} was fitted on.{hint}")
        return table

    def clean(self, table: Table, *, warn: bool = True, levels: Levels | None = None, adding: bool = False) -> Table:
        """The kept columns as float64, ``datetime64[us]``, vectors or objects, according to their kinds.

        A word that is none of the ``levels`` takes the spelling of one that it matches, or else gets a warning,
        unless it is ``adding`` a level.
        """
        reader = (Reader if warn else _SilentReader)(table.samples, self.spellings)
        columns = (table.columns.get(name) or Column(name, np.full(table.rows, None)) for name in self.kept)
        return Table({each.name: self._clean(each, reader, levels or {}, not adding) for each in columns}, table.rows)

    def shown(self, column: Column) -> Any:
        """A clean column's cells as the user wrote them: booleans, integers and times are such again."""
        kind, spelling = self.kinds[column.name], self.spellings.get(column.name, column.spelling)
        if kind == "boolean" and np.isin(column.values[~column.missing], (0, 1)).all():
            truths = column.values == 1
            return np.where(column.missing, np.array(None), truths) if column.missing.any() else truths
        if column.name in self.whole and ((column.values % 1 == 0) & (np.abs(column.values) < 2.0**63)).all():
            return column.values.astype(np.int64)
        return column.spelled(spelling).shown()

    @functools.cached_property
    def _vectors(self) -> set[str]:
        return {name for name, kind in self.kinds.items() if kind == "vector"}

    @functools.cached_property
    def _limits(self) -> dict[str, float]:
        """The columns in which any number up to some size is clean as it is."""
        return {
            name: _DEGREE_LIMITS.get(kind, 1e308)
            for name, kind in self.kinds.items()
            if CELL_KINDS.get(kind) == "number" and not self.spellings.get(name, Spelling()).na
        }

    def _clean(self, column: Column, reader: Reader, levels: Levels, is_query: bool) -> Column:
        name, kind = column.name, self.kinds[column.name]
        if CELL_KINDS.get(kind, "text") == "text":
            return self._words(column, levels.get(name), is_query)
        column, strict = reader.settle(column, CELL_KINDS[kind]), name not in self.typed
        if kind == "vector":
            return Column(name, column.vectors())
        values: AnyArray = column.dates(strict=strict) if kind == "date" else column.numbers(strict=strict)
        if not strict and len(rows := column.strays(np.isnan(values))):
            reader.remark(stray_note(column, rows))
        if (limit := _DEGREE_LIMITS.get(kind)) and (outside := np.abs(values) > limit).any():
            row = outside.argmax()
            raise RowError("", int(row), name, f" holds {values[row]:g}, not a {kind} within ±{limit}°.")
        return Column(name, values)

    def _words(self, column: Column, levels: Collection[str] | None, is_query: bool) -> Column:
        name = column.name
        # Without a spelling, the column is set aside or its model is of release 1, whose text stays as it is.
        spelling = self.spellings.get(name)
        if spelling is not None or not column.is_text:
            column = Column(name, column.spelled(spelling or Spelling()).words(), spelling=spelling or Spelling())
        if levels is not None:
            column, unseen = column.among(levels)
            if unseen and is_query:
                more = f", nor {len(unseen) - 1} more of its values" * (len(unseen) > 1)
                warn_caller(f"Column {name!r}: no stored row has {unseen[0][:60]!r}{more}.")
        return Column(name, column.values)
