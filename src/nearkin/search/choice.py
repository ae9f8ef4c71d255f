"""Choose an index. Every choice gives the same answers, so it may rest on trials with the actual queries."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from scipy import sparse

from nearkin._arrays import AnyArray, Points
from nearkin._compiled.kdtree import LEAF
from nearkin.search.bits import BitScan
from nearkin.search.coarse import best_scan
from nearkin.search.embedding import Embedding, embed
from nearkin.search.exact import formula_of
from nearkin.search.exhaustive import Exhaustive, Precomputed
from nearkin.search.index import BlockIndex, Index
from nearkin.search.inverted import InvertedIndex
from nearkin.search.kdtree import KDTree
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Allowance, Neighborhoods, Request
from nearkin.search.scan import scan_cost

_Kind = Callable[..., BlockIndex]

ALGORITHMS = ("auto", "ball_tree", "brute", "kd_tree")
MOST_ROWS = 2**31 - 128

# Below this many cells times queries, scoring every pair is quicker than preparing a screen.
_TINY_JOB = 60_000
_SMALL_DATA = 20_000
# Up to this width the tree wins on any data that is large enough to matter.
_NARROW = 4
_FEWEST_TREE_ROWS = 1024
_PILOT_QUERIES = 24
# A tree that visits more than this share of its rows cannot beat the scan.
_HOPELESS_SHARE = 0.4


def build_index(points: Points, metric: Metric, algorithm: str = "auto", n_jobs: int | None = None) -> Index:
    """An index over dense or CSR points, which must not change while it is in use."""
    if points.shape[0] > MOST_ROWS:
        raise ValueError(f"One index holds at most {MOST_ROWS:,} rows; got {points.shape[0]:,}.")
    if metric.name == "precomputed":
        return Precomputed(points, metric)
    if formula_of(metric) is None:
        return Exhaustive(points, metric)
    if sparse.issparse(points):
        return InvertedIndex(points, metric)
    if BitScan.serves(points, metric):
        return BitScan(points, metric)
    if (embedding := embed(points, metric)) is None:
        return Exhaustive(points, metric)
    if algorithm == "brute":
        return best_scan(points, metric, embedding, n_jobs)
    if algorithm == "kd_tree":
        return KDTree(points, metric, embedding, n_jobs)
    return Adaptive(points, metric, embedding, n_jobs)


class Adaptive(Index):
    """Starts with the scan, and tries the tree once the queries so far would have paid for building it."""

    def __init__(self, points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> None:
        super().__init__(points, metric)
        self._embedding = embedding
        self._lock = threading.Lock()
        self._built: dict[_Kind, BlockIndex] = {}
        self._chosen: dict[int, _Kind] = {}
        self._queries_seen = 0
        self._default = KDTree if embedding.width <= _NARROW and len(points) >= _FEWEST_TREE_ROWS else best_scan
        if points.size > _SMALL_DATA:
            self._index(self._default, n_jobs)

    def search(self, queries: Points, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        return self.choose(queries, request, n_jobs).search(queries, request, n_jobs)

    def choose(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Index:
        """The index that will answer this request."""
        if len(queries) * (self.points.size + 8 * len(self.points)) < _TINY_JOB and not self._built:
            return Exhaustive(self.points, self.metric)
        size_class = min(request.k, len(self.points)).bit_length() // 2
        with self._lock:
            self._queries_seen += len(queries)
            if size_class not in self._chosen and self._trial_is_due():
                stride = -(-len(queries) // _PILOT_QUERIES)
                pilot = replace(request.part(slice(None, None, stride)), allowance=Allowance())
                self._chosen[size_class] = self._trial(queries[::stride], pilot, n_jobs)
                self._built = {kind: index for kind, index in self._built.items() if kind in self._chosen.values()}
            return self._index(self._chosen.get(size_class) or next(iter(self._built), self._default), n_jobs)

    def _index(self, kind: _Kind, n_jobs: int | None) -> BlockIndex:
        if kind not in self._built:
            self._built[kind] = kind(self.points, self.metric, self._embedding, n_jobs)
        return self._built[kind]

    def _trial_is_due(self) -> bool:
        rows, width = len(self.points), self._embedding.width
        if self._default is KDTree or rows < _FEWEST_TREE_ROWS:
            return False
        building = rows * (6 * math.log2(rows / LEAF) + 3 * width)
        return self._queries_seen * scan_cost(rows, width) > max(1.5 * building, 1e7)

    def _trial(self, pilot: AnyArray, request: Request, n_jobs: int | None) -> _Kind:
        if KDTree not in self._built and self._projected_share(pilot, request, n_jobs) > _HOPELESS_SHARE:
            return best_scan
        scan_time = _seconds(self._index(best_scan, n_jobs), pilot, request)
        if best_scan not in self._chosen.values():
            del self._built[best_scan]  # Holding both at once would take a third copy of the data.
        return KDTree if _seconds(self._index(KDTree, n_jobs), pilot, request) < scan_time else best_scan

    def _projected_share(self, pilot: AnyArray, request: Request, n_jobs: int | None) -> float:
        """The share of all rows that a tree would visit, from trees over ever larger samples."""
        rows, shares = len(self.points), []
        for stride in sorted({max(8, rows // 2048), max(8, rows // 16384), 8}, reverse=True):
            sample = self.points[::stride].copy()
            tree = KDTree(sample, self.metric, self._embedding, n_jobs)
            tree.search(pilot, request, 1)
            shares.append((stride, tree.visited_leaves * LEAF / len(pilot) / len(sample)))
            if len(sample) >= 2000 and shares[-1][1] > 0.98:
                return 1.0
            if shares[-1][1] < _HOPELESS_SHARE / 4:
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
