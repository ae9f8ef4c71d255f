"""Shepard's weighting. Where all the rows vote, they are summed without listing their weights.

For that, the rows are cut into runs. Each run gives partial sums for every query, and those are merged in a fixed
order, whether they come from one thread, from several or from other machines.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin._compiled import shepard
from nearkin._compiled.distance import EARTH_RADIUS_KM
from nearkin._compiled.shepard import ABSOLUTES, ARCS, FARTHEST, GIVEN, LANES, LARGEST, SQUARES, TILE_ROWS
from nearkin.neighbors.vote import VoteWeights, Weighting, rescaled_weights
from nearkin.search.metric import Metric, all_distances, read_only
from nearkin.search.neighborhoods import Neighborhoods
from nearkin.search.threads import blocks, run, thread_count
from nearkin.store.lookup import Lookup, Magnitudes, Rescaling, is_in_range, reduce_in_range
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters

# A run has at most this many rows and cells, so that it stays in the cache while the queries pass over it.
_RUN_ROWS = 2**14
_CELLS_PER_RUN = 2**19
# These bound the work in one thread's task, counted in cells.
_MOST_CELLS_PER_TASK = 2**27
_FEWEST_CELLS_PER_TASK = 2**20
_PAIRS_PER_MATRIX = 2**18
# The compiled loops take coordinates that are zero, or within this factor of 1. A squared distance is then zero only
# between equal points, and the product of two cannot overflow.
_SAFE_COORDINATE = 2.0**150
# They take weights and targets within this factor of 1.
_SAFE_FACTOR = 2.0**80
_NORMS = {1.0: ABSOLUTES, 2.0: SQUARES, math.inf: LARGEST}


class Sums(NamedTuple):
    """Each query's partial sums, in which a row at distance d has the weight (unit / d)^power.

    A query's unit is its distance to the nearest row so far. No weight can then overflow, and rows that coincide with
    the query take all the weight.
    """

    units: FloatArray
    totals: FloatArray

    @staticmethod
    def joined(parts: list["Sums"]) -> "Sums":
        """The queries of several parts, one after another."""
        return Sums(np.concatenate([part.units for part in parts]), np.concatenate([part.totals for part in parts]))

    def merged(self, other: "Sums", power: float) -> "Sums":
        """The sums over the rows of both."""
        units = np.minimum(self.units, other.units)
        return Sums(units, self._totals_in(units, power) + other._totals_in(units, power))

    def _totals_in(self, units: FloatArray, power: float) -> FloatArray:
        with np.errstate(under="ignore"):
            ratios = np.divide(units, self.units, out=np.ones(len(units)), where=units < self.units)
            return self.totals * (ratios**power)[:, None]


class _Run(NamedTuple):
    """Consecutive stored rows, from position ``first`` on. Those that have been removed have weight 0."""

    first: int
    points: Points
    weights: FloatArray
    targets: AnyArray


class ClassWeights(NamedTuple):
    """For one output of a classifier: the class that each stored code stands for, and the weight of each class."""

    output: int
    of_code: IntArray
    weights: FloatArray


@dataclass(frozen=True)
class Sweep(ABC):
    """One pass over all the rows, which sums something for each query.

    A query skips its ``own`` row, which is -1 if it has none.
    """

    queries: Points
    own: IntArray
    power: float = 0.0
    classes: ClassWeights | None = None
    commutes: ClassVar[bool] = False

    def part(self, queries: slice | AnyArray) -> Self:
        return replace(self, queries=self.queries[queries], own=self.own[queries])

    def merged(self, parts: list[Sums]) -> Sums:
        return reduce(partial(Sums.merged, power=self.power), parts)

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> Sums:
        """The sums over a store whose rows are numbered from ``first``.

        Runs are merged in their order, so the number of threads cannot change the result.
        """
        if first:
            return replace(self, own=np.maximum(self.own - first, -1)).over(store, n_jobs)
        # A query's own row is given by its position, which holds only once the removed rows are gone.
        runs = list(_runs(store.compact() if self.own.max() >= 0 else store))
        # A user's function holds the GIL, and need not be safe on threads.
        n_jobs = 1 if store.metric.function else n_jobs
        cost = len(runs[0].weights) * self._cost_per_pair(store)
        most_queries = max(LANES, _MOST_CELLS_PER_TASK // cost)
        fewest_queries = max(LANES, _FEWEST_CELLS_PER_TASK // cost)
        spans = blocks(len(self.own), most_queries, n_jobs, fewest_queries)
        parts = [self.part(span) for span in spans]
        # Only enough runs to keep the threads busy are summed at once, since their results take memory.
        at_once = max(1, 8 * thread_count(n_jobs) // len(spans))
        done: dict[int, Sums] = {}
        for start in range(0, len(runs), at_once):
            tasks = [(at, rows) for rows in runs[start : start + at_once] for at in range(len(parts))]
            answers = run(lambda task: parts[task[0]]._over_run(store.metric, task[1]), tasks, n_jobs)
            for (at, _), sums in zip(tasks, answers, strict=True):
                done[at] = done[at].merged(sums, self.power) if at in done else sums
        return Sums.joined(list(done.values()))

    @np.errstate(over="ignore", invalid="ignore")  # If a sum overflows, the caller rescales the rows and asks again.
    def _over_run(self, metric: Metric, rows: _Run) -> Sums:
        if self.classes is not None:
            labels = np.maximum(self.classes.of_code[rows.targets[:, self.classes.output]], 0)
            rows = rows._replace(weights=rows.weights * self.classes.weights[labels], targets=labels)
        return self._sum_run(metric, rows)

    def _cost_per_pair(self, store: Store) -> int:
        """The time for one query and one row, in units of the time that the compiled loops take for one cell."""
        if store.is_sparse or _norm_of(store.metric) == GIVEN:
            return _cost_through_matrix(store)
        return _cells_per_row(store) + 2

    def _matrices(self, metric: Metric, rows: _Run) -> Iterator[tuple["Sweep", FloatArray]]:
        """A few queries at a time, with their distances to a run."""
        size = max(1, _PAIRS_PER_MATRIX // len(rows.weights) // LANES) * LANES
        for first in range(0, len(self.own), size):
            part = self.part(slice(first, first + size))
            yield part, all_distances(metric, rows.points, part.queries)

    @abstractmethod
    def _sum_run(self, metric: Metric, rows: _Run) -> Sums:
        """The sums over one run."""


class InversePowers(Sweep):
    """Totals of shape (queries, classes), or (queries, outputs + 1): weight x each target, and then the weight."""

    def _sum_run(self, metric: Metric, rows: _Run) -> Sums:
        n_totals = rows.targets[0].size + 1 if self.classes is None else len(self.classes.weights)
        sums = Sums(np.full(len(self.own), np.nan), np.empty((len(self.own), n_totals)))

        def fill(which: AnyArray, part: Sums) -> None:
            sums.units[which], sums.totals[which] = part

        # Each query goes to the quickest loop that can serve it. Its unit stays NaN until one has.
        norm = GIVEN if sparse.issparse(rows.points) else _norm_of(metric)
        if norm != GIVEN and is_in_range(points := np.asarray(rows.points, dtype=np.float64), _SAFE_COORDINATE):
            rows = rows._replace(points=points)
            is_safe = _is_in_safe_range(self.queries)
            if self._suits_inverse_squares(metric, rows):
                fill(is_safe, _inverse_squares(rows, self.queries[is_safe]))
            if (pending := is_safe & np.isnan(sums.units)).any():
                fill(pending, _inverse_powers(self.part(pending), norm, metric, rows, self.queries[pending], n_totals))
        if (pending := np.isnan(sums.units)).any():
            matrices = self.part(pending)._matrices(metric, rows)
            parts = [_inverse_powers(part, GIVEN, metric, rows, matrix, n_totals) for part, matrix in matrices]
            fill(pending, Sums.joined(parts))
        return sums

    def _suits_inverse_squares(self, metric: Metric, rows: _Run) -> bool:
        """Whether this is the usual case, 1/d² on one output, which has a loop of its own."""
        is_euclidean = metric.name == "minkowski" and metric.p == 2 and metric.weights is None
        is_usual = self.power == 2 and self.classes is None and rows.targets[0].size == 1 and self.own.max() < 0
        return (
            is_euclidean
            and is_usual
            and is_in_range(rows.weights, _SAFE_FACTOR)
            and is_in_range(rows.targets, _SAFE_FACTOR)
        )


class ClassDistances(Sweep):
    """Totals of shape (queries, 2 x classes): the summed distances of each class's voters, and then their numbers."""

    def _cost_per_pair(self, store: Store) -> int:
        return _cost_through_matrix(store)

    def _sum_run(self, metric: Metric, rows: _Run) -> Sums:
        assert self.classes is not None
        slots = np.arange(len(rows.weights))
        members = sparse.csr_array(
            (np.ones(len(slots)), (slots, rows.targets)), (len(slots), len(self.classes.weights))
        )
        totals = []
        for part, distances in self._matrices(metric, rows):
            votes = (rows.weights > 0) & (distances < np.inf) & (slots != part.own[:, None] - rows.first)
            totals.append(np.hstack([np.where(votes, distances, 0) @ members, votes @ members]))
        return Sums(np.ones(len(self.own)), np.concatenate(totals))


