"""A recall to reach, and what training has found for it. This part of the index outlasts changes, and is saved."""

import numbers
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, IntArray, Points, State
from nearkin._compiled.search.codes import FARTHEST, TERMS
from nearkin.search.approximate.cell_index import CellIndex, Effort
from nearkin.search.approximate.partition import Codes, Partition, record_length
from nearkin.search.approximate.projection import Projection, saved
from nearkin.search.approximate.training import Training
from nearkin.search.approximate.trial import MOST_TUNING_QUERIES
from nearkin.search.index import BuildIndex, is_searchable
from nearkin.search.metric import Metric

# Retraining begins once this share of the rows has changed, and is spread over as many changes again.
_RETRAINING_SHARE = 1 / 8
# A model file's settings must lie within these bounds.
_EFFORT_RANGES = {
    "temperature": (1e-6, 1e5),
    "least_reach": (0, 1e5),
    "high_kth": (-1e30, 1e30),
    "correlation": (0, 1),
    "longest_rest": (0, 1e30),
    "visited": (0, 2**32),
}


@dataclass(frozen=True, eq=False)
class RecallGoal:
    """The share of the ``k`` true neighbours to find, and the trained index that finds it.

    Without a ``partition``, either training is still to come, or it found the exact search about as quick.
    """

    target: float
    k: int
    # The user's queries to tune on, if there are any.
    queries: AnyArray | None = None
    is_trained: bool = False
    # Retraining begins when this reaches zero. The further it falls below zero, the more of the retraining is due.
    changes_left: int = 0
    # This is the recall that the index reached in tuning.
    measured: float = 1.0
    partition: Partition | None = None
    effort: Effort | None = None
    codes: Codes | None = None
    # These rows are newer than the last training. They may be unlike the others, so the next one tests them apart.
    is_new: BoolArray | None = None
    # A retraining works on the rows as they were when it began. Each row's number then is kept, or -1 if it is newer.
    retraining: Training | None = None
    rows_in_retraining: IntArray | None = None

    def __post_init__(self) -> None:
        if isinstance(self.target, bool) or not (isinstance(self.target, numbers.Real) and 0 < self.target <= 1):
            raise ValueError(f"recall must be None, or a share above 0 and up to 1 such as 0.95; got {self.target!r}.")

    def __getstate__(self) -> dict[str, Any]:
        """A retraining cannot travel to another process, where it begins again."""
        return vars(self) | {"retraining": None, "rows_in_retraining": None}

    @property
    def is_approximate(self) -> bool:
        return self.partition is not None

    @property
    def uncoded_rows(self) -> IntArray:
        return np.empty(0, np.int64) if self.codes is None else np.flatnonzero(self.codes.cells < 0)

    def untrained(self) -> Self:
        return type(self)(self.target, self.k, self.queries)

    def for_queries(self, queries: Points) -> Self:
        """Return the goal for tuning on a random sample of these queries."""
        if sparse.issparse(queries):
            # The rows are sparse too, so their search stays exact.
            return self
        sample = queries[np.random.default_rng(0).permutation(len(queries))[:MOST_TUNING_QUERIES]]
        return replace(self.untrained(), queries=sample.astype(np.result_type(sample, np.float32)))

    def for_rows(self, sources: IntArray, changes: int) -> Self:
        """Carry the goal over to other rows. Each was the row ``sources[row]`` before, or is new if that is -1."""
        goal = replace(self, changes_left=self.changes_left - changes, retraining=None, rows_in_retraining=None)
        is_new = sources < 0 if self.is_new is None else (sources < 0) | self.is_new[sources]
        goal = replace(goal, is_new=is_new)
        if self.codes is not None:
            goal = replace(goal, codes=self.codes.of_rows(sources))
        # A change this large makes a whole retraining due, so one that began on the older rows is dropped.
        if self.rows_in_retraining is not None and changes < _RETRAINING_SHARE * len(sources):
            rows = np.where(sources < 0, -1, self.rows_in_retraining[sources])
            goal = replace(goal, retraining=self.retraining, rows_in_retraining=rows)
        return goal

    def with_training_advanced(self, points: Points, metric: Metric, exact: BuildIndex, n_jobs: int | None) -> Self:
        """Do the part of the retraining that the changes so far have paid for, and use its result once it is done."""
        if self.changes_left > 0:
            return self
        training, rows = self.retraining, self.rows_in_retraining
        if training is None or rows is None:
            training = Training(points, metric, self.target, self.k, self.queries, self.is_new, exact, n_jobs)
            rows = np.arange(points.shape[0])
        if self.is_trained:
            changes_since_due = -self.changes_left
            training.advance(changes_since_due / (_RETRAINING_SHARE * points.shape[0]))
        else:
            training.advance(1.0)
        if not training.is_done:
            return replace(self, retraining=training, rows_in_retraining=rows)
        goal = replace(self.untrained(), is_trained=True, changes_left=int(_RETRAINING_SHARE * points.shape[0]) + 1)
        goal = replace(goal, is_new=rows < 0)
        if training.result is None:
            return goal
        partition, effort, codes, measured = training.result
        return replace(goal, partition=partition, effort=effort, codes=codes.of_rows(rows), measured=measured)

    def ready(self, points: Points, metric: Metric, exact: BuildIndex, n_jobs: int | None) -> Self:
        """Train if that has never been done, and give every row its code."""
        goal = self if self.is_trained else self.with_training_advanced(points, metric, exact, n_jobs)
        if goal.partition is None or goal.codes is None:
            return goal
        if not is_searchable(points):
            return replace(goal, partition=None, effort=None, codes=None, measured=1.0)
        if not len(uncoded := goal.uncoded_rows):
            return goal
        codes = Codes(goal.codes.cells.copy(), goal.codes.records.copy())
        goal.partition.write_codes(points, uncoded, codes, n_jobs)
        return replace(goal, codes=codes)

    def index(self, points: AnyArray, rows: IntArray | None, exact: BuildIndex, n_jobs: int | None) -> CellIndex:
        """Lay out the index of some rows, by default all, for a goal that is ready and approximate."""
        assert self.partition is not None and self.effort is not None and self.codes is not None
        if rows is None:
            return CellIndex(points, self.partition, self.codes, self.effort, exact, n_jobs)
        return CellIndex(points[rows], self.partition, self.codes.of_rows(rows), self.effort, exact, n_jobs)

    def export(self) -> dict[str, Any]:
        """The codes are saved in the order of the rows, a layout that suits any CPU."""
        state = {"target": float(self.target), "k": self.k, "queries": self.queries, "changes_left": self.changes_left}
        state["is_trained"] = self.is_trained
        partition, effort, codes = self.partition, self.effort, self.codes
        if partition is None or effort is None or codes is None:
            return state | {"cells": None}
        cells = {"measured": self.measured, "centres": partition.centres, **partition.projection.export()}
        cells["effort"] = {name: getattr(effort, name) for name in ("wanted", *_EFFORT_RANGES)}
        # The digits are not numbers, so the records are saved as plain words.
        return state | {"cells": cells | {"cells": codes.cells, "records": codes.records.view(np.int32)}}

    @classmethod
    def restore(cls, state: State, points: Points, metric: Metric) -> Self:
        """Check every shape, and every number that compiled code takes as an offset or that ends a loop."""
        (rows, columns), queries, cells = points.shape, state["queries"], state["cells"]
        if queries is not None:
            queries = saved(state, "queries", np.float64 if queries.itemsize == 8 else np.float32, None, columns)
        k = _integer(state, "k", 1, 2**31)
        changes_left = _integer(state, "changes_left", -(2**31), 2**31)
        goal = cls(state["target"], k, queries, bool(state["is_trained"]), changes_left)
        if cells is None or sparse.issparse(points):
            return goal
        projection = Projection.restore(cells, metric, columns)
        width = projection.axes.shape[1]
        centres = saved(cells, "centres", np.float32, None, width).copy()
        if max(np.abs(centres).max(), np.abs(projection.axes).max()) > FARTHEST:
            raise ValueError("The index's centres and axes are out of range.")
        records = saved(cells, "records", np.int32, rows, record_length(width)).view(np.float32)
        codes = Codes(saved(cells, "cells", np.int32, rows), records)
        if not -1 <= codes.cells.min() <= codes.cells.max() < len(centres):
            raise ValueError("The index puts a row in a cell that it does not have.")
        if not np.isfinite(records[:, :TERMS]).all():
            raise ValueError("The index's records must be finite.")
        settings = {name: float(cells["effort"][name]) for name in _EFFORT_RANGES}
        are_in_range = all(low <= settings[name] <= high for name, (low, high) in _EFFORT_RANGES.items())
        if not (are_in_range and 0 <= cells["measured"] <= 1 and goal.target < 1):
            raise ValueError("The index's effort or recall is out of range.")
        effort = Effort(k, goal.target, _integer(cells["effort"], "wanted", 1, 2**31), **settings)
        partition = Partition(projection, centres)
        return replace(goal, measured=float(cells["measured"]), partition=partition, effort=effort, codes=codes)


def _integer(state: State, name: str, least: int, most: int) -> int:
    if type(state[name]) is not int or not least <= state[name] <= most:
        raise ValueError(f"The index's {name} must be an integer from {least:,} to {most:,}; got {state[name]!r}.")
    return int(state[name])
