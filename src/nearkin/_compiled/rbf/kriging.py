"""Kriging from each query's neighbours, a query in each SIMD lane.

A covariance needs no pivoting, so all lanes take the same steps. Symmetric elimination of the sites and the trend in

    K + nugget
    P'            0
    k'            p'    1
    values'       0     0

leaves the variance where the 1 was, and minus the prediction below it. The triangle is stored row after row.
"""

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.rbf.interpolation import expand_tail, find_axes, gather_offsets, orthonormalise
from nearkin._compiled.rbf.radial import apply_radial, bend_to_arcs
from nearkin._compiled.simd import load, multiply_add, store, zeros

_LANES = 4


@subroutine(inline=True)
def _at(row: int, column: int) -> int:
    return ((row * (row + 1) >> 1) + column) * _LANES


@compiled(allocates=True)
def krige_neighborhoods(
    kernel: int,
    epsilon: float,
    diameter: float,
    recipes: IntArray,
    sites: FloatArray,
    covariates: FloatArray,
    values: FloatArray,
    nuggets: FloatArray,
    queries: FloatArray,
    neighbors: IntArray,
    results: FloatArray,
    weights: FloatArray,
) -> None:
    """A query's row holds its coordinates, then its covariates. ``neighbors`` has shape (queries, k).

    Fills each row of ``results`` with the prediction, its variance without a nugget, and the sites' least pivot.
    ``weights`` has shape (queries, k), or (queries, 0) if they are not wanted.
    """
    k, width, monomials = neighbors.shape[1], sites.shape[1], len(recipes) + 1
    size = k + monomials + covariates.shape[1]
    columns, offsets, noise = np.zeros((width, k + 1)), np.zeros((width, k)), np.empty(width)
    axes, terms, places = np.zeros((width, width)), np.zeros((size - k, k + 1)), np.zeros((k + 1, width, _LANES))
    triangle, inverses, spare = np.zeros(_at(size + 5, 0)), np.zeros((size + 1, _LANES)), np.zeros(size * _LANES)
    for first in range(0, len(queries), _LANES):
        triangle[_at(k, 0) :] = 0.0
        for lane in range(_LANES):
            query = min(first + lane, len(queries) - 1)
            rows = neighbors[query]
            factor = epsilon * gather_offsets(sites, rows, queries[query, :width], columns, noise)
            for column in range(width):
                for point in range(k + 1):
                    places[point, column, lane] = columns[column, point] * factor
            if monomials > 1:
                for column in range(width):
                    for site in range(k):
                        offsets[column, site] = columns[column, site]
                find_axes(offsets, noise, axes)
            expand_tail(columns, axes, recipes, terms[:monomials])
            for covariate in range(covariates.shape[1]):
                terms[monomials + covariate, k] = queries[query, width + covariate]
                for site in range(k):
                    terms[monomials + covariate, site] = covariates[rows[site], covariate]
            _border(terms, orthonormalise(terms, k), values, rows, lane, triangle)
        _square_distances(places, size, triangle)
        for correlations in (triangle[: _at(k, 0)], triangle[_at(size, 0) : _at(size, k)]):
            if diameter:
                bend_to_arcs(diameter, correlations)
            apply_radial(kernel, correlations)
        for lane in range(_LANES):
            for site in range(k):
                triangle[_at(site, site) + lane] += nuggets[neighbors[min(first + lane, len(queries) - 1), site]]
        _eliminate(triangle, size, inverses, spare)
        for lane in range(min(_LANES, len(queries) - first)):
            least = 1.0
            for site in range(k):
                least = min(least, triangle[_at(site, site) + lane])
            results[first + lane, 0] = -triangle[_at(size + 1, size) + lane]
            results[first + lane, 1] = triangle[_at(size, size) + lane]
            results[first + lane, 2] = least
            if weights.shape[1]:
                _substitute(triangle, size, inverses, lane, weights[first + lane])


@subroutine()
def _border(terms: FloatArray, kept: int, values: FloatArray, rows: IntArray, lane: int, triangle: FloatArray) -> None:
    """One lane's rows for the trend and the values. A term that the sites cannot support is tied to nothing."""
    k, size = len(rows), len(rows) + len(terms)
    for term in range(kept):
        triangle[_at(size, k + term) + lane] = terms[term, k]
        for site in range(k):
            triangle[_at(k + term, site) + lane] = terms[term, site]
    for row in range(k + kept, size + 1):
        triangle[_at(row, row) + lane] = 1.0
    for site in range(k):
        triangle[_at(size + 1, site) + lane] = values[rows[site]]


@subroutine()
def _square_distances(places: FloatArray, size: int, triangle: FloatArray) -> None:
    """Among the sites, and in row ``size`` from the query, which is the last of the ``places``."""
    k, width = len(places) - 1, places.shape[1]
    for point in range(k + 1):
        start = _at(point if point < k else size, 0)
        for site in range(min(point + 1, k)):
            store(triangle, start + site * _LANES, zeros(triangle, _LANES))
        for column in range(width):
            here = load(places, (point * width + column) * _LANES, _LANES)
            for site in range(min(point + 1, k)):
                gap, at = here - load(places, (site * width + column) * _LANES, _LANES), start + site * _LANES
                store(triangle, at, multiply_add(gap, gap, load(triangle, at, _LANES)))


@subroutine()
def _eliminate(triangle: FloatArray, size: int, inverses: FloatArray, factors: FloatArray) -> None:
    """Crout's L D L', a column at a time, leaving L D. Rows go four at a time, so the triangle needs spare ones."""
    for column in range(size + 1):
        end = column * _LANES
        for step in range(0, end, _LANES):
            store(factors, step, load(triangle, _at(column, 0) + step, _LANES) * load(inverses, step, _LANES))
        for row in range(column, size + 2, 4):
            a, b, c, d = _at(row, 0), _at(row + 1, 0), _at(row + 2, 0), _at(row + 3, 0)
            sum_a = sum_b = sum_c = sum_d = zeros(triangle, _LANES)
            for step in range(0, end, _LANES):
                factor = load(factors, step, _LANES)
                sum_a = multiply_add(load(triangle, a + step, _LANES), factor, sum_a)
                sum_b = multiply_add(load(triangle, b + step, _LANES), factor, sum_b)
                sum_c = multiply_add(load(triangle, c + step, _LANES), factor, sum_c)
                sum_d = multiply_add(load(triangle, d + step, _LANES), factor, sum_d)
            store(triangle, a + end, load(triangle, a + end, _LANES) - sum_a)
            store(triangle, b + end, load(triangle, b + end, _LANES) - sum_b)
            store(triangle, c + end, load(triangle, c + end, _LANES) - sum_c)
            store(triangle, d + end, load(triangle, d + end, _LANES) - sum_d)
        store(inverses, end, 1.0 / load(triangle, _at(column, column), _LANES))


@subroutine()
def _substitute(triangle: FloatArray, size: int, inverses: FloatArray, lane: int, weights: FloatArray) -> None:
    """Back substitution in one lane, which uses up the query's row."""
    for row in range(size - 1, -1, -1):
        weight = triangle[_at(size, row) + lane] * inverses[row, lane]
        for column in range(row):
            triangle[_at(size, column) + lane] -= weight * triangle[_at(row, column) + lane]
        if row < len(weights):
            weights[row] = weight
