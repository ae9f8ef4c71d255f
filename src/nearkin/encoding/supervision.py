"""What the codings may learn from the targets, and how each row is kept from learning about itself."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points, State
from nearkin.base.copies import joined_labels
from nearkin.encoding.held_out import HeldOutValues
from nearkin.search.threads import run

MOST_OUTPUTS = 100
_FOLDS, _FEWEST_UNITS, _MOST_RARE = 5, 50, 10
_MOST_LINEAR_ROWS = 100_000
# For rows of length one, on which a linear SVM's usual penalty is about as strong.
_RIDGE = 1.0


@dataclass(frozen=True)
class Supervision:
    """``targets`` has a column per class (sparse) or standardised output.

    Rows of one of the ``groups`` are left out together. Those count from 0 in random order.
    """

    targets: Points
    weights: FloatArray
    groups: IntArray
    n_jobs: int | None

    def linear_effects(self, points: Points, digests: AnyArray) -> tuple[FloatArray, "LinearEffects"] | None:
        """Ridge regression on rows of length one, which are equal where their digests are: its slopes, and the rest.

        The folds' models are averaged, so that a new row's effects are on the scale of those held out.
        """
        from sklearn.linear_model import Ridge

        sites, counts = np.unique(digests, return_inverse=True, return_counts=True)[1:]
        # A value that many rows share is learned like a level of a category: one row has little say in its effect.
        is_rare = counts[sites] <= _MOST_RARE
        units = joined_labels(self.groups, np.where(is_rare, sites, len(counts) + np.arange(len(sites))))
        units = units if np.bincount(units).max() <= len(units) / 3 else self.groups
        if units.max() < _FEWEST_UNITS or not points.shape[1]:
            return None
        targets, folds = self._dense_targets(), np.random.default_rng(0).permutation(units.max() + 1)[units] % _FOLDS
        held_out, points = np.empty(targets.shape), points.astype(np.float32)

        def fit(fold: int) -> FloatArray:
            rows = np.flatnonzero(folds != fold)
            rows = rows[:: 1 + len(rows) // _MOST_LINEAR_ROWS]
            model = Ridge(_RIDGE, tol=3e-3).fit(points[rows], targets[rows], self.weights[rows])
            slopes = model.coef_.reshape(targets.shape[1], -1).T
            held_out[folds == fold] = points[folds == fold] @ slopes + model.intercept_
            return np.vstack([slopes, model.intercept_])

        fitted = np.array(run(fit, range(_FOLDS), self.n_jobs)).mean(axis=0, dtype=np.float64)
        return fitted[:-1], LinearEffects(fitted[-1], HeldOutValues.of(digests[is_rare], held_out[is_rare]))

    def _dense_targets(self) -> FloatArray:
        """The commonest classes, or one of two, in units that make two classes differ as standardised numbers do."""
        if not sparse.issparse(self.targets):
            return self.targets[:, :MOST_OUTPUTS]
        commonest = np.argsort(-self.targets.sum(axis=0), kind="stable")
        return 2 * self.targets[:, np.sort(commonest[: 1 if len(commonest) == 2 else MOST_OUTPUTS])].toarray()


@dataclass(frozen=True, eq=False)
class LinearEffects:
    """What a text or a vector does to the target, given its products with the slopes, which its coding keeps."""

    intercepts: FloatArray
    held_out: HeldOutValues

    def of(self, digests: AnyArray, products: FloatArray) -> FloatArray:
        return self.held_out.or_else(digests, lambda rows: products[rows] + self.intercepts)

    def counted(self, digests: AnyArray, sign: int) -> Self:
        return replace(self, held_out=self.held_out.counted(digests, sign))

    def export(self) -> dict[str, Any]:
        return {"intercepts": self.intercepts, "held_out": self.held_out.export()}

    @classmethod
    def restore(cls, state: State | None, slopes: int) -> Self | None:
        if state is None:
            return None
        effects = cls(np.array(state["intercepts"], np.float64), HeldOutValues.restore(state["held_out"]))
        if effects.intercepts.shape != (slopes,) or effects.held_out.outputs != slopes:
            raise ValueError("A column's effects do not match its slopes.")
        return effects
