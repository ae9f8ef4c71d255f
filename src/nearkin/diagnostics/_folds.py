"""Which rows an evaluation holds out: shuffled folds, later stretches of time, or the caller's own splits."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Protocol, runtime_checkable

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, Data, IntArray
from nearkin._errors import RowError
from nearkin.base.validation import check_count
from nearkin.data.table import read_column
from nearkin.diagnostics._problem import Fold, Problem

# Above this many independent rows, one fold holds out enough of them, unless nearly all are of one class.
_MOST_ROWS_FOR_ALL_FOLDS, _MOST_OF_RARE_CLASSES = 5000, 1000


@runtime_checkable
class Splitter(Protocol):
    """Any of scikit-learn's cross-validators."""

    def split(self, X: Data, y: Data, groups: Data) -> Iterable[Fold]: ...


Splits = int | Splitter | Iterable[tuple[Data, Data]]


def held_out_folds(
    whole: Problem, sample: Problem, cv: Splits, time: Data, rng: np.random.Generator
) -> tuple[list[Fold], int]:
    """Ascending positions in the sample for each fold, and how many rows were set aside to keep their like apart."""
    rarer = len(sample) - np.bincount(sample.codes).max() if sample.has_classes else len(sample)
    is_large = bool(sample.n_units > _MOST_ROWS_FOR_ALL_FOLDS and rarer > _MOST_OF_RARE_CLASSES)
    if not isinstance(cv, int | np.integer):
        if time is not None:
            raise ValueError("With time, cv must be a number of folds.")
        folds = [(_places(sample, train), _places(sample, test)) for train, test in _given(whole, cv)]
    elif time is None:
        folds = sample.folds(check_count("cv", cv, 2), rng)[: 1 if is_large else None]
    else:
        folds = _in_time_order(_moments(time, len(whole))[sample.rows], check_count("cv", cv, 2), is_large)
    apart = [_apart(sample, np.sort(train), np.sort(test)) for train, test in folds]
    if not folds or not all(len(part) for fold in apart for part in fold):
        raise ValueError(
            "Every split needs rows to learn from, and rows to hold out that are not their copies or in their groups."
        )
    return apart, sum(len(part) for fold in folds for part in fold) - sum(len(part) for fold in apart for part in fold)


def _given(problem: Problem, cv: Splits) -> list[Fold]:
    if isinstance(cv, str) or not isinstance(cv, Splitter | Iterable):
        raise ValueError(f"cv must be a number of folds, a splitter or a list of (train, test) positions; got {cv!r}.")
    if isinstance(cv, Splitter):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            groups = {"groups": problem.units if problem.groups is None else problem.groups}
            takes_groups = "groups" in inspect.signature(cv.split).parameters
            cv = list(cv.split(problem.rows[:, None], problem.y, **groups if takes_groups else {}))
    try:
        return [(problem.rows[np.asarray(train)], problem.rows[np.asarray(test)]) for train, test in cv]
    except (IndexError, TypeError, ValueError):
        raise ValueError(
            f"Each split in cv must be a pair of arrays: positions among the {len(problem):,} rows, or masks."
        ) from None


def _places(sample: Problem, rows: IntArray) -> IntArray:
    return np.searchsorted(sample.rows, rows[np.isin(rows, sample.rows)])


def _moments(time: Data, rows: int) -> AnyArray:
    """Numbers that rise with the time, from numbers, dates, or dates written as text."""
    if np.shape(time) != (rows,):
        raise ValueError(f"time must have a number or a date for each of the {rows:,} rows; got {np.shape(time)}.")
    if isinstance(getattr(time, "dtype", None), pd.CategoricalDtype) and time.dtype.ordered:
        time = pd.Series(pd.Categorical(time).codes).replace(-1, np.nan)
    elif isinstance(getattr(time, "dtype", None), pd.PeriodDtype):
        time = pd.PeriodIndex(time).to_timestamp()
    column = read_column("time", time)
    if column.missing.any():
        raise RowError("", int(column.missing.argmax()), None, " has no time.")
    is_counted = column.values.dtype.kind != "M" and not np.isnan(column.numbers(strict=False)).any()
    return column.numbers() if is_counted else column.seconds()


def _in_time_order(moments: AnyArray, count: int, is_large: bool) -> list[Fold]:
    """The later half in so many stretches, or the last share of many rows. Rows of one moment stay together."""
    ordered = np.sort(moments)
    if ordered[0] == ordered[-1]:
        raise ValueError("All the rows have the same time, so none is later than another.")
    shares = np.array([1 - 1 / count]) if is_large else 0.5 + np.arange(count) / (2 * count)
    starts = np.unique(np.maximum(ordered[(shares * len(ordered)).astype(int)], ordered[ordered > ordered[0]][0]))
    stretch = np.searchsorted(starts, moments, side="right")
    return [(np.flatnonzero(stretch <= at), np.flatnonzero(stretch == at + 1)) for at in range(len(starts))]


def _apart(problem: Problem, train: IntArray, test: IntArray) -> Fold:
    """A split in which no held-out row has a copy, or a row of its group, to learn from.

    Those training rows go. Where that would take most of them, only every other divided group is held out.
    """
    units = problem.units
    divided = np.intersect1d(units[train], units[test])
    if np.isin(units[train], divided).sum() > len(train) / 2:
        test, divided = test[~np.isin(units[test], divided[::2])], divided[1::2]
    return train[~np.isin(units[train], divided)], test
