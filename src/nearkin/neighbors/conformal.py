"""Conformal sets, intervals and familiarity.

Stored rows are each predicted from the others, and the results are kept in a ``Record``. A query that is drawn like
those rows is equally likely to take any rank among them, so their quantiles say how large its error may be.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, State
from nearkin.base.copies import fixed_sample, with_copies_grouped
from nearkin.base.validation import check_flag, check_level
from nearkin.neighbors.vote import Weighting
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters

MOST_RECORDED = 10_000
# Whatever k a model predicts with, the nearest five rows tell how remote a query is.
_NEAREST = Weighting("uniform", 5)
# The nearest twenty tell how much the targets vary there. A kernel needs one more row, which sets its bandwidth.
_AROUND = Weighting("gaussian", 20)
ROWS_NEEDED = 21
# This is too small to reorder two probabilities that really differ.
_TIE_BREAK = 1e-7
_SPACINGS_MEASURED = 16


class Evidence(NamedTuple):
    """What a search tells about each query.

    ``estimates`` are predictions or class probabilities. ``spreads`` are the mean absolute gaps between a prediction
    and the nearby targets, and 0 for classes. ``remoteness`` is the mean distance to the nearest stored rows.
    """

    estimates: FloatArray
    spreads: FloatArray
    remoteness: FloatArray

    @classmethod
    def of(cls, voters: Voters, estimates: FloatArray, spreads: FloatArray | None = None) -> Self:
        """The evidence from these neighbours. The spread of numeric targets is measured, unless it is given."""
        found = voters.found
        unweighted = voters._replace(weights=voters.counts.astype(np.float64))
        remoteness = _NEAREST.vote_weights(unweighted._replace(targets=found.distances)).means()
        if spreads is None and voters.targets.dtype.kind == "f":
            gaps = np.abs(voters.targets - estimates[found.queries])
            spreads = _AROUND.vote_weights(unweighted._replace(targets=gaps)).means()
        if spreads is None:
            spreads = np.zeros(len(found))
        return cls(estimates, spreads, np.nan_to_num(remoteness, nan=np.inf))

    @classmethod
    def joined(cls, pieces: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    def take(self, queries: IntArray | BoolArray) -> Self:
        return type(self)(*(values[queries] for values in self))


class Record(NamedTuple):
    """How some stored rows fared when each was predicted from the others.

    A row's outcome is its target less its prediction, or the probability that its own class was given.
    """

    rows: IntArray
    outcomes: FloatArray
    spreads: FloatArray
    remoteness: FloatArray

    @classmethod
    def of(cls, rows: IntArray, evidence: Evidence, targets: AnyArray) -> Self:
        """The record of rows whose true ``targets`` are these numbers, or these positions among the classes."""
        if targets.dtype.kind == "f":
            outcomes = targets - evidence.estimates
        else:
            outcomes = evidence.estimates[np.arange(len(rows)), targets]
        return cls(rows, outcomes, evidence.spreads, evidence.remoteness)

    @classmethod
    def empty(cls, outcome_shape: tuple[int, ...] = ()) -> Self:
        return cls(np.empty(0, np.int64), np.empty((0, *outcome_shape)), np.empty((0, *outcome_shape)), np.empty(0))

    def take(self, entries: slice | IntArray | BoolArray) -> Self:
        return type(self)(*(values[entries] for values in self))  # type: ignore[arg-type]

    def followed_by(self, other: Self) -> Self:
        fields: list[Any] = [np.concatenate(pair) for pair in zip(self, other, strict=True)]
        return type(self)(*fields)

    def without(self, removed: IntArray) -> Self:
        """The record once these ascending rows are gone from the store, and the rest are renumbered."""
        kept = self.take(~np.isin(self.rows, removed))
        return kept._replace(rows=kept.rows - np.searchsorted(removed, kept.rows))

    def export(self) -> dict[str, Any]:
        return {"rows": self.rows, "outcomes": self.outcomes, "spreads": self.spreads, "remoteness": self.remoteness}

    @classmethod
    def restore(cls, state: State, stored_rows: int) -> Self:
        rows = np.asarray(state["rows"], np.int64)
        outcomes, spreads, remoteness = (
            np.asarray(state[key], np.float64) for key in ("outcomes", "spreads", "remoteness")
        )
        is_shaped = rows.shape == remoteness.shape == outcomes.shape[:1] and spreads.shape == outcomes.shape
        if not is_shaped or not ((rows >= 0) & (rows < stored_rows)).all():
            raise ValueError("The calibration does not match the stored rows.")
        return cls(rows, outcomes, spreads, remoteness)

    def sets(self, evidence: Evidence, level: float, allow_empty: bool, own: IntArray | None = None) -> BoolArray:
        """Mark the classes in each query's set.

        Given the recorded rows' ``own`` classes, each class is ranked only among its own rows.
        """
        classes = evidence.estimates.shape[1]
        finite = self.remoteness[np.isfinite(self.remoteness)]
        usual_remoteness = float(finite.mean()) if len(finite) else 0.0
        recorded = _class_scores(self.outcomes[:, None], classes, self.remoteness, usual_remoteness)[:, 0]
        scores = _class_scores(evidence.estimates, classes, evidence.remoteness, usual_remoteness)
        peers = [recorded] if own is None else [recorded[own == each] for each in range(classes)]
        members = scores <= np.array([conformal_bound(each, level) for each in peers])
        if not allow_empty:
            members[np.arange(len(scores)), evidence.estimates.argmax(axis=1)] = True
        return members

    def intervals(self, evidence: Evidence, level: float) -> FloatArray:
        """Lower and upper ends along a new last axis, in proportion to the spread of each query's neighbours."""
        scores = np.nan_to_num(np.abs(self.outcomes) / self._error_scales(self.spreads), nan=np.inf)
        half_widths = conformal_bound(scores, level) * self._error_scales(evidence.spreads)
        return np.stack([evidence.estimates - half_widths, evidence.estimates + half_widths], axis=-1)

    def quantiles(self, evidence: Evidence, levels: FloatArray) -> FloatArray:
        """Quantiles along a new last axis: each estimate, plus the recorded errors' quantiles at the query's scale."""
        steps = error_quantiles(self.outcomes / self._error_scales(self.spreads), levels).T
        return evidence.estimates[..., None] + self._error_scales(evidence.spreads)[..., None] * steps

    def _error_scales(self, spreads: FloatArray) -> FloatArray:
        """The spreads plus a floor, since a few neighbours may agree by luck."""
        floor = 0.25 * np.nan_to_num(self.spreads).mean(axis=0) if len(self.spreads) else 0.0
        return spreads + np.where(floor > 0, floor, 1.0)


