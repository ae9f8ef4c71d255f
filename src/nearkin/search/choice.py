"""Choose an index. All the exact ones give the same answers, so the choice may rest on trials with the real queries."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, IntArray, Points, State
from nearkin._compiled.search.bytes import HAS_BYTE_GAPS
from nearkin._compiled.search.kdtree import LEAF
from nearkin._compiled.search.panels import ABSOLUTES, LARGEST, SQUARES
from nearkin._compiled.simd import HAS_PAIR_PRODUCTS
from nearkin.search.approximate.goal import RecallGoal
from nearkin.search.embedding import MOST_COLUMNS, Embedding, embed
from nearkin.search.index import (
    QUERIES_PER_PASS,
    SCREEN_OVERHEAD,
    BlockIndex,
    Exhaustive,
    Index,
    InPlace,
    Precomputed,
    PreparedSearch,
)
from nearkin.search.integer_scans import ByteScan, CoarseScan
from nearkin.search.inverted import InvertedIndex
from nearkin.search.kdtree import TreeIndex
from nearkin.search.metric import Metric, formula_of
from nearkin.search.metric_scans import BitScan, IncompleteScan, are_all_binary
from nearkin.search.neighborhoods import Neighborhoods, Request
from nearkin.search.outlying import OutlyingRowsApart, bound_on_ordinary_cells
from nearkin.search.principal import PrincipalAxes, could_pay, useful_axes
from nearkin.search.scan import LARGEST_P, PowerScan, ProductScan, Scan, scan_cost
from nearkin.search.threads import Lock
from nearkin.storage.container import is_mapped

ALGORITHMS = ("auto", "ball_tree", "brute", "in_place", "kd_tree")
MOST_ROWS = 2**31 - 128

# Data of fewer cells than this gets no index until the queries call for one.
_SMALL_DATA = 20_000
# Beyond this size, the scan and the tree are not kept at the same time.
_LARGE_BYTES = 2**26
# Up to this width the tree wins on any data that is large enough to matter.
_NARROW = 4
_FEWEST_TREE_ROWS = 1024
_FEWEST_INCOMPLETE_ROWS = 256
# Mapped rows of this many columns are searched in place. Narrower ones need their tree, and are small anyway.
_NARROWEST_MAPPED = 16
_TRIAL_QUERIES = 24
# A tree that visits more than this share of its rows cannot beat the scan.
_HOPELESS_SHARE = 0.2
_NO_ROWS = np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class IndexChoice:
    """Which index to build, as data that a store keeps through every change and in model files.

    With a ``goal`` the index may be approximate, and ``algorithm`` names the exact one to fall back on.
    """

    algorithm: str = "auto"
    goal: RecallGoal | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.algorithm, str) and self.algorithm in ALGORITHMS):
            raise ValueError(f"algorithm must be one of {', '.join(map(repr, ALGORITHMS))}; got {self.algorithm!r}.")

    def export(self) -> dict[str, Any]:
        return {"algorithm": self.algorithm} | ({"goal": self.goal.export()} if self.goal else {})

    @classmethod
    def restore(cls, state: State, points: Points = None, metric: Metric | None = None) -> Self:
        """A goal is checked against the rows and the metric, so a model that can have one must give them."""
        goal = RecallGoal.restore(state["goal"], points, metric) if metric and "goal" in state else None
        return cls(state["algorithm"], goal)

    @property
    def exact(self) -> Self:
        return replace(self, goal=None) if self.goal else self

    @property
    def for_recent_rows(self) -> "IndexChoice":
        """The choice for rows that have just changed. Beside an approximate index, no query should wait for theirs."""
        return IndexChoice("in_place") if self.goal and self.goal.is_approximate else self.exact

    @property
    def is_in_place(self) -> bool:
        return self.algorithm == "in_place"

    @property
    def uncoded_rows(self) -> IntArray:
        """The rows that a trained approximate index does not describe yet."""
        return self.goal.uncoded_rows if self.goal else _NO_ROWS

    def for_rows(self, sources: IntArray, changes: int) -> Self:
        """Carry the choice over to other rows. Each was the row ``sources[row]`` before, or is new if that is -1."""
        return replace(self, goal=self.goal.for_rows(sources, changes)) if self.goal else self

    def reads_in_place(self, points: Points) -> bool:
        """Tell whether an exact index must keep no copy of the rows: the user said so, or processes share them."""
        if self.is_in_place:
            return True
        return points.shape[1] >= _NARROWEST_MAPPED and is_mapped(points)

    def untrained(self) -> Self:
        return replace(self, goal=self.goal.untrained()) if self.goal else self

    def with_training_advanced(self, points: Points, metric: Metric, n_jobs: int | None) -> Self:
        """Do the part of an approximate index's retraining that the changes so far have paid for."""
        if not self.goal:
            return self
        return replace(self, goal=self.goal.with_training_advanced(points, metric, _build_scan, n_jobs))

    def built(self, points: Points, rows: IntArray | None, metric: Metric, n_jobs: int | None) -> tuple[Index, Self]:
        """Build the index of some ``rows``, by default all. Also returns the choice with what training has found."""
        choice = self
        if self.goal:
            choice = replace(self, goal=self.goal.ready(points, metric, _build_scan, n_jobs))
        if choice.goal and choice.goal.is_approximate:
            return choice.goal.index(points, rows, _build_exact, n_jobs), choice
        return self.exact.build(points if rows is None else points[rows], metric, n_jobs), choice

    def build(self, points: Points, metric: Metric, n_jobs: int | None = None) -> Index:
        """Build an exact index over dense or CSR points, which must not change while it is in use."""
        if metric.name == "precomputed":
            return Precomputed(points, metric)
        if self.reads_in_place(points) and not sparse.issparse(points):
            return InPlace(points, metric, _build_exact)
        return self._build_in_memory(points, metric, n_jobs)

    def gathering_pays(self, points: Points, allowed: int, queries: int) -> bool:
        """Decide whether to copy and index the allowed rows, rather than search all the points through a filter.

        A filter that refuses the rows nearest the queries slows a tree, but not a scan. So a close call goes to
        gathering, unless the rows are too wide for a tree.
        """
        if self.goal and self.goal.is_approximate:
            # Gathered rows would be searched exactly, and the size of the batch must not change an answer.
            return False
        rows = points.shape[0]
        share = allowed / rows
        if share < 1 / 64:
            return True
        if self.reads_in_place(points):
            return False
        width = points.size // rows
        # Each test below compares the estimated cost of gathering, on the left, with the search time that it saves.
        if sparse.issparse(points):
            return allowed * (100 + 30 * width) < queries * rows * (1.15 - share)
        scanning = max(queries, QUERIES_PER_PASS) * scan_cost(rows, width)
        searching = queries * 1000 if width <= _NARROW else scanning
        saved_share = (1.15 if width < 32 else 0.85) - share
        return allowed * (100 + 4 * width) < searching * saved_share

    def _build_in_memory(self, points: Points, metric: Metric, n_jobs: int | None) -> Index:
        rows, width = points.shape
        if rows > MOST_ROWS:
            raise ValueError(f"One index holds at most {MOST_ROWS:,} rows; got {rows:,}.")
        if formula_of(metric) is None:
            return Exhaustive(points, metric)
        if sparse.issparse(points):
            return InvertedIndex(points, metric)
        if metric.name == "nan_euclidean" and rows >= _FEWEST_INCOMPLETE_ROWS and width < MOST_COLUMNS:
            return IncompleteScan(points, metric, n_jobs)
        if metric.name in ("jaccard", "hamming") and metric.weights is None:
            is_counted = metric.name == "jaccard" or are_all_binary(points)
            return BitScan(points, metric) if is_counted else Exhaustive(points, metric)
        if (embedding := embed(points, metric, n_jobs)) is None:
            return Exhaustive(points, metric)
        if metric.name == "inner_product":
            return ProductScan(best_scan(points, metric, embedding, n_jobs))
        if bound := bound_on_ordinary_cells(points, embedding):
            return OutlyingRowsApart(points, metric, embedding, bound, self._build_in_memory, n_jobs)
        if self.algorithm == "brute":
            return best_scan(points, metric, embedding, n_jobs)
        if self.algorithm == "kd_tree":
            return TreeIndex(points, metric, embedding, n_jobs)
        return Adaptive(points, metric, embedding, n_jobs)


