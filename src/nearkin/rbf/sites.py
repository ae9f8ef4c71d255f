"""The distinct sites of an interpolant, each with its value and the smoothing that it gets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin.rbf.rows import sort_rows
from nearkin.search.choice import build_index
from nearkin.search.index import Index
from nearkin.search.metric import resolve_metric
from nearkin.search.threads import blocks

SURROUNDING = 9
# Two sites are one if they are this much closer to each other than to the sites around them.
_INDISTINGUISHABLE = 1e-10


@dataclass(frozen=True)
class Sites:
    """Points (sites, columns) and values (sites, outputs). A site's smoothing is the model's times its ``slack``."""

    points: FloatArray
    values: FloatArray
    slacks: FloatArray
    ids: IntArray  # The first training row at each site.
    n_jobs: int | None

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, which: IntArray) -> "Sites":
        return Sites(self.points[which], self.values[which], self.slacks[which], self.ids[which], self.n_jobs)

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def nearest(self, queries: FloatArray, k: int) -> tuple[FloatArray, IntArray]:
        """Distances and sites, each of shape (queries, k), or narrower if there are fewer sites."""
        distances, sites = self._index.nearest(queries, min(k, len(self)), n_jobs=self.n_jobs).as_matrices()
        return distances, sites.astype(np.int64, copy=False)

    def nearest_others(self, which: IntArray, k: int) -> tuple[FloatArray, IntArray]:
        """Likewise for these sites, without themselves. Others may lie at the same place, and come first."""
        distances, sites = self.nearest(self.points[which], k + 1)
        itself = sites == which[:, None]
        itself[:, -1] |= ~itself.any(axis=1)
        return distances[~itself].reshape(len(which), -1), sites[~itself].reshape(len(which), -1)

    @cached_property
    def closest(self) -> tuple[FloatArray, IntArray]:
        """Each site's distance to the nearest other, and that site. A lone site is its own, at distance 1."""
        distances, sites = self.nearest(self.points, 2)
        return distances[:, -1] + (len(self) == 1), sites[:, -1]

    @cached_property
    def extent(self) -> float:
        """Half the longest side of the sites' box; 1 for a lone site."""
        return max(float(column.max() / 2 - column.min() / 2) for column in self.points.T) or 1.0

    @cached_property
    def limits(self) -> tuple[FloatArray, FloatArray]:
        """Each output's least and greatest value."""
        return self.values.min(axis=0), self.values.max(axis=0)

    @cached_property
    def ranges(self) -> FloatArray:
        """Of each output's values; infinite where they are constant, so that errors divided by it vanish."""
        ranges = self.limits[1] - self.limits[0]
        return np.where(ranges > 0, ranges, np.inf)

    @cached_property
    def _index(self) -> Index:
        return build_index(self.points, resolve_metric(), n_jobs=self.n_jobs)

    def shares(self, groups: IntArray, weights: FloatArray) -> FloatArray:
        """Each member's share in its group: by 1 / slack, or where some have no slack, among those by ``weights``."""
        least = np.full(groups.max() + 1, np.inf)
        np.minimum.at(least, groups, self.slacks)
        firm = least[groups] == 0
        shares = np.where(firm, weights * (self.slacks == 0), least[groups] / np.where(firm, 1.0, self.slacks))
        return shares / np.bincount(groups, shares)[groups]

    def merged(self, groups: IntArray, weights: FloatArray) -> "Sites":
        """One site per group, numbered from 0, which acts as its members would together."""
        firsts = np.full(groups.max() + 1, len(self))
        np.minimum.at(firsts, groups, np.arange(len(self)))
        if len(firsts) == len(self):
            return self[firsts]
        shares = self.shares(groups, weights)
        means = sparse.csr_array((shares, (groups, np.arange(len(self))))) @ self.values
        slacks = np.bincount(groups, shares * shares * self.slacks).astype(np.float64, copy=False)
        return Sites(self.points[firsts], means, slacks, self.ids[firsts], self.n_jobs)


def repeated_groups(points: FloatArray) -> IntArray:
    """The number of each row's site, where equal rows share one."""
    order, firsts = sort_rows(points)
    groups = np.empty(len(points), dtype=np.int64)
    groups[order] = np.cumsum(firsts) - 1
    return groups


