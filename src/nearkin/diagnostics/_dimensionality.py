"""Do distances still mean anything, or has the curse of dimensionality made all rows equally far apart?"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nearkin._arrays import Data, FloatArray, IntArray, Points
from nearkin.base.copies import first_equal_rows
from nearkin.base.validation import check_count
from nearkin.diagnostics._problem import Seed, euclidean_index, read_problem

_PAIRS = 10_000
_CELLS_PER_BLOCK = 2**22
# Among 2,000 points in a uniform cube, the contrast falls to this at about 10 dimensions.
_CLEAR_CONTRAST = 1.5
# It falls to this at about 40 dimensions.
_WEAK_CONTRAST = 0.45
# By chance alone, the least of thousands of distances is three to four deviations below their median.
_STANDS_OUT = 5.0


@dataclass(frozen=True, eq=False, repr=False)
class Dimensionality:
    """The result of :func:`dimensionality`.

    Attributes
    ----------
    intrinsic : float
        The number of directions in which the data varies locally: Levina and Bickel's estimate, pooled over the rows.
        It runs low above about 10, and is infinite if all near neighbours are equally far.
    contrast : float
        The median distance between two rows over the median distance to the nearest row, minus 1. Near 0, the nearest
        row is hardly nearer than any other.
    hubness : float
        The skewness of ``occurrences``. Above about 2, a few rows turn up in most answers.
    occurrences : ndarray of shape (n_rows,)
        The number of rows that have each row among their nearest.
    rows : ndarray of shape (n_rows,)
        The positions in X of the distinct rows that were measured.
    nearest_distances, pair_distances : ndarray
        Each row's distance to its nearest, and distances between random pairs.
    n_columns : int
    """

    intrinsic: float
    contrast: float
    hubness: float
    occurrences: IntArray
    rows: IntArray
    nearest_distances: FloatArray
    pair_distances: FloatArray
    n_columns: int

    @property
    def verdict(self) -> str:
        """What the figures mean, in a sentence."""
        if self.contrast >= _CLEAR_CONTRAST:
            return "Distances are informative: a row's nearest neighbour is much nearer than a typical row."
        if self.contrast >= _WEAK_CONTRAST:
            return "Distances are still informative, though the nearest neighbour does not stand out by much."
        gap = np.median(self.pair_distances) - np.median(self.nearest_distances)
        if gap > _STANDS_OUT * self.pair_distances.std():
            return "Most rows are about equally far apart, as texts are, but a row's nearest neighbour stands out."
        return "Distances say little: the nearest neighbour is almost as far away as a typical row."

    def __repr__(self) -> str:
        columns = "1 column" if self.n_columns == 1 else f"{self.n_columns:,} columns"
        return (
            f"{self.verdict}\nIntrinsic dimension {self.intrinsic:.1f} in {columns}, "
            f"contrast {self.contrast:.3g}, hubness {self.hubness:.2f}, from {len(self.rows):,} distinct rows."
        )


def dimensionality(
    X: Data, y: Data = None, *, n_neighbors: int = 10, max_rows: int | None = 10_000, random_state: Seed = 0
) -> Dimensionality:
    """Measure the curse of dimensionality: intrinsic dimension, contrast and hubness. Repeated rows count once.

    Parameters
    ----------
    X : table, array or sparse matrix of shape (rows, columns)
        The rows.
    y : array of shape (rows,), optional
        If given, a table's columns are weighted by how well they predict it, as a table model's would be.
    n_neighbors : int
        The size of the neighbourhoods that are measured.
    max_rows : int or None
        Larger data is sampled.
    random_state : int, Generator or None
        Draws the sample and the folds.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.diagnostics import dimensionality
    >>> r = np.random.default_rng(0)
    >>> round(dimensionality(r.uniform(size=(2000, 3)) @ r.normal(size=(3, 40))).intrinsic)
    3
    """
    k, rng = check_count("n_neighbors", n_neighbors, 2), np.random.default_rng(random_state)
    problem = read_problem(X, y, needs_target=False).sample(max_rows, rng)
    points = problem.encoded(problem.fitted_encoder())
    # Ties go to the earliest row, so in sorted data they would make hubs of the first rows.
    distinct = rng.permutation(np.unique(first_equal_rows(points)))
    points, count = points[distinct], len(distinct)
    if count < 3:
        raise ValueError(f"Dimensionality needs at least 3 distinct rows; got {count}.")
    k = min(k, count - 1)
    distances, rows = euclidean_index(points).nearest(points, k + 1).as_matrices()
    # Each row's nearest is itself.
    distances, rows = distances[:, 1:], rows[:, 1:]
    # The more dimensions there are, the less the distance grows from the nearer neighbours to the k-th.
    mean_log_ratio = float(np.log(distances[:, -1:] / distances[:, :-1]).mean())
    pairs = _pair_distances(points, rng)
    occurrences = np.bincount(rows.ravel(), minlength=count)
    deviations = occurrences - k  # Every row has k neighbours, so k is the mean.
    order = np.argsort(distinct)
    return Dimensionality(
        intrinsic=1 / mean_log_ratio if mean_log_ratio > 1e-12 else np.inf,
        contrast=float(np.median(pairs) / np.median(distances[:, 0]) - 1),
        hubness=float((deviations**3).mean() / (deviations.std() ** 3 or 1)),
        occurrences=occurrences[order],
        rows=problem.rows[distinct[order]],
        nearest_distances=distances[order, 0],
        pair_distances=pairs,
        n_columns=problem.n_columns,
    )


def _pair_distances(points: Points, rng: np.random.Generator) -> FloatArray:
    """The distances between random pairs of different rows."""
    count = points.shape[0]
    first = rng.integers(count, size=_PAIRS)
    second = (first + rng.integers(1, count, size=_PAIRS)) % count
    parts = 1 if sparse.issparse(points) else math.ceil(_PAIRS * points.shape[1] / _CELLS_PER_BLOCK)
    distances = []
    for part in np.array_split(np.arange(_PAIRS), min(parts, _PAIRS)):
        differences = points[first[part]].astype(np.float64) - points[second[part]]
        # Scaling keeps the squares from overflowing or underflowing.
        unit = abs(differences).max() or 1.0
        distances.append(unit * np.sqrt(((differences / unit) ** 2).sum(axis=1)))
    return np.concatenate(distances)
