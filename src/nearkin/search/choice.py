"""Choose an index. Every exact one gives the same answers, so the choice may rest on trials with the actual queries."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any, Self

from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, IntArray, Points, State
from nearkin._compiled.search.kdtree import LEAF
from nearkin._locks import Lock
from nearkin.search.approximate.goal import RecallGoal
from nearkin.search.bits import BitScan
from nearkin.search.byte_scan import ByteScan
from nearkin.search.coarse import CoarseScan
from nearkin.search.embedding import Embedding, embed
from nearkin.search.incomplete import IncompleteScan
from nearkin.search.index import BlockIndex, Exhaustive, Index, InPlace, Precomputed
from nearkin.search.inverted import InvertedIndex
from nearkin.search.kdtree import TreeIndex
from nearkin.search.metric import Metric, formula_of
from nearkin.search.neighborhoods import Allowance, Neighborhoods, Request, RowFilter
from nearkin.search.outlying import OutlyingRowsApart, bound_on_ordinary_cells
from nearkin.search.principal import PrincipalAxes, could_pay, useful_axes
from nearkin.search.scan import LARGEST_P, PowerScan, ProductScan, Scan, scan_cost

ALGORITHMS = ("auto", "ball_tree", "brute", "in_place", "kd_tree")
MOST_ROWS = 2**31 - 128

# Below this many cells times queries, scoring every pair is quicker than preparing a screen.
_TINY_JOB = 60_000
_SMALL_DATA = 20_000
_LARGE_BYTES = 2**26
# Up to this width the tree wins on any data that is large enough to matter.
_NARROW = 4
_FEWEST_TREE_ROWS = 1024
_PILOT_QUERIES = 24
# A tree that visits more than this share of its rows cannot beat the scan.
_HOPELESS_SHARE = 0.2


@dataclass(frozen=True)
class IndexChoice:
    """Which index to build, as data that a store keeps through every change and in model files.

    With a ``goal`` the index may be approximate, and ``algorithm`` names the exact one behind it.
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
        """A goal is checked against the rows and the metric, so a model that can have one gives them."""
        goal = RecallGoal.restore(state["goal"], points, metric) if metric and "goal" in state else None
        return cls(state["algorithm"], goal)

    @property
    def exact(self) -> Self:
        return replace(self, goal=None) if self.goal else self

    def after_adding(self, rows: int) -> Self:
        return replace(self, goal=self.goal.after(rows)) if self.goal else self

    def after_keeping(self, kept: BoolArray) -> Self:
        if not self.goal:
            return self
        return replace(self, goal=self.goal.after(int((~kept).sum())).of_rows(kept.nonzero()[0]))

    def with_codes(self, index: Index, site_of: IntArray | None) -> Self:
        """With the codes that ``index`` has for each row's site, if it has any."""
        return replace(self, goal=self.goal.with_codes(index, site_of)) if self.goal else self

    @property
    def is_in_place(self) -> bool:
        return self.algorithm == "in_place"

    def settled(self, points: Points, sites: IntArray | None, metric: Metric, n_jobs: int | None) -> tuple[Index, Self]:
        """An index over the rows ``sites``, by default all, and the choice with what training has settled."""
        points = points if sites is None else points[sites]
        if not self.goal:
            return self.build(points, metric, n_jobs), self
        index, goal = (self.goal if sites is None else self.goal.of_rows(sites)).build(
            points, metric, self.build, n_jobs
        )
        return index, replace(self, goal=goal)

    def build(self, points: Points, metric: Metric, n_jobs: int | None = None) -> Index:
        """An exact index over dense or CSR points, which must not change while it is in use."""
        if metric.name == "precomputed":
            return Precomputed(points, metric)
        if self.is_in_place and not sparse.issparse(points):
            return InPlace(points, metric, IndexChoice().build)
        if points.shape[0] > MOST_ROWS:
            raise ValueError(f"One index holds at most {MOST_ROWS:,} rows; got {points.shape[0]:,}.")
        if formula_of(metric) is None:
            return Exhaustive(points, metric)
        if sparse.issparse(points):
            return InvertedIndex(points, metric)
        if IncompleteScan.serves(points, metric):
            return IncompleteScan(points, metric, n_jobs)
        if BitScan.serves(points, metric):
            return BitScan(points, metric)
        if (embedding := embed(points, metric, n_jobs)) is None:
            return Exhaustive(points, metric)
        if metric.name == "inner_product":
            return ProductScan(best_scan(points, metric, embedding, n_jobs))
        if bound := bound_on_ordinary_cells(points, embedding):
            return OutlyingRowsApart(points, metric, embedding, bound, self.build, n_jobs)
        if self.algorithm == "brute":
            return best_scan(points, metric, embedding, n_jobs)
        return (TreeIndex if self.algorithm == "kd_tree" else Adaptive)(points, metric, embedding, n_jobs)

    def gathering_pays(self, points: Points, allowed: int, queries: int) -> bool:
        """Whether to copy and index the allowed rows, rather than search all the points through a filter.

        A filter that refuses the rows nearest the queries slows a tree, but not a scan. So a close call goes to
        gathering unless the rows are too wide for a tree.
        """
        rows, share = points.shape[0], allowed / points.shape[0]
        if self.goal and self.goal.effort:  # The two ways differ in their answers, so the batch must not decide.
            return self.goal.effort.gathering_pays(rows, allowed)
        if share < 1 / 64 or self.is_in_place:
            return share < 1 / 64
        width = points.size // rows
        if sparse.issparse(points):
            return allowed * (100 + 30 * width) < queries * rows * (1.15 - share)
        searching = queries * 1000 if width <= _NARROW else max(queries, 16) * scan_cost(rows, width)
        return allowed * (100 + 4 * width) < searching * ((1.15 if width < 32 else 0.85) - share)


