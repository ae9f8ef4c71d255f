"""Conformal sets, intervals and familiarity, from any model's evidence."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray
from nearkin.estimators.base.validation import check_level
from nearkin.learn.neighbors.conformal import evenly_drawn
from nearkin.learn.neighbors.evidence import MOST_RECORDED, Evidence, Record
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

# A model's evidence for some queries, with an entry per output of classes.
EvidenceOf = Callable[[Lookup], list[Evidence]]


def left_out_records(store: Store, evidence_of: EvidenceOf, key: Hashable, n_jobs: int | None) -> list[Record]:
    """Leave-one-out on the snapshot as it is, so that it is never stale. ``key`` stands for the model's settings."""

    def record() -> list[Record]:
        if len(store) < 2:
            raise ValueError("Uncertainty is measured by leaving rows out, which needs at least 2 stored rows.")
        rows = evenly_drawn(len(store), MOST_RECORDED)
        evidence = evidence_of(Lookup.of_stored(store, n_jobs, rows))
        return [Record.of(rows, each, truths(store, rows, output)) for output, each in enumerate(evidence)]

    return store.cached(("records", key), record)


def truths(store: Store, rows: AnyArray, output: int = 0) -> AnyArray:
    """The rows' targets, or the positions of their classes."""
    return store.classes_of(rows, output) if store.labels else store.take("targets", rows)


def label_sets(
    store: Store, records: list[Record], evidence: list[Evidence], level: float, allow_empty: bool
) -> list[Any]:
    """Each query's plausible labels, likeliest first; with several outputs, one such list for each."""
    outputs = []
    for labels, record, its in zip(store.labels, records, evidence, strict=True):
        order = np.argsort(-its.estimates, axis=1, kind="stable")
        chosen = np.take_along_axis(record.sets(its, check_level(level), allow_empty), order, axis=1)
        listed, ends = labels.classes[order[chosen]].tolist(), np.cumsum(chosen.sum(axis=1)).tolist()
        outputs.append([listed[first:end] for first, end in zip([0, *ends], ends, strict=False)])
    return outputs if len(outputs) > 1 else outputs[0]


def with_uncertainty(store: Store, record: Record, evidence: Evidence, level: float) -> tuple[AnyArray, AnyArray]:
    """What ``IsConformal`` asks for."""
    level = check_level(level)
    return evidence.estimates, record.sets(evidence, level, False) if store.labels else record.intervals(
        evidence, level
    )