def _build_exact(points: Points, metric: Metric, n_jobs: int | None) -> Index:
    return IndexChoice()._build_in_memory(points, metric, n_jobs)


def _build_scan(points: Points, metric: Metric, n_jobs: int | None) -> Index:
    """Training asks each block of rows too few queries to repay the trials of other indexes."""
    return IndexChoice("brute")._build_in_memory(points, metric, n_jobs)


def build_index(points: Points, metric: Metric, algorithm: str = "auto", n_jobs: int | None = None) -> Index:
    """Build an exact index outside any store."""
    return IndexChoice(algorithm).build(points, metric, n_jobs)


def best_scan(points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> Scan:
    """Build the scan that suits the metric, the shape and the CPU."""
    if embedding.loose:
        kind = PowerScan if metric.p <= LARGEST_P else Scan
        return kind(points, metric, embedding, n_jobs)
    # Rounding the rows to integers pays only where there are many cells.
    fewest_rows = 2048 if embedding.width >= 128 else 4096
    if not HAS_PAIR_PRODUCTS or embedding.norm == LARGEST or len(points) < fewest_rows or embedding.width < 6:
        return Scan(points, metric, embedding, n_jobs)
    if HAS_BYTE_GAPS and embedding.norm == ABSOLUTES and ByteScan.resolves(points, embedding):
        return ByteScan(points, metric, embedding, n_jobs)
    return CoarseScan(points, metric, embedding, n_jobs)


class Adaptive(Index):
    """Starts with the scan, or with the tree for narrow rows.

    It tries the tree, and then the principal axes, once the queries so far would have paid for building them.
    """

    def __init__(self, points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> None:
        super().__init__(points, metric)
        self._embedding = embedding
        self._lock = Lock()
        self._exhaustive = Exhaustive(points, metric)
        self._scan: Scan | None = None
        self._tree: TreeIndex | None = None
        # The best index depends on k, so the winners and the trials held so far are kept by the size class of k.
        self._winners: dict[int, BlockIndex] = {}
        self._tried: set[tuple[str, int]] = set()
        self._queries_seen = 0
        self._is_narrow = embedding.width <= _NARROW and len(points) >= _FEWEST_TREE_ROWS
        if points.size > _SMALL_DATA:
            self._default(n_jobs)

    def search(self, queries: Points, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        return self.choose(queries, request, n_jobs).search(queries, request, n_jobs)

    def prepared(self, k: int) -> PreparedSearch | None:
        return self._exhaustive.prepared(k)

    def choose(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Index:
        """Return the index that will answer this request."""
        count = len(queries)
        scoring_all = self._exhaustive.cost(count, request)
        if scoring_all < SCREEN_OVERHEAD:
            return self._exhaustive
        # Values of k within about a factor of four share a size class: 1, 2 to 7, 8 to 31, and so on.
        size_class = min(request.k, len(self.points)).bit_length() // 2
        with self._lock:
            self._queries_seen += count
            if size_class not in self._winners:
                self._hold_due_trials(size_class, queries, request, n_jobs)
            index = self._winners.get(size_class) or self._default(n_jobs)
        # A filter makes scoring every allowed row cheaper, and makes no other index cheaper.
        is_filtered = len(request.filter.allowed) > 0
        if is_filtered and scoring_all < SCREEN_OVERHEAD + index.cost(count, request):
            return self._exhaustive
        return index

    def _hold_due_trials(self, size_class: int, queries: AnyArray, request: Request, n_jobs: int | None) -> None:
        for name, is_due, trial in (
            ("tree", self._tree_is_due, self._try_tree),
            ("principal axes", self._axes_are_due, self._try_axes),
        ):
            if (name, size_class) not in self._tried and is_due():
                few = slice(None, None, math.ceil(len(queries) / _TRIAL_QUERIES))
                winner = trial(queries[few], Request(request.radii[few].copy(), request.k, request.ties), n_jobs)
                self._tried.add((name, size_class))
                if winner is not None:
                    self._winners[size_class] = winner
                    return

    def _default(self, n_jobs: int | None) -> BlockIndex:
        return self._built_tree(n_jobs) if self._is_narrow else self._built_scan(n_jobs)

    def _built_scan(self, n_jobs: int | None) -> Scan:
        self._scan = self._scan or best_scan(self.points, self.metric, self._embedding, n_jobs)
        return self._scan

    def _built_tree(self, n_jobs: int | None) -> TreeIndex:
        self._tree = self._tree or TreeIndex(self.points, self.metric, self._embedding, n_jobs)
        return self._tree

    def _axes_are_due(self) -> bool:
        if self._scan is None or self._embedding.norm != SQUARES or self._embedding.loose:
            return False
        return could_pay(self._scan, self._queries_seen)

    def _try_axes(self, sample: AnyArray, request: Request, n_jobs: int | None) -> BlockIndex | None:
        axes = useful_axes(self._built_scan(n_jobs), sample, request, self._queries_seen)
        return None if axes is None else PrincipalAxes(self._built_scan(n_jobs), axes, n_jobs)

    def _tree_is_due(self) -> bool:
        rows, width = len(self.points), self._embedding.width
        if self._is_narrow or rows < _FEWEST_TREE_ROWS:
            return False
        per_query = self._scan.query_cost if self._scan else scan_cost(rows, width)
        building = rows * (6 * math.log2(rows / LEAF) + 3 * width)
        trying = 1e7 * (1 + width / 64)
        return self._queries_seen * per_query > max(building, trying)

    def _try_tree(self, sample: AnyArray, request: Request, n_jobs: int | None) -> BlockIndex | None:
        # Holding the scan and the tree at once takes a third copy of the data.
        is_large = self.points.nbytes > _LARGE_BYTES
        # Cutting each column once divides the space into 2**width orthants.
        rows_per_orthant = len(self.points) >> min(self._embedding.width, 60)
        if rows_per_orthant >= 400 + 10 * request.k:
            # With so many rows, a tree prunes well even where all the columns are independent.
            if is_large:
                self._scan = None
            return self._built_tree(n_jobs)
        if self._tree is None and self._share_that_a_tree_visits(sample, request, n_jobs) > _HOPELESS_SHARE:
            return None
        scan_time = _seconds(self._built_scan(n_jobs), sample, request)
        if is_large:
            self._scan = None
        if _seconds(self._built_tree(n_jobs), sample, request) < scan_time:
            return self._tree
        if self._tree not in self._winners.values():
            self._tree = None
        return None

    def _share_that_a_tree_visits(self, queries: AnyArray, request: Request, n_jobs: int | None) -> float:
        """Estimate the share of all rows that a query would visit, from trees over ever larger samples of them."""
        rows, share = len(self.points), 1.0
        for stride in sorted({max(8, rows // 2048), max(8, rows // 16384), 8}, reverse=True):
            sample = self.points[::stride].copy()
            tree = TreeIndex(sample, self.metric, self._embedding, n_jobs)
            tree.search(queries, request, 1)
            share = tree.visited_leaves * LEAF / len(queries) / len(sample)
            if len(sample) >= 2000 and share > 0.98:
                return 1.0
            if share < _HOPELESS_SHARE / 2:
                return share
        # Eight times the rows typically halve the share, and cut it further the smaller it already is.
        return share**1.5 / 2


def _seconds(index: Index, queries: AnyArray, request: Request) -> float:
    """Time a search twice and take the better, since the first may compile."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        index.search(queries, request, 1)
        times.append(time.perf_counter() - start)
    return min(times)
