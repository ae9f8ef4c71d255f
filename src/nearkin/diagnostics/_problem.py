"""A caller's rows and targets, and their samples, folds and vectors."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import Pipeline

import nearkin
from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points
from nearkin._errors import CellWarning
from nearkin.base.batches import group_codes
from nearkin.base.copies import evenly_drawn, leave_out_groups, table_codes
from nearkin.base.fitted import fit_arguments
from nearkin.base.held_out import Fold, fold_labels, folds_of, shuffled_rows, standard_error
from nearkin.base.targets import check_same_order
from nearkin.base.validation import (
    check_choice,
    check_count,
    check_labels,
    check_points,
    check_row_weights,
    check_targets,
)
from nearkin.data.inference import holds_classes, infer_types
from nearkin.data.table import read_table
from nearkin.neighbors.knn import KNeighborsClassifier, KNeighborsRegressor
from nearkin.search.choice import build_index
from nearkin.search.index import Index
from nearkin.search.metric import resolve_metric
from nearkin.tuning import declared_types

Seed: TypeAlias = int | np.random.Generator | None

TASKS = ("auto", "classification", "regression")
_FEWEST_ROWS_TO_HALVE = 40
_MOST_ROWS_TO_WEIGH = 50_000
# An encoder that has seen this share of some rows, and no others, will do for them.
_SHARE_TO_REUSE = 0.6


@dataclass(frozen=True, eq=False)
class Problem:
    """``X`` is a raw table or clean points. ``rows`` are the positions that its rows have in the caller's data.

    ``units`` labels the rows that may not vouch for each other: copies, and the rows of one of the caller's ``groups``.
    """

    X: Data
    y: AnyArray
    rows: IntArray
    units: IntArray
    groups: IntArray | None
    weights: FloatArray | None
    is_raw: bool
    has_classes: bool
    target: str
    column_types: dict[object, object] | None
    has_text: bool
    has_target: bool = True
    # Encoders with the rows they have seen. All the parts of a problem share them, as a report's tools share folds.
    _encoders: list[tuple[IntArray, "nearkin.TableEncoder"]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def task(self) -> str:
        return "classification" if self.has_classes else "regression"

    @property
    def n_columns(self) -> int:
        return int(self.X.shape[1])

    @functools.cached_property
    def classes(self) -> AnyArray:
        return np.sort(pd.unique(self.y))

    @functools.cached_property
    def codes(self) -> IntArray:
        return np.searchsorted(self.classes, self.y)

    @functools.cached_property
    def n_units(self) -> int:
        return len(np.unique(self.units))

    @property
    def n_witnesses(self) -> int:
        """The fewest rows that are left to judge a row."""
        return len(self) - int(np.bincount(self.units).max())

    @property
    def left_out_together(self) -> IntArray | None:
        """``units``, as ``groups`` for a model that is asked about its own rows."""
        return self.units if 1 < self.n_units < len(self) else None

    def mean(self, values: AnyArray) -> float:
        """Of a value for each row."""
        return float(np.average(values, weights=self.weights))

    def mean_error(self, values: AnyArray) -> float:
        """The standard error of ``mean``."""
        return standard_error(values, self.units, self.weights)

    def take(self, rows: IntArray) -> "Problem":
        table = nw.from_native(self.X, pass_through=True)
        X = table[rows].to_native() if isinstance(table, nw.DataFrame) else self.X[rows]
        by_row = {name: getattr(self, name) for name in ("y", "rows", "units", "groups", "weights")}
        return replace(self, X=X, **{name: each[rows] for name, each in by_row.items() if each is not None})

    def shuffled(self, rng: np.random.Generator, *, stratify: bool = True) -> IntArray:
        """A random order of the rows, with each unit in one piece. Any stretch holds the classes in proportion."""
        return shuffled_rows(self.units, rng, self.codes if self.has_classes and stratify else None)

    def sample(self, max_rows: int | None, rng: np.random.Generator) -> "Problem":
        """At most so many of the rows that have any weight."""
        if self.weights is not None and not self.weights.all():
            return self.take(np.flatnonzero(self.weights)).sample(max_rows, rng)
        if max_rows is None or len(self) <= check_count("max_rows", max_rows, 3):
            return self
        order = shuffled_rows(self.rows, rng, self.codes if self.has_classes else None)
        return self.take(np.sort(order[:max_rows]))

    def folds(self, count: int, rng: np.random.Generator) -> list[Fold]:
        """Training and held-out rows. No unit is on both sides."""
        if self.n_units < 2:
            raise ValueError("Holding rows out needs at least 2 groups.")
        classes = self.codes if self.has_classes else None
        return folds_of(fold_labels(self.units, check_count("cv", count, 2), rng, classes))

    def fitted(self, model: BaseEstimator) -> BaseEstimator:
        """The model, fitted with those of the weights and groups that it takes."""
        given = {"sample_weight": self.weights, "groups": None if self.groups is None else self.left_out_together}
        return model.fit(
            self.X, self.y, **fit_arguments(model, {key: it for key, it in given.items() if it is not None})
        )

    def neighbors(self, k: int = 5) -> KNeighborsClassifier | KNeighborsRegressor:
        return (KNeighborsClassifier if self.has_classes else KNeighborsRegressor)(k)

    def table_model(self) -> BaseEstimator:
        return (nearkin.TableClassifier if self.has_classes else nearkin.TableRegressor)(column_types=self.column_types)

    def encoder(self, *, keep_terms: bool = False) -> "nearkin.TableEncoder":
        return nearkin.TableEncoder(column_types=self.column_types, task=self.task, sparse_output=keep_terms)

    def fitted_encoder(self, *, weighted: bool = True) -> "nearkin.TableEncoder | None":
        """An encoder for a raw table, which learns attribute weights if there is a target; None for points."""
        if not self.is_raw:
            return None
        with known_warnings_ignored():
            encoder = self.encoder(keep_terms=self.has_text)
            if not (weighted and self.has_target):
                return encoder.fit(self.X)
            for seen, known in self._encoders:
                if len(seen) >= _SHARE_TO_REUSE * len(self) and np.isin(seen, self.rows).all():
                    return known
            self._encoders.append((self.rows, self.fitted(encoder)))
        return encoder

    def encoded(self, encoder: "nearkin.TableEncoder | None" = None) -> Points:
        """The rows as vectors, by an encoder that is fitted to them unless one is given."""
        encoder = encoder or self.fitted_encoder()
        with known_warnings_ignored():
            return self.X if encoder is None else _clean(encoder.transform(self.X))

    def split(self, train: IntArray, test: IntArray, *, encode: bool, weighted: bool = True) -> list["Problem"]:
        """The two parts. If ``encode``, both are vectors, by an encoder that has seen only the first."""
        parts = [self.take(train), self.take(test)]
        if not (encode and self.is_raw):
            return parts
        encoder = parts[0].fitted_encoder(weighted=weighted)
        return [replace(part, X=part.encoded(encoder), is_raw=False) for part in parts]

    def cross_encoded(self, rng: np.random.Generator) -> Iterator[tuple[Points, IntArray]]:
        """Vectors for all the rows, with those rows whose targets the encoding never saw. Each row comes once."""
        if not self.is_raw or len(self) < _FEWEST_ROWS_TO_HALVE or self.n_units < 2:
            yield self.encoded(self.fitted_encoder(weighted=False)), np.arange(len(self))
            return
        for seen, unseen in self.folds(2, rng):
            encoder = self.take(seen[evenly_drawn(len(seen), _MOST_ROWS_TO_WEIGH)]).fitted_encoder()
            if encoder is not None and self.has_text:
                # Words that only the unseen rows use would share an axis, and so draw those rows together.
                with known_warnings_ignored():
                    encoder = clone(encoder).set_params(attribute_weights=encoder.attribute_weights_).fit(self.X)
            yield self.encoded(encoder), unseen

    def needs_encoding(self, estimator: BaseEstimator) -> bool:
        """Whether the table holds anything but numbers, which a caller's estimator may be unable to take."""
        while hasattr(estimator, "param_grid"):
            estimator = estimator.estimator
        if not self.is_raw or isinstance(estimator, Pipeline | nearkin.TableClassifier | nearkin.TableRegressor):
            return False
        columns = read_table(self.X).columns.values()
        return any(column.values.dtype.kind not in "biuf" or column.missing.any() for column in columns)


