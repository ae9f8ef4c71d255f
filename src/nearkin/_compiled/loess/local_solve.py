"""Small weighted least-squares problems, with a row of ``design`` for each term and then for each target.

Both factorisations leave ``factor[step, column]``, triangular in the terms ``order[:rank]``, with the rotated targets
in the columns after the terms.
"""

import math
from typing import Any

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import subroutine
from nearkin._compiled.simd import element, load, multiply_add, store, total, zeros

# The share of a term's squared length that earlier terms must leave unexplained: for Cholesky to keep 11 digits,
# and for the term to be fitted at all.
WELL_CONDITIONED = 1e-4
_SUPPORTED = 1e-16
_UNDERFLOW = 1e-280
# A counter that starts at a literal 0 makes Numba compile whatever it is passed to twice.
ZERO: Any = np.int64(0)


# These four are vectorised by hand, which compiles faster, suits short arrays and lets ``into`` be an input too.
@subroutine()
def dot(left: FloatArray, right: FloatArray, count: int) -> float:
    sums = zeros(left, 8)
    for i in range(0, count - 7, 8):
        sums = multiply_add(load(left, i, 8), load(right, i, 8), sums)
    result = total(sums)
    for i in range(count & 7):
        result += element(left, count - 1 - i) * element(right, count - 1 - i)
    return result


@subroutine()
def add_multiple(into: FloatArray, factor: float, values: FloatArray, count: int) -> None:
    for i in range(0, count - 3, 4):
        store(into, i, multiply_add(load(values, i, 4), factor, load(into, i, 4)))
    for i in range(count & 3):
        store(into, count - 1 - i, multiply_add(load(values, count - 1 - i, 1), factor, load(into, count - 1 - i, 1)))


@subroutine()
def scale_into(into: FloatArray, factor: float, values: FloatArray, count: int) -> None:
    for i in range(0, count - 3, 4):
        store(into, i, load(values, i, 4) * factor)
    for i in range(count & 3):
        store(into, count - 1 - i, load(values, count - 1 - i, 1) * factor)


@subroutine()
def multiply_into(into: FloatArray, left: FloatArray, right: FloatArray, count: int) -> None:
    for i in range(0, count - 3, 4):
        store(into, i, load(left, i, 4) * load(right, i, 4))
    for i in range(count & 3):
        store(into, count - 1 - i, load(left, count - 1 - i, 1) * load(right, count - 1 - i, 1))


@subroutine()
def fill(values: FloatArray, value: float) -> None:
    for i in range(len(values)):
        values[i] = value


@subroutine()
def add_moments(design: FloatArray, terms: int, columns: int, start: int, stop: int, moments: FloatArray) -> None:
    """Add to the upper triangle of ``design @ design.T`` over ``start:stop``, in register tiles of 2 by 4.

    The range must be padded with zeros to a multiple of 4, and both arrays to a multiple of 4 rows and columns.
    """
    stride = design.shape[1]
    for row in range(0, terms, 2):
        for column in range(row - row % 4, columns, 4):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zeros(design, 4)
            for i in range(start, stop, 4):
                a, b = load(design, row * stride + i, 4), load(design, (row + 1) * stride + i, 4)
                other = load(design, column * stride + i, 4)
                a0, b0 = multiply_add(a, other, a0), multiply_add(b, other, b0)
                other = load(design, (column + 1) * stride + i, 4)
                a1, b1 = multiply_add(a, other, a1), multiply_add(b, other, b1)
                other = load(design, (column + 2) * stride + i, 4)
                a2, b2 = multiply_add(a, other, a2), multiply_add(b, other, b2)
                other = load(design, (column + 3) * stride + i, 4)
                a3, b3 = multiply_add(a, other, a3), multiply_add(b, other, b3)
            upper, lower = (total(a0), total(a1), total(a2), total(a3)), (total(b0), total(b1), total(b2), total(b3))
            for k in range(4):
                moments[row, column + k] += upper[k]
                moments[row + 1, column + k] += lower[k]


@subroutine()
def cholesky(moments: FloatArray, terms: int, columns: int, factor: FloatArray, order: IntArray, least: float) -> int:
    """Factorise the moments, passing over terms that are zero. Returns the rank, or 0 if a pivot is too small.

    ``moments`` must have a spare last row.
    """
    rank = 0
    for term in range(terms):
        if moments[term, term] < _UNDERFLOW:
            continue
        row, given = moments[-1, term:], moments[term, term:]
        scale_into(row, 1.0, given, columns - term)
        for step in range(rank):
            add_multiple(row, -factor[step, term], factor[step, term:], columns - term)
        if not row[0] > least * given[0]:
            return 0
        scale_into(factor[rank, term:], 1.0 / math.sqrt(row[0]), row, columns - term)
        order[rank] = term
        rank += 1
    return rank


@subroutine()
def orthogonalise(
    design: FloatArray,
    count: int,
    degrees: IntArray,
    columns: int,
    moments: FloatArray,
    factor: FloatArray,
    order: IntArray,
    left: FloatArray,
) -> int:
    """Pivoted Gram-Schmidt, lowest degree first. The rows of the chosen terms become orthonormal; returns the rank.

    ``left`` is scratch space for each term's unexplained share, which is negative once the term is taken.
    """
    terms, rank, first = len(degrees), 0, 0
    for term in range(terms):
        left[term] = 1.0 if moments[term, term] >= _UNDERFLOW else 0.0
    while first < terms and rank < count:
        last, best = first, 0.0
        while last < terms and degrees[last] == degrees[first]:
            best, last = max(best, left[last]), last + 1
        if not best > _SUPPORTED:
            first = last
            continue
        # The first term that is nearly the best, so that rounding does not choose among equals.
        chosen = first
        while not left[chosen] >= 0.3 * best:
            chosen += 1
        axis = design[chosen]
        for step in range(rank):  # A second pass restores the orthogonality that cancellation has cost.
            overlap = dot(design[order[step]], axis, count)
            add_multiple(axis, -overlap, design[order[step]], count)
            factor[step, chosen] += overlap
        length = math.sqrt(dot(axis, axis, count))
        scale_into(axis, 1.0 / length, axis, count)
        factor[rank, chosen], order[rank], left[chosen] = length, chosen, -1.0
        for column in range(first, columns):
            if column >= terms or left[column] > 0.0:
                factor[rank, column] = overlap = dot(axis, design[column], count)
                add_multiple(design[column], -overlap, axis, count)
                if column < terms:
                    left[column] = dot(design[column], design[column], count) / moments[column, column]
        rank += 1
    return rank


@subroutine()
def solve_lower(factor: FloatArray, order: IntArray, rank: int, values: FloatArray, result: FloatArray) -> None:
    """Solve ``factor.T @ result = values``, where ``values`` has an entry per term and ``result`` one per step."""
    for step in range(rank):
        term = order[step]
        rest = values[term]
        for earlier in range(step):
            rest -= factor[earlier, term] * result[earlier]
        result[step] = rest / factor[step, term]


@subroutine()
def solve_upper(factor: FloatArray, order: IntArray, rank: int, values: FloatArray) -> None:
    """Replace ``values``, an entry per step, by the coefficients of those steps' terms."""
    for step in range(rank - 1, -1, -1):
        rest = values[step]
        for later in range(step + 1, rank):
            rest -= factor[step, order[later]] * values[later]
        values[step] = rest / factor[step, order[step]]
