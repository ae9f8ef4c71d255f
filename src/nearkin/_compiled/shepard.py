"""Shepard's sums over a run of rows. Each lane holds a query, so no query's sums depend on the others in its batch.

Queries come in groups, as ``queries[group, column, lane]``, and sums as ``sums[group, channel, lane]``.
"""

import math
import sys

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.arithmetic import ROUNDER, exp_of_minus, quick_log
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.simd import element, greater, lesser, load, magnitude, multiply_add, root, store, zeros

LANES = 8
TILE_ROWS = 128
# How a tile gets its scores. SQUARES and ARCS give squared distances; GIVEN reads them from ``queries``.
SQUARES, ABSOLUTES, LARGEST, ARCS, GIVEN = range(5)
FARTHEST = sys.float_info.max

_SINE_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(10, -1, -1))
# The squared angle over the squared chord, as a series in the squared chord.
_ANGLE_SERIES = tuple(2 / (n * n * math.comb(2 * n, n)) for n in range(17, 0, -1))


@subroutine(inline=True)
def _square(width: int, points: FloatArray, row: int, queries: FloatArray, at: int) -> FloatArray:
    gap = load(queries, at, LANES) - element(points, row * width)
    square = gap * gap
    for j in range(1, width):
        gap = load(queries, at + j * LANES, LANES) - element(points, row * width + j)
        square = multiply_add(gap, gap, square)
    return square


@subroutine(inline=True)
def _inverse_squares(
    width: int,
    weighted: bool,
    points: FloatArray,
    weights: FloatArray,
    products: FloatArray,
    queries: FloatArray,
    sums: FloatArray,
) -> None:
    for group in range(len(queries)):
        at, weight, value = group * width * LANES, zeros(sums, LANES), zeros(sums, LANES)
        for row in range(0, len(points) - 1, 2):
            # Division is the slowest step, so two rows share one: u / a + v / b = (u b + v a) / (a b).
            a, b = _square(width, points, row, queries, at), _square(width, points, row + 1, queries, at)
            inverse = 1.0 / (a * b)
            both = multiply_add(b, element(weights, row), a * element(weights, row + 1)) if weighted else a + b
            weight = multiply_add(both, inverse, weight)
            both = multiply_add(b, element(products, row), a * element(products, row + 1))
            value = multiply_add(both, inverse, value)
        for row in range(len(points) & -2, len(points)):
            a = _square(width, points, row, queries, at)
            weight, value = weight + element(weights, row) / a, value + element(products, row) / a
        store(sums, 2 * group * LANES, value)
        store(sums, (2 * group + 1) * LANES, weight)


@compiled()
def sum_inverse_squares(
    points: FloatArray, weights: FloatArray, products: FloatArray, queries: FloatArray, sums: FloatArray
) -> None:
    """The sums of products / d² and of weights / d², in registers throughout. They are not finite where d = 0."""
    weighted = False
    for weight in weights:
        weighted |= weight != 1
    if points.shape[1] == 2 and not weighted:
        _inverse_squares(2, False, points, weights, products, queries, sums)
    elif points.shape[1] == 2:
        _inverse_squares(2, True, points, weights, products, queries, sums)
    else:
        _inverse_squares(points.shape[1], True, points, weights, products, queries, sums)


@subroutine(inline=True)
def _half_sine(gap: FloatArray, turn: float) -> FloatArray:
    """sin(gap / 2) up to its sign, in units of which ``turn`` make a circle."""
    angle = (gap - ((gap * (1 / turn) + ROUNDER) - ROUNDER) * turn) * (math.pi / turn)
    square, series = angle * angle, zeros(turn, LANES)
    for coefficient in _SINE_SERIES:
        series = multiply_add(series, square, coefficient)
    return series * angle