def read_problem(
    X: Data,
    y: Data,
    task: str = "auto",
    estimator: BaseEstimator | None = None,
    *,
    groups: Data = None,
    sample_weight: Data = None,
    needs_target: bool = True,
) -> Problem:
    """Check the data. An estimator decides the task; otherwise words, and integers of few values, are classes."""
    if isinstance(X, Problem):
        return X
    check_choice("task", task, TASKS)
    X, is_raw = _read_rows(X)
    count = X.shape[0]
    if len(X.shape) != 2 or count < 2 or not X.shape[1]:
        raise ValueError(f"X must have shape (rows, columns), with at least 2 rows and a column; got {X.shape}.")
    X = X if is_raw else _clean(X)
    types = {} if estimator is None else declared_types(estimator.get_params())
    kinds = infer_types(table := read_table(X), types).kinds if is_raw else {}
    if estimator is not None:
        task = "classification" if is_classifier(estimator) else "regression"
    check_same_order(X, y)
    has_target = y is not None or needs_target
    targets, has_classes = _read_targets(y, count, task) if has_target else (np.zeros(count), False)
    codes = None if groups is None else np.unique(group_codes(groups, count), return_inverse=True)[1]
    if codes is not None and not codes.any():
        raise ValueError("All the rows are in one group, so none can be judged by the others.")
    outcomes = pd.factorize(targets)[0] if has_classes else targets
    units = leave_out_groups(table_codes(table, kinds) if is_raw else X, outcomes, codes)
    return Problem(
        X=X,
        y=targets,
        rows=np.arange(count),
        units=np.arange(count) if units is None else units,
        groups=codes,
        weights=check_row_weights(sample_weight, count),
        is_raw=is_raw,
        has_classes=has_classes,
        target=str(getattr(y, "name", None) or "y"),
        column_types=types or None,
        has_text="text" in kinds.values(),
        has_target=has_target,
    )


