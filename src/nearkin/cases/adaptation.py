"""Adapt the solutions of retrieved cases to the differences between them and a query."""

import numpy as np

from nearkin._arrays import FloatArray

# From no adaptation at all to none of the shrinkage that would spoil an exactly linear relation.
_RIDGES = np.array([np.inf, *np.logspace(1.5, -3, 10), 1e-6, 1e-12])
_NOISE = 1e-8


def reuse_weights(similarity: FloatArray) -> FloatArray:
    """Weights in proportion to 1 / (1 - similarity); perfect matches share all of the weight."""
    distance = 1 - similarity
    weights = (distance == 0).astype(float) if (distance == 0).any() else 1 / distance
    return weights / weights.sum()


def local_slopes(features: FloatArray, solutions: FloatArray) -> FloatArray:
    """The change in solution per unit of each feature among some cases; a NaN feature counts as the average.

    The ridge penalty is the one with the least leave-one-out error, so slopes that the cases do not bear out vanish.
    """
    slopes = np.zeros(features.shape[1])
    if len(features) < 3:
        return slopes
    present = ~np.isnan(features)
    means = np.nansum(features / np.maximum(present.sum(axis=0), 1), axis=0)
    varies = np.fmax.reduce(features) > np.fmin.reduce(features)
    centred = np.where(present, features - means, 0)[:, varies]
    sizes = np.abs(centred).max(axis=0)
    sizes *= np.linalg.norm(centred / sizes, axis=0)
    left, singular, right = np.linalg.svd(centred / sizes, full_matrices=False)
    # Attributes that move together leave directions made of rounding noise, which a small ridge would blow up.
    real = singular > _NOISE * singular.max(initial=0)
    left, singular, right = left[:, real], singular[real], right[real]
    deviations = solutions - solutions.mean()
    ridge = _RIDGES[_leave_one_out_errors(left, singular, deviations).argmin()]
    slopes[varies] = right.T @ (singular / (singular**2 + ridge) * (left.T @ deviations)) / sizes
    return slopes


def _leave_one_out_errors(left: FloatArray, singular: FloatArray, deviations: FloatArray) -> FloatArray:
    """The summed absolute error for each ridge.

    Residual and leverage are each split into the plain fit's part and the ridge's. The plain fit passes through a case
    that alone has some trait, and what rounding leaves of its part there would swamp a small ridge's.
    """
    explained = left.T @ deviations
    freedom = 1 - 1 / len(left) - (left**2).sum(axis=1)
    residuals = deviations - left @ explained
    alone = freedom < _NOISE
    freedom[alone] = residuals[alone] = 0
    shrinkage = 1 / (1 + singular**2 / _RIDGES[:, None])
    errors = (residuals + (shrinkage * explained) @ left.T) / (freedom + shrinkage @ (left**2).T)
    return np.asarray(np.abs(errors).sum(axis=1))