@subroutine()
def _score_arcs(turn: float, points: FloatArray, first: int, queries: FloatArray, at: int, tile: FloatArray) -> None:
    """Squared angles by the haversine formula. The columns are latitude, longitude and the latitude's cosine."""
    for i in range(len(tile) // LANES):
        north = _half_sine(load(queries, at, LANES) - points[first + i, 0], turn)
        east = _half_sine(load(queries, at + LANES, LANES) - points[first + i, 1], turn)
        narrowing = load(queries, at + 2 * LANES, LANES) * points[first + i, 2]
        store(tile, i * LANES, 4.0 * lesser(greater(north * north + narrowing * east * east, 0.0), 1.0))
    for i in range(0, len(tile), LANES):
        # From the squared chord to that of a quarter of the angle, where the series is short.
        half = 2.0 + root(4.0 - load(tile, i, LANES))
        store(tile, i, load(tile, i, LANES) / (half * (2.0 + root(half))))
    for i in range(0, len(tile), LANES):
        chord, series = load(tile, i, LANES), zeros(turn, LANES)
        for coefficient in _ANGLE_SERIES:
            series = multiply_add(series, chord, coefficient)
        store(tile, i, 16.0 * chord * series)


@subroutine()
def _score_norm(
    norm: int, factors: FloatArray, points: FloatArray, first: int, queries: FloatArray, at: int, tile: FloatArray
) -> None:
    width = len(factors)
    for i in range(0, len(tile), LANES):
        store(tile, i, zeros(tile, LANES))
    for j in range(width):
        column, factor = load(queries, at + j * LANES, LANES), element(factors, j)
        for i in range(len(tile) // LANES):
            gap, score = column - element(points, (first + i) * width + j), load(tile, i * LANES, LANES)
            if norm == SQUARES:
                score = multiply_add(gap * factor, gap, score)
            elif norm == ABSOLUTES:
                score = multiply_add(magnitude(gap), factor, score)
            else:
                score = greater(magnitude(gap) * factor, score)
            store(tile, i * LANES, score)


@subroutine()
def _raise(ratios: FloatArray, exponent: float) -> None:
    """Raise values in [0, 1] to a positive power, in place."""
    if exponent <= 8 and exponent * 2 == int(exponent * 2):
        whole, has_half = int(exponent), exponent != int(exponent)
        for i in range(0, len(ratios), LANES):
            ratio = load(ratios, i, LANES)
            result = root(ratio) if has_half else ratio
            for _ in range(whole - 1 + has_half):
                result = result * ratio
            store(ratios, i, result)
        return
    # Two short loops overlap their steps better than one long one.
    for i in range(len(ratios)):
        ratios[i] = -exponent * quick_log(ratios[i]) if ratios[i] > 0 else math.inf
    for i in range(len(ratios)):
        ratios[i] = exp_of_minus(ratios[i])


@subroutine()
def _weigh(tile: FloatArray, exponent: float, nearest: FloatArray, sums: FloatArray, spare: FloatArray) -> None:
    """Turn scores into (nearest / score)^exponent, having brought ``nearest``, and so the sums, up to date."""
    least = earlier = load(nearest, 0, LANES)
    for i in range(0, len(tile) if exponent else 0, LANES):
        least = lesser(load(tile, i, LANES), least)
    store(nearest, 0, least)
    # The lesser of NaN and 1 is 1, which gives rows at distance zero all the weight.
    store(spare, 0, lesser(least / earlier, 1.0))
    for i in range(0, len(tile), LANES):
        store(tile, i, lesser(least / load(tile, i, LANES), 1.0))
    if exponent not in (0.0, 1.0):
        _raise(tile, exponent)
        _raise(spare, exponent)
    for i in range(0, sums.size, LANES):
        store(sums, i, load(sums, i, LANES) * load(spare, 0, LANES))


@compiled()
def sum_inverse_powers(
    norm: int,
    factors: FloatArray,
    exponent: float,
    points: FloatArray,
    weights: FloatArray,
    values: FloatArray,
    labels: IntArray,
    queries: FloatArray,
    own: IntArray,
    nearest: FloatArray,
    sums: FloatArray,
    scratch: FloatArray,
) -> None:
    """Add weight x (nearest / score)^exponent to the channel of each row's label, or, given ``values``, that times
    each value to the first channels and itself to the last.

    ``nearest`` starts at FARTHEST and ends as the least score. Rows of no weight, and each query's ``own``, are passed
    over. ``factors`` weigh the columns; for ARCS, the first is a full turn.
    """
    outputs = values.shape[1]
    for group in range(len(queries)):
        at, totals = group * queries.shape[1] * LANES, sums[group]
        for first in range(0, len(weights), TILE_ROWS):
            count = min(TILE_ROWS, len(weights) - first)
            tile = scratch[: count * LANES]
            if norm == GIVEN:
                for i in range(count):
                    store(tile, i * LANES, load(queries, at + (first + i) * LANES, LANES))
            elif norm == ARCS:
                _score_arcs(factors[0], points, first, queries, at, tile)
            else:
                _score_norm(norm, factors, points, first, queries, at, tile)
            for i in range(count):
                if element(weights, first + i) == 0:
                    store(tile, i * LANES, zeros(tile, LANES) + math.inf)
            for lane in range(LANES):
                if 0 <= own[group, lane] - first < count:
                    tile[(own[group, lane] - first) * LANES + lane] = math.inf
            _weigh(tile, exponent, nearest[group], totals, scratch[TILE_ROWS * LANES :])
            for i in range(count if len(labels) else 0):
                channel = element(labels, first + i) * LANES
                vote = load(tile, i * LANES, LANES) * element(weights, first + i)
                store(totals, channel, load(totals, channel, LANES) + vote)
            for output in range(outputs):
                weight = value = zeros(tile, LANES)
                for i in range(count):
                    vote = load(tile, i * LANES, LANES) * element(weights, first + i)
                    weight += vote
                    value = multiply_add(vote, element(values, (first + i) * outputs + output), value)
                store(totals, output * LANES, load(totals, output * LANES, LANES) + value)
                if output == 0:
                    store(totals, outputs * LANES, load(totals, outputs * LANES, LANES) + weight)
