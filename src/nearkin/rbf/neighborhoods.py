"""Which sites answer a query, when there are too many for one linear system.

A query's nearest sites may all belong to one cluster, which says little about the gap beside it. So the automatic
neighbourhood lets a group of sites count as one where it looks like a point from the query, as in Barnes and Hut's
method for gravity. The same number of neighbours then reaches the clusters on every side.

A query that is far from every site needs them all, but not in detail. Such queries share one system, the overview, in
which the whole survey is condensed to a thousand groups.
"""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin._compiled.rbf.radial import FARTHEST
from nearkin._compiled.rbf.site_tree import gather_nodes, split_sites, summarise_groups
from nearkin.base.eager import unless_auto
from nearkin.base.validation import check_count
from nearkin.rbf.sites import Sites, Survey
from nearkin.search.threads import blocks, run

# A number of nearest sites, the automatic neighbourhood, or None for one system of all the sites.
Reach = int | Literal["auto"] | None

MOST_NEIGHBORS = 2_000
_USUAL_NEIGHBORS = 32
_NEIGHBORS_IN_A_GAP = 96
# In more columns than this a few neighbours cannot surround a query, so one system is kept for as long as it fits.
_MOST_LOCAL_COLUMNS = 3
# A group counts as one site if the surface varies within it by less than the sum of these shares of how much it varies
# between the group and the query, and of a measurement's noise.
_SHARE_OF_VARIATION = 0.003
_SHARE_OF_NOISE = 0.03
_NEIGHBORS_AT_ONCE = 2**19
_GROUPS_IN_THE_OVERVIEW = 1_000
# The overview answers a query whose nearest site is this many times farther than the radius of its widest group.
_FAR_IN_RADII = 4


def choose_reach(n_neighbors: int | str | None, sites: Sites, max_sites: int, quick_sites: int) -> Reach:
    """Check ``n_neighbors``. "auto" becomes one system of all the sites if they are no more than ``quick_sites``."""
    max_sites = check_count("max_sites", max_sites)
    if n_neighbors is None:
        if len(sites) > max_sites:
            raise ValueError(
                f"A global fit of {len(sites):,} sites needs {8e-9 * len(sites) ** 2:,.1f} GB of memory. Set "
                f"n_neighbors='auto' to interpolate locally, or raise max_sites from {max_sites:,}."
            )
        return None
    count = unless_auto("n_neighbors", n_neighbors, check_count)
    if count is None:
        has_few_columns = sites.points.shape[1] <= _MOST_LOCAL_COLUMNS
        most_in_one = min(quick_sites, max_sites) if has_few_columns else max_sites
        return None if len(sites) <= most_in_one else "auto"
    count = min(count, len(sites))
    if count > MOST_NEIGHBORS:
        raise ValueError(f"n_neighbors must be at most {MOST_NEIGHBORS:,}, or None for all sites; got {count:,}.")
    return count


def restore_reach(saved: int | str | None, sites: Sites) -> Reach:
    """Check a reach that was read from a model file."""
    if saved == "auto" and len(sites) > 1:
        return "auto"
    return choose_reach(saved, sites, len(sites), len(sites))


class Neighbors(NamedTuple):
    """Some queries that have equally many neighbours, and the positions of those among the candidates."""

    queries: IntArray
    candidates: IntArray  # (queries, neighbours)


