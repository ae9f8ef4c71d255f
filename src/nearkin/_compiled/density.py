"""Sums of a density's kernel. Those without an edge are scaled so that the query's nearest row gives 1."""

import math

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.arithmetic import exp_of_minus
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.simd import element, load, multiply_add, store, total, zeros

GAUSSIAN, EXPONENTIAL, TOPHAT, EPANECHNIKOV, LINEAR, COSINE = range(6)
TILE = 128
_STEP = 32


@subroutine(inline=True)
def _term(kernel: int, distance: float, nearest: float, bandwidth: float) -> float:
    if kernel == GAUSSIAN:
        return exp_of_minus((distance - nearest) / bandwidth * ((distance + nearest) / bandwidth) / 2)
    if kernel == EXPONENTIAL:
        return exp_of_minus((distance - nearest) * (1 / bandwidth))
    u = distance / bandwidth
    if kernel == COSINE:
        return math.cos(math.pi / 2 * u) if distance < bandwidth else 0.0
    inside = 1.0 if kernel == TOPHAT else 1 - u if kernel == LINEAR else 1 - u * u
    return inside if distance < bandwidth else 0.0


@compiled()
def sum_listed(
    kernel: int,
    bandwidth: float,
    starts: IntArray,
    distances: FloatArray,
    weights: FloatArray,
    nearest: FloatArray,
    sums: FloatArray,
) -> None:
    """Add up each query's list of distances and weights."""
    for q in range(len(sums)):
        for entry in range(starts[q], starts[q + 1]):
            sums[q] += weights[entry] * _term(kernel, distances[entry], nearest[q], bandwidth)


@subroutine(inline=True)
def _terms_of_squares(kernel: int, squares: FloatArray, nearest: float, bandwidth: float) -> None:
    if kernel == GAUSSIAN:
        least, rate = nearest * nearest, 0.5 / (bandwidth * bandwidth)
        for i in range(len(squares)):
            squares[i] = exp_of_minus((squares[i] - least) * rate)
    elif kernel == EXPONENTIAL:
        for i in range(len(squares)):
            squares[i] = _term(EXPONENTIAL, math.sqrt(squares[i]), nearest, bandwidth)
    elif kernel == COSINE:
        for i in range(len(squares)):
            squares[i] = _term(COSINE, math.sqrt(squares[i]), nearest, bandwidth)
    else:
        shape = EPANECHNIKOV if kernel == EPANECHNIKOV else LINEAR if kernel == LINEAR else TOPHAT
        for i in range(len(squares)):
            squares[i] = _term(shape, math.sqrt(squares[i]), nearest, bandwidth)


@compiled()
def sum_tiles(
    kernel: int,
    bandwidth: float,
    tiles: FloatArray,
    lows: FloatArray,
    highs: FloatArray,
    queries: FloatArray,
    nearest: FloatArray,
    reaches: FloatArray,
    bounds: FloatArray,
    terms: FloatArray,
    sums: FloatArray,
) -> None:
    """Add up the tiles whose boxes lie within each query's Euclidean reach.

    A tile holds its rows column after column, and then their weights. ``queries`` is (columns, queries).
    """
    width, count = queries.shape
    for tile in range(len(tiles)):
        for q in range(count):
            bounds[q] = 0
        for j in range(width):
            low, high = lows[tile, j], highs[tile, j]
            for q in range(count):
                gap = max(low - queries[j, q], queries[j, q] - high, 0.0)
                bounds[q] += gap * gap
        at = tile * (width + 1) * TILE
        for q in range(count):
            if bounds[q] > reaches[q] * reaches[q]:
                continue
            for first in range(0, TILE, _STEP):
                squares = zeros(0.0, _STEP)
                for j in range(width):
                    gaps = load(tiles, at + j * TILE + first, _STEP) - element(queries, j * count + q)
                    squares += gaps * gaps
                store(terms, first, squares)
            _terms_of_squares(kernel, terms, nearest[q], bandwidth)
            lanes = zeros(0.0, 8)
            for first in range(0, TILE, 8):
                lanes = multiply_add(load(terms, first, 8), load(tiles, at + width * TILE + first, 8), lanes)
            sums[q] += total(lanes)
