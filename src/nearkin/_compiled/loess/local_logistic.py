"""Multinomial logistic regression with a ridge on the slopes, fitted round each query to its weighted neighbours.

Newton's method solves each step by conjugate gradients, preconditioned class by class. With two classes that is the
plain Newton step, and with many it never forms the whole Hessian. The heaviest class is the reference, with logit 0.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.arithmetic import exp_of_minus, quick_log
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.loess.local_solve import (
    ZERO,
    add_moments,
    add_multiple,
    cholesky,
    dot,
    fill,
    multiply_into,
    solve_lower,
    solve_upper,
)
from nearkin._compiled.simd import element, load, multiply_add, store, total, zeros

_MOST_STEPS = 60
_STRIP = 32
# Neighbours whose terms are summed from the cache.
_CHUNK = 256
# Once a step gains less than this per row, the curvature has settled and the last preconditioner serves again.
_SETTLED = 2e-2


class Neighbors(NamedTuple):
    """Query q has the entries from ``starts[q]`` to ``starts[q + 1]``, whose weights sum to one."""

    starts: IntArray
    points: FloatArray
    labels: IntArray
    weights: FloatArray


class LogisticScratch(NamedTuple):
    """Working space, with a row for each term or for each class, and a place in it for each neighbour."""

    centre: FloatArray
    design: FloatArray
    scaled: FloatArray
    chances: FloatArray
    changes: FloatArray
    lines: FloatArray  # Three rows: the neighbours' weights, and two for passing use.
    vectors: FloatArray  # Six flat (class, term) arrays.
    moments: FloatArray
    factors: FloatArray
    order: IntArray
    classes: IntArray  # Each neighbour's class, counted among those present; -1 for the reference.
    present: IntArray


def make_scratch(neighbors: int, terms: int, classes: int) -> LogisticScratch:
    """Space for ``fit_logistic``."""
    length, padded = neighbors // _STRIP * _STRIP + _STRIP + 8, (terms + 3) // 4 * 4
    return LogisticScratch(
        centre=np.empty(terms),
        design=np.zeros((terms, length)),
        scaled=np.zeros((padded, _CHUNK + 8)),
        chances=np.empty((classes, length)),
        changes=np.empty((classes, length)),
        lines=np.empty((3, length)),
        vectors=np.empty((6, classes * terms)),
        moments=np.empty((terms + 2, padded)),
        factors=np.empty((classes, terms, padded)),
        order=np.empty(terms, np.int64),
        classes=np.empty(length, np.int64),
        present=np.empty(classes, np.int64),
    )


@compiled()
def fit_logistic(
    queries: FloatArray,
    stretch: FloatArray,
    neighbors: Neighbors,
    parents: IntArray,
    features: IntArray,
    alpha: float,
    guess: FloatArray,
    work: LogisticScratch,
    shares: FloatArray,
    planes: FloatArray,
) -> None:
    """Turn each query's ``shares``, its classes' parts of the weight, into the local model's probabilities.

    ``stretch`` has factors on the features, for all queries or for each. A row of ``guess`` is a class's intercept and
    slopes, from which the search starts. ``planes``, unless empty, gets the same for the last query's linear terms.
    """
    (starts, points, labels, weights), terms = neighbors, len(parents)
    coefficients, step, width = work.vectors[0], work.vectors[1], queries.shape[1]
    for query in range(len(shares)):
        share, first, given = shares[query], starts[query], weights[starts[query] :]
        count, reference, free = starts[query + 1] - first, ZERO, ZERO
        for label in range(len(share)):
            reference = label if share[label] > share[reference] else reference
        fill(coefficients, 0.0)
        entropy = 0.0
        for label in range(len(share)):
            work.present[label] = -1
            entropy -= share[label] * math.log(share[label]) if share[label] > 0.0 else 0.0
            if share[label] > 0.0 and label != reference:
                coefficients[free * terms] = math.log(share[label] / share[reference])
                work.present[label], free = free, free + 1
        if not free:
            continue

        # Weights sum to the neighbourhood's effective size, so that the ridge means the same everywhere.
        effective = 1.0 / dot(given, given, count)
        for i in range(count):
            work.lines[0, i], work.classes[i] = given[i] * effective, work.present[labels[first + i]]
        factors = stretch[query % len(stretch)]
        unit = _build_design(queries[query], factors, points[first:], given, count, parents, features, work)
        fill(step, 0.0)
        for label in range(len(share) if unit else 0):
            if work.present[label] >= 0:
                at = work.present[label] * terms
                step[at] = guess[label, 0] - guess[reference, 0] - coefficients[at]
                for j in range(width):
                    slope = guess[label, 1 + j] - guess[reference, 1 + j]
                    step[at], step[at + 1 + j] = step[at] + slope * work.centre[j], slope / (unit * factors[j])

        _maximise(work, count, free, alpha, effective, entropy * effective)
        for label in range(len(planes)):
            if work.present[label] >= 0:
                at = work.present[label] * terms
                planes[label, 0] = coefficients[at]
                for j in range(width):
                    planes[label, 1 + j] = coefficients[at + 1 + j] * unit * factors[j]
                    planes[label, 0] -= planes[label, 1 + j] * work.centre[j]
        for label in range(len(share)):
            if work.present[label] >= 0:
                share[label] = work.chances[work.present[label], count]
        share[reference] = work.chances[free, count]


@subroutine(inline=True)
def _build_design(
    query: FloatArray,
    factors: FloatArray,
    points: FloatArray,
    weights: FloatArray,
    count: int,
    parents: IntArray,
    features: IntArray,
    work: LogisticScratch,
) -> float:
    """Centre and scale the coordinates on the neighbourhood, with the query as one more column. Returns the scale."""
    design, spread, varying = work.design, 0.0, 0
    fill(design[0][: count + 1], 1.0)
    for start in range(0, count, _STRIP):
        for j in range(len(query)):
            row, at, factor = design[1 + j, start:], query[j], factors[j]
            origin = (points[0, j] - at) * factor
            for i in range(min(_STRIP, count - start)):
                row[i] = (element(points, (start + i) * len(query) + j) - at) * factor - origin
    for j in range(len(query)):
        row = design[1 + j]
        row[count] = (query[j] - points[0, j]) * factors[j]
        mean = dot(row, weights, count)
        work.centre[j] = points[0, j] + mean / factors[j]
        add_multiple(row, -mean, design[0], count + 1)
        multiply_into(work.lines[1], row, weights, count)
        variance = dot(work.lines[1], row, count)
        spread, varying = spread + variance, varying + (variance > 0.0)
    unit = math.sqrt(varying) / math.sqrt(spread) if spread > 0.0 else 0.0
    for term in range(1, len(parents)):
        row = design[term]
        if parents[term]:
            multiply_into(row, design[parents[term]], design[1 + features[term]], count + 1)
        else:
            for i in range(count + 1):
                row[i] = min(max(row[i] * unit, -1e30), 1e30)
    return unit


@subroutine(inline=True)
def _maximise(work: LogisticScratch, count: int, free: int, alpha: float, effective: float, best: float) -> None:
    """Leave the best coefficients in ``vectors[0]``, and the probabilities that they give in ``chances``.

    The first step to try is given in ``vectors[1]``. ``best`` is the loss before it.
    """
    coefficients, step, size = work.vectors[0], work.vectors[1], free * len(work.design)
    length, gain = 1.0, np.inf
    if not dot(step, step, size) < 1e6:  # Taking back so long a step would leave its rounding behind.
        fill(step, 0.0)
        best = np.inf
    add_multiple(coefficients, 1.0, step, size)
    for _ in range(_MOST_STEPS):
        loss = _evaluate(work, count, free, alpha)
        if gain < 1e-11 * effective:
            return
        if loss <= best + 1e-12 * effective:
            gain, best, length = _newton_step(work, count, free, alpha, min(0.1, gain / effective)), loss, 1.0
            add_multiple(coefficients, 1.0, step, size)
        elif gain == np.inf:  # The guess is worse than no slopes at all.
            add_multiple(coefficients, -1.0, step, size)
            best = np.inf
        else:
            length *= 0.5
            add_multiple(coefficients, -length, step, size)


@subroutine(inline=True)
def _evaluate(work: LogisticScratch, count: int, free: int, alpha: float) -> float:
    """Set the probabilities, the reference's last, and return the penalised negative log-likelihood."""
    chances, coefficients, pull = work.chances, work.vectors[0], work.vectors[2]
    weights, top, mass = work.lines[0], work.lines[1], work.lines[2]
    _expand(work.design, coefficients, free, count + 1, chances)
    _pull(coefficients, free, len(work.design), alpha, pull)
    fill(chances[free][: count + 1], 0.0)
    fill(top[: count + 1], 0.0)
    fill(mass[: count + 1], 0.0)
    for k in range(free):
        logits = chances[k]
        for i in range(count + 1):
            top[i] = max(top[i], logits[i])
    loss = 0.5 * dot(coefficients, pull, free * len(work.design))
    for i in range(count):
        loss += weights[i] * (top[i] - chances[work.classes[i] if work.classes[i] >= 0 else free, i])
    for k in range(free + 1):
        chance = chances[k]
        for i in range(count + 1):
            chance[i] = exp_of_minus(top[i] - chance[i])
        add_multiple(mass, 1.0, chance, count + 1)
    for i in range(count + 1):
        top[i] = 1.0 / mass[i]
    for k in range(free + 1):
        multiply_into(chances[k], chances[k], top, count + 1)
    for i in range(count):
        mass[i] = quick_log(mass[i])
    return loss + dot(weights, mass, count)


