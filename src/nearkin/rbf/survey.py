"""Measured rows, the distinct sites that they make, and what is left of those without each row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin.rbf.interpolation import NUGGETS, Form, GlobalSystem, LeftOut
from nearkin.rbf.sites import Sites, nearly_repeated_groups, repeated_groups
from nearkin.search.threads import blocks

_LEAST_REST = 1e-6  # Of a site, or of its leverage, that the other rows must hold for a closed form to be trusted.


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

    def leave_one_out(self, form: Form, covariates: FloatArray | None = None) -> LeftOut:
        """Each row from one system over all the sites, whose ``covariates`` these are."""
        apart = GlobalSystem(self.sites, form, covariates=covariates).leave_one_out()
        if apart.unsure.all():  # Singular to working precision, though the values are too smooth to show it.
            apart = GlobalSystem(self.sites, form, NUGGETS[2:], covariates).leave_one_out()
        values, variances, leverages, unsure = (each[self.groups] for each in apart)
        # A row that shares its site is one more term of a least-squares fit, with its share of the site's leverage.
        fitted = values + leverages[:, None] * (self.sites.values[self.groups] - values)
        rest = np.maximum(1 - self.shares * leverages, _LEAST_REST)
        shared = self.rows.values - (self.rows.values - fitted) / rest[:, None]
        return LeftOut(
            np.where(self.alone[:, None], values, shared),
            np.where(self.alone, variances, form.smoothing * self.rows.slacks / rest),
            self.shares * leverages,
            unsure | (~self.alone & (rest == _LEAST_REST)),
        )

    def remainders(self) -> tuple[Sites, BoolArray]:
        """The sites, then for each row that shares one, that site without the row; and the rows where that fails."""
        shared = np.flatnonzero(~self.alone)
        rest, count = np.maximum(1 - self.shares, _LEAST_REST), len(self.sites)
        sites = self.sites[np.concatenate([np.arange(count), self.groups[shared]])]
        values, slacks = sites.values.copy(), sites.slacks.copy()
        values[count:] += (values[count:] - self.rows.values[shared]) * (self.shares / rest)[shared, None]
        slacks[count:] /= rest[shared]
        return replace(sites, values=values, slacks=slacks), ~self.alone & (rest == _LEAST_REST)

    def neighborhoods_without(self, k: int) -> Iterator[tuple[IntArray, FloatArray, IntArray]]:
        """Blocks of rows, with the distances and numbers of the k ``remainders`` that each would have as a query."""
        lone, shared = np.flatnonzero(self.alone), np.flatnonzero(~self.alone)
        for part in blocks(len(lone), 2**19 // k):
            yield lone[part], *self.sites.nearest_others(self.groups[lone[part]], k)
        for part in blocks(len(shared), 2**19 // k):
            distances, neighbors = self.sites.nearest(self.rows.points[shared[part]], k)
            own = len(self.sites) + np.arange(part.start, part.stop)[:, None]
            yield shared[part], distances, np.where(neighbors == self.groups[shared[part], None], own, neighbors)
