"""Fit a model on some rows, and score it on others."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin
from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.base.held_out import log_losses, row_scores
from nearkin.diagnostics._problem import Problem, known_warnings_ignored

NEIGHBOR_COUNTS = (1, 2, 3, 5, 8, 12, 20, 30, 50)


@dataclass(frozen=True, eq=False)
class Trial:
    """A fitted model and its answers for held-out rows. ``unanswered`` counts the NaNs that became the mean."""

    model: BaseEstimator
    predicted: AnyArray
    unanswered: int
    fit_seconds: float
    query_seconds: float


def run_trial(model: BaseEstimator, train: Problem, test: Problem) -> Trial:
    start = time.perf_counter()
    with known_warnings_ignored():
        train.fitted(model)
        fitted = time.perf_counter()
        predicted = np.asarray(model.predict(test.X))
    end = time.perf_counter()
    gaps = np.zeros(len(test), bool) if test.has_classes else np.isnan(predicted)
    predicted = np.where(gaps, train.y.mean(), predicted) if gaps.any() else predicted
    return Trial(model, predicted, int(gaps.sum()), fitted - start, end - fitted)


def predictions(trials: Sequence[Trial]) -> AnyArray:
    return np.concatenate([trial.predicted for trial in trials])


def merits(held: Problem, predicted: AnyArray) -> FloatArray:
    """A score for each held-out row, whose mean is the accuracy or R²."""
    return row_scores(held.y, predicted, has_classes=held.has_classes, weights=held.weights)


def surprises(probabilities: FloatArray, codes: IntArray) -> FloatArray:
    """A loss for each held-out row, whose mean is the log loss."""
    return log_losses(codes, probabilities)


def score_error(held: Problem, merits: FloatArray) -> float:
    """The standard error of an accuracy or an R². The variance in R² comes from the same rows as the errors."""
    if held.has_classes:
        return held.mean_error(merits)
    return held.mean_error(merits + (1 - held.mean(merits)) * ((held.y - held.mean(held.y)) / _deviation(held)) ** 2)


def scoring_of(problem: Problem) -> str:
    return "accuracy" if problem.has_classes else "R²"


def constant_model(train: Problem) -> BaseEstimator:
    return DummyClassifier() if train.has_classes else DummyRegressor()


def linear_model(train: Problem) -> BaseEstimator:
    """Logistic regression or least squares, with a light ridge so that wide data has a solution."""
    is_sparse = sparse.issparse(train.X)
    if not train.has_classes:
        model = Ridge() if is_sparse else nearkin.LeastSquaresRegressor(alpha=1.0)
    elif len(train.classes) > 1:
        model = LogisticRegression(C=10.0 if is_sparse else 1.0, max_iter=100 if is_sparse else 200)
    else:
        model = DummyClassifier()
    return model if is_sparse else make_pipeline(StandardScaler(), model)


def tuned_neighbors(train: Problem) -> BaseEstimator:
    """k-NN that chooses k and its weighting by leave-one-out."""
    counts = [k for k in NEIGHBOR_COUNTS if k <= train.n_witnesses]
    if not counts:
        return train.neighbors(1)
    return nearkin.LeaveOneOutSearch(train.neighbors(1), {"n_neighbors": counts, "weights": ["uniform", "distance"]})


def _deviation(held: Problem) -> float:
    return held.mean((held.y - held.mean(held.y)) ** 2) ** 0.5 or 1.0