def build_index(points: Points, metric: Metric, algorithm: str = "auto", n_jobs: int | None = None) -> Index:
    """An index for a passing need."""
    return IndexChoice(algorithm).build(points, metric, n_jobs)


def best_scan(points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> Scan:
    """The scan that suits the metric, the shape and the CPU."""
    if embedding.loose and metric.p <= LARGEST_P:
        return PowerScan(points, metric, embedding, n_jobs)
    kind = next((each for each in (ByteScan, CoarseScan) if each.serves(points, embedding)), Scan)
    return kind(points, metric, embedding, n_jobs)


class Adaptive(Index):
    """Starts with the scan. It tries the tree, and then sketches, once the queries so far would have paid for them."""

    def __init__(self, points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> None:
        super().__init__(points, metric)
        self._embedding = embedding
        self._lock = Lock()
        self._scan: Scan | None = None
        self._tree: TreeIndex | None = None
        # By size class of k: the index that won a trial, and the trials that the scan has survived.
        self._winners: dict[int, BlockIndex] = {}
        self._tried: set[tuple[str, int]] = set()
        self._queries_seen = 0
        self._is_narrow = embedding.width <= _NARROW and len(points) >= _FEWEST_TREE_ROWS
        if points.size > _SMALL_DATA:
            self._default(n_jobs)

    def search(self, queries: Points, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        return self.choose(queries, request, n_jobs).search(queries, request, n_jobs)

    def choose(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Index:
        """The index that will answer this request."""
        if len(queries) * (self.points.size + 8 * len(self.points)) < _TINY_JOB and not (self._scan or self._tree):
            return Exhaustive(self.points, self.metric)
        size_class = min(request.k, len(self.points)).bit_length() // 2
        with self._lock:
            self._queries_seen += len(queries)
            for name, is_due, trial in (
                ("tree", self._tree_is_due, self._try_tree),
                ("sketches", self._sketches_are_due, self._try_sketches),
            ):
                if size_class not in self._winners and (name, size_class) not in self._tried and is_due():
                    few = slice(None, None, -(-len(queries) // _PILOT_QUERIES))
                    winner = trial(
                        queries[few], replace(request.part(few), allowance=Allowance(), filter=RowFilter()), n_jobs
                    )
                    self._tried.add((name, size_class))
                    self._winners.update({size_class: winner} if winner else {})
            return self._winners.get(size_class) or self._default(n_jobs)

    def _default(self, n_jobs: int | None) -> BlockIndex:
        return self._built_tree(n_jobs) if self._is_narrow else self._built_scan(n_jobs)

    def _built_scan(self, n_jobs: int | None) -> Scan:
        self._scan = self._scan or best_scan(self.points, self.metric, self._embedding, n_jobs)
        return self._scan

    def _built_tree(self, n_jobs: int | None) -> TreeIndex:
        self._tree = self._tree or TreeIndex(self.points, self.metric, self._embedding, n_jobs)
        return self._tree

    def _sketches_are_due(self) -> bool:
        return self._scan is not None and could_pay(self._scan, self._queries_seen)

    def _try_sketches(self, pilot: AnyArray, request: Request, n_jobs: int | None) -> BlockIndex | None:
        axes = useful_axes(self._built_scan(n_jobs), pilot, request, self._queries_seen)
        return None if axes is None else PrincipalAxes(self._built_scan(n_jobs), axes, n_jobs)

    def _tree_is_due(self) -> bool:
        rows, width = len(self.points), self._embedding.width
        if self._is_narrow or rows < _FEWEST_TREE_ROWS:
            return False
        building = rows * (6 * math.log2(rows / LEAF) + 3 * width)
        each = self._scan.query_cost if self._scan else scan_cost(rows, width)
        trying = 1e7 * (1 + width / 64)
        return self._queries_seen * each > max(building, trying)

    def _try_tree(self, pilot: AnyArray, request: Request, n_jobs: int | None) -> BlockIndex | None:
        # With this many rows per orthant, a tree prunes well even where all the columns are independent.
        if len(self.points) >> min(self._embedding.width, 60) >= 400 + 10 * request.k:
            self._scan = self._scan if self.points.nbytes <= _LARGE_BYTES else None
            return self._built_tree(n_jobs)
        if self._tree is None and self._projected_share(pilot, request, n_jobs) > _HOPELESS_SHARE:
            return None
        scan_time = _seconds(self._built_scan(n_jobs), pilot, request)
        if self.points.nbytes > _LARGE_BYTES:
            self._scan = None  # Holding both at once would take a third copy of the data.
        if _seconds(self._built_tree(n_jobs), pilot, request) < scan_time:
            return self._tree
        if self._tree not in self._winners.values():
            self._tree = None
        return None

    def _projected_share(self, pilot: AnyArray, request: Request, n_jobs: int | None) -> float:
        """The share of all rows that a tree would visit, from trees over ever larger samples."""
        rows, shares = len(self.points), []
        for stride in sorted({max(8, rows // 2048), max(8, rows // 16384), 8}, reverse=True):
            sample = self.points[::stride].copy()
            tree = TreeIndex(sample, self.metric, self._embedding, n_jobs)
            tree.search(pilot, request, 1)
            shares.append((stride, tree.visited_leaves * LEAF / len(pilot) / len(sample)))
            if len(sample) >= 2000 and shares[-1][1] > 0.98:
                return 1.0
            if shares[-1][1] < _HOPELESS_SHARE / 2:
                return shares[-1][1]
        # Eight times the rows typically halve the share, and more so the smaller it already is.
        return shares[-1][1] ** 1.5 / 2


def _seconds(index: Index, pilot: AnyArray, request: Request) -> float:
    """The better of two runs, since the first may compile."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        index.search(pilot, request, 1)
        times.append(time.perf_counter() - start)
    return min(times)
