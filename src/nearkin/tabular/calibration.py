"""Turn neighbours' votes into probabilities that mean what they say."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from nearkin._arrays import FloatArray, IntArray

# No probability comes nearer than this to 0 or 1.
_LEAST = 1e-6


class Calibration(NamedTuple):
    """p ∝ (vote + smoothing) ** sharpness x frequency ** bias, where frequency is the class's share of the rows."""

    smoothing: float = 0.02
    sharpness: float = 1.0
    bias: float = 0.0

    def probabilities(self, votes: FloatArray, sizes: IntArray) -> FloatArray:
        """``sizes`` are the classes' numbers of rows."""
        logits = self.sharpness * np.log(votes + self.smoothing / len(sizes)) + self.bias * _rarity(sizes)
        # The winner of a tied vote leads by one rounding step, which a logarithm would lose.
        logits[np.arange(len(votes)), votes.argmax(axis=1)] += 1e-12
        return special.softmax(logits, axis=1) * (1 - _LEAST) + _LEAST / len(sizes)


def fit_calibration(votes: FloatArray, codes: IntArray, sizes: IntArray, weights: FloatArray) -> Calibration:
    """The calibration under which held-out rows' classes are likeliest, drawn gently towards the plain votes."""
    rows, classes = votes.shape
    if rows < 2 or classes < 2:
        return Calibration()
    # As in Platt scaling, a spotless record on n rows still leaves a doubt of about 1/n.
    wanted = np.full(votes.shape, 0.5 / (rows + 1) / classes)
    wanted[np.arange(rows), codes] += 1 - 0.5 / (rows + 1)
    weights = weights[:, None] / weights.max()
    weights, rarity = weights / weights.mean(), _rarity(sizes)
    start, pulls = np.array([np.log(Calibration().smoothing), 1.0, 0.0]), np.array([0.2, 8.0, 8.0])

    def objective(vector: FloatArray) -> tuple[float, FloatArray]:
        added = np.exp(vector[0]) / classes
        logs = np.log(votes + added)
        fitted = special.log_softmax(vector[1] * logs + vector[2] * rarity, axis=1)
        errors = weights * (np.exp(fitted) - wanted)
        gradient = [
            vector[1] * added * (errors / (votes + added)).sum(),
            (errors * logs).sum(),
            (errors * rarity).sum(),
        ]
        return pulls @ (vector - start) ** 2 / 2 - (weights * wanted * fitted).sum(), gradient + pulls * (
            vector - start
        )

    bounds = [(-10, 4), (0.05, 20), (-5, 5)]
    best = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-6}).x
    return Calibration(float(np.exp(best[0])), float(best[1]), float(best[2]))


def _rarity(sizes: IntArray) -> FloatArray:
    return np.log((sizes + 1) / (sizes + 1).sum())
