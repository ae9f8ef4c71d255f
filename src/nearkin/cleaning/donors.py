"""Correct a linear guess at a missing cell by donors, which are the nearest rows that have that cell."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin.base.copies import fixed_sample
from nearkin.encoding.vectors import dense
from nearkin.search.metric import Metric
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Batch, Store

_DONOR_COUNTS = (2, 5, 11, 23, 47)
_DISTANCE_POWERS = (0, 2)
_MOST_TRIAL_ROWS = 800
_FEWEST_TRIAL_ROWS = 5
_PRIOR_MIX = np.array([0.7, 0.3, 0.3])  # `DonorRule.mix` is shrunk towards this.
_PRIOR_ROWS = 3  # The prior mix weighs as much as this many rows.
_MOST_DENSE_LEVELS = 128

_MOST_LOG_CHANGE = 3.0  # Learning may change a column's weight by a factor of about 20.
_LOG_SHARPNESS_BOUNDS = (-0.2, 2.3)
_LEAST_PROBABILITY = 0.02  # This limits what a row with a wrong label can cost.
_LEAST_SPREAD = 0.02  # This keeps the spread of equal distances from vanishing.


class Donors(NamedTuple):
    """The rows that have one column."""

    # These are the rows' coordinates, in which their own gaps are filled.
    points: FloatArray
    # These are the same with NaN for each gap, as queries have them.
    points_with_gaps: FloatArray
    # This is the position of the weight that applies to each coordinate.
    owners: IntArray
    # These are the rows' values in the column: numbers of shape (rows, 1), or sparse one-hot levels.
    values: Points
    # These are the linear guesses at those values, each made without its own row.
    guesses: Points

    def lookup(self, weights: FloatArray, queries: FloatArray, k: int, n_jobs: int | None) -> Lookup:
        scales = np.sqrt(weights / weights.max())[self.owners]
        store: Store = Store(Batch(np.ascontiguousarray(self.points * scales), {}), Metric("nan_euclidean"))
        return Lookup(store, np.ascontiguousarray(queries * scales), k, n_jobs=n_jobs)


@dataclass(frozen=True, eq=False)
class DonorRule:
    """How the donors of one column are chosen, and how far they overrule the linear guess."""

    # These are the weights of the other columns in the distance.
    column_weights: FloatArray
    k: int
    # A donor's weight falls to zero at the distance of the next row, and also by this power of its distance.
    power: int = 2
    # These are the coefficients of the linear guess, of the donors' mean residual, and of the donors' mean value.
    mix: FloatArray = field(default_factory=lambda: np.array([0.0, 0.0, 1.0]))

    def donor_weights(self, distances: FloatArray, rows: IntArray, donor_count: int) -> Points:
        """A CSR array whose rows sum to 1, from each query's k + 1 or more nearest rows."""
        k = min(self.k, rows.shape[1])
        radii = distances[:, k : k + 1] * 1.001 if k < rows.shape[1] else 2 * distances[:, -1:]
        ratios = distances[:, :k] / np.where(radii > 0, radii, 1)
        weights = (1 - ratios**2) / (ratios + 0.1) ** self.power
        weights /= weights.sum(axis=1, keepdims=True)
        starts = np.arange(len(rows) + 1) * k
        return sparse.csr_array((weights.ravel(), rows[:, :k].ravel(), starts), (len(rows), donor_count))

    def estimates(self, guesses: Points, residuals: Points, values: Points) -> Points:
        return self.mix[0] * guesses + self.mix[1] * residuals + self.mix[2] * values


def tuned_rule(donors: Donors, first_weights: FloatArray, k: int | None, n_jobs: int | None) -> DonorRule:
    """The rule that best fills the cells of some donors from the other donors."""
    donor_count = len(donors.points)
    if donor_count < _FEWEST_TRIAL_ROWS:
        return DonorRule(first_weights, k or _DONOR_COUNTS[0])
    trial = fixed_sample(donor_count, _MOST_TRIAL_ROWS)

    def nearest_others(weights: FloatArray, k: int) -> tuple[FloatArray, IntArray]:
        lookup = donors.lookup(weights, donors.points_with_gaps[trial], k + 1, n_jobs)
        return replace(lookup, left_out=trial).all().as_matrices()

    _, candidates = nearest_others(first_weights, _DONOR_COUNTS[-1])
    column_weights = _learned_weights(donors, trial, candidates, first_weights)
    distances, rows = nearest_others(column_weights, k or _DONOR_COUNTS[-1])
    residuals = donors.values - donors.guesses
    guesses, truths = donors.guesses[trial], donors.values[trial]
    trials = []
    for size in _DONOR_COUNTS if k is None else [k]:
        for power in _DISTANCE_POWERS:
            rule = DonorRule(column_weights, size, power)
            weights = rule.donor_weights(distances, rows, donor_count)
            error, mix = _best_mix([guesses, weights @ residuals, weights @ donors.values], truths)
            trials.append((error, replace(rule, mix=mix)))
    return min(trials, key=lambda each: each[0])[1]


