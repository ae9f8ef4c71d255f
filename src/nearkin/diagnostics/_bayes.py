"""How good could any model be?"""

import textwrap
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.stats import binomtest

from nearkin._arrays import Data
from nearkin.base.validation import check_level
from nearkin.diagnostics._problem import Seed, read_problem
from nearkin.neighbors.knn import KNeighborsClassifier


@dataclass(frozen=True, repr=False)
class BayesErrorBounds:
    """The result of :func:`bayes_error_bounds`.

    Attributes
    ----------
    lower, upper : float
        Cover and Hart's bounds on the least error rate that any classifier can have.
    nn_error : float
        The leave-one-out error rate of the 1-NN rule.
    nn_error_interval : (float, float)
        A confidence interval for ``nn_error``.
    interval : (float, float)
        The bounds, widened by that interval.
    level : float
        The confidence of both intervals.
    constant_error : float
        The error rate of always predicting the commonest class, which is another upper bound.
    n_classes, n_rows : int
    caveat : str
    """

    lower: float
    upper: float
    nn_error: float
    nn_error_interval: tuple[float, float]
    interval: tuple[float, float]
    level: float
    constant_error: float
    n_classes: int
    n_rows: int
    caveat: ClassVar[str] = (
        "The bounds hold in the limit of a large sample. With few rows or many columns, "
        "the nearest neighbour is not near, and a model may beat the lower one."
    )

    def __repr__(self) -> str:
        return (
            f"The least possible error rate is between {self.lower:.1%} and {self.upper:.1%} "
            f"({self.interval[0]:.1%} to {self.interval[1]:.1%} with {self.level:.0%} confidence).\n"
            f"1-NN errs on {self.nn_error:.1%} of {self.n_rows:,} rows in {self.n_classes} classes; "
            f"the commonest class errs on {self.constant_error:.1%}.\n{textwrap.fill(self.caveat, 100)}"
        )


def bayes_error_bounds(
    X: Data, y: Data, *, level: float = 0.95, max_rows: int | None = 50_000, groups: Data = None, random_state: Seed = 0
) -> BayesErrorBounds:
    """Bound the error rate of the best possible classifier by that of the nearest neighbour.

    With C classes, Bayes error B and 1-NN error R, Cover and Hart showed that B <= R <= B (2 - C B / (C - 1)).

    Parameters
    ----------
    X : table, array or sparse matrix of shape (rows, columns)
        The rows.
    y : labels of shape (rows,)
        Their targets.
    level : float
        The confidence of the intervals.
    max_rows : int or None
        Larger data is sampled.
    groups : array-like of shape (rows,), optional
        As for :func:`evaluate`.
    random_state : int, Generator or None
        Draws the sample and the folds.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.diagnostics import bayes_error_bounds
    >>> y = np.arange(4000) % 2
    >>> X = np.random.default_rng(0).normal(2 * y)[:, None]
    >>> bounds = bayes_error_bounds(X, y)
    >>> bounds.lower < 0.1587 < bounds.upper
    True
    """
    level, rng = check_level(level), np.random.default_rng(random_state)
    problem = read_problem(X, y, "classification", groups=groups).sample(max_rows, rng)
    count, codes = len(problem), problem.codes
    wrong = np.empty(count)
    for points, judged in problem.cross_encoded(rng):
        model = KNeighborsClassifier(1).fit(points, codes, groups=problem.left_out_together)
        wrong[judged] = 1 - np.asarray(model.predict_proba(None))[judged, codes[judged]]
    error, sizes = float(wrong.mean()), np.bincount(codes)
    # Neighbours share labels, which about doubles the variance: most rows are their own neighbour's neighbour.
    trials = max(1, problem.n_units // 2)
    low, high = binomtest(round(error * trials), trials).proportion_ci(level, method="wilson")
    low, high = min(float(low), error), max(float(high), error)
    return BayesErrorBounds(
        lower=_least_error(error, len(sizes)),
        upper=error,
        nn_error=error,
        nn_error_interval=(low, high),
        interval=(_least_error(low, len(sizes)), high),
        level=level,
        constant_error=float(1 - sizes.max() / count),
        n_classes=len(sizes),
        n_rows=count,
    )


def _least_error(nn_error: float, classes: int) -> float:
    guessing = (classes - 1) / classes
    return guessing * (1 - max(0.0, 1 - nn_error / guessing) ** 0.5) if guessing else 0.0
