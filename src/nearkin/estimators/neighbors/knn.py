"""k-nearest-neighbour classification and regression."""

from collections.abc import Mapping
from typing import Any, Self

from nearkin._arrays import Data, Points
from nearkin.estimators.neighbors.nearest import KNeighborsMixin
from nearkin.estimators.neighbors.uncertainty import NeighborIntervals, NeighborSets
from nearkin.estimators.neighbors.voting import check_ties, check_weights
from nearkin.learn.neighbors.vote import Weighting
from nearkin.store.snapshot import Store


class _KNeighborsVoting(KNeighborsMixin):
    weights: Any
    ties: str
    _swept = frozenset({"n_neighbors", "weights"})

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Store a copy of the rows.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (rows, columns)
        y : array-like of shape (rows,) or (rows, outputs)
        sample_weight : array-like of shape (rows,), optional
            Scales each row's vote. A row takes one of the k places whatever its weight.
        """
        check_weights(self.weights)
        check_ties(self.ties)
        return self._fit(X, y, sample_weight)

    def _weighting(self, store: Store, queries: Points | None, settings: Mapping[str, Any]) -> Weighting:
        k = self._checked_k(settings.get("n_neighbors", self.n_neighbors), store, queries)
        return Weighting(check_weights(settings.get("weights", self.weights)), k, fair=check_ties(self.ties))


class KNeighborsClassifier(_KNeighborsVoting, NeighborSets):
    """A vote among the k nearest stored rows.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : str or callable, default="uniform"
        ``"uniform"``, ``"distance"`` (1/d), ``"inverse_square"`` (1/d²), or a kernel whose bandwidth is the distance
        to row k + 1: ``"gaussian"``, ``"tricube"``, ``"epanechnikov"``, ``"triangular"`` or ``"biweight"``.
        A callable maps an array of distances to weights of the same shape.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, max_instances
        As for `NearestNeighbors`.
    ties : {"fair", "first"}, default="fair"
        With ``"fair"``, all rows at the k-th distance share the remaining places, and a tied vote goes to the class
        whose voters are nearer on average, then to the larger class, then to the lowest label. With ``"first"``,
        the earliest rows vote and the lowest label wins.
    class_weight : dict, list of dicts or "balanced", optional
        Scales the votes of each class. A list has an entry per output.

    Examples
    --------
    >>> from nearkin import KNeighborsClassifier
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [7], [8]], ["a", "a", "b", "b", "b"])
    >>> model.predict([[0.5], [6]]).tolist()
    ['a', 'b']
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Any = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        ties: str = "fair",
        class_weight: Any = None,
        max_instances: int | None = None,
    ) -> None:
        self.n_neighbors, self.weights, self.ties, self.class_weight = n_neighbors, weights, ties, class_weight
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.max_instances = n_jobs, max_instances


class KNeighborsRegressor(_KNeighborsVoting, NeighborIntervals):
    """The weighted mean target of the k nearest stored rows.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights, ties
        As for `KNeighborsClassifier`.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, max_instances
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from nearkin import KNeighborsRegressor
    >>> model = KNeighborsRegressor(2, weights="inverse_square").fit([[0], [3], [9]], [10, 20, 90])
    >>> model.predict([[1], [3]])
    array([12., 20.])
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Any = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        ties: str = "fair",
        max_instances: int | None = None,
    ) -> None:
        self.n_neighbors, self.weights, self.ties = n_neighbors, weights, ties
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.max_instances = n_jobs, max_instances
