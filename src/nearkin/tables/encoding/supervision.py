"""What the codings may learn from the targets, and how each row is kept from learning about itself."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin.search.threads import run

MOST_OUTPUTS = 100
_LINEAR_FOLDS = 5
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

    def linear_effects(self, points: Points) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Ridge regression on rows of length one: coefficients, intercepts, and each row's effects without its fold.

        The folds' models are averaged, so that a new row's effects are on the scale of those left out.
        """
        from sklearn.linear_model import Ridge

        targets, folds = self._dense_targets(), self.groups % _LINEAR_FOLDS
        left_out = np.empty(targets.shape)

        def fit(fold: int) -> FloatArray:
            rows = np.flatnonzero(folds != fold)
            rows = rows[:: 1 + len(rows) // _MOST_LINEAR_ROWS]
            model = Ridge(_RIDGE, tol=3e-3).fit(points[rows], targets[rows], self.weights[rows])
            coefficients = model.coef_.reshape(targets.shape[1], -1).T
            left_out[folds == fold] = points[folds == fold] @ coefficients + model.intercept_
            return np.vstack([coefficients, model.intercept_])

        fitted = np.mean(run(fit, np.unique(folds).tolist(), self.n_jobs), axis=0, dtype=np.float64)
        return fitted[:-1], fitted[-1], left_out

    def _dense_targets(self) -> FloatArray:
        """The commonest classes, or one of two, in units that make two classes differ as standardised numbers do."""
        if not sparse.issparse(self.targets):
            return self.targets[:, :MOST_OUTPUTS]
        commonest = np.argsort(-self.targets.sum(axis=0), kind="stable")
        return 2 * self.targets[:, np.sort(commonest[: 1 if len(commonest) == 2 else MOST_OUTPUTS])].toarray()