def conformal_bound(scores: FloatArray, level: float) -> FloatArray:
    """The score that a new row stays within with probability ``level``. It is infinite if there are too few to tell."""
    rank = math.ceil(round((len(scores) + 1) * level, 9))
    if rank > len(scores):
        return np.full(scores.shape[1:], np.inf)
    return np.partition(scores, rank - 1, axis=0)[rank - 1]


def error_quantiles(errors: FloatArray, levels: FloatArray) -> FloatArray:
    """For each level, the value that a new error falls below with that probability."""
    if not len(errors):
        return levels * np.nan
    # Weibull's plotting positions are the chances that a new error falls below each recorded one.
    return np.quantile(errors, levels, axis=0, method="weibull")


def _class_scores(probabilities: FloatArray, classes: int, remoteness: FloatArray, usual: float) -> FloatArray:
    """How surprising each class would be, which is mainly 1 less its probability.

    Votes take few values, so coverage would overshoot the level by whole steps. To break those ties, the votes of a
    remote query are moved slightly towards indifference.
    """
    doubt = 1 - usual / (usual + remoteness) if usual > 0 else np.where(remoteness > 0, 1.0, 0.0)
    return 1 - probabilities + _TIE_BREAK * doubt[:, None] * (probabilities - 0.3 / classes)


