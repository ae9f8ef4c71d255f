"""Arithmetic that the C library does too slowly or too coarsely.

Its exp and log take one value at a time, at several times the cost of those here, which vectorise. For more digits,
a *double-double* is a pair (high, low) that carries about 32. It uses only float64 sums and products, so its precision
is the same on every CPU, unlike that of long double.
"""

import math

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.simd import load, store, zeros

_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest integer in the low bits.
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))
_ROOT_HALF_BITS, _ROUNDER_BITS = np.array([math.sqrt(0.5), ROUNDER]).view(np.int64).tolist()
_VANISHING = 345.0  # Beyond it, products of two values would be subnormal and slow.


@subroutine(inline=True, reorder_sums=True)
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Horner's rule on the odd and even powers side by side. Only here may sums be fused or reordered."""
    odd, even = coefficients[0], coefficients[1]
    for position in range(2, len(coefficients), 2):
        odd, even = odd * (x * x) + coefficients[position], even * (x * x) + coefficients[position + 1]
    return odd * x + even


@subroutine(inline=True)
def exp_of_minus(x: float) -> float:
    rounded = ROUNDER - x * (1 / math.log(2))
    twos = rounded - ROUNDER
    series = _polynomial(_EXP_SERIES, (-x - twos * _LN2_HIGH) - twos * _LN2_LOW)
    power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    return series * power if x < _VANISHING else 0.0


@subroutine(inline=True)
def quick_log(x: float) -> float:
    """For x > 0; finite at 0."""
    bits = np.float64(x).view(np.int64)
    twos = (bits - _ROOT_HALF_BITS) >> 52
    fraction = np.int64(bits - (twos << 52)).view(np.float64)
    ratio = (fraction - 1) / (fraction + 1)
    series = _polynomial(_ATANH_SERIES, ratio * ratio)
    return (np.int64(twos + _ROUNDER_BITS).view(np.float64) - ROUNDER) * math.log(2) + series * ratio


WIDTH = 8
_SPLITTER = 2.0**27 + 1


@subroutine(inline=True)
def exact_sum(a: float, b: float) -> tuple[float, float]:
    """Knuth's two-sum."""
    high = a + b
    part = high - a
    return high, (a - (high - part)) + (b - part)


@subroutine(inline=True)
def _halves(a: float) -> tuple[float, float]:
    """Two numbers of 26 bits that add up to ``a``, so that their products are exact."""
    spread = a * _SPLITTER
    high = spread - (spread - a)
    return high, a - high


@subroutine(inline=True)
def _times(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    """Dekker's product."""
    high = a[0] * b[0]
    a1, a2 = _halves(a[0])
    b1, b2 = _halves(b[0])
    return high, (((a1 * b1 - high) + a1 * b2 + a2 * b1) + a2 * b2) + (a[0] * b[1] + a[1] * b[0])


@subroutine(inline=True)
def _plus(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    high, low = exact_sum(a[0], b[0])
    return exact_sum(high, low + (a[1] + b[1]))


@subroutine(inline=True)
def _get(pairs: FloatArray, position: int) -> tuple[float, float]:
    return load(pairs, 2 * WIDTH * position, WIDTH), load(pairs, 2 * WIDTH * position + WIDTH, WIDTH)


@subroutine(inline=True)
def _put(pairs: FloatArray, position: int, pair: tuple[float, float]) -> None:
    store(pairs, 2 * WIDTH * position, pair[0])
    store(pairs, 2 * WIDTH * position + WIDTH, pair[1])


@compiled()
def sum_residuals(
    table: FloatArray,
    shifts: FloatArray,
    recipes: IntArray,
    coefficients: FloatArray,
    terms: FloatArray,
    sums: FloatArray,
) -> None:
    """Add each term's sum of weight x term x residual, and then that of weight x residual², to ``sums``.

    ``table`` is (columns + outputs + 1, rows): predictors, targets and weights, with rows a multiple of WIDTH.
    Term 0 is the constant; term t + 1 is term ``recipes[t, 0]`` times shifted column ``recipes[t, 1]``.
    ``coefficients`` is (outputs, terms, 2), ``terms`` is scratch of (terms, 2, WIDTH), and ``sums`` is
    (outputs, terms + 1, 2, WIDTH), with a pair for each lane.
    """
    outputs, count, rows = coefficients.shape[0], coefficients.shape[1], table.shape[1]
    zero = zeros(table, WIDTH)
    _put(terms, 0, (zero + 1.0, zero))
    for row in range(0, rows, WIDTH):
        for term in range(count - 1):
            parent, column = recipes[term, 0], recipes[term, 1]
            value = exact_sum(load(table, column * rows + row, WIDTH), zero - shifts[column])
            _put(terms, term + 1, _times(_get(terms, parent), value) if parent else value)
        weight = load(table, (len(shifts) + outputs) * rows + row, WIDTH), zero
        for output in range(outputs):
            residual = load(table, (len(shifts) + output) * rows + row, WIDTH), zero
            for term in range(count):
                negated = zero - coefficients[output, term, 0], zero - coefficients[output, term, 1]
                residual = _plus(residual, _times(_get(terms, term), negated))
            weighted = _times(residual, weight)
            for term in range(count + 1):
                position = output * (count + 1) + term
                factor = _get(terms, term) if term < count else residual
                _put(sums, position, _plus(_get(sums, position), _times(factor, weighted)))
