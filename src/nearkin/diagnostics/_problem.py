"""The data that every diagnostic starts from: checked rows and targets, with their samples, folds and vectors."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
import pandas as pd
import sklearn
from scipy import sparse
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import ConvergenceWarning

import nearkin
from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points
from nearkin._errors import CellWarning, RowError, warn_caller
from nearkin.base.batches import group_codes
from nearkin.base.copies import fixed_sample, leave_out_groups, table_codes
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
from nearkin.data.inference import ColumnTypes, holds_classes, infer_types
from nearkin.data.table import Table, native_frame, to_table
from nearkin.encoding.covariates import encode_for_folds
from nearkin.neighbors.knn import KNeighborsClassifier, KNeighborsRegressor
from nearkin.search.choice import build_index
from nearkin.search.index import Index
from nearkin.search.metric import resolve_metric
from nearkin.tabular.validation import check_exposure
from nearkin.tuning import declared_types

Seed: TypeAlias = int | np.random.Generator | None

TASKS = ("auto", "classification", "regression")
# If one class has this share of the rows, always guessing it is nearly as accurate as any model can be.
DOMINANT_SHARE = 0.8
# Half of a smaller table is too little to learn the columns' weights from.
_FEWEST_ROWS_TO_HALVE = 40
_MOST_ROWS_FOR_ENCODER = 50_000
# An encoder is used again for a set of rows if it was fitted to this share of them, and to no others.
_SHARE_TO_REUSE = 0.6


@dataclass(frozen=True, eq=False)
class Problem:
    """A prediction problem, or a part of one."""

    # A raw table if there are ``types``, and otherwise checked points.
    X: Any
    y: AnyArray
    # The positions that these rows have in the caller's data.
    rows: IntArray
    # Rows with the same label here are held out together. They are copies, or belong to one of the caller's groups.
    fold_groups: IntArray
    groups: IntArray | None
    weights: FloatArray | None
    exposure: FloatArray | None
    covariates: FloatArray | None
    types: ColumnTypes | None
    # The column types that the caller's estimator declares, which every encoder must follow too.
    declared_types: dict[object, object] | None
    has_classes: bool
    target: str
    has_target: bool = True
    # The limits on the comparables, which a table model is given with every query.
    within: Mapping[str, object] | None = None
    # Fitted encoders, each with the rows that it has seen. All the parts of a problem share this list.
    _encoders: list[tuple[IntArray, "nearkin.TableEncoder"]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: IntArray) -> "Problem":
        """This makes a problem count as ``Data`` for type checkers, since the report passes one as ``X``."""
        return self.take(rows)

    @property
    def task(self) -> str:
        return "classification" if self.has_classes else "regression"

    @property
    def is_raw(self) -> bool:
        return self.types is not None

    @property
    def has_text(self) -> bool:
        return self.types is not None and "text" in self.types.kinds.values()

    @property
    def n_columns(self) -> int:
        return int(self.X.shape[1])

    @functools.cached_property
    def classes(self) -> AnyArray:
        return np.sort(pd.unique(self.y))

    @functools.cached_property
    def codes(self) -> IntArray:
        """Each row's position in ``classes``."""
        return np.searchsorted(self.classes, self.y)

    def class_shares(self, classes: AnyArray) -> FloatArray:
        """The weighted share of the rows that each of these classes has."""
        sizes = np.bincount(np.searchsorted(classes, self.y), self.weights, len(classes))
        return sizes / sizes.sum()

    @property
    def is_imbalanced(self) -> bool:
        """Whether one class is so common that accuracy says little."""
        return self.has_classes and bool(DOMINANT_SHARE <= self.class_shares(self.classes).max() < 1)

    @functools.cached_property
    def n_fold_groups(self) -> int:
        return len(np.unique(self.fold_groups))

    @property
    def most_neighbors(self) -> int:
        """How many rows are sure to be left when any one row is held out with its copies and its group."""
        return len(self) - int(np.bincount(self.fold_groups).max())

    @property
    def held_out_together(self) -> IntArray | None:
        """``fold_groups`` as the ``groups`` argument of a model, or ``None`` if a model has no use for them."""
        return self.fold_groups if 1 < self.n_fold_groups < len(self) else None

    @property
    def query_arguments(self) -> dict[str, Data]:
        """What a model needs beside ``X``, both to fit these rows and to predict them."""
        given = {"exposure": self.exposure, "covariates": self.covariates}
        return {name: values for name, values in given.items() if values is not None}

    def mean(self, values: AnyArray) -> float:
        """The weighted mean of a value for each row."""
        return float(np.average(values, weights=self.weights))

    def mean_error(self, values: AnyArray) -> float:
        """The standard error of ``mean``."""
        return standard_error(values, self.fold_groups, self.weights)

    def take(self, rows: IntArray) -> "Problem":
        by_row = ("X", "y", "rows", "fold_groups", "groups", "weights", "exposure", "covariates")
        return replace(self, **{name: _take_rows(getattr(self, name), rows) for name in by_row})

    def sample(self, max_rows: int | None, rng: np.random.Generator) -> "Problem":
        """A stratified sample of at most so many rows. Rows of weight 0 are never in it."""
        if self.weights is not None and not self.weights.all():
            return self.take(np.flatnonzero(self.weights)).sample(max_rows, rng)
        if max_rows is None or len(self) <= check_count("max_rows", max_rows, 3):
            return self
        order = shuffled_rows(self.rows, rng, self._strata)
        return self.take(np.sort(order[:max_rows]))

    def shuffled(self, rng: np.random.Generator) -> IntArray:
        """A random, stratified order of the rows, in which those that are held out together follow one another."""
        return shuffled_rows(self.fold_groups, rng, self._strata)

    def folds(self, count: int, rng: np.random.Generator) -> list[Fold]:
        """Shuffled, stratified folds that divide no group and no set of copies."""
        if self.n_fold_groups < 2:
            raise ValueError("Holding rows out needs at least 2 groups.")
        return folds_of(fold_labels(self.fold_groups, check_count("cv", count, 2), rng, self._strata))

    @property
    def _strata(self) -> IntArray | None:
        return self.codes if self.has_classes else None

    def fit(self, model: BaseEstimator) -> BaseEstimator:
        """Fit the model to these rows, with whichever of the weights, groups, exposure and covariates it takes."""
        given = self.query_arguments
        if self.weights is not None:
            given["sample_weight"] = self.weights
        if self.groups is not None and self.held_out_together is not None:
            given["groups"] = self.held_out_together
        # The arguments are addressed to a pipeline's steps by name, which works only while routing is off.
        with sklearn.config_context(enable_metadata_routing=False):
            return model.fit(self.X, self.y, **fit_arguments(model, given))

    def neighbors(self, k: int = 5) -> KNeighborsClassifier | KNeighborsRegressor:
        return KNeighborsClassifier(k) if self.has_classes else KNeighborsRegressor(k)

    def encoder(self, *, sparse_output: bool = False) -> "nearkin.TableEncoder":
        return nearkin.TableEncoder(column_types=self.declared_types, task=self.task, sparse_output=sparse_output)

    def fitted_encoder(self, *, learn_weights: bool = True) -> "nearkin.TableEncoder | None":
        """An encoder fitted to these rows, or ``None`` if they are points already."""
        if not self.is_raw:
            return None
        encoder = self.encoder(sparse_output=self.has_text)
        with fold_warnings_ignored():
            if not (learn_weights and self.has_target):
                return encoder.fit(self.X)
            for seen, known in self._encoders:
                if len(seen) >= _SHARE_TO_REUSE * len(self) and np.isin(seen, self.rows).all():
                    return known
            self._encoders.append((self.rows, self.fit(encoder)))
        return encoder

    def encoded(self, encoder: "nearkin.TableEncoder | None") -> Points:
        """The rows as vectors, through what ``fitted_encoder`` returned."""
        if encoder is None:
            return self.X
        with fold_warnings_ignored():
            return _checked_points(encoder.transform(self.X))

    def split(self, train: IntArray, test: IntArray) -> tuple["Problem", "Problem"]:
        return self.take(train), self.take(test)

    def encoded_split(
        self, train: IntArray, test: IntArray, *, learn_weights: bool = True
    ) -> tuple["Problem", "Problem"]:
        """The two parts as vectors, through an encoder that has seen only the training rows."""
        first, second = self.split(train, test)
        encoder = first.fitted_encoder(learn_weights=learn_weights)
        return (
            replace(first, X=first.encoded(encoder), types=None),
            replace(second, X=second.encoded(encoder), types=None),
        )

    def cross_encoded(self, rng: np.random.Generator) -> Iterator[tuple[Points, IntArray]]:
        """Yield vectors for all the rows, together with the rows whose targets did not shape those vectors.

        An encoder learns its weights from the targets, so one is fitted to each half of the rows, and serves to judge
        the other half. Every row is among the unseen ones exactly once.
        """
        if not self.is_raw or len(self) < _FEWEST_ROWS_TO_HALVE or self.n_fold_groups < 2:
            yield self.encoded(self.fitted_encoder(learn_weights=False)), np.arange(len(self))
            return
        for seen, unseen in self.folds(2, rng):
            encoder = self.take(seen[fixed_sample(len(seen), _MOST_ROWS_FOR_ENCODER)]).fitted_encoder()
            if encoder is not None and self.has_text:
                # The vocabulary is fitted again to all the rows, without their targets. Otherwise the words that only
                # the unseen rows use would share an axis, and so draw those rows together.
                with fold_warnings_ignored():
                    encoder = clone(encoder).set_params(attribute_weights=encoder.attribute_weights_).fit(self.X)
            yield self.encoded(encoder), unseen

    def for_baselines(self) -> "Problem":
        """The same problem for models that take no ``within``, and that find any covariates among the columns of X."""
        if self.covariates is None:
            return replace(self, within=None)
        X = to_table(self.X).to_frame().join(to_table(self.covariates).to_frame().add_prefix("covariate "))
        with fold_warnings_ignored():
            types = infer_types(to_table(X))
        return replace(self, X=X, covariates=None, within=None, types=types, declared_types=None, _encoders=[])


