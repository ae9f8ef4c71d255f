"""Conformal sets, intervals and familiarity: a query is ranked among stored rows, each judged without itself."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin.neighbors.vote import Weighting
from nearkin.store.voters import Voters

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


# Whatever k a model predicts with, these many neighbours tell how remote a query is and how much targets vary there.
_NEAREST = Weighting("uniform", 5)
_AROUND = Weighting("gaussian", 20)
_KEYS = ("rows", "outcomes", "spreads", "remoteness")
ROWS_NEEDED = 21
MOST_RECORDED = 10_000


class Evidence(NamedTuple):
    """By query: predictions or class probabilities, the local spread of targets, and the distance to stored rows."""

    estimates: FloatArray
    spreads: FloatArray
    remoteness: FloatArray

    @classmethod
    def of(cls, voters: Voters, estimates: FloatArray, spreads: FloatArray | None = None) -> "Evidence":
        """Numeric targets' spread about the estimates is measured, unless it is given."""
        found, unweighted = voters.found, voters._replace(weights=voters.counts.astype(np.float64))
        remoteness = _NEAREST.ballot(unweighted._replace(targets=found.distances)).means()
        if spreads is None and voters.targets.dtype.kind == "f":
            gaps = np.abs(voters.targets - estimates[found.queries])
            spreads = _AROUND.ballot(unweighted._replace(targets=gaps)).means()
        return cls(
            estimates, np.zeros(len(found)) if spreads is None else spreads, np.nan_to_num(remoteness, nan=np.inf)
        )

    @classmethod
    def joined(cls, pieces: Iterable["Evidence"]) -> "Evidence":
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))


class Record(NamedTuple):
    """Stored rows, each judged without itself: its error or its class's probability, and its evidence."""

    rows: IntArray
    outcomes: FloatArray
    spreads: FloatArray
    remoteness: FloatArray

    @classmethod
    def of(cls, rows: IntArray, evidence: Evidence, targets: AnyArray) -> "Record":
        """``targets`` are numbers, or the positions of classes."""
        if targets.dtype.kind == "f":
            outcomes = targets - evidence.estimates
        else:
            outcomes = evidence.estimates[np.arange(len(rows)), targets]
        return cls(rows, outcomes, evidence.spreads, evidence.remoteness)

    def state(self) -> dict[str, Any]:
        return dict(zip(_KEYS, self, strict=True))

    @classmethod
    def restored(cls, state: Mapping[str, Any], stored: int) -> "Record":
        rows = np.asarray(state["rows"], dtype=np.int64)
        record = cls(rows, *(np.asarray(state[name], dtype=np.float64) for name in _KEYS[1:]))
        is_shaped = (
            rows.shape == record.remoteness.shape == record.outcomes.shape[:1]
            and record.spreads.shape == record.outcomes.shape
        )
        if not is_shaped or not ((rows >= 0) & (rows < stored)).all():
            raise ValueError("The calibration does not match the stored rows.")
        return record

    def without(self, removed: IntArray) -> "Record":
        """The record once these ascending rows are gone and the rest renumbered."""
        kept = ~np.isin(self.rows, removed)
        rows = self.rows[kept] - np.searchsorted(removed, self.rows[kept])
        return Record(rows, self.outcomes[kept], self.spreads[kept], self.remoteness[kept])

    def sets(self, evidence: Evidence, level: float, allow_empty: bool, own: IntArray | None = None) -> BoolArray:
        """Which classes are in each query's set. Given the rows' ``own`` classes, each is judged by its own rows."""
        classes, finite = evidence.estimates.shape[1], self.remoteness[np.isfinite(self.remoteness)]
        typical = float(finite.mean()) if len(finite) else 0.0
        stored = class_scores(self.outcomes[:, None], classes, self.remoteness, typical)
        scores = class_scores(evidence.estimates, classes, evidence.remoteness, typical)
        peers = [stored[:, 0]] if own is None else [stored[own == each, 0] for each in range(classes)]
        chosen = scores <= np.array([conformal_bound(each, level) for each in peers])
        if not allow_empty:
            chosen[np.arange(len(scores)), evidence.estimates.argmax(axis=1)] = True
        return chosen

    def intervals(self, evidence: Evidence, level: float) -> FloatArray:
        """Lower and upper ends, along a new last axis."""
        stored = np.nan_to_num(np.abs(self.outcomes) / difficulties(self.spreads, self.spreads), nan=np.inf)
        reach = conformal_bound(stored, level) * difficulties(evidence.spreads, self.spreads)
        return np.stack([evidence.estimates - reach, evidence.estimates + reach], axis=-1)

    def quantiles(self, evidence: Evidence, levels: FloatArray) -> FloatArray:
        """Along a new last axis: each estimate, plus the recorded errors' quantiles at its own difficulty."""
        errors = self.outcomes / difficulties(self.spreads, self.spreads)
        if (errors >= 0).all():  # The first release kept no signs.
            errors = np.concatenate([errors, -errors])
        # Weibull's positions are the chances that a new error falls below each recorded one.
        steps = np.quantile(errors, levels, axis=0, method="weibull").T if len(errors) else levels * np.nan
        return evidence.estimates[..., None] + difficulties(evidence.spreads, self.spreads)[..., None] * steps
