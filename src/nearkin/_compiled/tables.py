"""The inner loops of a table model's first guess: walking decision trees, and summing radial basis functions.

Every row is computed in a fixed order, so its score does not depend on the other rows of its batch.
"""

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.jit import compiled


@compiled()
def add_tree_scores(
    inputs: AnyArray,
    roots: AnyArray,
    outputs: IntArray,
    splits: AnyArray,
    thresholds: AnyArray,
    children: AnyArray,
    values: AnyArray,
    nodes: AnyArray,
    scores: FloatArray,
) -> None:
    """Add the leaf that each row reaches in each tree to the tree's output. ``nodes`` has room for a node per row.

    A leaf is its own child, so all rows can take each step together. That needs no branch which the CPU could
    mispredict, and lets it overlap the rows' loads.
    """
    for tree in range(len(roots)):
        for row in range(len(inputs)):
            nodes[row] = roots[tree]
        moved = np.uint32(1)
        while moved:
            moved = np.uint32(0)
            for row in range(len(inputs)):
                node = nodes[row]
                child = children[node, np.uint32(inputs[row, splits[node]] > thresholds[node])]
                moved |= child ^ node
                nodes[row] = child
        for row in range(len(inputs)):
            scores[row, outputs[tree]] += values[nodes[row]]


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