def nearly_repeated_groups(sites: Sites) -> IntArray | None:
    """Likewise for sites so close that no kernel can tell them apart; ``None`` if there are none."""
    # Close sites cast close shadows on any line, and sorting those is far quicker than a search from every site.
    direction = np.sin(np.arange(1, sites.points.shape[1] + 1))
    shadows = np.einsum("ij,j", (sites.points - sites.points[0]) / sites.extent, direction)
    order = np.argsort(shadows)
    close = np.flatnonzero(np.diff(shadows[order]) < 2 * _INDISTINGUISHABLE * len(direction))
    suspects = np.union1d(order[close], order[close + 1])
    if not len(suspects):
        return None
    distances, around = sites.nearest(sites.points[suspects], SURROUNDING)
    pairs = np.nonzero(distances < _INDISTINGUISHABLE * distances[:, -1:])
    links = sparse.coo_array((np.ones(len(pairs[0])), (suspects[pairs[0]], around[pairs])), shape=(len(sites),) * 2)
    count, groups = sparse.csgraph.connected_components(links, directed=False)
    return groups if count < len(sites) else None


LEAST_REST = 1e-6  # Of a site, or of its leverage, that the other rows must hold for a closed form to be trusted.


@dataclass(frozen=True)
class Survey:
    """``groups`` gives each row's site, and ``shares`` its share in that site."""

    rows: Sites
    sites: Sites
    groups: IntArray
    shares: FloatArray

    @classmethod
    def of(cls, rows: Sites, weights: FloatArray, covariates: FloatArray | None = None) -> "Survey":
        """Rows make one site if no kernel can tell their places apart, and their covariates are equal."""
        groups = repeated_groups(rows.points)
        sites = rows.merged(groups, weights)
        if (close := nearly_repeated_groups(sites)) is not None:
            groups = close[groups]
        if covariates is not None and groups.max() + 1 < len(rows):
            groups = repeated_groups(np.column_stack([groups, covariates]))
        elif close is None:
            return cls(rows, sites, groups, rows.shares(groups, weights))
        return cls(rows, rows.merged(groups, weights), groups, rows.shares(groups, weights))

    def without(self, row: int, covariates: FloatArray | None = None) -> "Survey":
        """The survey of the other rows. ``covariates`` has one row for each of this survey's."""
        others = np.delete(np.arange(len(self.rows)), row)
        return Survey.of(self.rows[others], self.shares[others], None if covariates is None else covariates[others])

    @cached_property
    def alone(self) -> BoolArray:
        """Whether each row has its site to itself."""
        return np.bincount(self.groups)[self.groups] == 1

    def remainders(self) -> tuple[Sites, BoolArray]:
        """The sites, then for each row that shares one, that site without the row; and the rows where that fails."""
        shared = np.flatnonzero(~self.alone)
        rest, count = np.maximum(1 - self.shares, LEAST_REST), len(self.sites)
        sites = self.sites[np.concatenate([np.arange(count), self.groups[shared]])]
        values, slacks = sites.values.copy(), sites.slacks.copy()
        values[count:] += (values[count:] - self.rows.values[shared]) * (self.shares / rest)[shared, None]
        slacks[count:] /= rest[shared]
        return replace(sites, values=values, slacks=slacks), ~self.alone & (rest == LEAST_REST)

    def neighborhoods_without(self, k: int) -> Iterator[tuple[IntArray, FloatArray, IntArray]]:
        """Blocks of rows, with the distances and numbers of the k ``remainders`` that each would have as a query."""
        lone, shared = np.flatnonzero(self.alone), np.flatnonzero(~self.alone)
        for part in blocks(len(lone), 2**19 // k):
            yield lone[part], *self.sites.nearest_others(self.groups[lone[part]], k)
        for part in blocks(len(shared), 2**19 // k):
            distances, neighbors = self.sites.nearest(self.rows.points[shared[part]], k)
            own = len(self.sites) + np.arange(part.start, part.stop)[:, None]
            yield shared[part], distances, np.where(neighbors == self.groups[shared[part], None], own, neighbors)
