"""Adapt the solutions of retrieved cases to the differences between them and a query."""

import numpy as np

from nearkin._arrays import FloatArray

# From no adaptation at all to none of the shrinkage that would spoil an exactly linear relation.
_RIDGES = np.array([np.inf, *np.logspace(1.5, -3, 10), 1e-6, 1e-12])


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
    deviations = solutions - solutions.mean()
    explained = left.T @ deviations
    kept = singular**2 / (singular**2 + _RIDGES[:, None])
    leverage = 1 / len(features) + kept @ (left**2).T
    errors = np.abs(deviations - (kept * explained) @ left.T) / np.maximum(1 - leverage, 1e-9)
    # With no more cases than terms, a fit passes through them all, and its leave-one-out error is rounding noise.
    errors[(leverage > 1 - 1e-9).all(axis=1)] = np.inf
    ridge = _RIDGES[errors.sum(axis=1).argmin()]
    slopes[varies] = right.T @ (singular / (singular**2 + ridge) * explained) / sizes
    return slopes
