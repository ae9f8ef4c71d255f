"""The local outlier factor of Breunig and others, with scikit-learn's interface."""

import numbers
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.utils.metaestimators import available_if

from nearkin._arrays import Data, FloatArray, IntArray, Points, State
from nearkin.base.fitted import saved_array
from nearkin.base.validation import check_count, check_flag
from nearkin.neighbors.base import MetricArgument
from nearkin.neighbors.nearest import KNeighborsMixin, nearest
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

# This is added to every mean reach, as in scikit-learn, so that repeated rows do not cause a division by zero.
_REACH_FLOOR = 1e-10
# With contamination="auto", a score below this marks an outlier, as in scikit-learn.
_AUTO_OFFSET = -1.5
_SAVED_ARRAYS = ("kth_distances", "mean_reaches", "factors")


class Reachability(NamedTuple):
    """What the local outlier factor needs to know of each stored row.

    The reach from a row to a neighbour is their distance, but at least the neighbour's own k-th distance. A row's
    factor is its mean reach relative to its neighbours'. The methods take neighbours as arrays of shape (queries, k).
    """

    kth_distances: FloatArray
    mean_reaches: FloatArray
    factors: FloatArray

    @classmethod
    def of(cls, distances: FloatArray, rows: IntArray) -> Self:
        """From the neighbours of each stored row among the others."""
        kth_distances = distances[:, -1].copy()
        mean_reaches = _mean_reaches(distances, kth_distances[rows])
        densities = 1 / mean_reaches
        return cls(kth_distances, mean_reaches, mean_reaches * densities[rows].mean(axis=1))

    def factors_of(self, distances: FloatArray, rows: IntArray) -> FloatArray:
        densities = 1 / self.mean_reaches
        return _mean_reaches(distances, self.kth_distances[rows]) * densities[rows].mean(axis=1)


def _mean_reaches(distances: FloatArray, neighbors_kth_distances: FloatArray) -> FloatArray:
    return np.maximum(distances, neighbors_kth_distances).mean(axis=1) + _REACH_FLOOR


def _needs_novelty(method: str, wanted: bool) -> Callable[[Any], Any]:
    def check(model: "LocalOutlierFactor") -> bool:
        if bool(model.novelty) != wanted:
            raise AttributeError(
                f"{method} is not available when novelty={model.novelty}. Use novelty=True to score new rows, "
                "and novelty=False with fit_predict to label the fitted ones."
            )
        return True

    return available_if(check)


def check_contamination(value: object) -> float | None:
    """The expected share of outliers, or ``None`` for ``"auto"``."""
    if isinstance(value, str) and value == "auto":
        return None
    if not isinstance(value, numbers.Real) or not 0 < float(value) <= 0.5:
        raise ValueError(f"contamination must be 'auto' or a share in the range (0.0, 0.5]; got {value!r}.")
    return float(value)


