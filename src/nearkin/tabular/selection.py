"""Choose k, the weighting of neighbours and the say of the trees' scores by the errors on rows that are left out."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray
from nearkin.encoding.scorer import Scorer
from nearkin.encoding.vectors import Encoding, side_by_side
from nearkin.store.snapshot import Batch, Store
from nearkin.store.voters import Voters
from nearkin.tabular.calibration import fit_calibration
from nearkin.tabular.prediction import Classes, Rule, Search
from nearkin.tabular.scoring import Scored

_MOST_TRIED, _MOST_TRIED_WITH_SCORES = 3000, 2000
_COUNTS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 28, 40, 55, 80, 120, 180, 270)
_COUNTS_WITH_SCORES = (8, 15, 28, 55, 120, 270)
# One search at each of these sizes serves all smaller k, and is made only if the choice gets that far.
_SEARCH_SIZES = (40, 120, 270)
# Smooth kernels come first, and keep their place unless another is better by more than chance.
_KERNELS = ("triangular", "tricube", "inverse_square", "distance", "uniform")
_KERNELS_WITH_SCORES = ("triangular", "inverse_square")
_MARGINS = {"inverse_square": 0.7, "distance": 1.0, "uniform": 1.0}
# A standard deviation of the scores spans so many times the usual distance to a neighbour.
_REACHES = (0.4, 5.0)
# In standard errors, for the scores. Unless there is a trial for each fold, weights are flattered by the rows they saw.
_BENEFIT_OF_DOUBT = 2.0
# The penalty on the slope along the scores: alone, and where it is to leave something to the columns' slopes.
_SCORE_RIDGE, _SHARED_RIDGE = 3e-4, 0.02


class Candidate(NamedTuple):
    """An encoding with a rule, searches for rows that are left out, and the losses of those that were tried."""

    encoding: Encoding
    rule: Rule
    trials: Sequence[Search]
    losses: FloatArray
    error_ratio: float = 1.0


class Judge:
    """The losses of rules in some trials: squared errors, Brier scores, or log losses once ``calibrated``."""

    def __init__(self, trials: Sequence[Search], *, calibrated: bool = False) -> None:
        self.trials, self.calibrated = trials, calibrated
        self._tried = [each.part(slice(_MOST_TRIED_WITH_SCORES if calibrated else _MOST_TRIED)) for each in trials]
        self._classes, self._waves = Classes.of(trials[0].asked.store), dict[int, list[tuple[Search, Voters]]]()
        self._truths, weights = (
            np.concatenate([each.asked.store.take(name, each.left_out) for each in self._tried])
            for name in ("targets", "weights")
        )
        self._weights = weights / weights.max()

    def waves(self, k: int) -> list[tuple[Search, Voters]]:
        size = next((size for size in (*self._waves, *_SEARCH_SIZES) if size >= k), k)
        if size not in self._waves:
            found = [(trial, wave) for trial in self._tried for wave in trial.lookup(size + 1).voters()]
            self._waves[size] = [(trial.part(span), voters) for trial, (span, voters) in found]
        return self._waves[size]

    def losses(self, rule: Rule) -> FloatArray:
        classes, truths = self._classes, self._truths
        estimates = np.concatenate([search.combine(rule, voters, classes) for search, voters in self.waves(rule.k)])
        if classes is None:
            spans = np.where(np.ptp(truths, axis=0) > 0, np.ptp(truths, axis=0), 1.0)
            errors = (estimates - truths) / spans / np.maximum(np.std(truths / spans, axis=0), 1e-9)
            return self._weights * (errors**2).reshape(len(truths), -1).mean(axis=1)
        own = np.arange(len(truths)), classes.of_code[truths]
        if not self.calibrated:
            return self._weights * (np.einsum("ij,ij->i", estimates, estimates) - 2 * estimates[own] + 1)
        calibration = fit_calibration(estimates, own[1], classes.sizes, self._weights)
        return -self._weights * np.log(calibration.probabilities(estimates, classes.sizes)[own])


def choose_rule(
    judge: Judge, k: int | None, weights: str | None, ridges: FloatArray | None, start: int | None = None
) -> tuple[Rule, FloatArray]:
    """The rule with the least loss, and its losses. ``k`` and ``weights`` may be given.

    With a ``start``, k takes long steps from there.
    """
    rows = len(judge.trials[0].asked.store)
    counts = [k] if k else [each for each in (_COUNTS_WITH_SCORES if start else _COUNTS) if each < rows - 1] or [1]

    @functools.cache
    def losses_at(position: int, kernel: str) -> FloatArray:
        return judge.losses(Rule(counts[position], kernel, ridges))

    def descend(position: int, kernel: str) -> int:
        """Walk downhill in k. The curve is noisy, so look two steps ahead where steps are short and cheap."""
        ahead = 2 if ridges is None and not start else 1
        around = range(max(0, position - ahead), min(len(counts), position + ahead + 1))
        lowest = min(around, key=lambda at: (losses_at(at, kernel).mean(), abs(at - position)))
        return position if lowest == position else descend(lowest, kernel)

    kernels: tuple[str, ...] = _KERNELS if ridges is None else _KERNELS[:2]
    kernels = (weights,) if weights else tuple(each for each in kernels if not start or each in _KERNELS_WITH_SCORES)
    best = min(len(counts) - 1, int(np.searchsorted(counts, start or (15 if ridges is None else 55)))), kernels[0]
    for kernel in kernels:
        position = descend(best[0], kernel)
        if is_lower(losses_at(position, kernel), losses_at(*best), _MARGINS.get(kernel, 0.0) * (kernel != kernels[0])):
            best = position, kernel
    rule, least = Rule(counts[best[0]], best[1], ridges), losses_at(*best)
    can_bound = (
        ridges is not None
        and (not start or np.isfinite(ridges[:-1]).any())
        and not judge.trials[0].asked.store.target_shape
    )
    if can_bound and is_lower(bounded := judge.losses(replace(rule, bounded=True)), least):
        return replace(rule, bounded=True), bounded
    return rule, least


def choose_with_scores(
    encoding: Encoding,
    trials: Sequence[Search],
    scored: Scored,
    k: int | None,
    weights: str | None,
    ridges: FloatArray | None,
    sloped: bool,
) -> Candidate:
    """The best choice whose coordinates, and slopes if ``sloped``, take in the scores, unless a plain one wins."""
    judge, (scorer, scores, error_ratio) = Judge(trials, calibrated=True), scored
    rule, losses = choose_rule(judge, k, weights, ridges, start=28)
    plain, candidates = Candidate(encoding, rule, trials, losses), []
    spacing = np.median(
        np.concatenate([voters.found.kth_distances(min(20, k or 20)) for _, voters in judge.waves(k or 20)])
    )
    unit = (spacing if 0 < spacing < np.inf else 1.0) / np.sqrt(scores.var(axis=0).sum())
    line = np.append(np.full(len(encoding.parts), np.inf), _SCORE_RIDGE) if sloped else None
    for reach in _REACHES:
        judge = Judge([_scored_trial(each, scorer, scores, reach * unit) for each in trials], calibrated=True)
        judge.waves(k or _COUNTS_WITH_SCORES[-1])
        rules = [choose_rule(judge, k, weights, line, start=120)]
        if ridges is not None and reach < 1:  # Planes need neighbours that are close in their columns.
            rules.append(choose_rule(judge, k, weights, np.append(ridges, _SHARED_RIDGE), start=55))
        widened = encoding.scored(scorer, reach * unit)
        candidates += [Candidate(widened, rule, judge.trials, losses, error_ratio) for rule, losses in rules]
    best = min(candidates, key=lambda each: each.losses.mean())
    return plain if is_lower(plain.losses, best.losses, _BENEFIT_OF_DOUBT * (len(trials) == 1)) else best


def is_lower(losses: FloatArray, others: FloatArray, margin: float = 0.0) -> bool:
    """Whether the rows' losses are on average below their ``others``, by ``margin`` standard errors."""
    gains = others - losses
    return bool(gains.mean() > margin * gains.std() / np.sqrt(len(gains)))


def _scored_trial(trial: Search, scorer: Scorer, scores: FloatArray, multiplier: float) -> Search:
    store, queries = trial.asked.store, side_by_side([trial.asked.points(), multiplier * scores[trial.left_out]])
    batch = Batch(side_by_side([store.points, multiplier * scores]), dict(store.segments[0].columns), store.labels)
    asked = replace(trial.asked, store=Store(batch, store.metric, store.choice), queries=queries)
    return Search(asked, trial.encoding.scored(scorer, multiplier))