@subroutine(inline=True)
def _factorise(work: LogisticScratch, count: int, k: int, ridge: float) -> None:
    """The Cholesky factor of one class's block of the Hessian."""
    terms, roots = len(work.design), work.lines[1]
    for term in range(terms):
        fill(work.moments[term], 0.0)
    for start in range(0, count, _CHUNK):
        length, chance, weights = min(_CHUNK, count - start), work.chances[k, start:], work.lines[0, start:]
        for i in range(length):
            roots[i] = math.sqrt(weights[i] * (chance[i] * (1.0 - chance[i]) + 1e-12))
        for term in range(terms):
            multiply_into(work.scaled[term], work.design[term, start:], roots, length)
            store(work.scaled[term], length, zeros(roots, 4))
        add_moments(work.scaled, terms, terms, ZERO, length, work.moments)
    for term in range(1, terms):
        work.moments[term, term] += ridge + 1e-12 * work.moments[term, term]
    cholesky(work.moments, terms, terms, work.factors[k], work.order, 0.0)


@subroutine(inline=True)
def _newton_step(work: LogisticScratch, count: int, free: int, alpha: float, forcing: float) -> float:
    """Put the step in ``vectors[1]``, and return twice the gain that it promises."""
    design, chances, changes, weights, line = work.design, work.chances, work.changes, work.lines[0], work.lines[1]
    step, image, residual, eased, direction = (
        work.vectors[1],
        work.vectors[2],
        work.vectors[3],
        work.vectors[4],
        work.vectors[5],
    )
    terms = len(design)
    size, blocks = free * terms, free + (free > 1)
    # With few terms, a fresh factor is cheaper than the iterations that it saves.
    is_fresh = forcing >= _SETTLED or (free == 1 and terms < 12)
    for k in range(blocks if is_fresh else 0):
        _factorise(work, count, k, 2.0 * alpha * free / (free + 1))
    for k in range(free):
        chance, change = chances[k], changes[k]
        for i in range(count):
            change[i] = weights[i] * (chance[i] - (work.classes[i] == k))
    _contract(design, changes, free, count, image)  # Added to the ridge's pull, this is the gradient.
    for j in range(size):
        step[j], residual[j], direction[j] = 0.0, -image[j], 0.0
    first, before, gain = 0.0, 1.0, 0.0
    for turn in range(2 * size):
        # Moving all the free classes together is moving the reference, so its block eases their summed residuals.
        fill(residual[size:], 0.0)
        for k in range(free):
            add_multiple(residual[size:], 1.0, residual[k * terms :], terms)
        for k in range(blocks):
            solve_lower(work.factors[k], work.order, terms, residual[k * terms :], eased[k * terms :])
            solve_upper(work.factors[k], work.order, terms, eased[k * terms :])
        for k in range(free if blocks > free else 0):
            add_multiple(eased[k * terms :], 1.0, eased[size:], terms)
        now = dot(residual, eased, size)
        first = first if turn else now
        if not now > max(forcing, 1e-10) * first:
            break
        if free == 1 and is_fresh:
            add_multiple(step, 1.0, eased, size)
            return now
        for j in range(size):
            direction[j] = eased[j] + now / before * direction[j]
        _expand(design, direction, free, count, changes)
        fill(line[:count], 0.0)
        for k in range(free):
            chance, change = chances[k], changes[k]
            for i in range(count):
                line[i] += chance[i] * change[i]
        for k in range(free):
            chance, change = chances[k], changes[k]
            for i in range(count):
                change[i] = weights[i] * (chance[i] * (change[i] - line[i]) + 1e-12 * change[i])
        _pull(direction, free, terms, alpha, image)
        _contract(design, changes, free, count, image)
        length, before = now / dot(direction, image, size), now
        add_multiple(step, length, direction, size)
        add_multiple(residual, -length, image, size)
        gain += length * now
    return gain