def _best_mix(terms: list[Points], truths: Points) -> tuple[float, FloatArray]:
    """The squared error and the coefficients of a non-negative ridge regression towards the prior mix."""
    if truths.shape[1] > _MOST_DENSE_LEVELS:
        flat = sparse.vstack([each.reshape(1, -1) for each in (*terms, truths)], format="csr")
    else:
        flat = np.stack([dense(each).reshape(-1) for each in (*terms, truths)])
    products = dense(flat @ flat.T)
    gram, moments, total = products[:-1, :-1], products[:-1, -1], products[-1, -1]
    least_error = max(total - moments @ np.linalg.lstsq(gram, moments, rcond=1e-10)[0], 0)
    ridge = _PRIOR_ROWS * least_error / truths.shape[0] + 1e-9 * (np.trace(gram) + 1)
    root = np.linalg.cholesky(gram + ridge * np.eye(len(terms)))
    mix = optimize.nnls(root.T, np.linalg.solve(root, moments + ridge * _PRIOR_MIX))[0]
    return total - 2 * mix @ moments + mix @ gram @ mix, mix


def _learned_weights(donors: Donors, trial: IntArray, candidates: IntArray, first_weights: FloatArray) -> FloatArray:
    """Neighbourhood components analysis for the columns' weights, with a penalty on leaving the first ones."""
    membership = (donors.owners[:, None] == np.arange(len(first_weights))).astype(np.float32)
    differences = donors.points[candidates].astype(np.float32) - donors.points_with_gaps[trial, None].astype(np.float32)
    # `fmax` turns the NaN of a gap into 0.
    squares = np.fmax(differences**2, 0) @ membership
    has_levels = sparse.issparse(donors.values)
    if has_levels:
        outcomes = donors.values.indices[candidates] == donors.values.indices[trial, None]
    else:
        outcomes = donors.values[candidates, 0] - donors.values[trial]
    outcomes = outcomes.astype(np.float32)
    # The parameters are the logarithms of the weights, and last that of the softmax's sharpness.
    start = np.log(np.append(first_weights, 2))

    def objective(logs: FloatArray) -> tuple[float, FloatArray]:
        loss, gradient = _soft_neighbor_loss(squares, outcomes, has_levels, logs)
        if not has_levels:
            # The errors become a negative log-likelihood, in which the level of noise is fitted too.
            gradient *= len(trial) / 2 / (loss + 1e-9)
            loss = len(trial) / 2 * np.log(loss + 1e-9)
        changes = np.append(logs[:-1] - start[:-1], 0)
        penalties = np.sqrt(changes**2 + 0.4)
        return loss + penalties.sum(), gradient + changes / penalties

    bounds = [(each - _MOST_LOG_CHANGE, each + _MOST_LOG_CHANGE) for each in start[:-1]] + [_LOG_SHARPNESS_BOUNDS]
    few_steps = {"maxiter": 8, "maxfun": 12}
    result = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=few_steps)
    return np.exp(result.x[:-1])


def _soft_neighbor_loss(
    squares: FloatArray, outcomes: FloatArray, has_levels: bool, logs: FloatArray
) -> tuple[float, FloatArray]:
    """A smooth stand-in for the leave-one-out loss of k-NN, and its gradient in ``logs``.

    ``squares`` are squared differences, of shape (queries, candidates, columns). ``outcomes`` are the candidates'
    values minus the query's, or for levels 1 where they agree. The candidates vote by a softmax of their distances in
    units of those distances' own spread, so that the loss does not depend on the local density, just as with k-NN.
    """
    weights, sharpness = np.exp(logs[:-1]), float(np.exp(logs[-1]))
    candidates = outcomes.shape[1]
    squares = squares.reshape(-1, len(weights))
    distances = (squares @ weights.astype(squares.dtype)).reshape(-1, candidates)
    mean = distances.mean(axis=1, keepdims=True)
    centred = distances - mean
    variance = _row_products(centred, centred) / candidates + (_LEAST_SPREAD * mean) ** 2 + 1e-20
    rate = sharpness / np.sqrt(variance)
    votes = np.exp(np.maximum(-rate * (distances - distances.min(axis=1, keepdims=True)), -30))
    votes /= votes.sum(axis=1, keepdims=True)

    estimates = _row_products(votes, outcomes)
    # Below, d_x is the derivative of the loss with respect to x.
    if has_levels:
        losses = -np.log(estimates + _LEAST_PROBABILITY)
        d_estimate = -1 / (estimates + _LEAST_PROBABILITY)
    else:
        # This is the squared error, which turns linear beyond one standard deviation.
        roots = np.sqrt(1 + estimates**2)
        losses = estimates**2 / (1 + roots)
        d_estimate = estimates / roots

    # The chain rule leads back through the softmax, and then through the spread.
    d_distance = -rate * d_estimate * votes * (outcomes - estimates)
    d_log_sharpness = _row_products(d_distance, centred)
    d_distance -= d_log_sharpness / (candidates * variance) * (centred + _LEAST_SPREAD**2 * mean)
    d_log_weight = weights * (d_distance.reshape(-1) @ squares)
    return float(losses.sum()), np.append(d_log_weight, d_log_sharpness.sum())


def _row_products(left: FloatArray, right: FloatArray) -> FloatArray:
    return np.einsum("ij,ij->i", left, right)[:, None]
