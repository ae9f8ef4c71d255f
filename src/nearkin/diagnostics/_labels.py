"""What do the neighbours say of each row's label?

How often the nearest row disagrees bounds the error of any classifier (``bayes_error_bounds``). A row that its
neighbours firmly contradict may be mislabelled (``suspect_labels``), and one that they get right anyway need not be
stored (``condense``).
"""

import textwrap
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike
from scipy.stats import binomtest

import nearkin
from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray, IntArray, Points
from nearkin.base.copies import first_equal_rows
from nearkin.base.validation import check_choice, check_count, check_level
from nearkin.diagnostics._problem import Problem, Seed, euclidean_index, read_problem
from nearkin.pages.html import as_level

# A label is suspect if another class leads it by this share of the vote.
_CLASS_THRESHOLD = 0.4
# A number is suspect if it lies this many typical errors from its neighbours' mean.
_NUMBER_THRESHOLD = 5.0
_VOTING_ROUNDS = 2
_LEAST_TRUST = 0.02
# A label that fewer rows have is more likely a slip than a rare class.
_FEWEST_OF_A_CLASS = 3
# A normal distribution's standard deviation is this many times its mean absolute deviation.
_DEVIATION_PER_MEAN_ERROR = 1.25
_ROWS_SHOWN = 10

