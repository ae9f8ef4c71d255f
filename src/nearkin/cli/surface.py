"""What ``smooth`` and ``grid`` share: a number as a function of a few numeric columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from nearkin._arrays import BoolArray, FloatArray
from nearkin.cli import terminal
from nearkin.io.table import InputError, Sheet, first_true

_MICROSECONDS_A_DAY = 86_400e6


def coordinates(columns: Sequence[pl.Series]) -> FloatArray:
    """Columns as an array, with NaN for a missing cell, days since 1970 for a date, and seconds for other times."""
    return np.column_stack([_number(column).cast(pl.Float64).to_numpy() for column in columns])


def _number(column: pl.Series) -> pl.Series:
    if column.dtype in (pl.Time, pl.Duration):
        return column.cast(pl.Duration("us")).dt.total_microseconds() / 1e6
    return column.dt.epoch("us") / _MICROSECONDS_A_DAY if column.dtype.is_temporal() else column


def fit_surface(estimator: Any, table: Sheet, X: FloatArray, values: pl.Series) -> tuple[Any, ...]:
    """Fit to the rows that lack nothing, and return those rows' points and values."""
    y = coordinates([values])[:, 0]
    whole = ~(np.isnan(X).any(axis=1) | np.isnan(y))
    kept = whole_rows(table, whole)
    with terminal.progress(f"Fitting {terminal.counted(int(whole.sum()))}"), kept.locating():
        estimator.fit(X[whole], y[whole])
    return X[whole], y[whole]


def whole_rows(table: Sheet, whole: BoolArray) -> Sheet:
    """The rows that lack nothing, with a note on the rest."""
    if not whole.any():
        raise InputError(f"{table.source} has no row with a value in each of the named columns.")
    if not whole.all():
        terminal.note(
            f"{table.source}: set aside {terminal.counted(int((~whole).sum()))} with a missing cell, "
            f"first row {table.rows[first_true(pl.Series(~whole))]}."
        )
    return table.filter(pl.Series(whole))