def _inverse_squares(rows: _Run, queries: FloatArray) -> Sums:
    """The sums for weights of 1/d². The unit is NaN for a query that coincides with a row, which this cannot serve."""
    grouped = _in_groups(queries, np.float64)
    totals: FloatArray = np.empty((len(grouped), 2, LANES))
    products = rows.weights * rows.targets.reshape(-1)
    shepard.sum_inverse_squares(read_only(rows.points), read_only(rows.weights), products, grouped, totals)
    totals = _ungrouped(totals, len(queries))
    units = np.where(totals[:, 1] > 0, 1.0, np.inf)
    units[~np.isfinite(totals[:, 1])] = np.nan
    return Sums(units, totals)


def _inverse_powers(sweep: Sweep, norm: int, metric: Metric, rows: _Run, queries: FloatArray, n_totals: int) -> Sums:
    """The sums for any power. If ``norm`` is ``GIVEN``, each row of ``queries`` holds its distances to the run."""
    points: FloatArray = np.empty((0, 0))
    factors: FloatArray = np.empty(0)
    unit = 1.0
    if norm == ARCS:
        turn, unit = (360.0, EARTH_RADIUS_KM) if metric.name == "great_circle" else (2 * math.pi, 1.0)
        points, queries = _with_cosines(rows.points, turn), _with_cosines(queries, turn)
        factors = np.array([turn])
    elif norm != GIVEN:
        points = rows.points
        factors = np.ones(queries.shape[1]) if metric.weights is None else metric.weights
    # Where the loop measures squared distances, half the power gives the same weights without a square root.
    is_squared = norm in (SQUARES, ARCS) and metric.name != "sqeuclidean"
    exponent = sweep.power / 2 if is_squared else sweep.power
    if sweep.classes is None:
        values, labels = rows.targets.reshape(len(rows.weights), -1), np.empty(0, dtype=np.int64)
    else:
        values, labels = np.empty((0, 0)), rows.targets
    grouped = _in_groups(queries, np.float64)
    own = _in_groups(sweep.own[:, None] - rows.first, np.int64)[:, 0]
    nearest, totals = np.full((len(grouped), LANES), FARTHEST), np.zeros((len(grouped), n_totals, LANES))
    stored = read_only(points), read_only(rows.weights), read_only(values), read_only(labels)
    scratch = np.empty((TILE_ROWS + 1) * LANES)
    shepard.sum_inverse_powers(norm, read_only(factors), exponent, *stored, grouped, own, nearest, totals, scratch)
    # A row at exactly FARTHEST leaves `nearest` as it began, so only the totals show that it was reached.
    is_reached = (nearest < FARTHEST) | (totals.any(axis=1) & (exponent > 0))
    nearest = np.where(is_reached, nearest, np.inf).reshape(-1)[: len(queries)]
    return Sums(np.sqrt(nearest) * unit if is_squared else nearest, _ungrouped(totals, len(queries)))


