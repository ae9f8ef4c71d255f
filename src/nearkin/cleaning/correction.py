"""Correct a linear guess at one column by the rows nearest in the columns that bear on it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin.base.copies import evenly_drawn
from nearkin.cleaning.soft_neighbors import SoftNeighbors
from nearkin.search.metric import Metric
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Batch, Store

_COUNTS = (2, 5, 11, 23, 47)
_POWERS = (0, 2)
_TRIAL_ROWS = 800
_FEWEST_TRIAL_ROWS = 5
_PRIOR_MIX, _PRIOR_ROWS = np.array([0.7, 0.3, 0.3]), 3
_MOST_DENSE_LEVELS = 128
_LOG_REACH, _LOG_SHARPNESS = 3.0, (-0.2, 2.3)


class Donors(NamedTuple):
    """The rows that have the column. Numbers are of shape (rows, 1), and levels are one-hot and sparse.

    Their ``points`` are complete. ``own`` are the same with NaN where a cell is missing, as queries are.
    ``owners`` gives each coordinate's attribute, and ``guesses`` are linear and made without the row's own value.
    """

    points: FloatArray
    own: FloatArray
    owners: IntArray
    outcomes: Points
    guesses: Points

    def lookup(self, weights: FloatArray, queries: FloatArray, k: int, n_jobs: int | None) -> Lookup:
        scales = np.sqrt(weights / weights.max())[self.owners]
        store: Store = Store(Batch(np.ascontiguousarray(self.points * scales), {}), Metric("nan_euclidean"))
        return Lookup(store, np.ascontiguousarray(queries * scales), k, n_jobs=n_jobs)


@dataclass(frozen=True, eq=False)
class Correction:
    """A fill is ``mix`` @ (the linear guess, the donors' mean residual, the donors' mean).

    ``weights`` are the attributes' in the distance. A donor's own weight falls to zero at the next row's distance,
    and by a further ``power`` of the distance.
    """

    weights: FloatArray
    k: int
    power: int
    mix: FloatArray

    def shares(self, distances: FloatArray, rows: IntArray, donors: int) -> Points:
        """The donors' weights, as a CSR array whose rows sum to 1, from each query's k + 1 nearest or more."""
        k = min(self.k, rows.shape[1])
        edges = distances[:, k : k + 1] * 1.001 if k < rows.shape[1] else 2 * distances[:, -1:]
        ratios = distances[:, :k] / np.where(edges > 0, edges, 1)
        shares = (1 - ratios**2) / (ratios + 0.1) ** self.power
        shares /= shares.sum(axis=1, keepdims=True)
        return sparse.csr_array(
            (shares.ravel(), rows[:, :k].ravel(), np.arange(len(rows) + 1) * k), (len(rows), donors)
        )

    def fills(self, guesses: Points, residuals: Points, outcomes: Points) -> Points:
        return self.mix[0] * guesses + self.mix[1] * residuals + self.mix[2] * outcomes


def plain_correction(weights: FloatArray, k: int) -> Correction:
    """The donors' mean."""
    return Correction(weights, k, 2, np.array([0.0, 0.0, 1.0]))


def tuned_correction(donors: Donors, weights: FloatArray, k: int | None, n_jobs: int | None) -> Correction:
    """The correction that best fills some donors from the others. ``weights`` are a first guess."""
    count = len(donors.points)
    if count < _FEWEST_TRIAL_ROWS:
        return plain_correction(weights, k or _COUNTS[0])
    trial = evenly_drawn(count, _TRIAL_ROWS)

    def nearest(weights: FloatArray, k: int) -> tuple[FloatArray, IntArray]:
        return replace(donors.lookup(weights, donors.own[trial], k + 1, n_jobs), left_out=trial).all().as_matrices()

    weights = _learned_weights(donors, trial, nearest(weights, _COUNTS[-1])[1], weights)
    found, truths, guesses = nearest(weights, k or _COUNTS[-1]), donors.outcomes[trial], donors.guesses[trial]
    residuals, tried = donors.outcomes - donors.guesses, []
    for size in _COUNTS if k is None else [k]:
        for power in _POWERS:
            correction = Correction(weights, size, power, _PRIOR_MIX)
            shares = correction.shares(*found, count)
            loss, mix = _best_mix(guesses, shares @ residuals, shares @ donors.outcomes, truths)
            tried.append((loss, replace(correction, mix=mix)))
    return min(tried, key=lambda each: each[0])[1]


def _learned_weights(donors: Donors, trial: IntArray, rows: IntArray, first: FloatArray) -> FloatArray:
    """A few steps down the smooth leave-one-out loss, under a penalty on straying from the ``first`` weights."""
    members = (donors.owners[:, None] == np.arange(len(first))).astype(np.float32)
    gaps = donors.points[rows].astype(np.float32) - donors.own[trial, None].astype(np.float32)
    has_levels = sparse.issparse(donors.outcomes)
    values = donors.outcomes.indices if has_levels else donors.outcomes[:, 0]
    outcomes = values[rows] == values[trial, None] if has_levels else values[rows] - values[trial, None]
    lists = SoftNeighbors(np.fmax(gaps * gaps, 0) @ members, outcomes.astype(np.float32), has_levels)
    start = np.log(np.append(first, 2))

    def objective(logs: FloatArray) -> tuple[float, FloatArray]:
        slope = lists.slope(np.exp(logs[:-1]), float(np.exp(logs[-1])))
        loss, gain = float(slope.losses.sum()), 1.0
        if not has_levels:  # The likelihood, with the noise level fitted too.
            loss, gain = len(trial) / 2 * np.log(loss + 1e-9), len(trial) / 2 / (loss + 1e-9)
        strayed = np.append((logs - start)[:-1], 0)
        roots = np.sqrt(strayed**2 + 0.4)
        return loss + roots.sum(), gain * np.append(
            slope.weights * np.exp(logs[:-1]), slope.sharpness
        ) + strayed / roots

    bounds = [*((each - _LOG_REACH, each + _LOG_REACH) for each in start[:-1]), _LOG_SHARPNESS]
    options = {"maxiter": 8, "maxfun": 12}
    return np.exp(
        optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x[:-1]
    )


def _best_mix(*terms: Points) -> tuple[float, FloatArray]:
    """The squared error and the non-negative least-squares mix of the first three terms for the last."""
    if terms[0].shape[1] > _MOST_DENSE_LEVELS:
        flat = sparse.vstack([each.reshape(1, -1) for each in terms], format="csr")
    else:
        flat = np.stack([(each.toarray() if sparse.issparse(each) else each).reshape(-1) for each in terms])
    products = flat @ flat.T
    products = products.toarray() if sparse.issparse(products) else products
    gram, pulls, total = products[:3, :3], products[:3, 3], products[3, 3]
    least = max(total - pulls @ np.linalg.lstsq(gram, pulls, rcond=1e-10)[0], 0)
    ridge = _PRIOR_ROWS * least / terms[0].shape[0] + 1e-9 * (np.trace(gram) + 1)
    root = np.linalg.cholesky(gram + ridge * np.eye(3))
    mix = optimize.nnls(root.T, np.linalg.solve(root, pulls + ridge * _PRIOR_MIX))[0]
    return total - 2 * mix @ pulls + mix @ gram @ mix, mix
