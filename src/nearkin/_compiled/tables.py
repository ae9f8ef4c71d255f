"""The inner loops of the table models: differences part by part, and local linear fits with a ridge."""

import math

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled


@compiled()
def add_part_scores(
    queries: FloatArray, instances: FloatArray, rows: IntArray, owners: IntArray, p: int, scores: FloatArray
) -> None:
    """Add to ``scores[q, j, part]`` that part's |difference|^p between query q and instance ``rows[q, j]``."""
    for q in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            row = rows[q, j]
            for column in range(len(owners)):
                gap = queries[q, column] - instances[row, column]
                scores[q, j, owners[column]] += abs(gap) if p == 1 else gap * gap


@compiled(reorder_sums=True)
def fit_planes(
    starts: IntArray,
    rows: IntArray,
    instances: FloatArray,
    queries: FloatArray,
    votes: FloatArray,
    targets: FloatArray,
    ridges: FloatArray,
    spare: FloatArray,
    factor: FloatArray,
    solved: FloatArray,
    tilts: FloatArray,
    residuals: FloatArray,
) -> None:
    """For each query's list, minimise sum(votes x residual²) + sum(ridges x slope²). Its ``votes`` sum to one.

    An entry's influence on the plane's height at the query is ``votes * (1 + tilts)``. ``solved[q]`` receives the
    slopes, then the query's offset from the list's centre under the inverse scatter. ``spare`` has a row per coordinate
    and two more, as long as the longest list; ``factor`` is square with as many rows.
    """
    width = len(ridges)
    for q in range(len(starts) - 1):
        first, count = starts[q], starts[q + 1] - starts[q]
        own_votes, weighted = votes[first : first + count], spare[width + 1]
        for j in range(count):
            for a in range(width):
                spare[a, j] = instances[rows[first + j], a] - queries[q, a]
            spare[width, j] = targets[first + j]

        # The scatter of the centred coordinates and targets; and as a last row, the query's offset.
        for a in range(width + 1):
            mean = 0.0
            for j in range(count):
                mean += own_votes[j] * spare[a, j]
            for j in range(count):
                spare[a, j] -= mean
                weighted[j] = own_votes[j] * spare[a, j]
            factor[width + 1, a] = -mean
            for b in range(a + 1):
                total = 0.0
                for j in range(count):
                    total += weighted[j] * spare[b, j]
                factor[a, b] = total

        # Cholesky's elimination, which carries the two right-hand sides along.
        for b in range(width):
            floor, inverse = ridges[b] + 1e-12 * factor[b, b], 0.0
            for a in range(b, width + 2):
                total = factor[a, b]
                for c in range(b):
                    total -= factor[a, c] * factor[b, c]
                if a == b:
                    inverse = 1 / math.sqrt(max(total, 0.0) + floor)
                factor[a, b] = inverse if a == b else total * inverse
        for side in range(2):
            for a in range(width - 1, -1, -1):
                total = factor[width + side, a]
                for c in range(a + 1, width):
                    total -= factor[c, a] * solved[q, side, c]
                solved[q, side, a] = total * factor[a, a]

        for j in range(count):
            weighted[j] = 0.0
        for a in range(width):
            slope, lean = solved[q, 0, a], solved[q, 1, a]
            for j in range(count):
                spare[width, j] -= slope * spare[a, j]
                weighted[j] += lean * spare[a, j]
        for j in range(count):
            residuals[first + j], tilts[first + j] = spare[width, j], weighted[j]
