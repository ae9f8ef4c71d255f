"""Find identical rows, so that a search visits each distinct point once however many rows share it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, IntArray, Points
from nearkin.search.neighborhoods import RowFilter, starts_of
from nearkin.search.threads import blocks

_FEWEST_ROWS = 2000
# Grouping pays once the average row has this many copies.
_MANY_COPIES = 6
_CELLS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Copies:
    """Site s is the identical rows ``members[starts[s]:starts[s + 1]]``, in order. Sites ascend by their first row."""

    site_of: IntArray
    starts: IntArray
    members: IntArray

    @cached_property
    def firsts(self) -> IntArray:
        return self.members[self.starts[:-1]]

    def of_sites(self, row_filter: RowFilter) -> RowFilter:
        """A filter that admits a site if ``row_filter`` admits any of its rows."""
        allowed, groups, skipped = row_filter
        if row_filter.is_open:
            return row_filter
        sizes = np.diff(self.starts)
        if len(allowed):
            sizes -= np.bincount(self.site_of[~allowed], minlength=len(sizes))
        if len(groups):
            return RowFilter(sizes > 0, groups[self.firsts], skipped)
        is_here = (skipped >= 0) & (skipped < len(self.site_of))
        sites = self.site_of.take(skipped, mode="clip")
        return RowFilter(sizes > 0, skipped=np.where(is_here & (sizes[sites] == 1), sites, -1))


def find_copies(points: Points, labels: list[IntArray]) -> Copies | None:
    """Group rows with equal points and labels, if a sample shows that many repeat."""
    count = points.shape[0]
    if count < _FEWEST_ROWS:
        return None
    sample = np.unique(np.random.default_rng(0).integers(count, size=3 * math.isqrt(count)))
    repeats = np.unique(_fingerprints(points[sample], []), return_counts=True, equal_nan=False)[1]
    if (repeats * (repeats - 1)).sum() / len(sample) ** 2 * count < _MANY_COPIES:
        return None
    _, firsts, alike = np.unique(_fingerprints(points, labels), return_index=True, return_inverse=True)
    leaders = firsts[alike]
    # Equal fingerprints prove nothing: a row that differs from its leader stands alone.
    for span in _spans(points):
        same = _equal_rows(points[span], points[leaders[span]])
        for each in labels:
            same &= _equal_rows(each[span], each[leaders[span]])
        leaders[span] = np.where(same, leaders[span], np.arange(span.start, span.stop))
    site_of = (np.cumsum(leaders == np.arange(count)) - 1)[leaders]
    narrow = site_of.astype(np.min_scalar_type(site_of.max()))  # NumPy sorts narrow integers by radix.
    return Copies(site_of, starts_of(np.bincount(site_of)), np.argsort(narrow, kind="stable"))


def _spans(points: Points) -> list[slice]:
    return blocks(points.shape[0], _CELLS_AT_ONCE * points.shape[0] // max(1, points.size))


def _fingerprints(points: Points, labels: list[IntArray]) -> AnyArray:
    """A number per row that identical rows share and other rows seldom do."""
    with np.errstate(all="ignore"):
        if sparse.issparse(points):
            rows = np.repeat(np.arange(points.shape[0]), np.diff(points.indptr))
            prints = np.bincount(rows, points.data * np.sin((points.indices + 1.0) ** 1.5), points.shape[0])
        else:
            origin = points[0].astype(np.float64)
            spread = np.abs(points[:: -(-len(points) // 64)] - origin).max(axis=0)
            direction = np.sin(np.arange(1, points.shape[1] + 1) ** 1.5) / np.where(spread > 1e-300, spread, 1)
            prints = np.concatenate([np.einsum("ij,j", points[span] - origin, direction) for span in _spans(points)])
    return sum(
        (_fingerprints(each.reshape(len(each), -1), []) * math.pi**at for at, each in enumerate(labels, 1)), prints
    )


def _equal_rows(these: Points, those: Points) -> BoolArray:
    if sparse.issparse(these):
        return np.diff((these != those).indptr) == 0
    return (these == those).reshape(len(these), -1).all(axis=1)
