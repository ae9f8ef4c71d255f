"""Train the approximate index, and find the least effort with which it reaches a recall against the exact search.

Training is written as a generator that pauses after each small step. A store that is being changed can then do a few
steps with each change, and nobody waits for the whole.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points
from nearkin.search.approximate.cell_index import FEWEST_WANTED, CellIndex, Effort
from nearkin.search.approximate.partition import Codes, Partition
from nearkin.search.approximate.projection import Projection, is_typical
from nearkin.search.approximate.trial import MOST_TUNING_QUERIES, Outcome, Reaches, Trial, TrialQueries
from nearkin.search.index import BuildIndex, is_searchable, row_blocks
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Request, merge
from nearkin.search.threads import blocks, serial_blas

Value = TypeVar("Value")
# Steps yield the share of the whole training that is done, and return their result.
Steps = Generator[float, None, Value]

# Below these sizes an exact index is as quick: the scan for few rows, and the tree for few columns.
_FEWEST_ROWS = 5000
_NARROWEST = 12
_AXES_SAMPLE = 4096
# Each step of k-means samples this many rows per cell. Plain and spherical k-means both take the first steps, and only
# the better of the two takes the last.
_FIRST_STEPS = (16, 16, 32)
_LAST_STEPS = (48, 64)
# One step of training codes a block of rows that holds about this many numbers.
_VALUES_PER_STEP = 2**23
# A temperature or a reach is sought between these bounds. Typical vectors have the length 1.
_LEAST_SETTING = 1e-4
_GREATEST_SETTING = 100.0


class Trained(NamedTuple):
    partition: Partition
    effort: Effort
    codes: Codes
    recall: float


class Training:
    """Trains an index over fixed points, as far at a time as it is told.

    Once it ``is_done``, its ``result`` is ``None`` if the exact search would be about as quick.
    """

    def __init__(
        self,
        points: Points,
        metric: Metric,
        target: float,
        k: int,
        queries: AnyArray | None,
        is_new: BoolArray | None,
        exact: BuildIndex,
        n_jobs: int | None,
    ) -> None:
        self._points = points
        self._metric = metric
        self._target = target
        self._k = k
        self._given_queries = queries
        self._is_new = is_new
        self._exact = exact
        self._n_jobs = n_jobs
        self._steps: Steps[Trained | None] | None = None
        self._progress = -1.0
        self.is_done = False
        self.result: Trained | None = None

    def advance(self, share: float) -> None:
        """Work until this share of the training is done."""
        with serial_blas():
            while not self.is_done and (self._progress < share or share >= 1):
                # A generator that an error or Ctrl-C has stopped cannot go on. So the state is cleared here, and put
                # back only after a step has succeeded. After a failure, the next call starts the training again.
                steps, progress = self._steps or self._all_steps(), self._progress
                self._steps, self._progress = None, -1.0
                try:
                    self._progress = max(progress, next(steps))
                except StopIteration as finished:
                    self.result, self.is_done = finished.value, True
                else:
                    self._steps = steps

    def _all_steps(self) -> Steps[Trained | None]:
        points, random = self._points, np.random.default_rng(0)
        rows, width = points.shape
        is_large = rows >= max(_FEWEST_ROWS, 300 * self._k) and width >= _NARROWEST
        if not (is_large and self._target < 1 and Projection.serves(self._metric) and is_searchable(points)):
            return None
        # A row pulls its cell's centre towards itself, so the rows that serve as queries take no part in k-means.
        held_out, others = np.split(random.permutation(rows), [MOST_TUNING_QUERIES])
        projection = Projection.fit(points[others[:_AXES_SAMPLE]], self._metric, random)
        if projection is None:
            return None
        yield 0.05
        trial = yield from self._trial(held_out, projection, random)
        partition, reaches = yield from self._partition(others, projection, trial, random)
        if reaches.visited > 0.7 * rows:
            return None
        codes = Codes.empty(rows, projection.axes.shape[1])
        for span in blocks(rows, _VALUES_PER_STEP // width):
            partition.write_codes(points, np.arange(span.start, span.stop), codes, self._n_jobs)
            yield 0.6 + 0.2 * span.stop / rows
        # A query with one near cell walks log(cells) temperatures beyond it, and most queries a little less.
        temperature = 1.2 * reaches.main / math.log(len(partition.centres))
        effort = trial.first_effort(self._k, self._target, max(temperature, _LEAST_SETTING))
        index = CellIndex(points, partition, codes, effort, self._exact, self._n_jobs)
        tuned = yield from self._tuned(index, trial, reaches)
        return None if tuned is None else Trained(partition, tuned[0], codes, tuned[1])

    def _trial(self, held_out: IntArray, projection: Projection, random: np.random.Generator) -> Steps[Trial]:
        """Choose the queries to tune on, and find their exact neighbours, one block of rows after another."""
        points, wanted = self._points, max(self._k, FEWEST_WANTED)
        new_rows = held_out[:0] if self._is_new is None else random.permutation(np.flatnonzero(self._is_new))
        chosen = TrialQueries.choose(points, held_out, new_rows, self._given_queries, self._k, random)
        # More rows are fetched than are wanted, to leave enough once a stored row's copies are set aside.
        request, found = Request.of(len(chosen.queries), wanted + 2 * FEWEST_WANTED + 2), None
        for span in row_blocks(points):
            part = self._exact(points[span], self._metric, self._n_jobs).search(chosen.queries, request, self._n_jobs)
            part = part.with_rows(part.rows + span.start)
            found = part if found is None else merge([found, part], request)
            request = replace(request, radii=found.kth_distances(request.k))
            yield 0.05 + 0.25 * span.stop / len(points)
        assert found is not None
        return Trial(points, projection, chosen, found, wanted, self._n_jobs)

    def _partition(
        self, rows: IntArray, projection: Projection, trial: Trial, random: np.random.Generator
    ) -> Steps[tuple[Partition, Reaches]]:
        """Run plain and spherical k-means, and keep the one that needs the shorter walk.

        Where rows lie near a sphere and clusters are diffuse, as word vectors' are, spherical cells halve the walk.
        """
        cells, n_jobs = 2 * math.isqrt(len(self._points)), self._n_jobs
        sample = projection.of_chosen_rows(self._points, rows[: _LAST_STEPS[-1] * cells], n_jobs).vectors
        sample = sample[is_typical(np.vecdot(sample, sample))]

        def reaches_in(partition: Partition) -> Reaches:
            few = sample[: _FIRST_STEPS[0] * cells]
            shares: FloatArray = np.bincount(partition.cells_of(few, n_jobs), minlength=cells) / len(few)
            return trial.reaches_in(partition, shares * len(self._points), self._target)

        plain = spherical = Partition(projection, sample[-cells:].copy())
        for step, rows_per_cell in enumerate(_FIRST_STEPS):
            yield 0.33 + 0.04 * step
            plain = plain.improved(sample[: rows_per_cell * cells], False, random, n_jobs)
            spherical = spherical.improved(sample[: rows_per_cell * cells], True, random, n_jobs)
        is_spherical = reaches_in(spherical).visited < reaches_in(plain).visited
        partition = spherical if is_spherical else plain
        for step, rows_per_cell in enumerate(_LAST_STEPS):
            yield 0.45 + 0.05 * step
            partition = partition.improved(sample[: rows_per_cell * cells], is_spherical, random, n_jobs)
        return partition, reaches_in(partition)

    def _tuned(self, index: CellIndex, trial: Trial, reaches: Reaches) -> Steps[tuple[Effort, float] | None]:
        """Settle how many rows to keep, how far ordinary queries walk, and how far all do. Also returns the recall."""
        rows, effort = len(self._points), index.effort
        # Even in a walk through all cells, the codes lose some neighbours: many, where the metric is not Euclidean.
        while True:
            outcome = trial.run(index, replace(effort, least_reach=math.inf), trial.few)
            if outcome.lowest_recall >= 1 - (1 - self._target) / 2:
                break
            if 80 * outcome.scored > rows or 100 * effort.wanted > rows:
                return None
            effort = replace(effort, wanted=2 * effort.wanted, high_kth=effort.high_kth + abs(effort.high_kth) / 10)
            yield 0.82

        def at_temperature(temperature: float) -> Outcome:
            return trial.run(index, replace(effort, temperature=temperature), trial.main)

        def at_reach(least_reach: float) -> Outcome:
            return trial.run(index, replace(effort, least_reach=least_reach), trial.others)

        if (temperature := (yield from self._least(at_temperature, effort.temperature, 0.88))) is None:
            return None
        effort = replace(effort, temperature=temperature)
        if not at_reach(0.0).meets(self._target):
            if (least_reach := (yield from self._least(at_reach, reaches.highest, 0.95))) is None:
                return None
            effort = replace(effort, least_reach=least_reach)
        outcome = trial.run(index, effort, trial.main)
        return (replace(effort, visited=outcome.visited), outcome.recall) if outcome.pays(rows) else None

    def _least(self, run_at: Callable[[float], Outcome], guess: float, progress: float) -> Steps[float | None]:
        """Find by bisection the least setting that meets the target, if any does."""
        too_low, enough = 0.0, math.inf
        setting = min(max(guess, _LEAST_SETTING), _GREATEST_SETTING)
        # The guess is nearly always within a fifth, so the steps start small and then grow.
        step = 1.1
        while enough > max(1.03 * too_low, _LEAST_SETTING):
            if run_at(setting).meets(self._target):
                enough = setting
            elif setting >= _GREATEST_SETTING:
                return None
            else:
                too_low = setting
            if enough == math.inf:
                setting = too_low * step
            elif not too_low:
                setting = max(enough / step, _LEAST_SETTING)
            else:
                setting = math.sqrt(too_low * enough)
            step = min(step**2, 10.0)
            yield progress
        return enough
