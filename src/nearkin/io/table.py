"""Cells as a file holds them, with what it takes to point a user at one."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

import polars as pl

from nearkin._errors import InputError, RowError, listed, quoted
from nearkin.data.spelling import Spelling, folded
from nearkin.data.table import Table, matching_columns
from nearkin.io.layout import is_filled
from nearkin.io.records import flat_frame

__all__ = ["InputError", "Sheet", "first_true", "is_filled", "listed", "matching_columns", "quoted"]


@dataclass(frozen=True)
class Sheet:
    """A table, or one batch of it. Cells of CSV files are text as typed; other formats keep their own types."""

    source: str
    cells: pl.DataFrame
    # Each row's number as an editor or a spreadsheet shows it; null for words of the command line.
    rows: pl.Series
    # Semicolons come from places where 1.234 may mean a thousand.
    points_may_group: bool = False
    # What the format itself says of a column: that it holds durations, say, or that its numbers have points.
    spellings: Mapping[str, Spelling] = field(default_factory=dict)
    # Each cell of a JSON file has a type of its own, so text among its numbers may well be meant.
    mixes_types: bool = False
    # Without a header, the columns are called column_1 and so on.
    has_header: bool = True
    # The names in the second row of a header, and the columns that they stand for.
    aliases: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table) -> "Sheet":
        file = table.source
        assert file is not None
        rows = pl.Series(file.row_numbers[table.positions])
        cells = file.cells[table.positions]
        return cls(
            file.name, cells, rows, file.points_may_group, file.declared, file.is_typed, file.has_header, file.aliases
        )

    @classmethod
    def numbered(cls, source: str, cells: pl.DataFrame, first_row: int = 1) -> "Sheet":
        """Consecutive rows of a file."""
        return cls(source, cells, pl.int_range(first_row, first_row + cells.height, eager=True))

    def filter(self, keep: pl.Series) -> "Sheet":
        return replace(self, cells=self.cells.filter(keep), rows=self.rows.filter(keep))

    def without(self, positions: Sequence[int]) -> "Sheet":
        keep = pl.repeat(True, self.cells.height, eager=True)
        return self.filter(keep.scatter(sorted(set(positions)), False)) if positions else self

    def flattened(self) -> "Sheet":
        """With a column for each field of a column of records."""
        has_records = pl.Struct in self.cells.dtypes
        return replace(self, cells=flat_frame(self.cells)) if has_records else self

    def slice(self, start: int, length: int) -> "Sheet":
        return replace(self, cells=self.cells.slice(start, length), rows=self.rows.slice(start, length))

    def place(self, position: int, column: str | None = None) -> str:
        row = self.rows[position]
        return (
            self.source + ("" if row is None else f", row {row}") + ("" if column is None else f", column {column!r}")
        )

    @contextlib.contextmanager
    def locating(self, start: int = 0) -> Iterator[None]:
        """Make an estimator's error, which counts rows from 0 at ``start``, name the file and its own row."""
        try:
            yield
        except RowError as error:
            if start + error.row >= len(self.rows) or self.rows[start + error.row] is None:
                raise
            raise error.renumbered(self.rows[start + error.row], self.source) from None

    def find(self, name: str, among: Sequence[str] | None = None) -> str:
        """The column that a name means."""
        columns = self.cells.columns if among is None else among
        if not matching_columns(name, columns) and len(aliases := matching_columns(name, list(self.aliases))) == 1:
            name = self.aliases[aliases[0]]
        return find_column(name, columns, self.source)


def first_true(mask: pl.Series) -> int:
    return int(mask.arg_true()[0])


def find_column(name: str, columns: Sequence[str], source: str) -> str:
    """The one column that a name means, or an error that suggests the nearest."""
    matches = matching_columns(name, columns)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"{source}: {name!r} could mean any of the columns {listed(matches)}. Spell it exactly.")
    squeezed = {_squeezed(column): column for column in columns}
    close = get_close_matches(_squeezed(name), squeezed, n=1)
    hint = f" Did you mean {squeezed[close[0]]!r}?" if close else ""
    raise InputError(f"{source} has no column {name!r}.{hint} Its columns are {listed(columns)}.")


def _squeezed(name: str) -> str:
    return re.sub(r"^#|[\s_.-]+", "", folded(name))
