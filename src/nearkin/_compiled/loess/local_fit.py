"""Fit a weighted polynomial round each query. Consecutive queries share a list of candidate rows."""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.kernels import GAUSSIAN, TRICUBE, UNIFORM, kernel_value
from nearkin._compiled.loess.local_reach import EDGE, Window, keep_within, squared_distances, squared_reach
from nearkin._compiled.loess.local_solve import (
    WELL_CONDITIONED,
    ZERO,
    add_moments,
    add_multiple,
    cholesky,
    dot,
    fill,
    multiply_into,
    orthogonalise,
    scale_into,
    solve_lower,
    solve_upper,
)
from nearkin._compiled.simd import at_most, greater, lane, load, root, store, trailing_zeros, zeros

# Rows of the design that are built at a time, so that their moments are summed from the cache.
_CHUNK = 256
# Rows that span less than this share of their distance from the query support no slope.
_LEAST_EXTENT = 1e-10
# A fit reproduces a straight line if the errors of its terms cancel to within this share of their sizes.
_LINE_TOLERANCE = 1e-5


class Terms(NamedTuple):
    """Monomials by rising degree. Each but the first is an earlier one, its parent, times a feature."""

    parents: IntArray
    features: IntArray
    degrees: IntArray


class Stored(NamedTuple):
    """The stored rows. An empty array of weights or robustness stands for ones."""

    points: FloatArray
    targets: FloatArray
    weights: FloatArray
    robustness: FloatArray


class QueryBatch(NamedTuple):
    """The queries; ``group`` of them in turn share ``rows[starts[g]:starts[g + 1]]``."""

    queries: FloatArray
    group: int
    starts: IntArray
    rows: IntArray
    left_out: IntArray  # A row for each query to ignore, or empty.
    stretch: FloatArray  # Factors on the features' differences: one row for all queries, or a row for each.


class Answers(NamedTuple):
    """Where results go. All but ``values`` may be empty, and are then not computed."""

    values: FloatArray
    gradients: FloatArray
    spread: FloatArray  # Per query: the influence of a unit weight on it, sum(influence²), sum(influence² / weight).
    starts: IntArray
    rows: IntArray
    distances: FloatArray
    influence: FloatArray


class Scratch(NamedTuple):
    """Working space. The first six have a place per candidate, two a row per feature, and the rest per term."""

    table: FloatArray  # Feature-major: coordinates, targets, weights, robustness.
    design: FloatArray
    squared: FloatArray
    near: FloatArray
    weights: FloatArray
    picked: IntArray
    offsets: FloatArray
    units: FloatArray
    moments: FloatArray
    factor: FloatArray
    order: IntArray
    at_query: FloatArray
    solution: FloatArray
    other: FloatArray


def make_scratch(candidates: int, features: int, terms: int, outputs: int) -> Scratch:
    """Space for ``fit_local``. Pages that it does not touch cost nothing."""
    length = (candidates + 32) // 16 * 16 + 8  # An odd number of cache lines keeps rows out of each other's sets.
    columns = (terms + outputs + 3) // 4 * 4
    return Scratch(
        table=np.empty((features + outputs + 2, length)),
        design=np.zeros((columns, length)),
        squared=np.empty(length),
        near=np.empty(length),
        weights=np.empty(length),
        picked=np.empty(length, np.int64),
        offsets=np.empty((features, _CHUNK + 8)),
        units=np.empty(features),
        moments=np.empty((terms + 2, columns)),
        factor=np.empty((terms, columns)),
        order=np.empty(terms, np.int64),
        at_query=np.empty(terms),
        solution=np.empty(terms),
        other=np.empty(terms),
    )


