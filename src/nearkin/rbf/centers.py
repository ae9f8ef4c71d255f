"""Where to put the units of an RBF network. Points here are centred and of about unit size."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.rbf.radial import SQUARE
from nearkin.linear.solver import row_blocks
from nearkin.rbf.units import radial_values, spacings

_LLOYD_STEPS = 20
_EM_STEPS = 50


def scatter_uniformly(low: FloatArray, high: FloatArray, count: int, random: np.random.Generator) -> FloatArray:
    """A regular grid in the box where ``count`` is a whole power of its dimension, and a Halton sequence otherwise."""
    from scipy.stats import qmc

    varies = high > low
    shares, dimension = np.full((count, len(low)), 0.5), int(varies.sum())
    if dimension and count > 1:
        side = round(count ** (1 / dimension))
        if side**dimension == count:
            shares[:, varies] = np.indices((side,) * dimension).reshape(dimension, -1).T / (side - 1)
        else:
            shares[:, varies] = qmc.Halton(dimension, rng=random).random(count)
    return np.clip(low + shares * (high - low), low, high)


def k_means(points: FloatArray, weights: FloatArray, count: int, random: np.random.Generator) -> FloatArray:
    """Cluster means. More steps than these would move them a little, and improve the network no further."""
    from sklearn.cluster import KMeans

    # On several threads the order of sums varies from run to run, and OpenMP does not survive a fork.
    with threadpool_limits(1, user_api="openmp"), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Means that coincide only share a coefficient.
        model = KMeans(count, n_init=1, max_iter=_LLOYD_STEPS, random_state=random.integers(2**31))
        return model.fit(points, sample_weight=weights).cluster_centers_


def gaussian_mixture(
    points: FloatArray, weights: FloatArray, means: FloatArray, n_jobs: int | None
) -> tuple[FloatArray, FloatArray]:
    """EM for a mixture of spherical Gaussians, from the given means: its means and standard deviations."""
    dimension, weights = max(1, int(np.ptp(points, axis=0).astype(bool).sum())), weights / weights.mean()
    variances = np.full(len(means), np.median(spacings(means, 1)) ** 2 / (16 * dimension))
    shares, floor, previous = np.ones(len(means)), variances[0] * 1e-6, -np.inf
    for _ in range(_EM_STEPS):
        mass, scatter, pull, likelihood = np.zeros(len(means)), np.zeros(len(means)), np.zeros(means.shape), 0.0
        for rows in row_blocks(len(points), len(means)):
            squares = radial_values(SQUARE, means, 1.0, points[rows], n_jobs)
            logs = np.log(shares) - dimension / 2 * np.log(variances) - squares / (2 * variances)
            peaks = logs.max(axis=1)
            belonging = np.exp(np.maximum(logs - peaks[:, None], -200))
            totals = belonging.sum(axis=1)
            belonging *= (weights[rows] / totals)[:, None]
            likelihood += weights[rows] @ (peaks + np.log(totals)) / len(points)
            mass += belonging.sum(axis=0)
            scatter += np.einsum("iu,iu->u", belonging, squares)
            pull += belonging.T @ points[rows]
        moved = pull / mass[:, None]
        scatter = np.maximum(scatter - mass * np.square(moved - means).sum(axis=1), 0) / dimension
        # One imagined row of typical variance keeps a component from collapsing onto a single point.
        typical = max(float(np.median(scatter / mass)), scatter.sum() / mass.sum() / 100, floor)
        means, variances, shares = moved, (scatter + typical) / (mass + 1), mass / mass.sum()
        if abs(likelihood - previous) < 1e-3:
            break
        previous = likelihood
    return means, np.sqrt(variances)


def select_forward(gram: FloatArray, candidates: int, count: int, alpha: float) -> tuple[IntArray, FloatArray]:
    """Orthogonal least squares: add the candidate that most lowers the ridge's objective, ``count`` times.

    ``gram`` holds the centred products of the candidates' activations and then the targets. Returns the chosen
    candidates in order, and the objective after each.
    """
    lengths, moments = gram.diagonal()[:candidates] + alpha, gram[:candidates, candidates:].copy()
    projections, chosen, gains = np.zeros((count, candidates)), np.zeros(count, dtype=np.intp), np.zeros(count)
    for step in range(count):
        lengths = np.maximum(lengths, alpha)
        worth = np.square(moments).sum(axis=1) / lengths
        worth[chosen[:step]] = -1
        best = chosen[step] = worth.argmax()
        gains[step], length = worth[best], np.sqrt(lengths[best])
        projections[step] = (gram[best, :candidates] - projections[:step, best] @ projections[:step]) / length
        projections[step, chosen[: step + 1]] = 0
        moments -= np.outer(projections[step], moments[best] / length)
        lengths -= projections[step] ** 2
    return chosen, gram.diagonal()[candidates:].sum() - np.cumsum(gains)
