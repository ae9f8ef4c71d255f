"""Vectors as 4-bit codes of their offsets from a centre, and distances estimated from those codes.

An offset r becomes digits u from 0 to 15 with ``r ~ step * (u - 7.5)``. For a query q and the centre c,
``|q - c - r|² = |q - c|² + |r|² - 2 (q - c).r``, and only the last term is estimated. Its sum is kept modulo 2**16,
which loses nothing: the lengths of the digits and of the rounded query bound it by Cauchy-Schwarz.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.nibbles import SUM_WORDS, add_nibble_products, finished_sums
from nearkin._compiled.simd import (
    Lanes,
    at_most,
    element,
    greater,
    lane,
    lesser,
    load,
    multiply_add,
    prefetch,
    rounded,
    store,
    total,
    trailing_zeros,
    word,
    zeros,
)

# Rows in a panel, and queries that share a pass over it. Vectors are a multiple of the first wide.
CODE_PANEL, CODE_TILE = 16, 4
# In standard deviations of a normal coordinate: the best spacing of 16 even levels, and the error that it leaves.
_SPACING, CODE_ERROR = 0.335, 0.107
# A query's coordinates have this root mean square if the sums allow it, so that few are clipped at 127.
_QUERY_SPREAD = 30.0
_WORDS_AHEAD = 512


class CodePanels(NamedTuple):
    """``words[panel, j, lane]`` holds eight digits of a row: four in the low nibbles, then four in the high ones.

    A row's base is its squared distance to the centre. Padding has a base of NaN, which is within no limit.
    """

    words: IntArray
    steps: FloatArray
    bases: FloatArray


class Tile(NamedTuple):
    """Room for a few queries: their numbers, their offsets as bytes, three terms each, and a row of estimates."""

    queries: IntArray
    offsets: IntArray
    terms: FloatArray
    estimates: FloatArray


@subroutine(inline=True)
def _squared_gap(vectors: FloatArray, row: int, centres: FloatArray, cell: int) -> float:
    width, sums = vectors.shape[1], zeros(vectors, CODE_PANEL)
    for j in range(0, width, CODE_PANEL):
        gaps = load(vectors, row * width + j, CODE_PANEL) - load(centres, cell * width + j, CODE_PANEL)
        sums = multiply_add(gaps, gaps, sums)
    return total(sums)


@subroutine(inline=True)
def _round_offset(
    vectors: FloatArray, row: int, centres: FloatArray, cell: int, gain: float, shift: float, top: float, to: IntArray
) -> tuple[float, float]:
    """Write ``(vector - centre) * gain`` as bytes, clipped to ``top`` either way and then shifted.

    Returns their sum, and their product with the offset once the shift is taken off.
    """
    width, sums, products = vectors.shape[1], zeros(vectors, CODE_PANEL), zeros(vectors, CODE_PANEL)
    for j in range(0, width, CODE_PANEL):
        gaps = load(vectors, row * width + j, CODE_PANEL) - load(centres, cell * width + j, CODE_PANEL)
        digits = rounded(lesser(greater(gaps * gain, -top), top) + shift)
        store(to, j, digits)
        sums, products = sums + digits, multiply_add(digits - shift, gaps, products)
    return total(sums), total(products)


@compiled()
def encode(
    vectors: FloatArray,
    centres: FloatArray,
    cells: IntArray,
    digits: IntArray,
    words: IntArray,
    steps: FloatArray,
    bases: FloatArray,
) -> None:
    """Code each vector's offset from the centre of its cell. ``digits`` is room for a byte per column.

    The step makes the code's product with the offset itself exact, which leaves the estimates without bias.
    """
    for row in range(len(vectors)):
        bases[row] = square = _squared_gap(vectors, row, centres, cells[row])
        gain = math.sqrt(vectors.shape[1] / max(square, 1e-30)) / _SPACING
        _, product = _round_offset(vectors, row, centres, cells[row], gain, 7.5, 7.5, digits)
        steps[row] = square / product if product > 0 else 0.0
        for j in range(words.shape[1]):
            words[row, j] = word(digits, 8 * j) | word(digits, 8 * j + 4) << 4


@subroutine()
def round_query(vectors: FloatArray, row: int, centres: FloatArray, cell: int, tile: Tile, slot: int) -> None:
    """Put a query's offset from a centre into a slot of the tile."""
    terms, root = tile.terms, math.sqrt(vectors.shape[1])
    spread = min(_QUERY_SPREAD, 32767 / ((1 / _SPACING + 0.51) * root * root) - 0.51)
    square = _squared_gap(vectors, row, centres, cell)
    gain = spread * root / math.sqrt(max(square, 1e-30))
    summed, _ = _round_offset(vectors, row, centres, cell, gain, 0.0, 127.0, tile.offsets[slot])
    terms[slot, 0], terms[slot, 1], terms[slot, 2] = square, -2 / gain, -7.5 * summed