def read_problem(
    X: Data | Problem,
    y: Data,
    task: str = "auto",
    estimator: BaseEstimator | None = None,
    *,
    groups: Data = None,
    sample_weight: Data = None,
    exposure: Data = None,
    covariates: Data = None,
    needs_target: bool = True,
) -> Problem:
    """Check a caller's data. The report passes a ``Problem`` as ``X``, so that it checks its data only once."""
    if isinstance(X, Problem):
        return X
    rows, is_raw = _read_rows(X)
    count = rows.shape[0]
    if len(rows.shape) != 2 or count < 2 or not rows.shape[1]:
        raise ValueError(f"X must have shape (rows, columns), with at least 2 rows and a column; got {rows.shape}.")
    declared = {} if estimator is None else declared_types(estimator)
    if is_raw:
        # A table that came from a file words its warnings with the flags of the command line.
        table = X if isinstance(X, Table) else to_table(rows)
        types = infer_types(table, declared)
        # These are raised once here, because the same warnings from each fold's model are silenced.
        for warning in types.warnings:
            warn_caller(warning)
        points = table_codes(table, types.kinds)
    else:
        types = None
        rows = points = _checked_points(rows)

    for paired in (y, exposure, covariates):
        check_same_order(rows, paired)
    task = _task(task, estimator, has_exposure=exposure is not None)
    has_target = y is not None or needs_target
    targets, has_classes = _read_targets(y, count, task) if has_target else (np.zeros(count), False)
    given_groups = None if groups is None else _read_groups(groups, count)
    fold_groups = leave_out_groups(points, pd.factorize(targets)[0] if has_classes else targets, given_groups)
    return Problem(
        X=rows,
        y=targets,
        rows=np.arange(count),
        fold_groups=np.arange(count) if fold_groups is None else fold_groups,
        groups=given_groups,
        weights=check_row_weights(sample_weight, count),
        exposure=None if exposure is None else _read_exposure(exposure, targets),
        covariates=None if covariates is None else encode_for_folds(covariates, count),
        types=types,
        declared_types=declared or None,
        has_classes=has_classes,
        target=str(getattr(y, "name", None) or "y"),
        has_target=has_target,
    )