_METHODS = {"hart": "Hart's condensing", "wilson": "Wilson's editing", "both": "Wilson's editing and Hart's condensing"}
# The kept rows grow by about this share between searches. Hart's original adds one row for each search, which is far
# slower and keeps only slightly fewer.
_GROWTH = 0.02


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
            f"({self.interval[0]:.1%} to {self.interval[1]:.1%} with {as_level(self.level)} confidence).\n"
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
    # Each row is judged in vectors from an encoder that has not seen its target.
    for points, unseen in problem.cross_encoded(rng):
        model = problem.neighbors(1).fit(points, codes, groups=problem.held_out_together)
        wrong[unseen] = 1 - np.asarray(model.predict_proba(None))[unseen, codes[unseen]]
    error, sizes = float(wrong.mean()), np.bincount(codes)
    # Most rows are their own neighbour's neighbour, so errors come in pairs, and only half the rows are independent.
    trials = max(1, problem.n_fold_groups // 2)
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
    """Cover and Hart's upper bound on the 1-NN error, solved for the Bayes error."""
    if classes == 1:
        return 0.0
    guessing = (classes - 1) / classes
    return guessing * (1 - max(0.0, 1 - nn_error / guessing) ** 0.5)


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
        How suspect each row is, in the order of X. For classes, it is how far another class leads the row's own in the
        neighbours' vote, from -1 to 1. If a class is outvoted nearly everywhere, the margin by which even its best
        rows lose is subtracted. For numbers, it is the distance from the neighbours' mean, in typical local errors.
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
    voters = np.searchsorted(problem.rows, sample.rows)
    k = min(check_count("n_neighbors", n_neighbors), sample.most_neighbors)
    score_rows = _score_classes if problem.has_classes else _score_numbers
    scores, suggested = np.empty(len(problem)), problem.y.copy()
    for points, unseen in problem.cross_encoded(rng):
        all_scores, all_suggested = score_rows(problem, points, voters, k)
        scores[unseen], suggested[unseen] = all_scores[unseen], all_suggested[unseen]
    ranking = np.argsort(-scores, kind="stable")
    threshold = _CLASS_THRESHOLD if problem.has_classes else _NUMBER_THRESHOLD
    return SuspectLabels(ranking[scores[ranking] > threshold], ranking, scores, problem.y, suggested, threshold)


def _score_classes(problem: Problem, points: Points, voters: IntArray, k: int) -> tuple[FloatArray, AnyArray]:
    """Each row's score, and the class that its neighbours vote for."""
    codes, rows, trust = problem.codes, np.arange(len(problem)), np.ones(len(problem))
    for _ in range(_VOTING_ROUNDS):
        shares = _neighbors_mean(problem, points, voters, k, codes, trust)
        suggested, own_share = shares.argmax(axis=1), shares[rows, codes]
        trust = np.maximum(own_share / shares.max(axis=1), _LEAST_TRUST)
    shares[rows, codes] = 0
    deficits = shares.max(axis=1) - own_share
    # Being outvoted says nothing against a row if even the best placed quarter of its class is outvoted.
    by_class = pd.Series(deficits).groupby(codes)
    usual_deficits = by_class.quantile(0.25).clip(lower=0)
    usual_deficits[by_class.size() < _FEWEST_OF_A_CLASS] = 0
    return deficits - usual_deficits.to_numpy()[codes], problem.classes[suggested]


def _score_numbers(problem: Problem, points: Points, voters: IntArray, k: int) -> tuple[FloatArray, AnyArray]:
    """Each row's score, and the mean of its neighbours."""
    trust = np.ones(len(problem))
    least_scale = (1e-12 * np.abs(problem.y).max()) or 1
    for _ in range(_VOTING_ROUNDS):
        suggested = _neighbors_mean(problem, points, voters, k, problem.y, trust)
        errors = np.abs(problem.y - suggested)
        # The neighbours' errors alone give too noisy a scale, so it is averaged with that of all rows.
        local_errors = _neighbors_mean(problem, points, voters, k, errors, trust)
        scales = _DEVIATION_PER_MEAN_ERROR * (local_errors + np.average(errors, weights=trust)) / 2
        scores = errors / np.maximum(scales, least_scale)
        # A row that is three typical errors out keeps half of its say.
        trust = 1 / (1 + (scores / 3) ** 4)
    return scores, suggested


def _neighbors_mean(
    problem: Problem, points: Points, voters: IntArray, k: int, values: AnyArray, trust: FloatArray
) -> FloatArray:
    """The neighbours' mean value or class shares for each row. The row, its copies and its group have no say."""
    model = problem.neighbors(k).fit(points, values, trust, groups=problem.held_out_together)
    predict = model.predict_proba if problem.has_classes else model.predict
    return np.asarray(predict(None, among=None if len(voters) == len(problem) else voters))


@dataclass(frozen=True, eq=False, repr=False)
class Condensed:
    """The result of :func:`condense`. As an array, it is ``rows``.

    Attributes
    ----------
    rows : ndarray of shape (kept,)
        The positions of the rows to keep, in order.
    edited : ndarray
        The rows that Wilson's editing dropped because their neighbours outvote them.
    conflicting : ndarray
        The rows that Hart's condensing gave up on, because identical rows outvote them.
    method : str
    n_rows : int
    encoder : TableEncoder or None
        For a table, the fitted encoding whose distances the kept rows were chosen for.
    """

    rows: IntArray
    edited: IntArray
    conflicting: IntArray
    method: str
    n_rows: int
    encoder: "nearkin.TableEncoder | None"

    def __len__(self) -> int:
        return len(self.rows)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> IntArray:
        return np.array(self.rows, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        text = f"{_METHODS[self.method]}: keep {len(self):,} of {self.n_rows:,} rows ({len(self) / self.n_rows:.1%})."
        if len(self.edited):
            text += f" Outvoted by their neighbours: {len(self.edited):,}."
        if len(self.conflicting):
            text += f" Outvoted by identical rows: {len(self.conflicting):,}."
        return text


def condense(
    X: Data, y: Data, method: str = "hart", *, n_neighbors: int = 3, groups: Data = None, random_state: Seed = 0
) -> Condensed:
    """Choose the rows that a 1-NN classifier needs. Every row is checked, so large data is not sampled.

    Parameters
    ----------
    X : table, array or sparse matrix of shape (rows, columns)
        The rows.
    y : labels of shape (rows,)
        Their targets.
    method : {"hart", "wilson", "both"}
        Hart's condensing keeps rows on which 1-NN still classifies every row correctly, however it breaks ties; of
        identical rows with different labels, only the majority can be right. Wilson's editing drops the rows that
        their neighbours outvote, which removes noise. "both" edits and then condenses, and keeps the fewest.
    n_neighbors : int
        The voters in Wilson's editing.
    groups : array-like of shape (rows,), optional
        As for :func:`evaluate`.
    random_state : int, Generator or None
        Decides the order in which Hart's condensing visits the rows.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.diagnostics import condense
    >>> len(condense(np.r_[0:50, 150:200][:, None], [0] * 50 + [1] * 50).rows)
    2
    """
    check_choice("method", method, _METHODS)
    k, problem = check_count("n_neighbors", n_neighbors), read_problem(X, y, "classification", groups=groups)
    encoder = problem.fitted_encoder()
    points, codes = problem.encoded(encoder), problem.codes
    rows = problem.rows
    edited = conflicting = rows[:0]
    if method != "hart":
        model = problem.neighbors(min(k, problem.most_neighbors)).fit(points, codes, groups=problem.held_out_together)
        agrees = model.predict(None) == codes
        rows, edited = rows[agrees], rows[~agrees]
    if method != "wilson" and len(rows):
        # Of identical rows only one can be kept, and it has their commonest label.
        representatives = rows[_majority_rows(first_equal_rows(points[rows]), codes[rows])]
        conflicting = rows[codes[rows] != codes[representatives]]
        rows = np.random.default_rng(random_state).permutation(np.unique(representatives))
        rows = np.sort(rows[_hart(points[rows], codes[rows])])
    return Condensed(rows, edited, conflicting, method, len(problem), encoder)


def _majority_rows(points: IntArray, codes: IntArray) -> IntArray:
    """For each row, the first row at its point that has the commonest label there. Equal ``points`` are one point."""
    pairs = points * (codes.max() + 1) + codes
    _, first, counts = np.unique(pairs, return_index=True, return_counts=True)
    # The pairs are sorted by point, and at each point from the commonest label down.
    ranked = first[np.lexsort((first, -counts, points[first]))]
    return ranked[np.searchsorted(points[ranked], points)]


def _hart(points: Points, codes: IntArray) -> BoolArray:
    """Go round some distinct rows, and keep each that the kept rows misclassify, until a whole round adds none."""
    n_rows = len(codes)
    is_kept = np.zeros(n_rows, bool)
    is_kept[np.unique(codes, return_index=True)[1]] = True
    index, kept_codes = euclidean_index(points[is_kept]), codes[is_kept]
    start, block_size, n_right_since_change = 0, 1, 0
    while n_right_since_change < n_rows:
        block = np.arange(start, min(start + block_size, n_rows))
        found = index.nearest(points[block], 1, ties=True)
        asked = block[found.queries]
        wrong = np.unique(asked[kept_codes[found.rows] != codes[asked]])
        wrong = wrong[~is_kept[wrong]]
        most_added = 1 + int(_GROWTH * len(kept_codes))
        if len(wrong):
            is_kept[wrong[:most_added]] = True
            index, kept_codes = euclidean_index(points[is_kept]), codes[is_kept]
            n_right_since_change = 0
        else:
            n_right_since_change += len(block)
        # The block's size follows the rate of mistakes, so that few rows are searched in vain.
        if len(wrong) > most_added:
            start, block_size = wrong[most_added], max(1, block_size // 2)
        else:
            start, block_size = (block[-1] + 1) % n_rows, min(2 * block_size, n_rows)
    return is_kept
