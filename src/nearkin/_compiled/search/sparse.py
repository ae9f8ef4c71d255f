"""Search sparse rows: a screen through an inverted index, and the one float64 routine that scores sparse pairs."""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.distance import COSINE, INNER_PRODUCT, JACCARD, SAFE_SUM, SQEUCLIDEAN, TOO_FAR, clamped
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
    prefetch,
    store,
    trailing_zeros,
    zeros,
)

STRIP = 64
NO_ROW = 2**31 - 1
# Rows of totals are this much longer than their strips, so that they do not compete for the same lines of the cache.
STAGGER = 16
_TERMS_AHEAD = 4


class SparseRows(NamedTuple):
    """A CSR matrix: row i has the ``members`` and ``values`` from ``starts[i]`` to ``starts[i + 1]``."""

    starts: IntArray
    members: IntArray
    values: FloatArray


@subroutine(inline=True)
def _add_rare_terms(
    overlap: bool, postings: SparseRows, amounts: FloatArray, cursors: IntArray, low: int, totals: FloatArray
) -> None:
    """Add the postings of a query's terms, for the rows that ``totals`` covers from ``low`` on."""
    high = min(low + len(totals) - STAGGER, NO_ROW)
    for entry in range(len(cursors)):
        at, amount = element(cursors, entry), element(amounts, entry)
        ahead = element(cursors, min(entry + _TERMS_AHEAD, len(cursors) - 1))
        prefetch(postings.members, ahead)
        prefetch(postings.values, ahead)
        while element(postings.members, at) < high:
            row, value = element(postings.members, at), element(postings.values, at)
            totals[np.uint64(row - low)] += min(value, amount) if overlap else value * amount
            at += 1
        cursors[np.uint64(entry)] = at


@compiled()
def invert(rows: SparseRows, ranks: IntArray, common: FloatArray, postings: SparseRows, cursors: IntArray) -> None:
    """Write each cell into its term's full column, or at the term's cursor in the postings."""
    terms = common.shape[1]
    for row in range(len(rows.starts) - 1):
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            term, value = np.uint64(element(ranks, element(rows.members, entry))), element(rows.values, entry)
            if term < terms:
                common[row // STRIP, term, row % STRIP] = value
            else:
                at = np.uint64(cursors[term])
                postings.members[at], postings.values[at], cursors[term] = row, value, at + np.uint64(1)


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
    cursors: IntArray,
    totals: FloatArray,
    found: Candidates,
) -> None:
    """Sum each query's products with every row (or minima, with ``overlap``), and offer the rows that pass.

    The commonest terms are full columns, ``common[strip, term, lane]``, which a few queries read together. Each
    has a zeroed row of ``totals``. A query lists such terms up to ``ends[q]``, and each of its others has a cursor
    in the postings, whose lists end in ``NO_ROW``. At most ``room[q]`` rows that share no term with it are offered.

    All the queries pass over one run of strips before the next, so that the cache serves any number of rows alike.
    """
    (strips, terms, _), (together, length) = common.shape, totals.shape
    run, groups = length // STRIP, -(-len(sizes) // together)
    for task in range(-(-strips // run) * groups):
        start, first = task // groups * run, task % groups * together
        last = min(first + together, len(sizes))
        for q in range(first, last):
            rare = slice(ends[q], queries.starts[q + 1])
            _add_rare_terms(overlap, postings, queries.values[rare], cursors[rare], start * STRIP, totals[q - first])
        for strip in range(start, min(start + run, strips)):
            base = load(bases, strip * STRIP, STRIP)
            for q in range(first, last):
                at, limit = (q - first) * length + (strip - start) * STRIP, element(found.limits, q)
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
def _with_column(
    sums: tuple[float, float, float], formula: int, p: float, x: float, y: float, scale_x: float, scale_q: float
) -> tuple[float, float, float]:
    first, second, third = sums
    if formula == JACCARD:
        return first + ((x != 0) != (y != 0)), second + ((x != 0) | (y != 0)), third
    if formula <= SQEUCLIDEAN:
        gap = abs(x - y) * scale_x
        return first + (gap if p == 1 else gap * gap), second, third
    x, y = x * scale_x, y * scale_q
    return first + x * y, second + x * x, third + y * y


@subroutine(inline=True)
def _merged_sums(
    formula: int, p: float, points: SparseRows, row: int, queries: SparseRows, q: int, scale_x: float, scale_q: float
) -> tuple[float, float, float]:
    """Walk two rows in column order. Returns the formula's sums, the first being its numerator."""
    a, a_end, b, b_end = points.starts[row], points.starts[row + 1], queries.starts[q], queries.starts[q + 1]
    sums = 0.0, 0.0, 0.0
    while a < a_end and b < b_end:  # Which row comes next is as good as random, so no branch depends on it.
        column_x, column_q = element(points.members, a), element(queries.members, b)
        x, y = element(points.values, a) * (column_x <= column_q), element(queries.values, b) * (column_q <= column_x)
        a, b = a + (column_x <= column_q), b + (column_q <= column_x)
        sums = _with_column(sums, formula, p, x, y, scale_x, scale_q)
    for at in range(a, a_end):
        sums = _with_column(sums, formula, p, element(points.values, at), 0.0, scale_x, scale_q)
    for at in range(b, b_end):
        sums = _with_column(sums, formula, p, 0.0, element(queries.values, at), scale_x, scale_q)
    return sums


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
    """As ``score_pairs``, for Euclidean, Manhattan, cosine, Jaccard and products of sparse rows."""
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
                if formula == INNER_PRODUCT:
                    distance = 0.0 - first
                elif formula == JACCARD:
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
