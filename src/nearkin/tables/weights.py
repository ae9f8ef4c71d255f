"""Learn attribute weights by gradient descent on a smooth leave-one-out loss, as far as held-out rows bear out."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from nearkin._arrays import FloatArray, IntArray
from nearkin.learn.soft_neighbors import Candidates
from nearkin.search.threads import blocks, run
from nearkin.tables.encoding import Encoding, dense
from nearkin.tables.sample import MOST_QUERIES, Sample
from nearkin.tables.selection import is_lower

_MOST_TERMS = 2**23
_TERMS_PER_TASK = 2**18
_CANDIDATES = 40
_LINEAR_CANDIDATES = 64
_MOST_SLOPES = 32
# The pull towards equal weights is relaxed in these steps, with fresh candidates at each.
_STRENGTHS = (6.0, 2.0, 0.7, 0.25)
_STEPS = 10
_MARGIN = 0.5
_LOG_SHARPNESS = (np.log(0.7), np.log(10.0))
_FIRST_RIDGE = 0.1
_REACH = 6.0


@dataclass(frozen=True)
class Fit:
    """One fold's parameters: log weights by attribute and by part, log sharpness, and log ridges shared and by part."""

    p: int
    attributes: FloatArray
    parts: FloatArray
    sharpness: float = np.log(2.0)
    sloped: IntArray | None = None
    ridge: float = np.log(_FIRST_RIDGE)
    ridges: FloatArray | float = 0.0

    def multipliers(self, encoding: Encoding) -> FloatArray:
        logs = self.attributes[encoding.attributes] + self.parts
        return encoding.multipliers * np.exp(logs - logs.max())

    def part_ridges(self) -> FloatArray:
        """The penalty on slopes along each part, in standard units; infinite along those that do not slope."""
        ridges = np.full(len(self.parts), np.inf)
        if self.sloped is not None:
            ridges[self.sloped] = np.exp(self.ridge + self.ridges)
        return ridges


@dataclass(frozen=True)
class Stage:
    """The folds' fits under one strength of penalty, and the losses of their held-out rows."""

    fits: list[Fit]
    strength: float
    losses: FloatArray

    def beats(self, other: "Stage", margin: float = 0.0) -> bool:
        """Whether the loss is lower by ``margin`` standard errors."""
        return is_lower(self.losses, other.losses, margin)


def learn_weights(sample: Sample, orders: tuple[int, ...], weighted: bool, linear: bool | None) -> Stage:
    """The best stage among Minkowski ``orders``. ``linear`` says whether local fits slope; ``None`` tries both."""
    encoding = sample.encoding
    equal = Fit(orders[0], np.zeros(len(encoding.codings)), np.zeros(len(encoding.parts)))
    best = start = _refined(sample, [equal] * len(sample.folds), np.inf)
    if weighted and len(encoding.parts) > 1:
        stage = replace(start, fits=[_thawed(sample, start.fits[0])] * len(start.fits))
        setbacks = 0
        for strength in _STRENGTHS:
            stage = _refined(sample, stage.fits, strength)
            setbacks = 0 if stage.beats(best) else setbacks + 1
            best = stage if stage.beats(best, _MARGIN if best is start else 0.0) else best
            if setbacks == 2:
                break
    for p in orders[1:]:
        stage = _refined(sample, [replace(fit, p=p) for fit in best.fits], best.strength)
        best = stage if stage.beats(best, _MARGIN) else best
    if linear is not False and len(sloped := _sloped_parts(encoding, best.fits)):
        fits = [replace(fit, sloped=sloped, ridges=np.zeros(len(sloped)), sharpness=np.log(1.2)) for fit in best.fits]
        stage = _refined(sample, fits, best.strength)
        if linear or not best.beats(stage, 1.0):
            again = _refined(sample, stage.fits, best.strength)
            stage = again if again.beats(stage) else stage
        best = stage if linear or stage.beats(best) else best
    return best