@contextlib.contextmanager
def known_warnings_ignored() -> Iterator[None]:
    """Unreadable cells were reported when the table was read, and a fold would give them other row numbers."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=CellWarning)
        warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")
        yield


def setting_of(estimator: BaseEstimator | None, name: str) -> Any:
    """A parameter of an estimator, or of one inside it."""
    parameters = {} if estimator is None else estimator.get_params()
    return next((value for key, value in parameters.items() if key.rpartition("__")[2] == name), None)


def index_of(points: Points) -> Index:
    return build_index(points, resolve_metric("euclidean"))


def _read_rows(X: Data) -> tuple[Data, bool]:
    if isinstance(X, Mapping) or (isinstance(X, list) and X and isinstance(X[0], Mapping)):
        X = pd.DataFrame(X)
    table = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(table, nw.Series | nw.LazyFrame):
        table = table.to_frame() if isinstance(table, nw.Series) else table.collect()
    if isinstance(table, nw.DataFrame):
        return table.to_native(), True
    if sparse.issparse(X):
        return X, False
    array = np.asarray(X)
    array = array.reshape(-1, 1) if array.ndim < 2 else array
    if array.dtype.kind in "biuf" and not np.isnan(array).any():
        return array, False
    return np.array(X, dtype=object).reshape(array.shape) if isinstance(X, list) else array, True


def _read_targets(y: Data, count: int, task: str) -> tuple[AnyArray, bool]:
    values = np.asarray(y)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.ndim != 1:
        raise ValueError(f"y must be one column of shape ({count},); got {None if y is None else values.shape}.")
    has_classes = holds_classes(y if hasattr(y, "name") else values) if task == "auto" else task == "classification"
    return np.array((check_labels if has_classes else check_targets)(None, values, count)), has_classes


def _clean(X: Data) -> Points:
    points = check_points(KNeighborsRegressor(), X, reset=True, accept_sparse=True)
    if sparse.issparse(points):
        points.eliminate_zeros()
    return points
