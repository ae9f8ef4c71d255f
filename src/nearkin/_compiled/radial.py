"""Radial basis functions of squared distances, with SciPy's names and signs."""

import math

import numpy as np

from nearkin._arrays import FloatArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.simd import element, load, multiply_add, store, zeros

WIDTH = 8
FARTHEST = 1e50  # In units of a model's size. Farther queries are moved in, so that no power overflows.
SQUARE, LINEAR, THIN_PLATE, CUBIC, QUINTIC, MULTIQUADRIC, INVERSE_MULTIQUADRIC, INVERSE_QUADRATIC, GAUSSIAN = range(9)

# The C library's exp and log take one value at a time, at several times the cost of these, which vectorise.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
_ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest integer in the low bits.
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))
_ROOT_HALF_BITS, _ROUNDER_BITS = np.array([math.sqrt(0.5), _ROUNDER]).view(np.int64).tolist()
_VANISHING = 345.0  # Beyond it, products of two values would be subnormal and slow.


@subroutine(inline=True, reorder_sums=True)
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Horner's rule on the odd and even powers side by side. Only here may sums be fused or reordered."""
    odd, even = coefficients[0], coefficients[1]
    for position in range(2, len(coefficients), 2):
        odd, even = odd * (x * x) + coefficients[position], even * (x * x) + coefficients[position + 1]
    return odd * x + even


@subroutine(inline=True)
def _exp_of_minus(x: float) -> float:
    rounded = _ROUNDER - x * (1 / math.log(2))
    twos = rounded - _ROUNDER
    series = _polynomial(_EXP_SERIES, (-x - twos * _LN2_HIGH) - twos * _LN2_LOW)
    power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    return series * power if x < _VANISHING else 0.0


@subroutine(inline=True)
def _log(x: float) -> float:
    """For x > 0; finite at 0."""
    bits = np.float64(x).view(np.int64)
    twos = (bits - _ROOT_HALF_BITS) >> 52
    fraction = np.int64(bits - (twos << 52)).view(np.float64)
    ratio = (fraction - 1) / (fraction + 1)
    series = _polynomial(_ATANH_SERIES, ratio * ratio)
    return (np.int64(twos + _ROUNDER_BITS).view(np.float64) - _ROUNDER) * math.log(2) + series * ratio


@compiled()
def apply_radial(kernel: int, values: FloatArray) -> None:
    """Replace each r² in a flat array by the kernel's value at r. The Gaussian is exp(-r²)."""
    if kernel == GAUSSIAN:
        for i in range(len(values)):
            values[i] = _exp_of_minus(values[i])
    elif kernel == THIN_PLATE:
        for i in range(len(values)):
            values[i] = 0.5 * values[i] * _log(values[i])
    elif kernel == INVERSE_QUADRATIC:
        for i in range(len(values)):
            values[i] = 1 / (1 + values[i])
    elif kernel == INVERSE_MULTIQUADRIC:
        for i in range(len(values)):
            values[i] = 1 / math.sqrt(1 + values[i])
    elif kernel != SQUARE:
        offset = 1.0 if kernel == MULTIQUADRIC else 0.0
        for i in range(len(values)):
            square = values[i]
            factor = square if kernel == CUBIC else -square * square if kernel == QUINTIC else -1.0
            values[i] = factor * math.sqrt(offset + square)


@compiled()
def fill_squares(centers: FloatArray, factors: FloatArray, columns: FloatArray, out: FloatArray) -> None:
    """out[u, i] = factors[u] x the squared distance from centers[u] to columns[:, i], by direct differences.

    ``columns`` and ``out`` are equally wide, a multiple of WIDTH.
    """
    (units, width), points = centers.shape, columns.shape[1]
    for start in range(0, points, 8 * WIDTH):  # These points stay in cache while the centres pass.
        for a in range(0, units, 4):
            b, c, d = min(a + 1, units - 1), min(a + 2, units - 1), min(a + 3, units - 1)
            for point in range(start, min(start + 8 * WIDTH, points), WIDTH):
                sum_a = sum_b = sum_c = sum_d = zeros(out, WIDTH)
                for column in range(width):
                    x = load(columns, column * points + point, WIDTH)
                    gap = x - element(centers, a * width + column)
                    sum_a = multiply_add(gap, gap, sum_a)
                    gap = x - element(centers, b * width + column)
                    sum_b = multiply_add(gap, gap, sum_b)
                    gap = x - element(centers, c * width + column)
                    sum_c = multiply_add(gap, gap, sum_c)
                    gap = x - element(centers, d * width + column)
                    sum_d = multiply_add(gap, gap, sum_d)
                store(out, a * points + point, sum_a * element(factors, a))
                store(out, b * points + point, sum_b * element(factors, b))
                store(out, c * points + point, sum_c * element(factors, c))
                store(out, d * points + point, sum_d * element(factors, d))
