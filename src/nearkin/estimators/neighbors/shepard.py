"""Shepard's method: inverse-distance weighting, for numbers and for classes."""

import math
from dataclasses import replace
from typing import Any

from nearkin._arrays import State
from nearkin.estimators.base.contract import Setting
from nearkin.estimators.base.validation import check_count, check_distance, check_positive
from nearkin.estimators.neighbors.base import MetricArgument, NeighborsBase
from nearkin.estimators.neighbors.nearest import checked_k
from nearkin.estimators.neighbors.voting import VotingClassifier, VotingRegressor, check_ties
from nearkin.learn.neighbors.combiners import ClassVote, Mean
from nearkin.learn.neighbors.inverse_distance import InverseDistance
from nearkin.learn.neighbors.shepard_power import best_power
from nearkin.store.labels import ClassWeight
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

_REACH = ("n_neighbors", "radius", "min_neighbors")


class _InverseDistanceVoters(NeighborsBase):
    """The rows in reach vote, by default all of them."""

    power: float | str
    ties: str
    leaf_size = 30
    _swept = frozenset({"power", *_REACH})

    def _check_settings(self) -> None:
        super()._check_settings()
        self._require_distance("Inverse-distance weighting")
        self._reach({})
        _checked_power(self.power)

    def _needs_index(self, store: Store) -> bool:
        return not self._reach({}).streams(Lookup(store, None))

    def _adopt(self, store: Store) -> None:
        super()._adopt(store)
        power = _checked_power(self.power)
        self.power_ = self._best_power(store, self._reach({})) if power is None else power

    def _reach(self, setting: Setting) -> InverseDistance:
        """Who votes, whatever the power."""
        k, radius, quorum = (setting.get(name, getattr(self, name)) for name in _REACH)
        k = None if k is None else check_count("n_neighbors", k)
        if radius is not None:
            radius = check_distance("radius", radius, allow_zero=True, allow_infinity=True)
        if check_count("min_neighbors", quorum) > (k or math.inf):
            raise ValueError(f"min_neighbors = {quorum} exceeds n_neighbors = {k}, so no query could be answered.")
        return InverseDistance(2.0, k, None if radius == math.inf else radius, check_ties(self.ties), int(quorum))

    def _weighting(self, asked: Lookup, setting: Setting) -> InverseDistance:
        reach, power = self._reach(setting), _checked_power(setting.get("power", self.power))
        if power is None:
            is_as_fitted = isinstance(self.power, str) and reach == self._reach({})
            power = self.power_ if is_as_fitted else self._best_power(asked.store, reach)
        is_capped = reach.k is not None and reach.radius is None and asked.store.metric.name != "precomputed"
        return replace(reach, weights=power, k=checked_k(reach.k, asked) if is_capped else reach.k)

    def _best_power(self, store: Store, reach: InverseDistance) -> float:
        combiner = ClassVote(getattr(self, "class_weight", None)) if store.labels else Mean()
        return best_power(store, reach, combiner, self.n_jobs)

    def _export(self) -> dict[str, Any]:
        return {**super()._export(), "power": self.power_}

    def _restore(self, state: State) -> None:
        self.power_ = check_positive("power", state["power"], allow_zero=True)
        super()._restore(state)


class ShepardRegressor(_InverseDistanceVoters, VotingRegressor):
    """The mean of the stored targets, each weighted by 1 / distance^power.

    Rows that coincide with the query take all the weight, so the surface passes through the data.

    Parameters
    ----------
    power : float or "auto", default=2
        Larger powers listen to nearer rows; 0 gives the plain mean. ``"auto"`` takes the power between 0.25 and 32
        with the least leave-one-out squared error.
    n_neighbors : int, optional
        Use only this many of the nearest rows. By default, all.
    radius : float, optional
        Use only rows at most this far away. With ``n_neighbors``, both limits hold.
    min_neighbors : int, default=1
        A query with fewer rows in reach predicts NaN.
    metric : str or callable, default="euclidean"
        As for `NearestNeighbors`. ``"great_circle"`` takes (latitude, longitude) in degrees, and a radius in km.
    p, metric_params, algorithm, n_jobs, max_instances
        As for `NearestNeighbors`.
    ties : {"fair", "first"}, default="fair"
        As for `KNeighborsClassifier`.

    Attributes
    ----------
    power_ : float
        The power as given or chosen in ``fit``.

    Examples
    --------
    >>> from nearkin import ShepardRegressor
    >>> ShepardRegressor().fit([[0], [3]], [10, 20]).predict([[1], [3]])
    array([12., 20.])
    """

    def __init__(
        self,
        power: float | str = 2,
        *,
        n_neighbors: int | None = None,
        radius: float | None = None,
        min_neighbors: int = 1,
        metric: MetricArgument = "euclidean",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        ties: str = "fair",
        n_jobs: int | None = None,
        max_instances: int | None = None,
    ) -> None:
        self.power, self.n_neighbors, self.radius, self.min_neighbors = power, n_neighbors, radius, min_neighbors
        self.metric, self.p, self.metric_params, self.algorithm = metric, p, metric_params, algorithm
        self.ties, self.n_jobs, self.max_instances = ties, n_jobs, max_instances


class ShepardClassifier(_InverseDistanceVoters, VotingClassifier):
    """A vote of the stored rows, each weighted by 1 / distance^power.

    A query with too few rows in reach gets the classes' shares among all rows as its probabilities.

    Parameters
    ----------
    power : float or "auto", default=2
        ``"auto"`` takes the power between 0.25 and 32 with the least leave-one-out Brier score.
    n_neighbors, radius, min_neighbors, metric, p, metric_params, algorithm, n_jobs, max_instances
        As for `ShepardRegressor`.
    ties, class_weight
        As for `KNeighborsClassifier`.

    Attributes
    ----------
    power_ : float
        The power as given or chosen in ``fit``.

    Examples
    --------
    >>> from nearkin import ShepardClassifier
    >>> model = ShepardClassifier().fit([[0], [3]], ["clay", "sand"])
    >>> model.predict_proba([[1]])
    array([[0.8, 0.2]])
    """

    def __init__(
        self,
        power: float | str = 2,
        *,
        n_neighbors: int | None = None,
        radius: float | None = None,
        min_neighbors: int = 1,
        metric: MetricArgument = "euclidean",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        ties: str = "fair",
        class_weight: ClassWeight = None,
        n_jobs: int | None = None,
        max_instances: int | None = None,
    ) -> None:
        self.power, self.n_neighbors, self.radius, self.min_neighbors = power, n_neighbors, radius, min_neighbors
        self.metric, self.p, self.metric_params, self.algorithm = metric, p, metric_params, algorithm
        self.ties, self.class_weight, self.n_jobs, self.max_instances = ties, class_weight, n_jobs, max_instances


def _checked_power(power: float | str) -> float | None:
    """``None`` for "auto"."""
    if isinstance(power, str):
        if power != "auto":
            raise ValueError(f"power must be a non-negative number or 'auto'; got {power!r}.")
        return None
    return check_positive("power", power, allow_zero=True)