class NearestSites:
    """The ``k`` nearest sites of each query.

    ``candidates`` are what a neighbourhood is drawn from, and they begin with the sites. ``extra_noise`` is added to
    the smoothing of each. ``overview`` lists the candidates that answer far queries.
    """

    def __init__(self, sites: Sites, k: int) -> None:
        self.sites = self.candidates = sites
        self.extra_noise = np.zeros(len(sites))
        self.most_neighbors = k
        self.overview: IntArray = np.zeros(0, dtype=np.int64)

    def is_far(self, points: FloatArray) -> BoolArray:
        """Whether the overview answers each query. A fixed number of neighbours has no overview."""
        return np.zeros(len(points), dtype=bool)

    def overview_sites(self, smoothing: float) -> Sites:
        """The candidates of the overview. Their noise factors hold all their noise, so their smoothing must be 1."""
        groups = self.candidates[self.overview]
        return replace(groups, noise_factors=smoothing * groups.noise_factors + self.extra_noise[self.overview])

    def around(self, points: FloatArray) -> Iterator[Neighbors]:
        for queries in self._blocks(len(points)):
            yield Neighbors(queries, self.sites.nearest(points[queries], self.most_neighbors)[1])

    def around_sites(self, which: IntArray) -> Iterator[Neighbors]:
        """The neighbours that some of the sites would have if each were left out."""
        for queries in self._blocks(len(which)):
            yield Neighbors(queries, self.sites.nearest_others(which[queries], self.most_neighbors)[1])

    def around_rows(self, survey: Survey) -> Iterator[Neighbors]:
        """The neighbours that each row of the survey would have if it were left out, among ``with_remainders``."""
        lone, shared = np.flatnonzero(survey.is_alone), np.flatnonzero(~survey.is_alone)
        for queries, candidates in self.around_sites(survey.site_of_row[lone]):
            yield Neighbors(lone[queries], candidates)
        for queries, candidates in self.around(survey.rows.points[shared]):
            is_own_site = candidates == survey.site_of_row[shared[queries], None]
            remainders = len(self.candidates) + queries[:, None]
            yield Neighbors(shared[queries], np.where(is_own_site, remainders, candidates))

    def with_remainders(self, survey: Survey) -> tuple[Sites, FloatArray]:
        """The candidates and their extra noise, followed by the survey's ``remainders``."""
        remainders = survey.remainders()
        return self.candidates.followed_by(remainders), np.append(self.extra_noise, np.zeros(len(remainders)))

    def to_site_weights(self, weights: sparse.csr_array) -> sparse.csr_array:
        """Turn weights of shape (queries, candidates) into those of the sites."""
        return weights

    def _blocks(self, count: int) -> list[IntArray]:
        parts = blocks(count, _NEIGHBORS_AT_ONCE // self.most_neighbors)
        return [np.arange(part.start, part.stop) for part in parts]


class GroupedSites(NearestSites):
    """The automatic neighbourhood: the nearest sites and, farther out, groups of sites. The groups are candidates too.

    ``variation`` says by how much the surface varies over some distances, in the units of ``smoothing``: it is the
    variogram without its nugget. ``terms`` is the number of terms in the polynomial trend.
    """

    def __init__(
        self, sites: Sites, variation: Callable[[FloatArray], FloatArray], smoothing: float, terms: int
    ) -> None:
        super().__init__(sites, _NEIGHBORS_IN_A_GAP + 2 * max(terms - 3, 0))
        self._usual_neighbors = self.most_neighbors - _NEIGHBORS_IN_A_GAP + _USUAL_NEIGHBORS
        count, width = sites.points.shape
        offsets = self._offsets(sites.points)
        self._order = np.arange(count, dtype=np.int64)
        # The groups form a binary tree of 2 x count - 1 nodes. The sites are its first nodes, and the root comes next.
        self._starts, self._sizes = np.empty((2, 2 * count - 1), dtype=np.int64)
        self._children = np.empty((count - 1, 2), dtype=np.int64)
        split_sites(offsets, self._order, self._starts, self._sizes, self._children)

        means = np.zeros((2 * count - 1, width + 1 + sites.values.shape[1]))
        means[:count] = np.column_stack([offsets, sites.noise_factors, sites.values])
        # Each node has two radii: the greatest and the root mean square distance of its members from their mean.
        radii = np.zeros((2 * count - 1, 2))
        summarise_groups(self._order, self._starts, self._sizes, width, means, radii)
        centres, noise_factors = means[:, :width], means[:, width]
        groups = Sites(
            points=sites.points[0] + centres[count:] * sites.extent,
            values=means[count:, width + 1 :],
            noise_factors=noise_factors[count:] / self._sizes[count:],
            ids=sites.ids[self._order[self._starts[count:]]],
            n_jobs=sites.n_jobs,
        )
        self.candidates = sites.followed_by(groups)

        # A group's mean stands for the value at its centre. This is about the variance of their difference.
        spreads = radii[:, 1] * sites.extent
        within = variation(spreads)
        self.extra_noise = np.abs(2 * within - variation(np.sqrt(2) * spreads))

        # Invert the variation by a table, to find the distance from which each group counts as one.
        distances = np.geomspace(1e-12, 100, 400)
        between = np.maximum.accumulate(variation(distances * sites.extent))
        needed = (within - _SHARE_OF_NOISE * smoothing * noise_factors) / _SHARE_OF_VARIATION
        far_enough = np.interp(needed, between, distances, right=np.inf)
        self._nodes = np.column_stack([centres, radii[:, 0], np.maximum(far_enough, 2 * radii[:, 0])])

        self.overview = self._condense(radii[:, 0], min(_GROUPS_IN_THE_OVERVIEW, count // 2))
        self._far_distance = _FAR_IN_RADII * radii[self.overview, 0].max() * sites.extent

    def is_far(self, points: FloatArray) -> BoolArray:
        return self.sites.nearest(points, 1)[0][:, 0] > self._far_distance

    def around(self, points: FloatArray) -> Iterator[Neighbors]:
        return self._gather(points, np.full(len(points), -1), np.zeros(len(points)))

    def around_sites(self, which: IntArray, holes: FloatArray | None = None) -> Iterator[Neighbors]:
        """With ``holes``, all sites within that distance of each are left out too."""
        radii = np.zeros(len(which)) if holes is None else holes / self.sites.extent
        return self._gather(self.sites.points[which], which, radii)

    def to_site_weights(self, weights: sparse.csr_array) -> sparse.csr_array:
        """The members of a group share its weight equally."""
        used = np.unique(weights.indices)
        sizes = self._sizes[used]
        members = np.concatenate(
            [self._order[start : start + size] for start, size in zip(self._starts[used], sizes, strict=True)]
        )
        entries = np.repeat(1 / sizes, sizes), (np.repeat(used, sizes), members)
        return weights @ sparse.csr_array(entries, shape=(len(self.candidates), len(self.sites)))

    def _condense(self, radii: FloatArray, count: int) -> IntArray:
        """Up to ``count`` candidates that together hold every site. From the root on, the widest group is split."""
        root = len(self.sites)
        widest_first = [(-radii[root], root)]
        while len(widest_first) < count and widest_first[0][0] < 0:
            _, group = heapq.heappop(widest_first)
            for part in self._children[group - root].tolist():
                heapq.heappush(widest_first, (-radii[part], part))
        return np.array([candidate for _, candidate in widest_first])

    def _gather(self, points: FloatArray, skipped: IntArray, holes: FloatArray) -> Iterator[Neighbors]:
        offsets, skipped = self._offsets(points), skipped.astype(np.int64)
        for queries in self._blocks(len(points)):
            found, counts = self._search(offsets[queries], skipped[queries], holes[queries])
            for count in np.unique(counts[counts > 0]).tolist():
                yield Neighbors(queries[counts == count], found[counts == count, :count])

    def _search(self, offsets: FloatArray, skipped: IntArray, holes: FloatArray) -> tuple[IntArray, IntArray]:
        found = np.empty((len(offsets), self.most_neighbors), dtype=np.int64)
        counts = np.empty(len(offsets), dtype=np.int64)

        def search(part: slice) -> None:
            asked = offsets[part], skipped[part], holes[part]
            gather_nodes(self._nodes, self._children, *asked, self._usual_neighbors, found[part], counts[part])

        run(search, blocks(len(offsets), 10_000, self.sites.n_jobs, smallest=200), self.sites.n_jobs)
        return found, counts

    def _offsets(self, points: FloatArray) -> FloatArray:
        """Coordinates of about unit size, whose squares cannot overflow."""
        with np.errstate(over="ignore"):
            offsets = (points - self.sites.points[0]) / self.sites.extent
        return np.ascontiguousarray(np.clip(offsets, -FARTHEST, FARTHEST))
