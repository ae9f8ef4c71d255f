"""Ridge regression with a free intercept, for every strength at once, and its closed-form leave-one-out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from nearkin._arrays import BoolArray, FloatArray
from nearkin.linear import solver

# Below this share of the trace of X'X, the normal equations keep fewer than about six digits.
_GRAM_FLOOR = 1e-11
_LEAST_SLACK = 1e-9
_STRENGTHS = np.logspace(0, -14, 29)


@dataclass(frozen=True)
class RidgePath:
    """b(alpha) = directions @ (moments / (spectrum + alpha)), from the eigenvectors of the centred X'X."""

    directions: FloatArray
    spectrum: FloatArray
    moments: FloatArray
    means: FloatArray
    target_means: FloatArray
    constant_variance: float
    trace: float

    @classmethod
    def of(cls, parts: Callable[[], Iterable[solver.Block]], alpha: float | None = None) -> "RidgePath":
        """By the normal equations, or by QR where ``alpha`` is too weak for them. ``parts`` streams the rows."""
        gram, means, variance, norms = solver.centred_gram(parts(), intercept=True)
        end, trace = len(norms), max(float(np.square(norms).sum()), 1e-200)
        spectrum, directions = np.linalg.eigh(gram[:end, :end])
        if alpha is None or spectrum[0] + alpha > _GRAM_FLOOR * trace:
            spectrum, moments = np.maximum(spectrum, 0), directions.T @ gram[:end, end:]
        else:
            system = solver.reduce_by_qr(parts(), intercept=True)
            left, sizes, right = linalg.svd(system.factor, full_matrices=False)
            kept = sizes > 16 * solver.EPSILON * np.sqrt(trace)
            directions, spectrum = right[kept].T, sizes[kept] ** 2
            moments = (left[:, kept] * sizes[kept]).T @ system.targets
        return cls(directions, spectrum, moments, means[:end], means[end:], variance, trace)

    def strengths(self) -> FloatArray:
        """Ridges worth trying, strongest first, down to the weakest that stands clear of rounding error."""
        return self.trace * _STRENGTHS

    def solve(self, alpha: float) -> tuple[FloatArray, FloatArray]:
        """Coefficients of shape (columns, outputs), and intercepts."""
        slopes = self.directions @ (self.moments / (self.spectrum + alpha)[:, None])
        return slopes, self.target_means - self.means @ slopes

    def leave_one_out(self, part: solver.Block, alphas: FloatArray) -> tuple[FloatArray, BoolArray]:
        """For rows of the fit, residuals (rows, alphas, outputs) had each been left out, and which are guesses.

        Where a row alone decides its own fit the formula is 0 / 0, and the guess is the mean.
        """
        features, targets, weights = part
        rotated, shrinkage = (features - self.means) @ self.directions, 1 / (self.spectrum[:, None] + alphas)
        slopes = (shrinkage[:, :, None] * self.moments[:, None]).reshape(len(shrinkage), len(alphas) * targets.shape[1])
        residuals = (targets - self.target_means)[:, None] - (rotated @ slopes).reshape(len(targets), len(alphas), -1)
        slack = 1 - weights[:, None] * (self.constant_variance + np.square(rotated, out=rotated) @ shrinkage)
        unsure = slack < _LEAST_SLACK
        residuals /= np.maximum(slack, _LEAST_SLACK)[:, :, None]
        residuals[unsure] = (targets - self.target_means)[np.nonzero(unsure)[0]]
        return residuals, unsure