@compiled()
def fit_local(stored: Stored, batch: QueryBatch, window: Window, terms: Terms, work: Scratch, answers: Answers) -> None:
    """Fill in the answers. A query that reaches no row of positive weight leaves its answers as they were."""
    features, outputs = stored.points.shape[1], stored.targets.shape[1]
    size, columns = len(terms.parents), len(terms.parents) + outputs
    traced = len(answers.spread) > 0 or len(answers.starts) > 0
    weighted = len(stored.weights) > 0 or len(stored.robustness) > 0
    rows, reach = batch.rows, 1.0
    for query in range(len(batch.queries)):
        if query % batch.group == 0:
            part = query // batch.group
            rows = batch.rows[batch.starts[part] : batch.starts[part + 1]]
            _gather(stored, rows, work.table)
        point, squared = batch.queries[query], work.squared
        squared_distances(work.table, len(rows), point, batch.stretch[query % len(batch.stretch)], squared)
        if len(batch.left_out):
            ignored = batch.left_out[query]
            for i in range(len(rows)):
                squared[i] = np.nan if rows[i] == ignored else squared[i]
        reach = squared_reach(squared, len(rows), window, ZERO, reach, work.near, work.picked)
        count = keep_within(squared, len(rows), reach, work.picked, work.near)
        anchor, peak = _weigh(window, reach, count, weighted, work)
        if len(answers.starts):
            answers.starts[query + 1] = answers.starts[query]
        if anchor < 0:
            continue

        # Centred on its heaviest row, a feature that is constant here is exactly zero, however far off the query is.
        origin, unit = work.picked[anchor], 1.0 / math.sqrt(reach) if 1e-300 < reach < np.inf else 1.0
        _set_units(point, origin, unit if window.size else max(unit, 1.0), count, work)
        _build_design(terms, outputs, count, origin, traced, work)
        rank = cholesky(work.moments, size, columns, work.factor, work.order, WELL_CONDITIONED)
        orthonormal = rank == 0
        if orthonormal:
            if not traced and count > _CHUNK:
                _build_design(terms, outputs, count, origin, orthonormal, work)
            rank = orthogonalise(
                work.design, count, terms.degrees, columns, work.moments, work.factor, work.order, work.other
            )
        work.at_query[0] = 1.0
        for term in range(1, size):
            feature = terms.features[term]
            offset = (point[feature] - work.table[feature, origin]) * work.units[feature]
            work.at_query[term] = work.at_query[terms.parents[term]] * offset
        for feature in range(features if len(answers.gradients) else 0):
            _differentiate(terms, feature, work.units[feature], work.at_query, work.other)
            solve_lower(work.factor, work.order, rank, work.other, work.solution)
            for output in range(outputs):
                answers.gradients[query, output, feature] = _combine(work, rank, size + output)
        solve_lower(work.factor, work.order, rank, work.at_query, work.solution)
        for output in range(outputs):
            answers.values[query, output] = work.table[features + output, origin] + _combine(work, rank, size + output)
        if traced:
            if len(answers.spread):
                answers.spread[query, 0] = dot(work.solution, work.solution, rank) / peak
            if not orthonormal:
                solve_upper(work.factor, work.order, rank, work.solution)
            _trace(rank, count, anchor, rows, query, len(stored.weights) > 0, work, answers)
            if len(answers.spread) and not _supports_query(point, rank < size, count, work):
                answers.spread[query, 2] = np.nan


@subroutine()
def _gather(stored: Stored, rows: IntArray, table: FloatArray) -> None:
    features, outputs = stored.points.shape[1], stored.targets.shape[1]
    for i in range(len(rows)):
        row = rows[i]
        for feature in range(features):
            table[feature, i] = stored.points[row, feature]
        for output in range(outputs):
            table[features + output, i] = stored.targets[row, output]
        table[features + outputs, i] = stored.weights[row] if len(stored.weights) else 1.0
        table[features + outputs + 1, i] = stored.robustness[row] if len(stored.robustness) else 1.0


