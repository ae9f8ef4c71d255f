"""Class probabilities from a logistic model fitted round each query."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.loess.local_logistic import Neighbors, fit_logistic, make_scratch
from nearkin.loess.local_polynomial import LocalFit, Want, frozen, monomials
from nearkin.loess.smoother import Queries, Smoother
from nearkin.search.threads import blocks, run

# Multiplications in one task.
_TASK_WORK = 300_000_000
_GUESSING_ROWS = 4000


@dataclass(frozen=True)
class LocalLogistic:
    """``kernel`` is a smoother of degree 0, whose influences are the neighbours' shares of the weight.

    Its store's targets are codes, and ``class_of_code`` gives their places among the ``classes``.
    """

    kernel: Smoother
    class_of_code: IntArray
    classes: int
    degree: int
    alpha: float

    def probabilities(self, asked: Queries) -> FloatArray:
        """Of shape (queries, classes). A query that reaches no row gets the classes' shares of all the rows."""
        result = np.concatenate(run(lambda part: self._fit(asked[part])[2], self._tasks(asked), self.kernel.n_jobs))
        return self._or_overall_shares(result, asked.left_out)

    def explain(self, asked: Queries) -> tuple[LocalFit, FloatArray]:
        """Neighbours and probabilities. Each class's kernel weights are rescaled to sum to its probability."""

        def tilt(part: slice) -> tuple[LocalFit, FloatArray]:
            fit, shares, probabilities = self._fit(asked[part])
            cells = fit.owners, self.labels(fit.rows)
            fit.influence = probabilities[cells] * fit.influence / np.maximum(shares[cells], 1e-300)
            return fit, probabilities

        fits, probabilities = zip(*run(tilt, self._tasks(asked), self.kernel.n_jobs), strict=True)
        return LocalFit.join(fits), self._or_overall_shares(np.concatenate(probabilities), None)

    def labels(self, rows: IntArray) -> IntArray:
        """These rows' places among the classes."""
        return self.class_of_code[self.kernel.store.take("targets", rows)]

    def _tasks(self, asked: Queries) -> list[slice]:
        terms = len(monomials(asked.points.shape[1], self.degree).parents)
        work = (self.kernel.reached + terms) * self.classes * (terms * (4 * terms + 200) + 500)
        return blocks(len(asked), _TASK_WORK // work, self.kernel.n_jobs, 8)

    def _fit(self, asked: Queries) -> tuple[LocalFit, FloatArray, FloatArray]:
        """The neighbours, their classes' shares of the weight, and the model's probabilities."""
        fit = self.kernel.evaluate(asked, Want.INFLUENCE)
        labels, weights = self.labels(fit.rows), np.maximum(fit.influence, 0)
        shares = np.bincount(fit.owners * self.classes + labels, weights, len(asked) * self.classes).astype(np.float64)
        shares = shares.reshape(len(asked), self.classes)
        probabilities = shares.copy()
        if self.degree:
            neighbors = Neighbors(fit.starts, self.kernel.store.take_points(fit.rows), labels, weights)
            self._maximise(asked, neighbors, self.degree, self._guess, probabilities, self._guess[:0].copy())
        return fit, shares, probabilities

    @cached_property
    def _guess(self) -> FloatArray:
        """Each class's plane in one fit to all the rows, from which wide neighbourhoods need half the steps."""
        store = self.kernel.store
        unknown = np.full((self.classes, 1 + store.width), np.nan)
        rows = np.arange(0, len(store), 1 + len(store) // _GUESSING_ROWS)
        if 4 * self.kernel.reached <= len(store) or not (weights := store.take("weights", rows)).any():
            return unknown
        everyone = Neighbors(
            np.array([0, len(rows)]), store.take_points(rows), self.labels(rows), weights / weights.sum()
        )
        shares = np.bincount(everyone.labels, everyone.weights, self.classes).astype(np.float64)
        self._maximise(
            Queries(everyone.points[:1]), everyone, 1, unknown, shares[None], planes := np.zeros_like(unknown)
        )
        return planes

    def _maximise(
        self,
        asked: Queries,
        neighbors: Neighbors,
        degree: int,
        guess: FloatArray,
        shares: FloatArray,
        planes: FloatArray,
    ) -> None:
        points = frozen(asked.points)
        stretch = frozen(np.ones((1, points.shape[1])) if asked.stretch is None else asked.stretch)
        parents, features, _ = monomials(points.shape[1], degree)
        work = make_scratch(int(np.diff(neighbors.starts).max()), len(parents), self.classes)
        fit_logistic(points, stretch, neighbors, parents, features, self.alpha, guess, work, shares, planes)

    def _or_overall_shares(self, probabilities: FloatArray, left_out: IntArray | None) -> FloatArray:
        if len(lost := np.flatnonzero(~probabilities.any(axis=1))):
            weights = self.kernel.store.column("weights")
            labels = self.labels(np.arange(len(weights)))
            probabilities[lost] = np.bincount(labels, weights, self.classes)
            if left_out is not None:
                probabilities[lost, labels[left_out[lost]]] -= weights[left_out[lost]]
            probabilities[lost] += 1e-300  # Equal shares, should no row have weight.
        return probabilities / probabilities.sum(axis=1, keepdims=True)