@subroutine()
def _expand(design: FloatArray, coefficients: FloatArray, free: int, count: int, logits: FloatArray) -> None:
    """A strip of the design serves every class from the cache. The last strip runs into the rows' padding."""
    terms, stride = design.shape
    for i in range(0, count, _STRIP):
        for k in range(free):
            sums = zeros(design, _STRIP)
            for term in range(terms):
                sums = multiply_add(load(design, term * stride + i, _STRIP), coefficients[k * terms + term], sums)
            store(logits, k * stride + i, sums)


@subroutine()
def _contract(design: FloatArray, values: FloatArray, free: int, count: int, into: FloatArray) -> None:
    """Add ``values @ design.T``, three classes at a time so that each load of the design serves three sums."""
    (terms, stride), whole = design.shape, count - count % 8
    for start in range(0, whole, 2 * _CHUNK):
        stop = min(start + 2 * _CHUNK, whole)
        for k in range(0, free - 2, 3):
            for term in range(terms):
                a = b = c = zeros(design, 8)
                for i in range(start, stop, 8):
                    part = load(design, term * stride + i, 8)
                    a = multiply_add(load(values, k * stride + i, 8), part, a)
                    b = multiply_add(load(values, (k + 1) * stride + i, 8), part, b)
                    c = multiply_add(load(values, (k + 2) * stride + i, 8), part, c)
                for j, sums in enumerate((a, b, c)):
                    into[(k + j) * terms + term] += total(sums)
        for k in range(free - free % 3, free):
            for term in range(terms):
                into[k * terms + term] += dot(values[k, start:], design[term, start:], stop - start)
    for k in range(free if whole < count else 0):
        for term in range(terms):
            into[k * terms + term] += dot(values[k, whole:], design[term, whole:], count - whole)


@subroutine()
def _pull(coefficients: FloatArray, free: int, terms: int, alpha: float, pull: FloatArray) -> None:
    """The gradient of the ridge. It draws each slope to its mean over the classes, so it favours none of them."""
    for term in range(terms):
        mean = 0.0
        for k in range(free):
            mean += coefficients[k * terms + term] / (free + 1)
        for k in range(free):
            pull[k * terms + term] = 2.0 * alpha * (coefficients[k * terms + term] - mean) if term else 0.0
