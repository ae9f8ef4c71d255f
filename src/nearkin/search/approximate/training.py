"""Train the approximate index, and find the least effort that reaches a recall against the exact search."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.search.approximate.cell_index import BuildExact, CellIndex, Effort
from nearkin.search.approximate.partition import Partition
from nearkin.search.approximate.projection import Projection, is_typical
from nearkin.search.index import InPlace, is_searchable, row_blocks
from nearkin.search.metric import Metric, score_lists
from nearkin.search.neighborhoods import Neighborhoods, Request, RowFilter, nearest_of
from nearkin.search.threads import blocks, run, serial_blas

MOST_TUNING_QUERIES = 1000
LEAST_RISE = 1e-6
# Below these the exact indexes are as quick: the scan for few rows, and the tree for few columns.
_FEWEST_ROWS, _NARROWEST = 5000, 12
_AXES_SAMPLE = 4096
# Rows per cell in each step of k-means: those that both kinds of cell take, and those that the better kind goes on to.
_FIRST_STEPS, _LAST_STEPS = (16, 16, 32), (48, 64)
# The share of the allowed misses that may be due to the shortlist. The rest lie in cells that the walk leaves out.
_SHORTLIST_MISSES = 1 / 10
_QUERIES_PER_TASK = 256


@dataclass(frozen=True)
class Benchmark:
    """Queries with their exact neighbours."""

    queries: AnyArray
    request: Request
    truth: Neighborhoods

    def hits(self, found: Neighborhoods) -> AnyArray:
        """Which entries are no farther than their query's true k-th neighbour."""
        return found.distances <= self.truth.kth_distances(self.request.k)[found.queries]

    def recall(self, index: CellIndex, n_jobs: int | None) -> tuple[float, float]:
        """The mean recall, and its standard error."""
        found = index.search(self.queries, self.request, n_jobs)
        each = np.bincount(found.queries, self.hits(found), len(found)) / np.maximum(self.truth.sizes, 1)
        return float(each.mean()), float(each.std() / math.sqrt(len(each)))


def train(
    points: AnyArray,
    metric: Metric,
    target: float,
    k: int,
    queries: AnyArray | None,
    exact: BuildExact,
    n_jobs: int | None,
) -> tuple[CellIndex, float] | None:
    """An index and its measured recall, or ``None`` if the exact search would be about as quick."""
    count = len(points)
    if count < _FEWEST_ROWS or points.shape[1] < _NARROWEST or not Effort(k, target, 0, k).pays(count):
        return None
    random = np.random.default_rng(0)
    # A row pulls its cell's centre towards itself, so those that serve as queries take no part in the training.
    held_out, others = np.split(random.permutation(count), [MOST_TUNING_QUERIES])
    with serial_blas():
        projection = Projection.fit(points[others[:_AXES_SAMPLE]], metric, random)
        if projection is None:
            return None
        benchmark = _benchmark(points, metric, k, queries, held_out, exact, n_jobs)
        partition, budget = _partition(points, others, projection, benchmark, target, random, n_jobs)
        effort = Effort(k, target, budget, k)
        if not replace(effort, budget=budget / 2).pays(count):
            return None
        index = CellIndex(points, partition, partition.codes(points, n_jobs), effort, exact, n_jobs)
    recall = _tune(index, benchmark, target, n_jobs)
    return None if recall is None else (index, recall)


