"""Fit a model on some rows, and score it on others."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin
from nearkin._arrays import AnyArray, FloatArray
from nearkin.diagnostics._problem import Problem, known_warnings_ignored

NEIGHBOR_COUNTS = (1, 2, 3, 5, 8, 12, 20, 30, 50)
# Above this many rows, one fold holds out enough of them.
MOST_ROWS_FOR_ALL_FOLDS = 5000


@dataclass(frozen=True, eq=False)
class Trial:
    """A fitted model and its answers for held-out rows. ``unanswered`` counts the NaNs that became the mean."""

    model: Any
    predicted: AnyArray
    unanswered: int
    fit_seconds: float
    query_seconds: float


def run_trial(model: Any, train: Problem, test: Problem) -> Trial:
    start = time.perf_counter()
    with known_warnings_ignored():
        model.fit(train.X, train.y)
        fitted = time.perf_counter()
        predicted = np.asarray(model.predict(test.X))
    end = time.perf_counter()
    gaps = np.zeros(len(test), bool) if test.has_classes else np.isnan(predicted)
    predicted = np.where(gaps, train.y.mean(), predicted) if gaps.any() else predicted
    return Trial(model, predicted, int(gaps.sum()), fitted - start, end - fitted)


def merits(problem: Problem, actual: AnyArray, trials: Sequence[Trial]) -> FloatArray:
    """A score for each held-out row, whose mean is the accuracy or R²."""
    return merits_of(problem, actual, np.concatenate([trial.predicted for trial in trials]))


def merits_of(problem: Problem, actual: AnyArray, predicted: AnyArray) -> FloatArray:
    if problem.has_classes:
        return (predicted == actual).astype(float)
    return 1 - ((predicted - actual) / (actual.std() or 1.0)) ** 2


def standard_error(values: FloatArray) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.nan


def score_error(problem: Problem, actual: AnyArray, merits: FloatArray) -> float:
    """The standard error of an accuracy or an R². The variance in R² comes from the same rows as the errors."""
    if problem.has_classes:
        return standard_error(merits)
    return standard_error(merits + (1 - merits.mean()) * ((actual - actual.mean()) / (actual.std() or 1.0)) ** 2)


def scoring_of(problem: Problem) -> str:
    return "accuracy" if problem.has_classes else "R²"


def constant_model(train: Problem) -> Any:
    return DummyClassifier() if train.has_classes else DummyRegressor()


def linear_model(train: Problem) -> Any:
    """Logistic regression or least squares, with a light ridge so that wide data has a solution."""
    is_sparse = sparse.issparse(train.X)
    model: Any
    if not train.has_classes:
        model = Ridge() if is_sparse else nearkin.LeastSquaresRegressor(alpha=1.0)
    elif len(train.classes) > 1:
        model = LogisticRegression(C=10.0 if is_sparse else 1.0, max_iter=100 if is_sparse else 200)
    else:
        model = DummyClassifier()
    return model if is_sparse else make_pipeline(StandardScaler(), model)


def tuned_neighbors(train: Problem) -> Any:
    """k-NN that chooses k and its weighting by leave-one-out."""
    counts = [k for k in NEIGHBOR_COUNTS if k < len(train)]
    if not counts:
        return train.neighbors(1)
    return nearkin.LeaveOneOutSearch(train.neighbors(1), {"n_neighbors": counts, "weights": ["uniform", "distance"]})
