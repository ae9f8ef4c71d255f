"""The KD-tree index."""

import math
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.kdtree import (
    FAN,
    LEAF,
    Tree,
    bound_leaves,
    find_leaves,
    order_by_leaf,
    search_tree,
    split_subtrees,
)
from nearkin.search.embedding import Embedding, aligned_empty
from nearkin.search.metric import Metric, as_float64, read_only
from nearkin.search.neighborhoods import Request
from nearkin.search.screen import Margin, ScreenedIndex
from nearkin.search.threads import blocks, run

# Subtrees of this many leaves fit the cache, and are built as one task.
_TASK_LEAVES = 1024
# From this width on, reading the leaves takes most of a search.
_WIDE = 5


class Splits:
    """The tree's cuts. Making them reorders ``rows``, so that each run of ``LEAF`` rows is a leaf."""

    def __init__(self, coordinates: AnyArray, scale: FloatArray, rows: IntArray, n_jobs: int | None) -> None:
        leaves = -(-len(rows) // LEAF)
        size = 1 << (leaves - 1).bit_length()
        self._axes, self._cuts = np.zeros(size, np.int32), np.full(size, np.nan)
        coordinates, keys = read_only(coordinates), np.empty(len(rows), np.promote_types(coordinates.dtype, np.float32))
        while size > 1:
            smallest = size // 2 if size > _TASK_LEAVES else 1

            def split(first: int, size: int = size, smallest: int = smallest) -> None:
                split_subtrees(coordinates, scale, rows, keys, first, size, smallest, self._axes, self._cuts)

            run(split, range(0, leaves, size), n_jobs)
            size = smallest

    def leaves_of(self, coordinates: AnyArray) -> IntArray:
        leaves = np.zeros(len(coordinates), np.int64)
        find_leaves(self._axes, self._cuts, as_float64(coordinates), leaves)
        return leaves

    def order_of(self, leaves: IntArray) -> IntArray:
        """The order that sorts ``leaves``."""
        order = np.empty(len(leaves), np.int64)
        order_by_leaf(leaves, np.zeros(len(self._axes) + 1, np.int64), order)
        return order


class TreeIndex(ScreenedIndex):
    """Best where the data has few independent directions, however many columns it has."""

    def __init__(self, points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> None:
        super().__init__(points, metric)
        self._embedding, self.loose = embedding, embedding.loose
        self.largest_cell = math.inf if embedding.is_lifted else embedding.largest_cell
        rows = np.arange(-(-len(points) // LEAF) * LEAF, dtype=np.int32)
        rows[len(points) :] = -1
        self._splits = Splits(embedding.lift(points), embedding.scale, rows[: len(points)], n_jobs)
        for dtype in _precisions_for(points, embedding):
            panels = embedding.pack(points, rows, LEAF, dtype, n_jobs)
            lows, highs = np.empty((2, *panels.shape[:2]), panels.dtype)
            bound_leaves(panels, lows, highs)
            if _are_resolved(lows, highs):
                break
        self._tree, self._dtype = Tree(panels, rows, *_nested_boxes(lows, highs)), panels.dtype
        corner = np.maximum(-lows.T.copy().min(axis=1), highs.T.copy().max(axis=1))
        self._radius = float(embedding.norms(corner[None])[0])
        # Tasks stay short even if nothing can be pruned.
        self._worst_cost = len(points) * (embedding.width + 4) * (4 if self.loose else 0.2)
        self.query_cost = min(self._worst_cost, 250 * 1.7 ** min(embedding.width, 40))
        self.visited_leaves = 0
        self.largest_block = 4096 if embedding.width < _WIDE else 1024

    def visiting_order(self, queries: AnyArray, n_jobs: int | None) -> IntArray:
        spans = blocks(len(queries), 2**18 // self._embedding.width + 1, n_jobs, 4096)
        return self._splits.order_of(np.concatenate(run(lambda span: self._homes(queries[span]), spans, n_jobs)))

    def _homes(self, queries: AnyArray) -> IntArray:
        return self._splits.leaves_of(self._embedding.lift(queries))

    def prepare(self, queries: AnyArray) -> tuple[AnyArray, Margin]:
        vectors, norms = self._embedding.queries(queries, np.float64)
        margin, dtype = self._embedding.margin(norms, self._dtype), self._dtype
        if (far := norms > 2 * self._radius).any():
            margin = margin.fixed_at(far, self._embedding.far_error(norms, self._radius, self._dtype))
            dtype = dtype if np.isinf(norms[far]).all() else vectors.dtype
        prepared = np.empty(len(vectors), [("vector", dtype, vectors.shape[1:]), ("home", np.int64)])
        prepared["vector"], prepared["home"] = vectors, self._homes(queries)
        return prepared, margin

    def scores(self, distances: FloatArray) -> FloatArray:
        return self._embedding.scores(distances)

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        depth = FAN * (len(self._tree.levels) + 1)
        vectors, homes = prepared["vector"].copy(), prepared["home"].copy()
        scratch = np.empty(LEAF, vectors.dtype), np.empty(depth), np.empty(depth, np.int64)
        self.visited_leaves += search_tree(self._embedding.norm, self._tree, vectors, homes, *scratch, found)


def _precisions_for(points: AnyArray, embedding: Embedding) -> tuple[Any, ...]:
    """Those to try. Float64 data may have detail that float32 would blur, such as metres on a world map."""
    if embedding.is_dwarfed(points) or (points.dtype == np.float64 and embedding.width < _WIDE):
        return (np.float64,)
    return (np.float32, np.float64) if points.dtype == np.float64 else (np.float32,)


def _are_resolved(lows: FloatArray, highs: FloatArray) -> bool:
    """Whether nearly all leaves are far larger than float32's margin where they lie."""
    some = slice(None, None, len(lows) // 1024 + 1)
    sizes, places = (highs[some] - lows[some]).max(axis=1), np.abs(lows[some]).max(axis=1)
    return bool((sizes < 2.0**-9 * places + 2.0**-40).mean() < 0.01)


def _nested_boxes(lows: FloatArray, highs: FloatArray) -> tuple[FloatArray, IntArray]:
    """The bounding boxes of all levels, in groups of eight siblings, and the first group of each level."""
    groups = []
    while len(lows) > 1:
        sides: FloatArray = np.full((2, -(-len(lows) // FAN) * FAN, lows.shape[1]), np.nan, lows.dtype)
        sides[0, : len(lows)], sides[1, : len(lows)] = lows, highs
        sides = sides.reshape(2, -1, FAN, lows.shape[1])
        groups.append(sides.transpose(1, 3, 0, 2))
        lows, highs = np.fmin.reduce(sides[0], axis=1), np.fmax.reduce(sides[1], axis=1)
    starts = np.cumsum([0, *map(len, groups)])
    boxes = aligned_empty((starts[-1], lows.shape[1], 2, FAN), lows.dtype)
    for start, group in zip(starts, groups, strict=False):
        boxes[start : start + len(group)] = group
    return boxes, starts[:-1].copy()
