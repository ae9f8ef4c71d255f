"""Which labels look wrong?"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points
from nearkin.base.validation import check_count
from nearkin.diagnostics._problem import Problem, Seed, read_problem

# The margin by which another class must win the vote, and the deviations by which a number must be out.
_CLASS_THRESHOLD, _NUMBER_THRESHOLD = 0.4, 5.0
_LEAST_TRUST = 0.02
_ROWS_SHOWN = 10
# A label that fewer rows have is more likely a slip than a rare class.
_FEWEST_OF_A_CLASS = 3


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
        to 1, less what is usual in a class that is mostly outvoted.
        For numbers, the distance from the neighbours' mean in typical local errors.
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

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> IntArray:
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
    groups: Data = None,
    random_state: Seed = 0,
) -> SuspectLabels:
    """Rank the rows by how firmly their neighbours contradict their labels.

    The neighbours vote twice. In the second round, a row that was contradicted in the first has less say. A row's
    copies have none, and a class is not suspect for being rare.

    Parameters
    ----------
    X : table, array or sparse matrix of shape (rows, columns)
        The rows.
    y : labels or numbers of shape (rows,)
        Their targets.
    n_neighbors : int
        The voters on each row.
    task : {"auto", "classification", "regression"}
        As for :func:`evaluate`.
    max_rows : int or None
        Every row is scored, but in larger data the voters are a sample of this size.
    groups : array-like of shape (rows,), optional
        As for :func:`evaluate`.
    random_state : int, Generator or None
        Draws the sample and the folds.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.diagnostics import suspect_labels
    >>> y = np.repeat(["low", "high"], 50)
    >>> y[20] = "high"
    >>> suspect_labels(np.arange(100)[:, None], y).rows
    array([20])
    """
    problem, rng = read_problem(X, y, task, groups=groups), np.random.default_rng(random_state)
    sample = problem.sample(max_rows, rng)
    voters, k = (
        np.searchsorted(problem.rows, sample.rows),
        min(check_count("n_neighbors", n_neighbors), sample.n_witnesses),
    )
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
        shares = _from_the_others(problem, points, voters, k, codes, trust)
        suggested, own = shares.argmax(axis=1), shares[np.arange(len(codes)), codes]
        trust = np.maximum(own / shares.max(axis=1), _LEAST_TRUST)
    shares[np.arange(len(codes)), codes] = 0
    leads = shares.max(axis=1) - own
    # Being outvoted says nothing against a row if even the better placed rows of its class are.
    by_class = pd.Series(leads).groupby(codes)
    usual = by_class.quantile(0.25).clip(lower=0).where(by_class.size() >= _FEWEST_OF_A_CLASS, 0).to_numpy()
    return leads - usual[codes], problem.classes[suggested]


def _judge_numbers(problem: Problem, points: Points, voters: IntArray, k: int) -> tuple[FloatArray, AnyArray]:
    def local_mean(values: FloatArray) -> FloatArray:
        return _from_the_others(problem, points, voters, k, values, trust)

    trust = np.ones(len(problem))
    for _ in range(2):
        suggested = local_mean(problem.y)
        errors = np.abs(problem.y - suggested)
        # Ten neighbours alone give too noisy a scale. The factor turns a normal mean error into a deviation.
        typical = 1.25 * (local_mean(errors) + np.average(errors, weights=trust)) / 2
        scores = errors / np.maximum(typical, 1e-12 * np.abs(problem.y).max() or 1)
        trust = 1 / (1 + (scores / 3) ** 4)
    return scores, suggested


def _from_the_others(
    problem: Problem, points: Points, voters: IntArray, k: int, targets: AnyArray, trust: FloatArray
) -> FloatArray:
    """Each row's mean target or class shares, in which neither it nor its unit has a say."""
    model = problem.neighbors(k).fit(points, targets, trust, groups=problem.left_out_together)
    predict = model.predict_proba if problem.has_classes else model.predict
    return np.asarray(predict(None, among=None if len(voters) == len(problem) else voters))
