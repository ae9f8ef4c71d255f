"""Kriging's covariates: a table of numbers and categories, as columns of a trend."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, State
from nearkin._errors import RowError
from nearkin.base.fitted import saved_array
from nearkin.data.table import Column, Table, to_table
from nearkin.linear.solver import mean_and_spread

MOST_TERMS = 200


@dataclass(frozen=True)
class Covariates:
    """Numbers are standardised, and each level of a category but the first gets a 0/1 column."""

    levels: dict[str, list[str] | None]  # By column; None for numbers.
    named: bool
    means: FloatArray
    spreads: FloatArray

    @classmethod
    def of(cls, covariates: Data, rows: int) -> "Covariates":
        table = _table(covariates, rows)
        levels = {name: _levels(column) for name, column in table.columns.items()}
        if (terms := sum(1 if each is None else len(each) - 1 for each in levels.values())) > MOST_TERMS:
            raise ValueError(f"The covariates and their levels make {terms:,} terms, past the limit of {MOST_TERMS}.")
        means, spreads = mean_and_spread(_numbers(table, list(table.columns.values()), levels), np.ones(rows))
        # A constant column says nothing, whatever value a query has in it.
        return cls(levels, table.named, means, np.where(spreads > 0, spreads, np.inf))

    def encode(self, covariates: Data, rows: int) -> FloatArray:
        """Shape (rows, terms). Columns are matched by name where both tables have names, and else by position."""
        by_name = list(self.levels) if self.named and self.levels else None
        table = _table(covariates, rows, by_name)
        by_position = list(table.columns.values())
        columns = (
            [table[name] for name in by_name] if by_name and covariates is not None and table.named else by_position
        )
        if len(columns) != len(self.levels):
            raise ValueError(
                f"This model was fitted with {len(self.levels)} covariates, but got {len(columns)}. "
                "Give the same ones to fit and for the queries, as covariates=."
            )
        return (_numbers(table, columns, self.levels) - self.means) / self.spreads

    def export(self) -> dict[str, Any]:
        return {"levels": self.levels, "named": self.named, "means": self.means, "spreads": self.spreads}

    @classmethod
    def restore(cls, state: State) -> "Covariates":
        levels = {str(name): None if each is None else list(map(str, each)) for name, each in state["levels"].items()}
        terms = sum(1 if each is None else len(each) - 1 for each in levels.values())
        means, spreads = saved_array(state, "means", terms), saved_array(state, "spreads", terms, finite=False)
        return cls(levels, bool(state["named"]), means, spreads)


def _table(covariates: Data, rows: int, only: list[str] | None = None) -> Table:
    if covariates is None:
        return Table({}, rows)
    if isinstance(covariates, list | tuple | np.ndarray) and np.ndim(covariates) == 1:
        covariates = np.asanyarray(covariates)[:, None]
    table = to_table(covariates, only)
    if np.ndim(covariates) == 1 and hasattr(covariates, "name"):  # A series keeps its name through any arithmetic.
        table = Table(to_table(covariates).columns, table.rows, named=False)
    if table.rows != rows:
        raise ValueError(f"covariates has {table.rows} rows, but X has {rows}.")
    return table


def _levels(column: Column) -> list[str] | None:
    is_words = column.values.dtype.kind == "O" and np.isnan(column.numbers(strict=False)).all()
    return sorted(column.labels()[1]) if column.categorical or is_words else None


def _numbers(table: Table, columns: list[Column], levels: Mapping[str, list[str] | None]) -> FloatArray:
    terms: list[AnyArray] = [np.zeros((table.rows, 0))]
    for column, known in zip(columns, levels.values(), strict=True):
        if known is None:
            values = column.seconds() if column.values.dtype.kind == "M" else column.numbers()
        else:
            codes, labels = column.labels()
            if unseen := [code for code, label in enumerate(labels) if label not in known]:
                reason = f" holds {labels[unseen[0]]!r}, a level that no site has."
                raise RowError("", int((codes == unseen[0]).argmax()), column.name, reason)
            values = np.array([*map(known.index, labels), np.nan])[codes]
        if np.isnan(values).any():
            raise RowError("A covariate is missing at ", int(np.isnan(values).argmax()), column.name, ".")
        terms.append(values[:, None] if known is None else values[:, None] == np.arange(1, len(known)))
    return np.hstack(terms)
