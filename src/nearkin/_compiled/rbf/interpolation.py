"""The polynomial tail that a set of sites can support, and one small RBF interpolant per query."""

import math

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.rbf.radial import FARTHEST, WIDTH, apply_radial, fill_squares
from nearkin._compiled.simd import element, load, multiply_add, store, zeros

EPSILON = 2.0**-52
# A system is ill-conditioned if rounding in its sums would exceed this share of the values' range. It then gets the
# first of these nuggets, as a share of the largest kernel value, that cures it.
MOST_ROUNDING_ERROR = 1e-6
REGULARISATIONS = (0.0, 1e-14, 1e-12, 1e-10, 1e-8, 1e-6, 1e-4, 1e-2, 1.0)
# Sites lie in a line or plane if they stray from it by less than this share of each column's extent.
_FLAT = 1e-5
_DEPENDENT_TERM = 1e-7
_LANES = 4


@compiled()
def find_axes(offsets: FloatArray, noise: FloatArray, axes: FloatArray) -> None:
    """Fill ``axes`` with orthonormal rows that span the sites, then zero rows; or the identity if they span everything.

    ``offsets`` is (columns, sites), from a point among the sites, and ``noise`` is each column's rounding error.
    Both are overwritten.
    """
    width, sites = offsets.shape
    for column in range(width):
        extent = 0.0
        for site in range(sites):
            extent = max(extent, abs(offsets[column, site]))
        noise[column] += _FLAT * extent
    for axis in range(width):
        farthest, longest = 0, 0.0
        for site in range(sites):
            square, strays = 0.0, False
            for column in range(width):
                square += offsets[column, site] * offsets[column, site]
                strays |= abs(offsets[column, site]) > noise[column]
            if strays and square > longest:
                farthest, longest = site, square
        for column in range(width):
            axes[axis, column] = offsets[column, farthest] / math.sqrt(longest) if longest else 0.0
        for site in range(sites if longest and axis < width - 1 else 0):
            along = 0.0
            for column in range(width):
                along += axes[axis, column] * offsets[column, site]
            for column in range(width):
                offsets[column, site] -= along * axes[axis, column]
    if longest:
        for axis in range(width):
            for column in range(width):
                axes[axis, column] = axis == column


@subroutine(reorder_sums=True)
def _dot(table: FloatArray, first: int, second: int, length: int) -> float:
    total = 0.0
    for i in range(length):
        total += table[first, i] * table[second, i]
    return total


@compiled()
def orthonormalise(terms: FloatArray, sites: int) -> int:
    """Gram-Schmidt on the rows' first ``sites`` entries, with the later entries carried along.

    A row that depends on earlier ones is dropped. Returns how many are kept, which then come first.
    """
    kept = 0
    for term in range(len(terms)):
        before = _dot(terms, term, term, sites)
        for step in range(2 * kept):  # Twice, since once leaves errors that grow with the cancellation.
            earlier = step % kept
            overlap = _dot(terms, term, earlier, sites)
            for i in range(terms.shape[1]):
                terms[term, i] -= overlap * terms[earlier, i]
        after = _dot(terms, term, term, sites)
        if after > _DEPENDENT_TERM**2 * before:
            scale = 1 / math.sqrt(after)
            for i in range(terms.shape[1]):
                terms[kept, i] = terms[term, i] * scale
            kept += 1
    return kept


@subroutine()
def _eliminate(system: FloatArray, size: int, outputs: int) -> None:
    """Gaussian elimination with partial pivoting. The solutions replace the columns from ``size`` on.

    Rows go four at a time, so ``system`` needs three spare ones.
    """
    stride, end = system.shape[1], size + outputs
    for step in range(size):
        pivot, largest = step, 0.0
        for row in range(step, size):
            entry = abs(element(system, row * stride + step))
            pivot, largest = row if entry > largest else pivot, max(largest, entry)
        # Entries left of the diagonal are never read again, so whole vectors may run over them.
        for column in range(step & -_LANES, end, _LANES):
            moved = load(system, pivot * stride + column, _LANES)
            store(system, pivot * stride + column, load(system, step * stride + column, _LANES))
            store(system, step * stride + column, moved)
        inverse = -1 / element(system, step * stride + step)
        for row in range(step + 1, size, 4):
            a, b, c, d = row * stride, (row + 1) * stride, (row + 2) * stride, (row + 3) * stride
            factor_a, factor_b = element(system, a + step) * inverse, element(system, b + step) * inverse
            factor_c, factor_d = element(system, c + step) * inverse, element(system, d + step) * inverse
            for column in range((step + 1) & -_LANES, end, _LANES):
                above = load(system, step * stride + column, _LANES)
                store(system, a + column, multiply_add(above, factor_a, load(system, a + column, _LANES)))
                store(system, b + column, multiply_add(above, factor_b, load(system, b + column, _LANES)))
                store(system, c + column, multiply_add(above, factor_c, load(system, c + column, _LANES)))
                store(system, d + column, multiply_add(above, factor_d, load(system, d + column, _LANES)))
    for column in range(size, end):
        for step in range(size - 1, -1, -1):
            solution = system[step, column] = system[step, column] / system[step, step]
            for row in range(step):
                system[row, column] -= element(system, row * stride + step) * solution


