"""Weigh ragged neighbour lists, and combine their targets.

Sums carry their rounding errors along, so that the order of tied rows does not show in a result.
"""

import math

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.arithmetic import exact_sum
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.kernels import UNIFORM, kernel_value

INVERSE_POWER = -1
# Totals this close, relatively, differ by rounding alone.
_ROUNDING = 2.0**-44


@subroutine(inline=True)
def _add(total: float, lost: float, term: float) -> tuple[float, float]:
    total, error = exact_sum(total, term)
    return total, lost + error


@compiled()
def sum_groups(starts: IntArray, values: FloatArray, sums: FloatArray) -> None:
    """Sum the rows of ``values`` from each start to the next."""
    for group in range(len(sums)):
        for column in range(values.shape[1]):
            total = lost = 0.0
            for row in range(starts[group], starts[group + 1]):
                total, lost = _add(total, lost, values[row, column])
            sums[group, column] = total + lost


@compiled()
def share_places(
    k: int,
    radius: float,
    fair: bool,
    starts: IntArray,
    distances: FloatArray,
    counts: IntArray,
    ends: IntArray,
    shares: FloatArray,
    bandwidths: FloatArray,
) -> None:
    """Give out k places within a radius: one to each row, but rows at the k-th distance share those that remain.

    Writes where each query's voters end, the share of each of their rows, and the distance to row k + 1.
    """
    for q in range(len(ends)):
        entry, stop, taken, beyond = starts[q], starts[q + 1], 0, False
        while entry < stop and taken < k and distances[entry] <= radius and distances[entry] < math.inf:
            end, tied = entry + 1, counts[entry]
            while fair and end < stop and distances[end] == distances[entry]:
                end, tied = end + 1, tied + counts[end]
            share = 1.0 if tied <= k - taken else (k - taken) / tied
            for each in range(entry, end):
                shares[each] = share
            entry, taken, beyond = end, taken + tied, share < 1
        ends[q] = entry
        if beyond:
            bandwidths[q] = distances[entry - 1]
        elif entry < stop and distances[entry] < math.inf:
            bandwidths[q] = distances[entry]
        else:  # There is no further row: suppose it as far beyond the last as the rows are apart on average.
            bandwidths[q] = distances[entry - 1] * (1 + 1 / taken) if taken else 0.0


@compiled()
def weigh(
    rule: int,
    power: float,
    starts: IntArray,
    ends: IntArray,
    distances: FloatArray,
    shares: FloatArray,
    row_weights: FloatArray,
    bandwidths: FloatArray,
    weights: FloatArray,
) -> None:
    """Weight = share x row weight x K(distance), for a kernel or for ``INVERSE_POWER``."""
    for q in range(len(ends)):
        nearest, total = -1.0, 0.0
        for entry in range(starts[q], ends[q]):
            weight, distance = shares[entry] * row_weights[entry], distances[entry]
            if weight > 0 and rule == INVERSE_POWER:
                # Ratios to the nearest cannot overflow, and rows that coincide with the query take all.
                nearest = distance if nearest < 0 else nearest
                ratio = nearest / distance if distance > 0 else 1.0
                weight *= ratio if power == 1 else ratio * ratio if power == 2 else math.pow(ratio, power)
            elif weight > 0 and rule != UNIFORM and distance > 0:
                weight *= kernel_value(rule, distance / bandwidths[q])
            weights[entry] = weight
            total += weight
        if total == 0:  # All lie on the kernel's edge, so none is nearer than another.
            for entry in range(starts[q], ends[q]):
                weights[entry] = shares[entry] * row_weights[entry]


@compiled()
def weighted_means(
    starts: IntArray, ends: IntArray, weights: FloatArray, targets: FloatArray, means: FloatArray
) -> None:
    """Each query's weighted mean of each output; NaN where there is no weight."""
    for q in range(len(ends)):
        total = total_lost = 0.0
        for entry in range(starts[q], ends[q]):
            total, total_lost = _add(total, total_lost, weights[entry])
        # A power of two that brings the total below 1 rounds nothing, and keeps the products in range.
        scale = math.ldexp(1.0, min(-math.frexp(total)[1], 1000))
        for output in range(targets.shape[1]):
            result = lost = 0.0
            for entry in range(starts[q], ends[q]):
                result, lost = _add(result, lost, weights[entry] * scale * targets[entry, output])
            means[q, output] = (result + lost) / ((total + total_lost) * scale)


@compiled()
def count_votes(
    starts: IntArray,
    ends: IntArray,
    weights: FloatArray,
    labels: IntArray,
    distances: FloatArray,
    shares: FloatArray,
    counts: IntArray,
    fair: bool,
    class_sizes: IntArray,
    own_labels: IntArray,
    lost: FloatArray,
    probabilities: FloatArray,
) -> None:
    """Fill ``probabilities`` with each class's share of the weight, if any. It and ``lost`` start at zero.

    A fair tie goes to the class whose voters are nearer on average, then to the larger (without the query's own row,
    if ``own_labels[q]`` is not -1), then to the lowest. The winner is lifted one step, so that it is the arg-max.
    """
    for q in range(len(ends)):
        first, end, total, most = starts[q], ends[q], 0.0, 0.0
        for entry in range(first, end):
            label = labels[entry]
            probabilities[q, label], lost[label] = _add(probabilities[q, label], lost[label], weights[entry])
        for label in range(len(class_sizes)):
            probabilities[q, label], lost[label] = probabilities[q, label] + lost[label], 0.0
            total, most = total + probabilities[q, label], max(most, probabilities[q, label])
        if total == 0:
            continue
        winner, leaders = 0, 0
        for label in range(len(class_sizes)):
            if probabilities[q, label] >= most * (1 - _ROUNDING):
                probabilities[q, label] = most
                winner, leaders = winner if leaders else label, leaders + 1
            probabilities[q, label] /= total
        if leaders == 1 or not fair:
            continue
        lead, least_mean, largest = most / total, math.inf, -1
        for label in range(winner, len(class_sizes)):
            if probabilities[q, label] == lead:
                places = summed = 0.0
                for entry in range(first, end):
                    if labels[entry] == label and weights[entry] > 0:
                        places += shares[entry] * counts[entry]
                        summed += shares[entry] * counts[entry] * distances[entry]
                mean, size = summed / places, class_sizes[label] - (label == own_labels[q])
                rounding = math.copysign(_ROUNDING, least_mean)
                if mean < least_mean * (1 - rounding) or (mean <= least_mean * (1 + rounding) and size > largest):
                    winner, least_mean, largest = label, mean, size
        probabilities[q, winner] = lead * (1 + 2.0**-52)
