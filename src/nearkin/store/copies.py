"""Find identical rows, so that a search visits each distinct point once however many rows share it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, IntArray, Points
from nearkin.search.neighborhoods import RowFilter, ranges, starts_of
from nearkin.search.threads import blocks

_FEWEST_ROWS = 2000
# Grouping pays once the average row has this many copies.
_MANY_COPIES = 6
_CELLS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Copies:
    """The distinct points of some rows, in the order of their first rows.

    Row r has the point ``point_of[r]``. Point p belongs to the ascending rows ``members[starts[p]:starts[p + 1]]``.
    """

    point_of: IntArray
    starts: IntArray
    members: IntArray

    @cached_property
    def firsts(self) -> IntArray:
        """The first row of each point."""
        return self.members[self.starts[:-1]]

    def filter_of_points(self, row_filter: RowFilter) -> RowFilter:
        """Make a filter that admits a point if ``row_filter`` admits any of its rows."""
        allowed, groups, skipped = row_filter
        if row_filter.is_open:
            return row_filter
        sizes = np.diff(self.starts)
        if len(allowed):
            sizes -= np.bincount(self.point_of[~allowed], minlength=len(sizes))
        if len(groups):
            return RowFilter(sizes > 0, groups[self.firsts], skipped)
        # A query that skips one row skips that row's point only if no other allowed row has it.
        is_here = (skipped >= 0) & (skipped < len(self.point_of))
        if len(allowed):
            is_here &= allowed.take(skipped, mode="clip")
        points = self.point_of.take(skipped, mode="clip")
        return RowFilter(sizes > 0, skipped=np.where(is_here & (sizes[points] == 1), points, -1))

    def lists_for(self, rows: IntArray, allowed: BoolArray) -> tuple[IntArray, IntArray, IntArray]:
        """List the allowed copies of some rows, with one list for each distinct point.

        Returns the number of each row's list, where each list starts, and the lists end to end.
        """
        points = self.point_of[rows]
        is_used = np.zeros(len(self.starts) - 1, dtype=bool)
        is_used[points] = True
        list_of_row = (np.cumsum(is_used) - 1)[points]
        sizes = np.diff(self.starts)[is_used]
        starts = starts_of(sizes)
        members = self.members[ranges(self.starts[:-1][is_used], sizes)]
        if not len(allowed):
            return list_of_row, starts, members
        is_kept = allowed[members]
        return list_of_row, starts_of(is_kept)[starts], members[is_kept]


def find_copies(points: Points, labels: list[IntArray]) -> Copies | None:
    """Group the rows whose points and labels are equal, if a sample shows that many rows repeat."""
    count = points.shape[0]
    if count < _FEWEST_ROWS or _estimated_copies_per_row(points) < _MANY_COPIES:
        return None
    _, firsts, inverse = np.unique(_fingerprints(points, labels), return_index=True, return_inverse=True)
    # A row's *leader* is the first row that equals it, which may be the row itself.
    leaders = firsts[inverse]
    # Equal fingerprints prove nothing, so each row is compared with the first that has its fingerprint.
    for span in _spans(points):
        same = _equal_rows(points[span], points[leaders[span]])
        for each in labels:
            same &= _equal_rows(each[span], each[leaders[span]])
        leaders[span] = np.where(same, leaders[span], np.arange(span.start, span.stop))
    is_leader = leaders == np.arange(count)
    point_of = (np.cumsum(is_leader) - 1)[leaders]
    # NumPy sorts narrow integers by radix, which is several times quicker.
    narrow = point_of.astype(np.min_scalar_type(point_of.max()))
    return Copies(point_of, starts_of(np.bincount(point_of)), np.argsort(narrow, kind="stable"))


def _estimated_copies_per_row(points: Points) -> float:
    """Estimate how many copies the average row has, from the share of a sample's pairs that are equal."""
    count = points.shape[0]
    sample = np.unique(np.random.default_rng(0).integers(count, size=3 * math.isqrt(count)))
    repeats = np.unique(_fingerprints(points[sample], []), return_counts=True, equal_nan=False)[1]
    equal_pairs = (repeats * (repeats - 1)).sum()
    return float(count * equal_pairs / len(sample) ** 2)


def _spans(points: Points) -> list[slice]:
    return blocks(points.shape[0], _CELLS_AT_ONCE * points.shape[0] // max(1, points.size))


@np.errstate(all="ignore")
def _fingerprints(points: Points, labels: list[IntArray]) -> AnyArray:
    """Give each row a number that identical rows share and other rows seldom do: its product with a fixed vector."""
    if sparse.issparse(points):
        rows = np.repeat(np.arange(points.shape[0]), np.diff(points.indptr))
        prints: AnyArray = np.bincount(rows, points.data * np.sin((points.indices + 1.0) ** 1.5), points.shape[0])
    else:
        # The columns are centred and scaled, since a large one would otherwise round the others away.
        origin = points[0].astype(np.float64)
        sample = points[:: math.ceil(len(points) / 64)]
        spread = np.abs(sample - origin).max(axis=0)
        direction = np.sin(np.arange(1, points.shape[1] + 1) ** 1.5) / np.where(spread > 1e-300, spread, 1)
        prints = np.concatenate([np.einsum("ij,j", points[span] - origin, direction) for span in _spans(points)])
    for power, each in enumerate(labels, 1):
        prints = prints + _fingerprints(each.reshape(len(each), -1), []) * math.pi**power
    return prints


def _equal_rows(these: Points, those: Points) -> BoolArray:
    if sparse.issparse(these):
        return np.diff((these != those).indptr) == 0
    return (these == those).reshape(len(these), -1).all(axis=1)