@subroutine()
def _weigh(window: Window, reach: float, count: int, weighted: bool, work: Scratch) -> tuple[int, float]:
    """Set ``work.weights`` to the roots of the picked rows' weights, as shares of the greatest.

    Returns the heaviest row's place, or -1 if none has weight, and the greatest weight. Where all weights vanish,
    robustness is given up first. Next the kernel is, so that rows at the very end of the bandwidth count.
    """
    weights, picked = work.weights, work.picked
    prior, robustness = work.table[len(work.table) - 2], work.table[len(work.table) - 1]
    for attempt in range(4 if window.bandwidth == 0.0 else 2):
        _apply_kernel(window, window.kernel if attempt < 2 else UNIFORM, reach, work.near, count, weights)
        if weighted:
            for i in range(count):
                weights[i] *= prior[np.uint64(picked[i])] * (1.0 if attempt % 2 else robustness[np.uint64(picked[i])])
        most = zeros(weights, 4)
        store(weights, count, most)
        for i in range(0, count, 4):
            most = greater(load(weights, i, 4), most)
        peak = max(max(lane(most, 0), lane(most, 1)), max(lane(most, 2), lane(most, 3)))
        if peak > 1e-300:
            anchor = ZERO
            while not at_most(peak, load(weights, anchor, 4)):
                anchor += 4
            anchor += trailing_zeros(at_most(peak, load(weights, anchor, 4)))
            for i in range(0, count, 4):
                store(weights, i, root(load(weights, i, 4) * (1.0 / peak)))
            return anchor, peak
    return -1, 0.0


@subroutine()
def _apply_kernel(window: Window, kernel: int, reach: float, near: FloatArray, count: int, weights: FloatArray) -> None:
    width = window.bandwidth if window.bandwidth > 0.0 else math.sqrt(reach) * window.inflation
    inverse = min(1.0 / width, 1e300)
    if kernel == GAUSSIAN:
        # As shares of the nearest row's, the weights of a far query do not all underflow.
        nearest = np.inf
        for i in range(count):
            nearest = min(nearest, near[i])
        for i in range(count):
            weights[i] = math.exp(-0.5 * ((near[i] - nearest) * inverse) * inverse)
    elif kernel == TRICUBE:  # The usual kernel gets a loop of its own, which is sure to vectorise.
        for i in range(count):
            u = math.sqrt(near[i]) * inverse
            weights[i] = kernel_value(TRICUBE, u) if u < 1.0 - EDGE else 0.0
    else:
        end = 1.0 + EDGE if kernel == UNIFORM else 1.0 - EDGE
        for i in range(count):
            u = math.sqrt(near[i]) * inverse
            weights[i] = kernel_value(kernel, min(u, 1.0)) if u < end else 0.0
    if 0 < window.size < count and reach > 0.0:  # Rows tied for the last places share them.
        tied = 0
        for i in range(count):
            tied += near[i] == reach
        share = (window.size - (count - tied)) / tied
        for i in range(count):
            weights[i] *= share if near[i] == reach else 1.0


@subroutine(inline=True)
def _set_units(point: FloatArray, origin: int, unit: float, count: int, work: Scratch) -> None:
    """The factor on each feature's offsets: 0 if, seen from the query, its values differ only as rounding would."""
    for feature in range(len(point)):
        column, work.units[feature] = work.table[feature], 0.0
        least = _LEAST_EXTENT * abs(point[feature] - column[origin])
        for i in range(count):
            if work.weights[i] > 0.0 and abs(column[work.picked[i]] - column[origin]) > least:
                work.units[feature] = unit
                break


