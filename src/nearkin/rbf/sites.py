"""The places at which a surface was measured. Rows that repeat a place are merged into one site."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin.linear.solver import row_blocks
from nearkin.search.choice import build_index
from nearkin.search.index import Index
from nearkin.search.metric import resolve_metric

# This many nearest sites count as the surroundings of a place.
SURROUNDING = 9
# A formula that leaves a row out divides by the share that the other rows hold. Below this share it is inaccurate.
LEAST_REMAINING_SHARE = 1e-6
# Two sites are one if their distance is a smaller fraction than this of the distance to their surroundings.
_INDISTINGUISHABLE = 1e-10


@dataclass(frozen=True)
class Sites:
    """Places with their measured values.

    A site's smoothing, or its nugget in kriging, is the model's times its noise factor. So the mean of four
    measurements has a factor of 1/4.
    """

    points: FloatArray  # (sites, columns)
    values: FloatArray  # (sites, outputs)
    noise_factors: FloatArray
    ids: IntArray  # The first training row at each site.
    n_jobs: int | None

    @classmethod
    def of_rows(cls, points: FloatArray, values: FloatArray, n_jobs: int | None) -> "Sites":
        """A site for each row, with one output."""
        return cls(points, values[:, None], np.ones(len(points)), np.arange(len(points)), n_jobs)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, which: IntArray) -> "Sites":
        return Sites(self.points[which], self.values[which], self.noise_factors[which], self.ids[which], self.n_jobs)

    def followed_by(self, others: "Sites") -> "Sites":
        return Sites(
            np.concatenate([self.points, others.points]),
            np.concatenate([self.values, others.values]),
            np.concatenate([self.noise_factors, others.noise_factors]),
            np.concatenate([self.ids, others.ids]),
            self.n_jobs,
        )

    def nearest(self, queries: FloatArray, k: int) -> tuple[FloatArray, IntArray]:
        """The distances and positions of each query's nearest sites, each of shape (queries, at most k)."""
        distances, sites = self._index.nearest(queries, min(k, len(self)), n_jobs=self.n_jobs).as_matrices()
        return distances, sites.astype(np.int64, copy=False)

    def nearest_others(self, which: IntArray, k: int) -> tuple[FloatArray, IntArray]:
        """The same for some of the sites themselves, each of which is left out of its own list."""
        distances, sites = self.nearest(self.points[which], k + 1)
        is_dropped = sites == which[:, None]
        # Other sites at the same place can crowd a site out of its own list. The last one is dropped instead.
        is_dropped[:, -1] |= ~is_dropped.any(axis=1)
        return distances[~is_dropped].reshape(len(which), -1), sites[~is_dropped].reshape(len(which), -1)

    @cached_property
    def closest(self) -> tuple[FloatArray, IntArray]:
        """Each site's distance to the nearest other site, and that site. A lone site gets itself, at distance 1."""
        if len(self) == 1:
            return np.ones(1), np.zeros(1, dtype=np.int64)
        distances, sites = self.nearest(self.points, 2)
        return distances[:, 1], sites[:, 1]

    @cached_property
    def extent(self) -> float:
        """Half the longest side of the sites' bounding box, or 1 if the box is a point."""
        return max(float(column.max() / 2 - column.min() / 2) for column in self.points.T) or 1.0

    @cached_property
    def value_ranges(self) -> FloatArray:
        """The range of each output. That of a constant output is infinite, so that errors divided by it vanish."""
        ranges = np.ptp(self.values, axis=0)
        return np.where(ranges > 0, ranges, np.inf)

    @cached_property
    def _index(self) -> Index:
        return build_index(self.points, resolve_metric(), n_jobs=self.n_jobs)

    def shares(self, groups: IntArray, weights: FloatArray) -> FloatArray:
        """Each site's share in the mean of its group, which is inversely proportional to its noise factor.

        Where some members of a group are free of noise, those alone share it, in proportion to their ``weights``.
        """
        least_noise = np.full(groups.max() + 1, np.inf)
        np.minimum.at(least_noise, groups, self.noise_factors)
        shares = np.where(self.noise_factors == 0, weights, 0.0)
        is_noisy = least_noise[groups] > 0
        shares[is_noisy] = least_noise[groups[is_noisy]] / self.noise_factors[is_noisy]
        return shares / np.bincount(groups, shares)[groups]

    def merged(self, groups: IntArray, weights: FloatArray) -> "Sites":
        """One site for each group, which acts as its members would together. The groups are numbered from 0."""
        firsts = np.full(groups.max() + 1, len(self))
        np.minimum.at(firsts, groups, np.arange(len(self)))
        if len(firsts) == len(self):
            return self[firsts]
        shares = self.shares(groups, weights)
        means = sparse.csr_array((shares, (groups, np.arange(len(self))))) @ self.values
        noise_factors = np.bincount(groups, shares * shares * self.noise_factors).astype(np.float64, copy=False)
        return Sites(self.points[firsts], means, noise_factors, self.ids[firsts], self.n_jobs)


