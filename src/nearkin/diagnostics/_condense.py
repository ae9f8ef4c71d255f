"""Which rows can go?"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

import nearkin
from nearkin._arrays import BoolArray, Data, IntArray, Points
from nearkin.base.copies import first_equal_rows
from nearkin.base.validation import check_choice, check_count
from nearkin.diagnostics._problem import Seed, index_of, read_problem

_METHODS = {"hart": "Hart's condensing", "wilson": "Wilson's editing", "both": "Wilson's editing and Hart's condensing"}
# The kept rows grow by about this share between searches. Hart adds one at a time, and keeps barely fewer.
_GROWTH = 0.02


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
        model = problem.neighbors(min(k, problem.n_witnesses)).fit(points, codes, groups=problem.left_out_together)
        agrees = model.predict(None) == codes
        rows, edited = rows[agrees], rows[~agrees]
    if method != "wilson" and len(rows):
        speakers = rows[_majority_rows(first_equal_rows(points[rows]), codes[rows])]
        conflicting = rows[codes[rows] != codes[speakers]]
        rows = np.random.default_rng(random_state).permutation(np.unique(speakers))
        rows = np.sort(rows[_hart(points[rows], codes[rows])])
    return Condensed(rows, edited, conflicting, method, len(problem), encoder)


def _majority_rows(groups: IntArray, codes: IntArray) -> IntArray:
    """For each row, the first row of its group that has the group's commonest label."""
    _, first, counts = np.unique(groups * (codes.max() + 1) + codes, return_index=True, return_counts=True)
    ranked = first[np.lexsort((first, -counts, groups[first]))]
    return ranked[np.searchsorted(groups[ranked], groups)]


def _hart(points: Points, codes: IntArray) -> BoolArray:
    """Keep each of some distinct rows that the kept ones misclassify, until a whole pass adds none."""
    kept = np.zeros(len(codes), bool)
    kept[np.unique(codes, return_index=True)[1]] = True
    start, step, clean, index = 0, 1, 0, None
    while clean < len(codes):
        if index is None:
            index, labels = index_of(points[kept]), codes[kept]
        block = np.arange(start, min(start + step, len(codes)))
        found = index.nearest(points[block], 1, ties=True)
        wrong = np.unique(block[found.queries[labels[found.rows] != codes[block][found.queries]]])
        wanted = 1 + int(_GROWTH * len(labels))
        if len(wrong := wrong[~kept[wrong]]):
            kept[wrong[:wanted]], clean, index = True, 0, None
        else:
            clean += len(block)
        start = (wrong[wanted] if len(wrong) > wanted else block[-1] + 1) % len(codes)
        step = max(1, step // 2) if len(wrong) > wanted else min(2 * step, len(codes))
    return kept
