"""Which k or span, and why?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone

from nearkin._arrays import Data, FloatArray
from nearkin.base.copies import first_copies
from nearkin.base.validation import check_count, check_positive
from nearkin.diagnostics._evaluate import probabilities_of
from nearkin.diagnostics._problem import Problem, Seed, index_of, read_problem
from nearkin.diagnostics._trial import NEIGHBOR_COUNTS, run_trial

_FOLDS = 4
_MOST_QUERIES = 1000
_FEWEST_ROWS = 12
# An estimator is varied by the first of these that it has.
_USUAL_VALUES: dict[str, Sequence[Any]] = {
    "span": (0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0),
    "power": (0.5, 1, 1.5, 2, 3, 4, 6, 10),
    "n_centers": (2, 3, 5, 10, 20, 50, 100),
    "n_neighbors": NEIGHBOR_COUNTS,
}


@dataclass(frozen=True, eq=False, repr=False)
class BiasVariance:
    """The result of :func:`bias_variance`. At each value, error = bias_squared + variance + noise.

    Attributes
    ----------
    parameter : str
    values : list
    error : ndarray of shape (values,)
        The mean squared error on held-out rows; for classes, that of the probabilities (the Brier score).
    bias_squared : ndarray of shape (values,)
        The part that comes from smoothing over real structure.
    variance : ndarray of shape (values,)
        The part that comes from the luck of the training sample.
    noise : float
        The part that no model can remove.
    best : object
        The value with the least error, for ``n_train`` training rows.
    n_train : int
    task, target : str
    """

    parameter: str
    values: list[Any]
    error: FloatArray
    bias_squared: FloatArray
    variance: FloatArray
    noise: float
    best: Any
    n_train: int
    task: str
    target: str

    @property
    def verdict(self) -> str:
        """What the figures mean, in a sentence."""
        at = int(self.error.argmin())
        bias, variance, noise = np.array([self.bias_squared[at], self.variance[at], self.noise]) / (self.error[at] or 1)
        return (
            f"With {self.n_train:,} training rows the error is least at {self.parameter} = {self.best}, "
            f"where {bias:.0%} of it is bias, {variance:.0%} variance and {noise:.0%} noise."
        )

    def to_frame(self) -> pd.DataFrame:
        """A pandas frame with a row per value."""
        parts = {"bias_squared": self.bias_squared, "variance": self.variance, "noise": self.noise}
        return pd.DataFrame({self.parameter: self.values, **parts, "error": self.error})

    def __repr__(self) -> str:
        return f"{self.verdict}\n{self.to_frame().to_string(index=False, float_format='{:.4g}'.format)}"


def bias_variance(
    X: Data,
    y: Data,
    estimator: BaseEstimator | None = None,
    *,
    parameter: str | None = None,
    values: Sequence[Any] | None = None,
    noise: float | None = None,
    n_resamples: int = 12,
    task: str = "auto",
    max_rows: int | None = 10_000,
    groups: Data = None,
    random_state: Seed = 0,
) -> BiasVariance:
    """Split a model's squared error into bias, variance and noise, for each value of a parameter.

    A quarter of the rows is held out and the rest are split in two, again and again. Models fitted to the two parts
    are independent, so half their squared difference is an unbiased estimate of the variance; bootstrap samples share
    rows, and would misjudge it. The figures are those of a model with 3/8 of the rows.

    Parameters
    ----------
    X : table, array or sparse matrix of shape (rows, columns)
        The rows.
    y : labels or numbers of shape (rows,)
        Their targets.
    estimator : estimator, optional
        By default k-NN. A classifier needs ``predict_proba``.
    parameter : str, optional
        By default the first of ``span``, ``power``, ``n_centers`` and ``n_neighbors`` that the estimator has.
    values : list, optional
        Needed for any other parameter.
    noise : float, optional
        The noise variance, if it is known. Otherwise it is estimated from each row's two nearest neighbours, which
        counts some fine structure as noise where the rows are sparse.
    n_resamples : int
        The number of splits.
    task : {"auto", "classification", "regression"}
        As for :func:`evaluate`.
    max_rows : int or None
        Larger data is sampled.
    groups : array-like of shape (rows,), optional
        As for :func:`evaluate`.
    random_state : int, Generator or None
        Draws the sample and the folds.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.diagnostics import bias_variance
    >>> r = np.random.default_rng(0)
    >>> bias_variance(r.uniform(size=(4000, 1)), r.normal(size=4000), values=[1, 5, 10]).variance.round(1)
    array([1. , 0.2, 0.1])
    """
    rng, repeats = np.random.default_rng(random_state), check_count("n_resamples", n_resamples)
    problem = read_problem(X, y, task, estimator, groups=groups).sample(max_rows, rng)
    if len(problem) < _FEWEST_ROWS:
        raise ValueError(f"Resampling needs at least {_FEWEST_ROWS} rows; got {len(problem)}.")
    folds, model = problem.folds(_FOLDS, rng)[:repeats], problem.neighbors() if estimator is None else estimator
    # Each fold of a table costs an encoder, and two large ones hold out enough rows.
    folds = folds[: 2 if len(folds[0][1]) >= _MOST_QUERIES else None]
    size = min(len(pooled) for pooled, _ in folds) // 2
    parameter, values = _grid(model, parameter, values, size)
    encode = estimator is None or problem.needs_encoding(estimator)
    errors, variances, noises = [], [], []
    for at, (pooled, held) in enumerate(folds):
        held = rng.permutation(held)
        pool, test = problem.split(pooled, held[:_MOST_QUERIES], encode=encode)
        truth = _as_numbers(test, problem)
        for _ in range(at, repeats, len(folds)):
            order = pool.shuffled(rng, stratify=False)
            halves = pool.take(order[:size]), pool.take(order[-size:])
            models = [clone(model).set_params(**{parameter: value}) for value in values]
            one, other = (np.array([_answers(each, half, test, problem) for each in models]) for half in halves)
            errors.append((_squares(one - truth) + _squares(other - truth)) / 2)
            variances.append(_squares(one - other) / 2)
        if noise is None:
            if pool.is_raw:
                pool, test = problem.split(pooled, held[:_MOST_QUERIES], encode=True)
            noises.append(_noise(pool, test, problem))
    error, variance = np.mean(errors, axis=0), np.mean(variances, axis=0)
    # The noise cannot exceed what any model leaves once its variance is taken off.
    noise = np.clip(np.mean(noises), 0, max(0, (error - variance).min())) if noise is None else noise
    noise = check_positive("noise", noise, allow_zero=True)
    bias = np.maximum(error - variance - noise, 0)
    best = values[int(error.argmin())]
    return BiasVariance(parameter, values, error, bias, variance, noise, best, size, problem.task, problem.target)


def _grid(
    model: BaseEstimator, parameter: str | None, values: Sequence[Any] | None, size: int
) -> tuple[str, list[Any]]:
    names = {name.rpartition("__")[2]: name for name in model.get_params()}
    parameter = parameter or next((names[name] for name in _USUAL_VALUES if name in names), None)
    short = str(parameter).rpartition("__")[2]
    if values is None and short in _USUAL_VALUES:
        values = [value for value in _USUAL_VALUES[short] if not short.startswith("n_") or value <= size]
    if parameter is None or values is None or not len(values):
        raise ValueError(f"Give the parameter of {type(model).__name__} to vary, and its values.")
    return parameter, [value.item() if isinstance(value, np.generic) else value for value in values]


def _answers(model: BaseEstimator, train: Problem, test: Problem, whole: Problem) -> FloatArray:
    if whole.has_classes:
        return probabilities_of(train.fitted(model), test.X, whole.classes)
    return run_trial(model, train, test).predicted[:, None]


def _as_numbers(part: Problem, whole: Problem) -> FloatArray:
    """Targets as a column, or labels as a column per class."""
    return (part.y[:, None] == whole.classes).astype(float) if whole.has_classes else part.y[:, None]


def _squares(differences: FloatArray) -> FloatArray:
    return (differences**2).sum(axis=-1).mean(axis=-1)


def _noise(pool: Problem, test: Problem, whole: Problem) -> float:
    """Liitiäinen's estimate: the differences to two neighbours have only the row's own noise in common."""
    if 1 < pool.n_units < len(pool):  # Two neighbours of one unit would have their own noise in common too.
        pool = pool.take(first_copies(pool.units)[0])
    nearest = index_of(pool.X).nearest(test.X, 2).as_matrices()[1]
    first, second = _as_numbers(test, whole) - _as_numbers(pool, whole)[nearest.T]
    return float((first * second).sum(axis=1).mean())
