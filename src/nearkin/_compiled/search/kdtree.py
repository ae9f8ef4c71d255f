"""An implicit KD-tree with full leaves, searched from the query's own leaf upwards, eight bounding boxes at a time.

Leaves are numbered left to right. The split between leaves ``m - 1`` and ``m`` is stored at ``m``, and every aligned
run of 2**h leaves is a subtree. So eight aligned neighbours of one level are the children of one box of the next.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.search.candidates import Candidates, offer, settle
from nearkin._compiled.search.panels import ABSOLUTES, SQUARES
from nearkin._compiled.search.selection import select
from nearkin._compiled.simd import (
    Lanes,
    any_at_most,
    at_most,
    element,
    greater,
    lesser,
    load,
    magnitude,
    multiply_add,
    prefetch,
    store,
    trailing_zeros,
    zeros,
)

LEAF = 32
FAN = 8
_SAMPLE = 16


class Tree(NamedTuple):
    """``boxes[group, column]`` holds eight lows, then eight highs. Level h starts at group ``levels[h]``."""

    leaves: FloatArray
    rows: IntArray
    boxes: FloatArray
    levels: IntArray


@compiled()
def split_subtrees(
    points: AnyArray,
    scale: FloatArray,
    rows: IntArray,
    keys: FloatArray,
    first: int,
    size: int,
    smallest: int,
    axes: IntArray,
    cuts: FloatArray,
) -> None:
    """Split the ``size`` leaves from ``first`` along their widest column, down to subtrees of ``smallest`` leaves."""
    width, last = points.shape[1], first + size
    while size > smallest:
        for leaf in range(first, last, size):
            middle = leaf + size // 2
            low, high = leaf * LEAF, min((leaf + size) * LEAF, len(rows))
            if middle * LEAF >= high:
                break
            axis, widest, stride = 0, -1.0, (high - low) // _SAMPLE
            for j in range(width):
                origin, gaps, squares = 0.0 + element(points, np.int64(rows[low]) * width + j), 0.0, 0.0
                for sample in range(1, _SAMPLE):
                    row = np.int64(element(rows, low + sample * stride))
                    gap = (element(points, row * width + j) - origin) * scale[j]
                    gaps, squares = gaps + gap, squares + gap * gap
                spread = squares - gaps * gaps / _SAMPLE
                if spread > widest:
                    axis, widest = j, spread
            for i in range(np.uint64(low), np.uint64(high)):
                keys[i] = element(points, np.int64(rows[i]) * width + axis)
            select(keys, rows, low, high, middle * LEAF)
            axes[middle], cuts[middle] = axis, keys[middle * LEAF]
        size //= 2


@compiled()
def bound_leaves(leaves: FloatArray, lows: FloatArray, highs: FloatArray) -> None:
    """The least and greatest coordinate of each leaf, ignoring the NaN that pads the last."""
    count, width, _ = leaves.shape
    for i in range(count * width):
        low = high = zeros(leaves, 1) + element(leaves, i * LEAF)
        for lane in range(1, LEAF):
            value = load(leaves, i * LEAF + lane, 1)
            low, high = lesser(value, low), greater(value, high)
        store(lows, i, low)
        store(highs, i, high)


@compiled()
def find_leaves(axes: IntArray, cuts: FloatArray, queries: FloatArray, leaves: IntArray) -> None:
    """Descend to each query's leaf. ``leaves`` starts at zero; ``cuts`` is NaN where there is no split."""
    width = queries.shape[1]
    for first in range(0, len(leaves), 64):
        half = len(cuts) // 2
        while half:  # Many queries per level let their cache misses overlap.
            for q in range(first, min(first + 64, len(leaves))):
                middle = element(leaves, q) + half
                right = element(queries, q * width + element(axes, middle)) >= element(cuts, middle)
                leaves[q] = middle - half * (not right)
            half //= 2


@compiled()
def order_by_leaf(leaves: IntArray, ends: IntArray, order: IntArray) -> None:
    """A counting sort. ``ends`` starts at zero and is one longer than the number of leaves."""
    for leaf in leaves:
        ends[leaf + 1] += 1
    for leaf in range(1, len(ends)):
        ends[leaf] += ends[leaf - 1]
    for q in range(len(leaves)):
        order[ends[leaves[q]]] = q
        ends[leaves[q]] += 1


@subroutine(inline=True)
def _add_gaps(norm: int, totals: Lanes, gaps: Lanes) -> Lanes:
    if norm == SQUARES:
        return multiply_add(gaps, gaps, totals)
    if norm == ABSOLUTES:
        return totals + magnitude(gaps)
    return greater(totals, magnitude(gaps))


