"""A binary tree of sites, in which a query finds its nearest sites and, farther out, groups that stand for many.

With n sites, nodes 0 to n - 1 are the sites, and the later nodes are groups. Node n is the root, and the two parts of
group g are ``children[g - n]``. The members of a node are ``order[starts[node] : starts[node] + sizes[node]]``.
"""

import math

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine

# A query lies in a gap if this many nodes are at most this many times as far from it as the nearest one.
_GAP_NODES = 8
_GAP_RATIO = 1.4


@compiled()
def split_sites(points: FloatArray, order: IntArray, starts: IntArray, sizes: IntArray, children: IntArray) -> None:
    """Build the tree by cutting each group's box in half along its longest side, which keeps a cluster together."""
    count = len(points)
    starts[count], sizes[count], made = 0, count, count + 1
    for group in range(count, 2 * count - 1):
        start, end = starts[group], starts[group] + sizes[group]
        middle = _partition(points, order, start, end)
        for side in range(2):
            first, size = (start, middle - start) if side == 0 else (middle, end - middle)
            node = order[first] if size == 1 else made
            made += size > 1
            starts[node], sizes[node], children[group - count, side] = first, size, node


@subroutine()
def _partition(points: FloatArray, order: IntArray, start: int, end: int) -> int:
    """Move the sites of the box's lower half to the front, and return where the others begin."""
    axis, longest, cut = 0, 0.0, 0.0
    for column in range(points.shape[1]):
        low, high = math.inf, -math.inf
        for at in range(start, end):
            low, high = min(low, points[order[at], column]), max(high, points[order[at], column])
        if high - low > longest:
            axis, longest, cut = column, high - low, (low + high) / 2
    middle = start
    for at in range(start, end):
        if points[order[at], axis] < cut:
            order[at], order[middle] = order[middle], order[at]
            middle += 1
    # Sites at one place may be parted anywhere.
    return middle if start < middle < end else (start + end) // 2


@compiled()
def summarise_groups(
    order: IntArray, starts: IntArray, sizes: IntArray, width: int, means: FloatArray, radii: FloatArray
) -> None:
    """Fill the groups' rows of ``means`` from those of the sites, whose first ``width`` columns are coordinates.

    A node's two ``radii`` are the greatest and the root mean square distance of its members from their mean.
    """
    for group in range(len(order), len(means)):
        members = order[starts[group] : starts[group] + sizes[group]]
        for site in members:
            for column in range(means.shape[1]):
                means[group, column] += means[site, column] / len(members)
        greatest, total = 0.0, 0.0
        for site in members:
            square = 0.0
            for column in range(width):
                square += (means[site, column] - means[group, column]) ** 2
            greatest, total = max(greatest, square), total + square
        radii[group, 0], radii[group, 1] = math.sqrt(greatest), math.sqrt(total / len(members))


@compiled(allocates=True)
def gather_nodes(
    nodes: FloatArray,
    children: IntArray,
    queries: FloatArray,
    skipped: IntArray,
    holes: FloatArray,
    usual: int,
    found: IntArray,
    counts: IntArray,
) -> None:
    """Fill each row of ``found`` with the nearest nodes that are sites or count as one, and ``counts`` with how many.

    A row of ``nodes`` holds the coordinates, the greatest radius, and the distance beyond which the node counts as one.
    A query gets ``usual`` nodes or, in a gap, as many as ``found`` has room for. It sees neither its ``skipped`` site
    nor any site that is nearer than the radius of its hole.
    """
    sites = len(children) + 1
    keys, heap = np.empty(sites + 1), np.empty(sites + 1, dtype=np.int64)
    for query in range(len(queries)):
        point, strictness = queries[query], 1.0
        while True:
            count, wanted, nearest, has_groups = 0, usual, 0.0, False
            # An entry is a node that counts as one, or the complement of a group that must be opened.
            keys[0], heap[0], size = 0.0, ~sites, 1
            while size and count < wanted:
                key, entry = keys[0], heap[0]
                size -= 1
                _sift_down(keys, heap, size)
                if entry < 0:
                    for node in children[~entry - sites]:
                        distance, radius = _distance(nodes, node, point), nodes[node, len(point)]
                        if node == skipped[query] or distance + radius < holes[query]:
                            continue
                        is_far = distance > strictness * nodes[node, len(point) + 1]
                        if node < sites or (is_far and distance - radius > holes[query]):
                            _push(keys, heap, size, distance, node)
                        else:
                            _push(keys, heap, size, distance - radius, ~node)
                        size += 1
                    continue
                found[query, count] = entry
                count += 1
                has_groups |= entry >= sites
                if count == 1:
                    nearest = key
                elif count == _GAP_NODES and key < _GAP_RATIO * nearest:
                    wanted = found.shape[1]
            if count == wanted or not has_groups:
                break
            # The whole survey made too few nodes, so there is room for smaller groups.
            strictness *= 2
        counts[query] = count


@subroutine(inline=True)
def _distance(nodes: FloatArray, node: int, point: FloatArray) -> float:
    square = 0.0
    for column in range(len(point)):
        square += (nodes[node, column] - point[column]) ** 2
    return math.sqrt(square)


@subroutine(inline=True)
def _push(keys: FloatArray, heap: IntArray, size: int, key: float, entry: int) -> None:
    at = size
    while at and keys[(at - 1) >> 1] > key:
        parent = (at - 1) >> 1
        keys[at], heap[at], at = keys[parent], heap[parent], parent
    keys[at], heap[at] = key, entry


@subroutine(inline=True)
def _sift_down(keys: FloatArray, heap: IntArray, size: int) -> None:
    """Put the entry at position ``size`` in the place of the first."""
    key, entry, at = keys[size], heap[size], 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += keys[child + 1] < keys[child]
        if keys[child] >= key:
            break
        keys[at], heap[at], at = keys[child], heap[child], child
    keys[at], heap[at] = key, entry