class LocalOutlierFactor(OutlierMixin, KNeighborsMixin):
    """scikit-learn's ``LocalOutlierFactor``, which finds rows that are more isolated than their neighbours.

    For raw tables, and for data with repeated rows, use ``TableOutlierDetector``.

    Parameters
    ----------
    n_neighbors : int, default=20
        How many neighbours a row's density is compared with.
    algorithm, leaf_size, metric, p, metric_params
        As for ``NearestNeighbors``.
    contamination : "auto" or float, default="auto"
        The share of the fitted rows to call outliers, at most 0.5. ``"auto"`` takes those with a factor above 1.5.
    novelty : bool, default=False
        Offer ``predict``, ``score_samples`` and ``decision_function`` for new rows, in place of ``fit_predict``.
    n_jobs : int, optional
        As for ``NearestNeighbors``.

    Attributes
    ----------
    n_neighbors_ : int
        ``n_neighbors``, or all the other rows if there are fewer.
    offset_ : float
        The score below which a row is an outlier.

    Examples
    --------
    >>> from nearkin import LocalOutlierFactor
    >>> LocalOutlierFactor(2).fit_predict([[0.0], [1.0], [2.0], [3.0], [40.0]])
    array([ 1,  1,  1,  1, -1])
    """

    __module__ = "nearkin"

    max_instances = None

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: MetricArgument = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        contamination: float | str = "auto",
        novelty: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors, self.contamination, self.novelty = n_neighbors, contamination, novelty
        self.algorithm, self.leaf_size, self.n_jobs = algorithm, leaf_size, n_jobs
        self.metric, self.p, self.metric_params = metric, p, metric_params

    @property
    def negative_outlier_factor_(self) -> FloatArray:
        """Minus each stored row's factor: near -1 for an ordinary row, and lower for an odder one."""
        store = self._snapshot()
        return _as_precise_as(store.points, -self._reachability(store).factors)

    def fit(self, X: Data, y: Data = None, ids: Data = None, groups: Data = None) -> Self:  # type: ignore[override]
        """Store the rows, and score each among the others.

        Parameters
        ----------
        X, y, ids, groups
            As for ``NearestNeighbors.fit``.
        """
        return super().fit(X, None, None, ids, groups)

    @_needs_novelty("fit_predict", False)
    def fit_predict(self, X: Data, y: Data = None) -> IntArray:
        """Fit, and label each row: -1 for an outlier, and otherwise 1.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (rows, columns)
            The rows.
        y : ignored
            Accepted for scikit-learn's sake.
        """
        return self.fit(X)._predict()

    @_needs_novelty("predict", True)
    def predict(self, X: Data = None) -> IntArray:
        """Label new rows: -1 for an outlier, and otherwise 1.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns), optional
            By default, the stored rows, each among the others.
        """
        return self._predict(X)

    @_needs_novelty("decision_function", True)
    def decision_function(self, X: Data) -> FloatArray:
        """``score_samples(X) - offset_``, which is negative for an outlier.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            The queries.
        """
        return self.score_samples(X) - self.offset_

    @_needs_novelty("score_samples", True)
    def score_samples(self, X: Data) -> FloatArray:
        """Minus the factor of new rows. Lower is odder.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            The queries.
        """
        lookup = self._lookup(X)
        factors = self._reachability(lookup.store).factors_of(*nearest(lookup, self._k(lookup.store)))
        return _as_precise_as(lookup.store.points if X is None else lookup.queries, -factors)

    def _predict(self, X: Data = None) -> IntArray:
        scores = self.negative_outlier_factor_ if X is None else self.score_samples(X)
        return np.where(scores < self.offset_, -1, 1)

    def _check_settings(self) -> None:
        super()._check_settings()
        self._require_distance("The local outlier factor")
        check_count("n_neighbors", self.n_neighbors)
        check_contamination(self.contamination)
        check_flag("novelty", self.novelty)

    def _adopt(self, store: Store) -> None:
        super()._adopt(store)
        if self.n_neighbors > len(store):
            warnings.warn(
                f"n_neighbors ({self.n_neighbors}) is greater than the total number of samples ({len(store)}). "
                "n_neighbors will be set to (n_samples - 1) for estimation.",
                stacklevel=4,
            )
        self.n_neighbors_ = max(1, min(int(self.n_neighbors), len(store) - 1))
        scores, share = self.negative_outlier_factor_, check_contamination(self.contamination)
        self.offset_ = _AUTO_OFFSET if share is None else float(np.percentile(scores, 100 * share))
        if scores.min() < -1e7 and not self.novelty:
            warnings.warn(
                "Duplicate values are leading to incorrect results. Increase the number of neighbors for more accurate "
                "results. TableOutlierDetector counts repeated rows once.",
                stacklevel=4,
            )

    def _k(self, store: Store) -> int:
        return max(1, min(self.n_neighbors_, len(store) - 1))

    def _reachability(self, store: Store) -> Reachability:
        """It is cached in the snapshot, so that it follows ``add`` and ``remove``."""
        lookup = Lookup.of_stored(store, self.n_jobs)
        return store.cached("reachability", lambda: Reachability.of(*nearest(lookup, self._k(store))))

    def _export(self) -> dict[str, Any]:
        known = dict(zip(_SAVED_ARRAYS, self._reachability(self._snapshot()), strict=True))
        return super()._export() | known | {"n_neighbors": self.n_neighbors_, "offset": self.offset_}

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self.n_neighbors_, self.offset_ = check_count("n_neighbors", state["n_neighbors"]), float(state["offset"])
        kth, reaches, factors = (saved_array(state, key, len(self._store), finite=False) for key in _SAVED_ARRAYS)
        self._store.cached("reachability", lambda: Reachability(kth, reaches, factors))


def _as_precise_as(points: Points, scores: FloatArray) -> FloatArray:
    return scores.astype(np.float32) if points.dtype == np.float32 else scores
