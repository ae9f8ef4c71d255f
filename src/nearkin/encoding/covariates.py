"""Covariates as the columns of a linear trend.

The other codings make coordinates for distances, so they bend numbers and give a missing cell a place. A trend needs
the numbers as they are, and has no use for a row with a gap.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, State
from nearkin._errors import RowError
from nearkin.base.fitted import saved_array
from nearkin.data.table import Column, Table, to_table
from nearkin.linear.solver import mean_and_spread

_MOST_TERMS = 200


@dataclass(frozen=True)
class Covariates:
    """Each level of a category but the first gets a column of zeros and ones, and all columns are standardised."""

    levels: dict[str, list[str] | None]  # For each column its levels, or None if it holds numbers.
    named: bool
    means: FloatArray
    spreads: FloatArray

    @classmethod
    def of(cls, covariates: Data, rows: int) -> "Covariates":
        table = covariate_table(covariates, rows)
        levels = {name: _levels_of(column) for name, column in table.columns.items()}
        terms = _count_covariate_terms(levels)
        if terms > _MOST_TERMS:
            raise ValueError(
                f"The covariates and their levels make {terms:,} terms, past the limit of {_MOST_TERMS}. "
                "Text counts as categories, so give amounts as numbers."
            )
        means, spreads = mean_and_spread(_trend_columns(list(table.columns.values()), levels, rows), np.ones(rows))
        # A constant column says nothing, whatever value a query has in it.
        return cls(levels, table.named, means, np.where(spreads > 0, spreads, np.inf))

    def encode(self, covariates: Data, rows: int) -> FloatArray:
        """Shape (rows, terms). Columns are matched by name where both tables have names, and otherwise by position."""
        names = list(self.levels) if self.named and self.levels else None
        table = covariate_table(covariates, rows, names)
        columns = list(table.columns.values())
        if names and covariates is not None and table.named:
            columns = [table[name] for name in names]
        if len(columns) != len(self.levels):
            raise ValueError(
                f"This model was fitted with {len(self.levels)} covariates, but got {len(columns)}. "
                "Give the same ones to fit and for the queries, as covariates=."
            )
        return (_trend_columns(columns, self.levels, rows) - self.means) / self.spreads

    def export(self) -> dict[str, Any]:
        return {"levels": self.levels, "named": self.named, "means": self.means, "spreads": self.spreads}

    @classmethod
    def restore(cls, state: State) -> "Covariates":
        levels = {str(name): None if each is None else list(map(str, each)) for name, each in state["levels"].items()}
        terms = _count_covariate_terms(levels)
        means, spreads = saved_array(state, "means", terms), saved_array(state, "spreads", terms, finite=False)
        return cls(levels, bool(state["named"]), means, spreads)


def encode_for_folds(covariates: Data, rows: int) -> FloatArray:
    """The covariates of all the rows as numbers, which can be dealt into folds.

    A held-out group may have a category of its own. A model refuses a level that it has not seen, but among these
    numbers that level is a column that did not vary, which the trend ignores.
    """
    return Covariates.of(covariates, rows).encode(covariates, rows)


def covariate_table(covariates: Any, rows: int, only: list[str] | None = None) -> Table:
    """The covariates in any form as a table. Of a table with names, columns that are not among ``only`` stay unread."""
    if covariates is None:
        return Table({}, rows)
    if isinstance(covariates, list | tuple | np.ndarray) and np.ndim(covariates) == 1:
        covariates = np.asanyarray(covariates)[:, None]
    if hasattr(covariates, "name") and hasattr(covariates, "dtype") and np.ndim(covariates) == 1:
        # A series keeps its name through any arithmetic, so the name is no guide to what it holds.
        table = replace(to_table(covariates), named=False)
    else:
        table = to_table(covariates, only)
    if table.rows != rows:
        raise ValueError(f"covariates has {table.rows} rows, but X has {rows}.")
    return table


def _levels_of(column: Column) -> list[str] | None:
    """A category's levels, or ``None`` for numbers. Text is a category, even a code such as "3", but "3.5" is not."""
    if not column.categorical:
        if not column.is_text or not any(isinstance(cell, str) for cell in column.distinct[1]):
            return None
        if (column.numbers(strict=False) % 1 > 0).any():
            return None
    return sorted(column.labels()[1])


def _count_covariate_terms(levels: dict[str, list[str] | None]) -> int:
    return sum(1 if known is None else len(known) - 1 for known in levels.values())


def _trend_columns(columns: list[Column], levels: dict[str, list[str] | None], rows: int) -> FloatArray:
    terms: list[AnyArray] = [np.zeros((rows, 0))]
    for column, known in zip(columns, levels.values(), strict=True):
        if known is not None:
            values = _level_numbers(column, known)
        elif column.values.dtype.kind == "M":
            values = column.seconds()
        else:
            values = column.numbers()
        if np.isnan(values).any():
            raise RowError("A covariate is missing at ", int(np.isnan(values).argmax()), column.name, ".")
        terms.append(values[:, None] if known is None else values[:, None] == np.arange(1, len(known)))
    return np.hstack(terms)


def _level_numbers(column: Column, known: list[str]) -> FloatArray:
    """Each cell's position among the known levels, or NaN where it is missing."""
    codes, labels = column.labels()
    for code in np.unique(codes[codes >= 0]).tolist():
        if labels[code] not in known:
            reason = f" holds {labels[code]!r}, a level that no site has."
            raise RowError("", int((codes == code).argmax()), column.name, reason)
    positions = [known.index(label) if label in known else np.nan for label in labels]
    # The code of a missing cell is -1, which picks the last entry.
    return np.array([*positions, np.nan])[codes]
