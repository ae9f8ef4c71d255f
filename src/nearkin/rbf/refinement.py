"""Move and resize an RBF network's units along the gradient of its error."""

import functools
from dataclasses import replace

import numpy as np
from scipy import optimize

from nearkin._arrays import FloatArray
from nearkin.linear.ridge import RidgePath
from nearkin.rbf.rows import Rows
from nearkin.rbf.units import GaussianUnits

_HELD_OUT_EVERY = 5
_LARGEST_STEP = 10.0  # In widths for a centre, and in natural logarithms for a width.


def refine_units(rows: Rows, units: GaussianUnits, alpha: float, iterations: int, n_jobs: int | None) -> GaussianUnits:
    """L-BFGS on four fifths of the rows. Returns the units seen, the given ones too, that best predict the rest."""
    held_out = np.arange(len(rows)) % _HELD_OUT_EVERY == _HELD_OUT_EVERY - 1
    if not held_out.any():
        return units
    training, validation = rows[~held_out], rows[held_out]
    best, least = units, np.inf

    def objective(flat: FloatArray) -> tuple[float, FloatArray]:
        nonlocal best, least
        steps = flat.reshape(len(units.widths), -1)
        centers = units.centers + steps[:, 1:] * units.widths[:, None] * units.scales
        moved = replace(units, centers=centers, widths=units.widths * np.exp(steps[:, 0]))
        error, gradient, (slopes, intercepts) = error_and_gradient(training, moved, alpha, n_jobs)
        parts = validation.stream(functools.partial(moved.activations, n_jobs=n_jobs), len(steps))
        missed = sum(weights @ np.square(y - intercepts - x @ slopes).sum(axis=1) for x, y, weights in parts)
        if missed < least:
            best, least = moved, missed
        gradient[:, 1:] *= np.exp(-steps[:, :1])
        error = max(error, 1e-300)
        return np.log(error), gradient.ravel() / error

    start, bounds = np.zeros(units.centers.size + len(units.widths)), optimize.Bounds(-_LARGEST_STEP, _LARGEST_STEP)
    optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": iterations})
    return best


def error_and_gradient(
    rows: Rows, units: GaussianUnits, alpha: float, n_jobs: int | None
) -> tuple[float, FloatArray, tuple[FloatArray, FloatArray]]:
    """The ridge's objective at the best output layer, its gradient, and that layer.

    The gradient has a row per unit: by the log of its width, then by its centre, measured in its own width.
    The output layer is at a minimum, so its own change adds nothing to the gradient.
    """
    count, activations = len(units.widths), functools.partial(units.activations, n_jobs=n_jobs)
    slopes, intercepts = RidgePath.of(lambda: rows.stream(activations, count), alpha).solve(alpha)
    error, gradient = alpha * float(np.square(slopes).sum()), np.zeros((count, 1 + len(units.scales)))
    origin = np.median(units.centers, axis=0)
    for points, targets, weights in rows.stream(lambda points: points, count):
        values = activations(points)
        residuals = targets - intercepts - values @ slopes
        error += weights @ np.square(residuals).sum(axis=1)
        by_exponent = (-2 * weights[:, None] * residuals) @ slopes.T * values
        if units.normalize:
            by_exponent -= values * by_exponent.sum(axis=1, keepdims=True)
        gradient[:, 0] += np.einsum("iu,iu->u", by_exponent, np.square(units.distances(points) / units.widths))
        pull = by_exponent.T @ (points - origin) - by_exponent.sum(axis=0)[:, None] * (units.centers - origin)
        gradient[:, 1:] += pull / units.scales / units.widths[:, None]
    return error, gradient, (slopes, intercepts)
