"""Float32 vectors for the approximate index. Unlike BLAS, these give a row the same bits in a batch of any size."""

import math

from nearkin._arrays import AnyArray, FloatArray
from nearkin._compiled.jit import compiled
from nearkin._compiled.simd import LANES, element, load, multiply_add, store

# Typical vectors have length 1. Coordinates are clipped here, so that no square overflows.
FARTHEST = 1e6
MATRIX_PANEL = max(16, 2 * LANES)
_ROWS_IN_CACHE = 128


@compiled(reorder_sums=True)
def place_rows(
    points: AnyArray,
    centred: bool,
    unit: bool,
    origin: FloatArray,
    scale: FloatArray,
    vectors: FloatArray,
    squares: FloatArray,
) -> None:
    """Write ``(x - origin) * scale`` and its squared length, for each row x less its mean and made a unit vector.

    The length is infinite where a row has no direction, or one that float64 cannot square.
    """
    width = len(origin)
    for row in range(len(points)):
        first, mean, factor, size = row * width, 0.0, 1.0, 0.0
        if centred:
            for j in range(width):
                mean += element(points, first + j)
            mean /= width
        if unit:
            for j in range(width):
                size += (element(points, first + j) - mean) ** 2
            factor = 1 / math.sqrt(size) if 0 < size < math.inf else 0.0
        size = 0.0
        for j in range(width):
            value = ((element(points, first + j) - mean) * factor - origin[j]) * scale[j]
            vectors[row, j] = value = (value if value < FARTHEST else FARTHEST) if value > -FARTHEST else -FARTHEST
            size += value * value
        squares[row] = size if factor else math.inf


@compiled()
def multiply(vectors: FloatArray, panels: FloatArray, starts: FloatArray, products: FloatArray) -> None:
    """``starts + vectors @ matrix``, for a matrix in ``panels[panel, row, lane]``. Panels may overlap at its end."""
    (count, width), last, length = vectors.shape, len(vectors) - 1, products.shape[1]
    for block in range(0, count, _ROWS_IN_CACHE):
        for panel in range(len(panels)):
            at = min(panel * MATRIX_PANEL, length - MATRIX_PANEL)
            for first in range(block, min(block + _ROWS_IN_CACHE, count), 4):
                second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
                a = b = c = d = load(starts, at, MATRIX_PANEL)
                for j in range(width):
                    column = load(panels, (panel * width + j) * MATRIX_PANEL, MATRIX_PANEL)
                    a = multiply_add(element(vectors, first * width + j), column, a)
                    b = multiply_add(element(vectors, second * width + j), column, b)
                    c = multiply_add(element(vectors, third * width + j), column, c)
                    d = multiply_add(element(vectors, fourth * width + j), column, d)
                store(products, first * length + at, a)
                store(products, second * length + at, b)
                store(products, third * length + at, c)
                store(products, fourth * length + at, d)
