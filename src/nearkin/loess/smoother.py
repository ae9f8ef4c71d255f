"""Exact local regression on a snapshot of rows, by whichever route is quickest for the queries at hand.

- One predictor and many queries: sliding power sums.
- Small neighbourhoods and few queries, or many predictors: the search index.
- Otherwise the queries are sorted into cells, and each cell narrows down the rows that its parts must measure.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.kernels import GAUSSIAN
from nearkin._compiled.loess.local_fit import Stored
from nearkin._compiled.loess.local_reach import EDGE, GAUSSIAN_REACH, Window, narrow, sort_into_cells
from nearkin.base.copies import group_sizes
from nearkin.loess.local_polynomial import (
    LocalFit,
    Want,
    as_stored,
    fit_groups,
    fit_lists,
    frozen,
    monomials,
    task_size,
)
from nearkin.loess.sliding import SlidingSums, can_slide
from nearkin.search.neighborhoods import Neighborhoods
from nearkin.search.threads import blocks, run, thread_count
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

# Queries in the smallest cell, which share one list of candidates, and in the largest that is one task.
_GROUP, _LEAF = 16, 512
# With more predictors than this, a cell of queries is about as wide as a neighbourhood.
_CELL_FEATURES = 4


@dataclass(frozen=True)
class Queries:
    """Scaled query points. For leave-one-out, each may ignore a stored row and stretch the features its own way."""

    points: FloatArray
    left_out: IntArray | None = None
    stretch: FloatArray | None = None

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, which: slice | IntArray) -> "Queries":
        left_out = None if self.left_out is None else self.left_out[which]
        return Queries(self.points[which], left_out, None if self.stretch is None else self.stretch[which])

    @property
    def spare(self) -> int:
        return int(self.left_out is not None)

    @property
    def slack(self) -> float:
        """The greatest factor by which stretching changes the ratio of two distances."""
        return (
            1.0 if self.stretch is None else max(1.0, float(self.stretch.max())) / min(1.0, float(self.stretch.min()))
        )


@dataclass(frozen=True)
class Smoother:
    """Local polynomials of one degree over one kind of window. ``targets`` stand in for the store's own.

    ``windows`` gives the window among so many rows, for leaving out groups of different sizes.
    """

    store: Store
    window: Window
    degree: int
    n_jobs: int | None = None
    targets: FloatArray | None = None
    robustness: FloatArray | None = None
    windows: Callable[[int], Window] | None = None

    def refitted(self, targets: FloatArray, robustness: FloatArray | None = None) -> "Smoother":
        """The same neighbourhoods, with other targets and robustness weights."""
        return replace(self, targets=targets, robustness=robustness)

    def evaluate(self, queries: FloatArray | Queries, want: Want = Want.VALUES) -> LocalFit:
        """Fit at each of the scaled queries."""
        asked = queries if isinstance(queries, Queries) else Queries(queries)
        if asked.left_out is not None and self.store.has_groups:
            return self._without_groups(asked, self.store.take("groups", asked.left_out), want)
        return self._evaluate(asked, want)

    def _evaluate(self, asked: Queries, want: Want) -> LocalFit:
        count, features = asked.points.shape
        rows = len(self.store)
        measured = self.reached + 300 + (rows // 2 if 30 * self.reached > rows else 0)
        if can_slide(self.window, features, want) and count * measured > 20 * rows + 1e6:
            return self._slide(asked, want)
        return self._fit_directly(asked, want)

    @cached_property
    def stored(self) -> Stored:
        """All rows. After a change this copies them, which the route through the index avoids."""
        targets = self.store.column("targets") if self.targets is None else self.targets
        weights = self.store.column("weights")
        return as_stored(self.store.points, targets, None if (weights == 1).all() else weights, self.robustness)

    @cached_property
    def reached(self) -> int:
        """About how many rows a neighbourhood holds."""
        if self.window.size:
            return self.window.size
        rows = len(self.store)
        sample = self.store.take_points(np.random.default_rng(0).integers(rows, size=min(rows, 1024)))
        distances = cdist(sample[:32], sample[32:] if len(sample) > 64 else sample)
        return min(rows, 1 + int(rows * np.mean(distances <= self._radius(0.0))))

    @cached_property
    def _sliding_sums(self) -> SlidingSums:
        return SlidingSums(self.stored, self.store.cached("rows by x", lambda: np.argsort(self.stored.points[:, 0])))

    def _without_groups(self, asked: Queries, skipped: IntArray, want: Want) -> LocalFit:
        """Rows that are a group of their own are left out all at once, and other groups one by one."""
        skipped = np.where(group_sizes(self.store, skipped) > 1, skipped, -1)
        order, fits = np.argsort(skipped, kind="stable"), []
        for which in np.split(order, np.flatnonzero(np.diff(skipped[order])) + 1):
            if skipped[which[0]] < 0:
                fits.append(self._evaluate(asked[which], want))
                continue
            if not len(others := np.flatnonzero(self.store.column("groups") != skipped[which[0]])):
                raise ValueError("Leaving a group out needs at least 2 groups.")
            narrower = replace(self, window=self.windows(len(others)) if self.windows else self.window)
            fits.append(narrower._fit_among(others, Queries(asked.points[which]), want))
        return LocalFit.join(fits).take(_inverse(order))

    def _slide(self, asked: Queries, want: Want) -> LocalFit:
        order = np.argsort(asked.points[:, 0])
        ordered = asked[order]
        at = ordered.points[:, 0]
        fit = self._sliding_sums.fit(at, self.window, self.degree, want, ordered.left_out, self.n_jobs)
        if len(coarse := np.flatnonzero(np.isnan(fit.values).any(axis=1))):
            # Coarse sums are typical of a few much repeated values, which need fitting only once each.
            _, firsts, copies = np.unique(at[coarse], return_index=True, return_inverse=True)
            if asked.spare:
                firsts = copies = np.arange(len(coarse))
            fit = fit.patched(coarse, self._fit_directly(ordered[coarse[firsts]], want).take(copies))
        return fit.take(_inverse(order))

    def _fit_directly(self, asked: Queries, want: Want) -> LocalFit:
        rows, (count, features) = len(self.store), asked.points.shape
        in_cells = features <= _CELL_FEATURES and count * self.reached > 4 * rows
        if not in_cells and rows > max(4096, 30 * self.reached):
            fit = LocalFit.join(
                [self._fit_found(asked[part], found, want) for part, found in self._look_up(asked).rows()]
            )
        else:
            fit = self._fit_among(np.arange(rows), asked, want)
        limited = self.window.bandwidth > 0 and self.window.kernel != GAUSSIAN
        if not limited and len(lost := np.flatnonzero(np.isnan(fit.values[:, 0]))):
            # A neighbourhood of weightless rows is taken again from those that have weight.
            fit = fit.patched(lost, self._fit_among(np.flatnonzero(self.store.column("weights")), asked[lost], want))
        return fit

    def _look_up(self, asked: Queries) -> Lookup:
        size, lookup = self.window.size, Lookup(self.store, asked.points, n_jobs=self.n_jobs, left_out=asked.left_out)
        if size and asked.stretch is None:
            return replace(lookup, k=size, ties=True)
        last: FloatArray | float = 0.0
        if size or self.window.kernel == GAUSSIAN:
            k = max(size, 1)
            last = np.concatenate([found.kth_distances(k) for _, found in replace(lookup, k=k).rows()])
        return replace(lookup, radius=(last if size else self._radius(last)) * asked.slack * (1 + EDGE))

    def _fit_found(self, asked: Queries, found: Neighborhoods, want: Want) -> LocalFit:
        rows, store, lists = found.rows, self.store, (self.window, self.degree, want, self.n_jobs, asked.stretch)
        if self.targets is not None or 4 * len(rows) > len(store):
            return fit_lists(self.stored, asked.points, found, *lists)
        stored = as_stored(store.take_points(rows), store.take("targets", rows), store.take("weights", rows))
        fit = fit_lists(stored, asked.points, found.with_rows(np.arange(len(rows))), *lists)
        fit.rows = rows[fit.rows]
        return fit

    def _radius(self, nearest: FloatArray | float) -> FloatArray | float:
        """How far a fixed bandwidth reaches."""
        if self.window.kernel == GAUSSIAN:
            return np.hypot(nearest, math.sqrt(GAUSSIAN_REACH) * self.window.bandwidth)
        return self.window.bandwidth

    def _fit_among(self, rows: IntArray, asked: Queries, want: Want) -> LocalFit:
        count, features = asked.points.shape
        if count < 4 * _GROUP or features > 2 * _CELL_FEATURES or len(rows) < max(256, 2 * self.reached):
            largest = self._task_size(self.reached, len(rows))
            parts, starts = blocks(count, largest, self.n_jobs, 1 + largest // 50), np.array([0, len(rows)])
            fits = run(
                lambda part: self._fit(asked[part], part.stop - part.start, starts, rows, want), parts, self.n_jobs
            )
            return LocalFit.join(fits)

        order = np.arange(count)
        sort_into_cells(frozen(asked.points), _GROUP, order, np.empty(count))
        ordered, largest = asked[order], min(_LEAF, max(4 * _GROUP, count // thread_count(self.n_jobs)))

        def fit(task: tuple[Queries, IntArray]) -> LocalFit:
            return self._fit(task[0], _GROUP, *self._narrow(*task, _GROUP), want)

        return LocalFit.join(run(fit, list(self._cells(ordered, rows, largest)), self.n_jobs)).take(_inverse(order))

    def _cells(self, asked: Queries, rows: IntArray, largest: int) -> Iterator[tuple[Queries, IntArray]]:
        """Cut queries that lie in cells into tasks, each with the rows that it may reach."""
        if len(asked) <= min(largest, self._task_size(max(self.reached, len(rows) // 20), len(rows) // 4)):
            yield asked, rows
            return
        quarter = 2 ** math.ceil(math.log2(max(1, len(asked) / 4)))
        worthwhile = quarter > _GROUP and len(rows) > 3 * self.reached
        starts, kept = self._narrow(asked, rows, quarter) if worthwhile else (rows, rows)
        for part, first in enumerate(range(0, len(asked), quarter)):
            own = kept[starts[part] : starts[part + 1]] if worthwhile else rows
            # Cells share a list until theirs is much shorter, which bounds the memory that all the lists take.
            yield from self._cells(
                asked[first : first + quarter], own.copy() if 2 * len(own) < len(rows) else rows, largest
            )

    def _narrow(self, asked: Queries, rows: IntArray, group: int) -> tuple[IntArray, IntArray]:
        points, candidates = frozen(asked.points), frozen(rows, np.int64)
        return narrow(self.stored.points, candidates, points, group, self.window, asked.spare, asked.slack)

    def _fit(self, asked: Queries, group: int, starts: IntArray, rows: IntArray, want: Want) -> LocalFit:
        terms = monomials(asked.points.shape[1], self.degree)
        return fit_groups(
            self.stored, asked.points, group, starts, rows, self.window, terms, want, asked.left_out, asked.stretch
        )

    def _task_size(self, reached: int, scanned: int) -> int:
        return task_size(reached, self.stored, monomials(self.stored.points.shape[1], self.degree), scanned)


def _inverse(order: IntArray) -> IntArray:
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places
