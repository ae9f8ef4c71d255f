"""The columns that a model was fitted on, and how later tables are matched to them."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearkin._arrays import Data
from nearkin._errors import RowError, warn_caller
from nearkin.data.inference import CELL_KINDS, SET_ASIDE_KINDS, USED_KINDS, ColumnTypes
from nearkin.data.reader import Reader
from nearkin.data.spelling import Spelling, export_spellings, restore_spellings
from nearkin.data.table import Column, Table, as_record, read_column, suggestion, to_table

# The labels that a model knows, for each of its categories.
Levels = Mapping[str, Collection[str]]

_DEGREE_LIMITS = {"latitude": 90, "longitude": 360}
_LARGEST = float(np.finfo(np.float64).max)
# A spelling is a column's decimal mark, order of dates, marks of a missing cell and so on. This one has none chosen.
_UNSETTLED = Spelling()


@dataclass(frozen=True)
class Schema:
    """Every column's kind, in the order given at fit, and how its cells were spelled."""

    kinds: dict[str, str]
    named: bool
    # These columns held numbers or dates as text at fit, so in a frame a stray word in them is only a warning.
    parsed_from_text: list[str]
    # These columns held integers.
    whole: list[str]
    # This column gives the rows' ids.
    id_column: str | None
    notes: list[str]
    spellings: dict[str, Spelling]
    # The columns that are stored. Some are not compared, and only show who a neighbour is.
    kept: list[str]

    @classmethod
    def of(cls, table: Table, types: ColumnTypes, id_column: str | None, *, warn: bool = True) -> "Schema":
        """Make the schema of a table that is being fitted, and warn of the columns that are left out or in doubt."""
        for warning in types.warnings if warn else ():
            warn_caller(warning)
        parsed = [name for name, kind in types.kinds.items() if CELL_KINDS.get(kind, "text") != "text"]
        from_text = [name for name in parsed if table.columns[name].is_text]
        whole = [name for name in parsed if table.columns[name].values.dtype.kind in "iu"]
        # A column that only looks like an id may identify people, so it is stored only if the user names it.
        kept = [
            name
            for name, kind in types.kinds.items()
            if kind != "ignore" and name != id_column and (kind != "id" or name in types.given)
        ]
        return cls(types.kinds, table.named, from_text, whole, id_column, types.notes, types.spellings, kept)

    def export(self) -> dict[str, Any]:
        return {
            "kinds": self.kinds,
            "named": self.named,
            "typed": self.parsed_from_text,
            "whole": self.whole,
            "id_column": self.id_column,
            "notes": self.notes,
            "spellings": export_spellings(self.spellings),
            "kept": self.kept,
        }

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> "Schema":
        if unknown := set(state["kinds"].values()) - {*USED_KINDS, *SET_ASIDE_KINDS}:
            raise ValueError(f"Unknown column types: {sorted(unknown)}.")
        return cls(
            kinds=state["kinds"],
            named=state["named"],
            parsed_from_text=state["typed"],
            whole=state["whole"],
            id_column=state["id_column"],
            notes=state["notes"],
            spellings=restore_spellings(state["spellings"]),
            kept=state["kept"],
        )

    @functools.cached_property
    def used(self) -> list[str]:
        """The columns by which rows are compared."""
        return [name for name, kind in self.kinds.items() if kind in USED_KINDS]

    def read(self, X: Data, owner: str, levels: Levels | None = None) -> Table:
        """Return ``X`` as clean queries. ``owner`` names the model in messages."""
        record = as_record(X, self.kinds, self._vectors) if self.named else None
        if record is None or not record.keys() >= set(self.used):
            return self.clean(self.match(X, owner), levels=levels)
        return self._read_record(record, levels or {})

    def match(self, X: Data, owner: str) -> Table:
        """Return ``X`` under the fitted names. Columns match by name, or by position if either side has none."""
        table = to_table(X, self.kinds if self.named else None, self._vectors)
        if not table.rows:
            raise ValueError(f"Found a table with 0 rows, while a minimum of 1 is required by {owner}.")
        if not (table.named and self.named):
            if len(table.columns) != len(self.kinds):
                raise ValueError(
                    f"X has {len(table.columns)} features, but {owner} is expecting "
                    f"{len(self.kinds)} features as input."
                )
            return table.renamed(self.kinds)
        if table.source is not None:
            return table.matched(list(self.kinds), required=set(self.used))
        if absent := [name for name in self.used if name not in table.columns]:
            hint = suggestion(absent[0], set(to_table(X).columns) - set(self.kinds))
            raise ValueError(f"X lacks the columns {absent} that {owner} was fitted on.{hint}")
        return table

    def clean(self, table: Table, *, warn: bool = True, levels: Levels | None = None, adding: bool = False) -> Table:
        """Return the kept columns as float64, ``datetime64[us]``, vectors or objects, according to their kinds.

        A word that is none of the ``levels`` takes the spelling of one that it matches. Otherwise it draws a warning,
        unless we are ``adding`` levels. Without ``warn``, nothing is said of how the cells were read.
        """
        levels = levels or {}
        given = [table.columns.get(name) or Column(name, np.full(table.rows, None)) for name in self.kept]
        columns = {column.name: self._if_already_clean(column, levels) for column in given}
        if None not in columns.values():
            return Table(columns, table.rows)  # type: ignore[arg-type]
        reader = Reader(table, self.spellings, quiet=not warn)
        with table.locating():
            cleaned = [columns[each.name] or self._clean(each, reader, levels.get(each.name), adding) for each in given]
        return Table({column.name: column for column in cleaned}, table.rows)

    def shown(self, column: Column) -> Any:
        """Return a clean column's cells as the user wrote them: booleans, integers and times are such again."""
        values = column.values
        if self.kinds[column.name] == "boolean" and np.isin(values[~column.missing], (0, 1)).all():
            return np.where(column.missing, np.array(None), values == 1) if column.missing.any() else values == 1
        if column.name in self.whole and ((values % 1 == 0) & (np.abs(values) < 2.0**63)).all():
            return values.astype(np.int64)
        return column.spelled(self.spellings.get(column.name, column.spelling)).shown()

    @functools.cached_property
    def _vectors(self) -> set[str]:
        return {name for name, kind in self.kinds.items() if kind == "vector"}

    @functools.cached_property
    def _limits(self) -> dict[str, float]:
        """The columns in which any number up to some size is clean as it is, with that size."""
        return {
            name: _DEGREE_LIMITS.get(kind, _LARGEST)
            for name, kind in self.kinds.items()
            if CELL_KINDS.get(kind) == "number" and not self.spellings.get(name, _UNSETTLED).na
        }

    def _read_record(self, record: Mapping[str, Any], levels: Levels) -> Table:
        """Clean one record, in which plain numbers and known levels cost only a few microseconds each."""
        ready = {}
        for name in self.kept:
            cell = record.get(name, np.nan)
            is_missing = cell is None or (type(cell) is float and cell != cell)
            if name in self._limits and type(cell) in (float, int, np.float64, np.int64):
                # Written in this way, the test lets NaN pass.
                if not abs(cell) > self._limits[name]:
                    ready[name] = Column(name, np.array([cell], np.float64))
            elif name in levels and is_missing:
                ready[name] = Column(name, np.array([None]))
            elif type(cell) is str and cell and cell in levels.get(name, ()):
                ready[name] = Column(name, np.array([cell], object))
        rest = Table({name: read_column(name, [record.get(name)]) for name in self.kept if name not in ready}, 1)
        reader = Reader(rest, self.spellings)
        ready |= {name: self._clean(column, reader, levels.get(name), False) for name, column in rest.columns.items()}
        return Table({name: ready[name] for name in self.kept}, 1)

    def _if_already_clean(self, column: Column, levels: Levels) -> Column | None:
        """Return a column of a frame that needs no reading, since it holds plain numbers or known levels.

        For any other column, return None.
        """
        name, values = column.name, column.values
        if column.spelling != _UNSETTLED or column.written is not None or values.ndim != 1:
            return None
        if name in self._limits and values.dtype.kind in "iuf":
            values = values.astype(np.float64, copy=False)
            return None if (np.abs(values) > self._limits[name]).any() else Column(name, values)
        if name in levels and column.is_text and all(cell in levels[name] for cell in column.distinct[1]):
            return replace(column, categorical=False, order=None) if column.categorical else column
        return None

    def _clean(self, column: Column, reader: Reader, levels: Collection[str] | None, adding: bool) -> Column:
        name, kind = column.name, self.kinds[column.name]
        if CELL_KINDS.get(kind, "text") == "text":
            return self._clean_words(column, reader, levels, adding)
        column = reader.settle(column, CELL_KINDS[kind])
        if kind == "vector":
            return Column(name, column.vectors())
        values = reader.quantities(column, lenient=name in self.parsed_from_text)
        if kind in _DEGREE_LIMITS:
            limit = _DEGREE_LIMITS[kind]
            if (is_outside := np.abs(values) > limit).any():
                row = int(is_outside.argmax())
                raise RowError("", row, name, f" holds {values[row]:g}, not a {kind} within ±{limit}°.")
        return Column(name, values)

    def _clean_words(self, column: Column, reader: Reader, levels: Collection[str] | None, adding: bool) -> Column:
        name = column.name
        if self.kinds[name] in SET_ASIDE_KINDS and column.is_text:
            return Column(name, column.values)
        fitted = self.spellings.get(name, _UNSETTLED)
        # Labels such as 1.50 were text at fit, so they must not pass through numbers now.
        if column.written is not None and fitted.kind != "number" and self.kinds[name] in USED_KINDS:
            column = column.as_written()
        own = column.spelling
        column = column.spelled(replace(fitted, na=(*fitted.na, *own.na), not_na=(*fitted.not_na, *own.not_na)))
        if column.is_text and fitted.kind != "number":
            column = reader.keep_na_words_as_values(column, fitted)
        column = column.tidied()
        if levels is not None:
            column, unseen = column.among(levels, adding=adding)
            if unseen and not adding:
                more = f", nor {len(unseen) - 1} more of its values" if len(unseen) > 1 else ""
                warn_caller(f"Column {name!r}: no stored row has {unseen[0][:60]!r}{more}.")
        return Column(name, column.values)
