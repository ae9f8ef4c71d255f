"""Multinomial logistic regression with a ridge on the slopes, fitted round each query to its weighted neighbours.

Newton's method solves each step by conjugate gradients, preconditioned class by class. With two classes that is the
plain Newton step, and with many it never forms the whole Hessian. The heaviest class is the reference, with logit 0.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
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
from nearkin._compiled.simd import load, multiply_add, store, total, zeros

_MOST_STEPS = 60
_STRIP = 32
# Once a step gains less than this per row, the curvature has settled and the last preconditioner serves again.
_SETTLED = 1e-3


class LogisticScratch(NamedTuple):
    """Working space, with a row for each term or for each class, and a place in it for each neighbour."""

    design: FloatArray
    scaled: FloatArray
    chances: FloatArray
    changes: FloatArray
    lines: FloatArray  # Two rows: the neighbours' weights, and one for passing use.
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
        design=np.zeros((terms, length)),
        scaled=np.zeros((padded, length)),
        chances=np.empty((classes, length)),
        changes=np.empty((classes, length)),
        lines=np.empty((2, length)),
        vectors=np.empty((6, classes * terms)),
        moments=np.empty((terms + 2, padded)),
        factors=np.empty((classes, terms, padded)),
        order=np.empty(terms, np.int64),
        classes=np.empty(length, np.int64),
        present=np.empty(classes, np.int64),
    )


@compiled()
def fit_logistic(
    offsets: FloatArray,
    labels: IntArray,
    starts: IntArray,
    weights: FloatArray,
    parents: IntArray,
    features: IntArray,
    alpha: float,
    work: LogisticScratch,
    shares: FloatArray,
) -> None:
    """Turn each query's ``shares``, its classes' parts of ``weights``, into the local model's probabilities.

    ``offsets`` (from the query), ``labels`` and ``weights`` have an entry for each neighbour of each query.
    """
    design, terms = work.design, len(parents)
    for query in range(len(shares)):
        share, first, given = shares[query], starts[query], weights[starts[query] :]
        count, reference, free = starts[query + 1] - first, ZERO, ZERO
        for label in range(len(share)):
            reference = label if share[label] > share[reference] else reference
        fill(work.vectors[0], 0.0)
        for label in range(len(share)):
            work.present[label] = -1
            if share[label] > 0.0 and label != reference:
                work.vectors[0, free * terms] = math.log(share[label] / share[reference])
                work.present[label], free = free, free + 1
        if not free:
            continue

        # Coordinates are centred and scaled on the neighbourhood, and weights sum to its effective size, so that
        # the ridge means the same everywhere. The query rides along as one more column of the design.
        effective, spread, varying = 1.0 / dot(given, given, count), 0.0, 0
        for i in range(count):
            work.lines[0, i], work.classes[i] = given[i] * effective, work.present[labels[first + i]]
        fill(design[0][: count + 1], 1.0)
        for feature in range(offsets.shape[1]):
            row, origin = design[1 + feature], offsets[first, feature]
            for i in range(count):
                row[i] = offsets[first + i, feature] - origin
            row[count] = -origin
            mean = dot(row, given, count)
            add_multiple(row, -mean, design[0], count + 1)
            multiply_into(work.lines[1], row, given, count)
            variance = dot(work.lines[1], row, count)
            spread, varying = spread + variance, varying + (variance > 0.0)
        unit = math.sqrt(varying) / math.sqrt(spread) if spread > 0.0 else 0.0
        for term in range(1, terms):
            row, parent, linear = design[term], design[parents[term]], design[1 + features[term]]
            for i in range(count + 1):
                row[i] = parent[i] * linear[i] if parents[term] else min(max(row[i] * unit, -1e30), 1e30)

        _maximise(work, count, free, alpha, effective)
        for label in range(len(share)):
            if work.present[label] >= 0:
                share[label] = work.chances[work.present[label], count]
        share[reference] = work.chances[free, count]


@subroutine(inline=True)
def _maximise(work: LogisticScratch, count: int, free: int, alpha: float, effective: float) -> None:
    """Leave the best coefficients in ``vectors[0]``, and the probabilities that they give in ``chances``."""
    coefficients, step, size = work.vectors[0], work.vectors[1], free * len(work.design)
    best, length, gain = np.inf, 0.0, np.inf
    for _ in range(_MOST_STEPS):
        loss = _evaluate(work, count, free, alpha)
        if gain < 1e-11 * effective:
            return
        if loss <= best + 1e-12 * effective:
            gain, best, length = _newton_step(work, count, free, alpha, min(0.1, gain / effective)), loss, 1.0
            add_multiple(coefficients, 1.0, step, size)
        else:
            length *= 0.5
            add_multiple(coefficients, -length, step, size)


@subroutine(inline=True)
def _evaluate(work: LogisticScratch, count: int, free: int, alpha: float) -> float:
    """Set the probabilities, the reference's last, and return the penalised negative log-likelihood."""
    chances, weights, coefficients, pull = work.chances, work.lines[0], work.vectors[0], work.vectors[2]
    _expand(work.design, coefficients, free, count + 1, chances)
    _pull(coefficients, free, len(work.design), alpha, pull)
    loss = 0.5 * dot(coefficients, pull, free * len(work.design))
    for i in range(count + 1):
        chances[free, i], top, mass = 0.0, 0.0, 0.0
        for k in range(free):
            top = max(top, chances[k, i])
        own = chances[work.classes[i], i] if i < count and work.classes[i] >= 0 else 0.0
        for k in range(free + 1):
            chances[k, i] = math.exp(chances[k, i] - top) if chances[k, i] < top else 1.0
            mass += chances[k, i]
        for k in range(free + 1):
            chances[k, i] /= mass
        if i < count:
            loss += weights[i] * (top + math.log(mass) - own)
    return loss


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
    for k in range(blocks):
        chance, change = chances[k], changes[k]
        for i in range(count):
            change[i] = weights[i] * (chance[i] - (work.classes[i] == k))
            line[i] = math.sqrt(weights[i] * (chance[i] * (1.0 - chance[i]) + 1e-12))
        if free > 1 and forcing < _SETTLED:
            continue
        for term in range(terms):
            multiply_into(work.scaled[term], design[term], line, count)
            fill(work.scaled[term, count : count + 4], 0.0)
            fill(work.moments[term], 0.0)
        add_moments(work.scaled, terms, terms, ZERO, count, work.moments)
        for term in range(1, terms):
            work.moments[term, term] += 2.0 * alpha * free / (free + 1) + 1e-12 * work.moments[term, term]
        cholesky(work.moments, terms, terms, work.factors[k], work.order, 0.0)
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
        if free == 1:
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
    for k in range(0, free, 3):
        second, third = min(k + 1, free - 1), min(k + 2, free - 1)
        for term in range(terms):
            a = b = c = zeros(design, 8)
            for i in range(0, whole, 8):
                part = load(design, term * stride + i, 8)
                a = multiply_add(load(values, k * stride + i, 8), part, a)
                b = multiply_add(load(values, second * stride + i, 8), part, b)
                c = multiply_add(load(values, third * stride + i, 8), part, c)
            sums = total(a), total(b), total(c)
            for j in range(min(3, free - k)):
                into[(k + j) * terms + term] += sums[j] + dot(
                    values[k + j, whole:], design[term, whole:], count - whole
                )


@subroutine()
def _pull(coefficients: FloatArray, free: int, terms: int, alpha: float, pull: FloatArray) -> None:
    """The gradient of the ridge. It draws each slope to its mean over the classes, so it favours none of them."""
    for term in range(terms):
        mean = 0.0
        for k in range(free):
            mean += coefficients[k * terms + term] / (free + 1)
        for k in range(free):
            pull[k * terms + term] = 2.0 * alpha * (coefficients[k * terms + term] - mean) if term else 0.0