def left_out_records(
    store: Store, evidence_of: Callable[[Lookup], list[Evidence]], key: Hashable, n_jobs: int | None
) -> list[Record]:
    """A record for each output, in which a row is left out with its copies and its group.

    It is kept with the store, under the ``key`` that stands for the model's settings.
    """

    def measure() -> list[Record]:
        if len(store) < 2:
            raise ValueError("Uncertainty is measured by leaving rows out, which needs at least 2 stored rows.")
        rows = fixed_sample(len(store), MOST_RECORDED)
        evidence = evidence_of(Lookup.of_stored(with_copies_grouped(store), n_jobs, rows))
        return [Record.of(rows, each, truths(store, rows, output)) for output, each in enumerate(evidence)]

    return store.cached(("records", key), measure)


def truths(store: Store, rows: AnyArray, output: int = 0) -> AnyArray:
    """The rows' targets, or the positions of their classes."""
    return store.classes_of(rows, output) if store.labels else store.take("targets", rows)


def label_sets(
    store: Store,
    records: list[Record],
    evidence: list[Evidence],
    level: float,
    allow_empty: bool,
    per_class: bool = False,
) -> list[Any]:
    """Each query's plausible labels. With several outputs, there is one such list for each."""
    outputs = []
    for output, (labels, record, found) in enumerate(zip(store.labels, records, evidence, strict=True)):
        own = truths(store, record.rows, output) if check_flag("per_class", per_class) else None
        members = record.sets(found, check_level(level), allow_empty, own)
        outputs.append(listed_labels(labels.classes, found.estimates, members))
    return outputs if len(outputs) > 1 else outputs[0]


def listed_labels(classes: AnyArray, probabilities: FloatArray, members: BoolArray) -> list[list[Any]]:
    """For each query, the labels that ``members`` marks, with the likeliest first."""
    order = np.argsort(-probabilities, axis=1, kind="stable")
    is_listed = np.take_along_axis(members, order, axis=1)
    labels = classes[order[is_listed]].tolist()
    ends = np.cumsum(is_listed.sum(axis=1)).tolist()
    return [labels[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def with_uncertainty(
    store: Store, record: Record, evidence: Evidence, level: float, per_class: bool = False
) -> tuple[AnyArray, AnyArray]:
    """Predictions with their intervals, or probabilities with their sets, none of which is empty."""
    level = check_level(level)
    if not store.labels:
        return evidence.estimates, record.intervals(evidence, level)
    own = truths(store, record.rows) if per_class else None
    return evidence.estimates, record.sets(evidence, level, False, own)


def familiarities(store: Store, record: Record, remoteness: FloatArray, n_jobs: int | None) -> FloatArray:
    """For each query, the share of the recorded rows that are at least as remote from their neighbours."""
    recorded = record.remoteness.copy()
    crowded = np.flatnonzero(recorded == 0)
    if len(crowded):
        # Rows that coincide with all their neighbours would make a stranger of a query that is a hair away. So they
        # count as spread evenly up to the usual distance between distinct points.
        rows = record.rows[crowded[fixed_sample(len(crowded), _SPACINGS_MEASURED)]]
        spacing = store.cached("spacing", lambda: _spacing(store, rows, n_jobs))
        recorded[crowded] = spacing * np.arange(1, len(crowded) + 1) / (len(crowded) + 1)
    ranked = np.sort(recorded[np.isfinite(recorded)])
    as_remote = len(ranked) - np.searchsorted(ranked, remoteness, side="left")
    # Beyond the most remote row the share keeps falling, so that a small table can also call a query wholly unfamiliar.
    farthest = ranked[-1] if len(ranked) else 0.0
    closeness = np.divide(farthest, remoteness, out=np.ones(len(remoteness)), where=remoteness > farthest)
    return (as_remote + closeness**4) / (len(ranked) + 1)


def _spacing(store: Store, rows: IntArray, n_jobs: int | None) -> float:
    """The median distance from these rows to the nearest other point, or 0 if there is none."""
    lookup = Lookup(store, store.take_points(rows), n_jobs=n_jobs)
    k = 8
    while True:
        k = min(16 * k, len(store))
        nearest = np.full(len(rows), np.inf)
        for span, voters in replace(lookup, k=k, ties=True).voters():
            found = voters.found
            np.minimum.at(nearest[span], found.queries, np.where(found.distances > 0, found.distances, np.inf))
        spacing = np.median(nearest)
        if np.isfinite(spacing) or k == len(store):
            return float(np.nan_to_num(spacing, posinf=0.0))
