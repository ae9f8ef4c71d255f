"""Which method suits this data: a lazy one that keeps the rows, or an eager one that keeps coefficients?"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

import nearkin
from nearkin._arrays import Data
from nearkin.base.copies import first_equal_rows
from nearkin.base.validation import check_choice
from nearkin.diagnostics import _trials as trials
from nearkin.diagnostics._problem import Problem, Seed, read_problem
from nearkin.diagnostics._trials import Trial

_ENOUGH_HELD_OUT = 1000
_FEWEST_ROWS = 10
_AXES_FOR_LOESS = 12
_AXES_FOR_SPARSE_RBF = 50
_LOCAL_NEIGHBORS = 50
_MOST_UNITS = 250


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of :func:`compare`. Each dict is keyed by method.

    Attributes
    ----------
    scores, standard_errors : dict
        On the held-out rows.
    fit_seconds : dict
        For one fold, tuning included: the shortest of the folds' times, since the first may compile.
    query_seconds : dict
        For one row of a batch, likewise.
    scoring : {"accuracy", "R²", "balanced accuracy"}
        The last is used where one class has 80% of the rows. Each row then gets the class whose probability is highest
        in proportion to that class's share.
    n_train : int
        The training rows in a fold.
    """

    scores: dict[str, float]
    standard_errors: dict[str, float]
    fit_seconds: dict[str, float]
    query_seconds: dict[str, float]
    scoring: str
    n_train: int

    @property
    def best(self) -> str:
        """The method with the highest score. The constant guess is only a yardstick, and does not compete."""
        methods = [name for name in self.scores if name != "constant"] or ["constant"]
        return max(methods, key=self.scores.__getitem__)

    @property
    def verdict(self) -> str:
        """What the scores mean, in a sentence."""
        best, opening = self.best, f"With {self.n_train:,} training rows"
        floor = self.scores[best] - self.standard_errors[best]
        close = [name for name, score in self.scores.items() if name != best and score >= floor]
        if "constant" in close:
            return f"{opening} no method clearly beats a constant guess in {self.scoring}."
        rest = f"; within one standard error of it: {', '.join(close)}" if close else ""
        return f"{opening} the best {self.scoring} is {self.scores[best]:.3f}, by {best}{rest}."

    def to_frame(self) -> pd.DataFrame:
        """A pandas frame with a row per method."""
        return pd.DataFrame(
            {
                "method": list(self.scores),
                "kind": ["lazy" if name in _LAZY else "eager" for name in self.scores],
                "score": list(self.scores.values()),
                "standard_error": list(self.standard_errors.values()),
                "fit_seconds": list(self.fit_seconds.values()),
                "query_seconds": list(self.query_seconds.values()),
            }
        )

    def __repr__(self) -> str:
        return f"{self.verdict}\n{self.to_frame().to_string(index=False, float_format='{:.3g}'.format)}"


def compare(
    X: Data,
    y: Data,
    *,
    methods: Sequence[str] | None = None,
    task: str = "auto",
    cv: int = 5,
    max_rows: int | None = 3000,
    groups: Data = None,
    random_state: Seed = 0,
) -> Comparison:
    """Score and time lazy and eager methods on the same folds and the same vectors, each tuned by leave-one-out.

    LOESS fits local lines, on the 12 principal axes of wider data; its classifier uses 50 neighbours. The RBF network
    has a unit per four rows, up to 250. Of sparse data, it gets 50 principal axes and Shepard's method 50 neighbours.

    Parameters
    ----------
    X : table, array or sparse matrix of shape (rows, columns)
        The rows.
    y : labels or numbers of shape (rows,)
        Their targets.
    methods : list of str, optional
        Some of "constant", "linear", "k-NN", "Shepard", "LOESS" and "RBF"; by default all.
    task : {"auto", "classification", "regression"}
        As for :func:`evaluate`.
    cv : int
        The number of folds. At least two are used, and more until 1,000 rows have been held out.
    max_rows : int or None
        Larger data is sampled.
    groups : array-like of shape (rows,), optional
        As for :func:`evaluate`.
    random_state : int, Generator or None
        Draws the sample and the folds.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.diagnostics import compare
    >>> x = np.linspace(0, 10, 200)
    >>> compare(x[:, None], np.sin(x), methods=["linear", "LOESS"]).best
    'LOESS'
    """
    rng = np.random.default_rng(random_state)
    names = [check_choice("methods", name, _METHODS) for name in methods or _METHODS]
    problem = read_problem(X, y, task, groups=groups).sample(max_rows, rng)
    if len(problem) < _FEWEST_ROWS:
        raise ValueError(f"A comparison needs at least {_FEWEST_ROWS} rows; got {len(problem)}.")
    folds = problem.folds(cv, rng)
    first_train, first_test = folds[0]
    folds = folds[: max(2, math.ceil(_ENOUGH_HELD_OUT / len(first_test)))]
    splits = [problem.encoded_split(*fold) for fold in folds]
    held = problem.take(np.concatenate([test for _, test in folds]))
    scoring = "balanced accuracy" if problem.is_imbalanced else trials.scoring_of(problem)
    result = Comparison({}, {}, {}, {}, scoring, n_train=len(first_train))
    for name in names:
        fitted = [trials.run_trial(_METHODS[name](train), train, test) for train, test in splits]
        result.fit_seconds[name] = min(trial.fit_seconds for trial in fitted)
        result.query_seconds[name] = min(_seconds_per_query(trial) for trial in fitted)
        if problem.is_imbalanced:
            result.scores[name], result.standard_errors[name] = _balanced_accuracy(fitted, held, problem)
        else:
            scores = trials.scores_of(held, trials.predictions_of(fitted))
            result.scores[name], result.standard_errors[name] = held.mean(scores), trials.score_error(held, scores)
    return result