def _benchmark(
    points: AnyArray,
    metric: Metric,
    k: int,
    queries: AnyArray | None,
    rows: IntArray,
    exact: BuildExact,
    n_jobs: int | None,
) -> Benchmark:
    """A stored row serves as a query with all its copies left out, which a new query would not meet."""
    most = max(MOST_TUNING_QUERIES // 5, MOST_TUNING_QUERIES * 50 // max(k, 50))
    if queries is None:
        direction = np.random.default_rng(0).standard_normal(points.shape[1], np.float32)

        def fingerprints(span: slice) -> FloatArray:
            with np.errstate(all="ignore"):
                return np.vecdot(points[span], direction).astype(np.float64)

        groups = np.concatenate(run(fingerprints, row_blocks(points), n_jobs)).view(np.int64)
        queries, row_filter = points[rows[:most]], RowFilter(groups=groups, skipped=groups[rows[:most]])
    else:
        queries, row_filter = queries[:most], RowFilter()
    request = replace(Request.of(len(queries), k), filter=row_filter)
    return Benchmark(queries, request, InPlace(points, metric, exact).search(queries, request, n_jobs))


def _partition(
    points: AnyArray,
    rows: IntArray,
    projection: Projection,
    benchmark: Benchmark,
    target: float,
    random: np.random.Generator,
    n_jobs: int | None,
) -> tuple[Partition, float]:
    """The better kind of cell, and the budget that it needs.

    Where rows lie near a sphere and clusters are diffuse, as word vectors' are, cells by direction halve the budget.
    """

    def vectors_of(rows: IntArray) -> FloatArray:
        return np.concatenate(
            run(lambda span: projection.of_rows(points[rows[span]])[0], blocks(len(rows), 2048), n_jobs)
        )

    def needed(partition: Partition) -> float:
        """The rows that a walk passes before it meets the target's share of the true neighbours."""
        few = sample[: _FIRST_STEPS[0] * cells]
        sizes = np.bincount(partition.homes(few, n_jobs), minlength=cells) * len(points) / len(few)
        remoteness = partition.remoteness(asked)[:, :cells]
        order = np.argsort(remoteness, axis=1)
        passed = np.empty(order.shape)
        np.put_along_axis(passed, order, np.cumsum(sizes[order], axis=1), axis=1)
        return float(np.quantile(passed[benchmark.truth.queries, partition.homes(neighbours, n_jobs)], target))

    def trained(partition: Partition, by_direction: bool, steps: tuple[int, ...]) -> Partition:
        for each in steps:
            partition = partition.improved(sample[: each * cells], by_direction, random, n_jobs)
        return partition

    cells = 2 * math.isqrt(len(points))
    sample = vectors_of(rows[: _LAST_STEPS[-1] * cells])
    sample = sample[is_typical(np.vecdot(sample, sample))]
    asked, neighbours = projection.of_queries(benchmark.queries)[0], vectors_of(benchmark.truth.rows)
    rivals = [trained(Partition(projection, sample[-cells:].copy()), kind, _FIRST_STEPS) for kind in (False, True)]
    by_direction = needed(rivals[True]) < needed(rivals[False])
    partition = trained(rivals[by_direction], by_direction, _LAST_STEPS)
    return partition, needed(partition)


def _tune(index: CellIndex, benchmark: Benchmark, target: float, n_jobs: int | None) -> float | None:
    """Give the index the least effort that reaches the target, from a rough budget. Returns its recall."""
    rows = len(index.points)
    rises, passed = index.rises(benchmark.queries[:_QUERIES_PER_TASK])

    def with_budget(budget: float) -> Effort:
        beyond = np.minimum((passed < budget).sum(axis=1) + 1, passed.shape[1] - 1)
        rise = float(np.median(rises[np.arange(len(rises)), beyond]))
        return replace(index.effort, budget=budget, usual_rise=min(max(rise, LEAST_RISE), 1 / LEAST_RISE))

    index.effort = with_budget(index.effort.budget)
    index.effort = start = replace(index.effort, shortlist=_shortlist(index, benchmark, target, n_jobs))
    least_error = math.sqrt(target * (1 - target) / max(1, len(benchmark.truth.rows)))
    low, high, best = 0.0, math.inf, None
    budget = max(start.budget / 2, math.sqrt(rows) / 2)
    while high > max(1.12 * low, math.sqrt(rows) / 2):
        index.effort = with_budget(budget)
        if not index.effort.pays(rows):
            break
        recall, error = benchmark.recall(index, n_jobs)
        error = max(error, least_error)
        # The sample's error leaves the true recall likely above the target, and all but surely within 0.01 of it.
        if recall - max(1.5 * error, 4 * error - 0.01) >= target:
            high, best = budget, (index.effort, recall)
        else:
            low = budget
        budget = low * 1.5 if best is None else math.sqrt(low * high) if low else high / 1.5
    if best is None:
        return None
    index.effort = best[0]
    return best[1]


def _shortlist(index: CellIndex, benchmark: Benchmark, target: float, n_jobs: int | None) -> int:
    """How far down the estimates the true neighbours lie, from a list that is longer than it need be."""

    def ranks(span: slice) -> IntArray:
        queries, request = benchmark.queries[span], benchmark.request.part(span)
        found = index.shortlists(queries, request)[0]
        ranked = nearest_of(found.starts, found.counts, found.rows, found.values, Request.of(len(queries)))
        score_lists(index.metric, index.points, queries, ranked.starts, ranked.sizes, ranked.rows, ranked.distances)
        places = np.arange(len(ranked.rows)) - np.repeat(ranked.starts[:-1], ranked.sizes)
        best = ranked.with_rows(places).cut(request)
        return best.rows[best.distances <= limits[span][best.queries]]

    k, limits = index.effort.k, benchmark.truth.kth_distances(index.effort.k)
    length = 4 * k + 40
    while True:
        index.effort = replace(index.effort, shortlist=length)
        places = np.concatenate(run(ranks, blocks(len(limits), _QUERIES_PER_TASK), n_jobs))
        needed = int(np.quantile(places, 1 - _SHORTLIST_MISSES * (1 - target))) + 1 if len(places) else length
        if needed <= length / 2 or not replace(index.effort, budget=0).pays(len(index.points)):
            return max(needed, k + 2)
        length *= 4


class Training:
    def __init__(self, points, metric, target, k, queries, exact, n_jobs):
        self._arguments = points, metric, target, k, queries, exact, n_jobs
        self.is_done = False
        self.result = None

    def advance(self, share):
        if share >= 1 and not self.is_done:
            points, metric, target = self._arguments[:3]
            can_train = target < 1 and Projection.serves(metric) and is_searchable(points)
            if trained := can_train and train(*self._arguments):
                index, recall = trained
                self.result = index.partition, index.effort, index.codes, recall
            self.is_done = True
