"""The inner loops of a table model's first guess: walking decision trees, and summing radial basis functions.

Every row is computed in a fixed order, so its score does not depend on the other rows of its batch.
"""

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine

# With fewer rows than this, it is quicker to follow each row's own path than to visit every node.
_FEWEST_ROWS_SWEPT = 24


@compiled()
def add_tree_scores(
    columns: AnyArray,
    roots: AnyArray,
    outputs: IntArray,
    splits: AnyArray,
    thresholds: AnyArray,
    children: AnyArray,
    values: AnyArray,
    nodes: AnyArray,
    scores: FloatArray,
) -> None:
    """Add the leaf that each row reaches in each tree to the tree's output.

    ``columns`` has the shape (inputs, rows), and ``nodes`` has room for a node per row. Many rows are moved by a sweep
    over a tree's nodes, parents first. At each node one loop passes all the rows, and the CPU takes eight at a time.
    """
    rows = columns.shape[1]
    previous_root = np.int64(-1)
    for tree in range(len(roots)):
        root = np.int64(roots[tree])
        for row in range(rows):
            nodes[row] = root
        if rows < _FEWEST_ROWS_SWEPT:
            for row in range(rows):
                while children[nodes[row], 0] != nodes[row]:
                    at = nodes[row]
                    nodes[row] = children[at, np.uint32(columns[splits[at], row] > thresholds[at])]
        else:
            for node in range(root, previous_root, -1):
                if children[node, 0] != node:
                    _pass_node(columns[splits[node]], thresholds[node], np.uint32(node), children[node], nodes)
        for row in range(rows):
            scores[row, outputs[tree]] += values[nodes[row]]
        previous_root = root


@subroutine(inline=True)
def _pass_node(column: AnyArray, threshold: float, node: np.uint32, children: AnyArray, nodes: AnyArray) -> None:
    """Move the rows that are at this node on to its children.

    The compiler vectorises this loop only if it has no branch, so masks of all ones or all zeros make the choices.
    """
    to_left, to_right = np.uint32(node ^ children[0]), np.uint32(children[0] ^ children[1])
    for row in range(len(column)):
        is_here = np.uint32(-np.uint32(nodes[row] == node))
        is_above = np.uint32(-np.uint32(column[row] > threshold))
        nodes[row] ^= np.uint32(is_here & np.uint32(to_left ^ np.uint32(is_above & to_right)))


@compiled(reorder_sums=True)
def add_network_scores(
    inputs: AnyArray,
    chosen: IntArray,
    projection: AnyArray,
    centres: AnyArray,
    floor: float,
    coefficients: FloatArray,
    slopes: FloatArray,
    point: AnyArray,
    units: AnyArray,
    scores: FloatArray,
) -> None:
    """Add sum(coefficients x sqrt(distance² + floor)) + sum(slopes x chosen inputs) to each row's scores.

    ``centres`` has a row for each axis of the ``projection``, and their number is a multiple of four. ``point`` and
    ``units`` have room for an entry per axis and per centre.
    """
    for row in range(len(inputs)):
        for axis in range(len(point)):
            point[axis] = 0
        for position in range(len(chosen)):
            value = inputs[row, chosen[position]]
            for axis in range(len(point)):
                point[axis] += value * projection[position, axis]

        for centre in range(len(units)):
            units[centre] = floor
        for axis in range(0, len(point), 4):
            a, b, c, d = point[axis], point[axis + 1], point[axis + 2], point[axis + 3]
            first, second, third, fourth = centres[axis], centres[axis + 1], centres[axis + 2], centres[axis + 3]
            for centre in range(len(units)):
                e, f, g, h = a - first[centre], b - second[centre], c - third[centre], d - fourth[centre]
                units[centre] += e * e + f * f + g * g + h * h
        for centre in range(len(units)):
            units[centre] = np.sqrt(units[centre])

        for output in range(scores.shape[1]):
            radial = linear = 0.0
            for centre in range(len(units)):
                radial += coefficients[output, centre] * units[centre]
            for position in range(len(chosen)):
                linear += slopes[output, position] * inputs[row, chosen[position]]
            scores[row, output] += radial + linear
