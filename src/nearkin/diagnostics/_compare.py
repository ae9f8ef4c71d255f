"""Lazy or eager?"""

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
from nearkin.diagnostics import _trial as trial
from nearkin.diagnostics._problem import Problem, Seed, read_problem

_ENOUGH_HELD_OUT = 1000
_FEWEST_ROWS = 10
_LOCAL_AXES, _SPARSE_AXES = 12, 50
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
    scoring : {"accuracy", "R²"}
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
        """The method with the highest score."""
        return max(self.scores, key=self.scores.__getitem__)

    @property
    def verdict(self) -> str:
        """What the scores mean, in a sentence."""
        best, floor = self.best, self.scores[self.best] - self.standard_errors[self.best]
        close = [name for name, score in self.scores.items() if name != best and score >= floor]
        rest = f"; within one standard error of it: {', '.join(close)}" if close else ""
        return (
            f"With {self.n_train:,} training rows the best {self.scoring} is {self.scores[best]:.3f}, by {best}{rest}."
        )

    def to_frame(self) -> pd.DataFrame:
        """A pandas frame with a row per method."""
        columns = {"score": self.scores, "standard_error": self.standard_errors}
        columns |= {"fit_seconds": self.fit_seconds, "query_seconds": self.query_seconds}
        kinds = ["lazy" if name in _LAZY else "eager" for name in self.scores]
        values = {heading: list(column.values()) for heading, column in columns.items()}
        return pd.DataFrame({"method": list(self.scores), "kind": kinds, **values})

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
    folds = folds[: max(2, -(-_ENOUGH_HELD_OUT // len(folds[0][1])))]
    parts = [problem.split(*fold, encode=True) for fold in folds]
    held = problem.take(np.concatenate([test for _, test in folds]))
    result = Comparison({}, {}, {}, {}, trial.scoring_of(problem), len(parts[0][0]))
    for name in names:
        trials = [trial.run_trial(_METHODS[name](train), train, test) for train, test in parts]
        merits = trial.merits(held, trial.predictions(trials))
        result.scores[name] = float(merits.mean())
        result.standard_errors[name] = trial.score_error(held, merits)
        result.fit_seconds[name] = min(each.fit_seconds for each in trials)
        result.query_seconds[name] = min(each.query_seconds / len(each.predicted) for each in trials)
    return result


def _shepard(train: Problem) -> BaseEstimator:
    voters = min(_LOCAL_NEIGHBORS, max(1, train.n_witnesses)) if sparse.issparse(train.X) else None
    return (nearkin.ShepardClassifier if train.has_classes else nearkin.ShepardRegressor)("auto", n_neighbors=voters)


# Neither LOESS nor the network may scale the columns again, which would undo the attribute weights.
def _loess(train: Problem) -> BaseEstimator:
    if train.has_classes:
        model = nearkin.LoessClassifier(n_neighbors=min(_LOCAL_NEIGHBORS, len(train)), normalize=False)
    else:
        model = nearkin.LoessRegressor("auto", degree=1, normalize=False)
    is_narrow = train.n_columns <= _LOCAL_AXES and not sparse.issparse(train.X)
    return model if is_narrow else _on_principal_axes(model, train, _LOCAL_AXES)


def _rbf(train: Problem) -> BaseEstimator:
    units = int(np.clip(len(np.unique(first_equal_rows(train.X))) // 4, 1, _MOST_UNITS))
    kind = nearkin.RBFNetworkClassifier if train.has_classes else nearkin.RBFNetworkRegressor
    model = kind(units, width="shared", standardize=False, random_state=0)
    return _on_principal_axes(model, train, _SPARSE_AXES) if sparse.issparse(train.X) else model


def _on_principal_axes(model: BaseEstimator, train: Problem, axes: int) -> BaseEstimator:
    return make_pipeline(PCA(min(axes, len(train) - 1, train.n_columns - 1), random_state=0), model)


_METHODS: dict[str, Callable[[Problem], BaseEstimator]] = {
    "constant": trial.constant_model,
    "linear": trial.linear_model,
    "k-NN": trial.tuned_neighbors,
    "Shepard": _shepard,
    "LOESS": _loess,
    "RBF": _rbf,
}
_LAZY = ("k-NN", "Shepard", "LOESS")
