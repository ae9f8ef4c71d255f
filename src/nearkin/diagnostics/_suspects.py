"""Which labels look wrong?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points
from nearkin.diagnostics._problem import Problem, read_problem
from nearkin.estimators.base.validation import check_count

# The margin by which another class must win the vote, and the deviations by which a number must be out.
_CLASS_THRESHOLD, _NUMBER_THRESHOLD = 0.4, 5.0
_LEAST_TRUST = 0.02
_ROWS_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class SuspectLabels:
    """The result of :func:`suspect_labels`. As an array, it is ``rows``.

    Attributes
    ----------
    rows : ndarray of shape (suspects,)
        The positions of the rows whose score passes ``threshold``, the most suspect first.
    ranking : ndarray of shape (n_rows,)
        All the positions in that order.
    scores : ndarray of shape (n_rows,)
        By position. For classes, the best other class's share of the neighbours' vote less the label's own, from -1
        to 1. For numbers, the distance from the neighbours' mean in typical local errors.
    given, suggested : ndarray of shape (n_rows,)
        Each row's label, and the one that its neighbours would give it.
    threshold : float
    """

    rows: IntArray
    ranking: IntArray
    scores: FloatArray
    given: AnyArray
    suggested: AnyArray
    threshold: float

    def to_frame(self) -> pd.DataFrame:
        """The suspects as a pandas frame: ``row``, ``given``, ``suggested``, ``score``."""
        columns = {"given": self.given, "suggested": self.suggested, "score": self.scores}
        return pd.DataFrame({"row": self.rows, **{name: values[self.rows] for name, values in columns.items()}})

    def __len__(self) -> int:
        return len(self.rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> IntArray:
        return np.array(self.rows, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        shown = self.to_frame().head(_ROWS_SHOWN).map(lambda cell: repr(cell) if isinstance(cell, str) else cell)
        heading = f"{len(self):,} of {len(self.scores):,} labels look wrong."
        return f"{heading}\n{shown.to_string(index=False, float_format='{:.6g}'.format)}" if len(self) else heading


def suspect_labels(
    X: Data,
    y: Data,
    *,
    n_neighbors: int = 10,
    task: str = "auto",
    max_rows: int | None = 50_000,
    random_state: Any = 0,
) -> SuspectLabels:
    """Rank the rows by how firmly their neighbours contradict their labels.

    The neighbours vote twice. In the second round, a row that was contradicted in the first has less say.

    Parameters
    ----------
    X : table, array or sparse matrix of shape (rows, columns)
    y : labels or numbers of shape (rows,)
    n_neighbors : int
        The voters on each row.
    task : {"auto", "classification", "regression"}
    max_rows : int or None
        Every row is scored, but in larger data the voters are a sample of this size.
    random_state : int, Generator or None

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.diagnostics import suspect_labels
    >>> y = np.repeat(["low", "high"], 50)
    >>> y[20] = "high"
    >>> suspect_labels(np.arange(100)[:, None], y).rows
    array([20])
    """
    problem, rng = read_problem(X, y, task), np.random.default_rng(random_state)
    voters = problem.sample(max_rows, rng).rows
    k = min(check_count("n_neighbors", n_neighbors), len(voters) - 1)
    judge = _judge_classes if problem.has_classes else _judge_numbers
    scores, suggested = np.empty(len(problem)), problem.y.copy()
    for points, judged in problem.cross_encoded(rng):
        scores[judged], suggested[judged] = (each[judged] for each in judge(problem, points, voters, k))
    ranking = np.argsort(-scores, kind="stable")
    threshold = _CLASS_THRESHOLD if problem.has_classes else _NUMBER_THRESHOLD
    return SuspectLabels(ranking[scores[ranking] > threshold], ranking, scores, problem.y, suggested, threshold)


def _judge_classes(problem: Problem, points: Points, voters: IntArray, k: int) -> tuple[FloatArray, AnyArray]:
    codes, trust = problem.codes, np.ones(len(problem))
    for _ in range(2):
        model = problem.neighbors(k).fit(points[voters], codes[voters], sample_weight=trust[voters])
        shares = np.zeros((len(codes), len(problem.classes)))
        shares[:, model.classes_] = _from_the_others(model.predict_proba, points, voters)
        suggested, own = shares.argmax(axis=1), shares[np.arange(len(codes)), codes]
        trust = np.maximum(own / shares.max(axis=1), _LEAST_TRUST)
    shares[np.arange(len(codes)), codes] = 0
    return shares.max(axis=1) - own, problem.classes[suggested]


def _judge_numbers(problem: Problem, points: Points, voters: IntArray, k: int) -> tuple[FloatArray, AnyArray]:
    def local_mean(values: FloatArray) -> FloatArray:
        model = problem.neighbors(k).fit(points[voters], values[voters], sample_weight=trust[voters])
        return _from_the_others(model.predict, points, voters)

    trust = np.ones(len(problem))
    for _ in range(2):
        suggested = local_mean(problem.y)
        errors = np.abs(problem.y - suggested)
        # Ten neighbours alone give too noisy a scale. The factor turns a normal mean error into a deviation.
        typical = 1.25 * (local_mean(errors) + np.average(errors, weights=trust)) / 2
        scores = errors / np.maximum(typical, 1e-12 * np.abs(problem.y).max() or 1)
        trust = 1 / (1 + (scores / 3) ** 4)
    return scores, suggested


def _from_the_others(predict: Any, points: Points, voters: IntArray) -> FloatArray:
    """A prediction for every row, in which a row that is among the voters has no say."""
    left_out = predict(None)
    answers = np.empty((points.shape[0], *left_out.shape[1:]))
    answers[voters] = left_out
    if len(rest := np.delete(np.arange(len(answers)), voters)):
        answers[rest] = predict(points[rest])
    return answers
