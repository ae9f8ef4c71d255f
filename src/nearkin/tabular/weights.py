"""Learn attribute weights in stages of ever more freedom, and keep the stage that held-out rows bear out."""

from dataclasses import dataclass, replace

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.encoding.scorer import Scorer
from nearkin.encoding.vectors import Encoding
from nearkin.tabular.descent import CANDIDATES, CandidateLists, Fit, descend
from nearkin.tabular.sample import MOST_QUERIES, Sample
from nearkin.tabular.selection import is_lower

_MOST_TERMS = 2**23
_MOST_SLOPES = 32
# The penalty is relaxed in these steps, with fresh candidates at each.
_STRENGTHS = (6.0, 2.0, 0.7, 0.25)
# In standard errors: the gain that a less plain choice must show, and the gain that needs no second opinion.
_MARGIN = 0.5
_DECISIVE = 3.0
_LEAST_IMPORTANCE = 0.1


@dataclass(frozen=True)
class Stage:
    """The folds' fits under one strength of penalty, and the losses of their held-out rows."""

    fits: list[Fit]
    strength: float
    losses: FloatArray

    def beats(self, other: "Stage", margin: float = 0.0) -> bool:
        return is_lower(self.losses, other.losses, margin)

    def multipliers(self, encoding: Encoding) -> list[FloatArray]:
        """Those of each fold, scaled to sum to one."""
        return [each / each.sum() for each in (fit.multipliers(encoding) for fit in self.fits)]


def learn_for_means(sample: Sample, orders: tuple[int, ...], weighted: bool) -> Stage:
    """The best weights and Minkowski order for votes or local means. Unless ``weighted``, weights stay as they are."""
    equal = [Fit.equal(sample.encoding, orders[0])] * len(sample.folds)
    if weighted and sample.scorer:
        best = _weighted_after_trees(sample, sample.scorer, equal)
    else:
        best = _refined(sample, equal, np.inf)
        best = _weighted(sample, best) if weighted else best
    for p in orders[1:]:
        stage = _refined(sample, [replace(fit, p=p) for fit in best.fits], best.strength)
        best = stage if stage.beats(best, _MARGIN) else best
    return best


def learn_for_slopes(sample: Sample, means: Stage, required: bool) -> list[Stage]:
    """Go on to local linear fits. Returns whichever of those and the local means are worth a full trial."""
    if not len(sloped := _sloped_parts(sample.encoding, means)):
        return [means]
    fits = [replace(fit, sloped=sloped, ridges=np.zeros(len(sloped)), sharpness=np.log(1.2)) for fit in means.fits]
    first = _refined(sample, fits, means.strength)
    if not required and means.beats(first, _DECISIVE):
        return [means]
    if sample.scorer:
        return [first]
    second = _refined(sample, first.fits, means.strength)
    slopes = second if second.beats(first) else first
    return [slopes] if required or slopes.beats(means, _DECISIVE) else [means, slopes]


def _weighted(sample: Sample, equal: Stage) -> Stage:
    guesses = [_guessed(sample, fit, rows) for fit, (rows, _) in zip(equal.fits, sample.folds, strict=True)]
    guessed = _refined(sample, guesses, np.inf)
    best = start = equal if equal.beats(guessed, 2 * _MARGIN) else guessed
    fits, setbacks = [_thawed(sample, fit) for fit in start.fits], 0
    for strength in _STRENGTHS:
        stage = _refined(sample, fits, strength)
        fits, setbacks = stage.fits, 0 if stage.beats(best) else setbacks + 1
        best = stage if stage.beats(best, _MARGIN if best is start else 0.0) else best
        if setbacks == 2:
            break
    hushed = replace(_refined(sample, [_hushed(fit) for fit in best.fits], np.inf), strength=best.strength)
    return hushed if hushed.beats(best) else best


