"""Which rows may answer a request."""

from typing import NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, IntArray


class RowFilter(NamedTuple):
    """Row r may answer query q if ``allowed[r]``, and ``groups[r]`` is not ``skipped[q]``.

    An empty array stands for its default: all rows are allowed, a row's group is its number, and nothing is skipped.
    No row is in the group -1.
    """

    allowed: BoolArray = np.empty(0, dtype=bool)
    groups: IntArray = np.empty(0, dtype=np.int64)
    skipped: IntArray = np.empty(0, dtype=np.int64)

    @property
    def is_open(self) -> bool:
        return not (len(self.allowed) or len(self.skipped))

    def of_queries(self, queries: slice | AnyArray) -> "RowFilter":
        return self._replace(skipped=np.ascontiguousarray(self.skipped[queries])) if len(self.skipped) else self

    def of_rows(self, span: slice) -> "RowFilter":
        """For a run of the rows that is numbered from 0."""
        skipped = self.skipped if len(self.groups) else self.skipped - span.start
        return RowFilter(self.allowed[span], self.groups[span], skipped)

    def of_chosen_rows(self, rows: IntArray) -> "RowFilter":
        """For any of the rows, numbered from 0."""
        if self.is_open:
            return self
        allowed = self.allowed[rows] if len(self.allowed) else self.allowed
        return RowFilter(allowed, self.groups[rows] if len(self.groups) else rows, self.skipped)

    def admits(self, queries: IntArray, rows: IntArray) -> BoolArray:
        """For pairs of a query and a row. Compiled screens ask ``candidates.admits`` instead."""
        admitted = self.allowed[rows] if len(self.allowed) else np.ones(len(rows), dtype=bool)
        if len(self.skipped):
            admitted &= (self.groups[rows] if len(self.groups) else rows) != self.skipped[queries]
        return admitted
