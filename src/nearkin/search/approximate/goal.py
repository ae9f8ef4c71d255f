"""A recall to reach, and what training has settled for it: the part of the index that outlasts changes and is saved."""

import numbers
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, IntArray, Points, State
from nearkin.search.approximate.cell_index import BuildExact, CellIndex, Effort
from nearkin.search.approximate.partition import Codes, Partition
from nearkin.search.approximate.projection import FARTHEST, Projection, stored
from nearkin.search.approximate.training import LEAST_RISE, MOST_TUNING_QUERIES, train
from nearkin.search.index import Index, is_searchable
from nearkin.search.metric import Metric

# Once this share of the rows has come or gone, the cells and the effort may no longer suit the rest.
_STALE_SHARE = 1 / 8


@dataclass(frozen=True, eq=False)
class RecallGoal:
    """The share of the ``k`` true neighbours to find, for ``queries`` or else for queries like the stored rows.

    The other fields hold until ``changes_left`` more rows have been added or removed. Without a ``partition``,
    training found the exact search as quick. ``codes`` are those of the first rows, and spare one build its work.
    """

    target: float
    k: int
    queries: AnyArray | None = None
    changes_left: int = 0
    measured: float = 1.0
    partition: Partition | None = None
    effort: Effort | None = None
    codes: Codes | None = None

    def __post_init__(self) -> None:
        if isinstance(self.target, bool) or not (isinstance(self.target, numbers.Real) and 0 < self.target <= 1):
            raise ValueError(f"recall must be None, or a share above 0 and up to 1 such as 0.95; got {self.target!r}.")

    def for_queries(self, queries: Points) -> Self:
        """To be tuned on a random sample of these."""
        if sparse.issparse(queries):  # So are the rows, whose search stays exact.
            return self
        sample = queries[np.random.default_rng(0).permutation(len(queries))[:MOST_TUNING_QUERIES]]
        return replace(self, queries=sample.astype(np.result_type(sample, np.float32)))

    def after(self, changes: int) -> Self:
        """For rows of which so many have been added or removed."""
        if changes < self.changes_left:
            return replace(self, changes_left=self.changes_left - changes)
        return type(self)(self.target, self.k, self.queries)

    def of_rows(self, rows: AnyArray) -> Self:
        """With the codes of only these ascending rows."""
        return self if self.codes is None else replace(self, codes=self.codes.of_rows(rows[rows < self.coded_rows]))

    def with_codes(self, index: Index, site_of: IntArray | None) -> Self:
        if not isinstance(index, CellIndex):
            return self
        return replace(self, codes=index.codes if site_of is None else index.codes.of_rows(site_of))

    @property
    def coded_rows(self) -> int:
        return 0 if self.codes is None else len(self.codes.homes)

    def build(self, points: Points, metric: Metric, exact: BuildExact, n_jobs: int | None) -> tuple[Index, Self]:
        """An index, and the goal with what it has settled."""
        if not self.changes_left:
            goal = replace(self, changes_left=int(points.shape[0] * _STALE_SHARE) + 1)
            can_train = self.target < 1 and Projection.serves(metric) and is_searchable(points)
            if trained := can_train and train(points, metric, self.target, self.k, self.queries, exact, n_jobs):
                index, recall = trained
                return index, replace(goal, measured=recall, partition=index.partition, effort=index.effort)
            return exact(points, metric, n_jobs), goal
        if self.partition is None or self.effort is None or not is_searchable(points):
            return exact(points, metric, n_jobs), self
        codes = self.partition.codes(points, n_jobs, self.codes)
        return CellIndex(points, self.partition, codes, self.effort, exact, n_jobs), replace(self, codes=None)

    def export(self) -> dict[str, Any]:
        """Codes go in the order of the rows, whose layout suits any CPU."""
        state = {"target": float(self.target), "k": self.k, "queries": self.queries, "changes_left": self.changes_left}
        partition, effort, codes = self.partition, self.effort, self.codes
        if partition is None or effort is None or codes is None:
            return state | {"cells": None}
        cells: dict[str, Any] = {"measured": self.measured, "budget": effort.budget, "shortlist": effort.shortlist}
        cells |= {"usual_rise": effort.usual_rise, "centres": partition.centres, **partition.projection.export()}
        cells |= {"homes": codes.homes, "words": codes.words, "steps": codes.steps, "bases": codes.bases}
        return state | {"cells": cells}

    @classmethod
    def restore(cls, state: State, points: Points, metric: Metric) -> Self:
        """Checks every shape, and every number that compiled code takes as an offset."""
        (rows, columns), queries, cells = points.shape, state["queries"], state["cells"]
        if queries is not None:
            queries = stored(state, "queries", np.float64 if queries.itemsize == 8 else np.float32, None, columns)
        goal = cls(state["target"], _count(state, "k", 2**31), queries, _count(state, "changes_left", 2**31))
        if cells is None or sparse.issparse(points):
            return goal
        projection = Projection.restore(cells, metric, columns)
        centres = stored(cells, "centres", np.float32, None, width := projection.axes.shape[1])
        homes = stored(cells, "homes", np.int32, None)
        if not (0 < len(homes) <= rows and 0 <= homes.min() <= homes.max() < len(centres)):
            raise ValueError("The index puts a row in a cell that it does not have.")
        if max(np.abs(centres).max(), np.abs(projection.axes).max()) > FARTHEST:
            raise ValueError("The index's centres and axes are out of range.")
        budget, rise = float(cells["budget"]), float(cells["usual_rise"])
        if not (1 <= budget < 2**31 and LEAST_RISE <= rise <= 1 / LEAST_RISE and 0 <= cells["measured"] <= 1):
            raise ValueError("The index's effort or recall is out of range.")
        words = stored(cells, "words", np.int32, len(homes), width // 8)
        return replace(
            goal,
            measured=float(cells["measured"]),
            partition=Partition(projection, centres),
            effort=Effort(goal.k, goal.target, budget, _count(cells, "shortlist", rows), rise),
            codes=Codes(homes, words, *(stored(cells, name, np.float32, len(homes)) for name in ("steps", "bases"))),
        )


def _count(state: State, name: str, most: int) -> int:
    if type(state[name]) is not int or not 0 < state[name] <= most:
        raise ValueError(f"The index's {name} must be an integer from 1 to {most:,}; got {state[name]!r}.")
    return int(state[name])
