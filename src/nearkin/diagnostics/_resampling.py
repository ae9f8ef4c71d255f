"""How does the error depend on the number of rows, and on how much the model smooths?

Both tools fit a model again and again to samples of the rows: ``learning_curve`` to samples of growing size, and
``bias_variance`` to pairs of samples that share no row.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.base.copies import first_copies
from nearkin.base.held_out import Fold, log_losses, shuffled_rows
from nearkin.base.validation import check_count, check_positive
from nearkin.diagnostics import _trials as trials
from nearkin.diagnostics._evaluate import Evaluation
from nearkin.diagnostics._problem import Problem, Seed, euclidean_index, read_problem

_HALVINGS = 4
_SMALLEST_SIZE = 15
_ENOUGH_HELD_OUT = 2000
_NEGLIGIBLE_GAIN = 0.002

_BIAS_VARIANCE_FOLDS = 4
_MOST_QUERIES = 1000
_FEWEST_ROWS_TO_RESAMPLE = 12
# An estimator is varied by the first of these that it has.
_USUAL_VALUES: dict[str, Sequence[Any]] = {
    "span": (0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0),
    "power": (0.5, 1, 1.5, 2, 3, 4, 6, 10),
    "n_centers": (2, 3, 5, 10, 20, 50, 100),
    "n_neighbors": trials.NEIGHBOR_COUNTS,
}


@dataclass(frozen=True, eq=False, repr=False)
class LearningCurve:
    """The result of :func:`learning_curve`.

    Attributes
    ----------
    sizes : ndarray of shape (sizes,)
        Numbers of training rows, rising.
    scores, standard_errors : ndarray of shape (sizes,)
        The held-out score at each.
    scoring : {"accuracy", "R²", "share of log loss saved"}
        The last is used where one class has 80% of the rows. It is measured against a constant guess.
    gain, gain_error : float
        What the last step in size added to the score, and its standard error.
    """

    sizes: IntArray
    scores: FloatArray
    standard_errors: FloatArray
    scoring: str
    gain: float
    gain_error: float

    @property
    def more_data_helps(self) -> bool:
        """Whether the last gain is clear: above two standard errors, and above 0.002."""
        return self.gain > max(2 * self.gain_error, _NEGLIGIBLE_GAIN)

    @property
    def verdict(self) -> str:
        """What the curve means, in a sentence."""
        step = f"going from {self.sizes[-2]:,} to {self.sizes[-1]:,} rows"
        change = f"changed the {self.scoring} by {self.gain:+.3f} ± {self.gain_error:.3f}"
        finding = "More data should help" if self.more_data_helps else "More data shows no clear gain"
        return f"{finding}: {step} {change}."

    def to_frame(self) -> pd.DataFrame:
        """A pandas frame of ``size``, ``score`` and ``standard_error``."""
        return pd.DataFrame({"size": self.sizes, "score": self.scores, "standard_error": self.standard_errors})

    def __repr__(self) -> str:
        return f"{self.verdict}\n{self.to_frame().to_string(index=False, float_format='{:.4f}'.format)}"


def learning_curve(
    X: Data,
    y: Data,
    estimator: BaseEstimator | None = None,
    *,
    sizes: Sequence[float] | None = None,
    task: str = "auto",
    cv: int = 5,
    max_rows: int | None = 50_000,
    groups: Data = None,
    random_state: Seed = 0,
) -> LearningCurve:
    """Score a model on the same held-out rows as its training set grows.

    Parameters
    ----------
    X : table, array or sparse matrix of shape (rows, columns)
        The rows.
    y : labels or numbers of shape (rows,)
        Their targets.
    estimator : estimator, optional
        As for :func:`evaluate`. The default tunes itself anew at each size.
    sizes : list of int, or of fractions of the largest size, optional
        By default, up to four halvings of the largest.
    task : {"auto", "classification", "regression"}
        As for :func:`evaluate`.
    cv : int
        The number of folds. They are used until 2,000 rows have been held out.
    max_rows : int or None
        Larger data is sampled.
    groups : array-like of shape (rows,), optional
        As for :func:`evaluate`.
    random_state : int, Generator or None
        Draws the sample and the folds.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.diagnostics import learning_curve
    >>> X = np.random.default_rng(0).uniform(size=(500, 2))
    >>> learning_curve(X, np.sin(12 * X).prod(axis=1)).more_data_helps
    True
    """
    rng = np.random.default_rng(random_state)
    problem = read_problem(X, y, task, estimator, groups=groups).sample(max_rows, rng)
    folds = _with_shuffled_training_rows(problem, _first_folds(problem.folds(cv, rng)), rng)
    counts = _training_sizes(sizes, min(len(train) for train, _ in folds))
    by_log_loss = problem.is_imbalanced and hasattr(trials.model_for(problem, estimator), "predict_proba")
    answers = [_answers_at_size(problem, estimator, folds, count, by_log_loss) for count in counts]
    return _curve(problem, folds, counts, answers, by_log_loss)


def curve_up_to(
    result: Evaluation, problem: Problem, estimator: BaseEstimator | None, random_state: Seed
) -> LearningCurve:
    """The learning curve whose last point is an evaluation that has been made already, and need not be repeated."""
    rng, folds = np.random.default_rng(random_state), _first_folds(result.folds)
    counts = _training_sizes(None, sum(len(train) for train, _ in folds) // len(folds))
    # The smaller sizes need at most half of the training rows, so the folds can usually be merged into two, which
    # saves fits. Folds differ in size by a row, so the merged ones may fall short by that much for each.
    middle = len(folds) // 2
    merged = [_merged(some) for some in (folds[:middle], folds[middle:]) if some]
    has_enough_rows = min(len(train) for train, _ in merged) >= counts[-2] - len(folds)
    smaller = _with_shuffled_training_rows(problem, merged if has_enough_rows else folds, rng)

    by_log_loss = result.judged_by == "log loss"
    answers = [_answers_at_size(problem, estimator, smaller, count, by_log_loss) for count in counts[:-1]]
    last = result.predicted
    if by_log_loss:
        # The evaluation may have used a sample, which lacks some of the classes.
        last = np.zeros((len(last), len(problem.classes)))
        last[:, np.isin(problem.classes, np.asarray(result.classes))] = result.probabilities
    return _curve(problem, folds, counts, [*answers, last[: len(answers[0])]], by_log_loss)


def _first_folds(folds: list[Fold]) -> list[Fold]:
    """As many of the first folds as it takes to hold out enough rows."""
    _, first_test = folds[0]
    return folds[: math.ceil(_ENOUGH_HELD_OUT / len(first_test))]


def _merged(folds: list[Fold]) -> Fold:
    """One fold that holds out the rows of all of these, and learns from the rows that all of them learn from."""
    trains, tests = zip(*folds, strict=True)
    return functools.reduce(np.intersect1d, trains), np.concatenate(tests)


def _with_shuffled_training_rows(problem: Problem, folds: list[Fold], rng: np.random.Generator) -> list[Fold]:
    """Order each fold's training rows so that any slice of them is a stratified sample."""
    return [(train[problem.take(train).shuffled(rng)], test) for train, test in folds]


