"""Search sparse rows: a screen through an inverted index, and the one float64 routine that scores sparse pairs."""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.distance import COSINE, JACCARD, SAFE_SUM, SQEUCLIDEAN, TOO_FAR, clamped
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.search.candidates import Candidates, admits, offer, settle
from nearkin._compiled.simd import (
    any_at_most,
    at_most,
    element,
    greater,
    lane,
    lesser,
    load,
    multiply_add,
    store,
    trailing_zeros,
    zeros,
)

STRIP = 64


class SparseRows(NamedTuple):
    """A CSR matrix: row i has the ``members`` and ``values`` from ``starts[i]`` to ``starts[i + 1]``."""

    starts: IntArray
    members: IntArray
    values: FloatArray


@subroutine(inline=True)
def _add_rare_terms(
    overlap: bool, postings: SparseRows, common: int, queries: SparseRows, q: int, totals: FloatArray
) -> int:
    """Add a query's postings to its totals. Returns where its common terms, which come first, end."""
    entry = queries.starts[q + 1]
    while entry > queries.starts[q] and queries.members[entry - 1] >= common:
        entry -= 1
        term, amount = queries.members[entry], queries.values[entry]
        for at in range(postings.starts[term], postings.starts[term + 1]):
            value = element(postings.values, at)
            totals[np.uint64(element(postings.members, at))] += min(value, amount) if overlap else value * amount
    return entry


@compiled()
def scan_postings(
    jaccard: bool,
    overlap: bool,
    postings: SparseRows,
    common: FloatArray,
    bases: FloatArray,
    queries: SparseRows,
    sizes: FloatArray,
    room: IntArray,
    ends: IntArray,
    totals: FloatArray,
    found: Candidates,
) -> None:
    """Sum each query's products with every row (or minima, with ``overlap``), and offer the rows that pass.

    The commonest terms are full columns, ``common[strip, term, lane]``, which a few queries read together. Each
    has a zeroed row of ``totals``. At most ``room[q]`` rows that share no term with query q are offered.
    """
    (strips, terms, _), (together, length) = common.shape, totals.shape
    for first in range(0, len(sizes), together):
        last = min(first + together, len(sizes))
        for q in range(first, last):
            ends[q] = _add_rare_terms(overlap, postings, terms, queries, q, totals[q - first])
        for strip in range(strips):
            base = load(bases, strip * STRIP, STRIP)
            for q in range(first, last):
                at, limit = (q - first) * length + strip * STRIP, element(found.limits, q)
                shared = load(totals, at, STRIP)
                store(totals, at, zeros(totals, STRIP))
                for entry in range(element(queries.starts, q), element(ends, q)):
                    column = load(common, (strip * terms + element(queries.members, entry)) * STRIP, STRIP)
                    amount = element(queries.values, entry)
                    shared = shared + lesser(column, amount) if overlap else multiply_add(column, amount, shared)
                values = 0.0 - shared / greater(1.0, base + sizes[q] - shared) if jaccard else base - 2.0 * shared
                if not any_at_most(values, limit):
                    continue
                lanes, unrelated = at_most(values, limit), at_most(shared, 0.0)
                lanes &= -1 if room[q] else ~unrelated
                while lanes:
                    row = trailing_zeros(lanes)
                    room[q] = max(0, room[q] - (unrelated >> row & admits(found, q, strip * STRIP + row)))
                    limit = offer(found, q, lane(values, row), strip * STRIP + row)
                    lanes &= (lanes - 1) & at_most(values, limit)
    for q in range(len(sizes)):
        settle(found, q)


@subroutine(inline=True)
def _merged_sums(
    formula: int, p: float, points: SparseRows, row: int, queries: SparseRows, q: int, scale_x: float, scale_q: float
) -> tuple[float, float, float]:
    """Walk two rows in column order. Returns the formula's sums, the first being its numerator."""
    a, a_end, b, b_end = points.starts[row], points.starts[row + 1], queries.starts[q], queries.starts[q + 1]
    first = second = third = 0.0
    while a < a_end or b < b_end:
        column_x = element(points.members, a) if a < a_end else 1 << 62
        column_q = element(queries.members, b) if b < b_end else 1 << 62
        x = element(points.values, a) if column_x <= column_q else 0.0
        y = element(queries.values, b) if column_q <= column_x else 0.0
        a, b = a + (column_x <= column_q), b + (column_q <= column_x)
        if formula == COSINE:
            x, y = x * scale_x, y * scale_q
            first, second, third = first + x * y, second + x * x, third + y * y
        elif formula == JACCARD:
            first, second = first + ((x != 0) != (y != 0)), second + ((x != 0) | (y != 0))
        else:
            gap = abs(x - y) * scale_x
            first += gap if p == 1 else gap * gap
    return first, second, third


@compiled()
def score_sparse_pairs(
    formula: int,
    p: float,
    points: SparseRows,
    queries: SparseRows,
    starts: IntArray,
    counts: IntArray,
    rows: IntArray,
    distances: FloatArray,
) -> None:
    """As ``score_pairs``, for Euclidean, Manhattan, cosine and Jaccard distances between sparse rows."""
    for q in range(len(counts)):
        for entry in range(starts[q], starts[q] + counts[q]):
            scale_x = scale_q = 1.0
            distance = 1.0
            for attempt in range(3):  # Sums out of range are taken again, scaled by a power of two.
                first, second, third = _merged_sums(formula, p, points, rows[entry], queries, q, scale_x, scale_q)
                if formula == COSINE:
                    if 1e-150 < second < 1e150 and 1e-150 < third < 1e150:
                        distance = min(max(1 - first / math.sqrt(second * third), 0.0), 2.0)
                        break
                    scale_x *= 2.0**440 if second <= 1e-150 else 2.0**-440 if second >= 1e150 else 1.0
                    scale_q *= 2.0**440 if third <= 1e-150 else 2.0**-440 if third >= 1e150 else 1.0
                    continue
                if formula == JACCARD:
                    distance = first / max(second, 1.0)
                elif p == 1:
                    distance = min(first, TOO_FAR)
                elif attempt or SAFE_SUM < first < math.inf:
                    distance = (first / scale_x if formula == SQEUCLIDEAN else math.sqrt(first)) / scale_x
                    distance = clamped(distance) if first else 0.0
                else:
                    scale_x = 2.0**600 if first < 1 else 2.0**-600
                    continue
                break
            distances[entry] = distance
