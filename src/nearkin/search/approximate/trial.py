"""The queries on which the approximate index is tuned, their exact neighbours, and how an index fares with them."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.search.approximate.cell_index import CellIndex, Effort
from nearkin.search.approximate.partition import Partition
from nearkin.search.approximate.projection import Projection
from nearkin.search.metric import Metric, score_lists
from nearkin.search.neighborhoods import Neighborhoods, Request, RowFilter, assemble
from nearkin.search.threads import blocks, run

MOST_TUNING_QUERIES = 1000
# Each further kind of query that the index must serve is tried this many times.
_QUERIES_PER_KIND = 200
# Means of so many stored rows stand in for the queries that are unlike any row.
_ROWS_PER_MEAN = (3, 8, 24)
# A neighbour is a near copy if the farthest of those fetched is this many times as far.
_COPY_RATIO = 4
_QUERIES_PER_TASK = 512


class TrialQueries(NamedTuple):
    """Queries of several kinds. Kind 0 is the main one: the user's queries if there are any, and else stored rows."""

    queries: AnyArray
    kinds: IntArray
    # This is the stored row that each query is, or -1.
    own_rows: IntArray

    @classmethod
    def choose(
        cls,
        points: AnyArray,
        held_out: IntArray,
        new_rows: IntArray,
        given: AnyArray | None,
        k: int,
        random: np.random.Generator,
    ) -> Self:
        # Under a large k, each query tests so many neighbours that fewer queries are needed.
        most = max(_QUERIES_PER_KIND, MOST_TUNING_QUERIES * 50 // max(k, 50))
        by_kind = [] if given is None else [given[:most]]
        first_own = sum(map(len, by_kind))
        # A row that is stored a thousand times is asked once, like any other.
        distinct = {points[row].tobytes(): row for row in held_out}
        own = np.array(list(distinct.values()))[: most if given is None else _QUERIES_PER_KIND]
        by_kind.append(points[own])
        if len(new_rows) >= _QUERIES_PER_KIND:
            by_kind.append(points[new_rows[:_QUERIES_PER_KIND]])
            own = np.concatenate([own, new_rows[:_QUERIES_PER_KIND]])
        for count in _ROWS_PER_MEAN:
            rows = random.integers(len(points), size=(_QUERIES_PER_KIND, count))
            with np.errstate(over="ignore", invalid="ignore"):
                means = np.nan_to_num(points[rows].mean(axis=1, dtype=np.float64))
            by_kind.append(means.astype(np.result_type(points, np.float32)))
        kinds = np.repeat(np.arange(len(by_kind)), [len(each) for each in by_kind])
        own_rows = np.full(len(kinds), -1)
        own_rows[first_own : first_own + len(own)] = own
        return cls(np.concatenate(by_kind), kinds, own_rows)


class Reaches(NamedTuple):
    """How far beyond its nearest cell a query must walk to meet its true neighbours, in squared distance."""

    main: float
    # This is the reach of the hardest kind of query. Within it, a query of the main kind would visit so many rows.
    highest: float
    visited: float


@dataclass(frozen=True)
class Outcome:
    """How the index fared: each query's recall among the rows wanted, and the rows that the average query tested."""

    recalls: FloatArray
    kinds: IntArray
    neighbours: int
    # This is the mean recall at the user's own k.
    recall: float
    # These count the rows that were tested by their signs, by their whole codes, and by their exact distances.
    visited: float
    refined: float
    scored: float

    @property
    def lowest_recall(self) -> float:
        """The mean recall of the kind that fared worst."""
        return min(float(self.recalls[self.kinds == kind].mean()) for kind in np.unique(self.kinds))

    def meets(self, target: float) -> bool:
        """Tell whether every kind of query meets the target, given the error of so small a sample."""
        for kind in np.unique(self.kinds):
            recalls = self.recalls[self.kinds == kind]
            variance = max(recalls.var(), target * (1 - target) / self.neighbours)
            error = math.sqrt(variance / len(recalls))
            # The main kind must exceed the target by one standard error, and the target less 0.01 by four of them.
            # Each other kind must reach the target, and exceed the target less 0.01 by two standard errors.
            margin = max(error, 4 * error - 0.01) if kind == 0 else max(0.0, 2 * error - 0.01)
            if recalls.mean() < min(target + margin, 1.0):
                return False
        return True

    def pays(self, rows: int) -> bool:
        """Tell whether this is clearly less work than the exact scan of so many rows."""
        return self.visited < rows / 2 and 10 * self.refined + 80 * self.scored < 1.5 * rows


class Trial:
    """Holds the ``wanted`` true neighbours of each query, out of the more that were ``found``."""

    def __init__(
        self,
        points: AnyArray,
        projection: Projection,
        chosen: TrialQueries,
        found: Neighborhoods,
        wanted: int,
        n_jobs: int | None,
    ) -> None:
        self._projection = projection
        self._n_jobs = n_jobs
        self._queries, self._kinds = chosen.queries, chosen.kinds
        row_filter = _without_copies(points, projection.metric, chosen, found, wanted)
        self._request = Request.of(len(chosen.queries), wanted).with_filter(row_filter)
        self._truth = found.passing(row_filter).cut(self._request)
        self._projected = projection.of_queries(chosen.queries)
        self._neighbours = projection.of_chosen_rows(points, self._truth.rows, n_jobs)
        # These number the queries of the main kind, those of the other kinds, and a few of every kind.
        self.main = np.flatnonzero(chosen.kinds == 0)
        self.others = np.flatnonzero(chosen.kinds > 0)
        self.few = np.concatenate([np.flatnonzero(chosen.kinds == kind)[:60] for kind in np.unique(chosen.kinds)])

    def reaches_in(self, partition: Partition, sizes: FloatArray, target: float) -> Reaches:
        """Find the reaches that take in the target's share of the true neighbours, given the sizes of the cells."""
        remoteness = partition.order_starts[: len(sizes)] - 2 * self._projected.vectors @ partition.centres.T
        beyond_nearest = remoteness - remoteness.min(axis=1, keepdims=True)
        cells = partition.cells_of(self._neighbours.vectors, self._n_jobs)
        by_kind = self._quantile_by_kind(beyond_nearest[self._truth.queries, cells], target)
        visited = (beyond_nearest[self.main] <= max(by_kind)) @ sizes
        return Reaches(by_kind[0], max(by_kind), float(visited.mean()))

    def first_effort(self, k: int, target: float, temperature: float) -> Effort:
        """Measure those parts of the effort that need no search."""
        estimates, of_entry = self._squared_distances(), self._truth.queries
        kth_squares = np.full(len(self._queries), -np.inf)
        np.maximum.at(kth_squares, of_entry, estimates)
        # Each neighbour needs some correlation of the dropped parts to be estimated within the true k-th distance.
        kth_distances = self._truth.kth_distances(self._request.k)[of_entry]
        excess = estimates - self._projection.squared_distances(kth_distances, self._queries, of_entry)
        rest_squares = self._projected.rest_squares
        with np.errstate(all="ignore"):
            needed = np.nan_to_num(excess / (2 * np.sqrt(rest_squares[of_entry] * self._neighbours.rest_squares)))
        return Effort(
            k,
            target,
            wanted=self._request.k,
            temperature=temperature,
            least_reach=0.0,
            high_kth=float(np.quantile(kth_squares[self.main], 0.975)),
            correlation=max(self._quantile_by_kind(needed.clip(0, 1), max(target, 0.8))),
            longest_rest=1.2 * math.sqrt(np.quantile(rest_squares[self.main], 0.99)),
        )

    def run(self, index: CellIndex, effort: Effort, which: IntArray) -> Outcome:
        """Put some of the queries to the index."""
        # Hiding a query's copies must not lengthen its walk, as a real filter would.
        plan = effort.plan(self._request.k)._replace(per_refusal=0.0)
        queries, request = self._queries[which], self._request.part(which)
        spans = blocks(len(which), _QUERIES_PER_TASK, self._n_jobs)
        answers = run(lambda span: index.walk(queries[span], request.part(span), plan), spans, self._n_jobs)
        found = assemble([(span, each) for span, (each, _) in zip(spans, answers, strict=True)], len(which))
        visited, refined, scored, _ = np.sum([work for _, work in answers], axis=0) / len(which)

        def recalls(k: int) -> FloatArray:
            first = found.cut(Request.of(len(which), k))
            is_hit = first.distances <= self._truth.kth_distances(k)[which][first.queries]
            return np.bincount(first.queries, is_hit, len(which)) / k

        recall = float(recalls(effort.k).mean())
        return Outcome(recalls(request.k), self._kinds[which], request.k, recall, float(visited), refined, scored)

    def _squared_distances(self) -> FloatArray:
        """Estimate the squared distance to each true neighbour as the index would, but without any code's error."""
        queries = self._truth.queries
        products = np.vecdot(self._projected.vectors[queries], self._neighbours.vectors)
        of_rows = 0 if self._projection.is_product else self._neighbours.squares
        return self._projected.squares[queries] - 2 * products + of_rows

    def _quantile_by_kind(self, of_neighbours: FloatArray, quantile: float) -> list[float]:
        kinds = self._kinds[self._truth.queries]
        return [float(np.quantile(of_neighbours[kinds == kind], quantile)) for kind in np.unique(kinds)]


def _without_copies(
    points: AnyArray, metric: Metric, chosen: TrialQueries, found: Neighborhoods, wanted: int
) -> RowFilter:
    """Hide from each stored row that serves as a query both itself and its near copies.

    A new query would meet no such rows, and they are so easy to find that they would flatter the recall.
    """
    are_stored = np.flatnonzero(chosen.own_rows >= 0)
    own_rows, near = chosen.own_rows[are_stored], found.of_queries(are_stored)
    lengths = near.distances
    if metric.name == "inner_product":
        lengths = np.empty(near.entries)
        score_lists(Metric("cosine"), points, chosen.queries[are_stored], near.starts, near.sizes, near.rows, lengths)
    if metric.name != "minkowski":
        # The other metrics grow with the square of a small gap.
        lengths = np.sqrt(lengths)
    lengths = lengths.reshape(len(near), -1)
    is_copy = _COPY_RATIO * lengths < lengths.max(axis=1, keepdims=True)
    # Where too few rows would be left, the copies are this query's real neighbourhood.
    is_copy[(~is_copy).sum(axis=1) <= wanted] = False
    groups = np.arange(len(points))
    np.minimum.at(groups, near.rows[is_copy.ravel()], own_rows[near.queries[is_copy.ravel()]])
    skipped = np.full(len(chosen.queries), -1)
    skipped[are_stored] = groups[own_rows]
    return RowFilter(groups=groups, skipped=skipped)
