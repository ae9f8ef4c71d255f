"""Choose k and the weighting of neighbours by the errors on rows that are left out."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nearkin._arrays import FloatArray
from nearkin.store.voters import Voters
from nearkin.tables.prediction import Classes, Rule, Search

_COUNTS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 28, 40, 55, 80, 120, 180, 270)
# One search at each of these sizes serves all smaller k, and is made only if the choice gets that far.
_SEARCH_SIZES = (40, 120, 270)
# Smooth kernels come first, and keep their place unless another is better by more than chance.
_KERNELS = ("triangular", "tricube", "inverse_square", "distance", "uniform")
_MARGINS = (0.0, 0.0, 0.7, 1.0, 1.0)


def choose_rule(
    trials: Sequence[Search], classes: Classes | None, k: int | None, weights: str | None, ridges: FloatArray | None
) -> tuple[Rule, float]:
    """The rule with the least squared error or Brier score, and that loss. ``k`` and ``weights`` may be given."""
    counts = [k] if k else [count for count in _COUNTS if count < len(trials[0].asked.store) - 1] or [1]
    truths = np.concatenate([trial.asked.store.take("targets", trial.left_out) for trial in trials])
    importance = np.concatenate([trial.asked.store.take("weights", trial.left_out) for trial in trials])
    importance, spans = importance / importance.max(), np.ptp(truths, axis=0)
    units = np.where(spans > 0, spans * np.std(truths / np.where(spans > 0, spans, 1), axis=0), 1.0)

    @functools.cache
    def waves(size: int) -> list[tuple[Search, Voters]]:
        return [(trial.part(span), voters) for trial in trials for span, voters in trial.lookup(size + 1).voters()]

    def losses(rule: Rule) -> FloatArray:
        size = k or next(size for size in _SEARCH_SIZES if size >= rule.k)
        estimates = np.concatenate([search.combine(rule, voters, classes) for search, voters in waves(size)])
        if classes is None:
            return importance * (((estimates - truths) / units) ** 2).reshape(len(truths), -1).mean(axis=1)
        hits = estimates[np.arange(len(truths)), classes.of_code[truths]]
        return importance * (np.einsum("ij,ij->i", estimates, estimates) - 2 * hits + 1)

    @functools.cache
    def losses_at(position: int, kernel: str) -> FloatArray:
        return losses(Rule(counts[position], kernel, ridges))

    def descend(position: int, kernel: str) -> int:
        """Walk downhill in k. The curve is noisy, so look two steps ahead where steps are cheap."""
        ahead = 2 if ridges is None else 1
        around = range(max(0, position - ahead), min(len(counts), position + ahead + 1))
        lowest = min(around, key=lambda at: (losses_at(at, kernel).mean(), abs(at - position)))
        return position if lowest == position else descend(lowest, kernel)

    kernels = [weights] if weights else _KERNELS if ridges is None else _KERNELS[:2]
    best = min(len(counts) - 1, _COUNTS.index(15 if ridges is None else 55)), kernels[0]
    for kernel, margin in zip(kernels, _MARGINS, strict=False):
        position = descend(best[0], kernel)
        if is_lower(losses_at(position, kernel), losses_at(*best), margin):
            best = position, kernel
    rule = Rule(counts[best[0]], best[1], ridges)
    least = float(losses_at(*best).mean())
    if (
        ridges is not None
        and truths.ndim == 1
        and (bounded := float(losses(replace(rule, bounded=True)).mean())) < least
    ):
        return replace(rule, bounded=True), bounded
    return rule, least


def is_lower(losses: FloatArray, others: FloatArray, margin: float = 0.0) -> bool:
    """Whether the rows' losses are on average below their ``others``, by ``margin`` standard errors."""
    gains = others - losses
    return bool(gains.mean() > margin * gains.std() / np.sqrt(len(gains)))