def _runs(store: Store) -> Iterator[_Run]:
    size = max(TILE_ROWS, min(_RUN_ROWS, _CELLS_PER_RUN // _cells_per_row(store)))
    offset = 0
    masks = [None] if store.is_compact else store.cached("segment masks", store.segment_masks)
    for segment, is_stored in zip(store.segments, masks, strict=True):
        for first in range(0, len(segment), size):
            span = slice(first, min(first + size, len(segment)))
            weights = segment.columns["weights"][span]
            if is_stored is not None:
                weights = np.where(is_stored[span], weights, 0.0)
            yield _Run(offset + first, segment.points[span], weights, segment.columns["targets"][span])
        offset += len(segment)


def _cells_per_row(store: Store) -> int:
    points = store.segments[0].points
    return points.nnz // points.shape[0] + 1 if store.is_sparse else store.width


def _cost_through_matrix(store: Store) -> int:
    """A rough ``_cost_per_pair`` where the distances are first written to a matrix."""
    return 8 * _cells_per_row(store) + 200


def _norm_of(metric: Metric) -> int:
    """The compiled loop's code for this metric, or ``GIVEN`` if the distances must be computed for it."""
    if metric.name in ("great_circle", "haversine"):
        return ARCS
    if metric.name in ("minkowski", "sqeuclidean") and (
        metric.weights is None or is_in_range(metric.weights, _SAFE_FACTOR)
    ):
        return _NORMS.get(metric.p, GIVEN)
    return GIVEN


def _is_in_safe_range(queries: AnyArray) -> AnyArray:
    sizes = np.abs(queries, dtype=np.float64)
    return ((sizes == 0) | ((sizes >= 1 / _SAFE_COORDINATE) & (sizes <= _SAFE_COORDINATE))).all(axis=1)


def _with_cosines(angles: AnyArray, turn: float) -> FloatArray:
    """Latitudes, longitudes and the latitudes' cosines. Computed as a sine, the cosine is exactly zero at a pole."""
    angles = angles.astype(np.float64, copy=False)
    return np.column_stack([angles, np.sin((turn / 4 - np.abs(angles[:, 0])) * (2 * math.pi / turn))])


def _in_groups(table: AnyArray, dtype: type) -> AnyArray:
    """The rows in groups of one to each SIMD lane, of shape (groups, columns, LANES), padded with zeros."""
    padded: AnyArray = np.zeros((math.ceil(len(table) / LANES) * LANES, table.shape[1]), dtype)
    padded[: len(table)] = table
    return padded.reshape(-1, LANES, table.shape[1]).transpose(0, 2, 1).copy()


def _ungrouped(grouped: FloatArray, count: int) -> FloatArray:
    return grouped.transpose(0, 2, 1).reshape(-1, grouped.shape[1])[:count]


@dataclass(frozen=True)
class InverseDistance(Weighting):
    """Weights of 1/d^power. A query with fewer than ``quorum`` rows in reach gets no vote at all."""

    weights: float = 2.0
    quorum: int = 1

    def vote_weights(self, voters: Voters) -> VoteWeights:
        votes = super().vote_weights(voters)
        if self.quorum > 1:
            queries = voters.found.queries
            places = np.bincount(queries, votes.shares * voters.counts, len(voters.found))
            # The shares of tied rows add up to a whole number only up to rounding.
            lacks_quorum = (places < self.quorum - 0.5)[queries]
            votes.shares[lacks_quorum] = votes.weights[lacks_quorum] = 0
        return votes

    def streams(self, lookup: Lookup) -> bool:
        """Whether all rows vote, so that they can be summed in one pass without being listed."""
        store = lookup.store
        # A streamed sum does not count its rows, so the quorum must be certain beforehand.
        meets_quorum = self.quorum == 1 or (self.quorum < len(store) and store.metric.name != "nan_euclidean")
        return self.k is None and self.radius is None and meets_quorum and store.metric.name != "precomputed"

    def means_of_all(self, lookup: Lookup) -> FloatArray:
        """Each query's weighted mean over all the rows."""
        totals = self._summed(lookup)[0]
        with np.errstate(invalid="ignore"):
            return (totals[:, :-1] / totals[:, -1:]).reshape(-1, *lookup.store.target_shape)

    def vote_weights_of_all(self, lookup: Lookup, output: int, class_weights: FloatArray) -> VoteWeights:
        """A vote of all the rows, in which each class is one voter with the summed weight of its rows.

        ``class_weights`` has a row for each query.
        """
        store, own, n_classes = lookup.store, _own(lookup), class_weights.shape[1]
        # The pass over the rows only skips the classes of weight 0. The weights differ by query, so they come after it.
        classes = ClassWeights(output, store.labels[output].class_of_code, np.sign(class_weights[0]))
        totals, scale = self._summed(lookup, classes)
        starts = np.arange(len(own) + 1) * n_classes
        positions = np.tile(np.arange(n_classes), len(own))
        totals = rescaled_weights(totals.reshape(-1), starts).reshape(totals.shape) * class_weights
        # A tie goes to the class whose rows are nearer on average, so only tied queries need those distances.
        distances = np.zeros(totals.shape)
        is_tied = (totals > totals.max(axis=1, keepdims=True) * (1 - 1e-9)).sum(axis=1) > 1
        if self.fair and is_tied.any():
            sweep = ClassDistances(scale.of_points(lookup.points()[is_tied]), own[is_tied], classes=classes)
            summed = store.reduce(scale.of_reduction(sweep), lookup.n_jobs).totals
            distance_sums, voter_counts = summed[:, :n_classes], summed[:, n_classes:]
            distances[is_tied] = distance_sums / np.maximum(voter_counts, 1)
        found, ones = Neighborhoods(starts, positions, distances.reshape(-1)), np.ones(totals.size)
        voters = Voters(found, ones.astype(np.int64), totals.reshape(-1), positions)
        return VoteWeights(voters, starts[1:], ones, voters.weights, self.fair)

    def _summed(self, lookup: Lookup, classes: ClassWeights | None = None) -> tuple[FloatArray, Rescaling]:
        """The totals of ``InversePowers``, and the rescaling that kept them within the range of float64."""
        points, own = lookup.points(), _own(lookup)
        # For a mean, only the last total is a sum of weights. For classes, every total is.
        weights = slice(-1, None) if classes is None else slice(None)
        sums, scale = reduce_in_range(
            lookup.store,
            lambda scale: InversePowers(scale.of_points(points), own, self.weights, classes),
            lambda sums: Magnitudes(sums.units, sums.totals[:, weights], sums.totals),
            lookup.n_jobs,
        )
        return sums.totals, scale


def _own(lookup: Lookup) -> IntArray:
    """The stored row that each query leaves out, or -1."""
    return np.full(len(lookup), -1) if lookup.left_out is None else lookup.left_out
