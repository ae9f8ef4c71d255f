"""What the codings may learn from the targets, and how each row is kept from learning about itself."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points, State
from nearkin.base.copies import joined_labels
from nearkin.base.held_out import fold_labels
from nearkin.search.threads import run

_MOST_OUTPUTS = 100
_RIDGE_FOLDS = 5
_FEWEST_GROUPS = 50  # With fewer independent rows, a text or a vector gets no effects.
_MOST_ROWS_OF_RARE_VALUE = 10
_MOST_RIDGE_ROWS = 100_000
_RIDGE = 1.0  # On rows of length one, this is about as strong as a linear SVM's usual penalty.


@dataclass(frozen=True)
class Supervision:
    """The targets of the rows being fitted: a sparse column for each class, or one for each standardised output.

    Rows of one of the ``groups`` are always left out together, so they lie in one of the ``folds``.
    """

    targets: Points
    weights: FloatArray
    groups: IntArray
    folds: IntArray
    n_jobs: int | None

    @property
    def fold_count(self) -> int:
        return int(self.folds.max()) + 1

    def linear_effects(self, points: Points, digests: AnyArray) -> tuple[FloatArray, "LinearEffects"] | None:
        """The slopes of a ridge regression on rows of length one, and the rest of that regression.

        Equal rows have equal ``digests``. The folds' models are averaged, so that a new row's effects are on the scale
        of the held-out ones. The result is ``None`` if there are too few rows.
        """
        from sklearn.linear_model import Ridge

        _, values, counts = np.unique(digests, return_inverse=True, return_counts=True)
        # A value that many rows share is learned like a category's level, since one row has little say in its effect.
        is_rare = counts[values] <= _MOST_ROWS_OF_RARE_VALUE
        own_labels = len(counts) + np.arange(len(values))
        groups = joined_labels(self.groups, np.where(is_rare, values, own_labels))
        if np.bincount(groups).max() > len(groups) / 3:  # Equal values have chained most of the groups together.
            groups = self.groups
        if groups.max() < _FEWEST_GROUPS or not points.shape[1]:
            return None
        folds = fold_labels(groups, _RIDGE_FOLDS, np.random.default_rng(0))
        targets, points = self._dense_targets(), points.astype(np.float32)
        held_out = np.empty(targets.shape)

        def fit(fold: int) -> FloatArray:
            rows = np.flatnonzero(folds != fold)
            rows = rows[:: 1 + len(rows) // _MOST_RIDGE_ROWS]
            model = Ridge(_RIDGE, tol=3e-3).fit(points[rows], targets[rows], self.weights[rows])
            slopes = model.coef_.reshape(targets.shape[1], -1).T
            held_out[folds == fold] = points[folds == fold] @ slopes + model.intercept_
            return np.vstack([slopes, model.intercept_])

        coefficients = np.mean(run(fit, range(_RIDGE_FOLDS), self.n_jobs), axis=0, dtype=np.float64)
        return coefficients[:-1], LinearEffects.of(coefficients[-1], digests[is_rare], held_out[is_rare])

    def _dense_targets(self) -> FloatArray:
        """The first outputs, or the commonest classes, scaled so that two classes differ as standardised numbers do."""
        if not sparse.issparse(self.targets):
            return self.targets[:, :_MOST_OUTPUTS]
        commonest = np.argsort(-self.targets.sum(axis=0), kind="stable")
        count = 1 if len(commonest) == 2 else _MOST_OUTPUTS
        return 2 * self.targets[:, np.sort(commonest[:count])].toarray()


@dataclass(frozen=True, eq=False)
class LinearEffects:
    """What a text or a vector does to the target, by a regression whose slopes its coding keeps.

    A regression knows its own rows too well. So each value seen at fit has ``held_out`` effects, from a regression that
    never saw it. They are listed by ascending ``digests``, and they hold while ``counts`` has such a row stored.
    """

    intercepts: FloatArray
    digests: AnyArray
    counts: AnyArray
    held_out: AnyArray

    @classmethod
    def of(cls, intercepts: FloatArray, digests: AnyArray, held_out: FloatArray) -> Self:
        distinct, firsts, counts = np.unique(digests, return_index=True, return_counts=True)
        return cls(intercepts, distinct, counts.astype(np.int32), held_out[firsts].astype(np.float32))

    def of_rows(self, digests: AnyArray, products: FloatArray) -> FloatArray:
        """The effects of rows that have these digests and these products with the slopes."""
        effects = products + self.intercepts
        rows, places = self._find(digests)
        is_stored = self.counts[places] > 0
        effects[rows[is_stored]] = self.held_out[places[is_stored]]
        return effects

    def counted(self, digests: AnyArray, sign: int) -> Self:
        """The effects once rows with these digests have been stored (+1) or removed (-1)."""
        _, places = self._find(digests)
        if not len(places):
            return self
        counts = self.counts.copy()
        np.add.at(counts, places, sign)
        return replace(self, counts=counts)

    def export(self) -> dict[str, Any]:
        """The state, without the held-out effects of removed rows."""
        is_stored = self.counts > 0
        held_out = {
            "digests": self.digests[is_stored].view(np.int64),
            "counts": self.counts[is_stored],
            "values": self.held_out[is_stored],
        }
        return {"intercepts": self.intercepts, "held_out": held_out}

    @classmethod
    def restore(cls, state: State | None, outputs: int) -> Self | None:
        if state is None:
            return None
        intercepts = np.array(state["intercepts"], np.float64)
        digests = np.array(state["held_out"]["digests"], np.int64).view(np.uint64)
        counts = np.array(state["held_out"]["counts"], np.int32)
        held_out = np.array(state["held_out"]["values"], np.float32)
        shapes = intercepts.shape, digests.shape, counts.shape, held_out.shape
        if shapes != ((outputs,), (digests.size,), (digests.size,), (digests.size, outputs)):
            raise ValueError("A column's effects do not match its slopes.")
        if not np.isfinite(held_out).all():
            raise ValueError("A column's effects are not all finite.")
        return cls(intercepts, digests, counts, held_out)

    def _find(self, digests: AnyArray) -> tuple[IntArray, IntArray]:
        """The rows whose digest was seen at fit, and the places of those digests."""
        places = np.searchsorted(self.digests, digests)
        rows = np.flatnonzero(places < len(self.digests))
        rows = rows[self.digests[places[rows]] == digests[rows]]
        return rows, places[rows]