@subroutine(inline=True)
def _write(totals: IntArray, panels: CodePanels, panel: int, tile: Tile, slot: int, at: int) -> None:
    terms, to = tile.terms, tile.estimates
    products = finished_sums(totals, np.int32(element(terms, 3 * slot + 2))) * element(terms, 3 * slot + 1)
    start = load(panels.bases, panel * CODE_PANEL, CODE_PANEL) + element(terms, 3 * slot)
    estimates = multiply_add(products, load(panels.steps, panel * CODE_PANEL, CODE_PANEL), start)
    store(to, slot * to.shape[1] + at, estimates)


@subroutine()
def estimate(panels: CodePanels, first: int, end: int, tile: Tile) -> None:
    """Write the estimated squared distances from the tile's queries to a run of panels."""
    words, depth, offsets = panels.words, panels.words.shape[1], tile.offsets
    second, third, fourth = 8 * depth, 16 * depth, 24 * depth
    for panel in range(first, end):
        a = b = c = d = zeros(words, SUM_WORDS)
        for j in range(depth):
            at, i = (panel * depth + j) * CODE_PANEL, 8 * j
            prefetch(words, at + _WORDS_AHEAD)
            codes = load(words, at, CODE_PANEL)
            a = add_nibble_products(a, codes, word(offsets, i), word(offsets, i + 4))
            b = add_nibble_products(b, codes, word(offsets, second + i), word(offsets, second + i + 4))
            c = add_nibble_products(c, codes, word(offsets, third + i), word(offsets, third + i + 4))
            d = add_nibble_products(d, codes, word(offsets, fourth + i), word(offsets, fourth + i + 4))
        at = (panel - first) * CODE_PANEL
        _write(a, panels, panel, tile, 0, at)
        _write(b, panels, panel, tile, 1, at)
        _write(c, panels, panel, tile, 2, at)
        _write(d, panels, panel, tile, 3, at)


@subroutine(inline=True)
def least_lane(lanes: Lanes) -> float:
    result = lane(lanes, 0)
    for j in range(1, CODE_PANEL):
        result = min(result, lane(lanes, j))
    return result


@subroutine(inline=True)
def _least(values: FloatArray, row: int) -> float:
    """The smallest number in a row whose length is a multiple of the panel."""
    lanes = zeros(values, CODE_PANEL) + math.inf
    for j in range(0, values.shape[1], CODE_PANEL):
        lanes = lesser(load(values, row * values.shape[1] + j, CODE_PANEL), lanes)
    return least_lane(lanes)


@compiled()
def nearest_centres(
    vectors: FloatArray, centres: FloatArray, origin: FloatArray, coded: CodePanels, tile: Tile, cells: IntArray
) -> None:
    """Each vector's nearest centre, among those whose codes, taken about the origin, do not rule them out."""
    estimates, error = tile.estimates, 2 * CODE_ERROR / math.sqrt(vectors.shape[1])
    for first in range(0, len(vectors), CODE_TILE):
        count = min(CODE_TILE, len(vectors) - first)
        for slot in range(count):
            round_query(vectors, first + slot, origin, 0, tile, slot)
        estimate(coded, 0, len(coded.words), tile)
        for slot in range(count):
            # An estimate is off by about error * |q| |c|, and the nearest centres are hardly longer than q.
            limit = _least(estimates, slot) + 2 * error * tile.terms[slot, 0]
            best, nearest = math.inf, 0
            for at in range(0, estimates.shape[1], CODE_PANEL):
                lanes = at_most(load(estimates, slot * estimates.shape[1] + at, CODE_PANEL), limit)
                while lanes:
                    cell = at + trailing_zeros(lanes)
                    lanes &= lanes - 1
                    square = _squared_gap(vectors, first + slot, centres, cell)
                    if square < best:
                        best, nearest = square, cell
            cells[first + slot] = nearest


@compiled()
def pack_words(words: IntArray, rows: IntArray, panels: IntArray) -> None:
    """Lay the words of ``rows`` out in panels. Row -1 pads."""
    depth = words.shape[1]
    for at in range(len(rows)):
        prefetch(words, np.int64(rows[min(at + 8, len(rows) - 1)]) * depth)
        first = np.int64(max(rows[at], 0)) * depth
        for j in range(depth):
            panels[at // CODE_PANEL, j, at % CODE_PANEL] = element(words, first + j)