@subroutine()
def _build_design(terms: Terms, outputs: int, count: int, origin: int, whole: bool, work: Scratch) -> None:
    """Sum the moments of the weighted terms and targets. Unless ``whole``, each chunk overwrites the one before."""
    features, size = len(work.offsets), len(terms.parents)
    for term in range(len(work.moments)):
        fill(work.moments[term], 0.0)
    for start in range(0, count, _CHUNK):
        length, place = min(_CHUNK, count - start), start if whole else 0
        picked, roots = work.picked[start:], work.weights[start:]
        for feature in range(features if size > 1 else 0):
            column, offsets = work.table[feature], work.offsets[feature]
            centre, unit = column[origin], work.units[feature]
            for i in range(length):
                offsets[i] = (column[np.uint64(picked[i])] - centre) * unit
        scale_into(work.design[0, place:], 1.0, roots, length)
        for term in range(1, size):
            parent = work.design[terms.parents[term], place:]
            multiply_into(work.design[term, place:], parent, work.offsets[terms.features[term]], length)
        for output in range(outputs):
            row, column = work.design[size + output, place:], work.table[features + output]
            centre = column[origin]
            for i in range(length):
                row[i] = (column[np.uint64(picked[i])] - centre) * roots[i]
        for i in range(place + length, place + length + -length % 4):
            for term in range(size + outputs):
                work.design[term, i] = 0.0
        add_moments(work.design, size, size + outputs, place, place + length, work.moments)


@subroutine(inline=True)
def _differentiate(terms: Terms, feature: int, unit: float, at_query: FloatArray, slopes: FloatArray) -> None:
    slopes[0] = 0.0
    for term in range(1, len(slopes)):
        parent, last = terms.parents[term], terms.features[term]
        slopes[term] = slopes[parent] * at_query[1 + last] + (at_query[parent] * unit if last == feature else 0.0)


@subroutine(inline=True)
def _combine(work: Scratch, rank: int, column: int) -> float:
    result = 0.0
    for step in range(rank):
        result += work.solution[step] * work.factor[step, column]
    return result


@subroutine()
def _trace(
    rank: int, count: int, anchor: int, rows: IntArray, query: int, weighted: bool, work: Scratch, answers: Answers
) -> None:
    """Each picked row's influence on the fitted value, from the coefficients of the design's rows in the solution."""
    influence = work.squared
    fill(influence[:count], 0.0)
    for step in range(rank):
        add_multiple(influence, work.solution[step], work.design[work.order[step]], count)
    # Targets were measured from the anchor's, which thereby takes up the rounding in the sum.
    rest = 1.0 - dot(influence, work.weights, count)
    multiply_into(influence, influence, work.weights, count)
    influence[anchor] += rest
    if len(answers.spread):
        prior, squares = work.table[len(work.table) - 2], dot(influence, influence, count)
        variance = 0.0 if weighted else squares
        for i in range(count if weighted else 0):
            variance += influence[i] * influence[i] / max(prior[np.uint64(work.picked[i])], 1e-300)
        answers.spread[query, 1], answers.spread[query, 2] = squares, variance
    if len(answers.starts):
        end = answers.starts[query]
        for i in range(count):
            if work.weights[i] > 0.0:
                answers.rows[end], answers.distances[end] = rows[work.picked[i]], math.sqrt(work.near[i])
                answers.influence[end] = influence[i]
                end += 1
        answers.starts[query + 1] = end


@subroutine()
def _supports_query(point: FloatArray, has_dropped_terms: bool, count: int, work: Scratch) -> bool:
    """Whether the rows in reach show how the target changes on the way from them to the query.

    One distant row does not, nor do rows on a line that misses the query. The fit then takes that slope for zero, and
    its variance says nothing about the error. The test is whether the influences that ``_trace`` left in the scratch
    space would reproduce a straight line along each feature.
    """
    influence = work.squared
    for feature in range(len(point)):
        if has_dropped_terms or work.units[feature] == 0.0:
            error = size = 0.0
            for i in range(count):
                offset = work.table[feature, work.picked[i]] - point[feature]
                error += influence[i] * offset
                if work.weights[i] > 0.0:
                    size += abs(offset) * max(abs(influence[i]), 1.0 / count)
            # Values that are equal but for rounding must not count as a gap.
            if abs(error) > _LINE_TOLERANCE * size + 1e-14 * abs(point[feature]):
                return False
    return True