def _weighted_after_trees(sample: Sample, scorer: Scorer, equal: list[Fit]) -> Stage:
    """Trees have already shown what matters, interactions included, so two stages suffice."""
    is_seen = np.isin(np.arange(len(scorer.used)), sample.encoding.feature_layout(scorer.used).owners)
    logs = np.log((scorer.importance + _LEAST_IMPORTANCE) / (1 + _LEAST_IMPORTANCE)) * is_seen
    fits = [_thawed(sample, replace(fit, attributes=logs, anchors=logs)) for fit in equal]
    first = _refined(sample, fits, _STRENGTHS[1])
    second = _refined(sample, first.fits, _STRENGTHS[2])
    return second if second.beats(first) else first


def _refined(sample: Sample, fits: list[Fit], strength: float) -> Stage:
    """Descend in each fold, then score the rows that it never saw."""
    everyone = np.arange(sample.table.rows)
    count = min(MOST_QUERIES, max(200, _MOST_TERMS // (CANDIDATES * len(sample.encoding.parts))))
    refined, losses = [], []
    for fit, (training, held_out) in zip(fits, sample.folds, strict=True):
        queries = training[: count if strength < np.inf or len(fit.sloped) else min(count, 500)]
        start = fit.pinning(sample)
        refined.append(descend(CandidateLists(sample, start, queries, training), start, strength))
        losses.append(CandidateLists(sample, refined[-1], held_out[:count], everyone).slope(refined[-1]).losses)
    return Stage(refined, strength, np.concatenate(losses))


def _guessed(sample: Sample, fit: Fit, rows: IntArray) -> Fit:
    """Weights from what each attribute tells on its own: a steady guess, though blind to interactions."""
    rows = rows[: 2 * MOST_QUERIES]
    relevance = sample.relevance(rows, fit.p)
    highest = np.fmax.reduce(relevance, initial=0.0)
    floor = 0.03 * highest + 6 / len(rows)
    logs = np.nan_to_num(np.log((relevance + floor) / (highest + floor)) / 2)
    return replace(fit, attributes=logs, anchors=logs)


def _thawed(sample: Sample, fit: Fit) -> Fit:
    """Lower the parts on which all candidates agree with their query: no gradient could tell if they matter."""
    multipliers, random_pairs = fit.multipliers(sample.encoding), sample.probe(None, fit.p, CANDIDATES)
    differing = (random_pairs > 0).mean(axis=(0, 1))
    frozen = (sample.probe(multipliers, fit.p, CANDIDATES) > 0).mean(axis=(0, 1)) < 0.3 * differing
    others = np.where(frozen, 0, multipliers)
    if not frozen.any() or not (radius := np.median(sample.probe(others, fit.p, CANDIDATES)[:, -1] @ others**fit.p)):
        return fit
    mismatches = random_pairs.mean(axis=(0, 1))[frozen] / differing[frozen] * multipliers[frozen] ** fit.p
    logs, owners = np.zeros(len(frozen)), sample.encoding.attributes
    logs[frozen] = np.clip(np.log(0.5 * radius / mismatches) / fit.p, -3, 0)
    of_attributes = logs[np.diff(owners, prepend=-1) > 0]
    return replace(fit, attributes=fit.attributes + of_attributes, parts=logs - of_attributes[owners])


def _hushed(fit: Fit) -> Fit:
    """Lower the crowd of weak attributes together. Each alone does too little harm to overcome its penalty."""
    weak = fit.attributes < min(fit.attributes.max() - 0.7, np.quantile(fit.attributes, 0.25) + 0.35)
    return replace(fit, attributes=fit.attributes - 1.5 * weak, anchors=fit.anchors - 1.5 * weak)


def _sloped_parts(encoding: Encoding, stage: Stage) -> IntArray:
    """The weightiest parts along which a local fit can slope."""
    weights = np.mean(stage.multipliers(encoding), axis=0)
    ranked = [at for at in np.argsort(-weights, kind="stable") if encoding.parts[at].linear and weights[at] > 0]
    widths = np.cumsum([encoding.parts[at].width for at in ranked])
    return np.sort(np.array(ranked, dtype=np.intp)[widths <= _MOST_SLOPES])
