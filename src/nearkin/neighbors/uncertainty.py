"""Conformal sets, intervals and familiarity, from any model's evidence."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.base.copies import evenly_drawn, with_copies_grouped
from nearkin.base.validation import check_flag, check_level
from nearkin.neighbors.conformal import MOST_RECORDED, Evidence, Record, familiarity
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

# A model's evidence for some queries, with an entry per output of classes.
EvidenceOf = Callable[[Lookup], list[Evidence]]
_SPACINGS_MEASURED = 16


def left_out_records(store: Store, evidence_of: EvidenceOf, key: Hashable, n_jobs: int | None) -> list[Record]:
    """Leave-one-out, with copies and groups, on the snapshot as it is. ``key`` stands for the model's settings."""

    def record() -> list[Record]:
        if len(store) < 2:
            raise ValueError("Uncertainty is measured by leaving rows out, which needs at least 2 stored rows.")
        rows = evenly_drawn(len(store), MOST_RECORDED)
        evidence = evidence_of(Lookup.of_stored(with_copies_grouped(store), n_jobs, rows))
        return [Record.of(rows, each, truths(store, rows, output)) for output, each in enumerate(evidence)]

    return store.cached(("records", key), record)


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
    """Each query's plausible labels, likeliest first; with several outputs, one such list for each."""
    outputs = []
    for output, (labels, record, its) in enumerate(zip(store.labels, records, evidence, strict=True)):
        own = truths(store, record.rows, output) if check_flag("per_class", per_class) else None
        order = np.argsort(-its.estimates, axis=1, kind="stable")
        chosen = np.take_along_axis(record.sets(its, check_level(level), allow_empty, own), order, axis=1)
        listed, ends = labels.classes[order[chosen]].tolist(), np.cumsum(chosen.sum(axis=1)).tolist()
        outputs.append([listed[first:end] for first, end in zip([0, *ends], ends, strict=False)])
    return outputs if len(outputs) > 1 else outputs[0]


def with_uncertainty(
    store: Store, record: Record, evidence: Evidence, level: float, per_class: bool = False
) -> tuple[AnyArray, AnyArray]:
    """What ``IsConformal`` asks for."""
    level, own = check_level(level), truths(store, record.rows) if per_class else None
    bounds = record.sets(evidence, level, False, own) if store.labels else record.intervals(evidence, level)
    return evidence.estimates, bounds


def familiarities(store: Store, record: Record, remoteness: FloatArray, n_jobs: int | None) -> FloatArray:
    """Each query's rank by remoteness among the recorded rows.

    Rows that coincide with all their neighbours would make a query a hair away a stranger. So they count as spread
    evenly up to the usual distance between distinct points.
    """
    stored = record.remoteness.copy()
    if len(crowded := np.flatnonzero(stored == 0)):
        rows = record.rows[crowded[evenly_drawn(len(crowded), _SPACINGS_MEASURED)]]
        spacing = store.cached("spacing", lambda: _spacing(store, rows, n_jobs))
        stored[crowded] = spacing * np.arange(1, len(crowded) + 1) / (len(crowded) + 1)
    return familiarity(remoteness, stored)


def _spacing(store: Store, rows: IntArray, n_jobs: int | None) -> float:
    """The median distance from these rows to the nearest other point; 0 if there is none."""
    asked, k = Lookup(store, store.take_points(rows), n_jobs=n_jobs), 8
    while True:
        k = min(16 * k, len(store))
        nearest = np.full(len(rows), np.inf)
        for span, voters in replace(asked, k=k, ties=True).voters():
            found = voters.found
            np.minimum.at(nearest[span], found.queries, np.where(found.distances > 0, found.distances, np.inf))
        if np.isfinite(spacing := np.median(nearest)) or k == len(store):
            return float(np.nan_to_num(spacing, posinf=0.0))