@contextlib.contextmanager
def fold_warnings_ignored() -> Iterator[None]:
    """Silence the warnings that name rows, which a fold numbers in its own way, and those of unconverged baselines."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=CellWarning)
        warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")
        yield


def euclidean_index(points: Points) -> Index:
    return build_index(points, resolve_metric("euclidean"))


def _take_rows(data: Any, rows: IntArray) -> Any:
    if data is None:
        return None
    table = nw.from_native(data, pass_through=True)
    return table[rows].to_native() if isinstance(table, nw.DataFrame) else data[rows]


def _task(task: str, estimator: BaseEstimator | None, *, has_exposure: bool) -> str:
    """An estimator or an exposure settles the task. Otherwise it stays as the caller gave it."""
    check_choice("task", task, TASKS)
    if estimator is not None:
        task = "classification" if is_classifier(estimator) else "regression"
    if has_exposure and task == "classification":
        raise ValueError("exposure is for targets that are counts or amounts, not classes.")
    return "regression" if has_exposure else task


def _read_rows(X: Any) -> tuple[Any, bool]:
    """``X`` as a frame, an array or a sparse matrix, and whether it is a raw table that needs encoding."""
    if isinstance(X, Table):
        return X.to_frame(), True
    if (frame := native_frame(X)) is not None:
        return frame.to_native(), True
    if sparse.issparse(X):
        return X, False
    array = np.asarray(X)
    if array.ndim < 2:
        array = array.reshape(-1, 1)
    if array.dtype.kind in "biuf" and not np.isnan(array).any():
        return array, False
    if isinstance(X, list):
        # NumPy has turned the numbers of a mixed list into text, so the cells are taken again as they were.
        array = np.array(X, dtype=object).reshape(array.shape)
    return array, True


def _read_targets(y: Data, count: int, task: str) -> tuple[AnyArray, bool]:
    """The checked targets, and whether they are classes."""
    values = np.asarray(y)
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"y must be one column of shape ({count},); got {None if y is None else values.shape}.")
    has_classes = task == "classification"
    if task == "auto":
        # A series is judged as it is, since only it can say that it is categorical.
        has_classes = holds_classes(y if hasattr(y, "name") else values)
    check = check_labels if has_classes else check_targets
    return np.array(check(None, values, count)), has_classes


def _read_groups(groups: Data, count: int) -> IntArray:
    codes = np.unique(group_codes(groups, count), return_inverse=True)[1]
    if not codes.any():
        raise ValueError("All the rows are in one group, so none can be judged by the others.")
    return codes


def _read_exposure(exposure: Data, targets: FloatArray) -> FloatArray:
    values = check_exposure(exposure, len(targets))
    if (targets < 0).any():
        raise RowError("With exposure, no target may be negative, but that of ", int(targets.argmin()), None, " is.")
    return values


def _checked_points(X: Data) -> Points:
    points = check_points(KNeighborsRegressor(), X, reset=True, accept_sparse=True)
    if sparse.issparse(points):
        points.eliminate_zeros()
    return points
