"""Gradient descent on the smooth leave-one-out loss, over candidates that stay fixed for a few steps."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from nearkin._arrays import FloatArray, IntArray
from nearkin.encoding.vectors import Encoding, dense
from nearkin.search.threads import blocks, run
from nearkin.tabular.sample import Sample
from nearkin.tabular.soft_neighbors import Slope, SoftNeighbors

CANDIDATES = 40
_LINEAR_CANDIDATES = 64
_TERMS_PER_TASK = 2**18
_STEPS = 10
# SoftNeighbors drawn under one set of weights say little about very different ones.
_STRIDE = 1.5
_REACH = 6.0
_LOG_SHARPNESS = (np.log(0.8), np.log(10.0))
_LOG_RIDGE = (-9.0, 4.0)


@dataclass(frozen=True)
class Fit:
    """One fold's parameters, all of them logarithms.

    A part's multiplier is its prior times the weights of its attribute and of itself. The penalty pulls
    ``attributes`` towards ``anchors`` and ``parts`` towards 0. If local fits slope, they do so along the ``sloped``
    parts, each under the shared ``ridge`` times its own.
    """

    p: int
    attributes: FloatArray
    anchors: FloatArray
    parts: FloatArray
    sloped: IntArray
    ridges: FloatArray
    ridge: float = np.log(0.1)
    sharpness: float = np.log(2.0)

    @classmethod
    def equal(cls, encoding: Encoding, p: int) -> "Fit":
        attributes = np.zeros(len(encoding.codings))
        return cls(p, attributes, attributes, np.zeros(len(encoding.parts)), np.empty(0, np.intp), np.empty(0))

    def pinning(self, sample: Sample) -> "Fit":
        """The fit with the given weights back in place."""
        free = ~sample.pinned
        return replace(self, attributes=self.attributes * free, parts=self.parts * free[sample.encoding.attributes])

    def multipliers(self, encoding: Encoding) -> FloatArray:
        logs = self.attributes[encoding.attributes] + self.parts
        return encoding.multipliers * np.exp(logs - logs.max())

    def part_ridges(self) -> FloatArray:
        """The penalty on slopes along each part, in standard units; infinite along those that do not slope."""
        ridges = np.full(len(self.parts), np.inf)
        ridges[self.sloped] = np.exp(self.ridge + self.ridges)
        return ridges


class CandidateLists:
    """Some rows' candidates ``among`` others, as found under one fit."""

    def __init__(self, sample: Sample, fit: Fit, queries: IntArray, among: IntArray) -> None:
        self.sample, encoding = sample, sample.encoding
        length = min(_LINEAR_CANDIDATES if len(fit.sloped) else CANDIDATES, sample.others(among))
        found = sample.nearest(fit.multipliers(encoding), fit.p, queries, among, length)
        sloped = np.flatnonzero(np.isin(encoding.owners, fit.sloped))
        self.slope_owners = np.searchsorted(fit.sloped, encoding.owners[sloped])
        instances, asked = (np.ascontiguousarray(dense(each[:, sloped]), np.float64) for each in sample.vectors(fit.p))

        def gather(span: slice) -> SoftNeighbors:
            coordinates = (found[span].ravel(), instances, asked[queries[span]]) if len(sloped) else None
            pairs = queries[span], found[span]
            return SoftNeighbors(sample.terms(fit.p, *pairs), sample.outcomes(*pairs), sample.classes, coordinates)

        # Blocks do not depend on the number of threads, so neither do the sums.
        spans = blocks(len(queries), max(16, _TERMS_PER_TASK // (length * len(encoding.parts))))
        self.blocks = run(gather, spans, sample.n_jobs)

    def slope(self, fit: Fit) -> Slope:
        """The queries' losses, and their sum's gradient in the logarithms of multipliers, sharpness and ridges."""
        weights = fit.multipliers(self.sample.encoding) ** fit.p
        sharpness, ridges = float(np.exp(fit.sharpness)), np.exp(fit.ridge + fit.ridges)[self.slope_owners]
        slopes = run(lambda block: block.slope(weights, sharpness, ridges), self.blocks, self.sample.n_jobs)
        losses, by_weight, by_sharpness, by_ridge = zip(*slopes, strict=True)
        by_part = fit.p * weights * np.sum(by_weight, axis=0)
        by_slope = np.bincount(self.slope_owners, np.sum(by_ridge, axis=0), len(fit.sloped)).astype(np.float64)
        return Slope(np.concatenate(losses, dtype=np.float64), by_part, sum(by_sharpness), by_slope)


def descend(lists: CandidateLists, fit: Fit, strength: float) -> Fit:
    """A few steps of L-BFGS on the negative log posterior. An infinite ``strength`` holds the weights still."""
    attributes = lists.sample.encoding.attributes
    start = np.concatenate([fit.attributes, fit.parts, fit.ridges, [fit.ridge, fit.sharpness]])
    cuts = np.cumsum([len(fit.attributes), len(fit.parts), len(fit.ridges), 1])
    weights = slice(cuts[1])
    anchors = np.pad(fit.anchors, (0, len(start) - cuts[0]))
    pulls = np.repeat([strength, min(strength, 1.0), 0], [cuts[1], len(fit.ridges), 2])
    # An attribute's first part has no weight but the attribute's.
    pulls[cuts[0] + np.flatnonzero(np.diff(attributes, prepend=-1))] = np.inf
    pulls[weights][np.append(lists.sample.pinned, lists.sample.pinned[attributes])] = np.inf
    free = pulls < np.inf
    bounds = np.array([(-_REACH, _REACH)] * cuts[2] + [_LOG_RIDGE, _LOG_SHARPNESS])
    bounds[weights] = np.clip(start[weights, None] + [-_STRIDE, _STRIDE], -_REACH, _REACH)

    def moved(chosen: FloatArray) -> Fit:
        vector = start.copy()
        vector[free] = chosen
        own, parts, ridges, (ridge,), (sharpness,) = np.split(vector, cuts)
        return replace(fit, attributes=own, parts=parts, ridges=ridges, ridge=ridge, sharpness=sharpness)

    def objective(chosen: FloatArray) -> tuple[float, FloatArray]:
        losses, by_part, by_sharpness, by_ridge = lists.slope(moved(chosen))
        value, gain = losses.sum(), 1.0
        if not lists.sample.classes:  # The likelihood, with the noise level fitted too.
            value, gain = len(losses) / 2 * np.log(value + 1e-9), len(losses) / 2 / (value + 1e-9)
        gradient = np.concatenate([np.bincount(attributes, by_part), by_part, by_ridge, [by_ridge.sum(), by_sharpness]])
        # Nearly a sum of absolute values: a few attributes may stray far while the rest stay put.
        strayed = chosen - anchors[free]
        roots = np.sqrt(strayed**2 + 0.1)
        return value + pulls[free] @ roots, gain * gradient[free] + pulls[free] * strayed / roots

    options = {"maxiter": _STEPS, "maxfun": _STEPS + 4, "ftol": 1e-5}
    best = optimize.minimize(objective, start[free], jac=True, method="L-BFGS-B", bounds=bounds[free], options=options)
    return moved(best.x)
