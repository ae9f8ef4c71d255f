"""Exact local regression on a snapshot of rows, by whichever route is quickest for the queries at hand.

- With one predictor and many queries, the fits come from sliding power sums.
- With small neighbourhoods, and either few queries or many predictors, the search index finds each query's rows.
- Otherwise nearby queries are sorted into cells. Each cell keeps only the rows that one of its queries may reach, so
  that its queries need not measure the others.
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

# A group is the smallest cell. Its queries share one list of candidate rows.
_QUERIES_PER_GROUP = 16
_MOST_QUERIES_PER_TASK = 512
# With more predictors than this, a cell of queries is about as wide as a neighbourhood.
_CELL_FEATURES = 4
# The index is quicker than a scan only if there are this many times as many rows as a neighbourhood holds.
_INDEX_PAYS_RATIO = 30


@dataclass(frozen=True)
class Queries:
    """Scaled query points, with what leave-one-out needs to equal a refit without each row."""

    points: FloatArray
    left_out: IntArray | None = None  # The stored row that each query ignores.
    stretch: FloatArray | None = None  # Each query's factors on the features, since the scales change without that row.

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, which: slice | IntArray) -> "Queries":
        left_out = None if self.left_out is None else self.left_out[which]
        return Queries(self.points[which], left_out, None if self.stretch is None else self.stretch[which])

    @property
    def rows_left_out(self) -> int:
        return 0 if self.left_out is None else 1

    @property
    def distortion(self) -> float:
        """The greatest factor by which stretching changes the ratio of two distances."""
        if self.stretch is None:
            return 1.0
        return max(1.0, float(self.stretch.max())) / min(1.0, float(self.stretch.min()))


@dataclass(frozen=True)
class Smoother:
    """Fits local polynomials of one degree to the rows of a store."""

    store: Store
    window: Window
    degree: int
    n_jobs: int | None = None
    targets: FloatArray | None = None  # If given, these take the place of the store's own targets.
    robustness: FloatArray | None = None
    # This gives the window for a number of rows. A span holds fewer rows once a whole group is left out.
    windows: Callable[[int], Window] | None = None

    def refitted(self, targets: FloatArray, robustness: FloatArray | None = None) -> "Smoother":
        """The same neighbourhoods, with other targets and robustness weights."""
        return replace(self, targets=targets, robustness=robustness)

    def evaluate(self, queries: FloatArray | Queries, want: Want = Want.VALUES) -> LocalFit:
        """Fit at each of the scaled queries."""
        if not isinstance(queries, Queries):
            queries = Queries(queries)
        if queries.left_out is not None and self.store.has_groups:
            return self._without_groups(queries, self.store.take("groups", queries.left_out), want)
        return self._evaluate(queries, want)

    def _evaluate(self, queries: Queries, want: Want) -> LocalFit:
        count, features = queries.points.shape
        rows = len(self.store)
        # The two costs are rough, and count rows that are read. A wide neighbourhood is found by scanning the rows.
        cost_per_query = self.rows_per_query + 300
        if _INDEX_PAYS_RATIO * self.rows_per_query > rows:
            cost_per_query += rows // 2
        cost_of_sliding = 20 * rows + 1e6
        if can_slide(self.window, features, want) and count * cost_per_query > cost_of_sliding:
            return self._slide(queries, want)
        return self._fit_directly(queries, want)

    @cached_property
    def stored(self) -> Stored:
        """All rows. After a change this copies them, which the route through the index avoids."""
        targets = self.store.column("targets") if self.targets is None else self.targets
        weights = self.store.column("weights")
        return as_stored(self.store.points, targets, None if (weights == 1).all() else weights, self.robustness)

    @cached_property
    def rows_per_query(self) -> int:
        """About how many rows a neighbourhood holds."""
        if self.window.size:
            return self.window.size
        rows = len(self.store)
        # For a fixed bandwidth, a few rows of a sample stand in for queries, and the others for the stored rows.
        sample = self.store.take_points(np.random.default_rng(0).integers(rows, size=min(rows, 1024)))
        distances = cdist(sample[:32], sample[32:] if len(sample) > 64 else sample)
        return min(rows, 1 + int(rows * np.mean(distances <= self._radius(0.0))))

    @cached_property
    def _sliding_sums(self) -> SlidingSums:
        return SlidingSums(self.stored, self.store.cached("rows by x", lambda: np.argsort(self.stored.points[:, 0])))

    def _without_groups(self, queries: Queries, skipped: IntArray, want: Want) -> LocalFit:
        """Fit each query without the user's group of rows that ``skipped`` names for it.

        Groups of one row are marked -1 and served together, by plain leave-one-out. Larger groups are taken in turn.
        """
        skipped = np.where(group_sizes(self.store, skipped) > 1, skipped, -1)
        order, fits = np.argsort(skipped, kind="stable"), []
        for which in np.split(order, np.flatnonzero(np.diff(skipped[order])) + 1):
            if skipped[which[0]] < 0:
                fits.append(self._evaluate(queries[which], want))
                continue
            if not len(others := np.flatnonzero(self.store.column("groups") != skipped[which[0]])):
                raise ValueError("Leaving a group out needs at least 2 groups.")
            narrower = replace(self, window=self.windows(len(others)) if self.windows else self.window)
            fits.append(narrower._fit_among(others, Queries(queries.points[which]), want))
        return LocalFit.join(fits).take(_inverse(order))

    def _slide(self, queries: Queries, want: Want) -> LocalFit:
        order = np.argsort(queries.points[:, 0])
        ordered = queries[order]
        at = ordered.points[:, 0]
        fit = self._sliding_sums.fit(at, self.window, self.degree, want, ordered.left_out, self.n_jobs)
        if len(inaccurate := np.flatnonzero(np.isnan(fit.values).any(axis=1))):
            # The sums usually fail where x has only a few distinct values. Each of those is then fitted just once.
            _, firsts, copies = np.unique(at[inaccurate], return_index=True, return_inverse=True)
            if queries.left_out is not None:  # Equal queries then leave out different rows, so each needs its own fit.
                firsts = copies = np.arange(len(inaccurate))
            fit = fit.patched(inaccurate, self._fit_directly(ordered[inaccurate[firsts]], want).take(copies))
        return fit.take(_inverse(order))

    def _fit_directly(self, queries: Queries, want: Want) -> LocalFit:
        rows, (count, features) = len(self.store), queries.points.shape
        in_cells = features <= _CELL_FEATURES and count * self.rows_per_query > 4 * rows
        if not in_cells and rows > max(4096, _INDEX_PAYS_RATIO * self.rows_per_query):
            fit = LocalFit.join(
                [self._fit_found(queries[part], found, want) for part, found in self._look_up(queries).rows()]
            )
        else:
            fit = self._fit_among(np.arange(rows), queries, want)
        has_fixed_reach = self.window.bandwidth > 0 and self.window.kernel != GAUSSIAN
        if not has_fixed_reach and len(unanswered := np.flatnonzero(np.isnan(fit.values[:, 0]))):
            # Where all the neighbours have weight 0, the neighbourhood is taken from the rows that have weight.
            fit = fit.patched(
                unanswered, self._fit_among(np.flatnonzero(self.store.column("weights")), queries[unanswered], want)
            )
        return fit

    def _look_up(self, queries: Queries) -> Lookup:
        """The search that finds every row in reach of each query."""
        size = self.window.size
        lookup = Lookup(self.store, queries.points, n_jobs=self.n_jobs, left_out=queries.left_out)
        if size and queries.stretch is None:
            return replace(lookup, k=size, ties=True)
        radius: FloatArray | float = self.window.bandwidth
        if size:
            radius = _kth_distances(lookup, size)
        elif self.window.kernel == GAUSSIAN:
            radius = self._radius(_kth_distances(lookup, 1))
        # The index knows nothing of a query's own scales, so the radius is widened to hold all that they could reach.
        return replace(lookup, radius=radius * queries.distortion * (1 + EDGE))

    def _fit_found(self, queries: Queries, found: Neighborhoods, want: Want) -> LocalFit:
        """Fit to the rows that the index found. If they are few, only they are copied out of the store."""
        rows, store = found.rows, self.store
        settings = self.window, self.degree, want, self.n_jobs, queries.stretch
        if self.targets is not None or 4 * len(rows) > len(store):
            return fit_lists(self.stored, queries.points, found, *settings)
        stored = as_stored(store.take_points(rows), store.take("targets", rows), store.take("weights", rows))
        fit = fit_lists(stored, queries.points, found.with_rows(np.arange(len(rows))), *settings)
        fit.rows = rows[fit.rows]
        return fit

    def _radius(self, nearest: FloatArray | float) -> FloatArray | float:
        """How far a fixed bandwidth reaches. A Gaussian reaches until it is negligible beside the ``nearest`` row."""
        if self.window.kernel == GAUSSIAN:
            return np.hypot(nearest, math.sqrt(GAUSSIAN_REACH) * self.window.bandwidth)
        return self.window.bandwidth

    def _fit_among(self, rows: IntArray, queries: Queries, want: Want) -> LocalFit:
        """Fit without the index, to the given rows. Many queries in few dimensions are first sorted into cells."""
        count, features = queries.points.shape
        has_few_queries = count < 4 * _QUERIES_PER_GROUP
        has_few_rows_to_skip = len(rows) < max(256, 2 * self.rows_per_query)
        if has_few_queries or has_few_rows_to_skip or features > 2 * _CELL_FEATURES:
            largest = self._task_size(self.rows_per_query, len(rows))
            parts = blocks(count, largest, self.n_jobs, smallest=1 + largest // 50)
            # Each part is one group, whose candidates are all the rows.
            starts = np.array([0, len(rows)])
            fits = run(
                lambda part: self._fit(queries[part], part.stop - part.start, starts, rows, want), parts, self.n_jobs
            )
            return LocalFit.join(fits)

        order = np.arange(count)
        sort_into_cells(frozen(queries.points), _QUERIES_PER_GROUP, order, np.empty(count))
        largest = min(_MOST_QUERIES_PER_TASK, max(4 * _QUERIES_PER_GROUP, count // thread_count(self.n_jobs)))
        cells = list(self._cells(queries[order], rows, largest))

        def fit(cell: tuple[Queries, IntArray]) -> LocalFit:
            its_queries, candidates = cell
            starts, kept = self._narrow(its_queries, candidates, _QUERIES_PER_GROUP)
            return self._fit(its_queries, _QUERIES_PER_GROUP, starts, kept, want)

        return LocalFit.join(run(fit, cells, self.n_jobs)).take(_inverse(order))

    def _cells(self, queries: Queries, rows: IntArray, largest: int) -> Iterator[tuple[Queries, IntArray]]:
        """Cut sorted queries into quarters until each is small enough for a task. Yield each with its candidates."""
        # Narrowing will drop many of the candidates, so the work is guessed from a share of them.
        affordable = self._task_size(reached=max(self.rows_per_query, len(rows) // 20), scanned=len(rows) // 4)
        if len(queries) <= min(largest, affordable):
            yield queries, rows
            return
        quarter = 2 ** math.ceil(math.log2(max(1, len(queries) / 4)))
        should_narrow = quarter > _QUERIES_PER_GROUP and len(rows) > 3 * self.rows_per_query
        if should_narrow:
            starts, kept = self._narrow(queries, rows, quarter)
        for part, first in enumerate(range(0, len(queries), quarter)):
            candidates = rows
            # A cell gets a list of its own only if that is much shorter, which bounds the memory of all the lists.
            if should_narrow and 2 * (starts[part + 1] - starts[part]) < len(rows):
                candidates = kept[starts[part] : starts[part + 1]].copy()
            yield from self._cells(queries[first : first + quarter], candidates, largest)

    def _narrow(self, queries: Queries, rows: IntArray, group: int) -> tuple[IntArray, IntArray]:
        """For each run of ``group`` queries, those of the rows that one of them may reach, as starts and rows."""
        points, candidates = frozen(queries.points), frozen(rows, np.int64)
        return narrow(
            self.stored.points, candidates, points, group, self.window, queries.rows_left_out, queries.distortion
        )

    def _fit(self, queries: Queries, group: int, starts: IntArray, rows: IntArray, want: Want) -> LocalFit:
        terms = monomials(queries.points.shape[1], self.degree)
        return fit_groups(
            self.stored,
            queries.points,
            group,
            starts,
            rows,
            self.window,
            terms,
            want,
            queries.left_out,
            queries.stretch,
        )

    def _task_size(self, reached: int, scanned: int) -> int:
        return task_size(reached, self.stored, monomials(self.stored.points.shape[1], self.degree), scanned)


def _kth_distances(lookup: Lookup, k: int) -> FloatArray:
    return np.concatenate([found.kth_distances(k) for _, found in replace(lookup, k=k).rows()])


def _inverse(order: IntArray) -> IntArray:
    """The permutation that undoes ``order``."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places
