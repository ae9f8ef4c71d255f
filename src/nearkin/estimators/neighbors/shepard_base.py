"""What Shepard's regressor and classifier share: their settings, who votes, and the choice of the power."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._arrays import Data, FloatArray, IntArray, Points
from nearkin.estimators.base.validation import check_count, check_positive
from nearkin.estimators.neighbors.nearest import NeighborsBase
from nearkin.estimators.neighbors.voting import Voting, check_ties
from nearkin.learn.neighbors.shepard import Sums, Sweep
from nearkin.learn.neighbors.shepard_power import best_power, trial_rows
from nearkin.learn.neighbors.vote import Ballot, Weighting
from nearkin.search.neighborhoods import Request
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters

MOST_EXPLAINED = 20_000_000


@dataclass(frozen=True)
class InverseDistance(Weighting):
    """Weights of 1/d^power, for queries with at least ``quorum`` rows in reach."""

    weights: float = 2.0
    quorum: int = 1

    def ballot(self, voters: Voters) -> Ballot:
        ballot = super().ballot(voters)
        if self.quorum > 1:
            queries = voters.found.queries
            places = np.bincount(queries, ballot.shares * voters.counts, len(voters.found))
            short = (places < self.quorum - 0.5)[queries]
            ballot.shares[short] = ballot.weights[short] = 0
        return ballot


class ShepardBase(Voting, NeighborsBase):
    """Neighbourhoods go through ``Voting``. A vote of all rows is summed as it streams by."""

    power: float | str
    n_neighbors: int | None
    radius: float | None
    min_neighbors: int
    ties: str
    leaf_size = 30
    _swept = frozenset({"power", "n_neighbors", "radius", "min_neighbors"})

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Store a copy of the rows, and choose the power if it is ``"auto"``.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (rows, columns)
        y : array-like of shape (rows,) or (rows, outputs)
        sample_weight : array-like of shape (rows,), optional
            Scales each row's weight. A row counts once towards ``n_neighbors`` and ``min_neighbors`` whatever it is.
        """
        return self._fit(X, y, sample_weight)

    def _check_settings(self) -> None:
        super()._check_settings()
        self._reach({})
        _checked_power(self.power)

    def _prepare(self, store: Store) -> None:
        if not self._streams(store, self._reach({})):
            super()._prepare(store)
        self._settle_power(store)

    def _settle_power(self, store: Store) -> None:
        power = _checked_power(self.power)
        self.power_ = self._best_power(store, self._reach({})) if power is None else power

    def _export(self) -> dict[str, Any]:
        return {**super()._export(), "power": self.power_}

    def _restore(self, state: Mapping[str, Any]) -> None:
        self.power_ = check_positive("power", state["power"], allow_zero=True)
        super()._restore(state)

    def _reach(self, settings: Mapping[str, Any]) -> InverseDistance:
        """Who votes, whatever the power."""
        k, radius, quorum = (settings.get(name, getattr(self, name)) for name in _REACH)
        k = None if k is None else check_count("n_neighbors", k)
        if radius is not None:
            radius = check_positive("radius", radius, allow_zero=True, allow_infinity=True)
        if check_count("min_neighbors", quorum) > (k or math.inf):
            raise ValueError(f"min_neighbors = {quorum} exceeds n_neighbors = {k}, so no query could be answered.")
        return InverseDistance(2.0, k, None if radius == math.inf else radius, check_ties(self.ties), int(quorum))

    def _weighting(self, store: Store, queries: Points | None, settings: Mapping[str, Any]) -> InverseDistance:
        reach = self._reach(settings)
        if reach.radius is None and (reach.k or 0) > len(store) - (queries is None):
            raise ValueError(
                f"Expected n_neighbors {'<' if queries is None else '<='} n_samples_fit, but n_neighbors = {reach.k} "
                f"and n_samples_fit = {len(store)}. n_neighbors=None takes all rows."
            )
        power = _checked_power(settings.get("power", self.power))
        if power is None:
            is_as_fitted = isinstance(self.power, str) and reach == self._reach({})
            power = self.power_ if is_as_fitted else self._best_power(store, reach)
        return replace(reach, weights=power)

    def _streams(self, store: Store, weighting: Weighting) -> bool:
        """Whether all rows vote, and nothing calls for lists of them."""
        assert isinstance(weighting, InverseDistance)
        is_certain = weighting.quorum < len(store) and store.metric.name != "nan_euclidean"
        takes_all = weighting.k is None and weighting.radius is None
        return takes_all and store.metric.name != "precomputed" and (weighting.quorum == 1 or is_certain)

    def _sums(self, store: Store, sweep: Sweep) -> Sums:
        return sweep.over(store, self.n_jobs)

    def _asked(self, store: Store, queries: Points | None, most: int) -> Iterator[tuple[slice, Points, IntArray]]:
        """Waves of at most so many queries, each with the row that it leaves out, or -1."""
        count = len(store) if queries is None else queries.shape[0]
        for first in range(0, count, size := max(1, min(most, 2**22 // store.width + 1))):
            rows = np.arange(first, min(first + size, count))
            span = slice(first, first + len(rows))
            if queries is None:
                yield span, store.take_points(rows), rows
            else:
                yield span, store.conform(queries[span]), np.full(len(rows), -1)

    def _in_turn(
        self, settings: Sequence[Mapping[str, Any]], together: Callable[[Sequence[Mapping[str, Any]]], Iterator[Any]]
    ) -> Iterator[Any]:
        """Leave-one-out answers in order, from one search for all settings with a count and one for those without."""
        store = self._snapshot()
        reaches = [self._reach(each) for each in settings]
        kinds = [-1 - at if self._streams(store, each) else each.k is None for at, each in enumerate(reaches)]
        answers: dict[int, Iterator[Any]] = {}
        for kind in kinds:
            if kind not in answers:
                answers[kind] = together([each for each, its in zip(settings, kinds, strict=True) if its == kind])
            yield next(answers.pop(kind) if kind < 0 else answers[kind])

    def _check_explainable(self, X: Data) -> None:
        store, reach = self._snapshot(), self._reach({})
        queries = self._queries(X, store)
        count = len(store) if queries is None else queries.shape[0]
        if reach.k is None and reach.radius is None and count * len(store) > MOST_EXPLAINED:
            raise ValueError(
                f"Explaining {count:,} queries by all {len(store):,} rows would list more than {MOST_EXPLAINED:,} "
                "pairs. Explain fewer queries at a time, or set n_neighbors or radius."
            )

    def _best_power(self, store: Store, reach: InverseDistance) -> float:
        rows = trial_rows(len(store), 16 * reach.k if reach.k else len(store))
        points, error = store.take_points(rows), self._error_on(store, rows)

        def errors_of(powers: FloatArray) -> FloatArray:
            weightings = [replace(reach, weights=float(power)) for power in powers]
            if self._streams(store, reach):
                return np.array([error(slice(None), points, each) for each in weightings])
            waves = self._others(store, points, rows, reach)
            return np.sum([[error(span, voters, each) for each in weightings] for span, voters in waves], axis=0)

        return best_power(errors_of)

    def _others(self, store: Store, points: Points, rows: IntArray, reach: Weighting) -> Iterator[tuple[slice, Voters]]:
        """The neighbours of some stored rows, among the others."""
        for span, found in self._lookup(store, points, replace(reach, k=reach.k and reach.k + 1)).rows():
            found = found.where(found.rows != rows[span][found.queries])
            yield span, Voters.of_rows(store, found.cut(Request.of(len(found), reach.k, ties=reach.fair)))

    def _error_on(self, store: Store, rows: IntArray) -> Callable[[slice, Any, InverseDistance], float]:
        """The leave-one-out error on a span of these rows, as a function of their ``Voters`` or else their points."""
        raise NotImplementedError


_REACH = ("n_neighbors", "radius", "min_neighbors")


def _checked_power(power: Any) -> float | None:
    """``None`` for "auto"."""
    if isinstance(power, str):
        if power != "auto":
            raise ValueError(f"power must be a non-negative number or 'auto'; got {power!r}.")
        return None
    return check_positive("power", power, allow_zero=True)