def _answers_at_size(
    problem: Problem, estimator: BaseEstimator | None, folds: list[Fold], size: int, as_probabilities: bool
) -> AnyArray:
    """The answers for the folds' held-out rows, from models that have so many training rows."""
    fitted = []
    for number, (pool, held) in enumerate(folds):
        # Each fold starts from other rows, so that one unlucky small sample does not shape the curve.
        sample = np.roll(pool, -number * size)[:size]
        train, test = problem.split(np.sort(sample), held)
        fitted.append(trials.run_trial(trials.model_for(train, estimator), train, test))
    return trials.probabilities_of(fitted, problem.classes) if as_probabilities else trials.predictions_of(fitted)


def _curve(
    problem: Problem, folds: list[Fold], sizes: IntArray, answers: list[AnyArray], by_log_loss: bool
) -> LearningCurve:
    held = problem.take(np.concatenate([test for _, test in folds]))
    if by_log_loss:
        codes = np.searchsorted(problem.classes, held.y)
        loss_of_guess = held.mean(-np.log(problem.class_shares(problem.classes)[codes])) or 1
        scores = [1 - log_losses(codes, probabilities) / loss_of_guess for probabilities in answers]
    else:
        scores = [trials.scores_of(held, predicted) for predicted in answers]
    gains = scores[-1] - scores[-2]
    return LearningCurve(
        sizes=sizes,
        scores=np.array([held.mean(each) for each in scores]),
        standard_errors=np.array([trials.score_error(held, each) for each in scores]),
        scoring="share of log loss saved" if by_log_loss else trials.scoring_of(problem),
        gain=held.mean(gains),
        gain_error=held.mean_error(gains),
    )


