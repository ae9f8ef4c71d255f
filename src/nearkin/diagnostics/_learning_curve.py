"""Would more data help?"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.diagnostics import _trial as trial
from nearkin.diagnostics._evaluate import Evaluation, model_for, probabilities_of
from nearkin.diagnostics._problem import Fold, Problem, Seed, read_problem

_DOUBLINGS = 4
_FEWEST_ROWS = 15
_ENOUGH_HELD_OUT = 2000
_NEGLIGIBLE_GAIN = 0.002


@dataclass(frozen=True, eq=False, repr=False)
class LearningCurve:
    """The result of :func:`learning_curve`.

    Attributes
    ----------
    sizes : ndarray of shape (sizes,)
        Numbers of training rows, rising.
    scores, standard_errors : ndarray of shape (sizes,)
        The held-out score at each.
    scoring : {"accuracy", "R²"}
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
        return (
            f"{'More data should help' if self.more_data_helps else 'More data shows no clear gain'}: {step} {change}."
        )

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
    folds = [(pool[problem.take(pool).shuffled(rng)], test) for pool, test in _enough(problem.folds(cv, rng))]
    counts = _training_sizes(sizes, min(len(train) for train, _ in folds))
    return _curve(problem, folds, counts, [_answers(problem, estimator, folds, count) for count in counts])


def curve_up_to(
    result: Evaluation, problem: Problem, estimator: BaseEstimator | None, random_state: Seed
) -> LearningCurve:
    """The learning curve whose last point is an evaluation of the whole problem, which need not be repeated."""
    rng, folds = np.random.default_rng(random_state), _enough(result.folds)
    counts = _training_sizes(None, sum(len(train) for train, _ in folds) // len(folds))
    # The other sizes are at most half of the last, so one model can be scored on the held-out rows of several folds.
    teams = [team for team in (folds[: len(folds) // 2], folds[len(folds) // 2 :]) if team]
    merged = [
        (reduce(np.intersect1d, pools), np.concatenate(tests))
        for pools, tests in (zip(*team, strict=True) for team in teams)
    ]
    shared = merged if min(len(pool) for pool, _ in merged) >= counts[-2] - len(folds) else folds
    shared = [(pool[problem.take(pool).shuffled(rng)], test) for pool, test in shared]
    last = result.predicted
    if result.judged_by == "log loss":
        last = np.zeros((len(last), len(problem.classes)))
        last[:, np.isin(problem.classes, np.asarray(result.classes))] = result.probabilities
    answers = [_answers(problem, estimator, shared, count, as_chances=last.ndim == 2) for count in counts[:-1]]
    return _curve(problem, folds, counts, [*answers, last[: len(answers[0])]])


def _enough(folds: list[Fold]) -> list[Fold]:
    return folds[: -(-_ENOUGH_HELD_OUT // len(folds[0][1]))]


def _answers(
    problem: Problem, estimator: BaseEstimator | None, folds: list[Fold], count: int, *, as_chances: bool = False
) -> AnyArray:
    """Predictions or probabilities for the folds' held-out rows, by models of so many training rows."""
    answers = []
    for at, (pool, held) in enumerate(folds):
        # Each fold starts from other rows, so that one unlucky small sample does not shape the curve.
        train, test = problem.split(np.sort(np.roll(pool, -at * count)[:count]), held, encode=False)
        tried = trial.run_trial(model_for(train, estimator), train, test)
        answers.append(probabilities_of(tried.model, test.X, problem.classes) if as_chances else tried.predicted)
    return np.concatenate(answers)


def _curve(problem: Problem, folds: list[Fold], counts: IntArray, answers: list[AnyArray]) -> LearningCurve:
    held = problem.take(np.concatenate([test for _, test in folds]))
    if are_chances := answers[0].ndim == 2:
        codes, shares = np.searchsorted(problem.classes, held.y), np.bincount(problem.codes) / len(problem)
        merits = [1 - trial.surprises(each, codes) / (held.mean(-np.log(shares[codes])) or 1) for each in answers]
    else:
        merits = [trial.merits(held, each) for each in answers]
    gains = merits[-1] - merits[-2]
    return LearningCurve(
        sizes=counts,
        scores=np.array([held.mean(each) for each in merits]),
        standard_errors=np.array([trial.score_error(held, each) for each in merits]),
        scoring="share of log loss saved" if are_chances else trial.scoring_of(problem),
        gain=held.mean(gains),
        gain_error=held.mean_error(gains),
    )


def _training_sizes(sizes: Sequence[float] | None, largest: int) -> IntArray:
    if sizes is None:
        halvings = largest >> np.arange(_DOUBLINGS, -1, -1)
        counts = halvings[halvings >= min(_FEWEST_ROWS, largest // 2)]
    else:
        given = np.asarray(sizes, dtype=np.float64)
        counts = np.unique(np.round(given * largest if (given <= 1).all() else given)).astype(np.intp)
    if len(counts) < 2 or counts[0] < 2 or counts[-1] > largest:
        raise ValueError(
            f"A learning curve needs two or more sizes from 2 up to the {largest} training rows; got {counts.tolist()}."
        )
    return counts
