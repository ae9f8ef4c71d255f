"""Choose Shepard's power by leave-one-out."""

from dataclasses import replace
from functools import partial

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.learn.neighbors.combiners import ClassVote, Mean, estimate_each
from nearkin.learn.neighbors.copies import with_copies_grouped, with_copies_merged
from nearkin.learn.neighbors.inverse_distance import InverseDistance
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

_USUAL = 2.0
_LADDER = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32])
_PAIRS_PER_TRIAL = 2**25


def best_power(store: Store, reach: InverseDistance, combiner: Mean | ClassVote, n_jobs: int | None) -> float:
    """The best power on a coarse ladder, refined between its neighbours. Among equals, the one nearest to 2."""
    store = with_copies_grouped(store) if reach.k or reach.quorum > 1 else with_copies_merged(store)
    rows = trial_rows(len(store), 16 * reach.k if reach.k else len(store))
    asked = Lookup.of_stored(store, n_jobs, rows)
    error = partial(_brier_score, combiner) if isinstance(combiner, ClassVote) else _squared_error
    weights = store.take("weights", rows)
    weights = weights / (weights.max() or 1)

    def best_of(powers: FloatArray) -> int:
        estimates = estimate_each(asked, combiner, [replace(reach, weights=float(power)) for power in powers])
        errors = np.array([weights @ error(store, rows, each) for each in estimates])
        return int(np.where(errors <= errors.min() * (1 + 1e-9) + 1e-24, np.abs(powers - _USUAL), np.inf).argmin())

    at = best_of(_LADDER)
    low, middle, high = _LADDER[np.clip([at - 1, at, at + 1], 0, len(_LADDER) - 1)]
    finer = np.unique([np.linspace(low, middle, 6), np.linspace(middle, high, 6)]).round(2)
    return float(finer[best_of(finer)])


def trial_rows(rows: int, neighbors: int) -> IntArray:
    """The rows to leave out in turn: all, or a fixed sample where that would be slow."""
    count = min(max(_PAIRS_PER_TRIAL // neighbors, 500), 20_000)
    return np.arange(rows) if count >= rows else np.sort(np.random.default_rng(0).choice(rows, count, replace=False))


def _squared_error(store: Store, rows: IntArray, means: list[FloatArray]) -> FloatArray:
    """By row. Those out of reach, which are so at every power, do not count."""
    truth = store.take("targets", rows).reshape(len(rows), -1)
    # Each output counts in units of its own spread, which is found without squaring a huge number.
    sizes = np.abs(truth).max(axis=0) + np.finfo(float).tiny
    spreads = sizes * np.where((truth != truth[0]).any(axis=0), (truth / sizes).std(axis=0), 1)
    spreads[~truth.any(axis=0)] = 1
    return np.nansum((means[0].reshape(truth.shape) / spreads - truth / spreads) ** 2, axis=1)


def _brier_score(vote: ClassVote, store: Store, rows: IntArray, tables: list[FloatArray]) -> FloatArray:
    """By row, each weighed by its class."""
    scores = np.zeros(len(rows))
    for output, table in enumerate(tables):
        classes = store.classes_of(rows, output)
        errors = table - (classes[:, None] == np.arange(table.shape[1]))
        scores += vote.class_weights(store, output)[classes] * (errors**2).sum(axis=1)
    return scores