def _training_sizes(sizes: Sequence[float] | None, largest: int) -> IntArray:
    if sizes is None:
        halvings = largest // 2 ** np.arange(_HALVINGS, -1, -1)
        counts = halvings[halvings >= min(_SMALLEST_SIZE, largest // 2)]
    else:
        given = np.asarray(sizes, dtype=np.float64)
        are_fractions = (given <= 1).all()
        counts = np.unique(np.round(given * largest if are_fractions else given)).astype(np.intp)
    if len(counts) < 2 or counts[0] < 2 or counts[-1] > largest:
        raise ValueError(
            f"A learning curve needs two or more sizes from 2 up to the {largest} training rows; got {counts.tolist()}."
        )
    return counts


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
        parts = np.array([self.bias_squared[at], self.variance[at], self.noise])
        bias, variance, noise = parts / (self.error[at] or 1)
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
    if len(problem) < _FEWEST_ROWS_TO_RESAMPLE:
        raise ValueError(f"Resampling needs at least {_FEWEST_ROWS_TO_RESAMPLE} rows; got {len(problem)}.")
    folds = problem.folds(_BIAS_VARIANCE_FOLDS, rng)[:repeats]
    _, first_test = folds[0]
    if len(first_test) >= _MOST_QUERIES:
        # Each fold of a table costs an encoder, and two large ones hold out enough rows.
        folds = folds[:2]
    model = problem.neighbors() if estimator is None else estimator
    size = min(len(train) for train, _ in folds) // 2
    parameter, values = _values_to_try(model, parameter, values, size)
    models = [clone(model).set_params(**{parameter: value}) for value in values]
    needs_vectors = estimator is None or trials.needs_encoder(problem, estimator)

    errors, variances, noises = [], [], []
    for number, (train, held) in enumerate(folds):
        held = rng.permutation(held)[:_MOST_QUERIES]
        pool, test = problem.encoded_split(train, held) if needs_vectors else problem.split(train, held)
        truth = _as_numbers(test, problem)
        # The folds take turns at the resamples.
        for _ in range(number, repeats, len(folds)):
            order = shuffled_rows(pool.fold_groups, rng)
            first = _answers_as_numbers(models, pool.take(order[:size]), test, problem)
            second = _answers_as_numbers(models, pool.take(order[-size:]), test, problem)
            errors.append((_mean_squares(first - truth) + _mean_squares(second - truth)) / 2)
            variances.append(_mean_squares(first - second) / 2)
        if noise is None:
            if pool.is_raw:
                pool, test = problem.encoded_split(train, held)
            noises.append(_noise_variance(pool, test, problem))

    error, variance = np.mean(errors, axis=0), np.mean(variances, axis=0)
    if noise is None:
        # The noise cannot exceed what any of the models leaves once its variance is taken off.
        noise = np.clip(np.mean(noises), 0, max(0, (error - variance).min()))
    noise = check_positive("noise", noise, allow_zero=True)
    bias = np.maximum(error - variance - noise, 0)
    best = values[int(error.argmin())]
    return BiasVariance(parameter, values, error, bias, variance, noise, best, size, problem.task, problem.target)


def _values_to_try(
    model: BaseEstimator, parameter: str | None, values: Sequence[Any] | None, n_rows: int
) -> tuple[str, list[Any]]:
    """The parameter and its values, as given or by default. In a pipeline, its name has its step's in front."""
    full_names = {name.rpartition("__")[2]: name for name in model.get_params()}
    parameter = parameter or next((full_names[name] for name in _USUAL_VALUES if name in full_names), None)
    short_name = str(parameter).rpartition("__")[2]
    if values is None and short_name in _USUAL_VALUES:
        values = _USUAL_VALUES[short_name]
        if short_name in ("n_centers", "n_neighbors"):
            values = [count for count in values if count <= n_rows]
    if parameter is None or values is None or not len(values):
        raise ValueError(f"Give the parameter of {type(model).__name__} to vary, and its values.")
    return parameter, [value.item() if isinstance(value, np.generic) else value for value in values]


def _answers_as_numbers(models: list[BaseEstimator], train: Problem, test: Problem, whole: Problem) -> FloatArray:
    """Each model's predictions or probabilities, of shape (models, held-out rows, columns of ``_as_numbers``)."""
    fitted = [trials.run_trial(model, train, test) for model in models]
    if whole.has_classes:
        return np.array([trial.probabilities(whole.classes) for trial in fitted])
    return np.array([trial.predicted[:, None] for trial in fitted])


def _as_numbers(part: Problem, whole: Problem) -> FloatArray:
    """Numeric targets as one column, or labels as a column of 0 and 1 for each class."""
    return (part.y[:, None] == whole.classes).astype(float) if whole.has_classes else part.y[:, None]


def _mean_squares(differences: FloatArray) -> FloatArray:
    return (differences**2).sum(axis=-1).mean(axis=-1)


def _noise_variance(pool: Problem, test: Problem, whole: Problem) -> float:
    """Liitiäinen's estimate: the mean product of a target's differences from those of its two nearest neighbours.

    The two differences have only the row's own noise in common, so their mean product is the variance of that noise.
    """
    if pool.held_out_together is not None:
        # Two neighbours that are copies, or of one group, would have their own noise in common too.
        pool = pool.take(first_copies(pool.fold_groups)[0])
    _, nearest = euclidean_index(pool.X).nearest(test.X, 2).as_matrices()
    own, of_pool = _as_numbers(test, whole), _as_numbers(pool, whole)
    first = own - of_pool[nearest[:, 0]]
    second = own - of_pool[nearest[:, 1]]
    return float((first * second).sum(axis=1).mean())