@subroutine()
def gather_offsets(
    sites: FloatArray, rows: IntArray, query: FloatArray, columns: FloatArray, noise: FloatArray
) -> float:
    """Offsets of the sites, and then the query, from the first site, in units of their extent, which is returned."""
    extent = 0.0
    for column in range(len(query)):
        for site in range(len(rows)):
            columns[column, site] = sites[rows[site], column] - sites[rows[0], column]
            extent = max(extent, abs(columns[column, site]))
    extent = extent if extent else 1.0
    for column in range(len(query)):
        for site in range(len(rows)):
            columns[column, site] /= extent
        columns[column, len(rows)] = min(max((query[column] - sites[rows[0], column]) / extent, -FARTHEST), FARTHEST)
        noise[column] = 4 * EPSILON * abs(sites[rows[0], column]) / extent
    return extent


@subroutine()
def expand_tail(columns: FloatArray, axes: FloatArray, recipes: IntArray, terms: FloatArray) -> None:
    """Monomials in the coordinates along the axes, as ``Monomials.expand`` gives them."""
    for term in range(len(terms)):
        for point in range(terms.shape[1]):
            if term == 0:
                value = 1.0
            elif term <= len(axes):
                value = 0.0
                for column in range(len(axes)):
                    value += axes[term - 1, column] * columns[column, point]
            else:
                value = terms[recipes[term - 1, 0], point] * terms[1 + recipes[term - 1, 1], point]
            terms[term, point] = value


@compiled()
def working_scale(power: int, stretch: float) -> tuple[float, float]:
    """Factors for r² and for the smoothing, in coordinates whose unit is ``stretch`` / epsilon.

    A kernel that scales as r**power gives the same interpolant at any stretch, if the smoothing is scaled with it.
    """
    stretch = min(max(stretch, 1 / FARTHEST), FARTHEST)
    return (1.0, stretch ** -float(power)) if power else (stretch * stretch, 1.0)


@compiled(allocates=True)
def solve_neighborhoods(
    kernel: int,
    power: int,
    epsilon: float,
    sites: FloatArray,
    values: FloatArray,
    smoothing: FloatArray,
    recipes: IntArray,
    term_count: int,
    queries: FloatArray,
    neighbors: IntArray,
    units: FloatArray,
    coefficients: FloatArray,
    tails: FloatArray,
    noises: FloatArray,
) -> None:
    """Interpolate each query's neighbours, of shape (queries, k). ``values`` lie within [-1, 1].

    Fills the ``units``' values at the query (queries, k), their ``coefficients`` (queries, k, outputs), the ``tails``
    at the query (queries, outputs), and the ``noises`` that rounding would bring without a nugget (queries,).
    """
    k, width, outputs = neighbors.shape[1], sites.shape[1], values.shape[1]
    padded, most = (k + WIDTH) & -WIDTH, k + min(k, term_count)
    columns, centers, offsets = np.zeros((width, padded)), np.zeros((k, width)), np.zeros((width, k))
    axes, terms, noise, factors = np.zeros((width, width)), np.zeros((term_count, k + 1)), np.empty(width), np.empty(k)
    matrix, system = np.zeros((k, padded)), np.zeros((most + 3, (most + outputs + _LANES) & -_LANES))
    for query in range(len(queries)):
        rows = neighbors[query]
        extent = gather_offsets(sites, rows, queries[query], columns, noise)
        factor, smoothing_factor = working_scale(power, epsilon * extent)
        for site in range(k):
            factors[site] = factor
            for column in range(width):
                centers[site, column] = offsets[column, site] = columns[column, site]
        fill_squares(centers, factors, columns, matrix)
        apply_radial(kernel, matrix.reshape(-1))
        if term_count > 1:
            find_axes(offsets, noise, axes)
        expand_tail(columns, axes, recipes, terms)
        size, largest = k + orthonormalise(terms, k), 0.0
        for site in range(k):
            units[query, site] = matrix[site, k]
            largest = max(largest, abs(matrix[0, site]), abs(matrix[k - 1, site]))
        largest = largest if largest else 1.0
        for nugget in REGULARISATIONS:
            _assemble(matrix, terms, values, rows, size, system)
            for site in range(k):
                system[site, site] += smoothing[rows[site]] * smoothing_factor + nugget * largest
            _eliminate(system, size, outputs)
            error = EPSILON * largest * _collect(system, terms, size, coefficients[query], tails[query])
            if not nugget:
                noises[query] = error if error == error else math.inf
            if error <= MOST_ROUNDING_ERROR:
                break


@subroutine()
def _assemble(
    matrix: FloatArray, terms: FloatArray, values: FloatArray, rows: IntArray, size: int, system: FloatArray
) -> None:
    """[[K, P, values], [P', 0, 0]]"""
    k, stride = len(rows), system.shape[1]
    for row in range(len(system)):
        for column in range(0, stride, _LANES):
            copied = row < k and column < k
            vector = load(matrix, row * matrix.shape[1] + column, _LANES) if copied else zeros(system, _LANES)
            store(system, row * stride + column, vector)
    for site in range(k):
        for term in range(size - k):
            system[site, k + term] = system[k + term, site] = terms[term, site]
        for output in range(values.shape[1]):
            system[site, size + output] = values[rows[site], output]


@subroutine()
def _collect(system: FloatArray, terms: FloatArray, size: int, coefficients: FloatArray, tails: FloatArray) -> float:
    """Copy the solution out, and return the length of the units' coefficients."""
    k, square = len(coefficients), 0.0
    for output in range(len(tails)):
        tails[output] = 0.0
        for term in range(size - k):
            tails[output] += system[k + term, size + output] * terms[term, k]
        for site in range(k):
            coefficients[site, output] = system[site, size + output]
            square += coefficients[site, output] ** 2
    return math.sqrt(square)