@subroutine(inline=True)
def _to_rows(norm: int, leaves: FloatArray, leaf: int, queries: FloatArray, q: int) -> Lanes:
    totals, width = zeros(queries, LEAF), queries.shape[1]
    for j in range(width):
        coordinate = element(queries, q * width + j) - zeros(queries, LEAF)
        totals = _add_gaps(norm, totals, load(leaves, (leaf * width + j) * LEAF, LEAF) - coordinate)
    return totals


@subroutine(inline=True)
def _to_boxes(norm: int, boxes: FloatArray, group: int, queries: FloatArray, q: int) -> Lanes:
    bounds, width = zeros(queries, FAN), queries.shape[1]
    for j in range(width):
        at, coordinate = (group * width + j) * 2 * FAN, element(queries, q * width + j) - zeros(queries, FAN)
        below, above = load(boxes, at, FAN) - coordinate, coordinate - load(boxes, at + FAN, FAN)
        bounds = _add_gaps(norm, bounds, greater(0.0, greater(below, above)))
    return bounds


@subroutine(inline=True)
def _fetch_leaf(leaves: FloatArray, rows: IntArray, leaf: int) -> None:
    width = leaves.shape[1]
    for line in range(0, min(width, 8) * LEAF, 64 // leaves.itemsize):
        prefetch(leaves, leaf * width * LEAF + line)
    prefetch(rows, leaf * LEAF)
    prefetch(rows, leaf * LEAF + LEAF - 1)


@compiled()
def search_tree(
    norm: int,
    tree: Tree,
    queries: FloatArray,
    homes: IntArray,
    spill: FloatArray,
    stack_bounds: FloatArray,
    stack_boxes: IntArray,
    found: Candidates,
) -> int:
    """Offer each query the rows that pass its limit. Returns the number of leaves visited.

    A stack entry is ``16 * box + level``. Only a strictly worse bound prunes, so ties survive.
    Gaps are taken in the queries' precision, which may be higher than the tree's.
    """
    leaves, rows, boxes, levels = tree
    visited = 0
    for q in range(len(queries)):
        limit, own, climbed = element(found.limits, q), element(homes, q), 0
        stack_bounds[0], stack_boxes[0], depth = -math.inf, own * 16, 1
        following = element(homes, min(q + 1, len(queries) - 1))
        if following != own:
            _fetch_leaf(leaves, rows, following)
            for line in range(0, min(boxes.shape[1], 8) * 2 * FAN, 8):
                prefetch(boxes, following // FAN * boxes.shape[1] * 2 * FAN + line)
        while depth or climbed < len(levels):
            if depth:
                depth -= 1
                if element(stack_bounds, depth) > limit:
                    continue
                group, level, others = element(stack_boxes, depth) >> 4, (element(stack_boxes, depth) & 15) - 1, -1
            else:  # The subtree around the query is done: go on to its siblings.
                group, level, others = own // FAN, climbed, ~(1 << own % FAN)
                own, climbed = group, climbed + 1
                if climbed <= 3:
                    limit = settle(found, q)
            if level < 0:
                visited += 1
                if norm == SQUARES:  # With a constant norm, the commonest case has no test within its loop.
                    totals = _to_rows(SQUARES, leaves, group, queries, q)
                else:
                    totals = _to_rows(norm, leaves, group, queries, q)
                if not any_at_most(totals, limit):
                    continue
                lanes = at_most(totals, limit)
                store(spill, 0, totals)
                while lanes:
                    lane = trailing_zeros(lanes)
                    limit = offer(found, q, element(spill, lane), element(rows, group * LEAF + lane))
                    lanes &= (lanes - 1) & at_most(load(spill, 0, LEAF), limit)
                continue
            if norm == SQUARES:
                bounds = _to_boxes(SQUARES, boxes, element(levels, level) + group, queries, q)
            else:
                bounds = _to_boxes(norm, boxes, element(levels, level) + group, queries, q)
            lanes, floor = at_most(bounds, limit) & others, depth
            store(spill, 0, bounds)
            while lanes:  # The nearest box ends on top.
                lane = trailing_zeros(lanes)
                lanes &= lanes - 1
                bound, slot = element(spill, lane), depth
                while slot > floor and element(stack_bounds, slot - 1) < bound:
                    stack_bounds[slot] = element(stack_bounds, slot - 1)
                    stack_boxes[slot] = element(stack_boxes, slot - 1)
                    slot -= 1
                stack_bounds[slot], stack_boxes[slot] = bound, (group * FAN + lane) * 16 + level
                depth += 1
                if level == 0:
                    _fetch_leaf(leaves, rows, group * FAN + lane)
        settle(found, q)
    return visited