@dataclass(frozen=True)
class Survey:
    """The measured rows, and the distinct sites that they make."""

    rows: Sites
    sites: Sites
    site_of_row: IntArray
    shares: FloatArray  # Each row's share in the value of its site.

    @classmethod
    def of(cls, rows: Sites, weights: FloatArray, covariates: FloatArray | None = None) -> "Survey":
        """Rows make one site if no kernel can tell their places apart, and their covariates are equal."""
        groups = number_equal_rows(rows.points)
        close = _number_indistinguishable(rows.merged(groups, weights))
        if close is not None:
            groups = close[groups]
        if covariates is not None and groups.max() + 1 < len(rows):
            groups = number_equal_rows(np.column_stack([groups, covariates]))
        return cls(rows, rows.merged(groups, weights), groups, rows.shares(groups, weights))

    def without(self, row: int, covariates: FloatArray | None = None) -> "Survey":
        """The survey of the other rows. ``covariates`` has a row for each row of this survey."""
        others = np.delete(np.arange(len(self.rows)), row)
        return Survey.of(self.rows[others], self.shares[others], None if covariates is None else covariates[others])

    @cached_property
    def is_alone(self) -> BoolArray:
        """Whether each row has its site to itself."""
        return np.bincount(self.site_of_row)[self.site_of_row] == 1

    @property
    def dominates_its_site(self) -> BoolArray:
        """Whether a row shares its site, but so outweighs the other rows there that only a refit can leave it out."""
        return ~self.is_alone & (1 - self.shares <= LEAST_REMAINING_SHARE)

    def remainders(self) -> Sites:
        """For each row that shares its site, that site as it would be without the row."""
        shared = np.flatnonzero(~self.is_alone)
        sites, shares = self.sites[self.site_of_row[shared]], self.shares[shared]
        remaining = np.maximum(1 - shares, LEAST_REMAINING_SHARE)
        values = sites.values + (sites.values - self.rows.values[shared]) * (shares / remaining)[:, None]
        return replace(sites, values=values, noise_factors=sites.noise_factors / remaining)


def sort_rows(points: FloatArray, targets: AnyArray | None = None) -> tuple[IntArray, BoolArray]:
    """The order by point and then by target, and in that order, whether each row is the first at its point."""
    order = np.argsort(points[:, 0])
    # Sorting by one column is much quicker, and it suffices if that column has no ties.
    if differs_from_previous(points[:, :1], order).all():
        return order, np.ones(len(order), dtype=bool)
    keys = list(points.T) if targets is None else [*points.T, *targets.T]
    order = np.lexsort(keys[::-1])
    return order, differs_from_previous(points, order)


def differs_from_previous(table: AnyArray, order: IntArray) -> BoolArray:
    """Whether each row of ``table[order]`` differs from the one before it. The table is never copied whole."""
    differs = np.ones(len(order), dtype=bool)
    for rows in row_blocks(len(order) - 1, table.shape[1]):
        values = table[order[rows.start : rows.stop + 1]]
        differs[rows.start + 1 : rows.stop + 1] = (values[1:] != values[:-1]).any(axis=1)
    return differs


def number_equal_rows(points: FloatArray) -> IntArray:
    """A number for each row, counted from 0, which equal rows share."""
    order, is_first = sort_rows(points)
    numbers = np.empty(len(points), dtype=np.int64)
    numbers[order] = np.cumsum(is_first) - 1
    return numbers


def project_on_a_line(points: FloatArray) -> FloatArray:
    """Each point's position along a slanted line. Sorting by it brings close points together, even those of a grid."""
    return np.einsum("ij,j", points, np.sin(np.arange(1, points.shape[1] + 1)))


def _number_indistinguishable(sites: Sites) -> IntArray | None:
    """A number for each site, shared by those that no kernel can tell apart, or ``None`` if there are none such."""
    # Only sites that are close along a line need a search for their neighbours.
    positions = project_on_a_line((sites.points - sites.points[0]) / sites.extent)
    order = np.argsort(positions)
    close = np.flatnonzero(np.diff(positions[order]) < 2 * _INDISTINGUISHABLE * sites.points.shape[1])
    suspects = np.union1d(order[close], order[close + 1])
    if not len(suspects):
        return None
    distances, around = sites.nearest(sites.points[suspects], SURROUNDING)
    pairs = np.nonzero(distances < _INDISTINGUISHABLE * distances[:, -1:])
    ends = suspects[pairs[0]], around[pairs]
    links = sparse.coo_array((np.ones(len(pairs[0])), ends), shape=(len(sites), len(sites)))
    count, numbers = sparse.csgraph.connected_components(links, directed=False)
    return numbers if count < len(sites) else None
