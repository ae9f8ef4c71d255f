"""The rows that a table model learns from: their targets and weights, and who may vouch for whom."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.base.copies import leave_out_groups, table_codes
from nearkin.data.table import Table
from nearkin.encoding.supervision import Supervision


@dataclass(frozen=True)
class TrainingRows:
    """Targets, which are numbers or the codes of classes, and positive weights whose mean is one.

    Rows of one of the ``groups``, which join copies and the user's groups, are left out together. Without any, each
    row is its own. Learning takes rows in the ``shuffled`` order.
    """

    targets: AnyArray
    weights: FloatArray
    groups: IntArray
    shuffled: IntArray

    @classmethod
    def of(
        cls,
        table: Table,
        kinds: Mapping[str, str],
        columns: Mapping[str, AnyArray],
        random_state: np.random.RandomState,
    ) -> Self:
        """From a clean table, and its rows' "targets" and any "weights" and "groups"."""
        targets, weights = columns["targets"], columns.get("weights", np.ones(table.rows))
        groups = leave_out_groups(table_codes(table, kinds), targets, columns.get("groups"))
        if groups is not None and not groups.any():
            if "groups" in columns:
                raise ValueError("All rows are in one group, or are copies of its rows, so none can be left out.")
            groups = None
        weights = weights / weights.max()
        groups = np.arange(table.rows) if groups is None else groups
        return cls(targets, weights / weights.mean(), groups, random_state.permutation(table.rows))

    @property
    def classes(self) -> bool:
        return self.targets.dtype.kind != "f"

    @property
    def is_grouped(self) -> bool:
        return bool(self.groups.max() + 1 < len(self.groups))

    @functools.cached_property
    def outcomes(self) -> AnyArray:
        """Classes as they are, or a column for each output, in standard units."""
        if self.classes:
            return self.targets
        return np.column_stack([_standardised(each) for each in self.targets.reshape(len(self.targets), -1).T])

    def turns(self, labels: IntArray) -> IntArray:
        """Labels that count from 0, renumbered in the order that they turn up. Modulo n, they make n even folds."""
        firsts = np.unique(labels[self.shuffled], return_index=True)[1]
        return np.argsort(np.argsort(firsts))[labels]

    def supervision(self, n_jobs: int | None) -> Supervision:
        if self.classes:
            rows = len(self.targets)
            targets = sparse.csr_array((np.ones(rows), self.targets, np.arange(rows + 1)))
        else:
            targets = np.clip(self.outcomes, -5, 5)
        return Supervision(targets, self.weights, self.turns(self.groups), n_jobs)


def _standardised(targets: FloatArray) -> FloatArray:
    """Targets in standard deviations of their body, so that a few wild ones do not set the scale."""
    targets = targets / (np.abs(targets).max() or 1.0)
    low, high = np.quantile(targets, [0.02, 0.98])
    body = np.clip(targets, low, high) if low < high else targets
    return np.clip((targets - body.mean()) / (body.std() or 1.0), -30, 30)
