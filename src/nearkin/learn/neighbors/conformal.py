"""Conformal sets, intervals and familiarity: a query is ranked among stored rows, each judged without itself."""

import math

import numpy as np

from nearkin._arrays import FloatArray, IntArray

_TIE_BREAK = 1e-7


def conformal_bound(scores: FloatArray, level: float) -> FloatArray:
    """The score that a new row stays within with probability ``level``; infinite if there are too few to tell."""
    rank = math.ceil(round((len(scores) + 1) * level, 9))
    return np.full(scores.shape[1:], np.inf) if rank > len(scores) else np.partition(scores, rank - 1, axis=0)[rank - 1]


def class_scores(probabilities: FloatArray, classes: int, remoteness: FloatArray, typical: float) -> FloatArray:
    """How surprising each class would be.

    Votes take few values, so coverage would overshoot by whole steps. Among equal votes, the more remote query's
    counts as slightly less decisive. ``typical`` is a usual remoteness.
    """
    doubt = 1 - typical / (typical + remoteness) if typical > 0 else (remoteness > 0) * 1.0
    return 1 - probabilities + _TIE_BREAK * doubt[:, None] * (probabilities - 0.3 / classes)


def difficulties(spreads: FloatArray, stored_spreads: FloatArray) -> FloatArray:
    """The scale of each query's error: its neighbours' spread, plus a floor for those that agree by luck."""
    floor = 0.25 * np.nan_to_num(stored_spreads).mean(axis=0) if len(stored_spreads) else 0.0
    return spreads + np.where(floor > 0, floor, 1.0)


def familiarity(remoteness: FloatArray, stored: FloatArray) -> FloatArray:
    """The share of stored rows that are at least as remote from their neighbours.

    Beyond the most remote it keeps falling, so that a small table can also call a query wholly unfamiliar.
    """
    ranked = np.sort(stored[np.isfinite(stored)])
    as_remote = len(ranked) - np.searchsorted(ranked, remoteness, side="left")
    farthest = ranked[-1] if len(ranked) else 0.0
    beyond = np.divide(farthest, remoteness, out=np.ones(len(remoteness)), where=remoteness > farthest)
    return (as_remote + beyond**4) / (len(ranked) + 1)


def evenly_drawn(rows: int, most: int) -> IntArray:
    """All rows, or the same random ``most`` of them every time."""
    return np.arange(rows) if rows <= most else np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