def _seconds_per_query(trial: Trial) -> float:
    """A trial predicts when it is first asked, so this must be the first use of its answers."""
    start = time.perf_counter()
    n_queries = len(trial.predicted)
    return (time.perf_counter() - start) / n_queries


def _balanced_accuracy(fitted: list[Trial], held: Problem, whole: Problem) -> tuple[float, float]:
    """The score and its standard error, under the decision rule that counts every class equally."""
    ratios = trials.probabilities_of(fitted, whole.classes) / whole.class_shares(whole.classes)
    is_right = whole.classes[ratios.argmax(axis=1)] == held.y
    weights = trials.balancing_weights(held)
    # The folds fix the size of each class, so only the variation within the classes is chance.
    recalls = np.bincount(held.codes, is_right) / np.bincount(held.codes)
    return held.mean(is_right * weights), held.mean_error((is_right - recalls[held.codes]) * weights)


def _shepard(train: Problem) -> BaseEstimator:
    voters = min(_LOCAL_NEIGHBORS, max(1, train.most_neighbors)) if sparse.issparse(train.X) else None
    kind = nearkin.ShepardClassifier if train.has_classes else nearkin.ShepardRegressor
    return kind("auto", n_neighbors=voters)


# Neither LOESS nor the network may scale the columns again, because that would undo the columns' learned weights.
def _loess(train: Problem) -> BaseEstimator:
    if train.has_classes:
        model = nearkin.LoessClassifier(n_neighbors=min(_LOCAL_NEIGHBORS, len(train)), normalize=False)
    else:
        model = nearkin.LoessRegressor("auto", degree=1, normalize=False)
    is_narrow = train.n_columns <= _AXES_FOR_LOESS and not sparse.issparse(train.X)
    return model if is_narrow else _on_principal_axes(model, train, _AXES_FOR_LOESS)


def _rbf(train: Problem) -> BaseEstimator:
    n_distinct = len(np.unique(first_equal_rows(train.X)))
    units = int(np.clip(n_distinct // 4, 1, _MOST_UNITS))
    kind = nearkin.RBFNetworkClassifier if train.has_classes else nearkin.RBFNetworkRegressor
    model = kind(units, width="shared", standardize=False, random_state=0)
    return _on_principal_axes(model, train, _AXES_FOR_SPARSE_RBF) if sparse.issparse(train.X) else model


def _on_principal_axes(model: BaseEstimator, train: Problem, axes: int) -> BaseEstimator:
    return make_pipeline(PCA(min(axes, len(train) - 1, train.n_columns - 1), random_state=0), model)


_METHODS: dict[str, Callable[[Problem], BaseEstimator]] = {
    "constant": trials.constant_model,
    "linear": trials.linear_model,
    "k-NN": trials.tuned_neighbors,
    "Shepard": _shepard,
    "LOESS": _loess,
    "RBF": _rbf,
}
_LAZY = ("k-NN", "Shepard", "LOESS")
