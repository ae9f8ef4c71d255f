"""Radial basis functions of squared distances, with SciPy's names and signs, and the correlations of kriging."""

import math

from nearkin._arrays import FloatArray
from nearkin._compiled.arithmetic import exp_of_minus, quick_log
from nearkin._compiled.jit import compiled
from nearkin._compiled.simd import element, load, multiply_add, store, zeros

WIDTH = 8
FARTHEST = 1e50  # In units of a model's size. Farther queries are moved in, so that no power overflows.
SQUARE, LINEAR, THIN_PLATE, CUBIC, QUINTIC, MULTIQUADRIC, INVERSE_MULTIQUADRIC, INVERSE_QUADRATIC, GAUSSIAN = range(9)
EXPONENTIAL, MATERN_3_2, MATERN_5_2, SPHERICAL = range(9, 13)


@compiled()
def apply_radial(kernel: int, values: FloatArray) -> None:
    """Replace each r² in a flat array by the kernel's value at r. The Gaussian is exp(-r²).

    The exponential is exp(-r), a Matérn is that times a polynomial, and the spherical reaches 0 at r = 1.
    """
    if kernel == GAUSSIAN:
        for i in range(len(values)):
            values[i] = exp_of_minus(values[i])
    elif kernel == THIN_PLATE:
        for i in range(len(values)):
            values[i] = 0.5 * values[i] * quick_log(values[i])
    elif kernel == INVERSE_QUADRATIC:
        for i in range(len(values)):
            values[i] = 1 / (1 + values[i])
    elif kernel == INVERSE_MULTIQUADRIC:
        for i in range(len(values)):
            values[i] = 1 / math.sqrt(1 + values[i])
    elif kernel == SPHERICAL:
        for i in range(len(values)):
            r = math.sqrt(min(values[i], 1.0))
            values[i] = (1 - r) * (1 - r) * (1 + r / 2)
    elif kernel >= EXPONENTIAL:
        slope, bend = 1.0 if kernel > EXPONENTIAL else 0.0, 1 / 3 if kernel == MATERN_5_2 else 0.0
        for i in range(len(values)):
            r = math.sqrt(min(values[i], FARTHEST))
            values[i] = (1 + r * (slope + r * bend)) * exp_of_minus(r)
    elif kernel != SQUARE:
        offset = 1.0 if kernel == MULTIQUADRIC else 0.0
        for i in range(len(values)):
            square = values[i]
            factor = square if kernel == CUBIC else -square * square if kernel == QUINTIC else -1.0
            values[i] = factor * math.sqrt(offset + square)


@compiled()
def bend_to_arcs(diameter: float, values: FloatArray) -> None:
    """Replace each squared chord of a sphere by its squared arc."""
    for i in range(len(values)):
        values[i] = (diameter * math.asin(min(math.sqrt(values[i]) / diameter, 1.0))) ** 2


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
