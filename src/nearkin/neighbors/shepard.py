"""Shepard's method: inverse-distance weighting, for numbers and for classes."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nearkin._arrays import FloatArray, IntArray, State
from nearkin.base.contract import Setting
from nearkin.base.copies import fixed_sample, with_copies_grouped, with_copies_merged
from nearkin.base.validation import check_count, check_distance, check_positive, refuse_bare_number_among_dates
from nearkin.neighbors.base import MetricArgument, NeighborsBase
from nearkin.neighbors.combiners import ClassVote, Mean, estimate_each
from nearkin.neighbors.inverse_distance import InverseDistance
from nearkin.neighbors.nearest import checked_k
from nearkin.neighbors.voting import VotingClassifier, VotingRegressor, check_ties
from nearkin.store.labels import ClassWeight
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

# The parameters that say which rows vote.
_REACH = ("n_neighbors", "radius", "min_neighbors")
_USUAL_POWER = 2.0
_COARSE_POWERS = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32])
# Leave-one-out for the power measures about this many pairs of rows.
_PAIRS_PER_TRIAL = 2**25
# A neighbour that must be searched for counts as this many pairs.
_PAIRS_PER_NEIGHBOR = 16


class _InverseDistanceVoters(NeighborsBase):
    """The rows in reach vote, by default all of them."""

    power: float | str
    radius: float | None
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
        refuse_bare_number_among_dates(self, "radius", self.radius)
        super()._adopt(store)
        power = _checked_power(self.power)
        self.power_ = self._best_power(store, self._reach({})) if power is None else power

    def _reach(self, setting: Setting) -> InverseDistance:
        """The weighting that says which rows vote. Its power is a placeholder, which ``_weighting`` replaces."""
        k, radius, quorum = (setting.get(name, getattr(self, name)) for name in _REACH)
        k = None if k is None else check_count("n_neighbors", k)
        if radius is not None:
            radius = check_distance("radius", radius, allow_zero=True, allow_infinity=True)
        if check_count("min_neighbors", quorum) > (k or math.inf):
            raise ValueError(f"min_neighbors = {quorum} exceeds n_neighbors = {k}, so no query could be answered.")
        if radius == math.inf:
            radius = None
        return InverseDistance(_USUAL_POWER, k, radius, check_ties(self.ties), int(quorum))

    def _weighting(self, lookup: Lookup, setting: Setting) -> InverseDistance:
        reach = self._reach(setting)
        power = _checked_power(setting.get("power", self.power))
        if power is None:
            # The power that `fit` chose is kept, unless tuning is trying other values for which rows vote.
            is_as_fitted = isinstance(self.power, str) and reach == self._reach({})
            power = self.power_ if is_as_fitted else self._best_power(lookup.store, reach)
        # Beside a radius, or in a precomputed graph, k is only an upper limit. Otherwise k rows must exist.
        if reach.k is not None and reach.radius is None and lookup.store.metric.name != "precomputed":
            reach = replace(reach, k=checked_k(reach.k, lookup))
        return replace(reach, weights=power)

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
        A larger power gives the nearest rows more of the weight, and 0 gives the plain mean. ``"auto"`` takes the
        power between 0.25 and 32 with the least leave-one-out squared error.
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

    __module__ = "nearkin"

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

    __module__ = "nearkin"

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
    """The power as a number, or ``None`` if it is "auto"."""
    if isinstance(power, str):
        if power != "auto":
            raise ValueError(f"power must be a non-negative number or 'auto'; got {power!r}.")
        return None
    return check_positive("power", power, allow_zero=True)


def best_power(store: Store, reach: InverseDistance, combiner: Mean | ClassVote, n_jobs: int | None) -> float:
    """The power with the least leave-one-out error. A coarse grid is tried, and then finer steps beside its best."""
    # A copy of a row would predict it perfectly at any power, so copies are left out together.
    # Merging them into one heavier row is quicker, but would change a count of neighbours.
    store = with_copies_grouped(store) if reach.k or reach.quorum > 1 else with_copies_merged(store)
    pairs_per_row = _PAIRS_PER_NEIGHBOR * reach.k if reach.k else len(store)
    rows = trial_rows(len(store), pairs_per_row)
    lookup = Lookup.of_stored(store, n_jobs, rows)
    error = partial(_brier_score, combiner) if isinstance(combiner, ClassVote) else _squared_error
    weights = store.take("weights", rows)
    weights = weights / (weights.max() or 1)

    def best_of(powers: FloatArray) -> int:
        estimates = estimate_each(lookup, combiner, [replace(reach, weights=float(power)) for power in powers])
        errors = np.array([weights @ error(store, rows, each) for each in estimates])
        # Of powers whose errors differ only by rounding, the one nearest to the usual power wins.
        is_best = errors <= errors.min() * (1 + 1e-9) + 1e-24
        return int(np.where(is_best, np.abs(powers - _USUAL_POWER), np.inf).argmin())

    at = best_of(_COARSE_POWERS)
    low, middle, high = _COARSE_POWERS[np.clip([at - 1, at, at + 1], 0, len(_COARSE_POWERS) - 1)]
    finer = np.unique([np.linspace(low, middle, 6), np.linspace(middle, high, 6)]).round(2)
    return float(finer[best_of(finer)])


def trial_rows(rows: int, pairs_per_row: int) -> IntArray:
    """The rows to leave out in turn: all, or a fixed sample where that would be slow."""
    count = min(max(_PAIRS_PER_TRIAL // pairs_per_row, 500), 20_000)
    return fixed_sample(rows, count)


def _squared_error(store: Store, rows: IntArray, means: list[FloatArray]) -> FloatArray:
    """Each row's squared error. It is 0 for a row with no neighbour in reach, which has none at any power."""
    truth = store.take("targets", rows).reshape(len(rows), -1)
    # Each output counts in units of its own spread, which is found without squaring a huge number.
    sizes = np.abs(truth).max(axis=0) + np.finfo(float).tiny
    varies = (truth != truth[0]).any(axis=0)
    spreads = np.where(varies, sizes * (truth / sizes).std(axis=0), sizes)
    spreads[~truth.any(axis=0)] = 1
    return np.nansum((means[0].reshape(truth.shape) / spreads - truth / spreads) ** 2, axis=1)


def _brier_score(vote: ClassVote, store: Store, rows: IntArray, tables: list[FloatArray]) -> FloatArray:
    """Each row's Brier score, times the weight of its class."""
    scores = np.zeros(len(rows))
    for output, table in enumerate(tables):
        classes = store.classes_of(rows, output)
        errors = table - (classes[:, None] == np.arange(table.shape[1]))
        scores += vote.class_weights(store, output)[classes] * (errors**2).sum(axis=1)
    return scores
