"""The KD-tree index."""

import math
from functools import partial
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

# A subtree of this many leaves fits the cache, and is built as one task.
_TASK_LEAVES = 1024
# From this width on, reading the leaves takes most of a search.
_WIDE = 5


class Splits:
    """The tree's cuts. Making them reorders ``rows`` in place, so that each run of ``LEAF`` rows is a leaf."""

    def __init__(self, coordinates: AnyArray, scale: FloatArray, rows: IntArray, n_jobs: int | None) -> None:
        leaves = math.ceil(len(rows) / LEAF)
        # The tree is laid out as if its number of leaves were the next power of two.
        size = 1 << (leaves - 1).bit_length()
        self._axes = np.zeros(size, np.int32)
        self._cuts = np.full(size, np.nan)
        keys = np.empty(len(rows), np.promote_types(coordinates.dtype, np.float32))
        coordinates = read_only(coordinates)

        def split(size: int, smallest: int, first: int) -> None:
            split_subtrees(coordinates, scale, rows, keys, first, size, smallest, self._axes, self._cuts)

        # Large subtrees are halved one level at a time, so that threads can share them. Small ones are split fully.
        while size > 1:
            smallest = size // 2 if size > _TASK_LEAVES else 1
            run(partial(split, size, smallest), range(0, leaves, size), n_jobs)
            size = smallest

    def leaves_of(self, coordinates: AnyArray) -> IntArray:
        """Find the leaf that each point falls into."""
        leaves = np.zeros(len(coordinates), np.int64)
        find_leaves(self._axes, self._cuts, as_float64(coordinates), leaves)
        return leaves

    def order_of(self, leaves: IntArray) -> IntArray:
        """Find the order that sorts ``leaves``."""
        order = np.empty(len(leaves), np.int64)
        order_by_leaf(leaves, np.zeros(len(self._axes) + 1, np.int64), order)
        return order


class TreeIndex(ScreenedIndex):
    """The best index where the data has few independent directions, however many columns it has."""

    def __init__(self, points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> None:
        super().__init__(points, metric)
        self._embedding = embedding
        self.loose = embedding.loose
        self.largest_cell = math.inf if embedding.is_lifted else embedding.largest_cell
        rows = np.arange(math.ceil(len(points) / LEAF) * LEAF, dtype=np.int32)
        rows[len(points) :] = -1
        self._splits = Splits(embedding.lift(points), embedding.scale, rows[: len(points)], n_jobs)
        for dtype in _precisions_to_try(points, embedding):
            leaves = embedding.pack(points, rows, LEAF, dtype, n_jobs)
            lows, highs = np.empty((2, *leaves.shape[:2]), leaves.dtype)
            bound_leaves(leaves, lows, highs)
            if _float32_resolves(lows, highs):
                break
        self._tree = Tree(leaves, rows, *_nested_boxes(lows, highs))
        self._dtype = leaves.dtype
        # NumPy reduces along a long, contiguous axis far more quickly.
        corner = np.maximum(-lows.T.copy().min(axis=1), highs.T.copy().max(axis=1))
        self._longest_row = float(embedding.norms(corner[None])[0])
        without_pruning = len(points) * (embedding.width + 4) * (4 if self.loose else 0.2)
        self.query_cost = min(without_pruning, 250 * 1.7 ** min(embedding.width, 40))
        self.largest_block = 4096 if embedding.width < _WIDE else 1024
        # A trial reads this to see how well the tree prunes.
        self.visited_leaves = 0

    def cost(self, queries: int, request: Request) -> float:
        """Under a filter, a query must pass over the refused rows to find k allowed ones."""
        allowed = request.filter.allowed
        rows_per_allowed = len(allowed) / (np.count_nonzero(allowed) + 1) if len(allowed) else 1
        return queries * self.query_cost * max(1, rows_per_allowed / 2)

    def visiting_order(self, queries: AnyArray, n_jobs: int | None) -> IntArray:
        spans = blocks(len(queries), 2**18 // self._embedding.width + 1, n_jobs, 4096)
        leaves = run(lambda span: self._own_leaves(queries[span]), spans, n_jobs)
        return self._splits.order_of(np.concatenate(leaves))

    def prepare(self, queries: AnyArray) -> tuple[AnyArray, Margin]:
        vectors, norms = self._embedding.queries(queries, np.float64)
        margin, dtype = self._embedding.margin(norms, self._dtype), self._dtype
        is_far = norms > 2 * self._longest_row
        if is_far.any():
            margin = margin.fixed_at(is_far, self._embedding.far_error(norms, self._longest_row, self._dtype))
            # That margin holds only for queries in float64.
            if np.isfinite(norms[is_far]).any():
                dtype = vectors.dtype
        prepared = np.empty(len(vectors), [("vector", dtype, vectors.shape[1:]), ("leaf", np.int64)])
        prepared["vector"] = vectors
        prepared["leaf"] = self._own_leaves(queries)
        return prepared, margin

    def scores(self, distances: FloatArray) -> FloatArray:
        return self._embedding.scores(distances)

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        vectors, leaves = prepared["vector"].copy(), prepared["leaf"].copy()
        stack_size = FAN * (len(self._tree.levels) + 1)
        scratch = np.empty(LEAF, vectors.dtype), np.empty(stack_size), np.empty(stack_size, np.int64)
        self.visited_leaves += search_tree(self._embedding.norm, self._tree, vectors, leaves, *scratch, found)

    def _own_leaves(self, queries: AnyArray) -> IntArray:
        return self._splits.leaves_of(self._embedding.lift(queries))


def _precisions_to_try(points: AnyArray, embedding: Embedding) -> tuple[Any, ...]:
    """Float32 leaves are read sooner, but may blur the detail of float64 data, such as metres on a world map."""
    if embedding.underflows_float32(points) or (points.dtype == np.float64 and embedding.width < _WIDE):
        return (np.float64,)
    return (np.float32, np.float64) if points.dtype == np.float64 else (np.float32,)


def _float32_resolves(lows: FloatArray, highs: FloatArray) -> bool:
    """Tell whether nearly all the leaves are far larger than float32's margin where they lie."""
    some = slice(None, None, len(lows) // 1024 + 1)
    sizes = (highs[some] - lows[some]).max(axis=1)
    offsets = np.abs(lows[some]).max(axis=1)
    return bool((sizes < 2.0**-9 * offsets + 2.0**-40).mean() < 0.01)


def _nested_boxes(lows: FloatArray, highs: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the bounding boxes of all levels, in groups of ``FAN`` siblings, and the first group of each level."""
    width = lows.shape[1]
    levels = []
    while len(lows) > 1:
        sides: FloatArray = np.full((2, math.ceil(len(lows) / FAN) * FAN, width), np.nan, lows.dtype)
        sides[0, : len(lows)] = lows
        sides[1, : len(lows)] = highs
        sides = sides.reshape(2, -1, FAN, width)
        levels.append(sides.transpose(1, 3, 0, 2))
        lows, highs = np.fmin.reduce(sides[0], axis=1), np.fmax.reduce(sides[1], axis=1)
    starts = np.cumsum([0, *map(len, levels)])
    boxes = aligned_empty((starts[-1], width, 2, FAN), lows.dtype)
    for start, level in zip(starts, levels, strict=False):
        boxes[start : start + len(level)] = level
    return boxes, starts[:-1].copy()