def _refined(sample: Sample, fits: list[Fit], strength: float) -> Stage:
    """Descend in each fold, then score the rows that it never saw."""
    everyone = np.arange(sample.table.rows)

    def refine(number: int) -> tuple[Fit, FloatArray]:
        training, held_out = sample.folds[number]
        count = min(MOST_QUERIES, max(200, _MOST_TERMS // (_CANDIDATES * len(sample.encoding.parts))))
        queries = training[: count if strength < np.inf or fits[number].sloped is not None else 600]
        fit = _descend(sample, fits[number], _candidates(sample, fits[number], queries, training), strength)
        lists = _candidates(sample, fit, held_out[:count], everyone)
        return fit, np.concatenate([each.slope(*_arguments(sample, fit)).losses for each in lists])

    refined, losses = zip(*(refine(number) for number in range(len(fits))), strict=True)
    return Stage(list(refined), strength, np.concatenate(losses).astype(np.float64))


def _candidates(sample: Sample, fit: Fit, queries: IntArray, among: IntArray) -> list[Candidates]:
    length = min(_CANDIDATES if fit.sloped is None else _LINEAR_CANDIDATES, len(among) - 1)
    found = sample.nearest(fit.multipliers(sample.encoding), fit.p, queries, among, length)
    if fit.sloped is not None:
        slopes = np.flatnonzero(np.isin(sample.encoding.owners, fit.sloped))
        instances, asked = (np.ascontiguousarray(dense(each[:, slopes]), np.float64) for each in sample.vectors(fit.p))

    def gather(span: slice) -> Candidates:
        theirs, own = sample.targets[found[span]], sample.targets[queries[span], None]
        outcomes = (theirs == own if sample.classes else theirs - own).astype(np.float32)
        coordinates = None if fit.sloped is None else (found[span].ravel(), instances, asked[queries[span]])
        return Candidates(sample.terms(fit.p, queries[span], found[span]), outcomes, sample.classes, coordinates)

    largest = max(16, _TERMS_PER_TASK // (length * len(sample.encoding.parts)))
    return run(gather, blocks(len(queries), largest), sample.n_jobs)


def _arguments(sample: Sample, fit: Fit) -> tuple[FloatArray, float, FloatArray]:
    ridges = fit.part_ridges()[sample.encoding.owners]
    return fit.multipliers(sample.encoding) ** fit.p, float(np.exp(fit.sharpness)), ridges[ridges < np.inf]


def _descend(sample: Sample, fit: Fit, lists: list[Candidates], strength: float) -> Fit:
    """A few steps of L-BFGS on the negative log posterior. An infinite ``strength`` holds the weights still."""
    encoding = sample.encoding
    sloped = np.empty(0, np.intp) if fit.sloped is None else fit.sloped
    slope_owners = np.searchsorted(sloped, encoding.owners[np.isin(encoding.owners, sloped)])
    sizes = [len(fit.attributes), len(fit.parts), len(sloped), 1, 1]
    cuts = np.cumsum(sizes)[:-1]
    secondary = np.diff(encoding.attributes, prepend=-1) == 0
    learns = strength < np.inf
    free = np.concatenate([[learns] * sizes[0], secondary & learns, [True] * sizes[2], [True, len(sloped) > 0]]) > 0
    pulls = np.repeat([strength if learns else 0, strength if learns else 0, min(strength, 1.0), 0, 0], sizes)
    start = np.concatenate([fit.attributes, fit.parts, np.zeros(len(sloped)) + fit.ridges, [fit.sharpness, fit.ridge]])
    lows = np.concatenate([np.full(cuts[2], -_REACH), [_LOG_SHARPNESS[0], -9]])
    highs = np.concatenate([np.full(cuts[2], _REACH), [_LOG_SHARPNESS[1], 4]])
    # The lists were drawn under the starting weights, and say little about very different ones.
    lows[: cuts[1]], highs[: cuts[1]] = (np.clip(start[: cuts[1]] + step, -_REACH, _REACH) for step in (-1.5, 1.5))

    def unpacked(vector: FloatArray) -> Fit:
        attributes, parts, ridges, sharpness, ridge = np.split(vector, cuts)
        return Fit(fit.p, attributes, parts, sharpness[0], fit.sloped, ridge[0], ridges)

    def objective(chosen: FloatArray) -> tuple[float, FloatArray]:
        vector = start.copy()
        vector[free] = chosen
        weights, sharpness, ridges = _arguments(sample, unpacked(vector))
        slopes = run(lambda each: each.slope(weights, sharpness, ridges), lists, sample.n_jobs)
        count, total = sum(len(each.losses) for each in slopes), sum(each.losses.sum(dtype=float) for each in slopes)
        # For a regression, this is the likelihood with the noise level fitted too.
        value, gain = (total, 1.0) if sample.classes else (count / 2 * np.log(total + 1e-9), count / 2 / (total + 1e-9))
        by_part = fit.p * weights * sum(each.weights for each in slopes)
        by_ridge = np.bincount(slope_owners, sum(each.ridges for each in slopes), len(sloped))
        shared = [sum(each.sharpness for each in slopes), by_ridge.sum()]
        gradient = gain * np.concatenate([np.bincount(encoding.attributes, by_part), by_part, by_ridge, shared])
        # Nearly a sum of absolute values: a few attributes may stray far while the rest stay equal.
        roots = np.sqrt(vector**2 + 0.1)
        return value + pulls @ roots, (gradient + pulls * vector / roots)[free]

    bounds = optimize.Bounds(lows[free], highs[free])
    options = {"maxiter": _STEPS, "maxfun": _STEPS + 4, "ftol": 1e-5}
    start[free] = optimize.minimize(
        objective, start[free], jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x
    return unpacked(start)


def _thawed(sample: Sample, fit: Fit) -> Fit:
    """Lower the parts on which all candidates agree with their query: no gradient could tell if they matter."""
    encoding, strangers = sample.encoding, sample.probe(None, fit.p, _CANDIDATES)
    differing = (strangers > 0).mean(axis=(0, 1))
    frozen = (sample.probe(encoding.multipliers, fit.p, _CANDIDATES) > 0).mean(axis=(0, 1)) < 0.3 * differing
    if not frozen.any():
        return fit
    others = np.where(frozen, 0, encoding.multipliers)
    radius = np.median((sample.probe(others, fit.p, _CANDIDATES) @ others**fit.p)[:, -1])
    if radius == 0:
        return fit
    mismatches = strangers.mean(axis=(0, 1))[frozen] / differing[frozen] * encoding.multipliers[frozen] ** fit.p
    logs = np.zeros(len(frozen))
    logs[frozen] = np.clip(np.log(0.5 * radius / mismatches) / fit.p, -_REACH / 2, 0)
    attributes = logs[np.diff(encoding.attributes, prepend=-1) > 0]
    return replace(fit, attributes=attributes, parts=logs - attributes[encoding.attributes])


def _sloped_parts(encoding: Encoding, fits: list[Fit]) -> IntArray:
    """The weightiest parts along which a local fit can slope."""
    weights = np.mean([fit.multipliers(encoding) for fit in fits], axis=0)
    ranked = [at for at in np.argsort(-weights, kind="stable") if encoding.parts[at].linear and weights[at] > 0]
    widths = np.cumsum([encoding.parts[at].width for at in ranked])
    return np.sort(np.array(ranked, dtype=np.intp)[widths <= _MOST_SLOPES])
